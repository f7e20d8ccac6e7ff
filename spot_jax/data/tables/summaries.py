"""Detects rows and columns that are not data: totals, row counters, ids and encoded labels."""

import re
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from spot_jax.data.names import normalize_name
from spot_jax.data.tables.types import Table
from spot_jax.errors import SpotError

_TAIL_ROW_COUNT = 3
_SUMMARY_LABEL_PATTERN = re.compile(r"(grand )?totals?|sum|mean|average|avg", re.IGNORECASE)
_ID_TITLE_PATTERN = re.compile(r".*([\W_](?i:id)|[a-z]I[dD])")
_MIN_ROWS = 8  # Fewer values could be consecutive or unique by chance.


def check_summary_rows(classes: Table) -> tuple[str, ...]:
    """Raise `SpotError` if a final row is the sum or mean of the rows above it.

    In a tiny table the match may be a coincidence, so a note is returned instead, unless the row
    has a label such as "Total".
    """
    detector = SummaryRowDetector()
    detector.add_batch(classes)
    if not (summary := detector.find_summary_row()):
        return ()
    if summary.may_be_coincidence:
        return (f"R{summary.description[1:]}. Remove it if it is no class.",)
    raise SpotError(
        f"{classes.source}: {summary.description}. Remove it, or if it is a class, move it up."
    )


class SummaryRow(NamedTuple):
    description: str
    may_be_coincidence: bool


class SummaryRowDetector:
    """Detects whether one of a stream's last three rows is the sum or mean of those above it."""

    def __init__(self) -> None:
        self._row_count, self._sums = 0, np.zeros((2, 1))
        self._tail_rows: deque[tuple[int, str, np.ndarray, int, np.ndarray]] = deque(
            maxlen=_TAIL_ROW_COUNT
        )

    def add_batch(self, batch: Table) -> None:
        x, tail_start = batch.x.astype(np.float64), max(len(batch.x) - _TAIL_ROW_COUNT, 0)
        if not self._row_count:
            self._origin = x[0].copy()  # Centring avoids cancellation in the variance.
        for indices in np.split(np.arange(len(x)), range(tail_start, len(x))):
            if len(indices) and (row := indices[0]) >= tail_start:
                label = batch.labels[row] if batch.labels else ""
                self._tail_rows.append(
                    (batch.rows[row], label, x[row], self._row_count, self._sums)
                )
            centered = x[indices] - self._origin
            self._row_count += len(indices)
            self._sums = self._sums + np.stack(
                [centered.sum(axis=0), np.einsum("nd,nd->d", centered, centered)]
            )

    def find_summary_row(self) -> SummaryRow | None:
        for row, label, x, count, sums in self._tail_rows:
            if count < 2 or len(x) < 2:
                continue
            mean = self._origin + sums[0] / count
            std = np.sqrt(np.maximum(sums[1] / count - (sums[0] / count) ** 2, 0))
            # A spreadsheet exports displayed values, which may be rounded to one or two decimals.
            decimal_counts = [d for d in (1, 2) if np.allclose(x, x.round(d), 1e-6, 0)]
            tolerance = np.maximum(0.02 * std, 0.51 * 0.1 ** min(decimal_counts, default=9))
            tolerance = np.minimum(tolerance, 0.25 * std)
            for statistic, value in (("sum", count * mean), ("mean", mean)):
                if std.any() and (np.abs(x - value) <= tolerance + 1e-4 * np.abs(value)).all():
                    name = f"row {row}, '{label}'," if label else f"row {row}"
                    may_be_coincidence = (
                        count < 4 or len(x) < 3
                    ) and not _SUMMARY_LABEL_PATTERN.fullmatch(label)
                    return SummaryRow(
                        f"{name} is the {statistic} of the rows above it", may_be_coincidence
                    )
        return None


def check_columns(
    table: Table, y: np.ndarray | None, allowed_columns: Collection[str]
) -> tuple[str, ...]:
    """Raise `SpotError` for a column that is a row counter, an id or an encoding of the labels.

    Args:
      y: [N], the class indices, if known.
      allowed_columns: the titles, or 1-based numbers, of the columns in `data.keep_column`.

    Returns:
      Notes on up to three other columns of unique integers, which may be ids.
    """
    x, notes = table.x, []
    if len(x) < _MIN_ROWS or x.shape[1] == 1:
        return ()
    integer_columns = np.flatnonzero((x[:64] == np.round(x[:64])).all(axis=0))
    for column in integer_columns:
        values, title = x[:, column], table.columns[column] if table.columns else str(column + 1)
        if (
            normalize_name(title) in map(normalize_name, allowed_columns)
            or (values != np.round(values)).any()
        ):
            continue
        name = f"column {repr(title) if table.columns else title}"
        unique_count = len(np.unique(values))
        is_unique = unique_count == len(x) and len(integer_columns) < x.shape[1]
        is_counter = values[0] in (0, 1) and (np.diff(values) == 1).all()
        is_id = is_unique and (
            _ID_TITLE_PATTERN.fullmatch(title) or (y is not None and np.ptp(values) < unique_count)
        )
        if is_counter or is_id:
            problem = "counts the rows or is their id, so it is not a feature"
        elif (
            y is not None
            and 1 < unique_count <= len(x) / 2
            and _is_one_to_one(values, y, unique_count)
        ):
            problem = "is the label as a number, so it would leak the label"
        else:
            if is_unique:
                notes.append(
                    f"Every row has another whole number in {name}. If it is an id, title it 'id' "
                    "or name it in data.id_column."
                )
            continue
        ignore_hint = ", or name it in data.ignore_column" if table.columns else ""
        raise SpotError(
            f"{table.source}: {name} {problem}. Remove it{ignore_hint}. To learn from it anyway, "
            f"set data.keep_column={title}."
        )
    return tuple(notes[:3])


def _is_one_to_one(values: np.ndarray, y: np.ndarray, unique_count: int) -> bool:
    return (
        unique_count == np.count_nonzero(np.bincount(y)) == len(np.unique(np.c_[values, y], axis=0))
    )
