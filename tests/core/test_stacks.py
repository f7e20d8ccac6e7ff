"""Stacks, loops and stages on one device. `test_pods.py` covers several devices."""

import time
from functools import partial

import chex
import jax
import jax.numpy as jnp
import loops
import numpy as np
import pytest
from jax.tree_util import Partial

from spot_jax.core import loops as core_loops
from spot_jax.core import mapping, stacks
from spot_jax.core.device_arrays import DeviceArray, download, upload
from spot_jax.core.loops import LoopCallback, LoopJob, run_loops
from spot_jax.core.stages import Stages, measure_time
from spot_jax.errors import Interrupted


@pytest.fixture(params=[1, 3], ids=["cpu_width", "accelerator_width"])
def stack_width(request, monkeypatch):
    monkeypatch.setattr(stacks, "get_max_width", lambda _: request.param)


def compute_gram_and_noise(key, task):
    return {"gram": task["x"].T @ task["x"], "noise": jax.random.normal(key)}


@pytest.mark.usefixtures("stack_width")
@pytest.mark.parametrize("keep_on_device", [False, True])
def test_stacked_results_match_individual_calls(keep_on_device):
    tasks = [(jax.random.key(n), {"x": loops.X[: 4 + n // 4] * np.float64(n)}) for n in range(6)]
    arguments = [(key, jax.tree.map(upload, x) if keep_on_device else x) for key, x in tasks]
    calls = (partial(compute_gram_and_noise, *x) for x in arguments)
    actual = mapping.map_runs(calls, keep_on_device=keep_on_device)
    assert {isinstance(x, DeviceArray) for x in jax.tree.leaves(actual)} == {keep_on_device}
    expected = [compute_gram_and_noise(*task) for task in tasks]
    chex.assert_trees_all_close(download(actual), expected, rtol=1e-5, atol=1e-5)


def test_small_portable_results_can_stay_on_device():
    (result,) = mapping.map_portable([partial(np.negative, loops.X)], keep_on_device=True)
    assert isinstance(result, DeviceArray)
    np.testing.assert_array_equal(result, -loops.X)


@pytest.mark.parametrize("row_count", [0, 3, 10])
def test_row_blocks_equal_one_call(row_count):
    call, rows = partial(jnp.multiply, 2.0), loops.X[:row_count]
    np.testing.assert_array_equal(mapping.map_row_blocks([(call, rows)], 4)[0], 2 * rows)


def test_float32_matmuls_use_highest_precision_on_every_platform():
    signature, _ = stacks.flatten_call(partial(lambda x: x @ x.T, loops.X))
    program = jax.jit(lambda x: stacks.map_slots(signature, 1, [x]))
    for platform in ("tpu", "cuda"):
        text = jax.export.export(program, platforms=[platform])(loops.X[None]).mlir_module()
        assert "precision = [HIGHEST, HIGHEST]" in text


def has_reached_count(limit, state):
    return state["count"] >= limit


@pytest.mark.usefixtures("stack_width")
def test_stacked_loops_stop_independently_and_nan_fails_only_one():
    def create_job(num_steps, convergence_count, nan_after):
        loop = loops.create_counting_loop(num_steps, nan_after).replace(
            converged=Partial(has_reached_count, convergence_count)
        )
        return LoopJob(loop, jax.random.key(0), LoopCallback("toy"))

    cases = [(300, 999, 999), (300, 999, 7), (20, 999, 999), (300, 41, 999), (0, 999, 999)]
    outcomes = dict(run_loops([create_job(*case) for case in cases]))
    error_message = str(outcomes.pop(1))
    first, *others = (outcomes[index]["count"] for index in sorted(outcomes))
    assert [first, *others] == [300, 20, 41, 0]
    assert "stage toy turned NaN" in error_message


@pytest.mark.usefixtures("stack_width")
def test_step_noise_is_independent_of_chunking_and_stacking(monkeypatch):
    def compute_noise(*names):
        results = loops.train_named_loops(
            Stages(0), dict.fromkeys(names, loops.create_counting_loop(40))
        )
        return [x["noise"].astype(jnp.float32).tolist() for x in results]

    other, stacked = compute_noise("other", "toy")
    monkeypatch.setattr(core_loops, "_CHUNK_SECONDS", 0)
    assert compute_noise("toy") == [stacked] != [other]


def test_interrupt_reaches_every_unfinished_loop_of_a_stack(monkeypatch):
    """The signal arrives between two callbacks, when the first loop has already finished."""
    monkeypatch.setattr(stacks, "get_max_width", lambda _: 3)
    stopped, finished = [], []

    class StopCallback(LoopCallback):
        def on_chunk_end(self, chunk):
            if stopped or self.name == "last":
                stopped.append(self.name)
                raise Interrupted(15)

        def on_loop_end(self, result):
            finished.append(self.name)

    step_counts = {"short": 1, "long": 1000, "last": 1000}
    jobs = [
        LoopJob(loops.create_counting_loop(count), jax.random.key(0), StopCallback(name))
        for name, count in step_counts.items()
    ]
    with pytest.raises(Interrupted):
        list(run_loops(jobs))
    assert (finished, stopped) == (["short"], ["last", "long"])


def test_batch_time_is_recorded_once_per_run(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    batch = [Stages(seed) for seed in range(3)]
    with measure_time(batch, "generator"):
        clock[0] += 2
    clock[0] += 5
    assert [x.seconds for x in batch] == [{"generator": 2, "selector": 0, "classifier": 0}] * 3
