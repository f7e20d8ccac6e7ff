"""Per-column offsets, which preserve the variation of columns far from zero in float32."""

import numpy as np

_MAX_RELATIVE_ERROR = 1e-3  # Float32 rounding error, relative to the column's standard deviation.
_SAMPLE_ROWS = 4096


def compute_column_offset(x: np.ndarray) -> np.ndarray | None:
    """The float64 offset [d] for training rows x [N, d], or None if float32 represents them well.

    It is the median of each column whose variation float32 would lose, and 0 for the others.
    """
    if x.dtype == np.float32:
        return None
    sample = np.asarray(x[:: 1 + len(x) // _SAMPLE_ROWS], np.float64)
    median = np.median(sample, axis=0)
    # The rounding error that all values share is harmless, so only its variation counts.
    error = (sample - sample.astype(np.float32)).std(axis=0)
    needs_offset = error > _MAX_RELATIVE_ERROR * (sample - median).std(axis=0)
    needs_offset &= np.ptp(sample, axis=0) > 0
    return np.where(needs_offset, median, 0.0) if needs_offset.any() else None


def subtract_offset(x: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    """Raw rows x [N, d] as float32, after subtracting `offset` [d] in float64."""
    return np.asarray(x if offset is None else x - offset, np.float32)
