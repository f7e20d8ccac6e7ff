"""What the benchmarks share: argument parsing, subprocess timing and result printing.

It imports neither JAX nor the package, because a child's peak memory starts at its parent's.
"""

import argparse
import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
# Unlike the installed script, this runs whichever checkout is first in PYTHONPATH.
SPOT = (sys.executable, "-c", "import sys; from spot_jax.cli import main; sys.exit(main())")
NO_COMPILATION_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_COMPILATION_CACHE_DIR": ""}


class Measurement(NamedTuple):
    """A process's wall time with start-up, its peak resident memory, and its stdout and stderr."""

    seconds: float
    peak_gb: float
    log: str


class CheckParser:
    """A command line with one subcommand for each check."""

    def __init__(self, description: str) -> None:
        self._parser = build_parser(description)
        self._subparsers = self._parser.add_subparsers(required=True, metavar="CHECK")

    def add_check(
        self, name: str, check: Callable[[argparse.Namespace], None], has_overrides: bool = False
    ) -> argparse.ArgumentParser:
        """Returns the parser of the subcommand `name`, whose help is the docstring of `check`.

        With `has_overrides`, `check` gets the `--config.KEY=VALUE` arguments as `overrides`.
        """
        parser = self._subparsers.add_parser(
            name,
            help=check.__doc__.partition("\n")[0],
            description=check.__doc__,
            epilog="Change a setting with --config.KEY=VALUE." if has_overrides else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(check=check, has_overrides=has_overrides)
        return parser

    def run_check(self) -> None:
        """Runs the check that `sys.argv` names."""
        options, overrides = self._parser.parse_known_args()
        options.overrides = overrides
        for argument in overrides:
            if not (options.has_overrides and argument.startswith("--config.") and "=" in argument):
                self._parser.error(f"unrecognized argument: {argument}")
        options.check(options)


def build_parser(description: str) -> argparse.ArgumentParser:
    """A parser without abbreviations, which would match `--config.KEY` with other options."""
    return argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def parse_integers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def time_process(
    command: Sequence[str | Path],
    variables: Mapping[str, str] | None = None,
    working_directory: Path | None = None,
    expected_status: int = 0,
) -> Measurement:
    """Runs `command` with further environment `variables`. Exits with its log if it fails."""
    env = os.environ | dict(variables or {})
    with tempfile.TemporaryFile("w+", errors="replace") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=working_directory, env=env, stdout=log_file, stderr=log_file
        )
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        log_file.seek(0)
        log = log_file.read()
    if process.returncode != expected_status:
        sys.exit(f"{log[-4000:]}\nExit status {process.returncode}, expected {expected_status}.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return Measurement(seconds, usage.ru_maxrss * bytes_per_unit / 1e9, log)


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, whose memory then counts in no later child's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def write_toy_data(directory: Path, noise_scale: float = 0, **settings: str) -> list[str]:
    """Writes the tests' data with added noise. Returns the overrides of `cub` that use it."""
    toy = runpy.run_path(str(ROOT / "tests/toy.py"))
    content = toy["make_variables"]()
    noise = np.random.default_rng(0).normal(0, noise_scale, content["features"].shape)
    toy["write_benchmark"](directory, content | {"features": np.abs(content["features"] + noise)})
    return toy["make_arguments"](directory, **settings)[1:]


def print_metrics(title: str, metrics: Mapping[str, float]) -> None:
    summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    print(f"{title}: {summary}", flush=True)


def print_means(
    samples: Mapping[str, Sequence[Any]], decimals: int = 1, standard_error: bool = False
) -> None:
    """Prints mean ± standard deviation, or standard error, of each metric's [run, column] table."""
    print(f"\nMean ± standard {'error' if standard_error else 'deviation'}")
    name_width = max(map(len, samples))
    for name, runs in samples.items():
        table = np.reshape(runs, (len(runs), -1))
        deviations = table.std(axis=0, ddof=1) if len(runs) > 1 else np.full(table.shape[1], np.nan)
        if standard_error:
            deviations /= np.sqrt(len(runs))
        cells = (
            f"{mean:.{decimals}f} ± {deviation:.{decimals}f}"
            for mean, deviation in zip(table.mean(axis=0), deviations, strict=True)
        )
        print(f"{name:<{name_width}}  {' / '.join(cells)}", flush=True)
