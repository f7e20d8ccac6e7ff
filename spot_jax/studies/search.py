"""The settings of a sweep: grids, random samples and adaptive searches. Imports no JAX."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from spot_jax.errors import SpotError

# Values by dotted key, to be set in a config.
Changes = Mapping[str, Any]

MAX_RUNS = 2000
LABEL = "label"  # In a run's changes, names its point in tables. It is no setting.
_PROBE_COUNT = 30


class Interval(NamedTuple):
    """A range to sample uniformly or log-uniformly. Two int bounds give integers."""

    low: float
    high: float
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def sample(self, rng: random.Random) -> float:
        low, high, fraction = self.low, self.high + self.is_integer, rng.random()
        return self.round_value(
            low * (high / low) ** fraction if self.log else low + (high - low) * fraction
        )

    def round_value(self, value: float) -> float:
        """`value` as an integer or with four significant digits, within the range."""
        rounded = math.floor(value) if self.is_integer else float(f"{value:.4g}")
        return min(max(rounded, self.low), self.high)


def grid(axes: Mapping[str, Sequence[Any]]) -> list[Changes]:
    """Every combination of the keys' values."""
    for key, values in axes.items():
        if isinstance(values, Interval):
            raise SpotError(f"{key} is given a range, which needs --samples. Or list its values.")
        if isinstance(values, str) or not len(values):
            raise SpotError(f"{key} needs a list of values, not {values!r}.")
    check_count(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def draws(axes: Mapping[str, Sequence[Any]], count: int, seed: int = 0) -> list[Changes]:
    """`count` random points, crossed with "seed". A larger `count` extends the same sequence."""

    def draw_value(key: str, index: int) -> Any:
        values, rng = axes[key], random.Random(f"{seed}/{key}/{index}")
        if not isinstance(values, Interval):
            return rng.choice(grid({key: values}))[key]
        if not (0 if values.log else -math.inf) < values.low < values.high < math.inf:
            start = "above 0, and " if values.log else ""
            raise SpotError(f"The range of {key} must start {start}below its end.")
        return values.sample(rng)

    check_count(count)
    drawn = [{key: draw_value(key, n) for key in axes if key != "seed"} for n in range(count)]
    return cross_changes(drawn, grid({key: axes[key] for key in axes if key == "seed"}))


@dataclass(frozen=True)
class TpeSearch:
    """`count` points that Optuna's TPE proposes from the scores so far, crossed with "seed".

    Attributes:
      axes: as for `draws`.
      seed: of the sampler.
      batch_size: the points that run together. By default, what the devices take at once, up to a
        quarter of `count`.
    """

    axes: Mapping[str, Sequence[Any]]
    count: int
    seed: int = 0
    batch_size: int | None = None

    @property
    def seed_changes(self) -> list[Changes]:
        return grid({key: x for key, x in self.axes.items() if key == "seed"})

    def draw_probes(self) -> list[Changes]:
        """Validates the search, and returns random points of its space."""
        check_count(self.count * len(self.seed_changes))
        if self.batch_size is not None and self.batch_size < 1:
            raise SpotError(f"The batch size must be at least 1, not {self.batch_size}.")
        if not self.axes.keys() - {"seed"}:
            raise SpotError("An adaptive search needs a setting to vary, other than seed.")
        axes = {key: x for key, x in self.axes.items() if key != "seed"}
        probes = draws(axes, _PROBE_COUNT, self.seed)
        return [*cross_changes(probes[:1], self.seed_changes), *probes[1:]]


def cross_changes(first: Sequence[Changes], second: Sequence[Changes]) -> list[Changes]:
    """The Cartesian product of `first` and `second`, with each pair merged."""
    check_count(len(first) * len(second))
    if common_keys := set().union(*first) & set().union(*second):
        raise SpotError(f"{min(common_keys)} is varied twice.")
    return [_merge_changes(left, right) for left in first for right in second]


def _merge_changes(left: Changes, right: Changes) -> Changes:
    """A label of `left` gains the settings of `right`, so that it stays unique."""
    if LABEL not in left:
        return {**left, **right}
    settings = (f"{key}={x}" for key, x in right.items() if key != "seed")
    return {**left, **right, LABEL: " ".join([left[LABEL], *settings])}


def check_count(run_count: int) -> None:
    if not 1 <= run_count <= MAX_RUNS:
        raise SpotError(f"A sweep has from 1 to {MAX_RUNS} runs, but this one has {run_count}.")
