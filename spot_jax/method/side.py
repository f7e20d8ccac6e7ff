"""The arms of a run with side information. They start from the inductive run, their fallback."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers.base import Classifier
from spot_jax.classifiers.ensemble import is_ensemble
from spot_jax.core.keys import derive_rng
from spot_jax.core.mapping import map_nested
from spot_jax.core.metrics import Outcomes
from spot_jax.core.progress import log_warnings
from spot_jax.core.stages import Scope, log_progress, measure_time
from spot_jax.core.types import Params
from spot_jax.data.side import SideInformation
from spot_jax.errors import SpotError
from spot_jax.method.arms import ArmFit, ArmRequest, Trial, create_arm, fit_arms
from spot_jax.method.choices import CountChoice
from spot_jax.method.runs import REAL, PooledRun
from spot_jax.method.side_choice import choose_side_arm
from spot_jax.method.side_members import attach_plain_kernel, refit_members
from spot_jax.method.side_simulation import (
    Simulation,
    project_unlabelled,
    simulate_runs,
    train_policies,
)
from spot_jax.method.trained import RowDecisions, SideResult, Trained, add_spot_arm
from spot_jax.side.blocks import find_row_classes, merge_pools
from spot_jax.side.episodes import SimulatedEpisode, assign_rows
from spot_jax.side.policy import Shortlist, correct_log_odds
from spot_jax.side.pool import build_joint_pools
from spot_jax.side.rows import EXAMPLES
from spot_jax.side.rule import NEVER
from spot_jax.side.units import check_units, map_to_space


class SideTask(NamedTuple):
    """A run with side information, and its inductive selection.

    Attributes:
      synthetic: how it selects from its generator's pools.
      outcomes: of that selection, on the scoring episodes.
      policy: stored params, which may be empty. Only the chosen arm is then fitted to the real
        task. None trains a policy, and fits every arm.
      is_selection_only: whether not even the chosen arm is fitted, given a stored `policy`.
    """

    run: PooledRun
    synthetic: CountChoice
    outcomes: list[Outcomes]
    policy: Params | None = None
    is_selection_only: bool = False


class _Selected(NamedTuple):
    """Each arm's log-odds [N, U], on each scoring episode and then each block of the real task."""

    simulation: Simulation
    policy: Params
    log_odds: dict[str, list[np.ndarray]]


def apply_side_information(runs: Sequence[Trained]) -> list[Trained]:
    """The runs with the arms of their side information, where it covers an unseen class."""
    tasks = {
        index: SideTask(x.run, x.choices["spot"], x.arms["spot"].outcomes)
        for index, x in enumerate(runs)
        if _check_usable(x.run)
    }
    results = list(runs)
    for index, side in zip(tasks, fit_side_tasks(list(tasks.values())), strict=True):
        inductive = runs[index].arms
        baselines = {name: inductive[name] for name in runs[index].run.recipe.baselines}
        arms = side.arms | {"inductive": inductive["spot"]} | baselines
        results[index] = runs[index]._replace(arms=add_spot_arm(arms, side.used), side=side)
    return results


def project_side(run: PooledRun) -> SideInformation:
    """The run's side information in its real task's space."""
    labelled = map_to_space(run.encodings[REAL].space, run.side._replace(unlabelled=None))
    unlabelled = project_unlabelled(run)
    return labelled._replace(unlabelled=np.asarray(unlabelled.x) if unlabelled else None)


def check_side_information(classifier: Classifier, side: SideInformation) -> None:
    """The rule compares cosines, which needs the rows that the linear classifiers see."""
    if side.protocol != "inductive" and not is_ensemble(classifier):
        keys = " and ".join(f"data.{source}" for source in side.protocol.split("+"))
        raise SpotError(
            "Side information needs the default recipe's linear classifiers. Use those, or set "
            f"{keys} to none."
        )


def fit_side_tasks(tasks: Sequence[SideTask]) -> list[SideResult]:
    """Tunes each rule, trains each policy that is not stored, and validates and fits the arms."""
    timing = partial(measure_time, [task.run.stages for task in tasks])
    with timing("selector"):
        simulations = simulate_runs([(task.run, task.synthetic) for task in tasks])
        untrained = [x for x, task in zip(simulations, tasks, strict=True) if task.policy is None]
        trained = iter(train_policies(untrained))
        policies = [next(trained) if task.policy is None else task.policy for task in tasks]
    with timing("classifier"):
        selected = list(map(_select_rows, refit_members(simulations), policies, strict=True))
        validation_requests = [
            ArmRequest(
                x.simulation.run,
                Scope.RUN,
                "side/controls",
                _build_episode_trials(x, list(x.log_odds)),
            )
            for x in selected
        ]
        plans = list(
            map(
                _plan_arms,
                tasks,
                selected,
                validation_requests,
                fit_arms(validation_requests),
                strict=True,
            )
        )
        return [
            plan.build_result(fits)
            for plan, fits in zip(plans, fit_arms([x.request for x in plans]), strict=True)
        ]


class _ArmPlan(NamedTuple):
    """The fits that remain once validation has chosen an arm, and what is known before them."""

    request: ArmRequest[list[Trial]]
    episodes: dict[str, list[Trial]]
    outcomes: dict[str, list[Outcomes]]
    result: SideResult

    def build_result(self, fits: dict[str, ArmFit]) -> SideResult:
        run, arms = self.request.run, {}
        for name, trials in self.request.arms.items():
            fit = ArmFit(self.outcomes.get(name, fits[name].outcomes), fits[name].params)
            arms[name] = create_arm(run, [*self.episodes.get(name, ()), *trials], fit)
        return self.result._replace(arms=arms)


def _check_usable(run: PooledRun) -> bool:
    """Whether the run has side information on an unseen class. Raises if its units are wrong."""
    side, space = run.side, run.encodings[REAL].space
    if not (run.task.num_unseen and side.has_unseen_information(run.task.num_seen)):
        if side.protocol != "inductive":
            log_warnings(
                [f"the side information ({side.protocol}) is of no unseen class, and is not used"]
            )
        return False
    check_units(space, run.projected[REAL].task.rows.unpadded()[0], project_side(run))
    return True


def _list_simulated_tasks(simulation: Simulation) -> list[SimulatedEpisode]:
    return [*simulation.scoring, *(block.task for block in simulation.blocks)]


def _select_rows(simulation: Simulation, policy: Params) -> _Selected:
    log_progress([simulation.run.stages], "side information: validating and calibrating each arm")
    tasks = _list_simulated_tasks(simulation)
    trainer, log_odds = simulation.run.recipe.side_trainer, {}
    requests = [(x, simulation.rule) for x in tasks]
    assignments = assign_rows(requests)
    if trainer and policy:
        pairs = zip(tasks, assignments, strict=True)
        log_odds["trained"] = correct_log_odds([(trainer.policy, policy, *pair) for pair in pairs])
    log_odds["rule"] = [x.log_odds for x in assignments]
    log_odds["all"] = [x.log_odds for x in assign_rows(requests, keep_all=True)]
    if 0 < simulation.rows.count_rows(EXAMPLES) < len(simulation.rows.y):
        log_odds["examples"] = [
            np.where(task.side.source[:, None] == EXAMPLES, x, np.float32(NEVER))
            for task, x in zip(tasks, log_odds["rule"], strict=True)
        ]
    return _Selected(simulation, policy, log_odds)


def _plan_arms(
    task: SideTask,
    selected: _Selected,
    validation: ArmRequest[list[Trial]],
    fits: dict[str, ArmFit],
) -> _ArmPlan:
    simulation, policy, log_odds = selected
    outcomes = {name: fit.outcomes for name, fit in fits.items()}
    outcomes["inductive"] = [
        x.select_rows(y.is_scored) for x, y in zip(task.outcomes, simulation.scoring, strict=True)
    ]
    used, has_wrong_labels = choose_side_arm(simulation, outcomes, log_odds)
    selector_arm = used if used in ("trained", "rule") else next(iter(log_odds))
    if task.policy is None:
        selected = selected._replace(
            log_odds=log_odds | {"random": _shuffle_rows(selected, selector_arm)}
        )
        trials = _build_real_trials(selected, list(selected.log_odds))
        trials["random"][:0] = _build_episode_trials(selected, ["random"])["random"]
    else:
        is_fitted = used in log_odds and not task.is_selection_only
        trials = _build_real_trials(selected, [used] if is_fitted else [])
    decisions = _list_decisions(selected, selector_arm, used)
    result = SideResult({}, used, policy, decisions, outcomes["inductive"], has_wrong_labels)
    request = ArmRequest(simulation.run, Scope.RUN, "side/arms", trials)
    return _ArmPlan(request, dict(validation.arms), outcomes, result)


def _list_decisions(selected: _Selected, selector_arm: str, used: str) -> RowDecisions:
    simulation, log_odds = selected.simulation, selected.log_odds
    (classes, scores), (used_classes, used_scores) = (
        find_row_classes(simulation.blocks, log_odds[arm][len(simulation.scoring) :])
        for arm in (selector_arm, used if used in log_odds else selector_arm)
    )
    is_kept = (used_scores > 0) & (used in log_odds)
    return RowDecisions(np.where(is_kept, used_classes, classes), scores, is_kept)


def _shuffle_rows(selected: _Selected, arm: str) -> list[np.ndarray]:
    """Log-odds that keep as many of each class's shortlisted rows as `arm` does, at random."""
    simulation, results = selected.simulation, []
    for index, task in enumerate(_list_simulated_tasks(simulation)):
        log_odds = selected.log_odds[arm][index]
        rows, classes = Shortlist.of(task.side, selected.log_odds["rule"][index])
        keys = derive_rng(simulation.run.stages.seed, f"side/random/{index}").random(len(rows))
        order, shuffled = np.argsort(classes, kind="stable"), np.lexsort((keys, classes))
        results.append(log_odds.copy())
        values: np.ndarray = log_odds[rows, classes]
        values[order] = values[shuffled]
        results[-1][rows, classes] = values
    return results


def _build_episode_trials(selected: _Selected, names: list[str]) -> dict[str, list[Trial]]:
    simulation = selected.simulation
    groups = (
        [
            (x, simulation.rule, log_odds)
            for x, log_odds in zip(simulation.scoring, selected.log_odds[name], strict=False)
        ]
        for name in names
    )
    return {
        name: [
            Trial(
                attach_plain_kernel(simulation, x.episode.replace(pool=pool), [(x, log_odds)]),
                selection,
                x.is_scored,
            )
            for x, log_odds, (pool, selection) in zip(
                simulation.scoring, selected.log_odds[name], pools, strict=False
            )
        ]
        for name, pools in zip(names, map_nested(build_joint_pools, groups), strict=True)
    }


def _build_real_trials(selected: _Selected, names: list[str]) -> dict[str, list[Trial]]:
    run, _, blocks, _, scoring, _, rule = selected.simulation
    log_odds = [selected.log_odds[name][len(scoring) :] for name in names]
    if len(blocks) == 1:
        pools = build_joint_pools([(blocks[0].task, rule, x) for (x,) in log_odds])
    else:
        pools = [merge_pools(blocks, rule, x) for x in log_odds]
    trials, tasks = {}, [block.task for block in blocks]
    for name, x, (pool, selection) in zip(names, log_odds, pools, strict=True):
        pooled, pairs = run.real.replace(pool=pool), zip(tasks, x, strict=True)
        trials[name] = [Trial(attach_plain_kernel(selected.simulation, pooled, pairs), selection)]
    return trials
