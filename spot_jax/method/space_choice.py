"""Chooses a task's feature space, by episodes with a closed-form classifier."""

from functools import partial

import numpy as np

from spot_jax.core.device_arrays import take_aligned, upload
from spot_jax.core.linear import average_classes, fit_kernel_ridge, fit_whitenings, normalize_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.spaces import (
    KINDS,
    SHARED,
    RowMap,
    SpaceKind,
    compute_column_moments,
    differ_only_in_norm,
    fit_row_maps,
    fit_vectors,
    select_space_kind,
)
from spot_jax.core.types import Rows, Task
from spot_jax.data.splits.episodes import MIN_SEEN_CLASSES, make_index_rows, round_up_to_bucket
from spot_jax.data.splits.holdout import sample_held_out_mask
from spot_jax.errors import SpotError

# Participation ratios: hundreds of columns for a network's features, one or two with mixed units.
_MIN_FEATURE_COLUMNS, _MIN_SHARED_COLUMNS, _MIN_VECTOR_COLUMNS = 64, 24, 8
# To override that default, a gain must exceed both, since the episodes' classifier is a proxy.
_MIN_STANDARD_ERRORS, _MIN_GAIN = 3, 0.1
# These bound the cost, whatever the task's size.
_MAX_CLASSES, _MAX_COMPONENTS, _MAX_VALUES = 100, 96, 3_200_000
_ROW_RANGE, _ROWS_PER_CLASS_RANGE = (200, 1500), (10, 400)  # Minimum and maximum.
_MIN_HOLDOUT_COUNT = 100  # Summed over classes, so fewer classes need more episodes.
_FOLDS = 5
_SHRINKAGE = 0.4


def choose_space(task: Task, rng: np.random.Generator, width: int, name: str = "auto") -> SpaceKind:
    """The kind of all the spaces of a run on the raw `task`: the one named, or the best one.

    The root and unit length depend on the columns' units, and so would a near tie with them.
    So the participation ratio selects a default, and another kind must be significantly better.
    """
    if name == SHARED:
        if (width := task.rows.x.shape[1]) != task.class_vectors.shape[1]:
            raise SpotError(
                f"space=shared needs rows and class vectors of one width, but they have {width} "
                f"and {task.class_vectors.shape[1]} columns."
            )
        return SpaceKind(SHARED, projected=True)
    if name != "auto":
        return select_space_kind(name, task)
    sample, is_held_out = _sample_task(task, rng)
    (x, y), vectors = sample.rows.unpadded(), np.asarray(task.class_vectors)
    shared = select_space_kind(SHARED, sample)
    if shared.projected and _compute_participation_ratio(x) >= _MIN_SHARED_COLUMNS:
        return shared
    names = [name for name in KINDS if name != "root" or not differ_only_in_norm(vectors)]
    # The root suits activations and counts, which are never negative, and unit-length embeddings.
    norms = np.linalg.norm(x, axis=1)
    if _compute_participation_ratio(x) < _MIN_FEATURE_COLUMNS or (
        x.min() < 0 and norms.std() > 0.01 * norms.mean()
    ):
        default_names = ["standard", "magnitudes"]
    elif (
        "root" in names
        and _compute_participation_ratio(vectors[: task.num_seen]) >= _MIN_VECTOR_COLUMNS
    ):
        default_names = ["root"]
    else:
        default_names = ["root-standard"]
    kinds = {name: select_space_kind(name, sample) for name in names}
    if len(np.unique(y[is_held_out])) < MIN_SEEN_CLASSES:
        return kinds[default_names[0]]

    class_scores = compute_class_scores(
        sample, is_held_out, list(kinds.values()), rng, min(width, _MAX_COMPONENTS)
    )
    default_name = max(default_names, key=lambda name: class_scores[name].mean())

    def is_significantly_better(name: str) -> bool:
        gains = class_scores[name] - class_scores[default_name]
        error = gains.std(ddof=1) / np.sqrt(len(gains))
        return bool(gains.mean() > max(_MIN_STANDARD_ERRORS * error, _MIN_GAIN))

    return kinds[
        max(
            filter(is_significantly_better, names),
            key=lambda name: class_scores[name].mean(),
            default=default_name,
        )
    ]


def compute_class_scores(
    task: Task,
    is_held_out: np.ndarray,
    kinds: list[SpaceKind],
    rng: np.random.Generator,
    width: int,
) -> dict[str, np.ndarray]:
    """By kind, ZSL + (U + S) / 2 of each class in `is_held_out` [N], over the same episodes.

    Kernel ridge predicts the unseen means, and the discriminant scores. For speed the episodes
    share the map of the rows, which is fitted without held-out rows or class vectors.
    """
    y, vectors = task.rows.labels, np.asarray(task.class_vectors)
    scored, labels = np.unique(y[is_held_out]), y[is_held_out]
    folds = min(_FOLDS, len(scored) // 2)
    rounds = -(-_MIN_HOLDOUT_COUNT // len(scored))
    episodes = [u for _ in range(rounds) for u in np.array_split(rng.permutation(scored), folds)]
    class_scores, indices = {}, np.flatnonzero(~is_held_out)
    features = upload(task.rows.x)
    training = make_index_rows(indices, y[indices], round_up_to_bucket(len(indices)))
    # "root-standard" follows "root", and maps rows as it does.
    has_root = any(kind.name == "root" for kind in kinds)
    fitted_kinds = [kind for kind in kinds if kind.name != "root-standard" or not has_root]
    spaces = fit_row_maps((features, training, width, kind) for kind in fitted_kinds)
    mapped_rows = map_portable(partial(RowMap.apply, x.row_map, features) for x in spaces)
    fits = zip(spaces, mapped_rows, strict=True)
    for kind in kinds:
        if kind in fitted_kinds:
            space, rows = next(fits)
            rows = rows[: len(y)]
            (whitener,) = fit_whitenings([Rows.of(rows[~is_held_out], y[~is_held_out])], _SHRINKAGE)
            means = average_classes(rows[~is_held_out], y[~is_held_out])
            rows = normalize_rows(rows @ whitener)
            centres = average_classes(rows[~is_held_out], y[~is_held_out])
        row_scores = np.zeros(len(labels))
        for unseen in episodes:
            seen = np.setdiff1d(np.arange(len(vectors)), unseen)
            seen_centres = None if kind.projected else centres[seen] - centres[seen].mean(axis=0)
            mapped_vectors = fit_vectors(space, vectors[seen], seen_centres, kind).vectors(vectors)
            ridge, _ = fit_kernel_ridge(
                mapped_vectors[seen], means[seen], sloped=True, widths=(1, 4, 32)
            )
            prototypes = centres.copy()
            prototypes[unseen] = ridge.predict_with(np, mapped_vectors[unseen]) @ whitener
            scores = rows[is_held_out] @ normalize_rows(prototypes).T
            row_scores += unseen[scores[:, unseen].argmax(axis=1)] == labels
            weight = np.where(np.isin(labels, unseen), 0.5, 0.5 / (folds - 1))
            row_scores += weight * (scores.argmax(axis=1) == labels)
        class_scores[kind.name] = (
            np.bincount(labels, row_scores)[scored] / np.bincount(labels)[scored] / rounds
        )
    return class_scores


def _sample_task(task: Task, rng: np.random.Generator) -> tuple[Task, np.ndarray]:
    """A task of some seen classes and some of their rows, and which of those rows are held out."""
    x, y = task.rows.unpadded()
    size = int(np.clip(_MAX_VALUES // x.shape[1], *_ROW_RANGE))
    classes = rng.permutation(task.num_seen)[: min(_MAX_CLASSES, size // _ROWS_PER_CLASS_RANGE[0])]
    classes.sort()

    def sample_per_class(rows: np.ndarray, count: int) -> np.ndarray:
        rows = rng.permutation(rows)
        labels: np.ndarray = y[rows]
        masks: list[np.ndarray] = [labels == label for label in classes]
        parts: list[np.ndarray] = [rows[mask][:count] for mask in masks]
        return np.concatenate(parts)

    rows = sample_per_class(np.flatnonzero(np.isin(y, classes)), _ROWS_PER_CLASS_RANGE[1])
    groups = None if task.groups is None else np.asarray(task.groups)[rows]
    is_held_out = sample_held_out_mask(np.searchsorted(classes, y[rows]), groups, rng)
    training, scored = (
        sample_per_class(rows[mask], size // len(classes)) for mask in (~is_held_out, is_held_out)
    )
    rows = np.concatenate([training, scored])
    sample = make_index_rows(rows, np.searchsorted(classes, y[rows]), round_up_to_bucket(len(rows)))
    sample = sample.replace(x=take_aligned(x, np.asarray(sample.x)))
    vectors = np.asarray(task.class_vectors)[classes]
    return Task(sample, vectors, len(classes)), np.arange(len(rows)) >= len(training)


def _compute_participation_ratio(x: np.ndarray) -> float:
    """The effective number of columns of `x`, from their variances v: (Σv)² / Σv²."""
    variances = compute_column_moments(x)[1]
    return float(variances.sum() ** 2 / (np.square(variances).sum() or 1))
