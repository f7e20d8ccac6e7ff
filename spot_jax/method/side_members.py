"""Adapts the ensemble's plain members, and all its weights, to side information."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from spot_jax.classifiers.plain import KnownMeans
from spot_jax.core.stages import Scope, run_stage
from spot_jax.core.types import PooledTask, Rows
from spot_jax.method.plain import attach_kernel, has_plain_members
from spot_jax.method.side_simulation import (
    Simulation,
    list_distinct_tuning_episodes,
)
from spot_jax.method.tuning import TuningEpisode, refit_weights
from spot_jax.side.episodes import SimulatedEpisode, assign_rows
from spot_jax.side.pool import build_joint_pools, compute_known_means


def refit_members(simulations: Sequence[Simulation]) -> list[Simulation]:
    """Fits the members' weights again, since most plain ones learn nothing from side rows."""
    refitted = [x for x in simulations if x.tuning and has_plain_members(x.run)]
    requests = (x.run.stages.request(Scope.RUN, "side/tuning", x) for x in refitted)
    tunings = run_stage(
        lambda missing: refit_weights([(x.run, _build_tuning_episodes(x)) for (x,) in missing]),
        requests,
        persist=True,
    )
    runs = {x.run: replace(x.run, tuning=y) for x, y in zip(refitted, tunings, strict=True)}
    return [x._replace(run=runs.get(x.run, x.run)) for x in simulations]


def _build_tuning_episodes(simulation: Simulation) -> list[TuningEpisode]:
    tasks = list_distinct_tuning_episodes(simulation)
    assignments = assign_rows((x, simulation.rule) for x in tasks)
    requests = [(x, simulation.rule, y.log_odds) for x, y in zip(tasks, assignments, strict=True)]
    episodes = []
    for request, (pool, selection) in zip(requests, build_joint_pools(requests), strict=True):
        episode, is_scored = request[0].episode, request[0].is_scored
        x, y = (part[is_scored] for part in episode.held_out.unpadded())
        rows, known = Rows.of(x, y, len(episode.held_out.y)), compute_known_means(*request)
        episodes.append(TuningEpisode(episode.replace(pool=pool), rows, selection, known))
    return episodes


def attach_plain_kernel(
    simulation: Simulation, pooled: PooledTask, pairs: Iterable[tuple[SimulatedEpisode, np.ndarray]]
) -> PooledTask:
    """`pooled` under the refitted tuning, given the log-odds of each of its blocks."""
    if not has_plain_members(simulation.run):
        return pooled
    parts = [compute_known_means(task, simulation.rule, log_odds) for task, log_odds in pairs]
    known = KnownMeans(*map(np.concatenate, zip(*parts, strict=True)))
    if len(parts) > 1:
        order = np.argsort(np.concatenate([block.classes for block in simulation.blocks]))
        known = KnownMeans(known.fractions[order], known.means[order])
    return attach_kernel(simulation.run, pooled, known)
