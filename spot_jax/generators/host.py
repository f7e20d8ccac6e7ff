"""A generator that runs on the host, NumPy in and out, so it can wrap any framework."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use.
from flax import struct
from jax.tree_util import Partial

from spot_jax.core.keys import create_host_rng
from spot_jax.core.types import Array, Key, Params, Task
from spot_jax.errors import SpotError
from spot_jax.generators.base import Generator, Train, get_pooled_classes

# (x [N, d], y [N], seen class vectors [S, A]) -> ((class vectors [C, A], n, seed) -> [C, n, d]).
HostFit = Callable[[np.ndarray, np.ndarray, np.ndarray], Callable[[np.ndarray, int, int], Any]]

_POOL_ONLY_MESSAGE = (
    "A generator that is a function is not stored, only its candidates are, so it cannot make "
    "candidates of other classes later."
)


class HostGenerator(Generator):
    """A checkpoint holds only arrays, so `fit` samples and stores a pool instead of a model."""

    function: HostFit = struct.field(pytree_node=False)

    @property
    def makes_later_classes(self) -> bool:
        return False

    def fit(self, key: Key, task: Task, train: Train) -> Params:
        (x, y), vectors = task.rows.unpadded(), np.asarray(task.class_vectors)
        pool_vectors = vectors[get_pooled_classes(task)]
        seed = int(create_host_rng(key).integers(2**31 - 1))
        name = getattr(self.function, "__name__", type(self.function).__name__)
        try:
            # Copies, which the function may mutate. Labels are int64, as PyTorch's losses need.
            sample = self.function(x.copy(), y.astype(np.int64), vectors[: task.num_seen].copy())
            candidates = np.asarray(sample(pool_vectors.copy(), self.pool_size, seed), np.float32)
        except Exception as error:  # User code may raise anything.
            raise SpotError(
                f"The generator {name} failed: {error!r}. It must take (x, y, class_vectors) and "
                "return a function of (class_vectors, n, seed)."
            ) from error
        expected_shape = (len(pool_vectors), self.pool_size, x.shape[1])
        if candidates.shape != expected_shape:
            raise SpotError(
                f"The generator {name} made an array of shape {candidates.shape}, not (classes, n, "
                f"features) = {expected_shape}."
            )
        if not np.isfinite(candidates).all():
            raise SpotError(f"The generator {name} made NaN or infinite values.")
        return {"x": candidates, "classes": get_pooled_classes(task), "vectors": pool_vectors}

    def sample(self, params: Params, key: Key, class_vectors: Array) -> jax.Array:
        raise SpotError(_POOL_ONLY_MESSAGE)

    def build_sampler(self, params: Params, key: Key, task: Task, classes: np.ndarray) -> Partial:
        # The vectors must agree too: a later task may give the same index to another class.
        distances = scipy.spatial.distance.cdist(
            np.asarray(task.class_vectors)[classes], params["vectors"]
        )
        matches = (classes[:, None] == np.asarray(params["classes"])[None]) & (distances < 1e-4)
        if not matches.any(axis=1).all():
            raise SpotError(_POOL_ONLY_MESSAGE)
        return Partial(jnp.asarray, np.asarray(params["x"])[matches.argmax(axis=1)])

    def notes(self, task: Task) -> list[str]:
        return [_POOL_ONLY_MESSAGE]
