"""The checks of `spot doctor`. Each uses a run's code path, and returns a summary or raises."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

from spot_jax.config import load_config, override, resolve
from spot_jax.core import collectives
from spot_jax.core.dense import matmul
from spot_jax.core.loops import LoopCallback, LoopJob, StepChunk, run_loops
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, Rows, Task
from spot_jax.errors import SpotError
from spot_jax.generators import build_generator
from spot_jax.runtime import devices, hosts, storage
from spot_jax.runtime.checkpoints import Checkpoints
from spot_jax.runtime.storage import Location
from spot_jax.runtime.workdir import check_shared_directory

_FEATURE_WIDTH, _VECTOR_WIDTH, _NUM_SEEN = 2048, 312, 150  # As in CUB.
_TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}
_NUM_CHUNKS = 3  # The first is one step, and the second's speed sizes the third.


def check_machine(directory: Location, hidden: int) -> Iterator[tuple[str, bool, str]]:
    """Yields (name, passed, message) for each check. Every process of a job must call this."""
    # The collective and the checkpoint are as large as the critic's first layer.
    weights = np.random.default_rng(0).integers(-9, 10, (hidden, _FEATURE_WIDTH)).astype(np.float32)
    checks: dict[str, Callable[[], str]] = {
        "devices": lambda: hosts.run_on_all_hosts(_check_devices)[0],
        "collective": partial(_check_collective, weights),
        "matmul precision": lambda: hosts.run_on_all_hosts(_check_precision)[0],
        "step throughput": partial(_measure_throughput, hidden),
        "save and restore": partial(_check_save_and_restore, directory, weights),
    }
    for name, check in checks.items():
        try:
            yield name, True, check()
        except (SpotError, OSError) as error:
            yield name, False, str(error)


def _check_devices() -> str:
    requested_platforms = jax.config.values["jax_platforms"]
    if jax.default_backend() == "cpu" and not requested_platforms and shutil.which("nvidia-smi"):
        raise SpotError(
            "This machine has NVIDIA's driver, but JAX finds no GPU. Install "
            "'spot_jax[cuda13]', or 'spot_jax[cuda]' for CUDA 12, or set JAX_PLATFORMS=cpu."
        )
    description = devices.format_devices(devices.describe_devices())
    process_count = jax.process_count()
    return (
        f"{description} in {process_count} process{'es' * (process_count > 1)}, "
        f"JAX {jax.__version__}"
    )


def _check_collective(weights: np.ndarray) -> str:
    if (device_count := jax.device_count()) == 1:
        return "one device, so nothing is exchanged"
    scale = jax.pmap(lambda x: x * (1 + jax.lax.axis_index(collectives.AXIS)), collectives.AXIS)
    all_reduce = jax.pmap(collectives.all_reduce_sum, collectives.AXIS)
    shards = scale(np.stack([weights] * jax.local_device_count()))
    has_mismatch = bool(
        (np.asarray(all_reduce(shards)) != device_count * (device_count + 1) // 2 * weights).any()
    )
    if any(hosts.run_on_all_hosts(lambda: has_mismatch)):
        raise SpotError(f"An all-reduce over {device_count} devices returned an incorrect sum.")
    start_time = time.perf_counter()
    jax.block_until_ready(all_reduce(shards))
    seconds = time.perf_counter() - start_time
    return (
        f"{weights.nbytes / 1e6:.3g} MB summed exactly over {device_count} devices in "
        f"{1e3 * seconds:.3g} ms ({weights.nbytes / seconds / 1e9:.3g} GB/s)"
    )


def _check_precision() -> str:
    """Compares each local device's matmul with a float64 reference."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    expected, summaries = a.astype(np.float64) @ b, []
    products = map_runs([partial(_compute_matmuls, a, b)] * jax.local_device_count())
    for dtype, tolerance in _TOLERANCES.items():
        errors = [
            np.linalg.norm(by_dtype[dtype] - expected) / np.linalg.norm(expected)
            for by_dtype in products
        ]
        if not errors[worst := int(np.argmax(errors))] < tolerance:
            raise SpotError(f"A {dtype} product on device {worst} is off by {errors[worst]:.1e}.")
        summaries.append(f"{errors[worst]:.0e} in {dtype}")
    return (
        f"relative error {', '.join(summaries)}; "
        f"training uses {devices.select_matmul_dtype('auto')}"
    )


def _compute_matmuls(a: Array, b: Array) -> dict[str, jax.Array]:
    return {dtype: matmul(a, b, dtype) for dtype in _TOLERANCES}


class _TimingComplete(SpotError):
    """Stops the timed loop after `_NUM_CHUNKS` chunks."""


class _StepTimer(LoopCallback):
    def __init__(self) -> None:
        super().__init__("f-CLSWGAN")
        self.seconds_per_step: list[float] = []

    def on_chunk_end(self, chunk: StepChunk) -> None:
        self.seconds_per_step.append(chunk.seconds / (chunk.end - chunk.start))
        if len(self.seconds_per_step) == _NUM_CHUNKS:
            raise _TimingComplete


def _measure_throughput(hidden: int) -> str:
    config, rng = load_config("cub:paper"), np.random.default_rng(0)
    override(config, "generator.hidden", str(hidden))
    dtype = hosts.run_on_primary_host(partial(devices.select_matmul_dtype, "auto"))
    generator = build_generator(resolve(config).generator.to_dict(), dtype)
    rows = Rows.of(rng.random((_NUM_SEEN, _FEATURE_WIDTH)), np.arange(_NUM_SEEN))
    task = Task(rows, rng.random((_NUM_SEEN, _VECTOR_WIDTH), np.float32) / 10, _NUM_SEEN)
    key, timer = jax.random.key(0), _StepTimer()
    (loop,) = generator.plan_fit(key, task).loops.values()
    ((_, outcome),) = run_loops([LoopJob(loop.replace(num_steps=10**6), key, timer)])
    if isinstance(outcome, SpotError) and not isinstance(outcome, _TimingComplete):
        raise outcome
    milliseconds = 1e3 * timer.seconds_per_step[-1]
    return f"an f-CLSWGAN iteration ({hidden} hidden) takes {milliseconds:.3g} ms on one device"


def _check_save_and_restore(directory: Location, weights: np.ndarray) -> str:
    check_shared_directory(directory)
    temporary_directory = directory / hosts.create_shared_name(".doctor")
    checkpoints, start_time = Checkpoints(temporary_directory), time.perf_counter()
    try:
        hosts.run_on_primary_host(partial(checkpoints.write, {"weights": weights}))
        hosts.run_on_all_hosts(lambda: list(checkpoints.read()))  # Reading checks the digest.
        seconds = time.perf_counter() - start_time
    finally:
        hosts.run_on_primary_host(partial(storage.remove, temporary_directory))
    return f"{weights.nbytes / 1e6:.3g} MB in {seconds:.2g} s, in {directory}"
