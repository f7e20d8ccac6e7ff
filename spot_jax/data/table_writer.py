"""Writes tables as CSV, TSV, Parquet, NPZ or MATLAB files. Imports no JAX."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from spot_jax.data.tables.columns import ENCODER_COLUMN
from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.data.tables.sheets import FORMULA_PATTERN
from spot_jax.errors import SpotError

SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".mat")
_ROW_GROUP_BYTES = 1 << 26

# Columns by title, each a list or an array with an entry per row.
Batch = Mapping[str, Any]


def check_output(path: Path, overwrite: bool = False) -> None:
    """Raise `SpotError` if `path` is unsupported or exists, so that a command can fail early."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise SpotError(f"{path} must be a file that ends in one of {', '.join(SUFFIXES)}.")
    if path.exists() and not overwrite:
        raise SpotError(f"{path} exists. Give another --out, or add --overwrite.")


def write_table(path: Path, batches: Iterable[Batch], encoder: EncoderRecord | None = None) -> None:
    """Write one or more `batches` atomically: on failure, `path` is unchanged.

    A matrix under "features" becomes the columns `features_0`, `features_1` and so on, or one
    variable of an NPZ or `.mat` file. Only those two formats are buffered in memory. In a text
    file, a cell such as "=A1" gets a leading apostrophe so that a spreadsheet does not evaluate it;
    `read_table` removes the apostrophe.

    Args:
      encoder: the record of the encoder that produced the matrix, which `read_table` returns.
    """
    check_output(path, overwrite=True)
    suffix, record = path.suffix.lower(), json.dumps(encoder) if encoder else None
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, f"table{suffix}")
        if suffix in (".npz", ".mat"):
            _write_variables(temporary_path, list(batches), record)
        elif suffix == ".parquet":
            _write_parquet(temporary_path, (_to_arrow_table(batch, record) for batch in batches))
        else:
            _write_text(temporary_path, (_to_arrow_table(batch, record) for batch in batches))
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


def _to_arrow_table(batch: Batch, record: str | None) -> pa.Table:
    columns: dict[str, Any] = {}
    for title, values in batch.items():
        if getattr(values, "ndim", 1) == 2:
            transposed = np.ascontiguousarray(np.asarray(values).T)
            columns |= {f"{title}_{n}": column for n, column in enumerate(transposed)}
        else:
            columns[title] = values if isinstance(values, list) else np.asarray(values)
    table = pa.table(columns)
    return table.append_column(ENCODER_COLUMN, pa.repeat(record, len(table))) if record else table


def _write_parquet(path: Path, tables: Iterator[pa.Table]) -> None:
    first_table = next(tables)
    string_columns = [field.name for field in first_table.schema if field.type == pa.string()]
    with pyarrow.parquet.ParquetWriter(
        path, first_table.schema, use_dictionary=string_columns
    ) as writer:
        # Each row group has metadata per column, so small groups make a wide file large and slow.
        row_group: list[pa.Table] = []
        byte_count = 0
        for table in chain([first_table], tables):
            if byte_count >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(row_group))
                row_group, byte_count = [], 0
            row_group.append(table)
            byte_count += table.get_total_buffer_size()
        writer.write_table(pa.concat_tables(row_group))


def _write_text(path: Path, tables: Iterator[pa.Table]) -> None:
    def escape_formulas(cells: pa.Array) -> pa.Array:
        is_text = cells.type in (pa.string(), pa.large_string())
        return (
            pc.replace_substring_regex(cells, f"^({FORMULA_PATTERN})", r"'\1") if is_text else cells
        )

    with path.open("wb") as file:
        for index, table in enumerate(tables):
            titles = escape_formulas(pa.array(table.column_names)).to_pylist()
            options = pyarrow.csv.WriteOptions(
                include_header=index == 0, delimiter="\t" if path.suffix == ".tsv" else ","
            )
            pyarrow.csv.write_csv(
                pa.table(list(map(escape_formulas, table.columns)), titles), file, options
            )


def _write_variables(path: Path, batches: list[Batch], record: str | None) -> None:
    variables: dict[str, Any] = {
        title: np.concatenate([batch[title] for batch in batches]) for title in batches[0]
    }
    if record:
        variables[ENCODER_COLUMN] = np.array([record])
    if path.suffix == ".npz":
        np.savez(path, **variables)
        return
    from scipy.io import savemat  # Slow to import.

    # Cell arrays, since a character matrix pads its names with spaces.
    cell_arrays = {title: v.astype(object) for title, v in variables.items() if v.dtype.kind == "U"}
    savemat(path, variables | cell_arrays)
