"""A sweep's rows as tables: for the console, the page and `sweep.csv`."""

import math
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spot_jax.config.resolution import format_value
from spot_jax.report.comparison import format_subject
from spot_jax.report.markup import CONSOLE_WIDTH, Cell, Number, Table
from spot_jax.report.scores import TEST, Scores, format_gain, format_p_value
from spot_jax.report.statistics import ACCURACIES
from spot_jax.report.table import format_output_paths
from spot_jax.report.text import list_messages, merge_lines
from spot_jax.report.verdict import evaluate_selection
from spot_jax.runtime import storage
from spot_jax.studies.findings import build_importance_table, format_findings
from spot_jax.studies.points import BASE, format_settings
from spot_jax.studies.ranking import Row, list_varied_keys, ranks_selector
from spot_jax.studies.runs import get_point_workdir

_MAX_CONSOLE_ROWS = 30
_RANKING_LEGEND = (
    "The score is the mean of validation ZSL and H, and alone decides the rank. ZSL, H and AUSUC "
    "(the area under the seen/unseen curve) are on the test rows. Cells are mean ± standard "
    "deviation over seeds."
)
_GAIN_LEGEND = (
    "H-ARM is the test H minus that arm's within each seed, with its 95% confidence interval; a "
    "tie is an arm with the same scores. Differences from base, and their p, count the seeds "
    "alone. Selection helped where H is clearly above that of every control."
)


def format_ranking(rows: Sequence[Row]) -> str:
    """What a sweep prints: its findings, the ranking, the paired differences, and notes."""
    runs, shown = [run for row in rows for run in row.results.values()], rows[:_MAX_CONSOLE_ROWS]
    tables = [build_importance_table(rows), build_ranking_table(shown), _build_gain_table(shown)]
    legend = [f"{format_subject(runs)}. {_RANKING_LEGEND}"] if runs else []
    legend += [_GAIN_LEGEND] if tables[-1].rows else []
    if len(shown) < len(rows):
        legend.append(f"These are the first {len(shown)} of {len(rows)} points.")
    messages = {
        row.point.label: [line for run in row.results.values() for line in list_messages(run)]
        for row in shown
        if row.results
    }
    parts = [
        _wrap_lines(format_findings(rows)),
        *(table.to_text() for table in tables if table.rows),
        _wrap_lines([*legend, *list_ranking_notes(rows)]),
        "\n".join([*merge_lines(messages), *list_failures(rows)]),
    ]
    return "\n\n".join(filter(None, parts))


def format_sweep_paths(workdir: str | Path, best: Row) -> str:
    """The paths of the sweep's report, and of the first model of its `best` point."""
    root, seed = storage.parse_location(workdir), next(iter(best.results or best.point.runs))
    results = best.results.get(seed, {})
    return format_output_paths(root, get_point_workdir(root, best.point.name, seed), results)


def build_ranking_table(rows: Sequence[Row]) -> Table:
    lines = []
    for rank, row, key_cells in zip(_list_ranks(rows), rows, list_key_cells(rows), strict=True):
        seeds = f"{len(row.results)}/{len(row.point.runs)}"
        cells: dict[str, Cell] = {"rank": str(rank or "-"), **key_cells, "seeds": seeds}
        if rank:
            scores, values = (
                Scores.from_runs([*row.ranked_results.values()]),
                row.seed_scores.values(),
            )
            cells["score"] = Number(
                row.score, statistics.stdev(values) if len(values) > 1 else None
            )
            cells |= {ACCURACIES[x]: scores.get_number(TEST, "spot", x) for x in ("zsl", "h")}
            cells |= scores.build_ausuc_cell("spot")
        lines.append(cells)
    return Table.from_rows(f"The ranking. {_RANKING_LEGEND}", lines)


def list_key_cells(rows: Sequence[Row]) -> list[dict[str, Cell]]:
    """For each row, a cell for each swept setting; or its label if the points change other keys."""
    keys = list_varied_keys(rows)
    if not keys or any(row.point.title or len(row.point.changes) < len(keys) for row in rows):
        return [{"point": row.point.label} for row in rows]
    return [{key: format_value(row.get_setting(key)) for key in keys} for row in rows]


def build_base_cells(row: Row) -> dict[str, Cell]:
    """The point's test scores minus the base point's, with the paired test over their seeds."""
    cells: dict[str, Cell] = {}
    for key in filter(row.base_gains.get, ("zsl", "h")):
        cells[f"{ACCURACIES[key]}-{BASE}"] = format_gain(row.base_gains[key])
        cells[f"p {ACCURACIES[key]}"] = format_p_value(row.base_gains[key])
    return cells


def list_ranking_notes(rows: Sequence[Row]) -> list[str]:
    keys, notes = list_varied_keys(rows), []
    if ranks_selector([row.point for row in rows]):
        pairs = [(x, row.ranked_results[n]) for row in rows for n, x in row.results.items()]
        count = sum(results.get("selector") != ranked.get("selector") for results, ranked in pairs)
        if count:
            notes.append(
                f"The scores are the selector's own, also in the {count} of {len(pairs)} runs "
                "whose model is a control that validated better."
            )
    if any(row.results and not (row.errors or row.is_finished) for row in rows):
        notes.append(
            "Points that lack seeds follow the others, with a low estimate of their score."
        )
    notes += [
        f"{BASE}: {format_settings({key: row.get_setting(key) for key in keys})}"
        for row in rows
        if keys and not row.point.changes
    ]
    has_reward_episodes = {bool(row.get_setting("episodes.reward")) for row in rows}
    if len(has_reward_episodes) > 1 or any(
        x.startswith(("data.", "episodes.scoring")) for x in keys
    ):
        notes.append("Points with other data or episodes are validated on other rows.")
    return notes


def list_failures(rows: Sequence[Row]) -> list[str]:
    return [f"Failed: {row.point.label}, {error}" for row in rows for error in row.errors]


def build_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Every number of the rows, for a CSV file."""
    columns: dict[str, list[Any]] = {"rank": _list_ranks(rows)}
    if any(row.point.title for row in rows):
        columns["label"] = [row.point.title for row in rows]
    columns |= {key: [row.get_setting(key) for row in rows] for key in list_varied_keys(rows)}
    columns["seeds"] = [len(row.results) for row in rows]
    columns["score"] = [None if math.isnan(row.score) else row.score for row in rows]
    for key in dict.fromkeys(key for row in rows for key in row.mean):
        columns[key] = [row.mean.get(key) for row in rows]
        columns[f"{key}.spread"] = [row.spread.get(key) for row in rows]
    columns["folder"] = [row.point.name for row in rows]
    columns["error"] = [" ".join(row.errors) for row in rows]
    return columns


def _build_gain_table(rows: Sequence[Row]) -> Table:
    lines = []
    for rank, row in zip(_list_ranks(rows), rows, strict=True):
        if not rank:
            continue
        scores, cells = Scores.from_runs(list(row.ranked_results.values())), dict[str, Cell]()
        if len(scores.arms) > 1:
            cells = scores.build_count_cells("spot") | {
                "selection": evaluate_selection(scores).label
            }
            for arm in scores.arms:
                cells[f"H-{arm}"] = scores.build_gain_cells(arm).get("spot-arm H", "")
        if cells := cells | build_base_cells(row):
            lines.append({"rank": str(rank), **cells})
    return Table.from_rows("", lines)


def _list_ranks(rows: Sequence[Row]) -> list[int | None]:
    return [None if math.isnan(row.score) else rank for rank, row in enumerate(rows, 1)]


def _wrap_lines(lines: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(line, CONSOLE_WIDTH, break_on_hyphens=False) for line in lines)
