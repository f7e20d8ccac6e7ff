"""Detects corrupt training values, such as -9999 for "missing", that break standardisation."""

from collections.abc import Callable

import numpy as np

from spot_jax.errors import SpotError

_MIN_GAP = 20  # Ratio of the smallest outlier's deviation to the largest inlier's.
_MIN_COLUMN_FRACTION, _MIN_COLUMNS = 0.25, 2  # A spike in a single column may be genuine.
_MAX_OUTLIER_FRACTION, _MAX_SENTINEL_FRACTION = 0.01, 0.2
_MIN_ROWS, _SAMPLE_ROWS, _MAX_LISTED_ROWS = 20, 2048, 5


def check_outliers(x: np.ndarray, y: np.ndarray, get_row_name: Callable[[int], str]) -> None:
    """Raise `SpotError` if a quarter of the non-constant columns of x [N, d] have outliers.

    Args:
      y: [N], the class indices.
      get_row_name: from a row's index to its name in the error message.
    """
    if len(x) < _MIN_ROWS:
        return
    sample = x[:: 1 + len(x) // _SAMPLE_ROWS].astype(np.float64)
    median = np.median(sample, axis=0)
    scale = np.median(np.abs(sample - median), axis=0)  # 0 for sparse and one-hot columns.
    low, high = x.min(axis=0), x.max(axis=0)
    min_column_count = max(_MIN_COLUMN_FRACTION * np.count_nonzero(high > low), _MIN_COLUMNS)
    max_deviation = np.maximum(high - median, median - low)
    columns = np.flatnonzero((scale > 0) & (max_deviation > _MIN_GAP * scale))
    if len(columns) < min_column_count:
        return
    outliers = [_find_outliers(np.abs(x[:, n] - median[n]) / scale[n], y) for n in columns]
    if (column_count := sum(len(indices) > 0 for indices in outliers)) < min_column_count:
        return
    rows, counts = np.unique(np.concatenate(outliers), return_counts=True)
    rows = rows[np.argsort(-counts, kind="stable")]
    names = ", ".join(map(get_row_name, rows[:_MAX_LISTED_ROWS].tolist()))
    if len(rows) > _MAX_LISTED_ROWS:
        names += f" and {len(rows) - _MAX_LISTED_ROWS:,} more rows"
    raise SpotError(
        f"Outliers in {column_count} of {x.shape[1]} feature columns: {names}. Their values lie "
        f"over {_MIN_GAP} times as far from the column's median as any other row's, and would "
        "dominate the scaling of the features. Remove those rows, or impute the values if they "
        "encode missing data, as -9999 does. If they are genuine, compress the columns with asinh."
    )


def _find_outliers(deviations: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The row indices of one column's outliers.

    Outliers are separated from all other values by a gap, which a heavy tail does not have: the
    required ratio grows with the square of the largest inlier. They are at most 1% of the rows, or
    20% if they are all one sentinel value, and never most of a class.

    Args:
      deviations: [N], absolute, in units of the column's median absolute deviation.
    """
    largest = np.sort(deviations)[::-1][: int(_MAX_SENTINEL_FRACTION * len(y)) + 1]
    outlier, inlier = largest[:-1], largest[1:]
    is_gap = outlier > inlier * np.maximum(_MIN_GAP, inlier**2)
    is_gap &= (np.arange(len(outlier)) < _MAX_OUTLIER_FRACTION * len(y)) | (outlier == largest[0])
    if not is_gap.any():
        return np.empty(0, int)
    is_outlier = deviations >= outlier[is_gap][-1]
    is_typical_of_class = 2 * np.bincount(y, is_outlier) > np.bincount(y)
    return np.flatnonzero(is_outlier & ~is_typical_of_class[y])
