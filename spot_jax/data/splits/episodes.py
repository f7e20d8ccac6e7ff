"""Episodes: zero-shot tasks built from the training rows, used for all rewards and tuning."""

import math

import numpy as np

from spot_jax.core.types import Episode, Rows, Task
from spot_jax.data.dataset import renumber_labels
from spot_jax.data.splits.holdout import (
    HELD_OUT_FRACTION,
    can_hold_out_rows,
    rank_in_class,
    sample_held_out_mask,
)
from spot_jax.errors import SpotError

MIN_SEEN_CLASSES = 6
_UNSEEN_FRACTION = 0.2
_MIN_TRAINING_ROWS = 4  # With fewer a class, each changes the margins that set the offset.
_MAX_UNSEEN_CLASSES = 40  # The cost of a reward is quadratic in this count.


def describe_class_shortage(task: Task) -> str | None:
    """Returns a message if `task` has too few usable classes for episodes, and otherwise None."""
    usable_count = can_hold_out_rows(task.rows.labels, _get_unpadded_groups(task)).sum()
    group_clause = "" if task.groups is None else ", from more than one group"
    return (
        None
        if usable_count >= MIN_SEEN_CLASSES
        else (
            f"Validation needs at least {MIN_SEEN_CLASSES} seen classes with 3 or more training "
            f"rows each{group_clause}, but the data has {usable_count}."
        )
    )


def build_episodes(
    task: Task, num_scoring: int, num_reward: int, rng: np.random.Generator
) -> tuple[list[Episode], list[Episode]]:
    """Builds scoring and reward episodes, each of which holds out a fifth of the seen classes.

    No reward episode scores a row of a class that is held out in a scoring episode, so validation
    is not biased towards the selector. The scoring episodes are the same for any `num_reward` > 0.
    Classes are reused if there are too few. All episodes have the same shapes. No group has
    both a training row and a scored row in one episode.
    """
    y = task.rows.labels
    groups = _get_unpadded_groups(task)
    # The other classes are always seen.
    classes = rng.permutation(np.flatnonzero(can_hold_out_rows(y, groups)))
    num_unseen = int(np.clip(round(_UNSEEN_FRACTION * len(classes)), 2, _MAX_UNSEEN_CLASSES))
    # A reward episode needs both seen and unseen classes that no scoring episode holds out.
    boundary = min(num_scoring * num_unseen, len(classes) - 2 * num_unseen)
    scoring_classes, reward_classes = classes[:boundary], classes[boundary:]

    min_kept = _MIN_TRAINING_ROWS if num_reward else 1  # `split_off_seen_rows` needs two a class.

    def split_rows(unseen: np.ndarray, unscored: np.ndarray) -> tuple[np.ndarray, ...]:
        is_unseen = np.isin(y, unseen)
        training = ~is_unseen & ~sample_held_out_mask(y, groups, rng, min_kept)
        in_training_group = training if groups is None else np.isin(groups, groups[training])
        scored = ~in_training_group & ~np.isin(y, unscored)
        if not (scored & is_unseen).any() or not (scored & ~is_unseen).any():
            raise SpotError(
                "The groups span so many classes that no rows can be held out for validation. "
                "Use smaller groups, or none: set data.groups=none, or for your own tables an "
                "empty data.group_column."
            )
        return unseen, training, scored

    splits = [
        split_rows(unseen, unscored)
        for class_pool, num_episodes, unscored in (
            (scoring_classes, num_scoring, classes[:0]),
            (reward_classes, num_reward, scoring_classes),
        )
        for unseen in np.resize(class_pool, (num_episodes, num_unseen))
    ]
    num_training = max(training.sum() for _, training, _ in splits)
    num_held_out = max(held_out.sum() for _, _, held_out in splits)
    # Upper bounds over all draws of classes, so that seeds and splits share compiled programs.
    class_sizes = np.sort(np.bincount(y))
    max_training = (1 - HELD_OUT_FRACTION) * class_sizes[num_unseen:].sum() + len(class_sizes) / 2
    max_held_out = (
        len(y) - (1 - HELD_OUT_FRACTION) * class_sizes[:-num_unseen].sum() + len(class_sizes) / 2
    )
    num_training = round_up_to_bucket(max(max_training, num_training))
    num_held_out = round_up_to_bucket(max(max_held_out, num_held_out))

    episodes = []
    for unseen, training, held_out in splits:
        order = np.concatenate([np.setdiff1d(np.arange(task.num_seen), unseen), unseen])
        labels = renumber_labels(y, order)
        rows = make_index_rows(np.flatnonzero(training), labels[training], num_training)
        episode_task = _select_classes(task, order).replace(
            rows=rows, num_seen=task.num_seen - num_unseen, groups=None
        )
        scored = make_index_rows(np.flatnonzero(held_out), labels[held_out], num_held_out)
        episodes.append(Episode(episode_task, scored, order))
    return episodes[:num_scoring], episodes[num_scoring:]


def make_index_rows(indices: np.ndarray, y: np.ndarray, size: int) -> Rows:
    """Returns `Rows` with `indices` as `x`, padded to `size` with the first index at weight 0."""
    padding = (0, size - len(y))
    return Rows(
        np.pad(indices.astype(np.int32), padding, constant_values=indices[:1].sum()),
        np.pad(y.astype(np.int32), padding),
        np.pad(np.ones(len(y), np.float32), padding),
    )


def drop_unseen_classes(task: Task) -> Task:
    """Returns `task` without its unseen classes."""
    return _select_classes(task, np.arange(task.num_seen))


def get_held_out_seen_rows(episode: Episode) -> Rows:
    """Returns the held-out rows of the episode's seen classes, with the padded size unchanged."""
    x, y = episode.held_out.unpadded()
    return make_index_rows(
        x[y < episode.task.num_seen], y[y < episode.task.num_seen], len(episode.held_out.y)
    )


def split_off_seen_rows(episode: Episode) -> tuple[Episode, Rows]:
    """Returns the episode without half of its held-out seen rows, and that half."""
    (x, y), size = episode.held_out.unpadded(), len(episode.held_out.y)
    is_moved = (y < episode.task.num_seen) & (rank_in_class(y) % 2 == 1)
    remainder = episode.replace(held_out=make_index_rows(x[~is_moved], y[~is_moved], size))
    return remainder, make_index_rows(x[is_moved], y[is_moved], round_up_to_bucket(size / 2))


def round_up_to_bucket(count: float) -> int:
    """Rounds up to 5 significant bits (by at most 1/16), so similar sizes compile only once."""
    step = 1 << max(int(count).bit_length() - 5, 0)
    return math.ceil(count / step) * step


def _get_unpadded_groups(task: Task) -> np.ndarray | None:
    if task.groups is None:
        return None
    return np.asarray(task.groups)[: np.count_nonzero(task.rows.weight)]


def _select_classes(task: Task, order: np.ndarray) -> Task:
    descriptions = None if task.descriptions is None else task.descriptions[order]
    return task.replace(class_vectors=task.class_vectors[order], descriptions=descriptions)
