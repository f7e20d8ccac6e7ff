"""Parses a sheet's cells as numbers, where the decimal mark may be a point or a comma."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spot_jax.data.tables.sheets import Sheet
from spot_jax.errors import SpotError

_NUMBER_PATTERN = r"(?i)^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$|^(nan|[-+]?inf)$"
_MISSING_PATTERN = r"(?i)^(|NA|#N/A|null|none|\?)$"  # As R, Excel, SQL, Python and Weka write it.
_REPLACEMENTS = {"−": "-", "(?i)^true$": "1", "(?i)^false$": "0", _MISSING_PATTERN: "nan"}
_MARK_NAMES = {".": "point", ",": "comma"}


class NumberParser:
    """Parses one file's batches in order, since its decimal mark must be the same throughout."""

    def __init__(self, sheet: Sheet, column_indices: list[int]) -> None:
        self._sheet, self._column_indices, self._decimal_mark = sheet, column_indices, ""
        self.column_names = [repr(sheet.titles[n] or n + 1) for n in column_indices]
        # Semicolon-separated files come from locales where a point may separate thousands.
        self._ambiguous_marks = ".," if sheet.separator == ";" else ","

    def parse_batch(self, rows: np.ndarray, columns: list[pa.Array]) -> np.ndarray:
        """Return features [N, d], NaN for missing cells. A Parquet list gives a column per item."""
        self._rows, selected = rows, [columns[index] for index in self._column_indices]
        if all(column.type == pa.string() for column in selected):
            return self._parse_strings(pa.concat_arrays(selected)).reshape(-1, len(rows)).T
        return np.concatenate([self._cast_column(column, n) for n, column in enumerate(selected)]).T

    def _make_error(self, row: int, column: int, problem: str) -> SpotError:
        location = f"row {self._rows[row]}, column {self.column_names[column]}"
        return SpotError(f"{self._sheet.source}: {location} {problem}.")

    def _raise_if_any(self, cells: pa.Array, is_invalid: pa.Array, problem: str) -> None:
        if pc.any(is_invalid).as_py():
            flags = is_invalid.fill_null(False).to_numpy(zero_copy_only=False)
            row, column = np.argwhere(flags.reshape(-1, len(self._rows)).T)[0].tolist()
            cell = cells[column * len(self._rows) + row].as_py()
            raise self._make_error(row, column, f"has {cell[:40]!r}{problem}")

    def _cast_column(self, column: pa.Array, column_index: int) -> np.ndarray:
        """Return a non-string column as [k, N], where k is the length of its lists, or 1."""
        if column.type != pa.float32():
            if hasattr(column, "value_lengths"):
                sizes = column.value_lengths().fill_null(0).to_numpy()
                if (is_invalid := (sizes != sizes[0]) | (sizes == 0)).any():
                    problem = f"has {sizes[is_invalid][0]} numbers, unlike other rows"
                    raise self._make_error(is_invalid.argmax(), column_index, problem)
                column = column.flatten()
            try:
                column = column.cast(pa.float64(), safe=False)
            except pa.ArrowException as error:
                raise self._make_error(0, column_index, f"must hold numbers ({error})") from None
        return column.to_numpy(zero_copy_only=False).reshape(len(self._rows), -1).T

    def _parse_strings(self, cells: pa.Array) -> np.ndarray:
        """Parse string cells [d * N], which are in column-major order."""
        if self._decimal_mark == "." or (
            not self._decimal_mark and "." not in self._ambiguous_marks
        ):
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:1000].cast(pa.float64())  # A cast that fails is slow.
                x = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
                if not self._decimal_mark and (x != np.round(x)).any():
                    self._decimal_mark = "."
                return x
        cells = pc.utf8_trim_whitespace(cells)
        normalized = pc.replace_substring(cells, ",", ".")
        try:
            x = normalized.cast(pa.float64())
        except pa.ArrowInvalid:
            for pattern, replacement in _REPLACEMENTS.items():
                normalized = pc.replace_substring_regex(normalized, pattern, replacement)
            self._raise_if_any(
                cells,
                pc.invert(pc.match_substring_regex(normalized, _NUMBER_PATTERN)),
                " where a number such as -0.25 belongs. Remove any units and thousands separators, "
                "and name a column of notes in data.ignore_column. Texts need the title 'text', "
                "and a run takes what spot extract makes of them",
            )
            x = normalized.cast(pa.float64())
        mark_masks = {mark: pc.match_substring(cells, mark) for mark in _MARK_NAMES}
        mark_masks = {
            mark: has_mark for mark, has_mark in mark_masks.items() if pc.any(has_mark).as_py()
        }
        for mark, has_mark in mark_masks.items():
            if not self._decimal_mark:
                thousands_pattern = rf"^[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
                is_ambiguous = pc.all(
                    pc.match_substring_regex(cells.filter(has_mark), thousands_pattern)
                ).as_py()
                self._decimal_mark = (
                    ""
                    if is_ambiguous and (mark in self._ambiguous_marks or len(mark_masks) > 1)
                    else mark
                )
        for mark in [mark for mark in mark_masks if mark != self._decimal_mark]:
            problem = f", whose {_MARK_NAMES[mark]} could mark decimals or thousands"
            if self._decimal_mark:
                problem = f", but other cells have a decimal {_MARK_NAMES[self._decimal_mark]}"
            self._raise_if_any(
                cells, mark_masks[mark], f"{problem}. Save it with decimal points alone"
            )
        return x.to_numpy(zero_copy_only=False)
