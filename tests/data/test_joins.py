"""Rows are joined to the correct class vectors, however the files name or number the classes."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bucket import Bucket
from scipy.io import savemat

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.sources import load_dataset
from spot_jax.data.splits.episodes import build_episodes
from spot_jax.data.tables.frames import make_class_table, make_row_table
from spot_jax.errors import SpotError
from spot_jax.runtime import storage
from spot_jax.runtime.staging import load_splits_from_anywhere

NAMES = np.array(["oak", "elm", "A", "a", "fir", "box", "bay", "猫", "lime", "pine"], object)
rng = np.random.default_rng(0)
VECTORS, WORD_VECTORS = (rng.random((10, n), np.float32) for n in (4, 6))
Y = np.repeat(np.arange(8), 6)
X = rng.random((len(Y), 3), np.float32)
ROWS, CLASSES = pd.DataFrame(X, columns=list("fgh")), pd.DataFrame(VECTORS, columns=list("abcd"))
ORDER = [3, 4, 5, 6, 7, 8, 9, 0, 1, 2]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_arguments(**settings):
    return [f"--config.data.{key}={value}" for key, value in ({"dir": "."} | settings).items()]


def load_test_dataset(config="custom", **settings):
    return load_dataset(resolve(parse_config(config, make_arguments(**settings))).data)


def write_tables(rows=None, classes=None):
    rows = ROWS.assign(label=NAMES[Y]) if rows is None else rows
    classes = CLASSES.assign(label=NAMES) if classes is None else classes
    rows.to_csv("features.csv", index=False)
    classes.to_csv("classes.csv", index=False)


def write_lines(name, lines):
    with open(name, "w", encoding="utf-8") as file:  # noqa: PTH123
        print(*lines, sep="\n", file=file)


def assert_joined(dataset):
    np.testing.assert_array_equal(dataset.task.rows.x, X)
    np.testing.assert_array_equal(dataset.task.class_vectors[dataset.task.rows.y], VECTORS[Y])
    assert dataset.task.num_unseen == 2


def test_classes_may_differ_only_in_letter_case():
    write_tables()
    assert_joined(load_test_dataset())


def test_model_distinguishes_case_of_accented_labels():
    vectors = dict(zip(["à", "À", "b", "á"], np.eye(4), strict=True))
    y = np.repeat(["à", "À", "b"], 4)
    x = np.array([vectors[label] for label in y]) + 0.01 * rng.random((12, 4))
    fitted = ZeroShotClassifier().fit(x, y, vectors)
    assert fitted.predict(x[:4]).tolist() == ["à"] * 4
    assert fitted.score(x[:4], ["à", "à", "à", "À"]) == 0.75
    assert fitted.add_classes({"Á": [1, 0, 0, 1]}).unseen_classes_.tolist() == ["Á", "á"]


@pytest.mark.parametrize("first_label", [0, 1])
@pytest.mark.parametrize("form", ["label", "class", "no", "unnamed", "named"])
def test_integer_labels_index_the_classes(form, first_label):
    classes = {"unnamed": CLASSES, "named": CLASSES.assign(label=NAMES)}.get(form)
    if has_label_column := classes is None:
        classes = (
            CLASSES.set_axis(first_label + np.arange(10)).rename_axis(form).reset_index().loc[ORDER]
        )
    write_tables(ROWS.assign(label=Y + float(first_label)), classes)
    assert_joined(
        dataset := load_test_dataset(
            **({"first_label": 1} if first_label and not has_label_column else {})
        )
    )
    note = (
        f"'{form}' of classes.csv numbers"
        if has_label_column
        else f"its first row is {first_label}"
    )
    assert form == "label" or note in dataset.notes[0]


@pytest.mark.parametrize("classes", [CLASSES, CLASSES.assign(label=NAMES)])
def test_labels_that_fit_both_bases_require_first_label(classes):
    write_tables(ROWS.assign(label=Y + 1), classes.loc[[9, *range(9)]])
    with pytest.raises(SpotError, match=r"labels 1 to 8 fit the 10 rows.*data\.first_label"):
        load_test_dataset()
    assert_joined(load_test_dataset(first_label=0))
    assert (
        load_test_dataset(first_label=0).compute_digests()
        != load_test_dataset(first_label=1).compute_digests()
    )


def test_label_equal_to_class_count_implies_base_one():
    write_tables(ROWS.assign(label=Y + 3), CLASSES.loc[[8, 9, *range(8)]])
    assert_joined(load_test_dataset())


@pytest.mark.parametrize("form", ["names_file", "header", "numbers", "descriptions"])
def test_column_per_class_is_named_in_the_error(form):
    write_tables(ROWS.assign(label=Y if form == "numbers" else NAMES[Y]))
    write_lines("names.txt", NAMES)
    np.savetxt("matrix.txt", VECTORS.T)
    CLASSES.set_axis(NAMES).T.to_csv("titled.csv")
    settings = {
        "names_file": {"classes": "matrix.txt", "class_names": "names.txt"},
        "header": {"classes": "titled.csv"},
        "numbers": {"classes": "matrix.txt"},
        "descriptions": {"descriptions": "matrix.txt"},
    }
    with pytest.raises(SpotError, match="columns match the classes, so transpose it"):
        load_test_dataset(**settings[form])


LABEL_FILE_WRITERS = {
    "plain.txt": lambda path: write_lines(path, [*NAMES[Y], ""]),
    "quoted.csv": lambda path: write_lines(path, [f'"{x}"\r' for x in ["label", *NAMES[Y]]]),
    "numbers.txt": lambda path: np.savetxt(path, Y),
    "numbers.npy": lambda path: np.save(path, Y),
    "column.mat": lambda path: savemat(path, {"truth": Y[:, None]}),
}


@pytest.mark.parametrize("name", LABEL_FILE_WRITERS)
def test_labels_are_read_from_a_separate_file(name):
    write_tables()
    np.savetxt("matrix.txt", X, delimiter="\t")
    LABEL_FILE_WRITERS[name](name)
    assert_joined(dataset := load_test_dataset(features="matrix.txt", labels=name))
    assert name in [file["name"] for file in dataset.files]


def test_test_labels_are_read_from_a_separate_file():
    write_tables()
    np.save("held_out.npy", X[:2] / 2)
    write_lines("truth.txt", ["pine", "oak"])
    dataset = load_test_dataset(test="held_out.npy", test_labels="truth.txt")
    assert [dataset.class_names[n] for n in dataset.test.y] == ["pine", "oak"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": "matrix.npy"}, r"separate file are data\.labels"),
        ({"features": "matrix.npy", "labels": "short.txt"}, "has 47 labels, but .* has 48 rows"),
        ({"features": "matrix.npy", "labels": "gap.txt"}, "row 2 has an empty label"),
        ({"labels": "short.txt"}, "Give only one"),
        ({"test_labels": "short.txt"}, r"data\.test, which is unset"),
    ],
)
def test_invalid_label_file_is_rejected(settings, message):
    write_tables()
    np.save("matrix.npy", X)
    write_lines("short.txt", NAMES[Y[1:]])
    write_lines("gap.txt", ["oak", "", *NAMES[Y[2:]]])
    with pytest.raises(SpotError, match=message):
        load_test_dataset(**settings)


def test_label_files_are_staged_from_a_bucket(monkeypatch):
    write_tables(ROWS)
    write_lines("truth.txt", NAMES[Y])
    with Bucket() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.address)
        storage.copy(Path("truth.txt"), storage.parse_location("gs://fake/truth.txt"))
        data = resolve(parse_config("custom", make_arguments(labels="gs://fake/truth.txt"))).data
        splits = load_splits_from_anywhere(data)
        server.shutdown()
    assert_joined(splits.named_splits[0].build_dataset())


@pytest.mark.parametrize(
    ("title", "values"), [("record", 1000 + np.arange(48)[::-1]), ("sample_id", np.arange(48) ** 2)]
)
def test_id_column_is_not_used_as_a_feature(title, values):
    write_tables(ROWS.assign(label=NAMES[Y], **{title: values}))
    with pytest.raises(SpotError, match=f"'{title}' counts the rows or is their id"):
        load_test_dataset()
    assert_joined(load_test_dataset(id_column=title))


def test_class_names_file_labels_matrix_rows():
    ROWS.assign(label=NAMES[Y]).to_csv("features.csv", index=False)
    np.savetxt("matrix.txt", VECTORS)
    with pytest.raises(SpotError, match=r"no class names. Set data\.class_names"):
        load_test_dataset(classes="matrix.txt")
    write_lines("names.txt", NAMES)
    assert_joined(load_test_dataset(classes="matrix.txt", class_names="names.txt"))
    write_lines("classes.txt", [f"{n + 1:6}\t{NAMES[n]}" for n in ORDER])
    assert_joined(load_test_dataset(classes="matrix.txt"))


def test_class_list_defines_unseen_classes():
    write_tables()
    write_lines("unseen.txt", ["a", "box"])
    dataset = load_test_dataset(splits="unseen.txt")
    assert dataset.class_names[dataset.task.num_seen :] == ("a", "box")
    assert dataset.task.num_seen == 6


def test_encoded_label_column_requires_keep_column():
    write_tables(ROWS.assign(label=NAMES[Y], target=Y))
    with pytest.raises(SpotError, match=r"'target' is the label as a number.*data\.ignore_column"):
        load_test_dataset()
    assert_joined(load_test_dataset(ignore_column="target"))
    assert load_test_dataset(keep_column="target").feature_columns == ("f", "g", "h", "target")
    with pytest.raises(SpotError, match="'target' is the label as a number"):
        dataset_from_tables(make_row_table(ROWS.assign(target=Y), Y), make_class_table(VECTORS)[0])


def test_data_frames_and_csv_files_give_same_dataset():
    ROWS.assign(label=NAMES[Y], group=np.arange(len(Y)) // 2).to_csv("features.csv")
    CLASSES.assign(label=NAMES).to_csv("classes.csv")
    rows = pd.read_csv("features.csv")
    (classes, has_integer_labels) = make_class_table(pd.read_csv("classes.csv"))
    assert_joined(dataset := dataset_from_tables(make_row_table(rows, rows.label), classes))
    assert (
        not has_integer_labels
        and dataset.compute_digests() == load_test_dataset().compute_digests()
    )
    np.testing.assert_array_equal(make_row_table(rows, expected=list("hgf")).x, X[:, ::-1])


@pytest.mark.parametrize(
    ("index", "expected"), [(range(10), True), (ORDER, True), (map(str, ORDER), False)]
)
def test_data_frame_index_provides_class_labels(index, expected):
    index = list(index)
    table, has_integer_labels = make_class_table(CLASSES.set_axis(index))
    assert (table.labels, has_integer_labels) == (list(map(str, index)), expected)
    np.testing.assert_array_equal(table.x, VECTORS)


@pytest.mark.parametrize("width", [1, 3])
def test_parallel_class_vectors_are_not_modified(width):
    vectors = np.outer(np.arange(1, 11), np.ones(width))
    write_tables(
        classes=pd.DataFrame(vectors)
        .add_prefix("v")
        .mul(10 if width > 1 else 1)
        .assign(label=NAMES)
    )
    dataset = load_test_dataset()
    assert not dataset.check() and not dataset.notes
    np.testing.assert_array_equal(dataset.task.class_vectors / (10 if width > 1 else 1), vectors)


@pytest.mark.parametrize("has_groups", [False, True])
def test_duplicate_rows_stay_in_same_partition(has_groups):
    y = np.repeat(np.arange(10), 10)
    rows = pd.DataFrame(rng.random((100, 3)), columns=list("fgh")).assign(label=NAMES[y])
    rows = pd.concat([rows] * 3)
    write_tables(rows.assign(group=np.arange(300) // 2) if has_groups else rows)
    dataset = load_test_dataset(splits="random:1")
    assert "are copies of others" in dataset.notes[-1]
    training, test = (rows.unpadded()[0][:, 0] for rows in (dataset.task.rows, dataset.test))
    assert not np.intersect1d(training, test).size
    for episode in (x for episodes in build_episodes(dataset.task, 2, 2, rng) for x in episodes):
        indices = (rows.unpadded()[0] for rows in (episode.task.rows, episode.held_out))
        assert not np.intersect1d(*(training[x] for x in indices)).size


def test_names_are_escaped_when_stdout_cannot_encode_them(monkeypatch):
    write_tables(ROWS.assign(label=NAMES[Y])[:42])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["describe", "--config=custom", *make_arguments()]) == 0
    assert rb"'\u732b'" in sys.stdout.buffer.getvalue()


def write_benchmark(names=NAMES):
    y = np.repeat(np.arange(10), 4)
    savemat("res101.mat", {"features": rng.random((3, 40)), "labels": y + 1})
    rows = np.arange(40)
    split_indices = {
        "trainval_loc": rows[(y < 8) & (rows % 4 > 0)] + 1,
        "test_seen_loc": rows[(y < 8) & (rows % 4 == 0)] + 1,
        "test_unseen_loc": rows[y >= 8] + 1,
    }
    savemat(
        "att_splits.mat",
        {"att": VECTORS.T, "wv": WORD_VECTORS.T, "allclasses_names": names} | split_indices,
    )


@pytest.mark.parametrize("splits", ["att_splits.mat", "random:1"])
@pytest.mark.parametrize("classes", ["words.npy", "att_splits.mat:wv", "words.csv"])
def test_benchmark_split_accepts_other_class_vectors(classes, splits):
    write_benchmark()
    np.save("words.npy", WORD_VECTORS)
    pd.DataFrame(WORD_VECTORS, NAMES).iloc[ORDER].to_csv("words.csv")
    default = load_test_dataset("awa", splits=splits)
    overridden = load_test_dataset("awa", splits=splits, classes=classes)
    order = [list(NAMES).index(name) for name in default.class_names]
    np.testing.assert_array_equal(overridden.task.class_vectors, WORD_VECTORS[order])
    assert overridden.test_ids == default.test_ids and overridden.files != default.files


def test_describe_lists_the_variables(capsys):
    write_benchmark()
    assert main(["describe", "--config=awa", *make_arguments()]) == 0
    assert "att [4 x 10] (used), wv [6 x 10]," in capsys.readouterr().out


def test_unnamed_vectors_are_rejected_when_class_order_is_ambiguous():
    names = np.array([f"{n + 1:03}.tree{'abcdefghij'[n]}" for n in ORDER], object)
    write_benchmark(names)
    np.save("words.npy", WORD_VECTORS)
    with pytest.raises(SpotError, match=r"could be in the order.*data\.class_names"):
        load_test_dataset("awa", descriptions="words.npy")
    write_lines("names.txt", sorted(names))
    dataset = load_test_dataset("awa", descriptions="words.npy", class_names="names.txt")
    np.testing.assert_array_equal(dataset.task.descriptions, WORD_VECTORS[ORDER])
