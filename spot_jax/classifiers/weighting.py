"""Maximum-likelihood weights for the sum of several classifiers' scores.

The loss is the cross-entropy of ZSL plus that of the generalised task with its best offset, in
which the seen and the unseen classes weigh half each. It is convex. Devices compute its
derivatives, and the host takes Newton steps for all runs in turn.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy  # Its submodules load on first use.

from spot_jax.core.device_arrays import download
from spot_jax.core.linear import get_namespace
from spot_jax.core.mapping import map_nested, map_portable
from spot_jax.core.types import Array, Rows

_L2 = 1e-4  # Keeps the weights finite where the episodes have no errors.
_MIN_WEIGHT = 1e-3  # Of scores whose best two differ by 1 on average.
# Of one member on an episode's seen or unseen rows. A dozen weights need no more rows than this.
_MAX_SCORES, _MAX_ROWS = 2**21, 2048
_MAX_ITERATIONS, _TOLERANCE = 40, 1e-5  # The second bounds the next step's decrease of the loss.


class ScoredEpisode(NamedTuple):
    """The members' kernels [M, classes, d], and an episode's embedded held-out rows."""

    kernels: np.ndarray
    rows: Rows
    num_seen: int


class WeightFit(NamedTuple):
    """The positive maximum-likelihood member weights [M], and the loss that they reach."""

    weights: np.ndarray
    loss: float


def fit_member_weights(
    runs: Sequence[Sequence[ScoredEpisode]], priors: Sequence[np.ndarray] | None = None
) -> list[WeightFit]:
    """Returns the fit to each run's episodes.

    Args:
      priors: for each run, proportions [M] of the standardised weights. Their sum is the fraction
        of the way that the weights move towards the likeliest ones of those proportions. A poor
        prior thus gets little weight.
    """
    all_terms = map_nested(_build_terms, runs)
    solvers = [_NewtonSolver(terms, np.eye(len(terms[0].scale))) for terms in all_terms]
    prior_solvers = {
        index: _NewtonSolver(all_terms[index], prior[:, None] / prior.sum())
        for index, prior in enumerate(priors or ())
        if prior.any()
    }
    _run_solvers([*solvers, *prior_solvers.values()])
    weights = [solver.weights for solver in solvers]
    for index, solver in prior_solvers.items():
        assert priors
        weights[index] += priors[index].sum() * (solver.weights - weights[index])
    return [WeightFit(x, solver.loss) for x, solver in zip(weights, solvers, strict=True)]


def fit_group_weights(runs: Sequence[Sequence[ScoredEpisode]]) -> list[np.ndarray]:
    """For each run, its members' weights [2, M] for the unseen and for the seen classes."""
    solvers = []
    for terms in map_nested(_build_terms, runs):
        split = [x._replace(scale=np.tile(x.scale, 2)) for x in terms]
        solvers.append(_NewtonSolver(split, np.eye(len(split[0].scale))))
    _run_solvers(solvers)
    return [solver.weights.reshape(2, -1) for solver in solvers]


def compute_rescaled_loss(episodes: Sequence[ScoredEpisode], weights: np.ndarray) -> float:
    """The loss of the members' `weights` [M] under their best common factor."""
    terms = _build_terms(episodes)
    standardized = weights * np.mean([term.scale for term in terms], axis=0)
    solver = _NewtonSolver(terms, standardized[:, None] / (standardized.sum() or 1))
    _run_solvers([solver])
    return solver.loss


def _run_solvers(solvers: Sequence[_NewtonSolver]) -> None:
    for _ in range(_MAX_ITERATIONS):
        active = [solver for solver in solvers if not solver.has_converged]
        derivatives = map_nested(map_portable, (solver.build_calls() for solver in active))
        for solver, by_episode in zip(active, derivatives, strict=True):
            solver.update(*(np.mean(x, 0, np.float64) for x in zip(*by_episode, strict=True)))


class _Term(NamedTuple):
    """One episode's part of the loss.

    Attributes:
      scores: [M, N, classes].
      scale: [M], the mean over the rows of the difference between their best two scores. It is
        repeated to [2 M] where the unseen and the seen classes have separate weights.
      row_weights: [2, N], in the generalised task and in ZSL.
    """

    scores: Any
    scale: np.ndarray
    y: Array
    row_weights: np.ndarray
    num_seen: int


class _NewtonSolver:
    """Newton's method with bounds and backtracking, over the offset and P coefficients.

    The standardised weights are `basis` [M, P] times those coefficients.
    """

    def __init__(self, terms: Sequence[_Term], basis: np.ndarray) -> None:
        self._terms, count = terms, basis.shape[1]
        scale = np.mean([term.scale for term in terms], axis=0, dtype=np.float64)
        self._basis = scipy.linalg.block_diag(
            basis / np.where(scale > 0, scale, np.inf)[:, None], 1
        )
        self._lower_bounds = np.append(np.full(count, _MIN_WEIGHT), -np.inf)
        # Larger weights can saturate the softmax, whose Hessian then gives far too long a step.
        self.point = self._proposal = np.append(np.full(count, _MIN_WEIGHT), 0)
        self.loss, self._step, self.has_converged = np.inf, np.zeros_like(self.point), False

    @property
    def weights(self) -> np.ndarray:
        return (self._basis @ self.point)[:-1]

    def build_calls(self) -> list[partial[Any]]:
        """For each episode, the call that gives the loss's derivatives at the proposed point."""
        weights = (self._basis @ self._proposal).astype(np.float32)
        return [
            partial(_differentiate_loss, weights, scores, y, row_weights, num_seen=num_seen)
            for scores, _, y, row_weights, num_seen in self._terms
        ]

    def update(self, loss: float, gradient: np.ndarray, hessian: np.ndarray) -> None:
        """Accepts the proposed point if its loss is lower, or else halves the step."""
        point = self._proposal
        loss += _L2 * point @ point
        if loss < self.loss:
            gradient = gradient @ self._basis + 2 * _L2 * point
            hessian = self._basis.T @ hessian @ self._basis + 2 * _L2 * np.eye(len(point))
            self.point, self.loss, self._gradient = point, loss, gradient
            self._step = _solve_bounded_step(hessian, gradient, self._lower_bounds - point)
        else:
            self._step /= 2
        self._proposal = self.point + self._step
        self.has_converged = not np.isfinite(self.loss) or -self._gradient @ self._step < _TOLERANCE


def _solve_bounded_step(hessian: np.ndarray, gradient: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """The step of at least `lower` that minimises the quadratic model of the loss."""
    eigenvalues, axes = np.linalg.eigh(hessian)
    roots = np.sqrt(np.maximum(eigenvalues, _L2))  # Rounding in float32 can make one negative.
    bounds = lower, np.inf
    return scipy.optimize.lsq_linear((axes * roots).T, -gradient @ axes / roots, bounds, "bvls").x


def _build_terms(episodes: Sequence[ScoredEpisode]) -> list[_Term]:
    samples = [_sample_rows(episode) for episode in episodes]
    calls = (
        partial(_score_rows, episode.kernels, episode.rows.x, indices, row_weights[0] > 0)
        for episode, (indices, row_weights) in zip(episodes, samples, strict=True)
    )
    return [
        _Term(scores, download(scale), episode.rows.y[indices], row_weights, episode.num_seen)
        for episode, (indices, row_weights), (scores, scale) in zip(
            episodes, samples, map_portable(calls, keep_on_device=True), strict=True
        )
    ]


def _sample_rows(episode: ScoredEpisode) -> tuple[np.ndarray, np.ndarray]:
    """Returns indices [N] of unseen and seen rows, subsampled if many, and `_Term.row_weights`."""
    y, max_count = episode.rows.labels, min(_MAX_SCORES // episode.kernels.shape[1], _MAX_ROWS)
    groups = map(np.flatnonzero, (y >= episode.num_seen, y < episode.num_seen))
    indices = np.concatenate([group[:: -(-len(group) // max_count)] for group in groups])
    y = y[indices]
    is_unseen, weights = y >= episode.num_seen, 1 / np.bincount(y)[y]
    weights /= np.where(is_unseen, weights[is_unseen].sum(), weights[~is_unseen].sum())
    padding = (0, min(len(episode.rows.y), 2 * max_count) - len(indices))
    row_weights = np.pad([weights / 2, weights * is_unseen], ((0, 0), padding))
    return np.pad(indices, padding), row_weights.astype(np.float32)


def _score_rows(kernels: Any, x: Any, indices: Any, is_valid: Any) -> tuple[Any, Any]:
    scores = x[indices][None] @ kernels.swapaxes(1, 2)
    is_best = np.arange(scores.shape[2])[None, None] == scores.argmax(axis=2, keepdims=True)
    gaps = scores.max(axis=2) - get_namespace(scores).where(is_best, -np.inf, scores).max(axis=2)
    return scores, gaps.mean(axis=1, where=is_valid[None])


def _differentiate_loss(
    weights: Any, scores: Any, y: Any, row_weights: Any, *, num_seen: int
) -> tuple[Any, Any, Any]:
    """The loss, its gradient and its Hessian in the `weights`: M or 2 M, and last the offset."""
    xp = get_namespace(scores)
    is_seen = (xp.arange(scores.shape[2]) < num_seen).astype(scores.dtype)[None, None]
    parts = (
        [scores] if len(weights) == len(scores) + 1 else [scores * (1 - is_seen), scores * is_seen]
    )
    terms = xp.concatenate([*parts, xp.broadcast_to(is_seen, (1, *scores.shape[1:]))])
    generalised = _differentiate_cross_entropy(weights, terms, y, row_weights[0])
    zsl_labels = xp.maximum(y - num_seen, 0)
    zsl = _differentiate_cross_entropy(weights, terms[..., num_seen:], zsl_labels, row_weights[1])
    return generalised[0] + zsl[0], generalised[1] + zsl[1], generalised[2] + zsl[2]


def _differentiate_cross_entropy(
    weights: Any, terms: Any, y: Any, row_weights: Any
) -> tuple[Any, Any, Any]:
    """For the logits Σ weights · terms [T, N, C]. The Hessian is the terms' covariance."""
    xp, label_indices = get_namespace(terms), (np.arange(len(y)), y)
    logits = (weights[:, None, None] * terms).sum(axis=0)
    logits -= logits.max(axis=1, keepdims=True)
    odds = xp.exp(xp.maximum(logits, -60))  # Denormal floats would be slow.
    probs = odds / odds.sum(axis=1, keepdims=True)
    means = (terms * probs[None]).sum(axis=2, keepdims=True)
    factor = ((terms - means) * xp.sqrt(row_weights[:, None] * probs)[None]).reshape(len(terms), -1)
    return (
        row_weights @ (xp.log(odds.sum(axis=1)) - logits[label_indices]),
        (means[..., 0] - terms[:, *label_indices]) @ row_weights,
        factor @ factor.T,
    )
