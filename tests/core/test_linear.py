from functools import partial

import numpy as np
import pytest
from scipy import linalg
from sklearn.covariance import shrunk_covariance
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize

from spot_jax.core import linear
from spot_jax.core.linear import Sketch, compute_right_singular_vectors, fit_kernel_ridge
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import Rows


def fit_principal_axes(x, count):
    sketch = Sketch.draw(np.ones(len(x)), count)
    return map_portable([partial(_compute_axes, x, sketch, count=count)])[0]


def _compute_axes(x, sketch, *, count):
    return linear.compute_principal_axes(x, count, sketch)


def sample_decaying_spectrum(row_count, width, rate):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, width)) * rate ** np.arange(width)
    x = x @ np.linalg.qr(rng.standard_normal((width, width)))[0]
    return (x - x.mean(0)).astype(np.float32)


@pytest.mark.parametrize(("count", "rate"), [(5, 0.95), (5, 0.4), (20, 0.9)])
def test_principal_axes_match_scikit_learn(execution_path, count, rate):
    """A count of 20 uses the exact decomposition."""
    x = sample_decaying_spectrum(1100, 80, rate)
    expected = PCA(count, svd_solver="full").fit(x.astype(float)).components_
    np.testing.assert_allclose(
        np.abs(expected @ fit_principal_axes(x, count)), np.eye(count), atol=0.01
    )


@pytest.mark.parametrize("width", [10, 200])
def test_principal_axes_beyond_rank_are_zero(execution_path, width):
    x = sample_decaying_spectrum(4, width, 1.0)
    np.testing.assert_allclose(
        linalg.norm(fit_principal_axes(x, 5), axis=0), [1, 1, 1, 0, 0], atol=1e-5
    )
    assert not fit_principal_axes(0 * x, 5).any()


def test_class_moments_and_whitening_match_scipy(execution_path):
    y = np.arange(1100) % 7
    x = sample_decaying_spectrum(1100, 80, 0.95) + y[:, None].astype(np.float32)
    means = np.stack([x[y == label].mean(0, dtype=float) for label in range(7)])
    within_covariance = shrunk_covariance(np.cov((x - means[y]).T, bias=True), 0.3)
    rows = Rows.of(x, y, size=1120)
    rows.x[len(y) :] = 1e4  # Padding must be ignored.
    ((actual_means, covariance),) = linear.compute_class_moments([rows])
    for actual in (actual_means, *linear.compute_class_means([rows])):
        np.testing.assert_allclose(actual, means, atol=1e-5)  # Sums of 157 float32 values up to 7.
    np.testing.assert_allclose(
        linear.shrink_covariance(covariance, 0.3), within_covariance, atol=1e-6
    )
    (whitener,) = linear.fit_whitenings([rows], 0.3)
    np.testing.assert_allclose(whitener @ whitener.T, linalg.inv(within_covariance), atol=1e-4)
    (whitened,) = map_portable([partial(linear.whiten_rows, x, whitener)])
    np.testing.assert_allclose(whitened, normalize(x.astype(float) @ whitener), atol=1e-5)


def test_kernel_ridge_and_leave_one_out_errors_match_scikit_learn():
    rng = np.random.default_rng(0)
    inputs, test_inputs = rng.standard_normal((12, 3)), rng.standard_normal((4, 3))
    targets = np.sin(inputs[:, :2]) + 0.2 * rng.standard_normal((12, 2))
    model, errors = fit_kernel_ridge(inputs, targets, widths=(1,), ridges=(1e-6, 0.1, 100))
    centred = targets - targets.mean(0)
    references = [
        KernelRidge(alpha, kernel="rbf", gamma=1 / model.width) for alpha in (1e-6, 0.1, 100)
    ]
    expected_errors = [
        centred - cross_val_predict(reference, inputs, centred, cv=LeaveOneOut())
        for reference in references
    ]
    assert np.argmin(linalg.norm(expected_errors, axis=(1, 2))) == 1
    np.testing.assert_allclose(errors, expected_errors[1], atol=1e-9)
    expected = references[1].fit(inputs, centred).predict(test_inputs) + targets.mean(0)
    np.testing.assert_allclose(model.predict(test_inputs), expected, atol=1e-5)


def test_kernel_ridge_search_on_sketched_targets_is_near_optimal(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((60, 4))
    targets = np.sin(inputs @ rng.standard_normal((4, 300))) + 0.3 * rng.standard_normal((60, 300))
    exact_errors = fit_kernel_ridge(inputs, targets)[1]
    monkeypatch.setattr(linear, "_SEARCH_MULTIPLICATIONS", 0)
    assert linalg.norm(fit_kernel_ridge(inputs, targets)[1]) < 1.005 * linalg.norm(exact_errors)


@pytest.mark.parametrize("sloped", [False, True])
def test_kernel_ridge_search_in_float32_on_device_matches_host(monkeypatch, sloped):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((120, 3))
    targets = np.sin(inputs) + 0.5 * inputs + 0.02 * rng.standard_normal(inputs.shape)
    actual = fit_kernel_ridge(inputs, targets, sloped)[1]
    monkeypatch.setattr(linear, "_MIN_DEVICE_SEARCH_ROWS", 121)
    np.testing.assert_allclose(actual, fit_kernel_ridge(inputs, targets, sloped)[1])


def test_kernel_ridge_with_slope_extrapolates_beyond_training_span():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((15, 100))
    targets = 3 + 0.7 * inputs + 0.1 * rng.standard_normal(inputs.shape)
    with_slope, without_slope = (
        fit_kernel_ridge(inputs[:10], targets[:10], use_slope)[0] for use_slope in (True, False)
    )
    assert with_slope.slope == pytest.approx(0.7, abs=0.02)
    errors = [
        np.std(ridge.predict(inputs[10:]) - targets[10:]) for ridge in (with_slope, without_slope)
    ]
    assert errors[0] < 0.12 < 0.6 < errors[1]


@pytest.mark.parametrize(("row_count", "width"), [(5, 9), (9, 5)])
def test_right_singular_vectors_match_numpy_svd(row_count, width):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, 4)) @ rng.standard_normal((4, width))  # Of rank 4.
    values, vectors = compute_right_singular_vectors(x)
    _, expected_values, expected_vectors = np.linalg.svd(x, full_matrices=False)
    np.testing.assert_allclose(values, expected_values, atol=1e-6)
    np.testing.assert_allclose(abs(np.vecdot(vectors, expected_vectors)[:4]), 1)
    assert np.linalg.norm(vectors[4]) < 1 + 1e-9
