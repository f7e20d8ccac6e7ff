"""Tunes each run's classifier on the full pools of its tuning episodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers import ensemble
from spot_jax.classifiers.ensemble import DEFAULT_TUNING, LinearEnsemble
from spot_jax.classifiers.linear import Linear
from spot_jax.classifiers.plain import COSINE, KnownMeans
from spot_jax.classifiers.plain_members import (
    PARTIAL_MEMBERS,
    Options,
    remove_weights,
    select_baselines,
)
from spot_jax.classifiers.reference import ReferenceSoftmax
from spot_jax.classifiers.training import FitRequest, fit_classifiers
from spot_jax.classifiers.weighting import (
    ScoredEpisode,
    compute_rescaled_loss,
    fit_group_weights,
    fit_member_weights,
)
from spot_jax.core.device_arrays import download
from spot_jax.core.mapping import map_nested
from spot_jax.core.stages import Scope, log_progress, run_stage
from spot_jax.core.types import Params, PooledTask, Rows, Selection
from spot_jax.method import plain
from spot_jax.method.runs import REAL, PooledRun

_MIN_SURROGATE_LOSS_RATIO = 1.5  # Of the stored weights to those refitted on surrogate rows.
_MIN_GROUP_CLASSES, _MIN_GROUP_ROWS = 30, 30  # Held-out classes, and training rows a class.
_PRIOR_CLASSES = 4  # The prior's weights count as much as this many held-out classes.
_PRIOR_ROWS = 16  # Without episodes, the rows a class at which they count as much as the cosine.
_DEFAULT_STD = 3.0  # Of the scores without episodes, so that their softmax is not near-uniform.
_MAX_STD_ROWS = 512


class TuningEpisode(NamedTuple):
    """An episode with the rows to score, and any selection and side information of its pool."""

    pooled: PooledTask
    rows: Rows
    selection: Selection | None = None
    known_means: KnownMeans | None = None


class _WeightRequest(NamedTuple):
    """A run's members with their options, and the episodes to fit the members' weights to."""

    run: PooledRun
    options: Options
    episodes: list[TuningEpisode]


def tune_classifiers(runs: Sequence[PooledRun]) -> list[PooledRun]:
    """The runs, each with its `tuning`."""
    requests = (run.stages.request(Scope.CLASSIFIER, "tuning", run) for run in runs)
    tunings = run_stage(
        lambda missing: _tune_runs([run for (run,) in missing]), requests, persist=True
    )
    runs = [replace(run, tuning=x) for run, x in zip(runs, tunings, strict=True)]
    plain.prepare_tasks(  # All at once, before `apply_tuning` takes them one by one.
        [(x, task) for x in filter(plain.has_plain_members, runs) for task in (*x.scoring, x.real)]
    )
    return list(map(apply_tuning, runs, tunings, strict=True))


def apply_tuning(run: PooledRun, tuning: Params) -> PooledRun:
    """`run` with `tuning`, and with its plain members' sum in each task."""
    run = replace(run, tuning=tuning)
    scoring, reward, seen_episodes, (real,) = (
        [plain.attach_kernel(run, x) for x in tasks]
        for tasks in (run.scoring, run.reward, run.seen_episodes, [run.real])
    )
    return replace(run, scoring=scoring, reward=reward, seen_episodes=seen_episodes, real=real)


def refit_weights(requests: Sequence[tuple[PooledRun, list[TuningEpisode]]]) -> list[Params]:
    """Each run's `tuning`, with the members' weights fitted to other episodes.

    A run on surrogate rows keeps the weights of its real rows, unless their loss is far higher.
    """
    weight_requests = [_WeightRequest(run, remove_weights(run.tuning), x) for run, x in requests]
    scored_episodes, tunings = _fit_members(weight_requests), []
    fits = fit_member_weights(scored_episodes, list(map(_scale_prior, weight_requests)))
    for (run, options, _), episodes, fit in zip(
        weight_requests, scored_episodes, fits, strict=True
    ):
        tunings.append(_build_tuning(options, weight=fit.weights))
        if run.recipe.has_surrogate_rows and run.tuning:
            weights = np.array([run.tuning[name]["weight"] for name in options])
            if compute_rescaled_loss(episodes, weights) < _MIN_SURROGATE_LOSS_RATIO * fit.loss:
                tunings[-1] = run.tuning
    return tunings


def _tune_runs(runs: Sequence[PooledRun]) -> list[Params]:
    log_progress((run.stages for run in runs), "classifier: tuning on whole pools")
    ensembles = [x for x in runs if ensemble.is_ensemble(x.classifier) and x.tuning_episodes]
    tunings = dict(zip(ensembles, _tune_ensembles(ensembles), strict=True))
    return [tunings[run] if run in tunings else _tune_single_run(run) for run in runs]


def _tune_single_run(run: PooledRun) -> Params:
    classifier, episodes = run.classifier.rewarded(), run.tuning_episodes
    if not isinstance(classifier, LinearEnsemble):
        episodes = episodes if type(classifier) is ReferenceSoftmax else download(episodes)
        return classifier.tune(run.stages.key("tuning"), episodes)
    (options,) = _list_options([run])
    if select_baselines(options):
        return _build_prior_tuning(run, options)
    if "discriminant" in classifier.members:  # Without episodes, only cosines have a known scale.
        return DEFAULT_TUNING
    return {name: values | {"weight": 1.0} for name, values in options.items()}


def _build_prior_tuning(run: PooledRun, options: Options) -> Params:
    """Without episodes, the prior's members, by the deviation of their scores on the training rows.

    In a shared space the cosine leads, and the discriminant gains weight with the rows a class.
    """
    x, y = run.real.task.rows.unpadded()
    fractions = dict(zip(options, _compute_prior(run, options), strict=True))
    if fractions.get(COSINE) == 1 and "discriminant" in fractions:
        fractions["discriminant"] = (rows := np.median(np.bincount(y))) / (rows + _PRIOR_ROWS)
    if "discriminant" not in fractions:  # The members of `classifier.name` replace it.
        fractions |= dict.fromkeys(_get_members(run), max(fractions.values()))
    options = {name: values for name, values in options.items() if fractions[name]}
    (kernels,) = _fit_kernels([(run, options, TuningEpisode(run.real, run.real.task.rows))])
    stds = (x[:: len(x) // _MAX_STD_ROWS + 1] @ kernels.swapaxes(1, 2)).std(axis=2).mean(1)
    scale = _DEFAULT_STD / sum(fractions.values())
    return {
        name: values | {"weight": scale * fractions[name] / (std or np.inf)}
        for (name, values), std in zip(options.items(), stds, strict=True)
    }


def _tune_ensembles(runs: Sequence[PooledRun]) -> list[Params]:
    """The members' weights that maximise the likelihood of their sum on the tuning episodes."""
    requests = [
        _WeightRequest(run, options, [TuningEpisode(x, x.held_out) for x in run.tuning_episodes])
        for run, options in zip(runs, _list_options(runs), strict=True)
    ]
    grouped: list[tuple[_WeightRequest, list[ScoredEpisode]]] = []
    pooled: list[tuple[_WeightRequest, list[ScoredEpisode]]] = []
    for request, episodes in zip(requests, _fit_members(requests), strict=True):
        is_grouped = _supports_group_weights(request.run, request.options)
        (grouped if is_grouped else pooled).append((request, episodes))
    fits = fit_member_weights([x for _, x in pooled], [_scale_prior(x) for x, _ in pooled])
    tunings = {
        request.run: _build_tuning(request.options, weight=fit.weights)
        for (request, _), fit in zip(pooled, fits, strict=True)
    }
    for (request, _), (weight, seen_weight) in zip(
        grouped, fit_group_weights([x for _, x in grouped]), strict=True
    ):
        tunings[request.run] = _build_tuning(
            request.options, weight=weight, seen_weight=seen_weight
        )
    return [tunings[run] for run in runs]


def _supports_group_weights(run: PooledRun, options: Options) -> bool:
    """Whether the episodes can tell separate weights for the seen classes without overfitting."""
    return bool(
        select_baselines(options)
        and options.keys().isdisjoint(PARTIAL_MEMBERS)
        and _count_held_out_classes(run, run.tuning_episodes) >= _MIN_GROUP_CLASSES
        and np.median(np.bincount(run.real.task.rows.labels)) >= _MIN_GROUP_ROWS
    )


def _build_tuning(options: Options, **weights: np.ndarray) -> Params:
    """Each member's `options`, with its entry of each of the `weights` [M]."""
    return {
        name: values | {key: x[index] for key, x in weights.items()}
        for index, (name, values) in enumerate(options.items())
    }


def _fit_members(requests: Sequence[_WeightRequest]) -> list[list[ScoredEpisode]]:
    groups = ([(run, options, x) for x in episodes] for run, options, episodes in requests)
    return [
        [
            ScoredEpisode(x, episode.rows, episode.pooled.task.num_seen)
            for x, episode in zip(kernels, request.episodes, strict=True)
        ]
        for request, kernels in zip(requests, map_nested(_fit_kernels, groups), strict=True)
    ]


def _fit_kernels(requests: Sequence[tuple[PooledRun, Options, TuningEpisode]]) -> list[np.ndarray]:
    """The kernels [M, classes, d] of the members in `options`, in its order."""
    groups = [
        {
            name: FitRequest(member.replace(**options[name]), run.stages, x.pooled, x.selection)
            for name, member in _get_members(run).items()
            if name in options
        }
        for run, options, x in requests
    ]
    results = []
    for (run, options, x), group, fits in zip(
        requests, groups, map_nested(fit_classifiers, (x.values() for x in groups)), strict=True
    ):
        kernels = {name: fit["kernel"] for name, fit in zip(group, fits, strict=True)}
        kernels |= plain.fit_member_kernels(run, x.pooled, options, x.known_means)
        results.append(np.array([kernels[name] for name in options]))
    return results


def _compute_prior(run: PooledRun, options: Options) -> np.ndarray:
    """The safe fractions [M] of the members in `options`; all zero without the plain baselines."""
    names = [*select_baselines(options)]
    if COSINE in names and run.get_raw_space(REAL).normalized:
        names = [COSINE]
    elif names:
        names.append("discriminant")
    is_member = np.isin(list(options), names)
    return is_member / max(is_member.sum(), 1)


def _scale_prior(request: _WeightRequest) -> np.ndarray:
    """The prior, times the fraction of the way that the fitted weights move towards it."""
    class_count = _count_held_out_classes(request.run, [x.pooled for x in request.episodes])
    fraction = _PRIOR_CLASSES / (_PRIOR_CLASSES + class_count)
    return fraction * _compute_prior(request.run, request.options)


def _count_held_out_classes(run: PooledRun, episodes: Sequence[PooledTask]) -> int:
    return len(np.unique([run.projected[x.name].unseen_indices for x in episodes]))


def _list_options(runs: Sequence[PooledRun]) -> list[Options]:
    """Each run's trained members, which have no options, and its plain ones at their best."""
    plain_runs = [run for run in runs if _get_ensemble(run).has_plain]
    tuned = dict(zip(plain_runs, plain.tune_options(plain_runs), strict=True))
    return [
        {name: {} for name in _get_members(run)} | plain.list_members(run, tuned.get(run, {}))
        for run in runs
    ]


def _get_ensemble(run: PooledRun) -> LinearEnsemble:
    classifier = run.recipe.classifier.rewarded()
    assert isinstance(classifier, LinearEnsemble)
    return classifier


def _get_members(run: PooledRun) -> dict[str, Linear]:
    classifier = _get_ensemble(run)
    if "discriminant" in classifier.members and classifier.num_unseen > ensemble.MAX_BLOCK_CLASSES:
        return {"discriminant": classifier.members["discriminant"]}
    return classifier.members
