"""Decides which runs a sweep makes, round by round. Its decisions depend only on the scores."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from spot_jax.core.progress import log_warnings
from spot_jax.errors import SpotError
from spot_jax.method.recipes import build_recipe
from spot_jax.studies.points import Point, build_points
from spot_jax.studies.pruning import select_next_runs
from spot_jax.studies.search import TpeSearch, cross_changes

type Evaluate = Callable[[Sequence[tuple[Point, int]]], Sequence[float]]


@dataclass
class Scheduler:
    """The points of a sweep and their scores, by name.

    Attributes:
      evaluate: finishes the runs of points and seeds, and returns their scores; NaN for a failure.
      prune: whether a point's further seeds wait for `run_contenders`.
      capacity: how many runs the devices take at once.
    """

    evaluate: Evaluate
    prune: bool
    capacity: int
    points: dict[str, Point] = field(default_factory=dict)
    scores: dict[str, dict[int, float]] = field(default_factory=dict)

    def run_points(self, points: Sequence[Point]) -> None:
        """Runs each new point's seeds, or under `prune` only its first."""
        runs = []
        for point in points:
            if self.points.setdefault(point.name, point) is point:
                runs += [(point.name, seed) for seed in point.runs][: 1 if self.prune else None]
        self._run(runs)

    def run_contenders(self) -> None:
        """Runs further seeds of the points that can still be the best, until there is none."""
        seeds = {name: list(point.runs) for name, point in self.points.items()}
        while runs := select_next_runs(self.scores, seeds, self.capacity):
            self._run(runs)

    def run_search(
        self, config: ConfigDict, search: TpeSearch, memoize: Callable[[int, Callable], list]
    ) -> None:
        """Alternates between proposing a batch of points and running it.

        Args:
          memoize: given the number of points so far and a function that proposes the next ones,
            returns the points that an earlier call stored from there on, or else stores new ones.
        """
        from spot_jax.studies import tpe  # Only this search needs Optuna, which is slow to import.

        runs_per_point = 1 if self.prune else len(search.seed_changes)
        batch_size = search.batch_size or max(
            1, min(-(-self.capacity // runs_per_point), search.count // 4)
        )
        history: list[tuple[tpe.Coordinates, float]] = []

        def propose_batch() -> list[tpe.Coordinates]:
            return tpe.propose_points(search, history, min(batch_size, search.count - len(history)))

        while len(history) < search.count and (batch := memoize(len(history), propose_batch)):
            batch, points = batch[: search.count - len(history)], list[Point | None]()
            for coordinates in batch:
                changes = cross_changes(
                    [tpe.decode_point(search, coordinates)], search.seed_changes
                )
                try:
                    points += check_recipes(build_points(config, changes))
                except SpotError as error:
                    log_warnings([f"a proposed point is skipped. {str(error).removesuffix('.')}"])
                    points.append(None)
            self.run_points([point for point in points if point])
            history += [
                (x, statistics.fmean(self.scores[point.name].values() if point else [math.nan]))
                for x, point in zip(batch, points, strict=True)
            ]

    def _run(self, runs: Sequence[tuple[str, int]]) -> None:
        if runs:
            scores = self.evaluate([(self.points[name], seed) for name, seed in runs])
            for (name, seed), score in zip(runs, scores, strict=True):
                self.scores.setdefault(name, {})[seed] = score


def check_recipes(points: Sequence[Point]) -> Sequence[Point]:
    """Returns `points`, or raises `SpotError` if the parts of one are incompatible."""
    for point in points:
        try:
            build_recipe(point.settings, "float32")
        except SpotError as error:
            raise SpotError(f"At {point.label}: {error}") from error
    return points
