"""Reads text, workbook and Parquet files as column titles and batches of Arrow columns."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from python_calamine import CalamineWorkbook

from spot_jax.data.names import find_names, normalize_name, summarize_names, to_names
from spot_jax.data.tables.header import (
    SPACES,
    find_header,
    find_separator,
    split_lines,
    split_on_whitespace,
)
from spot_jax.data.tables.text import WORKBOOK_SUFFIXES, split_reference, wrap_read_errors
from spot_jax.errors import SpotError

SHEET_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES, ".parquet")
BATCH_VALUES = 1 << 22
# A spreadsheet would evaluate cells with this prefix as formulas, unless an apostrophe escapes it.
FORMULA_PATTERN = r"'*\s*[=+\-@]"
_SEPARATORS = "\t;|,"  # Numbers may contain commas, so the comma has the lowest priority.
_HEAD_LINE_COUNT = 40
_MAX_ROW_BYTES = 1 << 23
# Keeps callbacks alive: the process aborts if an Arrow thread drops the last reference at exit.
_recent_options: deque[pyarrow.csv.ParseOptions] = deque(maxlen=8)

# Each batch is its 1-based row numbers in the file and its columns.
Batches = Iterator[tuple[np.ndarray, list[pa.Array]]]


class Sheet(NamedTuple):
    """Columns with their titles, "" where they have none. Only text files have a separator."""

    source: str
    titles: list[str]
    batches: Batches
    separator: str = ""

    def find_column(self, title: str) -> int | None:
        """Return the index of the column `title`, ignoring letter case; None if it is missing."""
        indices = [
            n
            for n, column_title in enumerate(self.titles)
            if normalize_name(column_title) == normalize_name(title)
        ]
        if title and len(indices) > 1:
            raise SpotError(f"{self.source} has {len(indices)} columns titled '{title}'.")
        return indices[0] if title and indices else None

    def make_missing_column_error(self, title: str, option: str) -> SpotError:
        column_hint = (
            f"Its columns are {summarize_names(self.titles)}. Name the right one with {option}."
        )
        remedy = (
            column_hint if any(self.titles) else "It needs a header row, with each column's title."
        )
        return SpotError(f"{self.source} has no column '{title}'. {remedy}")

    def read_strings(self, column: pa.Array) -> list[str]:
        """Return the cells as stripped strings. "007" and "NA" are not converted."""
        with wrap_read_errors(self.source, "a table"):
            cells = pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
        if self.separator:
            cells = pc.replace_substring_regex(cells, f"^'({FORMULA_PATTERN})", r"\1")
        return cells.to_pylist()


def open_sheet(reference: Path, keys: Collection[str], columns: Collection[str] = ()) -> Sheet:
    """Open a file, whose header is the row with one of the titles `keys` or all of `columns`."""
    (path, part), source = split_reference(reference), str(reference)
    keys, columns = (
        {normalize_name(title) for title in group if title} for group in (keys, columns)
    )
    suffix, separator = path.suffix.lower(), ""
    with wrap_read_errors(path, "a table"):
        if suffix == ".parquet":
            file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
            index_titles = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            titles = [
                "Unnamed: 0"
                if t in index_titles and normalize_name(t) not in keys | columns
                else t.strip()
                for t in file.schema_arrow.names
            ]
            return Sheet(source, titles, _prefetch_batches(path, _iter_parquet_batches(file)))
        if suffix in WORKBOOK_SUFFIXES:
            cells = _read_worksheet(path, part)
            head = cells[:_HEAD_LINE_COUNT]
        else:
            lines = list(islice(_iter_lines(path), _HEAD_LINE_COUNT))
            separator = find_separator(lines, keys, _SEPARATORS + SPACES * (suffix == ".txt"))
            head = split_lines(lines, separator)
    titles, data_start = find_header(head, keys, columns, source)
    if not titles:
        raise SpotError(f"{source} has no rows of data.")
    if separator in ("", SPACES):
        rows = map(split_on_whitespace, _iter_lines(path)) if separator else cells
        batches = _iter_row_batches(source, rows, data_start, len(titles))
    else:
        batches = _iter_csv_batches(path, separator, data_start, len(titles))
    titles = [re.sub(f"^'(?={FORMULA_PATTERN})", "", title) for title in titles]
    return Sheet(source, titles, _prefetch_batches(path, batches), separator)


def _iter_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        first_line = file.readline()
        yield first_line.removeprefix("# ")  # As np.savetxt writes a header.
        yield from file


def _read_worksheet(path: Path, name: str | None) -> list[list[str]]:
    with CalamineWorkbook.from_path(path) as book:
        all_sheets = (
            book.get_sheet_by_name(title, load_merged_cells=False) for title in book.sheet_names
        )
        sheets = [sheet for sheet in all_sheets if sheet.height]
    names = [sheet.name for sheet in sheets]
    if (index := find_names([name], names)[0] if name else -(len(names) != 1)) < 0:
        raise SpotError(
            f"{path} has the sheets {summarize_names(names)}. Pick one, as in {path.name}:SHEET."
        )
    return list(map(to_names, sheets[index].to_python(skip_empty_area=False)))


def _prefetch_batches(path: Path, batches: Batches) -> Batches:
    """Parse the next batch in a thread while the caller processes the current one."""
    with ThreadPoolExecutor(1) as pool, wrap_read_errors(path, "a table"):
        next_batch = pool.submit(next, batches, None)
        while batch := next_batch.result():
            next_batch = pool.submit(next, batches, None)
            yield batch


def _iter_parquet_batches(file: pyarrow.parquet.ParquetFile) -> Batches:
    row_count, batch_size = 0, min(4096, 1 + 2 * BATCH_VALUES // max(1, len(file.schema_arrow)))
    for batch in file.iter_batches(batch_size):
        yield row_count + 1 + np.arange(batch.num_rows), batch.columns
        row_count += batch.num_rows


def _make_width_error(
    source: object, row_number: int, cell_count: int, width: int, text: str
) -> SpotError:
    return SpotError(
        f"{source}: row {row_number} has {cell_count} cells, but the table has {width} columns. "
        f"Look for a missing cell, or for a separator inside one that is not in quotes: "
        f"{text[:60]!r}"
    )


def _iter_row_batches(
    source: str, rows: Iterable[list[str]], data_start: int, width: int
) -> Batches:
    nonempty_rows = ((n, row) for n, row in zip(count(1), rows) if n > data_start and any(row))
    while batch := dict(islice(nonempty_rows, 1 + BATCH_VALUES // 8 // width)):
        for row_number, row in batch.items():
            if len(row) != width:
                raise _make_width_error(source, row_number, len(row), width, " ".join(row))
        yield np.array(list(batch)), list(map(pa.array, zip(*batch.values(), strict=True)))


def _iter_csv_batches(path: Path, separator: str, data_start: int, width: int) -> Batches:
    skipped_rows: list[int] = []  # The numbers of blank rows of another width, which Arrow skips.
    width_errors: list[SpotError] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(separator, "").strip():
            width_errors.append(
                _make_width_error(path, row.number, row.actual_columns, width, row.text)
            )
            return "error"
        skipped_rows.append(row.number)
        return "skip"

    options = pyarrow.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )
    _recent_options.append(options)
    names, row_count = [str(n) for n in range(width)], data_start
    try:
        for batch in pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(  # Arrow numbers the rows only without threads.
                use_threads=False,
                block_size=_MAX_ROW_BYTES,
                column_names=names,
                skip_rows_after_names=data_start,
            ),
            options,
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ):
            rows = row_count + 1 + np.arange(batch.num_rows)
            row_count += batch.num_rows
            rows += np.searchsorted(
                np.array(skipped_rows) - np.arange(len(skipped_rows)), rows, "right"
            )
            is_blank = np.ones(len(rows), bool)
            for column in batch.itercolumns():
                is_blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
                if not is_blank.any():
                    break
            if not is_blank.all():
                nonblank = batch.filter(~is_blank) if is_blank.any() else batch
                yield rows[~is_blank], nonblank.columns
    except pa.ArrowInvalid as error:
        raise (width_errors[0] if width_errors else error) from None
