"""Side information: data on the unseen classes other than their class vectors."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from spot_jax.core.types import Rows
from spot_jax.data.names import summarize_names
from spot_jax.data.offsets import subtract_offset
from spot_jax.errors import SpotError

TEST_ROW_SOURCES = ("test", "test_unseen")
SOURCES = ("unlabelled", "candidates", "examples")
MAX_UNLABELLED_ROWS = 2**15


class SideInformation(NamedTuple):
    """Rows in the units of the training rows. Labels are class indices, seen classes first.

    Attributes:
      unlabelled: [N, d], of any classes, known or not. It may be memory-mapped.
      candidates: from an external source, with labels that may be wrong.
      examples: a few trusted rows. A `Dataset` has those of seen classes among its training rows.
      transductive: whether the unlabelled rows are the rows to be classified.
    """

    unlabelled: np.ndarray | None = None
    candidates: Rows | None = None
    examples: Rows | None = None
    transductive: bool = False

    @property
    def protocol(self) -> str:
        """The names of the available sources, joined by "+", or "inductive" if there are none."""
        return "+".join(name for name in SOURCES if getattr(self, name) is not None) or "inductive"

    def has_unseen_information(self, num_seen: int) -> bool:
        """Whether there are unlabelled rows, or labelled rows of an unseen class."""
        labelled = (rows for rows in (self.candidates, self.examples) if rows is not None)
        return self.unlabelled is not None or any(rows.y.max() >= num_seen for rows in labelled)

    def subsample_unlabelled(self) -> SideInformation:
        """Returns a copy with at most `MAX_UNLABELLED_ROWS` unlabelled rows."""
        if (x := self.unlabelled) is None or len(x) <= MAX_UNLABELLED_ROWS:
            return self
        batches = np.split(x, range(MAX_UNLABELLED_ROWS, len(x), MAX_UNLABELLED_ROWS))
        return self._replace(unlabelled=sample_rows(zip(batches))[0])

    def subtract_offset(self, offset: np.ndarray | None) -> SideInformation:
        """Converts raw rows to float32 rows, with the column `offset` [d] subtracted."""
        unlabelled = None if self.unlabelled is None else subtract_offset(self.unlabelled, offset)
        candidates, examples = (
            rows and rows.replace(x=subtract_offset(np.asarray(rows.x), offset))
            for rows in (self.candidates, self.examples)
        )
        return SideInformation(unlabelled, candidates, examples, self.transductive)

    def compute_digests(self) -> dict[str, str]:
        """Returns a short hash of each available source, keyed by its name."""
        digests = {}
        for name, source in zip(SOURCES, self, strict=False):
            if source is not None:
                digest = hashlib.sha256()
                for array in source.unpadded() if isinstance(source, Rows) else [source]:
                    digest.update(np.ascontiguousarray(array).data)
                digests[name] = digest.hexdigest()[:12]
        return digests


def sample_rows(batches: Iterable[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Samples up to `MAX_UNLABELLED_ROWS` rows uniformly, in order, regardless of batching.

    A batch has arrays of equal length, of which the same rows are kept.
    """
    rng, threshold = np.random.default_rng(0), 1.0
    kept: list[list[np.ndarray]] = []  # For each batch, its rows' random keys and its arrays.

    def select_lowest_keys() -> list[np.ndarray]:
        keys, *arrays = map(np.concatenate, zip(*kept, strict=True))
        lowest = np.sort(np.argsort(keys)[:MAX_UNLABELLED_ROWS])
        return [array[lowest] for array in (keys, *arrays)]

    for batch in batches:
        draws = rng.random(len(batch[0]))
        kept.append([array[draws < threshold] for array in (draws, *batch)])
        if sum(len(keys) for keys, *_ in kept) > 1.5 * MAX_UNLABELLED_ROWS:
            kept = [select_lowest_keys()]
            threshold = kept[0][0].max()
    return select_lowest_keys()[1:]


def restrict_to_split(
    side: SideInformation,
    from_test: str,
    test: Rows,
    order: np.ndarray,
    num_seen: int,
    class_names: list[str],
) -> tuple[SideInformation, tuple[str, ...]]:
    """Restricts a corpus's side information to one split, and returns it with notes.

    Args:
      from_test: one of `TEST_ROW_SOURCES` to take the unlabelled rows from the test rows, or "".
      order: the corpus's class indices, in the split's order.
    """
    (test_x, test_y), notes = test.unpadded(), []
    if from_test:
        x = test_x if from_test == "test" else test_x[test_y >= num_seen]
        if not len(x):
            raise SpotError(
                f"data.unlabelled={from_test} needs such test rows, and there are none."
            )
        side = side._replace(unlabelled=x, transductive=True)
    new_indices = np.full(len(class_names), -1)
    new_indices[order] = np.arange(len(order))
    labelled: dict[str, Any] = {}
    for name in ("candidates", "examples"):
        if (rows := getattr(side, name)) is None:
            continue
        x, y = rows.unpadded()
        is_in_split = new_indices[y] >= 0
        if excluded := [class_names[n] for n in np.unique(y[~is_in_split])]:
            notes.append(
                f"The {name} of classes that are not in the split are left out: "
                f"{summarize_names(excluded)}."
            )
        labelled[name] = (
            Rows.of(x[is_in_split], new_indices[y[is_in_split]]) if is_in_split.any() else None
        )
    side = side._replace(**labelled)
    if num_seen == len(order) and side.protocol != "inductive":
        notes.append(
            f"The side information ({side.protocol}) is not used, because it only serves unseen "
            "classes and there are none. Pass it to the model when you add classes."
        )
        side = SideInformation()
    return side, tuple(notes)
