"""`spot doctor`: checks that a machine or pod is ready for training."""

import argparse
from collections.abc import Sequence

from spot_jax.commands.options import add_distributed_option
from spot_jax.errors import SpotError

_REFERENCE_HIDDEN = 4096


def run(program: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        program,
        description="Check the devices, a collective, matmul precision, step throughput, and a "
        "save and restore.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--workdir",
        default=".",
        metavar="DIR",
        help="the directory or gs:// path to try a checkpoint in; by default the current directory",
    )
    parser.add_argument(
        "--hidden",
        type=int,
        default=_REFERENCE_HIDDEN,
        metavar="N",
        help="hidden units of the timed networks; by default the reference's %(default)s",
    )
    add_distributed_option(parser)
    options = parser.parse_args(arguments)
    if not 1 <= options.hidden <= 8 * _REFERENCE_HIDDEN:
        raise SpotError(
            f"--hidden must be from 1 to {8 * _REFERENCE_HIDDEN}, not {options.hidden}."
        )

    from spot_jax.engine.diagnostics import check_machine
    from spot_jax.runtime.cluster import join_cluster
    from spot_jax.runtime.storage import parse_location

    directory, failed_checks = parse_location(options.workdir), []
    with join_cluster(options.distributed) as is_primary:
        for name, passed, message in check_machine(directory, options.hidden):
            if is_primary:
                print(f"{'ok' if passed else 'FAILED':<8}{name:<18}{message}", flush=True)
            if not passed:
                failed_checks.append(name)
    if failed_checks:
        raise SpotError(f"These checks failed: {', '.join(failed_checks)}.")
