"""Rewards: retrain the classifier on a selection, and score it on an episode's held-out rows."""

import math
from typing import ClassVar, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from spot_jax.classifiers.base import Classifier
from spot_jax.core.metrics import (
    compute_class_weights,
    compute_harmonic_mean,
    compute_per_class_mean,
)
from spot_jax.core.types import Array, Key, Params, Pool, PooledTask, Rows, Task

_OFFSET_COUNT = 17
_LAST_EPOCHS = 5


class Reward(struct.PyTreeNode):
    """A pure JAX function of a selection from one episode's pool. A subclass defines `__call__`.

    Attributes:
      start: the result of `prepare`.
      differentiable: whether it has a gradient in the weights, provided that the classifier has.
      on_seen_classes: whether its episodes have no unseen classes, and a pool of the seen ones.
      starts_warm: whether `prepare` needs the classifier's fit to the full pool.
    """

    differentiable: ClassVar[bool] = False
    on_seen_classes: ClassVar[bool] = False
    starts_warm: ClassVar[bool] = False

    classifier: Classifier
    task: Task
    pool: Pool
    held_out: Rows
    start: Params

    @classmethod
    def create(cls, key: Key, classifier: Classifier, episode: PooledTask) -> Self:
        """The prepared reward of selections from the whole pool of `episode`."""
        task, pool, held_out = jax.tree.map(
            jnp.asarray, (episode.task, episode.pool, episode.held_out)
        )
        reward = cls(classifier, task, pool, held_out, {})
        fit = classifier.fit(key, task, pool, jnp.ones(pool.shape)) if cls.starts_warm else None
        return reward.replace(start=reward.prepare(key, fit)).bind_pool(pool)

    def prepare(self, key: Key, fit: Params | None) -> Params:
        """Precomputes the values common to all selections. Here `pool` is not yet shortlisted."""
        return {}

    def bind_pool(self, pool: Pool) -> Self:
        """This prepared reward, of selections from `pool`: its own pool, or a shortlist of it."""
        return self.replace(pool=pool)

    def __call__(self, key: Key, weight: Array) -> jax.Array:
        """The reward of the candidates' weights [C, K], which are 1 or 0."""
        raise NotImplementedError

    def validate(self, weight: Array) -> jax.Array:
        """The reward with fixed random numbers, by which a policy's checkpoints are compared."""
        return self(jax.random.key(0), weight)


class ZeroShotReward(Reward):
    """The mean of smooth ZSL accuracy and smooth calibrated H, minus that of the full pool.

    The key samples the unseen classes that are scored, so one episode gives many tasks.

    Attributes:
      softness: each argmax's temperature, in standard deviations of the unseen classes' scores.
      scored_fraction: the fraction of an episode's unseen classes that are scored.
    """

    differentiable = starts_warm = True
    softness: ClassVar[float] = 0.075
    scored_fraction: ClassVar[float] = 0.75

    def prepare(self, key: Key, fit: Params | None) -> Params:
        assert fit is not None
        return {"fit": fit, "warm": self.classifier.warm_start(fit, self.task, self.pool)}

    def bind_pool(self, pool: Pool) -> Self:
        warm = self.classifier.bind_pool(self.start["warm"], self.task, pool)
        return self.replace(pool=pool, start=self.start | {"warm": warm})

    def __call__(self, key: Key, weight: Array) -> jax.Array:
        class_key, fit_key = jax.random.split(key)
        count = math.ceil(self.scored_fraction * self.task.num_unseen)
        random_values = jax.random.uniform(class_key, (self.task.num_unseen,))
        is_present = (random_values[:, None] > random_values[None]).sum(axis=1) < count
        return self._score_selection(fit_key, weight, is_present)

    def validate(self, weight: Array) -> jax.Array:
        """Scores all the unseen classes."""
        if type(self).__call__ is not ZeroShotReward.__call__:
            return super().validate(weight)
        return self._score_selection(jax.random.key(0), weight, jnp.ones(len(weight), bool))

    def _score_selection(self, key: Key, weight: Array, is_present: jax.Array) -> jax.Array:
        task, rows = self.task, self.held_out
        row_weight = rows.weight * jnp.append(jnp.ones(task.num_seen), is_present)[rows.y]
        class_weights = compute_class_weights(rows.y, row_weight, task.num_classes)

        def compute_validation_score(params: Params) -> jax.Array:
            scores = jnp.transpose(self.classifier.scores(params, task, rows.x)[0])
            seen, unseen = jnp.split(scores, [task.num_seen])
            soft_scores = compute_soft_scores(
                seen, unseen, rows.y, class_weights, is_present, self.softness
            )
            return jnp.add(*soft_scores) / 2

        params = self.classifier.refit(self.start["warm"], key, task, self.pool, weight)
        return compute_validation_score(params) - compute_validation_score(self.start["fit"])


def compute_soft_scores(
    seen: jax.Array,
    unseen: jax.Array,
    y: Array,
    class_weights: jax.Array,
    is_present: Array,
    softness: float,
) -> tuple[jax.Array, jax.Array]:
    """ZSL accuracy and the best H over a grid of offsets, with argmaxes made soft.

    Args:
      seen, unseen: the scores [S, N] and [U, N] of the seen and the unseen classes.
      y: labels [N].
      class_weights: row weights [N] that sum to 1 within each scored class.
      is_present: [U], which unseen classes are scored.
      softness: the temperature, relative to the unseen scores' spread, so that the result is
        invariant to their scale. The true accuracies are the limit at 0.
    """
    chex.assert_equal_shape([seen[0], unseen[0], y, class_weights])
    is_unseen = y >= len(seen)
    unseen_weights, seen_weights = (
        class_weights * mask / ((class_weights * mask).sum() + 1e-12)
        for mask in (is_unseen, ~is_unseen)
    )
    temperature = softness * jnp.sqrt(unseen.var() + 1e-12)
    probs = jax.nn.softmax(unseen / temperature, axis=0, where=is_present[:, None])
    is_label = jnp.arange(len(unseen))[:, None] == y[None] - len(seen)
    unseen_correct = unseen_weights * jnp.where(is_label, probs, 0).sum(axis=0)
    seen_correct = seen_weights * (seen.argmax(axis=0) == y)

    seen_margin = seen.max(axis=0) - jnp.where(is_present[:, None], unseen, -jnp.inf).max(axis=0)
    offset_bounds = jax.lax.stop_gradient(
        jnp.stack([unseen_weights @ seen_margin, seen_weights @ seen_margin])
    )
    offsets = jnp.linspace(offset_bounds[0], offset_bounds[1], _OFFSET_COUNT)
    seen_probability = jax.nn.sigmoid((seen_margin[None] - offsets[:, None]) / temperature)
    harmonic_means = compute_harmonic_mean(
        (1 - seen_probability) @ unseen_correct, seen_probability @ seen_correct
    )
    return unseen_correct.sum(), jnp.max(harmonic_means)


class SeenReward(Reward):
    """The paper's: the best held-out seen accuracy in the last five epochs of a full retraining.

    The accuracy with the full pool is subtracted. Every retraining has the same random numbers.
    """

    on_seen_classes = True

    def prepare(self, key: Key, fit: Params | None) -> Params:
        baseline = self.accuracy(key, jnp.ones(self.pool.shape))
        return {"key": jax.random.key_data(key), "baseline": baseline}

    def __call__(self, key: Key, weight: Array) -> jax.Array:
        shared_key = jax.random.wrap_key_data(self.start["key"])
        return self.accuracy(shared_key, weight) - self.start["baseline"]

    def accuracy(self, key: Key, weight: Array) -> jax.Array:
        task, rows = self.task, self.held_out

        def compute_accuracy(scores: jax.Array) -> jax.Array:
            return compute_per_class_mean(
                self.score_rows(scores), rows.y, rows.weight, task.num_classes
            )

        accuracies = self.classifier.observe_epochs(
            key, task, self.pool, weight, rows.x, compute_accuracy
        )
        return accuracies[-_LAST_EPOCHS:].max()

    def score_rows(self, scores: jax.Array) -> jax.Array:
        """Whether each held-out row [N] is classified correctly by `scores` [N, classes]."""
        return scores.argmax(axis=1) == self.held_out.y


class DifferentiableSeenReward(SeenReward):
    """The paper's reward, with the gradient that it would have if each argmax were a softmax."""

    differentiable = True

    def score_rows(self, scores: jax.Array) -> jax.Array:
        temperature = ZeroShotReward.softness * jnp.sqrt(scores.var() + 1e-12)
        probs = jax.nn.softmax(scores / temperature)[jnp.arange(len(scores)), self.held_out.y]
        return super().score_rows(scores) + (probs - jax.lax.stop_gradient(probs))


REWARDS: dict[str, type[Reward]] = {"zero_shot": ZeroShotReward, "seen_accuracy": SeenReward}
