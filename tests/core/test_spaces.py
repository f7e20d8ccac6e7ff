import jax
import numpy as np
import pytest
import toy
from flax import serialization
from scipy.spatial.distance import pdist
from single_task import fit_principal_space, project_task
from sklearn.covariance import shrunk_covariance
from sklearn.preprocessing import MinMaxScaler, scale

from spot_jax.core.linear import average_classes, fit_kernel_ridge, fit_whitenings, normalize_rows
from spot_jax.core.spaces import (
    KINDS,
    Space,
    SpaceKind,
    fit_min_max,
    fit_vectors,
    select_space_kind,
)
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows, Task
from spot_jax.data.splits.episodes import build_episodes, make_index_rows
from spot_jax.method import space_choice
from spot_jax.method.projection import Projection, project_rows
from spot_jax.method.runs import Run
from spot_jax.method.space_choice import choose_space


def create_task(vectors, sample_rows, num_seen, rows_per_class=30):
    """A task whose rows are `sample_rows(class vectors)`, and the rows of its unseen classes."""
    y = np.repeat(np.arange(len(vectors)), rows_per_class)
    x = sample_rows(vectors[y])
    seen, unseen = (Rows.of(x[mask], y[mask]) for mask in (y < num_seen, y >= num_seen))
    return Task(seen, vectors.astype(np.float32), num_seen), unseen


def create_mixed_units_task(num_seen=16):
    """Ten columns with the class signal at a scale of 0.01, and four of noise with std 200."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((4, 10))

    def sample_rows(vectors):
        signal = 1 + 0.01 * (vectors @ mixing + 0.3 * rng.standard_normal((len(vectors), 10)))
        return np.c_[signal, rng.normal(3000, 200, (len(vectors), 4))]

    return create_task(rng.standard_normal((num_seen + 4, 4)), sample_rows, num_seen)


def create_box_sizes_task():
    """Boxes of four shapes in four sizes. The unseen ones are all cubes."""
    rng, shapes = np.random.default_rng(0), np.array([[2, 2, 0.5], [3, 1, 1], [1, 1, 3], [1, 1, 1]])
    vectors = (shapes[:, None] * np.array([10, 20, 40, 80])[:, None]).reshape(16, 3)
    return create_task(vectors, lambda a: a * rng.normal(1, 0.02, a.shape), 12)


def create_vibration_task():
    """A class's attributes set the columns' variances. All classes have the same mean."""
    rng = np.random.default_rng(0)
    vectors = (rng.permutation(64)[:20, None] >> np.arange(6)) % 2

    def sample_rows(a):
        return 50 + np.repeat(1 + 9 * a, 5, axis=1) * rng.standard_normal((len(a), 30))

    return create_task(vectors, sample_rows, 16)


def create_network_features_task(attribute_count=20, width=200):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((attribute_count, width)) / attribute_count**0.5

    def sample_rows(vectors):
        return np.maximum(vectors @ mixing + rng.standard_normal((len(vectors), width)), 0)

    return create_task(rng.standard_normal((30, attribute_count)), sample_rows, 26)


def create_one_attribute_task():
    rng = np.random.default_rng(0)
    vectors = 1 + rng.permutation(26)[:, None] / 5
    return create_task(vectors, lambda a: a + 0.02 * rng.standard_normal((len(a), 16)), 20)


def choose_task_space(task):
    return choose_space(task, np.random.default_rng(0), 32)


def compute_zsl_accuracy(task, unseen, kind):
    """The discriminant's ZSL accuracy in percent, with unseen means from kernel ridge."""
    space = fit_principal_space(task, 32, kind)
    task, unseen = project_task(space, task), space.rows(unseen)
    (x, y) = task.rows.unpadded()
    (seen_vectors, unseen_vectors) = np.split(task.class_vectors, [task.num_seen])
    means = fit_kernel_ridge(seen_vectors, average_classes(x, y), True)[0].predict_with(
        np, unseen_vectors
    )
    (whitener,) = fit_whitenings([task.rows], 0.4)
    scores = unseen.x @ whitener @ normalize_rows(means @ whitener).T
    return 100 * np.mean(scores.argmax(axis=1) + task.num_seen == unseen.y)


def rescale_columns(task):
    x, vectors = task.rows.x.copy(), task.class_vectors.copy()
    x[:, 0] *= 1000
    vectors[:, -1] *= 1000
    return task.replace(rows=task.rows.replace(x=x), class_vectors=vectors)


@pytest.mark.parametrize(
    ("task_factory", "name"),
    [
        (create_mixed_units_task, "standard"),
        (create_box_sizes_task, "standard"),
        (create_one_attribute_task, "standard"),
        (create_vibration_task, "magnitudes"),
    ],
)
def test_measurements_get_suitable_space_in_any_unit(task_factory, name):
    task, unseen = task_factory()
    kind, rescaled = choose_task_space(task), rescale_columns(task)
    assert kind.name == name
    assert (
        compute_zsl_accuracy(task, unseen, kind)
        >= 95
        > 70
        > compute_zsl_accuracy(task, unseen, SpaceKind("root"))
    )
    assert choose_task_space(rescaled) == kind
    first, second = (project_task(fit_principal_space(t, 32, kind), t) for t in (task, rescaled))
    np.testing.assert_allclose(first.rows.x, second.rows.x, atol=0.01)
    np.testing.assert_allclose(first.class_vectors, second.class_vectors, atol=0.01)


@pytest.mark.parametrize("num_seen", [2, 3, 5])
def test_too_few_classes_for_episodes_select_standard_space(num_seen):
    task, _ = create_mixed_units_task(num_seen)
    assert (
        choose_task_space(task) == choose_task_space(rescale_columns(task)) == SpaceKind("standard")
    )
    assert np.isfinite(
        fit_principal_space(task, 32, choose_task_space(task)).vectors(task.class_vectors)
    ).all()


def test_network_features_select_root_space_in_any_attribute_unit():
    task, _ = create_network_features_task()
    assert choose_task_space(task) == SpaceKind("root")
    vectors = rescale_columns(task).class_vectors
    assert choose_task_space(task.replace(class_vectors=vectors)) == SpaceKind("root-standard")


def test_episodes_override_default_space_when_row_norm_is_noise():
    task, _ = create_network_features_task(attribute_count=4, width=12)
    norms = np.exp(3 * np.random.default_rng(1).standard_normal((len(task.rows.y), 1)))
    assert choose_task_space(task.replace(rows=Rows.of(task.rows.x * norms, task.rows.y))).rooted


def test_space_choice_holds_out_entire_groups():
    task, _ = create_mixed_units_task()
    groups = np.arange(len(task.rows.y)) % 10
    task = task.replace(rows=Rows.of(np.c_[groups, task.rows.x], task.rows.y), groups=groups)
    sample, is_held_out = space_choice._sample_task(task, np.random.default_rng(0))
    assert is_held_out.any()
    assert not set(sample.rows.x[is_held_out, 0]) & set(sample.rows.x[~is_held_out, 0])


def test_standard_space_matches_scikit_learn_distances_and_ignores_constant_column(
    execution_path,
):
    task, _ = create_mixed_units_task()
    x = np.c_[task.rows.x, np.full(len(task.rows.y), 0.1, np.float32)]
    space = fit_principal_space(
        task.replace(rows=Rows.of(x, task.rows.y)), 32, SpaceKind("standard")
    )
    x[::2, -1] = 7
    ratios = pdist(space.rows(Rows.of(x, task.rows.y)).x) / pdist(scale(x[:, :-1].astype(float)))
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-3)


@pytest.mark.parametrize("name", KINDS)
def test_space_has_one_shape_across_episodes_and_survives_serialization(name, execution_path):
    task, unseen = create_box_sizes_task()
    kind = choose_space(task, np.random.default_rng(0), 32, name)
    assert kind.name == name
    episodes = [
        x.task.replace(rows=x.task.rows.replace(x=task.rows.x[x.task.rows.x]))
        for x in build_episodes(task, 4, 0, np.random.default_rng(0))[0]
    ]
    fitted = [project_task(fit_principal_space(episode, 32, kind), episode) for episode in episodes]
    assert len({(episode.rows.x.shape, episode.class_vectors.shape) for episode in fitted}) == 1
    space = fit_principal_space(task, 32, kind)
    stored = serialization.msgpack_serialize(jax.tree.map(np.asarray, space._asdict()))
    restored = Space(**serialization.msgpack_restore(stored))
    assert (restored.feature_width, restored.vector_width) == (3, 3)
    np.testing.assert_array_equal(restored.rows(unseen).x, space.rows(unseen).x)
    np.testing.assert_array_equal(*(x.vectors(task.class_vectors) for x in (restored, space)))
    run = Run(task, None, Stages(0))
    indices = make_index_rows(np.arange(len(task.rows.y)), task.rows.y, len(task.rows.y))
    (projected,) = project_rows([Projection(run, restored, "task", indices)])
    np.testing.assert_allclose(projected.x, space.rows(task.rows).x, atol=1e-5)


@pytest.mark.parametrize("name", ["root", "magnitudes"])
def test_space_matches_on_device_and_ignores_padding(name, monkeypatch):
    task, unseen = create_network_features_task(
        attribute_count=4
    )  # Wide enough for the randomised SVD.
    expected = fit_principal_space(task, 4, SpaceKind(name))
    monkeypatch.setattr("spot_jax.core.mapping._MAX_HOST_BYTES", 0)
    padded = task.replace(rows=Rows.of(*task.rows.unpadded(), size=len(task.rows.y) + 20))
    actual = fit_principal_space(padded, 4, SpaceKind(name))
    np.testing.assert_allclose(actual.rows(unseen).x, expected.rows(unseen).x, atol=2e-3)
    vectors = (x.vectors(task.class_vectors) for x in (actual, expected))
    np.testing.assert_allclose(*vectors, atol=2e-3)


@pytest.mark.parametrize("name", KINDS)
def test_class_vectors_are_scaled_by_the_whitened_means_of_centred_rows(name):
    task, kind = create_mixed_units_task()[0], SpaceKind(name)
    space = fit_principal_space(task, 32, kind)
    x, y = space.rows(task.rows).unpadded()
    x = x - x.mean(axis=0, dtype=float)
    within_covariance = shrunk_covariance(np.cov((x - average_classes(x, y)[y]).T, bias=True), 0.4)
    means = average_classes(
        normalize_rows(x @ np.linalg.cholesky(np.linalg.inv(within_covariance))), y
    )
    unfitted = space._replace(vector_scale=None, vector_damping=None, vector_length=1.0)
    expected = fit_vectors(unfitted, task.class_vectors[: task.num_seen], means, kind)
    np.testing.assert_allclose(space.vector_scale, expected.vector_scale, rtol=1e-3)


def test_min_max_matches_scikit_learn_and_ignores_padding():
    task, unseen = toy.make_task()
    x, y = task.rows.unpadded()
    x = x + 1
    x[:, 3] = 7
    space = fit_min_max(task.replace(rows=Rows.of(x, y, len(y) + 5)))
    expected = MinMaxScaler().fit(x).transform(unseen.x)
    np.testing.assert_allclose(space.rows(unseen).x, expected, atol=1e-5)
    np.testing.assert_allclose(space.vectors(3 * task.class_vectors), task.class_vectors, atol=1e-6)


def test_class_vectors_of_width_one_stay_distinct_in_both_recipes():
    task, _ = create_one_attribute_task()
    for space in (fit_min_max(task), fit_principal_space(task, 32, choose_task_space(task))):
        assert pdist(space.vectors(task.class_vectors)).min() > 0.01


@pytest.mark.parametrize("factor", [-1.0, 1e-20, 1e30])
@pytest.mark.parametrize("kind", [SpaceKind(name) for name in KINDS[1:]])
def test_space_geometry_is_invariant_to_global_scale_and_sign(kind, factor):
    task, _ = toy.make_task()
    scaled = task.replace(rows=task.rows.replace(x=task.rows.x * np.float32(factor)))
    first, second = (
        project_task(fit_principal_space(t, 32, kind), t).rows.x[:30] for t in (task, scaled)
    )
    np.testing.assert_allclose(first @ first.T, second @ second.T, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["root", "standard"])
def test_class_vectors_are_projected_only_if_aligned_with_their_rows(name, seed):
    rng, y = np.random.default_rng(seed), np.arange(200) % 10
    vectors = rng.standard_normal((12, 40))
    task = Task(Rows.of(vectors[y] + 2 * rng.standard_normal((200, 40)), y), vectors, 10)
    fitted = project_task(fit_principal_space(task, 40, select_space_kind(name, task)), task)
    assert ((fitted.rows.x @ fitted.class_vectors.T).argmax(axis=1) == y).mean() > 0.7
    assert not select_space_kind(
        name, task.replace(class_vectors=rng.permutation(vectors, axis=1))
    ).projected
