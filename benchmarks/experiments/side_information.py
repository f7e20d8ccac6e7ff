"""The gain from side information.

Each seed trains once without side information, and every case continues from that run.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import print_means
from ml_collections import ConfigDict
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from spot_jax.classifiers.calibration import calibrate
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.core.linear import average_classes, normalize_rows
from spot_jax.core.metrics import Outcomes, Predictions, compute_harmonic_mean
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows, Task
from spot_jax.data.dataset import Dataset
from spot_jax.data.side import SideInformation
from spot_jax.data.side_tables import read_side_tables
from spot_jax.data.sources import load_dataset
from spot_jax.data.splits.episodes import build_episodes
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.data.table import find_class_indices, read_class_table, read_table
from spot_jax.engine.jobs import build_checked_recipe
from spot_jax.method.algorithm import train_runs
from spot_jax.method.runs import Run
from spot_jax.method.side import apply_side_information
from spot_jax.report.results import evaluate_runs

# (name, dataset with side information, mask of the valid candidates).
Case = tuple[str, Dataset, np.ndarray | None]

TRAIN_ROWS_PER_CLASS, EXAMPLES_PER_CLASS, UNLABELLED_PER_CLASS, NUM_UNSEEN = 30, 3, 40, 16
DEFECTS_PER_CLASS = 14  # With 32 valid candidates, 30% of a class's pool.


def generate_unlabelled_cases(
    data: Dataset, rng: np.random.Generator, foreign_rows: np.ndarray | None
) -> Iterator[Case]:
    (x, y), num_seen, num_unseen = data.test.unpadded(), data.task.num_seen, data.task.num_unseen
    half_mask = rng.random(len(y)) < 0.5
    keep_probs = np.pad(np.geomspace(1, 0.1, num_unseen - num_unseen // 4), (0, num_unseen // 4))
    uneven_mask = rng.random(len(y)) < np.append(np.ones(num_seen), rng.permutation(keep_probs))[y]

    def build_case(name: str, unlabelled: np.ndarray, test_mask: np.ndarray | None = None) -> Case:
        test = data.test if test_mask is None else Rows.of(x[test_mask], y[test_mask])
        side = SideInformation(unlabelled, transductive=test_mask is None)
        return name, replace(data, test=test, side=side), None

    yield build_case("test", x)
    yield build_case("test_unseen", x[y >= num_seen])
    yield build_case("uneven", x[uneven_mask])
    yield build_case("half", x[half_mask], ~half_mask)
    yield build_case("no_unseen", x[half_mask & (y < num_seen)], ~half_mask)
    yield build_case("twenty", rng.choice(x[half_mask], 20, replace=False), ~half_mask)
    if foreign_rows is not None:
        yield build_case(
            "foreign",
            np.vstack([x[half_mask], rng.permutation(foreign_rows)[: half_mask.sum()]]),
            ~half_mask,
        )


def generate_text_cases(directory: Path, rng: np.random.Generator) -> Iterator[Case]:
    classes = read_class_table(directory / "classes.parquet")
    tables = [read_table(directory / f"{name}.parquet") for name in ("features", "test")]
    tables += read_side_tables({"candidates": directory / "candidates.parquet"}, None).values()
    order, num_seen = rng.permutation(len(classes.x)), len(classes.x) - NUM_UNSEEN
    (x, y), test, (candidate_rows, labels) = (
        (table.x, np.argsort(order)[find_class_indices(table, classes)]) for table in tables
    )
    rank = rank_in_class(y) - TRAIN_ROWS_PER_CLASS
    train_mask = (rank < 0) & (y < num_seen)
    example_mask = (rank >= 0) & (rank < EXAMPLES_PER_CLASS) & (y >= num_seen)
    task = Task(Rows.of(x[train_mask], y[train_mask]), classes.x[order], num_seen)
    data = Dataset(task, Rows.of(*test), tuple(map(str, order)), ())

    def build_case(name: str, is_valid: np.ndarray | None = None, **side: object) -> Case:
        return name, replace(data, side=SideInformation(**side)), is_valid

    yield build_case("name")
    yield build_case(
        "unlabelled",
        unlabelled=x[
            (rank >= EXAMPLES_PER_CLASS) & (rank < EXAMPLES_PER_CLASS + UNLABELLED_PER_CLASS)
        ],
    )
    yield build_case("examples", examples=Rows.of(x[example_mask], y[example_mask]))
    yield build_case("written", candidates=Rows.of(candidate_rows, labels))
    is_unseen = labels >= num_seen
    yield build_case(
        "written_unseen", candidates=Rows.of(candidate_rows[is_unseen], labels[is_unseen])
    )
    if (path := directory / "unlabelled.parquet").exists():
        off_topic_rows = read_side_tables({"unlabelled": path}, None)["unlabelled"].x
        defect_labels = np.arange(len(order)).repeat(DEFECTS_PER_CLASS)
        mislabelled_rows = [rng.choice(candidate_rows[labels != label]) for label in defect_labels]
        rows = np.where(
            rng.random((len(defect_labels), 1)) < 1 / 3,
            mislabelled_rows,
            rng.choice(off_topic_rows, len(defect_labels)),
        )
        all_candidates = Rows.of(
            np.vstack([candidate_rows, rows]), np.append(labels, defect_labels)
        )
        yield build_case(
            "defects", np.arange(len(all_candidates.y)) < len(labels), candidates=all_candidates
        )


def evaluate_logistic_baseline(data: Dataset) -> tuple[float, float, float]:
    """ZSL, H at the offset that episodes choose, and H at the test rows' own best offset.

    Seen classes are scored by logistic regression, unseen ones by cosine to the class vector.
    """

    def compute_outcomes(task: Task, rows: Rows, scale: float) -> Outcomes:
        x, y = rows.unpadded()
        seen_scores = (
            LogisticRegression(alpha=0.1, max_iter=300).fit(*task.rows.unpadded()).predict_proba(x)
        )
        unseen_scores = x @ task.class_vectors[task.num_seen :].T
        predictions = Predictions.from_scores(
            np.hstack([scale * seen_scores, unseen_scores]), unseen_scores
        )
        return predictions.compare_with_labels(y, task.num_seen)

    def gather_rows(rows: Rows) -> Rows:
        return rows.replace(x=data.task.rows.x[rows.x])

    episodes = [
        (x.task.replace(rows=gather_rows(x.task.rows)), gather_rows(x.held_out))
        for x in build_episodes(data.task, 2, 0, np.random.default_rng(0))[0]
    ]
    calibrations = {
        s: calibrate([compute_outcomes(*e, s) for e in episodes]) for s in (0.25, 0.5, 1)
    }
    scale = max(calibrations, key=lambda candidate_scale: calibrations[candidate_scale].h)
    test = compute_outcomes(data.task, data.test, scale)
    return (
        test.compute_zsl_accuracy(),
        float(
            compute_harmonic_mean(*test.compute_generalised_accuracies(calibrations[scale].offset))
        ),
        calibrate([test]).h,
    )


def evaluate_cases(config: ConfigDict, cases: list[Case], metrics: dict[str, list]) -> None:
    """Appends one seed's results to `metrics`. Scores are ZSL / H in percent."""
    recipe, start_time = build_checked_recipe(resolve(config), cases[0][1]), time.process_time()
    (inductive,) = train_runs([Run(cases[0][1].task, recipe, Stages(config.seed))])
    metrics["CPU seconds, inductive"].append(time.process_time() - start_time)
    for name, data, is_valid in cases:
        start_time = time.process_time()
        # New stages, because a store caches one case's side information and test rows.
        run = replace(
            inductive.run, side=data.side.subsample_unlabelled(), stages=Stages(config.seed)
        )
        (trained,) = apply_side_information([inductive._replace(run=run)])
        metrics[f"{name}: CPU seconds more"].append(time.process_time() - start_time)
        arms = evaluate_runs([trained], [data])[0].scores["arms"]
        arms = {arm: np.array([result["zsl"], result["h"]]) for arm, result in arms.items()}
        arms |= {"trained": arms["spot"]} if trained.used == "trained" else {}
        print(
            f"seed {config.seed}, {name}: spot is {trained.used};",
            *(f"{a} {x.round(1)}" for a, x in arms.items()),
            flush=True,
        )
        for arm, scores in arms.items():
            metrics[f"{name}: {arm}"].append(scores)
        for first, second in (("spot", "inductive"), ("spot", "all"), ("trained", "rule")):
            if trained.side and first in arms:
                metrics[f"{name}: {first} - {second}"].append(arms[first] - arms[second])
        if is_valid is not None:
            x, y = data.side.candidates.unpadded()
            is_unseen = y >= data.task.num_seen
            cosines = np.vecdot(x, normalize_rows(average_classes(x, y))[y])
            scores = trained.side.decisions.scores
            aurocs = [
                100 * roc_auc_score(is_valid[is_unseen], ranking)
                for ranking in (scores, cosines[is_unseen])
            ]
            metrics[f"{name}: AUROC of the score / of the cosine to the pool's mean"].append(aurocs)


def measure_unlabelled_gain(options: argparse.Namespace) -> None:
    """The gain from unlabelled rows, which each case draws from the test rows."""

    def load_data(name: str, seed: int) -> tuple[ConfigDict, Dataset]:
        splits = [f"--config.data.splits=random:{seed + 1}"] if options.splits else []
        config = parse_config(name, [*options.overrides, f"--config.seed={seed}", *splits])
        return config, load_dataset(resolve(config).data)

    metrics: dict[str, list] = defaultdict(list)
    foreign_rows = options.foreign and np.asarray(load_data(options.foreign, 0)[1].task.rows.x)
    for seed in options.seeds:
        config, data = load_data(options.config, seed)
        cases = [("own", data, None)] if data.side.protocol != "inductive" else []
        cases += generate_unlabelled_cases(data, np.random.default_rng(seed), foreign_rows)
        evaluate_cases(config, select_cases(cases, options.cases), metrics)
    print_means(dict(sorted(metrics.items())))


def measure_text_gain(options: argparse.Namespace) -> None:
    """The gain from each kind of side information on texts.

    `directory` is the output of `spot extract --texts= --test= --classes= --candidates=`, with at
    least 73 rows a class. Each seed draws 16 unseen classes. The case `defects` also needs
    off-topic and boilerplate texts, extracted with `--unlabelled=`.
    """
    metrics: dict[str, list] = defaultdict(list)
    for seed in options.seeds:
        config = parse_config(options.config, [*options.overrides, f"--config.seed={seed}"])
        cases = list(generate_text_cases(options.directory, np.random.default_rng(seed)))
        baseline_scores = evaluate_logistic_baseline(cases[0][1])
        metrics["logistic regression: ZSL / H / H at the best offset"].append(baseline_scores)
        evaluate_cases(config, select_cases(cases, options.cases), metrics)
    print_means(dict(sorted(metrics.items())))


def select_cases(cases: list[Case], names: str | None) -> list[Case]:
    """The cases in the comma-separated `names`, or all if that is None."""
    available = [name for name, _, _ in cases]
    selected = names.split(",") if names else available
    if unknown := sorted(set(selected) - set(available)):
        raise SystemExit(f"--cases: {unknown} are not among the available cases, {available}.")
    return [case for case in cases if case[0] in selected]
