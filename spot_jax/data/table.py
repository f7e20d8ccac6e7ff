"""Reads users' tables in every supported format. Imports no JAX."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from spot_jax.data.names import (
    NameIndex,
    find_names,
    normalize_name,
    parse_integers,
    summarize_names,
    to_names,
)
from spot_jax.data.tables import arrays
from spot_jax.data.tables.columns import (
    CLASS_TITLES,
    ENCODER_COLUMN,
    INDEX_TITLE_PATTERN,
    ExpectedColumns,
    KeyColumns,
    find_column_order,
    find_roles,
)
from spot_jax.data.tables.encoder_record import check_same_encoder, parse_record
from spot_jax.data.tables.numbers import NumberParser
from spot_jax.data.tables.sheets import SHEET_SUFFIXES, Sheet, open_sheet
from spot_jax.data.tables.summaries import check_summary_rows
from spot_jax.data.tables.text import split_reference
from spot_jax.data.tables.types import Table, check_values
from spot_jax.data.tables.values import SAMPLE_ROWS, choose_dtype
from spot_jax.errors import SpotError

SUFFIXES = (*SHEET_SUFFIXES, *arrays.ARRAY_SUFFIXES)
DEFAULT_KEYS = KeyColumns()

_LABEL_FILE_HINT = " Labels in a separate file are data.labels, or data.test_labels for data.test."
TRANSPOSE_HINT = "Its columns match the classes, so transpose it: each class must be a row."
_ROLE_VARIABLES = {
    "label": ("label", "labels", "y", "names", "allclasses_names"),
    "id": ("id", "ids"),
    "group": ("group", "groups"),
}


def read_table(
    path: Path,
    expected: ExpectedColumns = None,
    keys: KeyColumns = DEFAULT_KEYS,
    require: Collection[str] = (),
) -> Table:
    """Read a full file as one table. The arguments are those of `stream_table`."""
    return concatenate_tables(stream_table(path, expected, keys, require))


def stream_table(
    path: Path,
    expected: ExpectedColumns = None,
    keys: KeyColumns = DEFAULT_KEYS,
    require: Collection[str] = (),
    per_class: bool = False,
) -> Iterator[Table]:
    """Yield a file's rows in one or more batches. Only `.mat` files and workbooks load in full.

    Args:
      path: a file, or FILE:NAME for one of its variables or worksheets.
      expected: the names of the feature columns, which are put in this order, or their count.
        A file without column names keeps its order.
      keys: the titles of the label, id and group columns.
      require: those of "label", "id" and "group" that the file must have.
      per_class: whether each row is a class, which its first column may name.

    Raises:
      SpotError: naming the row of an empty or invalid cell, or both widths if they differ.
    """
    file = split_reference(path)[0]
    if not file.is_file():
        raise SpotError(f"There is no file {file}.")
    if file.suffix.lower() in arrays.ARRAY_SUFFIXES:
        return _align_columns(check_values(_stream_array_file(path, keys, require)), expected)
    if file.suffix.lower() not in SHEET_SUFFIXES:
        raise SpotError(
            f"{file} is not a table. Save it as one of {', '.join(SUFFIXES)}. "
            "Texts have to be turned into vectors first: see spot extract."
        )
    names = () if expected is None or isinstance(expected, int) else expected
    sheet = open_sheet(path, [*keys[:3], *(CLASS_TITLES if per_class else ())], names)
    for role in require:
        if sheet.find_column(getattr(keys, role)) is None:
            error = sheet.make_missing_column_error(getattr(keys, role), f"data.{role}_column")
            raise SpotError(f"{error}{_LABEL_FILE_HINT * (role == 'label')}")
    return stream_sheet(sheet, expected, keys, per_class)


def read_class_table(
    path: Path, expected: ExpectedColumns = None, id_title: str = "id", ignore: str = ""
) -> Table:
    """Read a row per class. Its `labels`, if any, are the column `label` or else the first."""
    keys = KeyColumns(id=id_title, group="", ignore=ignore)  # An attribute may be named "group".
    return to_class_table(stream_table(path, expected, keys, (), per_class=True))


def to_class_table(batches: Iterable[Table]) -> Table:
    """Concatenate batches into a float32 class table, rejecting summary and duplicate rows."""
    table = concatenate_tables(batches)
    notes = check_summary_rows(table)
    if table.labels is not None:
        table.require_class_names()
    return replace(table, x=table.x.astype(np.float32, copy=False), notes=table.notes + notes)


def find_class_indices(table: Table, classes: Table) -> np.ndarray:
    """Return the index in `classes` of each row's label, [N]. An unknown label is an error."""
    labels = table.require_cells("label")
    indices = find_names(labels, classes.require_class_names())
    if missing := list(dict.fromkeys(labels[n] for n in np.flatnonzero(indices < 0))):
        is_transposed = (find_names(labels, classes.columns or ()) >= 0).all()
        hint = (
            TRANSPOSE_HINT
            if is_transposed
            else NameIndex(classes.require_class_names()).suggest_names(missing[0])
        )
        other_missing = f" Neither have {summarize_names(missing[1:])}." if missing[1:] else ""
        raise SpotError(
            f"{table.source}: {table.describe_row(labels.index(missing[0]))} has the label "
            f"'{missing[0]}', which has no vector in {classes.source}.{other_missing} {hint}"
        )
    return indices


def concatenate_tables(stream: Iterable[Table]) -> Table:
    """Concatenate batches into one table, choosing the dtype from a sample of all of them."""
    batches = list(stream)
    metadata: dict[str, Any] = {
        name: [cell for batch in batches for cell in getattr(batch, name)]
        for name in ("ids", "labels", "groups")
        if getattr(batches[0], name) is not None
    }
    rows = np.concatenate([batch.rows for batch in batches])
    # A short last batch can be float64 only because its columns are constant.
    sample = np.concatenate([batch.x[:: 1 + len(rows) // SAMPLE_ROWS] for batch in batches])
    x = np.concatenate([batch.x for batch in batches], dtype=choose_dtype(sample))
    return replace(batches[-1], x=x, rows=rows, **metadata)


def stream_sheet(
    sheet: Sheet, expected: ExpectedColumns, keys: KeyColumns, per_class: bool = False
) -> Iterator[Table]:
    """Parse the sheet of a file or a data frame into validated batches."""
    source = sheet.source
    if (first_batch := next(sheet.batches, None)) is None:
        raise SpotError(f"{source} has no rows of data.")
    roles, feature_indices, empty_indices = find_roles(
        sheet, first_batch[1], keys, expected, per_class
    )
    titles = tuple(sheet.titles[n] for n in feature_indices)
    parser = NumberParser(sheet, feature_indices)

    notes: tuple[str, ...] = ()
    if per_class and sheet.find_column(keys.label) is None and "label" in roles:
        title, cells = (
            sheet.titles[roles["label"]],
            sheet.read_strings(first_batch[1][roles["label"]]),
        )
        if parse_integers(cells) and not INDEX_TITLE_PATTERN.fullmatch(normalize_name(title)):
            notes = (f"The column '{title}' of {Path(source).name} numbers the classes.",)

    def parse_batches() -> Iterator[Table]:
        row_count = 0
        for rows, columns in chain([first_batch], sheet.batches):
            for n in empty_indices:
                if (nonempty_rows := rows[np.array(sheet.read_strings(columns[n])) != ""]).size:
                    raise SpotError(
                        f"{source}: row {nonempty_rows[0]} has a cell outside the table."
                    )
            x = parser.parse_batch(rows, columns)
            cells = {role: sheet.read_strings(columns[n]) for role, n in roles.items()}
            ids = cells.get("id") or to_names(row_count + 1 + np.arange(len(rows)))
            names = titles if any(titles) and len(titles) == x.shape[1] else None
            encoder = parse_record(cells.get(ENCODER_COLUMN, ()), source)
            yield Table(
                source, x, rows, ids, cells.get("label"), cells.get("group"), names, encoder, notes
            )
            row_count += len(rows)

    return _align_columns(check_values(parse_batches(), parser.column_names), expected)


def _stream_array_file(
    reference: Path, keys: KeyColumns, require: Collection[str]
) -> Iterator[Table]:
    (path, part), source, row_count = split_reference(reference), str(reference), 0
    with arrays.open_arrays(path) as file:
        name = arrays.select_matrix(path, file, part)
        contents = arrays.describe_variables(
            {key: array.shape for key, array in file.items()}, name
        )
        metadata: dict[str, Any] = {}
        for role, title in zip(_ROLE_VARIABLES, keys[:3], strict=True):
            if cells := arrays.read_string_list(path, file, _ROLE_VARIABLES.get(title, (title,))):
                metadata[f"{role}s"] = cells
            elif role in require:
                raise SpotError(
                    f"{path} has no variable '{title}'. It holds {contents}. Name the right one "
                    f"with data.{role}_column.{_LABEL_FILE_HINT * (role == 'label')}"
                )
        if len(lengths := set(map(len, metadata.values()))) > 1:
            sizes = " and ".join(f"{len(cells)} {field}" for field, cells in metadata.items())
            raise SpotError(f"{path} has {sizes}.")
        columns = tuple(arrays.read_string_list(path, file, ("columns",)) or ()) or None
        encoder = parse_record(arrays.read_string_list(path, file, (ENCODER_COLUMN,)) or (), source)
        contents = f"{path.name}: {contents}" if len(file) > 1 else ""
        for x in arrays.iter_row_batches(path, file, name, min(lengths, default=None)):
            if columns and len(columns) != x.shape[1]:
                raise SpotError(f"{path} names {len(columns)} columns, but has {x.shape[1]}.")
            batch_metadata = {
                field: cells[row_count : row_count + len(x)] for field, cells in metadata.items()
            }
            rows = row_count + 1 + np.arange(len(x))
            batch = Table(source, x, rows, to_names(rows), columns=columns, encoder=encoder)
            yield replace(batch, contents=contents, **batch_metadata)
            row_count += len(x)


def _align_columns(batches: Iterator[Table], expected: ExpectedColumns) -> Iterator[Table]:
    """Put the columns in `expected` order, and check that all batches share width and encoder."""
    first_batch = next(batches)
    source, width, encoder = first_batch.source, first_batch.x.shape[1], first_batch.encoder
    order = find_column_order(first_batch.columns or width, expected, source)
    columns = first_batch.columns and tuple(first_batch.columns[n] for n in order or range(width))
    for batch in chain([first_batch], batches):
        find_column_order(batch.x.shape[1], width, f"{source}: row {batch.rows[0]}")
        check_same_encoder(encoder, batch.encoder, "its first rows", f"Part of {source}")
        encoder = encoder or batch.encoder
        x = batch.x if order is None else batch.x.take(order, axis=1)
        yield replace(batch, x=x, columns=columns, encoder=encoder)
