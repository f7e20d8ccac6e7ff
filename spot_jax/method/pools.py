"""Builds the `PooledTask` of each run's real task and episodes: embedded rows, and a pool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spot_jax.core.linear import compute_class_means
from spot_jax.core.mapping import map_nested
from spot_jax.core.stages import Request, Scope, map_requests, run_stage
from spot_jax.core.types import NO_ROWS, ClassMeans, Params, Pool, PooledTask, Rows, Task
from spot_jax.data.splits.episodes import drop_unseen_classes
from spot_jax.generators.base import get_pooled_classes
from spot_jax.method.encoding import Encoding, embed_parts, sample_pools
from spot_jax.method.generation import GeneratorRequest, fit_generators
from spot_jax.method.planning import RunPlan, TaskPlan, plan_runs
from spot_jax.method.projection import Projection, fingerprint_space, project_rows, project_tasks
from spot_jax.method.runs import REAL, PooledRun, ProjectedTask, Run
from spot_jax.selection.geometry import regress_directions
from spot_jax.selection.herding import rank_pools


class _PoolRequest(NamedTuple):
    """A task to build a pool for, and the generator that makes it.

    Attributes:
      is_ranked: whether a selector needs `PooledTask.ranks`.
    """

    plan: TaskPlan
    generator: GeneratorRequest
    is_ranked: bool

    @property
    def run(self) -> Run:
        return self.generator.run

    @property
    def classes(self) -> np.ndarray:
        task = self.plan.task
        return task.unseen_classes if self.plan.name == REAL else get_pooled_classes(task)


class _Projected(NamedTuple):
    """A request's task and held-out rows in its space. `encoding` has no embedding yet."""

    source: _PoolRequest
    encoding: Encoding
    task: Task
    held_out: Rows | None

    def create_request(self, scope: Scope, stage: str, *arguments: Any) -> Request:
        name = f"{stage}/{self.source.plan.name}/{fingerprint_space(self.encoding.space)}"
        return self.source.run.stages.request(scope, name, *arguments)


class _Embedded(NamedTuple):
    embedding: Params
    task: Task
    held_out: Rows
    means: ClassMeans


class _Pooled(NamedTuple):
    task: PooledTask
    encoding: Encoding
    projected: ProjectedTask


def generate_pools(runs: Sequence[Run]) -> list[PooledRun]:
    """Creates the episodes, and a space, a generator and a pool for each and for the real task."""
    plans = plan_runs(runs)
    pools = map_nested(_build_pools, map(_list_pools, runs, plans, strict=True))
    return list(map(_assemble_run, runs, plans, pools, strict=True))


def _list_pools(run: Run, plan: RunPlan) -> list[_PoolRequest]:
    selector = run.recipe.selector if plan.scoring else None
    has_shortlist = any(x.shortlist for x in run.recipe.learned_selectors)
    requests = [
        _PoolRequest(x, GeneratorRequest(run, x), is_ranked)
        for plans, is_ranked in (
            (plan.scoring, selector is not None),
            (plan.reward, selector is not None),
            ([plan.real], selector is not None and plan.real.task.num_unseen > 0),
        )
        for x in plans
    ]
    for episode in (plan.reward or plan.scoring) if run.recipe.rewards_seen_classes else ():
        name, task = f"seen-{episode.name}", drop_unseen_classes(episode.task)
        seen = TaskPlan(
            name, episode.kind, task, episode.classes[: task.num_seen], episode.seen_rows
        )
        generator = GeneratorRequest(run, episode)
        if not run.recipe.generator.makes_later_classes:  # A function keeps only its own pool.
            generator = GeneratorRequest(run, seen, Scope.RUN)
        requests.append(_PoolRequest(seen, generator, has_shortlist))
    return requests


def _build_pools(requests: Sequence[_PoolRequest]) -> list[_Pooled]:
    projected = _project_requests(requests)
    embedded = run_stage(
        _embed_tasks, (x.create_request(Scope.EMBEDDING, "embedded", *x) for x in projected)
    )
    encodings, pool_requests = [], []
    for x, (embedding, *_) in zip(projected, embedded, strict=True):
        encodings.append(x.encoding._replace(embedding=embedding))
        key = x.source.run.stages.key(f"pool/{x.source.plan.name}")
        arguments = encodings[-1], key, x.task, x.source.classes
        pool_requests.append(x.create_request(Scope.CLASSIFIER, "pool", *arguments))
    tasks = list(
        map(
            _create_pooled_task,
            projected,
            embedded,
            run_stage(sample_pools, pool_requests),
            strict=True,
        )
    )
    rank_requests = (
        x.create_request(Scope.CONTROLS, "ranks", task, x.source.run.recipe.rank_depth)
        for x, task in zip(projected, tasks, strict=True)
        if x.source.is_ranked
    )
    ranked = iter(run_stage(rank_pools, rank_requests))
    tasks = [next(ranked) if x.is_ranked else task for x, task in zip(requests, tasks, strict=True)]
    return [
        _Pooled(task, encoding, ProjectedTask(x.task, x.held_out or NO_ROWS, x.source.plan.classes))
        for task, encoding, x in zip(tasks, encodings, projected, strict=True)
    ]


def _project_requests(requests: Sequence[_PoolRequest]) -> list[_Projected]:
    encodings = [
        Encoding(space, x.run.recipe.generator, params, x.run.recipe.classifier, {})
        for x, (space, params) in zip(
            requests, fit_generators([x.generator for x in requests]), strict=True
        )
    ]
    triples = [
        (x.run, x.plan, encoding.space) for x, encoding in zip(requests, encodings, strict=True)
    ]
    held_out = iter(
        project_rows(
            [
                Projection(run, space, f"{plan.name}/held-out", plan.held_out)
                for run, plan, space in triples
                if plan.held_out
            ]
        )
    )
    return [
        _Projected(x, encoding, task, x.plan.held_out and next(held_out))
        for x, encoding, task in zip(requests, encodings, project_tasks(triples), strict=True)
    ]


def _embed_tasks(
    requests: Sequence[tuple[_PoolRequest, Encoding, Task, Rows | None]],
) -> list[_Embedded]:
    embeddings, row_sets = [], []
    for _, encoding, task, held_out in requests:
        embeddings.append(encoding.fit_embedding(task))
        encoding = encoding._replace(embedding=embeddings[-1])
        row_sets.append([(encoding, rows) for rows in (task.rows, held_out) if rows])
    embedded_sets = map_nested(embed_parts, row_sets)
    seen_means = compute_class_means(rows for rows, *_ in embedded_sets)
    return [
        _Embedded(
            embedding,
            task.replace(rows=rows),
            held_out[0] if held_out else NO_ROWS,
            ClassMeans(means),
        )
        for (_, _, task, _), embedding, (rows, *held_out), means in zip(
            requests, embeddings, embedded_sets, seen_means, strict=True
        )
    ]


def _create_pooled_task(projected: _Projected, embedded: _Embedded, pool: Pool) -> PooledTask:
    (_, task, held_out, means), source = embedded, projected.source
    if source.run.recipe.selector is not None:
        request = projected.create_request(
            Scope.EMBEDDING, "regression", task, means.seen, source.classes
        )
        means = means._replace(regressed=run_stage(map_requests(regress_directions), [request])[0])
    return PooledTask(source.plan.name, task, pool, held_out, means)


def _assemble_run(run: Run, plan: RunPlan, pools: list[_Pooled]) -> PooledRun:
    by_name = {x.task.name: x for x in pools}
    scoring, reward = (
        [by_name[x.name].task for x in plans] for plans in (plan.scoring, plan.reward)
    )
    task_plans, recipe = [*plan.scoring, *plan.reward, plan.real], run.recipe
    return PooledRun(
        run.task,
        recipe,
        run.stages,
        run.side,
        run.source,
        real=by_name[REAL].task,
        projected={name: x.projected for name, x in by_name.items()},
        scoring=scoring,
        reward=reward,
        seen_episodes=[x.task for x in pools[len(task_plans) :]],
        encodings={name: x.encoding for name, x in by_name.items()},
        generator_steps=sum(
            recipe.generator.num_steps(x.task) + recipe.feedback.steps for x in task_plans
        ),
        space_name=plan.real.kind.name,
    )
