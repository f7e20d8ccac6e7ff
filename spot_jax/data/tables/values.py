"""The choice between float32 and float64 for a matrix of features."""

import numpy as np

SAMPLE_ROWS = 256
_RELATIVE_TOLERANCE = 1e-3
_MAX_DISTORTED_FRACTION = 0.1


def choose_dtype(x: np.ndarray) -> type[np.floating]:
    """float32, unless rounding to it distorts the differences between rows in a column of x [N, d].

    A constant column, as in a single row, has no known scale, so its cast must be exact.
    """
    sample = x[:: max(1, len(x) // SAMPLE_ROWS)].astype(np.float64)
    error = sample - sample.astype(np.float32)
    steps, step_errors = (np.abs(np.diff(values, axis=0)) for values in (sample, error))
    step_count = np.count_nonzero(steps, axis=0)
    distorted_count = np.count_nonzero(step_errors > _RELATIVE_TOLERANCE * steps, axis=0)
    is_distorted = distorted_count > _MAX_DISTORTED_FRACTION * step_count
    return np.float64 if np.where(step_count, is_distorted, error[0]).any() else np.float32


def is_in_range(x: np.ndarray) -> np.ndarray:
    """Whether each value is finite as a float32."""
    with np.errstate(over="ignore"):
        return np.isfinite(x.astype(np.float32, copy=False))
