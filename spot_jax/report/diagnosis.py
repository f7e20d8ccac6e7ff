"""Test-set diagnostics: the seen/unseen trade-off, per-class accuracy and confusions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from spot_jax.data.dataset import Dataset
from spot_jax.report.charts import Axis, Plot, Series
from spot_jax.report.markup import Cell, Number, Table
from spot_jax.report.page import Block, Section
from spot_jax.report.predictions import ArmPredictions

_CURVE_POINTS = 200
_MAX_CONFUSIONS = 10
_MAX_LISTED_CLASSES = 300
_PERCENT_AXIS = Axis.from_values([0, 100])


def build_trade_off_section(predictions: Mapping[str, ArmPredictions]) -> Section:
    blocks: list[Block] = []
    if len(np.unique(predictions["spot"].outcomes.is_unseen)) == 2:
        series: list[Series] = []
        rows: list[list[Cell]] = []
        for name, arm in predictions.items():
            unseen, seen, area = arm.outcomes.compute_trade_off()
            # Increases along the curve, so the sampled points are evenly spaced.
            arc_length = unseen - seen
            indices = np.searchsorted(
                arc_length, np.linspace(arc_length[0], arc_length[-1], _CURVE_POINTS)
            )
            calibrated = arm.outcomes.compute_generalised_accuracies(np.array([arm.offset]))
            series.append(Series(name, name, "line", unseen[indices], seen[indices]))
            series.append(Series("", name, "dot", *calibrated))
            accuracies = arm.compute_accuracies()
            h = (Number(accuracies[key]) for key in ("h", "h_uncalibrated"))
            rows.append([name, Number(area), *h])
        title = "Seen accuracy S against unseen accuracy U"
        x_axis = _PERCENT_AXIS._replace(title="Unseen accuracy U")
        y_axis = _PERCENT_AXIS._replace(title="Seen accuracy S")
        blocks = [
            Plot(title, x_axis, y_axis, series, "tall", file_name="seen-unseen"),
            Table(
                "Area under the seen/unseen curve (AUSUC) on the test rows, in percent.",
                ["arm", "AUSUC", "H", "H, uncalibrated"],
                rows,
            ),
        ]
    return Section(
        "Seen against unseen",
        "Taking an offset off the seen classes' scores trades S for U. A curve shows every offset "
        "on the test rows, so its area does not depend on calibration. Its dot is the offset that "
        "the run chose, without those rows.",
        blocks,
    )


def build_class_columns(
    predictions: Mapping[str, ArmPredictions], dataset: Dataset
) -> dict[str, Any]:
    """Accuracy columns with one entry per class that has test rows. A seen class's ZSL is None."""
    y = predictions["spot"].outcomes.y
    classes, class_sizes = np.unique(y, return_counts=True)
    is_unseen = classes >= dataset.task.num_seen

    def compute_accuracy(correct: np.ndarray) -> np.ndarray:
        return 100 * np.bincount(y, correct)[classes] / class_sizes

    columns: dict[str, Any] = {
        "label": [dataset.class_names[index] for index in classes],
        "side": np.where(is_unseen, "unseen", "seen"),
        "test_rows": class_sizes,
    }
    for name, arm in predictions.items():
        zsl = compute_accuracy(arm.outcomes.zsl_correct)
        columns[name] = compute_accuracy(arm.correct)
        columns[f"{name}_zsl"] = [x if u else None for x, u in zip(zsl, is_unseen, strict=True)]
    return columns


def build_class_section(predictions: Mapping[str, ArmPredictions], dataset: Dataset) -> Section:
    columns = build_class_columns(predictions, dataset)
    arms = [arm for arm in ("spot", "all", "inductive") if arm in predictions]
    order = np.lexsort((columns["spot"], columns["side"] == "seen"))
    rows: list[list[Cell]] = [
        [
            columns["label"][n],
            str(columns["side"][n]),
            Number(columns["test_rows"][n], format_spec="d"),
        ]
        + [Number(columns[key][n]) for key in (*arms, "spot_zsl")]
        for n in order[:_MAX_LISTED_CLASSES]
    ]
    caption_prefix = "Every class" if len(rows) == len(order) else f"The first {len(rows)} classes"
    header = ["Class", "Side", "Rows", *arms, "ZSL of spot"]
    return Section(
        "Classes and mistakes",
        "A class's accuracy is the share of its test rows that are named correctly among all "
        "classes, after calibration.",
        [
            *(_build_class_plot(columns, side, arms) for side in np.unique(columns["side"])[::-1]),
            *_build_confusion_tables(predictions["spot"], dataset),
            Table(
                f"{caption_prefix}: the unseen ones first, from the hardest",
                header,
                rows,
                is_collapsed=True,
            ),
        ],
    )


def _build_class_plot(columns: dict[str, Any], side: str, arms: list[str]) -> Plot:
    side_mask = columns["side"] == side
    class_count = int(side_mask.sum())
    indices = np.unique(np.linspace(0, class_count - 1, _CURVE_POINTS).round().astype(int))
    edges = np.repeat(np.append(indices, class_count), 2)[1:-1]
    heights = {arm: np.repeat(np.sort(columns[arm][side_mask])[indices], 2) for arm in arms}
    ticks: dict[float, str] = {0: "0", class_count: str(class_count)}
    return Plot(
        f"Accuracy of each {side} class",
        Axis(0, class_count, ticks, "Classes, from each arm's hardest"),
        _PERCENT_AXIS,
        [
            *(Series(arm, arm, "line", edges, y) for arm, y in heights.items()),
            Series("", "spot", "area", [0, *edges, class_count], [0, *heights["spot"], 0]),
        ],
    )


def count_confusions(arm: ArmPredictions, max_count: int) -> list[tuple[tuple[int, int], int]]:
    """The commonest pairs of a true and a wrongly predicted class, with their row counts."""
    y, predicted = arm.outcomes.y[~arm.correct], arm.predicted[~arm.correct]
    return Counter(zip(y.tolist(), predicted.tolist(), strict=True)).most_common(max_count)


def _build_confusion_tables(spot: ArmPredictions, dataset: Dataset) -> list[Table]:
    def format_class(index: int) -> str:
        side = "seen" if index < dataset.task.num_seen else "unseen"
        return f"{dataset.class_names[index]} ({side})"

    class_sizes = np.bincount(spot.outcomes.y)
    rows: list[list[Cell]] = [
        [
            format_class(true),
            format_class(predicted),
            Number(count, format_spec="d"),
            Number(100 * count / class_sizes[true]),
        ]
        for (true, predicted), count in count_confusions(spot, _MAX_CONFUSIONS)
    ]
    caption = "The commonest confusions of spot: test rows, and their share of the true class."
    return [Table(caption, ["True class", "Taken for", "Rows", "Percent"], rows)] if rows else []
