"""What a finished run leaves in its workdir: the model, the results and the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.classifiers.base import SCORE_BLOCK_ROWS
from spot_jax.core.linear import split_row_blocks
from spot_jax.core.progress import log
from spot_jax.data.benchmarks.glyphs import RENDERERS
from spot_jax.data.dataset import Dataset
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.data.table import Table
from spot_jax.data.table_writer import write_table
from spot_jax.engine.jobs import describe_machine
from spot_jax.errors import SpotError, is_retriable
from spot_jax.model import files
from spot_jax.model.base import Model
from spot_jax.model.building import assemble_model
from spot_jax.model.predictions import predict_top_classes
from spot_jax.report.results import Evaluation
from spot_jax.report.run import write_run_report, write_summary_report
from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location


def list_warnings(dataset: Dataset) -> list[str]:
    """The clauses to log before training. Raises `SpotError` on constant data."""
    return [*dataset.check(), *(note.removesuffix(".") for note in _list_limitations(dataset))]


def _list_limitations(dataset: Dataset) -> list[str]:
    """A sentence on what a run lacks, if the data is too small for episodes."""
    consequence = "So the run keeps the whole pool, without selection, and tunes nothing."
    return [f"{reason} {consequence}"] if (reason := describe_class_shortage(dataset.task)) else []


def build_results(
    settings: FrozenConfigDict, evaluation: Evaluation, seconds: dict[str, float]
) -> dict[str, Any]:
    """The content of `results.json`."""
    dataset, scores = evaluation.dataset, evaluation.scores
    return {
        "format": layout.FORMAT,
        **scores,
        "notes": [*_list_limitations(dataset), *scores["notes"], *dataset.notes],
        "seconds": seconds,
        "config": settings.to_dict(),
        "data": dataset.build_summary(),
        **describe_machine(settings.precision),
    }


def build_model(settings: FrozenConfigDict, evaluation: Evaluation) -> Model:
    dtype = describe_machine(settings.precision)["dtype"]
    return assemble_model(evaluation.trained, evaluation.dataset, settings.to_dict(), dtype)


def list_missing_outputs(
    directory: Location,
    results: Mapping[str, Any],
    expected: Sequence[str],
    settings: FrozenConfigDict,
) -> list[str]:
    """The outputs in `expected` that a finished run lacks, or has under other `settings`."""
    if "protocol" not in results:  # An earlier release's method gave these results.
        return []
    stored = results["config"]
    # An earlier release had no such setting, and kept the rows.
    if settings.keep_training_rows and not stored.get("keep_training_rows", True):
        return list(expected)
    is_stored: dict[str, Callable[[], bool]] = {
        layout.MODEL: partial(files.is_model_intact, directory / layout.MODEL),
        layout.PAGE: lambda: (
            stored.get("embed_images", False) == settings.embed_images
            and storage.exists(directory / layout.PAGE)
        ),
    }
    return [name for name in expected if not is_stored[name]()]


def check_no_other_model(directory: Location) -> None:
    """Rejects a model without checkpoints, since a run writes its checkpoints first."""
    model = directory / layout.MODEL
    if (model / files.CARD_FILE).exists() and not (directory / layout.CHECKPOINTS).exists():
        raise SpotError(f"{model} holds a model that is not this run's. Give another --workdir.")


def write_outputs(
    workdir: Location,
    expected: Sequence[str],
    results: dict[str, Any],
    settings: FrozenConfigDict,
    evaluation: Evaluation,
    with_figures: bool,
) -> None:
    """The model, then the results, which mark the run as finished, and last the report."""
    for name, key in ((layout.MODEL, "keep_training_rows"), (layout.PAGE, "embed_images")):
        # The results may be those of an earlier command, or of a release without the key.
        if name in expected and settings[key] != results["config"].get(key, False):
            results["config"][key] = settings[key]
    if layout.MODEL in expected:
        model = build_model(settings, evaluation)
        tables = _build_test_tables(model, evaluation, settings.data.format in RENDERERS)
        files.save_model(model, workdir / layout.MODEL)
        with storage.stage_directory(workdir) as local:
            for name, columns in tables.items():
                write_table(local / name, [columns])
    storage.write_json(workdir / layout.RESULTS, results)
    if layout.PAGE in expected:
        _try_write_report(partial(write_run_report, workdir, results, evaluation, with_figures))


def write_summary(directory: Location, results: dict[str, Any]) -> None:
    """The results and the report of a run over several class splits."""
    storage.write_json(directory / layout.RESULTS, results)
    _try_write_report(partial(write_summary_report, directory, results))


def _build_test_tables(
    model: Model, evaluation: Evaluation, with_rows: bool
) -> dict[str, dict[str, Any]]:
    """Predictions for all test rows, scored or not, and the rows where no other file has them."""
    dataset = evaluation.dataset
    x, y = (dataset.raw_test or dataset.test).unpadded()
    if not len(y):
        return {}
    names = [dataset.class_names[label] for label in y]
    test = replace(Table.of("test", x, names), x=x, ids=list(dataset.test_ids))
    rows = {layout.DEMO_ROWS: {"id": test.ids, "label": names, "pixel": test.x}}
    embedded = (
        None
        if dataset.raw_test
        else split_row_blocks(np.asarray(evaluation.test.x), SCORE_BLOCK_ROWS)
    )
    return {layout.TEST_PREDICTIONS: predict_top_classes(model, test, embedded=embedded)} | (
        rows if with_rows else {}
    )


def _try_write_report(write_report: Callable[[], None]) -> None:
    try:
        write_report()
    except Exception as error:  # The results are valid without the report.
        if is_retriable(error):
            raise
        log.warning("Warning: the report failed (%r). Run the same command again to retry.", error)
