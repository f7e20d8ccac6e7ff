"""Joining a table of class vectors to the labels or to a benchmark's classes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from spot_jax.data.benchmarks.xlsa import CLASS_NAMES_KEY, read_class_vectors_and_names
from spot_jax.data.dataset import Corpus
from spot_jax.data.names import NameIndex, parse_integers, to_names
from spot_jax.data.splits.class_lists import read_names
from spot_jax.data.table import TRANSPOSE_HINT, Table, read_class_table
from spot_jax.data.tables.matfile import MatFile
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import SpotError

_CLASS_NAMES_HINT = (
    "Set data.class_names to a text file with the name of each of its rows, one a line."
)


def assign_class_names(classes: Table, names_path: Path) -> Table:
    """Label the rows of `classes` from the text file `names_path`, which has a line per row."""
    return replace(classes, labels=_read_row_names(names_path, classes.x, classes.source))


def resolve_integer_labels(
    tables: list[Table], classes: Table, first_label: int | None
) -> tuple[list[Table], Table]:
    """Replace integer labels with the names of the rows of `classes` that they index.

    Applies if all labels are integers and no class name is. Rows are counted from `first_label`; if
    it is None, the labels must fit only one of 0 and 1. Returns the tables and the classes.
    """
    labels = sorted({label for table in tables for label in table.require_cells("label")})
    integers, names, row_count = parse_integers(labels), classes.labels, len(classes.x)
    if names and (not integers or any(parse_integers([name]) for name in names)):
        return tables, classes
    if not integers:
        raise SpotError(f"{classes.source} has no class names. {_CLASS_NAMES_HINT}")
    if first_label is None and names and _has_unsorted_prefixes(names):
        raise SpotError(
            f"The labels are numbers, which could mean the rows of {classes.source} or the numbers "
            f"in its names, such as '{names[0]}'. For its rows, set data.first_label to 0 or 1."
        )
    if first_label is None and min(integers) > 0 and max(integers) < row_count:
        raise SpotError(
            f"The labels {min(integers)} to {max(integers)} fit the {row_count} rows "
            f"of {classes.source} counted from 0 or from 1. Set data.first_label to the label of "
            "its first row."
        )
    first_label = int(min(integers) > 0) if first_label is None else first_label
    if out_of_range := [
        number for number in integers if not first_label <= number < first_label + row_count
    ]:
        may_be_transposed = row_count <= max(integers) - first_label < classes.x.shape[1]
        raise SpotError(
            f"The label {out_of_range[0]} is not among the {row_count} rows of {classes.source}, "
            f"counted from {first_label}. Give that table the labels, in a column 'label'."
            + (f" {TRANSPOSE_HINT}" if may_be_transposed else "")
        )
    names = names or to_names(first_label + np.arange(row_count))
    name_by_label = {
        label: names[n - first_label] for label, n in zip(labels, integers, strict=True)
    }
    note = (
        f"The labels number the rows of {Path(classes.source).name}: its first row is "
        f"{first_label}."
    )
    return (
        [
            replace(table, labels=[name_by_label[x] for x in table.require_cells("label")])
            for table in tables
        ],
        replace(classes, labels=names, notes=(*classes.notes, note)),
    )


def read_vectors(
    corpus: Corpus, used_classes: np.ndarray, reference: Path, names_path: Path | None
) -> tuple[np.ndarray, str]:
    """Read class vectors [C, d] in the order of the corpus, and the file's `Table.contents`.

    Only the rows at the class indices `used_classes` are filled; the others are zero.
    """
    (path, part), class_count, contents = split_reference(reference), len(corpus.class_names), ""
    file = MatFile(path, (), ("att", CLASS_NAMES_KEY)) if path.suffix.lower() == ".mat" else None
    if file and part in (None, "att") and file.variables.get("att") is not None:
        # Not read as a table, because its unused classes may have NaN.
        matrix, names = read_class_vectors_and_names(file, class_count)
    else:
        table = read_class_table(reference)
        matrix, names, contents = table.x, table.labels or [], table.contents
    if names_path and (not names or parse_integers(names)):
        names = _read_row_names(names_path, matrix, reference)
    vectors = np.zeros((class_count, matrix.shape[1]), np.float32)
    with np.errstate(over="ignore"):
        vectors[used_classes] = matrix[
            _find_row_indices(names, matrix.shape, corpus.class_names, used_classes, reference)
        ]
    if (is_invalid := ~np.isfinite(vectors).all(axis=1)).any():
        name = corpus.class_names[is_invalid.argmax()]
        raise SpotError(f"{reference}: the vector of '{name}' has NaN or infinite values.")
    return vectors, contents


def _read_row_names(path: Path, vectors: np.ndarray, source: object) -> list[str]:
    if len(names := read_names(path)) != len(vectors):
        hint = f" {TRANSPOSE_HINT}" if len(names) == vectors.shape[1] else ""
        raise SpotError(
            f"{path} has {len(names)} names, but {source} has {len(vectors)} rows.{hint}"
        )
    return names


def _has_unsorted_prefixes(names: list[str]) -> bool:
    """Whether all names have numeric prefixes, as in "008.oak", and these are not sorted."""
    matches = [re.match(r"\d+", name) for name in names]
    numbers = [int(match[0]) for match in matches if match]
    return len(numbers) == len(names) and numbers != sorted(numbers)


def _find_row_indices(
    names: list[str],
    shape: tuple[int, ...],
    class_names: list[str],
    used_classes: np.ndarray,
    path: Path,
) -> list[int]:
    """Return the row of the file's matrix for each of `used_classes`. Other rows are ignored."""
    classes, numbers = NameIndex(class_names), parse_integers(names)
    if not names or (numbers and not classes.is_numeric()):
        if shape[0] != len(class_names):
            raise SpotError(
                f"{path} has no class names, so it needs a vector for each of the "
                f"{len(class_names)} classes, in their order, but it has {shape[0]}. "
                + (TRANSPOSE_HINT if shape[1] == len(class_names) else _CLASS_NAMES_HINT)
            )
        if _has_unsorted_prefixes(class_names):
            raise SpotError(
                f"{path} has no class names. Its rows could be in the order of the data's classes, "
                f"which begin with '{class_names[0]}', or of their own numbers. {_CLASS_NAMES_HINT}"
            )
        return (np.argsort(numbers)[used_classes] if numbers else used_classes).tolist()
    if classes.is_numeric() and not any(map(classes.find_matches, names)):
        raise SpotError(f"{path} names its classes, but the data's classes only have numbers.")
    class_matches = [classes.find_matches(name) for name in names]
    row_indices = []
    for class_index in used_classes:
        name = class_names[class_index]
        rows = [row for row, matches in enumerate(class_matches) if matches == [class_index]]
        rows = [row for row in rows if names[row] == name] or rows
        if not rows:
            raise SpotError(
                f"{path} has no vector for class '{name}'. {NameIndex(names).suggest_names(name)}"
            )
        if len(rows) > 1:
            raise SpotError(f"{path} has {len(rows)} vectors for class '{name}'.")
        row_indices += rows
    return row_indices
