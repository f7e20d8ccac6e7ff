"""Classifiers that score unit rows by one kernel, and the simplest of them."""

from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.classifiers.base import SCORE_BLOCK_ROWS, Classifier, normalize_weights
from spot_jax.core.linear import normalize_rows_smoothly
from spot_jax.core.metrics import compute_class_weights
from spot_jax.core.types import Array, Key, Params, Pool, Rows, Task


class Linear(Classifier):
    """A classifier whose `fit` gives a "kernel" [classes, d]. Several of them can be summed."""

    def shorten_training(self) -> Self:
        """Returns the classifier to fit on episodes, where a rougher fit suffices."""
        return self

    def scores(self, params: Params, task: Task, x: Array) -> tuple[Array, Array]:
        scores = x @ params["kernel"].T
        return scores, scores[:, task.num_seen :]

    def stream_scores(
        self, params: Params, task: Task, x: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs in NumPy, which avoids compilation."""
        for start in range(0, len(x), SCORE_BLOCK_ROWS):
            scores, zsl_scores = self.scores(params, task, x[start : start + SCORE_BLOCK_ROWS])
            yield np.asarray(scores), np.asarray(zsl_scores)


class Discriminant(Linear):
    """The cosine to each class's mean: the linear discriminant of whitened rows on a sphere."""

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        return {"kernel": normalize_rows_smoothly(compute_task_means(task, pool, weight))}

    def warm_start(self, params: Params, task: Task, pool: Pool) -> Params:
        return params

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        return replace_unseen_kernel(
            start, task, normalize_rows_smoothly(compute_candidate_means(pool, weight))
        )


def balance_rows(task: Task) -> Rows:
    """Returns the real rows, with weights that sum to 1 in each class."""
    return task.rows.replace(
        weight=compute_class_weights(task.rows.y, task.rows.weight, task.num_seen)
    )


def compute_task_means(task: Task, pool: Pool, weight: Array) -> jax.Array:
    """Returns [classes, d]: the mean of each class's real rows plus that of its candidates."""
    rows = balance_rows(task)
    real = jax.ops.segment_sum(rows.weight[:, None] * rows.x, rows.y, task.num_classes)
    return real.at[pool.classes].add(compute_candidate_means(pool, weight))


def compute_candidate_means(pool: Pool, weight: Array) -> jax.Array:
    return jnp.einsum("ck,ckd->cd", normalize_weights(weight), pool.x)


def replace_unseen_kernel(start: Params, task: Task, unseen: Array) -> Params:
    """Returns params with the seen classes' rows of `start["kernel"]`, then `unseen` [U, d]."""
    return {"kernel": jnp.vstack([start["kernel"][: task.num_seen], unseen])}
