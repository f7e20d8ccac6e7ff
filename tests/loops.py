"""Small loops with known results, and stages that run them."""

import contextlib
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from spot_jax.core import collectives
from spot_jax.core.stages import Scope, map_requests, run_stage, train_loops
from spot_jax.core.types import Loop
from spot_jax.runtime.coordination import coordinate_hosts
from spot_jax.runtime.runner import WorkdirStages
from spot_jax.runtime.stores import CheckpointStore

X = np.random.default_rng(0).standard_normal((10, 6), np.float32)  # 3 and 4 do not divide 10.
LEARNING_RATE = 0.01


@contextlib.contextmanager
def open_stages(directory, checkpoint_seconds=0.0):
    """The stages of a single run in `directory`, with an empty in-memory cache."""
    with coordinate_hosts(directory) as coordinator:
        yield create_stages(directory, coordinator, checkpoint_seconds)


def create_stages(directory, coordinator, checkpoint_seconds=0.0, shared_store=None):
    stores = dict.fromkeys(Scope, CheckpointStore(directory))
    return WorkdirStages(
        0,
        stores | ({Scope.GENERATOR: shared_store} if shared_store else {}),
        shared_store is None,
        workdir=directory,
        checkpoint_seconds=checkpoint_seconds,
        coordinator=coordinator,
        start_time=time.monotonic(),
    )


def persist_stage(stages, name, compute):
    return run_stage(map_requests(compute), [stages.request(Scope.RUN, name)], persist=True)[0]


def train_named_loops(stages, loops_by_name):
    return train_loops(stages.request(Scope.RUN, *item) for item in loops_by_name.items())


def _init_counter(_key):
    return {"count": jnp.zeros(()), "noise": jnp.zeros(3, jnp.bfloat16)}


def _step_counter(limit, state, key):
    noise = state["noise"] + jax.random.normal(key, (3,), jnp.bfloat16)
    return {"count": state["count"] + 1, "noise": noise}, {"loss": jnp.sqrt(limit - state["count"])}


def create_counting_loop(num_steps, limit=1e12):
    """A loop that counts its steps and sums their noise. Its loss is NaN after `limit` steps."""
    return Loop(
        Partial(_init_counter), Partial(_step_counter, float(limit)), Partial(dict), num_steps
    )


def _init_regression(_key):
    return {"kernel": jnp.zeros(6)}


def _step_regression(x, state, _key):
    indices, weights = collectives.get_shard_indices(len(x))
    gradient = jax.grad(lambda kernel: weights @ jnp.square(x[indices] @ kernel - 1))
    summed_gradient = collectives.all_reduce_sum(gradient(state["kernel"]))
    return {"kernel": state["kernel"] - LEARNING_RATE * summed_gradient}, {
        "norm": jnp.linalg.norm(summed_gradient)
    }


def create_regression_loop(x=X):
    """Twenty steps of least squares, with the rows sharded across the devices."""
    return Loop(
        Partial(_init_regression), Partial(_step_regression, x), Partial(dict), 20, collective=True
    )


def fit_regression_in_numpy(x=X):
    kernel = np.zeros(6)
    for _ in range(20):
        kernel -= LEARNING_RATE * 2 * x.T @ (x @ kernel - 1)
    return kernel
