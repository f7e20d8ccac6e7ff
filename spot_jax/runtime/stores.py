"""Stage results as checkpoints in a directory, which several hosts may share."""

import contextlib
import time
from collections.abc import Callable

from spot_jax.core.progress import log_warnings
from spot_jax.core.stages import Store
from spot_jax.core.types import Params
from spot_jax.runtime import layout
from spot_jax.runtime.checkpoints import RESULT, Checkpoints, CorruptCheckpointError
from spot_jax.runtime.coordination import Coordinator
from spot_jax.runtime.storage import Location


class CheckpointStore(Store):
    """The stages of a directory that this host writes."""

    def __init__(self, directory: Location) -> None:
        super().__init__()
        self.directory = directory

    def get_checkpoints(self, stage: str) -> Checkpoints:
        return Checkpoints(self.directory / layout.CHECKPOINTS / stage)

    def read(self, name: str) -> Params | None:
        checkpoints = self.get_checkpoints(name)
        if checkpoints.find_latest() != RESULT:
            return None
        return self.read_or_archive(name, RESULT, checkpoints.read)

    def write(self, name: str, result: Params) -> None:
        self.get_checkpoints(name).write(result)

    def read_or_archive[Result](
        self, stage: str, name: str, read: Callable[[str], Result]
    ) -> Result | None:
        """`read(name)`, or None if that checkpoint of `stage` is corrupt.

        A corrupt checkpoint is moved out of `checkpoints/`, where its stage, or an enclosing one,
        would delete it on completion.
        """
        try:
            return read(name)
        except CorruptCheckpointError as error:
            target = self.directory / layout.ARCHIVE / f"corrupt-{time.time_ns()}" / stage
            self.get_checkpoints(stage).move(name, target)
            log_warnings(
                [f"the checkpoint {error}. It was moved to {target}, and the stage is recomputed"]
            )
            return None


class RemoteStore(Store):
    """The stages of a directory that another host writes. This one waits for them, and only reads.

    If that host finishes or fails without a stage, this one computes it and keeps it in memory.
    """

    def __init__(self, directory: Location, writer: int, coordinator: Coordinator) -> None:
        super().__init__()
        self.directory, self._writer, self._coordinator = directory, writer, coordinator

    def read(self, name: str) -> Params | None:
        checkpoints, result = Checkpoints(self.directory / layout.CHECKPOINTS / name), None

        def try_read() -> bool:
            nonlocal result
            coordinator = self._coordinator
            is_abandoned = coordinator.has_finished(self._writer) or coordinator.has_marker(
                get_failure_marker(self.directory)
            )
            # The writer replaces a corrupt checkpoint, and may move it during this read.
            with contextlib.suppress(CorruptCheckpointError):
                if checkpoints.find_latest(read_only=True) == RESULT:
                    result = checkpoints.read()
            return is_abandoned or result is not None

        self._coordinator.wait_until(try_read)
        return result


def get_failure_marker(directory: Location) -> str:
    """The marker that the writer of a shared `directory` publishes if a run using it fails."""
    return f"failed-{directory.name}"
