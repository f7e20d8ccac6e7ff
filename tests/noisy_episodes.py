"""Toy episodes whose pools have planted defects."""

from functools import cache

import jax
import numpy as np
import toy
from single_task import build_pooled_task, fit_principal_space, project_task, rank_pool

from spot_jax.core.types import Rows

KEY = jax.random.key(0)


@cache
def create_recipe(**changes):
    sizes = {"generator__candidates": 32, "selector__budget": 32, "selector__width": 16}
    return toy.make_recipe(
        generator__name="gaussian", classifier__name="softmax+discriminant", **sizes | changes
    )


@cache
def create_noisy_episode(seed):
    """An episode with a third of its candidates from another class, and their mask [C, K]."""
    (raw, unseen), recipe = toy.make_task(seed), create_recipe()
    space = fit_principal_space(raw, toy.WIDTH)
    task, unseen = project_task(space, raw), space.rows(unseen)
    params = recipe.generator.fit(KEY, task, None)
    pool = recipe.generator.pool(params, jax.random.key(seed), task, np.unique(unseen.y))
    is_swapped = np.random.default_rng(seed).random(pool.shape) < 1 / 3
    pool = pool.replace(x=np.where(is_swapped[..., None], np.roll(pool.x, 1, axis=0), pool.x))
    held_out = Rows.of(np.r_[task.rows.x[:100], unseen.x], np.r_[task.rows.y[:100], unseen.y])
    embedding = recipe.classifier.fit_embedding(task)
    rows, held_out, pool = (
        recipe.classifier.embed(embedding, part) for part in (task.rows, held_out, pool)
    )
    return rank_pool(
        build_pooled_task(task.replace(rows=rows), pool, held_out, str(seed))
    ), is_swapped
