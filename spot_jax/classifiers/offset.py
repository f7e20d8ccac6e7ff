"""The offset that a model uses: the episodes' best one, made stable and fit for the real task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers.calibration import (
    compute_accuracy_curve,
    find_most_accurate_offset,
    list_offsets,
)
from spot_jax.core.linear import sum_segments
from spot_jax.core.metrics import Outcomes, compute_harmonic_mean
from spot_jax.core.types import Params, Task

_MIN_CLASS_RATIO = 2  # Of the real task's unseen classes to an episode's, for a correction.
_MAX_ROWS, _MAX_OFFSETS = 256, 128


class Correction(NamedTuple):
    """How the real task's further unseen classes would change an episode.

    Attributes:
      margin_shift: how much higher the best unseen score of a seen class's row is.
      exponent: ZSL, as a fraction, would be raised to this power.
    """

    margin_shift: float = 0.0
    exponent: float = 1.0


class Offset(NamedTuple):
    """An offset that aims at H, and `compute_accuracy_curve` with offsets relative to it."""

    value: float
    curve: np.ndarray

    def compute_value(self, unseen_share: float | None) -> float:
        """The offset of the best accuracy at that fraction of unseen rows, or `value` for None."""
        if unseen_share is None:
            return self.value
        return self.value + find_most_accurate_offset(self.curve, unseen_share)


def estimate_correction(params: Params, task: Task, episode_class_count: int) -> Correction:
    """For linear `params` of the real `task`, and episodes with that many unseen classes."""
    count = task.num_unseen
    if "kernel" not in params or count < _MIN_CLASS_RATIO * episode_class_count:
        return Correction()
    x = task.rows.unpadded()[0]
    scores = x[:: len(x) // _MAX_ROWS + 1] @ params["kernel"][task.num_seen :].T
    scores += params["bias"][task.num_seen :] if "bias" in params else 0
    ordered = np.sort(scores, axis=1).mean(axis=0)
    # The probability that a random subset of an episode's size lies within the lowest n classes.
    drawn = np.arange(episode_class_count)
    cumulative = ((np.arange(count + 1)[:, None] - drawn).clip(0) / (count - drawn)).prod(axis=1)
    shift = ordered[-1] - np.diff(cumulative) @ ordered
    return Correction(float(shift), float(np.log(count) / np.log(episode_class_count)))


def choose_offset(episodes: Sequence[Outcomes], correction: Correction) -> Offset:
    """The offset of the best H, or a lower one that gains more S than it loses U.

    The lower one's H must be within a standard error of the best. Where U is low, H hardly depends
    on S, and the best offset would give up much of S for a gain that is noise.
    """
    episodes = [
        x._replace(seen_margin=x.seen_margin - correction.margin_shift * ~x.is_unseen)
        for x in episodes
    ]
    zsl = np.mean([x.compute_zsl_accuracy() for x in episodes]) / 100
    factor, offsets = max(zsl, 0.01) ** (correction.exponent - 1), list_offsets(episodes)
    # [episodes, 2, offsets]
    accuracies = np.array([x.compute_generalised_accuracies(offsets) for x in episodes])
    accuracies[:, 0] *= factor
    h = compute_harmonic_mean(accuracies[:, 0], accuracies[:, 1]).mean(axis=0)
    indices = np.unique(np.linspace(0, best := h.argmax(), _MAX_OFFSETS).round().astype(int))[::-1]
    variance = np.zeros(len(indices))
    for episode, (unseen, seen) in zip(episodes, accuracies[..., best], strict=True):
        variance += _compute_change_variance(episode, offsets[indices], unseen, seen, factor)
    indices = indices[h[best] - h[indices] <= np.sqrt(variance) / len(episodes)]
    offset = float(offsets[indices[accuracies[..., indices].sum(axis=(0, 1)).argmax()]])
    curve = compute_accuracy_curve(episodes)
    curve[0] -= offset
    return Offset(offset, curve)


def _compute_change_variance(
    episode: Outcomes, offsets: np.ndarray, unseen: float, seen: float, factor: float
) -> np.ndarray:
    """The variance [M] of H's change from `offsets[0]` to each lower one, over the classes."""
    margins, variance = episode.seen_margin[:, None], np.zeros(len(offsets))
    is_changed = episode.group_correct[:, None] & (offsets <= margins) & (margins < offsets[0])
    slopes = 2 * np.array([factor * seen**2, unseen**2]) / ((unseen + seen) ** 2 or 1)
    for mask, slope in zip((episode.is_unseen, ~episode.is_unseen), slopes, strict=True):
        classes, labels = np.unique(episode.y[mask], return_inverse=True)
        weights = episode.compute_row_weights(mask)[mask]
        changes = sum_segments(is_changed[mask].astype(float), labels, weights, len(classes))
        variance += slope**2 * len(classes) * changes.var(axis=0, ddof=min(1, len(classes) - 1))
    return variance
