"""The selector interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import struct

from spot_jax.classifiers.base import Classifier
from spot_jax.core.device_arrays import download
from spot_jax.core.stages import Stages
from spot_jax.core.types import Array, Key, Params, PooledTask, Selection
from spot_jax.errors import SpotError

_MIN_COUNT, _NUM_COUNTS = 4, 3


@dataclass(frozen=True)
class TrainingData:
    """The inputs of `Selector.train`.

    Attributes:
      episodes: the reward episodes, with their held-out rows.
      classifier: the run's tuned classifier.
      count: how many candidates of a class the fixed rule keeps.
      stages: trains a `Loop`, and gives random keys.
      stage: the name of the stage that stores the params. Its loops' names begin with "STAGE/".
    """

    episodes: list[PooledTask]
    classifier: Classifier
    count: int
    stages: Stages
    stage: str = "selector"


class PriorityRequest(NamedTuple):
    """The arguments of `Selector.priority`."""

    selector: Any
    params: Params
    key: Key
    pooled: PooledTask


class Selector(struct.PyTreeNode):
    """Ranks each class's candidates. A subclass defines `priority`, and `train` if it learns.

    Attributes:
      sets_counts: whether it keeps the candidates of positive priority. Otherwise every class
        keeps its best N, and the scoring episodes choose N.
    """

    sets_counts: ClassVar[bool] = False

    def train(self, data: TrainingData) -> Params:
        """A nested dict of arrays, which `priority` gets."""
        return self.train_batch([(self, data)])[0]

    def priority(self, params: Params, key: Key, pooled: PooledTask) -> Array:
        """[C, K], higher for the better candidates of `pooled.pool`. It runs on the host."""
        return self.prioritize_batch([PriorityRequest(self, params, key, pooled)])[0]

    def select(self, priority: np.ndarray, count: int) -> Selection:
        """At least one candidate of each class, and at most `count`."""
        counts = np.minimum((priority > 0).sum(axis=1), count) if self.sets_counts else count
        return Selection(keep_top_k(priority, counts), priority)

    # The alternatives to overriding `train` and `priority`, which stack the work of several
    # selectors of one class. Their features may be `DeviceArray`s.

    @classmethod
    def train_batch(cls, requests: Sequence[tuple[Any, TrainingData]]) -> list[Params]:
        return [{} for _ in requests]

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        raise SpotError(f"The selector {cls.__name__} must define priority.")


def train_selectors(requests: Sequence[tuple[Selector, TrainingData]]) -> list[Params]:
    """Each selector's params, checked to be numeric arrays that can be checkpointed."""
    results = _map_by_class(_train_selector_class, requests)
    for (selector, _), params in zip(requests, results, strict=True):
        is_numeric = all(np.asarray(x).dtype.kind not in "OSU" for x in jax.tree.leaves(params))
        if not (isinstance(params, Mapping) and is_numeric):
            raise SpotError(
                f"{type(selector).__name__}.train must return a dict of numeric arrays."
            )
    return results


def compute_priorities(requests: Sequence[PriorityRequest]) -> list[np.ndarray]:
    """Each request's priorities [C, K], checked for their shape and for NaN."""
    nonempty = [request for request in requests if len(request.pooled.pool.classes)]
    results = iter(_map_by_class(_prioritize_selector_class, nonempty))
    return [
        _check_priority(selector, pooled, next(results))
        if len(pooled.pool.classes)
        else pooled.full_pool_weights
        for selector, _, _, pooled in requests
    ]


def _train_selector_class(
    cls: type[Selector], requests: Sequence[tuple[Selector, TrainingData]]
) -> list[Params]:
    if cls.train is Selector.train:
        return cls.train_batch(requests)
    return [x.train(replace(data, episodes=download(data.episodes))) for x, data in requests]


def _prioritize_selector_class(
    cls: type[Selector], requests: Sequence[PriorityRequest]
) -> list[Array]:
    if cls.priority is Selector.priority:
        return cls.prioritize_batch(requests)
    return [x.priority(params, key, download(pooled)) for x, params, key, pooled in requests]


def _check_priority(selector: Selector, pooled: PooledTask, result: Array) -> np.ndarray:
    priority, method = np.asarray(result, np.float32), f"{type(selector).__name__}.priority"
    if priority.shape != pooled.pool.shape:
        raise SpotError(
            f"{method} returned shape {priority.shape}, but must return (classes, candidates), "
            f"which is {pooled.pool.shape}."
        )
    if np.isnan(priority).any():
        raise SpotError(f"{method} returned NaN for {np.isnan(priority).sum()} candidates.")
    return priority


def _map_by_class(function: Callable[..., list[Any]], requests: Sequence[Any]) -> list[Any]:
    """Calls `function` with each selector class and the requests that begin with its instances."""
    results: dict[int, Any] = {}
    for cls in dict.fromkeys(type(request[0]) for request in requests):
        indices = [index for index, request in enumerate(requests) if type(request[0]) is cls]
        results.update(zip(indices, function(cls, [requests[i] for i in indices]), strict=True))
    return [results[index] for index in range(len(requests))]


def keep_top_k(priority: np.ndarray, counts: Array | int) -> np.ndarray:
    """A mask [C, K] of each class's `counts` best candidates, and never fewer than one."""
    keep, order = np.empty(priority.shape, bool), np.argsort(-priority, axis=1, kind="stable")
    is_kept = np.arange(priority.shape[1]) < np.maximum(np.reshape(counts, (-1, 1)), 1)
    np.put_along_axis(keep, order, is_kept, axis=1)
    return keep


def list_candidate_counts(candidates: int, budget: int | None) -> tuple[int, ...]:
    """A maximum count (`budget`, or else half of `candidates`), its half and its quarter.

    The counts are even where possible, so that no mirrored pair is split.
    """
    largest = budget if budget and budget < candidates else max(candidates // 4 * 2, 1)
    smaller = ((largest >> n) // 2 * 2 for n in range(1, _NUM_COUNTS))
    return largest, *(count for count in smaller if count >= _MIN_COUNT)
