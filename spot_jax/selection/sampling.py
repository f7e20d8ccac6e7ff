"""Samples a selection from a policy's log-odds, and rewards it."""

import jax
import jax.numpy as jnp

from spot_jax.core.keys import to_philox_key
from spot_jax.core.types import Array, Key
from spot_jax.selection.advantages import Rollout
from spot_jax.selection.rewards import Reward


def sample_rollout(
    key: Key, reward: Reward, log_odds: Array, value: Array | float = 0.0, budget: int | None = None
) -> Rollout:
    """Keeps each candidate with the probability σ(`log_odds`) [C, K], and rewards the selection.

    Args:
      value: the value head's estimate of the reward.
      budget: the maximum number of a class's kept candidates that the reward gets.
    """
    action_key, reward_key = jax.random.split(key)
    priority = sample_priority(action_key, log_odds)
    weight = keep_likely_candidates(priority, budget)
    if reward.differentiable and reward.classifier.differentiable:
        reward_value, gradient = jax.value_and_grad(reward.__call__, argnums=1)(reward_key, weight)
    else:
        reward_value, gradient = reward(reward_key, weight), jnp.zeros_like(weight)
    probs = jax.nn.sigmoid(log_odds)
    return Rollout(priority > 0, probs, gradient, reward_value, jnp.asarray(value))


def sample_priority(key: Key, log_odds: Array) -> jax.Array:
    """`log_odds` plus logistic noise, which is positive with the probability σ(`log_odds`)."""
    return jax.random.logistic(to_philox_key(key), log_odds.shape) + log_odds


def keep_likely_candidates(log_odds: jax.Array, budget: int | None) -> jax.Array:
    """Weights [C, K] of the candidates with a probability above a half."""
    return compute_keep_mask(log_odds, budget).astype(jnp.float32)


def keep_fixed_sample(log_odds: jax.Array, budget: int | None) -> jax.Array:
    """Weights [C, K] of one sample, whose random numbers are the same in every call."""
    return keep_likely_candidates(sample_priority(jax.random.key(0), log_odds), budget)


def standardize_log_odds(log_odds: Array) -> jax.Array:
    """Centres `log_odds` [C, K] in each class, and scales them all to a deviation of 1."""
    centred = log_odds - jnp.mean(log_odds, axis=1, keepdims=True)
    return centred / (centred.std() + 1e-6)


def compute_soft_weights(log_odds: jax.Array, budget: int | None) -> jax.Array:
    """Soft weights [C, K]. Like herding, they ignore the scale of `log_odds` and draw no sample."""
    return jax.nn.sigmoid(2 * standardize_log_odds(log_odds))


def compute_keep_mask(priority: jax.Array, budget: int | None) -> jax.Array:
    """The candidates [C, K] of positive priority: at least one a class, and at most `budget`."""
    keep = (priority > 0) | (priority == priority.max(axis=1, keepdims=True))
    if budget is None or budget >= priority.shape[1]:
        return keep
    return keep & (priority >= jax.lax.top_k(priority, budget)[0][:, -1:])
