"""Each candidate's cosines to its own class's mean and to those of the nearest other classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.linear import fit_kernel_ridge, normalize_rows
from spot_jax.core.types import Array, ClassMeans, Pool, Task

_NEGATIVE_COUNT = 16
_BLOCK_CLASSES = 256  # Classes per batch of the search for negatives.


class Cosines(NamedTuple):
    """To a candidate's class mean [C, K], and to the nearest pooled and seen others [C, K, R]."""

    positive: jax.Array
    pooled: jax.Array
    seen: jax.Array


def regress_directions(task: Task, seen_means: np.ndarray, classes: Array) -> np.ndarray:
    """[C, d]: the directions of `classes`, by kernel ridge from class vectors to `seen_means`."""
    vectors = np.asarray(task.class_vectors)
    ridge, _ = fit_kernel_ridge(vectors[: task.num_seen], seen_means, sloped=True)
    means: np.ndarray = ridge.predict_with(np, vectors[classes])
    return normalize_rows(means.astype(np.float32))


def compute_pool_means(pool: Pool, means: ClassMeans) -> tuple[jax.Array, jax.Array]:
    """Each class's mean [C, d] under the generator, and under the regression.

    Ridge regression shrinks a mean, so the second has the length of the first.
    """
    generated = jnp.mean(pool.x, axis=1)
    return generated, jnp.linalg.norm(generated, axis=1, keepdims=True) * means.regressed


def compute_cosines(pool: Pool, pool_means: Array, seen_means: Array) -> Cosines:
    """With the pool's classes at `pool_means` [C, d], and the seen ones at `seen_means` [S, d]."""
    pooled, seen = (normalize_rows(jnp.asarray(x)) for x in (pool_means, seen_means))

    def compare_class(inputs: tuple[jax.Array, ...]) -> Cosines:
        x, mean, label = inputs
        negatives = (
            _find_negatives(mean, pooled, pool.classes == label),
            _find_negatives(mean, seen, jnp.arange(len(seen)) == label),
        )
        cosines = x @ jnp.vstack([mean, *negatives]).T
        return Cosines(cosines[:, 0], *jnp.split(cosines[:, 1:], 2, axis=1))

    return jax.lax.map(compare_class, (pool.x, pooled, pool.classes), batch_size=_BLOCK_CLASSES)


def _find_negatives(mean: jax.Array, class_means: jax.Array, is_positive: Array) -> jax.Array:
    """The `class_means` [C, d] nearest `mean`, except `is_positive`, zero-padded to [R, d]."""
    count = min(_NEGATIVE_COUNT, len(class_means))
    cosines, indices = jax.lax.top_k(jnp.where(is_positive, -jnp.inf, class_means @ mean), count)
    negatives = class_means[indices] * jnp.isfinite(cosines)[:, None]
    return jnp.pad(negatives, ((0, _NEGATIVE_COUNT - count), (0, 0)))
