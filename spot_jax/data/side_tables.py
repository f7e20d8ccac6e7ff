"""Reading side information from tables, and adding it to a corpus."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.core.types import Rows
from spot_jax.data.dataset import Corpus
from spot_jax.data.files import FileResolver
from spot_jax.data.names import NameIndex
from spot_jax.data.origins import read_origins
from spot_jax.data.side import SOURCES, TEST_ROW_SOURCES, sample_rows
from spot_jax.data.table import DEFAULT_KEYS, Table, find_class_indices, read_table, stream_table
from spot_jax.data.tables.columns import ExpectedColumns, KeyColumns, find_column_order
from spot_jax.data.tables.encoder_record import check_same_encoder
from spot_jax.data.tables.values import choose_dtype


def find_side_paths(
    data: FrozenConfigDict, files: FileResolver, defaults: Mapping[str, str]
) -> dict[str, Path]:
    """Return the path of each source that has a file. `defaults` names the files of unset keys."""
    names = {key: data[key] or defaults.get(key) for key in SOURCES}
    return {
        key: files.require_file(name, f"data.{key}")
        for key, name in names.items()
        if name and name != "none" and not (key == "unlabelled" and name in TEST_ROW_SOURCES)
    }


def exclude_text_column(keys: KeyColumns, expected: ExpectedColumns) -> KeyColumns:
    """Return `keys`, also ignoring the column `text` of `spot extract` unless it is a feature."""
    is_feature = not isinstance(expected, int) and "text" in (expected or ())
    return keys if is_feature else keys._replace(ignore=f"{keys.ignore},text")


def read_side_tables(
    paths: Mapping[str, Path], expected: ExpectedColumns, keys: KeyColumns = DEFAULT_KEYS
) -> dict[str, Table]:
    """Read the table of each source. Unlabelled rows are sampled; the others need labels."""
    keys = exclude_text_column(keys, expected)
    return {
        key: sample_table(stream_table(path, expected, keys))
        if key == "unlabelled"
        else read_table(path, expected, keys, ["label"])
        for key, path in paths.items()
    }


def attach_side_tables(
    corpus: Corpus, tables: Mapping[str, Table]
) -> tuple[Corpus, tuple[str, ...]]:
    """Return the corpus with `tables`, keyed by their names in `SOURCES`, and notes on them."""
    if not tables:
        return corpus, ()
    side: dict[str, Any] = {}
    notes = []
    classes = Table.of("the classes", np.zeros((len(corpus.class_names), 1)), corpus.class_names)
    expected = corpus.feature_columns or corpus.features.shape[1]
    for key, table in tables.items():
        check_same_encoder(
            corpus.encoders.get("features"), table.encoder, "the training rows", table.source
        )
        order = find_column_order(table.expected_columns or 0, expected, table.source)
        x = table.x if order is None else table.x[:, order]
        side[key] = (
            x if key == "unlabelled" else Rows.from_raw(x, find_class_indices(table, classes))
        )
        if key == "unlabelled" and any(table.labels or ()):
            notes.append(f"The labels of {Path(table.source).name} are ignored.")
    origins = corpus.side_origins | {key: read_origins(table) for key, table in tables.items()}
    return replace(corpus, side=corpus.side._replace(**side), side_origins=origins), tuple(notes)


def attach_benchmark_side_tables(
    corpus: Corpus, tables: Mapping[str, Table]
) -> tuple[Corpus, tuple[str, ...]]:
    """Like `attach_side_tables`, but labels match class names loosely, as in class lists."""
    tables, names = dict(tables), NameIndex(corpus.class_names)
    for key in sorted(tables.keys() - {"unlabelled"}):
        labels, path = tables[key].require_cells("label"), Path(tables[key].source)
        class_name_by_label = {
            x: corpus.class_names[names.get_index(x, path)] for x in dict.fromkeys(labels)
        }
        tables[key] = replace(tables[key], labels=[class_name_by_label[label] for label in labels])
    return attach_side_tables(corpus, tables)


def sample_table(batches: Iterator[Table]) -> Table:
    """Sample as many unlabelled rows as a run uses. The rest are validated but not retained."""
    first_batch = next(batches)
    x, ids = sample_rows((b.x, np.array(b.ids, object)) for b in chain([first_batch], batches))
    x = x.astype(choose_dtype(x), copy=False)
    return replace(first_batch, x=x, rows=1 + np.arange(len(x)), ids=ids.tolist())
