"""Side information for episodes, made of their held-out rows and shaped after the real task's.

The classes of the real unlabelled rows, and the errors of the real candidates, are unknown. So each
episode simulates several configs, and the one closest to the real data tunes and calibrates.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import PooledTask, Selection
from spot_jax.data.splits.episodes import round_up_to_bucket
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.side.means import Prior
from spot_jax.side.rows import CANDIDATES, EXAMPLES, MAX_EFFECTIVE_CANDIDATES, UNLABELLED, SideRows
from spot_jax.side.rule import Assignments, SideRule, compute_probabilities, run_em
from spot_jax.side.trust import decouple_outliers, weigh_examples

_MAX_UNLABELLED, _MAX_CANDIDATES = 8192, 128
_FOREIGN_CLASS_ROWS = 32


class SimulationConfig(NamedTuple):
    """The parameters of simulated side information.

    Attributes:
      unseen, seen: the fraction of unseen and of seen held-out rows that become unlabelled. The
        seen ones are few, so a value above 1 is their multiplicity.
      tail: the fraction that the smallest unseen class keeps of those, where the largest keeps all.
      absent: the fraction of unseen classes without an unlabelled row.
      foreign: rows of no known class, as a multiple of the rest.
      defects: the fraction of outside candidates that are boilerplate or of another class.
      error: the scale of the error in the class mean of candidates that are made of real rows.
    """

    unseen: float = 1.0
    seen: float = 1.0
    tail: float = 1.0
    absent: float = 0.0
    foreign: float = 0.0
    defects: float = 0.0
    error: float = 0.6


SIMULATION_CONFIGS = (
    SimulationConfig(),
    SimulationConfig(tail=0.1, absent=0.25, defects=0.3),
    SimulationConfig(unseen=0, error=0.3),
    SimulationConfig(seen=0, defects=0.15, error=1),
    SimulationConfig(seen=2.5, defects=0.5),
    SimulationConfig(seen=2.5, tail=0.1, absent=0.25, error=0.3, defects=0.15),
    SimulationConfig(seen=2.5, unseen=0.4, error=1),
    SimulationConfig(foreign=1, defects=0.3, error=0.3),
    SimulationConfig(tail=0.1, absent=0.25, foreign=0.5, defects=0.15),
    SimulationConfig(unseen=0, foreign=1, defects=0.3, error=1),
)


class SimulatedEpisode(NamedTuple):
    """A task with side information. `synthetic` is the selection from its pool without any."""

    episode: PooledTask
    synthetic: Selection
    prior: Prior
    side: SideRows
    is_scored: np.ndarray | None = None  # Which held-out rows remain for scoring.


def assign_rows(
    requests: Iterable[tuple[SimulatedEpisode, SideRule]], keep_all: bool = False
) -> list[Assignments]:
    """`run_em` on each task under its rule, stacked on the devices."""
    return map_portable(
        (
            partial(
                run_em,
                *(x.prior, x.side, rule, keep_all),
                has_unlabelled=x.side.count_rows(UNLABELLED) > 0,
                has_candidates=x.side.count_rows(CANDIDATES) > 0,
            )
            for x, rule in requests
        ),
        vectorize=True,
    )


def count_kept_unlabelled(
    tasks: Sequence[SimulatedEpisode], assignments: Sequence[Assignments]
) -> float:
    """The mean, over `tasks` and their classes, of the number of kept unlabelled rows."""
    counts = (
        ((x.side.source == UNLABELLED) * x.side.multiplicity @ (assignment.log_odds > 0)).mean()
        for x, assignment in zip(tasks, assignments, strict=True)
    )
    return float(np.mean([*counts]))


def simulate_episode(
    rng: np.random.Generator,
    config: SimulationConfig,
    template: SimulatedEpisode,
    num_unseen: int,
    outside_candidates: tuple[np.ndarray, np.ndarray],
    transductive: bool,
) -> SimulatedEpisode:
    """An episode with side information of its own, and the rows that this leaves to score.

    Args:
      template: the episode with the real task's side rows, which cover `num_unseen` classes.
        They determine the sources and their sizes.
      outside_candidates: (x, y) of the episode's unseen classes; may be empty.
      transductive: whether the unlabelled rows are scored too.

    Its rows are padded to a size that no config or seed exceeds, so all samples share programs.
    """
    episode, synthetic, prior, real_side, _ = template
    x, y = episode.held_out.unpadded()
    order, class_count = rng.permutation(len(y)), episode.task.num_unseen
    y, max_row_count = y[order] - episode.task.num_seen, 0.0
    is_unseen, (rank, size) = y >= 0, _compute_ranks_and_sizes(y)
    is_reserved, is_used, parts = is_unseen & (rank < size // 2), np.zeros(len(y), bool), []

    def sample_class_sizes(source: int) -> np.ndarray:
        return np.resize(rng.permutation(real_side.sizes(source, num_unseen)), class_count)

    if real_side.count_rows(EXAMPLES):
        is_used |= is_reserved & (rank < sample_class_sizes(EXAMPLES)[y.clip(0)])
        parts.append(SideRows.of(EXAMPLES, x[order[is_used]], y[is_used]))
        max_row_count += class_count * real_side.sizes(EXAMPLES, num_unseen).max()
    is_example = is_used.copy()
    if real_side.count_rows(CANDIDATES):
        outside_x, outside_y = outside_candidates
        is_substitute = is_reserved & ~np.isin(y, outside_y)
        errors = config.error * _sample_mean_errors(
            rng, episode, prior, x[order[is_unseen]], y[is_unseen]
        )
        rows = np.vstack(
            [outside_x, normalize_rows(x[order[is_substitute]] + errors[y[is_substitute]])]
        )
        labels = np.append(outside_y, y[is_substitute])
        parts.append(
            _sample_candidates(rng, config, episode, rows, labels, sample_class_sizes(CANDIDATES))
        )
        is_used |= is_substitute
        max_row_count += class_count * min(
            real_side.sizes(CANDIDATES, num_unseen).max(), _MAX_CANDIDATES
        )
    if real_side.count_rows(UNLABELLED):
        fractions = config.unseen * np.geomspace(
            1, config.tail, class_count - round(config.absent * class_count)
        )
        fractions = rng.permutation(np.pad(fractions, (0, class_count - len(fractions))))
        is_available = ~is_example & (transductive | is_reserved | ~is_unseen)
        is_sampled = rng.random(len(y)) < np.where(is_unseen, fractions[y.clip(0)], config.seen)
        rows = np.flatnonzero(is_available & is_sampled)
        max_unlabelled = min(
            _MAX_UNLABELLED, real_side.count_rows(UNLABELLED) * class_count / num_unseen
        )
        multiplicity = np.where(is_unseen[rows], 1, max(config.seen, 1))
        rows = rows[np.cumsum(multiplicity) - multiplicity < max_unlabelled / (1 + config.foreign)]
        unlabelled = SideRows.of(UNLABELLED, x[order[rows]])._replace(
            multiplicity=multiplicity[: len(rows)].astype(np.float32)
        )
        foreign = _sample_foreign_rows(rng, episode, round(config.foreign * len(rows)))
        parts += [unlabelled, SideRows.of(UNLABELLED, foreign)]
        is_used[rows] |= is_unseen[rows] & (not transductive)
        max_row_count += min(max_unlabelled + 2, 2 * len(episode.held_out.y))
    side = weigh_examples(SideRows.concatenate(parts), prior.means, episode.means.seen)
    prior, side = decouple_outliers(prior, side), side.pad(round_up_to_bucket(max_row_count))
    return SimulatedEpisode(episode, synthetic, prior, side, ~is_used[np.argsort(order)])


def compute_statistics(task: SimulatedEpisode, assignments: Assignments) -> np.ndarray:
    """Summary statistics of the untuned rule's `assignments`. They need no labels."""
    side, statistics = task.side, []
    for source in (UNLABELLED, CANDIDATES):
        mask = side.source == source
        multiplicity = side.multiplicity[mask, None] / (
            side.multiplicity[mask].mean() if mask.any() else 1
        )
        probs = multiplicity * compute_probabilities(assignments.log_odds[mask])
        fractions = probs.mean(axis=0) * probs.shape[1] if mask.any() else np.zeros(1)
        statistics += [*np.sqrt(np.quantile(fractions, (0.1, 0.3, 0.5, 0.7, 0.9)))]
        for cosines in (assignments.prior_cosines[mask], assignments.cosines[mask]):
            statistics.append(np.vdot(probs, cosines) / (probs.sum() + 1) / task.prior.mean_cosine)
    return np.array(statistics)


def _compute_ranks_and_sizes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, class_indices, sizes = np.unique(y, return_inverse=True, return_counts=True)
    return rank_in_class(y), sizes[class_indices]


def _sample_mean_errors(
    rng: np.random.Generator, episode: PooledTask, prior: Prior, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """[U, d]. A source that knows only a class's name has part of the generator's error."""
    members = y == np.arange(len(prior.means))[:, None]
    true_means = members @ x / np.maximum(members.sum(axis=1, keepdims=True), 1)
    first, second = rng.choice(episode.means.seen, (2, len(true_means)))
    return (0.7 * (prior.means - true_means) + 0.4 * (first - second)).astype(np.float32)


def _sample_candidates(
    rng: np.random.Generator,
    config: SimulationConfig,
    episode: PooledTask,
    x: np.ndarray,
    y: np.ndarray,
    sizes: np.ndarray,
) -> SideRows:
    """At most `sizes` [U] of the rows, with the fraction `config.defects` corrupted."""
    order = rng.permutation(len(y))
    labels: np.ndarray = y[order]
    limits: np.ndarray = np.minimum(sizes, _MAX_CANDIDATES)[labels]
    order = order[rank_in_class(labels) < limits]
    x, y = x[order], y[order]
    off_topic = _sample_foreign_rows(rng, episode, len(y))
    boilerplate = off_topic[rng.choice(len(y), 3)[np.arange(len(y)) % 3]] if len(y) else x
    defects = np.stack([rng.permutation(x), rng.permutation(off_topic), boilerplate])
    replacements = defects[rng.integers(3, size=len(y)), np.arange(len(y))]
    x = np.where(rng.random((len(y), 1)) < config.defects, replacements, x)
    # A class with fewer rows than its entry in `sizes` gets the same total weight.
    multiplicity = np.minimum(sizes, MAX_EFFECTIVE_CANDIDATES)[y] / np.bincount(y)[y]
    return SideRows.of(CANDIDATES, x, y)._replace(multiplicity=multiplicity.astype(np.float32))


def _sample_foreign_rows(rng: np.random.Generator, episode: PooledTask, count: int) -> np.ndarray:
    """Training rows [count, d], moved to classes that do not exist: blends of three seen ones."""
    (x, y), means = episode.task.rows.unpadded(), episode.means.seen
    centre = means.mean(axis=0)
    blends = rng.choice(means - centre, (3, count // _FOREIGN_CLASS_ROWS + 1)).sum(axis=0) / 3**0.5
    rows = rng.choice(len(y), count)
    return normalize_rows(
        x[rows] - means[y[rows]] + centre + blends[np.arange(count) // _FOREIGN_CLASS_ROWS]
    )
