"""Files of named arrays: NumPy's, HDF5 and MATLAB's."""

import contextlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from spot_jax.data.names import to_names
from spot_jax.data.tables.sheets import BATCH_VALUES
from spot_jax.data.tables.text import wrap_read_errors
from spot_jax.errors import SpotError

ARRAY_SUFFIXES = (".npz", ".npy", ".mat", ".h5", ".hdf5")
_DEFAULT_MATRIX_NAMES = ("features", "x", "X", "vectors", "att")

Arrays = Mapping[str, Any]  # Each has a shape and a dtype, and can be sliced by rows.


class _NpyReader:
    """A lazy .npy array that reads only the requested rows, as np.load cannot in an archive."""

    def __init__(self, file: IO[bytes]) -> None:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self._file, (self.shape, self.is_fortran_order, self.dtype) = file, read_header(file)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self._file.seek(0)
        return npy.read_array(self._file, allow_pickle=False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Read the next rows. Successive slices must be consecutive, starting at row 0."""
        shape = len(range(self.shape[0])[rows]), self.shape[1]
        data = self._file.read(shape[0] * shape[1] * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """Open an array file as a mapping by variable name. A .npy file's array is named "x"."""
    suffix = path.suffix.lower()
    with wrap_read_errors(path, f"a {suffix} file"), contextlib.ExitStack() as stack:
        enter_context = stack.enter_context
        if suffix == ".npy":
            yield {"x": _NpyReader(enter_context(path.open("rb")))}
        elif suffix == ".npz":
            archive = enter_context(zipfile.ZipFile(path))
            yield {
                member.removesuffix(".npy"): _NpyReader(enter_context(archive.open(member)))
                for member in archive.namelist()
            }
        elif suffix == ".mat":
            from spot_jax.data.tables.matfile import MatFile  # Slow to import.

            yield MatFile(path).get_arrays()
        else:
            import h5py  # Slow to import.

            file, names = enter_context(h5py.File(path)), list[str]()
            file.visit(names.append)
            yield {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}


def describe_variables(shapes: Mapping[str, tuple[int, ...]], used_name: str = "") -> str:
    """Format each variable with its shape for a message, marking `used_name`."""
    return ", ".join(
        f"{name} [{' x '.join(map(str, shape))}]" + (" (used)" if name == used_name else "")
        for name, shape in shapes.items()
    )


def select_matrix(path: Path, arrays: Arrays, name: str | None) -> str:
    """Return `name`, or else the only variable with a default name, or else the only matrix."""
    candidates = [key for key in ([name] if name else _DEFAULT_MATRIX_NAMES) if key in arrays]
    if not candidates and not name:
        shapes = {n: a.shape for n, a in arrays.items() if a.dtype.kind in "biuf"}
        candidates = [n for n, shape in shapes.items() if len(shape) == 2 and 1 not in shape]
    if len(candidates) != 1:
        variables = describe_variables({name: array.shape for name, array in arrays.items()})
        raise SpotError(
            f"{path} holds {variables or 'nothing'}. "
            f"Pick the matrix with a row per sample or class, as in {path.name}:VARIABLE."
        )
    return candidates[0]


def read_string_list(path: Path, arrays: Arrays, names: tuple[str, ...]) -> list[str] | None:
    """Read the first of the variables `names` that exists as strings; None if none exists."""
    if (name := next((name for name in names if name in arrays), None)) is None:
        return None
    if (values := np.atleast_1d(np.squeeze(np.asarray(arrays[name])))).ndim != 1:
        raise SpotError(f"{path}: '{name}' must be a list, not of shape {values.shape}.")
    return to_names(values)


def iter_row_batches(
    path: Path, arrays: Arrays, name: str, row_count: int | None
) -> Iterator[np.ndarray]:
    """Yield the matrix `name` in batches of rows [n, d].

    It is transposed if only its second axis has length `row_count`, the number of labels. If that
    is None or the matrix is square, only `att` is transposed, and any matrix with a non-default
    name in a file that has `att`.
    """
    x = arrays[name]
    if len(x.shape) != 2 or 0 in x.shape or x.dtype.kind not in "biuf":
        raise SpotError(
            f"{path} must hold a matrix with a row of numbers per sample or class, not {x.dtype} "
            f"{x.shape}."
        )
    if row_count is not None and row_count not in x.shape:
        raise SpotError(f"{path} names {row_count} rows, but '{name}' has shape {x.shape}.")
    if row_count is None or x.shape[0] == x.shape[1]:
        is_transposed = name == "att" or ("att" in arrays and name not in _DEFAULT_MATRIX_NAMES)
    else:
        is_transposed = x.shape[0] != row_count
    if isinstance(x, _NpyReader) and x.is_fortran_order and is_transposed:
        x.shape = x.shape[::-1]
    elif is_transposed or getattr(x, "is_fortran_order", False):
        # Rows are not contiguous in the file, so load the full matrix.
        x = np.asarray(x).T if is_transposed else np.asarray(x)
    batch_size = max(1, BATCH_VALUES // x.shape[1])
    return (x[start : start + batch_size] for start in range(0, x.shape[0], batch_size))
