import clips
import numpy as np
import pytest
from clips import NAMES
from scipy.io import savemat

from spot_jax.errors import SpotError

TABLE = np.arange(len(NAMES))[:, None] + np.array([0.25, -0.5])
ROWS = [(name, *map(str, row)) for name, row in zip(NAMES, TABLE, strict=True)][::-1]


def format_rows(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def load_with_descriptions(directory, name, content):
    clips.write_benchmark(directory, num_splits=1)
    if isinstance(content, str):
        (directory / name).write_bytes(content.encode())
    else:
        (savemat if isinstance(content, dict) else np.save)(directory / name, content)
    return clips.load_clip_dataset(directory, descriptions=name)


FILE_VARIANTS = {
    "plain.csv": format_rows(ROWS),
    "header.csv": format_rows([("class", "0", "1"), *ROWS, ("Unused", "1", "2")]),
    "excel.CSV": "\ufeff"
    + format_rows([("Label", "a", "b"), ("", "", ""), *ROWS], ";", "\r\n").upper(),
    "label-last.tsv": format_rows(
        [("a", "b", "label"), *((*row[1:], row[0]) for row in ROWS)], "\t"
    ),
    "pandas.csv": format_rows(
        [("", "label", "0", "1"), *((str(n), *r) for n, r in enumerate(ROWS))]
    ),
    "commas.csv": format_rows(ROWS, ";").replace(".", ","),
    "indented.csv": format_rows(("", *row) for row in ROWS),
    "named.mat": {"att": TABLE[::-1].T, "allclasses_names": np.array(NAMES[::-1], object)},
    "ordered.mat": {"att": TABLE.T},
    "ordered.npy": TABLE,
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_descriptions_are_joined_to_their_classes(tmp_path, name):
    dataset = load_with_descriptions(tmp_path, name, FILE_VARIANTS[name])
    expected = TABLE[[NAMES.index(class_name) for class_name in dataset.class_names]]
    np.testing.assert_array_equal(dataset.task.descriptions, expected)
    assert dataset.files[-1]["name"] == name


ERROR_CASES = {
    "no vector for class 'YoYo'. The nearest names are Yojo": (
        "a.csv",
        format_rows(ROWS).replace("YoYo", "Yojo"),
    ),
    "2 vectors for class 'YoYo'": (
        "a.csv",
        format_rows([*ROWS, ("yo yo", "1", "2")]).replace("YoYo", "YOYO"),
    ),
    "has '3,25', but other cells": ("a.csv", format_rows(ROWS, ";").replace(";3.25", ";3,25")),
    "row 13 has 2 cells": ("a.csv", format_rows(ROWS).replace(",3.25", "")),
    "row 13, column 2 is empty, NaN": ("a.csv", format_rows(ROWS).replace(",3.25", ",nan")),
    "has no class names.*data.class_names": ("a.csv", format_rows(row[1:] for row in ROWS[1:])),
    "has no rows": ("a.csv", ""),
    "each of the 16 classes, in their order, but it has 15": ("a.npy", TABLE[1:]),
    "a row of numbers per sample or class, not object": ("a.npy", TABLE.astype(object)),
    "Texts have to be turned into vectors": ("definitions.json", "[]"),
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_descriptions_raise_specific_error(tmp_path, message):
    with pytest.raises(SpotError, match=message):
        load_with_descriptions(tmp_path, *ERROR_CASES[message])
