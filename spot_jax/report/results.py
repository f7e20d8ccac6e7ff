"""Evaluates runs on the test rows, and builds the scores of `results.json`, in percent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from spot_jax.classifiers.plain import PROBE
from spot_jax.classifiers.training import ScoreRequest, predict_rows
from spot_jax.core.linear import map_blocks, normalize_rows
from spot_jax.core.mapping import map_nested
from spot_jax.core.metrics import Predictions
from spot_jax.core.types import NO_ROWS, Rows
from spot_jax.data.dataset import Dataset
from spot_jax.method.arms import Arm
from spot_jax.method.encoding import embed_parts
from spot_jax.method.projection import Projection, project_rows
from spot_jax.method.trained import Trained
from spot_jax.report.baselines import BaselineResult, evaluate_baselines, summarise_validation
from spot_jax.report.predictions import ArmPredictions, compute_row_error
from spot_jax.report.scores import TEST, Scores, get_selector_arm
from spot_jax.report.statistics import ACCURACIES, serialize_gains
from spot_jax.report.text import format_names

_BLOCK_ROWS = 1024
_SCORE_KEYS = (
    *ACCURACIES,
    "accuracy",
    "ausuc",
    "unseen_uncalibrated",
    "seen_uncalibrated",
    "h_uncalibrated",
)
_COLLAPSE_RATIO = 1 / 5  # U or S below this fraction of the other has collapsed.
_MIN_ROWS_TO_WARN, _MAX_LISTED_CLASSES = 20, 5
_VALIDATION_ONLY_NOTE = (
    "There are no test rows to score, so the scores are a validation estimate, from seen classes "
    "that played unseen. It leans high, since the same rows chose the calibration and the count "
    "kept."
)
_ALL_SEEN_NOTE = (
    "Every class has training rows, so none is unseen. Validation scores and selection apply to "
    "classes that you add later. To test on unseen classes, set data.splits=random."
)


class Evaluation(NamedTuple):
    """A trained run, its scores for `results.json`, and what its report needs of the test rows.

    Attributes:
      predictions: by arm; empty without test rows.
      test: the embedded test rows.
    """

    trained: Trained
    dataset: Dataset
    scores: dict[str, Any]
    predictions: dict[str, ArmPredictions]
    test: Rows


def evaluate_runs(runs: Sequence[Trained], datasets: Sequence[Dataset]) -> list[Evaluation]:
    """Scores each distinct arm once on the test rows. Scores that cannot be measured are None."""
    pairs = list(zip(runs, datasets, strict=True))
    projections = (
        [
            Projection(
                x.run,
                x.encoding.space,
                "test",
                data.test.replace(x=x.run.upload("test", data.test.x)),
            )
        ]
        if len(data.test.y)
        else []
        for x, data in pairs
    )
    projected_tests = map_nested(project_rows, projections)
    baselines = evaluate_baselines(
        [x.run for x in runs], [rows[0] if rows else None for rows in projected_tests]
    )
    groups = zip(runs, projected_tests, strict=True)
    tests = map_nested(
        embed_parts, ([(x.encoding, rows) for rows in projected] for x, projected in groups)
    )
    arms = [list({id(arm): arm for arm in x.arms.values()}.values()) for x in runs]
    score_requests = (
        [
            ScoreRequest(x.run.classifier, arm.params, x.run.real.task, rows)
            for rows in test
            for arm in run_arms
        ]
        for x, run_arms, test in zip(runs, arms, tests, strict=True)
    )
    evaluations = []
    for (trained, dataset), run_arms, test, run_baselines, raw_predictions in zip(
        pairs, arms, tests, baselines, map_nested(predict_rows, score_requests), strict=True
    ):
        predictions_by_id = {
            id(arm): ArmPredictions.from_predictions(
                x, dataset.test.labels, dataset.task.num_seen, arm.calibration.offset
            )
            for arm, x in zip(run_arms, raw_predictions, strict=False)
        }
        predictions = {
            name: predictions_by_id[id(arm)] for name, arm in trained.arms.items() if test
        }
        evaluations.append(
            _evaluate_run(
                trained, dataset, predictions, run_baselines, test[0] if test else NO_ROWS
            )
        )
    return evaluations


def _evaluate_run(
    trained: Trained,
    dataset: Dataset,
    predictions: dict[str, ArmPredictions],
    baselines: dict[str, BaselineResult],
    test: Rows,
) -> Evaluation:
    generator, validated = trained.encoding.generator, bool(trained.run.scoring)
    scored_on = "test" if predictions else "validation" if validated else None
    notes = [_VALIDATION_ONLY_NOTE] if scored_on == "validation" else []
    if not dataset.task.num_unseen:
        notes.append(_ALL_SEEN_NOTE)
    elif predictions and len(sides := np.unique(predictions["spot"].outcomes.is_unseen)) == 1:
        notes.append(
            f"All test rows are of {'unseen' if sides[0] else 'seen'} classes, so H is unknown."
        )
    if predictions and trained.encoding.space.vector_projected:
        predictions["nearest"] = _predict_nearest(dataset)
    test_scores = score_predictions(predictions, dataset)
    if "nearest" in predictions:
        untrained = dict.fromkeys(_SCORE_KEYS) | {"calibration": 0.0, "kept_per_class": 0.0}
        test_scores[TEST]["nearest"] = untrained | test_scores[TEST]["nearest"]
    for name, arm in trained.arms.items():
        arm_metadata = {"calibration": float(arm.calibration.offset), **_count_kept(trained, arm)}
        test_scores[TEST][name] = (
            dict.fromkeys(_SCORE_KEYS) | test_scores[TEST].get(name, {}) | arm_metadata
        )
    unseen_share = trained.run.recipe.unseen_share
    scores = {
        "scored_on": scored_on,
        "validated": validated,
        "protocol": trained.protocol,
        "selector": {"used": trained.used, **_compare_selector(trained, predictions)},
        **test_scores,
        "validation": {
            name: summarise_validation(arm.outcomes if validated else (), unseen_share)
            for name, arm in trained.arms.items()
        },
        "validation_chance": 100 / trained.run.scoring[0].task.num_unseen if validated else None,
        "baselines": {
            name: _serialize_baseline(name, x, predictions.get("spot"))
            for name, x in baselines.items()
        },
        "classifier": jax.tree.map(lambda number: np.asarray(number).item(), trained.run.tuning),
        "generator": {"standing": generator.provenance},
        "notes": notes + generator.notes(trained.run.real.task),
        "count_search": {
            f"best-{n}": {"zsl": x.zsl, "h": x.h}
            for n, x in trained.choices["rule"].count_search.items()
        },
        "space": trained.run.space_name,
        "generator_steps": trained.run.generator_steps,
    }
    return Evaluation(trained, dataset, scores, predictions, test)


def _count_kept(trained: Trained, arm: Arm) -> dict[str, float]:
    """The arm's mean number of rows for an unseen class. Side information adds real ones."""
    kept, class_count = arm.keep > 0, max(len(arm.keep), 1)
    total = float(kept.sum() / class_count)
    if not trained.side:
        return {"kept_per_class": total}
    has_side = any(arm is x for x in trained.side.arms.values())
    real = float(kept[np.asarray(arm.pool.source) < 0].sum() / class_count) if has_side else 0.0
    return {
        "kept_per_class": real if has_side else total,
        "synthetic_per_class": total - real,
        "real_per_class": real,
    }


def _compare_selector(
    trained: Trained, predictions: Mapping[str, ArmPredictions]
) -> dict[str, Any]:
    """The selector's gains over the other arms, if validation has made a control `spot`."""
    arm = get_selector_arm(trained.arms)
    if trained.used in ("trained", arm) or arm not in predictions:
        return {}
    others = (name for name in predictions if name not in ("spot", "trained"))
    gains = {name: predictions[arm].compute_gains_over(predictions[name]) for name in others}
    return {"differences": serialize_gains(gains, ("mean", "error", "df"))}


def _serialize_baseline(
    name: str, result: BaselineResult, spot: ArmPredictions | None
) -> dict[str, Any]:
    """An arm's keys, the "validation" scores, and the "differences" of `spot` minus it."""
    scores, gains = dict[str, Any].fromkeys(_SCORE_KEYS), {}
    if spot and result.predictions:
        scores |= result.predictions.compute_accuracies()
        gains = spot.compute_gains_over(result.predictions)
    if name == PROBE:  # It does not rank the unseen classes.
        scores["zsl"], gains = None, {key: x for key, x in gains.items() if key != "zsl"}
    return scores | {
        "calibration": result.offset,
        "kept_per_class": 0.0,
        "validation": result.validation,
        "differences": serialize_gains({name: gains}, ("mean", "error", "df"))[name],
    }


def score_predictions(
    predictions: Mapping[str, ArmPredictions], dataset: Dataset
) -> dict[str, Any]:
    """The entries of `results.json` that depend only on `dataset` and the arms' `predictions`."""
    gains = {
        name: predictions["spot"].compute_gains_over(x)
        for name, x in predictions.items()
        if name != "spot"
    }
    scores = {
        "chance": 100 / dataset.task.num_unseen if dataset.task.num_unseen else None,
        TEST: {name: arm.compute_accuracies() for name, arm in predictions.items()},
        "errors": {
            name: {
                key: compute_row_error(x, arm.outcomes.y)
                for key, x in arm.compute_contributions().items()
            }
            for name, arm in predictions.items()
        },
        "differences": serialize_gains(gains, ("mean", "error", "df")),
    }
    warnings = [f"{clause[0].upper()}{clause[1:]}." for clause in dataset.check()]
    if predictions:
        warnings += _iter_warnings(Scores.from_runs([scores]), predictions["spot"], dataset)
    return scores | {"warnings": warnings}


def _predict_nearest(dataset: Dataset) -> ArmPredictions:
    """Predicts by the highest cosine to a class vector, for rows and vectors from one encoder."""
    vectors = normalize_rows(np.asarray(dataset.task.class_vectors))
    num_seen = dataset.task.num_seen

    def predict_block(x: np.ndarray) -> Predictions:
        scores = normalize_rows(dataset.restore_offset(x)) @ vectors.T
        return Predictions.from_scores(scores, scores[:, num_seen:])

    x, y = dataset.test.unpadded()
    return ArmPredictions.from_predictions(
        map_blocks(predict_block, x, _BLOCK_ROWS), y, num_seen, 0.0
    )


def _iter_warnings(scores: Scores, predictions: ArmPredictions, dataset: Dataset) -> Iterator[str]:
    """Warnings that `spot`'s classifier is near chance, collapsed, or never predicts a class."""
    spot, num_seen = scores.mean[TEST]["spot"], dataset.task.num_seen
    if scores.is_near_chance and dataset.task.num_unseen > 1:
        yield (
            f"ZSL is {spot['zsl']:.1f}, where guessing gives {scores.chance:.3g}: the unseen "
            "classes are hardly told apart. Check that the class vectors describe what the "
            "features show."
        )
    for side, other in (("unseen", "seen" if "seen" in spot else "zsl"), ("seen", "unseen")):
        if side in spot and spot[side] < _COLLAPSE_RATIO * spot.get(other, 0):
            yield (
                f"{ACCURACIES[side]} has collapsed: it is {spot[side]:.1f}, and "
                f"{ACCURACIES[other]} is {spot[other]:.1f}. Rows of {side} classes are rarely "
                "named correctly among all classes."
            )
    row_counts, predicted_counts = (
        np.bincount(y, minlength=num_seen) for y in (predictions.outcomes.y, predictions.predicted)
    )
    if len(
        never_predicted := np.flatnonzero(
            (row_counts[:num_seen] >= _MIN_ROWS_TO_WARN) & (predicted_counts[:num_seen] == 0)
        )
    ):
        never_predicted = never_predicted[np.argsort(-row_counts[never_predicted], kind="stable")]
        names = [f"{dataset.class_names[n]} ({row_counts[n]:,} test rows)" for n in never_predicted]
        yield f"These seen classes are never predicted: {format_names(names, _MAX_LISTED_CLASSES)}."
