"""The base class of generators."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial

from spot_jax.core.collectives import map_batch
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, Key, Loop, Params, Pool, Task

# Runs a named phase to its end, with checkpoints and progress, and returns its result.
Train = Callable[[str, Loop], Params]

# Values of `Generator.provenance`: how closely an implementation follows the published method.
AUTHORS_CODE = "follows the authors' code"
THIRD_PARTY_CODE = "follows third parties' code"
RECONSTRUCTED = "reconstructed from a description"
THIS_PACKAGE = "this package's own"
USER_CODE = "your own"

BLOCK_ROWS = 4096  # Rows per device call.


class FitPlan(NamedTuple):
    """A generator's training as data, so that the loops of many tasks can be stacked.

    Attributes:
      loops: by phase name. No loop depends on another's result.
      finish: maps the loops' results, by the same names, to the generator's params.
    """

    loops: dict[str, Loop]
    finish: Callable[[dict[str, Params]], Params]

    def then(self, function: Callable[[Params], Params]) -> FitPlan:
        """Returns a plan that also applies `function` to the params from `finish`."""
        return FitPlan(self.loops, lambda results: function(self.finish(results)))


class Generator(struct.PyTreeNode):
    """A model of features given a class vector. Its fields are the `generator.*` settings.

    Attributes:
      provenance: the source of the implementation, as a phrase for the results.
      candidates: how many candidates of each class the generalised classifier may learn from.
      zsl_candidates: the same for the ZSL classifier, or None for `candidates`.
      dtype: of the inputs of large matrix products.
    """

    provenance: ClassVar[str] = USER_CODE

    candidates: int = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)
    zsl_candidates: int | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "provenance" not in vars(cls):  # A subclass no longer follows its parent's source.
            cls.provenance = USER_CODE

    @property
    def gated(self) -> bool:
        """Whether the classifier is to be wrapped in `classifiers.gate.EntropyGate`."""
        return False

    @property
    def makes_later_classes(self) -> bool:
        """Whether stored params can generate candidates of classes added after `fit`."""
        return True

    @property
    def has_refiner(self) -> bool:
        """Whether `refine` changes the rows."""
        return type(self).refine is not Generator.refine

    @property
    def pool_size(self) -> int:
        """K, the number of candidates per class. One pool serves both classifiers."""
        return max(self.candidates, self.zsl_candidates or 0)

    @property
    def sources(self) -> np.ndarray:
        """[K], the index of the mixture member that generates each candidate of a class."""
        return np.zeros(self.pool_size, int)

    @property
    def partners(self) -> np.ndarray:
        """[K], the index of each candidate's antithetic partner, or its own if it has none."""
        return np.arange(self.pool_size)

    def fit(self, key: Key, task: Task, train: Train) -> Params:
        """Returns params fitted to `task.rows`. Iterative phases run through `train`, in order.

        A subclass that overrides this is fitted one task at a time, on NumPy arrays.
        """
        loops, finish = self.plan_fit(key, task)
        return finish({phase: train(phase, loop) for phase, loop in loops.items()})

    def plan_fit(self, key: Key, task: Task) -> FitPlan:
        """Returns a plan, as an alternative to `fit`. `task.rows.x` may be a `DeviceArray`."""
        raise NotImplementedError

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        """Samples features [N, d], one row for each of `class_vectors` [N, A]."""
        raise NotImplementedError

    def sample_class(self, params: Params, key: Key, class_vector: Array) -> jax.Array:
        """Samples the candidates [K, d] of one `class_vector` [A]."""
        return self.sample(params, key, jnp.tile(class_vector, (self.pool_size, 1)))

    def weights(self, params: Params) -> Params:
        """Returns the subtree of `params` that feedback may train: no stored rows or tables."""
        return {}

    def refine(self, params: Params, x: Array) -> Array:
        """Transforms real or generated rows `x` [N, d] into the classifier's inputs."""
        return x

    def notes(self, task: Task) -> list[str]:
        """Returns caveats to print with the results of `task`."""
        return []

    def num_steps(self, task: Task) -> int:
        """Returns the number of training iterations of `fit`; 0 for a closed form."""
        return 0

    def pool(self, params: Params, key: Key, task: Task, classes: np.ndarray) -> Pool:
        """Samples candidates [C, K, d] for `classes` [C], each independently of the others."""
        sampler = self.build_sampler(params, key, task, classes)
        return Pool(map_runs([partial(run_sampler, sampler)])[0], classes)

    def build_sampler(self, params: Params, key: Key, task: Task, classes: np.ndarray) -> Partial:
        """Returns a pure JAX function without arguments that computes `pool`'s x [C, K, d]."""
        vectors = np.asarray(task.class_vectors)[classes]
        return Partial(_sample_classes, self, params, key, np.asarray(classes), vectors)


def run_sampler(sampler: Partial) -> jax.Array:
    return sampler()


def get_pooled_classes(task: Task) -> np.ndarray:
    """Returns the unseen classes, or the seen ones if there are none, as in the paper's reward."""
    return np.arange(task.num_seen if task.num_unseen else 0, task.num_classes)


def _sample_classes(
    generator: Generator, params: Params, key: Key, classes: Array, vectors: Array
) -> jax.Array:
    def sample_class(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        class_index, vector = inputs
        return generator.sample_class(params, jax.random.fold_in(key, class_index), vector)

    x = map_batch(sample_class, (classes, vectors))
    chex.assert_shape(x, (len(classes), generator.pool_size, None))
    return jnp.asarray(x)
