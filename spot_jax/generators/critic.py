"""The WGAN-GP critic, D(x, a) = v . LReLU(W x + U a + b), and its gradient in closed form."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from spot_jax.core.dense import NEGATIVE_SLOPE, inner, kernel_init, linear, matmul, transpose_matrix
from spot_jax.core.types import Array, Metrics, Params


class Critic(nn.Module):
    """Scores features [N, d] given class vectors [N, A]. No output bias: it would cancel."""

    hidden: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array, class_vectors: Array) -> jax.Array:
        w = self.param("w", kernel_init, (self.hidden, x.shape[1]))
        u = self.param("u", kernel_init, (self.hidden, class_vectors.shape[1]))
        b = self.param("b", nn.initializers.zeros, (self.hidden,))
        v = self.param("v", kernel_init, (self.hidden,))
        hidden = linear(x, w, self.dtype) + linear(class_vectors, u, self.dtype) + b[None]
        return (nn.leaky_relu(hidden, NEGATIVE_SLOPE) * v[None]).sum(1)


def apply_critic(params: Params, x: Array, class_vectors: Array, dtype: str) -> jax.Array:
    """Returns D(x, a) [N] of the `Critic` with these `params`."""
    return jnp.asarray(Critic(len(params["v"]), dtype).apply({"params": params}, x, class_vectors))


def compute_critic_gradient(
    params: Params,
    real: Array,
    fake: Array,
    class_vectors: Array,
    mix: Array,
    penalty_weight: Array | float,
    dtype: str,
) -> tuple[Params, Metrics]:
    """Gradient of mean D(fake) - mean D(real) + λ mean (|dD/dx| - 1)² (Gulrajani et al., 2017).

    The penalty is taken at mix * real + (1 - mix) * fake. The first layer is linear, so that
    point's pre-activation is the same mix of the other two, all three share U a, and their
    weight gradients stack into one product. Hidden units run along the first axis, which
    leaves the large matrix as the left operand, where XLA does not repack it.

    Args:
      params: those of `Critic`.
      real, fake: [N, d].
      class_vectors: [N, A].
      mix: [N], in [0, 1].
      penalty_weight: λ.
      dtype: of the matmuls' inputs.

    Returns:
      The gradient, with the structure of `params`, and the metrics "wasserstein" and "penalty".
    """
    row_weights = jnp.full(len(real), 1 / len(real))
    w, v, count = params["w"], params["v"][:, None], len(real)
    offset = inner(params["u"], class_vectors, dtype) + params["b"][:, None]
    projected = inner(w, jnp.concatenate([real, fake]), dtype)
    pre_real, pre_fake = projected[:, :count] + offset, projected[:, count:] + offset
    pre_mix = mix[None] * pre_real + (1 - mix[None]) * pre_fake
    # Transposing before the slope is taken, and not after, keeps the next product in `dtype`.
    slope_real, slope_fake, slope_mix, slope_by_row = (
        jnp.where(hidden >= 0, 1.0, NEGATIVE_SLOPE)
        for hidden in (pre_real, pre_fake, pre_mix, transpose_matrix(pre_mix))
    )

    input_gradient = matmul(slope_by_row * params["v"][None], w, dtype)
    norm = jnp.sqrt(jnp.square(input_gradient).sum(1, keepdims=True) + 1e-12)
    cotangent = 2 * penalty_weight * (norm - 1) / norm * input_gradient

    # The loss is linear in v, so one product gives the gradients of both w and v.
    slopes = jnp.concatenate([slope_real, slope_fake, slope_mix], axis=1)
    slopes *= jnp.tile(row_weights, 3)[None]
    unit_gradient = matmul(slopes, jnp.concatenate([-real, fake, cotangent]), dtype)
    slope_changes = (slope_fake - slope_real) * row_weights[None]
    delta = (slope_fake * pre_fake - slope_real * pre_real) * row_weights[None]
    gradient = {
        "w": v * unit_gradient,
        "u": matmul(v * slope_changes, class_vectors, dtype),
        "b": (v * slope_changes).sum(1),
        "v": (w * unit_gradient).sum(1) + (slope_changes * offset).sum(1),
    }
    penalty = (jnp.square(norm[:, 0] - 1) * row_weights).sum()
    return gradient, {"wasserstein": -(delta * v).sum(), "penalty": penalty}
