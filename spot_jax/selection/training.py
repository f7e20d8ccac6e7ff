"""The policy's training: draw selections, reward them, and update the policy (SPOT, section 3.3).

Every device holds all the episodes and the same weights. In a step, each one runs the network on
its shard of the classes and scores its shard of the rollouts. The gradients are summed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.tree_util import Partial

from spot_jax.core import collectives
from spot_jax.core.keys import to_philox_key
from spot_jax.core.loops import LazyStack
from spot_jax.core.types import Array, Key, Loop, Metrics, Params
from spot_jax.selection import advantages
from spot_jax.selection.advantages import Advantage, Rollout
from spot_jax.selection.network import SelectorPolicy
from spot_jax.selection.plugin_network import PluginPolicy
from spot_jax.selection.rewards import Reward
from spot_jax.selection.sampling import keep_likely_candidates, sample_rollout
from spot_jax.selection.updates import Rollouts, Update, log_prob

# Without `patience`. An overfitted policy's validation reward is a random walk, whose maximum over
# hundreds of steps would beat the early weights by chance.
_VALIDATION_PATIENCE = 20


class TrainState(struct.PyTreeNode):
    """`best_params` have the best validation reward, or else the best smoothed reward."""

    params: Params
    opt_state: Any
    step: jax.Array
    smoothed_reward: jax.Array
    best_params: Params
    best_reward: jax.Array
    best_step: jax.Array


class Trainer(struct.PyTreeNode):
    """How a policy learns. The numbers are the `selector.*` settings of the same names.

    Attributes:
      episodes, rollouts: a step samples `rollouts` selections from each of `episodes` episodes.
      smoothing: α of the reward's moving average.
      patience: early stopping, after this many steps without new `best_params`.
      decode: maps log-odds and the budget to the weights that a validation episode rewards.
    """

    policy: SelectorPolicy | PluginPolicy = struct.field(pytree_node=False)
    advantage: Advantage = struct.field(pytree_node=False)
    update: Update
    episodes: int = struct.field(pytree_node=False)
    rollouts: int = struct.field(pytree_node=False)
    budget: int | None = struct.field(pytree_node=False)
    smoothing: float
    steps: int
    patience: int | None
    decode: Callable[[jax.Array, int | None], jax.Array] = struct.field(
        pytree_node=False, default=keep_likely_candidates
    )

    def loop(
        self,
        episodes: Sequence[tuple[Array, Reward]],
        validation: Sequence[tuple[Array, Reward]] = (),
    ) -> Loop:
        """Training on episodes of one shape, each with its tokens [C, K, F] and its reward.

        Args:
          validation: episodes that give no gradient. The result is the weights that score best on
            them, and training stops early. Without any it is the last weights, unless `patience`
            is set.
        """
        # Several rollouts of an episode share one pass of the policy.
        repeats, remainder = divmod(self.episodes, len(episodes))
        trainer = self
        if not remainder:
            trainer = self.replace(episodes=len(episodes), rollouts=repeats * self.rollouts)
        patience = _VALIDATION_PATIENCE if validation and self.patience is None else self.patience
        return Loop(
            init=Partial(Trainer.init, self, np.zeros((1, *episodes[0][0].shape[1:]), np.float32)),
            step=Partial(
                Trainer.step, trainer, *_stack_episodes(episodes), _stack_episodes(validation)
            ),
            result=Partial(_get_last_params if patience is None else _get_best_params),
            num_steps=self.steps,
            converged=None if patience is None else Partial(_has_converged, patience),
            collective=True,
        )

    def init(self, tokens: Array, key: Key) -> TrainState:
        params = dict(self.policy.init(to_philox_key(key), tokens)["params"])
        step, reward = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        opt_state = self.update.optimizer().init(params)
        return TrainState(params, opt_state, step, reward, params, reward, step)

    def step(
        self,
        tokens: jax.Array,
        rewards: Reward,
        validation: tuple[Any, ...],
        state: TrainState,
        key: Key,
    ) -> tuple[TrainState, Metrics]:
        """With the tokens [B, C, K, F] and the rewards of B episodes, in round-robin order."""
        num_classes, count = tokens.shape[1], self.episodes * tokens.shape[1]
        episode_indices = (state.step * self.episodes + jnp.arange(self.episodes)) % len(tokens)
        shard_indices, shard_weights = collectives.get_shard_indices(count)
        shard_tokens = tokens[
            episode_indices[shard_indices // num_classes], shard_indices % num_classes
        ]

        def apply_policy(params: Params, classes: Any = ...) -> tuple[jax.Array, jax.Array]:
            return self.policy.apply_in_blocks(params, shard_tokens[classes])

        # Each device runs the policy on its shard of the classes, and all-gathers the log-odds.
        outputs = apply_policy(state.params)
        log_odds, values = (
            x.reshape(self.episodes, num_classes, -1)
            for x in collectives.all_gather(outputs, count)
        )

        def compute_rollout(index: jax.Array) -> Rollout:
            slot = index % self.episodes
            reward = _get_episode(rewards, episode_indices[slot])
            rollout_key = jax.random.fold_in(key, index)
            return sample_rollout(
                rollout_key, reward, log_odds[slot], values[slot].mean(), self.budget
            )

        # Sample the actions and retrain the classifier on them, which gives Q. Smooth it (Eq. 6).
        sampled = collectives.map_sharded(compute_rollout, self.rollouts * self.episodes)
        returns = smooth_reward(
            state.smoothed_reward, sampled.reward, self.smoothing, state.step == 0
        )
        # The advantage of each action on this device's classes.
        keep, shard_advantages, shard_returns = (
            x.reshape(self.rollouts, count, -1)[:, shard_indices]
            for x in (
                sampled.keep,
                jax.vmap(self.advantage)(sampled._replace(reward=returns)),
                returns.repeat(num_classes),
            )
        )
        targets = None if self.advantage is advantages.gradient else shard_returns[..., 0]
        weight = shard_weights[:, None] / (count * keep.shape[-1])
        block_size = self.policy.get_block_size(*shard_tokens.shape[:2])
        rollouts = Rollouts(
            keep, log_prob(outputs[0], keep), shard_advantages, targets, weight, block_size
        )
        # PPO's epochs (Eqs. 5 and 7), or another algorithm's step.
        params, opt_state, metrics = self.update(
            apply_policy, state.params, state.opt_state, rollouts
        )
        metrics |= {"reward": sampled.reward.mean(), "kept_share": sampled.keep.mean()}
        if self.patience is not None or targets is not None:
            metrics["smoothed_reward"] = returns.mean()
        updated = state.replace(
            params=params, opt_state=opt_state, step=state.step + 1, smoothed_reward=returns.mean()
        )
        if not validation:  # The former weights sampled the rollouts.
            return _record_if_best(updated, state.params, returns.mean()), metrics
        metrics["validation_reward"] = self._validate(params, *validation)
        return _record_if_best(updated, params, metrics["validation_reward"]), metrics

    def _validate(self, params: Params, tokens: jax.Array, rewards: Reward) -> jax.Array:
        def validate_episode(index: jax.Array) -> jax.Array:
            log_odds = self.policy.apply_in_blocks(params, tokens[index])[0]
            return _get_episode(rewards, index).validate(self.decode(log_odds, self.budget))

        return collectives.map_sharded(validate_episode, len(tokens)).mean()


def smooth_reward(previous: Array, reward: Array, alpha: float, is_first: Array) -> jax.Array:
    """The reward's moving average, which starts at the first reward (SPOT, Eq. 6)."""
    return jnp.where(is_first, reward, alpha * previous + (1 - alpha) * reward)


def _get_episode(rewards: Reward, index: jax.Array) -> Reward:
    return jax.tree.map(lambda x: x[index if len(x) > 1 else 0], rewards)


def _stack_episodes(episodes: Sequence[tuple[Array, Reward]]) -> tuple[LazyStack, ...]:
    return tuple(LazyStack(list(parts)) for parts in zip(*episodes, strict=True))


def _has_converged(patience: int, state: TrainState) -> jax.Array:
    return state.step - state.best_step >= patience


def _get_best_params(state: TrainState) -> Params:
    return state.best_params


def _get_last_params(state: TrainState) -> Params:
    return state.params


def _record_if_best(state: TrainState, params: Params, reward: jax.Array) -> TrainState:
    is_best = (reward > state.best_reward) | (state.step == 1)
    recorded = state.replace(best_params=params, best_reward=reward, best_step=state.step)
    return optax.tree.where(is_best, recorded, state)
