"""Replaces a model's rows with their class statistics, and those with surrogate rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate

import numpy as np

from spot_jax.classifiers.base import SCORE_BLOCK_ROWS
from spot_jax.core.keys import derive_rng
from spot_jax.core.linear import split_row_blocks
from spot_jax.core.surrogates import (
    sample_group_rows,
    sample_surrogates,
    summarize_groups,
    summarize_rows,
)
from spot_jax.core.types import Params, Rows
from spot_jax.data.side import SOURCES
from spot_jax.errors import SpotError
from spot_jax.model.base import Model

_MIN_GROUP_SIZE = 3  # Of unlabelled rows or candidates. A smaller group's mean is nearly a row.


def has_rows(model: Model) -> bool:
    return "rows" in (model.training or {})


def remove_rows(model: Model) -> Model:
    """`model` with class statistics in place of its training rows and side information."""
    if not (model.training and has_rows(model)):
        return model
    training = dict(model.training)
    rows, statistics = training.pop("rows"), training.get("statistics")
    if not statistics or statistics["counts"].sum() < len(rows["y"]):  # Examples can add rows.
        training["statistics"] = summarize_rows(**rows)
    if side := training.get("side"):
        training["side"] = {k: x for k, x in side.items() if k not in SOURCES}
        training["side"]["statistics"] = _summarize_side(model, side)
    return replace(model, training=training)


def prepare_for_saving(model: Model, keep_training_rows: bool) -> Model:
    """`model` with or without its rows, and with a setting that says which."""
    if keep_training_rows and not has_rows(model):
        raise SpotError(
            "This model has no training rows to keep. Repeat its run with keep_training_rows=true."
        )
    settings = model.card.settings | {"keep_training_rows": keep_training_rows}
    model = replace(model, card=replace(model.card, settings=settings))
    return model if keep_training_rows else remove_rows(model)


def add_surrogate_rows(model: Model) -> Model:
    """The inverse of `remove_rows`, up to the statistics. A model with rows is unchanged."""
    if model.training is None or has_rows(model):
        return model
    training, rng = dict(model.training), derive_rng(model.card.settings["seed"], "surrogates")
    training["rows"] = sample_surrogates(rng, training["statistics"])
    if side := training.get("side"):
        sources: Params = {
            name: sample_group_rows(rng, groups, training["statistics"])
            for name, groups in side["statistics"].items()
            if len(groups["counts"])
        }
        sources["unlabelled"] = sources.get("unlabelled", {}).get("x")
        training["side"] = {k: x for k, x in side.items() if k != "statistics"} | sources
    return replace(model, training=training)


def with_surrogate_rows[**Arguments](
    retrain: Callable[Concatenate[Model, Arguments], Model],
) -> Callable[Concatenate[Model, Arguments], Model]:
    """Decorates a function that needs a model's rows. Its result has rows only if its input has."""

    @wraps(retrain)
    def wrapper(model: Model, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Model:
        result = retrain(add_surrogate_rows(model), *arguments, **keywords)
        return result if has_rows(model) else remove_rows(result)

    return wrapper


def _summarize_side(model: Model, side: Params) -> Params:
    """By source. Unlabelled rows are grouped by the classes that `model` predicts."""
    sources = {name: side[name] for name in SOURCES if side.get(name) is not None}
    if (x := sources.get("unlabelled")) is not None:
        embedded = np.asarray(model.encoding.embed(Rows.from_raw(x)).x)
        blocks = split_row_blocks(embedded, SCORE_BLOCK_ROWS)
        y = [model.compute_scores(block, False).argmax(axis=1) for block in blocks]
        sources["unlabelled"] = {"x": x, "y": np.concatenate(y)}
    return {
        name: summarize_groups(rows["x"], rows["y"], 1 if name == "examples" else _MIN_GROUP_SIZE)
        for name, rows in sources.items()
    }
