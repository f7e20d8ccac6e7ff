"""Baselines that select greedily within each class: k-center and covariance matching."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.collectives import map_batch
from spot_jax.core.linear import (
    compute_class_moments,
    compute_squared_distances,
    compute_squared_norms,
)
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array
from spot_jax.selection.base import PriorityRequest, Selector
from spot_jax.selection.herding import herd_in_kernel_space

_COVARIANCE_COMPONENTS = 32


class KCenter(Selector):
    """Farthest-first traversal (Sener and Savarese, 2018).

    A class has no real row to start from, so the first center is the candidate nearest its mean.
    """

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return map_runs(partial(_prioritize_centers, x.pooled.pool.x) for x in requests)


class CovarianceMatching(Selector):
    """Matches the kept candidates' covariance to the real one (Rezaei et al., 2026).

    A class has no real rows, so the target is the seen classes' pooled within-class covariance, on
    its leading principal axes. Candidates are centred on their class's pool mean.
    """

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        calls = []
        moments = compute_class_moments(x.pooled.task.rows for x in requests)
        for request, (_, covariance) in zip(requests, moments, strict=True):
            variances, axes = (x[..., -_COVARIANCE_COMPONENTS:] for x in np.linalg.eigh(covariance))
            calls.append(partial(_prioritize_covariance, request.pooled.pool.x, variances, axes))
        return map_runs(calls)


def order_k_center(x: Array) -> jax.Array:
    """Indices [K] of x [K, d]. Each is the row farthest from all those before it."""
    x = x - jnp.mean(x, axis=0, keepdims=True)
    norms, distances = compute_squared_norms(x), compute_squared_distances(x, x)

    def add_center(
        state: tuple[jax.Array, jax.Array], _: None
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        nearest, center = state
        nearest = jnp.minimum(nearest, distances[center]).at[center].set(-jnp.inf)
        return (nearest, nearest.argmax()), center

    return jax.lax.scan(add_center, (jnp.full(len(x), jnp.inf), norms.argmin()), length=len(x))[1]


def order_covariance_matching(x: Array, variances: Array) -> jax.Array:
    """Indices [K] of x [K, d]. Each brings the mean of x xᵀ nearest to diag(`variances`).

    In the Frobenius norm that is herding under the kernel (x · y)².
    """
    return herd_in_kernel_space(jnp.square(x @ x.T), jnp.square(x) @ variances, len(x))


def _prioritize_centers(x: Array) -> jax.Array:
    return -jnp.argsort(map_batch(order_k_center, x), axis=1)


def _prioritize_covariance(x: Array, variances: Array, axes: Array) -> jax.Array:
    components = (x - jnp.mean(x, axis=1, keepdims=True)) @ axes
    orders = map_batch(partial(order_covariance_matching, variances=variances), components)
    return -jnp.argsort(orders, axis=1)
