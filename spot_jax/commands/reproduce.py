"""`spot reproduce`: runs one of the paper's tables and compares it with the published figures."""

import argparse
import re
from collections.abc import Sequence

from spot_jax.commands.options import add_job_options, parse_overrides, split_comma_list
from spot_jax.studies.published import TABLES
from spot_jax.studies.search import check_count


def run(program: str, arguments: Sequence[str]) -> None:
    options, overrides = _build_parser(program).parse_known_args(arguments)

    from spot_jax.studies.choice import ReproductionScope

    scope = ReproductionScope(
        TABLES[options.table],
        options.recipe,
        dict(parse_overrides(overrides)),
        options.data,
        options.generators,
        options.seeds,
        options.splits,
    )
    scope.points  # noqa: B018 (validates the arguments before JAX is imported)

    from spot_jax.runtime import storage
    from spot_jax.runtime.cluster import join_cluster
    from spot_jax.studies.comparison import format_comparison
    from spot_jax.studies.reproduction import reproduce

    root = storage.parse_location(options.workdir)
    with join_cluster(options.distributed) as is_primary:
        load_errors = {} if options.no_train else reproduce(scope, root, options.download)
    if is_primary:
        print(format_comparison(scope, root, load_errors))


def _build_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program,
        description="Run a table of the paper on the benchmark files that are present, and print "
        "it beside the published figures. The same command resumes. Processes that run other "
        "generators, data sets, seeds or splits may use one workdir at once.",
        epilog="Change a setting with --config.KEY=VALUE, as in --config.data.features=res50.mat. "
        "Runs with your own selector, reward or other part, as in "
        "--config.selector.reward=FILE.py:NAME, get rows and directories of their own.",
        allow_abbrev=False,
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument(
        "--workdir", default="runs/paper", metavar="DIR", help="by default runs/paper"
    )
    parser.add_argument("--recipe", choices=("default", "paper", "paper_quick"), default="default")
    for name, parse_value, example in (
        ("data", _parse_names, "cub,flo"),
        ("generators", _parse_names, "wgan,gaussian,FILE.py:NAME"),
        ("seeds", _parse_numbers, "0,1 or 0-4"),
        ("splits", _parse_numbers, "1-3, or 3 for the third alone"),
    ):
        parser.add_argument(
            f"--{name}",
            type=parse_value,
            default=(),
            metavar="A,B",
            help=f"only these, as in {example}",
        )
    parser.add_argument(
        "--no-train", action="store_true", help="print the finished runs, which needs no data"
    )
    add_job_options(parser)
    return parser


def _parse_names(text: str) -> list[str]:
    """Lowercases each name, except a plug-in's FILE.py:NAME."""
    return list(
        dict.fromkeys(name if ":" in name else name.lower() for name in split_comma_list(text))
    )


def _parse_numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for item in split_comma_list(text) or [text]:
        bounds = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if not (bounds and (span := range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))):
            raise argparse.ArgumentTypeError(f"'{item}' is neither a number nor a range like 1-3")
        check_count(len(span))
        numbers += span
    return list(dict.fromkeys(numbers))
