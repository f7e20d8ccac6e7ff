"""Groups calls into stacks of equal shapes, and compiles each stack's `jax.pmap` program.

A call is a `functools.partial` of a pure function. Its positional arguments are traced pytrees, and
its keyword arguments are static. A stack has the axes [local device, slot], and its call n is in
slot n // D of device n mod D. No program involves another host.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.core import program_cache
from spot_jax.core.device_arrays import DeviceArray, to_canonical_dtype
from spot_jax.environment import count_usable_cores

type Call = functools.partial[Any]
type Devices = tuple[jax.Device, ...]

RUN_AXIS = "runs"
_MAX_WIDTH = 16
_MEMORY_FACTOR = 24  # A call's memory on an accelerator, in multiples of its arguments' size.
_MAX_UNOPTIMIZED_BYTES = 2**20
_FAST_COMPILE_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}

_compiler = ThreadPoolExecutor(count_usable_cores(), "compiler")
_width_limit = _MAX_WIDTH


class Signature(NamedTuple):
    """Everything that determines a call's program.

    Attributes:
      leaf_types: each leaf's shape, its dtype, and whether it is a `DeviceArray`.
    """

    function: Callable[..., Any]
    static_arguments: tuple[tuple[str, Hashable], ...]
    structure: Any
    leaf_types: tuple[tuple[tuple[int, ...], np.dtype, bool], ...]

    @property
    def byte_count(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.leaf_types)

    def apply(self, leaves: Sequence[Any], *extra_arguments: Any) -> Any:
        """Calls the function on one call's `leaves`, followed by `extra_arguments`."""
        arguments = wrap_keys((*self.structure.unflatten(leaves), *extra_arguments))
        return unwrap_keys(self.function(*arguments, **dict(self.static_arguments)))


class Stack(NamedTuple):
    """The calls of one dispatch.

    Attributes:
      width: the number of slots on each device.
      indices, leaves: each call's index in the caller's list, and its arguments' leaves.
      axis: the name of the `pmap` axis.
    """

    signature: Signature
    devices: Devices
    width: int
    indices: list[int]
    leaves: list[list[Any]]
    axis: str = RUN_AXIS

    @property
    def sharding(self) -> jax.NamedSharding:
        return _get_sharding(self.devices, self.axis)

    def stack_values(self, values: Sequence[Any], padding: Any) -> np.ndarray:
        """One host value for each call, as [device, slot, ...]. Unused slots hold `padding`."""
        slots = self._arrange_slots(values, padding)
        if len(self.devices) * self.width == 1:  # A view saves the copy.
            return np.asarray(slots[0][0])[None, None]
        return np.array(slots)

    def stack_arguments(self) -> list[Any]:
        """For each leaf, a host array [device, slot, ...] or each slot's array [device, ...].

        Unused slots repeat the first call.
        """
        return [self._stack_leaf(values) for values in zip(*self.leaves, strict=True)]

    def unstack(self, tree: Any) -> list[Any]:
        """Each call's part of a tree of arrays [device, slot, ...], in NumPy."""
        leaves, structure = jax.tree.flatten(tree)
        device_count = len(self.devices)
        shards = jax.device_get(
            [
                [leaf.addressable_data(device) for leaf in leaves]
                for device in range(min(device_count, len(self.indices)))
            ]
        )
        positions = (divmod(n, device_count) for n in range(len(self.indices)))
        return [
            jax.tree.unflatten(structure, [x[0, slot, ...] for x in shards[device]])
            for slot, device in positions
        ]

    def compile(
        self, variant: str, lower: Callable[[], jax.stages.Lowered], optimize: bool = False
    ) -> Future[jax.stages.Compiled]:
        """The cached program. On a miss it calls `lower`, and compiles in a background thread.

        Args:
          variant: distinguishes several programs of one signature.
          optimize: whether to optimise even a CPU program with small arguments, for which
            optimisation usually takes longer than execution.
        """
        programs, key = _get_programs(self.signature), (self.devices, self.width, variant)
        # A compilation that ran out of memory may succeed later.
        if key not in programs or (programs[key].done() and programs[key].exception()):
            is_small = self.signature.byte_count <= _MAX_UNOPTIMIZED_BYTES
            skips_optimization = is_small and not optimize and self.devices[0].platform == "cpu"
            options = _FAST_COMPILE_OPTIONS if skips_optimization else None
            path = program_cache.get_entry_path((self.signature, *key[1:]), self.devices)
            if program := program_cache.load_program(path, self.devices):
                programs[key] = _compiler.submit(lambda: program)
            else:
                programs[key] = _compiler.submit(
                    program_cache.compile_program, lower(), options, path
                )
        return programs[key]

    def _arrange_slots(self, values: Sequence[Any], padding: Any) -> list[list[Any]]:
        device_count = len(self.devices)
        padded = [*values, *[padding] * (device_count * self.width - len(values))]
        return [padded[device::device_count] for device in range(device_count)]

    def _stack_leaf(self, values: Sequence[Any]) -> Any:
        if not isinstance(values[0], DeviceArray):
            return self.stack_values(values, values[0])
        shape, sharding = (len(self.devices), *values[0].shape), self.sharding
        return tuple(
            jax.make_array_from_single_device_arrays(
                shape, sharding, list(map(DeviceArray.get_shard, slot, self.devices, strict=True))
            )
            for slot in zip(*self._arrange_slots(values, values[0]), strict=True)
        )


def build_stacks(
    calls: Sequence[Call], choose_width: Callable[[int, int], int], max_serial_calls: int = 0
) -> list[Stack]:
    """Groups `calls` by signature, and splits each group into stacks.

    Args:
      choose_width: from the calls for each device and the largest width that fits, a stack's width.
      max_serial_calls: a group up to this size runs on one device, if that saves a compilation.
    """
    groups: dict[Signature, dict[int, list[Any]]] = {}
    for index, call in enumerate(calls):
        signature, leaves = flatten_call(call)
        groups.setdefault(signature, {})[index] = leaves
    stacks, free_devices = [], list[jax.Device]()
    for signature, group in groups.items():
        devices = tuple(jax.local_devices())
        compiled = [key[0] for key in _get_programs(signature) if key[1] == 1]
        if len(group) == 1:
            # Single calls take different devices, from the last, which a partial stack leaves idle.
            # A program that is already compiled for a free device is preferred.
            free_devices = free_devices or list(devices)
            preferred = [x[0] for x in compiled if len(x) == 1 and x[0] in free_devices]
            devices = (preferred[0] if preferred else free_devices[-1],)
            free_devices.remove(devices[0])
        elif len(group) <= max_serial_calls and compiled and devices not in compiled:
            devices = compiled[0]
        width = choose_width(-(-len(group) // len(devices)), get_max_width(signature.byte_count))
        indices, size = list(group), width * len(devices)
        for start in range(0, len(indices), size):
            chunk = indices[start : start + size]
            stacks.append(Stack(signature, devices, width, chunk, [group[i] for i in chunk]))
    return stacks


def balance_chunk_size(item_count: int, max_size: int) -> int:
    """The minimum size that splits `item_count` items into no more chunks than `max_size` does."""
    return -(-item_count // -(-item_count // max_size))


def flatten_call(call: Call) -> tuple[Signature, list[Any]]:
    """The signature of `call`, and its arguments' leaves as NumPy arrays or `DeviceArray`s."""
    leaves, structure = jax.tree.flatten(unwrap_keys(call.args))
    leaves = [x if isinstance(x, DeviceArray) else to_canonical_dtype(x) for x in leaves]
    leaf_types = tuple((x.shape, x.dtype, isinstance(x, DeviceArray)) for x in leaves)
    return Signature(call.func, tuple(call.keywords.items()), structure, leaf_types), leaves


def map_slots(signature: Signature, width: int, arguments: list[Any], *extra: Any) -> Any:
    """Inside `pmap`: the results [slot, ...] of one device's part of `Stack.stack_arguments`.

    Float32 products are at full precision. `extra` are further arguments [slot, ...].
    """
    leaves = [jnp.stack(x) if isinstance(x, tuple) else x for x in arguments]
    with jax.default_matmul_precision("highest"):
        if width > 1:
            return jax.vmap(signature.apply)(leaves, *extra)
        results = signature.apply(*jax.tree.map(lambda x: x[0], (leaves, *extra)))
    return jax.tree.map(lambda x: jnp.asarray(x)[None], results)


def get_max_width(argument_bytes: int) -> int:
    """1 on a CPU, where `vmap` gives matmuls slow layouts. Otherwise as many slots as fit."""
    if not (memory := get_accelerator_memory()):
        return 1
    return int(np.clip(memory // (_MEMORY_FACTOR * argument_bytes + 1), 1, _width_limit))


def halve_max_width() -> bool:
    """Makes later stacks narrower, after one ran out of memory. False if they cannot be."""
    global _width_limit
    can_shrink = get_max_width(0) > 1
    _width_limit = max(_width_limit // 2, 1)
    return can_shrink


def reset_max_width() -> None:
    """Reverts `halve_max_width`."""
    global _width_limit
    _width_limit = _MAX_WIDTH


@functools.cache
def get_accelerator_memory() -> int:
    """The bytes that JAX may allocate on each device; 0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


class _KeyData(struct.PyTreeNode):
    """A random key as plain integers, which NumPy can stack and Orbax can store."""

    data: Any


def unwrap_keys(tree: Any) -> Any:
    """`tree` with its typed random keys replaced by their data. `wrap_keys` is the inverse."""

    def unwrap_key(x: Any) -> Any:
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return _KeyData(jax.random.key_data(x)) if is_key else x

    return jax.tree.map(unwrap_key, tree)


def wrap_keys(tree: Any) -> Any:
    def is_key(x: Any) -> bool:
        return isinstance(x, _KeyData)

    return jax.tree.map(
        lambda x: jax.random.wrap_key_data(x.data) if is_key(x) else x, tree, is_leaf=is_key
    )


@functools.lru_cache(256)
def _get_programs(_: Signature) -> dict[tuple[Devices, int, str], Future[jax.stages.Compiled]]:
    return {}


@functools.cache
def _get_sharding(devices: Devices, axis: str) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (axis,)), jax.P(axis))
