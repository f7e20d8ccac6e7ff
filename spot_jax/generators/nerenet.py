"""NereNet (Liu et al., 2021, "Near-Real Feature Generative Network for Generalized ...")."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.linear import normalize_rows_smoothly
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.base import RECONSTRUCTED
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import safe_norm
from spot_jax.generators.residuals import Residuals
from spot_jax.generators.wgan import Wgan


class NereNet(Wgan):
    """f-CLSWGAN whose noise is the encoded residual of a real row of a similar seen class.

    Attributes:
      donors: the number of nearest seen classes that supply a class's residuals.
      fresh_noise: the standard deviation of the Gaussian noise added to an encoded residual.
    """

    provenance = RECONSTRUCTED

    reconstruction_weight: float
    fresh_noise: float
    donors: int = struct.field(pytree_node=False)

    def fit_helpers(self, key: Key, task: Task) -> Params:
        return super().fit_helpers(key, task) | {
            "residuals": Residuals.from_task(task)._asdict(),
            "seen_vectors": np.asarray(task.class_vectors)[: task.num_seen],
        }

    def own_networks(self, key: Key, task: Task) -> Params:
        x, vectors = get_example_inputs(task)
        code_width = self.noise_width(vectors.shape[1])
        return {"encoder": init_perceptron(key, x.shape[1], self.scale_width(4), code_width)}

    def roles(self) -> Roles:
        return Roles(with_generator=("encoder",), kept=("encoder", "residuals", "seen_vectors"))

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        noise, vectors, residuals = self._sample_donor_inputs(params, key, class_vectors)
        return self.generate(params, self._encode(params, residuals) + noise, vectors)

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        noise, vectors, residuals = self._sample_donor_inputs(params, key, batch.vectors)
        batch_residuals = batch.x - params["residuals"]["means"][batch.y]
        codes = self._encode(params, jnp.vstack([residuals, batch_residuals]))
        codes += jnp.vstack([noise, jnp.zeros_like(noise)])
        fake, reconstructed = jnp.split(self.generate(params, codes, jnp.tile(vectors, (2, 1))), 2)
        return self.fake_losses(params, fake, batch) | {
            "reconstruction_loss": self.reconstruction_weight
            * safe_norm(reconstructed - batch.x).mean()
        }

    def _sample_donor_inputs(
        self, params: Params, key: Key, class_vectors: Array
    ) -> tuple[jax.Array, ...]:
        """Samples scaled noise, the decoder's class vectors, and a donor's residual for each."""
        key, donor_key, row_key = jax.random.split(key, 3)
        noise, vectors = self.sample_inputs(params, key, class_vectors)
        neighbours = find_nearest_classes(class_vectors, params["seen_vectors"], self.donors)
        ranks = jax.random.randint(donor_key, (len(neighbours),), 0, neighbours.shape[1])
        donors = neighbours[jnp.arange(len(neighbours)), ranks]
        residuals = Residuals(**params["residuals"]).sample(row_key, donors)
        return self.fresh_noise * noise, vectors, residuals

    def _encode(self, params: Params, residuals: jax.Array) -> jax.Array:
        """Maps residuals [N, d] to latent codes, which replace the decoder's noise."""
        codes = apply_perceptron(params["encoder"], residuals, self.dtype)
        return jax.nn.standardize(codes, epsilon=1e-8)


def find_nearest_classes(vectors: Array, seen_vectors: Array, count: int) -> jax.Array:
    """Returns the seen classes [N, count] nearest by cosine to `vectors` [N, A], excluding self."""
    cosines = jnp.matmul(
        normalize_rows_smoothly(vectors),
        normalize_rows_smoothly(seen_vectors).T,
        precision="highest",
    )
    masked_cosines = jnp.where(cosines > 1 - 1e-5, -2, cosines)
    return jax.lax.top_k(masked_cosines, min(count, len(seen_vectors) - 1))[1]
