"""The estimator's parameters: plug-in defaults, `load`, and scikit-learn's meta-estimators."""

from dataclasses import replace

import numpy as np
import pytest
import sklearn
from flax import struct
from own import CLASSES, COLUMNS, ROWS, SETTINGS, TEST
from sklearn.base import clone
from sklearn.ensemble import VotingClassifier
from sklearn.pipeline import make_pipeline

from spot_jax import ZeroShotClassifier
from spot_jax.classifiers.linear import Discriminant
from spot_jax.config import custom_config, override, resolve
from spot_jax.generators.gaussian import Gaussian
from spot_jax.method.recipes import build_recipe
from spot_jax.model.files import save_model
from spot_jax.selection.base import Selector

X, Y, TEST_X = ROWS[COLUMNS], ROWS.label, TEST[COLUMNS]
FAST_SETTINGS = {key: x for key, x in SETTINGS.items() if not key.startswith("selector")}
JOINED_CLASSIFIERS = f"discriminant+{__name__}:ScaledClassifier"


class WidthSelector(Selector):
    layers: int
    width: float = 0.3
    name: str = "mine"

    def priority(self, params, key, pooled):
        return pooled.pool.x[..., 0]


class ScaledClassifier(Discriminant):
    l2: float = 0.5
    candidates: int = 3


class TupleGenerator(Gaussian):
    residual_weight: tuple[float, ...] = struct.field(pytree_node=False, default=(0.1, 0.2))


class PluginGenerator(Gaussian):
    residual_weight: float = 0.2


@pytest.fixture(scope="module")
def fitted():
    settings = FAST_SETTINGS | {"generator.shrinkage": 0.2, "space": "standard"}
    return ZeroShotClassifier(settings=settings, random_state=7).fit(X, Y, CLASSES)


@pytest.fixture
def get_settings(monkeypatch):
    """The resolved settings with which an estimator would train."""

    def stop_job(settings, *_):
        raise StopIteration(settings.to_dict())

    def capture_settings(estimator):
        with monkeypatch.context() as patch, pytest.raises(StopIteration) as stop:
            patch.setattr("spot_jax.job.train_in_memory", stop_job)
            estimator.fit(X, Y, CLASSES)
        return stop.value.args[0]

    return capture_settings


def save_with_settings(estimator, settings, directory):
    model = estimator.model_
    save_model(replace(model, card=replace(model.card, settings=settings)), directory)


@pytest.mark.parametrize(
    ("overrides", "width", "l2"),
    [
        ({}, 0.3, 0.5),
        ({"selector.width": "16", "classifier.l2": "2"}, 16, 2),
        ({"selector.width": "32", "classifier.l2": "0.01"}, 32, 0.01),  # The recipe's defaults.
    ],
)
def test_plugin_keeps_its_defaults_unless_overridden(overrides, width, l2):
    config = custom_config("custom")
    plugins = {
        "selector.name": f"{__name__}:WidthSelector",
        "classifier.name": f"softmax+{__name__}:ScaledClassifier",
        "generator.name": f"{__name__}:TupleGenerator",
    }
    for key, text in (plugins | overrides).items():
        override(config, key, text)
    recipe = build_recipe(resolve(config), "float32")
    softmax, classifier = recipe.classifier.members.values()
    assert recipe.selector == WidthSelector(layers=2, width=width, name="mine")
    assert (classifier.l2, classifier.candidates) == (l2, 3)
    assert softmax.l2 == float(overrides.get("classifier.l2", 0.01))
    assert recipe.generator.residual_weight == (0.1, 0.2)


def test_clone_of_loaded_estimator_trains_same_model(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = ZeroShotClassifier.load(tmp_path)
    assert loaded.get_params() == fitted.get_params()
    actual = clone(loaded).fit(X, Y, CLASSES).predict_proba(TEST_X)
    np.testing.assert_array_equal(actual, fitted.predict_proba(TEST_X))


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"settings": SETTINGS},
        {"settings": {"selector.name": "transformer", "generator.candidates": 512}},
        {"recipe": "paper", "settings": {"generator.epochs": 3, "generator.zsl_candidates": 9}},
        {"recipe": "paper_quick"},
        {"generator": "wgan+gaussian+ggm", "settings": {"generator.hidden": 16}},
        {"generator": f"gaussian+{__name__}:PluginGenerator"},
        {"settings": {"classifier.name": JOINED_CLASSIFIERS}},
        {"settings": {"classifier.name": JOINED_CLASSIFIERS, "classifier.l2": 0.01}},
    ],
)
def test_load_restores_settings(fitted, get_settings, params, tmp_path):
    expected = get_settings(ZeroShotClassifier(**params))
    save_with_settings(fitted, expected, tmp_path)
    code = {
        "generator": params.get("generator"),
        "classifier": params.get("settings", {}).get("classifier.name"),
    }
    assert get_settings(clone(ZeroShotClassifier.load(tmp_path, **code))) == expected


def test_clone_does_not_run_plugin_named_by_model(fitted, get_settings, tmp_path):
    save_with_settings(fitted, get_settings(ZeroShotClassifier(PluginGenerator)), tmp_path)
    with pytest.raises(ValueError, match=r"generator\.name .* set_params"):
        clone(ZeroShotClassifier.load(tmp_path)).fit(X, Y, CLASSES)
    assert ZeroShotClassifier.load(tmp_path, PluginGenerator).generator is PluginGenerator
    with pytest.raises(ValueError, match="--generator"):
        ZeroShotClassifier.load(tmp_path).adapt(unlabelled=TEST_X)


def test_meta_estimator_that_renumbers_labels_is_rejected():
    labels = Y.map({name: index for index, name in enumerate(CLASSES.index)})
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = ZeroShotClassifier(settings=FAST_SETTINGS).set_fit_request(class_vectors=True)
        with pytest.raises(ValueError, match="renumber y"):
            VotingClassifier([("spot", estimator)]).fit(
                X, labels + 5, class_vectors=np.roll(CLASSES.to_numpy(), 5, axis=0)
            )
        pipeline = make_pipeline(estimator).fit(X, labels, class_vectors=CLASSES.to_numpy())
    assert len(pipeline.classes_) == len(CLASSES)
