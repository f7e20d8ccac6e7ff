"""Familiarity, the score for rejecting a row: its cosine to the nearest class's mean."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg

from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import Params, PooledTask

_LEVELS = np.linspace(0, 1, 501)


def compute_class_directions(pooled: PooledTask, keep: np.ndarray) -> np.ndarray:
    """Returns unit means [classes, d]: of embedded rows if seen, of kept candidates if unseen."""
    task, pool = pooled.task, pooled.pool
    means = np.zeros((task.num_classes, pool.x.shape[-1]), np.float32)
    means[pool.classes] = np.vecmat(keep.astype(np.float32), np.asarray(pool.x))
    means[: task.num_seen] = pooled.means.seen
    return normalize_rows(means)


def build_direction_map(
    means: np.ndarray, embedding: Params
) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns the inverse [d, d] of any whitening, and the unit `means` [classes, d] after it.

    Whitening amplifies directions that separate the known classes, which makes rejection worse.
    """
    if "whitening" not in embedding:
        return None, normalize_rows(means)
    inverse = linalg.inv(embedding["whitening"])
    return inverse, normalize_rows(means @ inverse)


def build_familiarity_scorer(means: np.ndarray, embedding: Params) -> Callable[[Any], np.ndarray]:
    """Returns a function that scores [N] embedded rows [N, d] against `means` [classes, d]."""
    return partial(_score_familiarity, *build_direction_map(means, embedding))


def _score_familiarity(inverse: Any, centres: Any, x: Any) -> Any:
    return (normalize_rows(x if inverse is None else x @ inverse) @ centres.T).max(axis=1)


def compute_familiarity_quantiles(
    episodes: Sequence[tuple[PooledTask, np.ndarray, Params]],
) -> np.ndarray:
    """Returns quantiles [2, Q] of the familiarity of seen and of unseen classes' held-out rows.

    Args:
      episodes: each with the weights of its candidates, and its embedding.
    """
    calls = []
    for episode, keep, embedding in episodes:
        score_rows = build_familiarity_scorer(compute_class_directions(episode, keep), embedding)
        calls.append(partial(score_rows, episode.held_out.x))
    is_unseen = [x.held_out.labels >= x.task.num_seen for x, _, _ in episodes]
    scores = [x[: len(flags)] for x, flags in zip(map_portable(calls), is_unseen, strict=True)]
    values, flags = np.concatenate(scores), np.concatenate(is_unseen)
    return np.stack([np.quantile(values[flags == unseen], _LEVELS) for unseen in (False, True)])


def compute_reject_threshold(
    quantiles: np.ndarray, reject_fraction: float, unseen_share: float
) -> float:
    """Returns the familiarity below which `reject_fraction` of known classes' rows lie."""
    values = np.sort(quantiles, axis=None)
    seen, unseen = (np.interp(values, group, _LEVELS) for group in quantiles)
    return float(
        np.interp(reject_fraction, (1 - unseen_share) * seen + unseen_share * unseen, values)
    )
