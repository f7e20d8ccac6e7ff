"""The plain baselines: closed-form classifiers of rows in the feature space, without candidates.

Each needs only the seen classes' means and their pooled covariance, in which all classes weigh the
same. One eigendecomposition then gives its kernel for any penalties.
"""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spot_jax.core.linear import (
    bind_class_weights,
    compute_moments,
    compute_right_singular_vectors,
    get_namespace,
)
from spot_jax.core.mapping import map_portable
from spot_jax.core.metrics import Predictions
from spot_jax.core.types import Task

COSINE, PROBE = "cosine", "probe"
_ROW_PENALTIES = (1e-5, 1e-3, 0.01, 0.1, 1.0, 10.0)  # Multiples of the mean variance.
_VECTOR_PENALTIES = (1e-3, 0.03, 0.3, 3.0)
# By baseline, the values that episodes choose among. `normalized` compares by cosine.
OPTIONS: dict[str, dict[str, tuple[float, ...]]] = {
    "ridge": {"row_penalty": _ROW_PENALTIES, "normalized": (0.0, 1.0)},
    "eszsl": {"row_penalty": _ROW_PENALTIES, "vector_penalty": _VECTOR_PENALTIES},
    "mahalanobis": {"row_penalty": _ROW_PENALTIES, "vector_penalty": _VECTOR_PENALTIES},
    PROBE: {"row_penalty": _ROW_PENALTIES},
    COSINE: {},
}
_DEFAULT_OPTIONS = {"row_penalty": 0.01, "vector_penalty": 0.03, "normalized": 1.0}
_EPSILON = 1e-12


class Eigenbasis(NamedTuple):
    """A covariance's `variances` [k] and `axes` [k, k], and the centred class `means` on them."""

    variances: Any
    axes: Any
    means: Any


class Statistics(NamedTuple):
    """What the baselines know of a task with S seen classes among C.

    Attributes:
      centre: [k], the mean of the seen classes' means.
      within, total: of the covariance within the classes, and of that of all the rows.
      residual: of the covariance around the means that ridge regression fits to the class vectors.
      vectors: [C, r], the centred class vectors on the principal axes of the seen ones.
      squared_norms: [C], of the centred class vectors, with their parts outside those axes.
    """

    centre: Any
    within: Eigenbasis
    total: Eigenbasis
    residual: Eigenbasis
    vectors: Any
    squared_norms: Any


class Prototypes(NamedTuple):
    """The scores x · `kernel` [..., C, k] - `squared_norms` [..., C] / 2, of centred rows x."""

    kernel: Any
    squared_norms: Any


class KnownMeans(NamedTuple):
    """The `fractions` [U] of the unseen classes' means that real rows at `means` [U, k] decide."""

    fractions: np.ndarray
    means: np.ndarray


def compute_statistics(tasks: Iterable[Task]) -> list[Statistics]:
    """For tasks in their feature spaces."""
    calls, class_parts = [], []
    for task in tasks:
        vectors = np.asarray(task.class_vectors, np.float32)
        vectors = vectors - vectors[: task.num_seen].mean(axis=0)
        axes = compute_right_singular_vectors(vectors[: task.num_seen])[1].astype(np.float32)
        class_parts.append((vectors @ axes.T, np.vecdot(vectors, vectors)))
        seen = class_parts[-1][0][: task.num_seen]
        calls.append(partial(bind_class_weights(_decompose_rows, task.rows), seen))
    return [
        Statistics._make((*row_parts, *parts))
        for row_parts, parts in zip(map_portable(calls), class_parts, strict=True)
    ]


def get_default_options(name: str) -> dict[str, float]:
    """The options of a task that has no episodes."""
    return {key: _DEFAULT_OPTIONS[key] for key in OPTIONS[name]}


def fit_prototypes(
    statistics: Statistics, name: str, options: dict[str, float], known: KnownMeans | None = None
) -> Prototypes:
    """The baseline `name` at one setting of its options. Only `mahalanobis` uses `known`."""
    grid = {key: np.array([options[key]], np.float32) for key in OPTIONS[name]}
    basis = _get_basis(statistics, name)
    known = known and known._replace(means=(known.means - statistics.centre) @ basis.axes)
    kernel, squared_norms = _fit_grid(statistics, name, grid, known)
    return Prototypes(kernel[0] @ basis.axes.T, squared_norms[0])


def bind_grid_prediction(statistics: Statistics, name: str, x: Any, indices: Any) -> partial[Any]:
    """A call that gives the `Predictions` [G, N] of `x[indices]` for each of `list_options`."""
    grid = {key: np.array([x[key] for x in list_options(name)], "f4") for key in OPTIONS[name]}
    return partial(_predict_grid, statistics, grid, x, indices, name=name)


def list_options(name: str) -> list[dict[str, float]]:
    """Every combination of the values in `OPTIONS[name]`, the last key varying fastest."""
    axes = OPTIONS[name]
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _decompose_rows(rows: Any, class_weights: Any, vectors: Any, *, count: int) -> tuple[Any, ...]:
    means, within = compute_moments(rows, class_weights, count=count)
    xp, centre = get_namespace(within), means.mean(axis=0)
    means = means - centre[None]
    penalty = np.array([_DEFAULT_OPTIONS["vector_penalty"]], np.float32)
    errors = means - _regress_means(vectors, means, penalty)[0]
    total, residual = (within + x.T @ x / count for x in (means, errors))
    bases, row_count, width = [], rows.weight.sum(), len(within)
    for covariance, mean_count in ((within, count), (total, 1), (residual, count)):
        rank = row_count - mean_count
        variances, axes = xp.linalg.eigh(covariance)
        # With under two rows a column the smallest variances are far too low, and differ between
        # the episodes and the real task. They are raised towards the median of those above 0.
        median = variances[width - 1 - xp.minimum(rank, width).astype("i4") // 2]
        floor = xp.maximum(median, 0) * xp.clip(2 - rank / width, 0, 1)
        bases.append(Eigenbasis(xp.maximum(variances, floor), axes, means @ axes))
    return centre, *bases


def _get_basis(statistics: Statistics, name: str) -> Eigenbasis:
    if name == PROBE:
        return statistics.within
    return statistics.residual if name == "mahalanobis" else statistics.total


def _regress_means(vectors: Any, means: Any, penalties: Any) -> Any:
    """[G, C, k], by ridge regression of the seen `means` [S, k] on `Statistics.vectors` [C, r]."""
    seen = vectors[: len(means)]
    variances = (seen**2).mean(axis=0)
    variances = variances[None] + penalties[:, None] * variances.mean() + _EPSILON
    return vectors[None] / variances[:, None] @ (seen.T @ means / len(means))


def _fit_grid(
    statistics: Statistics, name: str, grid: dict[str, Any], known: KnownMeans | None = None
) -> Prototypes:
    """`Prototypes` [G, C, ...] on the axes of `_get_basis`, for options with G values each."""
    (variances, _, means), vectors = _get_basis(statistics, name), statistics.vectors
    xp, num_seen = get_namespace(means), len(means)
    # With one row a class there is no variance within classes.
    scale = variances.mean() + 1e-6 * statistics.total.variances.mean() + _EPSILON
    precisions = 1 / (variances[None, None] + scale * grid["row_penalty"][:, None, None])
    if name == PROBE:  # Unseen classes score far below the best seen one, whatever the row.
        kernel = xp.vstack([means, xp.zeros((len(vectors) - num_seen, len(variances)), "f4")])
        squared_norms = (kernel[None] ** 2 * precisions).sum(axis=2)
        penalty = (xp.arange(len(vectors)) >= num_seen)[None] * np.float32(1e30)
        return Prototypes(kernel[None] * precisions, squared_norms + penalty)
    if name == "ridge":
        covariances = vectors[:num_seen].T @ means / num_seen
        is_normalized, squared_norms = grid["normalized"][:, None], statistics.squared_norms[None]
        factors = (squared_norms + _EPSILON) ** (-is_normalized / 2)
        kernel = factors[..., None] * (vectors @ covariances)[None] * precisions
        return Prototypes(kernel, (1 - is_normalized) * squared_norms)
    regressed = _regress_means(vectors, means, grid["vector_penalty"])
    if name == "eszsl":
        return Prototypes(regressed * precisions, xp.zeros(regressed.shape[:2], "f4"))
    unseen = regressed[:, num_seen:]
    if known:
        unseen = unseen + known.fractions[:, None] * (known.means - unseen)
    regressed = xp.concatenate([xp.broadcast_to(means, (len(unseen), *means.shape)), unseen], 1)
    return Prototypes(regressed * precisions, (regressed**2 * precisions).sum(axis=2))


def _predict_grid(
    statistics: Statistics, grid: dict[str, Any], x: Any, indices: Any, *, name: str
) -> Predictions:
    basis, (kernel, squared_norms) = _get_basis(statistics, name), _fit_grid(statistics, name, grid)
    rows = (x[indices] - statistics.centre[None]) @ basis.axes
    scores = rows @ kernel.reshape(-1, rows.shape[1]).T - squared_norms.reshape(1, -1) / 2
    scores = scores.reshape(-1, kernel.shape[1])
    predictions = Predictions.from_scores(scores, scores[:, len(basis.means) :])
    return Predictions(*(part.reshape(len(rows), -1).T for part in predictions))
