"""Retrains a model's classifier for added classes. The generator and selector are unchanged."""

from dataclasses import replace

import numpy as np
from ml_collections import FrozenConfigDict

from spot_jax.config.plugins import is_plugin
from spot_jax.core.progress import log
from spot_jax.data.names import find_names
from spot_jax.data.table import Table
from spot_jax.errors import SpotError
from spot_jax.method.arms import calibrate_on_candidates
from spot_jax.method.limits import check_size
from spot_jax.model.base import Model
from spot_jax.model.side import adapt_model
from spot_jax.model.statistics import with_surrogate_rows
from spot_jax.model.task import get_training_state, restore_task, retrain_on_generated_pool


@with_surrogate_rows
def add_classes(model: Model, classes: Table) -> Model:
    """The model that the run would have produced with `classes` among its unseen classes.

    Skips a class that the model already has with the same vector.
    """
    card, is_new = model.card, _find_new_classes(model, classes)
    if not is_new.any():
        log.warning("Warning: the model already has every class of %s.", classes.source)
        return model
    if not card.makes_later_classes:
        raise SpotError(
            "This model cannot be given new classes: its generator was a function, and only the "
            "candidates that it made were kept. Train again with the new classes among the others."
        )
    if is_plugin(card.settings["generator"]["name"]):
        model.require_code("New classes need candidates")
    names = [name for name, new in zip(classes.require_cells("label"), is_new, strict=True) if new]
    vectors = np.vstack([model.weights["class_vectors"], classes.x[is_new]])
    model = replace(
        model,
        card=replace(card, class_names=card.class_names + names),
        weights=model.weights | {"class_vectors": vectors},
    )
    check_size(FrozenConfigDict(card.settings), restore_task(model))
    log.info("classifier: training again, with %d more classes", len(names))
    if "side" in get_training_state(model):
        return adapt_model(model, {})
    weights, pooled = retrain_on_generated_pool(model)
    if not card.validated and card.num_seen == len(card.class_names):  # It has no offset yet.
        calibration = calibrate_on_candidates(model.classifier, weights["classifier"], pooled)
        model = replace(model, card=replace(model.card, offset=float(calibration.offset)))
    return replace(model, weights=model.weights | weights)


def _find_new_classes(model: Model, classes: Table) -> np.ndarray:
    """A mask [C]. A name that matches only case-insensitively is new if its vector differs."""
    known_names, names = model.card.class_names, classes.require_class_names()
    class_indices = find_names(names, known_names)
    stored_vectors = model.weights["class_vectors"][class_indices]
    differs = np.linalg.norm(classes.x - stored_vectors, axis=1) > 1e-3 * np.linalg.norm(
        stored_vectors, axis=1
    )
    for index in np.flatnonzero(differs).tolist():
        if names[index] in known_names:
            raise SpotError(
                f"{classes.source}: {classes.describe_row(index)} gives another vector to the "
                f"model's class '{names[index]}'. Rename or remove it."
            )
    return differs | (class_indices < 0)
