"""SPOT's selector: a policy that keeps or drops each candidate, trained on the episodes' reward."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from spot_jax.classifiers.training import FitRequest, fit_classifiers
from spot_jax.core.keys import create_host_rng
from spot_jax.core.mapping import map_nested, map_row_blocks, map_runs
from spot_jax.core.stages import Scope, train_loops
from spot_jax.core.types import Array, ClassMeans, Key, Params, Pool, PooledTask
from spot_jax.selection.base import PriorityRequest, Selector, TrainingData
from spot_jax.selection.herding import complete_ranks, herd_with_bonus
from spot_jax.selection.network import SelectorPolicy
from spot_jax.selection.plugin_network import PluginPolicy
from spot_jax.selection.rewards import Reward
from spot_jax.selection.sampling import standardize_log_odds
from spot_jax.selection.tokens import Tokens, compute_tokens
from spot_jax.selection.training import Trainer

_BLOCK_CLASSES = 10  # Classes per call of the policy, so that all class counts use one program.
_EPISODES_PER_VALIDATION_EPISODE = 3  # Such an episode gives no gradient, and chooses a checkpoint.
_UNLISTED_LOG_ODDS = -100.0  # Of a candidate that is not on the shortlist.


class PolicyInput(NamedTuple):
    """The shortlist's indices in the pool [C, k], if there is one, and the tokens [C, k, F].

    On a shortlist the first token is log(count / rank), which the policy starts from.
    """

    indices: np.ndarray | None
    tokens: Any


class Learned(Selector):
    """The policy sets each class's count, since it keeps the candidates of positive log-odds.

    Attributes:
      shortlist: the policy's input is the rule's top `shortlist` * count candidates, and it is
        initialised to the rule. With 0 its input is the full pool, it is initialised to
        Bernoulli(0.5), and so a selection is one sample.
    """

    sets_counts = True

    trainer: Trainer
    tokens: Tokens = struct.field(pytree_node=False)
    reward: type[Reward] = struct.field(pytree_node=False)
    shortlist: float = struct.field(pytree_node=False)

    @classmethod
    def train_batch(cls, requests: Sequence[tuple[Learned, TrainingData]]) -> list[Params]:
        """Builds each episode's tokens and reward, and runs the trainers' loops concurrently."""
        groups = ([(selector, data, x) for x in data.episodes] for selector, data in requests)
        episodes = map_nested(_prepare_episodes, groups)
        loop_requests = []
        for (selector, data), prepared in zip(requests, episodes, strict=True):
            count = len(prepared) - len(prepared) // _EPISODES_PER_VALIDATION_EPISODE
            loop = selector.trainer.loop(prepared[:count], prepared[count:])
            loop_requests.append(data.stages.request(Scope.RUN, f"{data.stage}/ppo", loop))
        policies = train_loops(loop_requests)
        return [
            {"policy": policy, "count": data.count}
            for policy, (_, data) in zip(policies, requests, strict=True)
        ]

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        """The policy's log-odds. Without a shortlist, logistic noise makes them one sample."""
        priorities = []
        for request, (indices, log_odds) in zip(requests, _apply_policies(requests), strict=True):
            if indices is None:
                noise = create_host_rng(request.key).logistic(size=log_odds.shape)
                priorities.append(log_odds + noise)
            else:
                priorities.append(np.full(request.pooled.pool.shape, _UNLISTED_LOG_ODDS))
                np.put_along_axis(priorities[-1], indices, log_odds, axis=1)
        return priorities


class Herded(Learned):
    """A policy without a shortlist, whose log-odds steer herding. Validation chooses the count.

    In many dimensions, the mean of an independent sample has an error as large as the shift that
    the policy intends. Herding cancels that error. It uses only differences within a class, so the
    tokens are centred in each class, which also makes the training classes harder to memorise.

    Attributes:
      depth: how many candidates of a class it ranks.
    """

    sets_counts = False

    depth: int = struct.field(pytree_node=False)

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        all_log_odds = [log_odds for _, log_odds in _apply_policies(requests)]
        orders = map_runs(
            partial(_herd_log_odds, x.pooled.pool, x.pooled.means, odds, count=x.selector.depth)
            for x, odds in zip(requests, all_log_odds, strict=True)
        )
        return [-complete_ranks(x, -odds) for x, odds in zip(orders, all_log_odds, strict=True)]


def build_inputs(requests: Sequence[tuple[Learned, PooledTask, int]]) -> list[PolicyInput]:
    """Each selector's input for a pool, of which the rule keeps the given count in each class."""
    all_tokens, inputs = compute_tokens([(x.tokens, pooled) for x, pooled, _ in requests]), []
    for (selector, pooled, count), tokens in zip(requests, all_tokens, strict=True):
        if isinstance(selector, Herded):
            tokens = np.asarray(tokens) - np.asarray(tokens).mean(axis=1, keepdims=True)
        if not selector.shortlist:
            inputs.append(PolicyInput(None, tokens))
            continue
        assert pooled.ranks
        indices = np.argsort(pooled.ranks.rule, axis=1)[:, : math.ceil(selector.shortlist * count)]
        log_rank = np.log(count / (np.arange(indices.shape[1]) + 0.5), dtype=np.float32)
        tokens = np.take_along_axis(np.asarray(tokens), indices[..., None], axis=1)
        inputs.append(PolicyInput(indices, np.insert(tokens, 0, log_rank[None], axis=2)))
    return inputs


def bind_policy(policy: SelectorPolicy | PluginPolicy, params: Params) -> partial[jax.Array]:
    """A call that takes tokens [C, K, F] as its last argument, and gives log-odds [C, K]."""
    return partial(_compute_log_odds, params, policy=policy)


def _apply_policies(
    requests: Sequence[PriorityRequest],
) -> list[tuple[np.ndarray | None, np.ndarray]]:
    """Each request's shortlist, if it has one, and the log-odds of the policy's input."""
    inputs = build_inputs([(x.selector, x.pooled, int(x.params["count"])) for x in requests])
    calls = (
        (bind_policy(x.selector.trainer.policy, x.params["policy"]), np.asarray(tokens))
        for x, (_, tokens) in zip(requests, inputs, strict=True)
    )
    outputs = map_row_blocks(calls, _BLOCK_CLASSES)
    return [(x.indices, log_odds) for x, log_odds in zip(inputs, outputs, strict=True)]


def _herd_log_odds(pool: Pool, means: ClassMeans, log_odds: Array, *, count: int) -> jax.Array:
    return herd_with_bonus(pool, means, standardize_log_odds(log_odds), min(count, pool.shape[1]))


def _compute_log_odds(
    params: Params, tokens: Array, *, policy: SelectorPolicy | PluginPolicy
) -> jax.Array:
    return policy.apply_in_blocks(params, tokens)[0]


def _prepare_episodes(
    requests: Sequence[tuple[Learned, TrainingData, PooledTask]],
) -> list[tuple[Any, Reward]]:
    """Each episode's tokens and reward, both restricted to the shortlist."""
    inputs = build_inputs([(selector, episode, data.count) for selector, data, episode in requests])
    full_pool_fits = map_nested(
        fit_classifiers,
        (
            [FitRequest(data.classifier.rewarded(), data.stages, episode)]
            if x.reward.starts_warm
            else []
            for x, data, episode in requests
        ),
    )
    rewards, calls = [], []
    for (x, data, episode), fits, (indices, _) in zip(
        requests, full_pool_fits, inputs, strict=True
    ):
        reward = x.reward(
            data.classifier.rewarded(), episode.task, episode.pool, episode.held_out, {}
        )
        key = data.stages.key(f"reward/{episode.name}")
        rewards.append(reward)
        calls.append(partial(_prepare_reward, reward, key, fits[0] if fits else None, indices))
    return [
        (tokens, reward.replace(start=start, pool=pool or reward.pool))
        for (_, tokens), reward, (start, pool) in zip(
            inputs, rewards, map_runs(calls, keep_on_device=True), strict=True
        )
    ]


def _prepare_reward(
    reward: Reward, key: Key, fit: Params | None, indices: Array | None
) -> tuple[Params, Pool | None]:
    """The reward's `start`, and its shortlisted pool if it has one."""
    pool = reward.pool if indices is None else reward.pool.take(indices)
    start = reward.replace(start=reward.prepare(key, fit)).bind_pool(pool).start
    return start, None if indices is None else pool
