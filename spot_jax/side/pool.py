"""Kept real rows and synthetic candidates in one pool, which any classifier can learn from."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from spot_jax.classifiers.base import normalize_weights
from spot_jax.classifiers.plain import KnownMeans
from spot_jax.core.linear import get_namespace
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import Pool, Selection
from spot_jax.data.side import SOURCES
from spot_jax.side.episodes import SimulatedEpisode
from spot_jax.side.means import Prior, sum_candidates
from spot_jax.side.rows import CANDIDATES, SideRows, pack_groups
from spot_jax.side.rule import SideRule, fit_means

MIN_POOL_WIDTH, _MIN_ROWS_FOR_VARIANCE = 128, 16
_MIN_FRACTION = 0.01


def build_joint_pools(
    requests: Sequence[tuple[SimulatedEpisode, SideRule, np.ndarray]],
    min_width: int = MIN_POOL_WIDTH,
) -> list[tuple[Pool, Selection]]:
    """Pools in which the rows of positive log-odds [N, U] replace the last synthetic candidates.

    They replace at most half of a class's. The synthetic ones are moved, so that each class's
    weighted mean is the posterior one. In `Pool.source` the real rows have -3, -2 and -1, in the
    order of `SOURCES`.
    """
    plans = [_plan_pool(*request, min_width) for request in requests]
    features = map_portable((call for call, _, _ in plans), keep_on_device=True)
    return [
        (pool.replace(x=x), selection)
        for (_, pool, selection), x in zip(plans, features, strict=True)
    ]


def compute_known_means(task: SimulatedEpisode, rule: SideRule, log_odds: np.ndarray) -> KnownMeans:
    """The posterior means, as the fraction of the way from the prior's to where the rows point."""
    prior, weight = task.prior, (log_odds > 0) * rule.weights(task.side)[:, None]
    (fit,) = map_portable([partial(fit_means, prior, task.side, weight)])
    fractions = (1 - fit.variances / np.linalg.inv(prior.precision).diagonal()).clip(0, 1)
    shifts = (fit.means - prior.means) / np.maximum(fractions, _MIN_FRACTION)[:, None]
    return KnownMeans(fractions, prior.means + shifts)


def _plan_pool(
    task: SimulatedEpisode, rule: SideRule, log_odds: np.ndarray, min_width: int
) -> tuple[partial[Any], Pool, Selection]:
    """The call that gathers the features, and the pool and the selection that they belong to."""
    (episode, synthetic, prior, side, _), is_kept = task, log_odds > 0
    pool, (class_count, size) = episode.pool, episode.pool.shape
    width = max(size, min_width)  # The classifier's program for the full pool is reused.
    order = np.lexsort((-synthetic.priority, synthetic.keep == 0))
    indices = order[:, np.arange(width) % size]
    source = np.zeros(indices.shape, int)
    if pool.source is not None:
        source = np.take_along_axis(pool.source, indices, axis=1)
    weight = np.take_along_axis(synthetic.keep, order, axis=1).astype(np.float32)
    weight = np.pad(weight, ((0, 0), (0, width - size)))
    priority = np.take_along_axis(synthetic.priority, indices, axis=1)

    row_weight = rule.weights(side)
    real_weight = np.zeros_like(weight)
    row_indices = np.full_like(source, -1)
    if is_kept.any():
        pairs = np.random.default_rng(0).permutation(np.argwhere(is_kept))
        members, multiplicity = pack_groups(pairs[:, 1], class_count, width // 2)
        classes, ranks = np.nonzero(multiplicity)
        rows, slots = pairs[members[classes, ranks], 0], (classes, width - 1 - ranks)
        row_indices[slots], weight[slots] = rows, 0
        real_weight[slots] = row_weight[rows] * multiplicity[classes, ranks]
        source[slots], priority[slots] = side.source[rows] - len(SOURCES), log_odds[rows, classes]
    # A few rows estimate a class's mean well, but not its variance.
    real_counts = np.maximum(np.count_nonzero(real_weight, axis=1), 1, dtype=np.int32)
    min_synthetic_total = np.float32(real_weight.sum(axis=1) * _MIN_ROWS_FOR_VARIANCE / real_counts)
    synthetic_total = np.maximum(np.diag(prior.precision), min_synthetic_total)[:, None]
    weight = synthetic_total * normalize_weights(weight) + real_weight
    call = partial(
        _gather_pool,
        *(pool.x, indices, prior, side, is_kept * row_weight[:, None]),
        *(row_indices, weight, synthetic_total),
    )
    valid = None if width == size else (np.arange(width) < size) | (source < 0)
    return call, Pool(pool.x, pool.classes, source, valid), Selection(weight, priority)


def _gather_pool(
    synthetic_x: Any,
    indices: Any,
    prior: Prior,
    side: SideRows,
    kept_weight: Any,
    row_indices: Any,
    weight: Any,
    synthetic_total: Any,
) -> Any:
    """[U, K, d]: the side row of each of `row_indices`, or for -1 the candidate of `indices`."""
    xp, fit = get_namespace(synthetic_x), fit_means(prior, side, kept_weight)
    rows = side.x - (side.source == CANDIDATES)[:, None] * fit.shift[None]
    is_synthetic = (row_indices < 0)[..., None]
    x = xp.where(
        is_synthetic, synthetic_x[np.arange(len(indices))[:, None], indices], rows[row_indices]
    )
    residual = weight.sum(axis=1, keepdims=True) * fit.means - sum_candidates(weight, x)
    return x + is_synthetic * (residual / synthetic_total)[:, None]
