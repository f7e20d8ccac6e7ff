"""Bi-Dir GAN (Mishra et al., 2020, "Zero-shot learning for action recognition using ...")."""

import jax
import jax.numpy as jnp

from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.adversarial import Adversarial
from spot_jax.generators.base import RECONSTRUCTED
from spot_jax.generators.critic import Critic, apply_critic
from spot_jax.generators.gan_state import Batch, CriticBatch, Roles, get_example_inputs
from spot_jax.generators.losses import safe_norm, squared_norm


class BidirGan(Adversarial):
    """A WGAN-GP from class vectors to features and an inverse one, with cycle consistency.

    Attributes:
      cycle_weight: of a -> G -> F -> a, where F regresses class vectors from features.
      reconstruction_weight: of x -> F -> G -> x.
    """

    provenance = RECONSTRUCTED

    cycle_weight: float
    reconstruction_weight: float

    def own_networks(self, key: Key, task: Task) -> Params:
        regressor_key, critic_key = jax.random.split(key)
        x, vectors = get_example_inputs(task)
        critic = Critic(self.scale_width(4), self.dtype).init(
            critic_key, vectors, _make_null_condition(vectors)
        )
        return {
            "regressor": init_perceptron(regressor_key, x.shape[1], self.hidden, vectors.shape[1]),
            "semantic_critic": critic["params"],
        }

    def roles(self) -> Roles:
        return Roles(with_generator=("regressor",))

    def contests(self, params: Params, key: Key, batch: Batch) -> dict[str, CriticBatch]:
        semantic = CriticBatch(
            batch.vectors,
            apply_perceptron(params["regressor"], batch.x, self.dtype),
            _make_null_condition(batch.vectors),
        )
        return super().contests(params, key, batch) | {"semantic_critic": semantic}

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        predicted = apply_perceptron(params["regressor"], batch.x, self.dtype)
        inputs = self.sample_inputs(params, key, jnp.vstack([batch.vectors, predicted]))
        fake, reconstructed = jnp.split(self.generate(params, *inputs), 2)
        scores = apply_critic(
            params["semantic_critic"], predicted, _make_null_condition(predicted), self.dtype
        )
        recovered = apply_perceptron(params["regressor"], fake, self.dtype)
        cycle_errors = squared_norm(recovered - batch.vectors)
        return self.fake_losses(params, fake, batch) | {
            "semantic_loss": -scores.mean(),
            "regression_loss": squared_norm(predicted - batch.vectors).mean(),
            "cycle_loss": self.cycle_weight * cycle_errors.mean(),
            "reconstruction_loss": self.reconstruction_weight
            * safe_norm(reconstructed - batch.x).mean(),
        }


def _make_null_condition(vectors: Array) -> jax.Array:
    """Returns zeros [N, 1], the condition of an unconditional critic."""
    return jnp.zeros((len(vectors), 1))
