"""Compares the warm-started reward with a full retraining, on a trained policy's selections."""

import argparse
from collections import defaultdict
from functools import partial

import jax
import numpy as np
from harness import print_means

from spot_jax import build_pooled_tasks
from spot_jax.classifiers.ensemble import LinearEnsemble
from spot_jax.commands.options import parse_config, parse_overrides
from spot_jax.config import resolve
from spot_jax.core.mapping import map_runs
from spot_jax.core.stages import Stages
from spot_jax.method.recipes import build_recipe
from spot_jax.selection import ZeroShotReward
from spot_jax.selection.base import TrainingData, keep_top_k


class RetrainedEnsemble(LinearEnsemble):
    def refit(self, start, key, task, pool, weight):
        return self.fit(key, task, pool, weight)


def compute_rewards(reward, weight):
    """The reward in percent, under the quick refit and under a full retraining."""
    retrained = reward.replace(classifier=RetrainedEnsemble(**vars(reward.classifier)))
    return 100 * reward.validate(weight), 100 * retrained.validate(weight)


def measure_reward_bias(options: argparse.Namespace) -> None:
    """The reward of a trained policy's top N, beside a full retraining's. No test row is read.

    Cells are the reward, the retraining's, and their difference, over seeds and scoring episodes.
    """
    recipe = build_recipe(resolve(parse_config(options.config, options.overrides)), "float32")
    key, samples = jax.random.key(0), defaultdict(list)
    for seed in options.seeds:
        settings = dict(parse_overrides(options.overrides)) | {"seed": seed}
        tasks = build_pooled_tasks(options.config, settings)
        data = TrainingData(tasks.reward, tasks.classifier, recipe.counts[0], Stages(seed))
        params = recipe.selector.train(data)
        for episode in tasks.scoring:
            reward = jax.jit(ZeroShotReward.create)(key, tasks.classifier, episode)
            priority = recipe.selector.priority(params, key, episode)
            weights = (np.float32(keep_top_k(priority, count)) for count in recipe.counts)
            rewards = map_runs(partial(compute_rewards, reward, weight) for weight in weights)
            for count, (quick, retrained) in zip(recipe.counts, rewards, strict=True):
                samples[f"{count} a class"].append([quick, retrained, quick - retrained])
    print_means(samples, decimals=2)
