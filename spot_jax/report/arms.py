"""The report sections that need only `results.json`: arm scores, gains and the count search."""

import math
from collections.abc import Iterable, Mapping

from spot_jax.report.charts import Axis, Intervals, Plot, Series
from spot_jax.report.markup import Number, Table
from spot_jax.report.page import Block, Section
from spot_jax.report.scores import PART_LABELS, TEST, VALIDATION, Scores, format_gain
from spot_jax.report.statistics import ACCURACIES
from spot_jax.report.verdict import format_legend

_ARM_DEFINITIONS = {
    "spot": "is the run's model",
    "trained": "is the trained policy's selection",
    "rule": "is that of the best fixed rule",
    "all": "trains on the whole pool",
    "random": "keeps candidates by chance",
    "herding": "keeps them so as to match the pool's mean",
    "margin": "keeps those with the widest margins",
    "k_center": "keeps them so as to cover the pool",
    "covariance_matching": "keeps them so as to match the real rows' covariance",
    "knn_shapley": "keeps those with the highest KNN-Shapley values",
    "influence": "keeps those with the most helpful influence",
    "examples": "keeps only the examples of the side information",
    "inductive": "does without the side information",
    "nearest": "names the nearest class vector",
}
_BASELINE_DEFINITIONS = (
    "These closed-form classifiers use no generated candidates and no side information. “ridge” "
    "regresses class vectors from rows; “eszsl” is bilinear in both; “mahalanobis” regresses class "
    "means from class vectors; “probe” knows only the seen classes; “cosine” compares rows with "
    "class vectors of the same space. Their options and offsets come from the same episodes."
)
_METRIC_DEFINITIONS = (
    "ZSL is the accuracy among the unseen classes. U and S are those of unseen and of seen rows "
    "among all classes, after calibration, and H is their harmonic mean. Each is a mean over "
    "classes, in percent. Plain accuracy, where shown, is the share of all rows that are right."
)
VALIDATION_NOTE = (
    "Validation scores come from episodes in which some seen classes are held out as unseen. Those "
    "have fewer classes than the real task, and the count kept and the calibration are chosen on "
    "them, so the scores tend to be higher than a test would give."
)
_COUNT_PREFIX = "best-"


def format_glossary(arms: Iterable[str]) -> str:
    """A paragraph that defines `arms` and the accuracy metrics."""
    shown_arms = set(arms)
    definitions = "; ".join(
        f"“{arm}” {text}" for arm, text in _ARM_DEFINITIONS.items() if arm in shown_arms
    )
    return f"The arm {definitions}. {_METRIC_DEFINITIONS}"


def build_headline(scores: Scores) -> dict[str, Number]:
    return {
        f"{title}, {PART_LABELS[scores.primary_part]}": scores.get_number(
            scores.primary_part, "spot", key
        )
        for key, title in scores.get_accuracy_titles(scores.primary_part).items()
    }


def build_arm_sections(scores: Scores, subject: str) -> list[Section]:
    """The test, validation, baseline and count sections. `subject` names the data and method."""
    blocks: dict[str, list[Block]] = {TEST: [], VALIDATION: []}
    for part in filter(scores.get_accuracy_titles, blocks):
        error_note = ""
        if scores.run_count > 1:
            error_note = f" Mean ± standard deviation over {scores.repeat_label}."
        elif any(std is not None for std in scores.std[part].get("spot", {}).values()):
            error_note = " ± is one standard error from the sampling of test rows alone."
        caption = (
            f"{PART_LABELS[part].capitalize()} accuracy in percent, and candidates kept per class. "
            f"{subject}.{error_note}"
        )
        blocks[part].append(Table.from_rows(caption, scores.build_rows(part)))
    baselines = [arm for arm in scores.arms if scores.gains.get(arm)]
    if baselines:
        rows = [{"arm": arm, **scores.build_gain_cells(arm)} for arm in baselines]
        blocks[TEST].append(
            Table.from_rows(f"Paired differences. {subject}. {format_legend([scores])}", rows)
        )
        blocks[TEST] += [
            Intervals(
                f"Gain of spot in test {ACCURACIES[key]}",
                {f"over {arm}": {arm: format_gain(scores.gains[arm][key])} for arm in baselines},
                from_zero=True,
                file_name=f"gain-{key}",
            )
            for key in ("zsl", "h")
            if all(key in scores.gains[arm] for arm in baselines)
        ]
    definitions = format_glossary(scores.arms)
    return [
        Section("Test scores", definitions, blocks[TEST]),
        Section(
            "Validation",
            f"{'' if blocks[TEST] else definitions} {VALIDATION_NOTE}",
            blocks[VALIDATION],
        ),
        Section("Plain baselines", _BASELINE_DEFINITIONS, _build_baseline_tables(scores, subject)),
        Section(
            "The count kept",
            "A fixed selection at each count that was tried, under a quick refit of the "
            "classifier. It keeps the count with the best ZSL + H, and test rows have no part.",
            [plot for key in ("zsl", "h") if (plot := _build_count_plot(scores, key))],
        ),
    ]


def _build_baseline_tables(scores: Scores, subject: str) -> list[Block]:
    return [
        Table.from_rows(f"{PART_LABELS[part].capitalize()} accuracy in percent. {subject}.", rows)
        for part, keys in ((TEST, ("zsl", "h")), (VALIDATION, ()))
        if scores.get_accuracy_titles(part) and (rows := scores.build_baseline_rows(part, keys))
    ]


def build_arm_charts(
    scores_by_name: Mapping[str, Scores], part: str, suffix: str = ""
) -> list[Block]:
    """Charts of every arm's ZSL and H on `part`, with one row per name in `scores_by_name`."""
    charts: list[Block] = []
    for key in ("zsl", "h"):
        rows = {
            name: {
                arm: number
                for arm in scores.arms
                if (number := scores.get_number(part, arm, key)).value is not None
            }
            for name, scores in scores_by_name.items()
        }
        if any(rows.values()):
            title = f"{PART_LABELS[part].capitalize()} {ACCURACIES[key]}{suffix}"
            charts.append(Intervals(title, rows, file_name=f"arms-{key}"))
    return charts


def _build_count_plot(scores: Scores, key: str) -> Plot | None:
    count_scores = sorted(
        (int(rule.removeprefix(_COUNT_PREFIX)), validation[key])
        for rule, validation in scores.mean["count_search"].items()
        if rule.startswith(_COUNT_PREFIX) and key in validation
    )
    if len(count_scores) < 2:
        return None
    ticks = {math.log2(count): str(count) for count, _ in count_scores}
    y = [score for _, score in count_scores]
    x_axis = Axis(min(ticks) - 0.3, max(ticks) + 0.3, ticks, "Candidates kept per class")
    series = [Series("", "rule", mark, list(ticks), y) for mark in ("line", "point")]
    return Plot(f"Validation {ACCURACIES[key]}", x_axis, Axis.from_values(y, min_span=2), series)
