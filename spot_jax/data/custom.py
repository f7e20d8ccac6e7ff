"""User-supplied data sets, built from tables in files or in memory."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.data.class_vectors import assign_class_names, resolve_integer_labels
from spot_jax.data.dataset import Corpus, Dataset, Split, assemble_dataset
from spot_jax.data.files import FileResolver
from spot_jax.data.names import find_names, normalize_name, parse_integers, summarize_names
from spot_jax.data.origins import read_origins
from spot_jax.data.side import SOURCES
from spot_jax.data.side_tables import attach_side_tables, find_side_paths, read_side_tables
from spot_jax.data.splits.class_lists import read_labels
from spot_jax.data.table import SUFFIXES, Table, find_class_indices, read_class_table, read_table
from spot_jax.data.tables.columns import ExpectedColumns, KeyColumns, find_column_order
from spot_jax.data.tables.encoder_record import IMAGE_DIRECTORY_KEY, check_same_encoder
from spot_jax.data.tables.summaries import check_columns
from spot_jax.data.tables.text import WORKBOOK_SUFFIXES, split_reference
from spot_jax.errors import SpotError

_CLASS_NAMES_FILE = "classes.txt"  # The file name in AwA and CUB.
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)


def dataset_from_tables(
    training: Table,
    classes: Table,
    test: Table | None = None,
    *,
    unlabelled: Table | None = None,
    candidates: Table | None = None,
    examples: Table | None = None,
) -> Dataset:
    """Builds a `Dataset` from labelled rows and one vector per class, with seen classes first."""
    side_tables = zip(SOURCES, (unlabelled, candidates, examples), strict=True)
    side = {key: table for key, table in side_tables if table is not None}
    return assemble_dataset(*_build_split(training, classes, test, side))


def read_custom_split(
    data: FrozenConfigDict, files: FileResolver
) -> tuple[Split, np.ndarray | None]:
    """Reads the tables named by `data`, and returns their split and the training rows' groups."""
    names = {key: data[key] or _find_default_file(files, key) for key in ("features", "classes")}
    if missing := [key for key, name in names.items() if not name]:
        problem = (
            f"has no table {missing[0]}.*" if files.directory.is_dir() else "is not a directory"
        )
        raise SpotError(
            f"{files.directory} {problem}. "
            "Set data.features to a table of labelled rows and data.classes to a table with a "
            "vector per class, or data.dir to the directory that spot extract wrote."
        )
    if test_name := data.test or (not data.features and _find_default_file(files, "test")):
        names["test"] = test_name
    elif data.test_labels:
        raise SpotError("data.test_labels labels the rows of data.test, which is unset.")
    names |= {key: data[key] for key in ("labels", "test_labels") if data[key]}
    paths = {key: files.require_file(name, f"data.{key}") for key, name in names.items()}

    keys = KeyColumns(
        data.label_column, data.id_column, data.group_column, data.ignore_column or ""
    )
    required_columns = [role for role in ("id", "group") if getattr(keys, role) not in ("", role)]
    classes = read_class_table(paths["classes"], None, keys.id, keys.ignore)
    tables = [
        _read_labelled_table(paths["features"], paths.get("labels"), None, keys, required_columns)
    ]
    if test_name:
        expected = tables[0].expected_columns
        tables.append(
            _read_labelled_table(paths["test"], paths.get("test_labels"), expected, keys, [])
        )
    notes, names_path = [], split_reference(paths["classes"])[0].with_name(_CLASS_NAMES_FILE)
    name = paths["classes"].name
    if classes.labels and not classes.columns and paths["classes"].suffix.lower() in _TEXT_SUFFIXES:
        notes += [f"{name} has no header, so its first row is the class '{classes.labels[0]}'."]
    if data.class_names and (not classes.labels or parse_integers(classes.labels)):
        classes = assign_class_names(
            classes, files.require_file(data.class_names, "data.class_names")
        )
    elif (
        not (classes.labels or parse_integers(tables[0].require_cells("label")))
        and names_path.is_file()
    ):
        classes, paths["names"] = assign_class_names(classes, names_path), names_path
        notes += [f"{_CLASS_NAMES_FILE} names the rows of {name}."]
    default_names = {
        key: _find_default_file(files, key) for key in SOURCES if not (data.features or data[key])
    }
    paths |= (side_files := find_side_paths(data, files, default_names))
    side = read_side_tables(side_files, tables[0].expected_columns, keys)
    labelled_keys = [key for key in side if key != "unlabelled"]
    tables, classes = resolve_integer_labels(
        tables + [side[key] for key in labelled_keys], classes, data.first_label
    )
    side |= {key: tables.pop() for key in reversed(labelled_keys)}
    test = tables[1] if test_name else None
    split, groups = _build_split(
        tables[0], classes, test, side, (data.keep_column or "").split(",")
    )
    corpus = split.corpus.with_files(*paths.values())
    if data.first_label is not None:  # The same files then yield different labels.
        file, *other_files = corpus.files
        read_as = f"{file.get('read_as', '')} with labels from {data.first_label}".strip()
        corpus = replace(corpus, files=(file | {"read_as": read_as}, *other_files))
    return replace(split, corpus=corpus, notes=(*notes, *split.notes)), groups


def _read_labelled_table(
    path: Path,
    labels_path: Path | None,
    expected: ExpectedColumns,
    keys: KeyColumns,
    required_columns: list[str],
) -> Table:
    if not labels_path:
        return read_table(path, expected, keys, ["label", *required_columns])
    table = read_table(path, expected, keys, required_columns)
    labels = read_labels(labels_path, keys.label)
    if table.labels is not None:
        raise SpotError(f"{path} has labels, and so has {labels_path}. Give only one of them.")
    if len(labels) != len(table.x):
        raise SpotError(
            f"{labels_path} has {len(labels)} labels, but {path} has {len(table.x)} rows of "
            f"{table.x.shape[1]} columns. Give one label a line for each row, without a header."
        )
    return replace(table, labels=labels)


def _find_default_file(files: FileResolver, stem: str) -> str:
    names = [
        path.name for suffix in SUFFIXES if (path := files.resolve_path(stem + suffix)).is_file()
    ]
    if len(names) > 1 and _CLASS_NAMES_FILE in names:  # It names the rows of the other file.
        names.remove(_CLASS_NAMES_FILE)
    if len(names) > 1:
        raise SpotError(
            f"{files.directory} has {summarize_names(names)}. Choose one with data.{stem}."
        )
    return names[0] if names else ""


def _build_split(
    training: Table,
    classes: Table,
    test: Table | None,
    side: dict[str, Table],
    kept_columns: Collection[str] = (),
) -> tuple[Split, np.ndarray | None]:
    tables = [training] if test is None else [training, test]
    if test is not None:
        find_column_order(test.x.shape[1], training.x.shape[1], test.source)
        check_same_encoder(training.encoder, test.encoder, training.source, test.source)
    labels = np.concatenate([find_class_indices(table, classes) for table in tables])
    encoders = {"features": training.encoder, "classes": classes.encoder}
    corpus = Corpus(
        training.x if test is None else np.concatenate([training.x, test.x]),
        labels,
        classes.x,
        classes.require_cells("label"),
        files=(),
        origins=np.concatenate([read_origins(table) for table in tables]),
        feature_columns=training.columns,
        vector_columns=classes.columns,
        encoders={
            role: {key: x for key, x in record.items() if key != IMAGE_DIRECTORY_KEY}
            for role, record in encoders.items()
            if record
        },
        contents=tuple(table.contents for table in (*tables, classes) if table.contents),
    )
    training_rows, test_rows = np.split(np.arange(len(labels)), [len(training.x)])
    unseen = np.setdiff1d(np.arange(len(classes.x)), labels[training_rows])
    groups = None
    if training.groups is not None:
        groups = np.unique(
            list(map(normalize_name, training.require_cells("group"))), return_inverse=True
        )[1]
    notes = (
        training.notes
        + classes.notes
        + check_columns(training, labels[training_rows], kept_columns)
    )
    notes += check_columns(classes, None, kept_columns) if classes.columns else ()
    if test and (count := np.sum(find_names(test.groups or (), training.groups or ()) >= 0)):
        notes += (f"{count} test rows share a group with a training row, which inflates scores.",)
    corpus, side_notes = attach_side_tables(corpus, side)
    return Split(corpus, training_rows, test_rows, notes + side_notes, unseen=unseen), groups
