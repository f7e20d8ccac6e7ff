"""Racing: chooses the points that get another seed, from the validation scores so far."""

import math
import statistics
from collections.abc import Mapping, Sequence

from scipy import special

# By point and by seed. NaN marks a failed run.
type SeedScores = Mapping[str, Mapping[int, float]]

_REFERENCE_COUNT = 3  # Points that run every seed in any case, which measures the seeds' noise.
_CONFIDENCE = 0.95


def select_next_runs(
    scores: SeedScores, seeds: Mapping[str, Sequence[int]], max_count: int
) -> list[tuple[str, int]]:
    """The points and seeds to run next; empty once no unfinished point can become the best.

    A point can still win if the one-sided prediction interval of its final difference from the
    best finished point, paired by seed, reaches 0.

    Args:
      seeds: all the seeds of each point.
      max_count: limits the points that advance together, since each result may exclude others.
    """
    if first_runs := [(name, x[0]) for name, x in seeds.items() if not scores.get(name)]:
        return first_runs
    scores = {name: x for name, x in scores.items() if not any(map(math.isnan, x.values()))}
    remaining = {name: [n for n in seeds[name] if n not in x] for name, x in scores.items()}
    finished = {name: x for name, x in scores.items() if not remaining[name]}
    estimates = estimate_means(scores, finished)
    unfinished = sorted(filter(remaining.get, scores), key=estimates.__getitem__, reverse=True)
    if len(finished) < _REFERENCE_COUNT:
        references = unfinished[: _REFERENCE_COUNT - len(finished)]
        return [(name, seed) for name in references for seed in remaining[name]]
    leader = finished[max(finished, key=estimates.__getitem__)]
    margin = _compute_margin(scores, finished, estimates)

    def can_win(name: str) -> bool:
        differences = [x - leader[seed] for seed, x in scores[name].items() if seed in leader]
        if not differences:
            return True
        variance_factor = 2 * (1 / len(differences) - 1 / len(seeds[name]))
        return statistics.fmean(differences) + margin * math.sqrt(variance_factor) > 0

    return [(name, remaining[name][0]) for name in filter(can_win, unfinished)][:max_count]


def estimate_means(scores: SeedScores, finished: SeedScores) -> dict[str, float]:
    """Each point's mean, less the effects of its seeds unless it is among the `finished` points."""
    effects = _estimate_seed_effects(finished)
    return {
        name: statistics.fmean(
            x - (name not in finished) * effects.get(seed, 0.0) for seed, x in by_seed.items()
        )
        for name, by_seed in scores.items()
    }


def _estimate_seed_effects(finished: SeedScores) -> dict[int, float]:
    deviations: dict[int, list[float]] = {}
    for by_seed in finished.values():
        for seed, score in by_seed.items():
            deviations.setdefault(seed, []).append(score - statistics.fmean(by_seed.values()))
    return {seed: statistics.fmean(values) for seed, values in deviations.items()}


def _compute_margin(scores: SeedScores, finished: SeedScores, means: Mapping[str, float]) -> float:
    """Student's quantile times the deviation of a score from its point's and its seed's effects."""
    effects = _estimate_seed_effects(finished)
    residuals = [
        score - means[name] - effects.get(seed, 0.0)
        for name, by_seed in scores.items()
        for seed, score in by_seed.items()
    ]
    if (df := len(residuals) - len(scores) - len(effects) + 1) < 1:
        return math.inf
    return float(special.stdtrit(df, _CONFIDENCE)) * math.sqrt(
        math.sumprod(residuals, residuals) / df
    )
