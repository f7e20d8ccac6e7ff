"""Verdicts and warnings, on simulated predictions with known ground truth."""

import re

import numpy as np
import pytest
from scipy import stats

from spot_jax.core.metrics import Predictions
from spot_jax.core.types import Rows, Task
from spot_jax.data.dataset import Dataset
from spot_jax.report.predictions import ArmPredictions
from spot_jax.report.results import score_predictions
from spot_jax.report.scores import Scores
from spot_jax.report.splits import aggregate_splits
from spot_jax.report.statistics import Gain
from spot_jax.report.table import format_summary

ARMS = ("spot", "all", "random", "herding")
CONFIG = {"name": "toy", "recipe": "default", "generator": {"name": "wgan"}, "seed": 0}
NUM_SEEN, NUM_CLASSES = 20, 30
Y = np.repeat(np.arange(NUM_CLASSES), 60)


def make_dataset(vectors=None):
    vectors = np.eye(NUM_CLASSES) if vectors is None else vectors
    rows = Rows.of(np.eye(NUM_SEEN), np.arange(NUM_SEEN))
    return Dataset(
        Task(rows, vectors, NUM_SEEN), rows, tuple(f"c{n}" for n in range(NUM_CLASSES)), ()
    )


def make_results(scores, offsets=None, used="trained", data=None):
    """The `results.json` of arms with these scores [N, C]."""
    predictions = {
        arm: ArmPredictions.from_predictions(
            Predictions.from_scores(x, x[:, NUM_SEEN:]), Y, NUM_SEEN, (offsets or {}).get(arm, 0.0)
        )
        for arm, x in scores.items()
    }
    content = score_predictions(predictions, data or make_dataset())
    for arm in content["arms"].values():
        arm["kept_per_class"] = 8
    defaults = {"validation": {}, "generator_steps": 0, "seconds": {}, "data": {"files": []}}
    return content | defaults | {"config": CONFIG, "selector": {"used": used}}


def simulate_scores(signals, seed=0, class_std=0.0):
    """Scores [N, C] by arm. `class_std` is the std of an arm's signal strength over classes."""
    rng = np.random.default_rng(seed)
    noise, one_hot = rng.standard_normal((len(Y), NUM_CLASSES)), np.eye(NUM_CLASSES)[Y]
    return {
        arm: noise + one_hot * (signal + class_std * rng.standard_normal(NUM_CLASSES))[None]
        for arm, signal in signals.items()
    }


def test_at_most_one_of_twenty_noise_runs_reports_helped():
    texts = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        scores = {arm: rng.standard_normal((len(Y), NUM_CLASSES)) for arm in ARMS}
        # Only spot has a suitable offset, which raises its H although all scores are noise.
        texts.append(format_summary(make_results(scores, dict.fromkeys(ARMS[1:], 3.0))))
    assert sum("helped" in text for text in texts) <= 1
    assert sum("where guessing gives 10" in text for text in texts) >= 18


def test_class_level_noise_is_not_significant_despite_many_rows():
    """The row-level error alone would find a third of these equal arms different."""
    runs = [
        make_results(simulate_scores({"spot": 2, "all": 2}, seed, class_std=0.6))
        for seed in range(100)
    ]
    gains = [Scores.from_runs([run]).gains["all"]["h"] for run in runs]
    assert sum(gain.sign != 0 for gain in gains) <= 8
    std = np.std([gain.mean for gain in gains])
    assert np.mean([gain.error for gain in gains]) == pytest.approx(std, rel=0.2)


def test_zsl_gain_matches_paired_t_test_over_classes():
    scores = simulate_scores({"spot": 2.3, "all": 2}, class_std=0.6)
    correct_by_arm = (
        x[Y >= NUM_SEEN, NUM_SEEN:].argmax(1) + NUM_SEEN == Y[Y >= NUM_SEEN]
        for x in scores.values()
    )
    test = stats.ttest_rel(
        *(100 * correct.reshape(-1, 60).mean(axis=1) for correct in correct_by_arm)
    )
    gain = Scores.from_runs([make_results(scores)]).gains["all"]["zsl"]
    assert gain.p == pytest.approx(test.pvalue)
    bounds = gain.mean - gain.margin, gain.mean + gain.margin
    assert bounds == pytest.approx(tuple(test.confidence_interval()))


def test_h_gain_from_three_classes_is_exact_but_not_significant():
    scores = simulate_scores({"all": 3})
    scores["all"][:, NUM_SEEN + 1 :] -= 9
    scores["spot"] = scores["all"] + 9 * np.isin(np.arange(NUM_CLASSES), [21, 22, 23])[None]
    run = make_results(scores)
    gain = run["arms"]["spot"]["h"] - run["arms"]["all"]["h"]
    assert run["differences"]["all"]["mean"]["h"] == pytest.approx(gain) and gain > 20
    assert "No difference was found on this seed" in format_summary(run)


def test_gain_over_runs_matches_t_test_and_keeps_common_error():
    means = [1.0, 2.5, 0.4, 1.9]
    test, gain = stats.ttest_1samp(means, 0), Gain.from_runs([Gain(mean) for mean in means])
    assert (gain.p, gain.wins) == (pytest.approx(test.pvalue), 4)
    assert gain.mean + gain.margin == pytest.approx(test.confidence_interval().high)
    # Identical seeds do not reduce the error that is due to the sample of classes.
    assert Gain.from_runs([Gain(1.0, 0.8, 40)] * 9).error == pytest.approx(0.8)

    rng = np.random.default_rng(0)
    draws = rng.normal(0, 1, (400, 1)) + rng.normal(0, 0.5, (400, 3))
    signs = [
        Gain.from_runs([Gain(x, 1.25**0.5, 50) for x in seeds]).sign for seeds in draws.tolist()
    ]
    assert np.mean(np.abs(signs)) < 0.08


@pytest.mark.parametrize(
    ("signals", "used", "sentences"),
    [
        (
            {"all": 2, "trained": 3},
            "trained",
            ["Selection helped on this seed", "chance, which is 10."],
        ),
        ({"all": 2, "rule": 3}, "trained", ["No difference was found", "that of rule, though"]),
        ({"all": 2, "rule": 3}, "rule", ["spot is the fixed rule.", "Selection helped"]),
        ({"all": 4, "random": 2}, "trained", ["H is clearly below that of all."]),
        ({"all": 3, "inductive": 2}, "all", ["No selection was made", "Side information helped"]),
        ({"all": 2, "inductive": 3}, "inductive", ["no use for the side information"]),
    ],
)
def test_verdict_matches_simulated_gains(signals, used, sentences):
    text = format_summary(make_results(simulate_scores({"spot": 3} | signals), used=used))
    assert all(sentence in text for sentence in sentences)
    assert text.count("helped") == " ".join(sentences).count("helped")
    assert "Warning" not in text


@pytest.mark.parametrize(
    ("gain", "relation"), [(-9, "clearly below"), (1, "not clearly different")]
)
def test_verdict_compares_model_with_best_baseline_first(gain, relation):
    results = make_results(simulate_scores({"spot": 3, "all": 2}), used="trained")
    spot, error = results["arms"]["spot"], {"error": {"h": 2.0}, "df": {"h": 30}}
    results["validation"] = {"spot": {"zsl": 70.0, "h": 60.0}}
    results["baselines"] = {
        name: spot | {"h": h, "validation": {"h": validation_h}, "differences": error}
        for name, h, validation_h in (("ridge", spot["h"] - gain, 50.0), ("eszsl", 1.0, 65.0))
    }
    text = format_summary(results)
    assert f"H is {spot['h']:.1f}, {relation}" in text.partition("spot is the trained")[0]
    assert f"{spot['h'] - gain:.1f} for the best plain baseline, ridge." in text
    assert "H is 60.0, against 65.0 for the best plain baseline, eszsl." in text


@pytest.mark.parametrize(
    ("arms", "used", "sentences"),
    [
        (["rule"], "trained", "spot is mine.py:Mine.\nNo"),
        (["rule"], "rule", "spot is mine.py:Mine.\nThe arm rule is mine.py:Mine."),
        (["rule", "trained"], "rule", "spot is the fixed rule.\nThe arm trained is mine.py:Mine."),
        (["rule"], "all", "spot is the whole pool.\nThe arm rule is mine.py:Mine."),
    ],
)
def test_verdict_names_the_arm_of_the_plugin_selector(arms, used, sentences):
    run = make_results(simulate_scores(dict.fromkeys(["spot", "all", *arms], 3)), used=used)
    assert sentences in format_summary(
        run | {"config": CONFIG | {"selector": {"name": "mine.py:Mine"}}}
    )


def test_verdict_names_a_fixed_selector_and_nearest_is_no_control():
    scores = simulate_scores({"spot": 3, "rule": 3, "all": 2, "nearest": 4})
    run = make_results(scores, used="rule") | {"config": CONFIG | {"selector": {"name": "margin"}}}
    assert "spot is margin." in format_summary(run) and "Selection helped" in format_summary(run)


def test_results_without_standard_errors_never_report_helped():
    run = make_results(simulate_scores({"spot": 3, "all": 2}))
    assert "helped over 2 splits" in format_summary(
        aggregate_splits({"a": run, "b": run}, CONFIG, [])
    )
    for key in ("errors", "differences", "chance", "selector", "warnings"):
        del run[key]
    run["arms"]["all"]["kept_per_class"] = 16
    for legacy_results in (run, aggregate_splits({"a": run, "b": run}, CONFIG, [])):
        assert "no standard errors" in format_summary(
            legacy_results
        ) and "helped" not in format_summary(legacy_results)


def test_side_information_has_one_verdict_and_counts_real_rows_separately():
    run = make_results(simulate_scores({"spot": 3, "all": 2, "inductive": 2}))
    for name, arm in run["arms"].items():
        arm |= {"synthetic_per_class": 64, "real_per_class": 0 if name == "inductive" else 7}
    text = format_summary(run)
    assert text.count("that of inductive") == 1 and "all, inductive" not in text
    assert re.search(r"arm +synthetic +real +ZSL", text) and re.search(r"spot +64 +7 ", text)


def test_run_without_selection_prints_one_row():
    run = make_results(simulate_scores(dict.fromkeys(ARMS, 2)), used="all") | {
        "protocol": "examples"
    }
    assert re.findall(rf"^({'|'.join(ARMS)})  ", format_summary(run), re.M) == ["spot"]
    assert "tie" not in format_summary(run) and "protocol examples" in format_summary(run)


def test_warnings_report_collapse_unpredicted_classes_and_duplicate_vectors():
    scores = simulate_scores({"spot": 3})
    for offset, start in ((-4.0, "U has collapsed"), (4.0, "S has collapsed")):
        assert make_results(scores, {"spot": offset})["warnings"][0].startswith(start)
    scores["spot"][:, 7] = -9
    run = make_results(scores, data=make_dataset(np.eye(NUM_CLASSES)[[1, *range(1, NUM_CLASSES)]]))
    assert run["warnings"] == [
        "These classes have the same class vector: c0, c1.",
        "These seen classes are never predicted: c7 (60 test rows).",
    ]
    assert f"Warning: {run['warnings'][1]}" in format_summary(
        aggregate_splits({"a": run}, CONFIG, [])
    )
