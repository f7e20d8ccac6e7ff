"""The `.mat` layout of Xian et al.'s benchmarks ("xlsa17"), which the video features share."""

from pathlib import Path

import numpy as np

from spot_jax.data.dataset import Corpus, Split
from spot_jax.data.hashes import describe_file
from spot_jax.data.tables.arrays import describe_variables
from spot_jax.data.tables.matfile import MatFile

# train_loc and val_loc are never read: in most published copies they contain test rows.
_ROW_INDEX_KEYS = ("trainval_loc", "test_seen_loc", "test_unseen_loc")
CLASS_NAMES_KEY, ROW_NAMES_KEY = "allclasses_names", "image_files"


class FeatureFile(MatFile):
    """A features file (`res101.mat`), read and hashed once for all the splits that use it."""

    def __init__(self, path: Path):
        super().__init__(path, ("features", "labels"), (ROW_NAMES_KEY,))
        features, self.labels = self.get_numbers("features", 2), self.get_numbers("labels", 1)
        del self.variables["features"]  # Published as doubles, which would stay in memory.
        row_count = len(self.labels)
        if row_count not in features.shape:
            raise self.make_error(
                f"there are {row_count} labels, but 'features' has shape {features.shape}"
            )
        by_row = features.T if features.shape[1] == row_count else features
        self.features = self.cast_finite("features", by_row, "row")
        self.record = describe_file(path)

    def build_corpus(
        self, file: MatFile, key: str, vectors: np.ndarray, names: list[str], used_rows: np.ndarray
    ) -> Corpus:
        """Joins the rows with the classes of `file`. Only classes in `used_rows` need vectors."""
        labels = self.get_indices("labels", len(names), f"the classes of {file.path.name}")
        is_used = np.isin(np.arange(len(names)), labels[used_rows])
        vectors = file.cast_finite(key, np.where(is_used[:, None], vectors, 0), "class")
        files, shapes = (self.record, describe_file(file.path)), file.read_shapes()
        variable_summary = (
            (f"{file.path.name}: {describe_variables(shapes, key)}",) if key in shapes else ()
        )
        return Corpus(self.features, labels, vectors, names, files, contents=variable_summary)


def read_classes(feature_file: FeatureFile, path: Path) -> Corpus:
    """Joins the rows with a splits file's class vectors and names, and ignores its split."""
    file = MatFile(path, ("att",), (CLASS_NAMES_KEY,))
    return _read_corpus(feature_file, file, np.arange(len(feature_file.labels)))


def read_split(feature_file: FeatureFile, path: Path) -> Split:
    """Reads a splits file, and checks that its training and test sets are consistent."""
    splits_file = MatFile(path, ("att", *_ROW_INDEX_KEYS), (CLASS_NAMES_KEY,))
    training, test_seen, test_unseen = (
        np.unique(
            splits_file.get_indices(
                key, len(feature_file.labels), f"the rows of {feature_file.path.name}"
            )
        )
        for key in _ROW_INDEX_KEYS
    )
    test = np.concatenate([test_seen, test_unseen])
    corpus = _read_corpus(feature_file, splits_file, np.concatenate([training, test]))
    labels, names = corpus.labels, corpus.class_names

    if (leaked := np.intersect1d(training, test)).size:
        raise splits_file.make_error(
            f"{leaked.size} training rows (trainval_loc) are also test rows, first row "
            f"{leaked[0] + 1}"
        )
    for classes, problem in (
        (
            np.intersect1d(labels[test_unseen], labels[training]),
            "is both seen (trainval_loc) and unseen (test_unseen_loc)",
        ),
        (
            np.setdiff1d(labels[test_seen], labels[training]),
            "has rows in test_seen_loc but none in trainval_loc",
        ),
    ):
        if classes.size:
            raise splits_file.make_error(
                f"class '{names[classes[0]]}' {problem} ({classes.size} in all)"
            )
    return Split(corpus, training, test)


def _read_corpus(feature_file: FeatureFile, file: MatFile, used_rows: np.ndarray) -> Corpus:
    vectors, names = read_class_vectors_and_names(file, feature_file.labels.max())
    class_names = [name or str(n) for n, name in enumerate(names or [""] * len(vectors), 1)]
    return feature_file.build_corpus(file, "att", vectors, class_names, used_rows)


def read_class_vectors_and_names(file: MatFile, max_label: float) -> tuple[np.ndarray, list[str]]:
    """Returns the class vectors [C, A], and the class names if the file has any.

    Only the names can show that the table has one row per class: some classes may have no rows,
    so the labels do not determine C.
    """
    table, names = file.get_numbers("att", 2), file.get_strings(CLASS_NAMES_KEY, "class")
    row_count, column_count = table.shape
    if names and len(names) not in table.shape:
        raise file.make_error(
            f"there are {len(names)} class names, but 'att' has shape {table.shape}"
        )
    if not names and max_label == row_count != column_count:
        raise file.make_error(
            f"'att' has shape {table.shape} and the labels end at {row_count}, so its classes "
            "could be its rows or its columns. Store one column per class, or add "
            f"'{CLASS_NAMES_KEY}'"
        )
    return table if len(names) == row_count != column_count else table.T, names
