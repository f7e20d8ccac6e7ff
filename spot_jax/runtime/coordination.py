"""Propagates signals, failures and completion between hosts that train independently.

A collective would make the fastest host wait for the slowest, so they use marker files instead.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from spot_jax.errors import Interrupted
from spot_jax.runtime import hosts, storage
from spot_jax.runtime.storage import Location

_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.2, 3.0
_STOP_PREFIX, _DONE_PREFIX = "stop-", "done-"


class Coordinator:
    """One process's view of the job's markers. `directory` is None in a single-process job."""

    def __init__(self, directory: Location | None) -> None:
        self._directory = directory
        self._poll_seconds = (
            _LOCAL_POLL_SECONDS if isinstance(directory, Path) else _BUCKET_POLL_SECONDS
        )
        self._markers, self._poll_time, self._local_signal = set[str](), -math.inf, 0

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        self._local_signal = self._local_signal or int(signal_number)
        # A second Ctrl-C terminates the process immediately. A second SIGTERM does not, because
        # a scheduler and its launcher may each send one, and SIGKILL follows anyway.
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.SIG_DFL)

    def get_stop_signal(self) -> int:
        """The number of a signal that any process has received, or 0."""
        if self._local_signal:
            self.request_stop(self._local_signal)
        markers = (x for x in sorted(self._read_markers()) if x.startswith(_STOP_PREFIX))
        return next((int(marker.split("-")[1]) for marker in markers), 0)

    def check_interrupt(self) -> None:
        if signal_number := self.get_stop_signal():
            raise Interrupted(signal_number)

    def request_stop(self, signal_number: int = signal.SIGTERM) -> None:
        self.publish_marker(f"{_STOP_PREFIX}{int(signal_number)}-{jax.process_index()}")

    def publish_marker(self, marker: str) -> None:
        if self._directory and marker not in self._markers:
            storage.write_bytes(self._directory / marker, b"")
        self._markers.add(marker)

    def has_marker(self, marker: str) -> bool:
        return marker in self._read_markers()

    def has_finished(self, process_index: int) -> bool:
        return self.has_marker(f"{_DONE_PREFIX}{process_index}")

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises `Interrupted` if a signal comes first."""
        while not condition():
            self.check_interrupt()
            time.sleep(self._poll_seconds)

    def wait_for_hosts(self) -> None:
        """Publishes this process's completion, and forwards signals until all have finished."""
        self.get_stop_signal()
        self.publish_marker(f"{_DONE_PREFIX}{jax.process_index()}")
        while not all(map(self.has_finished, range(jax.process_count()))):
            time.sleep(self._poll_seconds)
            self.get_stop_signal()

    def _read_markers(self) -> set[str]:
        if self._directory and time.monotonic() >= self._poll_time + self._poll_seconds:
            self._markers.update(storage.list_names(self._directory))
            self._poll_time = time.monotonic()
        return self._markers


@contextlib.contextmanager
def coordinate_hosts(workdir: Location) -> Iterator[Coordinator]:
    """In this context, SIGTERM and Ctrl-C stop every process cleanly. All processes must enter.

    All must also pass a collective after `wait_for_hosts`, since the markers are removed on exit.
    """
    directory = workdir / hosts.create_shared_name(".job") if jax.process_count() > 1 else None
    coordinator = Coordinator(directory)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, coordinator.handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        if directory and hosts.is_primary_host():
            stack.callback(storage.remove, directory)
        yield coordinator
