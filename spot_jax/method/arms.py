"""The pipeline that all arms share: fit on a selection, validate on the episodes, and calibrate."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers.base import Classifier, flatten_pool
from spot_jax.classifiers.calibration import Calibration, calibrate, is_clearly_better
from spot_jax.classifiers.offset import Offset, choose_offset, estimate_correction
from spot_jax.classifiers.training import (
    FitRequest,
    ScoreRequest,
    compute_outcomes,
    fit_classifiers,
)
from spot_jax.core.mapping import map_nested
from spot_jax.core.metrics import Outcomes
from spot_jax.core.stages import Scope, log_progress, run_stage
from spot_jax.core.types import Params, Pool, PooledTask, Selection, Task
from spot_jax.method.choices import CountChoice, select_candidates
from spot_jax.method.runs import REAL, PooledRun

_MAX_CALIBRATION_CLASSES = 1025
_MAX_OFFSET_FACTOR, _OFFSET_PRIOR_ROWS = 0.7, 3


class Trial(NamedTuple):
    """A selection from the pool of an episode or of the real task.

    Attributes:
      is_scored: [N], which of an episode's held-out rows are scored; None for all.
      is_full_pool: whether it keeps every candidate, so that runs can share its fit.
    """

    pooled: PooledTask
    selection: Selection
    is_scored: np.ndarray | None = None
    is_full_pool: bool = False


class ArmFit(NamedTuple):
    """An arm's outcomes on its episodes, and its classifier's params for any real task."""

    outcomes: list[Outcomes]
    params: Params


class Arm(NamedTuple):
    """A selection from the real task's pool, the classifier that it trains, and its validation.

    Attributes:
      calibration: the offset that it uses, and the episodes' ZSL and H at their own best offset.
      offset: where it has episodes, that offset before any `classifier.unseen_share`.
    """

    trial: Trial
    params: Params
    calibration: Calibration
    episodes: list[Trial]
    outcomes: list[Outcomes]
    offset: Offset | None = None

    @property
    def base_offset(self) -> float:
        """The offset that aims at H, whatever `classifier.unseen_share` is."""
        return self.offset.value if self.offset else self.calibration.offset

    @property
    def pool(self) -> Pool:
        return self.trial.pooled.pool

    @property
    def keep(self) -> np.ndarray:
        return self.trial.selection.keep


class ArmRequest[Plan](NamedTuple):
    """A run's arms by name, whose fits are the stage `stage`."""

    run: PooledRun
    scope: Scope
    stage: str
    arms: Mapping[str, Plan]


def train_arms(requests: Sequence[ArmRequest[CountChoice]]) -> list[dict[str, Arm]]:
    """The arms that select from the generator's pools."""
    arms = [(x.run, choice) for x in requests for choice in x.arms.values()]
    trials = iter(_select_trials(arms))
    plans = [
        ArmRequest(x.run, x.scope, x.stage, {name: next(trials) for name in x.arms})
        for x in requests
    ]
    return [
        {name: create_arm(plan.run, plan.arms[name], fit) for name, fit in fits.items()}
        for plan, fits in zip(plans, fit_arms(plans), strict=True)
    ]


def fit_arms(requests: Sequence[ArmRequest[list[Trial]]]) -> list[dict[str, ArmFit]]:
    """Fits a classifier to each trial. An episode's is scored, and the real task's is returned."""
    stage_requests = (x.run.stages.request(x.scope, x.stage, x.run, x.arms) for x in requests)
    return [
        {name: _parse_fits(results[name], trials) for name, trials in request.arms.items()}
        for request, results in zip(
            requests, run_stage(_fit_arms, stage_requests, persist=True), strict=True
        )
    ]


def create_arm(run: PooledRun, trials: Sequence[Trial], fit: ArmFit) -> Arm:
    """The arm of `trials`, which are the episodes' and last the real task's."""
    *episodes, real = trials
    if not fit.outcomes:
        calibration = calibrate_on_candidates(run.classifier, fit.params, real.pooled)
        return Arm(real, fit.params, calibration, episodes, [])
    offset = choose_run_offset(run, run.real.task, fit.params, fit.outcomes)
    calibration = calibrate(fit.outcomes, run.recipe.unseen_share)
    calibration = calibration._replace(offset=offset.compute_value(run.recipe.unseen_share))
    return Arm(real, fit.params, calibration, episodes, fit.outcomes, offset)


def choose_run_offset(
    run: PooledRun, task: Task, params: Params, outcomes: Sequence[Outcomes]
) -> Offset:
    """The offset for `params`, which score the real `task`, from the scoring episodes' outcomes."""
    class_count = run.scoring[0].task.num_unseen
    return choose_offset(outcomes, estimate_correction(params, task, class_count))


def choose_arm(
    outcomes: Mapping[str, list[Outcomes]], default: str, thresholds: Mapping[str, float]
) -> str:
    """`default`, or the best arm that validates `thresholds[name]` standard errors better."""
    better = [
        name
        for name, threshold in thresholds.items()
        if name != default and is_clearly_better(outcomes[name], outcomes[default], threshold)
    ]
    return max(better, key=lambda name: calibrate(outcomes[name]).validation_score, default=default)


def calibrate_on_candidates(
    classifier: Classifier, params: Params, real: PooledTask
) -> Calibration:
    """Without episodes there are no scores, and the offset is fitted to rows and candidates."""
    if not real.task.num_unseen:
        return Calibration(0.0, np.nan, np.nan)
    # Each row is scored against every class, so a bounded sample keeps the cost linear.
    sample = slice(None, None, len(real.pool.classes) // _MAX_CALIBRATION_CLASSES + 1)
    pool = Pool(np.asarray(real.pool.x)[sample], real.pool.classes[sample])
    row_sets = real.task.rows, flatten_pool(pool, real.full_pool_weights[sample])
    outcomes = compute_outcomes([ScoreRequest(classifier, params, real.task, x) for x in row_sets])
    offset = calibrate([Outcomes(*map(np.concatenate, zip(*outcomes, strict=True)))]).offset
    if real.task.plain_kernel is not None:
        # These members fit their training rows closely, so that offset is too high.
        row_count = np.median(np.bincount(real.task.rows.labels))
        offset *= float(_MAX_OFFSET_FACTOR * row_count / (row_count + _OFFSET_PRIOR_ROWS))
    return Calibration(offset, np.nan, np.nan)


def _select_trials(arms: Sequence[tuple[PooledRun, CountChoice]]) -> list[list[Trial]]:
    """For each arm, a trial for each of its run's scoring episodes, and last for the real task."""
    groups = [
        [(choice, run.stages, pooled) for pooled in (*run.scoring, run.real)]
        for run, choice in arms
    ]
    return [
        [
            Trial(pooled, selection, is_full_pool=bool(selection.keep.all()))
            for (_, _, pooled), selection in zip(group, selections, strict=True)
        ]
        for group, selections in zip(groups, map_nested(select_candidates, groups), strict=True)
    ]


def _fit_arms(requests: Sequence[tuple[PooledRun, Mapping[str, list[Trial]]]]) -> list[Params]:
    """For each run, by arm and task name: an episode's outcomes, or the real task's params."""
    names = ", ".join(dict.fromkeys(name for _, arms in requests for name in arms))
    log_progress((run.stages for run, _ in requests), f"classifier: fitting the arms {names}")
    pairs = [(run, trial) for run, arms in requests for trials in arms.values() for trial in trials]
    fits = fit_classifiers(
        [
            FitRequest(
                run.classifier, run.stages, x.pooled, None if x.is_full_pool else x.selection
            )
            for run, x in pairs
        ]
    )
    score_requests = [
        ScoreRequest(run.classifier, params, x.pooled.task, x.pooled.held_out)
        for (run, x), params in zip(pairs, fits, strict=True)
        if x.pooled.name != REAL
    ]
    outcomes = iter(compute_outcomes(score_requests))
    results = (
        params if x.pooled.name == REAL else next(outcomes).select_rows(x.is_scored)._asdict()
        for (_, x), params in zip(pairs, fits, strict=True)
    )
    return [
        {name: {x.pooled.name: next(results) for x in trials} for name, trials in arms.items()}
        for _, arms in requests
    ]


def _parse_fits(results: Params, trials: Sequence[Trial]) -> ArmFit:
    names = [trial.pooled.name for trial in trials if trial.pooled.name != REAL]
    return ArmFit([Outcomes(**results[name]) for name in names], results.get(REAL, {}))
