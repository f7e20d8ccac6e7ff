"""The page that compares runs. Runs that differ only in their seed are treated as repeats."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from spot_jax.config.defaults import OUTPUT_KEYS
from spot_jax.config.resolution import flatten
from spot_jax.report.arms import VALIDATION_NOTE, build_arm_charts, format_glossary
from spot_jax.report.markup import Cell, Table
from spot_jax.report.page import Block, Page, Section
from spot_jax.report.scores import TEST, VALIDATION, Results, Scores
from spot_jax.report.statistics import ACCURACIES
from spot_jax.report.text import format_names, get_generator, list_messages, merge_lines
from spot_jax.report.verdict import evaluate_selection, format_legend

_IGNORED_KEYS = ("seed", "data.dir", *OUTPUT_KEYS)
_SEED_IN_LABEL = re.compile(r"(?<![a-z])(?<!split_)seed[ =_-]?\d+[,/ _-]*", re.IGNORECASE)
_MAX_CHART_ROWS = 24


class Group(NamedTuple):
    """Repeats of one configuration. `first_run` is the `results.json` of the first."""

    first_run: Results
    scores: Scores
    labels: list[str]


def build_comparison_page(
    runs: Mapping[str, Results], key_cells: Mapping[str, Mapping[str, Cell]] | None = None
) -> Page:
    """The page that compares `runs`, which maps labels to `results.json` contents.

    Args:
      key_cells: by label, the cells that begin a run's rows in place of its name.
    """
    groups_by_data = group_runs(runs)
    groups = [group for data_groups in groups_by_data for group in data_groups.values()]
    names = ", ".join(dict.fromkeys(run["config"]["name"] for run in runs.values()))
    titles = _format_data_titles(
        [next(iter(data_groups.values())).first_run for data_groups in groups_by_data]
    )
    return Page(
        f"Runs on {names}" if runs else "No finished runs",
        "Runs on the same data and class vectors are listed together, by spot's validation "
        "ZSL + H and never by a test score. "
        f"{format_glossary(arm for group in groups for arm in group.scores.arms)} "
        f"{VALIDATION_NOTE}",
        [
            _build_data_section(*x, key_cells or {})
            for x in zip(titles, groups_by_data, strict=True)
        ],
        notes=merge_lines({label: list_messages(run) for label, run in runs.items()}),
    )


def group_runs(runs: Mapping[str, Results]) -> list[dict[str, Group]]:
    """For each distinct data set, its groups by name, in descending validation score."""
    labels_by_data: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    seed_counts: Counter[Any] = Counter()
    for label, run in runs.items():
        data = json.dumps(_get_data_identity(run), sort_keys=True)
        settings, seed = json.dumps(_get_settings(run), sort_keys=True), run["config"]["seed"]
        # A repeated seed is not an independent sample, so it starts a new group.
        seed_counts[data, settings, seed] += 1
        labels_by_data[data][settings, seed_counts[data, settings, seed]].append(label)
    named_groups: list[dict[str, Group]] = []
    for labels_by_group in labels_by_data.values():
        named_groups.append({})
        groups = [
            Group(runs[labels[0]], Scores.from_runs([runs[label] for label in labels]), labels)
            for labels in labels_by_group.values()
        ]
        for group in sorted(groups, key=_get_sort_key):
            stems = {_SEED_IN_LABEL.sub("", label).strip(",/ _-") for label in group.labels}
            name = stems.pop() if len(stems) == 1 < len(group.labels) else ""
            is_available = name and name not in named_groups[-1] and name not in runs
            named_groups[-1][name if is_available else format_names(group.labels)] = group
    return named_groups


def _get_settings(run: Results) -> dict[str, Any]:
    return {key: value for key, value in flatten(run["config"]) if key not in _IGNORED_KEYS}


def _get_data_identity(run: Results) -> dict[str, Any]:
    """The values that identify a run's task. Files are compared by digest, not by path."""
    files = run["data"]["files"]
    names = {file["name"] for file in files}
    return {
        "name": run["config"]["name"],
        "files": [file["sha256"] for file in files],
        "unseen": run["data"].get("unseen_classes"),
        **{
            key: value
            for key, value in _get_settings(run).items()
            if key.startswith("data.") and value is not None
            if PurePath(str(value)).name not in names
        },
    }


def _format_files(run: Results) -> list[str]:
    return [f"{file['name']} ({file['sha256'][:8]})" for file in run["data"]["files"]]


def _format_data_titles(runs: Sequence[Results]) -> list[str]:
    """Each data set's name, with the files and settings that differ from others of that name."""
    descriptors = [
        _format_files(run)
        + [f"{key}={x}" for key, x in _get_data_identity(run).items() if key.startswith("data.")]
        for run in runs
    ]
    named_descriptors = list(zip((run["config"]["name"] for run in runs), descriptors, strict=True))
    titles = []
    for name, run_descriptors in named_descriptors:
        common = set.intersection(*(set(x) for other, x in named_descriptors if other == name))
        distinguishing = [descriptor for descriptor in run_descriptors if descriptor not in common]
        titles.append(f"{name} with {format_names(distinguishing, 3)}" if distinguishing else name)
    return [
        f"{title}, no. {titles[: n + 1].count(title)}" if titles.count(title) > 1 else title
        for n, title in enumerate(titles)
    ]


def _get_sort_key(group: Group) -> float:
    return -sum(group.scores.get_number(VALIDATION, "spot", key).value or 0 for key in ("zsl", "h"))


def _build_data_section(
    title: str, groups: dict[str, Group], key_cells: Mapping[str, Mapping[str, Cell]]
) -> Section:
    keys = {name: key_cells.get(x.labels[0], {"run": name}) for name, x in groups.items()}
    scores_by_name = {name: group.scores for name, group in groups.items()}
    subject = f"{format_subject([group.first_run for group in groups.values()], title)}."
    tested = {
        name: scores for name, scores in scores_by_name.items() if scores.get_accuracy_titles(TEST)
    }
    gains_caption = f"Paired differences. {subject} {format_legend(list(tested.values()))}"
    if any(scores.run_count > 1 for scores in scores_by_name.values()):
        subject += " Mean ± standard deviation over a row's seeds or splits."
    spot_rows: list[dict[str, Cell]] = [
        {**keys[name], "over": scores.repeat_label, **_build_spot_cells(scores)}
        for name, scores in scores_by_name.items()
    ]
    validation_rows = [
        {**keys[name], **row}
        for name, scores in scores_by_name.items()
        for row in scores.build_rows(VALIDATION)
    ]
    test_rows = [
        {**keys[name], **row, **scores.build_ausuc_cell(str(row["arm"]))}
        for name, scores in tested.items()
        for row in scores.build_rows(TEST)
    ]
    gain_rows = [
        {**keys[name], "arm": arm, **cells}
        for name, scores in tested.items()
        for arm in scores.arms
        if (cells := scores.build_gain_cells(arm))
    ]
    tables = [
        Table.from_rows(
            f"Accuracy of spot in percent, and candidates kept per class. {subject}", spot_rows
        ),
        Table.from_rows(f"Test accuracy of every arm. {subject}", test_rows),
        Table.from_rows(gains_caption, gain_rows),
        Table.from_rows(
            f"Validation accuracy of every arm on {title}", validation_rows, is_collapsed=True
        ),
        _build_members_table(title, groups),
    ]
    charted = dict(list((tested or scores_by_name).items())[:_MAX_CHART_ROWS])
    suffix = f", first {len(charted)} rows" if len(charted) < len(tested or scores_by_name) else ""
    blocks: list[Block] = [
        tables[0],
        *build_arm_charts(charted, TEST if tested else VALIDATION, suffix),
    ]
    first_group = next(iter(groups.values()))
    files = _format_files(first_group.first_run)
    text = f"Read from {format_names(files, 6)}. " if files else ""
    text += (
        f"Chance is a ZSL of {first_group.scores.chance:.3g}." if first_group.scores.chance else ""
    )
    return Section(title, text, blocks + [table for table in tables[1:] if table.rows])


def format_subject(runs: Sequence[Results], data_title: str = "") -> str:
    """The data, recipe, generator and protocol of `runs`, for a caption."""
    fields = {
        "Data": [data_title or run["config"]["name"] for run in runs],
        "recipe": [run["config"].get("recipe") or "default" for run in runs],
        "generator": [get_generator(run)["name"] for run in runs],
        "protocol": [run.get("protocol") or "inductive" for run in runs],
    }
    return "; ".join(
        f"{field}: {', '.join(dict.fromkeys(values))}" for field, values in fields.items()
    )


def _build_spot_cells(scores: Scores) -> dict[str, Cell]:
    """Cells for the arm `spot`: its selector, its validation and test scores, and the verdict."""
    return {
        "spot is": "+".join(scores.used).replace("unknown", ""),
        **scores.build_count_cells("spot"),
        **{f"val {ACCURACIES[x]}": scores.get_number(VALIDATION, "spot", x) for x in ("zsl", "h")},
        **scores.build_row("spot", TEST),
        **scores.build_ausuc_cell("spot"),
        "selection": evaluate_selection(scores).label,
    }


def _list_varied_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ between the entries of `settings`."""
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    return [
        key
        for key in keys
        if len({str(run_settings[key]) for run_settings in settings if key in run_settings}) > 1
    ]


def _build_members_table(title: str, groups: dict[str, Group]) -> Table:
    settings = {name: _get_settings(group.first_run) for name, group in groups.items()}
    varied_keys = _list_varied_keys(list(settings.values()))
    rows: list[list[Cell]] = [
        [
            name,
            "; ".join(groups[name].labels),
            ", ".join(f"{k}={group_settings[k]}" for k in varied_keys if k in group_settings),
        ]
        for name, group_settings in settings.items()
    ]
    caption = f"Each row's runs on {title}, and the settings that differ"
    return Table(caption, ["run", "made of", "settings"], rows, is_collapsed=True)
