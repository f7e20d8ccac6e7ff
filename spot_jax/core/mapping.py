"""Runs a list of calls on this host's devices, with those of equal shapes under one `jax.pmap`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from spot_jax.core.collectives import run_if_active
from spot_jax.core.device_arrays import DeviceArray, download, upload
from spot_jax.core.stacks import (
    Call,
    Stack,
    build_stacks,
    flatten_call,
    get_accelerator_memory,
    map_slots,
)

_MAX_HOST_BYTES = 2**22  # With smaller arguments, NumPy finishes before XLA would have compiled.
_MAX_SERIAL_CALLS = 4  # One CPU device finishes these before a program for all would have compiled.


def map_runs(
    calls: Iterable[Call], *, keep_on_device: bool = False, vectorize: bool = True
) -> list[Any]:
    """`[call() for call in calls]`, compiled, with float32 products at full precision.

    Each call is a `functools.partial` of a module-level function, whose keyword arguments are
    static. All programs are compiled concurrently, and all are dispatched before any is awaited.

    Args:
      keep_on_device: whether the results are `DeviceArray`s, returned without blocking, or NumPy's.
      vectorize: whether an accelerator may `vmap` several calls. That copies their arguments, and
        gains nothing for a call that is a few large products.
    """
    calls = list(calls)
    max_serial_calls = 0 if get_accelerator_memory() else _MAX_SERIAL_CALLS
    stacks = build_stacks(calls, _round_width if vectorize else lambda *_: 1, max_serial_calls)
    programs = [
        stack.compile(f"{keep_on_device=}", partial(_lower_stack, stack, keep_on_device))
        for stack in stacks
    ]
    outputs = [
        program.result()(*_build_inputs(stack))
        for stack, program in zip(stacks, programs, strict=True)
    ]
    results: dict[int, Any] = {}
    for stack, output in zip(stacks, outputs, strict=True):
        parts = _wrap_shards(stack, output) if keep_on_device else stack.unstack(output)
        results.update(zip(stack.indices, parts, strict=True))
    return [results[index] for index in range(len(calls))]


def map_portable(
    calls: Iterable[Call], *, keep_on_device: bool = False, vectorize: bool = False
) -> list[Any]:
    """`map_runs` for functions that also accept NumPy arrays. Small calls run on the host."""
    calls = list(calls)
    is_large = [flatten_call(call)[0].byte_count > _MAX_HOST_BYTES for call in calls]
    large_calls = (call for call, large in zip(calls, is_large, strict=True) if large)
    results = iter(map_runs(large_calls, keep_on_device=keep_on_device, vectorize=vectorize))
    return [
        next(results) if large else _run_on_host(call, keep_on_device)
        for call, large in zip(calls, is_large, strict=True)
    ]


def map_nested[Item, Result](
    function: Callable[[list[Item]], Sequence[Result]], groups: Iterable[Iterable[Item]]
) -> list[list[Result]]:
    """Applies a function of a list to all the groups' items at once, and regroups its results."""
    lists = [list(group) for group in groups]
    results = iter(function([item for items in lists for item in items]))
    return [list(islice(results, len(items))) for items in lists]


def map_row_blocks(
    requests: Iterable[tuple[Call, np.ndarray]], block_size: int
) -> list[np.ndarray]:
    """For each call and its rows, `call(rows)` by blocks, so all row counts use one program."""
    requests = list(requests)

    def build_calls(call: Call, rows: np.ndarray) -> Iterable[Call]:
        for start in range(0, max(len(rows), 1), block_size):
            block = np.resize(rows[start : start + block_size], (block_size, *rows.shape[1:]))
            yield partial(call, block)

    blocks = map_nested(map_runs, (build_calls(*request) for request in requests))
    return [
        np.concatenate(parts)[: len(rows)]
        for parts, (_, rows) in zip(blocks, requests, strict=True)
    ]


def _run_on_host(call: Call, keep_on_device: bool) -> Any:
    result = call.func(*download(call.args), **call.keywords)
    return jax.tree.map(upload, result) if keep_on_device else result


def _round_width(call_count: int, max_width: int) -> int:
    """Rounds to 1, 4 or `max_width`, because each distinct width compiles another program."""
    return min(max_width, 1 if call_count == 1 else 4 if call_count <= 8 else max_width)


def _build_inputs(stack: Stack) -> tuple[np.ndarray, list[Any]]:
    return np.arange(len(stack.devices)) < len(stack.indices), stack.stack_arguments()


def _lower_stack(stack: Stack, split_slots: bool) -> jax.stages.Lowered:
    # An idle CPU device would take cores from the others. An idle accelerator does not.
    skips_idle_devices = stack.devices[0].platform == "cpu" and jax.local_device_count() > 1

    def run_on_device(is_active: jax.Array, arguments: list[Any]) -> Any:
        run = partial(map_slots, stack.signature, stack.width)
        results = run_if_active(is_active, run, arguments) if skips_idle_devices else run(arguments)
        if not split_slots:
            return results
        return [jax.tree.map(lambda x, slot=slot: x[slot], results) for slot in range(stack.width)]

    run_on_device.__name__ = stack.signature.function.__name__
    return jax.pmap(run_on_device, stack.axis, devices=stack.devices).lower(*_build_inputs(stack))


def _wrap_shards(stack: Stack, slots: list[Any]) -> list[Any]:
    positions = (divmod(n, len(stack.devices)) for n in range(len(stack.indices)))
    return [
        jax.tree.map(lambda x, device=device: DeviceArray(x.addressable_data(device)), slots[slot])
        for slot, device in positions
    ]
