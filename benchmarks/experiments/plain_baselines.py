"""The default model against the plain baselines."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import print_means
from sklearn.linear_model import LogisticRegression

from experiments.simulated_tasks import simulate_task
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.core.linear import average_classes, normalize_rows
from spot_jax.core.metrics import Predictions
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows, Task
from spot_jax.data.dataset import Dataset
from spot_jax.data.side import SideInformation
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.data.table import find_class_indices, read_class_table, read_table
from spot_jax.engine.jobs import build_checked_recipe
from spot_jax.method.algorithm import train_runs
from spot_jax.method.runs import Run
from spot_jax.method.side import apply_side_information
from spot_jax.method.trained import Trained
from spot_jax.report.predictions import ArmPredictions
from spot_jax.report.results import evaluate_runs

Scores = dict[str, np.ndarray]  # ZSL and H, by classifier.


def train_model(data: Dataset, seed: int, overrides: list[str]) -> Trained:
    recipe = build_checked_recipe(resolve(parse_config("custom", overrides)), data)
    return train_runs([Run(data.task, recipe, Stages(seed))])[0]


def score_model(trained: Trained, data: Dataset) -> Scores:
    """The scores of `spot`, and of each baseline that ranks the unseen classes."""
    results = evaluate_runs([trained], [data])[0].scores
    arms = {"spot": results["arms"]["spot"]} | results["baselines"]
    return {name: np.array([x["zsl"], x["h"]]) for name, x in arms.items() if x["zsl"] is not None}


def print_comparison(runs: list[Scores], title: str = "") -> None:
    """Each classifier's means, and the paired gain over the baseline of the best mean ZSL and H."""
    samples = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    baselines = np.array([x for name, x in samples.items() if name != "spot"])
    best = baselines.mean(axis=1).argmax(axis=0)
    samples["spot - best"] = samples["spot"] - baselines[best, :, [0, 1]].T
    print_means({f"{title}{name}": x for name, x in samples.items()})


def measure_simulated_tasks(options: argparse.Namespace) -> None:
    """ZSL / H minus the best baseline's on simulated tasks, as means over the seeds."""
    gains = []
    for index in range(options.first, options.first + options.count):
        runs = []
        for seed in options.seeds:
            description, data = simulate_task(index, seed)
            runs.append(score_model(train_model(data, seed, options.overrides), data))
        means = {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}
        spot = means.pop("spot")
        gains.append(spot - np.max(list(means.values()), axis=0))
        print(f"{index}: {spot.round(1)}, gain {gains[-1].round(1)}; {description}", flush=True)
    print_means({"spot - best": gains})
    print(f"The worst gain in H is {np.min(gains, axis=0)[1]:.1f}.")


def split_table(directory: Path, seed: int, num_unseen: int, row_count: int) -> Dataset:
    """A random class split with `row_count` training rows a seen class.

    The test rows are those of `test.*`, or else all the others.
    """
    paths = {path.stem: path for path in directory.iterdir()}
    classes, rng = read_class_table(paths["classes"]), np.random.default_rng(seed)
    order, num_seen = rng.permutation(len(classes.x)), len(classes.x) - num_unseen
    tables = (read_table(paths[name]) for name in ("features", "test") if name in paths)
    (x, y), *tests = ((x.x, np.argsort(order)[find_class_indices(x, classes)]) for x in tables)
    is_training = (y < num_seen) & (rank_in_class(y, rng.random(len(y))) < row_count)
    test = Rows.of(*tests[0]) if tests else Rows.of(x[~is_training], y[~is_training])
    task = Task(Rows.of(x[is_training], y[is_training]), classes.x[order], num_seen)
    return Dataset(task, test, tuple(map(str, order)), ())


def score_with_examples(inductive: Trained, data: Dataset, count: int, max_count: int) -> Scores:
    """With `count` examples of each unseen class. No class's first `max_count` rows are scored."""
    (x, y), num_seen = data.test.unpadded(), data.task.num_seen
    ranks = np.where(y < num_seen, max_count, rank_in_class(y))
    examples = Rows.of(x[ranks < count], y[ranks < count])
    x, y = x[ranks >= max_count], y[ranks >= max_count]
    data = replace(data, test=Rows.of(x, y), side=SideInformation(examples=examples))
    run = replace(inductive.run, side=data.side, stages=Stages(inductive.run.stages.seed))
    scores = score_model(apply_side_information([inductive._replace(run=run)])[0], data)

    known_x = normalize_rows(np.vstack([data.task.rows.x, examples.x]))
    known_y = np.append(data.task.rows.y, examples.y)
    probe = LogisticRegression(alpha=1e-4, class_weight="balanced", max_iter=300)
    for name, logits in (
        ("nearest class mean", x @ normalize_rows(average_classes(known_x, known_y)).T),
        ("linear probe", probe.fit(known_x, known_y).decision_function(normalize_rows(x))),
    ):
        predictions = Predictions.from_scores(logits, logits[:, num_seen:])
        accuracies = ArmPredictions.from_predictions(
            predictions, y, num_seen, 0
        ).compute_accuracies()
        scores[name] = np.array([accuracies["zsl"], accuracies["h"]])
    return scores


def measure_table(options: argparse.Namespace) -> None:
    """ZSL / H on a directory of tables in which every class has rows, with a split per seed."""
    runs = defaultdict(list)
    for seed in options.seeds:
        data = split_table(options.directory, seed, options.unseen, options.rows)
        trained = train_model(data, seed, options.overrides)
        runs[""].append(score_model(trained, data))
        for count in options.examples:
            scores = score_with_examples(trained, data, count, max(options.examples))
            runs[f"{count} examples: "].append(scores)
    for title, scores in runs.items():
        print_comparison(scores, title)
