"""In-process workloads: their random inputs, interleaved timing and matmul throughput."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from spot_jax.core.collectives import AXIS
from spot_jax.core.dense import inner
from spot_jax.core.linear import normalize_rows
from spot_jax.core.loops import MAX_CHUNK_STEPS, run_steps
from spot_jax.core.types import Loop, Params, Rows, Task
from spot_jax.generators import Generator

# As in a run, float32 matmuls do not use TF32.
jax.config.update("jax_default_matmul_precision", "highest")

KEY = jax.random.key(0)
_SAMPLE_SECONDS = 1.0  # The duration of a step chunk in a run.


class Workload(NamedTuple):
    """`run(n)` executes n iterations and blocks. `flops` is the matmul FLOPs of one iteration."""

    run: Callable[[int], object]
    flops: float = math.nan


def create_random_rows(*shape: int) -> np.ndarray:
    """Returns values in [0, 1), mostly small like scaled features. They do not affect timing."""
    return np.square(np.random.default_rng(0).random(shape, np.float32))


def create_random_task(
    row_count: int, width: int, vector_width: int, num_seen: int, num_unseen: int = 0
) -> Task:
    vectors = normalize_rows(create_random_rows(num_seen + num_unseen, vector_width))
    return Task(
        Rows.of(create_random_rows(row_count, width), np.arange(row_count) % num_seen),
        vectors,
        num_seen,
    )


def build_call_workload(function: Callable[..., Any], *arguments: Any) -> Workload:
    """Returns a workload that calls the jitted pure `function` with `arguments` on the device."""
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    return Workload(
        lambda count: jax.block_until_ready([compiled(*arguments) for _ in range(count)]),
        count_matmul_flops(compiled.trace(*arguments).jaxpr.jaxpr),
    )


def build_sharded_workload(
    update: Callable[[Any, Any], Any], shards: list[tuple[Any, Any]]
) -> Workload:
    """Returns a workload of `state = update(state, data)` on all devices, in one dispatch.

    A run dispatches it likewise. `shards` has one (state, data) pair per device.
    """

    def run_chunk(count: int, state: Any, data: Any) -> Any:
        # The barrier prevents XLA from hoisting computations on `data` out of the loop.
        return lax.fori_loop(
            0, count, lambda _, state: update(*lax.optimization_barrier((state, data))), state
        )

    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *shards)
    stacked = jax.device_put(stacked, jax.NamedSharding(mesh, jax.P(AXIS)))
    mapped = jax.pmap(run_chunk, AXIS, in_axes=(None, 0, 0))
    return Workload(
        lambda count: jax.block_until_ready(mapped(count, *stacked)),
        len(shards) * count_matmul_flops(jax.make_jaxpr(update)(*shards[0]).jaxpr),
    )


def build_loop_workload(loop: Loop) -> Workload:
    """Returns a workload of the steps of `loop`, dispatched in chunks as in a run."""
    loop = jax.device_put(loop)
    state = jax.jit(lambda init: init(KEY))(loop.init)
    run_chunk = jax.jit(run_steps, donate_argnums=1)

    def run(count: int) -> None:
        nonlocal state
        state = jax.block_until_ready(run_chunk(loop, state, KEY, 0, count)[0])

    return Workload(run, count_matmul_flops(jax.make_jaxpr(loop.step)(state, KEY).jaxpr))


def build_generator_workloads(generator: Generator, task: Task) -> list[Workload]:
    """Returns one workload per training loop of `generator`."""
    workloads = []

    def collect_loop(_: str, loop: Loop) -> Params:
        workloads.append(build_loop_workload(loop))
        return loop.result(jax.jit(lambda init: init(KEY))(loop.init))

    generator.fit(KEY, task, collect_loop)
    return workloads


def count_matmul_flops(jaxpr: Jaxpr) -> float:
    """Counts the FLOPs of the matmuls that the outputs of `jaxpr` depend on.

    Returns NaN if any is in a loop with a data-dependent trip count.
    """
    total, live_ids = 0.0, set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if live_ids.isdisjoint(map(id, equation.outvars)):
            continue
        live_ids.update(map(id, equation.invars))
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * contracted_size * equation.outvars[0].aval.size
        nested_jaxprs = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
            branch_index = next(
                n for n, names in enumerate(platforms) if not names or platform in names
            )
            nested_jaxprs = [nested_jaxprs[branch_index]]
        if nested_flops := sum(map(count_matmul_flops, nested_jaxprs)):
            trip_counts = {"scan": equation.params.get("length"), "while": math.nan}
            total += trip_counts.get(equation.primitive.name, 1) * nested_flops
    return total


def measure_peak_flops(dtype: str) -> float:
    """Returns the peak FLOP/s of one large square matmul in `dtype`."""
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192
    a, b = (
        jax.random.normal(key, (matrix_size, matrix_size), jnp.dtype(dtype))
        for key in jax.random.split(KEY)
    )
    matmul = build_call_workload(lambda a, b: inner(a, b, dtype), a, b)
    matmul.run(1)
    return matmul.flops / min(time_iterations(matmul, 8) for _ in range(5))


def time_iterations(workload: Workload, count: int) -> float:
    start_time = time.perf_counter()
    workload.run(count)
    return (time.perf_counter() - start_time) / count


def sample_milliseconds(workload: Workload) -> float:
    """Returns the milliseconds per iteration, over a chunk of about `_SAMPLE_SECONDS`."""
    single_seconds = time_iterations(workload, 1)
    count = min(int(_SAMPLE_SECONDS / single_seconds), MAX_CHUNK_STEPS)
    return 1000 * (time_iterations(workload, count) if count > 1 else single_seconds)


def compare_workloads(
    title: str, workloads: dict[str, Workload], round_count: int, peak_flops: float = math.nan
) -> dict[str, float]:
    """Prints each workload's time, its ratio to the first's, and its fraction of `peak_flops`.

    Samples are interleaved, so that drift in machine speed affects all workloads equally.
    Returns the median milliseconds by name.
    """
    for workload in workloads.values():
        workload.run(1)  # Compiles.
    samples = [list(map(sample_milliseconds, workloads.values())) for _ in range(round_count)]
    print(f"\n{title}")
    medians = dict(zip(workloads, np.median(samples, axis=0), strict=True))
    baseline_median = next(iter(medians.values()))
    for (name, workload), times in zip(workloads.items(), zip(*samples, strict=True), strict=True):
        median, time_range = medians[name], f"({min(times):.3f}-{max(times):.3f})"
        peak_fraction = 1000 * workload.flops / median / peak_flops
        peak_label = "" if math.isnan(peak_fraction) else f"{peak_fraction:7.1%} of peak"
        print(
            f"  {name:<36}{median:10.3f} ms {time_range:<22}"
            f"{median / baseline_median:7.2f}x{peak_label}",
            flush=True,
        )
    return medians
