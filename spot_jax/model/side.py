"""Applies side information to a stored model, without retraining its generator or policy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy  # Its submodules load on first use.

from spot_jax.classifiers.ensemble import is_ensemble
from spot_jax.classifiers.familiarity import compute_class_directions
from spot_jax.config import custom_config, resolve
from spot_jax.config.plugins import is_plugin
from spot_jax.core.progress import log, log_warnings
from spot_jax.core.spaces import create_identity_space
from spot_jax.core.stages import Scope, Stages
from spot_jax.core.types import Params, PooledTask, Rows, Task
from spot_jax.data.side import SOURCES, SideInformation
from spot_jax.data.table import Table, find_class_indices
from spot_jax.errors import SpotError
from spot_jax.method.arms import ArmRequest, Trial, choose_run_offset, fit_arms
from spot_jax.method.choices import CountChoice, select_candidates
from spot_jax.method.encoding import embed_parts
from spot_jax.method.pools import generate_pools
from spot_jax.method.recipes import IDENTITY, Recipe, build_recipe
from spot_jax.method.runs import REAL, PooledRun, Run
from spot_jax.method.side import SideTask, fit_side_tasks
from spot_jax.method.summary import summarise_arm
from spot_jax.method.trained import SideResult
from spot_jax.method.tuning import apply_tuning
from spot_jax.model.base import Model
from spot_jax.model.statistics import with_surrogate_rows
from spot_jax.model.task import (
    build_pooled_task,
    get_training_state,
    regenerate_pool,
    restore_choice,
    restore_task,
    retrain_classifier,
    retrain_on_generated_pool,
)
from spot_jax.selection.baselines import All
from spot_jax.side.units import check_units, map_to_space

_DUPLICATE_TOLERANCE = 1e-5  # Relative. Rounding in the projection depends on the batch.
_METHOD_DESCRIPTIONS = {
    "trained": "the stored policy selects",
    "rule": "the fixed rule selects",
    "all": "all of it is kept",
    "examples": "validation found no use for the rest of it, so only the examples are kept",
    "inductive": "validation found no use for it, so it is left out",
}


def build_side_information(
    model: Model, tables: Mapping[str, Table], transductive: bool = False
) -> SideInformation:
    """Maps `tables`, keyed by `SOURCES`, to the space and class indices of a model with rows."""
    card, side = model.card, dict[str, Any](transductive=transductive)
    known_classes = Table.of("the model", model.weights["class_vectors"], card.class_names)
    for name, table in tables.items():
        if name != "examples" and card.num_seen == len(card.class_names):
            raise SpotError(
                f"{table.source}: {name} apply to unseen classes, and the model has none. Add "
                "classes first, or give examples."
            )
        if name == "unlabelled":
            side[name] = table.x
            continue
        y = find_class_indices(table, known_classes)
        if name == "candidates" and y.max() < card.num_seen:
            raise SpotError(f"{table.source} has no row of an unseen class.")
        side[name] = Rows.from_raw(table.x, y)
    mapped = map_to_space(model.space, SideInformation(**side))
    check_units(model.space, get_training_state(model)["rows"]["x"], mapped)
    return mapped


def build_side_state(
    side: SideInformation, policy: Params, offset: float, summary: Params
) -> Params:
    """The state that a model stores, so that adding classes or sources keeps the earlier sources.

    Args:
      side: in the model's space.
      policy: the policy trained on the sources of `side`, or empty.
      offset, summary: the model's values without side information.
    """
    labelled = {"candidates": side.candidates, "examples": side.examples}
    rows = {name: {"x": source.x, "y": source.y} for name, source in labelled.items() if source}
    is_trained_on = np.array([bool(policy) and getattr(side, name) is not None for name in SOURCES])
    unlabelled = {"unlabelled": side.unlabelled, "transductive": side.transductive}
    return (
        rows
        | unlabelled
        | {"policy": policy, "knows": is_trained_on, "offset": offset, "summary": summary}
    )


@with_surrogate_rows
def adapt_model(model: Model, tables: Mapping[str, Table], transductive: bool = False) -> Model:
    """The model retrained with the side information in `tables`, keyed by `SOURCES`.

    Unlabelled rows and candidates replace the stored ones. Examples are added to the stored ones,
    which include the training rows of rare classes; those of seen classes become training rows.
    """
    new_side = build_side_information(model, tables, transductive)
    if not is_ensemble(model.classifier):
        raise SpotError("Side information needs a model with the default recipe's classifiers.")
    training = get_training_state(model)
    if model.card.makes_later_classes and not _can_generate(model):
        model.require_code("Retraining the classifier needs candidates")
    stored = training.get("side") or build_side_state(
        SideInformation(), {}, model.card.offset, model.weights["summary"]
    )
    examples = stored.get("examples")
    if new_side.examples:
        x, y = new_side.examples.unpadded()
        is_seen = y < model.card.num_seen
        examples = _append_rows(examples, x[~is_seen], y[~is_seen])
        training = training | {"rows": _append_rows(training["rows"], x[is_seen], y[is_seen])}
        model = replace(model, training=training)
    side = SideInformation(
        stored["unlabelled"] if new_side.unlabelled is None else new_side.unlabelled,
        new_side.candidates or _restore_rows(stored.get("candidates")),
        _restore_rows(examples),
        bool(stored["transductive"]) if new_side.unlabelled is None else new_side.transductive,
    )
    if not side.has_unseen_information(model.card.num_seen):
        if _can_generate(model):  # Then no episode is needed.
            weights, _ = retrain_on_generated_pool(model)
        else:
            run, choice = _build_run(model, side)
            weights = retrain_classifier(model, run.real, choice)
        return replace(model, weights=model.weights | weights)
    run, choice, result = fit_side_information(model, side)
    log.info("side information: %s", _METHOD_DESCRIPTIONS[result.used])
    offset, summary = float(stored["offset"]), stored["summary"]
    if arm := result.arms.get(result.used):
        weights = {
            "classifier": arm.params,
            "means": compute_class_directions(arm.trial.pooled, arm.keep),
        }
        # The episodes use Gaussian pools, so they estimate only the change in the offset.
        base_shift = 0.0
        if result.baseline:
            base_shift = (
                offset - choose_run_offset(run, run.real.task, arm.params, result.baseline).value
            )
        offset, summary = arm.calibration.offset + base_shift, summarise_arm(run, arm) or summary
    else:
        weights = retrain_classifier(model, run.real, choice)
    side_state = build_side_state(side, {}, stored["offset"], stored["summary"])
    side_state |= {key: stored[key] for key in ("policy", "knows")}
    return replace(
        model,
        card=replace(model.card, offset=offset),
        weights=model.weights | weights | {"summary": summary},
        training=training | {"side": side_state},
    )


def fit_side_information(
    model: Model, side: SideInformation, is_selection_only: bool = False
) -> tuple[PooledRun, CountChoice, SideResult]:
    """Selects with the stored policy if it was trained on these sources, otherwise with the rule.

    Returns:
      The run from `_build_run`, the choice that selects from the generator's pool, and the result.
    """
    (run, choice), stored = _build_run(model, side), get_training_state(model).get("side")
    is_provided = np.array([side.unlabelled is not None, side.candidates is not None])
    has_trained_policy = stored and is_provided.any() and stored["knows"][:2][is_provided].all()
    selections = select_candidates([(choice, run.stages, episode) for episode in run.scoring])
    trials = {"inductive": list(map(Trial, run.scoring, selections, strict=True))}
    (fits,) = fit_arms([ArmRequest(run, Scope.RUN, "inductive", trials)])
    task = SideTask(
        run,
        choice,
        fits["inductive"].outcomes,
        stored["policy"] if stored and has_trained_policy else {},
        is_selection_only,
    )
    return run, choice, fit_side_tasks([task])[0]


def _build_run(model: Model, side: SideInformation) -> tuple[PooledRun, CountChoice]:
    """A run on the model's task, with episodes split from its stored rows and Gaussian pools."""
    task, model_recipe = restore_task(model), model.recipe
    log.info("side information: cutting episodes from the model's training rows")
    recipe = replace(
        _build_closed_form_recipe(task),
        side_trainer=model_recipe.side_trainer,
        side_arm=model_recipe.side_arm,
        fallback=model_recipe.fallback,
        has_surrogate_rows="statistics" in get_training_state(model),
    )
    choice = CountChoice(All(), {}, recipe.generator.pool_size)
    stages = Stages(model.card.settings["seed"])
    if not is_ensemble(model.classifier):  # For `spot select`, which can use any classifier.
        return generate_pools([Run(task, recipe, stages, side)])[0], choice
    recipe = replace(recipe, space=IDENTITY, classifier=model.classifier)
    if has_generator := _can_generate(model) or not task.num_unseen:
        choice = restore_choice(model)
        if not isinstance(choice.selector, All):
            recipe = replace(recipe, selector=choice.selector, rank_depth=model_recipe.rank_depth)
    source = model.space, model.weights["class_vectors"]
    (run,) = generate_pools([Run(task, recipe, stages, side, source)])
    if has_generator:
        pool = regenerate_pool(model)
    else:
        log_warnings(["the model does not store its generator, so gaussian makes the candidates"])
        params, key = run.encodings[REAL].generator_params, stages.key(f"pool/{REAL}")
        (pool,) = embed_parts(
            [(model.encoding, recipe.generator.pool(params, key, task, task.unseen_classes))]
        )
    encodings = run.encodings | {REAL: model.encoding._replace(space=create_identity_space(task))}
    if pool.source is not None:
        last_source = int(model.encoding.generator.sources.max())
        run = replace(
            run,
            scoring=[_fill_sources(x, last_source) for x in run.scoring],
            reward=[_fill_sources(x, last_source) for x in run.reward],
        )
    run = replace(run, real=build_pooled_task(model, pool, choice), encodings=encodings)
    return apply_tuning(run, model.weights["tuning"]), choice


def _fill_sources(episode: PooledTask, last_source: int) -> PooledTask:
    """`episode` with the source tokens that a policy expects of a mixture's pool.

    They are constant, so they are 0 once standardised.
    """
    source = np.full(episode.pool.shape, last_source)
    return episode.replace(pool=episode.pool.replace(source=source))


def _append_rows(stored: Params | None, x: np.ndarray, y: np.ndarray) -> Params | None:
    """The stored rows, followed by the rows of x [N, k] that are new to their class y [N]."""
    if not stored:
        return {"x": x, "y": y} if len(y) else None
    is_new = np.ones(len(y), bool)
    for label in np.intersect1d(y, stored["y"]):
        class_x, stored_x = x[y == label], stored["x"][stored["y"] == label]
        tolerances = _DUPLICATE_TOLERANCE * np.linalg.norm(class_x, axis=1)
        # Surrogates have only the mean of the rows that they stand for.
        distances = scipy.spatial.distance.cdist(class_x, stored_x).min(axis=1)
        mean_distance = np.linalg.norm(class_x.mean(axis=0) - stored_x.mean(axis=0))
        is_new[y == label] = np.minimum(distances, mean_distance) > tolerances
    return {"x": np.vstack([stored["x"], x[is_new]]), "y": np.append(stored["y"], y[is_new])}


def _restore_rows(stored: dict[str, Any] | None) -> Rows | None:
    return Rows.of(**stored) if stored else None


def _can_generate(model: Model) -> bool:
    uses_plugin = is_plugin(model.card.settings["generator"]["name"])
    return model.card.makes_later_classes and (not uses_plugin or bool(model.code.get("generator")))


def _build_closed_form_recipe(task: Task) -> Recipe:
    config = custom_config("")
    config.generator.name, config.classifier.name = "gaussian", "discriminant"
    return build_recipe(resolve(config), "float32", task.num_unseen)
