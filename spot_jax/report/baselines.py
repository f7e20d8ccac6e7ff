"""Scores the plain baselines as the arms are scored: on the same episodes and test rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from spot_jax.classifiers.calibration import calibrate
from spot_jax.classifiers.linear import Linear
from spot_jax.classifiers.plain import PROBE
from spot_jax.classifiers.training import ScoreRequest, predict_rows
from spot_jax.core.mapping import map_nested
from spot_jax.core.metrics import Outcomes, Predictions
from spot_jax.core.types import Params, Rows
from spot_jax.method import plain
from spot_jax.method.arms import choose_run_offset
from spot_jax.method.runs import REAL, PooledRun
from spot_jax.report.predictions import ArmPredictions


class BaselineResult(NamedTuple):
    """A baseline's offset, its validation scores, and its predictions if there are test rows."""

    offset: float
    validation: dict[str, Any]
    predictions: ArmPredictions | None


def evaluate_baselines(
    runs: Sequence[PooledRun], tests: Sequence[Rows | None]
) -> list[dict[str, BaselineResult]]:
    """Each run's baselines by name, given its test rows in its feature space."""
    plain.prepare_tasks(
        [(run, x) for run in filter(plain.list_baselines, runs) for x in (*run.scoring, run.real)]
    )
    groups = {
        (run, name): _build_requests(run, name, values, test)
        for run, options, test in zip(runs, plain.tune_options(runs), tests, strict=True)
        for name, values in options.items()
    }
    predictions = map_nested(predict_rows, (requests for _, requests in groups.values()))
    results: dict[PooledRun, dict[str, BaselineResult]] = {run: {} for run in runs}
    for ((run, name), group), x in zip(groups.items(), predictions, strict=True):
        results[run][name] = _build_result(run, name, *group, x)
    return list(results.values())


def summarise_validation(
    outcomes: Sequence[Outcomes], unseen_share: float | None
) -> dict[str, Any]:
    """The validation scores of `results.json`. They are None without episodes."""
    if not outcomes:
        return dict.fromkeys(("zsl", "h", "accuracy"))
    offset, zsl, h = calibrate(outcomes, unseen_share)
    return {"zsl": zsl, "h": h, "accuracy": _compute_accuracy(outcomes, offset)}


def _compute_accuracy(outcomes: Sequence[Outcomes], offset: float) -> float:
    correct = [x.compute_correct_mask(offset) for x in outcomes]
    return float(100 * sum(x.mean() for x in correct) / len(correct))


def _build_requests(
    run: PooledRun, name: str, options: dict[str, float], test: Rows | None
) -> tuple[Params, list[ScoreRequest]]:
    """The real task's params, and requests for each scoring episode and then any test rows."""
    requests = []
    for pooled in (*run.scoring, run.real):
        params = plain.prepare_tasks([(run, pooled)])[0].fit_params(name, options)
        if rows := test if pooled.name == REAL else run.projected[pooled.name].held_out:
            requests.append(ScoreRequest(Linear("float32"), params, pooled.task, rows))
    return params, requests


def _build_result(
    run: PooledRun,
    name: str,
    params: Params,
    requests: list[ScoreRequest],
    predictions: list[Predictions],
) -> BaselineResult:
    outcomes = [
        x.compare_with_labels(request.rows.labels, request.task.num_seen)
        for request, x, _ in zip(requests, predictions, run.scoring, strict=False)
    ]
    offset, unseen_share = 0.0, run.recipe.unseen_share
    validation = summarise_validation(() if name == PROBE else outcomes, unseen_share)
    if outcomes and name == PROBE:
        validation["accuracy"] = _compute_accuracy(outcomes, offset)
    elif outcomes:
        base = choose_run_offset(run, run.projected[REAL].task, params, outcomes)
        offset = base.compute_value(unseen_share)
    if len(requests) == len(outcomes):
        return BaselineResult(offset, validation, None)
    labels, num_seen = requests[-1].rows.labels, run.task.num_seen
    test = ArmPredictions.from_predictions(predictions[-1], labels, num_seen, offset)
    return BaselineResult(offset, validation, test)
