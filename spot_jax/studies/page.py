"""A sweep's files: its CSV table, and a page with its ranking, effects, arms and curves."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spot_jax.config.resolution import format_value
from spot_jax.data.table_writer import write_table
from spot_jax.report.charts import Axis, Intervals, Plot, Series
from spot_jax.report.comparison import build_comparison_page, format_subject
from spot_jax.report.curves import MAX_CURVES, Histories, build_curve_sections
from spot_jax.report.markup import Cell, Number, Table
from spot_jax.report.page import Block, Page, Section
from spot_jax.report.scores import PART_LABELS, TEST, VALIDATION
from spot_jax.report.statistics import ACCURACIES
from spot_jax.report.text import list_messages, merge_lines
from spot_jax.runtime import layout, storage
from spot_jax.runtime.history import read_histories
from spot_jax.runtime.storage import Location
from spot_jax.studies.findings import build_importance_table, format_findings
from spot_jax.studies.points import format_settings
from spot_jax.studies.ranking import RANKED, Row, list_varied_keys
from spot_jax.studies.runs import get_point_workdir
from spot_jax.studies.tables import (
    build_base_cells,
    build_columns,
    build_ranking_table,
    list_failures,
    list_key_cells,
    list_ranking_notes,
)

_LOG_AXIS_RATIO = 20  # Values further apart than this factor get a logarithmic axis.
_EFFECT_LEGEND = (
    "Scores are means over seeds. A dot is a point of the sweep, and a line joins the means of the "
    "points that share a value. Choose by validation."
)
_MAX_TICKS = 7
_MAX_COMPARED_POINTS = 100


def write_sweep_report(root: Location, rows: Sequence[Row]) -> None:
    with storage.stage_directory(root) as local:
        write_table(local / layout.SWEEP_TABLE, [build_columns(rows)])
    if not (scored := [row for row in rows if row.results]):
        return
    key_cells = {row.point.name: x for row, x in zip(rows, list_key_cells(rows), strict=True)}
    compared = [row for row in scored if row.is_finished][:_MAX_COMPARED_POINTS] or scored[:1]
    runs = {f"{row.point.label}, seed {n}": (row, n) for row in compared for n in row.results}
    comparison = build_comparison_page(
        {label: row.ranked_results[seed] for label, (row, seed) in runs.items()},
        {label: key_cells[row.point.name] for label, (row, _) in runs.items()},
    )
    curves = build_curve_sections(
        {row.point.label: list(_read_row_histories(root, row)) for row in scored[:MAX_CURVES]},
        f"Each line is the mean over a point's runs, for the {MAX_CURVES} best points at most.",
    )
    best_notes = merge_lines({f"seed {n}": list_messages(x) for n, x in scored[0].results.items()})
    all_notes = Table(
        "Every run's warnings and notes", ["message"], [[x] for x in comparison.notes], True
    )
    names = dict.fromkeys(run["config"]["name"] for row in scored for run in row.results.values())
    Page(
        f"A study on {', '.join(names)}",
        f"{len(rows)} points and {sum(len(row.results) for row in rows)} runs. "
        f"{format_subject([run for row in scored for run in row.results.values()])}.",
        [
            _build_ranking_section(rows),
            _build_effects_section(scored, key_cells),
            *(x._replace(text=f"{x.text} {comparison.subtitle}") for x in comparison.sections),
            *curves,
            Section("Messages", "", [all_notes] if all_notes.rows else []),
        ],
        verdict=" ".join(format_findings(rows)),
        notes=[*best_notes, *list_failures(rows)],
    ).write(root)


def _read_row_histories(root: Location, row: Row) -> Iterator[Histories]:
    for seed, results in row.results.items():
        workdir = get_point_workdir(root, row.point.name, seed)
        split_directories = [workdir / split for split in results.get("splits", ())]
        yield from map(read_histories, split_directories or [workdir])


def _build_ranking_section(rows: Sequence[Row]) -> Section:
    notes = list_ranking_notes(rows)
    if len(rows) > _MAX_COMPARED_POINTS:
        notes.append(
            f"The page's tables have the first {_MAX_COMPARED_POINTS} points, and "
            f"{layout.SWEEP_TABLE} has all."
        )
    tables = [build_importance_table(rows), build_ranking_table(rows[:_MAX_COMPARED_POINTS])]
    if any(row.point.title for row in rows):
        settings: list[list[Cell]] = [
            [x.point.label, format_settings(x.point.changes)] for x in rows
        ]
        tables.append(Table("Each point's settings", ["point", "settings"], settings, True))
    return Section("Ranking", " ".join(notes), [table for table in tables if table.rows])


def _build_effects_section(
    rows: Sequence[Row], key_cells: Mapping[str, dict[str, Cell]]
) -> Section:
    # Labelled points change several settings together, so no single setting has a curve.
    keys = [] if any(row.point.title for row in rows) else list_varied_keys(rows)
    blocks: list[Block] = [
        chart for key in keys for x in ("zsl", "h") if (chart := _build_effect_chart(rows, key, x))
    ]
    if gains := [
        key_cells[row.point.name] | build_base_cells(row)
        for row in rows[:_MAX_COMPARED_POINTS]
        if row.base_gains
    ]:
        subject = format_subject([run for row in rows for run in row.results.values()])
        caption = (
            f"Test accuracy of spot minus that of the base point, within each seed. {subject}. The "
            "95% confidence interval and p are those of the paired t-test over the seeds."
        )
        blocks.append(Table.from_rows(caption, gains))
    return Section(
        "The effect of each setting",
        _EFFECT_LEGEND if keys else "",
        blocks,
    )


def _build_effect_chart(rows: Sequence[Row], key: str, score: str) -> Block | None:
    """Plots `score` against the setting `key`: on an axis if it is numeric, else as a list."""
    scores: dict[Any, dict[str, list[float]]] = {}  # By the setting's value and the part's label.
    # A predefined study varies one factor at a time, so skip the points of other factors.
    for row in (row for row in rows if key in row.point.changes or not row.point.changes):
        value = row.get_setting(key)
        for part in (VALIDATION, TEST):
            if (mean := row.mean.get(f"{part}.{RANKED}.{score}")) is not None:
                scores.setdefault(value, {}).setdefault(PART_LABELS[part], []).append(mean)
    if len(scores) < 2:
        return None
    title = f"{ACCURACIES[score]} against {key}"
    if all(type(value) in (int, float) for value in scores):
        plot = _build_numeric_plot(title, key, dict(sorted(scores.items())))
        return replace(plot, y=plot.y._replace(title=ACCURACIES[score]), file_name=f"{score}-{key}")
    means = {
        format_value(value): {
            label: Number(statistics.fmean(y)) for label, y in part_scores.items()
        }
        for value, part_scores in scores.items()
    }
    return Intervals(title, means, file_name=f"{score}-{key}")


def _build_numeric_plot(title: str, key: str, scores: dict[float, dict[str, list[float]]]) -> Plot:
    """`scores` holds the points' scores by ascending value of `key`, and by the part's label."""
    to_coordinate = math.log if 0 < _LOG_AXIS_RATIO * min(scores) < max(scores) else float
    low, high = to_coordinate(min(scores)), to_coordinate(max(scores))
    ticks: dict[float, str] = {}
    for value in scores:
        if not ticks or to_coordinate(value) - max(ticks) >= (high - low) / (_MAX_TICKS + 1):
            ticks[to_coordinate(value)] = f"{value:.3g}"
    series = []
    for label in (PART_LABELS[VALIDATION], PART_LABELS[TEST]):
        if groups := {to_coordinate(x): y[label] for x, y in scores.items() if label in y}:
            means = [statistics.fmean(group) for group in groups.values()]
            dots = np.array([(x, y) for x, group in groups.items() for y in group])
            series.append(Series(label, label, "line", list(groups), means))
            series.append(Series("", label, "point", *dots.T))
    y_axis = Axis.from_values(np.hstack([layer.y for layer in series]), min_span=2)
    return Plot(title, Axis(low, high, ticks, key), y_axis, series)
