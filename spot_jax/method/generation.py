"""Fits a generator to each task (SPOT, section 3.1). The tasks' training loops are stacked."""

from collections.abc import Sequence
from typing import NamedTuple

from spot_jax.core.device_arrays import download
from spot_jax.core.mapping import map_nested
from spot_jax.core.spaces import Space
from spot_jax.core.stages import Request, Scope, log_progress, map_requests, run_stage, train_loops
from spot_jax.core.types import Key, Loop, Params, Task
from spot_jax.generators.base import FitPlan, Generator
from spot_jax.generators.mixture import Mixture
from spot_jax.method.planning import TaskPlan
from spot_jax.method.projection import fit_spaces, project_tasks
from spot_jax.method.runs import Run


class GeneratorRequest(NamedTuple):
    run: Run
    plan: TaskPlan
    scope: Scope = Scope.GENERATOR

    @property
    def stage(self) -> str:
        return f"generator/{self.plan.name}"

    def create_loop_request(self, phase: str, loop: Loop) -> Request:
        return self.run.stages.request(self.scope, f"{self.stage}/{phase}", loop)


def fit_generators(requests: Sequence[GeneratorRequest]) -> list[tuple[Space, Params]]:
    """Each task's space, and the params of a generator fitted only to that task's rows."""
    results = run_stage(
        lambda missing: _fit_generators([GeneratorRequest(*x) for x in missing]),
        (x.run.stages.request(x.scope, x.stage, *x) for x in requests),
        persist=True,
    )
    return [(Space(**result["space"]), result["generator"]) for result in results]


def _fit_generators(requests: Sequence[GeneratorRequest]) -> list[Params]:
    spaces = fit_spaces([(x.run, x.plan) for x in requests])
    tasks = project_tasks(
        [(x.run, x.plan, space) for x, space in zip(requests, spaces, strict=True)]
    )
    plans = []
    for request, task in zip(requests, tasks, strict=True):
        sizes = f"{len(task.rows.labels)} rows of {task.num_seen} classes"
        log_progress([request.run.stages], f"{request.stage}: {sizes}")
        key = request.run.stages.key(request.stage)
        plans.append(_plan_fit(request, request.run.recipe.generator, key, task))
    params = _execute_plans(requests, plans)
    feedback_plans = list(map(_plan_feedback, requests, params, tasks, strict=True))
    return [
        {"space": space._asdict(), "generator": task_params}
        for space, task_params in zip(spaces, _execute_plans(requests, feedback_plans), strict=True)
    ]


def _execute_plans(requests: Sequence[GeneratorRequest], plans: Sequence[FitPlan]) -> list[Params]:
    loop_requests = (
        [request.create_loop_request(*item) for item in plan.loops.items()]
        for request, plan in zip(requests, plans, strict=True)
    )
    return [
        plan.finish(dict(zip(plan.loops, results, strict=True)))
        for plan, results in zip(plans, map_nested(train_loops, loop_requests), strict=True)
    ]


def _plan_fit(
    request: GeneratorRequest, generator: Generator, key: Key, task: Task, prefix: str = ""
) -> FitPlan:
    """The plan of a generator, or of a member of a mixture, whose phases begin with `prefix`."""
    if isinstance(generator, Mixture):
        plans = {
            name: _plan_fit(request, member, member_key, task, f"{name}/")
            for name, member, member_key in generator.list_members(key)
        }
        loops = {phase: loop for plan in plans.values() for phase, loop in plan.loops.items()}
        return FitPlan(
            loops, lambda results: {name: x.finish(results) for name, x in plans.items()}
        )

    def train(phase: str, loop: Loop) -> Params:
        return train_loops([request.create_loop_request(prefix + phase, loop)])[0]

    if type(generator).fit is not Generator.fit:
        return FitPlan({}, lambda _: generator.fit(key, download(task), train))
    loops, finish = generator.plan_fit(key, task)
    if not loops:  # Runs that differ in another member of the mixture share a closed form.
        name = f"{request.stage}/{prefix}{generator!r}"
        shared = request.run.stages.request(Scope.EPISODES, name, {})
        return FitPlan({}, lambda _: run_stage(map_requests(finish), [shared])[0])
    return FitPlan(
        {prefix + phase: loop for phase, loop in loops.items()},
        lambda results: finish({phase: results[prefix + phase] for phase in loops}),
    )


def _plan_feedback(request: GeneratorRequest, params: Params, task: Task) -> FitPlan:
    generator, feedback = request.run.recipe.generator, request.run.recipe.feedback
    loops = {"feedback": feedback.loop(generator, params, task)} if feedback.steps else {}
    return FitPlan(loops, lambda results: results.get("feedback", params))
