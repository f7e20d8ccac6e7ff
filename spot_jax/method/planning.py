"""Decides, on the host, a run's kind of feature space and the rows of each of its episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spot_jax.core.keys import derive_rng
from spot_jax.core.spaces import SpaceKind
from spot_jax.core.stages import Scope, log_progress, map_requests, run_stage
from spot_jax.core.types import Episode, Rows, Task
from spot_jax.data.splits.episodes import (
    build_episodes,
    describe_class_shortage,
    get_held_out_seen_rows,
    make_index_rows,
    split_off_seen_rows,
)
from spot_jax.method.recipes import IDENTITY, MIN_MAX
from spot_jax.method.runs import REAL, Run
from spot_jax.method.space_choice import choose_space

# With fewer rows for each component, the axes fit the rows that they were computed from much better
# than any others, so a reward episode needs its own.
_MIN_ROWS_PER_SHARED_COMPONENT = 4


class TaskPlan(NamedTuple):
    """A task with raw class vectors, whose rows are indices into the run's training rows.

    Attributes:
      classes: the indices of its classes among the real task's.
      held_out: an episode's rows to score.
      seen_rows: the rows that the paper's reward scores, if the selector learns on this episode.
      row_map_source: the task whose principal components it uses, if not its own.
    """

    name: str
    kind: SpaceKind
    task: Task
    classes: np.ndarray
    held_out: Rows | None = None
    seen_rows: Rows | None = None
    row_map_source: TaskPlan | None = None


class RunPlan(NamedTuple):
    scoring: list[TaskPlan]
    reward: list[TaskPlan]
    real: TaskPlan


def plan_runs(runs: Sequence[Run]) -> list[RunPlan]:
    requests = (run.stages.request(Scope.EPISODES, "plan", run) for run in runs)
    return run_stage(map_requests(_plan_run), requests)


def _plan_run(run: Run) -> RunPlan:
    task, recipe, rng = run.task, run.recipe, derive_rng(run.stages.seed, "episodes")
    kind = SpaceKind(recipe.space)
    if recipe.space not in (MIN_MAX, IDENTITY):
        # All seeds share the choice, so that they differ only in their random draws.
        arguments = task, derive_rng(0, "episodes").spawn(1)[0], recipe.components, recipe.space
        name = f"space-kind/{recipe.space}/{recipe.components}"
        request = run.stages.request(Scope.DATASET, name, *arguments)
        (kind,) = run_stage(map_requests(choose_space), [request])
        log_progress([run.stages], f"feature space: {kind.name}")
    y = task.rows.labels
    rows = make_index_rows(np.arange(len(y)), y, len(task.rows.y))
    real = TaskPlan(REAL, kind, task.replace(rows=rows, groups=None), np.arange(task.num_classes))
    if describe_class_shortage(task):
        return RunPlan([], [], real)

    def plan_episodes(role: str, pairs: list[tuple[Episode, Rows | None]]) -> list[TaskPlan]:
        return [
            TaskPlan(f"{role}-{index}", kind, x.task, x.classes, x.held_out, seen_rows)
            for index, (x, seen_rows) in enumerate(pairs)
        ]

    scoring, reward = build_episodes(task, *recipe.episodes, rng)
    if not reward:  # The scoring episodes then hold out some seen rows for the reward.
        return RunPlan(
            plan_episodes("scoring", [split_off_seen_rows(x) for x in scoring]), [], real
        )
    # The axes use no label, and reward episodes give no validation score, so they may share them.
    source = real if len(y) >= _MIN_ROWS_PER_SHARED_COMPONENT * recipe.components else None
    reward_plans = plan_episodes("reward", [(x, get_held_out_seen_rows(x)) for x in reward])
    return RunPlan(
        plan_episodes("scoring", [(x, None) for x in scoring]),
        [x._replace(row_map_source=source) for x in reward_plans],
        real,
    )
