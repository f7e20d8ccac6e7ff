import itertools
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from noisy_episodes import create_noisy_episode, create_recipe
from scipy.stats import spearmanr
from single_task import (
    build_pooled_task,
    compare_scores,
    fit_classifier,
    fit_principal_space,
    project_task,
    rank_pool,
)
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity

from spot_jax.classifiers.training import ScoreRequest, compute_outcomes
from spot_jax.core.loops import LazyStack, _stack_trees, run_steps
from spot_jax.core.metrics import compute_class_weights, compute_harmonic_mean
from spot_jax.core.stages import Stages
from spot_jax.core.types import Pool, Rows
from spot_jax.generators.feedback import Feedback
from spot_jax.selection import advantages
from spot_jax.selection.base import Selector, TrainingData, keep_top_k, list_candidate_counts
from spot_jax.selection.baselines import Herding, Margin, Random, Rule
from spot_jax.selection.herding import complete_ranks, herd_candidates
from spot_jax.selection.network import SelectorPolicy, compute_sinusoids
from spot_jax.selection.rewards import (
    DifferentiableSeenReward,
    Reward,
    SeenReward,
    ZeroShotReward,
    compute_soft_scores,
)
from spot_jax.selection.sampling import compute_keep_mask
from spot_jax.selection.training import smooth_reward

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("alpha", "expected"), [(0.5, [4, 6, 4]), (0.75, [4, 5, 4.25]), (0, [4, 8, 2])]
)
def test_moving_average_matches_worked_values(alpha, expected):
    averages = [99.0]
    for step, reward in enumerate([4.0, 8.0, 2.0]):
        averages.append(float(smooth_reward(averages[-1], reward, alpha, step == 0)))
    assert averages[1:] == expected


def test_positional_encodings_match_worked_values():
    expected = [[0, 1, 0, 1], [np.sin(1), np.cos(1), np.sin(0.01), np.cos(0.01)]]
    np.testing.assert_allclose(compute_sinusoids(2, 4), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["transformer", "gru", "lstm"])
def test_candidate_affects_only_its_chunk_and_class(kind):
    rng = np.random.default_rng(0)
    network = SelectorPolicy(kind, 1, 2, 8, sequence=4, positions=False, prior=0.0)
    tokens = rng.standard_normal((2, 7, 3), np.float32)
    shapes, apply = jax.eval_shape(network.init, KEY, tokens), jax.jit(network.apply)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape), shapes)
    perturbed = tokens.copy()
    perturbed[0, 2] += 1
    is_changed = apply(params, tokens)[0] != apply(params, perturbed)[0]
    assert is_changed.tolist() == [[True] * 4 + [False] * 3, [False] * 7]


class CountSettingSelector(Selector):
    sets_counts = True


@pytest.mark.parametrize("seed", range(5))
def test_rollout_mask_matches_selection_and_leaves_no_class_empty(seed):
    rng = np.random.default_rng(seed)
    priority = np.float32(rng.standard_normal((3, 40)) + np.array([[-50], [0], [50]]))
    budget = int(rng.integers(1, 30))
    keep = CountSettingSelector().select(priority, budget).keep
    assert keep.sum(axis=1).tolist() == [1, min(budget, (priority[1] > 0).sum()), budget]
    np.testing.assert_array_equal(compute_keep_mask(priority, budget), keep)


def test_candidate_counts_start_at_budget_and_split_no_pair():
    assert list_candidate_counts(512, None) == (256, 128, 64)
    assert list_candidate_counts(300, None) == (150, 74, 36)
    assert list_candidate_counts(256, 30) == (30, 14, 6)
    assert list_candidate_counts(8, 30) == (4,)
    assert keep_top_k(np.array([[1, 3, 2]]), 2).tolist() == [[False, True, True]]


def test_random_selection_of_gaussian_pairs_preserves_pool_mean(recipe):
    pooled = create_noisy_episode(0)[0]
    task = pooled.task
    pool = recipe.generator.pool(
        recipe.generator.fit(KEY, task, None), KEY, task, pooled.pool.classes
    )
    selector = Random(recipe.generator.partners)
    keep = selector.select(selector.priority({}, KEY, pooled.replace(pool=pool)), 4).keep
    assert len({tuple(row) for row in keep}) > 1
    np.testing.assert_allclose(pool.x[keep].reshape(5, 4, -1).mean(1), pool.x.mean(1), atol=1e-4)


def test_herding_matches_greedy_mean_matching():
    x = np.random.default_rng(0).standard_normal((2, 12, toy.WIDTH), np.float32) + 5
    pooled = rank_pool(create_noisy_episode(0)[0].replace(pool=Pool(x, np.arange(20, 22))))
    priorities = Herding().priority({}, KEY, pooled)
    for rows, priority in zip(x, priorities, strict=True):
        kept = []
        while len(kept) < 12:
            distances = [np.linalg.norm(rows[[*kept, i]].mean(0) - rows.mean(0)) for i in range(12)]
            kept.append(min(set(range(12)) - set(kept), key=distances.__getitem__))
        assert np.argsort(-priority).tolist() == kept


def compute_herding_ranks(x, targets, outlier_scores, count):
    """The ranks [1, K] of one class. Each array has a leading axis of 1."""
    return complete_ranks(
        np.asarray(herd_candidates(x[0], targets, outlier_scores, count)), outlier_scores
    )


def test_herding_ranks_outliers_last():
    x = np.random.default_rng(0).standard_normal((1, 9, 3), np.float32)
    outlier_scores, target = np.float32([[0, 0.5, -1, 0.2, 0, 0, 0, 0, 0]]), x[:, 1]
    ranks = compute_herding_ranks(x, target, outlier_scores, 4)[0]
    is_inlier = outlier_scores[0] <= 0
    assert (ranks[3], ranks[1]) == (7, 8)
    inlier_ranks = compute_herding_ranks(x[:, is_inlier], target, outlier_scores[:, is_inlier], 4)[
        0
    ]
    assert ranks[is_inlier].tolist() == inlier_ranks.tolist()


def test_margin_is_class_cosine_minus_max_other_cosine():
    pooled = create_noisy_episode(0)[0]
    x, y = pooled.task.rows.unpadded()
    means = np.vstack([pooled.means.regressed, [x[y == c].mean(0) for c in range(20)]])
    cosines = cosine_similarity(pooled.pool.x[2], means)
    expected = cosines[:, 2] - np.delete(cosines, 2, axis=1).max(axis=1)
    np.testing.assert_allclose(Margin().priority({}, KEY, pooled)[2], expected, atol=1e-5)


def test_rule_ranks_candidates_of_other_classes_last():
    pooled, is_swapped = create_noisy_episode(0)
    assert roc_auc_score(is_swapped.ravel(), -Rule().priority({}, KEY, pooled).ravel()) > 0.9


def test_gradient_advantage_is_exact_for_quadratic_reward():
    rng = np.random.default_rng(0)
    linear, quadratic, log_odds = rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=3)
    actions = np.array(list(itertools.product([0.0, 1.0], repeat=3)))
    rewards = actions @ linear + np.einsum("ni,ij,nj->n", actions, quadratic, actions)
    gradients = linear + actions @ (quadratic + quadratic.T)

    def compute_action_probs(log_odds):
        probs = jax.nn.sigmoid(log_odds)[None]
        return jnp.where(actions > 0, probs, 1 - probs).prod(axis=1)

    exact = jax.grad(lambda x: compute_action_probs(x) @ rewards)(log_odds)
    probs = 1 / (1 + np.exp(-log_odds))
    advantage = advantages.gradient(advantages.Rollout(actions, probs, gradients, 0, 0))
    estimate = compute_action_probs(log_odds) @ (advantage * (actions - probs))
    np.testing.assert_allclose(estimate / estimate[0], exact / exact[0], rtol=1e-4)
    assert estimate[0] * exact[0] > 0


def test_soft_scores_converge_to_exact_scores_on_present_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 8, 600)
    scores = rng.standard_normal((600, 9)) + 2 * np.eye(9)[y] + (np.arange(9) < 5)
    seen = jnp.array(scores.T[:5])
    unseen = jnp.array(scores.T[5:])
    class_weights = compute_class_weights(y, np.ones(600), 9)
    zsl, h = compute_soft_scores(seen, unseen, y, class_weights, np.arange(4) < 3, 1e-4)
    outcomes = compare_scores(scores[:, :8], scores[:, 5:8], y)
    best_h = compute_harmonic_mean(
        *outcomes.compute_generalised_accuracies(np.linspace(-5, 5, 999))
    ).max()
    assert 100 * zsl == pytest.approx(outcomes.compute_zsl_accuracy(), abs=0.1)
    assert best_h - 1.5 < 100 * h <= best_h + 0.1


@pytest.fixture
def recipe():
    return create_recipe()


def prepare_reward(reward_class, classifier, pooled):
    reward = jax.jit(reward_class.create)(KEY, classifier, pooled)
    return partial(jax.jit(reward_class.__call__), reward)


def test_reward_gradient_matches_finite_difference(recipe):
    pooled, is_swapped = create_noisy_episode(0)
    reward = partial(prepare_reward(ZeroShotReward, recipe.classifier, pooled), KEY)
    weight = np.random.default_rng(0).uniform(0.5, 1, is_swapped.shape).astype(np.float32)
    direction = np.where(is_swapped, -1, 0).astype(np.float32)
    difference = (reward(weight + 0.02 * direction) - reward(weight - 0.02 * direction)) / 0.04
    slope, full_pool_slope = (
        (jax.grad(reward)(x) * direction).sum() for x in (weight, pooled.full_pool_weights)
    )
    assert difference > 0
    assert slope == pytest.approx(float(difference), rel=0.15)
    assert 0 < full_pool_slope < np.inf


def test_fast_reward_ranks_selections_like_full_retraining(recipe):
    (pooled, is_swapped) = create_noisy_episode(0)
    classifier = recipe.classifier
    rng = np.random.default_rng(0)
    reward = prepare_reward(ZeroShotReward, classifier, pooled)
    priorities = [
        rng.random(is_swapped.shape) + bias * is_swapped for bias in np.linspace(-0.4, 0.4, 20)
    ]
    weights = np.float32([keep_top_k(priority, 8) for priority in priorities])
    fast_rewards = [
        sum(reward(key, weight) for key in jax.random.split(KEY, 4)) for weight in weights
    ]
    fits = [fit_classifier(classifier, pooled.task, pooled.pool, weight) for weight in weights]
    requests = [ScoreRequest(classifier, fit, pooled.task, pooled.held_out) for fit in fits]
    retrained_accuracies = [
        outcomes.compute_zsl_accuracy() for outcomes in compute_outcomes(requests)
    ]
    assert spearmanr(fast_rewards, retrained_accuracies)[0] > 0.85


def create_seen_episode():
    """Half of each seen class's candidates are its own rows, and half are the next class's."""
    pooled = create_noisy_episode(0)[0]
    task = pooled.task.replace(class_vectors=pooled.task.class_vectors[:20])
    x, y = (part[np.argsort(task.rows.y, kind="stable")] for part in task.rows.unpadded())
    class_rows = x.reshape(20, 20, -1)[:, :8]
    pool = Pool(np.hstack([class_rows, np.roll(class_rows, 1, axis=0)]), np.arange(20))
    return build_pooled_task(task.replace(rows=Rows.of(x[::10], y[::10])), pool, Rows.of(x, y))


@pytest.mark.parametrize("recipe_name", ["paper", "default"])
def test_seen_reward_is_held_out_accuracy_minus_full_pool_baseline(recipe_name):
    seen_episode = create_seen_episode()
    pool, (x, y) = seen_episode.pool, seen_episode.held_out.unpadded()
    changes = {"classifier__learning_rate": 0.05, "classifier__name": "reference"}
    classifier = (
        toy.make_recipe("paper", **changes).classifier
        if recipe_name == "paper"
        else create_recipe().classifier
    )
    reward = prepare_reward(SeenReward, classifier, seen_episode)
    correct_weights = np.tile(np.float32(np.arange(16) < 8), (20, 1))
    assert reward(jax.random.key(5), seen_episode.full_pool_weights) == 0  # For any key.
    assert reward(KEY, 1 - correct_weights) < -0.05 < 0.05 < reward(KEY, correct_weights)

    def compute_accuracy(weight):
        predictions_by_epoch = classifier.observe_epochs(
            KEY, seen_episode.task, pool, weight, x, lambda s: s.argmax(1)
        )
        return max(
            balanced_accuracy_score(y, predicted)
            for predicted in np.asarray(predictions_by_epoch)[-5:]
        )

    assert reward(KEY, correct_weights) == pytest.approx(
        compute_accuracy(correct_weights) - compute_accuracy(seen_episode.full_pool_weights),
        abs=1e-5,
    )


def test_seen_reward_with_gradient_keeps_its_value_and_favours_correct_candidates():
    episode, classifier = create_seen_episode(), create_recipe().classifier
    plain, differentiable = (
        prepare_reward(x, classifier, episode) for x in (SeenReward, DifferentiableSeenReward)
    )
    weight = np.float32(np.random.default_rng(0).random((20, 16)) < 0.6)
    value, gradient = jax.value_and_grad(lambda x: differentiable(KEY, x))(weight)
    assert float(value) == pytest.approx(float(plain(KEY, weight)), abs=1e-6)
    assert gradient[:, :8].mean() > 0 > gradient[:, 8:].mean()


def test_untrained_default_policy_matches_rule():
    recipe, pooled = create_recipe(selector__steps=0), create_noisy_episode(0)[0]
    initial_params = recipe.selector.train(TrainingData([pooled], recipe.classifier, 6, Stages(0)))
    policy_selection = recipe.selector.select(
        recipe.selector.priority(initial_params, KEY, pooled), 32
    )
    rule_selection = Rule().select(Rule().priority({}, KEY, pooled), 6)
    np.testing.assert_array_equal(policy_selection.keep, rule_selection.keep)


def test_feedback_improves_undertrained_generator():
    raw, unseen = toy.make_task()
    space = fit_principal_space(raw, toy.WIDTH)
    generator = toy.make_recipe(generator__steps=1).generator
    task, unseen = project_task(space, raw), space.rows(unseen)

    def compute_accuracy(params):
        means = generator.pool(params, KEY, task, np.unique(unseen.y)).x.mean(axis=1)
        return (cosine_similarity(unseen.x, means).argmax(axis=1) + 20 == unseen.y).mean()

    undertrained = generator.fit(KEY, task, toy.train_loop)
    tuned = toy.train_loop("", Feedback(0.003, 150).loop(generator, undertrained, task))
    assert compute_accuracy(undertrained) < 0.6 < 0.8 < compute_accuracy(tuned)


class SignReward(Reward):
    """The reward for keeping a candidate is its first feature."""

    def __call__(self, key, weight):
        return (weight * self.pool.x[..., 0]).mean()


def create_sign_reward_loop(signs, **changes):
    trainer = toy.make_recipe(
        "paper", **{f"selector__{k}": v for k, v in changes.items()}
    ).selector.trainer
    pool = Pool(np.float32(signs)[None, :, None], np.zeros(1, int))
    return trainer, trainer.loop([(pool.x, SignReward(None, None, pool, None, {}))])


def test_value_advantage_learns_without_reward_gradient():
    signs = np.float32([1, -1, -1, 1])
    trainer, loop = create_sign_reward_loop(
        signs, steps=150, patience=150, learning_rate=0.01, rollouts=16
    )
    log_odds = trainer.policy.apply_in_blocks(toy.train_loop("", loop), signs[None, :, None])[0]
    assert (jax.nn.sigmoid(log_odds[0]) * signs).sum() > 1.6  # The maximum is 2.


def test_early_stopping_returns_best_params_when_smoothed_reward_plateaus():
    _, loop = create_sign_reward_loop(
        [1.0], steps=50, patience=3
    )  # A class's last candidate is always kept.
    loop = jax.tree.map(_stack_trees, loop, is_leaf=lambda node: isinstance(node, LazyStack))
    initial_state = jax.jit(loop.init)(KEY)
    state, step, _ = jax.jit(run_steps)(loop, initial_state, KEY, 0, 50)
    assert step == 1 + 3
    chex.assert_trees_all_equal(loop.result(state), initial_state.params)
    assert state.params["value"]["bias"] != initial_state.params["value"]["bias"]
