"""Class statistics of labelled rows, and surrogate rows that have those statistics.

Surrogates have the real rows' class means and pooled covariance exactly, and about each class's
variance along its few main axes. Gaussian ones would be far easier to classify than real rows, and
would mislead whatever is tuned on them. So as many of them as there are misclassified real rows lie
towards the class that those were confused with.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from spot_jax.core.linear import (
    average_classes,
    compute_right_singular_vectors,
    get_namespace,
    map_blocks,
    normalize_rows,
    shrink_covariance,
    sum_segments,
)
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import Params

_RANK_TOLERANCE = 1e-5  # Of a singular value, relative to the largest.
_FOLD_COUNT, _SHRINKAGE, _MAX_AXES = 5, 0.4, 512  # Of the cross-validation.
_BLOCK_ROWS = 512  # Of each fold.
_MAX_CLASS_AXES, _MIN_ROWS_PER_AXIS, _MAX_CLASS_ROWS = 8, 5, 256
# Of the way to the other class's mean. A discriminant then has about the accuracy and the loss that
# it has on the real rows of CUB and HWU64.
_CONFUSION_SHIFT = 0.6


def summarize_groups(x: np.ndarray, y: np.ndarray, min_count: int = 1) -> Params:
    """The "classes", "counts" and "means" [G, d] of the labels with at least `min_count` rows."""
    classes, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    groups = {"classes": classes, "counts": counts, "means": np.float32(average_classes(x, labels))}
    return {key: values[counts >= min_count] for key, values in groups.items()}


def summarize_rows(x: np.ndarray, y: np.ndarray) -> Params:
    """`summarize_groups` of rows [N, d] whose labels include every class, and four more arrays.

    "factor" [r, d] is the singular values times the axes of the residuals about the class means.
    "class_factors" [A, d] are the like for a few axes of each class in "axis_classes" [A].
    "confusions" [P, 3] has a class, the class that it is predicted as, and the count of such rows.
    """
    statistics = summarize_groups(x, y)
    residuals = x - statistics["means"][y]
    by_class = np.split(residuals[np.argsort(y, kind="stable")], statistics["counts"].cumsum()[:-1])
    class_factors = list(map(_compute_class_factor, by_class))
    statistics["class_factors"] = np.vstack(class_factors, dtype=np.float32)
    statistics["axis_classes"] = statistics["classes"].repeat(list(map(len, class_factors)))
    (triangle,) = map_portable([partial(_compute_triangular_factor, residuals)])
    singular_values, axes = compute_right_singular_vectors(triangle)
    is_resolved = singular_values > _RANK_TOLERANCE * singular_values[0]
    factor = np.float32(singular_values[:, None] * axes)[is_resolved]
    parts = statistics["means"], residuals
    if x.shape[1] > _MAX_AXES:
        parts = tuple(part @ np.float32(axes[:_MAX_AXES].T) for part in parts)
    pairs, counts = np.unique([y, _predict_out_of_fold(*parts, y)], axis=1, return_counts=True)
    return statistics | {"factor": factor, "confusions": np.vstack([pairs, counts]).T}


def sample_surrogates(rng: np.random.Generator, statistics: Params) -> Params:
    """Rows "x" [N, d] and labels "y" [N] for the result of `summarize_rows`."""
    means, factor = statistics["means"], statistics["factor"]
    y, predicted = statistics["confusions"][:, :2].repeat(statistics["confusions"][:, 2], axis=0).T
    # In these coordinates the residuals have unit variance.
    whitening = factor.T * len(y) ** 0.5 / np.vecdot(factor, factor)
    whitened_means, class_factors = means @ whitening, statistics["class_factors"] @ whitening
    variances, axes = np.linalg.eigh(np.eye(len(factor)) - class_factors.T @ class_factors / len(y))
    noise = rng.standard_normal((len(y), len(factor))) * variances.clip(1e-3) ** 0.5 @ axes.T
    noise += _CONFUSION_SHIFT * (whitened_means[predicted] - whitened_means[y])
    starts = np.append(0, statistics["counts"].cumsum())
    for label in np.unique(statistics["axis_classes"]):
        class_factor = class_factors[statistics["axis_classes"] == label]
        scores = rng.standard_normal((statistics["counts"][label], len(class_factor)))
        noise[starts[label] : starts[label + 1]] += np.linalg.qr(scores).Q @ class_factor
    noise = noise - average_classes(noise, y)[y]
    # The nearest matrix with orthonormal columns gives residuals with the scatter of `factor`.
    variances, axes = np.linalg.eigh(noise.T @ noise)
    return {"x": np.float32(means[y] + noise @ (axes / variances**0.5 @ axes.T @ factor)), "y": y}


def sample_group_rows(rng: np.random.Generator, groups: Params, statistics: Params) -> Params:
    """Rows with the means of `groups`, and about the covariance of `statistics`."""
    factor, counts = statistics["factor"], groups["counts"]
    indices = np.arange(len(counts)).repeat(counts)
    noise = rng.standard_normal((len(indices), len(factor)))
    noise -= average_classes(noise, indices)[indices]
    noise /= max((statistics["counts"] - 1).sum(), 1) ** 0.5
    x = np.float32(groups["means"][indices] + noise @ factor)
    return {"x": x, "y": groups["classes"][indices]}


def _compute_class_factor(residuals: np.ndarray) -> np.ndarray:
    """[axes, d], with the scatter of one class's `residuals` in the span of its main axes.

    The axes are those of unit rows, so that no outlying row becomes one.
    """
    count = min(len(residuals) // _MIN_ROWS_PER_AXIS, _MAX_CLASS_AXES)
    if count < 2:
        return residuals[:0]
    sample = normalize_rows(residuals[:: len(residuals) // _MAX_CLASS_ROWS + 1])
    axes = compute_right_singular_vectors(sample)[1][:count]
    return np.linalg.qr(residuals @ axes.T, mode="r") @ axes


def _compute_triangular_factor(x: Any) -> Any:
    """A matrix with the singular values and right singular vectors of `x`, in at most d rows."""
    return get_namespace(x).linalg.qr(x, mode="r")


def _predict_out_of_fold(means: np.ndarray, residuals: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The class [N] of each row `means[y] + residuals`, under a discriminant of the other folds."""
    counts, order = np.bincount(y), np.random.default_rng(0).permutation(len(y))
    x = means[y] + residuals
    # Column f lists the rows of fold f. The index len(y) pads them, and has a residual of zeros.
    padded_order = np.pad(order, (0, -len(y) % _FOLD_COUNT), constant_values=len(y))
    folds: np.ndarray = padded_order.reshape(-1, _FOLD_COUNT)
    residuals = np.pad(residuals, ((0, 1), (0, 0)))
    (scatters,) = map_portable([partial(_compute_fold_scatters, residuals, folds)])
    kernels, biases, total_scatter = [], [], scatters.sum(axis=0)
    for rows, scatter in zip((fold[fold < len(y)] for fold in folds.T), scatters, strict=True):
        remaining = np.maximum(counts - np.bincount(y[rows], minlength=len(counts)), 1)
        shifts = sum_segments(residuals[rows], y[rows], 1 / remaining[y[rows]], len(counts))
        fold_means = np.float32(means - shifts)
        covariance = np.float32(shrink_covariance(total_scatter - scatter, _SHRINKAGE))
        kernels.append(linalg.cho_solve(linalg.cho_factor(covariance), fold_means.T))
        biases.append(-np.vecdot(kernels[-1].T, fold_means) / 2)
    call = partial(_predict_folds, x, folds % len(y), np.array(kernels), np.array(biases))
    predicted = np.empty_like(y)
    predicted[order] = map_portable([call])[0].ravel()[: len(y)]
    return predicted


def _compute_fold_scatters(residuals: Any, folds: Any) -> Any:
    parts = residuals[folds.T]
    return parts.swapaxes(1, 2) @ parts


def _predict_folds(x: Any, folds: Any, kernels: Any, biases: Any) -> Any:
    """The classes [n, F] of the rows `folds` [n, F], under each fold's kernel [d, C] and bias."""

    def predict_block(block: Any) -> Any:
        return (x[block.T] @ kernels + biases[:, None]).argmax(axis=2).T

    return map_blocks(predict_block, folds, _BLOCK_ROWS)
