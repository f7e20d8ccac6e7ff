"""Discovery of samples in directories, files and tables of texts."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from spot_jax.data.table import SUFFIXES
from spot_jax.data.tables.sheets import SHEET_SUFFIXES
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample
from spot_jax.extract.text_lines import read_lines
from spot_jax.extract.text_tables import (
    DEFAULT_COLUMN_NAMES,
    ColumnNames,
    has_texts,
    is_plain_text,
    read_texts,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_IGNORED_NAMES = ("__macosx", "thumbs.db", "desktop.ini")


def needs_encoding(
    path: Path, kind: str | None, column_names: ColumnNames = DEFAULT_COLUMN_NAMES
) -> bool:
    """Whether `path` holds images, clips or texts, rather than a table of numbers.

    Args:
      kind: the available encoder's input kind, or None. With "text", a `.txt` file or a table with
        a text column needs encoding. Otherwise a text column is only metadata.
    """
    file = split_reference(path)[0]
    suffix = file.suffix.lower()
    if file.is_dir() or suffix not in SUFFIXES or (suffix == ".txt" and kind == "text"):
        return file.exists()
    is_sheet = file.is_file() and suffix in SHEET_SUFFIXES
    return kind == "text" and is_sheet and has_texts(path, column_names)


def is_sample(value: Any) -> bool:
    """Whether `value` is a text, a path, or an image: a Pillow image, bytes or pixels [H, W, 3]."""
    is_image = hasattr(value, "getbands") or getattr(value, "ndim", 0) == 3
    return is_image or isinstance(value, str | bytes | os.PathLike)


def collect_samples(
    inputs: Any, kind: str, column_names: ColumnNames = DEFAULT_COLUMN_NAMES
) -> tuple[list[Sample], str]:
    """Return the samples of one or several inputs, and the name of their source for messages.

    A `str` is a text if `kind` is "text", and otherwise a path.
    """
    inputs, samples, paths = [inputs] if is_sample(inputs) else list(inputs), [], []
    for row, value in enumerate(inputs, 1):
        if kind == "text" and isinstance(value, str):
            if not value.strip() or _SURROGATE.search(value):
                raise SpotError(f"Text {row} is empty, or is not valid Unicode.")
            samples.append(Sample(str(row), value, row))
        elif isinstance(value, str | os.PathLike):
            paths.append(path := Path(os.path.expanduser(value)))
            samples += [
                replace(sample, id=f"{path}/{sample.id}")
                if len(inputs) > 1 and sample.content != path
                else sample
                for sample in find_samples(path, kind, column_names)
            ]
        elif kind == "image" and is_sample(value):
            samples.append(Sample(str(row), value, row))
        else:
            raise SpotError(f"Input {row} is a {type(value).__name__}, and no {kind} or path.")
    if not samples:
        raise SpotError(f"No {kind} is given.")
    return samples, ", ".join(map(str, paths[:3])) or f"the {kind}s"


def find_samples(
    path: Path, kind: str, column_names: ColumnNames = DEFAULT_COLUMN_NAMES
) -> list[Sample]:
    """List a directory's files (labelled by top-level subdirectory), a file's texts, or a file."""
    if path.is_dir():
        samples = list(_iterate_directory_samples(path))
    elif not split_reference(path)[0].is_file():
        raise SpotError(f"There is no file or directory {path}.")
    elif kind != "text":
        samples = [Sample(_escape_name(path), path, 1)]
    elif is_plain_text(path, column_names):
        samples = read_lines(path)
    else:
        samples = list(read_texts(path, column_names))
    if not samples:
        raise SpotError(f"{path} is empty.")
    return samples


def _iterate_directory_samples(directory: Path) -> Iterator[Sample]:
    for row, file in enumerate(_walk_files(directory, ()), 1):
        parts = file.relative_to(directory).parts
        label = _escape_name(parts[0]).strip() if len(parts) > 1 else None
        yield Sample(_escape_name("/".join(parts)), file, row, label)


def _walk_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield files recursively, sorted by name. Follows symlinks, except those that form a cycle."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if not (path.name.startswith(".") or path.name.lower() in _IGNORED_NAMES):
            yield from _walk_files(path, (*ancestors, resolved)) if path.is_dir() else [path]


def _escape_name(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
