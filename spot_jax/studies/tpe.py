"""Proposes points with Optuna's tree-structured Parzen estimator (Bergstra et al., 2011)."""

import math
import random
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from spot_jax.studies.search import Changes, Interval, TpeSearch

# A point by key: its value in an `Interval`, or its index in a list of values.
type Coordinates = dict[str, Any]

_MIN_RANDOM_POINTS, _MAX_RANDOM_POINTS = 4, 10
_TPE_ATTEMPTS, _RANDOM_ATTEMPTS = 8, 1000  # To find a point that has not been proposed.


def propose_points(
    search: TpeSearch, history: Sequence[tuple[Coordinates, float]], count: int
) -> list[Coordinates]:
    """`count` new points, or fewer if the space is exhausted. They depend only on the arguments.

    Args:
      history: the points so far, and their scores. A NaN counts as the worst score.
    """
    axes = _get_axes(search)
    space = {key: _build_distribution(values) for key, values in axes.items()}
    rng = random.Random(f"{search.seed}/{len(history)}")
    random_count = min(max(search.count // 3, _MIN_RANDOM_POINTS), _MAX_RANDOM_POINTS)
    sampler = optuna.samplers.TPESampler(n_startup_trials=random_count, seed=rng.getrandbits(32))
    study = _create_study(sampler)
    worst_score = min((x for _, x in history if not math.isnan(x)), default=0.0)
    study.add_trials(
        optuna.trial.create_trial(
            params=point, distributions=space, value=worst_score if math.isnan(x) else x
        )
        for point, x in history
    )
    points = [point for point, _ in history]

    def find_new_point() -> Coordinates | None:
        for _ in range(_TPE_ATTEMPTS):
            trial = study.ask(space)  # A running trial repels the batch's further points.
            point = {
                key: x.round_value(trial.params[key])
                if isinstance(x, Interval)
                else trial.params[key]
                for key, x in axes.items()
            }
            if point not in points:
                return point
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        samples = (_sample_point(axes, rng) for _ in range(_RANDOM_ATTEMPTS))
        return next((point for point in samples if point not in points), None)

    while len(points) < len(history) + count and (point := find_new_point()):
        points.append(point)
    return points[len(history) :]


def decode_point(search: TpeSearch, point: Coordinates) -> Changes:
    return {
        key: point[key] if isinstance(values, Interval) else values[point[key]]
        for key, values in _get_axes(search).items()
    }


def _get_axes(search: TpeSearch) -> dict[str, Sequence[Any]]:
    """The axes without "seed". A list of numbers is sorted, so that its indices are ordinal."""
    return {
        key: sorted(values, key=float) if _is_ordinal(values) else values
        for key, values in search.axes.items()
        if key != "seed"
    }


def _is_ordinal(values: Sequence[Any]) -> bool:
    try:
        return not isinstance(values, Interval) and all(math.isfinite(float(x)) for x in values)
    except TypeError, ValueError:
        return False


def _build_distribution(values: Sequence[Any]) -> optuna.distributions.BaseDistribution:
    if isinstance(values, Interval):
        if values.is_integer:
            return IntDistribution(int(values.low), int(values.high), values.log)
        return FloatDistribution(*values)
    if _is_ordinal(values):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))


def _sample_point(axes: dict[str, Sequence[Any]], rng: random.Random) -> Coordinates:
    return {
        key: x.sample(rng) if isinstance(x, Interval) else rng.randrange(len(x))
        for key, x in axes.items()
    }


def _create_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    """An in-memory study, without the line that Optuna logs for it."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, direction="maximize")
    finally:
        optuna.logging.set_verbosity(verbosity)
