"""Handles to arrays that stay on a device between the programs of `core/mapping.py`."""

import math
from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64  # Bytes.


class DeviceArray:
    """An array that programs take without a transfer from the host.

    It has no arithmetic, because each eager JAX operation would compile a program. Host code reads
    it with `np.asarray`, which blocks until its program has finished.
    """

    def __init__(self, shard: jax.Array | np.ndarray) -> None:
        """`shard` is [1, ...]: one device's part of a `pmap` result, or host data to upload."""
        self._shard = shard
        self._uploads: dict[jax.Device, jax.Array] = {}
        self.shape, self.dtype = shard.shape[1:], shard.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self._shard)[0, ...], dtype, copy=copy)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_shard(self, device: jax.Device) -> jax.Array:
        """The array as [1, ...] on `device`. Host data is uploaded to each device at most once."""
        shard = self._shard
        if isinstance(shard, np.ndarray):
            if device not in self._uploads:
                self._uploads[device] = jax.device_put(shard, device, may_alias=True)
            return self._uploads[device]
        if shard.device == device:
            return shard
        # CPU devices share the host's memory, so a NumPy view saves the copy.
        source = np.asarray(shard) if device.platform == "cpu" else shard
        return jax.device_put(source, device, may_alias=True)


def upload(array: Any) -> Any:
    """`array` as a `DeviceArray`, for data that several programs read."""
    if isinstance(array, DeviceArray):
        return array
    return DeviceArray(to_canonical_dtype(array)[None])


def download[Tree](tree: Tree) -> Tree:
    """`tree` with NumPy arrays in place of its `DeviceArray`s."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, DeviceArray) else x, tree)


def take_aligned(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`x[indices]`, aligned to `_ALIGNMENT` bytes so that CPU devices read it without copying."""
    byte_count = len(indices) * x[:1].nbytes
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    rows = buffer[-buffer.ctypes.data % _ALIGNMENT :][:byte_count].view(x.dtype)
    return np.take(x, indices, 0, rows.reshape(len(indices), *x.shape[1:]), mode="wrap")


def to_canonical_dtype(array: Any) -> np.ndarray:
    """`array` in NumPy, with the dtype that JAX would give it."""
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
