"""Random streams. Each depends on the seed and its name alone, never on execution order."""

import functools
import hashlib

import jax
import numpy as np

from spot_jax.core.types import Key


def derive_rng(seed: int, name: str) -> np.random.Generator:
    """The NumPy generator of a stream."""
    return np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()])


@functools.lru_cache(4096)
def derive_key(seed: int, name: str) -> Key:
    """The JAX key of a stream."""
    return jax.random.key(derive_rng(seed, name).integers(2**31))


def to_philox_key(key: Key) -> Key:
    """A Philox key with the bits of `key`. Its draws compile four times as fast as Threefry's.

    Users' code keeps Threefry keys, because `jax.random.poisson` accepts no others.
    """
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="philox4x32")


def create_host_rng(key: Key) -> np.random.Generator:
    """A NumPy generator seeded by `key`. Drawing from it compiles no program."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
