"""Converts arrays, mappings and data frames to tables, with the same column rules as files."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from spot_jax.data.names import normalize_name, parse_integers, to_names
from spot_jax.data.table import (
    DEFAULT_KEYS,
    ExpectedColumns,
    Table,
    find_column_order,
    stream_sheet,
    to_class_table,
)
from spot_jax.data.tables.sheets import Sheet


def make_row_table(
    x: Any,
    labels: Any = None,
    groups: Any = None,
    expected: ExpectedColumns = None,
    source: str = "x",
) -> Table:
    """Convert an array or data frame [N, d] to a table, with its columns in `expected` order."""
    if not _has_titles(x):
        table = Table.of(source, x, labels, groups)
        find_column_order(table.x.shape[1], expected, source)
        return table
    table = next(stream_sheet(_to_sheet(source, x), expected, DEFAULT_KEYS))
    provided = Table.of(source, table.x, labels, groups)
    notes = ("The column 'group' is not a feature. It gives the groups.",)
    return replace(
        table,
        labels=provided.labels or table.labels,
        groups=provided.groups or table.groups,
        notes=notes if table.groups and not provided.groups else (),
    )


def make_class_table(vectors: Any, expected: ExpectedColumns = None) -> tuple[Table, bool]:
    """Return the table with a row per class, and whether its labels are integers."""
    source, labels = "class_vectors", []
    if isinstance(vectors, Mapping):
        labels, vectors = list(vectors), list(vectors.values())
    elif hasattr(vectors, "loc"):
        labels = list(vectors.index)
    elif not _has_titles(vectors):
        labels = list(range(len(Table.of(source, vectors).x)))
    if not _has_titles(vectors):
        table = make_row_table(vectors, labels, None, expected, source)
        return replace(table, x=table.x.astype(np.float32, copy=False)), all(
            map(_is_integer, labels)
        )
    sheet = _to_sheet(source, vectors)
    rows, columns = next(sheet.batches)
    labels = labels or list(range(len(rows)))
    # A column of class names takes precedence over a default range index.
    is_index_ignored = labels == list(range(len(rows))) or "label" in map(
        normalize_name, sheet.titles
    )
    titles = ["Unnamed: 0.0" if is_index_ignored else "label", *sheet.titles]
    sheet = Sheet(source, titles, iter([(rows, [pa.array(to_names(labels)), *columns])]))
    table = to_class_table(
        stream_sheet(sheet, expected, DEFAULT_KEYS._replace(group=""), per_class=True)
    )
    names = table.require_cells("label")
    may_be_integers = is_index_ignored or all(map(_is_integer, labels))
    return table, may_be_integers and to_names(parse_integers(names)) == names


def _is_integer(label: Any) -> bool:
    return isinstance(label, numbers.Integral) and not isinstance(label, bool)


def _has_titles(x: Any) -> bool:
    return any(isinstance(title, str) for title in getattr(x, "columns", ()))


def _to_sheet(source: str, frame: Any) -> Sheet:
    titles = [str(title).strip() for title in frame.columns]
    find_column_order(titles, None, source)  # Rejects duplicate titles, which are ambiguous keys.
    columns = [_to_arrow_column(np.asarray(frame[title])) for title in frame.columns]
    return Sheet(source, titles, iter([(1 + np.arange(len(frame)), columns)] if len(frame) else []))


def _to_arrow_column(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biuf":
        return pa.array(values)
    if len(values) and np.ndim(values[0]):  # A list of numbers in each cell.
        return pa.array([np.ravel(cell) for cell in values])
    return pa.array(to_names(values), pa.string())
