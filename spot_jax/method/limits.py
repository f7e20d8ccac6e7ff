"""Rejects, before training, a run that exceeds the size limits. `docs/runs.md` states them."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
from ml_collections import FrozenConfigDict

from spot_jax.config.generator_choice import apply_pool_limit
from spot_jax.core.types import Task
from spot_jax.errors import SpotError

MAX_SEEN_CLASSES = 10_000  # The kernel ridge regression over them takes cubic time.
MAX_UNSEEN_CLASSES = 100_000
_FLOAT_BYTES = 4


class MemoryRequirement(NamedTuple):
    """A lower bound on the floats that a stage holds at once, and the settings that reduce it."""

    description: str
    float_count: float
    remedy: str


def check_size(settings: FrozenConfigDict, task: Task) -> None:
    """Raise `SpotError` if the task has too many classes, or a stage is sure to exhaust memory."""
    for class_group, count, max_count in (
        ("seen", task.num_seen, MAX_SEEN_CLASSES),
        ("unseen", task.num_unseen, MAX_UNSEEN_CLASSES),
    ):
        if count > max_count:
            raise SpotError(
                f"A run supports up to {max_count:,} {class_group} classes, but the data has "
                f"{count:,}. Use fewer {class_group} classes."
            )
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # Rows, pools and activations are sharded over the local devices. CPU devices use host memory.
    device_bytes = sum((x.memory_stats() or {}).get("bytes_limit", 0) for x in jax.local_devices())
    owner, memory = (
        ("the accelerators have", device_bytes)
        if device_bytes
        else ("this machine has", host_bytes)
    )
    for requirement in sorted(
        list_memory_requirements(settings, task), key=lambda requirement: -requirement.float_count
    ):
        if (byte_count := _FLOAT_BYTES * requirement.float_count) > memory:
            raise SpotError(
                f"{requirement.description} would take at least {byte_count / 1e9:,.1f} GB, but "
                f"{owner} {memory / 1e9:,.1f} GB. {requirement.remedy}."
            )


def estimate_run_bytes(settings: FrozenConfigDict, task: Task, has_side: bool) -> float:
    """The approximate bytes of a run's rows and pools, for sizing a batch of runs."""
    row_count, width = task.rows.x.shape
    episode_count = settings.episodes.scoring + settings.episodes.reward
    sized = apply_pool_limit(settings.generator.to_dict(), settings.pool_limit, task.num_unseen)
    pool_size = max(sized["candidates"], sized.get("zsl_candidates") or 0)
    class_count = task.num_unseen + episode_count * _count_reward_classes(settings, task)
    float_count = 2 * (1 + episode_count) * row_count + class_count * pool_size
    return (
        _FLOAT_BYTES
        * float_count
        * min(width, settings.get("components", width))
        * (1 + 2 * has_side)
    )


def list_memory_requirements(settings: FrozenConfigDict, task: Task) -> Iterator[MemoryRequirement]:
    """Lower bounds on the largest arrays."""
    (row_count, width), episodes, selector = task.rows.x.shape, settings.episodes, settings.selector
    sized = apply_pool_limit(settings.generator.to_dict(), settings.pool_limit, task.num_unseen)
    key = max(("candidates", "zsl_candidates"), key=lambda key: sized.get(key) or 0)
    pool_size, remedy = sized[key], f"Lower generator.{key}"
    width = min(width, row_count, settings.get("components", width))
    yield MemoryRequirement(
        "The episodes' rows",
        (1 + episodes.scoring + episodes.reward) * row_count * width,
        "Lower episodes.scoring or episodes.reward",
    )
    reward_class_count = _count_reward_classes(settings, task)
    yield MemoryRequirement(
        "The pools", 2 * max(reward_class_count, task.num_unseen) * pool_size * width, remedy
    )
    # On a CPU, training processes a few classes at a time.
    if selector.name == "transformer" and jax.default_backend() != "cpu":
        pool_size = pool_size // 8 if selector.shortlist else pool_size
        layer_floats = 2 * selector.heads * min(pool_size, selector.sequence) + 12 * selector.width
        yield MemoryRequirement(
            "Training the selector",
            selector.episodes * reward_class_count * pool_size * selector.layers * layer_floats,
            f"{remedy}, selector.layers or selector.sequence",
        )


def _count_reward_classes(settings: FrozenConfigDict, task: Task) -> int:
    if settings.selector.reward == "seen_accuracy":
        return 4 * task.num_seen // 5
    return min(task.num_seen // 5, 40)
