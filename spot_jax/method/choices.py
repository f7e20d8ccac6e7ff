"""How an arm selects: a selector, its params, and the count that validates best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.calibration import Calibration, calibrate, is_clearly_better
from spot_jax.classifiers.training import FitRequest, fit_classifiers, predict
from spot_jax.core.mapping import map_nested, map_runs
from spot_jax.core.metrics import Outcomes, Predictions
from spot_jax.core.stages import Scope, Stages, run_stage
from spot_jax.core.types import Array, Key, Params, Pool, PooledTask, Selection, Task
from spot_jax.method.runs import PooledRun
from spot_jax.selection.base import PriorityRequest, Selector, compute_priorities
from spot_jax.selection.baselines import Rule


@dataclass(frozen=True, eq=False)
class CountChoice:
    """A selector, its params, and the maximum number of candidates that it keeps per class.

    Attributes:
      count_search: a quick validation of the selector at each count, if the episodes chose one.
    """

    selector: Selector
    params: Params
    count: int
    count_search: dict[int, Calibration] = field(default_factory=dict)


class CountRequest(NamedTuple):
    """A run's selectors and their params, by name. Their search is the stage `stage`."""

    run: PooledRun
    scope: Scope
    stage: str
    selectors: Mapping[str, tuple[Selector, Params]]


def select_candidates(
    requests: Sequence[tuple[CountChoice, Stages, PooledTask]],
) -> list[Selection]:
    """Each choice's selection from a task's pool."""
    return [
        choice.selector.select(priority, choice.count)
        for (choice, _, _), priority in zip(
            requests, _compute_choice_priorities(requests), strict=True
        )
    ]


def choose_counts(requests: Sequence[CountRequest]) -> list[dict[str, CountChoice]]:
    """Each selector at the count that validates best under the classifier's quick `refit`.

    The rule takes the smallest count within a standard error of its best, since the cost of the
    policy's training is proportional to that count. A selector that sets its own counts is only
    capped at the budget.
    """
    results = []
    searched = [x for x in requests if _get_searched_choices(x)]
    stage_requests = (x.run.stages.request(x.scope, x.stage, x) for x in searched)
    searches = iter(run_stage(_search_counts, stage_requests, persist=True))
    for request in requests:
        recipe, choices = request.run.recipe, {}
        scores = next(searches) if _get_searched_choices(request) else {}
        for name, (selector, params) in request.selectors.items():
            choices[name] = CountChoice(
                selector, params, recipe.budget or recipe.generator.pool_size
            )
            if name in scores:
                rows = zip(recipe.counts, scores[name]["calibrations"].tolist(), strict=True)
                search = {count: Calibration(*row) for count, row in rows}
                count = int(scores[name]["count"])
                choices[name] = replace(choices[name], count=count, count_search=search)
        results.append(choices)
    return results


def _compute_choice_priorities(
    requests: Sequence[tuple[CountChoice, Stages, PooledTask]],
) -> list[np.ndarray]:
    return compute_priorities(
        [
            PriorityRequest(x.selector, x.params, stages.key(f"selection/{pooled.name}"), pooled)
            for x, stages, pooled in requests
        ]
    )


def _get_searched_choices(request: CountRequest) -> dict[str, CountChoice]:
    return {
        name: CountChoice(selector, params, 0)
        for name, (selector, params) in request.selectors.items()
        if not selector.sets_counts
    }


def _search_counts(arguments: Sequence[tuple[CountRequest]]) -> list[Params]:
    """For each request, by selector: its calibrations [counts, 3], and the count that it takes."""
    groups = (
        [(x.run, episode, _get_searched_choices(x)) for episode in x.run.scoring]
        for (x,) in arguments
    )
    return [
        {
            name: _choose_count(
                request.selectors[name][0], request.run.recipe.counts, [x[name] for x in episodes]
            )
            for name in episodes[0]
        }
        for (request,), episodes in zip(
            arguments, map_nested(_validate_counts, groups), strict=True
        )
    ]


def _choose_count(
    selector: Selector, counts: Sequence[int], episodes: Sequence[list[Outcomes]]
) -> Params:
    outcomes = dict(zip(counts, zip(*episodes, strict=True), strict=True))
    calibrations = {count: calibrate(x) for count, x in outcomes.items()}
    # Sorted, so that a tie gives the smallest count.
    best = max(sorted(counts), key=lambda n: calibrations[n].validation_score)
    if isinstance(selector, Rule):
        best = min(n for n in counts if not is_clearly_better(outcomes[best], outcomes[n]))
    return {"calibrations": np.array(list(calibrations.values())), "count": best}


def _validate_counts(
    requests: Sequence[tuple[PooledRun, PooledTask, dict[str, CountChoice]]],
) -> list[dict[str, list[Outcomes]]]:
    """For each episode and selector, the outcomes at each of the run's counts."""
    fit_requests = [FitRequest(run.classifier.rewarded(), run.stages, x) for run, x, _ in requests]
    start_calls = (
        partial(type(x.classifier).warm_start, x.classifier, fit, x.pooled.task, x.pooled.pool)
        for x, fit in zip(fit_requests, fit_classifiers(fit_requests), strict=True)
    )
    starts = map_runs(start_calls, keep_on_device=True)
    groups = (
        [(x, run.stages, episode) for x in choices.values()] for run, episode, choices in requests
    )
    calls = []
    for (run, episode, choices), start, priorities in zip(
        requests, starts, map_nested(_compute_choice_priorities, groups), strict=True
    ):
        key, width = run.stages.key(f"classifier/{episode.name}"), max(run.recipe.counts)
        task, pool = episode.task, Pool(episode.pool.x, episode.pool.classes)
        refit = partial(
            _refit_and_predict,
            run.classifier.rewarded(),
            start,
            key,
            task,
            pool,
            episode.held_out.x,
        )
        for choice, priority in zip(choices.values(), priorities, strict=True):
            indices = choice.selector.select(priority, width).sort_by_priority()[0][:, :width]
            for count in run.recipe.counts:
                weight = np.broadcast_to(np.float32(np.arange(width) < count), indices.shape)
                calls.append(partial(refit, indices, weight))
    predictions = iter(map_runs(calls))
    return [
        {
            name: [
                next(predictions).compare_with_labels(x.held_out.labels, x.task.num_seen)
                for _ in run.recipe.counts
            ]
            for name in choices
        }
        for run, x, choices in requests
    ]


def _refit_and_predict(
    classifier: Classifier,
    start: Params,
    key: Key,
    task: Task,
    pool: Pool,
    held_out_x: Array,
    indices: Array,
    weight: Array,
) -> Predictions:
    params = classifier.refit(start, key, task, pool.take(indices), weight)
    return predict(classifier, params, task, held_out_x)
