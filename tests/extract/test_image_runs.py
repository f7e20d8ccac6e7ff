"""From image directories and class names to a model, its report and a benchmark directory."""

import base64
import io
import shutil
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pictures
import pytest
from pages import ReportPage
from PIL import Image
from scipy.io import loadmat, savemat

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.data.sources import load_dataset
from spot_jax.data.table import Table, read_table
from spot_jax.extract import default_models, encode, extraction, load_encoder
from spot_jax.extract.base import Encoder
from spot_jax.extract.class_texts import ClassTexts
from spot_jax.extract.domains import add_domain

SIGLIP, VIT = (str(Path(__file__).parents[1] / "data/encoders" / x) for x in ("siglip", "vit"))
SETTINGS = ["generator.candidates=16", "classifier.name=discriminant", "selector.name=rule"]
SETTINGS += ["selector.fallback=false", "episodes.scoring=1", "episodes.reward=1"]


def encode_texts(texts):
    return encode(load_encoder("text", SIGLIP).record, texts).x


def train_model(root, workdir, *settings):
    flags = [f"--config.{x}" for x in (f"data.dir={root}/data", *SETTINGS, *settings)]
    assert main(["train", "--config=custom", f"--workdir={workdir}", *flags]) == 0
    return [x for tag, x in ReportPage(workdir / "report.html").tags if tag == "img"]


@pytest.fixture(scope="module", autouse=True)
def use_tiny_default_model():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(default_models, "SHARED_MODEL", SIGLIP)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory, use_tiny_default_model):
    root = tmp_path_factory.mktemp("images")
    pictures.write_images(root)
    (root / "pictures/red stripes").rename(root / "pictures/Red_Stripes")
    (root / "new/red stripes").rename(root / "new/Red_Stripes")
    shutil.copytree(root / "new", unlabelled := root / 'a "b" #c?')
    (root / "names.txt").write_text("\n".join(pictures.CLASSES))
    inputs = {"images": "pictures", "test": "new", "classes": "names.txt", "unlabelled": unlabelled}
    flags = [f"--{flag}={root / path}" for flag, path in (inputs | {"out": "data"}).items()]
    with mock.patch.object(extraction, "add_domain", lambda _, __, classes, ___: classes):
        assert main(["extract", *flags]) == 0
    train_model(root, root / "run")
    return root


def test_names_and_images_get_one_model_and_the_photo_template(root):
    classes, features = (read_table(root / f"data/{x}.parquet") for x in ("classes", "features"))
    assert classes.encoder["weights"] == features.encoder["weights"]
    assert classes.labels == [x.replace("red stripes", "Red_Stripes") for x in pictures.CLASSES]
    expected = encode_texts([f"a photo of a {name}." for name in pictures.CLASSES])
    np.testing.assert_allclose(classes.x, expected, atol=1e-6)


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "red_disc\r\n\r\n blue \r\n"),
        ("a.txt", "\ufeffName\nred disc\nblue"),
        ("a.txt", "1 001.red_disc\n2 002.blue\n"),
        ("a.csv", "Label\nred disc\nblue\n"),
        ("a.csv", "label;text\n1;red disc\n2;blue\n"),
    ],
)
def test_class_lists_take_the_template(name, content, tmp_path):
    (tmp_path / name).write_text(content, "utf-8")
    flags = [f"--classes={tmp_path / name}", f"--out={tmp_path}/out", f"--image-model={SIGLIP}"]
    assert main(["extract", *flags, "--template=black {} {0}"]) == 0
    expected = encode_texts(["black red disc {0}", "black blue {0}"])
    np.testing.assert_allclose(read_table(tmp_path / "out/classes.parquet").x, expected, atol=1e-6)


@pytest.mark.parametrize(
    "content, template, message",
    [
        ("1\n2\n", "{}", "a name in words"),
        ("a\tb\n", "{}", "tab-separated"),
        ("red\nRed\nred\n", "{}", "red"),
        ("red\n", "a photo", "must contain {}"),
    ],
)
def test_invalid_class_list_is_rejected(content, template, message, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(content)
    flags = [f"--classes={tmp_path}/a.txt", f"--out={tmp_path}/out", f"--template={template}"]
    assert main(["extract", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_ambiguous", [True, False])
def test_template_names_the_domain_only_if_that_helps(is_ambiguous):
    words, names = ["crane", "swift", "bird"], ["crane", "swift"]

    def embed(texts):
        counts = np.array([[word in text for word in words] for text in texts], float)
        is_misread = is_ambiguous * (1 - counts[:, 2:])  # Without "bird", both names mean another.
        return np.where(is_misread, counts[:, [1, 0, 2]], counts)

    classes = Table.of("classes", embed(names), names)
    images = Table.of("images", [[1, 0, 2], [0, 1, 2]] * 5, names * 5)
    encoder = Encoder({}, str, embed, 1)
    actual = add_domain(encoder, ClassTexts.from_names(names, "names"), classes, images)
    expected = {"name_template": "a photo of a {}, a type of bird."} if is_ambiguous else None
    assert actual.encoder == expected
    assert (images.x @ actual.x.T).argmax(axis=1).tolist() == [0, 1] * 5


def test_later_classes_take_the_text_tower_of_extracted_images(root, tmp_path):
    shutil.copy(root / "data/features.parquet", tmp_path)
    assert main(["extract", f"--classes={root}/names.txt", f"--out={tmp_path}"]) == 0
    actual, expected = (read_table(x / "classes.parquet").x for x in (tmp_path, root / "data"))
    np.testing.assert_array_equal(actual, expected)


def test_model_without_text_tower_is_paired_with_the_sentence_model():
    assert default_models.choose_model_pair(VIT, None, False) == (VIT, default_models.TEXT_MODEL)


def test_added_names_take_the_models_template(root, tmp_path):
    (tmp_path / "more.txt").write_text("black\n")
    for classes in (["black"], tmp_path / "more.txt", {"black": "a photo of a black."}):
        model = ZeroShotClassifier.load(root / "run").add_classes(classes).model_
        expected = encode_texts(["a photo of a black."])
        np.testing.assert_allclose(model.weights["class_vectors"][-1:], expected, atol=1e-6)
    assert "pictures" not in (root / "run/model/model.json").read_text()


def test_report_links_mistaken_and_selected_images_and_embeds_none(root):
    images = train_model(root, root / "run")
    paths = [(root / "run" / unquote(x["src"])).resolve() for x in images]
    assert all(
        path.is_file() and path.match(x["alt"]) for path, x in zip(paths, images, strict=True)
    )
    assert {path.parents[1].name for path in paths} == {"new", 'a "b" #c?'}
    predictions = pd.read_csv(root / "run/test_predictions.csv", index_col="id")
    first = predictions.loc[images[0]["alt"]]
    assert first.label != first.given_label
    assert "base64" not in (root / "run/report.html").read_text()


def test_candidates_list_every_unlabelled_row_without_its_features(root):
    table = pd.read_csv(root / "run/candidates.csv")
    real = table[table.source == -3]
    assert real.id.tolist() == read_table(root / "data/unlabelled.parquet").ids
    assert 0 < real.kept.sum() < len(real) and (real.kept == (real.score > 0)).all()
    assert not table.duplicated(["label", "candidate"]).any()
    with np.load(root / "run/candidates.npz") as arrays:
        assert "real_features" not in arrays
        assert (np.isnan(arrays["features"]).all(axis=1) == (table.source < 0)).all()


def test_finished_run_embeds_images_and_keeps_rows_on_request(root, tmp_path):
    workdir = shutil.copytree(root / "run", tmp_path / "run")
    images = train_model(root, workdir, "embed_images=true", "keep_training_rows=true")
    prefix, _, content = images[0]["src"].partition(",")
    assert prefix == "data:image/jpeg;base64"
    actual = np.mean(Image.open(io.BytesIO(base64.b64decode(content))), axis=(0, 1))
    original = np.array(Image.open(root / "new" / images[0]["alt"]))[:, 4:-4]
    np.testing.assert_allclose(actual, original.mean(axis=(0, 1)), atol=4)
    assert len(ZeroShotClassifier.load(workdir).model_.training["rows"]["x"]) == 80
    with np.load(workdir / "candidates.npz") as arrays:
        assert np.isfinite(arrays["features"]).all() and len(arrays["real_features"])
    assert not any(x["src"].startswith("data:") for x in train_model(root, workdir))


@pytest.mark.parametrize("order_source", ["image_files", "images.txt"])
def test_benchmark_follows_the_published_row_order(order_source, tmp_path, capsys):
    names, labels, rng = ["002.b_B", "001.a"], [2, 1, 2, 1, 1], np.random.default_rng(0)
    files = [f"{names[y - 1]}/{n}.png" for n, y in zip((4, 3, 0, 1, 2), labels, strict=True)]
    for name in files:
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        pictures.draw_image("red disc", rng).save(path)
    variables = {"features": np.ones((3, 5)), "labels": labels}
    if order_source == "image_files":
        variables["image_files"] = np.array([f"/other/{name}" for name in files], object)
    else:
        (tmp_path / "images.txt").write_text("".join(f"{n} {x}\n" for n, x in enumerate(files)))
    savemat(tmp_path / "res101.mat", variables, oned_as="column")
    splits = {"att": np.eye(2), "allclasses_names": np.array(names, object)}
    savemat(
        tmp_path / "att_splits.mat",
        splits | {"trainval_loc": [2, 4], "test_seen_loc": [5], "test_unseen_loc": [1, 3]},
    )
    flags = [f"--benchmark={tmp_path}/res101.mat", f"--images={tmp_path}/images"]
    flags += [f"--out={tmp_path}/out", f"--image-model={VIT}", "--overwrite"]
    assert main(["extract", *flags]) == 0
    expected = encode(load_encoder("image", VIT).record, [tmp_path / "images" / x for x in files]).x
    actual = loadmat(tmp_path / "out/features.mat")
    np.testing.assert_allclose(actual["features"], expected, atol=1e-5)
    assert actual["labels"].ravel().tolist() == labels
    data = [f"--config.data.dir={tmp_path}/out", "--config.data.features=features.mat"]
    dataset = load_dataset(resolve(parse_config("cub", data)).data)
    np.testing.assert_allclose(
        dataset.restore_offset(dataset.task.rows.x), expected[[1, 3]], atol=1e-5
    )
    (tmp_path / "images" / files[0]).unlink()
    assert main(["extract", *flags]) == 1
    assert f"{tmp_path}/images" in capsys.readouterr().err
