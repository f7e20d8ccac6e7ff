"""Advantage estimators: functions from one rollout to an advantage for each action [C, K]."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rollout(NamedTuple):
    """One selection that the policy sampled, and its reward.

    Attributes:
      keep, probs: [C, K], the actions and the probabilities of keeping.
      gradient: [C, K], of the reward in each candidate's weight; zeros if the reward has none.
      reward: the reward's moving average (SPOT, Eq. 6).
      value: the value head's estimate of `reward`.
    """

    keep: jax.Array
    probs: jax.Array
    gradient: jax.Array
    reward: jax.Array
    value: jax.Array


Advantage = Callable[[Rollout], jax.Array]


def value(rollout: Rollout) -> jax.Array:
    """The paper's: Q - V, the same for every action."""
    return jnp.full(rollout.keep.shape, rollout.reward - rollout.value)


def gradient(rollout: Rollout) -> jax.Array:
    """(a - ½) g, scaled to unit RMS, for the action a and the reward's gradient g.

    One shared reward carries almost no information about each of thousands of actions. This assigns
    each its marginal effect, which gives the exact policy gradient if the reward is quadratic in a.
    """
    return normalize_advantages((rollout.keep - 0.5) * rollout.gradient)


def normalize_advantages(advantages: jax.Array) -> jax.Array:
    return advantages / jnp.sqrt(jnp.square(advantages).mean() + 1e-30)


ADVANTAGES: dict[str, Advantage] = {"gradient": gradient, "value": value}
