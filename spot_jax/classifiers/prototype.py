"""The prototype classifier of Chen et al. (2022), "Zero-Shot Logit Adjustment"."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from spot_jax.classifiers.base import concatenate_rows, flatten_pool, normalize_weights
from spot_jax.classifiers.linear import (
    Linear,
    balance_rows,
    compute_candidate_means,
    replace_unseen_kernel,
)
from spot_jax.core.dense import apply_perceptron, init_perceptron, linear
from spot_jax.core.keys import to_philox_key
from spot_jax.core.linear import compute_squared_distances, normalize_rows_smoothly
from spot_jax.core.softmax import compute_cross_entropy
from spot_jax.core.types import Array, Key, Params, Pool, Rows, Task

_TEMPERATURE = 0.04
_BATCH_SIZE, _HIDDEN_UNITS = 512, 512
# The shorter schedule scores 0.25 lower on CUB, but moves the best offset less than a seed does.
_STEP_COUNT, _SHORT_STEP_COUNT = 120, 40
_TOTAL_LEARNING_RATE = 0.36  # The initial rate times the step count.
_MOMENTUM_HORIZON = 0.1  # 1 / (1 - β₁), as a fraction of the step count.
_DEFAULT_RATIO = 30.0
_NOISE_PER_DISTANCE = 1 / 8  # Of the distance from a seen class's vector to the nearest other one.
_MAX_DISTANCE_CLASSES = 256


class Prototype(Linear):
    """Scores cos(x, MLP(a)) / 0.04, trained with the log of a class prior added.

    Attributes:
      ratio: how much that prior favours a seen class; None for `_DEFAULT_RATIO`.
      vector_noise: on the class vectors in training, relative to the seen vectors' standard
        deviation; None for `estimate_vector_noise`.
      is_shortened: whether it takes the shorter schedule. Both schedules share one program.
    """

    ratio: float | None
    vector_noise: float | None
    is_shortened: bool = False

    def shorten_training(self) -> Self:
        return self.replace(is_shortened=True)

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        vectors = task.class_vectors / (task.class_vectors[: task.num_seen].std(0).mean() + 1e-12)
        ratio = jnp.asarray(_DEFAULT_RATIO if self.ratio is None else self.ratio)
        # Undersampling candidates matches half of the log prior; the rest favours unseen classes.
        candidate_weight = normalize_weights(weight) * ratio**-0.5
        rows = concatenate_rows(balance_rows(task), flatten_pool(pool, candidate_weight))
        log_prior = jnp.where(jnp.arange(len(vectors)) < task.num_seen, jnp.log(ratio), 0)
        noise_std = self.vector_noise
        if noise_std is None:
            noise_std = estimate_vector_noise(vectors[: task.num_seen])
        return {"kernel": self._fit_kernel(key, vectors, noise_std, rows, log_prior)}

    def warm_start(self, params: Params, task: Task, pool: Pool) -> Params:
        return params | {"means": pool.x.mean(axis=1)}

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        """Shifts each unseen prototype by the change in the direction of its candidates' mean."""
        delta = normalize_rows_smoothly(
            compute_candidate_means(pool, weight)
        ) - normalize_rows_smoothly(start["means"])
        shifted = normalize_rows_smoothly(_TEMPERATURE * start["kernel"][task.num_seen :] + delta)
        return replace_unseen_kernel(start, task, shifted / _TEMPERATURE)

    def _fit_kernel(
        self, key: Key, vectors: Array, noise_std: Any, rows: Rows, log_prior: Array
    ) -> jax.Array:
        """Returns the kernel [classes, d]. Batches sample `rows` in proportion to their weights."""
        init_key, row_key, noise_key = jax.random.split(to_philox_key(key), 3)
        batches = jax.random.choice(row_key, len(rows.y), (_STEP_COUNT, _BATCH_SIZE), p=rows.weight)

        def compute_kernel(network: Params, vectors: Array) -> jax.Array:
            outputs = apply_perceptron(network, vectors, self.dtype, leaks=(0, 0))
            return normalize_rows_smoothly(outputs) / _TEMPERATURE

        def compute_loss(network: Params, step: jax.Array) -> jax.Array:
            noise = jax.random.normal(jax.random.fold_in(noise_key, step), vectors.shape)
            kernel, batch = compute_kernel(network, vectors + noise_std * noise), batches[step]
            scores = linear(kernel, rows.x[batch], self.dtype) + log_prior[:, None]
            return compute_cross_entropy(scores, rows.y[batch]).mean()

        steps = jnp.where(self.is_shortened, _SHORT_STEP_COUNT, _STEP_COUNT)
        adam = optax.adam(
            lambda step: _TOTAL_LEARNING_RATE / steps * (1 - step / steps),
            b1=1 - 1 / (_MOMENTUM_HORIZON * steps),
        )

        def take_step(step: jax.Array, state: tuple[Params, Any]) -> tuple[Params, Any]:
            updates, opt_state = adam.update(jax.grad(compute_loss)(state[0], step), state[1])
            return optax.apply_updates(state[0], updates), opt_state

        initial = init_perceptron(init_key, vectors.shape[1], _HIDDEN_UNITS, rows.x.shape[1])
        state = jax.lax.fori_loop(0, steps, take_step, (initial, adam.init(initial)))
        return compute_kernel(state[0], vectors)


def estimate_vector_noise(vectors: Array) -> Any:
    """A noise level that smooths the network between the seen classes' `vectors` [S, A].

    It follows their spacing: a level that suits 300 attributes would confuse classes with 20.
    """
    sample = jnp.arange(0, len(vectors), len(vectors) // _MAX_DISTANCE_CLASSES + 1)
    distances = compute_squared_distances(jnp.asarray(vectors)[sample], vectors)
    is_other = sample[:, None] != jnp.arange(len(vectors))[None]
    nearest = distances.min(axis=1, where=is_other, initial=distances.max())
    return _NOISE_PER_DISTANCE * jnp.sqrt(jnp.maximum(nearest, 0)).mean()
