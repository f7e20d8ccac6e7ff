"""Stages: named results that are computed once for all the runs that share their settings.

`run_stage` caches them. It takes the requests of many runs, and passes those without a result
to one call of a function over lists, which stacks their work on the devices.
"""

import contextlib
import enum
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from spot_jax.core.keys import derive_key
from spot_jax.core.loops import LoopCallback, LoopJob, is_finite, run_loops
from spot_jax.core.progress import log
from spot_jax.core.types import Key, Loop, Params
from spot_jax.errors import SpotError


class Scope(enum.Enum):
    """What a stage depends on. Each scope but `EMBEDDING` includes those before it."""

    DATASET = enum.auto()  # The rows and the class split.
    EPISODES = enum.auto()  # The seed, the episodes and the feature space.
    GENERATOR = enum.auto()
    EMBEDDING = enum.auto()  # `CLASSIFIER`, without the generator unless that has a refiner.
    CLASSIFIER = enum.auto()
    CONTROLS = enum.auto()  # The counts that the fixed selectors choose among.
    RUN = enum.auto()


class Store:
    """The results of one scope's stages. The base class keeps them in memory only."""

    def __init__(self) -> None:
        self.results: dict[str, Any] = {}

    def read(self, name: str) -> Params | None:
        """The persisted result of stage `name`, if there is one."""
        return None

    def write(self, name: str, result: Params) -> None:
        """Persists the result of stage `name`, in place of those of its parts "NAME/..."."""


class Stages:
    """One run's random keys, stores and timers. `runtime.runner.WorkdirStages` adds files.

    Attributes:
      stores: by scope. Runs that agree in a scope's settings have the same `Store` object.
      is_only_run: whether its `collective` loops may use all the devices.
      label: names the run in progress lines, if the job has several.
      seconds: the time spent in each of the `measure_time` categories.
    """

    def __init__(
        self,
        seed: int,
        stores: Mapping[Scope, Store] | None = None,
        is_only_run: bool = True,
        label: str = "",
    ) -> None:
        self.seed, self.is_only_run, self.label = seed, is_only_run, label
        self.stores = stores or dict.fromkeys(Scope, Store())
        self.seconds = dict.fromkeys(("generator", "selector", "classifier"), 0.0)

    def key(self, name: str) -> Key:
        """The random key of the stream `name`."""
        return derive_key(self.seed, name)

    def request(self, scope: Scope, name: str, *arguments: Any) -> Request:
        """A request for `run_stage`. `arguments` must follow from `scope` and `name`."""
        return Request(self, self.stores[scope], name, arguments)

    def train(self, name: str, loop: Loop, scope: Scope = Scope.RUN) -> Params:
        """Runs one loop as the stage `name`."""
        return train_loops([self.request(scope, name, loop)])[0]

    def create_callback(self, store: Store, name: str, step_count: int) -> LoopCallback:
        return LoopCallback(name)

    def check_interrupt(self) -> None:
        """Raises `Interrupted` if the job has been asked to stop."""


class Request(NamedTuple):
    """A run's request for the stage `name`, and the arguments from which it is computed."""

    stages: Stages
    store: Store
    name: str
    arguments: tuple[Any, ...]


class FailedRunsError(SpotError):
    """A stage failed for some runs of a batch. The results of the others are in their stores."""

    def __init__(self, errors: dict[Stages, SpotError]) -> None:
        super().__init__(*next(iter(errors.values())).args)
        self.errors = errors


def run_stage(
    compute: Callable[[list[Any]], Sequence[Any]],
    requests: Iterable[Request],
    persist: bool = False,
) -> list[Any]:
    """Each request's result, from memory, from its store's checkpoint, or else from `compute`.

    Args:
      compute: maps the `arguments` of the distinct missing requests to their results. A `SpotError`
        in place of a result fails only the runs that requested it.
      persist: whether results are checkpointed. They must then be nested dicts of arrays.

    Raises:
      FailedRunsError: if a requested result is an error, or is persisted and not finite.
    """
    requests = list(requests)
    missing = _find_missing(requests, persist)
    results = compute([request.arguments for request in missing]) if missing else []
    for request, result in zip(missing, results, strict=True):
        if persist and not isinstance(result, SpotError):
            result = _persist_result(request, result)
        request.store.results[request.name] = result
    return _get_results(requests)


def train_loops(requests: Iterable[Request]) -> list[Params]:
    """`run_stage` for requests whose one argument is a `Loop`, with checkpoints while it runs.

    The key of a loop's step t depends on the seed, the stage's name and t alone.
    """
    requests = list(requests)
    missing, jobs = _find_missing(requests, persist=True), []
    for stages, store, name, (loop,) in missing:
        loop = loop.replace(collective=loop.collective and stages.is_only_run)
        callback = stages.create_callback(store, name, loop.num_steps)
        jobs.append(LoopJob(loop, stages.key(name), callback))
    for index, result in run_loops(jobs):
        missing[index].store.results[missing[index].name] = result
    return _get_results(requests)


def map_requests[Result](function: Callable[..., Result]) -> Callable[[list[Any]], list[Result]]:
    """A `compute` for `run_stage` that calls `function(*arguments)` for one request at a time."""
    return lambda requests: [function(*arguments) for arguments in requests]


@contextlib.contextmanager
def measure_time(batch: Sequence[Stages], category: str) -> Iterator[None]:
    """Adds the wall time of the `with` block to the `category` of every run in `batch`."""
    start_time = time.monotonic()
    try:
        yield
    finally:
        for stages in batch:
            stages.seconds[category] += time.monotonic() - start_time


def format_progress(batch: Iterable[Stages], message: str) -> str:
    """`message`, after the label of the first run in `batch` and the number of the others."""
    first, *others = dict.fromkeys(stages.label for stages in batch)
    suffix = f", and {len(others)} more" if others else ""
    return f"[{first}{suffix}] {message}" if first else message


def log_progress(batch: Iterable[Stages], message: str) -> None:
    log.info("%s", format_progress(batch, message))


def _find_missing(requests: Sequence[Request], persist: bool) -> list[Request]:
    """The distinct requests without a result, once any persisted ones have been read."""
    missing: dict[tuple[Store, str], Request] = {}
    for request in requests:
        stages, store, name, _ = request
        if name in store.results or (store, name) in missing:
            continue
        stages.check_interrupt()
        if persist and (result := store.read(name)) is not None:
            store.results[name] = result
        else:
            missing[store, name] = request
    return list(missing.values())


def _persist_result(request: Request, result: Params) -> Params | SpotError:
    # C order, as restored from a checkpoint: another memory order would round differently.
    result = dict(jax.tree.map(partial(np.asarray, order="C"), result))
    if not is_finite(result):
        return SpotError(f"Stage {request.name} ended with NaN or infinite values.")
    request.store.write(request.name, result)
    return result


def _get_results(requests: Sequence[Request]) -> list[Any]:
    results = [request.store.results[request.name] for request in requests]
    errors: dict[Stages, SpotError] = {}
    for request, result in zip(requests, results, strict=True):
        if isinstance(result, SpotError):
            errors.setdefault(request.stages, result)
    if errors:
        raise FailedRunsError(errors)
    return results
