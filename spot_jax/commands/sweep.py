"""`spot sweep`: grid, random and adaptive search, and the predefined studies."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from spot_jax.commands.options import (
    add_job_options,
    build_config_parser,
    parse_config,
    parse_overrides,
    split_comma_list,
)
from spot_jax.errors import SpotError
from spot_jax.studies import predefined, search

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_NUMBER_PATTERN = r"[-+]?\.?\d[\d.]*?(?:e[-+]?\d+)?"
_RANGE_PATTERN = re.compile(rf"(log:)?({_NUMBER_PATTERN})\.\.({_NUMBER_PATTERN})", re.IGNORECASE)


def run(program: str, arguments: Sequence[str]) -> None:
    parser = _build_parser(program)
    options, overrides = parser.parse_known_args(arguments)
    if not (options.over or options.study):
        parser.error("give --over or --study")
    if options.sampler == "tpe" and (options.study or options.samples is None):
        parser.error("--sampler=tpe needs --samples, and takes no --study")
    if options.sampler != "tpe" and options.batch_size is not None:
        parser.error("--batch-size needs --sampler=tpe")
    if options.study:
        overrides = [f"--config.generator.name={predefined.STUDY_GENERATOR}", *overrides]
    config = parse_config(options.config, overrides)
    changes = _build_changes(config, options, "seed" in dict(parse_overrides(overrides)))

    from spot_jax.studies.points import validate_search

    validate_search(config, changes)  # Before JAX is imported.

    from spot_jax.runtime.cluster import join_cluster
    from spot_jax.studies.tables import format_ranking, format_sweep_paths
    from spot_jax.sweep import sweep

    with join_cluster(options.distributed) as is_primary:
        rows = sweep(
            config,
            changes,
            options.workdir,
            options.download,
            keep_models=options.keep_models,
            prune=options.prune,
        )
    if is_primary:
        print(format_ranking(rows))
    if not any(row.results for row in rows):
        raise SpotError("Every run of the sweep failed.")
    if is_primary:
        print(f"\n{format_sweep_paths(options.workdir, rows[0])}")


def _build_parser(program: str) -> argparse.ArgumentParser:
    parser = build_config_parser(
        program,
        "Run a config under many settings, and rank them by validation. Stages that points share "
        "are computed once. The same command resumes a stopped sweep.",
    )
    parser.add_argument("--workdir", required=True, metavar="DIR", help="a directory or gs:// path")
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=A,B,...",
        help="a setting and its values; with --samples also KEY=LOW..HIGH or KEY=log:LOW..HIGH",
    )
    parser.add_argument(
        "--samples", type=int, metavar="N", help="sample N points, in place of the grid"
    )
    parser.add_argument(
        "--sampler",
        type=str.lower,
        choices=("random", "tpe"),
        default="random",
        help="for --samples; tpe proposes points from the scores so far (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="the points that tpe proposes at a time; by default what the devices run at once",
    )
    parser.add_argument(
        "--prune",
        action="store_true",
        help="run the seeds after the first only for the points that can still be the best",
    )
    parser.add_argument(
        "--study",
        action="extend",
        type=split_comma_list,
        metavar="NAME,...",
        help=f"a ready study: {', '.join([predefined.REPLICATION, *predefined.STUDIES])}",
    )
    parser.add_argument(
        "--keep-models",
        action="store_true",
        help="store every run's model and candidates, and not only the best point's; "
        "it may be added once the sweep has finished",
    )
    add_job_options(parser)
    return parser


def _build_changes(
    config: ConfigDict, options: argparse.Namespace, has_seed: bool
) -> list[search.Changes] | search.TpeSearch:
    axes: dict[str, Sequence[Any]] = {}
    for argument in options.over:
        key, _, text = (part.strip() for part in argument.partition("="))
        if key in axes:
            raise SpotError(f"{key} is varied twice. List all its values in one --over.")
        if not split_comma_list(text):
            raise SpotError(f"--over takes the form KEY=A,B, not '{argument}'.")
        axes[key] = _parse_axis_values(config, key, text)
    if options.study and not has_seed:
        is_replication = predefined.REPLICATION in options.study
        axes.setdefault(
            "seed", predefined.REPLICATION_SEEDS if is_replication else predefined.STUDY_SEEDS
        )
    if options.sampler == "tpe":
        return search.TpeSearch(axes, options.samples, config.seed, options.batch_size)
    return search.cross_changes(
        predefined.one_at_a_time(options.study or [], config.recipe),
        search.grid(axes)
        if options.samples is None
        else search.draws(axes, options.samples, config.seed),
    )


def _parse_axis_values(config: ConfigDict, key: str, text: str) -> Sequence[Any]:
    from spot_jax.studies.points import apply_changes

    if not (bounds := _RANGE_PATTERN.fullmatch(text)):
        return split_comma_list(text)
    low, high = (apply_changes(config, {key: bound})[key] for bound in bounds.groups()[1:])
    if key == "seed" or isinstance(low, str | bool):
        raise SpotError(f"{key} takes no range. List its values, as in {key}=A,B.")
    return search.Interval(low, high, log=bool(bounds[1]))
