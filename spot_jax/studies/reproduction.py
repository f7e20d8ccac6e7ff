"""The runs of the paper's tables, in a workdir that many processes may write concurrently."""

from functools import partial

from spot_jax.config import resolve
from spot_jax.config.plugins import is_plugin
from spot_jax.data.sources import Splits
from spot_jax.errors import SpotError
from spot_jax.runtime import hosts, storage
from spot_jax.runtime.staging import load_splits_from_anywhere
from spot_jax.runtime.storage import Location
from spot_jax.runtime.workdir import restore_initial_settings
from spot_jax.studies.choice import ReproductionScope
from spot_jax.studies.points import Point, apply_changes, build_file_name
from spot_jax.studies.runs import (
    Outcome,
    Run,
    execute_runs,
    get_seed_directory,
    list_seeds,
    read_outcome,
)


def reproduce(scope: ReproductionScope, root: Location, download: bool = False) -> dict[str, str]:
    """Finish the runs in `scope`. Returns the error of each data set that failed to load."""
    errors = {data: _reproduce_data_set(scope, root, data, download) for data in scope.data_sets}
    return {data: error for data, error in errors.items() if error}


def _reproduce_data_set(scope: ReproductionScope, root: Location, data: str, download: bool) -> str:
    """Finishes the runs on `data`. Returns why it failed to load, or "" if it loaded."""
    runs = [run for name in scope.generators_to_run for run in _build_runs(scope, root, data, name)]
    try:
        splits = load_splits_from_anywhere(runs[0].settings.data, download)
    except SpotError as error:
        return str(error)
    if not (selected := [split for split in splits.named_splits if scope.has_split(split.name)]):
        names = ", ".join(split.name for split in splits.named_splits)
        return f"--splits names none of its splits: {names}."
    execute_runs(runs, lambda _: Splits(selected, splits.notes), root)
    return ""


def read_seed_outcomes(scope: ReproductionScope, directory: Location) -> dict[int, Outcome]:
    """The outcomes in a point's `directory` for the seeds and splits in `scope`, by seed."""
    return {
        seed: read_outcome(get_seed_directory(directory, seed), scope.has_split)
        for seed in scope.seeds or list_seeds(directory)
    }


def get_data_directory(scope: ReproductionScope, root: Location, data: str) -> Location:
    return root / scope.recipe / scope.table.protocol / data


def get_point_directory(
    scope: ReproductionScope, root: Location, data: str, generator: str, point: Point | None = None
) -> Location:
    method = scope.get_method_name(generator)
    name = build_file_name(method.lstrip("./~"), method) if is_plugin(method) else method
    directory = get_data_directory(scope, root, data) / name
    return directory / point.name if point and scope.is_ablation else directory


def _build_runs(scope: ReproductionScope, root: Location, data: str, generator: str) -> list[Run]:
    """Only the ablation's runs share stages, and only within a seed, which one process locks."""
    shared = get_point_directory(scope, root, data, generator) / "shared"
    runs = []
    for point in scope.points[data, generator]:
        for seed in point.runs:
            directory = get_seed_directory(
                get_point_directory(scope, root, data, generator, point), seed
            )
            config = apply_changes(point.config, {"seed": seed})
            splits = hosts.run_on_primary_host(partial(storage.list_names, directory))
            first_workdir = next(
                (directory / name for name in splits if name.startswith("split_")), directory
            )
            stages = get_seed_directory(shared, seed) if scope.is_ablation else None
            settings = resolve(restore_initial_settings(config, first_workdir))
            label = ", ".join([data, generator, *[point.label] * scope.is_ablation, f"seed {seed}"])
            runs.append(Run(settings, directory, stages, label=label))
    return runs
