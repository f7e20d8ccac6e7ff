"""Small generators on the toy task, each trained at most once."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import toy
from single_task import fit_principal_space, project_task

from spot_jax.config.defaults import GENERATOR_SETTINGS
from spot_jax.core.spaces import fit_min_max
from spot_jax.core.types import Rows
from spot_jax.generators import GENERATORS

KEY = jax.random.key(0)
# A plug-in file. Its generator resamples the rows of the nearest seen class.
NEAREST_CLASS_SOURCE = """
import numpy as np

def Nearest(x, y, seen):
    def sample(vectors, n, seed):
        rng = np.random.default_rng(seed)
        return np.stack([rng.choice(x[y == near], n) for near in (vectors @ seen.T).argmax(1)])
    return sample
"""
_SMALL_SETTINGS = {
    "candidates": 16,
    "zsl_candidates": None,
    "steps": 600,
    "hidden": 32,
    "refiner_hidden": 8,
    "regressor_hidden": 8,
    "noise": 4,
    "batch_size": 32,
    "critic_steps": 3,
    "learning_rate": 0.004,
}


def build_toy_generator(name, recipe="default", **overrides):
    settings = GENERATOR_SETTINGS[name][recipe]
    settings = {key: _SMALL_SETTINGS.get(key, value) for key, value in settings.items()}
    return GENERATORS[name](**{"dtype": "float32"} | settings | overrides)


@cache
def get_toy_task(recipe):
    """Returns a padded, projected task with classes of one and two rows, and its unseen (x, y)."""
    raw, unseen = toy.make_task()
    x, y = raw.rows.unpadded()
    x, unseen = x - 2, unseen.replace(x=unseen.x - 2)
    is_kept = (y > 1) | (np.arange(len(y)) <= toy.NUM_SEEN * y + y)
    raw = raw.replace(rows=Rows.of(x[is_kept], y[is_kept], size=400))
    space = fit_min_max(raw) if recipe == "paper" else fit_principal_space(raw, toy.WIDTH)
    task = project_task(space, raw)
    task.rows.x[task.rows.weight == 0] = 1e4  # Makes any fit that reads padding fail.
    return task, space.rows(unseen).unpadded()


def train_toy_generator(name, recipe="default", **overrides):
    """Returns the generator, its params, and each metric's mean over the last steps."""
    return _train_cached(build_toy_generator(name, recipe, **overrides), recipe)


@cache
def _train_cached(generator, recipe):
    metrics = {}

    def train(_name, loop):
        params, means = run_loop(loop)
        metrics.update(means)
        return params

    params = generator.fit(KEY, get_toy_task(recipe)[0], train)
    return generator, *jax.device_get((params, metrics))


@jax.jit
def run_loop(loop):
    """Returns the loop's result, and each metric's mean over the last 100 steps."""
    step, state = jax.jit(lambda state, key: loop.step(state, key)), loop.init(KEY)

    def record_step(index, carry):
        state, metrics = step(carry[0], jax.random.fold_in(KEY, index))
        return state, {name: carry[1][name].at[index % 100].set(x) for name, x in metrics.items()}

    recent = {name: jnp.zeros(100) for name in step.eval_shape(state, KEY)[1]}
    state, recent = jax.lax.fori_loop(0, loop.num_steps, record_step, (state, recent))
    return loop.result(state), jax.tree.map(jnp.mean, recent)
