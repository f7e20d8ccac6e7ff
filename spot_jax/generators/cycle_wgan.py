"""Cycle-WGAN (Felix et al., 2018, "Multi-modal Cycle-consistent Generalized Zero-Shot ...")."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import struct

from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.softmax import fit_scan
from spot_jax.core.types import Key, Metrics, Params, Task
from spot_jax.generators.adversarial import Adversarial
from spot_jax.generators.base import AUTHORS_CODE
from spot_jax.generators.gan_state import Batch, get_example_inputs
from spot_jax.generators.losses import mean_squared_error


class CycleWgan(Adversarial):
    """A WGAN-GP in which a frozen linear regressor must recover each fake's class vector.

    Attributes:
      rate_decay, critic_rate_decay: k, where the learning rate is divided by 1 + k * epoch.
      momentum: Adam's β₁.
    """

    provenance = AUTHORS_CODE

    cycle_weight: float
    rate_decay: float
    critic_rate_decay: float
    regressor_learning_rate: float
    regressor_l2: float
    regressor_epochs: int = struct.field(pytree_node=False)
    momentum: float = struct.field(pytree_node=False)

    def pretrain(self, key: Key, task: Task) -> Params:
        def compute_loss(regressor: Params, indices: jax.Array) -> jax.Array:
            predicted = apply_perceptron(regressor, task.rows.x[indices], self.dtype)
            error = mean_squared_error(predicted, task.class_vectors[task.rows.y[indices]]).mean()
            return error + self.regressor_l2 / 2 * jnp.square(regressor["output"]["kernel"]).sum()

        init_key, batch_key = jax.random.split(key)
        shape = (self.regressor_epochs, math.ceil(len(task.rows.y) / 64), 64)
        batches = jax.random.randint(batch_key, shape, 0, jnp.count_nonzero(task.rows.weight))
        x, vectors = get_example_inputs(task)
        initial_params = init_perceptron(init_key, x.shape[1], vectors.shape[1])
        adam = self.build_adam(self.regressor_learning_rate, momentum=0.9)
        return {"regressor": fit_scan(compute_loss, adam, initial_params, batches)[0]}

    def optimizer(self, name: str, task: Task) -> optax.GradientTransformation:
        rate, decay = self.rate(name), self.rate_decay
        steps_per_epoch = jnp.ceil(jnp.count_nonzero(task.rows.weight) / self.batch_size)
        if name == "critic":
            decay = self.critic_rate_decay
            steps_per_epoch *= self.critic_steps
        return self.build_adam(
            lambda count: rate / (1 + decay * (count // steps_per_epoch)), self.momentum
        )

    def fake_losses(self, params: Params, fake: jax.Array, batch: Batch) -> Metrics:
        predicted = apply_perceptron(params["regressor"], fake, self.dtype)
        terms = {
            "cycle_loss": self.cycle_weight * mean_squared_error(predicted, batch.vectors).mean()
        }
        return super().fake_losses(params, fake, batch) | terms
