"""Estimates the unseen class means from the generator's candidates and some weighted real rows.

The generator's error in the class means is taken as a Gaussian process over the class vectors, so
rows of one class also correct the classes that resemble it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import chex
import numpy as np
import scipy  # Its submodules load on first use.

from spot_jax.classifiers.base import normalize_weights
from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import PooledTask

_KERNEL_WIDTH, _RIDGE = 2.0, 0.03  # The first is in mean squared distances of class vectors.
_UNCENTRED_NORM = 0.4  # The norm of the unit rows' mean above which they count as uncentred.
_MAX_CONDITIONING_CLASSES = 1024  # Seen ones. Inverting the kernel is cubic in their number.


class Prior(NamedTuple):
    """What is known without side information.

    Attributes:
      means: [U, d], of each unseen class's kept synthetic candidates.
      precision: [U, U], of their errors, whose mean variance is 1.
      seen: [S, d], the directions of the seen classes' means.
      mean_cosine: the mean cosine of a seen class's rows to its direction, after `remove_common`.
      common: [d], a direction that all rows share, as in the spaces of measurements; else zeros.
      kernel: [U, d], of the classifier of the whole pool, if there are unlabelled rows to assign.
    """

    means: np.ndarray
    precision: np.ndarray
    seen: np.ndarray
    mean_cosine: float
    common: np.ndarray
    kernel: np.ndarray | None = None

    def remove_common(self, x: Any) -> Any:
        """Rows [N, d] without the `common` component, which would narrow their cosines' range."""
        return x - (x @ self.common)[:, None] * self.common[None]

    def compute_directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The unit means of the unseen [U, d] and seen [S, d] classes, after `remove_common`."""
        return normalize_rows(self.remove_common(self.means)), normalize_rows(
            self.remove_common(self.seen)
        )


def create_prior(
    pooled: PooledTask,
    means: np.ndarray,
    classes: np.ndarray | slice = slice(None),
    kernel: np.ndarray | None = None,
) -> Prior:
    """The prior of the unseen classes with the indices `classes`.

    Args:
      means: [U, d], of all the unseen classes, from `compute_kept_means`.
      kernel: [U, d], `Prior.kernel` of all of them.
    """
    seen, vectors = pooled.means.seen, np.asarray(pooled.task.class_vectors)
    seen_vectors, unseen_vectors = np.split(vectors, [pooled.task.num_seen])
    # The mean squared distance over all pairs of class vectors is twice their total variance.
    kernel_width = _KERNEL_WIDTH * 2 * vectors.var(axis=0, dtype=np.float64).sum()
    precision = _compute_precision(seen_vectors, unseen_vectors[classes], kernel_width)
    centre = seen.mean(axis=0)
    common = normalize_rows(centre) * np.float32(np.linalg.norm(centre) > _UNCENTRED_NORM)
    common_squares: np.ndarray = (seen @ common) ** 2
    remainders: np.ndarray = np.vecdot(seen, seen) - common_squares
    squared_cosines: np.ndarray = remainders.clip(0) / (1 - common_squares + 1e-6)
    mean_cosine = np.sqrt(squared_cosines).mean()
    return Prior(
        means[classes],
        precision.astype(np.float32),
        normalize_rows(seen),
        float(mean_cosine),
        common,
        None if kernel is None else kernel[classes],
    )


def compute_kept_means(requests: Sequence[tuple[PooledTask, np.ndarray]]) -> list[np.ndarray]:
    """The mean [U, d] of each class's candidates in each pool, under the weights [U, K]."""
    return map_portable(
        partial(sum_candidates, normalize_weights(keep.astype(np.float32)), pooled.pool.x)
        for pooled, keep in requests
    )


def sum_candidates(weight: Any, x: Any) -> Any:
    """[C, d], of candidates x [C, K, d] with the weights [C, K]."""
    return (weight[:, None] @ x)[:, 0]


def _compute_precision(seen: np.ndarray, unseen: np.ndarray, kernel_width: float) -> np.ndarray:
    """`Prior.precision` of class vectors `unseen` [U, A], given the nearest of `seen` [S, A]."""
    order: np.ndarray = (
        scipy.spatial.distance.cdist(seen, unseen, "sqeuclidean").min(axis=1).argsort()
    )
    nearest: np.ndarray = np.sort(order[:_MAX_CONDITIONING_CLASSES])
    seen = seen[nearest]
    distances: np.ndarray = scipy.spatial.distance.squareform(
        scipy.spatial.distance.pdist(np.vstack([seen, unseen]), "sqeuclidean")
    )
    kernel: np.ndarray = np.exp(-distances / kernel_width) + _RIDGE * np.eye(len(distances))
    precision: np.ndarray = np.linalg.inv(kernel)[len(seen) :, len(seen) :]
    return precision * np.linalg.inv(precision).diagonal().mean()


class Totals(NamedTuple):
    """Of weighted rows: each class's weight [U] and weighted sum [U, d]."""

    weight: Any
    sum: Any


class Posterior(NamedTuple):
    """The unseen classes' means [U, d], and their variances [U].

    `shift` [d] is what the outside candidates have in common and real rows lack, such as a style.
    """

    means: Any
    variances: Any
    shift: Any


def compute_posterior(prior: Prior, real: Totals, outside: Totals) -> Posterior:
    """For NumPy or traced arrays. A row of weight 1 is as informative as its class's prior."""
    chex.assert_equal_shape([prior.means, real.sum, outside.sum])
    xp = real.sum.__array_namespace__()
    residual, bias = (part.sum - part.weight[:, None] * prior.means for part in (real, outside))
    # With few classes, class-specific error resembles a shift. A zero-shift class regularises it.
    shift = bias.sum(axis=0) / (outside.weight.sum() + outside.weight.max() + 1e-12)
    covariance = xp.linalg.inv(prior.precision + xp.diag(real.weight + outside.weight))
    corrections = covariance @ (residual + bias - outside.weight[:, None] * shift[None])
    return Posterior(prior.means + corrections, xp.diag(covariance), shift)
