"""Calibrated stacking (Chao et al., 2016): one offset, subtracted from every seen class's score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spot_jax.core.metrics import Outcomes, compute_harmonic_mean

_CURVE_POINTS = 512


class Calibration(NamedTuple):
    """An offset, and the mean ZSL and H, in percent, of the episodes that chose it."""

    offset: float
    zsl: float
    h: float

    @property
    def validation_score(self) -> float:
        """ZSL + H, the objective of all model selection on episodes."""
        return self.zsl + self.h


def calibrate(episodes: Sequence[Outcomes], unseen_share: float | None = None) -> Calibration:
    """Selects the offset that maximises mean H, or plain accuracy if `unseen_share` is given."""
    if unseen_share is None:
        offsets = list_offsets(episodes)
    else:
        offsets = np.array(
            [find_most_accurate_offset(compute_accuracy_curve(episodes), unseen_share)]
        )
    h = np.mean(
        [
            compute_harmonic_mean(*episode.compute_generalised_accuracies(offsets))
            for episode in episodes
        ],
        axis=0,
    )
    zsl = np.mean([episode.compute_zsl_accuracy() for episode in episodes])
    return Calibration(float(offsets[h.argmax()]), float(zsl), float(h.max()))


def compute_accuracy_curve(episodes: Sequence[Outcomes]) -> np.ndarray:
    """Returns [3, M]: offsets, and the accuracy on unseen and on seen rows at each offset."""
    offsets = list_offsets(episodes)
    offsets = offsets[np.unique(np.linspace(0, len(offsets) - 1, _CURVE_POINTS).astype(int))]
    rows = Outcomes(*map(np.concatenate, zip(*episodes, strict=True)))
    unseen, seen = (
        np.sort(rows.seen_margin[mask & rows.group_correct])
        for mask in (rows.is_unseen, ~rows.is_unseen)
    )
    correct = np.searchsorted(unseen, offsets), len(seen) - np.searchsorted(seen, offsets)
    return np.stack(
        [offsets, correct[0] / rows.is_unseen.sum(), correct[1] / (~rows.is_unseen).sum()]
    )


def find_most_accurate_offset(curve: np.ndarray, unseen_share: float) -> float:
    """Returns the most accurate offset of `curve` [3, M], if `unseen_share` of rows are unseen."""
    offsets, unseen, seen = curve
    accuracy = unseen_share * unseen + (1 - unseen_share) * seen
    best = np.flatnonzero(accuracy == accuracy.max())
    return float(offsets[best[len(best) // 2]])


def list_offsets(episodes: Sequence[Outcomes]) -> np.ndarray:
    """Returns midpoints of the rows' margins, so an offset lies midway between seen and unseen."""
    margins = np.concatenate([episode.seen_margin for episode in episodes])
    distinct = np.unique(np.append(margins, margins.max() + 1e-6).astype(np.float64))
    return np.append(distinct[0], (distinct[:-1] + distinct[1:]) / 2)


def is_clearly_better(
    first: Sequence[Outcomes], second: Sequence[Outcomes], standard_errors: float = 1
) -> bool:
    """Returns whether ZSL + H of `first` exceeds that of `second` by over `standard_errors`.

    Both have the same rows. The standard error is that of the paired differences over the
    classes, with H approximated by (U + S) / 2.
    """
    fits = calibrate(first), calibrate(second)
    variance = 0.0
    for pair in zip(first, second, strict=True):
        a, b = (_compute_row_scores(rows, fit.offset) for rows, fit in zip(pair, fits, strict=True))
        for mask in (pair[0].is_unseen, ~pair[0].is_unseen):
            by_class = np.bincount(pair[0].y, pair[0].compute_row_weights(mask) * (a - b))
            classes = np.unique(pair[0].y[mask])
            variance += len(classes) * by_class[classes].var(ddof=min(1, len(classes) - 1))
    return bool(
        fits[0].validation_score - fits[1].validation_score
        > standard_errors * np.sqrt(variance) / len(first)
    )


def _compute_row_scores(outcomes: Outcomes, offset: float) -> np.ndarray:
    return outcomes.zsl_correct + outcomes.compute_correct_mask(offset) / 2
