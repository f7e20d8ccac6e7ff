"""The published baselines, against their definitions computed by brute force."""

import itertools
import math

import jax
import numpy as np
import pytest
from noisy_episodes import create_noisy_episode
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from spot_jax.core.types import Rows
from spot_jax.selection import valuation
from spot_jax.selection.coresets import CovarianceMatching, KCenter

KEY = jax.random.key(0)


@pytest.mark.parametrize("seed", range(2))
def test_k_center_adds_farthest_candidate(seed):
    pooled = create_noisy_episode(seed)[0]
    for x, priority in zip(pooled.pool.x, KCenter().priority({}, KEY, pooled), strict=True):
        order = np.argsort(-priority)
        assert order[0] == cdist(x, x.mean(axis=0, keepdims=True)).argmin()
        for count in range(1, len(x)):
            distances = cdist(x, x[order[:count]]).min(axis=1)
            assert distances[order[count]] == pytest.approx(distances.max(), abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_covariance_matching_greedily_minimises_frobenius_distance(seed):
    pooled = create_noisy_episode(seed)[0]
    rows, y = pooled.task.rows.unpadded()
    target = np.mean([np.cov(rows[y == label].T, ddof=0) for label in np.unique(y)], axis=0)
    priorities = CovarianceMatching().priority({}, KEY, pooled)
    for x, priority in zip(pooled.pool.x, priorities, strict=True):
        order, x = np.argsort(-priority), x - x.mean(axis=0)
        for count in range(len(x)):
            subsets = (x[[*order[:count], index]] for index in order[count:])
            distances = [np.linalg.norm(z.T @ z / len(z) - target) for z in subsets]
            assert distances[0] == pytest.approx(min(distances), abs=1e-5)


@pytest.mark.parametrize(("seed", "neighbour_count"), [(0, 1), (1, 3), (2, 10)])
def test_knn_shapley_matches_enumeration_of_subsets(seed, neighbour_count):
    rng = np.random.default_rng(seed)
    x, queries = (rng.standard_normal((2, count, 3), np.float32) for count in (4, 2))
    distances = cdist(queries.reshape(4, 3), x.reshape(8, 3))
    is_match = np.repeat([0, 1], 2)[:, None] == np.repeat([0, 1], 4)

    def compute_utility(subset):
        nearest = distances[:, subset].argsort(axis=1)[:, :neighbour_count]
        return np.take_along_axis(is_match[:, subset], nearest, 1).sum() / neighbour_count / 4

    expected = [
        sum(
            (compute_utility([*subset, index]) - compute_utility([*subset]))
            / math.comb(7, size)
            / 8
            for size in range(8)
            for subset in itertools.combinations(set(range(8)) - {index}, size)
        )
        for index in range(8)
    ]
    actual = valuation.compute_knn_shapley(x, queries, neighbour_count)
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-6)


def test_influence_matches_retraining_with_a_perturbed_weight():
    rng = np.random.default_rng(0)
    x, queries = (
        rng.standard_normal((3, count, 4), np.float32) + np.eye(3, 4, dtype=np.float32)[:, None]
        for count in (6, 5)
    )
    rows, validation = (
        (part / np.linalg.norm(part, axis=2, keepdims=True)).reshape(-1, 4) for part in (x, queries)
    )

    def compute_validation_loss(weight):
        model = LogisticRegression(
            alpha=0.01, fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        model.fit(rows.astype(float), np.repeat(range(3), 6), weight)
        return 3 * log_loss(np.repeat(range(3), 5), model.predict_proba(validation.astype(float)))

    expected = [
        (compute_validation_loss(1 / 6 - step) - compute_validation_loss(1 / 6 + step)) / 2e-3
        for step in 1e-3 * np.eye(18)
    ]
    actual = jax.jit(valuation.fit_and_compute_influence)(x, queries).ravel()
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("selector", [valuation.KnnShapley(), valuation.Influence()])
@pytest.mark.parametrize("block_classes", [128, 3])
def test_valuation_ranks_candidates_of_other_classes_last(selector, block_classes, monkeypatch):
    monkeypatch.setattr(valuation, "_MAX_BLOCK_CLASSES", block_classes)
    pooled, is_swapped = create_noisy_episode(0)
    rows = Rows.of(*pooled.task.rows.unpadded(), size=500)  # Padding must not become a proxy.
    priority = selector.priority({}, KEY, pooled.replace(task=pooled.task.replace(rows=rows)))
    assert roc_auc_score(is_swapped.ravel(), -priority.ravel()) > 0.75
