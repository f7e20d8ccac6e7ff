"""Errors that the user can fix, which are shown without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable


class SpotError(Exception):
    """Invalid input, or a run that cannot continue. The message states the remedy."""


class MissingFilesError(SpotError):
    """Data files are missing, and downloading is not enabled."""


class StorageError(SpotError, OSError):
    """A disk or a bucket has failed. It is independent of the settings, so a sweep stops too."""


class TransientStorageError(StorageError):
    """A bucket or a network file system is unavailable, so a restart of the job may succeed."""


class PeerDisconnectedError(SpotError):
    """Another process of the job has disconnected, so a restart of the job may succeed."""


class CallbackError(Exception):
    """Carries the exception of a user's callback, as its cause, past a study's failure handling."""


class Interrupted(SpotError):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. Run the same command again to resume.")
        self.signal_number = signal_number


def is_retriable(error: BaseException | None) -> bool:
    """Whether `error`, or an error that caused it, is a transient infrastructure failure."""
    if error is None:
        return False
    return (
        isinstance(error, TransientStorageError | PeerDisconnectedError)
        or (isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.ETIMEDOUT))
        or is_retriable(error.__cause__)
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether NumPy or XLA raised `error` for lack of memory."""
    is_xla = isinstance(error, RuntimeError | ValueError)
    return isinstance(error, MemoryError) or (
        is_xla and bool(re.search("out of memory|RESOURCE_EXHAUSTED", str(error), re.IGNORECASE))
    )


def build_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> SpotError:
    """The error for an unknown `name`. It lists the closest `known` names, or else all of them."""
    names = sorted(known)
    if close_matches := difflib.get_close_matches(name, names):
        return SpotError(f"Unknown {kind} '{name}'. Did you mean {' or '.join(close_matches)}?")
    return SpotError(f"Unknown {kind} '{name}'. Choose from: {', '.join(names)}.")
