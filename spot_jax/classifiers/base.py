"""The base class of classifiers."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.core.types import Array, Key, Params, Pool, PooledTask, Rows, Task

SCORE_BLOCK_ROWS = 256  # Fits the cache; one program serves any row count.


class Classifier(struct.PyTreeNode):
    """Learns from real rows and weighted candidates. A subclass defines `fit` and `scores`.

    Its fields are the `classifier.*` settings of the same names. Both methods are pure JAX, and
    take rows that have been through `embed`.

    Attributes:
      differentiable: whether `refit` has a gradient in the candidates' weights.
    """

    differentiable: ClassVar[bool] = True

    dtype: str = struct.field(pytree_node=False)

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        """Returns params fitted to `task.rows` and to `pool`, weighted by `weight` [C, K]."""
        raise NotImplementedError

    def scores(self, params: Params, task: Task, x: Array) -> tuple[Array, Array]:
        """Returns generalised scores [N, classes] and ZSL scores [N, unseen classes] of `x`."""
        raise NotImplementedError

    # A subclass may override these.

    def fit_embedding(self, task: Task) -> Params:
        """Fits the `embedding` argument of `embed` to the task's real rows."""
        return {}

    def embed[Part: (Rows, Pool)](self, embedding: Params, part: Part) -> Part:
        """Returns `part` with its features mapped to the classifier's input space."""
        return part.replace(x=np.asarray(part.x))

    def tune(self, key: Key, episodes: list[PooledTask]) -> Params:
        """Returns data-dependent hyperparameters, selected on the full pools of `episodes`."""
        return {}

    def tuned(self, tuning: Params) -> Self:
        """Returns this classifier with the hyperparameters from `tune`."""
        return self

    def warm_start(self, params: Params, task: Task, pool: Pool) -> Params:
        """Returns the `start` argument of `refit`, from `params` fitted to the full pool."""
        return {}

    def bind_pool(self, start: Params, task: Task, pool: Pool) -> Params:
        """Returns `start` with the values that all calls of `refit` on this `pool` share."""
        return start

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        """Approximates `fit` cheaply, for a subset of the unseen classes' candidates."""
        return self.fit(key, task, pool, weight)

    def rewarded(self) -> Classifier:
        """Returns the part of this classifier that is tuned, and that a reward retrains."""
        return self

    def get_fit_width(self, weight: np.ndarray) -> int:
        """Returns how many candidates per class `fit` gets, for `weight` [C, K] by priority."""
        return weight.shape[1]

    def observe_epochs(
        self, key: Key, task: Task, pool: Pool, weight: Array, x: Array, observe: Callable[..., Any]
    ) -> jax.Array:
        """Stacks `observe(scores of x [N, classes])` over the epochs of `fit`; by default one."""
        return observe(self.scores(self.fit(key, task, pool, weight), task, x)[0])[None]

    def stream_scores(
        self, params: Params, task: Task, x: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `scores` at full precision, for `SCORE_BLOCK_ROWS` rows of `x` at a time."""
        parts = jax.device_put((self, params, task.replace(rows=None)))
        for start in range(0, len(x), SCORE_BLOCK_ROWS):
            block = x[start : start + SCORE_BLOCK_ROWS]
            scores = _compute_scores(
                *parts, np.pad(block, ((0, SCORE_BLOCK_ROWS - len(block)), (0, 0)))
            )
            yield np.asarray(scores[0])[: len(block)], np.asarray(scores[1])[: len(block)]


@jax.jit
def _compute_scores(
    classifier: Classifier, params: Params, task: Task, x: Array
) -> tuple[Array, Array]:
    with jax.default_matmul_precision("highest"):
        return classifier.scores(params, task, x)


def normalize_weights(weight: Array) -> Array:
    """Scales `weight` [C, K] to sum to 1 in each class. An all-zero class stays zero."""
    total = weight.sum(axis=1, keepdims=True)
    return weight / (total + (total == 0))


def flatten_pool(pool: Pool, weight: Array) -> Rows:
    """Flattens `pool` [C, K, d] and `weight` [C, K] into C * K rows."""
    chex.assert_shape(weight, pool.shape)
    x = pool.x.reshape(-1, pool.x.shape[-1])
    return Rows(x, pool.classes.repeat(pool.shape[1]), weight.ravel())


def concatenate_rows(first: Rows, second: Rows) -> Rows:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)
