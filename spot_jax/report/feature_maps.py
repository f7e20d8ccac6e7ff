"""Plots 2-D projections of the kept and dropped candidates, with real rows."""

from collections.abc import Sequence

import numpy as np

from spot_jax.core.types import Rows
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.method.arms import Arm
from spot_jax.method.trained import Trained
from spot_jax.report.candidates import get_valid_mask
from spot_jax.report.charts import Axis, Plot, Series
from spot_jax.report.page import Section

_MAX_REAL_ROWS, _MAX_REAL_ROWS_PER_CLASS = 2**14, 50
_MAX_MAPS = 2
_CLASSES_PER_MAP = 3  # Three means span a plane, so the projection keeps their distances.
_MAX_ROWS_BY_MARK = {"point": 50, "cross": 64, "speck": 200}
_MARK_LEGEND = {"point": "real", "cross": "kept", "speck": "dropped"}


def sample_real_rows(trained: Trained, test: Rows) -> Rows:
    """A few embedded rows per class: training rows for seen classes, `test` rows for unseen."""
    task = trained.run.real.task
    rows_per_class = min(max(_MAX_REAL_ROWS // task.num_classes, 1), _MAX_REAL_ROWS_PER_CLASS)
    parts = []
    for (x, y), first_class in ((task.rows.unpadded(), 0), (test.unpadded(), task.num_seen)):
        is_shown = (rank_in_class(y) < rows_per_class) & (y >= first_class)
        parts += [(x[is_shown], y[is_shown])] if len(y) else []
    x, y = map(np.concatenate, zip(*parts, strict=True))
    return Rows.of(x, y)


def build_map_section(arm: Arm, real_rows: Rows, class_names: Sequence[str]) -> Section:
    means = np.mean(np.asarray(arm.pool.x), axis=1, where=get_valid_mask(arm.pool)[..., None])
    return Section(
        "Feature maps",
        "Each map shows similar unseen classes as the classifier sees them, projected on the plane "
        "through their candidates' means. Real rows are test rows, which have no part in placing "
        "the plane; where there are none, the nearest class that has real rows is shown. Large "
        "groups are thinned.",
        [
            _build_map(arm, real_rows, class_names, group, means[group])
            for group in _group_nearest_classes(means)
        ],
    )


def _group_nearest_classes(means: np.ndarray) -> list[np.ndarray]:
    """Disjoint groups of class indices: the first remaining class and its nearest neighbours."""
    remaining, groups = np.arange(len(means)), []
    for _ in range(np.clip(len(means) // _CLASSES_PER_MAP, 1, _MAX_MAPS)):
        distances: np.ndarray = ((means - means[remaining[0]]) ** 2).sum(axis=1)
        order: np.ndarray = distances[remaining].argsort()
        nearest = remaining[order]
        groups.append(nearest[:_CLASSES_PER_MAP])
        remaining = nearest[_CLASSES_PER_MAP:][::-1]
    return groups


def _build_map(
    arm: Arm, real_rows: Rows, class_names: Sequence[str], group: np.ndarray, means: np.ndarray
) -> Plot:
    x, y = real_rows.unpadded()
    rows_by_class: dict[str, dict[str, np.ndarray]] = {}  # Rows by class name and mark.
    for class_index in group:
        label, candidates = int(arm.pool.classes[class_index]), np.asarray(arm.pool.x)[class_index]
        kept, valid = arm.keep[class_index] > 0, get_valid_mask(arm.pool)[class_index]
        mark_rows = candidates[kept], candidates[valid & ~kept], x[y == label]
        rows_by_class[class_names[label]] = dict(
            zip(("cross", "speck", "point"), mark_rows, strict=True)
        )
    if not any(len(rows_by_mark["point"]) for rows_by_mark in rows_by_class.values()):
        distances: np.ndarray = ((x - means.mean(axis=0)) ** 2).sum(axis=1)
        nearest = y[distances.argmin()]
        rows_by_class[f"{class_names[nearest]} (real rows)"] = {"point": x[y == nearest]}

    basis = _compute_plane_basis(means)
    series = []
    for index, (name, rows_by_mark) in enumerate(rows_by_class.items()):
        series.append(Series(name, f"class-{index}", "dot", [], []))
        for mark, rows in rows_by_mark.items():
            series.append(
                Series("", f"class-{index}", mark, *(rows[: _MAX_ROWS_BY_MARK[mark]] @ basis).T)
            )
    layers: list[np.ndarray] = [np.array([layer.x, layer.y]) for layer in series]
    coordinates: np.ndarray = np.hstack(layers)
    centres = (coordinates.min(axis=1) + coordinates.max(axis=1)) / 2
    radius = 0.53 * np.ptp(coordinates, axis=1).max()
    x_axis, y_axis = (
        Axis(centre - (radius or 1), centre + (radius or 1), {}) for centre in centres
    )
    return Plot("", x_axis, y_axis, series, "square", _MARK_LEGEND)


def _compute_plane_basis(means: np.ndarray) -> np.ndarray:
    """An orthonormal basis [d, 2] of the plane through `means` [C, d].

    The first coordinate axes complete the basis if C < 3.
    """
    differences: np.ndarray = means[1:] - means[0]
    spanning: np.ndarray = np.vstack([differences, np.eye(2, means.shape[1])])
    axes: np.ndarray = np.linalg.qr(spanning.T).Q[:, :2]
    return np.pad(axes, ((0, 0), (0, 2 - axes.shape[1])))
