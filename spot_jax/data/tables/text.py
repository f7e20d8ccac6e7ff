"""Reads text files, parses FILE:NAME references, and converts read failures to `SpotError`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from spot_jax.errors import SpotError

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")
_MULTIPART_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", *WORKBOOK_SUFFIXES)


def read_text(path: Path) -> str:
    with wrap_read_errors(path, "text"):
        return path.read_text("utf-8-sig")


def split_reference(reference: Path) -> tuple[Path, str | None]:
    """Split FILE:NAME into the path and its variable or worksheet name, which may be None."""
    file, _, part = str(reference).rpartition(":")
    if file.lower().endswith(_MULTIPART_SUFFIXES) and part:
        return Path(file), part
    return reference, None


@contextlib.contextmanager
def wrap_read_errors(path: Path | str, format_name: str) -> Iterator[None]:
    """Convert a parser's exception to a `SpotError` that names `path` and the likely cause."""
    try:
        yield
    except SpotError, MemoryError, PermissionError:
        raise
    except Exception as error:  # The exception type depends on where the file is corrupt.
        raise SpotError(f"{path} {_describe_failure(Path(path), format_name, error)}.") from error


def _describe_failure(path: Path, format_name: str, error: Exception) -> str:
    is_binary = path.suffix.lower() in (*_MULTIPART_SUFFIXES, ".npy", ".parquet")
    if not is_binary and (isinstance(error, UnicodeError) or "UTF8" in str(error)):
        return f"is not UTF-8 text. Save it as UTF-8 ({error})"
    if "allow_pickle" in str(error):
        return "holds Python objects, which are never loaded. Save names with .astype(str)"
    if not is_binary or not path.is_file():
        return f"cannot be read as {format_name} ({error})"
    with path.open("rb") as file:
        prefix = file.read(60).decode("latin-1")
    if (
        prefix.isascii()
        and "".join(prefix.split()).isprintable()
        and prefix[:6] not in ("", "MATLAB")
    ):
        return f"cannot be read as {format_name}. It is text that begins {prefix!r}"
    return f"cannot be read as {format_name}; it may be truncated or damaged ({error})"
