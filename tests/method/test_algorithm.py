"""The algorithm in memory, and its plug-in interfaces."""

import signal
import tempfile
from dataclasses import replace

import chex
import jax
import numpy as np
import own
import pytest
import toy
from single_task import train_run, train_toy_run

from spot_jax import ZeroShotClassifier, cli
from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.linear import Discriminant
from spot_jax.core.device_arrays import download
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows
from spot_jax.data.side import SideInformation
from spot_jax.errors import SpotError
from spot_jax.generators import Generator
from spot_jax.generators.gaussian import Gaussian
from spot_jax.method.algorithm import train_runs
from spot_jax.method.pools import generate_pools
from spot_jax.method.runs import Run
from spot_jax.selection.base import Selector
from spot_jax.selection.baselines import Margin, Rule
from spot_jax.selection.learned import Learned

PLUGIN_SOURCE = """
import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.classifiers.linear import Linear
from spot_jax.selection.base import Selector
from spot_jax.selection.rewards import Reward


class HighestIndex(Selector):
    def priority(self, params, key, pooled):
        return np.broadcast_to(np.arange(pooled.pool.shape[1]), pooled.pool.shape)


class SparsityReward(Reward):
    differentiable = True

    def __call__(self, key, weight):
        return -weight.mean()


class Centroids(Linear):
    def fit(self, key, task, pool, weight):
        rows = task.rows
        real_sums = jax.ops.segment_sum(rows.weight[:, None] * rows.x, rows.y, task.num_classes)
        sums = real_sums.at[pool.classes].add(jnp.einsum("ck,ckd->cd", weight, pool.x))
        return {"kernel": sums / jnp.linalg.norm(sums, axis=1, keepdims=True)}


def get_first_feature(pooled):
    return pooled.pool.x[..., :1]


def penalize_keeping(rollout):
    return 0.5 - rollout.keep
"""


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugins") / "user_plugins.py").write_text(PLUGIN_SOURCE)
    return path


def test_plugin_selector_determines_spot_arm(plugin_path):
    trained = train_toy_run(selector__name=f"{plugin_path}:HighestIndex")
    keep = trained.arms["spot"].keep
    assert keep[:, -4:].all() and not keep[:, :8].any() and trained.used == "rule"


@pytest.mark.parametrize("key", ["selector__reward", "selector__advantage"])
def test_plugin_reward_or_advantage_trains_policy(plugin_path, key):
    name = {"selector__reward": "SparsityReward", "selector__advantage": "penalize_keeping"}[key]
    fast_training = {
        "selector__steps": 40,
        "selector__learning_rate": 0.1,
        "selector__fallback": False,
    }
    arms = train_toy_run(
        **{key: f"{plugin_path}:{name}"},
        selector__tokens=f"{plugin_path}:get_first_feature",
        **fast_training,
    ).arms
    assert arms["spot"].keep.sum(axis=1).max() == 1 < arms["rule"].keep.sum(axis=1).min()


def test_model_with_plugin_classifier_requires_classifier_option(plugin_path, tmp_path, capsys):
    settings = {"generator.candidates": 16, "classifier.name": f"{plugin_path}:Centroids"}
    assert cli.main(own.make_train_arguments(own.write_tables(tmp_path), settings=settings)) == 0
    predict_arguments = [
        "predict",
        f"{tmp_path}/run",
        f"{tmp_path}/test.csv",
        f"--out={tmp_path}/p.csv",
    ]
    assert cli.main(predict_arguments) == 1 and "--classifier=" in capsys.readouterr().err
    assert cli.main([*predict_arguments, f"--classifier={plugin_path}:Centroids"]) == 0
    assert (own.read_output_table(tmp_path / "p.csv").label == own.TEST.label).mean() > 0.6


def test_seen_accuracy_reward_trains_on_seen_classes_with_linear_classifier():
    trained = train_toy_run(selector__reward="seen_accuracy", selector__fallback=False)
    assert (
        trained.used == "trained"
        and trained.choices["spot"].params["policy"]["value"]["bias"].any()
    )
    assert len(trained.run.seen_episodes) == 2
    for episode in trained.run.seen_episodes:
        assert episode.task.num_unseen == 0 and episode.pool.classes.tolist() == list(range(16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"classifier__name": "reference", "selector__advantage": "gradient"},
            "differentiable",
        ),
        ({"episodes__reward": 0}, "needs episodes.reward"),
        ({"classifier__name": "softmax+reference"}, "only Linear"),
        ({"selector__reward": "numpy:ones"}, "must be a subclass of spot_jax.selection.rewards"),
    ],
)
def test_incompatible_components_are_rejected(changes, message):
    with pytest.raises(SpotError, match=message):
        toy.make_recipe(**changes)


@pytest.mark.parametrize(("budget", "fallback"), [(2, True), (16, True), (16, False)])
def test_fallback_replaces_trained_policy_when_it_is_worse(monkeypatch, budget, fallback):
    def prioritize_outliers(self, params, key, pooled):
        x = pooled.pool.x
        return -np.einsum("ckd,cd->ck", x, x.mean(axis=1)) - 9

    monkeypatch.setattr(Learned, "train", lambda *_: {"count": 1})
    monkeypatch.setattr(Learned, "priority", prioritize_outliers)
    trained = train_toy_run(selector__budget=budget, selector__fallback=fallback)
    assert (trained.used == "trained") == (not fallback) == ("trained" not in trained.arms)
    assert trained.arms["spot"].keep.sum(axis=1).max() <= budget
    if fallback:
        assert (
            trained.arms["spot"].calibration.validation_score
            > trained.arms["trained"].calibration.validation_score
        )


def test_fit_accepts_plugin_objects_and_preserves_process_state(monkeypatch):
    snapshots = []

    class RecordingSelector(Selector):
        def priority(self, params, key, pooled):
            snapshots.append((signal.getsignal(signal.SIGINT), dict(jax.config.values)))
            return pooled.pool.x[..., 0]

    monkeypatch.setattr(tempfile, "mkdtemp", None)
    before = signal.getsignal(signal.SIGINT), dict(jax.config.values)
    fitted = ZeroShotClassifier(settings=own.SETTINGS | {"selector.name": RecordingSelector})
    fitted.fit(own.ROWS[own.COLUMNS], own.ROWS.label, own.CLASSES)
    call_count = len(snapshots)
    fitted.add_classes({"new": [1, 0, 0, 0]})
    assert len(snapshots) > call_count > 0 and all(snapshot == before for snapshot in snapshots)


def test_plugins_get_numpy_arrays(execution_path):
    calls = set()

    def record_call(name, *arguments):
        assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(arguments)), name
        calls.add(name)

    class UserGenerator(Generator):
        def fit(self, key, task, train):
            record_call("fit", task)
            x, y = task.rows.unpadded()
            return {"kernel": np.linalg.lstsq(task.class_vectors[y], x)[0]}

        def sample(self, params, key, class_vectors):
            means = class_vectors @ params["kernel"]
            return means + 0.3 * jax.random.normal(key, means.shape)

    class UserClassifier(Classifier):
        fit, scores = Discriminant.fit, Discriminant.scores

        def fit_embedding(self, task):
            record_call("fit_embedding", task)
            return {"scale": 1 / task.rows.x.std()}

        def embed(self, embedding, part):
            record_call("embed", part)
            return part.replace(x=part.x * embedding["scale"])

        def tune(self, key, episodes):
            record_call("tune", episodes)
            return {}

    class UserSelector(Rule):  # Its methods replace the batched ones of a built-in selector.
        def train(self, data):
            record_call("train", data.episodes)
            return {"scale": 2.0}

        def priority(self, params, key, pooled):
            record_call("priority", pooled)
            return params["scale"] * Margin().priority({}, key, pooled)

    plugins = (
        UserGenerator(candidates=16, dtype="float32"),
        UserClassifier("float32"),
        UserSelector(),
    )
    fields = dict(zip(("generator", "classifier", "selector"), plugins, strict=True))
    recipe = replace(toy.make_recipe(selector__fallback=False), **fields)
    trained = train_run(toy.make_task()[0], recipe)
    assert calls == {"fit", "fit_embedding", "embed", "tune", "train", "priority"}
    assert trained.used == "trained" and trained.arms["spot"].calibration.zsl > 60  # Chance is 25.


def test_refiner_gets_numpy_arrays_and_is_applied_to_rows_and_pools(execution_path):
    class Truncating(Gaussian):
        def refine(self, params, x):
            assert isinstance(x, np.ndarray)
            return x[:, :5]

    recipe = toy.make_recipe(generator__name="gaussian", selector__name="none")
    recipe = replace(recipe, generator=Truncating(**vars(recipe.generator)))
    (run,) = generate_pools([Run(toy.make_task()[0], recipe, Stages(0))])
    for pooled in (run.real, *run.scoring):
        assert pooled.task.rows.x.shape[1] == pooled.pool.x.shape[2] == 5
    assert run.scoring[0].held_out.x.shape[1] == 5


def create_side_run(seed):
    """A run with unlabelled rows, candidates and examples, and a rule in place of each policy."""
    task, unseen = toy.make_task()
    x, y = unseen.unpadded()
    side = SideInformation(x[:60], Rows.of(x[60:90], y[60:90]), Rows.of(x[90:], y[90:]))
    names = {"generator": "gaussian", "classifier": "discriminant", "selector": "rule"}
    recipe = toy.make_recipe(**{f"{part}__name": name for part, name in names.items()})
    return Run(task, recipe, Stages(seed), side)


def test_batched_runs_match_individual_runs_on_host(execution_path, monkeypatch):
    batch = train_runs([create_side_run(seed) for seed in (0, 1)])
    monkeypatch.undo()
    assert not np.allclose(*(x.arms["spot"].params["kernel"] for x in batch), atol=1e-2)
    for seed, actual in enumerate(batch):
        (expected,) = train_runs([create_side_run(seed)])
        assert (actual.used, list(actual.arms)) == (expected.used, list(expected.arms))
        results = (
            {
                name: (x.params, x.calibration, x.keep, download(x.pool.x))
                for name, x in arms.items()
            }
            for arms in (actual.arms, expected.arms)
        )
        chex.assert_trees_all_close(*results, atol=0.01, rtol=0.01)


class WrongShape(Selector):
    def priority(self, params, key, pooled):
        return pooled.pool.x[0, :, 0]


class NanPriority(Selector):
    def priority(self, params, key, pooled):
        return np.full(pooled.pool.shape, np.nan)


class ArrayParams(Selector):
    def train(self, data):
        return np.ones(3)


class ObjectParams(Selector):
    def train(self, data):
        return {"model": object()}


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        (WrongShape, "WrongShape.priority returned shape"),
        (NanPriority, "NanPriority.priority returned NaN"),
        (ArrayParams, "ArrayParams.train must return a dict of numeric arrays"),
        (ObjectParams, "ObjectParams.train must return a dict of numeric arrays"),
        (Selector, "must define priority"),
        (WrongShape(), "not an instance"),
        ("WrongShape", "Name your own as FILE.py:NAME"),
    ],
)
def test_invalid_selector_raises_descriptive_error(selector, message):
    estimator = ZeroShotClassifier(settings=own.SETTINGS | {"selector.name": selector})
    with pytest.raises(SpotError, match=message):
        estimator.fit(own.ROWS[own.COLUMNS], own.ROWS.label, own.CLASSES)
