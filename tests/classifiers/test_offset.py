"""The stable offset, and its correction for the real task's number of unseen classes."""

import itertools

import numpy as np
import pytest

from spot_jax.classifiers.calibration import calibrate
from spot_jax.classifiers.offset import Correction, choose_offset, estimate_correction
from spot_jax.core.metrics import Outcomes
from spot_jax.core.types import Rows, Task


def build_outcomes(seen_margins, unseen_margins, unseen_correct):
    """For margins [classes, rows]. Every seen row has the best score of the seen classes."""
    margins = np.vstack([seen_margins, unseen_margins])
    y = np.arange(len(margins)).repeat(margins.shape[1])
    is_unseen = y >= len(seen_margins)
    correct = np.append(np.ones(seen_margins.size, bool), unseen_correct)
    return Outcomes(y, is_unseen, correct & is_unseen, correct, margins.ravel())


def test_offset_keeps_seen_accuracy_where_gain_in_h_is_noise():
    """One of four unseen classes gives all the gain, at a margin that costs most of S."""
    rng = np.random.default_rng(0)
    unseen_margins = np.repeat([[-1.0], [0.6], [5], [5]], 50, axis=1)
    is_correct = (np.arange(50) < np.array([[12], [6], [0], [0]])).ravel()
    outcomes = build_outcomes(rng.random((8, 50)), unseen_margins, is_correct)
    best, stable = calibrate([outcomes]).offset, choose_offset([outcomes], Correction()).value
    assert outcomes.compute_generalised_accuracies(best)[1] < 45
    assert outcomes.compute_generalised_accuracies(stable) == pytest.approx((6, 100), abs=1)


@pytest.mark.parametrize("seed", range(5))
def test_offset_stays_near_clear_optimum(seed):
    rng = np.random.default_rng(seed)
    margins = rng.standard_normal((2, 40, 100)) + np.array([3, 1])[:, None, None]
    outcomes = build_outcomes(*margins, np.ones(4000, bool))
    assert choose_offset([outcomes], Correction()).value == pytest.approx(2, abs=0.25)
    assert choose_offset([outcomes], Correction(1.0)).value == pytest.approx(1.5, abs=0.35)


def test_correction_matches_mean_over_all_class_subsets():
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((30, 5)), rng.standard_normal((11, 5))
    task = Task(Rows.of(x, np.arange(30) % 3), np.eye(11), 3)
    scores = x @ kernel[3:].T
    subset_maxima = [
        scores[:, subset].max(axis=1) for subset in itertools.combinations(range(8), 2)
    ]
    expected = scores.max(axis=1).mean() - np.mean(subset_maxima)
    assert estimate_correction({"kernel": kernel}, task, 2) == pytest.approx((expected, 3))
    assert estimate_correction({"kernel": kernel}, task, 5) == Correction()
