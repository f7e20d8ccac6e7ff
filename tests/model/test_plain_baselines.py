"""The default model is not worse than a short script, and side information does it no harm."""

import copy
import itertools
import json

import numpy as np
import own
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import cosine_similarity

from spot_jax import ZeroShotClassifier, cli

# Without the two iterative members, which take most of the time.
SETTINGS = {"classifier.name": "discriminant+plain", "generator.candidates": 32}


class LinearData:
    """30 classes, of which 24 are seen. A class mean is linear in its vector, plus a residual."""

    def __init__(self):
        self.rng = np.random.default_rng(1)
        self.vectors = self.rng.standard_normal((30, 6))
        self.means = self.vectors @ self.rng.standard_normal((6, 24)) / 2
        self.means += 0.5 * self.rng.standard_normal(self.means.shape)

    def sample_rows(self, classes, row_count):
        y = np.repeat(classes, row_count)
        return self.means[y] + 1.3 * self.rng.standard_normal((len(y), 24)), y


@pytest.fixture(scope="module")
def fitted_model():
    data = LinearData()
    classifier = ZeroShotClassifier(settings=SETTINGS)
    return classifier.fit(*data.sample_rows(range(24), 30), data.vectors)


def test_model_matches_ridge_under_shared_drift():
    rng = np.random.default_rng(0)
    vectors = np.array([np.eye(3)[list(x)].ravel() for x in itertools.product(range(3), repeat=3)])
    y = np.arange(27).repeat(16)
    x = vectors[y] @ rng.normal(0, 0.3, (9, 16)) + rng.normal(0, 0.03, (len(y), 16))
    x += rng.normal(0, 4, (len(y), 3)) @ rng.standard_normal((3, 16))
    is_training = (y % 5 > 0) & (np.arange(len(y)) % 16 < 12)
    training, test = ((x[mask], y[mask]) for mask in (is_training, ~is_training))
    predicted = Ridge(1e-3).fit(training[0], vectors[training[1]]).predict(test[0])
    assert np.mean(pairwise_distances_argmin(predicted, vectors) == test[1]) > 0.99

    model = ZeroShotClassifier(settings=SETTINGS).fit(*training, vectors)
    assert model.score(*test) > 0.97
    assert model.results_["baselines"]["ridge"]["validation"]["h"] > 97
    settings = SETTINGS | {"classifier.name": "discriminant"}
    assert ZeroShotClassifier(settings=settings).fit(*training, vectors).score(*test) < 0.7


@pytest.mark.parametrize("seed", range(3))
def test_five_labels_in_shared_space_match_cosine(seed):
    rng, test_y = np.random.default_rng(seed), np.arange(8).repeat(30)
    vectors, y = rng.standard_normal((8, 200)), np.array([0, 0, 0, 1, 2])
    x, test_x = (vectors[k] + 3.5 * rng.standard_normal((len(k), 200)) for k in (y, test_y))
    expected = np.mean(cosine_similarity(test_x, vectors).argmax(axis=1) == test_y)
    model = ZeroShotClassifier().fit(x, y, vectors[:6])
    model.add_classes({6: vectors[6], 7: vectors[7]})
    assert expected > 0.9 and model.score(test_x, test_y) > expected - 0.03


def test_added_classes_score_as_if_known_in_training(fitted_model):
    data = LinearData()
    model = ZeroShotClassifier(settings=SETTINGS)
    model.fit(*data.sample_rows(range(24), 30), data.vectors[:28])
    model.add_classes({28: data.vectors[28], 29: data.vectors[29]})
    x, _ = data.sample_rows(range(30), 10)
    assert np.mean(model.predict(x) == fitted_model.predict(x)) > 0.97


def test_distant_example_decides_its_class(fitted_model):
    data = LinearData()
    data.means[24] = 3 * data.rng.standard_normal(24)
    test, others = data.sample_rows([24], 100), data.sample_rows(range(25, 30), 40)
    model = copy.copy(fitted_model).adapt(examples=data.sample_rows([24], 1))
    assert fitted_model.score(*test) < 0.3 and model.score(*test) > 0.9
    assert (
        model.score(*others, unseen_only=True)
        > fitted_model.score(*others, unseen_only=True) - 0.05
    )


def test_candidates_labelled_one_class_off_are_not_used(fitted_model, caplog):
    data = LinearData()
    (x, y), (test_x, _) = data.sample_rows(range(24, 30), 20), data.sample_rows(range(30), 10)
    model = copy.copy(fitted_model).adapt(candidates=(x, 24 + (y + 1) % 6))
    assert "do not resemble the classes of their labels" in caplog.text
    assert np.mean(model.predict(test_x) == fitted_model.predict(test_x)) > 0.99
    assert not fitted_model.select(x, 24 + (y + 1) % 6).kept.any()
    caplog.clear()
    assert fitted_model.select(x, y).kept.mean() > 0.8
    copy.copy(fitted_model).adapt(candidates=(x, y))
    assert "do not resemble" not in caplog.text


def test_examples_count_where_other_side_information_cannot_be_validated():
    data = LinearData()
    training = data.sample_rows(range(4), 30)
    data.means[4] = 2 * data.rng.standard_normal(24)
    unlabelled, _ = data.sample_rows(range(6), 20)
    model = ZeroShotClassifier(settings=SETTINGS)
    model.fit(*training, data.vectors[:6], unlabelled=unlabelled)
    assert model.results_["selector"]["used"] == "inductive"
    model.fit(*training, data.vectors[:6], unlabelled=unlabelled, examples=data.sample_rows([4], 3))
    assert model.results_["selector"]["used"] == "examples"
    assert model.score(*data.sample_rows([4], 100)) > 0.9


def test_plain_members_alone_train_save_and_predict(tmp_path):
    directory = own.write_tables(tmp_path)
    arguments = own.make_train_arguments(directory, settings={"classifier.name": "plain"})
    assert cli.main(arguments) == 0
    results = json.loads((directory / "run/results.json").read_text("utf-8"))
    assert sorted(results["classifier"]) == ["eszsl", "mahalanobis", "ridge"]
    accuracy = ZeroShotClassifier.load(directory / "run").score(own.TEST, None)
    assert 100 * accuracy == pytest.approx(results["arms"]["spot"]["accuracy"])
    assert accuracy > 0.9 and results["baselines"]["probe"]["unseen"] == 0
