"""Simulates a run's side information on its episodes, and tunes the rule and the policy there."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spot_jax.classifiers.calibration import calibrate, is_clearly_better
from spot_jax.classifiers.linear import Linear
from spot_jax.classifiers.training import (
    FitRequest,
    ScoreRequest,
    compute_outcomes,
    fit_classifiers,
)
from spot_jax.core.keys import derive_rng
from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_nested
from spot_jax.core.metrics import Outcomes
from spot_jax.core.stages import Scope, log_progress, run_stage, train_loops
from spot_jax.core.types import Params, PooledTask, Rows
from spot_jax.data.side import SOURCES
from spot_jax.errors import SpotError
from spot_jax.method.choices import CountChoice, select_candidates
from spot_jax.method.encoding import embed_parts
from spot_jax.method.projection import Projection, project_rows
from spot_jax.method.runs import REAL, PooledRun
from spot_jax.side.blocks import ClassBlock, partition_task
from spot_jax.side.episodes import (
    SIMULATION_CONFIGS,
    SimulatedEpisode,
    SimulationConfig,
    assign_rows,
    compute_statistics,
    count_kept_unlabelled,
    simulate_episode,
)
from spot_jax.side.means import compute_kept_means, create_prior
from spot_jax.side.policy import build_training_episodes
from spot_jax.side.rows import CANDIDATES, EXAMPLES, UNLABELLED, SideRows
from spot_jax.side.rule import SideRule, tune_rules
from spot_jax.side.trust import weigh_examples

_MAX_REWARD_EPISODES, _TUNING_SAMPLES = 3, 2


class _Template(NamedTuple):
    """An episode with the real task's side rows, and the outside candidates of its own classes."""

    task: SimulatedEpisode
    candidates: tuple[np.ndarray, np.ndarray]


class Simulation(NamedTuple):
    """A run's real side information, and its counterparts on the episodes.

    Attributes:
      rows: the real side information about the unseen classes, embedded.
      blocks: the real task with those rows.
      scoring, tuning: the scoring and the reward episodes, simulated with the config that best
        matches the real information.
    """

    run: PooledRun
    rows: SideRows
    blocks: list[ClassBlock]
    reward_templates: list[_Template]
    scoring: list[SimulatedEpisode]
    tuning: list[SimulatedEpisode]
    rule: SideRule = SideRule()


def project_unlabelled(run: PooledRun) -> Rows | None:
    """The run's unlabelled rows in its real task's space."""
    if (x := run.side.unlabelled) is None:
        return None
    rows = Rows.from_raw(run.upload("unlabelled", x))
    return project_rows([Projection(run, run.encodings[REAL].space, "unlabelled", rows)])[0]


def simulate_runs(requests: Sequence[tuple[PooledRun, CountChoice]]) -> list[Simulation]:
    """Each run's simulation and tuned rule, given how it selects from its generator's pools."""
    simulations = [_simulate_run(*request) for request in requests]
    tuned = [x for x in simulations if x.scoring]
    stage_requests = (x.run.stages.request(Scope.RUN, "side/rule", x) for x in tuned)
    settings = iter(run_stage(_tune_rules, stage_requests, persist=True))
    return [_apply_rule(x, next(settings)) if x.scoring else x for x in simulations]


def train_policies(simulations: Sequence[Simulation]) -> list[Params]:
    """Each run's policy params; empty if there is nothing to select or nothing to learn on."""

    def is_trainable(x: Simulation) -> bool:
        trainer = x.run.recipe.side_trainer
        return bool(trainer and trainer.steps and x.scoring and (x.rows.source != EXAMPLES).any())

    requests = (
        x.run.stages.request(Scope.RUN, "side/policy", x) for x in simulations if is_trainable(x)
    )
    policies = iter(run_stage(_train_policies, requests, persist=True))
    return [next(policies) if is_trainable(x) else {} for x in simulations]


def list_distinct_tuning_episodes(simulation: Simulation) -> list[SimulatedEpisode]:
    """One simulation of each reward episode."""
    return simulation.tuning[::_TUNING_SAMPLES]


def improves_class_means(simulation: Simulation) -> bool:
    """Whether the unlabelled rows and candidates clearly improve the discriminant.

    That needs no training, so it can use the reward episodes too: two episodes tell too little.
    """
    tasks = [*simulation.scoring, *list_distinct_tuning_episodes(simulation)]
    rules = simulation.rule, simulation.rule._replace(unlabelled_weight=0.0, candidates_weight=0.0)
    used, unused = map_nested(_validate_rules, ([(x, rule) for x in tasks] for rule in rules))
    return is_clearly_better(used, unused)


def _simulate_run(run: PooledRun, synthetic: CountChoice) -> Simulation:
    rows = _embed_side_rows(run)
    tasks = [run.real, *run.scoring, *run.tuning_episodes[:_MAX_REWARD_EPISODES]]
    selections = select_candidates([(synthetic, run.stages, task) for task in tasks])
    means = compute_kept_means([(task, x.keep) for task, x in zip(tasks, selections, strict=True)])
    rows = weigh_examples(rows, means[0], run.real.means.seen)
    kernels = (
        _fit_unseen_kernels(run, tasks) if rows.count_rows(UNLABELLED) else [None] * len(tasks)
    )
    blocks = partition_task(run.real, selections[0], means[0], rows, kernels[0])
    if not run.scoring:
        return Simulation(run, rows, blocks, [], [], [])
    templates = [
        _Template(
            SimulatedEpisode(task, x, create_prior(task, task_means, kernel=kernel), rows),
            _embed_candidates(run, task),
        )
        for task, x, task_means, kernel in zip(
            tasks[1:], selections[1:], means[1:], kernels[1:], strict=True
        )
    ]
    scoring_templates = templates[: len(run.scoring)]
    reward_templates = templates[len(run.scoring) :]
    config, scoring = _match_config(run, rows, blocks, scoring_templates)
    tuning = [
        _sample_episode(run, template, config, f"tuning-{index}")
        for template in reward_templates
        for index in range(_TUNING_SAMPLES)
    ]
    return Simulation(run, rows, blocks, reward_templates, scoring, tuning)


def _fit_unseen_kernels(run: PooledRun, tasks: list[PooledTask]) -> list[Any]:
    """The unseen classes' kernel [U, d] for each task's whole pool. Earlier stages fit most."""
    fits = fit_classifiers([FitRequest(run.classifier.rewarded(), run.stages, x) for x in tasks])
    return [fit["kernel"][x.task.num_seen :] for x, fit in zip(tasks, fits, strict=True)]


def _embed_side_rows(run: PooledRun) -> SideRows:
    parts, unseen = [], run.real.task.unseen_classes
    if unlabelled := project_unlabelled(run):
        (embedded,) = embed_parts([(run.encodings[REAL], unlabelled)])
        parts.append(SideRows.of(UNLABELLED, np.asarray(embedded.x)))
    for source, rows in ((CANDIDATES, run.side.candidates), (EXAMPLES, run.side.examples)):
        parts.append(SideRows.of(source, *_embed_labelled(run, rows, run.real, unseen)))
    for part in parts:
        if count := np.count_nonzero(~np.isfinite(part.x).all(axis=1)):
            raise SpotError(
                f"{SOURCES[part.source[0]]}: {count:,} rows are non-finite after embedding. "
                "Use the scale of the training features."
            )
    return SideRows.concatenate(parts)


def _embed_labelled(
    run: PooledRun, rows: Rows | None, pooled: PooledTask, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of some of the real task's `classes`, embedded, with their indices among those."""
    if rows is None or not (mask := np.isin(rows.y, classes)).any():
        return np.zeros((0, pooled.pool.x.shape[2]), np.float32), classes[:0]
    (x, y), encoding = (part[mask] for part in rows.unpadded()), run.encodings[pooled.name]
    embedded, order = encoding.embed(encoding.space.rows(Rows.from_raw(x))), np.argsort(classes)
    return np.asarray(embedded.x), order[np.searchsorted(classes, y, sorter=order)]


def _embed_candidates(run: PooledRun, episode: PooledTask) -> tuple[np.ndarray, np.ndarray]:
    """The outside candidates of an episode's unseen classes."""
    classes = run.projected[episode.name].unseen_indices
    return _embed_labelled(run, run.side.candidates, episode, classes)


def _sample_episode(
    run: PooledRun, template: _Template, config: SimulationConfig, name: str
) -> SimulatedEpisode:
    stream = f"side/{name}/{template.task.episode.name}/{SIMULATION_CONFIGS.index(config)}"
    rng, num_unseen = derive_rng(run.stages.seed, stream), run.task.num_unseen
    return simulate_episode(
        rng, config, template.task, num_unseen, template.candidates, run.side.transductive
    )


def _match_config(
    run: PooledRun, rows: SideRows, blocks: list[ClassBlock], templates: list[_Template]
) -> tuple[SimulationConfig, list[SimulatedEpisode]]:
    """The config that best matches the real information, and the scoring episodes under it."""
    episode = run.scoring[0]
    max_count = len(episode.held_out.labels) / episode.task.num_unseen * run.task.num_unseen
    scale = max_count / max(rows.count_rows(UNLABELLED), 1)  # No episode has more.
    real = [block.task for block in _scale_unlabelled(blocks, scale) if len(block.rows)]
    simulated = [
        [_sample_episode(run, x, config, "scoring") for x in templates]
        for config in SIMULATION_CONFIGS
    ]

    def compute_task_statistics(tasks: list[SimulatedEpisode]) -> list[np.ndarray]:
        return list(
            map(compute_statistics, tasks, assign_rows((x, SideRule()) for x in tasks), strict=True)
        )

    target, *statistics = (
        np.mean(x, 0) for x in map_nested(compute_task_statistics, [real, *simulated])
    )
    best = int(np.square(np.array(statistics) - target).sum(axis=1).argmin())
    return SIMULATION_CONFIGS[best], simulated[best]


def _scale_unlabelled(blocks: list[ClassBlock], scale: float) -> list[ClassBlock]:
    return [
        ClassBlock(classes, rows, task._replace(side=task.side.with_unlabelled_scaled(scale)))
        for classes, rows, task in blocks
    ]


def _apply_rule(simulation: Simulation, settings: Params) -> Simulation:
    """Sets the tuned rule, and caps the weight of a class's unlabelled rows at the episodes'."""
    rule, blocks = SideRule(**{name: float(x) for name, x in settings.items()}), simulation.blocks
    if simulation.rows.count_rows(UNLABELLED):
        groups = simulation.scoring, [block.task for block in blocks]
        assignments = map_nested(assign_rows, ([(x, rule) for x in tasks] for tasks in groups))
        simulated, real = map(count_kept_unlabelled, groups, assignments, strict=True)
        blocks = _scale_unlabelled(blocks, (simulated + 1) / (real + 1))
    return simulation._replace(rule=rule, blocks=blocks)


def _tune_rules(arguments: Sequence[tuple[Simulation]]) -> list[Params]:
    simulations = [simulation for (simulation,) in arguments]
    log_progress((x.run.stages for x in simulations), "side information: tuning the rule")

    def score_rules(trials: list[tuple[int, SideRule]]) -> list[float]:
        groups = ([(x, rule) for x in simulations[index].tuning] for index, rule in trials)
        return [
            calibrate(outcomes).validation_score for outcomes in map_nested(_validate_rules, groups)
        ]

    # Surrogates cluster more cleanly than real rows, which misleads the unlabelled rows' settings.
    sources = [
        set(x.rows.source.tolist()) - ({UNLABELLED} if x.run.recipe.has_surrogate_rows else set())
        for x in simulations
    ]
    return [rule._asdict() for rule in tune_rules(score_rules, sources)]


def _validate_rules(requests: Sequence[tuple[SimulatedEpisode, SideRule]]) -> list[Outcomes]:
    """The held-out outcomes under the discriminant of the rows that each rule keeps."""
    score_requests = [
        ScoreRequest(
            Linear("float32"),
            {"kernel": np.vstack([task.prior.seen, normalize_rows(assignments.means)])},
            task.episode.task,
            task.episode.held_out,
        )
        for (task, _), assignments in zip(requests, assign_rows(requests), strict=True)
    ]
    outcomes = compute_outcomes(score_requests)
    return [x.select_rows(task.is_scored) for (task, _), x in zip(requests, outcomes, strict=True)]


def _train_policies(arguments: Sequence[tuple[Simulation]]) -> list[Params]:
    """The policy trains on every simulation config, and twice as often on the best-matching one."""
    requests = {}
    for index, ((run, _, _, templates, _, tuning, rule),) in enumerate(arguments):
        pairs = zip(itertools.cycle(templates), SIMULATION_CONFIGS)
        tasks = [*tuning, *(_sample_episode(run, *pair, "lesson") for pair in pairs)]
        assignments = assign_rows((x, rule) for x in tasks)
        built = build_training_episodes(
            [(x, rule, assignment) for x, assignment in zip(tasks, assignments, strict=True)]
        )
        if episodes := list(filter(None, built[: len(tuning)] + built)):
            assert run.recipe.side_trainer
            order = derive_rng(run.stages.seed, "side/lessons").permutation(len(episodes))
            loop = run.recipe.side_trainer.loop([episodes[i] for i in order])
            requests[index] = run.stages.request(Scope.RUN, "side/policy/ppo", loop)
    policies = dict(zip(requests, train_loops(requests.values()), strict=True))
    return [policies.get(index, {}) for index in range(len(arguments))]
