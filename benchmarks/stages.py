"""The training stages as pairs of equivalent JAX and PyTorch workloads, on random rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import torch_baseline
from torch_baseline import ExecutionMode
from workloads import (
    KEY,
    Workload,
    build_call_workload,
    build_generator_workloads,
    build_sharded_workload,
    create_random_rows,
    create_random_task,
)

from spot_jax.config import load_config, resolve
from spot_jax.core.types import Params, Pool, Task
from spot_jax.method.recipes import Recipe, build_recipe
from spot_jax.selection.rewards import SeenReward
from spot_jax.selection.updates import Rollouts, log_prob

NUM_SEEN, NUM_UNSEEN, NUM_EPISODE_SEEN, VECTOR_WIDTH = 150, 50, 120, 312
EPOCHS = 5  # Of the reference classifier's 25, which all take the same time.
# The JAX workload, and a factory that builds the PyTorch equivalent for an `ExecutionMode`.
Implementations = tuple[Workload, Callable[[ExecutionMode], Callable[[], object]]]


class ProblemSize(NamedTuple):
    rows: int
    width: int
    hidden: int
    batch: int
    candidates: int

    def create_recipe(self, dtype: str) -> Recipe:
        config = load_config("cub:paper")
        config.generator.update(
            hidden=self.hidden, batch_size=self.batch, candidates=self.candidates
        )
        config.classifier.epochs, config.selector.epochs = EPOCHS, 1
        return build_recipe(resolve(config), dtype)

    def create_pool(self, classes: np.ndarray) -> Pool:
        return Pool(create_random_rows(len(classes), self.candidates, self.width), classes)


SIZES = {
    "small": ProblemSize(rows=1500, width=512, hidden=512, batch=64, candidates=50),
    "usual": ProblemSize(rows=7057, width=2048, hidden=4096, batch=64, candidates=300),
    "large": ProblemSize(rows=70_570, width=2048, hidden=4096, batch=640, candidates=3000),
}


def build_iteration_stage(size: ProblemSize, dtype: str) -> Implementations:
    """One f-CLSWGAN iteration"""
    task = create_random_task(4 * NUM_SEEN, size.width, VECTOR_WIDTH, NUM_SEEN)
    (jax_workload,) = build_generator_workloads(size.create_recipe(dtype).generator, task)
    arrays = task.rows.x, task.rows.y, task.class_vectors
    return jax_workload, partial(
        torch_baseline.build_wgan_iteration, *arrays, hidden=size.hidden, batch_size=size.batch
    )


def build_reward_stage(size: ProblemSize, dtype: str) -> Implementations:
    """Five scored epochs of the paper's reward"""
    task, held_out = (
        create_random_task(int(fraction * size.rows), size.width, VECTOR_WIDTH, NUM_EPISODE_SEEN)
        for fraction in (0.64, 0.08)
    )
    pool = size.create_pool(np.arange(NUM_EPISODE_SEEN))
    seen_reward = SeenReward(size.create_recipe(dtype).classifier, task, pool, held_out.rows, {})
    weight = np.ones(pool.shape, np.float32)
    return build_call_workload(SeenReward.accuracy, seen_reward, KEY, weight), _bind_torch_fit(
        task, pool, held_out.rows.unpadded()
    )


def build_classifier_stage(size: ProblemSize, dtype: str) -> Implementations:
    """Five epochs of the reference's classifier, over real rows and candidates"""
    task = create_random_task(size.rows, size.width, VECTOR_WIDTH, NUM_SEEN, NUM_UNSEEN)
    pool = size.create_pool(NUM_SEEN + np.arange(NUM_UNSEEN))
    softmax = size.create_recipe(dtype).classifier
    jax_workload = build_call_workload(
        softmax.fit_generalised, KEY, task, pool, np.ones(pool.shape, np.float32)
    )
    return jax_workload, _bind_torch_fit(task, pool, None)


def build_ppo_stage(size: ProblemSize, dtype: str) -> Implementations:
    """One PPO epoch of the paper's selector"""
    trainer, rng = size.create_recipe(dtype).selector.trainer, np.random.default_rng(0)
    tokens = size.create_pool(np.arange(NUM_EPISODE_SEEN)).x
    shape = (trainer.rollouts, *tokens.shape[:2])
    keep, advantages = rng.random(shape) < 0.5, rng.standard_normal(shape, np.float32)
    log_probs = np.asarray(log_prob(np.zeros(shape[1:], np.float32), keep))
    rollouts = Rollouts(keep, log_probs, advantages, rng.random(shape[:2], np.float32))

    def update(state: tuple[Params, Any], data: tuple[jax.Array, Rollouts]) -> tuple[Params, Any]:
        tokens, rollouts = data

        def apply_policy(params: Params, classes: Any = ...) -> Any:
            return trainer.policy.apply_in_blocks(params, tokens[classes])

        return trainer.update(apply_policy, *state, rollouts)[:2]

    state = jax.jit(trainer.init)(tokens[:1], KEY)
    shards = []
    # Shard the classes as `Trainer.step` does.
    for class_indices in np.split(np.arange(NUM_EPISODE_SEEN), jax.local_device_count()):
        shard_rollouts = rollouts.of(class_indices).replace(
            block=trainer.policy.get_block_size(len(class_indices), size.candidates)
        )
        shards.append(((state.params, state.opt_state), (tokens[class_indices], shard_rollouts)))
    jax_workload = build_sharded_workload(update, shards)
    return jax_workload, partial(
        torch_baseline.build_ppo_update, tokens, rollouts, trainer.policy, trainer.update
    )


def _bind_torch_fit(
    task: Task, pool: Pool, held_out: Any
) -> Callable[[ExecutionMode], Callable[[], object]]:
    (x, y), pool_size = task.rows.unpadded(), pool.shape[1]
    rows = np.vstack([x, *pool.x]), np.append(y, np.repeat(pool.classes, pool_size))
    return partial(torch_baseline.build_classifier_fit, *rows, pool_size, EPOCHS, held_out)


def build_workloads(
    implementations: Implementations, dtype: str, compiled: bool
) -> dict[str, Workload]:
    modes = {"PyTorch, plain": ExecutionMode(dtype)} if dtype == "float32" else {}
    modes["PyTorch, fused Adam"] = ExecutionMode(dtype, fused_adam=True)
    if compiled:
        torch.compiler.reset()  # Otherwise a second size compiles with dynamic shapes.
        modes["PyTorch, also compiled"] = ExecutionMode(dtype, fused_adam=True, compiled=True)
    return {"spot_jax": implementations[0]} | {
        name: Workload(partial(torch_baseline.run_and_synchronize, implementations[1](mode)))
        for name, mode in modes.items()
    }


STAGES = {
    "iteration": build_iteration_stage,
    "reward": build_reward_stage,
    "classifier": build_classifier_stage,
    "ppo": build_ppo_stage,
}
