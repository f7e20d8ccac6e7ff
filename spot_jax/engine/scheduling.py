"""The order of jobs, their division among the hosts, and their batches on one host."""

import os
from collections.abc import Iterator, Sequence

import jax

from spot_jax.core.stacks import balance_chunk_size, get_accelerator_memory
from spot_jax.core.stages import Scope
from spot_jax.engine.jobs import Job

_MAX_JOBS_PER_ACCELERATOR = 64
_MEMORY_FRACTION = 1 / 3  # For the jobs' arrays. The rest is for the programs that run on them.
_SORT_SCOPES = (Scope.DATASET, Scope.EPISODES, Scope.GENERATOR, Scope.CLASSIFIER, Scope.CONTROLS)


def sort_jobs(jobs: Sequence[Job]) -> list[Job]:
    """An order in which the jobs that share a stage are adjacent. The sort is otherwise stable."""
    ranks: dict[str, int] = {}
    for job in jobs:
        for scope in _SORT_SCOPES:
            ranks.setdefault(job.keys[scope], len(ranks))
    return sorted(jobs, key=lambda job: [ranks[job.keys[scope]] for scope in _SORT_SCOPES])


def assign_hosts(job_count: int, host_count: int) -> list[int]:
    """Each job's host. A host takes adjacent jobs, so that few stages are needed on several."""
    return [index * host_count // job_count for index in range(job_count)]


def get_capacity() -> int:
    """How many runs this host's devices take at once, if the memory holds them."""
    return jax.local_device_count() * (_MAX_JOBS_PER_ACCELERATOR if get_accelerator_memory() else 1)


def split_into_batches(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    """Batches of equal size that fill this host's devices, and fit in its memory and theirs."""
    if not jobs:
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if accelerator_memory := get_accelerator_memory():
        memory = min(memory, jax.local_device_count() * accelerator_memory)
    job_bytes = max(job.requirements.byte_count for job in jobs)
    max_size = max(1, min(get_capacity(), int(_MEMORY_FRACTION * memory / job_bytes)))
    size = balance_chunk_size(len(jobs), max_size)
    for start in range(0, len(jobs), size):
        yield jobs[start : start + size]
