"""Conversion of seen and unseen classes into training and test rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spot_jax.core.keys import derive_rng
from spot_jax.data.dataset import Corpus, Split
from spot_jax.data.names import NameIndex
from spot_jax.data.splits.class_lists import ClassList
from spot_jax.data.splits.duplicates import find_first_occurrences, merge_duplicate_groups
from spot_jax.data.splits.groups import Grouping
from spot_jax.data.splits.holdout import sample_held_out_mask
from spot_jax.errors import SpotError


@dataclass(frozen=True)
class Splitter:
    """Builds splits that test on the unseen classes and on a fifth of each seen one, by group."""

    corpus: Corpus
    grouping: Grouping
    seed: int
    notes: tuple[str, ...] = ()  # Notes from reading the corpus.

    def split_randomly(self, split_number: int, unseen_fraction: float) -> Split:
        """Draws the split `split_number`, independently of how many other splits are drawn."""
        rng = derive_rng(self.seed, f"classes/{split_number}")
        classes = rng.permutation(np.unique(self.corpus.labels))
        unseen_count = int(round(unseen_fraction * len(classes), 6))
        source = f"data.unseen_share of {unseen_fraction:g}, with {len(classes)} classes"
        return self.split_by_indices(classes[unseen_count:], classes[:unseen_count], source)

    def split_by_names(self, class_list: ClassList, path: Path) -> Split:
        """Splits by the names in `class_list`. Error messages name its file, `path`."""
        names = NameIndex(self.corpus.class_names)
        seen, unseen = (
            np.array([names.get_index(name, path) for name in class_names], int)
            for class_names in (class_list.seen or [], class_list.unseen)
        )
        if class_list.seen is None:
            seen = np.setdiff1d(self.corpus.labels, unseen)
        return self.split_by_indices(seen, unseen, str(path), class_list.test_seen_rows)

    def split_by_indices(
        self,
        seen: np.ndarray,
        unseen: np.ndarray,
        source: str,
        test_seen_rows: list[int] | None = None,
    ) -> Split:
        """Splits by class indices. `source` prefixes errors, and `test_seen_rows` are 1-based."""
        labels, names = self.corpus.labels, np.array(self.corpus.class_names)
        split_classes = np.concatenate([seen, unseen])
        for classes, problem in (
            (np.intersect1d(seen, unseen), "is both seen and unseen"),
            (np.setdiff1d(split_classes, labels), "has no rows"),
        ):
            if classes.size:
                raise SpotError(f"{source}: class '{names[classes[0]]}' {problem}.")
        if not (seen.size and unseen.size):
            raise SpotError(f"{source}: no class is {'unseen' if seen.size else 'seen'}.")

        rows = np.flatnonzero(np.isin(labels, seen))
        if test_seen_rows is None:
            rng = derive_rng(self.seed, "test rows")
            first_indices = find_first_occurrences(self.corpus.features[rows], labels[rows])
            is_held_out = sample_held_out_mask(
                labels[rows],
                merge_duplicate_groups(self.grouping.get_groups(rows), first_indices),
                rng,
            )
        elif invalid_rows := set(test_seen_rows) - set((rows + 1).tolist()):
            raise SpotError(f"{source}: test row {min(invalid_rows)} is not a row of a seen class.")
        else:
            is_held_out = np.isin(rows + 1, test_seen_rows)
        if not is_held_out.any() or np.setdiff1d(seen, labels[rows[~is_held_out]]).size:
            raise SpotError(
                f"{source}: every seen class needs training rows, and some need test rows too."
            )

        excluded = ", ".join(names[np.setdiff1d(labels, split_classes)])
        seen_names, unseen_names = (
            names[np.unique(indices)].tolist() for indices in (seen, unseen)
        )
        return Split(
            self.corpus,
            training=rows[~is_held_out],
            test=np.concatenate([rows[is_held_out], np.flatnonzero(np.isin(labels, unseen))]),
            notes=self.notes
            + (f"The split leaves out these classes: {excluded}.",) * bool(excluded),
            record=ClassList(
                seen_names, unseen_names, (rows[is_held_out] + 1).tolist()
            ).to_record(),
        )
