"""Adaptive search, pruning and a sweep's findings, on simulated scores."""

import math
import statistics

import numpy as np
import pytest
from scipy import stats

from spot_jax.config import load_config
from spot_jax.studies.findings import format_findings
from spot_jax.studies.importance import estimate_importances
from spot_jax.studies.points import build_points
from spot_jax.studies.pruning import estimate_means, select_next_runs
from spot_jax.studies.ranking import rank_rows
from spot_jax.studies.runs import Outcome
from spot_jax.studies.scheduler import Scheduler
from spot_jax.studies.search import Interval, TpeSearch, draws, grid
from spot_jax.studies.tpe import decode_point, propose_points


def run_race(table):
    """The scores that pruning reveals of `table` [points, seeds]."""
    seeds = {str(n): list(range(table.shape[1])) for n in range(len(table))}
    scores = {}
    while runs := select_next_runs(scores, seeds, 2):
        for name, seed in runs:
            assert seed not in scores.setdefault(name, {})
            scores[name][seed] = table[int(name), seed]
    return scores


def test_pruning_keeps_the_best_point_and_skips_most_runs():
    rng, hit_count, run_count = np.random.default_rng(0), 0, 0
    for _ in range(40):
        table = rng.normal(0, 2, (20, 1)) + rng.normal(0, 5, 5) + rng.normal(0, 0.4, (20, 5))
        scores = run_race(table)
        hit_count += len(scores[str(table.mean(axis=1).argmax())]) == 5
        run_count += sum(map(len, scores.values()))
    assert hit_count >= 39 and run_count < 0.4 * 40 * table.size


def test_pruning_runs_more_seeds_when_points_differ_only_by_noise():
    rng = np.random.default_rng(0)
    assert sum(map(len, run_race(rng.normal(0, 1, (20, 5))).values())) > 50


def test_failed_point_gets_no_further_seed():
    table = np.arange(15.0).reshape(5, 3)
    table[4, 0] = math.nan
    assert [len(x) for x in run_race(table).values()] == [1, 3, 3, 3, 1]


def test_estimate_of_pruned_point_allows_for_an_easy_seed():
    finished = {"a": {0: 60.0, 1: 50.0}}
    assert estimate_means(finished | {"b": {0: 58.0}}, finished) == {"a": 55, "b": 53}


def test_tpe_beats_random_search_on_a_smooth_objective():
    axes = {"a": Interval(1e-4, 1.0, log=True), "b": Interval(0, 20), "c": ["x", "y", "z"]}

    def compute_score(point):
        return -((math.log10(point["a"]) + 3) ** 2) - abs(point["b"] - 7) / 3 + (point["c"] == "y")

    gains = []
    for seed in range(8):
        search, history = TpeSearch(axes, 32, seed), []
        while len(history) < search.count:
            batch = propose_points(search, history, 4)
            history += [(x, compute_score(decode_point(search, x))) for x in batch]
        gains.append(max(x for _, x in history) - max(map(compute_score, draws(axes, 32, seed))))
    assert statistics.fmean(gains) > 0


def test_search_exhausts_a_small_space_once_and_skips_invalid_points():
    calls = []

    def evaluate(runs):
        calls.extend((point.changes["selector.width"], seed) for point, seed in runs)
        return [point.changes["selector.width"] for point, _ in runs]

    scheduler = Scheduler(evaluate, prune=False, capacity=4)
    search = TpeSearch({"selector.width": ["16", "7", "8", "4"], "seed": [0, 1]}, 9)
    scheduler.run_search(load_config("cub"), search, lambda _, propose: propose())
    assert sorted(calls) == [(width, seed) for width in (4, 8, 16) for seed in (0, 1)]


def test_importances_on_a_grid_equal_those_of_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    table = np.array([0, 3, 1])[:, None] + np.array([0, 0.5])[None] + rng.normal(0, 0.2, (3, 2))
    values = {"a": [0.1, 0.1, 0.2, 0.2, 0.4, 0.4], "b": ["x", None] * 3}
    importances = estimate_importances(values, table.ravel().tolist())
    assert list(importances) == ["a", "b"]
    residual_sum = table.size * (table.var() - table.mean(axis=0).var() - table.mean(axis=1).var())
    for key, means, best in (("a", table.mean(axis=1), "0.2"), ("b", table.mean(axis=0), "none")):
        noise_sum = (len(means) - 1) * residual_sum / 2
        expected = 100 * (means.var() - noise_sum / table.size) / table.var(), np.ptp(means)
        assert importances[key][:2] == pytest.approx(expected)
        assert importances[key].best_level == best


def test_importances_of_random_points_find_the_setting_that_matters():
    a, b = np.random.default_rng(0).uniform(0, 1, (2, 60)).tolist()
    importances = estimate_importances({"a": a, "b": b}, [-((x - 0.4) ** 2) for x in b])
    assert importances["b"].variance_percentage > 60 and importances["a"].variance_percentage < 5
    low, high = map(float, importances["b"].best_level.split(" to "))
    assert low < 0.4 < high


def test_importance_of_the_only_setting_names_its_best_value():
    (importance,) = estimate_importances({"a": [0.1, 0.15, 0.2]}, [50.0, 60.0, 56.0]).values()
    assert importance == (pytest.approx(100), pytest.approx(10), "0.15")


def test_confounded_settings_get_no_importance():
    assert estimate_importances({"a": [1, 2], "b": [3, 4]}, [0.0, 1.0]) == {}


@pytest.mark.parametrize(
    ("differences", "relation"),
    [([1.0, 1.2, 0.9], "clearly above"), ([2.0, -0.5, 0.6], "not distinguishable from")],
)
def test_findings_compare_the_best_two_points_by_a_paired_t_test(differences, relation):
    points = build_points(load_config("cub"), grid({"components": [8, 9], "seed": [0, 1, 2]}))
    outcomes = {}
    for point, offsets in zip(points, ([0, 0, 0], differences), strict=True):
        for seed, offset in enumerate(offsets):
            scores = {"spot": dict.fromkeys(("zsl", "h"), 50 + 9 * seed + offset)}
            outcomes[point.name, seed] = Outcome(
                {"split": {"arms": scores, "validation": scores}}, []
            )
    best, lead = format_findings(rank_rows(points, outcomes))
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    assert best.startswith("The best point is components=9,")
    assert f"{relation} the next, components=8" in lead
    assert f"[{low:.1f}, {high:.1f}]" in lead.replace("−", "-")
