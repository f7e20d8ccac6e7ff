"""Single-task wrappers of the package's batched functions."""

from types import SimpleNamespace

import numpy as np
import toy

from spot_jax.classifiers.training import FitRequest, fit_classifiers
from spot_jax.core.linear import average_classes
from spot_jax.core.metrics import Predictions
from spot_jax.core.spaces import SpaceKind
from spot_jax.core.stages import Stages
from spot_jax.core.types import NO_ROWS, ClassMeans, PooledTask, Selection
from spot_jax.data.splits.episodes import make_index_rows
from spot_jax.method.algorithm import train_runs
from spot_jax.method.planning import TaskPlan
from spot_jax.method.projection import fit_spaces
from spot_jax.method.runs import REAL, Run
from spot_jax.selection.geometry import regress_directions
from spot_jax.selection.herding import rank_pools


def train_run(task, recipe, seed=0):
    return train_runs([Run(task, recipe, Stages(seed))])[0]


def train_toy_run(**changes):
    defaults = {"generator__name": "gaussian", "classifier__name": "discriminant"}
    return train_run(toy.make_task()[0], toy.make_recipe(**defaults | changes))


def fit_principal_space(task, width, kind=None):
    """Fits the space of at most `width` principal components that a run would give `task`."""
    y = task.rows.labels
    indexed = task.replace(rows=make_index_rows(np.arange(len(y)), y, len(task.rows.y)))
    run = Run(task, SimpleNamespace(components=width), Stages(0))
    return fit_spaces(
        [(run, TaskPlan(REAL, kind or SpaceKind(), indexed, np.arange(task.num_classes)))]
    )[0]


def project_task(space, task):
    return task.replace(rows=space.rows(task.rows), class_vectors=space.vectors(task.class_vectors))


def build_pooled_task(task, pool, held_out=NO_ROWS, name=REAL):
    means = ClassMeans(np.float32(average_classes(*task.rows.unpadded())))
    return PooledTask(name, task, pool, held_out, means)


def rank_pool(pooled):
    """Returns `pooled` with the regressed means and the ranks that selectors need."""
    seen_means = pooled.means.seen
    means = ClassMeans(seen_means, regress_directions(pooled.task, seen_means, pooled.pool.classes))
    return rank_pools([(pooled.replace(means=means), pooled.pool.shape[1])])[0]


def fit_classifier(classifier, task, pool, keep, priority=None):
    selection = Selection(keep, np.zeros(keep.shape) if priority is None else priority)
    request = FitRequest(classifier, Stages(0), build_pooled_task(task, pool), selection)
    return fit_classifiers([request])[0]


def compare_scores(scores, zsl_scores, y):
    """Returns the outcomes of `scores` [N, C], seen classes first, and `zsl_scores` [N, U]."""
    num_seen = scores.shape[1] - zsl_scores.shape[1]
    return Predictions.from_scores(scores, zsl_scores).compare_with_labels(y, num_seen)
