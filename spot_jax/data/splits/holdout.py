"""Holding out a fraction of each class's rows without splitting a group."""

from collections import Counter, defaultdict

import numpy as np

HELD_OUT_FRACTION = 0.2


def can_hold_out_rows(y: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns [C], whether each class has 3 or more rows, from more than one group."""
    has_enough_rows = np.bincount(y) >= 3
    if groups is None:
        return has_enough_rows
    return has_enough_rows & (np.bincount(np.unique(np.c_[y, groups], axis=0)[:, 0]) > 1)


def rank_in_class(y: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Returns [N], each row's rank within its class, by ascending `keys` and then by index."""
    order, ranks = np.lexsort([y] if keys is None else [keys, y]), np.empty(len(y), int)
    ranks[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return ranks


def sample_held_out_mask(
    y: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator, min_kept: int = 1
) -> np.ndarray:
    """Returns a mask [N] of entire groups, about a fifth of each class that can hold out rows.

    Every class keeps at least one row. If `groups` is None, each row is a separate group.

    Args:
      min_kept: a class that two held-out rows would leave with fewer holds out only one.
    """
    class_sizes = np.bincount(y)
    target_counts = np.maximum(
        1 + (class_sizes - 2 >= min_kept), np.round(HELD_OUT_FRACTION * class_sizes)
    )
    quotas = np.where(can_hold_out_rows(y, groups), target_counts, 0)
    if groups is None:
        return rank_in_class(y, rng.random(len(y))) < quotas[y]
    quota_list = quotas.tolist()
    size_list = class_sizes.tolist()
    group_indices = np.unique(groups, return_inverse=True)[1]
    label_counts_by_group: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(group_indices.tolist(), y.tolist(), strict=True):
        label_counts_by_group[group][label] += 1

    is_held_out, held_out_counts = np.zeros(len(label_counts_by_group), bool), Counter[int]()
    order = np.argsort(rng.random(len(label_counts_by_group)), kind="stable").tolist()
    # A group may span classes. It is added to a class that has reached its quota only if another
    # of its classes has no held-out rows yet.
    for should_hold_out in (
        lambda labels: all(held_out_counts[c] < quota_list[c] for c in labels),
        lambda labels: any(quota_list[c] and not held_out_counts[c] for c in labels),
    ):
        for group in order:
            label_counts = label_counts_by_group[group]
            if should_hold_out(label_counts) and all(
                held_out_counts[c] + n < size_list[c] for c, n in label_counts.items()
            ):
                is_held_out[group] = True
                held_out_counts.update(label_counts)
    return is_held_out[group_indices]
