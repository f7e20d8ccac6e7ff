"""Simulated input files for `commands.py`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.io import savemat
from sklearn.linear_model import RidgeCV
from sklearn.metrics import pairwise_distances_argmin

from spot_jax.data.table_writer import write_table
from spot_jax.model.files import load_model

ROWS_PER_CLASS, FEATURE_WIDTH, VECTOR_WIDTH, MAX_TEST_CLASSES = 50, 512, 64, 2000
# The words of the simulated texts.
VOCABULARY = """Time every command beside the Python call that does the same on a small and a large
task. Each is a new process without a compilation cache. The inputs are simulated and texts and
pictures need the default models in the hub's cache. A step may need the outputs of earlier ones."""


class TaskSize(NamedTuple):
    num_seen: int
    num_unseen: int
    rows_per_class: int
    width: int
    text_count: int
    image_count: int


SIZES = {
    "small": TaskSize(20, 5, 30, 64, 100, 10),
    "large": TaskSize(300, 80, 100, 1024, 10_000, 400),
}


def simulate_classes(rng, class_count, width):
    """Returns class vectors and class means: a random MLP of the vectors, plus noise."""
    vectors = rng.standard_normal((class_count, VECTOR_WIDTH), np.float32)
    hidden = np.tanh(vectors @ rng.standard_normal((VECTOR_WIDTH, FEATURE_WIDTH)) / 8)
    means = hidden @ rng.standard_normal((FEATURE_WIDTH, width)) / 16
    return vectors, means + rng.standard_normal(means.shape)


def write_task(directory: Path, num_seen: int, num_unseen: int) -> float:
    """Writes a simulated task. Returns ridge regression's ZSL in its better direction."""
    rng = np.random.default_rng(0)
    vectors, means = simulate_classes(rng, num_seen + num_unseen, FEATURE_WIDTH)
    y = np.arange(num_seen).repeat(ROWS_PER_CLASS)
    unseen_y = num_seen + rng.permutation(num_unseen)[:MAX_TEST_CLASSES].repeat(2)
    x, unseen_x, seen_x = (
        np.float32(means[labels] + 4 * rng.standard_normal((len(labels), FEATURE_WIDTH)))
        for labels in (y, unseen_y, y[::25])
    )
    np.savez(directory / "features.npz", features=x, labels=y)
    np.savez(
        directory / "test.npz", features=np.r_[unseen_x, seen_x], labels=np.r_[unseen_y, y[::25]]
    )
    np.savez(directory / "classes.npz", features=vectors, labels=np.arange(num_seen + num_unseen))
    ridge = RidgeCV(10.0 ** np.arange(6))
    spaces = (
        (ridge.fit(x, vectors[y]).predict(unseen_x), vectors[num_seen:]),
        (unseen_x, ridge.fit(vectors[y], x).predict(vectors[num_seen:])),
    )
    predictions = (
        num_seen + pairwise_distances_argmin(*space, metric="cosine") for space in spaces
    )
    return 100 * max(np.mean(predicted == unseen_y) for predicted in predictions)


def write_command_inputs(directory: Path, size_name: str) -> None:
    """Writes every file that the steps of `commands.py` read."""
    size = SIZES[size_name]
    rng, class_count = np.random.default_rng(1), size.num_seen + size.num_unseen
    vectors, means = simulate_classes(rng, class_count + 5, size.width)
    seen, unseen = np.split(np.arange(class_count), [size.num_seen])
    labels = {
        "features": seen.repeat(size.rows_per_class),
        "test": np.r_[seen.repeat(size.rows_per_class // 5), unseen.repeat(size.rows_per_class)],
        "extra": np.arange(class_count).repeat(size.rows_per_class // 2),
        "written": unseen.repeat(size.rows_per_class),
        "few": unseen.repeat(3),
    }
    rows = {n: np.float32(means[y] + rng.normal(0, 4, means[y].shape)) for n, y in labels.items()}
    rows |= {"classes": vectors[:class_count], "more": vectors[class_count:]}
    labels |= {"classes": np.arange(class_count), "more": class_count + np.arange(5)}
    for name, x in rows.items():
        np.savez(directory / f"{name}.npz", features=x, labels=labels[name])

    x, y = (np.concatenate([part["features"], part["test"]]) for part in (rows, labels))
    training, test = np.split(np.arange(1, len(y) + 1), [len(labels["features"])])
    is_seen = labels["test"] < size.num_seen
    split_indices = {
        "trainval": training,
        "test_seen": test[is_seen],
        "test_unseen": test[~is_seen],
    }
    (directory / "CUB").mkdir()
    savemat(directory / "CUB/res101.mat", {"features": x.T, "labels": y[:, None] + 1})
    split_indices = {f"{name}_loc": indices[:, None] for name, indices in split_indices.items()}
    savemat(directory / "CUB/att_splits.mat", {"att": vectors[:class_count].T} | split_indices)

    words = VOCABULARY.split()
    texts = [" ".join(rng.choice(words, rng.integers(3, 20))) for _ in range(size.text_count)]
    lines = ["label,text", *(f"class {n % 10},{text}" for n, text in enumerate(texts))]
    (directory / "texts.csv").write_text("\n".join(lines))
    for index in range(size.image_count):
        (class_directory := directory / f"pictures/class {index % 5}").mkdir(
            parents=True, exist_ok=True
        )
        noise_image = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        noise_image.resize((640, 480)).save(class_directory / f"{index}.jpg")


def write_random_rows(path: Path, model_directory: Path, row_count: int) -> None:
    """Writes rows of the model's width, in the format of the suffix of `path`."""
    model = load_model(model_directory)
    width = model.space.feature_width
    x = np.random.default_rng(0).random((row_count, width), np.float32).round(4)
    if path.suffix == ".npy":
        np.save(path, x)
        return
    column_names = model.card.feature_columns or [f"f{n}" for n in range(width)]
    batches = np.array_split(x, -(-row_count // 5000))
    write_table(path, (dict(zip(column_names, batch.T.copy(), strict=True)) for batch in batches))
