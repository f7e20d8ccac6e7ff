"""Retraining from a model's class statistics, against retraining from its rows."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import print_means

from experiments.plain_baselines import split_table
from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.core.metrics import Predictions
from spot_jax.core.types import Rows
from spot_jax.data.dataset import Dataset
from spot_jax.data.sources import load_dataset
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.data.table import Table
from spot_jax.job import train_in_memory
from spot_jax.model.base import Model
from spot_jax.model.retraining import add_classes
from spot_jax.model.side import adapt_model
from spot_jax.model.statistics import remove_rows
from spot_jax.report.predictions import ArmPredictions

EXAMPLE_COUNT = 3


def score_model(model: Model, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    scores = np.vstack([model.compute_scores(block, False) for block in model.stream_embedded(x)])
    predictions = Predictions.from_scores(scores, scores[:, model.card.num_seen :])
    accuracies = ArmPredictions.from_predictions(
        predictions, y, model.card.num_seen, 0.0
    ).compute_accuracies()
    return np.array([accuracies["zsl"], accuracies["h"]])


def score_retraining(model: Model, data: Dataset) -> dict[str, np.ndarray]:
    """Adds the classes that `model` lacks, and then each kind of side information."""
    (x, y), names = data.test.unpadded(), np.array(data.class_names)
    model = add_classes(model, Table.of("classes", data.task.class_vectors, names))
    is_example = (y >= data.task.num_seen) & (rank_in_class(y) < EXAMPLE_COUNT)
    tables = {
        "unlabelled": Table.of("unlabelled", x[~is_example]),
        "examples": Table.of("examples", x[is_example], names[y[is_example]]),
    }
    models = {"new classes": model} | {
        name: adapt_model(model, {name: table}, transductive=True) for name, table in tables.items()
    }
    return {name: score_model(z, x[~is_example], y[~is_example]) for name, z in models.items()}


def measure_class_statistics(options: argparse.Namespace) -> None:
    """ZSL / H of a model that learns half of its unseen classes later, with and without its rows.

    The data is a config, or a directory of tables with 16 unseen classes and 30 rows a seen class.
    """
    metrics, is_directory = defaultdict(list), Path(options.data).is_dir()
    for seed in options.seeds:
        overrides = [*options.overrides, f"--config.seed={seed}", "--config.keep_training_rows=1"]
        settings = resolve(parse_config("custom" if is_directory else options.data, overrides))
        data = (
            split_table(Path(options.data), seed, 16, 30)
            if is_directory
            else load_dataset(settings.data)
        )
        count = data.task.num_seen + data.task.num_unseen // 2
        initial = replace(
            data,
            task=data.task.replace(class_vectors=data.task.class_vectors[:count]),
            class_names=data.class_names[:count],
            test=Rows.from_raw(data.test.x[:0], data.test.y[:0]),
        )
        model, _ = train_in_memory(settings, initial, time.monotonic())
        with_rows, without_rows = (score_retraining(x, data) for x in (model, remove_rows(model)))
        for name, scores in with_rows.items():
            print(f"seed {seed}, {name}:", scores.round(1), without_rows[name].round(1), flush=True)
            metrics[f"{name}: with rows"].append(scores)
            metrics[f"{name}: without - with"].append(without_rows[name] - scores)
    print_means(metrics)
