"""A user's network, algorithm and baselines, and their fields as settings."""

import json
from functools import partial

import numpy as np
import own
import pytest
import single_task
import toy

from spot_jax import ZeroShotClassifier, cli
from spot_jax.config import resolve
from spot_jax.errors import SpotError

train_toy_run = partial(single_task.train_toy_run, selector__fallback=False)

PLUGIN_SOURCE = """
from flax import linen as nn

from spot_jax.classifiers.linear import Discriminant
from spot_jax.selection import Selector, Update


class Affine(nn.Module):
    shift: float = 0.0
    width: int = 3

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(tokens)[..., 0] + self.shift


class WrongShape(nn.Module):
    def __call__(self, tokens):
        return tokens


class Shrink(Update):
    direction: float = 1.0

    def compute_losses(self, log_odds, values, rollouts):
        return {"log_odds_loss": self.direction * rollouts.mean(log_odds[None])}


class ByFeature(Selector):
    direction: float = 1.0

    def priority(self, params, key, pooled):
        return self.direction * pooled.pool.x[..., 0]


class spot(ByFeature):
    pass


class Scaled(Discriminant):
    scale: float = 1.0
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugins") / "parts.py").write_text(PLUGIN_SOURCE)
    return path


def count_kept(trained, arm="spot"):
    return trained.arms[arm].keep.sum(axis=1)


def test_plugin_network_starts_as_rule_and_takes_its_field(plugins):
    network = {"selector__network": f"{plugins}:Affine", "selector__steps": 0}
    trained = train_toy_run(**network)
    np.testing.assert_array_equal(trained.arms["spot"].keep, trained.arms["rule"].keep)
    assert (count_kept(train_toy_run(**network, selector__shift=-50)) == 1).all()


@pytest.mark.parametrize("direction", [1, -1])
def test_plugin_algorithm_trains_plugin_network(plugins, direction):
    trained = train_toy_run(
        selector__network=f"{plugins}:Affine",
        selector__algorithm=f"{plugins}:Shrink",
        selector__direction=direction,
        selector__learning_rate=0.5,
    )
    weights = trained.choices["spot"].params["policy"]["network"]["Dense_0"]
    # Each of Adam's four steps on a constant gradient has the length of the learning rate.
    assert weights["bias"] == pytest.approx(-2 * direction, abs=1e-3)


def test_baselines_are_arms_that_equal_separate_runs(plugins):
    names = {"k_center": "k_center", "ByFeature": f"{plugins}:ByFeature"}
    baselines = f"GRU, random, {','.join(names.values())}"
    trained = train_toy_run(
        selector__name="rule", selector__baselines=baselines, selector__direction=-1
    )
    expected_arms = {"spot", "rule", "all", "random", "herding", "gru", *names}
    assert trained.arms.keys() == expected_arms
    assert trained.choices["gru"].selector.trainer.policy.kind == "gru"
    arm = trained.arms["ByFeature"]
    for values, keep in zip(np.asarray(arm.pool.x)[..., 0], arm.keep, strict=True):
        assert values[keep].max() < values[~keep].min()
    separate_arm = train_toy_run(selector__name="k_center").arms["spot"]
    np.testing.assert_array_equal(trained.arms["k_center"].keep, separate_arm.keep)
    assert trained.arms["k_center"].calibration == separate_arm.calibration


def test_sweep_over_plugin_field_reports_paired_differences_from_baselines(plugins, tmp_path):
    settings = own.SETTINGS | {
        "selector.name": f"{plugins}:ByFeature",
        "selector.baselines": "knn_shapley,covariance_matching",
        "selector.fallback": False,
    }
    test = own.TEST.copy()  # Noise, because every arm is right on the clean rows.
    test[own.COLUMNS] += np.random.default_rng(0).normal(size=test[own.COLUMNS].shape)
    directory = own.write_tables(tmp_path, test=test)
    arguments = own.make_train_arguments(directory, settings=settings)[1:]
    assert cli.main(["sweep", *arguments, "--over=selector.direction=-1,2"]) == 0
    runs = [json.loads(x.read_text()) for x in tmp_path.glob("run/points/*/*/results.json")]
    assert sorted(run["config"]["selector"]["direction"] for run in runs) == [-1, 2]
    assert runs[0]["arms"]["spot"] != runs[1]["arms"]["spot"]
    for run in runs:
        for name in ("knn_shapley", "covariance_matching"):
            gain = run["arms"]["spot"]["h"] - run["arms"][name]["h"]
            assert run["differences"][name]["mean"]["h"] == pytest.approx(gain, abs=1e-3)
            assert gain != 0


def test_model_needs_no_code_of_its_selector_and_keeps_the_fields(plugins, tmp_path, caplog):
    settings = own.SETTINGS | {
        "selector.shift": 0.5,  # Before the key that introduces it.
        "selector.network": f"{plugins}:Affine",
        "selector.algorithm": f"{plugins}:Shrink",
        "selector.baselines": f"{plugins}:ByFeature",
        "selector.fallback": False,
    }
    unlabelled = own.TEST[own.COLUMNS]
    fitted = ZeroShotClassifier(settings=settings).fit(
        own.ROWS[own.COLUMNS], own.ROWS.label, own.CLASSES[:-1], unlabelled=unlabelled
    )
    assert {"inductive", "ByFeature"} <= fitted.results_["validation"].keys()
    fitted.save(tmp_path / "model")
    plugins.rename(moved := tmp_path / "moved.py")
    try:
        loaded = ZeroShotClassifier.load(tmp_path / "model")
        assert own.NAMES[-1] in loaded.add_classes(own.CLASSES[-1:]).predict(unlabelled)
    finally:
        moved.rename(plugins)
    assert loaded.settings["selector.shift"] == 0.5 and "fixed rule selects" in caplog.text


def test_classifier_field_is_a_setting_of_any_sign(plugins):
    recipe = toy.make_recipe(classifier__name=f"{plugins}:Scaled", classifier__scale=-2)
    assert [member.scale for member in recipe.classifier.members.values()] == [-2]


def test_network_keeps_its_default_unless_the_key_is_set(plugins):
    def build_network(**changes):
        defaults = {"selector__network": f"{plugins}:Affine"}
        config = toy.make_config(**defaults | changes)
        if not changes:
            config.selector.width, config.overridden_keys = 32, ()
        return toy.build_recipe(resolve(config), "float32").selector.trainer.policy.network

    assert (build_network().width, build_network(selector__width=32).width) == (3, 32)


def test_equivalent_spellings_resolve_to_the_same_settings():
    def resolve_selector(**changes):
        return resolve(toy.make_config(**changes)).selector.to_dict()

    assert resolve_selector(selector__network="GRU") == resolve_selector(selector__name="gru")
    unset = resolve_selector(selector__baselines="None", selector__entropy_weight=0)
    assert unset == resolve_selector() and "entropy_weight" not in unset
    spellings = "influence+k_center", " K_center, influence,"
    assert {resolve_selector(selector__baselines=x)["baselines"] for x in spellings} == {
        "k_center+influence"
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": "{}:WrongShape"}, "must return log-odds"),
        ({"network": "{}:ByFeature"}, "selector.network must be a subclass of flax"),
        ({"algorithm": "{}:Affine"}, "selector.algorithm must be a subclass"),
        ({"network": "{}:Affine", "name": "rule"}, "conflicts with selector.name=rule"),
        ({"baselines": "{}:spot"}, "second arm named spot"),
        ({"baselines": "kcenter"}, "k_center"),
        ({"baselines": "margin", "name": "none"}, "needs a selector"),
        ({"direction": "1"}, "config key"),
        ({"entropy_weight": "-1"}, "0 or more"),
    ],
)
def test_invalid_part_raises_descriptive_error(plugins, changes, message):
    with pytest.raises(SpotError, match=message):
        train_toy_run(**{f"selector__{key}": x.format(plugins) for key, x in changes.items()})
