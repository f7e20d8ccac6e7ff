"""Builds a `Model` from a trained run."""

from typing import Any

import jax
import numpy as np

from spot_jax.classifiers.familiarity import compute_class_directions
from spot_jax.config.generator_choice import get_members
from spot_jax.config.plugins import is_plugin
from spot_jax.data.dataset import Dataset
from spot_jax.data.table import DEFAULT_KEYS
from spot_jax.method.runs import REAL
from spot_jax.method.side import project_side
from spot_jax.method.summary import summarise_arm
from spot_jax.method.trained import Trained
from spot_jax.model.base import Card, Model
from spot_jax.model.plugins import filter_plugins, find_selector_plugins
from spot_jax.model.side import build_side_state
from spot_jax.model.statistics import remove_rows


def assemble_model(
    trained: Trained, dataset: Dataset, settings: dict[str, Any], dtype: str
) -> Model:
    """The model of the `spot` arm. `settings` are the run's resolved settings."""
    encoding, arm, task = trained.encoding, trained.arms["spot"], dataset.task
    generator, choice = encoding.generator, trained.choices["spot"]
    names = [member["name"] for member in get_members(settings["generator"])]
    refiners = [
        name
        for name, member in zip(names, getattr(generator, "members", [generator]), strict=True)
        if member.has_refiner
    ]
    data = settings["data"]
    summary = summarise_arm(trained.run, arm)
    card = Card(
        class_names=list(dataset.class_names),
        num_seen=task.num_seen,
        numbered=False,
        feature_columns=list(dataset.feature_columns or ()) or None,
        vector_columns=list(dataset.vector_columns or ()) or None,
        keys=[data.get(f"{role}_column", title) for role, title in DEFAULT_KEYS._asdict().items()],
        encoders=dataset.encoders,
        settings={key: x for key, x in settings.items() if key != "data"},
        dtype=dtype,
        validated=bool(trained.run.scoring),
        selection={
            "used": trained.inductive_arm,
            "count": choice.count,
            "warnings": [],
        },
        offset=arm.base_offset,
        gated=generator.gated,
        makes_later_classes=generator.makes_later_classes,
        needs_code=any(map(is_plugin, refiners[:1])),
    )
    weights = {
        "space": encoding.space._replace(offset=dataset.column_offset)._asdict(),
        "embedding": encoding.embedding,
        "tuning": trained.run.tuning,
        "classifier": arm.params,
        "class_vectors": task.class_vectors,
        "means": compute_class_directions(arm.trial.pooled, arm.keep),
        "summary": summary,
    }
    x, y = trained.run.projected[REAL].task.rows.unpadded()
    training = {
        "rows": {"x": x, "y": y},
        "policy": choice.params,
        "descriptions": task.descriptions,
    }
    if trained.side:
        side = project_side(trained.run)
        inductive = summarise_arm(trained.run, trained.arms["inductive"])
        offset = trained.arms["inductive"].base_offset
        training["side"] = build_side_state(side, trained.side.policy, offset, inductive)
    if refiners or generator.makes_later_classes:
        (weights if refiners else training)["generator"] = encoding.generator_params
    code = {group: filter_plugins(settings[group]["name"]) for group in ("generator", "classifier")}
    code["selector"] = tuple(find_selector_plugins(settings["selector"]).values())
    model = Model(card, jax.tree.map(np.asarray, weights), jax.tree.map(np.asarray, training), code)
    return model if settings["keep_training_rows"] else remove_rows(model)
