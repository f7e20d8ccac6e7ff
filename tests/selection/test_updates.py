from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import entropy

from spot_jax.selection.network import SelectorPolicy
from spot_jax.selection.updates import (
    Ppo,
    Reinforce,
    Rollouts,
    Trpo,
    compute_clipped_objective,
    log_prob,
)

KEY = jax.random.key(0)


def test_clipped_objective_matches_worked_values():
    ratio = np.array([1.5, 1.5, 0.5, 0.5, 1.1])
    advantages = np.array([2.0, -2.0, 2.0, -2.0, 2.0])
    objective = compute_clipped_objective(ratio, advantages, 0.15)
    np.testing.assert_allclose(objective, [2.3, -3.0, 1.0, -1.7, 2.2], rtol=1e-6)
    gradient = jax.grad(lambda r: compute_clipped_objective(r, advantages, 0.15).sum())(ratio)
    np.testing.assert_allclose(gradient, [0, -2, 2, 0, 2])


def apply_tabular_policy(params):
    return params["log_odds"], params["value"]


def create_three_action_problem():
    keep = jnp.array([[[True, True, False]]])
    initial_params = {"log_odds": jnp.zeros((1, 3)), "value": jnp.zeros(1)}
    advantages = jnp.array([[[1.0, -1.0, 1.0]]])
    return initial_params, Rollouts(
        keep, log_prob(initial_params["log_odds"], keep), advantages, jnp.array([[0.7]])
    )


def apply_update(update, policy, initial_params, rollouts):
    return update(policy, initial_params, update.optimizer().init(initial_params), rollouts)


@pytest.mark.parametrize("clip", [0.15, 0.3])
def test_ppo_follows_advantage_up_to_clip_and_fits_value(clip):
    params, _, _ = apply_update(
        Ppo(learning_rate=1e-3, clip=clip, epochs=3000),
        apply_tabular_policy,
        *create_three_action_problem(),
    )
    expected = 0.5 + np.array([1, -1, -1]) * clip / 2
    np.testing.assert_allclose(jax.nn.sigmoid(params["log_odds"][0]), expected, atol=5e-3)
    assert params["value"][0] == pytest.approx(0.7, abs=0.01)


def test_reinforce_takes_one_score_function_step():
    params, _, metrics = apply_update(
        Reinforce(learning_rate=0.1), apply_tabular_policy, *create_three_action_problem()
    )
    np.testing.assert_allclose(params["log_odds"][0], [0.1, -0.1, -0.1], atol=1e-5)
    # Each action's gradient is A (a - p) / 3, and the value's is its error.
    assert metrics["gradient_norm"] == pytest.approx(np.sqrt(3 / 36 + 0.49), rel=1e-5)


@pytest.mark.parametrize("max_kl", [0.001, 0.02, 0.5])
@pytest.mark.parametrize("seed", range(2))
def test_trpo_improves_objective_with_kl_near_bound(seed, max_kl):
    rng = np.random.default_rng(seed)
    tokens = rng.standard_normal((4, 30, 5), np.float32)
    initial_params = {
        "hidden": rng.standard_normal((5, 6)),
        "head": rng.standard_normal(6),
        "value": np.zeros(4),
    }

    def apply_policy(params):
        return jnp.tanh(tokens @ params["hidden"]) @ params["head"], params["value"]

    old_log_odds, keep = apply_policy(initial_params)[0], rng.random((2, 4, 30)) < 0.5
    advantages = np.where(keep, 1, -1) * tokens[None, ..., 0]
    rollouts = Rollouts(keep, log_prob(old_log_odds, keep), advantages, np.ones((2, 4)))
    new_outputs = apply_policy(
        jax.jit(apply_update, static_argnums=1)(
            Trpo(learning_rate=0.1, max_kl=max_kl), apply_policy, initial_params, rollouts
        )[0]
    )
    old_probs, new_probs = (
        jax.nn.sigmoid(jnp.stack([log_odds, -log_odds]))
        for log_odds in (old_log_odds, new_outputs[0])
    )
    assert max_kl / 10 < entropy(old_probs, new_probs).mean() <= max_kl * 1.001
    assert (rollouts.ratio(new_outputs[0]) * advantages).mean() > advantages.mean()
    assert (new_outputs[1] > 0).all()


@pytest.mark.slow
def test_class_blocks_do_not_change_outputs_or_trpo_step(monkeypatch):
    rng = np.random.default_rng(0)
    network = SelectorPolicy("transformer", 1, 2, 8, sequence=4, positions=False, prior=1.0)
    tokens, keep = rng.standard_normal((6, 8, 3), np.float32), rng.random((2, 6, 8)) < 0.5
    initial_params = jax.tree.map(
        lambda x: rng.normal(0, 0.3, x.shape), network.init(KEY, tokens)["params"]
    )

    def run_trpo_step(initial_params):
        def apply_policy(params):
            return network.apply_in_blocks(params, tokens)

        advantages = np.where(keep, 1, -1) * tokens[None, ..., 1]
        rollouts = Rollouts(
            keep, log_prob(apply_policy(initial_params)[0], keep), advantages, np.ones((2, 6))
        )
        updated_params = apply_update(
            Trpo(learning_rate=0.1, max_kl=0.01), apply_policy, initial_params, rollouts
        )[0]
        return apply_policy(initial_params)[0], apply_policy(updated_params)[0]

    unblocked = jax.jit(partial(run_trpo_step))(initial_params)
    monkeypatch.setattr("spot_jax.selection.network._MAX_BLOCK_FLOATS", 2 * 8 * 8)
    np.testing.assert_allclose(
        jax.jit(partial(run_trpo_step))(initial_params), unblocked, atol=0.01
    )
    assert np.abs(unblocked[1] - unblocked[0]).max() > 0.1


@pytest.mark.parametrize(
    "update",
    [
        Ppo(learning_rate=0.1, clip=0.1, epochs=3),
        Reinforce(learning_rate=0.1),
        Trpo(learning_rate=0.1, max_kl=0.01),
    ],
)
@pytest.mark.parametrize("weight", [None, np.arange(6.0)[:, None] / 45])
def test_blockwise_gradient_matches_full_gradient(update, weight):
    rng = np.random.default_rng(0)
    initial_params = {"log_odds": jnp.array(rng.standard_normal((6, 3))), "value": jnp.zeros(6)}
    keep, advantages = rng.random((2, 6, 3)) < 0.5, rng.standard_normal((2, 6, 3))
    rollouts = Rollouts(
        keep, log_prob(initial_params["log_odds"], keep), advantages, rng.random((2, 6)), weight
    )

    def apply_policy(params, classes=...):
        return params["log_odds"][classes], params["value"][classes]

    step = jax.jit(apply_update, static_argnums=1)
    unblocked, blockwise = (
        step(update, apply_policy, initial_params, rollouts.replace(block=block_size))
        for block_size in (None, 2)
    )
    chex.assert_trees_all_close(blockwise, unblocked, atol=1e-5)
