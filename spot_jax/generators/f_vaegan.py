"""f-VAEGAN (Xian et al., 2019, "f-VAEGAN-D2"), without the critic of unlabelled unseen rows."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from spot_jax.core.dense import Network
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.adversarial import Adversarial
from spot_jax.generators.base import THIRD_PARTY_CODE
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import gaussian_kl, squared_norm


class Encoder(Network):
    """Maps a row and its class vector to the mean and log-variance of the latent posterior."""

    @nn.compact
    def __call__(self, x: Array, vectors: Array) -> list[jax.Array]:
        hidden = self.apply_hidden_layer(jnp.hstack([x, vectors]))
        hidden = self.apply_hidden_layer(hidden, "second", units=self.outputs)
        return jnp.split(self.apply_output_layer(hidden), 2, axis=1)


class FVaegan(Adversarial):
    """A WGAN-GP whose generator is also the decoder of a conditional VAE.

    Rectified features end in a sigmoid and are scored by binary cross-entropy, as in the
    reference. Signed ones are linear and scored by squared error, a Gaussian likelihood.

    Attributes:
      adversarial_weight: γ. The critic's loss omits it, since Adam is invariant to loss scale.
      prior_fakes: whether the critic scores samples from the prior, rather than reconstructions.
      adaptive_penalty: whether the gradient penalty's weight adapts.
    """

    provenance = THIRD_PARTY_CODE

    adversarial_weight: float
    reconstruction_weight: float
    prior_fakes: bool = struct.field(pytree_node=False)
    adaptive_penalty: bool = struct.field(pytree_node=False)

    def own_networks(self, key: Key, task: Task) -> Params:
        x, vectors = get_example_inputs(task)
        encoder = Encoder(self.dtype, self.hidden, 2 * self.noise_width(vectors.shape[1]))
        return {"encoder": encoder.create(key, x, vectors)}

    def roles(self) -> Roles:
        return Roles(with_generator=("encoder",))

    def optimizer(self, name: str, task: Task) -> optax.GradientTransformation:
        return self.build_adam(self.rate(name), 0.9 if name == "encoder" else 0.5)

    def adapts_penalty(self) -> bool:
        return self.adaptive_penalty

    def activate(self, decoded: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(decoded) if self.rectified else decoded

    def fakes(self, params: Params, key: Key, batch: Batch) -> jax.Array:
        noise, vectors = self.sample_inputs(params, key, batch.vectors)
        latent = noise if self.prior_fakes else self._encode(params, noise, batch)[0]
        return self.generate(params, latent, vectors)

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        return self.autoencode(params, key, batch)[1]

    def autoencode(self, params: Params, key: Key, batch: Batch) -> tuple[jax.Array, Metrics]:
        """Returns the fakes [N, d] that the critic scored, and the generator step's loss terms."""
        row_count, copies = len(batch.y), 1 + self.prior_fakes
        noise, vectors = self.sample_inputs(params, key, jnp.tile(batch.vectors, (copies, 1)))
        latent, divergence = self._encode(params, noise[:row_count], batch)
        # Any prior samples follow the reconstructions, in the same forward pass.
        decoded = self.decode(params, jnp.vstack([latent, noise[row_count:]]), vectors)
        if self.rectified:
            targets = jnp.clip(batch.x, 0, 1)  # Outside [0, 1] the loss has no lower bound.
            errors = optax.sigmoid_binary_cross_entropy(decoded[:row_count], targets).sum(axis=1)
        else:
            errors = squared_norm(decoded[:row_count] - batch.x)
        fake = self.activate(decoded[-row_count:])
        adversarial_loss = self.fake_losses(params, fake, batch)["adversarial_loss"]
        return fake, {
            "adversarial_loss": self.adversarial_weight * adversarial_loss,
            "reconstruction_loss": self.reconstruction_weight * errors.mean(),
            "kl_loss": divergence.mean(),
        }

    def _encode(
        self, params: Params, noise: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        """Returns a sample of each row's posterior, and its KL divergence [N] from the prior."""
        mean, log_variance = Encoder(self.dtype).run(params["encoder"], batch.x, batch.vectors)
        return mean + jnp.exp(log_variance / 2) * noise, gaussian_kl(mean, log_variance)
