"""`build_pooled_tasks`: a run's episodes with their pools, for experiments on selection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from spot_jax.classifiers.base import Classifier
from spot_jax.config import load_config, override, resolve
from spot_jax.core.device_arrays import download
from spot_jax.core.stages import Stages
from spot_jax.core.types import PooledTask
from spot_jax.data.splits.episodes import describe_class_shortage
from spot_jax.engine.jobs import build_checked_recipe
from spot_jax.errors import SpotError
from spot_jax.method.pools import generate_pools
from spot_jax.method.runs import Run
from spot_jax.method.tuning import tune_classifiers
from spot_jax.runtime.staging import load_splits_from_anywhere
from spot_jax.selection.baselines import Rule


class PooledTasks(NamedTuple):
    """What a selector trains and validates on, in NumPy arrays. It has no test row.

    Attributes:
      reward, scoring: the episodes to train on, and those to validate on.
      real: the task of the real unseen classes, which has no held-out rows.
      classifier: tuned on the reward episodes.
    """

    reward: list[PooledTask]
    scoring: list[PooledTask]
    real: PooledTask
    classifier: Classifier


def build_pooled_tasks(config: str, settings: Mapping[str, Any] | None = None) -> PooledTasks:
    """Trains the generators of `config`, in memory, on its first class split.

    Args:
      config: as `--config` takes it.
      settings: as `--config.KEY=VALUE` takes them, such as {"generator.name": "wgan"}.
    """
    unresolved = load_config(config)
    for key, value in (settings or {}).items():
        override(unresolved, key, str(value))
    resolved = resolve(unresolved)
    dataset = load_splits_from_anywhere(resolved.data, False).named_splits[0].build_dataset()
    if message := describe_class_shortage(dataset.task):
        raise SpotError(message)
    recipe = build_checked_recipe(resolved, dataset)
    recipe = replace(recipe, selector=recipe.selector or Rule())  # For the means and the ranks.
    (run,) = tune_classifiers(generate_pools([Run(dataset.task, recipe, Stages(resolved.seed))]))
    return PooledTasks(*download((run.reward, run.scoring, run.real)), run.classifier.rewarded())
