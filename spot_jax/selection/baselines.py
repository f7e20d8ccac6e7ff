"""Fixed selectors, which are the baselines for the learned one."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.keys import create_host_rng
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, ClassMeans, Key, Pool, PooledTask, Ranks
from spot_jax.selection.base import PriorityRequest, Selector
from spot_jax.selection.geometry import compute_cosines


class All(Selector):
    """The whole pool."""

    sets_counts = True

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return [x.pooled.full_pool_weights for x in requests]


class Random(Selector):
    """A random order, in which a candidate is adjacent to its mirrored partner, if it has one.

    Attributes:
      partners: [K], the index of each candidate's partner, or its own index if it has none.
    """

    partners: np.ndarray

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return [x.selector._draw_priority(x.key, x.pooled.pool.shape) for x in requests]

    def _draw_priority(self, key: Key, shape: tuple[int, int]) -> np.ndarray:
        random_values = create_host_rng(key).random(shape)
        return random_values[:, np.minimum(self.partners, np.arange(len(self.partners)))]


class Herding(Selector):
    """Herding towards the mean of the class's own pool."""

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return [-_get_ranks(x.pooled).herding for x in requests]


class Rule(Selector):
    """Herding towards the regressed mean, with outliers last. The default policy starts as this."""

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return [-_get_ranks(x.pooled).rule for x in requests]


class Margin(Selector):
    """The cosine to the candidate's regressed class mean, minus that to the nearest negative."""

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return map_runs(partial(_compute_margins, x.pooled.pool, x.pooled.means) for x in requests)


def _get_ranks(pooled: PooledTask) -> Ranks:
    assert pooled.ranks
    return pooled.ranks


def _compute_margins(pool: Pool, means: ClassMeans) -> jax.Array:
    assert means.regressed is not None
    positives, *negatives = compute_cosines(pool, means.regressed, means.seen)
    return positives - jnp.stack(negatives).max(axis=(0, 3))
