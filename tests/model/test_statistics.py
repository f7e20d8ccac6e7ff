"""A model holds class statistics in place of its rows, unless it is asked to keep them."""

import jax
import numpy as np
import pytest
from flax import serialization
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import KFold, cross_val_score
from test_side_updates import SEEN, SETTINGS, UNSEEN, VECTORS, sample_rows, write_rows

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main
from spot_jax.core.linear import normalize_rows
from spot_jax.core.surrogates import sample_surrogates, summarize_rows
from spot_jax.core.types import Rows
from spot_jax.model.statistics import add_surrogate_rows, has_rows
from spot_jax.model.task import retrain_on_generated_pool

TRAINING, TEST = sample_rows(SEEN, 30, 1), sample_rows(range(30), 20, 2)
SIDE = {"unlabelled": sample_rows(range(28), 12, 3)[0], "examples": sample_rows(UNSEEN[:1], 6, 4)}


def fit_estimator(training=TRAINING, keep=False, **side):
    settings = SETTINGS | {"classifier.name": "discriminant+plain", "keep_training_rows": keep}
    return ZeroShotClassifier(settings=settings).fit(*training, VECTORS[:28], **side)


def compute_distance_to_stored(directory, x):
    """The least distance from a raw row to any stored vector, in the model's feature space."""
    projected = ZeroShotClassifier.load(directory).model_.space.rows(Rows.from_raw(x)).x
    trees = [serialization.msgpack_restore(x.read_bytes()) for x in directory.glob("*.msgpack")]
    arrays = [x for x in jax.tree.leaves(trees) if np.shape(x)[1:] == projected.shape[1:]]
    return cdist(np.vstack(arrays), projected).min() / projected.std(axis=0).sum()


@pytest.mark.parametrize("keep", [False, True])
def test_saved_model_holds_rows_only_on_request(keep, tmp_path):
    fit_estimator(keep=keep, **SIDE).save(tmp_path)
    for x in (TRAINING[0], SIDE["unlabelled"], SIDE["examples"][0]):
        distance = compute_distance_to_stored(tmp_path, x)
        assert distance < 1e-5 if keep else distance > 0.01


@pytest.mark.parametrize("row_count", [1, 2, 30], ids="{} rows a class".format)
def test_surrogates_have_class_means_and_pooled_covariance_of_rows(row_count):
    training = sample_rows(SEEN, row_count, 1)
    real = fit_estimator(training, keep=True).model_.training["rows"]
    surrogate = add_surrogate_rows(fit_estimator(training).model_).training["rows"]

    def compute_moments(x, y):
        means = np.array([x[y == label].mean(axis=0) for label in SEEN])
        return np.bincount(y), means, (x - means[y]).T @ (x - means[y]) / len(x)

    for actual, expected in zip(compute_moments(**surrogate), compute_moments(**real), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("side", [{}, SIDE], ids=["inductive", "side information"])
def test_new_classes_without_rows_match_those_with_rows(side):
    new_classes = dict(zip((28, 29), VECTORS[28:], strict=True))
    stripped, full = (fit_estimator(keep=x, **side).add_classes(new_classes) for x in (False, True))
    assert not has_rows(stripped.model_) and has_rows(full.model_)
    assert (stripped.predict(TEST[0]) == full.predict(TEST[0])).mean() > 0.93
    assert stripped.score(*TEST) > full.score(*TEST) - 0.03


def test_surrogates_are_as_hard_to_classify_as_heavy_tailed_rows(execution_path):
    rng = np.random.default_rng(0)
    x, y = sample_rows(SEEN, 50, 1)
    x = np.where(rng.random((len(y), 1)) < 0.2, rng.permutation(x), x)
    surrogates = sample_surrogates(rng, summarize_rows(x, y))
    real, surrogate = (
        cross_val_score(
            LinearDiscriminantAnalysis(), *rows, cv=KFold(shuffle=True, random_state=0)
        ).mean()
        for rows in ((x, y), surrogates.values())
    )
    assert real < 0.85 and surrogate == pytest.approx(real, abs=0.05)


def test_surrogates_keep_a_class_axis_but_no_outlying_row():
    rng, (x, y) = np.random.default_rng(0), sample_rows(SEEN, 50, 1)
    x[y == 0, 0] += 6 * rng.standard_normal(50)
    x[y == 1, 1] += 40 * (np.arange(50) == 0)
    statistics = summarize_rows(x, y)
    surrogates = sample_surrogates(rng, statistics)
    for label in (0, 2):
        actual = surrogates["x"][surrogates["y"] == label, 0].std()
        assert actual == pytest.approx(x[y == label, 0].std(), rel=0.35)
    outlier = normalize_rows(x[50] - x[y == 1].mean(axis=0))
    assert np.abs(normalize_rows(statistics["class_factors"]) @ outlier).max() < 0.9


def test_model_with_separate_seen_weights_retrains_to_itself(monkeypatch):
    monkeypatch.setattr("spot_jax.method.tuning._MIN_GROUP_CLASSES", 2)
    model = fit_estimator(keep=True).model_
    assert any(x["seen_weight"] != x["weight"] for x in model.weights["tuning"].values())
    actual = retrain_on_generated_pool(model)[0]["classifier"]["kernel"]
    expected = model.weights["classifier"]["kernel"]
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def test_examples_accumulate_without_rows_and_repeats_are_skipped():
    estimator, (x, y) = fit_estimator(), SIDE["examples"]
    for indices in (slice(3), slice(3), slice(3, None)):
        estimator.adapt(examples=(x[indices], y[indices]))
    stored = estimator.model_.training["side"]["statistics"]["examples"]
    assert stored["counts"].tolist() == [6]
    expected = estimator.model_.space.rows(Rows.from_raw(x)).x.mean(axis=0)
    np.testing.assert_allclose(stored["means"][0], expected, atol=1e-4)


def test_predict_saves_rows_only_with_its_flag(tmp_path, capsys):
    fit_estimator(keep=True).save(tmp_path / "full")
    rows = write_rows(tmp_path / "rows.csv", *TEST)

    def save_model(source, name, *flags):
        options = [f"--save-model={tmp_path / name}", f"--out={tmp_path / name}.csv", *flags]
        return main(["predict", str(tmp_path / source), str(rows), *options])

    assert save_model("full", "stripped") == save_model("full", "kept", "--keep-training-rows") == 0
    assert compute_distance_to_stored(tmp_path / "stripped", TRAINING[0]) > 0.01
    assert compute_distance_to_stored(tmp_path / "kept", TRAINING[0]) < 1e-5
    assert save_model("stripped", "again", "--keep-training-rows") == 1
    assert "has no training rows to keep" in capsys.readouterr().err
