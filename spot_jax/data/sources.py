"""Loading of a config's data set, in each of the class splits that `data.splits` selects."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.data.benchmarks import xlsa, xu
from spot_jax.data.benchmarks.glyphs import RENDERERS
from spot_jax.data.class_vectors import read_vectors
from spot_jax.data.custom import read_custom_split
from spot_jax.data.dataset import Corpus, Dataset, Split, assemble_dataset
from spot_jax.data.files import FileResolver
from spot_jax.data.side import TEST_ROW_SOURCES
from spot_jax.data.side_tables import (
    attach_benchmark_side_tables,
    find_side_paths,
    read_side_tables,
)
from spot_jax.data.splits.class_lists import read_class_list, read_saved_split
from spot_jax.data.splits.class_splits import Splitter
from spot_jax.data.splits.groups import Grouping, find_groups, read_groups
from spot_jax.data.table import Table
from spot_jax.data.tables.matfile import has_variable
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import SpotError

_SPLITS_FILE = "att_splits.mat"
_CLASS_FILES = (_SPLITS_FILE, f"split_1/{_SPLITS_FILE}", xu.LABEL_FILENAME)
_CLASS_LIST_SUFFIXES = (".txt", ".json")
_MAX_RANDOM_SPLITS = 1000


@dataclass(frozen=True)
class NamedSplit:
    """One split of a run. Splits share their corpus's rows until `build_dataset` copies them.

    Attributes:
      name: the name of its directory, in a run over several splits.
      reference: the value of `data.splits` that selects only this split.
    """

    name: str
    reference: str | None
    split: Split
    grouping: Grouping

    def build_dataset(self) -> Dataset:
        return assemble_dataset(self.split, self.grouping.get_groups(self.split.training))


class Splits(NamedTuple):
    """The splits that a run covers, and notes on any that it skips."""

    named_splits: list[NamedSplit]
    notes: list[str]


def load_splits(data: FrozenConfigDict, may_download: bool = False) -> Splits:
    """Loads the first `data.num_splits` distinct splits of the resolved `data.*` settings."""
    loader = _SplitLoader(data, may_download)
    distinct: dict[tuple[bytes, ...], NamedSplit] = {}
    repeats = []
    for name, reference, split in loader.iter_splits():
        key = (split.training.tobytes(), split.test.tobytes(), split.corpus.class_vectors.tobytes())
        if key in distinct:
            repeats.append(f"{name} repeats {distinct[key].name}")
            continue
        distinct[key] = NamedSplit(name, reference, loader.add_shared_data(split), loader.grouping)
        if len(distinct) == data.num_splits:
            break
    notes = [f"Skipped: {', '.join(repeats)}."] if repeats else []
    if len(distinct) < data.num_splits and reference != data.splits:
        notes.append(f"{data.splits} gives only {len(distinct)} of {data.num_splits} splits.")
    return Splits(list(distinct.values()), notes)


def load_dataset(data: FrozenConfigDict, may_download: bool = False) -> Dataset:
    """Loads the first split of the resolved `data.*` settings."""
    first_only = FrozenConfigDict(data.to_dict() | {"num_splits": 1})
    return load_splits(first_only, may_download).named_splits[0].build_dataset()


class _SplitLoader:
    """Reads each file lazily, and only once."""

    def __init__(self, data: FrozenConfigDict, may_download: bool) -> None:
        self._data, self._files = data, FileResolver(data, may_download)
        self._is_benchmark = data.format == "xlsa17"

    def iter_splits(self) -> Iterator[tuple[str, str | None, Split]]:
        """Yields the name, the reference and the rows of each split that `data.splits` selects."""
        data, files = self._data, self._files
        if not data.splits:
            if self._is_benchmark:
                raise SpotError(f"data.splits is empty. Name a file, such as {_SPLITS_FILE}.")
            yield "split", data.splits, self._base_split_and_groups[0]
            return
        numbered = re.fullmatch(r"(.+):(\d+)", data.splits)
        name, split_number = (numbered[1], int(numbered[2])) if numbered else (data.splits, None)
        if name.lower() == "random":
            splitter = self._make_splitter(self._load_corpus())
            yield from self._iter_numbered_splits(
                name,
                split_number,
                _MAX_RANDOM_SPLITS,
                lambda n: splitter.split_randomly(n, data.unseen_share),
            )
            return
        if files.resolve_path(name).is_dir():
            name = str(Path(name, _SPLITS_FILE))
        self._require_split_files(name)
        is_mat_file = "*" not in name and name.lower().endswith(".mat")
        if is_mat_file and has_variable(files.resolve_path(name), "Split"):
            yield from self._read_xu_splits(name, split_number)
        elif split_number is not None:
            raise SpotError(
                f"Only Split.mat and 'random' take a number, as in Split.mat:{split_number}. "
                "Otherwise name the one file, as in "
                f"data.splits=split_{split_number}/{_SPLITS_FILE}."
            )
        elif "*" in name:
            for label, match in files.expand_pattern(name).items():
                yield label, match, self._read_split_file(files.resolve_path(match))
        else:
            yield "split", data.splits, self._read_split_file(files.resolve_path(name))

    def add_shared_data(self, split: Split) -> Split:
        """Adds what all splits share: the groups, the side information and the descriptions."""
        corpus = split.corpus.with_files(*self.grouping.paths, *filter(None, [self._names_path]))
        notes = split.notes + self.grouping.notes
        if self._data.format != "tables":  # `read_custom_split` has read those side files.
            corpus, side_notes = attach_benchmark_side_tables(corpus, self._side_tables)
            corpus = corpus.with_files(
                *(Path(table.source) for table in self._side_tables.values())
            )
            notes += side_notes
        if self._data.unlabelled == "none":  # The demo has unlabelled rows by default.
            corpus = replace(corpus, side=corpus.side._replace(unlabelled=None))
        if self._data.unlabelled in TEST_ROW_SOURCES:
            corpus = replace(corpus, unlabelled_from_test=self._data.unlabelled)
        split = replace(split, corpus=corpus, notes=notes)
        if not self._data.descriptions:
            return split
        path = self._files.require_file(self._data.descriptions, "data.descriptions")
        used_classes = np.concatenate(split.get_classes())
        vectors, _ = read_vectors(corpus, used_classes, path, self._names_path)
        return replace(split, corpus=replace(corpus.with_files(path), descriptions=vectors))

    def _replace_class_vectors(self, corpus: Corpus, used_classes: np.ndarray) -> Corpus:
        """Replaces a benchmark's class vectors with those of `data.classes`."""
        path = self._files.require_file(self._data.classes, "data.classes")
        vectors, variable_summary = read_vectors(corpus, used_classes, path, self._names_path)
        contents = (variable_summary,) if variable_summary else ()
        return replace(corpus.with_files(path), class_vectors=vectors, contents=contents)

    @cached_property
    def _side_tables(self) -> dict[str, Table]:
        is_rendered = self._data.format in RENDERERS
        features = (
            self._base_split_and_groups[0].corpus.features
            if is_rendered
            else self._feature_file.features
        )
        return read_side_tables(find_side_paths(self._data, self._files, {}), features.shape[1])

    @cached_property
    def _names_path(self) -> Path | None:
        name = self._data.class_names
        return self._files.require_file(name, "data.class_names") if name else None

    @cached_property
    def grouping(self) -> Grouping:
        data = self._data
        if not self._is_benchmark:
            groups = self._base_split_and_groups[1]
            return Grouping() if groups is None else Grouping(groups.take)
        if data.groups.lower() in ("", "none"):
            return Grouping()
        if data.groups.lower() == "auto":
            return find_groups(
                self._files.directory, self._feature_file, data.group_pattern, data.section
            )
        path = self._files.require_file(data.groups, "data.groups")
        return read_groups(path, self._feature_file, data.group_pattern, data.section)

    @cached_property
    def _base_split_and_groups(self) -> tuple[Split, np.ndarray | None]:
        """The split and the groups that a rendered data set, or the user's tables, define."""
        if self._data.format in RENDERERS:
            return RENDERERS[self._data.format](), None
        return read_custom_split(self._data, self._files)

    @cached_property
    def _feature_file(self) -> xlsa.FeatureFile:
        self._files.ensure_available(self._data.features)
        return xlsa.FeatureFile(self._files.resolve_path(self._data.features))

    def _require_split_files(self, name: str) -> None:
        """Reports all missing files at once, before the features are read."""
        file = Path(name.lower())
        if not self._is_benchmark and file.suffix not in _CLASS_LIST_SUFFIXES:
            raise SpotError("This config's data.splits can be 'random', a .txt or a .json file.")
        if not (file.suffix in _CLASS_LIST_SUFFIXES or file.name == "split.mat"):
            self._files.ensure_available(self._data.features, name)
        elif "*" not in name or not self._files.expand_pattern(name):
            self._files.require_file(name, "data.splits")

    def _read_split_file(self, path: Path) -> Split:
        if path.suffix.lower() not in _CLASS_LIST_SUFFIXES:
            split = xlsa.read_split(self._feature_file, path)
            if not self._data.classes:
                return split
            corpus = self._replace_class_vectors(split.corpus, np.concatenate(split.get_classes()))
            return replace(split, corpus=corpus)
        is_saved = path.suffix.lower() == ".json"
        class_list = (
            read_saved_split(path) if is_saved else read_class_list(path, self._data.section)
        )
        return self._make_splitter(self._load_corpus().with_files(path)).split_by_names(
            class_list, path
        )

    def _read_xu_splits(
        self, name: str, split_number: int | None
    ) -> Iterator[tuple[str, str, Split]]:
        path, section = self._files.resolve_path(name), self._data.section
        label_file = xu.LabelFile(
            self._files.require_file(path.with_name(xu.LABEL_FILENAME), path.name), section
        )
        corpus = (
            self._load_corpus()
            if self._data.get("classes")
            else label_file.build_corpus(self._feature_file)
        )
        splitter = self._make_splitter(corpus.with_files(label_file.path, path))
        class_splits = xu.read_class_splits(path, section, label_file, corpus)
        return self._iter_numbered_splits(
            name,
            split_number,
            len(class_splits),
            lambda n: splitter.split_by_indices(*class_splits[n - 1], f"{path}:{n}"),
        )

    def _iter_numbered_splits(
        self,
        name: str,
        split_number: int | None,
        split_count: int,
        make_split: Callable[[int], Split],
    ) -> Iterator[tuple[str, str, Split]]:
        if split_number is not None and not 1 <= split_number <= split_count:
            raise SpotError(
                f"{name} has splits 1 to {split_count}, so there is no {name}:{split_number}."
            )
        for number in range(1, split_count + 1) if split_number is None else [split_number]:
            reference = f"{name}:{number}" if split_number is None else self._data.splits
            yield f"split_{number}", reference, make_split(number)

    def _make_splitter(self, corpus: Corpus) -> Splitter:
        notes = self._base_split_and_groups[0].notes if self._data.format == "tables" else ()
        return Splitter(corpus, self.grouping, self._data.split_seed, notes)

    def _load_corpus(self) -> Corpus:
        """Loads the rows and classes, for a split file that has no class vectors."""
        if not self._is_benchmark:
            base_split = self._base_split_and_groups[0]
            if self._data.format == "tables" and base_split.test.size:
                raise SpotError("data.splits draws its own test rows, so it takes no data.test.")
            return base_split.corpus
        feature_file, files = self._feature_file, self._files
        default_path = next(
            (files.resolve_path(n) for n in _CLASS_FILES if files.resolve_path(n).is_file()), None
        )
        path = (
            files.require_file(self._data.classes, "data.classes")
            if self._data.classes
            else default_path
        )
        if path and path.suffix.lower() == ".mat" and not split_reference(path)[1]:
            if has_variable(path, "VideoLabel"):
                return xu.LabelFile(path, self._data.section).build_corpus(feature_file)
            if path == default_path or has_variable(path, "att"):
                return xlsa.read_classes(feature_file, path)
        if not default_path:
            raise SpotError(
                f"{files.directory} has none of {', '.join(_CLASS_FILES)}. Set data.classes to "
                "such a file, which maps each label to a class."
            )
        if has_variable(default_path, "VideoLabel"):
            corpus = xu.LabelFile(default_path, self._data.section).build_corpus(feature_file)
        else:
            corpus = xlsa.read_classes(feature_file, default_path)
        return self._replace_class_vectors(corpus, np.unique(corpus.labels))
