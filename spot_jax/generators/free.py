"""FREE (Chen et al., 2021, "FREE: Feature Refinement for Generalized Zero-Shot Learning")."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import struct

from spot_jax.core.dense import Network, inner
from spot_jax.core.device_arrays import upload
from spot_jax.core.mapping import map_row_blocks
from spot_jax.core.types import Array, Key, Metrics, Params, Task
from spot_jax.generators.base import AUTHORS_CODE, BLOCK_ROWS, FitPlan
from spot_jax.generators.f_vaegan import FVaegan
from spot_jax.generators.gan_state import Batch, Roles, get_example_inputs
from spot_jax.generators.losses import safe_norm, squared_norm


class Refiner(Network):
    """Maps rows to h, m and s."""

    @nn.compact
    def __call__(self, x: Array) -> list[jax.Array]:
        hidden = self.apply_hidden_layer(x)
        return [hidden, *jnp.split(self.apply_output_layer(hidden), 2, axis=1)]


class Free(FVaegan):
    """f-VAEGAN with a refiner, x -> h -> (m, s), whose activations are appended to x.

    The refiner pulls m to a learned centre of its class, and â = sigmoid(m + sigmoid(s) ε) to
    the class vector. With signed features the class vectors are signed too, so â has no outer
    sigmoid; it is then linear in h, adds nothing to a softmax, and is left out of refined rows.

    Attributes:
      margin, centre_balance: Δ and η of `centre_loss`.
      nearest_rival: whether that loss's negative is the nearest other centre, or a random one.
      refiner_hidden: the width of h, or None for `hidden`.
      refine_fakes: whether the generator's step updates the refiner too.
      refined_length: the added columns are centred and scaled to this multiple of the features'
        root-mean-square norm. None leaves them unchanged.
    """

    provenance = AUTHORS_CODE

    margin: float
    centre_balance: float
    centre_weight: float
    attribute_weight: float
    refiner_learning_rate: float
    refined_length: float | None
    refiner_hidden: int | None = struct.field(pytree_node=False)
    nearest_rival: bool = struct.field(pytree_node=False)
    refine_fakes: bool = struct.field(pytree_node=False)

    def own_networks(self, key: Key, task: Task) -> Params:
        key, refiner_key, centre_key = jax.random.split(key, 3)
        x, vectors = get_example_inputs(task)
        refiner = Refiner(self.dtype, self.refiner_hidden or self.hidden, 2 * vectors.shape[1])
        return super().own_networks(key, task) | {
            "refiner": refiner.create(refiner_key, x),
            "centres": jax.random.normal(centre_key, (task.num_seen, vectors.shape[1])),
        }

    def roles(self) -> Roles:
        with_generator = ("encoder", "refiner") if self.refine_fakes else ("encoder",)
        return Roles(("refiner", "centres"), with_generator, kept=("refiner",))

    def optimizer(self, name: str, task: Task) -> optax.GradientTransformation:
        if name == "refiner":
            return self.build_adam(self.refiner_learning_rate)
        return super().optimizer(name, task)

    def real_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        noise_key, negative_key = jax.random.split(key)
        m, attribute_loss = self._compute_attribute_loss(params, noise_key, batch.x, batch.vectors)
        centres = params["centres"]
        if self.nearest_rival:
            distances = squared_norm(centres)[None] - 2 * inner(m, centres, self.dtype)
            is_positive = batch.y[:, None] == jnp.arange(len(centres))[None]
            negatives = jnp.where(is_positive, jnp.inf, distances).argmin(axis=1)
        else:
            negatives = jax.random.randint(negative_key, batch.y.shape, 0, len(centres))
        errors = centre_loss(
            m, centres[batch.y], centres[negatives], self.margin, self.centre_balance
        )
        return {"centre_loss": self.centre_weight * errors.mean(), "attribute_loss": attribute_loss}

    def generator_losses(self, params: Params, key: Key, batch: Batch) -> Metrics:
        key, noise_key = jax.random.split(key)
        fake, losses = self.autoencode(params, key, batch)
        return losses | {
            "cycle_loss": self._compute_attribute_loss(params, noise_key, fake, batch.vectors)[1]
        }

    def plan_fit(self, key: Key, task: Task) -> FitPlan:
        return super().plan_fit(key, task).then(partial(self._fit_refinement, task))

    def _fit_refinement(self, task: Task, params: Params) -> Params:
        if self.refined_length is None:
            return params
        x = task.rows.unpadded()[0]
        extra = self._compute_extra_columns(params, x)
        x_std, extra_std = (np.sqrt(part.var(axis=0).sum() + 1e-12) for part in (x, extra))
        scale = np.asarray(self.refined_length * x_std / extra_std, np.float32)
        return params | {"refinement": {"origin": extra.mean(axis=0), "scale": scale}}

    def refine(self, params: Params, x: Array) -> Array:
        extra = self._compute_extra_columns(params, x)
        if refinement := params.get("refinement"):
            extra = (extra - refinement["origin"][None]) * refinement["scale"]
        return np.hstack([x, extra])

    def _compute_extra_columns(self, params: Params, x: Array) -> np.ndarray:
        call = partial(Free._apply_refiner, self, jax.tree.map(upload, params["refiner"]))
        return map_row_blocks([(call, np.asarray(x))], BLOCK_ROWS)[0]

    def _apply_refiner(self, refiner: Params, x: Array) -> jax.Array:
        """Returns [h, â] without noise, in float32 because it also runs on test rows."""
        hidden, m, _ = Refiner("float32").run(refiner, x)
        return jnp.hstack([hidden, self.activate(m)]) if self.rectified else hidden

    def _compute_attribute_loss(
        self, params: Params, key: Key, x: jax.Array, vectors: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns m, and the weighted mean of Σ|e|³ / |e| for the error e of â."""
        _, m, s = Refiner(self.dtype).run(params["refiner"], x)
        error = self.activate(m + jax.nn.sigmoid(s) * jax.random.normal(key, m.shape)) - vectors
        return m, self.attribute_weight * (
            (jnp.abs(error) ** 3).sum(axis=1) / safe_norm(error)
        ).mean()


def centre_loss(
    m: Array, positive: Array, negative: Array, margin: float, balance: float
) -> jax.Array:
    """Returns max(0, Δ + η |m - positive|² - (1 - η) |m - negative|²) [N], for inputs [N, A]."""
    positive_distance, negative_distance = squared_norm(m - positive), squared_norm(m - negative)
    return jax.nn.relu(margin + balance * positive_distance - (1 - balance) * negative_distance)
