"""A run's records other than checkpoints: elapsed time, and scalars for TensorBoard."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location

_SAVE_INTERVAL_SECONDS = 10.0
_MIN_BUCKET_WRITE_INTERVAL_SECONDS = 1.0  # A bucket allows one write per object per second.


class Records:
    """Only `save` writes, in the caller's thread. TensorBoard's thread may hang on a full disk."""

    def __init__(self, workdir: Location) -> None:
        self._workdir = workdir
        self._events: list[Event] = []
        self._event_filename = ""
        self._due_at, self._saved_at = time.monotonic() + _SAVE_INTERVAL_SECONDS, -math.inf

    def read_previous_seconds(self, categories: Iterable[str]) -> dict[str, float]:
        """The seconds that previous attempts spent in each of `categories`."""

        def parse_seconds(stored: dict[str, Any]) -> dict[str, float]:
            seconds = {category: float(stored[category]) for category in categories}
            if not all(0 <= x < math.inf for x in seconds.values()):
                raise ValueError(f"The times {seconds} must be finite and non-negative.")
            return seconds

        path, consequence = self._workdir / layout.SECONDS, "the recorded time restarts from 0"
        return storage.read_optional_json(path, parse_seconds, consequence) or {}

    def add(self, name: str, values: dict[str, float], step: int) -> None:
        scalars = [{"tag": f"{name}/{key}", "simple_value": x} for key, x in values.items()]
        self._events.append(Event(wall_time=time.time(), step=step, summary={"value": scalars}))

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def save(self, seconds: dict[str, float]) -> None:
        is_local = isinstance(self._workdir, Path)
        if not is_local:
            time.sleep(
                max(0, self._saved_at + _MIN_BUCKET_WRITE_INTERVAL_SECONDS - time.monotonic())
            )
        storage.write_json(self._workdir / layout.SECONDS, seconds)
        self._saved_at = time.monotonic()
        self._due_at = self._saved_at + _SAVE_INTERVAL_SECONDS * (1 if is_local else 6)
        if not self._events:
            return
        if not (is_local and self._event_filename):  # An object cannot be appended to.
            self._event_filename = f"events.out.tfevents.{time.time_ns()}"
            self._events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        with (
            storage.stage_directory(self._workdir / layout.TENSORBOARD) as local,
            (local / self._event_filename).open("ab") as file,
        ):
            for event in self._events:
                RecordWriter(file).write(event.SerializeToString())
            self._events.clear()
