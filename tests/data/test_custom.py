import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from spot_jax.cli import main
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.sources import load_dataset
from spot_jax.data.table import Table
from spot_jax.data.table_writer import write_table
from spot_jax.errors import SpotError

NAMES = ["C++", "zebra", "C#", "NA", "007", "7", "é", "okapi", "horse"]
UNSEEN = ["zebra", "okapi"]
SEEN = [name for name in NAMES if name not in UNSEEN]
rng = np.random.default_rng(0)
VECTORS = rng.normal(size=(len(NAMES), 2)).astype(np.float32)
LABELS = SEEN * 5
X, TEST_X = (rng.normal(size=(n, 3)).astype(np.float32) for n in (len(LABELS), 2))
ROWS = pd.DataFrame(X, columns=["a", "b", "c"]).assign(label=LABELS)
CLASSES = pd.DataFrame(VECTORS, columns=["size", "group"]).assign(label=NAMES)
TEST = pd.DataFrame(TEST_X, columns=["a", "b", "c"]).assign(label=["zebra", "7"], id=["z", "s"])
ENCODER_RECORD = {"kind": "image", "model": "m", "weights": "ab", "preprocessing": {"size": 8}}


def write_tables(directory, **frames):
    for name, frame in ({"features": ROWS, "classes": CLASSES} | frames).items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


def load_tables(directory, config="custom", **settings):
    overrides = [f"--config.data.{k}={v}" for k, v in ({"dir": directory} | settings).items()]
    return load_dataset(resolve(parse_config(config, overrides)).data)


def test_class_without_rows_is_unseen(tmp_path):
    upper_case_rows = ROWS.assign(label=[f" {label.upper()} " for label in LABELS])
    dataset = load_tables(
        write_tables(tmp_path, features=upper_case_rows, test=TEST[["id", "c", "label", "a", "b"]])
    )
    assert (dataset.class_names, dataset.task.num_seen) == ((*SEEN, *UNSEEN), len(SEEN))
    assert [dataset.class_names[n] for n in dataset.task.rows.y] == LABELS
    assert [dataset.class_names[n] for n in dataset.test.y] == ["zebra", "7"]
    np.testing.assert_array_equal(dataset.task.rows.x, X)
    np.testing.assert_array_equal(dataset.test.x, TEST_X)
    order = [NAMES.index(name) for name in dataset.class_names]
    np.testing.assert_array_equal(dataset.task.class_vectors, VECTORS[order])
    assert dataset.test_ids == ("z", "s")
    assert (dataset.feature_columns, dataset.vector_columns) == (("a", "b", "c"), ("size", "group"))


def build_dataset_from_arrays(x, labels, names, vectors):
    return dataset_from_tables(Table.of("x", x, labels), Table.of("classes", vectors, names))


def assert_datasets_equal(actual, expected):
    assert actual.class_names == expected.class_names
    for actual_rows, expected_rows in (
        (actual.task.rows, expected.task.rows),
        (actual.test, expected.test),
    ):
        np.testing.assert_array_equal(actual_rows.x, expected_rows.x)
        np.testing.assert_array_equal(actual_rows.y, expected_rows.y)
    np.testing.assert_array_equal(actual.task.class_vectors, expected.task.class_vectors)


def test_arrays_and_files_give_same_dataset(tmp_path):
    expected = build_dataset_from_arrays(X, LABELS, NAMES, VECTORS)
    assert expected.test.x.shape == (0, 3)
    savemat(tmp_path / "rows.mat", {"features": X.T, "labels": LABELS})
    savemat(tmp_path / "att.mat", {"att": VECTORS.T, "allclasses_names": np.array(NAMES, object)})
    assert_datasets_equal(load_tables(tmp_path, features="rows.mat", classes="att.mat"), expected)
    assert_datasets_equal(load_tables(write_tables(tmp_path)), expected)


def test_integer_labels_match_across_dtypes():
    dataset = build_dataset_from_arrays(X[:2], [3.0, 1.0], np.array([1, 2, 3]), VECTORS[:3])
    assert (dataset.class_names, dataset.task.rows.y.tolist()) == (("1", "3", "2"), [1, 0])


def test_label_id_and_group_columns_are_not_features(tmp_path):
    indices = np.arange(len(X))
    rows = ROWS.rename(columns={"label": "kind"}).assign(n=indices, video=indices // 10)
    dataset = load_tables(
        write_tables(tmp_path, features=rows),
        label_column="Kind",
        id_column="n",
        group_column="video",
    )
    np.testing.assert_array_equal(dataset.task.rows.x, X)
    np.testing.assert_array_equal(dataset.task.groups, indices // 10)


def replace_cells(frame, row, **cells):
    frame = frame.astype(object)
    frame.loc[row, list(cells)] = list(cells.values())
    return frame


ERROR_CASES = {
    "row 6 has the label 'hors', which has no vector.*nearest names are horse": (
        {"features": replace_cells(ROWS, 4, label="hors")},
        {},
    ),
    "row 6 has an empty label": ({"features": replace_cells(ROWS, 4, label="")}, {}),
    "row 10 repeats the class 'zebra' of row 3": (
        {"classes": replace_cells(CLASSES, 8, label="zebra")},
        {},
    ),
    "row 2, column 'text'.*spot extract": ({"classes": CLASSES[["label"]].assign(text="A")}, {}),
    "row 3 has an empty group": (
        {"features": replace_cells(ROWS.assign(group=1), 1, group="")},
        {},
    ),
    "column 'X' counts the rows": ({"features": ROWS.assign(X=1 + np.arange(len(X)))}, {}),
    "has 2 columns of numbers, but 3 are expected": ({"test": TEST.drop(columns="b")}, {}),
    "has no column 'video'": ({}, {"group_column": "video"}),
    "takes no data.test": ({"test": TEST}, {"splits": "random"}),
    "can be 'random'": ({}, {"splits": "a.mat"}),
    "nowhere is not a directory. Set data.features": ({}, {"dir": "nowhere"}),
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_table_raises_specific_error(tmp_path, message):
    frames, settings = ERROR_CASES[message]
    with pytest.raises(SpotError, match=message):
        load_tables(write_tables(tmp_path, **frames), **settings)


def test_features_from_different_encoders_are_rejected(tmp_path):
    def write_with_encoder(name, x, labels, record):
        write_table(tmp_path / name, [{"label": labels, "features": x}], record)

    write_with_encoder("features.parquet", X, LABELS, ENCODER_RECORD)
    write_with_encoder("classes.npz", VECTORS, NAMES, ENCODER_RECORD | {"kind": "text"})
    write_with_encoder("test.csv", TEST_X, UNSEEN, ENCODER_RECORD | {"model": "moved"})
    assert load_tables(tmp_path).encoders == {
        "features": ENCODER_RECORD,
        "classes": ENCODER_RECORD | {"kind": "text"},
    }
    write_with_encoder("test.csv", TEST_X, UNSEEN, ENCODER_RECORD | {"preprocessing": {"size": 9}})
    with pytest.raises(SpotError, match=r"another encoder.*size 9 against 8"):
        load_tables(tmp_path)


def test_random_split_holds_out_classes(tmp_path):
    dataset = load_tables(write_tables(tmp_path), splits="random:1", unseen_share=0.3)
    assert (dataset.task.num_seen, dataset.task.num_unseen) == (5, 2)
    rows = [int(row_id) - 1 for row_id in dataset.test_ids]
    np.testing.assert_array_equal(dataset.test.x, X[rows])
    assert len(rows) + len(dataset.task.rows.y) == len(X)


def test_describe_prints_counts_and_warnings(tmp_path, capsys):
    rows = ROWS[:18].assign(c=0.5, serial=rng.permutation(1000)[:18])
    write_tables(tmp_path, features=rows, test=rows[:2])
    assert main(["describe", "--config=custom", f"--config.data.dir={tmp_path}"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for fragment in (
        "Features 4 wide",
        "Unseen classes 2: 'zebra', 'okapi'",
        "Training rows 18, from 2 to 3 per class",
        "Unseen test rows none",
        "at least 6 seen classes",
        "for validation: '7', 'é', 'horse'",
        "1 of 4 features never vary",
        "2 of 2 test rows duplicate training rows, so they are excluded",
        "whole number in column 'serial'",
    ):
        assert fragment in output


def test_describe_fails_on_constant_class_vectors(tmp_path, capsys):
    write_tables(
        tmp_path, classes=CLASSES.assign(**dict.fromkeys(CLASSES.columns.drop("label"), 1))
    )
    assert main(["describe", "--config=custom", f"--config.data.dir={tmp_path}"]) == 1
    output = capsys.readouterr()
    assert "Training rows" in output.out and "nothing to learn from" in output.err


def test_cub_as_tables_equals_benchmark(tmp_path):
    directory = Path(os.environ.get("SPOT_DATA_DIR", "data"), "CUB").absolute()
    if not (directory / "res50.mat").is_file():
        pytest.skip("needs CUB's ResNet-50 features under SPOT_DATA_DIR")
    cub = load_tables(directory, "cub", features="res50.mat")
    names = np.array(cub.class_names)
    for name, labels, x in (
        ("features", names[cub.task.rows.y], cub.task.rows.x),
        ("test", names[cub.test.y], cub.test.x),
        ("classes", names, cub.task.class_vectors),
    ):
        write_table(tmp_path / f"{name}.csv", [{"label": labels, "features": x}])
    assert_datasets_equal(load_tables(tmp_path), cub)
