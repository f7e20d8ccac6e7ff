"""A table of the paper as text: a workdir's runs next to the published figures."""

import textwrap
from collections.abc import Iterator, Mapping

from spot_jax.config import load_config, resolve
from spot_jax.config.defaults import OUTPUT_KEYS
from spot_jax.config.plugins import is_plugin
from spot_jax.config.resolution import flatten
from spot_jax.errors import SpotError
from spot_jax.report.markup import Cell, Number, Table
from spot_jax.report.scores import TEST, Scores
from spot_jax.report.statistics import ACCURACIES
from spot_jax.report.text import list_messages, merge_lines
from spot_jax.runtime import storage
from spot_jax.runtime.storage import Location
from spot_jax.studies import ranking
from spot_jax.studies.choice import ReproductionScope, get_method
from spot_jax.studies.points import apply_changes, diff_settings, format_settings
from spot_jax.studies.published import INPUTS, PublishedTable
from spot_jax.studies.reproduction import (
    get_data_directory,
    get_point_directory,
    read_seed_outcomes,
)
from spot_jax.studies.runs import Outcome, Results
from spot_jax.studies.tables import format_ranking

_WITH_SPOT_BY_ARM = {"spot": True, "all": False}  # The paper's row that matches each arm.
_IGNORED_KEYS = (
    "seed",
    *OUTPUT_KEYS,
    *("data.dir", "data.features", "data.splits", "data.num_splits"),  # See `_format_inputs`.
)
_LEGEND = (
    "Cells are mean ± standard deviation over the runs, which are seeds times splits. Under "
    "'spot-arm', spot minus that arm within each run, with its 95% confidence interval; p is "
    "that of its t-test, and wins are the runs in which it is above 0. The "
    "paper's rows without and with SPOT stand beside the arms all and spot."
)
_UNCALIBRATED_NOTE = "The published figures are uncalibrated, like those under 'raw'."
_FEATURES_NOTE = (
    "The paper's inputs are those usual for its generators; it does not name its features. "
    "Figures on other inputs compare with the published ones only loosely."
)


def format_comparison(
    scope: ReproductionScope, root: Location, load_errors: Mapping[str, str]
) -> str:
    """Formats the part of the table in `scope`. It reads only JSON files, and needs no data."""
    table = scope.table
    parts = [f"{table.title}; {scope.recipe} recipe"]
    for data in scope.data_sets:
        lines = [data, f"paper: {INPUTS[data]}"]
        lines += (_format_ablation if scope.is_ablation else _format_generators)(scope, root, data)
        if data in load_errors:
            lines.append(f"Not run: {load_errors[data]}")
        parts.append("\n".join(lines))
    notes = [] if scope.is_ablation else [_LEGEND]
    notes += [_UNCALIBRATED_NOTE] if "h" in table.scores else []
    parts += [textwrap.fill(note, 100) for note in (*notes, *table.notes, _FEATURES_NOTE)]
    return "\n\n".join(parts)


def _format_ablation(scope: ReproductionScope, root: Location, data: str) -> Iterator[str]:
    for generator in scope.generators_to_run:
        points, outcomes = scope.points[data, generator], dict[tuple[str, int], Outcome]()
        for point in points:
            seed_outcomes = read_seed_outcomes(
                scope, get_point_directory(scope, root, data, generator, point)
            )
            outcomes |= {(point.name, n): seed_outcomes.get(n, Outcome({}, [])) for n in point.runs}
        rows = ranking.rank_rows(points, outcomes)
        for row in rows:
            directory = get_point_directory(scope, root, data, generator, row.point)
            _check_same_settings(directory, list(row.results.values()))
        runs = [run for row in rows for run in row.results.values()]
        yield from dict.fromkeys(map(_format_inputs, runs))
        yield format_ranking(rows)
        base = [run for row in rows if not row.point.changes for run in row.results.values()]
        yield from _format_notes({generator: base})


def _format_generators(scope: ReproductionScope, root: Location, data: str) -> Iterator[str]:
    methods_by_directory = {
        get_point_directory(scope, root, data, name): scope.get_method_name(name)
        for name in scope.generators_to_run
    }
    if not scope.generators:
        parent = get_data_directory(scope, root, data)
        others = [parent / name for name in storage.list_names(parent)]
        methods_by_directory |= {
            other: "" for other in others if other not in methods_by_directory and other.is_dir()
        }
    runs: dict[str, list[Results]] = {}
    failures = []
    for directory, name in methods_by_directory.items():
        seed_outcomes = read_seed_outcomes(scope, directory)
        method_runs = [run for outcome in seed_outcomes.values() for run in outcome.splits.values()]
        name = name or (
            get_method(dict(flatten(method_runs[0]["config"]))) if method_runs else directory.name
        )
        runs[name] = method_runs
        failures += [
            f"Failed: {name}, seed {seed}: {error}"
            for seed, outcome in seed_outcomes.items()
            for error in outcome.errors
        ]
        _check_same_settings(directory, method_runs)
    inputs = {
        name: [_format_inputs(method_runs[0])] for name, method_runs in runs.items() if method_runs
    }
    yield from merge_lines(inputs) or ["here: no finished runs"]
    rows = [
        row
        for name, method_runs in runs.items()
        for row in _build_rows(scope.table, data, name, method_runs)
    ]
    if rows:
        yield Table.from_rows("", rows).to_text(key_count=2)
    yield from _format_notes(runs)
    yield from failures


def _check_same_settings(directory: Location, runs: list[Results]) -> None:
    if len(descriptions := {f"{_format_inputs(run)}; {_format_changes(run)}" for run in runs}) > 1:
        details = "\n".join(f"  {description}" for description in sorted(descriptions))
        raise SpotError(
            f"The runs in {directory} are not alike, so they have no mean:\n{details}\n"
            "Keep each set of settings in a --workdir of its own."
        )


def _build_rows(
    table: PublishedTable, data: str, generator: str, runs: list[Results]
) -> list[dict[str, Cell]]:
    """A row of cells by column for each arm that has runs or a published figure."""
    rows = _build_measured_cells(table, Scores.from_runs(runs)) if runs else {}
    for arm, with_spot in _WITH_SPOT_BY_ARM.items():
        figures = table.get_figures(data, generator, with_spot)
        for heading, figure in zip(table.headings, figures, strict=False):
            rows.setdefault(arm, {})[f"paper {heading}"] = Number(*figure)
    return [{"generator": generator, "arm": arm, **cells} for arm, cells in rows.items()]


def _build_measured_cells(table: PublishedTable, scores: Scores) -> dict[str, dict[str, Cell]]:
    compared = [key for key in table.scores if key in ("zsl", "h")]
    raw = ("unseen", "seen", "h") if "h" in table.scores else ()
    return {
        arm: {
            "runs": Number(scores.run_count, format_spec="d"),
            **scores.build_row(arm, TEST, table.scores),
            **scores.build_gain_cells(arm, compared),
            **{
                f"raw {ACCURACIES[k]}": scores.get_number(TEST, arm, f"{k}_uncalibrated")
                for k in raw
            },
        }
        for arm in scores.arms
    }


def _format_inputs(run: Results) -> str:
    data = run["data"]
    features, *others = data["files"]
    return (
        f"here: {data['feature_width']}-wide features of {features['name']} "
        f"(SHA-256 {features['sha256'][:8]}); {data['class_vector_width']}-wide class vectors; "
        f"with {', '.join(file['name'] for file in others)}"
    )


def _format_changes(run: Results) -> str:
    """How a run's settings differ from its recipe's."""
    config = run["config"]
    default_config = load_config(f"{config['name']}:{config['recipe']}")
    # Never import a plugin named in results.
    if not is_plugin(name := config["generator"]["name"]):
        default_config = apply_changes(default_config, {"generator.name": name})
    changed_values = diff_settings(resolve(default_config).to_dict(), config).items()
    return format_settings(
        {key: x for key, x in changed_values if key not in _IGNORED_KEYS and x is not None}
    )


def _format_notes(runs: Mapping[str, list[Results]]) -> list[str]:
    notes = {
        name: [
            *(
                f"Changed: {changes}"
                for run in method_runs[:1]
                if (changes := _format_changes(run))
            ),
            *(f"Standing: {run['generator']['standing']}" for run in method_runs),
            *(line for run in method_runs for line in list_messages(run)),
        ]
        for name, method_runs in runs.items()
        if method_runs
    }
    return merge_lines(notes)
