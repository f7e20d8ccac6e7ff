"""Tables with a column of texts."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from spot_jax.data.names import normalize_name
from spot_jax.data.tables.columns import ENCODER_COLUMN, INDEX_TITLE_PATTERN
from spot_jax.data.tables.sheets import SHEET_SUFFIXES, Sheet, open_sheet
from spot_jax.data.tables.text import read_text, split_reference
from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample

_TEXT_COLUMN_NAMES = ("text", "description", "sentence")


class ColumnNames(NamedTuple):
    """User-specified column names. Unless `required`, the default names are a fallback."""

    label: str | None = None
    text: str | None = None
    required: bool = True


DEFAULT_COLUMN_NAMES = ColumnNames()


def has_texts(path: Path, column_names: ColumnNames = DEFAULT_COLUMN_NAMES) -> bool:
    """Whether the table at `path` has a text column and is not encoded yet."""
    sheet = _open_text_sheet(path, column_names)
    return bool(column_names.text and column_names.required) or (
        _find_first_column(sheet, column_names.text, *_TEXT_COLUMN_NAMES) is not None
        and sheet.find_column(ENCODER_COLUMN) is None
    )


def is_plain_text(path: Path, column_names: ColumnNames = DEFAULT_COLUMN_NAMES) -> bool:
    """Whether `path` is a `.txt` file with one text per line, i.e. without a table's header."""
    if path.suffix.lower() != ".txt":
        return False
    first_line = read_text(path).lstrip().partition("\n")[0]
    keys = {normalize_name(cell.strip('" ')) for cell in re.split('[\t,;|]|" "', first_line)}
    has_text, has_label = (
        any(name and normalize_name(name) in keys for name in candidates)
        for candidates in (
            (column_names.text, *_TEXT_COLUMN_NAMES),
            (column_names.label, "label", "id"),
        )
    )
    return not (has_text and (has_label or "\t" in first_line))


def read_texts(path: Path, column_names: ColumnNames) -> Iterator[Sample]:
    """Yield one sample per table row, with its id, label and group. An empty text raises."""
    if split_reference(path)[0].suffix.lower() not in SHEET_SUFFIXES:
        raise SpotError(
            f"{path} must be a directory of texts, or one of {', '.join(SHEET_SUFFIXES)}."
        )
    sheet, row_count = _open_text_sheet(path, column_names), 0
    for role, name in (("label", column_names.label), ("text", column_names.text)):
        if column_names.required and name and sheet.find_column(name) is None:
            raise sheet.make_missing_column_error(name, f"--{role}-column")
    if (text_column := _find_first_column(sheet, column_names.text, *_TEXT_COLUMN_NAMES)) is None:
        raise sheet.make_missing_column_error("text", "--text-column")
    if sheet.separator.strip(" "):
        _check_quotes(path, sheet.separator)
    index_columns = (
        n
        for n, name in enumerate(sheet.titles)
        if INDEX_TITLE_PATTERN.fullmatch(normalize_name(name))
    )
    id_column = (
        next(index_columns, None)
        if (named_id_column := sheet.find_column("id")) is None
        else named_id_column
    )
    column_indices = [
        text_column,
        _find_first_column(sheet, column_names.label, "label"),
        id_column,
        sheet.find_column("group"),
    ]
    for rows, columns in sheet.batches:
        cells = (
            [None] * len(rows) if n is None else sheet.read_strings(columns[n])
            for n in column_indices
        )
        for row, text, label, sample_id, group in zip(rows.tolist(), *cells, strict=True):
            row_count += 1
            if not text:
                raise SpotError(f"{path}: row {row} has an empty text.")
            yield Sample(sample_id or str(row_count), text, row, label, group)


def read_label_column(path: Path, titles: list[str]) -> list[str]:
    """The cells of a table whose only column has one of `titles`; empty for any other table."""
    sheet = open_sheet(path, titles)
    if (index := _find_first_column(sheet, *titles)) is None or sum(map(bool, sheet.titles)) > 1:
        return []
    return [cell for _, columns in sheet.batches for cell in sheet.read_strings(columns[index])]


def _open_text_sheet(path: Path, column_names: ColumnNames) -> Sheet:
    return open_sheet(
        path, ["label", "id", "group", *_TEXT_COLUMN_NAMES, *filter(None, column_names[:2])]
    )


def _find_first_column(sheet: Sheet, *names: str | None) -> int | None:
    indices = map(sheet.find_column, filter(None, names))
    return next((index for index in indices if index is not None), None)


def _check_quotes(path: Path, separator: str) -> None:
    """Reject an unclosed quote at a cell's start: Arrow would merge later rows into that cell."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader, is_done = csv.reader(file, delimiter=separator, strict=True), False
        while not is_done:
            line = reader.line_num + 1
            try:
                is_done = next(reader, None) is None
            except csv.Error:
                if reader.line_num > line:
                    raise SpotError(
                        f"{path}: line {line} opens a quote that is not closed at its cell's end. "
                        'Put the cell in quotes, and write each quote inside it as "".'
                    ) from None
