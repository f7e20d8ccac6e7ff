"""Replays random and adaptive search on a finished grid, whose runs it looks up.

  python benchmarks/search.py WORKDIR [--samples 12 20 32] [--replays=20]

Random search runs every seed of --samples distinct points. Adaptive search gets the same number of
points with `--sampler=tpe --prune`, and is cut off at half of random search's runs. Each is judged
by its chosen point's validation score over all the grid's seeds.
"""

import argparse
import csv
import json
import random
import statistics
from pathlib import Path

from harness import print_metrics

from spot_jax.config import load_config
from spot_jax.config.resolution import flatten
from spot_jax.studies.pruning import estimate_means
from spot_jax.studies.ranking import compute_score
from spot_jax.studies.scheduler import Scheduler
from spot_jax.studies.search import TpeSearch

CAPACITY = 2  # Runs at a time, as on two cores.


class BudgetExhausted(Exception):
    pass


class Grid:
    """A sweep's validation scores, by the values of `keys` and by seed."""

    def __init__(self, workdir: Path) -> None:
        with (workdir / "sweep.csv").open() as file:
            reader = csv.DictReader(file)
            self.keys, lines = reader.fieldnames[1 : reader.fieldnames.index("seeds")], list(reader)
        self.scores = {}
        for line in lines:
            paths = sorted((workdir / "points" / line["folder"]).glob("*/results.json"))
            runs = [json.loads(path.read_text()) for path in paths]
            settings = dict(flatten(runs[0]["config"]))
            values = tuple(str(settings[key]) for key in self.keys)
            self.scores[values] = {run["config"]["seed"]: compute_score(run) for run in runs}
        self.config = load_config(runs[0]["config"]["name"])
        self.seeds = sorted(self.scores[values])
        self.means = {values: statistics.fmean(x.values()) for values, x in self.scores.items()}

    def get_values(self, point) -> tuple[str, ...]:
        return tuple(str(point.changes[key]) for key in self.keys)

    def replay_random_search(self, sample_count: int, seed: int) -> float:
        return max(random.Random(seed).sample(sorted(self.means.values()), sample_count))

    def replay_adaptive_search(
        self, sample_count: int, seed: int, budget: int
    ) -> tuple[float, int]:
        """The chosen point's score, and the number of runs."""
        run_count = 0

        def look_up_scores(runs) -> list[float]:
            nonlocal run_count
            if run_count + len(runs) > budget:
                raise BudgetExhausted
            run_count += len(runs)
            return [self.scores[self.get_values(point)][seed] for point, seed in runs]

        columns = (sorted(set(column)) for column in zip(*self.scores, strict=True))
        axes = dict(zip(self.keys, columns, strict=True)) | {"seed": self.seeds}
        scheduler = Scheduler(look_up_scores, prune=True, capacity=CAPACITY)
        try:
            search = TpeSearch(axes, sample_count, seed)
            scheduler.run_search(self.config, search, lambda _, propose: propose())
            scheduler.run_contenders()
        except BudgetExhausted:
            pass
        finished = {name: x for name, x in scheduler.scores.items() if len(x) == len(self.seeds)}
        estimates = estimate_means(finished or scheduler.scores, finished)
        best = scheduler.points[max(estimates, key=estimates.get)]
        return self.means[self.get_values(best)], run_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--samples", type=int, nargs="+", default=[12, 20, 32])
    parser.add_argument("--replays", type=int, default=20)
    options = parser.parse_args()
    grid, replays = Grid(options.workdir), range(options.replays)
    means = grid.means.values()
    print_metrics("grid", {"points": len(means), "lowest": min(means), "highest": max(means)})
    for count in options.samples:
        random_runs = count * len(grid.seeds)
        random_scores = [grid.replay_random_search(count, seed) for seed in replays]
        scores, runs = zip(
            *(grid.replay_adaptive_search(count, n, random_runs // 2) for n in replays), strict=True
        )
        for name, values, run_count in (
            ("random", random_scores, random_runs),
            ("tpe with pruning", scores, statistics.fmean(runs)),
        ):
            metrics = {"score": statistics.fmean(values), "deviation": statistics.stdev(values)}
            print_metrics(f"{count} points, {name}", metrics | {"runs": run_count})


if __name__ == "__main__":
    main()
