"""Infers a table's separator, column titles and first data row from its first lines."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Sequence

from spot_jax.data.names import normalize_name
from spot_jax.errors import SpotError

NUMBER_PATTERN = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
SPACES = " "
_MIN_AXIS_LENGTH = 10  # Fewer numbers could be increasing by chance.
NO_SEPARATOR = "\x1f"  # For a single column, whose cells may contain any other separator.
# An unclosed quote is literal text, as in GloVe's files.
_SPACED_CELL_PATTERN = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(\S+)')

CellRows = list[list[str]]


def split_on_whitespace(line: str) -> list[str]:
    """Split a line at whitespace. In a quoted cell, a quote is doubled or backslash-escaped."""
    if '"' not in line:
        return line.split()
    return [
        unquoted or re.sub(r'["\\]"', '"', quoted)
        for quoted, unquoted in _SPACED_CELL_PATTERN.findall(line)
    ]


def split_lines(lines: Sequence[str], separator: str) -> CellRows:
    if separator == SPACES:
        return list(map(split_on_whitespace, lines))
    rows: CellRows = []
    with contextlib.suppress(csv.Error):  # A wrong separator can exceed the field size limit.
        rows.extend(
            [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)
        )
    return rows


def find_separator(lines: Sequence[str], keys: set[str], candidates: str) -> str:
    """Return the candidate that isolates one of `keys`, or else gives most rows of equal width.

    Returns `NO_SEPARATOR` if the first line is a single title in `keys`.
    """

    def score_separator(separator: str) -> tuple[bool, int]:
        rows = [row for row in split_lines(lines, separator) if len(row) > 1]
        # Prose also contains spaces, so with SPACES only a quoted first line can be a header.
        headers = rows if separator != SPACES else rows[: '" "' in lines[0]]
        has_key = any(_has_key(row[:50] + row[-50:], keys) for row in headers)
        return has_key, max(Counter(map(len, rows)).values(), default=0)

    best = max(candidates, key=score_separator)
    is_one_column = any(_has_key(row, keys) for row in split_lines(lines[:1], NO_SEPARATOR))
    return NO_SEPARATOR if is_one_column and not score_separator(best)[0] else best


def find_header(
    rows: CellRows, keys: set[str], columns: set[str], source: str
) -> tuple[list[str], int]:
    """Return each column's title ("" if untitled) and the number of rows above the data.

    The header is the first row with one of `keys` or all of `columns`, or else the widest
    non-numeric row above the numbers. A row that lacks two or more of the table's cells is a
    caption.
    """
    nonempty_rows = [list(filter(None, row)) for row in rows]
    width_counts = Counter(len(row) for row in nonempty_rows if len(row) > 1)
    width = max(width_counts, key=lambda size: (width_counts[size], size), default=1)
    header_index, data_start = None, None
    for n, row in enumerate(nonempty_rows):
        if len(row) + (rows[n][:1] == [""] and len(rows[n]) == 2) < min(2, width):
            continue
        is_wide = len(row) >= width - 1
        numbers = list(filter(NUMBER_PATTERN.fullmatch, row))
        if is_wide and (
            _has_key(row, keys) or (columns and columns <= set(map(normalize_name, row)))
        ):
            header_index = n
            break
        if not numbers or (
            header_index is None and _is_numeric_header(rows[n], nonempty_rows[n + 1 :], source, n)
        ):
            if is_wide and (header_index is None or len(row) > len(nonempty_rows[header_index])):
                header_index = n
            continue
        data_start = n if data_start is None else data_start
        if len(row) >= width:
            break
    data_start = data_start or 0 if header_index is None else header_index + 1
    if not (body := [row for row in rows[data_start:] if any(row)]):
        return rows[header_index] if header_index is not None else [], data_start
    titles, cell_count = [] if header_index is None else rows[header_index], len(body[0])
    if not titles or all(len(row) == cell_count for row in body):
        if not titles or not any(cell for row in body for cell in row[len(titles) :]):
            titles = titles + [""] * (cell_count - len(titles))  # Rows may end in separators.
        elif cell_count == len(titles) + 1 and (
            NUMBER_PATTERN.fullmatch(body[0][-1])
            or (_has_key(titles[-1:], keys) and all(row[0].isdecimal() for row in body))
        ):
            titles = ["", *titles]  # R gives its row names no title.
        titles = titles if any(titles[cell_count:]) else titles[:cell_count]
    return titles, data_start


def _has_key(row: list[str], keys: set[str]) -> bool:
    return not keys.isdisjoint(map(normalize_name, row))


def _is_increasing(cells: list[str]) -> bool:
    numbers = [float(x.replace(",", ".")) for x in cells if re.fullmatch(r"-?\d+([.,]\d+)?", x)]
    return len(numbers) >= len(cells) - 1 and numbers == sorted(set(numbers))


def _is_numeric_header(row: list[str], rows_below: CellRows, source: str, row_index: int) -> bool:
    """Whether `row` numbers the columns from 0 or 1. Raises `SpotError` if it is ambiguous.

    The evidence is decimals in `rows_below`, or an empty first cell.
    """
    numbers = list(filter(NUMBER_PATTERN.fullmatch, row))
    are_increasing_integers = (
        len(numbers) > 1 and all(map(str.isdecimal, numbers)) and _is_increasing(numbers)
    )
    are_column_numbers = (
        are_increasing_integers
        and int(numbers[0]) < 2
        and int(numbers[-1]) - int(numbers[0]) < len(numbers)
    )
    has_decimals_below = any(
        re.search(r"\d[.,]\d", cell) for cells in rows_below[:5] for cell in cells[1:]
    )
    if are_column_numbers and not row[0] and any(cells[len(numbers) :] for cells in rows_below[:1]):
        return True
    if are_column_numbers and has_decimals_below and (len(numbers) > 2 or row == numbers):
        return True
    is_axis = len(numbers) >= _MIN_AXIS_LENGTH and _is_increasing(numbers)  # Such as wavelengths.
    is_axis = is_axis and any(rows_below) and not any(map(_is_increasing, rows_below[:5]))
    if is_axis or (
        are_increasing_integers and len(numbers) > 2 and (are_column_numbers or has_decimals_below)
    ):
        raise SpotError(
            f"{source}: row {row_index + 1} ({', '.join(numbers[:3])}, ...) could be titles or "
            "data. Give the file a header whose titles are not numbers, such as f1, f2 and f3."
        )
    return False
