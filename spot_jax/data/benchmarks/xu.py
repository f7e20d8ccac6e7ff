"""`Label.mat` and `Split.mat` of Xu, Hospedales and Gong, each with a struct per data set."""

from pathlib import Path

import numpy as np

from spot_jax.data.benchmarks.xlsa import FeatureFile
from spot_jax.data.dataset import Corpus
from spot_jax.data.names import NameIndex
from spot_jax.data.tables.matfile import MatFile

LABEL_FILENAME = "Label.mat"


class LabelFile(MatFile):
    """A data set's clips and classes in `Label.mat`."""

    def __init__(self, path: Path, section: str):
        super().__init__(path, ("VideoLabel",))
        self.enter_section("VideoLabel", section)
        self.require_variables("Label", "ClassName")
        self.class_names = self.get_strings("ClassName", "class")
        self.labels = self.get_indices("Label", len(self.class_names), "its classes")

    def build_corpus(self, feature_file: FeatureFile) -> Corpus:
        """Joins the rows with this file's word vectors. Both files must use one class order."""
        self.require_variables("WordVec")
        vectors, class_count = self.get_numbers("WordVec", 2), len(self.class_names)
        if len(vectors) != class_count:
            raise self.make_error(
                f"there are {class_count} classes, but 'WordVec' has shape {vectors.shape}"
            )
        if not np.array_equal(np.sort(feature_file.labels), np.sort(self.labels) + 1):
            raise self.make_error(
                f"its classes do not have the same sizes as those of {feature_file.path.name}, "
                "so the two may number them differently. Set data.classes to a splits file that "
                "belongs to the features, and classes are joined by name"
            )
        return feature_file.build_corpus(
            self, "WordVec", vectors, self.class_names, np.arange(len(self.labels))
        )

    def read_clip_names(self, feature_file: FeatureFile) -> list[str]:
        """Returns a name per row, after checking by the labels that the files' orders match."""
        self.require_variables("VideoName")
        if len(feature_file.labels) != len(self.labels) or not _is_same_partition(
            feature_file.labels, self.labels
        ):
            raise self.make_error(
                f"its clips are not the rows of {feature_file.path.name}, in the same order"
            )
        return self.get_strings("VideoName", "clip")


def read_class_splits(
    path: Path, section: str, label_file: LabelFile, corpus: Corpus
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the seen and the unseen classes of each split, as class indices of `corpus`."""
    file = MatFile(path, ("Split",))
    file.enter_section("Split", section)
    file.require_variables("Train", "Test")
    names = NameIndex(corpus.class_names)
    class_indices = np.array(
        [names.get_index(name, label_file.path) for name in label_file.class_names]
    )
    seen, unseen = (
        class_indices[
            file.get_indices(
                key, len(class_indices), f"the classes of {label_file.path.name}", rank=2
            )
        ]
        for key in ("Train", "Test")
    )
    if len(seen) != len(unseen):
        raise file.make_error(f"'Train' has {len(seen)} splits, but 'Test' has {len(unseen)}")
    return list(zip(seen, unseen, strict=True))


def _is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    pairs = np.unique(np.c_[first, second], axis=0)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second))
