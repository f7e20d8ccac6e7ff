"""How much each swept setting moves the validation score, from an additive model of the points."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from spot_jax.config.resolution import format_value

_MAX_LEVELS = 8
_MAX_BINS = 4


class Importance(NamedTuple):
    """One setting's part in the additive model.

    Attributes:
      variance_percentage: the part of the scores' variance that no other setting explains, less
        what noise would explain (ε²).
      effect: the fitted score at its best level, minus that at its worst.
      best_level: a value, or a range of values.
    """

    variance_percentage: float
    effect: float
    best_level: str


def estimate_importances(
    values: Mapping[str, Sequence[Any]], scores: Sequence[float]
) -> dict[str, Importance]:
    """The settings, most important first; empty if the points cannot separate their effects.

    Args:
      values: by key, each point's value.
      scores: each point's score.
    """
    varied = {key: x for key, x in values.items() if len(set(x)) > 1}
    if not (varied and np.ptp(scores)):
        return {}
    bin_count = int(np.clip(len(scores) // (2 * len(varied)), 2, _MAX_BINS))
    for max_levels in (_MAX_LEVELS, bin_count):
        levels = {key: _assign_levels(x, max_levels, bin_count) for key, x in varied.items()}
        if importances := _analyse_variance(levels, np.asarray(scores)):
            return dict(sorted(importances.items(), key=lambda item: -item[1].variance_percentage))
    return {}


def _analyse_variance(levels: Mapping[str, list[str]], y: np.ndarray) -> dict[str, Importance]:
    """Empty if the additive model of the `levels` is not identified."""
    names = {key: list(dict.fromkeys(x)) for key, x in levels.items()}
    # A column for each level but the first, which is the reference.
    indicators = {key: np.equal.outer(levels[key], names[key][1:]) for key in levels}

    def fit_model(keys: Sequence[str]) -> tuple[np.ndarray, float, int]:
        design = np.column_stack([np.ones(len(y)), *(indicators[key] for key in keys)])
        coefficients, _, rank, _ = np.linalg.lstsq(design, y)
        return coefficients[1:], float(np.square(y - design @ coefficients).sum()), int(rank)

    coefficients, residual_sum, rank = fit_model(list(levels))
    if rank <= len(coefficients):
        return {}
    importances, residual_variance = {}, residual_sum / max(len(y) - rank, 1)
    for key, level_names in names.items():
        effects, coefficients = np.split(coefficients, [len(level_names) - 1])
        explained_sum = fit_model([other for other in levels if other != key])[1] - residual_sum
        fraction = max(explained_sum - len(effects) * residual_variance, 0) / (len(y) * y.var())
        effects = np.append(0.0, effects)
        importances[key] = Importance(
            100 * float(fraction), float(np.ptp(effects)), level_names[effects.argmax()]
        )
    return importances


def _assign_levels(values: Sequence[Any], max_levels: int, bin_count: int) -> list[str]:
    """Each value as text. More than `max_levels` distinct numbers are binned by their rank."""
    distinct = set(values)
    if len(distinct) <= max_levels or not all(type(x) in (int, float) for x in distinct):
        return list(map(format_value, values))
    labels: dict[Any, str] = {}
    for members in np.array_split(sorted(distinct), bin_count):
        label = " to ".join(dict.fromkeys(f"{x:g}" for x in (members[0], members[-1])))
        labels |= dict.fromkeys(members.tolist(), label)
    return [labels[x] for x in values]
