"""Three ways to improve a policy of independent keep/drop actions: PPO, REINFORCE and TRPO."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax

from spot_jax.core.collectives import all_reduce_sum
from spot_jax.core.types import Array, Metrics, Params
from spot_jax.errors import SpotError

# params -> (log-odds of keeping [C, K], values [C]). For rollouts with a `block`, it may also be
# given the indices of a subset of the classes.
Policy = Callable[..., tuple[jax.Array, jax.Array]]
# (log-odds, values, the rollouts of their classes) -> terms that are sums over the classes.
Terms = Callable[[jax.Array, jax.Array, "Rollouts"], Metrics]
# The new params, the optimizer's new state, and metrics.
UpdateResult = tuple[Params, Any, Metrics]

_CG_ITERATIONS, _DAMPING, _MAX_BACKTRACKS = 10, 0.01, 10


class Rollouts(struct.PyTreeNode):
    """R selections among one device's classes: `keep`, `log_prob` and `advantages` [R, C, K].

    Attributes:
      returns: [R, C], the value head's targets, or None if it is not used.
      weight: of each action [C, K], or any shape that broadcasts to that. The weights of all the
        devices sum to 1. With None they are equal, on one device.
      block: a divisor of C. A CPU computes the gradient of `block` classes at a time, while their
        activations are still in its cache.
    """

    keep: jax.Array
    log_prob: jax.Array
    advantages: jax.Array
    returns: jax.Array | None = None
    weight: jax.Array | None = None
    block: int | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def create(
        cls, log_odds: Array, keep: Array, advantages: Array, returns: Array | None = None
    ) -> Rollouts:
        """From the `log_odds` [C, K] that sampled `keep`. It may be one selection [C, K]."""
        keep, advantages = (jnp.reshape(x, (-1, *log_odds.shape)) for x in (keep, advantages))
        if returns is not None:  # One for each selection.
            returns = jnp.broadcast_to(jnp.reshape(returns, (-1, 1)), keep.shape[:2])
        return cls(keep, log_prob(log_odds, keep), advantages, returns)

    def of(self, classes: jax.Array) -> Rollouts:
        """The rollouts restricted to `classes`, with each action's weight unchanged."""
        shape = self.keep.shape[1:]
        weight = 1 / math.prod(shape) if self.weight is None else self.weight
        subset = jax.tree.map(lambda x: jnp.asarray(x)[:, classes], self.replace(weight=None))
        return subset.replace(weight=jnp.broadcast_to(weight, shape)[classes])

    def ratio(self, log_odds: Array) -> jax.Array:
        """Each action's probability under `log_odds`, divided by its sampling probability."""
        return jnp.exp(log_prob(log_odds, self.keep) - self.log_prob)

    def mean(self, values: Array) -> jax.Array:
        """This device's part of the mean over all actions, of values [R or 1, C, K or 1]."""
        values = jnp.broadcast_to(values, self.keep.shape).mean(axis=0)
        return values.mean() if self.weight is None else (self.weight * values).sum()

    def value_loss(self, values: jax.Array) -> Metrics:
        if self.returns is None:
            return {}
        return {"value_loss": self.mean(optax.l2_loss(values[None] - self.returns)[..., None])}


def log_prob(log_odds: Array, keep: Array) -> jax.Array:
    """Log-probability of each action [R, C, K] under the two-way softmax with log_odds [C, K]."""
    return jax.nn.log_sigmoid(jnp.where(keep, log_odds[None], -log_odds[None]))


def compute_entropy(log_odds: Array) -> jax.Array:
    """Each action's entropy, in nats."""
    return jax.nn.softplus(log_odds) - jax.nn.sigmoid(log_odds) * log_odds


def compute_kl_divergence(old: jax.Array, new: jax.Array) -> jax.Array:
    """KL(old ‖ new) per action, from log-odds."""
    probs = jax.nn.sigmoid(old)
    return probs * (old - new) + jax.nn.softplus(new) - jax.nn.softplus(old)


def compute_clipped_objective(ratio: Array, advantages: Array, clip: float) -> jax.Array:
    """min(r A, clip(r, 1 - ε, 1 + ε) A) for each action (SPOT, Eq. 5)."""
    chex.assert_equal_shape([ratio, advantages])
    return jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)


class Update(struct.PyTreeNode):
    """An algorithm, whose fields are `selector.*` settings.

    A subclass defines `compute_losses`, or else replaces `__call__`.

    Attributes:
      entropy_weight: of the actions' mean entropy, which is added to the objective.
    """

    learning_rate: float = struct.field(default=1e-3, kw_only=True)
    entropy_weight: float = struct.field(default=0.0, kw_only=True)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)

    def compute_losses(self, log_odds: jax.Array, values: jax.Array, rollouts: Rollouts) -> Metrics:
        """Scalars from `rollouts.mean`. Those whose names end in "loss" are minimised."""
        raise SpotError(f"The algorithm {type(self).__name__} must define compute_losses.")

    def __call__(
        self, policy: Policy, params: Params, opt_state: Any, rollouts: Rollouts
    ) -> UpdateResult:
        """One gradient step on `compute_losses`, and on the value loss if there are returns."""

        def compute_terms(log_odds: jax.Array, values: jax.Array, subset: Rollouts) -> Metrics:
            return subset.value_loss(values) | self.compute_losses(log_odds, values, subset)

        return self._take_gradient_step(compute_terms, policy, params, opt_state, rollouts)

    def _take_gradient_step(
        self,
        compute_terms: Terms,
        policy: Policy,
        params: Params,
        opt_state: Any,
        rollouts: Rollouts,
    ) -> UpdateResult:
        """One descent step on the sum, over all devices, of the terms whose names end in "loss"."""

        @partial(jax.grad, has_aux=True)
        def compute_gradient(
            params: Params, subset: Rollouts, *classes: Array
        ) -> tuple[Any, Metrics]:
            log_odds, values = policy(params, *classes)
            metrics = compute_terms(log_odds, values, subset)
            entropy = subset.mean(compute_entropy(log_odds)[None])
            loss = sum((x for name, x in metrics.items() if name.endswith("loss")), 0.0)
            return loss - self.entropy_weight * entropy, metrics | {"entropy": entropy}

        def add_block(gradient: Params, classes: jax.Array) -> tuple[Params, Metrics]:
            block_gradient, metrics = compute_gradient(params, rollouts.of(classes), classes)
            return optax.tree.add(gradient, block_gradient), metrics

        def accumulate_blocks() -> tuple[Params, Metrics]:
            blocks = jnp.arange(rollouts.keep.shape[1]).reshape(-1, rollouts.block)
            gradient, metrics = lax.scan(add_block, optax.tree.zeros_like(params), blocks)
            return gradient, jax.tree.map(jnp.sum, metrics)

        compute_full_gradient = partial(compute_gradient, params, rollouts)
        is_single_block = rollouts.block in (None, rollouts.keep.shape[1])
        gradient, metrics = all_reduce_sum(
            compute_full_gradient()
            if is_single_block
            else lax.platform_dependent(cpu=accumulate_blocks, default=compute_full_gradient)
        )
        updates, opt_state = self.optimizer().update(gradient, opt_state)
        metrics["gradient_norm"] = optax.tree.norm(gradient)
        return optax.apply_updates(params, updates), opt_state, metrics


class Reinforce(Update):
    """Williams (1992): one step along the advantage times the log-probability's gradient."""

    def compute_losses(self, log_odds: jax.Array, values: jax.Array, rollouts: Rollouts) -> Metrics:
        objective = rollouts.advantages * log_prob(log_odds, rollouts.keep)
        return {"policy_loss": -rollouts.mean(objective)}


class Ppo(Update):
    """Schulman et al. (2017): `epochs` steps on the objective that is clipped at ε = `clip`."""

    clip: float = struct.field(default=0.15, kw_only=True)
    epochs: int = struct.field(pytree_node=False, default=2, kw_only=True)

    def compute_losses(self, log_odds: jax.Array, values: jax.Array, rollouts: Rollouts) -> Metrics:
        ratio = rollouts.ratio(log_odds)
        objective = compute_clipped_objective(ratio, rollouts.advantages, self.clip)
        return {
            "policy_loss": -rollouts.mean(objective),
            "clipped_share": rollouts.mean(jnp.abs(ratio - 1) > self.clip),
        }

    def __call__(
        self, policy: Policy, params: Params, opt_state: Any, rollouts: Rollouts
    ) -> UpdateResult:
        def run_epoch(state: tuple[Params, Any], _: None) -> tuple[tuple[Params, Any], Metrics]:
            params, opt_state, metrics = Update.__call__(self, policy, *state, rollouts)
            return (params, opt_state), metrics

        (params, opt_state), metrics = lax.scan(run_epoch, (params, opt_state), length=self.epochs)
        return params, opt_state, jax.tree.map(jnp.mean, metrics)


class Trpo(Update):
    """Schulman et al. (2015): a natural gradient step whose mean KL is at most `max_kl`.

    Adam fits only the value head, since a step on the shared layers would violate the KL bound.
    """

    max_kl: float = struct.field(default=0.01, kw_only=True)

    def __call__(
        self, policy: Policy, params: Params, opt_state: Any, rollouts: Rollouts
    ) -> UpdateResult:
        def apply_value_head(trainable: Params, *classes: Array) -> tuple[jax.Array, jax.Array]:
            return policy(params | {"value": trainable["value"]}, *classes)

        def compute_surrogate(log_odds: jax.Array) -> jax.Array:
            bonus = self.entropy_weight * compute_entropy(log_odds)[None]
            return rollouts.mean(rollouts.ratio(log_odds) * rollouts.advantages + bonus)

        params, opt_state, metrics = self._take_gradient_step(
            lambda _, values, subset: subset.value_loss(values),
            apply_value_head,
            params,
            opt_state,
            rollouts,
        )
        old_log_odds, jvp = jax.linearize(lambda params: policy(params)[0], params)
        vjp = jax.linear_transpose(jvp, params)
        weight = 1 / old_log_odds.size if rollouts.weight is None else rollouts.weight
        curvature = weight * jax.nn.sigmoid(old_log_odds) * jax.nn.sigmoid(-old_log_odds)

        def multiply_fisher(vector: Params) -> Params:
            return optax.tree.add_scale(
                all_reduce_sum(vjp(curvature * jvp(vector))[0]), _DAMPING, vector
            )

        def compute_mean_kl(new_log_odds: jax.Array) -> jax.Array:
            return all_reduce_sum(
                rollouts.mean(compute_kl_divergence(old_log_odds, new_log_odds)[None])
            )

        (gradient,) = all_reduce_sum(vjp(jax.grad(compute_surrogate)(old_log_odds)))
        direction, _ = jax.scipy.sparse.linalg.cg(multiply_fisher, gradient, maxiter=_CG_ITERATIONS)
        max_step_size = jnp.sqrt(2 * self.max_kl / (optax.tree.vdot(direction, gradient) + 1e-20))

        def apply_step(halvings: jax.Array) -> Params:
            step_size = jnp.where(halvings < _MAX_BACKTRACKS, max_step_size * 0.5**halvings, 0)
            return optax.tree.add_scale(params, step_size, direction)

        def should_backtrack(halvings: jax.Array) -> jax.Array:
            new_log_odds = policy(apply_step(halvings))[0]
            is_within_bound = compute_mean_kl(new_log_odds) <= self.max_kl
            improvement = compute_surrogate(new_log_odds) - compute_surrogate(old_log_odds)
            is_accepted = is_within_bound & (all_reduce_sum(improvement) > 0)
            return ~is_accepted & (halvings < _MAX_BACKTRACKS)

        halvings = lax.while_loop(should_backtrack, lambda halvings: halvings + 1, jnp.int32(0))
        kl = compute_mean_kl(policy(apply_step(halvings))[0])
        return apply_step(halvings), opt_state, metrics | {"kl": kl, "halvings": halvings}


UPDATES: dict[str, type[Update]] = {"ppo": Ppo, "reinforce": Reinforce, "trpo": Trpo}
