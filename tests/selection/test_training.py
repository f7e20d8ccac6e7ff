"""What the policy's training learns, and which weights it keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from ml_collections import FrozenConfigDict
from noisy_episodes import create_noisy_episode, create_recipe
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

from spot_jax.config import resolve
from spot_jax.core.linear import normalize_rows
from spot_jax.core.stages import Stages
from spot_jax.core.types import ClassMeans, Pool
from spot_jax.model.upgrade import upgrade_format_2_settings
from spot_jax.selection import Ppo, Reinforce, Reward, Rollouts, Trpo
from spot_jax.selection.base import TrainingData
from spot_jax.selection.herding import herd_with_bonus
from spot_jax.selection.learned import Herded, Learned, build_inputs
from spot_jax.selection.sampling import standardize_log_odds


@pytest.mark.parametrize(("learning_rate", "learns"), [(1e-3, True), (0.0, False)])
def test_policy_without_prior_learns_to_drop_planted_defects(learning_rate, learns):
    recipe = create_recipe(selector__shortlist=0, selector__steps=60, selector__episodes=2)
    trainer = recipe.selector.trainer
    trainer = trainer.replace(update=trainer.update.replace(learning_rate=learning_rate))
    episodes = [create_noisy_episode(seed)[0] for seed in (0, 1, 3)]
    data = TrainingData(episodes, recipe.classifier, 8, Stages(0))
    params = recipe.selector.replace(trainer=trainer).train(data)["policy"]
    pooled, is_swapped = create_noisy_episode(2)
    tokens = build_inputs([(recipe.selector, pooled, 8)])[0].tokens
    log_odds = trainer.policy.apply_in_blocks(params, tokens)[0]
    auc = roc_auc_score(is_swapped.ravel(), -log_odds.ravel())
    priority = recipe.selector.priority({"policy": params, "count": 8}, jax.random.key(0), pooled)
    kept_defects = is_swapped[recipe.selector.select(priority, 8).keep].mean()
    assert (auc > 0.85) == (kept_defects < 0.1) == learns  # A third of the pool is defective.


def test_herding_follows_the_log_odds_and_cancels_the_sampling_error():
    """Only column 0 is rewarded, so the kept mean should stay near the pool's in the others."""
    x = np.random.default_rng(0).standard_normal((4, 256, 32), np.float32) + 1
    x /= np.linalg.norm(x.mean(axis=1), axis=1)[:, None, None]
    means = ClassMeans(None, normalize_rows(x.mean(axis=1) + 0.2 * np.eye(32, dtype="f4")[1]))
    bonus = standardize_log_odds(x[..., 0])
    herded, top = (
        np.take_along_axis(x, indices[..., None], 1).mean(axis=1) - x.mean(axis=1)
        for indices in (
            np.asarray(herd_with_bonus(Pool(x, np.arange(4)), means, bonus, 32)),
            np.argsort(-x[..., 0])[:, :32],
        )
    )
    assert (herded[:, 0] > 0.5 * top[:, 0]).all()
    assert np.linalg.norm(herded[:, 1:]) < 0.6 * np.linalg.norm(top[:, 1:])


def test_only_the_default_recipe_herds_unless_set():
    def is_herded(name, **changes):
        return isinstance(toy.make_recipe(name, selector__shortlist=0, **changes).selector, Herded)

    assert is_herded("default") and is_herded("paper", selector__herding=True)
    assert not (is_herded("paper") or is_herded("default", selector__herding=False))
    stored = resolve(toy.make_config(selector__shortlist=0)).to_dict()
    upgraded = FrozenConfigDict(upgrade_format_2_settings(stored))
    assert type(toy.build_recipe(upgraded, "float32").selector) is Learned


class KeptFractionReward(Reward):
    """Is highest where the kept fraction is the pool's first feature."""

    differentiable = True

    def __call__(self, key, weight):
        return -jnp.square(weight.mean() - self.pool.x[0, 0, 0])


def test_training_keeps_the_weights_that_validate_best():
    """Training drives the kept fraction from a half to 1, and validation prefers 0.7."""
    recipe = toy.make_recipe(
        selector__shortlist=0,
        selector__herding=False,
        selector__steps=60,
        selector__budget=400,
        selector__episodes=1,
    )
    trainer, tokens = recipe.selector.trainer, np.zeros((1, 400, 1), np.float32)
    trainer = trainer.replace(update=trainer.update.replace(learning_rate=0.005))
    training, validation = (
        [(tokens, KeptFractionReward(recipe.classifier, None, Pool(tokens + x, None), None, {}))]
        for x in (1.0, 0.7)
    )
    last, best = (
        jax.nn.sigmoid(trainer.policy.apply_in_blocks(toy.train_loop("", loop), tokens)[0]).mean()
        for loop in (trainer.loop(training), trainer.loop(training, validation))
    )
    assert last > 0.9 and best == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize(("patience", "expected_steps"), [(None, 21), (40, 41)])
def test_loop_converges_patience_steps_after_the_best_step(patience, expected_steps):
    recipe = toy.make_recipe(selector__shortlist=0, selector__episodes=1, selector__layers=1)
    trainer, tokens = recipe.selector.trainer, np.zeros((1, 4, 1), np.float32)
    trainer = trainer.replace(patience=patience)
    episodes = [(tokens, KeptFractionReward(recipe.classifier, None, Pool(tokens, None), None, {}))]
    loop, key = trainer.loop(episodes, episodes), jax.random.key(0)
    state = jax.jit(loop.init)(key)
    stops = [loop.converged(state.replace(step=n, best_step=1)) for n in range(60)]
    assert stops.index(True) == expected_steps


@pytest.mark.parametrize("algorithm", [Ppo, Reinforce, Trpo])
def test_entropy_bonus_moves_probabilities_towards_a_half(algorithm):
    params = {"log_odds": jnp.array([[2.0, -1.0, 0.5]]), "value": jnp.zeros(1)}
    rollouts = Rollouts.create(params["log_odds"], np.ones((1, 3), bool), np.zeros((1, 3)))

    @jax.jit
    def update_log_odds(update):
        state = params, update.optimizer().init(params)
        updated, _, metrics = update(lambda x: (x["log_odds"], x["value"]), *state, rollouts)
        return updated["log_odds"], metrics["entropy"]

    unchanged, initial_entropy = update_log_odds(algorithm())
    probs = jax.nn.sigmoid(params["log_odds"][0])
    assert initial_entropy == pytest.approx(entropy([probs, 1 - probs]).mean(), abs=1e-6)
    np.testing.assert_array_equal(unchanged, params["log_odds"])
    assert (abs(update_log_odds(algorithm(entropy_weight=0.1))[0]) < abs(unchanged)).all()
