import json
import os
from pathlib import Path

import chex
import clips
import numpy as np
import pytest
from clips import GROUPS, LABELS, NAMES, ORDERS, VECTORS

from spot_jax import cli
from spot_jax.errors import SpotError

TRUZE = """##HMDB51
Training (1 classes): Chew.
Testing (1 classes): Clap.

##UCF101

Training (8 classes): Basketball Shooting,  Salsa Spins, Swing Basketball, Play A, play b,
Play C, Play D, Play E.

Testing (8 classes): Yo Yo, Play F, Play G, Play H, Play I, Play J, Play K, Play L.
"""


@pytest.fixture
def data_directory(tmp_path):
    clips.write_benchmark(tmp_path)
    return tmp_path


def get_seen_classes(dataset):
    return {NAMES.index(name) for name in dataset.class_names[: dataset.task.num_seen]}


def assert_valid_split(dataset):
    """Every row occurs once, with its class vector, and no group spans training and test."""
    training, test = clips.get_row_indices(dataset.task.rows), clips.get_row_indices(dataset.test)
    assert sorted([*training, *test]) == list(range(len(LABELS)))
    assert not set(GROUPS[training]) & set(GROUPS[test])
    assert set(np.bincount(dataset.task.rows.y)) == {24}
    for rows, indices in ((dataset.task.rows, training), (dataset.test, test)):
        np.testing.assert_array_equal(dataset.task.class_vectors[rows.y], VECTORS[LABELS[indices]])


def test_video_config_loads_first_ten_splits_or_the_named_one(tmp_path):
    clips.write_benchmark(tmp_path, num_splits=11)
    splits = clips.load_clip_splits(tmp_path)
    assert [split.name for split in splits.named_splits] == [f"split_{n}" for n in range(1, 11)]
    assert [get_seen_classes(split.build_dataset()) for split in splits.named_splits] == [
        set(o[:8]) for o in ORDERS[:10]
    ]
    assert splits.notes == []
    for name in ("split_11/att_splits.mat", "split_11", tmp_path / "split_11/att_splits.mat"):
        assert get_seen_classes(clips.load_clip_dataset(tmp_path, splits=name)) == set(
            ORDERS[10][:8]
        )


def test_too_few_splits_add_note(data_directory):
    assert clips.load_clip_splits(data_directory).notes == [
        "split_*/att_splits.mat gives only 3 of 10 splits."
    ]
    assert clips.load_clip_splits(data_directory, splits="split_2").notes == []


def test_duplicate_xu_splits_are_skipped(data_directory):
    reordered = np.r_[ORDERS[0][7::-1], ORDERS[0][8:]]
    clips.write_xu_files(data_directory, [ORDERS[0], ORDERS[1], reordered, ORDERS[2], ORDERS[3]])
    splits = clips.load_clip_splits(data_directory, splits="Split.mat", num_splits=3)
    assert splits.notes == ["Skipped: split_3 repeats split_1."]
    assert [split.reference for split in splits.named_splits] == [
        f"Split.mat:{n}" for n in (1, 2, 4)
    ]
    for split, order in zip(splits.named_splits, ORDERS, strict=False):
        assert get_seen_classes(split.build_dataset()) == set(order[:8])
        assert_valid_split(split.build_dataset())
    assert (
        clips.load_clip_dataset(data_directory, splits="Split.mat:4").record
        == splits.named_splits[2].split.record
    )


def test_xu_classes_are_joined_by_name_when_numbering_differs(data_directory):
    labels = np.r_[16 - LABELS, 1]
    clips.write_xu_files(
        data_directory, ORDERS[:1], ClassName=np.array(NAMES[::-1], object), Label=labels
    )
    with pytest.raises(SpotError, match=r"number them differently. Set data\.classes"):
        clips.load_clip_splits(data_directory, splits="Split.mat")
    dataset = clips.load_clip_dataset(
        data_directory, splits="Split.mat", classes="split_2/att_splits.mat"
    )
    assert get_seen_classes(dataset) == set(15 - ORDERS[0][:8])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"orders": [np.r_[16, ORDERS[0][1:]]]}, "entry 1 of 'Train' is 17, out of range"),
        ({"orders": [np.zeros(16)]}, "'Basketball' is both seen and unseen"),
        ({"WordVec": VECTORS[1:]}, "16 classes, but 'WordVec' has shape"),
        ({"ClassName": "one text"}, "'ClassName' must be a cell array"),
    ],
)
def test_invalid_xu_file_raises_specific_error(data_directory, overrides, message):
    clips.write_xu_files(data_directory, **overrides)
    with pytest.raises(SpotError, match=message):
        clips.load_clip_splits(data_directory, splits="Split.mat")


@pytest.mark.parametrize(
    "text",
    [
        TRUZE,
        "\ufeff" + TRUZE.replace("\n", "\r\n"),
        TRUZE.upper(),
        TRUZE.replace("Play C", "Play\nC").replace(",", ";"),
        TRUZE.split("##UCF101")[1].replace(",", "\n"),
    ],
    ids=["as published", "from Windows", "capitals", "wrapped", "a name per line"],
)
def test_truze_classes_are_joined_by_name(data_directory, text):
    clips.write_xu_files(data_directory)
    (data_directory / "ZSL.txt").write_bytes(text.encode())
    dataset = clips.load_clip_dataset(data_directory, splits="ZSL.txt")
    assert get_seen_classes(dataset) == {0, 1, 2, 4, 5, 6, 7, 8}
    assert dataset.notes == ()
    assert_valid_split(dataset)


def test_classes_missing_from_list_add_note(data_directory):
    (data_directory / "ZSL.txt").write_text(TRUZE.replace("Yo Yo,", ""))
    dataset = clips.load_clip_dataset(data_directory, splits="ZSL.txt", groups="none")
    assert dataset.notes == ("The split leaves out these classes: YoYo.",)
    assert dataset.task.num_unseen == 7


def test_random_splits_depend_on_split_seed(data_directory):
    clips.write_xu_files(data_directory)

    def load_records(**data):
        return [
            split.split.record
            for split in clips.load_clip_splits(data_directory, **data).named_splits
        ]

    default_records = load_records(splits="random")
    assert len({tuple(record["seen"]) for record in default_records}) == 10
    assert {len(record["unseen"]) for record in default_records} == {8}
    assert (
        load_records(splits="random:7")
        == [default_records[6]]
        != load_records(splits="random:7", split_seed=1)
    )
    assert len(load_records(splits="random:1", unseen_share=0.3)[0]["unseen"]) == 4
    assert_valid_split(clips.load_clip_dataset(data_directory, splits="random:2"))


def test_saved_split_is_independent_of_split_seed(data_directory):
    expected = clips.load_clip_dataset(data_directory, splits="random:3", split_seed=5)
    (data_directory / "split.json").write_text(json.dumps(expected.record))
    actual = clips.load_clip_dataset(data_directory, splits="split.json")
    chex.assert_trees_all_equal((expected.task, expected.test), (actual.task, actual.test))


def test_letter_class_names_are_case_sensitive(tmp_path):
    (tmp_path / "mine.txt").write_text("Training: À, á\nTesting: à", "utf-8")
    assert clips.load_clip_dataset(None, "letters", splits=tmp_path / "mine.txt").class_names == (
        "À",
        "á",
        "à",
    )


SAVED_SPLIT = {"seen": NAMES[:8], "unseen": NAMES[8:]}
ERROR_CASES = {
    "Unknown class 'Basketbal'. The nearest names are Basketball": (
        "ZSL.txt",
        TRUZE.replace("Basketball Shooting", "Basketbal"),
    ),
    "'PlayA' is both seen and unseen": ("ZSL.txt", TRUZE.replace("Yo Yo", "Play A")),
    "Unknown data.section 'UCF101'": ("ZSL.txt", TRUZE.split("##UCF101")[0]),
    "one after 'Testing:'": ("ZSL.txt", TRUZE.split("Testing (8")[0]),
    "no class is unseen": ("ZSL.txt", "Training: YoYo\nTesting:"),
    "not UTF-8": ("ZSL.txt", TRUZE.encode("utf-16")),
    "kini5gowda/TruZe": ("ZSL.txt", None),
    "alex-xun-xu": ("Split.mat", None),
    "not valid JSON": ("split.json", "{"),
    "lists of class names": ("split.json", "[1]"),
    "has format 2": ("split.json", json.dumps(SAVED_SPLIT | {"format": 2})),
    "test row 480 is not": ("split.json", json.dumps(SAVED_SPLIT | {"test_seen_rows": [1, 480]})),
    "needs training rows": (
        "split.json",
        json.dumps(SAVED_SPLIT | {"test_seen_rows": [*range(1, 31)]}),
    ),
    "there is no random:0": ("random:0", None),
    "data.splits=split_2/att_splits.mat": ("split_*/att_splits.mat:2", None),
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_split_raises_specific_error(data_directory, message):
    name, content = ERROR_CASES[message]
    if content:
        (data_directory / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    with pytest.raises(SpotError, match=message):
        clips.load_clip_splits(data_directory, splits=name)


@pytest.mark.parametrize(("name", "remedy"), [("hmdb51", "drive.google"), ("olympics", "your own")])
def test_missing_video_files_error_names_their_source(tmp_path, capsys, name, remedy):
    assert cli.main(["train", f"--config={name}", f"--config.data.dir={tmp_path}"]) == 1
    message = capsys.readouterr().err
    assert "i3d.mat, looked for in" in message
    assert remedy in message
    assert "--download" not in message


@pytest.mark.skipif(
    not all(
        Path(os.environ.get("SPOT_DATA_DIR", "data"), "ucf101", name).exists()
        for name in ("res50.mat", "ZSL.txt")
    ),
    reason="needs UCF101's ResNet-50 features and TruZe's list under SPOT_DATA_DIR",
)
def test_published_truze_list_covers_every_class():
    task = clips.load_clip_dataset(None, features="res50.mat", splits="ZSL.txt").task
    assert (task.num_seen, task.num_unseen) == (70, 31)
