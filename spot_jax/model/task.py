"""Restores a run's task, pool and selection from a model."""

import numpy as np

from spot_jax.classifiers.ensemble import is_ensemble
from spot_jax.classifiers.familiarity import compute_class_directions
from spot_jax.classifiers.plain import compute_statistics
from spot_jax.classifiers.plain_members import (
    PlainTask,
    remove_weights,
    select_baselines,
    sum_members,
)
from spot_jax.classifiers.training import FitRequest, fit_classifiers
from spot_jax.core.keys import derive_key
from spot_jax.core.linear import compute_class_means
from spot_jax.core.progress import log_warnings
from spot_jax.core.stages import Stages
from spot_jax.core.types import NO_ROWS, ClassMeans, Params, Pool, PooledTask, Rows, Task
from spot_jax.errors import SpotError
from spot_jax.method.choices import CountChoice, select_candidates
from spot_jax.method.encoding import embed_parts, sample_pools
from spot_jax.method.runs import REAL
from spot_jax.model.base import Model
from spot_jax.model.files import TRAINING_FILE
from spot_jax.model.plugins import find_selector_plugins
from spot_jax.selection.baselines import All
from spot_jax.selection.geometry import regress_directions
from spot_jax.selection.herding import rank_pools
from spot_jax.selection.learned import Learned


def get_training_state(model: Model) -> Params:
    if model.training is None:
        raise SpotError(f"This needs the model's {TRAINING_FILE}, and its directory has none.")
    return model.training


def restore_task(model: Model) -> Task:
    """The task of the model's training rows and all its classes, in its space."""
    training = get_training_state(model)
    vectors = model.space.vectors(model.weights["class_vectors"])
    return Task(Rows.of(**training["rows"]), vectors, model.card.num_seen, training["descriptions"])


def build_pooled_task(model: Model, pool: Pool, choice: CountChoice) -> PooledTask:
    """`restore_task` with an embedded `pool`, and the statistics that `choice` selects by."""
    task = restore_task(model)
    weights = model.weights
    if is_ensemble(model.classifier) and select_baselines(weights["tuning"]):
        plain = PlainTask.create(
            compute_statistics([task])[0], model.space, weights["class_vectors"]
        )
        options, whitening = remove_weights(weights["tuning"]), weights["embedding"]["whitening"]
        kernels = plain.fit_member_kernels(options, whitening)
        task = task.replace(plain_kernel=sum_members(weights["tuning"], kernels, task.num_seen))
    (rows,) = embed_parts([(model.encoding, task.rows)])
    means = ClassMeans(compute_class_means([rows])[0])
    pooled = PooledTask(REAL, task.replace(rows=rows), pool, NO_ROWS, means)
    if isinstance(choice.selector, All) or not task.num_unseen:
        return pooled
    means = means._replace(regressed=regress_directions(task, means.seen, pool.classes))
    return rank_pools([(pooled.replace(means=means), model.recipe.rank_depth)])[0]


def retrain_classifier(model: Model, pooled: PooledTask, choice: CountChoice) -> Params:
    """Fits the weights "classifier" and "means" to `pooled`, without side information."""
    stages = Stages(model.card.settings["seed"])
    (selection,) = select_candidates([(choice, stages, pooled)])
    (params,) = fit_classifiers([FitRequest(model.classifier, stages, pooled, selection)])
    return {"classifier": params, "means": compute_class_directions(pooled, selection.keep)}


def retrain_on_generated_pool(model: Model) -> tuple[Params, PooledTask]:
    """`retrain_classifier` on a pool from the model's generator. Also returns the pooled task."""
    choice = restore_choice(model)
    pooled = build_pooled_task(model, regenerate_pool(model), choice)
    return retrain_classifier(model, pooled, choice), pooled


def regenerate_pool(model: Model) -> Pool:
    """Samples the generator's pool. Only the run's original classes have descriptions."""
    task, key = restore_task(model), derive_key(model.card.settings["seed"], f"pool/{REAL}")
    tasks = [task.replace(descriptions=None)]
    if task.descriptions is not None:
        tasks.append(task.replace(class_vectors=task.class_vectors[: len(task.descriptions)]))
    pool, *described_pools = sample_pools(
        [(model.encoding, key, x, x.unseen_classes) for x in tasks]
    )
    if not described_pools:
        return pool
    described_x = np.asarray(described_pools[0].x)
    return pool.replace(x=np.concatenate([described_x, np.asarray(pool.x)[len(described_x) :]]))


def restore_choice(model: Model) -> CountChoice:
    """The selector, parameters and count with which the model selects from its generator's pool."""
    recipe = model.recipe
    selection = model.card.selection
    settings = model.card.settings["selector"]
    policy = get_training_state(model)["policy"]
    count = selection["count"] or recipe.generator.pool_size
    log_warnings(selection["warnings"])
    if selection["used"] == "all":
        return CountChoice(All(), {}, recipe.generator.pool_size)
    if find_selector_plugins(settings) and not model.code.get("selector"):
        log_warnings(
            ["a model does not hold its selector's outside code, so the fixed rule selects"]
        )
        return CountChoice(recipe.controls["rule"], {}, int(policy.get("count", count)))
    if recipe.selector and not (
        selection["used"] == "rule" and isinstance(recipe.selector, Learned)
    ):
        return CountChoice(recipe.selector, policy, count)
    return CountChoice(recipe.controls["rule"], {}, count)
