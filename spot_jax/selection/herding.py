"""Herding (Welling, 2009): keep next the candidate that brings the kept mean nearest a target."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.collectives import map_batch
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, ClassMeans, Pool, PooledTask, Ranks
from spot_jax.selection.geometry import compute_cosines, compute_pool_means

_OUTLIER_COST = 1e20  # Large enough that float32 rounding absorbs every cost update.
# A fraction of the upper-quartile margin. At 0, a dispersed pool would lose hard examples.
_OUTLIER_MARGIN = 0.6


def rank_pools(requests: Sequence[tuple[PooledTask, int]]) -> list[PooledTask]:
    """The tasks with their `ranks`, for which herding picks the given number of candidates."""
    calls = [
        partial(_herd_pool, pooled.pool, pooled.means, count=min(depth, pooled.pool.shape[1]))
        for pooled, depth in requests
    ]
    return [
        pooled.replace(ranks=Ranks(*map(complete_ranks, orders, outlier_scores, strict=True)))
        for (pooled, _), (orders, outlier_scores) in zip(requests, map_runs(calls), strict=True)
    ]


def herd_with_bonus(pool: Pool, means: ClassMeans, bonus: jax.Array, count: int) -> jax.Array:
    """Picks [C, count] that favour a high `bonus` [C, K], and otherwise match the pool's mean.

    The rule is the special case in which the bonus is the projection on the way to the regressed
    mean. A `bonus` with a standard deviation of 1 gets the weight that this projection has.
    """
    generated, regressed = compute_pool_means(pool, means)
    x = pool.x - generated[:, None]
    scale = jnp.einsum("ckd,cd->ck", x, regressed - generated).std()
    return map_batch(lambda a: herd_in_kernel_space(a[0] @ a[0].T, a[1], count), (x, scale * bonus))


def herd_candidates(x: Array, targets: Array, outlier_scores: Array, count: int) -> jax.Array:
    """For each of the `targets` [T, d], the first `count` picks [T, count] among x [K, d].

    Candidates whose `outlier_scores` [T, K] are above 0 come last, in ascending order of score.
    """
    centre = jnp.mean(x, axis=0, keepdims=True)
    x = x - centre
    herd = partial(herd_in_kernel_space, x @ x.T)
    return jax.vmap(lambda products, scores: herd(products, count, scores))(
        (targets - centre) @ x.T, outlier_scores
    )


def herd_in_kernel_space(
    gram: jax.Array, products: jax.Array, count: int, outlier_score: Array | float = 0.0
) -> jax.Array:
    """The first `count` picks, from inner products among candidates and with the target."""

    # Up to a constant, `cost` is what each candidate would add to |Σ kept (x - target)|².
    def pick_candidate(cost: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        best = cost.argmin()
        return (cost + 2 * (gram[best] - products)).at[best].set(jnp.inf), best

    outlier_cost = _OUTLIER_COST * (1 + outlier_score)
    cost = jnp.where(outlier_score > 0, outlier_cost, jnp.diag(gram) - 2 * products)
    return jax.lax.scan(pick_candidate, cost, length=count)[1]


def complete_ranks(order: np.ndarray, outlier_score: np.ndarray) -> np.ndarray:
    """Ranks [C, K]: first the picks in `order` [C, count], then the rest by `outlier_score`."""
    keys = np.array(outlier_score, np.float64)
    np.put_along_axis(keys, order, np.arange(order.shape[1]) - 1e9, axis=1)
    return np.argsort(np.argsort(keys, axis=1, kind="stable"), axis=1)


def _herd_pool(pool: Pool, means: ClassMeans, *, count: int) -> tuple[jax.Array, jax.Array]:
    """The picks [2, C, count] and outlier scores [2, C, K] of the rule and of plain herding.

    An outlier lies far nearer the mean of another class's pool than of its own.
    """
    generated, regressed = compute_pool_means(pool, means)
    positives, negatives, _ = compute_cosines(pool, generated, means.seen)
    margins = positives - negatives.max(axis=2)
    outlier_score = -margins - _OUTLIER_MARGIN * jnp.quantile(margins, 0.75)
    targets = jnp.stack([regressed, generated], axis=1)
    outlier_scores = jnp.stack([outlier_score, jnp.zeros_like(outlier_score)], axis=1)
    orders = map_batch(
        lambda x: herd_candidates(x[0], x[1], x[2], count), (pool.x, targets, outlier_scores)
    )
    return orders.swapaxes(0, 1), outlier_scores.swapaxes(0, 1)
