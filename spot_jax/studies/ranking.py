"""A sweep's rows: each point's mean and standard deviation, ranked by validation score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spot_jax.config.resolution import flatten
from spot_jax.report.scores import TEST, VALIDATION, get_selector_arm
from spot_jax.report.splits import aggregate_splits
from spot_jax.report.statistics import (
    Gain,
    compute_arm_gains,
    compute_mean_and_std,
    compute_paired_gains,
)
from spot_jax.studies.points import BASE, Point, collect_changed_keys
from spot_jax.studies.pruning import estimate_means
from spot_jax.studies.runs import Outcome, Results

RANKED = "ranked"  # In `Row.mean`, the arm that the sweep ranks.


class Row(NamedTuple):
    """One point of a sweep.

    Attributes:
      results: the `results.json` of each seed that finished.
      errors: the error messages of the seeds that failed.
      mean, spread: over the seeds, by dotted key such as "arms.spot.h". "differences.ARM.h" is
        `spot` minus that arm, or the ranked arm minus the base point's, within each seed.
      base_gains: the ranked arm minus the base point's, with its standard error, by accuracy key.
      ranked_results: `results` as `select_ranked_arm` gives them.
      score: the mean of the ranked arm's validation ZSL and H, or NaN if a seed has failed. If
        seeds are missing, as after pruning, it is an estimate that allows for their effects.
    """

    point: Point
    results: dict[int, Results]
    errors: list[str]
    mean: dict[str, float]
    spread: dict[str, float | None]
    base_gains: dict[str, Gain]
    ranked_results: dict[int, Results]
    score: float = math.nan

    @property
    def is_finished(self) -> bool:
        return len(self.results) == len(self.point.runs)

    @property
    def seed_scores(self) -> dict[int, float]:
        return {seed: compute_score(results) for seed, results in self.ranked_results.items()}

    def get_setting(self, key: str) -> Any:
        """The resolved value of the dotted `key`, or the point's change if resolving drops it."""
        try:
            return self.point.settings[key]
        except KeyError:
            return self.point.changes.get(key, self.point.config.get(key))


def rank_rows(points: Sequence[Point], outcomes: Mapping[tuple[str, int], Outcome]) -> list[Row]:
    """The finished, the unfinished and the failed points, each by descending score.

    Args:
      outcomes: by point name and seed. A run that has not been made may be absent.
    """
    is_selector_ranked, rows = ranks_selector(points), []
    for point in points:
        by_seed = {n: outcomes.get((point.name, n), Outcome({}, [])) for n in point.runs}
        results = {
            n: x for n, outcome in by_seed.items() if (x := outcome.combine_results(point.runs[n]))
        }
        errors = [f"seed {n}: {error}" for n, x in by_seed.items() for error in x.errors]
        ranked = {n: select_ranked_arm(x, is_selector_ranked) for n, x in results.items()}
        rows.append(Row(point, results, errors, {}, {}, {}, ranked))
    base = next((row.ranked_results for row in rows if row.point.name == BASE), {})
    scores = {row.point.name: row.seed_scores for row in rows if row.results and not row.errors}
    means = estimate_means(scores, {x.point.name: x.seed_scores for x in rows if x.is_finished})
    rows = [_add_means(x, base)._replace(score=means.get(x.point.name, math.nan)) for x in rows]
    return sorted(
        rows, key=lambda x: (2, 0) if math.isnan(x.score) else (not x.is_finished, -x.score)
    )


def ranks_selector(points: Sequence[Point]) -> bool:
    """Whether the sweep compares selectors, so that a control that replaced one must not count."""
    keys = collect_changed_keys(points)
    return "selector.fallback" not in keys and any(key.startswith("selector.") for key in keys)


def select_ranked_arm(results: Results, is_selector_ranked: bool) -> Results:
    """`results`, in which `spot` is the selector's own arm if `is_selector_ranked`."""
    if not is_selector_ranked:
        return results
    if "splits" in results:
        splits = {name: select_ranked_arm(x, True) for name, x in results["splits"].items()}
        return aggregate_splits(splits, results["config"], [])
    selector, arm = results.get("selector") or {}, get_selector_arm(results[TEST])
    has_no_selector = results["config"]["selector"]["name"] in ("auto", "none", "all")
    if selector.get("used", arm) in ("trained", arm) or (arm == "rule" and has_no_selector):
        return results

    def replace_spot(by_arm: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: x for name, x in by_arm.items() if name != "trained"}
        return others | {"spot": by_arm[arm]} if arm in by_arm else others

    return results | {
        **{part: replace_spot(results.get(part) or {}) for part in (TEST, VALIDATION, "errors")},
        "differences": selector.get("differences", {}),
        "selector": {"used": arm},
        "baselines": {},
    }


def compute_score(results: Results) -> float:
    """The mean of `spot`'s validation ZSL and H."""
    return float(results[VALIDATION]["spot"]["zsl"] + results[VALIDATION]["spot"]["h"]) / 2


def list_varied_keys(rows: Sequence[Row]) -> list[str]:
    return sorted(collect_changed_keys(row.point for row in rows))


def _add_means(row: Row, base: Mapping[int, Results]) -> Row:
    """`base` holds the `ranked_results` of the base point."""
    if not row.results:
        return row
    ranked, paired_seeds = row.ranked_results, [seed for seed in row.results if seed in base]
    mean, std = compute_mean_and_std(
        [
            dict(flatten({x: run[x] | {RANKED: ranked[n][x]["spot"]} for x in (VALIDATION, TEST)}))
            for n, run in row.results.items()
        ]
    )
    base_gains = compute_paired_gains(
        [ranked[seed][TEST]["spot"] for seed in paired_seeds],
        [base[seed][TEST]["spot"] for seed in paired_seeds],
    )
    gains = compute_arm_gains(list(row.results.values()))
    gains[BASE] = base_gains if len(paired_seeds) == len(ranked) else {}
    for key, gain in flatten({"differences": gains}):
        mean[key], std[key] = gain.mean, gain.spread
    return row._replace(
        mean=mean, spread=std, base_gains={} if row.point.name == BASE else base_gains
    )
