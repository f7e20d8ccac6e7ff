"""Paths in Google Cloud Storage, with the few methods of `pathlib.Path` that workdirs need.

`etils.epath` would use TensorFlow where that is installed, and send several requests for
each of these.
"""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spot_jax.errors import StorageError, TransientStorageError

BUCKET_SCHEME = "gs://"

# For each leased directory, a check that runs before an object in it is written or deleted.
write_guards: dict[BucketPath, Callable[[], None]] = {}


@dataclass(frozen=True)
class BucketPath:
    """An object or a prefix in a bucket.

    A missing object raises `FileNotFoundError`, a failed precondition `FileExistsError`, an outage
    `TransientStorageError`, and any other failure `StorageError`.
    """

    key: str  # "BUCKET/OBJECT", without a leading or trailing slash.

    def __str__(self) -> str:
        return f"{BUCKET_SCHEME}{self.key}"

    def __truediv__(self, name: str) -> BucketPath:
        return BucketPath(posixpath.normpath(f"{self.key}/{name}").strip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> BucketPath:
        return BucketPath(posixpath.dirname(self.key) or self.key)

    def with_name(self, name: str) -> BucketPath:
        return self.parent / name

    def resolve(self) -> BucketPath:
        return self

    def exists(self) -> bool:
        return self._fetch_entry_type() is not None

    def is_dir(self) -> bool:
        return self._fetch_entry_type() == "directory"

    def iterdir(self) -> Iterator[BucketPath]:
        """Omits the directory marker: an empty object "NAME/", which the console creates."""
        bucket, _, prefix = f"{self.key}/".partition("/")  # Listing by prefix takes one request.
        keys = dict.fromkeys(
            key.rstrip("/") for key in self.call_gcsfs("ls", bucket, prefix=prefix)
        )
        return (BucketPath(key) for key in keys if key.startswith(f"{self.key}/"))

    def read_bytes(self) -> bytes:
        return self.call_gcsfs("cat_file", self.key)

    def write_bytes(self, content: bytes) -> None:
        """An object becomes visible only once it is complete."""
        self._run_write_guards()
        self.call_gcsfs("pipe_file", self.key, content)

    def unlink(self, missing_ok: bool = False) -> None:
        self._run_write_guards()
        try:
            self.call_gcsfs("rm_file", self.key)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def call_gcsfs(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of gcsfs, which retries transient errors itself."""
        from gcsfs.core import GCSFileSystem
        from gcsfs.retry import GenerationMismatchError

        try:
            # A cached listing would hide what other hosts have written.
            return getattr(GCSFileSystem(use_listings_cache=False), method)(*arguments, **options)
        except FileNotFoundError:
            raise FileNotFoundError(f"There is no {self}, or no such bucket.") from None
        except FileExistsError, GenerationMismatchError:
            raise FileExistsError(f"{self} does not have the expected generation.") from None
        except MemoryError:
            raise
        except Exception as error:  # gcsfs, aiohttp and Google's libraries share no error type.
            if _is_outage(error):
                raise TransientStorageError(
                    f"{self} is unavailable: {str(error) or repr(error)}. Run the same command "
                    "again to resume."
                ) from error
            raise StorageError(
                f"Could not use {self}: {str(error) or repr(error)}. If access was denied, give "
                "this machine credentials, as with: gcloud auth application-default login"
            ) from error

    def send_object_request(self, http_method: str, **options: Any) -> Any:
        """Send a request for this object's resource to the JSON API."""
        bucket, _, name = self.key.partition("/")
        return self.call_gcsfs("call", http_method, "b/{}/o/{}", bucket, name, **options)

    def _run_write_guards(self) -> None:
        for directory, guard in write_guards.items():
            if self.key.startswith(f"{directory.key}/"):
                guard()

    def _fetch_entry_type(self) -> str | None:
        bucket, _, prefix = self.key.partition("/")
        try:
            entries = self.call_gcsfs("ls", bucket, prefix=prefix, detail=True)
        except FileNotFoundError:
            return None
        entry_types = (entry["type"] for entry in entries if entry["name"] == self.key)
        return next(entry_types, None) if prefix else "directory"


def _is_outage(error: Exception) -> bool:
    """Whether `error` is a network or service failure, and not an authentication failure."""
    from gcsfs.retry import HttpError, is_retriable
    from google.auth.exceptions import GoogleAuthError, TransportError

    if isinstance(error, GoogleAuthError):
        return isinstance(error, TransportError) or error.retryable
    if isinstance(error, HttpError) and error.code == 401:
        return False
    return isinstance(error, TimeoutError | ConnectionError) or is_retriable(error)
