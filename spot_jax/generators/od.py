"""CEWGAN-OD (Mandal et al., 2019, "Out-of-Distribution Detection for Generalized ...")."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from spot_jax.core.dense import Network, apply_perceptron, init_perceptron
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.adversarial import Adversarial
from spot_jax.generators.base import AUTHORS_CODE
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import cosine_similarity, mean_squared_error


class DeepDecoder(Network):
    """G(z, a), with a second hidden layer."""

    @nn.compact
    def __call__(self, noise: Array, vectors: Array) -> jax.Array:
        hidden = self.apply_hidden_layer(jnp.hstack([noise, vectors]))
        return self.apply_output_layer(self.apply_hidden_layer(hidden, "second", leak=0))


class Od(Adversarial):
    """A deeper WGAN-GP whose fakes must have a high cosine only to real rows of their class.

    A regressor, trained on real and fake rows, must also recover the class vector from them.

    Attributes:
      gate: whether an entropy gate decides between seen and unseen classes.
      regressor_hidden: the units of the regressor's two hidden layers, or None for `hidden`.
    """

    provenance = AUTHORS_CODE

    cosine_weight: float
    cycle_weight: float
    gate: bool = struct.field(pytree_node=False)
    regressor_hidden: int | None = struct.field(pytree_node=False)

    @property
    def gated(self) -> bool:
        return self.gate

    def own_networks(self, key: Key, task: Task) -> Params:
        (x, vectors), hidden = get_example_inputs(task), self.regressor_hidden or self.hidden
        return {"regressor": init_perceptron(key, x.shape[1], hidden, hidden, vectors.shape[1])}

    def roles(self) -> Roles:
        return Roles(with_critic=("regressor",), with_generator=("regressor",))

    def decoder(self, width: int = 0) -> Network:
        return DeepDecoder(self.dtype, self.hidden, width)

    def real_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        return {"regression_loss": self._compute_regression_loss(params, batch.x, batch.vectors)}

    def fake_losses(self, params: Params, fake: jax.Array, batch: Batch) -> Metrics:
        errors = 1 - cosine_similarity(fake, batch.x) + paired_cosine_loss(fake, batch.x, batch.y)
        return super().fake_losses(params, fake, batch) | {
            "cosine_loss": self.cosine_weight * errors.mean(),
            "cycle_loss": self.cycle_weight
            * self._compute_regression_loss(params, fake, batch.vectors),
        }

    def _compute_regression_loss(
        self, params: Params, x: jax.Array, vectors: jax.Array
    ) -> jax.Array:
        predicted = apply_perceptron(params["regressor"], x, self.dtype)
        return mean_squared_error(predicted, vectors).mean()


def paired_cosine_loss(fake: Array, real: Array, y: Array) -> jax.Array:
    """Returns [N]: 1 - cos of each fake and another real row if labels match, else max(0, cos).

    A batch's rows are sampled independently, so pairing with the previous row is random.
    """
    cosines = cosine_similarity(fake, jnp.roll(real, 1, axis=0))
    return jnp.where(y == jnp.roll(y, 1), 1 - cosines, jax.nn.relu(cosines))
