"""Tables keep float64 only where float32 would lose a column's variation."""

import numpy as np
import pandas as pd
import pytest

from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.table import Table, concatenate_tables, read_table
from spot_jax.data.tables.frames import make_class_table, make_row_table


def make_features(row_count, offset):
    x = np.random.default_rng(0).normal(size=(row_count, 3))
    x[:, 1] += offset
    return x


def read_features(x, container, directory):
    frame, path = pd.DataFrame(x, columns=["a", "b", "c"]), directory / f"rows.{container}"
    if container in ("array", "frame"):
        return make_row_table(x if container == "array" else frame).x
    if container == "npy":
        np.save(path, x)
    else:
        getattr(frame, f"to_{container}")(path, index=False)
    return read_table(path).x


@pytest.mark.parametrize("container", ["array", "frame", "csv", "parquet", "npy"])
@pytest.mark.parametrize("row_count", [1, 600])
def test_column_with_large_offset_keeps_its_values(container, row_count, tmp_path):
    x = make_features(row_count, 1.7e9)
    np.testing.assert_array_equal(read_features(x, container, tmp_path), x)


@pytest.mark.parametrize("container", ["array", "frame", "csv", "parquet", "npy"])
def test_ordinary_features_are_float32(container, tmp_path):
    x = make_features(600, 100)
    x[:, 2] = np.where(x[:, 2] > 1, 2.3, -0.4)  # A standardised indicator.
    assert read_features(x, container, tmp_path).dtype == np.float32


def test_outlier_does_not_hide_an_offset():
    x = make_features(50, 1.7e9)
    x[7] = -9999
    np.testing.assert_array_equal(Table.of("x", x).x, x)


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1.7e9, np.float64)])
def test_single_row_last_batch_does_not_determine_dtype(offset, dtype):
    x = make_features(100, offset)
    assert concatenate_tables([Table.of("x", x[:-1]), Table.of("x", x[-1:])]).x.dtype == dtype


def test_side_information_keeps_a_column_with_large_offset():
    x = make_features(41, 1.7e9)
    classes = Table.of("classes", np.eye(3), list("abc"))
    training, examples = Table.of("x", x[:40], list("ab") * 20), Table.of("e", x[40:], ["c"])
    dataset = dataset_from_tables(training, classes, examples=examples)
    difference = dataset.side.examples.x[0] - dataset.task.rows.x[0]
    np.testing.assert_allclose(difference, x[40] - x[0], atol=1e-3)


def test_class_vectors_are_float32():
    assert make_class_table({"zebra": [0.1, 0.2]})[0].x.dtype == np.float32
