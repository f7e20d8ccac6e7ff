"""The seen classes' within-class residuals, stored to transfer their variation to other classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.linear import average_classes
from spot_jax.core.types import Array, Key, Task


class Residuals(NamedTuple):
    """Training rows minus their class's mean.

    Attributes:
      x: [N, d], sorted by class, and zero-padded to the length of `task.rows`.
      starts, counts: [C], each class's first index and row count in `x`.
      means: [C, d].
    """

    x: Array
    starts: Array
    counts: Array
    means: Array

    @classmethod
    def from_task(cls, task: Task) -> Residuals:
        x, y = task.rows.unpadded()
        order, counts = np.argsort(y, kind="stable"), np.bincount(y).astype(np.int32)
        starts = np.cumsum(counts, dtype=np.int32) - counts
        means = average_classes(x, y).astype(np.float32)
        residuals: np.ndarray = x - means[y]
        residuals = residuals[order]
        padded: np.ndarray = np.pad(residuals, ((0, len(task.rows.y) - len(y)), (0, 0)))
        return cls(padded, starts, counts, means)

    def sample(self, key: Key, classes: Array) -> jax.Array:
        """Samples residuals [N, d], one for each of `classes` [N]."""
        return self._gather(
            classes, jax.random.randint(key, classes.shape, 0, self._get_counts(classes))
        )

    def sample_difference(self, key: Key, classes: Array) -> jax.Array:
        """Samples differences [N, d] of two rows of each of `classes` [N]; 0 if it has one row."""
        first_key, offset_key = jax.random.split(key)
        counts = self._get_counts(classes)
        first = jax.random.randint(first_key, classes.shape, 0, counts)
        second = (first + jax.random.randint(offset_key, classes.shape, 1, counts)) % counts
        return self._gather(classes, first) - self._gather(classes, second)

    def _get_counts(self, classes: Array) -> jax.Array:
        return jnp.asarray(self.counts)[classes]

    def _gather(self, classes: Array, offsets: jax.Array) -> jax.Array:
        return jnp.asarray(self.x)[jnp.asarray(self.starts)[classes] + offsets]
