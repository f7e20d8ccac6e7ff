"""An arm's predictions on the test rows, its accuracies, and their standard errors."""

import math
from typing import NamedTuple

import numpy as np

from spot_jax.core.metrics import Outcomes, Predictions, compute_harmonic_mean
from spot_jax.report.statistics import Gain, combine_variances


class ArmPredictions(NamedTuple):
    """One arm's test outcomes, and its predicted classes [N] after calibration by `offset`."""

    outcomes: Outcomes
    predicted: np.ndarray
    offset: float

    @classmethod
    def from_predictions(
        cls, predictions: Predictions, y: np.ndarray, num_seen: int, offset: float
    ) -> ArmPredictions:
        is_predicted_unseen = predictions.seen_margin < np.float64(offset)
        predicted = np.where(is_predicted_unseen, predictions.unseen, predictions.seen)
        return cls(predictions.compare_with_labels(y, num_seen), predicted, offset)

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.outcomes.y

    def compute_accuracies(self) -> dict[str, float]:
        """The accuracies that the test rows can measure, under the keys of `results.json`."""
        outcomes, is_unseen = self.outcomes, self.outcomes.is_unseen
        scores = {"zsl": outcomes.compute_zsl_accuracy()} if is_unseen.any() else {}
        scores["accuracy"] = float(100 * self.correct.mean())
        if is_unseen.any() and not is_unseen.all():
            scores["ausuc"] = outcomes.compute_trade_off()[2]
        for suffix, offset in (("", self.offset), ("_uncalibrated", 0.0)):
            with np.errstate(invalid="ignore"):  # U or S is NaN if it has no rows.
                unseen, seen = outcomes.compute_generalised_accuracies(offset)
            unseen = unseen if is_unseen.any() else np.array(np.nan)
            generalised = {"unseen": unseen, "seen": seen, "h": compute_harmonic_mean(unseen, seen)}
            scores |= {
                key + suffix: float(x) for key, x in generalised.items() if not math.isnan(x)
            }
        return scores

    def compute_contributions(
        self, reference: ArmPredictions | None = None
    ) -> dict[str, np.ndarray]:
        """Each row's additive contribution [N] to each measurable accuracy.

        H is linearised along its secant to `reference`, by default along its tangent. Both arms
        then weight a row equally, and their differences sum exactly to the difference in H.
        """
        outcomes, contributions = self.outcomes, dict[str, np.ndarray]()
        is_unseen = outcomes.is_unseen
        if is_unseen.any():
            weights = outcomes.compute_row_weights(is_unseen)
            contributions |= {
                "zsl": weights * outcomes.zsl_correct,
                "unseen": weights * self.correct,
            }
        if not is_unseen.all():
            contributions["seen"] = outcomes.compute_row_weights(~is_unseen) * self.correct
        if "unseen" in contributions and "seen" in contributions:
            other = (
                reference.compute_contributions()
                if reference and reference.correct.any()
                else contributions
            )
            u, s = (
                np.array([contributions[key].sum(), other[key].sum()]) for key in ("unseen", "seen")
            )
            slopes = 2 * np.array([s.prod(), u.prod()]) / ((u + s).prod() or 1)
            contributions["h"] = (
                slopes[0] * contributions["unseen"] + slopes[1] * contributions["seen"]
            )
        return contributions

    def compute_gains_over(self, other: ArmPredictions) -> dict[str, Gain]:
        contributions = self.compute_contributions(other)
        other_contributions = other.compute_contributions(self)
        return {
            key: _compute_paired_gain(contributions[key] - other_contributions[key], self.outcomes)
            for key in contributions
        }


def compute_row_error(contributions: np.ndarray, y: np.ndarray) -> float:
    """The standard error of the sum of `contributions` [N] under resampling within classes.

    Classes with a single row form one stratum, which overestimates their variance rather than
    omitting it.
    """
    _, strata, sizes = np.unique(
        np.where(np.bincount(y)[y] > 1, y, -1), return_inverse=True, return_counts=True
    )
    residuals = contributions - (np.bincount(strata, contributions) / sizes)[strata]
    return float(np.sqrt(np.square(residuals) @ (sizes / np.maximum(sizes - 1, 1))[strata]))


def _compute_paired_gain(differences: np.ndarray, outcomes: Outcomes) -> Gain:
    """The sum of two arms' `differences` in contributions [N], with classes as the samples.

    Sampling noise in a class's candidates shifts all of its rows together, so more test rows do
    not reduce it. A few classes may agree by chance, so the row-level error is a lower bound.
    """
    variance_components = []
    for is_unseen in np.unique(outcomes.is_unseen):
        side_mask = outcomes.is_unseen == is_unseen
        values, y = differences[side_mask], outcomes.y[side_mask]
        class_totals = np.bincount(y, values)[np.unique(y)]
        df = max(len(class_totals) - 1, 1)
        variance = max(
            len(class_totals) ** 2 * class_totals.var() / df, compute_row_error(values, y) ** 2
        )
        variance_components.append((float(variance), df))
    return Gain(float(differences.sum()), *combine_variances(variance_components))
