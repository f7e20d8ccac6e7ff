"""The rows of all three sources in one list, and how such a list is packed by class."""

from typing import Any, NamedTuple

import numpy as np

from spot_jax.core.device_arrays import upload
from spot_jax.core.linear import split_row_blocks
from spot_jax.data.side import SOURCES

UNLABELLED, CANDIDATES, EXAMPLES = range(len(SOURCES))
PADDING = -1
# A source's errors are correlated within a class, so more candidates than this add no weight.
MAX_EFFECTIVE_CANDIDATES = 32
_DUPLICATE_COSINE, _MAX_COMPARED_ROWS = 0.8, 2048


class SideRows(NamedTuple):
    """Rows x [N, d] as the classifier sees them.

    Attributes:
      y: [N], the index of each row's class among the unseen ones; -1 if it is unlabelled.
      source: [N], its index in `SOURCES`, or `PADDING`.
      multiplicity: [N], how many rows it counts for.
      repeats: [N], from 0 to 1: how nearly a candidate duplicates one of another class, as
        boilerplate is.
      min_weight: [N], a lower bound on the weight that the rule gives it.
    """

    x: Any
    y: np.ndarray
    source: np.ndarray
    multiplicity: np.ndarray
    repeats: np.ndarray
    min_weight: np.ndarray

    @classmethod
    def of(cls, source: int, x: np.ndarray, y: np.ndarray | None = None) -> SideRows:
        y, multiplicity = np.full(len(x), -1) if y is None else y, np.ones(len(x), np.float32)
        repeats = np.zeros_like(multiplicity)
        if source == CANDIDATES and len(y):
            multiplicity = np.minimum(
                multiplicity, MAX_EFFECTIVE_CANDIDATES / np.bincount(y)[y], dtype=np.float32
            )
            repeats = _compute_duplicate_scores(x, y)
        sources, zeros = np.full(len(x), source), np.zeros_like(multiplicity)
        return cls(np.asarray(x, np.float32), y, sources, multiplicity, repeats, zeros)

    @classmethod
    def concatenate(cls, parts: list[SideRows]) -> SideRows:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def pad(self, size: int) -> SideRows:
        """Pads to `size` with rows of multiplicity 0, and makes `x` a `DeviceArray`."""
        count = size - len(self.y)
        zeros, x = np.zeros(count, np.float32), np.zeros((count, self.x.shape[1]), np.float32)
        padding = SideRows(x, np.full(count, -1), np.full(count, PADDING), zeros, zeros, zeros)
        padded = SideRows.concatenate([self, padding])
        return padded._replace(x=upload(padded.x))

    def count_rows(self, source: int) -> int:
        return int(np.count_nonzero(self.source == source))

    def sizes(self, source: int, num_classes: int) -> np.ndarray:
        """How many rows [C] of a labelled source each class has."""
        return np.bincount(self.y[self.source == source], minlength=num_classes)

    def with_unlabelled_scaled(self, scale: float) -> SideRows:
        """With each unlabelled row counting as `scale` rows, and at most as one."""
        is_unlabelled, weight = self.source == UNLABELLED, np.float32(min(scale, 1))
        return self._replace(multiplicity=np.where(is_unlabelled, weight, self.multiplicity))


def _compute_duplicate_scores(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    others = np.random.default_rng(0).permutation(len(y))[:_MAX_COMPARED_ROWS]
    blocks = zip(split_row_blocks(x), split_row_blocks(y), strict=True)
    other_x, other_y = x[others], y[others]
    cosines = (np.where(labels[:, None] == other_y, 0, rows @ other_x.T) for rows, labels in blocks)
    nearest = np.concatenate([block.max(axis=1) for block in cosines])
    # In low dimensions all rows have near neighbours.
    threshold = max(_DUPLICATE_COSINE, np.median(nearest))
    return np.float32((nearest - threshold).clip(0) / max(1 - threshold, 1e-3)).clip(max=1)


class Packed(NamedTuple):
    """At most K members of each of G groups.

    Attributes:
      indices: [G, K], into the list of members. A smaller group repeats its members.
      weight: [G, K], how many members each represents; 0 for a repeat.
    """

    indices: np.ndarray
    weight: np.ndarray


def pack_groups(groups: np.ndarray, num_groups: int, width: int) -> Packed:
    """The first `width` members of each group, from the members' groups [M], M > 0."""
    sizes, slots = np.bincount(groups, minlength=num_groups)[:, None], np.arange(width)
    ranks = np.cumsum(sizes)[:, None] - sizes + slots % np.maximum(sizes, 1)
    positions: np.ndarray = ranks.clip(max=len(groups) - 1)
    indices = np.argsort(groups, kind="stable")[positions]
    return Packed(indices, ((slots < sizes) * np.maximum(sizes / width, 1)).astype(np.float32))
