"""Detection of duplicate rows, which inflate the scores of any split that separates them."""

import numpy as np
import scipy  # Its submodules load on first use.

_NEGLIGIBLE_FRACTION = 0.001


def find_first_occurrences(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns [N], for each row the index of the first row with the same features and label.

    Duplicates that are too few to affect a score count as distinct rows. CUB has one, and FLO two.
    """
    first_indices, index_by_content = np.arange(len(x)), dict[tuple[int, bytes], int]()
    with np.errstate(all="ignore"):
        sums = x.sum(axis=1)
    _, inverse, counts = np.unique(sums, return_inverse=True, return_counts=True)
    for row in np.flatnonzero(counts[inverse] > 1).tolist():
        first_indices[row] = index_by_content.setdefault((y[row], x[row].tobytes()), row)
    rows = np.arange(len(x))
    return first_indices if np.mean(first_indices != rows) > _NEGLIGIBLE_FRACTION else rows


def find_duplicates(x: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns [N], whether each row of x [N, d] is in `reference` [M, d], of the same dtype."""
    if not len(x):
        return np.zeros(0, bool)
    hashes = {hash((row + 0).tobytes()) for row in reference}  # Adding 0 turns -0.0 into 0.0.
    return np.array([hash((row + 0).tobytes()) in hashes for row in x])


def merge_duplicate_groups(
    groups: np.ndarray | None, first_indices: np.ndarray
) -> np.ndarray | None:
    """Merges each row's group [N] with that of its first occurrence, if there are duplicates."""
    rows = np.arange(len(first_indices))
    if (first_indices == rows).all():
        return groups
    group_indices = rows if groups is None else np.unique(groups, return_inverse=True)[1]
    edges = scipy.sparse.coo_array(
        (np.ones(len(group_indices)), (group_indices, group_indices[first_indices])),
        shape=(group_indices.max() + 1,) * 2,
    )
    return scipy.sparse.csgraph.connected_components(edges, directed=False)[1][group_indices]
