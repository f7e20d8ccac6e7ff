"""The Python API of `spot report`. Imports no JAX, so that it starts quickly."""

from collections.abc import Mapping

from spot_jax.report.comparison import build_comparison_page
from spot_jax.report.scores import Results
from spot_jax.runtime.storage import Location


def write_comparison(folder: Location, runs: Mapping[str, Results]) -> None:
    """Writes a report that compares `runs`, which maps labels to `results.json` contents."""
    build_comparison_page(runs).write(folder)
