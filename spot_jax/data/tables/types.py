"""The in-memory `Table`, and the validation of its values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from spot_jax.data.names import find_names, to_names
from spot_jax.data.tables.columns import ExpectedColumns
from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.data.tables.values import choose_dtype, is_in_range
from spot_jax.errors import SpotError


@dataclass(frozen=True)
class Table:
    """Feature rows with their metadata, for a full file or one batch of it.

    Attributes:
      source: the table's name in messages.
      x: [N, d], finite. float32, or float64 where float32 would lose a column's variation.
      rows: [N], each row's number in the file, for messages.
      ids: from the id or index column, or else the row numbers from "1".
      labels, groups: without surrounding spaces; None if the file has none.
      columns: the names of x's columns; None if the file has none.
      encoder: the record of the encoder that produced x, if the file came from `spot extract`.
      notes: remarks on how the file was interpreted, for a run to report.
      contents: the variables of a file that has several, and which was used.
    """

    source: str
    x: np.ndarray
    rows: np.ndarray
    ids: list[str]
    labels: list[str] | None = None
    groups: list[str] | None = None
    columns: tuple[str, ...] | None = None
    encoder: EncoderRecord | None = None
    notes: tuple[str, ...] = ()
    contents: str = ""

    @classmethod
    def of(cls, source: str, x: Any, labels: Any = None, groups: Any = None) -> Table:
        """Validate and convert x [N, d], and optional labels [N] and groups [N], to a table."""
        if hasattr(x, "toarray"):
            raise SpotError(f"{source} is a sparse matrix. Give its .toarray().")
        try:
            x = np.asarray(x)
            x = x if x.dtype.kind in "biuf" else x.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise SpotError(f"{source} must be a matrix of numbers ({error}).") from None
        if x.ndim != 2 or not x.size:
            raise SpotError(f"{source} must be a matrix with rows and columns, not {x.shape}.")
        rows = 1 + np.arange(len(x))
        for values, argument in ((labels, "labels"), (groups, "groups")):
            if len(shape := getattr(values, "shape", ())) > 1:
                raise SpotError(
                    f"The {argument} must be a flat list, one a row, not of shape {shape}."
                )
            if values is not None and len(values) != len(x):
                raise SpotError(
                    f"{source} has {len(x)} rows, but there are {len(values)} {argument}."
                )
        labels, groups = (None if cells is None else to_names(cells) for cells in (labels, groups))
        return next(check_values(iter([cls(source, x, rows, to_names(rows), labels, groups)])))

    @property
    def expected_columns(self) -> ExpectedColumns:
        """The column names, or else the width, that another table must have to match this one."""
        return self.columns or self.x.shape[1]

    def describe_row(self, index: int) -> str:
        """Describe row `index` for a message: its number, and its id unless that is numeric."""
        row_id = self.ids[index]
        return f"row {self.rows[index]}" + (
            f" ({row_id})" if row_id and not row_id.isdigit() else ""
        )

    def require_cells(self, role: str) -> list[str]:
        """Return each row's `role` ("label" or "group"). Raises `SpotError` if any is missing."""
        cells = getattr(self, f"{role}s")
        if cells is None:
            raise SpotError(f"{self.source} has no {role}s.")
        if "" in cells:
            raise SpotError(
                f"{self.source}: {self.describe_row(cells.index(''))} has an empty {role}."
            )
        return cells

    def require_class_names(self) -> list[str]:
        """Return the labels of a table with a row per class, which must be unique."""
        names = self.require_cells("label")
        for index, last_index in enumerate(find_names(names, names)):
            if index != last_index:
                raise SpotError(
                    f"{self.source}: row {self.rows[last_index]} repeats the class "
                    f"'{names[last_index]}' of row {self.rows[index]}."
                )
        return names


def check_values(batches: Iterator[Table], column_names: Sequence[str] = ()) -> Iterator[Table]:
    """Cast each batch by `choose_dtype`. Raises `SpotError` for a non-finite value.

    The remaining batches are read first, so that the message counts all such values.
    """
    for batch in batches:
        if (is_valid := is_in_range(batch.x)).all():
            yield replace(batch, x=np.ascontiguousarray(batch.x, choose_dtype(batch.x)))
            continue
        invalid_counts = np.sum(
            [(~is_in_range(table.x)).sum(0) for table in chain([batch], batches)], axis=0
        )
        names = (
            column_names
            if len(column_names) == len(invalid_counts)
            else range(1, len(invalid_counts) + 1)
        )
        (row, column) = np.argwhere(~is_valid)[0].tolist()
        invalid_columns = np.flatnonzero(invalid_counts)
        listed_names = [str(names[int(index)]) for index in invalid_columns[:10]]
        raise SpotError(
            f"{batch.source}: row {batch.rows[row]}, column {names[column]} is "
            f"{'empty, ' * bool(column_names)}NaN, infinite or too large. Such cells: "
            f"{invalid_counts.sum()} in all, in {len(invalid_columns)} of "
            f"{len(invalid_counts)} columns "
            f"({', '.join(listed_names)}{', ...' * (len(invalid_columns) > len(listed_names))}). "
            "Fill them in, for example with the column's median, or remove their rows or columns."
        )
