"""The description of a data set that `spot describe` prints."""

import numpy as np

from spot_jax.data.dataset import Dataset
from spot_jax.data.names import summarize_names
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.data.splits.holdout import can_hold_out_rows
from spot_jax.data.tables.encoder_record import EncoderRecord

_IMBALANCE_RATIO = 20  # Size of the largest seen class divided by that of the smallest.


def describe_dataset(dataset: Dataset) -> dict[str, str]:
    """Returns text on the files, widths, classes and rows, keyed by heading."""
    task, names, test_labels = dataset.task, dataset.class_names, np.asarray(dataset.test.y)
    is_seen, side = test_labels < task.num_seen, dataset.side
    extremes = dataset.restore_offset(np.stack([task.rows.x.min(axis=0), task.rows.x.max(axis=0)]))
    descriptions = {
        "Files": ", ".join(file["name"] for file in dataset.files),
        "Variables": "\n".join(dataset.contents),
        "Features": _describe_matrix(
            extremes, dataset.feature_columns, dataset.encoders.get("features")
        ),
        "Class vectors": _describe_matrix(
            task.class_vectors, dataset.vector_columns, dataset.encoders.get("classes")
        ),
        "Descriptions": "" if task.descriptions is None else _describe_matrix(task.descriptions),
        "Seen classes": f"{task.num_seen}: {summarize_names(names[: task.num_seen])}",
        "Unseen classes": f"{task.num_unseen}: {summarize_names(names[task.num_seen :])}".rstrip(
            ": "
        ),
        "Training rows": _describe_rows(np.asarray(task.rows.y)),
        "Groups": "" if task.groups is None else f"{len(np.unique(task.groups)):,}",
        "Seen test rows": _describe_rows(test_labels[is_seen]),
        "Unseen test rows": _describe_rows(test_labels[~is_seen]),
        "Unlabelled rows": "" if side.unlabelled is None else f"{len(side.unlabelled):,}",
        "Candidates": ""
        if side.candidates is None
        else _describe_rows(np.asarray(side.candidates.y)),
        "Examples": "" if side.examples is None else _describe_rows(np.asarray(side.examples.y)),
    }
    return {heading: text for heading, text in descriptions.items() if text}


def list_data_warnings(dataset: Dataset) -> list[str]:
    """Returns warnings on non-fatal problems, other than those of `Dataset.check`."""
    task, names = dataset.task, np.array(dataset.class_names)
    x, y = task.rows.unpadded()
    class_sizes, warnings = np.bincount(y), list(dataset.notes)
    if reason := describe_class_shortage(task):
        warnings.append(f"{reason} A run would keep the whole pool, without selection.")
    groups = None if task.groups is None else np.asarray(task.groups)
    if small_classes := names[: task.num_seen][~can_hold_out_rows(y, groups)].tolist():
        warnings.append(
            f"Too few rows or groups to hold any out for validation: "
            f"{summarize_names(small_classes)}."
        )
    if class_sizes.max() >= _IMBALANCE_RATIO * class_sizes.min():
        warnings.append(
            f"The classes are unbalanced: '{names[class_sizes.argmax()]}' has "
            f"{class_sizes.max():,} training rows, and '{names[class_sizes.argmin()]}' has "
            f"{class_sizes.min():,}."
        )
    if constant_count := np.count_nonzero(np.ptp(x, axis=0) == 0):
        warnings.append(
            f"{constant_count} of {x.shape[1]} features never vary in the training rows."
        )
    if not len(dataset.test.y):
        warnings.append(
            "There are no test rows to score, so a run would report its validation estimate."
        )
    elif untested := np.delete(names, np.unique(dataset.test.y)).tolist():
        warnings.append(f"No test rows: {summarize_names(untested)}.")
    return warnings


def _describe_matrix(
    values: object, columns: tuple[str, ...] | None = None, encoder: EncoderRecord | None = None
) -> str:
    x = np.asarray(values)
    text = f"{x.shape[1]} wide, from {x.min():.3g} to {x.max():.3g}"
    if encoder:
        return f"{text}, by {encoder['model']} ({encoder['kind']})"
    return f"{text}: {summarize_names(columns)}" if columns else text


def _describe_rows(y: np.ndarray) -> str:
    if not len(y):
        return "none"
    sizes = np.unique(y, return_counts=True)[1]
    return f"{len(y):,}, from {sizes.min():,} to {sizes.max():,} per class"
