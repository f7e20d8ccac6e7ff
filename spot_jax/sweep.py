"""Sweeps: one config run under many sets of overrides, ranked by validation score."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from spot_jax.config import resolve
from spot_jax.config.digest import compute_digest
from spot_jax.core.progress import log_warnings
from spot_jax.engine.callbacks import Callback, MetricEvent
from spot_jax.engine.jobs import describe_machine
from spot_jax.engine.scheduling import get_capacity
from spot_jax.runtime import hosts, layout, storage
from spot_jax.runtime.staging import load_splits_from_anywhere
from spot_jax.runtime.storage import Location
from spot_jax.runtime.workdir import build_identity, lock_workdir, restore_initial_settings
from spot_jax.studies.page import write_sweep_report
from spot_jax.studies.points import (
    Point,
    collect_changed_keys,
    explain_inactive_keys,
    validate_search,
)
from spot_jax.studies.predefined import one_at_a_time
from spot_jax.studies.ranking import (
    Row,
    compute_score,
    rank_rows,
    ranks_selector,
    select_ranked_arm,
)
from spot_jax.studies.runs import Outcome, Run, execute_runs, get_point_workdir
from spot_jax.studies.scheduler import Scheduler, check_recipes
from spot_jax.studies.search import Changes, Interval, TpeSearch, draws, grid

__all__ = ["Interval", "MetricEvent", "Row", "TpeSearch", "draws", "grid", "one_at_a_time", "sweep"]


def sweep(
    config: ConfigDict,
    changes: Sequence[Changes] | TpeSearch,
    workdir: str | Path,
    download: bool = False,
    keep_models: bool = False,
    prune: bool = False,
    callback: Callback | None = None,
) -> list[Row]:
    """Run the config under each set of changes, resuming any unfinished runs in `workdir`.

    Later calls with the same config and workdir reuse its finished runs and shared stages.

    Args:
      changes: a run's values by dotted key, as `grid` and `draws` return them, or an adaptive
        search. Runs that differ only in "seed" form one point, which "label" may name.
      download: whether missing benchmark files may be fetched.
      keep_models: whether every run writes its model and report, not only the best point's runs.
      prune: whether a point's seeds after the first run only while it can still be the best.
      callback: receives a `MetricEvent` for each training step, and for each arm's final scores.

    Returns:
      One row per point, by descending validation score. Pruned and then failed points come last.

    Raises:
      SpotError: on invalid input or an incompatible workdir, before training; or on a stop signal.
    """
    config = restore_initial_settings(config, workdir)
    points, root = validate_search(config, changes), storage.parse_location(workdir)
    log_warnings(explain_inactive_keys(points, collect_changed_keys(points)).values())
    if isinstance(changes, TpeSearch):
        check_recipes(points)
    keep_models = keep_models or len(points) == 1  # The only point is the best.
    is_selector_ranked, outcomes = ranks_selector(points), dict[tuple[str, int], Outcome]()
    load = lru_cache(1)(partial(load_splits_from_anywhere, may_download=download))

    def evaluate_runs(pairs: Sequence[tuple[Point, int]]) -> list[float]:
        runs, scores = [_build_run(root, *pair, keep_models) for pair in pairs], []
        run_outcomes = execute_runs(runs, load, root, callback)
        for (point, seed), outcome in zip(pairs, run_outcomes, strict=True):
            outcomes[point.name, seed] = outcome
            results = outcome.combine_results(point.runs[seed])
            ranked = results and select_ranked_arm(results, is_selector_ranked)
            scores.append(compute_score(ranked) if ranked else math.nan)
        return scores

    def write_results() -> None:
        for row in rows:
            for seed, results in row.results.items():
                if not outcomes[row.point.name, seed].is_single_run:
                    run_workdir = get_point_workdir(root, row.point.name, seed)
                    storage.write_json(run_workdir / layout.RESULTS, results)
        write_sweep_report(root, rows)

    base = resolve(config)
    identity = build_identity(base, (), describe_machine(base.precision), {"runs": "a sweep"})
    with lock_workdir(root, identity):
        # Hosts may differ in their devices, and must make the same decisions.
        scheduler = Scheduler(evaluate_runs, prune, sum(hosts.run_on_all_hosts(get_capacity)))
        if isinstance(changes, TpeSearch):
            scheduler.run_search(config, changes, partial(_memoize_proposals, root, changes))
        else:
            scheduler.run_points(points)
        if prune:
            scheduler.run_contenders()
        rows = rank_rows(list(scheduler.points.values()), outcomes)
        if not keep_models:
            best_runs = [_build_run(root, rows[0].point, seed, True) for seed in rows[0].results]
            execute_runs(best_runs, load, root)
        hosts.run_on_primary_host(write_results)
    return rows


def _build_run(root: Location, point: Point, seed: int, has_outputs: bool) -> Run:
    workdir, label = get_point_workdir(root, point.name, seed), f"{point.label}, seed {seed}"
    run = Run(point.runs[seed], workdir, root / "shared", label=label)
    return run if has_outputs else run._replace(outputs=())


def _memoize_proposals(
    root: Location, search: TpeSearch, start: int, propose: Callable[[], list[Any]]
) -> list[Any]:
    """The search's points from `start` on. They are stored, so that any cluster can resume it."""
    axes = {key: [isinstance(x, Interval), *map(str, x)] for key, x in search.axes.items()}
    path = root / layout.SEARCHES / f"{compute_digest([axes | {'seed': None}, search.seed])}.json"

    def read_or_propose() -> list[Any]:
        points = storage.read_json(path)["points"] if storage.exists(path) else []
        if len(points) == start:
            points += propose()
            storage.write_json(path, {"points": points})
        return points[start:]

    return hosts.run_on_primary_host(read_or_propose)
