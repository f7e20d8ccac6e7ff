"""Fits classifiers to selections, and applies them to rows, for many tasks at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spot_jax.classifiers import ensemble
from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.ensemble import LinearEnsemble
from spot_jax.classifiers.linear import Linear
from spot_jax.core.linear import map_blocks
from spot_jax.core.mapping import map_nested, map_portable, map_runs
from spot_jax.core.metrics import Outcomes, Predictions
from spot_jax.core.stages import Scope, Stages, run_stage
from spot_jax.core.types import Array, Key, Params, Pool, PooledTask, Rows, Selection, Task

_MAX_BLOCK_SCORES = 2**22


class FitRequest(NamedTuple):
    """A classifier to fit to a task's rows and selected candidates.

    The random key is the task's, so equal selections give equal fits.

    Attributes:
      selection: None for the generator's whole pool, whose fit runs share and compute only once.
    """

    classifier: Classifier
    stages: Stages
    pooled: PooledTask
    selection: Selection | None = None


class ScoreRequest(NamedTuple):
    """A fitted classifier, its task, and embedded rows to apply it to."""

    classifier: Classifier
    params: Params
    task: Task
    rows: Rows


def fit_classifiers(requests: Sequence[FitRequest]) -> list[Params]:
    """Returns each request's params, in NumPy. Separate programs fit an ensemble's members."""
    splits = [_split_request(request) for request in requests]
    fits = map_nested(_fit_parts, (parts for parts, _ in splits))
    return [combine(part_fits) for (_, combine), part_fits in zip(splits, fits, strict=True)]


def predict_rows(requests: Sequence[ScoreRequest]) -> list[Predictions]:
    """Returns each request's predictions, with padding. Linear classifiers share one program."""
    linear = iter(
        map_portable(
            partial(_predict_linear, x["kernel"], x.get("bias"), rows.x, num_seen=task.num_seen)
            for classifier, x, task, rows in requests
            if isinstance(classifier, Linear)
        )
    )
    others = iter(
        map_runs(
            partial(predict, classifier, params, task.replace(rows=None), rows.x)
            for classifier, params, task, rows in requests
            if not isinstance(classifier, Linear)
        )
    )
    return [next(linear if isinstance(x.classifier, Linear) else others) for x in requests]


def compute_outcomes(requests: Sequence[ScoreRequest]) -> list[Outcomes]:
    """Returns the outcomes of each request's rows, without the padding."""
    return [
        predictions.compare_with_labels(request.rows.labels, request.task.num_seen)
        for request, predictions in zip(requests, predict_rows(requests), strict=True)
    ]


def predict(classifier: Classifier, params: Params, task: Task, x: Array) -> Predictions:
    """Returns the predictions for embedded rows x [N, d], in JAX."""
    return _predict_blocks(partial(classifier.scores, params, task), x, task.num_classes)


def _predict_linear(kernel: Any, bias: Any, x: Any, *, num_seen: int) -> Predictions:
    def compute_scores(block: Any) -> tuple[Any, Any]:
        scores = block @ kernel.T if bias is None else block @ kernel.T + bias[None]
        return scores, scores[:, num_seen:]

    return _predict_blocks(compute_scores, x, len(kernel))


def _predict_blocks(compute_scores: Callable[[Any], Any], x: Any, class_count: int) -> Predictions:
    block_size = max(_MAX_BLOCK_SCORES // class_count, 1)
    return map_blocks(lambda block: Predictions.from_scores(*compute_scores(block)), x, block_size)


def _split_request(
    request: FitRequest,
) -> tuple[list[FitRequest], Callable[[list[Params]], Params]]:
    """Returns requests that take one program each, and the function that combines their results."""
    classifier, task = request.classifier, request.pooled.task
    if not isinstance(classifier, LinearEnsemble):
        return [request], lambda fits: fits[0]
    block_count = max(-(-task.num_unseen // ensemble.MAX_BLOCK_CLASSES), 1)
    blocks = [request] if block_count == 1 else _split_classes(request, block_count)

    def combine(fits: list[Params]) -> Params:
        remaining = iter(fits)
        sums = [
            classifier.sum_fits(block.pooled.task, {x: next(remaining) for x in classifier.members})
            for block in blocks
        ]
        if block_count == 1:
            return sums[0]
        kernel = np.zeros((task.num_classes, sums[0]["kernel"].shape[1]), np.float32)
        for index, fit in enumerate(sums):
            kernel[: task.num_seen] += fit["kernel"][: task.num_seen] / block_count
            kernel[task.num_seen + index :: block_count] = fit["kernel"][task.num_seen :]
        return {"kernel": kernel}

    members = classifier.members.values()
    return [block._replace(classifier=x) for block in blocks for x in members], combine


def _split_classes(request: FitRequest, block_count: int) -> list[FitRequest]:
    """Splits many unseen classes into blocks, each fitted with the seen classes alone."""
    pooled, blocks = request.pooled, []
    task, x = pooled.task, np.asarray(pooled.pool.x)
    selection = request.selection or Selection(pooled.full_pool_weights, pooled.full_pool_weights)
    for index in range(block_count):
        subset = slice(index, None, block_count)
        classes = np.r_[: task.num_seen, task.unseen_classes[subset]]
        kernel = None if task.plain_kernel is None else task.plain_kernel[classes]
        block_task = Task(
            task.rows, task.class_vectors[classes], task.num_seen, plain_kernel=kernel
        )
        block = pooled.replace(task=block_task, pool=Pool(x[subset], block_task.unseen_classes))
        block_selection = Selection(*(part[subset] for part in selection))
        blocks.append(request._replace(pooled=block, selection=block_selection))
    return blocks


def _fit_parts(requests: Sequence[FitRequest]) -> list[Params]:
    shared = iter(
        run_stage(
            _run_fits,
            (
                x.stages.request(Scope.CLASSIFIER, f"fit/{x.pooled.name}/{x.classifier!r}", *x)
                for x in requests
                if x.selection is None
            ),
        )
    )
    selected = iter(_run_fits([x for x in requests if x.selection is not None]))
    return [next(shared if x.selection is None else selected) for x in requests]


def _run_fits(requests: Sequence[Any]) -> list[Params]:
    calls = []
    for classifier, stages, pooled, selection in requests:
        indices, weight = (
            selection or Selection(*[pooled.full_pool_weights] * 2)
        ).sort_by_priority()
        width, pool = classifier.get_fit_width(weight), Pool(pooled.pool.x, pooled.pool.classes)
        key, task = stages.key(f"classifier/{pooled.name}"), pooled.task
        if isinstance(classifier, Linear):  # A member's program is then the one that tuned it.
            task = task.replace(plain_kernel=None)
            classifier = classifier.shorten_training() if pooled.is_episode else classifier
        calls.append(
            partial(_fit, classifier, key, task, pool, indices[:, :width], weight[:, :width])
        )
    return map_runs(calls)


def _fit(
    classifier: Classifier, key: Key, task: Task, pool: Pool, indices: Array, weight: Array
) -> Params:
    return classifier.fit(key, task, pool.take(indices), weight)
