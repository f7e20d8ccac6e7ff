"""The entropy gate of Mandal et al. (2019), which first decides between seen and unseen."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from spot_jax.classifiers.base import Classifier, flatten_pool, normalize_weights
from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.softmax import compute_cross_entropy, fit_scan
from spot_jax.core.types import Array, Key, Params, Pool, Rows, Task

_HALF_BATCH = 64


class EntropyGate(Classifier):
    """A detector routes each row to the seen or the unseen classes, and `inner` classifies it.

    The detector is a classifier of the seen classes, trained for low entropy on real rows and high
    entropy on candidates. A row counts as seen if its entropy is below a threshold.

    Attributes:
      threshold_factor: the threshold, in multiples of the training rows' mean entropy.
    """

    inner: Classifier
    threshold_factor: float = 0.5
    learning_rate: float = 1e-3
    hidden: int = struct.field(pytree_node=False, default=512)
    epochs: int = struct.field(pytree_node=False, default=50)

    def fit_embedding(self, task: Task) -> Params:
        return self.inner.fit_embedding(task)

    def embed[Part: (Rows, Pool)](self, embedding: Params, part: Part) -> Part:
        return self.inner.embed(embedding, part)

    def tuned(self, tuning: Params) -> Self:
        return self.replace(inner=self.inner.tuned(tuning))

    def rewarded(self) -> Classifier:
        return self.inner

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        if not task.num_unseen:
            return {"inner": self.inner.fit(key, task, pool, weight)}
        detector = self._fit_detector(jax.random.fold_in(key, 1), task, pool, weight)
        return {"inner": self.inner.fit(key, task, pool, weight), **detector}

    def scores(self, params: Params, task: Task, x: Array) -> tuple[Array, Array]:
        """The top seen score exceeds the top unseen score by the threshold minus the entropy."""
        scores, unseen = self.inner.scores(params["inner"], task, x)
        if not task.num_unseen:
            return scores, unseen
        seen = scores[:, : task.num_seen]
        margin = params["threshold"] - compute_entropy(
            _apply_detector(params["detector"], x, "float32")
        )
        relative_seen, relative_unseen = (
            group - group.max(1, keepdims=True) for group in (seen, unseen)
        )
        return jnp.hstack([relative_seen + margin[:, None], relative_unseen]), unseen

    def _fit_detector(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        init_key, real_key, candidate_key = jax.random.split(key, 3)
        real, candidates = task.rows, flatten_pool(pool, normalize_weights(weight))

        def compute_loss(detector: Params, batch: jax.Array) -> jax.Array:
            x = jnp.vstack([real.x[batch[0]], candidates.x[batch[1]]])
            real_logits, candidate_logits = jnp.split(_apply_detector(detector, x, self.dtype), 2)
            errors = compute_cross_entropy(real_logits.T, real.y[batch[0]])
            return (
                errors + compute_entropy(real_logits) - compute_entropy(candidate_logits)
            ).mean()

        shape = (self.epochs, math.ceil(len(real.y) / (2 * _HALF_BATCH)), _HALF_BATCH)
        indices = [
            jax.random.choice(rows_key, len(rows.y), shape, p=rows.weight)
            for rows_key, rows in ((real_key, real), (candidate_key, candidates))
        ]
        start = init_perceptron(init_key, real.x.shape[1], self.hidden, self.hidden, task.num_seen)
        adam = optax.adam(self.learning_rate, b1=0.5, mu_dtype=self.dtype)
        detector, _ = fit_scan(compute_loss, adam, start, jnp.stack(indices, axis=2))
        mean_entropy = compute_entropy(_apply_detector(detector, real.x, self.dtype)).mean(
            where=real.weight > 0
        )
        return {"detector": detector, "threshold": self.threshold_factor * mean_entropy}


def compute_entropy(logits: jax.Array) -> jax.Array:
    """Returns the entropy [N] of the softmax of `logits` [N, C], in nats."""
    log_probabilities = jax.nn.log_softmax(logits)
    return -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=1)


def _apply_detector(detector: Params, x: Array, dtype: str) -> jax.Array:
    return apply_perceptron(detector, x, dtype, leaks=(0, 0))
