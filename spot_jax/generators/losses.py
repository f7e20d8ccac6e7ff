"""Loss terms that several generators share. Each maps rows [N, d] to values [N].

A ReLU's output can be all zeros, so every norm is guarded, in its value and in its gradient.
"""

import jax
import jax.numpy as jnp

from spot_jax.core.linear import normalize_rows_smoothly
from spot_jax.core.types import Array


def squared_norm(x: Array) -> jax.Array:
    return jnp.square(x).sum(axis=-1)


def safe_norm(x: Array) -> jax.Array:
    return jnp.sqrt(squared_norm(x) + 1e-12)


def cosine_similarity(a: Array, b: Array) -> jax.Array:
    return (normalize_rows_smoothly(a) * normalize_rows_smoothly(b)).sum(axis=-1)


def mean_squared_error(predicted: Array, target: Array) -> jax.Array:
    """Averages over the last axis."""
    return jnp.square(predicted - target).mean(axis=-1)


def gaussian_kl(mean: Array, log_variance: Array) -> jax.Array:
    """KL(N(mean, diag(exp(log_variance))) || N(0, I))."""
    return (jnp.square(mean) + jnp.expm1(log_variance) - log_variance).sum(axis=-1) / 2
