"""Many runs in one job: validated first, stacked on the devices, and sharing common stages."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ml_collections import FrozenConfigDict

from spot_jax.core.progress import log_warnings
from spot_jax.data.dataset import Dataset
from spot_jax.data.sources import Splits
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.engine.callbacks import Callback
from spot_jax.engine.driver import run_jobs
from spot_jax.engine.jobs import Job, describe_machine, select_split
from spot_jax.errors import SpotError
from spot_jax.report.splits import aggregate_splits
from spot_jax.report.stored import read_runs
from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location
from spot_jax.runtime.workdir import build_identity, lock_workdir

Results = dict[str, Any]
Load = Callable[[FrozenConfigDict], Splits]

_ONLY_SPLIT = "split"


class Run(NamedTuple):
    """Settings and their workdir. Runs with the same `stages` directory share stages there.

    Attributes:
      outputs: which of the model and the report it writes besides its results and histories.
      label: names it in progress lines.
    """

    settings: FrozenConfigDict
    workdir: Location
    stages: Location | None = None
    outputs: tuple[str, ...] = (layout.MODEL, layout.PAGE)
    label: str = ""


class Outcome(NamedTuple):
    """The results of a run's finished class splits by name, and the errors of failed ones."""

    splits: dict[str, Results]
    errors: list[str]

    @property
    def is_single_run(self) -> bool:
        """Whether the results are in the workdir itself, not in one subdirectory per split."""
        return _ONLY_SPLIT in self.splits

    def combine_results(self, settings: FrozenConfigDict) -> Results | None:
        """What `train_and_evaluate` returns for these settings, unless a split has failed."""
        if self.errors:
            return None
        if len(self.splits) > 1:
            return aggregate_splits(self.splits, settings.to_dict(), [])
        return next(iter(self.splits.values()), None)


def execute_runs(
    runs: Sequence[Run], load: Load, root: Location, callback: Callback | None = None
) -> list[Outcome]:
    """Executes `runs`. A failed run does not stop the others.

    Args:
      load: returns the splits of resolved `data.*` settings.
      root: a directory that all hosts share.

    Raises:
      SpotError: before any training, if a run's settings, data or workdir are invalid.
    """
    data, outcomes = _DataCache(load), [Outcome({}, []) for _ in runs]
    targets: dict[Job, tuple[Outcome, str]] = {}
    for source in dict.fromkeys(run.settings.data for run in runs):
        pairs = [x for x in zip(runs, outcomes, strict=True) if x[0].settings.data == source]
        for index, split in enumerate(data.splits(source).named_splits):
            dataset = data.load_checked(source, index)
            load_dataset = functools.partial(data.dataset, source, index)
            digests = dataset.compute_digests()
            for run, outcome in pairs:
                settings = select_split(run.settings, split)
                workdir = _get_directory(run.workdir, split.name)
                run_identity = build_identity(
                    settings, dataset.files, describe_machine(settings.precision), digests
                )
                label = run.label if split.name == _ONLY_SPLIT else f"{run.label}, {split.name}"
                job = Job(
                    settings, run_identity, load_dataset, workdir, run.stages, run.outputs, label
                )
                job.requirements  # noqa: B018 (validates the job while its data is loaded)
                targets[job] = outcome, split.name
    with contextlib.ExitStack() as stack:
        for directory in dict.fromkeys(run.stages for run in runs if run.stages):
            machine = describe_machine(runs[0].settings.precision)
            stack.enter_context(
                lock_workdir(directory, {"config": {}, "files": [], "started_on": machine})
            )
        results = run_jobs(list(targets), root, tolerate_failures=True, callback=callback)
    for (outcome, name), result in zip(targets.values(), results, strict=True):
        if isinstance(result, str):
            outcome.errors.append(result)
        else:
            outcome.splits[name] = result
    return outcomes


def get_point_workdir(root: Location, name: str, seed: int) -> Location:
    """The workdir of one run of the sweep in `root`."""
    return get_seed_directory(root / "points" / name, seed)


def get_seed_directory(parent: Location, seed: int) -> Location:
    return parent / f"seed-{seed}"


def list_seeds(parent: Location) -> list[int]:
    names = (re.fullmatch(r"seed-(\d+)", name) for name in storage.list_names(parent))
    return sorted(int(name[1]) for name in names if name)


def read_outcome(workdir: Location, is_selected: Callable[[str], bool]) -> Outcome:
    """The outcome of the splits whose names pass `is_selected`. Only JSON files are read."""
    subdirectory_names = (name for name in storage.list_names(workdir) if (workdir / name).is_dir())
    outcome = Outcome({}, [])
    for name in filter(is_selected, [_ONLY_SPLIT, *subdirectory_names]):
        directory = _get_directory(workdir, name)
        if storage.exists(directory / layout.RESULTS):
            (outcome.splits[name],) = read_runs([str(directory / layout.RESULTS)]).values()
        elif storage.exists(directory / layout.FAILURE):
            outcome.errors.append(storage.read_json(directory / layout.FAILURE)["error"])
    return outcome


class _DataCache:
    """Caches the last loaded data, since the runs are processed grouped by data."""

    def __init__(self, load: Load) -> None:
        self.splits = functools.lru_cache(1)(load)
        self.dataset = functools.lru_cache(1)(self._build_dataset)

    def load_checked(self, source: FrozenConfigDict, split_index: int) -> Dataset:
        dataset = self.dataset(source, split_index)
        log_warnings(dataset.check())
        if error := describe_class_shortage(dataset.task):
            reference = self.splits(source).named_splits[split_index].reference
            raise SpotError(
                f"{f'{reference}: ' if reference else ''}{error} Without it there is no selection, "
                "and no score to compare runs by. spot train still takes this data."
            )
        return dataset

    def _build_dataset(self, source: FrozenConfigDict, split_index: int) -> Dataset:
        splits = self.splits(source)
        dataset = splits.named_splits[split_index].build_dataset()
        return replace(dataset, notes=(*splits.notes, *dataset.notes))


def _get_directory(workdir: Location, split: str) -> Location:
    return workdir if split == _ONLY_SPLIT else workdir / split
