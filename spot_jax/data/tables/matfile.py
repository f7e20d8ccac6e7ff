"""MATLAB files, v5 or v7.3."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from pymatreader import read_mat, whosmat

from spot_jax.data.names import select_section
from spot_jax.data.tables.text import wrap_read_errors
from spot_jax.data.tables.values import choose_dtype, is_in_range
from spot_jax.errors import SpotError


def has_variable(path: Path, name: str) -> bool:
    return name in MatFile(path, (), (name,)).variables


class MatFile:
    """The variables of one file, validated on access."""

    def __init__(self, path: Path, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()):
        """Read the named variables, or all variables if none is named."""
        self.path = path
        with wrap_read_errors(path, "a MATLAB file"), warnings.catch_warnings(action="ignore"):
            self.variables: dict[str, Any] = read_mat(str(path), [*required, *optional] or None)
        self.require_variables(*required)

    def read_shapes(self) -> dict[str, tuple[int, ...]]:
        """Read the shapes of all the file's variables, including those that were not loaded."""
        with wrap_read_errors(self.path, "a MATLAB file"), warnings.catch_warnings(action="ignore"):
            return {name: shape for name, shape, _ in whosmat(str(self.path))}

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the variables as arrays. Numeric ones keep MATLAB's two dimensions."""
        arrays, shapes = {}, self.read_shapes()
        for name in filter(shapes.__contains__, self.variables):
            value = self.variables[name]
            if isinstance(value, list):
                value = np.fromiter(value, object)
            value = np.asarray(value)
            is_flat = value.ndim < 2 and value.dtype.kind in "biuf"
            arrays[name] = value.reshape(shapes[name]) if is_flat and value.size else value
        return arrays

    def require_variables(self, *required: str) -> None:
        if missing := [key for key in required if key not in self.variables]:
            raise SpotError(
                f"{self.path} has no variable {', '.join(map(repr, missing))}. It needs "
                f"{', '.join(required)}; a truncated copy loses the last ones."
            )

    def make_error(self, problem: str) -> SpotError:
        return SpotError(f"{self.path}: {problem}.")

    def enter_section(self, key: str, section: str) -> None:
        """Replace `variables` with the fields of the struct `key.section`."""
        sections = self.variables[key]
        if not isinstance(sections, dict) or not sections:
            raise self.make_error(f"'{key}' must be a struct with a field per data set")
        fields = select_section(sections, section, self.path)
        if not isinstance(fields, dict):
            raise self.make_error(f"'{key}.{section}' must be a struct")
        self.variables = fields

    def get_strings(self, key: str, item_name: str) -> list[str]:
        """Return the cell array `key` as strings, one per `item_name`; empty if it is missing."""
        names = self.variables.get(key)
        if names is None:
            return []
        if np.isscalar(names):  # Also what a v7.3 character matrix is read as.
            raise self.make_error(f"'{key}' must be a cell array with a name per {item_name}")
        return [str(name).strip() if np.size(name) and name is not None else "" for name in names]

    def get_numbers(self, key: str, rank: int) -> np.ndarray:
        """Return the variable `key`, which must be a non-empty real array with `rank` axes."""
        value = self.variables[key]
        array = np.atleast_1d(
            value if isinstance(value, np.ndarray | np.number | int | float) else ""
        )
        if value is None or array.size == 0:
            raise self.make_error(f"'{key}' is empty")
        if array.dtype.kind not in "biuf":
            raise self.make_error(f"'{key}' must be a full array of real numbers")
        if array.ndim != rank:
            shape = "a list" if rank == 1 else "a matrix"
            raise self.make_error(f"'{key}' must be {shape}, but its shape is {array.shape}")
        return array

    def get_indices(self, key: str, count: int, description: str, rank: int = 1) -> np.ndarray:
        """Convert `key` from 1..`count` to 0-based indices. A matrix may have a single row."""
        if rank == 2 and isinstance(self.variables[key], np.ndarray):
            self.variables[key] = np.atleast_2d(self.variables[key])
        values = self.get_numbers(key, rank).astype(np.float64)
        is_invalid = ~((values >= 1) & (values <= count) & (values == np.round(values)))
        if is_invalid.any():
            raise self.make_error(
                f"entry {is_invalid.argmax() + 1} of '{key}' is {values[is_invalid][0]:.15g}, "
                f"out of range: {description} are whole numbers from 1 to {count}"
            )
        return values.astype(np.int64) - 1

    def cast_finite(self, key: str, x: np.ndarray, row_name: str) -> np.ndarray:
        """Check that x [N, d], from variable `key`, is finite, and cast it by `choose_dtype`."""
        is_invalid = ~is_in_range(x).all(axis=1)
        if is_invalid.any():
            raise self.make_error(
                f"'{key}' has NaN or infinite values, first in {row_name} "
                f"{is_invalid.argmax() + 1} ({is_invalid.sum()} in all)"
            )
        return x.astype(choose_dtype(x), copy=False)
