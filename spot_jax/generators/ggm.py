"""GGM (Mishra et al., 2018, "A Generative Approach to Zero-Shot and Few-Shot Action ...")."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use.
from flax import struct

from spot_jax.core.linear import KernelRidge
from spot_jax.core.types import Array, Key, Params, Task
from spot_jax.generators.base import RECONSTRUCTED, Generator, Train
from spot_jax.generators.gaussian import get_ridge_weights


class Ggm(Generator):
    """A diagonal Gaussian for each class, whose mean and log-variance are kernel regressions.

    Attributes:
      ridge, reverse_weight: see `fit_two_way_regression`.
      bandwidth: of the kernel, in median squared distances between seen class vectors.
      rectified: whether features end in a ReLU.
    """

    provenance = RECONSTRUCTED

    ridge: float
    reverse_weight: float
    bandwidth: float
    rectified: bool = struct.field(pytree_node=False)

    def fit(self, key: Key, task: Task, train: Train) -> Params:
        x, y = task.rows.unpadded()
        rows_by_class = (x[y == label].astype(np.float64) for label in range(task.num_seen))
        means, variances = np.stack([(rows.mean(0), rows.var(0)) for rows in rows_by_class], axis=1)
        # A pseudo-count of 1 with the pooled variance keeps a tiny class's variance above zero.
        counts = np.bincount(y)[:, None]
        variances = (counts * variances + (counts * variances).sum(0) / len(y)) / (counts + 1)

        vectors = np.asarray(task.class_vectors[: task.num_seen], np.float64)
        distances = scipy.spatial.distance.pdist(vectors, "sqeuclidean")
        width = self.bandwidth * (np.median(distances[distances > 0]) if distances.any() else 1)
        kernel = np.exp(-scipy.spatial.distance.squareform(distances) / width)

        def fit_regression(targets: np.ndarray) -> Params:
            mean = targets.mean(axis=0)
            weights = fit_two_way_regression(
                (targets - mean).T, kernel, self.ridge, self.reverse_weight
            )
            return KernelRidge(vectors, width, weights.T, mean)._asdict()

        params = {
            "mean": fit_regression(means),
            "log_variance": fit_regression(np.log(variances + 1e-4)),
        }
        return jax.tree.map(lambda array: np.asarray(array, np.float32), params)

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        mean, log_variance = (
            KernelRidge(**params[name]).predict(class_vectors) for name in ("mean", "log_variance")
        )
        x = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        return jax.nn.relu(x) if self.rectified else x

    def weights(self, params: Params) -> Params:
        return {name: get_ridge_weights(params[name]) for name in ("mean", "log_variance")}


def fit_two_way_regression(
    targets: np.ndarray, kernel: np.ndarray, ridge: float, reverse_weight: float
) -> np.ndarray:
    """Returns the W [d, C] that minimises |Y - W B|² + λ₁ |W|² + λ₂ |B - Wᵀ Y|².

    Its Sylvester equation is diagonal in the singular vectors of Y and the eigenvectors of
    B Bᵀ, so no d by d matrix is formed.

    Args:
      targets: Y [d, C].
      kernel: B [C, C].
      ridge: λ₁.
      reverse_weight: λ₂ times the square of Y's largest singular value.
    """
    left, singular, _ = np.linalg.svd(targets, full_matrices=False)
    eigenvalues, right = np.linalg.eigh(kernel @ kernel.T)
    reverse = reverse_weight / max(singular[0] ** 2, 1e-12)
    scales = reverse * singular[:, None] ** 2 + np.maximum(eigenvalues, 0)[None] + ridge
    return left @ ((1 + reverse) * (left.T @ targets @ kernel.T @ right) / scales) @ right.T
