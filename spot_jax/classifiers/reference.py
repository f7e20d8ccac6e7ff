"""The `paper` recipe's classifier, which is that of the f-CLSWGAN family."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.classifiers.base import Classifier, concatenate_rows, flatten_pool, normalize_weights
from spot_jax.core.mapping import map_runs
from spot_jax.core.metrics import compute_harmonic_mean, compute_per_class_mean
from spot_jax.core.softmax import AdamSchedule, compute_logits
from spot_jax.core.types import Array, Key, Params, Pool, PooledTask, Rows, Task


class ReferenceSoftmax(Classifier):
    """Two softmaxes: one over all classes, and one for ZSL that sees candidates alone.

    Attributes:
      candidates, zsl_candidates: the maximum number of kept candidates per class, and the batch
        size, of each softmax.
      rescale: whether the weights of a class's kept candidates sum to that maximum. Otherwise each
        has weight 1, like a real row.
      kept_epoch: the reference keeps the epoch of the best uncalibrated H on the test rows. Here
        it is tuned on episodes, once for all arms.
    """

    differentiable = False

    learning_rate: float
    epochs: int = struct.field(pytree_node=False)
    candidates: int = struct.field(pytree_node=False)
    zsl_candidates: int = struct.field(pytree_node=False)
    rescale: bool = struct.field(pytree_node=False, default=False)
    kept_epoch: int | None = struct.field(pytree_node=False, default=None)

    def tune(self, key: Key, episodes: list[PooledTask]) -> Params:
        calls = (
            partial(ReferenceSoftmax._compute_h_by_epoch, self, key, x.task, x.pool, x.held_out)
            for x in episodes
        )
        h = sum(map_runs(calls), np.zeros(self.epochs))
        return {"kept_epoch": len(h) - int(h[::-1].argmax())}  # The last epoch on a tie.

    def tuned(self, tuning: Params) -> Self:
        return self.replace(kept_epoch=int(tuning["kept_epoch"]))

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        early_stopped = self.replace(epochs=self.kept_epoch or self.epochs)
        params = {"generalised": early_stopped.fit_generalised(key, task, pool, weight)[0]}
        if task.num_unseen:
            rows, schedule = self._build_rows_and_schedule(pool, weight, self.zsl_candidates)
            rows = rows.replace(y=rows.y - task.num_seen)
            params["zsl"] = schedule.fit(jax.random.fold_in(key, 1), rows, task.num_unseen)[0]
        return params

    def fit_generalised(
        self,
        key: Key,
        task: Task,
        pool: Pool,
        weight: Array,
        observe: Callable[[Params], Any] = lambda _: None,
    ) -> tuple[Params, Any]:
        """Returns the params of the softmax over all classes, and `observe(params)` per epoch."""
        rows, schedule = self._build_rows_and_schedule(pool, weight, self.candidates)
        return schedule.fit(key, concatenate_rows(task.rows, rows), task.num_classes, observe)

    def observe_epochs(
        self, key: Key, task: Task, pool: Pool, weight: Array, x: Array, observe: Callable[..., Any]
    ) -> jax.Array:
        return self.fit_generalised(
            key, task, pool, weight, lambda p: observe(compute_logits(p, x).T)
        )[1]

    def scores(self, params: Params, task: Task, x: Array) -> tuple[Array, Array]:
        scores = compute_logits(params["generalised"], x).T
        return scores, compute_logits(params["zsl"], x).T if task.num_unseen else scores[:, :0]

    def _compute_h_by_epoch(self, key: Key, task: Task, pool: Pool, rows: Rows) -> jax.Array:
        def compute_h(scores: jax.Array) -> Array:
            is_correct, is_unseen = scores.argmax(axis=1) == rows.y, rows.y >= task.num_seen
            weights = (rows.weight * mask for mask in (is_unseen, ~is_unseen))
            return compute_harmonic_mean(
                *(compute_per_class_mean(is_correct, rows.y, w, task.num_classes) for w in weights)
            )

        return self.observe_epochs(key, task, pool, jnp.ones(pool.shape), rows.x, compute_h)

    def _build_rows_and_schedule(
        self, pool: Pool, weight: Array, count: int
    ) -> tuple[Rows, AdamSchedule]:
        if count < pool.shape[1]:
            order = jnp.argsort(weight == 0, axis=1, stable=True)[:, :count]
            pool, weight = jax.device_put(pool).take(order), jnp.take_along_axis(weight, order, 1)
        rows = flatten_pool(pool, count * normalize_weights(weight) if self.rescale else weight)
        return rows, AdamSchedule(self.learning_rate, self.epochs, count, self.dtype)
