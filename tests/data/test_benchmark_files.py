import hashlib

import chex
import numpy as np
import pytest
import toy
from scipy.sparse import csc_matrix

from spot_jax.data.benchmarks.xlsa import FeatureFile, read_split
from spot_jax.data.dataset import assemble_dataset
from spot_jax.errors import SpotError

VALID = toy.make_variables()


def read_benchmark(features_path, splits_path):
    return assemble_dataset(read_split(FeatureFile(features_path), splits_path))


def read_with_overrides(directory, v73=False, **overrides):
    content = {key: value for key, value in (VALID | overrides).items() if value is not None}
    return read_benchmark(*toy.write_benchmark(directory, content, v73))


def replace_entry(key, index, value):
    array = VALID[key].astype(float)
    array[index] = value
    return {key: array}


@pytest.mark.parametrize("v73", [False, True])
def test_rows_match_their_labels_and_class_vectors(tmp_path, v73):
    dataset = read_with_overrides(tmp_path, v73)
    names, task = np.array(dataset.class_names), dataset.task
    assert list(names[task.num_seen :]) == [f"class {n}" for n in (1, 6, 11, 16, 21)]
    test_rows = np.r_[VALID["test_seen_loc"], VALID["test_unseen_loc"]]
    for rows, numbers in ((task.rows, VALID["trainval_loc"]), (dataset.test, test_rows)):
        labels = VALID["labels"][numbers - 1]
        np.testing.assert_allclose(rows.x, VALID["features"].T[numbers - 1], rtol=1e-6)
        np.testing.assert_allclose(task.class_vectors[rows.y], VALID["att"].T[labels - 1], 1e-6)
        assert list(names[rows.y]) == [f"class {label}" for label in labels]
    content = (tmp_path / "res101.mat").read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    assert dataset.files[0] == {"name": "res101.mat", "sha256": digest, "bytes": len(content)}


VECTORS_WITH_EXTRA_CLASS = np.c_[VALID["att"], np.full(toy.NUM_ATTRIBUTES, np.nan)]
EQUIVALENT_LAYOUTS = {
    "no names": {"allclasses_names": None},
    "a row per item": {"features": VALID["features"].T, "att": VALID["att"].T},
    "a blank name": {"allclasses_names": np.array(["", *VALID["allclasses_names"][1:]], object)},
    "narrow integers": {"labels": VALID["labels"].astype(np.uint8)},
    "doubles": {"trainval_loc": VALID["trainval_loc"].astype(float)},
    "row vectors": {"labels": VALID["labels"][None]},
    "shuffled and repeated indices": {"trainval_loc": np.tile(VALID["trainval_loc"][::-1], 2)},
    "train_loc and val_loc with test rows": {
        "train_loc": np.arange(1, 400),
        "val_loc": np.arange(9),
    },
    "a class without rows": {"att": VECTORS_WITH_EXTRA_CLASS, "allclasses_names": None},
}


@pytest.mark.parametrize("v73", [False, True])
@pytest.mark.parametrize("variant", EQUIVALENT_LAYOUTS)
def test_equivalent_layouts_give_same_dataset(tmp_path, variant, v73):
    expected = read_with_overrides(tmp_path / "clean")
    actual = read_with_overrides(tmp_path / "other", v73, **EQUIVALENT_LAYOUTS[variant])
    chex.assert_trees_all_equal((expected.task, expected.test), (actual.task, actual.test))


def test_character_matrix_names_load_except_in_v73_files(tmp_path):
    matrix = VALID["allclasses_names"].astype(str)
    assert (
        read_with_overrides(tmp_path, allclasses_names=matrix).class_names
        == read_with_overrides(tmp_path).class_names
    )
    with pytest.raises(SpotError, match="must be a cell array"):
        read_with_overrides(tmp_path / "v73", v73=True, allclasses_names=matrix)


TRAINING_ROWS = VALID["trainval_loc"]
ERROR_CASES = {
    "no variable 'labels'": {"labels": None},
    "no variable 'test_unseen_loc'": {"test_unseen_loc": None},
    "'features' has NaN or infinite values, first in row 8": replace_entry(
        "features", (2, 7), np.nan
    ),
    "'features' has NaN or infinite": replace_entry("features", (2, 7), 1e300),
    "'att' has NaN or infinite values, first in class 3": replace_entry("att", (0, 2), np.inf),
    "entry 5 of 'trainval_loc' is 501, out of range": replace_entry("trainval_loc", 4, 501),
    "entry 1 of 'test_seen_loc' is 0, out of range": replace_entry("test_seen_loc", 0, 0),
    "is 2.5, out of range": replace_entry("trainval_loc", 0, 2.5),
    "entry 4 of 'labels' is 26, out of range": replace_entry("labels", 3, 26),
    "entry 4 of 'labels' is nan": replace_entry("labels", 3, np.nan),
    "entry 1 of 'labels' is 0": {"labels": VALID["labels"] - 1},
    "class 'class 1' is both seen": {
        "trainval_loc": np.r_[TRAINING_ROWS, 1],
        "test_unseen_loc": VALID["test_unseen_loc"][1:],
    },
    "are also test rows, first row 2": {"test_seen_loc": np.r_[VALID["test_seen_loc"], 2]},
    "'class 2' has rows in test_seen_loc but none": {
        "trainval_loc": TRAINING_ROWS[TRAINING_ROWS % 25 != 2]
    },
    "'test_seen_loc' is empty": {"test_seen_loc": np.zeros(0)},
    "there are 499 labels": {"labels": VALID["labels"][1:]},
    "there are 24 class names": {"allclasses_names": VALID["allclasses_names"][1:]},
    "'labels' must be a full array of real numbers": {"labels": VALID["allclasses_names"]},
    "'features' must be a full array": {"features": csc_matrix(VALID["features"])},
    "could be its rows": {"att": VALID["att"].T, "allclasses_names": None},
    "the same features": {"features": np.ones_like(VALID["features"])},
    "the same class vector": {"att": np.ones_like(VALID["att"])},
    "its rows or its columns": {"att": np.ones((25, 30)), "allclasses_names": None},
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_variable_raises_specific_error(tmp_path, message):
    with pytest.raises(SpotError, match=message):
        read_with_overrides(tmp_path, **ERROR_CASES[message]).check()


def test_check_warns_on_duplicate_and_zero_class_vectors(tmp_path):
    assert read_with_overrides(tmp_path).check() == []
    vectors = VALID["att"].copy()
    vectors[:, 5], vectors[:, 10] = vectors[:, 0], 0
    assert read_with_overrides(tmp_path, att=vectors).check() == [
        "these classes have the same class vector: class 1, class 6",
        "these classes have a zero class vector: class 11",
    ]


@pytest.mark.parametrize("v73", [False, True])
@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("file_index", [0, 1])
def test_truncated_file_error_names_the_file(tmp_path, v73, kept_fraction, file_index):
    paths = toy.write_benchmark(tmp_path, v73=v73)
    content = paths[file_index].read_bytes()
    paths[file_index].write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(SpotError, match=f"{paths[file_index].name}.*truncated"):
        read_benchmark(*paths)
