"""A run's stages in its workdir: with checkpoints of its loops, progress, and records."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from spot_jax.core.loops import LoopCallback, StepChunk, is_finite
from spot_jax.core.progress import Progress
from spot_jax.core.stages import Scope, Stages, Store, format_progress, log_progress
from spot_jax.core.types import Params
from spot_jax.errors import Interrupted, SpotError
from spot_jax.runtime.checkpoints import parse_step
from spot_jax.runtime.coordination import Coordinator
from spot_jax.runtime.history import History, copy_histories
from spot_jax.runtime.records import Records
from spot_jax.runtime.storage import Location
from spot_jax.runtime.stores import CheckpointStore, RemoteStore

_MIN_SAVED_SECONDS = 1.0  # A finished loop that took less is not worth a checkpoint's cost.


class WorkdirStages(Stages):
    """`Stages` that resume from a workdir, and that a signal stops cleanly.

    Args:
      start_time: the reading of `time.monotonic` from which this attempt's total time counts.
      report_metrics: receives each training step's stage, number and metrics.
    """

    def __init__(
        self,
        seed: int,
        stores: Mapping[Scope, Store],
        is_only_run: bool,
        *,
        workdir: Location,
        checkpoint_seconds: float,
        coordinator: Coordinator,
        start_time: float,
        label: str = "",
        report_metrics: Callable[[str, int, dict[str, float]], None] | None = None,
    ) -> None:
        super().__init__(seed, stores, is_only_run, label)
        self.report_metrics = report_metrics
        self.workdir, self.checkpoint_seconds = workdir, checkpoint_seconds
        self.coordinator, self.records = coordinator, Records(workdir)
        previous_seconds = self.records.read_previous_seconds([*self.seconds, "total"])
        self._start_time = start_time - previous_seconds.pop("total", 0)
        self.seconds.update(previous_seconds)

    def create_callback(self, store: Store, name: str, step_count: int) -> LoopCallback:
        if isinstance(store, CheckpointStore):
            return _CheckpointCallback(name, self, store, step_count)
        return _InterruptCallback(name, self)

    def check_interrupt(self) -> None:
        self.coordinator.check_interrupt()

    def get_seconds(self) -> dict[str, float]:
        """The time spent in all attempts, in the format of `results.json`."""
        return self.seconds | {"total": time.monotonic() - self._start_time}

    def save_records(self) -> None:
        """Writes the time, the scalars and the histories of shared stages."""
        store = self.stores[Scope.GENERATOR]
        if isinstance(store, CheckpointStore | RemoteStore) and store.directory != self.workdir:
            copy_histories(store.directory, self.workdir)
        self.records.save(self.get_seconds())


class _InterruptCallback(LoopCallback):
    """Stops a loop on a signal. This host does not write its store, so nothing is saved."""

    def __init__(self, name: str, stages: Stages) -> None:
        super().__init__(name)
        self._stages = stages

    def on_chunk_end(self, chunk: StepChunk) -> None:
        self._stages.check_interrupt()


class _CheckpointCallback(LoopCallback):
    """Shows a loop's progress, and saves its state periodically and on a signal."""

    def __init__(
        self, name: str, stages: WorkdirStages, store: CheckpointStore, step_count: int
    ) -> None:
        super().__init__(name)
        self._stages, self._store, self._step_count = stages, store, step_count
        self._checkpoints = store.get_checkpoints(name)
        self._history = History(store.directory, name, step_count)
        self._saved_step, self._unsaved_seconds, self._cost_seconds = 0, 0.0, 0.0

    def restore(self, fetch_initial_state: Callable[[], Any]) -> tuple[int, Any] | None:
        self._stages.check_interrupt()
        checkpoint = None
        if latest := self._checkpoints.find_latest():
            read = partial(self._checkpoints.read_state, initial=fetch_initial_state())
            if (state := self._store.read_or_archive(self.name, latest, read)) is not None:
                self._saved_step = parse_step(latest)
                checkpoint = self._saved_step, state
                log_progress([self._stages], f"{self.name}: resuming at step {self._saved_step}")
                self._history.load()
        title = format_progress([self._stages], self.name)
        self._progress = Progress(title, self._saved_step, self._step_count)
        return checkpoint

    def on_chunk_end(self, chunk: StepChunk) -> None:
        stages, means = self._stages, {key: float(x.mean()) for key, x in chunk.metrics.items()}
        self._history.add(chunk.start, chunk.end, chunk.metrics)
        stages.records.add(self.name, means, chunk.end)
        self._progress.update(chunk.end, means)
        if stages.report_metrics:
            for index, step in enumerate(range(chunk.start + 1, chunk.end + 1)):
                values = {key: float(x[index]) for key, x in chunk.metrics.items()}
                stages.report_metrics(self.name, step, values)
        self._unsaved_seconds += chunk.seconds  # Saving a large stack must not make it due again.
        self._cost_seconds += chunk.seconds / chunk.loop_count
        signal_number = stages.coordinator.get_stop_signal()
        if signal_number or self._unsaved_seconds >= stages.checkpoint_seconds:
            if not is_finite(state := chunk.fetch_state()):
                raise self.create_divergence_error(chunk.end)
            self._history.save()  # First, since it may be ahead of the checkpoint but not behind.
            self._checkpoints.write_state(state, chunk.end)
            self._saved_step, self._unsaved_seconds = chunk.end, 0.0
        if stages.records.is_due():
            stages.records.save(stages.get_seconds())
        if signal_number:
            self._progress.close()
            raise Interrupted(signal_number)

    def on_loop_end(self, result: Params) -> None:
        self._progress.close()
        self._history.save()
        # The enclosing stage soon replaces this checkpoint, or fails if the result is not finite.
        if (self._saved_step or self._cost_seconds >= _MIN_SAVED_SECONDS) and is_finite(result):
            self._checkpoints.write(result)

    def create_divergence_error(self, step: int) -> SpotError:
        self._progress.close()
        error = super().create_divergence_error(step)
        if not self._saved_step:
            return error
        return SpotError(
            f"{error} The last good checkpoint, of step {self._saved_step}, is kept in "
            f"{self._checkpoints.directory}."
        )
