"""Runs training loops to completion, stacked on the devices, in chunks of about a second."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from spot_jax.core.collectives import AXIS
from spot_jax.core.stacks import (
    Stack,
    balance_chunk_size,
    build_stacks,
    flatten_call,
    map_slots,
    wrap_keys,
)
from spot_jax.core.types import Key, Loop, Metrics, Params
from spot_jax.errors import Interrupted, SpotError

MAX_CHUNK_STEPS = 256
_CHUNK_SECONDS = 1.0  # Long enough to hide the dispatch, and short enough to stop promptly.


class StepChunk(NamedTuple):
    """Steps `start` to `end` of one loop.

    Attributes:
      metrics: an array [end - start] for each metric.
      seconds, loop_count: the wall time of the chunk's whole stack, and the loops in that stack.
      fetch_state: downloads the state after step `end`.
    """

    start: int
    end: int
    metrics: dict[str, np.ndarray]
    seconds: float
    loop_count: int
    fetch_state: Callable[[], Any]


class LoopCallback:
    """Observes a loop between its chunks, for checkpoints and progress. The base is a no-op."""

    def __init__(self, name: str) -> None:
        self.name = name

    def restore(self, fetch_initial_state: Callable[[], Any]) -> tuple[int, Any] | None:
        """The step and the state to resume from, if there is a checkpoint."""
        return None

    def on_chunk_end(self, chunk: StepChunk) -> None:
        """A `SpotError` ends this loop, and an `OSError` ends all of them."""

    def on_loop_end(self, result: Params) -> None:
        """Not called for a loop that failed."""

    def create_divergence_error(self, step: int) -> SpotError:
        return SpotError(
            f"The loss of stage {self.name} turned NaN or infinite by step {step}. A lower "
            "learning rate may help."
        )


class LoopJob(NamedTuple):
    """The random numbers of the loop's step t depend on `key` and t alone."""

    loop: Loop
    key: Key
    callback: LoopCallback


class LazyStack(struct.PyTreeNode):
    """Trees of one structure, which a loop's `step` receives stacked along a new first axis."""

    trees: list[Any]


def run_loops(jobs: Sequence[LoopJob]) -> Iterator[tuple[int, Params | SpotError]]:
    """Yields each job's index, and its result or the error that ended it, as the loops finish.

    A `collective` loop is data-parallel over this host's devices if it is the only job. Several
    loops utilise the devices better when they run concurrently.

    Raises:
      Interrupted: if a callback raised it, once every started loop has finished or been stopped by
        its own callback, so that each can save its state.
    """
    calls = [partial(_run_chunk, job.loop, job.key) for job in jobs]
    if len(jobs) == 1 and jobs[0].loop.collective:
        (signature, leaves), devices = flatten_call(calls[0]), tuple(jax.local_devices())
        stacks = [Stack(signature, devices, 1, [0] * len(devices), [leaves] * len(devices), AXIS)]
    else:
        stacks = build_stacks(calls, balance_chunk_size)
    pending = [_StackedLoops(stack, jobs) for stack in stacks]
    while pending:
        # A wave is the next stacks that share no device, and so run concurrently.
        wave, busy_devices = [], set[jax.Device]()
        while pending and busy_devices.isdisjoint(pending[0].busy_devices):
            busy_devices.update(pending[0].busy_devices)
            wave.append(pending.pop(0))
        for loops in wave:
            loops.initialize()
        while running := [loops for loops in wave if loops.is_running]:
            for loops in running:
                loops.dispatch_chunk()
            for loops in running:
                loops.finish_chunk()
        interruption = None
        while wave:
            for index, outcome in wave.pop(0).collect_results():
                if isinstance(outcome, Interrupted):
                    interruption = outcome
                else:
                    yield index, outcome
        if interruption:
            raise interruption


def run_steps(loop: Loop, state: Any, key: Key, start: Any, end: Any) -> tuple[Any, Any, Metrics]:
    """Takes steps `start` to `end`, at most `MAX_CHUNK_STEPS`, or fewer if the loop converges.

    The bounds are traced, so all chunks use one program, and results do not depend on them.

    Returns:
      The state, the step reached, and each step's metrics.
    """
    loop = jax.tree.map(_stack_trees, loop, is_leaf=lambda x: isinstance(x, LazyStack))

    def should_continue(carry: tuple[Any, jax.Array, Metrics]) -> jax.Array:
        state, step, _ = carry
        return (step < end) & ~loop.converged(state) if loop.converged else step < end

    def take_step(carry: tuple[Any, jax.Array, Metrics]) -> tuple[Any, jax.Array, Metrics]:
        state, step, history = carry
        state, metrics = traced_step(state, jax.random.fold_in(key, step))
        history = jax.tree.map(lambda buffer, x: buffer.at[step - start].set(x), history, metrics)
        return state, step + 1, history

    traced_step = jax.jit(lambda state, key: loop.step(state, key))  # Traced once for both uses.
    history = {name: jnp.zeros(MAX_CHUNK_STEPS) for name in traced_step.eval_shape(state, key)[1]}
    return jax.lax.while_loop(should_continue, take_step, (state, jnp.asarray(start), history))


def is_finite(tree: Any) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree))


def _stack_trees(node: Any) -> Any:
    if not isinstance(node, LazyStack):
        return node
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *node.trees)


def _fetch_item(fetch_items: Callable[[], list[Any]], index: int) -> Any:
    return fetch_items()[index]


def _create_state(loop: Loop, key: Key) -> Any:
    return loop.init(jax.random.split(key)[0])


def _run_chunk(loop: Loop, key: Key, state: Any, bounds: jax.Array) -> tuple[Any, Any, Metrics]:
    return run_steps(loop, state, jax.random.split(key)[1], *bounds)


class _StackedLoops:
    """The progress of one stack. Its state stays on the devices, and each chunk overwrites it."""

    def __init__(self, stack: Stack, jobs: Sequence[LoopJob]) -> None:
        self._stack = stack
        self._indices = list(dict.fromkeys(stack.indices))
        self._jobs = [jobs[index] for index in self._indices]
        self._replica_count = len(stack.indices) // len(self._indices)
        self._steps = np.zeros(len(self._jobs), np.int32)
        self._ends = np.array([job.loop.num_steps for job in self._jobs], np.int32)
        self._errors: dict[int, SpotError] = {}
        self._chunk_size = 1
        self._initializer, self._stepper = self._compile_programs()
        self.busy_devices = stack.devices[: len(stack.indices)]

    @property
    def is_running(self) -> bool:
        return bool((self._steps < self._ends).any())

    def initialize(self) -> None:
        stack = self._stack
        self._constants = jax.device_put(stack.stack_arguments(), stack.sharding)
        self._state = self._initializer.result()(self._constants)
        fetch_states = functools.cache(self._fetch_states)  # Downloads only for a checkpoint.
        for index, job in enumerate(self._jobs):
            if checkpoint := job.callback.restore(partial(_fetch_item, fetch_states, index)):
                self._steps[index], fetch_states()[index] = checkpoint
        if self._steps.any():
            states = fetch_states() * self._replica_count
            stacked = jax.tree.map(lambda *x: stack.stack_values(x, x[0]), *states)
            self._state = jax.device_put(stacked, stack.sharding, may_alias=False)

    def dispatch_chunk(self) -> None:
        stepper = self._stepper.result()
        self._start_time = time.monotonic()
        self._chunk_ends = np.clip(self._ends, self._steps, self._steps + self._chunk_size)
        bounds = [*np.stack([self._steps, self._chunk_ends], axis=1)] * self._replica_count
        self._state, *self._outputs = stepper(
            self._constants, self._state, self._stack.stack_values(bounds, np.zeros(2, np.int32))
        )

    def finish_chunk(self) -> None:
        outputs = self._stack.unstack(self._outputs)
        seconds = time.monotonic() - self._start_time
        steps_per_second = (self._chunk_ends - self._steps).max() / seconds
        self._chunk_size = int(np.clip(_CHUNK_SECONDS * steps_per_second, 1, MAX_CHUNK_STEPS))
        fetch_states = functools.cache(self._fetch_states)
        for index, (_, _, callback) in enumerate(self._jobs):
            start, (end, metrics) = int(self._steps[index]), outputs[index]
            metrics = {name: values[: end - start] for name, values in metrics.items()}
            try:
                if not is_finite(metrics):
                    raise callback.create_divergence_error(int(end))
                if end > start:
                    fetch_state = partial(_fetch_item, fetch_states, index)
                    callback.on_chunk_end(
                        StepChunk(start, int(end), metrics, seconds, len(self._jobs), fetch_state)
                    )
            except OSError:
                raise
            except SpotError as error:
                self._errors[index] = error
            if index in self._errors or end < self._chunk_ends[index]:
                self._ends[index] = end
            self._steps[index] = end

    def collect_results(self) -> Iterator[tuple[int, Params | SpotError]]:
        for index, state in enumerate(self._fetch_states()):
            loop, _, callback = self._jobs[index]
            if index in self._errors:
                yield self._indices[index], self._errors[index]
                continue
            # Copies, because a view would keep the whole stack's state in memory.
            result = jax.tree.map(partial(np.array, order="C"), loop.result(wrap_keys(state)))
            callback.on_loop_end(result)
            yield self._indices[index], result

    def _fetch_states(self) -> list[Any]:
        return self._stack.unstack(self._state)[: len(self._jobs)]

    def _compile_programs(self) -> tuple[Future[jax.stages.Compiled], Future[jax.stages.Compiled]]:
        stack = self._stack
        map_devices = partial(jax.pmap, axis_name=stack.axis, devices=stack.devices)

        def create_states(constants: list[Any]) -> Any:
            signature = stack.signature._replace(function=_create_state)
            return map_slots(signature, stack.width, constants)

        def run_chunks(constants: list[Any], state: Any, bounds: jax.Array) -> Any:
            return map_slots(stack.signature, stack.width, constants, state, bounds)

        @functools.cache
        def lower_initializer() -> jax.stages.Lowered:
            return map_devices(create_states).lower(stack.stack_arguments())

        def lower_stepper() -> jax.stages.Lowered:
            bounds = stack.stack_values([], np.zeros(2, np.int32))
            # In a job of several processes, `pmap` lowers arrays but not their abstract types.
            state = jax.tree.map(
                lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape),
                lower_initializer().out_info,
            )
            stepper = map_devices(run_chunks, donate_argnums=1)
            return stepper.lower(stack.stack_arguments(), state, bounds)

        # A generator's loop runs long enough to amortise XLA's optimisation, at any size.
        is_generator = not self._jobs[0].loop.collective
        return (
            stack.compile(f"{stack.axis} init", lower_initializer),
            stack.compile(f"{stack.axis} step", lower_stepper, optimize=is_generator),
        )
