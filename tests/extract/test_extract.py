import shutil
import socket
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pictures
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from spot_jax.cli import main
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.data.sources import load_dataset
from spot_jax.data.table import read_table
from spot_jax.errors import SpotError
from spot_jax.extract import encode, encoders, load_encoder, needs_encoding
from spot_jax.extract.samples import find_samples


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    attempts = []

    def reject_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    yield
    assert not attempts


@pytest.fixture(scope="module")
def sample_root(tmp_path_factory):
    """A directory with images, models, and the tables extracted from them."""
    sample_root = tmp_path_factory.mktemp("pictures")
    pictures.write_images(sample_root, per_class=5)
    inputs = [
        f"--images={sample_root}/pictures",
        f"--test={sample_root}/new",
        f"--classes={sample_root}/classes.csv",
    ]
    assert (
        main(["extract", *inputs, f"--out={sample_root}/data", *pictures.write_models(sample_root)])
        == 0
    )
    return sample_root


@pytest.fixture
def run_extract(sample_root, tmp_path):
    models = [f"--image-model={sample_root}/resnet", f"--text-model={sample_root}/sentences"]
    return lambda *arguments: main(["extract", f"--out={tmp_path}/out", *models, *arguments])


@pytest.fixture
def embed_spy(monkeypatch):
    """The size of each batch passed to `embed`, and a list of errors to raise after the first."""
    batch_sizes, errors = [], []

    def load_instrumented_encoder(*arguments, **options):
        encoder = load_encoder(*arguments, **options)

        def embed(batch):
            if batch_sizes and errors:
                raise errors.pop()
            batch_sizes.append(len(batch))
            return encoder.embed(batch)

        return replace(encoder, embed=embed)

    monkeypatch.setattr(encoders, "load_encoder", load_instrumented_encoder)
    return batch_sizes, errors


def test_output_loads_with_custom_config(sample_root):
    dataset = load_dataset(
        resolve(parse_config("custom", [f"--config.data.dir={sample_root}/data"])).data
    )
    assert list(dataset.class_names[dataset.task.num_seen :]) == pictures.UNSEEN
    assert (dataset.task.rows.x.shape, dataset.task.class_vectors.shape) == ((40, 32), (10, 12))
    labels = [dataset.class_names[n] for n in dataset.test.y]
    assert [name.split("/")[0] for name in dataset.test_ids] == labels
    assert [record["kind"] for record in dataset.encoders.values()] == ["image", "text"]
    assert len(list((sample_root / "data").iterdir())) == 3


@pytest.mark.parametrize(("name", "source"), [("test", "new"), ("classes", "classes.csv")])
def test_record_rebuilds_encoder(sample_root, name, source):
    stored = read_table(sample_root / f"data/{name}.parquet")
    assert needs_encoding(sample_root / source, stored.encoder["kind"])
    assert not needs_encoding(sample_root / f"data/{name}.parquet", stored.encoder["kind"])
    actual = encode(stored.encoder, [sample_root / source])
    assert (actual.ids, actual.labels) == (stored.ids, stored.labels)
    np.testing.assert_array_equal(actual.x, stored.x)


def test_moved_model_is_accepted_and_changed_model_is_rejected(sample_root, tmp_path):
    stored = read_table(sample_root / "data/test.parquet")
    file = sample_root / "new/black disc/1.png"
    moved = encode(stored.encoder, [file], model=str(pictures.write_image_model(tmp_path)))
    assert (moved.ids, moved.labels) == ([str(file)], None)
    np.testing.assert_allclose(moved.x[0], stored.x[1], rtol=1e-5)
    with pytest.raises(SpotError, match=r"another encoder.*weights"):
        encode(stored.encoder, [file], model=str(pictures.write_image_model(tmp_path, seed=1)))


def test_unreadable_files_are_listed_and_cache_is_kept(
    sample_root, tmp_path, run_extract, embed_spy
):
    source = shutil.copytree(sample_root / "pictures", tmp_path / "pictures")
    truncated_path = source / "blue disc/0.png"
    original_bytes = (source / "blue disc/0.png").read_bytes()
    truncated_path.write_bytes(original_bytes[:200])
    (source / "blue disc/gone.png").symlink_to("nowhere")
    (source / "blue disc/loop").symlink_to(source)
    for name in ("blue disc/notes.txt", "blue disc/.DS_Store", "readme.txt"):
        (source / name).write_text("no picture")
    assert run_extract(f"--images={source}") == 0
    unreadable_ids = sorted(pd.read_csv(tmp_path / "out/unreadable.csv").id)
    assert unreadable_ids == [
        "blue disc/0.png",
        "blue disc/gone.png",
        "blue disc/notes.txt",
        "readme.txt",
    ]
    assert len(read_table(tmp_path / "out/features.parquet").x) == 39

    assert run_extract(f"--classes={sample_root}/classes.csv") == 0
    assert (tmp_path / "out/unreadable.csv").exists()
    truncated_path.write_bytes(original_bytes)
    assert run_extract(f"--images={source}") == 1
    assert run_extract(f"--images={source}", "--overwrite") == 0
    assert sum(embed_spy[0]) == 40 + len(pictures.CLASSES)
    actual, expected = (
        read_table(directory / "features.parquet")
        for directory in (tmp_path / "out", sample_root / "data")
    )
    assert actual.ids == expected.ids
    np.testing.assert_allclose(actual.x, expected.x, rtol=1e-5)


def test_interrupted_extraction_resumes(sample_root, tmp_path, run_extract, embed_spy):
    batch_sizes, errors = embed_spy
    errors.append(SpotError("stopped"))
    assert [run_extract(f"--images={sample_root}/pictures") for _ in range(2)] == [1, 0]
    assert batch_sizes == [32, 8]
    resumed, uninterrupted = (
        read_table(directory / "features.parquet")
        for directory in (tmp_path / "out", sample_root / "data")
    )
    np.testing.assert_array_equal(resumed.x, uninterrupted.x)


def test_clip_vector_is_mean_of_frame_vectors(sample_root, tmp_path, run_extract):
    frames = [Image.new("RGB", (48, 32), colour) for colour in ("red", "blue")]
    for part in ("clips/change", "stills"):
        (tmp_path / part).mkdir(parents=True)
    pictures.write_clip(tmp_path / "clips/change/a.avi", [frames[0]] * 4 + [frames[1]] * 4)
    (tmp_path / "clips/change/b.avi").write_text("no clip")
    for index, frame in enumerate(frames):
        frame.save(tmp_path / f"stills/{index}.png")
    assert run_extract(f"--clips={tmp_path}/clips", "--frames=2", "--format=npz") == 0
    clips = read_table(tmp_path / "out/features.npz")
    stills = encode(read_table(sample_root / "data/test.parquet").encoder, [tmp_path / "stills"])
    assert (clips.ids, clips.encoder["preprocessing"]["frames"]) == (["change/a.avi"], 2)
    assert np.linalg.norm(clips.x - stills.x.mean(axis=0)) < 0.05 * np.linalg.norm(
        np.diff(stills.x, axis=0)
    )
    np.testing.assert_array_equal(encode(clips.encoder, [tmp_path / "clips"]).x, clips.x)


def test_texts_keep_their_ids_labels_and_groups(tmp_path, run_extract):
    text = 'Reviews\nID;Text;Label;Group\n=1;"red, a; disc\nof";NA;g\n\n2;blue;007;h\n'
    (tmp_path / "texts.csv").write_text(text)
    assert run_extract(f"--texts={tmp_path}/texts.csv", "--format=csv") == 0
    table = read_table(tmp_path / "out/features.csv")
    assert (table.ids, table.labels, table.groups) == (["=1", "2"], ["NA", "007"], ["g", "h"])
    (tmp_path / "lines.txt").write_text("red, a; disc of\n\nblue\n")
    lines = encode(table.encoder, [tmp_path / "lines.txt"])
    assert lines.ids == ["1", "3"]
    np.testing.assert_array_equal(lines.x, table.x)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nOne, two\nThree; four, five\n", {"1": "One, two", "2": "Three; four, five"}),
        ('\ufeffText\r\n"One, two"\r\na | b\r\n', {"1": "One, two", "2": "a | b"}),
        ('label\ttext\na\t"Hi" he said\nb\t"x\n""y"""\n', {"1": "Hi he said", "2": 'x\n"y"'}),
        (",label,text\n0,a,One\n9,b,Two\n", {"0": "One", "9": "Two"}),
        ("label,text\na,One,\n", {"1": "One"}),
    ],
)
def test_punctuation_in_texts_is_not_parsed_as_delimiter(tmp_path, content, texts):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert {
        sample.id: sample.content for sample in find_samples(tmp_path / "a.csv", "text")
    } == texts


@pytest.mark.parametrize("title", ["", "Animals\n"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("zebra,A horse, striped\n", "has 3 cells"),
        ('a,"One\nb,Two\n', "opens a quote"),
        ('a,"One\nb,Two\nc,"Three"\nd,Four\n', "opens a quote"),
    ],
)
def test_extra_cell_or_unclosed_quote_is_rejected(tmp_path, title, rows, message):
    (tmp_path / "a.csv").write_text(f"{title}label,text\n{rows}")
    with pytest.raises(SpotError, match=f" {2 + bool(title)} {message}"):
        find_samples(tmp_path / "a.csv", "text")


def test_label_and_text_column_names_can_be_overridden(tmp_path, run_extract, capsys):
    (tmp_path / "a.csv").write_text("intent,utterance,text\nhot,red,x\ncold,blue,x\n")
    (tmp_path / "classes.csv").write_text("label,text\nhot,red\ncold,blue\n")
    inputs = [f"--texts={tmp_path}/a.csv", f"--classes={tmp_path}/classes.csv"]
    assert run_extract(*inputs, "--label-column=kind") == 1
    assert "Its columns are 'intent'" in capsys.readouterr().err
    assert run_extract(*inputs, "--label-column=intent", "--text-column=utterance") == 0
    rows, classes = (read_table(tmp_path / f"out/{n}.parquet") for n in ("features", "classes"))
    assert rows.labels == ["hot", "cold"]
    np.testing.assert_array_equal(rows.x, classes.x)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npz"])
def test_side_tables_store_texts_and_load_with_custom_config(tmp_path, run_extract, suffix):
    files = {
        "texts": "label,text\nhot,red\ncold,blue\n",
        "classes": "label,text\nhot,red\ncold,blue\nmild,green\n",
        "unlabelled": "label,text\nunknown,blue\nhot,red\n",
        "candidates": 'label,text\nmild,"green, disc"\nhot,red\n',
        "examples": "label,text\nmild,green\n",
    }
    for name, content in files.items():
        (tmp_path / f"{name}.csv").write_text(content)
    assert (
        run_extract(*(f"--{name}={tmp_path}/{name}.csv" for name in files), f"--format={suffix}")
        == 0
    )
    path = tmp_path / f"out/candidates.{suffix}"
    readers = {"parquet": pd.read_parquet, "csv": pd.read_csv, "npz": lambda p: dict(np.load(p))}
    assert list(readers[suffix](path)["text"]) == ["green, disc", "red"]
    assert not needs_encoding(path, "text")
    dataset = load_dataset(
        resolve(parse_config("custom", [f"--config.data.dir={path.parent}"])).data
    )
    side = dataset.side
    np.testing.assert_allclose(side.unlabelled, dataset.task.rows.x[::-1], atol=1e-6)
    assert (side.candidates.y.tolist(), side.examples.y.tolist()) == ([2, 0], [2])


def test_unlabelled_images_keep_ids_and_drop_directory_labels(sample_root, tmp_path, run_extract):
    assert run_extract(f"--images={sample_root}/pictures", f"--unlabelled={sample_root}/new") == 0
    table = read_table(tmp_path / "out/unlabelled.parquet")
    assert (table.ids, table.labels) == (read_table(sample_root / "data/test.parquet").ids, None)


def test_missing_labels_log_warning(tmp_path, run_extract, capsys):
    (tmp_path / "a.csv").write_text("category,text\na,red\n")
    assert run_extract(f"--texts={tmp_path}/a.csv") == 0
    assert "neither a column 'label'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "green disc,",
            "green disk,",
            "(green disc/0.png) has the label 'green disc', which has no",
        ),
        ("green disc,", "red disc,", "row 4 repeats the class 'red disc' of row 2"),
        ("A picture of red disc", "", "row 2 has an empty text"),
        ("A picture of red disc", "Red, and round", "row 2 has 3 cells"),
        ("label,", "name,", "columns 'label' and 'text'"),
    ],
)
def test_invalid_class_table_is_rejected_before_encoding(
    sample_root, tmp_path, run_extract, capsys, old, new, message
):
    (tmp_path / "classes.csv").write_text(
        (sample_root / "classes.csv").read_text().replace(old, new)
    )
    assert run_extract(f"--images={sample_root}/pictures", f"--classes={tmp_path}/classes.csv") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_input_is_never_overwritten(sample_root, run_extract, capsys):
    assert (
        run_extract(
            f"--classes={sample_root}/classes.csv",
            f"--out={sample_root}",
            "--format=csv",
            "--overwrite",
        )
        == 1
    )
    assert "the inputs" in capsys.readouterr().err


def test_error_names_missing_extra(sample_root, run_extract, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run_extract(f"--classes={sample_root}/classes.csv") == 1
    assert "spot_jax[text]" in capsys.readouterr().err


class Synthetic(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, feature, examples, **options):
        self._feature, self._examples = feature, examples
        super().__init__(file_format="array_record", **options)

    def _info(self):
        label = tfds.features.ClassLabel(names=pictures.CLASSES)
        features = tfds.features.FeaturesDict({"content": self._feature, "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for index, (content, label) in enumerate(self._examples):
            yield index, {"content": content, "label": label}


@pytest.mark.parametrize("kind", ["image", "clip", "text"])
def test_tfds_vectors_match_file_vectors(sample_root, tmp_path, run_extract, monkeypatch, kind):
    expected = read_table(sample_root / f"data/{'classes' if kind == 'text' else 'test'}.parquet")
    files = [str(sample_root / "new" / name) for name in expected.ids]
    feature, contents = {
        "image": (tfds.features.Image(), files),
        "clip": (tfds.features.Sequence(tfds.features.Image()), [[file] * 3 for file in files]),
        "text": (tfds.features.Text(), pd.read_csv(sample_root / "classes.csv").text),
    }[kind]
    builder = Synthetic(
        feature, zip(contents, expected.labels, strict=True), data_dir=tmp_path / "tfds"
    )
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    reference = builder.data_dir if kind == "image" else "synthetic"
    assert run_extract(f"--tfds={reference}", "--split=other") == 1
    assert run_extract(f"--tfds={reference}", "--test=train[:3]") == 0
    table = read_table(tmp_path / "out/features.parquet")
    nearest = np.linalg.norm(table.x[:, None] - expected.x[None], axis=2).argmin(axis=1)
    assert sorted(nearest) == list(range(len(expected.x)))
    np.testing.assert_allclose(table.x, expected.x[nearest], rtol=1e-5, atol=1e-6)
    assert table.labels == [expected.labels[n] for n in nearest]
    assert table.encoder["kind"] == kind
    assert len(read_table(tmp_path / "out/test.parquet").x) == 3
    assert "tensorflow" not in sys.modules
