"""The zero-shot data set, which separates the test rows from the training task."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spot_jax.core.device_arrays import take_aligned
from spot_jax.core.types import Array, Rows, Task
from spot_jax.data.hashes import describe_file
from spot_jax.data.names import summarize_names
from spot_jax.data.offsets import compute_column_offset, subtract_offset
from spot_jax.data.origins import create_origins, number_origins
from spot_jax.data.outliers import check_outliers
from spot_jax.data.side import SideInformation, restrict_to_split, sample_rows
from spot_jax.data.splits.duplicates import (
    find_duplicates,
    find_first_occurrences,
    merge_duplicate_groups,
)
from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.errors import SpotError

# A rare class has at most this many rows, and the median class at least this many times as many.
_RARE_CLASS_LIMIT = 5


@dataclass(frozen=True)
class Corpus:
    """All rows [N, d] with their labels [N], and all classes, before any split."""

    features: np.ndarray
    labels: np.ndarray
    class_vectors: np.ndarray
    class_names: list[str]
    files: tuple[dict[str, Any], ...]
    descriptions: np.ndarray | None = None
    origins: np.ndarray | None = None  # Of each row, as `data/origins.py` makes them.
    feature_columns: tuple[str, ...] | None = None
    vector_columns: tuple[str, ...] | None = None
    encoders: dict[str, EncoderRecord] = field(default_factory=dict)
    contents: tuple[str, ...] = ()
    side: SideInformation = field(default_factory=SideInformation)  # With the corpus's labels.
    side_origins: dict[str, np.ndarray] = field(default_factory=dict)  # By source.
    unlabelled_from_test: str = ""

    @property
    def is_user_table(self) -> bool:
        """Whether the rows are user-supplied. Benchmarks and the demo have no row ids."""
        return self.origins is not None

    def get_origins(self, indices: np.ndarray) -> np.ndarray:
        """A row without an id has its 1-based number in the features file."""
        return number_origins(indices) if self.origins is None else self.origins[indices]

    def with_files(self, *paths: Path) -> Corpus:
        """Returns a copy whose `files` also describe `paths`."""
        added = (file for file in map(describe_file, paths) if file not in self.files)
        return replace(self, files=(*self.files, *added))


@dataclass(frozen=True)
class Split:
    """The indices of a corpus's training and test rows.

    Attributes:
      notes: notes on the split, for the results.
      record: the split as it is saved with the run, unless a file already lists its rows.
      unseen: the unseen classes, where they need not have test rows.
    """

    corpus: Corpus
    training: np.ndarray
    test: np.ndarray
    notes: tuple[str, ...] = ()
    record: dict[str, Any] | None = None
    unseen: np.ndarray | None = None

    def get_classes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the seen and of the unseen classes."""
        seen = np.unique(self.corpus.labels[self.training])
        if self.unseen is not None:
            return seen, self.unseen
        return seen, np.setdiff1d(self.corpus.labels[self.test], seen)


@dataclass(frozen=True)
class Dataset:
    """The task to train on, and the test rows that only the final scoring reads.

    Attributes:
      task: training rows and class vectors, with the seen classes first.
      test: the scored rows, of seen and unseen classes. User-supplied data may have none.
      class_names: in the order of `task.class_vectors`.
      files: the name, SHA-256 and size of each source file.
      notes, record: as in `Split`.
      test_ids: the ids of all test rows, scored or not.
      feature_columns, vector_columns: the names of the columns, where their files have any.
      encoders: under "features" and "classes", the encoder records that `spot extract` wrote.
      contents: for each file with several variables, their names and the one that was read.
      side: unlabelled rows, external candidates and examples, if the user supplied any.
      column_offset: [d], float64, already subtracted from the training, test and side rows.
      raw_test: all test rows with their original values, or None if `test` is exactly that.
      seen_example_count: how many of the last training rows were given as examples.
      test_origins: of the scored rows.
      side_origins: of the unlabelled rows that a run uses, and then of the candidates and the
        examples of unseen classes.
    """

    task: Task
    test: Rows
    class_names: tuple[str, ...]
    files: tuple[dict[str, Any], ...]
    notes: tuple[str, ...] = ()
    record: dict[str, Any] | None = None
    test_ids: tuple[str, ...] = ()
    feature_columns: tuple[str, ...] | None = None
    vector_columns: tuple[str, ...] | None = None
    encoders: dict[str, EncoderRecord] = field(default_factory=dict)
    contents: tuple[str, ...] = ()
    side: SideInformation = field(default_factory=SideInformation)
    column_offset: np.ndarray | None = None
    raw_test: Rows | None = None
    seen_example_count: int = 0
    test_origins: np.ndarray = field(default_factory=partial(create_origins, ()))
    side_origins: np.ndarray = field(default_factory=partial(create_origins, ()))

    def sample_side(self) -> Dataset:
        """Returns a copy with at most `MAX_UNLABELLED_ROWS` unlabelled rows."""
        return replace(self, side=self.side.subsample_unlabelled())

    def restore_offset(self, x: Array) -> np.ndarray:
        """Adds `column_offset` back to rows [N, d], which gives the values in the source files."""
        return np.asarray(x if self.column_offset is None else x + self.column_offset)

    def compute_digests(self) -> dict[str, str]:
        """Hashes what the files do not determine, such as a random split, groups and columns."""
        groups = None if self.task.groups is None else self.task.groups.tolist()
        columns = None
        if self.feature_columns:  # Another data.label_column gives other labels, too.
            columns = [self.feature_columns, self.vector_columns, self.task.rows.y.tolist()]
        read_options = [file["read_as"] for file in self.files if "read_as" in file] or None
        contents = {
            "split": self.record,
            "groups": groups,
            "columns": columns,
            "read_as": read_options,
            "column_offset": None if self.column_offset is None else self.column_offset.tolist(),
            "seen_examples": self.seen_example_count or None,
        }
        return {
            name: hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
            for name, content in contents.items()
            if content is not None
        } | self.side.compute_digests()

    def build_summary(self) -> dict[str, Any]:
        """Returns the counts, widths and source files that the results record."""
        groups = self.task.groups
        return {
            "training_rows": len(self.task.rows.y),
            "test_rows": len(self.test.y),
            "feature_width": self.test.x.shape[1],
            "class_vector_width": self.task.class_vectors.shape[1],
            "training_groups": None if groups is None else len(np.unique(groups)),
            "seen_classes": list(self.class_names[: self.task.num_seen]),
            "unseen_classes": list(self.class_names[self.task.num_seen :]),
            "files": list(self.files),
        }

    def check(self) -> list[str]:
        """Raises `SpotError` on constant data, and returns warnings on what limits the scores."""
        task = self.task
        for values, problem in (
            (task.rows.x, "training rows have the same features"),
            (task.class_vectors[: task.num_seen], "seen classes have the same class vector"),
        ):
            if (values == values[:1]).all():
                raise SpotError(f"All {problem}, so there is nothing to learn from.")
        names_by_vector = defaultdict(list)
        for name, vector in zip(self.class_names, task.class_vectors, strict=True):
            names_by_vector[tuple(vector.tolist())].append(name)
        warnings = [
            f"these classes have {'the same' if any(vector) else 'a zero'} class vector: "
            + ", ".join(names)
            for vector, names in names_by_vector.items()
            if len(names) > 1 or not any(vector)
        ]
        if task.num_unseen == 1:
            warnings.append("there is one unseen class, so ZSL is always 100")
        return warnings


def renumber_labels(labels: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Returns [N], the index in `order` of each of `labels` [N]."""
    new_indices = np.full(order.max() + 1, -1)
    new_indices[order] = np.arange(len(order))
    return new_indices[labels]


def _mark_rare_classes_unseen(
    split: Split, groups: np.ndarray | None
) -> tuple[Split, np.ndarray | None]:
    """Makes rare classes unseen, with their rows as examples that supplement generated rows."""
    corpus, unseen = split.corpus, split.get_classes()[1]
    classes, sizes = np.unique(labels := corpus.labels[split.training], return_counts=True)
    rare = classes[sizes <= min(_RARE_CLASS_LIMIT, np.median(sizes) / _RARE_CLASS_LIMIT)]
    if not len(rare):
        return split, groups
    is_rare = np.isin(labels, rare)
    parts = [(corpus.features[split.training[is_rare]], labels[is_rare])]
    parts += [corpus.side.examples.unpadded()] if corpus.side.examples else []
    examples = Rows.from_raw(np.vstack([x for x, _ in parts]), np.hstack([y for _, y in parts]))
    provided_origins = corpus.side_origins.get("examples", create_origins(()))
    origins = {"examples": np.append(corpus.get_origins(split.training[is_rare]), provided_origins)}
    side, side_origins = corpus.side._replace(examples=examples), corpus.side_origins | origins
    names = summarize_names([corpus.class_names[label] for label in rare])
    note = (
        "These classes have very few rows, so they count as unseen, with their rows as examples: "
        f"{names}."
    )
    return replace(
        split,
        corpus=replace(corpus, side=side, side_origins=side_origins),
        training=split.training[~is_rare],
        unseen=np.union1d(unseen, rare),
        notes=(*split.notes, note),
    ), None if groups is None else groups[~is_rare]


def _merge_seen_examples(
    split: Split, groups: np.ndarray | None
) -> tuple[Rows, np.ndarray | None, SideInformation]:
    """Appends the examples of seen classes to the training rows, each as a separate group.

    Returns:
      The raw training rows with the corpus's labels, their groups, and the other side information.
    """
    corpus, side = split.corpus, split.corpus.side
    x, y = take_aligned(corpus.features, split.training), corpus.labels[split.training]
    if side.examples is None or not (is_seen := np.isin(side.examples.y, y)).any():
        return Rows.from_raw(x, y), groups, side
    example_x, example_y = side.examples.unpadded()
    rows = Rows.from_raw(np.vstack([x, example_x[is_seen]]), np.append(y, example_y[is_seen]))
    if groups is not None:
        groups = np.append(groups, groups.max() + 1 + np.arange(is_seen.sum()))
    unseen_examples = (
        None if is_seen.all() else Rows.from_raw(example_x[~is_seen], example_y[~is_seen])
    )
    return rows, groups, side._replace(examples=unseen_examples)


def _find_leaked_test_rows(
    test: Rows, sources: dict[str, Array], is_user_table: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns a mask [N] of the test rows to exclude from the scores, and notes with counts.

    A benchmark's test rows are all scored, so that its scores compare with published ones.

    Args:
      sources: the features of the labelled rows that training reads, by their name in a note.
    """
    is_leaked, notes = np.zeros(len(test.y), bool), []
    consequence = (
        "so they are excluded from the scores"
        if is_user_table
        else "which inflates the scores: a benchmark's test rows are all scored"
    )
    for name, x in sources.items():
        is_duplicate = find_duplicates(np.asarray(test.x), np.asarray(x))
        if count := np.count_nonzero(is_duplicate & ~is_leaked):
            notes.append(f"{count:,} of {len(test.y):,} test rows duplicate {name}, {consequence}.")
        is_leaked |= is_duplicate
    return is_leaked & is_user_table, tuple(notes)


def _list_side_origins(split: Split) -> np.ndarray:
    """`Dataset.side_origins`."""
    corpus, unseen, parts = split.corpus, split.get_classes()[1], [create_origins(())]
    if from_test := corpus.unlabelled_from_test:
        is_unlabelled = np.isin(corpus.labels[split.test], unseen) | (from_test == "test")
        parts += sample_rows([(corpus.get_origins(split.test[is_unlabelled]),)])
    elif (x := corpus.side.unlabelled) is not None:
        origins = corpus.side_origins.get("unlabelled")
        parts += sample_rows([(number_origins(np.arange(len(x))) if origins is None else origins,)])
    for name in ("candidates", "examples"):
        if rows := getattr(corpus.side, name):
            parts.append(corpus.side_origins[name][np.isin(rows.y, unseen)])
    return np.concatenate(parts)


def assemble_dataset(split: Split, groups: np.ndarray | None = None) -> Dataset:
    """Builds the `Dataset` of `split`.

    Classes with training rows are seen, those with only test rows unseen, and the rest dropped.

    Args:
      groups: a group id per training row. Duplicates of a row join its group.

    Raises:
      SpotError: if user-supplied training rows have outliers that would distort standardisation.
    """
    provided_examples = split.corpus.side.examples
    if split.unseen is not None:
        split, groups = _mark_rare_classes_unseen(split, groups)
    corpus, order = split.corpus, np.concatenate(split.get_classes())
    raw_training, groups, side = _merge_seen_examples(split, groups)
    raw_test = Rows.from_raw(
        take_aligned(corpus.features, split.test), renumber_labels(corpus.labels[split.test], order)
    )
    offset, table_row_count = compute_column_offset(np.asarray(raw_training.x)), len(split.training)
    x = subtract_offset(np.asarray(raw_training.x), offset)
    y = renumber_labels(np.asarray(raw_training.y), order).astype(np.int32)
    test = raw_test.replace(x=subtract_offset(np.asarray(raw_test.x), offset))

    def get_row_name(index: int) -> str:
        if index < table_row_count:
            return f"training row {corpus.get_origins(split.training[[index]])['id'][0]}"
        assert provided_examples is not None
        indices = np.flatnonzero(np.isin(provided_examples.y, split.get_classes()[0]))
        return f"example {indices[index - table_row_count] + 1}"

    if corpus.is_user_table:
        check_outliers(x, y, get_row_name)
    vectors, num_seen = corpus.class_vectors[order].astype(np.float32), int(y.max()) + 1
    descriptions = None if corpus.descriptions is None else corpus.descriptions[order]
    first_indices, notes = find_first_occurrences(x, y), split.notes
    if duplicate_count := np.count_nonzero(first_indices != np.arange(len(first_indices))):
        notes += (
            f"{duplicate_count:,} of {len(first_indices):,} training rows are copies of others. "
            "Copies stay on one side of every drawn split and of validation.",
        )
    side, side_notes = restrict_to_split(
        side.subtract_offset(offset),
        corpus.unlabelled_from_test,
        test,
        order,
        num_seen,
        corpus.class_names,
    )
    sources: dict[str, Array] = (
        {"training rows": x} if corpus.is_user_table else {"examples": x[table_row_count:]}
    )
    if side.examples:
        sources["examples of unseen classes"] = side.examples.x
    if side.candidates:
        sources["candidates"] = side.candidates.x
    is_leaked, leak_notes = _find_leaked_test_rows(test, sources, corpus.is_user_table)
    test_origins = corpus.get_origins(split.test)
    if is_leaked.any():
        test = Rows.from_raw(test.x[~is_leaked], test.y[~is_leaked])
    return Dataset(
        Task(
            Rows.from_raw(x, y),
            vectors,
            num_seen,
            descriptions,
            merge_duplicate_groups(groups, first_indices),
        ),
        test,
        tuple(corpus.class_names[index] for index in order),
        corpus.files,
        notes + side_notes + leak_notes,
        split.record,
        tuple(test_origins["id"]),
        corpus.feature_columns,
        corpus.vector_columns,
        corpus.encoders,
        corpus.contents,
        side,
        column_offset=offset,
        raw_test=raw_test if offset is not None or is_leaked.any() else None,
        seen_example_count=len(y) - table_row_count,
        test_origins=test_origins[~is_leaked],
        side_origins=_list_side_origins(split),
    )
