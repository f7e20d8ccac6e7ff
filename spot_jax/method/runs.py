"""The algorithm's inputs for a run, before and after its pools are generated."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spot_jax.classifiers.base import Classifier
from spot_jax.core.device_arrays import upload
from spot_jax.core.spaces import Space
from spot_jax.core.stages import Scope, Stages, map_requests, run_stage
from spot_jax.core.types import Array, Params, PooledTask, Rows, Task
from spot_jax.data.side import SideInformation
from spot_jax.method.encoding import Encoding
from spot_jax.method.recipes import Recipe

REAL = "task"  # The name of the real task, among those of its episodes.


class ProjectedTask(NamedTuple):
    """A task and any held-out rows in its space, and its classes' indices in the real task."""

    task: Task
    held_out: Rows
    classes: np.ndarray

    @property
    def unseen_indices(self) -> np.ndarray:
        return self.classes[self.task.num_seen :]


@dataclass(frozen=True, eq=False)
class Run:
    """The input of the algorithm. It has no test row's label.

    Attributes:
      source: for a task that is in a stored model's space already, that space and its raw vectors.
    """

    task: Task
    recipe: Recipe
    stages: Stages
    side: SideInformation = field(default_factory=SideInformation)
    source: tuple[Space, np.ndarray] | None = None

    def upload(self, name: str, x: Array) -> Any:
        """An array of the data set on the devices, uploaded once for all the runs on it."""
        request = self.stages.request(Scope.DATASET, f"upload/{name}", x)
        return run_stage(map_requests(upload), [request])[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class PooledRun(Run):
    """A run with the pools of its real task and its episodes. A small task has no episodes.

    Attributes:
      projected: by task name, its rows in its space, before any refiner or embedding.
      seen_episodes: without unseen classes; what a policy learns on under the paper's reward.
      encodings: by task name, the map from raw features to the classifier's input.
      generator_steps: the iterations of all the generators.
      space_name: the kind of feature space that they share.
      tuning: the result of `method.tuning`; None before tuning.
    """

    real: PooledTask
    projected: dict[str, ProjectedTask]
    scoring: list[PooledTask]
    reward: list[PooledTask]
    seen_episodes: list[PooledTask]
    encodings: dict[str, Encoding]
    generator_steps: int
    space_name: str
    tuning: Params | None = None

    @cached_property
    def classifier(self) -> Classifier:
        classifier = self.recipe.classifier
        return classifier if self.tuning is None else classifier.tuned(self.tuning)

    def get_raw_space(self, name: str) -> Space:
        """The map from raw features to the projected rows of the task `name`."""
        return self.source[0] if self.source else self.encodings[name].space

    def get_raw_vectors(self, name: str) -> np.ndarray:
        """The class vectors of the task `name`, as the user gave them."""
        vectors = self.source[1] if self.source else np.asarray(self.task.class_vectors)
        return vectors[self.projected[name].classes]

    @property
    def tuning_episodes(self) -> list[PooledTask]:
        """The reward episodes if there are any, so that validation stays unbiased."""
        return self.reward or self.scoring

    @property
    def has_selector(self) -> bool:
        """Selection needs episodes to train and validate on."""
        return self.recipe.selector is not None and bool(self.scoring)
