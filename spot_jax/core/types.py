"""The data types that are passed between stages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

Array = jax.Array | np.ndarray
Key = jax.Array
Params = dict[str, Any]
Metrics = dict[str, jax.Array]


class Rows(struct.PyTreeNode):
    """Features x [N, d] with labels y [N]. Rows of weight 0 are padding, and come last."""

    x: Array
    y: Array
    weight: Array

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, size: int | None = None) -> Rows:
        """Rows of weight 1, padded to `size` so that similar tasks share compiled programs."""
        padding = (0, 0 if size is None else size - len(y))
        return cls(
            np.pad(x, (padding, (0, 0))).astype(np.float32, copy=False),
            np.pad(y, padding).astype(np.int32),
            np.pad(np.ones(len(y), np.float32), padding),
        )

    @classmethod
    def from_raw(cls, x: Array, y: Array | None = None) -> Rows:
        """Rows of weight 1 that keep x's dtype, since a column offset is subtracted in float64."""
        labels = np.zeros(len(x), np.int32) if y is None else np.asarray(y, np.int32)
        return cls(x, labels, np.ones(len(x), np.float32))

    @property
    def labels(self) -> np.ndarray:
        """y without the padding."""
        return np.asarray(self.y)[: np.count_nonzero(self.weight)]

    def unpadded(self) -> tuple[np.ndarray, np.ndarray]:
        """x and y without the padding, on the host."""
        y = self.labels
        return np.asarray(self.x)[: len(y)], y


NO_ROWS = Rows.of(np.empty((0, 0)), np.empty(0))


class Task(struct.PyTreeNode):
    """All the data available to training. Classes below `num_seen` have rows; the rest do not.

    Attributes:
      descriptions: [C, B], a second vector per class, where the data has one.
      groups: [N], a group ID per row, if rows of one source must stay in one partition of a split.
      plain_kernel: [C, d], the plain baselines' weighted sum, if the tuned classifier adds it.
    """

    rows: Rows
    class_vectors: Array
    num_seen: int = struct.field(pytree_node=False)
    descriptions: Array | None = None
    groups: Array | None = None
    plain_kernel: Array | None = None

    @property
    def num_classes(self) -> int:
        return len(self.class_vectors)

    @property
    def num_unseen(self) -> int:
        return self.num_classes - self.num_seen

    @property
    def unseen_classes(self) -> np.ndarray:
        return np.arange(self.num_seen, self.num_classes)


class Episode(struct.PyTreeNode):
    """A task built from training rows alone, with rows of its seen and unseen classes to score.

    In place of features, `task.rows.x` and `held_out.x` hold indices [N] into the training rows.

    Attributes:
      classes: [C], the index of each of its classes among those of the real task.
    """

    task: Task
    held_out: Rows
    classes: np.ndarray


class Pool(struct.PyTreeNode):
    """Candidates x [C, K, d] for the classes [C]. A selection is a [C, K] weight over them.

    Attributes:
      source: [C, K], the index of each candidate's generator or other source; None for one source.
      valid: [C, K], false for padding entries; None if there is no padding.
    """

    x: Array
    classes: Array
    source: Array | None = None
    valid: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def take(self, indices: Array) -> Pool:
        """The candidates at `indices` [C, k] within each class."""
        class_indices = np.arange(len(indices))[:, None]
        parts = jax.tree.map(lambda part: part[class_indices, indices], self.replace(classes=None))
        return parts.replace(classes=self.classes)


class Selection(NamedTuple):
    """A weight [C, K] for each candidate, 0 if it is dropped, and the priority that decided it."""

    keep: np.ndarray
    priority: np.ndarray

    def sort_by_priority(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices [C, K] that put the kept candidates first, by priority, and their weights.

        A selection that keeps everything stays in the pool's order.
        """
        if self.keep.all():
            indices = np.broadcast_to(np.arange(self.keep.shape[1]), self.keep.shape)
        else:
            indices = np.lexsort((-self.priority, self.keep == 0))
        return indices, np.take_along_axis(self.keep, indices, axis=1).astype(np.float32)


class ClassMeans(NamedTuple):
    """A task's class means in the embedding space.

    Attributes:
      seen: [S, d], the means of the seen classes' rows.
      regressed: [C, d], the directions that kernel ridge regression predicts for the pool's
        classes. None in a run without a selector.
    """

    seen: np.ndarray
    regressed: np.ndarray | None = None


class Ranks(NamedTuple):
    """Each candidate's rank [C, K] in its class, from 0, under the two herding selectors."""

    rule: np.ndarray
    herding: np.ndarray


class PooledTask(struct.PyTreeNode):
    """A task and its pool, in the classifier's embedding. An episode's also has rows to score.

    Features may be `DeviceArray`s inside the package. A plug-in gets NumPy arrays.
    """

    name: str = struct.field(pytree_node=False)
    task: Task
    pool: Pool
    held_out: Rows
    means: ClassMeans
    ranks: Ranks | None = None

    @property
    def is_episode(self) -> bool:
        return len(self.held_out.y) > 0

    @property
    def full_pool_weights(self) -> np.ndarray:
        """The selection that keeps every candidate."""
        valid = True if self.pool.valid is None else self.pool.valid
        return np.full(self.pool.shape, valid, np.float32)


class Loop(struct.PyTreeNode):
    """A training loop, for `core/loops.py` to compile and run.

    The functions are `jax.tree_util.Partial`s, so the data and rates bound to them are traced,
    and loops that differ in nothing else share one compiled program.

    Attributes:
      init: key -> state.
      step: (state, key) -> (state, metrics).
      result: state -> the nested dict of arrays that outlives the loop.
      num_steps: the maximum number of steps.
      converged: state -> whether to stop before that.
      collective: whether every device runs the loop, and `step` shards its work across them
        (`core/collectives.py`). Otherwise it runs on one device, in parallel with other loops.
    """

    init: Callable[[Key], Any]
    step: Callable[[Any, Key], tuple[Any, Metrics]]
    result: Callable[[Any], Params]
    num_steps: int
    converged: Callable[[Any], jax.Array] | None = None
    collective: bool = struct.field(pytree_node=False, default=False)
