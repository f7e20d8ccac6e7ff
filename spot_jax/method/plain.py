"""Tunes a run's plain baselines on its episodes, and makes them ensemble members."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy  # Its submodules load on first use.

from spot_jax.classifiers import plain
from spot_jax.classifiers.calibration import calibrate
from spot_jax.classifiers.ensemble import is_ensemble
from spot_jax.classifiers.plain import COSINE, OPTIONS, PROBE, KnownMeans
from spot_jax.classifiers.plain_members import (
    PARTIAL_MEMBERS,
    Options,
    PlainTask,
    remove_weights,
    select_baselines,
    sum_members,
)
from spot_jax.core.mapping import map_nested, map_portable
from spot_jax.core.metrics import Outcomes, Predictions
from spot_jax.core.stages import Scope, map_requests, run_stage
from spot_jax.core.types import PooledTask
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.method.projection import fingerprint_space
from spot_jax.method.runs import REAL, PooledRun

MAX_WIDTH = 4096  # Of the feature space. The eigendecompositions are cubic in it.
_MAX_GRID_SCORES, _MIN_GRID_ROWS = 2**17, 256  # For each episode and setting of the options.
_SMOOTHING = 0.5  # In steps of the grid. Of equal scores, the one among good neighbours wins.


def list_baselines(run: PooledRun) -> list[str]:
    """The names of the run's plain baselines."""
    if run.projected[REAL].task.rows.x.shape[1] > MAX_WIDTH:
        return []
    return [x for x in OPTIONS if x != COSINE or run.get_raw_space(REAL).has_cosine]


def prepare_tasks(requests: Sequence[tuple[PooledRun, PooledTask]]) -> list[PlainTask]:
    """The `PlainTask` of each run's real task or episode."""
    stage_requests = (
        run.stages.request(
            Scope.EPISODES,
            f"plain/{x.name}/{fingerprint_space(run.encodings[x.name].space)}",
            *(run, x.name),
        )
        for run, x in requests
    )
    return run_stage(_prepare_tasks, stage_requests)


def tune_options(runs: Sequence[PooledRun]) -> list[Options]:
    """For each run and baseline, the options that validate best on the tuning episodes."""
    requests = (
        run.stages.request(
            Scope.EPISODES, f"plain-options/{fingerprint_space(run.encodings[REAL].space)}", run
        )
        for run in runs
    )
    return run_stage(lambda missing: _tune_options([run for (run,) in missing]), requests)


def list_members(run: PooledRun, options: Options) -> Options:
    """The ensemble's plain members, given the options of the run's baselines."""
    # The probe is left out, since `mahalanobis` scores the seen classes much as it does.
    members = {name: values for name, values in options.items() if name != PROBE}
    if COSINE in members and run.get_raw_space(REAL).normalized and run.tuning_episodes:
        members |= {name: options[baseline] for name, (baseline, _) in PARTIAL_MEMBERS.items()}
    return members


def fit_member_kernels(
    run: PooledRun, pooled: PooledTask, options: Options, known: KnownMeans | None = None
) -> dict[str, np.ndarray]:
    """The kernel of each baseline in `options`, for the embedded rows of `pooled`."""
    if not (members := select_baselines(options)):
        return {}
    encoding, (task,) = run.encodings[pooled.name], prepare_tasks([(run, pooled)])
    fit_kernels = partial(task.fit_member_kernels, members, encoding.embedding["whitening"], known)
    if known:  # No other call has the same means, so there is nothing to cache.
        return fit_kernels()
    settings = sorted((name, sorted(values.items())) for name, values in members.items())
    stage = f"plain-kernels/{pooled.name}/{fingerprint_space(encoding.space)}/{settings}"
    return run_stage(map_requests(fit_kernels), [run.stages.request(Scope.EMBEDDING, stage)])[0]


def has_plain_members(run: PooledRun) -> bool:
    """Whether the run's tuned classifier adds plain baselines."""
    return is_ensemble(run.classifier) and bool(select_baselines(run.tuning or {}))


def attach_kernel(
    run: PooledRun, pooled: PooledTask, known: KnownMeans | None = None
) -> PooledTask:
    """`pooled` with its `Task.plain_kernel` under the run's tuning, if that has plain members."""
    if not (run.tuning and has_plain_members(run)):
        return pooled
    kernels = fit_member_kernels(run, pooled, remove_weights(run.tuning), known)
    kernel = sum_members(run.tuning, kernels, pooled.task.num_seen)
    return pooled.replace(task=pooled.task.replace(plain_kernel=kernel))


def _prepare_tasks(requests: Sequence[tuple[PooledRun, str]]) -> list[PlainTask]:
    all_statistics = plain.compute_statistics(run.projected[name].task for run, name in requests)
    return [
        PlainTask.create(statistics, run.get_raw_space(name), run.get_raw_vectors(name))
        for (run, name), statistics in zip(requests, all_statistics, strict=True)
    ]


def _tune_options(runs: Sequence[PooledRun]) -> list[Options]:
    searches = [
        (run, name)
        for run in runs
        for name in list_baselines(run)
        if OPTIONS[name] and run.tuning_episodes
    ]
    groups = ([(run, x, name) for x in run.tuning_episodes] for run, name in searches)
    outcomes = dict(zip(searches, map_nested(_validate_grids, groups), strict=True))
    return [
        {
            name: _choose_options(name, outcomes[run, name])
            if (run, name) in outcomes
            else plain.get_default_options(name)
            for name in list_baselines(run)
        }
        for run in runs
    ]


def _validate_grids(requests: Sequence[tuple[PooledRun, PooledTask, str]]) -> list[list[Outcomes]]:
    """For each episode and baseline, the outcomes at each of `plain.list_options`."""
    calls, labels = [], []
    for (run, episode, name), task in zip(
        requests, prepare_tasks([(run, x) for run, x, _ in requests]), strict=True
    ):
        rows, y = run.projected[episode.name].held_out, episode.held_out.labels
        count = max(_MAX_GRID_SCORES // episode.task.num_classes, _MIN_GRID_ROWS)
        # The seen and the unseen classes each get half of the rows, as far as they have them.
        is_unseen = y >= episode.task.num_seen
        class_counts = np.where(is_unseen, episode.task.num_unseen, episode.task.num_seen)
        indices = np.argsort(rank_in_class(y) * class_counts + ~is_unseen, kind="stable")[:count]
        labels.append(y[indices])
        indices = np.pad(indices, (0, min(count, len(rows.y)) - len(indices)))
        calls.append(plain.bind_grid_prediction(task.statistics, name, rows.x, indices))
    return [
        [
            Predictions(*parts).compare_with_labels(y, episode.task.num_seen)
            for parts in zip(*predictions, strict=True)
        ]
        for (_, episode, _), y, predictions in zip(
            requests, labels, map_portable(calls), strict=True
        )
    ]


def _choose_options(name: str, episodes: Sequence[list[Outcomes]]) -> dict[str, float]:
    def score_outcomes(outcomes: Sequence[Outcomes]) -> float:
        if name == PROBE:
            return sum(x.compute_row_weights(~x.is_unseen) @ x.group_correct for x in outcomes)
        return calibrate(outcomes).validation_score

    scores = np.array([score_outcomes(x) for x in zip(*episodes, strict=True)])
    grid = scores.reshape([len(values) for values in OPTIONS[name].values()])
    return plain.list_options(name)[scipy.ndimage.gaussian_filter(grid, _SMOOTHING).argmax()]
