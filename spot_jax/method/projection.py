"""Fits each task's feature space, and maps rows into it on the devices."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from spot_jax.core.linear import compute_class_means, fit_whitenings, map_blocks, whiten_rows
from spot_jax.core.mapping import map_portable
from spot_jax.core.spaces import (
    VECTOR_SHRINKAGE,
    RowMap,
    Space,
    create_identity_space,
    fit_min_max,
    fit_row_maps,
    fit_vectors,
)
from spot_jax.core.stages import Scope, run_stage
from spot_jax.core.types import Rows, Task
from spot_jax.method.planning import TaskPlan
from spot_jax.method.recipes import IDENTITY, MIN_MAX
from spot_jax.method.runs import Run

_FINGERPRINT_ENTRIES = 4096  # Of each array.
_BLOCK_ROWS = 2048


class Projection(NamedTuple):
    """Raw rows to map into a space. `name` identifies them among those of the run's episodes.

    Attributes:
      rows: with indices into the run's training rows, or else with raw features.
    """

    run: Run
    space: Space
    name: str
    rows: Rows


def fit_spaces(requests: Sequence[tuple[Run, TaskPlan]]) -> list[Space]:
    """Each task's space, fitted to its training rows and to those of its `row_map_source`."""
    return run_stage(
        _fit_spaces,
        (run.stages.request(Scope.EPISODES, f"space/{x.name}", run, x) for run, x in requests),
    )


def project_rows(projections: Sequence[Projection]) -> list[Rows]:
    """The rows in their spaces. Runs with the same episodes share them."""
    requests = (
        x.run.stages.request(Scope.EPISODES, f"rows/{x.name}/{fingerprint_space(x.space)}", *x)
        for x in projections
    )
    return run_stage(_project_rows, requests)


def project_tasks(requests: Sequence[tuple[Run, TaskPlan, Space]]) -> list[Task]:
    """Each task with its rows and class vectors in its space."""
    rows = project_rows([Projection(run, space, x.name, x.task.rows) for run, x, space in requests])
    return [
        plan.task.replace(rows=task_rows, class_vectors=space.vectors(plan.task.class_vectors))
        for (_, plan, space), task_rows in zip(requests, rows, strict=True)
    ]


def fingerprint_space(space: Space) -> str:
    """Distinguishes a stored space from a refit on other hardware, which rounds differently."""
    samples = (
        x.flat[:: x.size // _FINGERPRINT_ENTRIES + 1].tobytes()
        for x in jax.tree.leaves(space.row_map)
    )
    return hashlib.sha256(b"".join(samples)).hexdigest()[:12]


def _fit_spaces(requests: Sequence[tuple[Run, TaskPlan]]) -> list[Space]:
    is_principal = [plan.kind.name not in (MIN_MAX, IDENTITY) for _, plan in requests]
    principal = iter(
        _fit_principal_spaces([x for x, flag in zip(requests, is_principal, strict=True) if flag])
    )
    spaces = [
        next(principal) if flag else _fit_on_host(*request)
        for request, flag in zip(requests, is_principal, strict=True)
    ]
    # As a checkpoint would return them: another memory order would round differently.
    return jax.tree.map(partial(np.asarray, order="C"), spaces)


def _fit_on_host(run: Run, plan: TaskPlan) -> Space:
    if plan.kind.name == IDENTITY:
        return create_identity_space(run.task)
    indices, y = plan.task.rows.unpadded()
    return fit_min_max(plan.task.replace(rows=Rows.from_raw(run.task.rows.x[indices], y)))


def _fit_principal_spaces(requests: Sequence[tuple[Run, TaskPlan]]) -> list[Space]:
    """Principal components of the rows, and a map of the class vectors to match."""
    sources = ((run, plan.row_map_source or plan) for run, plan in requests)
    spaces = run_stage(
        fit_row_maps,
        (
            run.stages.request(
                Scope.EPISODES,
                f"row-map/{plan.name}",
                *(_upload_features(run), plan.task.rows, run.recipe.components, plan.kind),
            )
            for run, plan in sources
        ),
    )
    rows = project_rows(
        [
            Projection(run, space, x.name, x.task.rows)
            for (run, x), space in zip(requests, spaces, strict=True)
        ]
    )
    whitenings = fit_whitenings(rows, VECTOR_SHRINKAGE)
    for matrix, space in zip(whitenings, spaces, strict=True):
        if space.bias is not None:  # Its constant last column would make all class means parallel.
            matrix[-1] = 0
    calls = (partial(whiten_rows, x.x, matrix) for x, matrix in zip(rows, whitenings, strict=True))
    whitened = map_portable(calls, keep_on_device=True)
    means = compute_class_means(x.replace(x=z) for x, z in zip(rows, whitened, strict=True))
    return [
        fit_vectors(
            space,
            np.asarray(plan.task.class_vectors)[: plan.task.num_seen],
            None if plan.kind.projected else class_means.astype(np.float64),
            plan.kind,
        )
        for (_, plan), space, class_means in zip(requests, spaces, means, strict=True)
    ]


def _project_rows(projections: Sequence[tuple[Run, Space, str, Rows]]) -> list[Rows]:
    """Principal components of the training rows are computed once for each row map."""
    is_indexed = [len(rows.x.shape) == 1 for *_, rows in projections]
    is_gathered = [
        flag and space.transform.ndim == 2
        for (_, space, *_), flag in zip(projections, is_indexed, strict=True)
    ]
    requests = (
        run.stages.request(
            Scope.EPISODES,
            f"components/{fingerprint_space(space)}",
            *(space.row_map, _upload_features(run), np.arange(len(run.task.rows.y))),
        )
        for run, space, *_ in compress(projections, is_gathered)
    )
    components = iter(run_stage(_apply_row_maps, requests))
    calls = []
    for (run, space, _, rows), indexed, gathered in zip(
        projections, is_indexed, is_gathered, strict=True
    ):
        if gathered:
            calls.append(partial(_take_rows, next(components), rows.x))
        elif indexed:
            calls.append(partial(_apply_row_map, space.row_map, _upload_features(run), rows.x))
        else:
            calls.append(partial(_apply_row_map, space.row_map, rows.x, np.arange(len(rows.y))))
    features = map_portable(calls, keep_on_device=True)
    return [rows.replace(x=x) for (*_, rows), x in zip(projections, features, strict=True)]


def _apply_row_maps(requests: Sequence[tuple[RowMap, Any, np.ndarray]]) -> list[Any]:
    return map_portable((partial(_apply_row_map, *x) for x in requests), keep_on_device=True)


def _apply_row_map(row_map: RowMap, features: Any, indices: Any) -> Any:
    return map_blocks(lambda block: row_map.apply(features[block]), indices, _BLOCK_ROWS)


def _take_rows(x: Any, indices: Any) -> Any:
    return x[indices]


def _upload_features(run: Run) -> Any:
    return run.upload("training", run.task.rows.x)
