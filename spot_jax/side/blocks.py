"""Partitions many unseen classes into independent blocks, so that the cost is linear in them.

The Gaussian process is cubic in the classes of a block, and EM holds an array [rows, classes].
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from spot_jax.core.device_arrays import download
from spot_jax.core.linear import split_row_blocks
from spot_jax.core.types import Pool, PooledTask, Selection
from spot_jax.side.episodes import SimulatedEpisode
from spot_jax.side.means import Prior, create_prior
from spot_jax.side.pool import build_joint_pools
from spot_jax.side.rows import SideRows
from spot_jax.side.rule import SideRule
from spot_jax.side.trust import decouple_outliers

MAX_UNPARTITIONED_CLASSES, _MAX_BLOCK_CLASSES = 1024, 256
_MIN_BLOCK_POOL_WIDTH = 16


class ClassBlock(NamedTuple):
    """Some unseen classes and their side information.

    Attributes:
      classes: [B], indices among the task's unseen classes.
      rows: indices among the task's side rows. Each row is in one block.
      task: the pool, prior and rows of these classes, with labels that index `classes`.
    """

    classes: np.ndarray
    rows: np.ndarray
    task: SimulatedEpisode


def partition_task(
    pooled: PooledTask,
    synthetic: Selection,
    means: np.ndarray,
    side: SideRows,
    kernel: np.ndarray | None = None,
) -> list[ClassBlock]:
    """Blocks of similar classes. An unlabelled row joins that of its nearest prior mean.

    Args:
      means: [U, d], of the candidates that `synthetic` keeps.
      kernel: [U, d], as in `Prior`.
    """
    task, classes = pooled.task, np.arange(pooled.task.num_unseen)
    if task.num_unseen <= MAX_UNPARTITIONED_CLASSES:
        prior = decouple_outliers(create_prior(pooled, means, kernel=kernel), side)
        block_task = SimulatedEpisode(pooled, synthetic, prior, side.pad(len(side.y)))
        return [ClassBlock(classes, np.arange(len(side.y)), block_task)]
    partition = _bisect_classes(np.asarray(task.class_vectors)[task.num_seen :], classes)
    priors = [create_prior(pooled, means, classes, kernel) for classes in partition]
    block_of_class = np.empty(task.num_unseen, int)
    for index, classes in enumerate(partition):
        block_of_class[classes] = index
    block_of_row, is_unlabelled = block_of_class[side.y], side.y < 0
    block_of_row[is_unlabelled] = _find_nearest_blocks(priors, side.x[is_unlabelled])
    boundaries = np.bincount(block_of_row, minlength=len(partition)).cumsum()[:-1]
    row_partition = np.split(np.argsort(block_of_row, kind="stable"), boundaries)

    blocks = []
    for classes, rows, prior in zip(partition, row_partition, priors, strict=True):
        block_side = _take_rows(side, rows)
        labels = np.where(block_side.y < 0, -1, np.searchsorted(classes, block_side.y))
        # Powers of two, so that the blocks share a few programs.
        block_side = block_side._replace(y=labels).pad(1 << len(rows).bit_length())
        prior = decouple_outliers(prior, block_side)
        episode = pooled.replace(pool=_take_rows(pooled.pool, classes))
        block_task = SimulatedEpisode(episode, _take_rows(synthetic, classes), prior, block_side)
        blocks.append(ClassBlock(classes, rows, block_task))
    return blocks


def merge_pools(
    blocks: Sequence[ClassBlock], rule: SideRule, log_odds: Sequence[np.ndarray]
) -> tuple[Pool, Selection]:
    """The joint pool of a task of several blocks, from each block's log-odds [rows, B]."""
    requests = [(block.task, rule, x) for block, x in zip(blocks, log_odds, strict=True)]
    order = np.argsort(np.concatenate([block.classes for block in blocks]))
    return jax.tree.map(
        lambda *parts: np.concatenate(download(parts))[order],
        *build_joint_pools(requests, _MIN_BLOCK_POOL_WIDTH),
    )


def find_row_classes(
    blocks: Sequence[ClassBlock], log_odds: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class [N], which is its label or else its likeliest, and its log-odds there."""
    row_count = sum(len(block.rows) for block in blocks)
    classes, scores = np.empty(row_count, int), np.empty(row_count, np.float32)
    for block, padded in zip(blocks, log_odds, strict=True):
        indices = np.arange(len(block.rows))
        y = block.task.side.y[indices]
        columns = np.where(y < 0, padded[indices].argmax(axis=1), y)
        classes[block.rows], scores[block.rows] = block.classes[columns], padded[indices, columns]
    return classes, scores


def _bisect_classes(vectors: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    """Sorted subsets of `classes`, by median splits along the axis between two distant vectors."""
    if len(classes) <= _MAX_BLOCK_CLASSES:
        return [np.sort(classes)]
    centred = vectors[classes] - vectors[classes].mean(axis=0)
    first = centred[np.vecdot(centred, centred).argmax()]
    axis = first - centred[(centred @ first).argmin()]
    halves = np.array_split(classes[np.argsort(centred @ axis, kind="stable")], 2)
    return [subset for half in halves for subset in _bisect_classes(vectors, half)]


def _find_nearest_blocks(priors: Sequence[Prior], x: np.ndarray) -> np.ndarray:
    """For each row of x [N, d], the index of the prior that has the mean of the highest cosine."""
    directions = [prior.compute_directions()[0] for prior in priors]
    return np.concatenate(
        [
            np.argmax([(rows @ means.T).max(axis=1) for means in directions], axis=0)
            for rows in split_row_blocks(priors[0].remove_common(x))
        ]
    )


def _take_rows[Tree](tree: Tree, indices: np.ndarray) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[indices], tree)
