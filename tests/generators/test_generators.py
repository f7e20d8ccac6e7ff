"""Behaviour common to all generators. Method-specific tests are in `test_generator_methods.py`."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from flax.traverse_util import flatten_dict
from toy_generators import KEY, build_toy_generator, get_toy_task, run_loop, train_toy_generator

from spot_jax.config.defaults import GENERATOR_SETTINGS
from spot_jax.config.generators import SETTINGS
from spot_jax.core.types import Rows, Task
from spot_jax.generators import GENERATORS
from spot_jax.generators.base import get_pooled_classes
from spot_jax.generators.clusters import fit_kmeans
from spot_jax.generators.critic import Critic, compute_critic_gradient
from spot_jax.generators.feedback import Feedback
from spot_jax.generators.mixture import Mixture
from spot_jax.generators.residuals import Residuals


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_critic_gradient_matches_autodiff(seed, dtype, tolerance):
    rng = np.random.default_rng(seed)
    real, fake, vectors = (rng.standard_normal((32, n), np.float32) for n in (7, 7, 3))
    mix, critic = rng.random(32, np.float32), Critic(11, "float32")
    shapes = jax.eval_shape(critic.init, KEY, real, vectors)["params"]
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), shapes)

    def compute_loss(params):
        def compute_scores(x):
            return critic.apply({"params": params}, x, vectors)

        input_gradient = jax.grad(lambda x: compute_scores(x).sum())(
            mix[:, None] * real + (1 - mix[:, None]) * fake
        )
        penalty = jnp.square(jnp.linalg.norm(input_gradient, axis=1) - 1).mean()
        distance = compute_scores(real).mean() - compute_scores(fake).mean()
        return 10 * penalty - distance, {"penalty": penalty, "wasserstein": distance}

    expected, expected_metrics = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    closed_form = jax.jit(compute_critic_gradient, static_argnames="dtype")
    gradient, metrics = closed_form(params, real, fake, vectors, mix, 10.0, dtype)
    for name in params:
        error = np.linalg.norm(gradient[name] - expected[name])
        assert error <= tolerance * np.linalg.norm(expected[name]), name
    chex.assert_trees_all_close(metrics, expected_metrics, rtol=10 * tolerance, atol=tolerance)


def test_every_generator_has_settings():
    assert GENERATORS.keys() == GENERATOR_SETTINGS.keys()


def test_setting_has_one_type_and_dataset_layer_adds_no_keys():
    types = {}
    for layers in SETTINGS.values():
        for layer, settings in layers.items():
            assert settings.keys() <= layers[layer.split("/")[0]].keys()
            for key, value in settings.items():
                assert value is None or types.setdefault(key, type(value)) is type(value), key


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("wgan", "default"), ("gaussian", "default"), ("wgan", "paper")]
    + [pytest.param(x, "default", marks=pytest.mark.slow) for x in SETTINGS if x != "wgan"]
    + [pytest.param(x, "paper", marks=pytest.mark.slow) for x in ("free", "ggm")],
)
def test_candidate_means_classify_unseen_rows(name, recipe):
    generator, params, _ = train_toy_generator(name, recipe)
    task, (x, y) = get_toy_task(recipe)
    pool = generator.pool(params, KEY, task, np.unique(y))
    assert pool.x.shape == (toy.NUM_UNSEEN, 16, toy.WIDTH)
    assert (np.min(pool.x) < 0) == (recipe == "default")
    distances = np.linalg.norm(x[:, None] - np.mean(pool.x, axis=1)[None], axis=2)
    assert np.mean(pool.classes[distances.argmin(1)] == y) > 0.7  # Chance is 0.2.
    stored = jax.tree.leaves(params, is_leaf=lambda part: not isinstance(part, dict))
    assert all(np.size(part) and np.isfinite(part).all() for part in stored if part is not None)


@pytest.mark.parametrize("name", SETTINGS)
def test_paper_settings_trace_with_four_seen_classes(name):
    generator, task = build_toy_generator(name, "paper", dtype="bfloat16"), get_toy_task("paper")[0]
    x, y = task.rows.unpadded()
    task = task.replace(rows=Rows.of(x[y < 4], y[y < 4]), num_seen=4)

    def trace(_, loop):
        loop = jax.device_put(loop)
        state = jax.eval_shape(loop.init, KEY)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.eval_shape(loop.step, state, KEY)[0], state
        )
        return loop.result(state)

    params = generator.fit(KEY, task, trace)
    assert jax.eval_shape(generator.sample, params, KEY, task.class_vectors).shape == (25, 16)


@pytest.mark.parametrize(("zsl_candidates", "size"), [(None, 16), (4, 16), (20, 20)])
def test_pool_size_is_max_of_both_candidate_counts(zsl_candidates, size):
    generator, params, _ = train_toy_generator("ggm")
    generator = generator.replace(zsl_candidates=zsl_candidates)
    assert generator.pool(params, KEY, get_toy_task("default")[0], np.arange(2)).shape == (2, size)


def test_gaussian_samples_have_within_class_covariance():
    overrides = {"shrinkage": 1e-6, "residual_weight": 0, "candidates": 10000}
    generator = build_toy_generator("gaussian", **overrides)
    task, _ = toy.make_task()
    x, y = task.rows.unpadded()
    pool = generator.pool(generator.fit(KEY, task, None), KEY, task, np.array([toy.NUM_SEEN]))
    within = np.mean([np.cov(x[y == c].T, bias=True) for c in np.unique(y)], axis=0)
    np.testing.assert_allclose(np.cov(pool.x[0].T), within, atol=0.005)


def test_paper_schedule_rounds_batch_count_up():
    wgan = build_toy_generator("wgan", "paper", steps=None, batch_size=64)
    assert wgan.num_steps(toy.make_task()[0]) == 56 * 7  # 400 rows in batches of 64.


def test_class_candidates_are_independent_of_other_classes():
    generator, params, _ = train_toy_generator("wgan")
    task = get_toy_task("default")[0]
    large_task = task.replace(class_vectors=np.tile(task.class_vectors, (24, 1)))  # Three blocks.
    full_pool = generator.pool(params, KEY, large_task, np.arange(600)).x
    subset = np.array([599, 3, 256])
    assert isinstance(full_pool, np.ndarray)
    np.testing.assert_array_equal(
        generator.pool(params, KEY, large_task, subset).x, full_pool[subset]
    )
    assert not np.allclose(full_pool[3], full_pool[28])  # The same vector, other noise.


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program_count"), [("wgan", 6), ("gaussian", 2)])
def test_episodes_and_members_share_compiled_programs(name, program_count, caplog):
    """Episodes and members share their programs. The task, with other shapes, has its own."""
    member = build_toy_generator(name, candidates=5, **({"steps": 2} if name == "wgan" else {}))
    generator = Mixture(candidates=10, dtype="float32", members=(member, member))
    task = get_toy_task("default")[0]
    x, y = task.rows.unpadded()
    episodes = [Task(Rows.of(x[y < 9] + n, y[y < 9]), task.class_vectors[:12], 9) for n in (0, 1)]

    def fit_and_sample(task):
        params = generator.fit(KEY, task, toy.train_loop)
        return generator.pool(params, KEY, task, get_pooled_classes(task))

    with jax.log_compiles():
        pools = list(map(fit_and_sample, [*episodes, task]))
    assert [pool.shape for pool in pools] == [(3, 10), (3, 10), (5, 10)]
    assert len(re.findall(r"Compiling \S+", caplog.text)) == program_count


@pytest.mark.parametrize(
    ("name", "trained_paths"),
    [
        ("nerenet", "decoder encoder"),
        ("gaussian", "factor ridge/coefficients ridge/mean"),
        ("ggm", "log_variance/coefficients log_variance/mean mean/coefficients mean/mean"),
    ],
)
def test_feedback_updates_only_trainable_weights(name, trained_paths):
    generator, params, _ = train_toy_generator(name)
    tuned, _ = run_loop(Feedback(0.01, 2).loop(generator, params, get_toy_task("default")[0]))
    before, after = (flatten_dict(tree, sep="/") for tree in (params, tuned))
    assert before.keys() == after.keys()
    for path, x in before.items():
        assert np.array_equal(x, after[path]) != path.startswith(tuple(trained_paths.split())), path


def test_kmeans_finds_clusters_and_drops_empty_ones():
    points = np.array([[0.0], [50.0], [0.1], [100.0], [50.1], [100.0]])
    labels = fit_kmeans(points, 3)
    assert labels[[0, 1, 3]].tolist() == labels[[2, 4, 5]].tolist()
    assert sorted(labels[[0, 1, 3]]) == [0, 1, 2]
    assert sorted(set(fit_kmeans(points, 30))) == [0, 1, 2, 3, 4]
    assert not fit_kmeans(np.ones((4, 2)), 3).any()


def test_residuals_are_sampled_from_requested_class():
    rows = Rows.of(np.array([[1.0], [10], [7], [3], [30]]), np.array([0, 1, 2, 0, 1]), size=8)
    residuals = Residuals.from_task(toy.make_task()[0].replace(rows=rows, num_seen=3))
    classes = np.repeat(np.arange(3), 30)
    for sample, magnitudes in (
        (Residuals.sample, (1, 10, 0)),
        (Residuals.sample_difference, (2, 20, 0)),
    ):
        samples = np.asarray(jax.jit(sample)(residuals, KEY, classes)).reshape(3, -1)
        assert [set(row) for row in samples] == [
            {-magnitude, magnitude} for magnitude in magnitudes
        ]
