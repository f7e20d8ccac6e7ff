"""Data parallelism within one step, over the devices of a `jax.pmap` whose axis is `AXIS`.

Outside such a map there is one device, and the collectives are the identity.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

AXIS = "devices"


def get_shard_indices(count: int) -> tuple[jax.Array, jax.Array]:
    """This device's indices [n] of `range(count)`, and weights [n] that are 0 for padding."""
    shard_size = -(-count // _count_devices())
    indices = jnp.arange(shard_size) + (
        shard_size * lax.axis_index(AXIS) if _count_devices() > 1 else 0
    )
    return jnp.minimum(indices, count - 1), (indices < count).astype(jnp.float32)


def all_gather(shard: Any, count: int) -> Any:
    """Arrays [count, ...], from each device's [n, ...] at the indices of `get_shard_indices`."""
    if _count_devices() == 1:
        return shard
    return jax.tree.map(lambda x: lax.all_gather(x, AXIS, tiled=True)[:count], shard)


def all_reduce_sum(tree: Any) -> Any:
    """The sum of `tree` over the devices."""
    return tree if _count_devices() == 1 else lax.psum(tree, AXIS)


def map_sharded(function: Callable[[jax.Array], Any], count: int) -> Any:
    """`function(index)` stacked over `range(count)`. Each device computes its own shard."""
    indices, weights = get_shard_indices(count)
    map_shard = partial(map_batch, function)
    if len(indices) * (_count_devices() - 1) >= count:  # Some shard contains only padding.
        return all_gather(run_if_active(weights[0] > 0, map_shard, indices), count)
    return all_gather(map_shard(indices), count)


def run_if_active(is_active: jax.Array, function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, or zeros of the same shapes unless `is_active`."""
    traced = jax.jit(function)  # Traced once, for its shapes and for the branch.
    shapes = traced.eval_shape(argument)
    return lax.cond(is_active, traced, lambda _: jax.tree.map(jnp.zeros_like, shapes), argument)


def map_batch(function: Callable[[Any], Any], items: Any) -> Any:
    """`jax.vmap`, or `lax.map` on a CPU, where batching gives matmuls slow layouts."""
    traced = jax.jit(function)
    return lax.platform_dependent(items, cpu=lambda x: lax.map(traced, x), default=jax.vmap(traced))


def _count_devices() -> int:
    try:
        return lax.axis_size(AXIS)
    except NameError:  # The axis is not bound.
        return 1
