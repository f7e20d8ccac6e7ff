"""The plain baselines, against scikit-learn and explicit formulas."""

import numpy as np
import pytest
from scipy.spatial import distance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

from spot_jax.classifiers import plain
from spot_jax.classifiers.plain_members import PlainTask
from spot_jax.core.linear import average_classes, fit_whitenings, whiten_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.spaces import SpaceKind, fit_row_maps
from spot_jax.core.types import Rows, Task
from spot_jax.data.splits.episodes import make_index_rows

NUM_SEEN, NUM_CLASSES, WIDTH = 9, 13, 7


def build_problem(seed):
    """Returns a task with equally large classes and a constant last column, and rows to score."""
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((NUM_CLASSES, 4), np.float32) + 1
    means = vectors @ rng.standard_normal((4, WIDTH)) + rng.standard_normal((NUM_CLASSES, WIDTH))
    y = np.append(np.arange(NUM_SEEN).repeat(20), np.arange(NUM_CLASSES).repeat(10))
    x = means[y] + rng.standard_normal((len(y), WIDTH)) @ rng.standard_normal((WIDTH, WIDTH))
    x[:, -1], count = 5, 20 * NUM_SEEN
    return Task(Rows.of(x[:count], y[:count], count + 5), vectors, NUM_SEEN), np.float32(x[count:])


def compute_expected_scores(name, options, task, test_x):
    (x, y), vectors = task.rows.unpadded(), task.class_vectors
    vectors = vectors - vectors[:NUM_SEEN].mean(axis=0)
    x, test_x = (np.float64(rows) - x.mean(axis=0) for rows in (x, test_x))
    means, seen = average_classes(x, y), vectors[:NUM_SEEN]
    row_alpha = options["row_penalty"] * len(x) * x.var(axis=0).mean()
    vector_alpha = options.get("vector_penalty", 0) * NUM_SEEN * seen.var(axis=0).mean()
    if name == "ridge":
        predicted = Ridge(row_alpha).fit(x, vectors[y]).predict(test_x)
        if options["normalized"]:
            return cosine_similarity(predicted, vectors)
        return -distance.cdist(predicted, vectors, "sqeuclidean")
    if name == "eszsl":  # Romera-Paredes and Torr (2015), Eq. 6.
        left = np.linalg.solve(x.T @ x + row_alpha * np.eye(WIDTH), x.T @ seen[y])
        return test_x @ left @ np.linalg.solve(seen.T @ seen + vector_alpha * np.eye(4), vectors.T)
    fitted = Ridge(0.03 * NUM_SEEN * seen.var(axis=0).mean()).fit(seen, means).predict(seen)
    within = np.cov(x - fitted[y], rowvar=False, bias=True)
    within += options["row_penalty"] * within.diagonal().mean() * np.eye(WIDTH)
    means = np.vstack([means, Ridge(vector_alpha).fit(seen, means).predict(vectors[NUM_SEEN:])])
    return -distance.cdist(test_x, means, "mahalanobis", VI=np.linalg.inv(within))


@pytest.mark.parametrize("name", ["ridge", "eszsl", "mahalanobis"])
def test_grid_kernel_and_member_predict_as_reference(name, execution_path):
    task, x = build_problem(0)
    fitted = PlainTask(plain.compute_statistics([task])[0], None, 5.0)
    (whitening,) = fit_whitenings([task.rows], 0.4)
    (grid,) = map_portable([plain.bind_grid_prediction(fitted.statistics, name, x, np.arange(130))])
    for index, options in enumerate(plain.list_options(name)):
        expected = compute_expected_scores(name, options, task, x)
        params = fitted.fit_params(name, options)
        kernel = fitted.fit_member_kernels({name: options}, whitening)[name]
        for scores in (
            x @ params["kernel"].T + params["bias"],
            whiten_rows(x, whitening) @ kernel.T,
        ):
            assert (scores.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.99
        assert (grid.zsl[index] == NUM_SEEN + expected[:, NUM_SEEN:].argmax(axis=1)).mean() > 0.99


def test_probe_matches_linear_discriminant_analysis():
    task, x = build_problem(1)
    fitted = PlainTask(plain.compute_statistics([task])[0], None, 5.0)
    params = fitted.fit_params("probe", {"row_penalty": 1e-5})
    expected = LinearDiscriminantAnalysis().fit(*task.rows.unpadded()).predict(x)
    np.testing.assert_array_equal(
        (x @ params["kernel"].T + params["bias"]).argmax(axis=1), expected
    )


@pytest.mark.parametrize(("name", "row_count"), [("shared", 3), ("standard", 50)])
def test_cosine_kernel_ranks_classes_as_raw_cosine(name, row_count):
    rng = np.random.default_rng(0)
    x, test_x, vectors = (
        rng.standard_normal((count, 12), np.float32) * np.arange(1, 13, dtype="f4") + 2
        for count in (row_count, 40, 9)
    )
    rows = make_index_rows(np.arange(row_count), np.arange(row_count) % 3, row_count)
    (space,) = fit_row_maps([(x, rows, 512, SpaceKind(name, projected=True))])
    scores = space.rows(Rows.from_raw(test_x)).x @ space.compute_cosine_kernel(vectors).T
    norms = 1 if name == "shared" else np.linalg.norm(test_x, axis=1, keepdims=True)
    np.testing.assert_allclose(scores / norms, cosine_similarity(test_x, vectors), atol=1e-4)


def test_known_means_replace_regressed_means():
    task, _ = build_problem(2)
    fitted = PlainTask(plain.compute_statistics([task])[0], None, 5.0)
    (whitening,) = fit_whitenings([task.rows], 0.4)
    targets = np.float32(np.c_[30 * np.eye(4, WIDTH - 1), np.full(4, 5)])
    embedded, options = whiten_rows(targets, whitening), plain.get_default_options("mahalanobis")
    known = plain.KnownMeans(np.ones(4, np.float32), embedded)
    (kernel,) = fitted.fit_member_kernels({"mahalanobis": options}, whitening, known).values()
    np.testing.assert_array_equal((embedded @ kernel.T).argmax(axis=1), task.unseen_classes)
