"""Rejection, and accuracy at a known fraction of unseen classes."""

import argparse

import numpy as np
import pandas as pd
from harness import print_means
from sklearn.metrics import roc_auc_score

from spot_jax import ZeroShotClassifier
from spot_jax.core.linear import normalize_rows
from spot_jax.data.table import read_table

REJECT_RATE, UNSEEN_FRACTIONS = 0.05, (0.02, 0.2, 0.8)


def evaluate_split(seed, rows, test, classes):
    """Returns one split's metrics, each as [model, baseline] fractions."""
    names = np.random.default_rng(seed).permutation(classes.labels).tolist()
    known = names[round(len(names) / 5) :]
    unseen, seen = known[: round(len(known) / 5)], known[round(len(known) / 5) :]
    vectors = {name: classes.x[classes.labels.index(name)] for name in known}
    rows, y = rows[rows.label.isin(seen)], np.array(test.labels)
    model = ZeroShotClassifier(random_state=seed).fit(rows, rows.label, vectors)

    centroids = rows.groupby("label")[list(test.columns)].mean().to_numpy()
    centroids = normalize_rows(np.vstack([centroids, *(vectors[name] for name in unseen)]))
    scores = model.score_samples(test.x), (normalize_rows(test.x) @ centroids.T).max(axis=1)
    is_known, rejected = np.isin(y, known), pd.isna(model.predict(test.x, reject=REJECT_RATE))
    metrics = {
        "AUROC, against the centroid's cosine": [roc_auc_score(is_known, x) for x in scores],
        "unknown rows rejected at 95% recall, against the same": [
            np.mean(x[~is_known] < np.quantile(x[is_known], REJECT_RATE)) for x in scores
        ],
        "known rows rejected, against the requested rate": [
            rejected[is_known].mean(),
            REJECT_RATE,
        ],
    }
    for unseen_fraction in UNSEEN_FRACTIONS:
        correct = [
            model.calibrate(target_fraction).predict(test.x) == y
            for target_fraction in (unseen_fraction, None)
        ]
        metrics[f"accuracy with {unseen_fraction:.0%} unseen, against calibrating for H"] = [
            unseen_fraction * x[np.isin(y, unseen)].mean()
            + (1 - unseen_fraction) * x[np.isin(y, seen)].mean()
            for x in correct
        ]
    return metrics


def measure_rejection(options: argparse.Namespace) -> None:
    """Rejection, and accuracy at a known fraction of unseen classes, as model / baseline / gain.

    `directory` is the output of `spot extract --texts= --test= --classes=`. Each split leaves a
    fifth of the classes out of the model, and makes a fifth of the rest unseen.
    """
    rows = pd.read_parquet(options.directory / "features.parquet")
    test, classes = (
        read_table(options.directory / f"{name}.parquet") for name in ("test", "classes")
    )
    splits = [evaluate_split(seed, rows, test, classes) for seed in range(options.splits)]
    samples = {}
    for name in splits[0]:
        scores = 100 * np.array([metrics[name] for metrics in splits])
        samples[name] = np.column_stack([scores, scores[:, 0] - scores[:, 1]])
    print_means(samples, standard_error=True)
