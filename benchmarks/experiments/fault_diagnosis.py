"""Zero-shot fault diagnosis on a table of measurements in raw units."""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

from experiments.plain_baselines import print_comparison, score_model, train_model
from spot_jax.core.types import Rows, Task
from spot_jax.data.dataset import Dataset

NUM_FAULT_CLASSES, NUM_UNSEEN, FAULT_ONSET_INDEX = 15, 3, 160


def load_runs(directory: Path, suffix: str, start_index: int) -> tuple[np.ndarray, np.ndarray]:
    paths = (
        directory / "TE_mat_data" / f"d{fault + 1:02}{suffix}.mat"
        for fault in range(NUM_FAULT_CLASSES)
    )
    rows = [loadmat(path)["data"].T[start_index:] for path in paths]
    return np.concatenate(rows), np.repeat(
        np.arange(NUM_FAULT_CLASSES), [len(run_rows) for run_rows in rows]
    )


def measure_fault_diagnosis(options: argparse.Namespace) -> None:
    """ZSL / H on the Tennessee Eastman process's 52 sensors, beside the plain baselines.

    It reads TE_mat_data/ and attribute_matrix.xlsx of Feng and Zhao's Industrial_ZSL from
    $SPOT_DATA_DIR/TE. Each split has 3 of the 15 faults unseen. Training rows are the other faults'
    training runs, and test rows are the separate test runs from the fault's onset.
    """
    directory = Path(os.environ["SPOT_DATA_DIR"], "TE")
    (x, y) = load_runs(directory, "", 0)
    (test_x, test_y) = load_runs(directory, "_te", FAULT_ONSET_INDEX)
    vectors = pd.read_excel(directory / "attribute_matrix.xlsx", index_col=0, engine="calamine")
    vectors = vectors.to_numpy(float, copy=True)
    if options.scaled:
        for table in (x, test_x, vectors):
            table[:, 0] *= 1000

    runs, classes = [], np.arange(NUM_FAULT_CLASSES)
    for seed in range(options.splits):
        unseen = np.sort(np.random.default_rng(seed).choice(classes, NUM_UNSEEN, replace=False))
        order = np.append(np.setdiff1d(classes, unseen), unseen)
        labels, is_seen = np.argsort(order), ~np.isin(y, unseen)
        rows = Rows.of(x[is_seen], labels[y[is_seen]])
        task = Task(rows, np.float32(vectors[order]), NUM_FAULT_CLASSES - NUM_UNSEEN)
        data = Dataset(task, Rows.of(test_x, labels[test_y]), tuple(map(str, order)), ())
        runs.append(score_model(train_model(data, seed, options.overrides), data))
    print_comparison(runs)
