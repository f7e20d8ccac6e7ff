"""Groups of rows with a common source, such as the clips of one video."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from spot_jax.core.linear import normalize_rows
from spot_jax.data.benchmarks import xu
from spot_jax.data.benchmarks.xlsa import ROW_NAMES_KEY, FeatureFile
from spot_jax.data.tables.text import read_text
from spot_jax.errors import SpotError

_WINDOW_SIZE = 12  # Longer than UCF101's groups, so that every window has a true boundary.
_MIN_WINDOW_COUNT = 4


@dataclass(frozen=True)
class Grouping:
    """The groups of a corpus's rows.

    Attributes:
      get_groups: maps row indices [N] to group ids [N], or to None if there are no groups.
      paths: the files that the groups were read from.
      notes: notes on the groups, for the results.
    """

    get_groups: Callable[[np.ndarray], np.ndarray | None] = lambda _: None
    paths: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def read_groups(
    path: Path, feature_file: FeatureFile, pattern: str | None, section: str
) -> Grouping:
    """Reads groups from the row names in the features file, in `Label.mat` or in a text file."""
    if path == feature_file.path:
        feature_file.require_variables(ROW_NAMES_KEY)
        return _group_by_name(
            feature_file.get_strings(ROW_NAMES_KEY, "row"), path, feature_file, pattern
        )
    if path.suffix.lower() == ".mat":
        return _group_by_name(
            xu.LabelFile(path, section).read_clip_names(feature_file), path, feature_file, pattern
        )
    lines = (line.strip() for line in read_text(path).splitlines())
    return _group_by_name(list(filter(None, lines)), path, feature_file, pattern)


def find_groups(
    directory: Path, feature_file: FeatureFile, pattern: str | None, section: str
) -> Grouping:
    """Reads groups from the first file whose names match the rows, or else infers them."""
    paths = [feature_file.path] if ROW_NAMES_KEY in feature_file.variables else []
    paths += [path for path in [directory / xu.LABEL_FILENAME] if path.is_file()]
    notes = []
    for path in paths:
        try:
            return read_groups(path, feature_file, pattern, section)
        except SpotError as error:
            notes.append(f"Not used for groups: {str(error).replace(str(path), path.name)}")
    notes.append(
        "Groups were guessed from the order of the rows, so validation may be a little "
        f"optimistic. For exact ones, put Xu's {xu.LABEL_FILENAME} in data.dir or set data.groups."
    )
    return Grouping(
        partial(_infer_groups, feature_file.features, feature_file.labels), notes=tuple(notes)
    )


def _group_by_name(
    names: list[str], path: Path, feature_file: FeatureFile, pattern: str | None
) -> Grouping:
    if len(names) != len(feature_file.labels):
        raise SpotError(
            f"{path} has {len(names)} names, but {feature_file.path.name} has "
            f"{len(feature_file.labels)} rows."
        )
    matches = [re.search(pattern, name, re.IGNORECASE) for name in names] if pattern else []
    if any(matches):
        if not all(matches):
            row = matches.index(None)
            raise SpotError(
                f"{path}: name {row + 1}, '{names[row]}', does not match data.group_pattern "
                f"({pattern}), as others do."
            )
        names = [match[0] for match in matches if match]
    elif len(set(names)) == len(names):
        raise SpotError(
            f"{path}: no two rows have the same name, and data.group_pattern "
            f"({pattern or 'unset'}) finds no group in names such as '{names[0]}'."
        )
    groups = np.unique([name.casefold() for name in names], return_inverse=True)[1]
    return Grouping(groups.take, () if path == feature_file.path else (path,))


def _infer_groups(features: np.ndarray, labels: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Groups consecutive rows of a class, with boundaries where neighbours are least similar.

    Features are extracted in file name order, in which a video's clips are adjacent. In any other
    order, the groups are no better than random ones. Only the rows at `row_indices` are read.
    """
    groups = np.empty(len(row_indices), int)
    for label in np.unique(labels[row_indices]):
        members = np.flatnonzero(labels[row_indices] == label)
        x = normalize_rows(features[row_indices[members]])
        similarities = (x[1:] * x[:-1]).sum(axis=1)
        windows = np.array_split(
            np.arange(len(similarities)), max(len(similarities) // _WINDOW_SIZE, _MIN_WINDOW_COUNT)
        )
        starts = np.array(
            [0] + [window[similarities[window].argmin()] + 1 for window in windows if window.size]
        )
        groups[members] = np.repeat(members[starts], np.diff(starts, append=len(members)))
    return groups
