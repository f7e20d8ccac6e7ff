"""CMC-GAN (Yang et al., 2023, "Semantics-Guided Intra-Category Knowledge Transfer ...")."""

import jax
import jax.numpy as jnp

from spot_jax.core.dense import apply_perceptron, init_perceptron
from spot_jax.core.linear import normalize_rows_smoothly
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.base import RECONSTRUCTED
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import cosine_similarity, squared_norm
from spot_jax.generators.residuals import Residuals
from spot_jax.generators.wgan import Wgan


class CmcGan(Wgan):
    """f-CLSWGAN that transfers δ, the difference of two rows of a seen class, to other classes.

    A transfer network turns δ into a shift of the class vector. The shift has a loss in both
    spaces: a regressor must recover it from the fake, and the fake must move along δ.

    Attributes:
      variation: the shift's norm.
    """

    provenance = RECONSTRUCTED

    variation: float
    cycle_weight: float
    direction_weight: float

    def fit_helpers(self, key: Key, task: Task) -> Params:
        return super().fit_helpers(key, task) | {"residuals": Residuals.from_task(task)._asdict()}

    def own_networks(self, key: Key, task: Task) -> Params:
        transfer_key, regressor_key = jax.random.split(key)
        x, vectors = get_example_inputs(task)
        widths = self.scale_width(4), vectors.shape[1]
        return {
            "transfer": init_perceptron(transfer_key, vectors.shape[1] + x.shape[1], *widths),
            "regressor": init_perceptron(regressor_key, x.shape[1], *widths),
        }

    def roles(self) -> Roles:
        return Roles(("regressor",), ("transfer",), kept=("transfer", "residuals"))

    def compute_shift(self, params: Params, vectors: Array, difference: Array) -> jax.Array:
        """Returns ã(δ) - a [N, A], for `vectors` a [N, A] and `difference` δ [N, d]."""
        shift = apply_perceptron(params["transfer"], jnp.hstack([vectors, difference]), self.dtype)
        return self.variation * normalize_rows_smoothly(shift)

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        noise, vectors, difference = self._sample_transfer_inputs(params, key, class_vectors)
        return self.generate(
            params, noise, vectors + self.compute_shift(params, class_vectors, difference)
        )

    def real_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        return {"regression_loss": self._compute_regression_loss(params, batch.x, batch.vectors)}

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        noise, vectors, difference = self._sample_transfer_inputs(params, key, batch.vectors)
        # Both signs of δ share their noise, so the two fakes differ only through δ.
        noise, vectors, clean = (jnp.tile(part, (2, 1)) for part in (noise, vectors, batch.vectors))
        shifts = self.compute_shift(params, clean, jnp.vstack([difference, -difference]))
        fake, opposite = jnp.split(self.generate(params, noise, vectors + shifts), 2)
        shifted_vectors = batch.vectors + shifts[: len(fake)]
        cosine_distances = 1 - cosine_similarity(fake - opposite, difference)
        return self.fake_losses(params, fake, batch) | {
            "cycle_loss": self.cycle_weight
            * self._compute_regression_loss(params, fake, shifted_vectors),
            "direction_loss": self.direction_weight * cosine_distances.mean(),
        }

    def _sample_transfer_inputs(
        self, params: Params, key: Key, vectors: Array
    ) -> tuple[jax.Array, ...]:
        """Samples the decoder's inputs, and for each row a δ of a random seen class."""
        key, donor_key, pair_key = jax.random.split(key, 3)
        residuals = Residuals(**params["residuals"])
        donors = jax.random.randint(donor_key, (len(vectors),), 0, len(residuals.counts))
        return *self.sample_inputs(params, key, vectors), residuals.sample_difference(
            pair_key, donors
        )

    def _compute_regression_loss(
        self, params: Params, x: jax.Array, vectors: jax.Array
    ) -> jax.Array:
        return squared_norm(apply_perceptron(params["regressor"], x, self.dtype) - vectors).mean()
