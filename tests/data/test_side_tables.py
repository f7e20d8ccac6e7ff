"""Reading unlabelled rows, outside candidates and examples."""

import clips
import numpy as np
import pandas as pd
import pytest

from spot_jax.cli import main
from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.table import Table
from spot_jax.errors import SpotError

NAMES = ["zebra", "horse", "okapi", "tiger"]  # Class indices 2, 0, 3 and 1: seen classes first.
rng = np.random.default_rng(0)
X, SIDE_X, VECTORS = (rng.random((4, 3), np.float32) for _ in range(3))


def write_csv(path, x, labels):
    pd.DataFrame(x, columns=list("abc")).assign(label=labels).to_csv(path, index=False)


@pytest.fixture
def data_directory(tmp_path):
    write_csv(tmp_path / "features.csv", X, ["horse", "tiger"] * 2)
    write_csv(tmp_path / "classes.csv", VECTORS, NAMES)
    return tmp_path


def load_custom_dataset(data_directory, **settings):
    return clips.load_clip_dataset(data_directory, "custom", **settings)


def test_default_side_files_are_used_only_with_default_features(data_directory, capsys):
    inductive = load_custom_dataset(data_directory)
    for name in ("unlabelled", "candidates", "examples"):
        write_csv(data_directory / f"{name}.csv", SIDE_X, NAMES)
    dataset = load_custom_dataset(data_directory)
    side = dataset.side
    assert (inductive.side.protocol, side.protocol) == (
        "inductive",
        "unlabelled+candidates+examples",
    )
    np.testing.assert_array_equal(side.unlabelled, SIDE_X)
    np.testing.assert_array_equal(side.examples.x, SIDE_X[[0, 2]])
    assert (side.candidates.y.tolist(), side.examples.y.tolist()) == ([2, 0, 3, 1], [2, 3])
    assert "unlabelled.csv are ignored" in dataset.notes[0]
    np.testing.assert_array_equal(dataset.task.rows.x[-2:], SIDE_X[[1, 3]])
    assert dataset.compute_digests().keys() - inductive.compute_digests().keys() >= set(
        side._fields[:3]
    )
    assert (
        load_custom_dataset(data_directory, features="features.csv").compute_digests()
        == inductive.compute_digests()
    )
    assert (
        load_custom_dataset(data_directory, candidates="none").side.protocol
        == "unlabelled+examples"
    )
    assert main(["describe", "--config=custom", f"--config.data.dir={data_directory}"]) == 0
    assert "Unlabelled rows 4 Candidates 4," in " ".join(capsys.readouterr().out.split())


def test_large_unlabelled_file_is_sampled_and_fully_validated(data_directory, monkeypatch):
    monkeypatch.setattr("spot_jax.data.side.MAX_UNLABELLED_ROWS", 2)
    np.save(data_directory / "large.npy", SIDE_X)
    sampled = load_custom_dataset(data_directory, unlabelled="large.npy").side.unlabelled
    assert len(sampled) == 2 and all(row in SIDE_X.tolist() for row in sampled.tolist())
    np.save(data_directory / "bad.npy", np.where(SIDE_X[2, 1] == SIDE_X, np.nan, SIDE_X))
    with pytest.raises(SpotError, match="row 3, column 2 is NaN"):
        load_custom_dataset(data_directory, unlabelled="bad.npy")


def test_unlabelled_rows_can_come_from_test_set(data_directory):
    with pytest.raises(SpotError, match="needs such test rows"):
        load_custom_dataset(data_directory, unlabelled="test")
    write_csv(data_directory / "test.csv", SIDE_X, NAMES)
    np.testing.assert_array_equal(
        load_custom_dataset(data_directory, unlabelled="test").side.unlabelled, SIDE_X
    )
    unseen = load_custom_dataset(data_directory, unlabelled="test_unseen").side.unlabelled
    np.testing.assert_array_equal(unseen, SIDE_X[[0, 2]])
    assert (
        "2 of 4 test rows duplicate examples"
        in load_custom_dataset(data_directory, examples="test.csv").notes[-1]
    )


def test_candidate_labels_use_class_indices_of_each_split(tmp_path):
    clips.write_benchmark(tmp_path, num_splits=2)
    np.savez(tmp_path / "c.npz", x=np.ones((2, 12)), labels=["yo yo", "Basketball"])
    for split in clips.load_clip_splits(tmp_path, candidates="c.npz").named_splits:
        dataset = split.build_dataset()
        assert [dataset.class_names[n] for n in dataset.side.candidates.y] == ["YoYo", "Basketball"]
        assert dataset.files[-1]["name"] == "c.npz"


def test_in_memory_side_tables_are_validated():
    tables = Table.of("x", X, ["horse", "tiger"] * 2), Table.of("classes", VECTORS, NAMES)
    side = dataset_from_tables(*tables, examples=Table.of("e", SIDE_X[:1], ["Okapi"])).side
    assert (side.protocol, side.examples.y.tolist()) == ("examples", [3])
    with pytest.raises(SpotError, match="u has 2 columns of numbers, but 3 are expected"):
        dataset_from_tables(*tables, unlabelled=Table.of("u", SIDE_X[:, :2]))
    with pytest.raises(SpotError, match="'emu', which has no vector"):
        dataset_from_tables(*tables, candidates=Table.of("c", SIDE_X[:1], ["emu"]))
