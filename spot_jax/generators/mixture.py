"""A generator that fills one pool from several generators."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from spot_jax.core.keys import create_host_rng
from spot_jax.core.types import Array, Key, Loop, Params, Task
from spot_jax.generators.base import Generator, Train


class Mixture(Generator):
    """Candidate k of each class comes from member k mod M, so any prefix of a pool is a mixture.

    Attributes:
      members: M generators, each with a pool of at least 1 / M of the whole.
    """

    members: tuple[Generator, ...]

    @property
    def provenance(self) -> str:  # type: ignore[override]
        return " + ".join(member.provenance for member in self.members)

    @property
    def sources(self) -> np.ndarray:
        return np.arange(self.pool_size) % len(self.members)

    @property
    def partners(self) -> np.ndarray:
        indices = np.arange(self.pool_size)
        pairs = _interleave([member.partners[None] for member in self.members], self.pool_size)[0]
        pairs = pairs * len(self.members) + self.sources
        return np.where(pairs < self.pool_size, pairs, indices)

    @property
    def gated(self) -> bool:
        return any(member.gated for member in self.members)

    @property
    def has_refiner(self) -> bool:
        return any(member.has_refiner for member in self.members)

    @property
    def makes_later_classes(self) -> bool:
        return all(member.makes_later_classes for member in self.members)

    def fit(self, key: Key, task: Task, train: Train) -> Params:
        def train_member(name: str, phase: str, loop: Loop) -> Params:
            return train(f"{name}/{phase}", loop)

        return {
            name: member.fit(member_key, task, partial(train_member, name))
            for name, member, member_key in self.list_members(key)
        }

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        member_count, row_count = len(self.members), len(class_vectors)
        padded = jnp.pad(class_vectors, ((0, -row_count % member_count), (0, 0)), mode="edge")
        parts = [
            member.sample(params[name], jax.random.fold_in(key, index), padded[index::member_count])
            for index, (name, member) in enumerate(self._name_members().items())
        ]
        return jnp.stack(parts, axis=1).reshape(len(padded), -1)[:row_count]

    def build_sampler(self, params: Params, key: Key, task: Task, classes: np.ndarray) -> Partial:
        samplers = [
            member.build_sampler(params[name], member_key, task, classes)
            for name, member, member_key in self.list_members(key)
        ]
        return Partial(Mixture._sample_members, self, samplers)

    def _sample_members(self, samplers: list[Partial]) -> jax.Array:
        return _interleave([sampler() for sampler in samplers], self.pool_size)

    def weights(self, params: Params) -> Params:
        return {name: member.weights(params[name]) for name, member in self._name_members().items()}

    def refine(self, params: Params, x: Array) -> Array:
        """All rows must share a space, so the first member with a refiner refines all of them."""
        for name, member in self._name_members().items():
            if member.has_refiner:
                return member.refine(params[name], x)
        return x

    def notes(self, task: Task) -> list[str]:
        return list(dict.fromkeys(note for member in self.members for note in member.notes(task)))

    def num_steps(self, task: Task) -> int:
        return sum(member.num_steps(task) for member in self.members)

    def _name_members(self) -> dict[str, Generator]:
        return {f"member-{number}": member for number, member in enumerate(self.members, 1)}

    def list_members(self, key: Key) -> list[tuple[str, Generator, Key]]:
        """Returns (name in the params, generator, random key) for each member."""
        shape = (len(self.members), *jax.random.key_data(key).shape)
        keys = map(
            jax.random.wrap_key_data, create_host_rng(key).integers(2**32, size=shape, dtype="u4")
        )
        return list(zip(self._name_members(), self.members, keys, strict=True))


def _interleave(parts: list[Any], size: int) -> Any:
    """Merges M `parts` [C, at least size / M, ...] round-robin into [C, size, ...]."""
    xp, count = parts[0].__array_namespace__(), -(-size // len(parts))
    # A part may lack its last candidate if that candidate's merged index is at least `size`.
    stacked = xp.stack([x[:, np.minimum(np.arange(count), x.shape[1] - 1)] for x in parts], axis=2)
    return stacked.reshape(len(stacked), -1, *stacked.shape[3:])[:, :size]
