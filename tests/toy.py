"""A small benchmark whose features depend on its class vectors, and settings for fast runs."""

import hdf5storage
import numpy as np
from scipy.io import savemat

from spot_jax.config import load_config, override, resolve
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows, Task
from spot_jax.method.recipes import build_recipe

NUM_SEEN, NUM_UNSEEN, ROWS_PER_CLASS, WIDTH, NUM_ATTRIBUTES = 20, 5, 20, 16, 4
SMALL_SETTINGS = {
    "precision": "float32",
    "generator.name": "wgan",
    "generator.candidates": 16,
    "generator.steps": 60,
    "generator.hidden": 32,
    "generator.noise": 4,
    "generator.learning_rate": 0.003,
    "selector.steps": 4,
    "selector.layers": 1,
    "selector.heads": 2,
    "selector.width": 8,
    "selector.budget": 8,
}
FEWER_EPISODES = {"episodes.scoring": 1, "episodes.reward": 2}


def make_variables(seed=0):
    """Returns the variables of both benchmark files. Classes 1, 6, 11, 16 and 21 are unseen."""
    rng = np.random.default_rng(seed)
    class_count = NUM_SEEN + NUM_UNSEEN
    vectors = rng.standard_normal((class_count, NUM_ATTRIBUTES))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    labels = np.tile(np.arange(class_count), ROWS_PER_CLASS)
    means = vectors @ rng.standard_normal((NUM_ATTRIBUTES, WIDTH))
    features = np.maximum(2 + means[labels] + 0.3 * rng.standard_normal((len(labels), WIDTH)), 0)
    is_unseen, is_test_row = labels % 5 == 0, np.arange(len(labels)) >= 15 * class_count
    return {
        "features": features.T,
        "labels": labels + 1,
        "att": vectors.T,
        "allclasses_names": np.array([f"class {n + 1}" for n in range(class_count)], object),
        "trainval_loc": np.flatnonzero(~is_unseen & ~is_test_row) + 1,
        "test_seen_loc": np.flatnonzero(~is_unseen & is_test_row) + 1,
        "test_unseen_loc": np.flatnonzero(is_unseen) + 1,
    }


def write_benchmark(directory, content=None, v73=False):
    content = dict(make_variables() if content is None else content)
    feature_variables = {key: content.pop(key) for key in ("features", "labels") if key in content}
    directory.mkdir(parents=True, exist_ok=True)
    paths = directory / "res101.mat", directory / "att_splits.mat"
    for path, arrays in zip(paths, (feature_variables, content), strict=True):
        if v73:
            hdf5storage.savemat(str(path), arrays, oned_as="column", store_python_metadata=False)
        else:
            savemat(path, arrays, oned_as="column")
    return paths


def make_task(seed=0):
    """Returns the toy task, and the rows of its unseen classes."""
    content = make_variables(seed)
    order = np.argsort(np.arange(NUM_SEEN + NUM_UNSEEN) % 5 == 0, kind="stable")
    x, y = content["features"].T, np.argsort(order)[content["labels"] - 1]
    seen, unseen = (Rows.of(x[mask], y[mask]) for mask in (y < NUM_SEEN, y >= NUM_SEEN))
    return Task(seen, content["att"].T[order].astype(np.float32), NUM_SEEN), unseen


def make_settings(recipe="default", **overrides):
    extra = FEWER_EPISODES if recipe == "default" else {}
    return (
        SMALL_SETTINGS | extra | {key.replace("__", "."): value for key, value in overrides.items()}
    )


def make_config(recipe="default", **overrides):
    result = load_config(f"cub:{recipe}")
    for key, value in make_settings(recipe, **overrides).items():
        override(result, key, str(value))
    return result


def make_arguments(directory, **overrides):
    flags = (f"--config.{key}={value}" for key, value in make_settings(**overrides).items())
    return ["--config=cub", f"--config.data.dir={directory}", *flags]


def make_recipe(name="default", **overrides):
    return build_recipe(resolve(make_config(name, **overrides)), "float32")


def train_loop(name, loop):
    """Runs a loop without a workdir. `Stages` caches by name, so each call uses a new one."""
    return Stages(0).train(name, loop)
