import time

import jax
import numpy as np
import pytest

from spot_jax.commands.options import parse_config
from spot_jax.config import resolve
from spot_jax.core.types import Rows, Task
from spot_jax.errors import SpotError
from spot_jax.method import limits


def create_abstract_array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def create_abstract_task(row_count, num_seen, num_unseen, width=2048):
    rows = Rows(
        create_abstract_array(row_count, width),
        create_abstract_array(row_count, dtype=np.int32),
        create_abstract_array(row_count),
    )
    return Task(rows, create_abstract_array(num_seen + num_unseen, 312), num_seen)


def resolve_settings(reference, *overrides):
    return resolve(parse_config(reference, [f"--config.{override}" for override in overrides]))


@pytest.fixture(autouse=True)
def mock_16_gb_host(monkeypatch):
    sizes = {"SC_PHYS_PAGES": 4_000_000, "SC_PAGE_SIZE": 4000}
    monkeypatch.setattr(
        limits.os,
        "sysconf",
        lambda name, original=limits.os.sysconf: sizes.get(name) or original(name),
    )
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: None)


@pytest.mark.parametrize(
    ("reference", "sizes"),
    [
        ("cub", (70_000, 1500, 500)),
        ("cub:paper", (70_000, 150, 50)),
        ("cub", (50_000, 1000, 20_000, 512)),
    ],
)
def test_task_ten_times_larger_than_cub_is_accepted(reference, sizes):
    assert limits.check_size(resolve_settings(reference), create_abstract_task(*sizes)) is None


@pytest.mark.parametrize(
    ("reference", "sizes", "message", "remedy"),
    [
        ("cub:paper", (7000, 20, 5000), "Lower generator.candidates", "generator.candidates=32"),
        ("cub", (1_500_000, 150, 10), "Lower episodes.scoring", "episodes.reward=1"),
        ("cub", (7000, 150, 100_001), "up to 100,000 unseen classes", None),
        ("cub:paper", (70_000, 1500, 500), "selector.layers", "selector.layers=1"),
        ("cub", (40_000, 10_001, 10), "up to 10,000 seen classes", None),
    ],
)
def test_size_error_is_raised_quickly_and_its_remedy_works(
    reference, sizes, message, remedy, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    settings, start_time = resolve_settings(reference), time.process_time()
    with pytest.raises(SpotError, match=message):
        limits.check_size(settings, create_abstract_task(*sizes))
    assert time.process_time() - start_time < 1
    if remedy:
        limits.check_size(resolve_settings(reference, remedy), create_abstract_task(*sizes))


def test_rows_and_pools_must_fit_in_accelerator_memory(monkeypatch):
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": 2e9})
    with pytest.raises(SpotError, match=r"episodes' rows .* accelerators have 2\.0 GB"):
        limits.check_size(resolve_settings("cub"), create_abstract_task(600_000, 150, 10))


def test_pool_memory_bound_matches_array_sizes():
    float_counts = {
        requirement.description: requirement.float_count
        for requirement in limits.list_memory_requirements(
            resolve_settings("cub"), create_abstract_task(7000, 150, 50)
        )
    }
    assert (
        float_counts["The pools"] == 2 * 50 * 512 * 512
    )  # Before and after the classifier's embedding.
