"""An expiring lease that gives one job exclusive write access to a workdir in a bucket.

The lease is an empty object whose metadata names the owner and the expiry time. Every write and
the deletion are conditional on the object's generation, so at most one contender succeeds.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from spot_jax.core.progress import log
from spot_jax.errors import StorageError, TransientStorageError
from spot_jax.runtime import buckets
from spot_jax.runtime.buckets import BucketPath

_OBJECT_NAME = ".lease"
_DURATION_SECONDS = 60.0
_RENEWAL_INTERVAL_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 1.0
_MIN_REMAINING_SECONDS = 40.0  # At the start of a write, which gcsfs retries for up to 36 s.


@contextlib.contextmanager
def hold_lease(workdir: BucketPath) -> Iterator[str]:
    """Acquire the lease of `workdir`, renew it in a background thread, and release it on exit.

    Yields the name of its owner.

    Raises:
      StorageError: if another job holds the lease. Writes under `workdir` raise it too once
        another job has taken the lease over, which it can after a long suspension or outage.
    """
    lease, stop_event = _Lease(workdir), threading.Event()

    def renew_periodically() -> None:
        while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):  # The next write renews again, and raises.
                lease.renew()

    lease.acquire()
    thread = threading.Thread(target=renew_periodically, name="lease-renewal", daemon=True)
    thread.start()
    buckets.write_guards[workdir] = lease.ensure_held
    try:
        yield lease.owner
    finally:
        del buckets.write_guards[workdir]
        stop_event.set()
        thread.join()
        with contextlib.suppress(OSError):  # It then expires, or already has another owner.
            lease.release()


@contextlib.contextmanager
def watch_lease(workdir: BucketPath, owner: str) -> Iterator[None]:
    """For a job's other hosts: writes under `workdir` raise unless `owner` holds its lease."""
    lease, expires_at = _Lease(workdir), 0.0

    def ensure_held() -> None:
        nonlocal expires_at
        if expires_at - time.time() < _MIN_REMAINING_SECONDS:
            record = lease.read_record()
            if not record or record.owner != owner or record.expires_at < time.time():
                raise TransientStorageError(
                    f"Process 0 no longer holds the lease on {workdir}. Run the same command again "
                    "to resume."
                )
            expires_at = record.expires_at

    buckets.write_guards[workdir] = ensure_held
    try:
        yield
    finally:
        del buckets.write_guards[workdir]


@dataclass(frozen=True)
class _LeaseRecord:
    generation: int
    owner: str
    expires_at: float  # Unix time, by the owner's clock.


class _Lease:
    def __init__(self, workdir: BucketPath) -> None:
        self._workdir, self._path = workdir, workdir / _OBJECT_NAME
        self.owner = f"{socket.gethostname()}, pid {os.getpid()}, id {secrets.token_hex(4)}"
        self._generation, self._expires_at = 0, 0.0  # Generation 0 matches only a missing object.
        self._lock = threading.RLock()

    def acquire(self) -> None:
        """Create the lease, or take it over if it expires without a renewal."""
        while not self._try_write():
            record = self.read_record()
            self._generation = self._wait_for_expiry(record) if record else 0

    def renew(self) -> None:
        with self._lock:
            if not self._try_write():
                self._expires_at = 0.0
                raise StorageError(
                    f"This job lost its lease on {self._workdir}: another job took it over, or "
                    f"{_OBJECT_NAME} was deleted. Run only one job on a workdir."
                )

    def ensure_held(self) -> None:
        """Renew the lease now if it could expire before a write completes."""
        with self._lock:
            if self._expires_at - time.time() < _MIN_REMAINING_SECONDS:
                self.renew()

    def release(self) -> None:
        self._path.send_object_request("DELETE", ifGenerationMatch=str(self._generation))

    def _try_write(self) -> bool:
        """Write a new expiry time. Returns False if the object has another owner or is missing."""
        expires_at = time.time() + _DURATION_SECONDS
        try:
            response = self._path.call_gcsfs(
                "pipe_file",
                self._path.key,
                b"",
                metadata={"owner": self.owner, "expires_at": str(expires_at)},
                if_generation_match=self._generation,
            )
            self._generation, self._expires_at = int(response["generation"]), expires_at
        except FileExistsError:
            # If a response is lost, the retry conflicts with this owner's own write.
            record = self.read_record()
            if not record or record.owner != self.owner:
                return False
            self._generation, self._expires_at = record.generation, record.expires_at
        return True

    def read_record(self) -> _LeaseRecord | None:
        try:
            resource = self._path.send_object_request("GET", json_out=True)
        except FileNotFoundError:
            return None
        metadata = resource.get("metadata", {})  # A copy of the workdir may have dropped it.
        owner, expires_at = metadata.get("owner", "unknown"), float(metadata.get("expires_at", 0))
        return _LeaseRecord(int(resource["generation"]), owner, expires_at)

    def _wait_for_expiry(self, record: _LeaseRecord) -> int:
        """Returns the generation to replace. Raises if the lease is renewed in the meantime."""
        timeout = min(record.expires_at - time.time(), _DURATION_SECONDS)
        deadline = time.monotonic() + timeout
        if timeout > 0:
            log.info("Waiting up to %.0f s for the lease on %s to expire.", timeout, self._workdir)
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            if not (current := self.read_record()):
                return 0
            if current.generation != record.generation:
                raise StorageError(
                    f"{self._workdir} is in use by a running job ({current.owner}). Stop it, or "
                    "give another --workdir."
                )
        return record.generation
