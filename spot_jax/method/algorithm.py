"""SPOT from end to end, for a batch of runs. Each step stacks the runs' work on the devices."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

from spot_jax.core.stages import Scope, measure_time, run_stage
from spot_jax.core.types import Params
from spot_jax.method.arms import Arm, ArmRequest, choose_arm, train_arms
from spot_jax.method.choices import CountChoice, CountRequest, choose_counts
from spot_jax.method.pools import generate_pools
from spot_jax.method.runs import PooledRun, Run
from spot_jax.method.side import apply_side_information
from spot_jax.method.trained import Trained, add_spot_arm
from spot_jax.method.tuning import tune_classifiers
from spot_jax.selection.base import Selector, TrainingData, train_selectors
from spot_jax.selection.baselines import All
from spot_jax.selection.learned import Learned

type Arms = tuple[dict[str, CountChoice], dict[str, Arm]]


class _SelectorEntry(NamedTuple):
    """A run's selector, or the baseline that is the arm named `baseline`."""

    run: PooledRun
    baseline: str | None
    selector: Selector

    @property
    def stage(self) -> str:
        return f"baseline.{self.baseline}" if self.baseline else "selector"


def train_runs(runs: Sequence[Run]) -> list[Trained]:
    """Generates pools, trains the selector, validates it against controls, and classifies."""
    timing = partial(measure_time, [run.stages for run in runs])
    with timing("generator"):
        pooled_runs = generate_pools(runs)
    with timing("classifier"):
        pooled_runs = tune_classifiers(pooled_runs)
        controls = dict(zip(pooled_runs, _train_controls(pooled_runs), strict=True))
    selector_runs = [run for run in pooled_runs if run.has_selector]
    entries = [entry for run in selector_runs for entry in _list_selectors(run)]
    with measure_time([run.stages for run in selector_runs], "selector"):
        policies = _train_policies(entries, [controls[x.run][0]["rule"].count for x in entries])
    with timing("classifier"):
        selected = defaultdict[PooledRun, list[Arms]](list)
        for entry, arms in zip(entries, _train_selector_arms(entries, policies), strict=True):
            selected[entry.run].append(arms)
    return apply_side_information(
        [_choose_spot(run, controls[run], selected[run]) for run in pooled_runs]
    )


def _train_controls(runs: Sequence[PooledRun]) -> list[Arms]:
    """The full pool and, in a run with a selector, each fixed selector at its best count."""
    count_requests = [
        CountRequest(
            run,
            Scope.CONTROLS,
            "control-counts",
            {name: (x, {}) for name, x in run.recipe.controls.items() if run.has_selector},
        )
        for run in runs
    ]
    choices = [
        searched | {"all": CountChoice(All(), {}, run.recipe.generator.pool_size)}
        for run, searched in zip(runs, choose_counts(count_requests), strict=True)
    ]
    requests = map(ArmRequest, runs, repeat(Scope.CONTROLS), repeat("control-arms"), choices)
    return list(zip(choices, train_arms(list(requests)), strict=True))


def _list_selectors(run: PooledRun) -> list[_SelectorEntry]:
    """The run's selector, and then its baselines that learn or are plug-ins."""
    assert run.recipe.selector
    baselines = (x for x in run.recipe.baselines.items() if x[0] not in run.recipe.controls)
    return [_SelectorEntry(run, *x) for x in ((None, run.recipe.selector), *baselines)]


def _train_policies(entries: Sequence[_SelectorEntry], rule_counts: Sequence[int]) -> list[Params]:
    requests = []
    for entry, count in zip(entries, rule_counts, strict=True):
        run, _, selector = entry
        episodes = run.seen_episodes if isinstance(selector, Learned) else []
        data = TrainingData(episodes or run.reward, run.classifier, count, run.stages, entry.stage)
        requests.append(run.stages.request(Scope.RUN, entry.stage, selector, data))
    return run_stage(train_selectors, requests, persist=True)


def _train_selector_arms(
    entries: Sequence[_SelectorEntry], policies: Sequence[Params]
) -> list[Arms]:
    """A run's selector is the arm "trained" if it has params; otherwise it replaces "rule"."""
    count_requests = []
    for x, policy in zip(entries, policies, strict=True):
        selectors = {x.baseline or ("trained" if policy else "rule"): (x.selector, policy)}
        count_requests.append(CountRequest(x.run, Scope.RUN, f"{x.stage}-count", selectors))
    choices = choose_counts(count_requests)
    requests = [
        ArmRequest(x.run, Scope.RUN, f"{x.stage}-arm", choice)
        for x, choice in zip(entries, choices, strict=True)
    ]
    return list(zip(choices, train_arms(requests), strict=True))


def _choose_spot(run: PooledRun, controls: Arms, selected: Sequence[Arms]) -> Trained:
    """`spot` is the selector, unless the rule or the full pool validates clearly better."""
    names = dict.fromkeys(["rule", "all", *run.recipe.controls, *run.recipe.baselines])
    choices = {name: controls[0].get(name, controls[0]["all"]) for name in names}
    arms, used = {name: controls[1].get(name, controls[1]["all"]) for name in names}, "all"
    for selected_choices, selected_arms in selected:
        choices, arms = choices | selected_choices, arms | selected_arms
    if selected:
        (used,) = selected[0][0]
        if run.recipe.fallback:
            thresholds = dict.fromkeys(["rule"] if run.recipe.budget else ["rule", "all"], 1.0)
            used = choose_arm({name: arm.outcomes for name, arm in arms.items()}, used, thresholds)
    return Trained(run, add_spot_arm(choices, used), used, add_spot_arm(arms, used))
