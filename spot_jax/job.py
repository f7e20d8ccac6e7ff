"""The main job: load the data, train in a workdir, score the test rows, and store the outputs."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from spot_jax.config import resolve
from spot_jax.config.resolution import get_generator_keys
from spot_jax.core.progress import log_warnings
from spot_jax.core.stages import Stages
from spot_jax.data.dataset import Dataset
from spot_jax.data.sources import Splits
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.engine import outputs
from spot_jax.engine.callbacks import Callback
from spot_jax.engine.driver import run_jobs
from spot_jax.engine.jobs import Job, build_checked_recipe, describe_machine, select_split
from spot_jax.errors import SpotError
from spot_jax.method.algorithm import train_runs
from spot_jax.method.runs import Run
from spot_jax.model.base import Model
from spot_jax.report.results import evaluate_runs
from spot_jax.report.splits import aggregate_splits
from spot_jax.runtime import hosts, layout, storage
from spot_jax.runtime.staging import load_splits_from_anywhere
from spot_jax.runtime.storage import Location
from spot_jax.runtime.workdir import (
    build_identity,
    build_splits_identity,
    get_default_workdir,
    lock_workdir,
    restore_initial_settings,
)


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path | None = None,
    download: bool = False,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Runs SPOT and its controls, resuming from `workdir`, and returns `results.json` as a dict.

    If the config names several class splits, each is a separate run in a subdirectory of `workdir`.

    Args:
      config: as `load_config` or a config file's `get_config` returns it.
      workdir: a directory or a `gs://` path; by default a directory under `runs/`, named from the
        config and the data.
      download: whether missing benchmark files may be fetched.
      callback: receives a `MetricEvent` for each training step, and for each arm's final scores.

    Raises:
      SpotError: on invalid input, an unusable workdir, a diverged loss or a termination signal.
    """
    return train_in_workdir(config, workdir, download, callback)[0]


def train_in_workdir(
    config: ConfigDict, workdir: str | Path | None, download: bool, callback: Callback | None = None
) -> tuple[dict[str, Any], Location]:
    """`train_and_evaluate`'s results, and the workdir that holds them."""
    start_time = time.monotonic()
    settings = resolve(restore_initial_settings(config, workdir))
    log_warnings(_list_unused_key_warnings(config, settings))
    directory = storage.parse_location(workdir) if workdir else None
    splits = load_splits_from_anywhere(settings.data, download)
    if len(splits.named_splits) > 1:
        return _train_splits(settings, splits, directory, start_time, callback)
    # Popped, so that the features file's rows are freed.
    dataset = splits.named_splits.pop().build_dataset()
    dataset = replace(dataset, notes=(*splits.notes, *dataset.notes))
    log_warnings(outputs.list_warnings(dataset))
    identity = _build_run_identity(settings, dataset)
    job = Job(settings, identity, lambda: dataset, directory or get_default_workdir(identity))
    (results,) = run_jobs([job], job.workdir, start_time=start_time, callback=callback)
    assert isinstance(results, dict)
    return results, job.workdir


def train_in_memory(
    settings: FrozenConfigDict, dataset: Dataset, start_time: float
) -> tuple[Model, dict[str, Any]]:
    """Returns a run's model and results. Writes no file and installs no signal handler."""
    log_warnings([*outputs.list_warnings(dataset), *(x.removesuffix(".") for x in dataset.notes)])
    dataset, stages = dataset.sample_side(), Stages(settings.seed)
    run = Run(dataset.task, build_checked_recipe(settings, dataset), stages, dataset.side)
    (evaluation,) = evaluate_runs(train_runs([run]), [dataset])
    model = outputs.build_model(settings, evaluation)
    seconds = stages.seconds | {"total": time.monotonic() - start_time}
    return model, outputs.build_results(settings, evaluation, seconds)


def _build_run_identity(settings: FrozenConfigDict, dataset: Dataset) -> dict[str, Any]:
    return build_identity(
        settings, dataset.files, describe_machine(settings.precision), dataset.compute_digests()
    )


def _train_splits(
    settings: FrozenConfigDict,
    splits: Splits,
    directory: Location | None,
    start_time: float,
    callback: Callback | None,
) -> tuple[dict[str, Any], Location]:
    """Runs each class split in a subdirectory, and writes their summary."""
    identities = _build_split_identities(settings, splits)
    identity = build_splits_identity(identities[0])
    root = directory or get_default_workdir(identity)
    jobs = [
        Job(select_split(settings, x), job_identity, x.build_dataset, root / x.name, label=x.name)
        for x, job_identity in zip(splits.named_splits, identities, strict=True)
    ]

    def remove_partial_summary() -> None:
        if not all(storage.exists(job.workdir / layout.RESULTS) for job in jobs):
            (root / layout.RESULTS).unlink(missing_ok=True)

    with lock_workdir(root, identity):
        hosts.run_on_primary_host(remove_partial_summary)
        split_results: list[Any] = run_jobs(jobs, root, start_time=start_time, callback=callback)
        by_name = {
            split.name: result
            for split, result in zip(splits.named_splits, split_results, strict=True)
        }
        results = aggregate_splits(by_name, settings.to_dict(), splits.notes)
        hosts.run_on_primary_host(lambda: outputs.write_summary(root, results))
    return results, root


def _build_split_identities(settings: FrozenConfigDict, splits: Splits) -> list[dict[str, Any]]:
    """Validates every split, and returns their identities."""
    identities, warnings, shortages = [], [], []
    for split in splits.named_splits:
        try:
            dataset = split.build_dataset()
            warnings += outputs.list_warnings(dataset)
        except SpotError as error:
            raise SpotError(f"{split.reference}: {error}") from error
        identities.append(_build_run_identity(settings, dataset))
        if message := describe_class_shortage(dataset.task):
            shortages.append(f"{split.reference}: {message}")
    if 0 < len(shortages) < len(identities):
        raise SpotError(
            f"{shortages[0]} Other splits have enough, and a mean over both kinds would mix two "
            "methods. Run the splits one by one, or keep more classes seen."
        )
    log_warnings(warnings)
    return identities


def _list_unused_key_warnings(config: ConfigDict, settings: FrozenConfigDict) -> list[str]:
    """A warning about any `generator.*` keys that are set but that the generator does not use."""
    used = get_generator_keys(settings.generator.to_dict())
    unused = [f"generator.{k}" for k, x in config.generator.items() if not (x is None or k in used)]
    warning = f"the generator {settings.generator.name} has no use for {', '.join(unused)}"
    return [f"{warning}; generator.name chooses another"] if unused else []
