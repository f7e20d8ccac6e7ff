"""Compares labelled side rows with the class means that the class vectors predict."""

import numpy as np

from spot_jax.core.linear import average_classes, normalize_rows
from spot_jax.side.means import Prior
from spot_jax.side.rows import CANDIDATES, EXAMPLES, SideRows
from spot_jax.side.rule import SideRule

# A mean of examples may be this many times its expected sampling variance from the predicted one.
_MAX_VARIANCE_RATIO = 1.5
_MIN_VARIANCE = 1e-6


def weigh_examples(side: SideRows, means: np.ndarray, seen_means: np.ndarray) -> SideRows:
    """Sets each example's `min_weight`: its class's prediction error over a row's variance.

    Args:
      means, seen_means: [U, d] and [S, d], of unit rows: predicted, and of the training rows.
    """
    if not (is_example := side.source == EXAMPLES).any():
        return side
    classes, labels, counts = np.unique(side.y[is_example], return_inverse=True, return_counts=True)
    variance = max(1 - np.vecdot(seen_means, seen_means).mean(), _MIN_VARIANCE)
    errors = average_classes(np.asarray(side.x)[is_example], labels) - means[classes]
    weights = np.vecdot(errors, errors) / variance - _MAX_VARIANCE_RATIO / counts
    min_weight = np.zeros_like(side.min_weight)
    min_weight[is_example] = weights.clip(0)[labels]
    return side._replace(min_weight=min_weight)


def decouple_outliers(prior: Prior, side: SideRows) -> Prior:
    """`prior`, in which a class with unusually distant examples says less about similar classes."""
    if not side.min_weight.any():
        return prior
    weights = np.zeros(len(prior.means))
    np.maximum.at(weights, side.y, side.min_weight)
    factors = 1 / np.maximum(weights / SideRule().examples_weight, 1)
    covariance = np.linalg.inv(prior.precision.astype(np.float64))
    covariance *= np.maximum(np.outer(factors, factors), np.eye(len(factors)))
    return prior._replace(precision=np.linalg.inv(covariance).astype(np.float32))


def rate_candidate_labels(side: SideRows, prior: Prior) -> np.ndarray:
    """How well each class's outside candidates match their label: ½ by chance, and at most 1.

    That is the fraction of the other classes that they resemble less than their label's.
    """
    is_candidate = side.source == CANDIDATES
    if not is_candidate.any():
        return np.zeros(0)
    classes, labels = np.unique(side.y[is_candidate], return_inverse=True)
    means = average_classes(np.asarray(side.x)[is_candidate], labels)
    means -= (means - prior.means[classes]).sum(axis=0) / (len(classes) + 1)  # The source's style.
    cosines = normalize_rows(prior.remove_common(means)) @ np.vstack(prior.compute_directions()).T
    label_cosines = cosines[np.arange(len(classes)), classes]
    return (cosines < label_cosines[:, None]).sum(axis=1) / (cosines.shape[1] - 1)
