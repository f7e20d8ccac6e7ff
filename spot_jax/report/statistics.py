"""Means, standard deviations and paired differences over repeated runs (splits or seeds)."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from scipy import special

Numbers = Mapping[str, Any]

ACCURACIES = {"zsl": "ZSL", "unseen": "U", "seen": "S", "h": "H"}


class Gain(NamedTuple):
    """A paired difference, with its standard error and degrees of freedom.

    Attributes:
      spread, wins: its standard deviation over runs, and the number of runs where it is above 0.
    """

    mean: float
    error: float | None = None
    df: float | None = None
    spread: float | None = None
    wins: int | None = None

    @property
    def margin(self) -> float | None:
        """The half-width of Student's 95% interval, and at least two standard errors."""
        if self.error is None:
            return None
        return self.error * max(2.0, float(special.stdtrit(self.df, 0.975)))

    @property
    def p(self) -> float | None:
        """The p-value of the two-sided t-test that the difference is 0."""
        if not self.error:
            return None
        return float(2 * special.stdtr(self.df, -abs(self.mean) / self.error))

    @property
    def sign(self) -> int:
        """The sign of the difference if its confidence interval excludes 0, else 0."""
        is_significant = self.margin is not None and abs(self.mean) > self.margin + 1e-9
        return int(math.copysign(is_significant, self.mean))

    @classmethod
    def from_runs(cls, runs: Sequence[Gain]) -> Gain:
        """The mean of the gains of `runs`.

        Runs that share test rows or classes have a common error component, which is absent from
        the between-run variance and does not shrink with more runs. It is estimated as the mean
        within-run variance minus the between-run variance. Without per-run errors, this is the
        paired t-test.
        """
        means = [run.mean for run in runs]
        wins = sum(mean > 0 for mean in means)
        if len(runs) == 1:
            return runs[0]._replace(spread=None, wins=wins)
        between_variance = statistics.variance(means)
        within_variance = statistics.fmean((run.error or 0) ** 2 for run in runs)
        common_component = (
            max(within_variance - between_variance, 0),
            statistics.fmean(run.df or 1 for run in runs),
        )
        error, df = combine_variances(
            [(between_variance / len(runs), len(runs) - 1), common_component]
        )
        return cls(statistics.fmean(means), error, df, math.sqrt(between_variance), wins)


Gains = dict[str, dict[str, Gain]]  # `spot` minus an arm, by arm and accuracy key.


def combine_variances(components: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The standard error and Satterthwaite's degrees of freedom of a sum of (variance, df)."""
    total = sum(variance for variance, _ in components)
    if not total:
        return 0.0, 1.0
    return math.sqrt(total), 1 / sum((variance / total) ** 2 / df for variance, df in components)


def reduce_leaves(
    runs: Sequence[Numbers], statistic: Callable[[list[float]], Any]
) -> dict[str, Any]:
    """Applies `statistic` across `runs` to each numeric leaf that all the nested dicts have."""
    combined = {}
    for key in runs[0]:
        values: list[Any] = [run.get(key) for run in runs]
        if all(isinstance(value, Mapping) for value in values):
            combined[key] = reduce_leaves(values, statistic)
        elif all(isinstance(value, int | float) for value in values):
            combined[key] = statistic(values)
    return combined


def compute_mean_and_std(runs: Sequence[Numbers]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The means and the sample standard deviations, which are None for a single run."""
    std = reduce_leaves(runs, statistics.stdev if len(runs) > 1 else lambda _: None)
    return reduce_leaves(runs, statistics.fmean), std


def compute_paired_gains(
    scores: Sequence[Numbers], baselines: Sequence[Numbers], errors: Sequence[Numbers] = ()
) -> dict[str, Gain]:
    """`scores` minus `baselines`, paired by run, for each accuracy that every run measured.

    Args:
      scores, baselines: each run's accuracies, by key.
      errors: each run's "error" and "df" of its difference, by key. If omitted, only the
        variation between runs counts.
    """
    runs = list(zip(scores, baselines, errors or [{}] * len(scores), strict=True))

    def compute_gain(key: str, score: Numbers, baseline: Numbers, stored: Numbers) -> Gain:
        error, df = (stored.get(field, {}).get(key) for field in ("error", "df"))
        return Gain(score[key] - baseline[key], error, df or 1)

    return {
        key: Gain.from_runs([compute_gain(key, *run) for run in runs])
        for key in ACCURACIES
        if runs and all(numbers.get(key) is not None for numbers in (*scores, *baselines))
    }


def compute_arm_gains(runs: Sequence[Numbers]) -> Gains:
    """`spot` minus each other arm on the test rows, paired within each `results.json`."""
    arms = [run.get("arms") or {} for run in runs]
    return {
        arm: compute_paired_gains(
            [run_arms.get("spot") or {} for run_arms in arms],
            [run_arms[arm] for run_arms in arms],
            [(run.get("differences") or {}).get(arm, {}) for run in runs],
        )
        for arm in reduce_leaves(arms, len)
        if arm != "spot"
    }


def serialize_gains(gains: Gains, fields: Sequence[str] = Gain._fields) -> dict[str, Any]:
    """The "differences" entry of `results.json`: by arm, field and accuracy."""
    return {
        arm: {
            field: {key: getattr(gain, field) for key, gain in arm_gains.items()}
            for field in fields
        }
        for arm, arm_gains in gains.items()
    }
