"""Feedback to the generator (SPOT, Figure 1b): fine-tuning on a classifier's reward.

The classifier learns the seen classes from candidates alone, so the real rows are its validation.
"""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.tree_util import Partial

from spot_jax.core.linear import fit_whitenings, normalize_rows_smoothly
from spot_jax.core.softmax import compute_cross_entropy
from spot_jax.core.types import Array, Key, Loop, Metrics, Params, Task
from spot_jax.errors import SpotError
from spot_jax.generators.base import Generator
from spot_jax.generators.gan_state import TrainState

_CANDIDATES_PER_CLASS, _BATCH_SIZE, _TEMPERATURE, _SHRINKAGE = 8, 512, 0.05, 0.4


class Feedback(struct.PyTreeNode):
    """Maximises the soft accuracy of a discriminant fitted to a few candidates per seen class."""

    learning_rate: float
    steps: int = struct.field(pytree_node=False)

    def loop(self, generator: Generator, params: Params, task: Task) -> Loop:
        if not jax.tree.leaves(generator.weights(params)):
            raise SpotError(
                "This generator has no weights for feedback to train. Set feedback.steps=0, or "
                "give its class a method weights(params)."
            )
        (whitener,) = fit_whitenings([task.rows], _SHRINKAGE)
        fine_tuning = _FineTuning(self.learning_rate, generator, params)
        return Loop(
            init=Partial(_FineTuning.init, fine_tuning),
            step=Partial(_FineTuning.step, fine_tuning, task, whitener),
            result=Partial(_FineTuning.result, fine_tuning),
            num_steps=self.steps,
        )


class _FineTuning(struct.PyTreeNode):
    learning_rate: float
    generator: Generator
    params: Params

    def init(self, key: Key) -> TrainState:
        weights = self.generator.weights(self.params)
        return TrainState(weights, optax.adam(self.learning_rate).init(weights))

    def result(self, state: TrainState) -> Params:
        return _merge_params(self.params, state.params)

    def step(
        self, task: Task, whitener: Array, state: TrainState, key: Key
    ) -> tuple[TrainState, Metrics]:
        sample_key, row_key = jax.random.split(key)
        rows, num_seen = task.rows, task.num_seen
        indices = jax.random.randint(row_key, (_BATCH_SIZE,), 0, jnp.count_nonzero(rows.weight))
        vectors = jnp.repeat(task.class_vectors[:num_seen], _CANDIDATES_PER_CLASS, axis=0)

        def compute_reward(weights: Params) -> jax.Array:
            fakes = self.generator.sample(_merge_params(self.params, weights), sample_key, vectors)
            means = (
                normalize_rows_smoothly(fakes @ whitener)
                .reshape(num_seen, _CANDIDATES_PER_CLASS, -1)
                .mean(axis=1)
            )
            scores = (
                normalize_rows_smoothly(means)
                @ normalize_rows_smoothly(rows.x[indices] @ whitener).T
            )
            return jnp.exp(-compute_cross_entropy(scores / _TEMPERATURE, rows.y[indices])).mean()

        loss, gradient = jax.value_and_grad(lambda weights: -compute_reward(weights))(state.params)
        return state.apply_gradient(optax.adam(self.learning_rate), gradient), {"reward": -loss}


def _merge_params(params: Params, subtree: Params) -> Params:
    return params | {
        name: _merge_params(params[name], x) if isinstance(x, dict) else x
        for name, x in subtree.items()
    }
