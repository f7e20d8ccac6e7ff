"""Zero-shot accuracies. Each is top-1 within a class, averaged over the classes with rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.types import Array


def compute_class_weights(y: Array, weight: Array, num_classes: int) -> jax.Array:
    """Row weights [N] that sum to 1 within each class."""
    totals = jnp.zeros(num_classes).at[y].add(weight)
    return jnp.divide(weight, jnp.maximum(totals[y], 1e-12))


def compute_per_class_mean(values: Array, y: Array, weight: Array, num_classes: int) -> jax.Array:
    """Mean over classes of the weighted mean of values [N] within each."""
    class_weights = compute_class_weights(y, weight, num_classes)
    return (class_weights * values).sum() / class_weights.sum()


def compute_harmonic_mean(unseen: Array, seen: Array) -> Array:
    """H = 2 U S / (U + S), and 0 where both are 0."""
    return 2 * unseen * seen / (unseen + seen + 1e-12)


class Predictions(NamedTuple):
    """A classifier's best classes for each row [N]. They need no labels.

    Attributes:
      seen, unseen: the best seen and the best unseen class, under the generalised task's scores.
      zsl: the best unseen class under the ZSL scores.
      seen_margin: the best seen score minus the best unseen score; infinite without unseen classes.
    """

    seen: Any
    unseen: Any
    zsl: Any
    seen_margin: Any

    @classmethod
    def from_scores(cls, scores: Any, zsl_scores: Any) -> Predictions:
        """From NumPy or traced scores [N, C] over all classes, seen first, and [N, U] for ZSL."""
        num_seen = scores.shape[1] - zsl_scores.shape[1]
        seen, unseen = scores[:, :num_seen], scores[:, num_seen:]
        if not unseen.shape[1]:
            no_class = np.full(len(scores), -1, np.int32)
            return cls(seen.argmax(1), no_class, no_class, np.full(len(scores), np.inf, np.float32))
        best = unseen.argmax(1) + num_seen, zsl_scores.argmax(1) + num_seen
        return cls(seen.argmax(1), *best, seen.max(1) - unseen.max(1))

    def compare_with_labels(self, y: np.ndarray, num_seen: int) -> Outcomes:
        """The outcomes of the first len(y) rows, whose true classes are `y`."""
        seen, unseen, zsl, seen_margin = (part[: len(y)] for part in self)
        is_unseen = y >= num_seen
        return Outcomes(y, is_unseen, zsl == y, np.where(is_unseen, unseen, seen) == y, seen_margin)


class Outcomes(NamedTuple):
    """The sufficient statistics of a classifier's scores for the metrics, for each row [N].

    Attributes:
      y: the true class.
      is_unseen: whether that class is unseen.
      zsl_correct: whether it is the best of the unseen classes under the ZSL scores.
      group_correct: whether it is the best class of its group, seen or unseen.
      seen_margin: the best seen score minus the best unseen score; infinite without unseen classes.
    """

    y: np.ndarray
    is_unseen: np.ndarray
    zsl_correct: np.ndarray
    group_correct: np.ndarray
    seen_margin: np.ndarray

    def select_rows(self, mask: np.ndarray | None) -> Outcomes:
        """The outcomes of the rows in `mask` [N], or of all rows for None."""
        return self if mask is None else Outcomes(*(part[mask] for part in self))

    def compute_correct_mask(self, offset: float) -> np.ndarray:
        """Whether each row's class [N] is the best of all, with `offset` taken from the seen."""
        return self.group_correct & ((self.seen_margin < offset) == self.is_unseen)

    def compute_zsl_accuracy(self) -> float:
        """Accuracy on unseen rows among the unseen classes, in percent."""
        return float(self.compute_row_weights(self.is_unseen) @ self.zsl_correct)

    def compute_generalised_accuracies(
        self, offset: Array | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """U and S in percent, with each `offset` subtracted from the seen classes' scores."""
        order = np.argsort(self.seen_margin)
        predicted_unseen_count = np.searchsorted(self.seen_margin[order], offset)
        unseen, seen = (
            np.concatenate(
                [[0], np.cumsum((self.compute_row_weights(group_mask) * self.group_correct)[order])]
            )
            for group_mask in (self.is_unseen, ~self.is_unseen)
        )
        return unseen[predicted_unseen_count], seen[-1] - seen[predicted_unseen_count]

    def compute_trade_off(self) -> tuple[np.ndarray, np.ndarray, float]:
        """U and S at every offset, and the AUSUC under them (Chao et al., 2016), in percent."""
        offsets = np.append(np.unique(self.seen_margin), [np.inf])
        unseen, seen = self.compute_generalised_accuracies(offsets)
        return unseen, seen, float(np.trapezoid(seen, unseen) / 100)

    def compute_row_weights(self, group_mask: np.ndarray) -> np.ndarray:
        """Each row's percentage points [N] of the accuracy on `group_mask`, if it is correct."""
        class_count = np.count_nonzero(np.bincount(self.y[group_mask]))
        return 100 * group_mask / np.bincount(self.y)[self.y] / class_count
