"""Files on a disk or in a bucket, with atomic writes."""

import contextlib
import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spot_jax.errors import SpotError, StorageError
from spot_jax.runtime.buckets import BUCKET_SCHEME, BucketPath

type Location = Path | BucketPath


def is_bucket(path: str | Location) -> bool:
    return str(path).startswith(BUCKET_SCHEME)


def parse_location(name: str | Location) -> Location:
    """Parse a user's file or directory name into a local path or a bucket path."""
    if not is_bucket(name):
        if "://" in str(name) or str(name).startswith("gs:/"):  # pathlib collapses "//".
            raise SpotError(f"{name} is neither a local path nor a gs:// one.")
        return Path(os.path.expanduser(str(name)))
    if not find_spec("gcsfs"):
        raise SpotError(f"{name} is in a bucket, which needs: pip install 'spot_jax[buckets]'")
    if not (key := str(name).removeprefix(BUCKET_SCHEME).strip("/")):
        raise SpotError(f"{name} has no bucket name. Use gs://BUCKET/PATH.")
    return BucketPath(posixpath.normpath(key))


def exists(path: Location) -> bool:
    """Unlike `Path.exists`, raises an I/O error instead of reporting the path as missing."""
    if isinstance(path, BucketPath):
        return path.exists()
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def list_names(directory: Location) -> list[str]:
    """The sorted entry names of `directory`; empty if it does not exist."""
    try:
        return sorted(path.name for path in directory.iterdir())
    except FileNotFoundError:
        return []


def remove(path: Location) -> None:
    """Remove a file, or a directory recursively, if it exists."""
    if isinstance(path, BucketPath):
        for key in path.call_gcsfs("find", path.key):
            BucketPath(key).unlink(missing_ok=True)
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def move(source: Location, target: Location) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    else:
        copy(source, target)
        remove(source)


def write_bytes(path: Location, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    if isinstance(path, BucketPath):
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def read_json(path: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise SpotError(f"{path} is damaged: {error}") from error


def read_optional_json[Value](
    path: Location, parse: Callable[[dict[str, Any]], Value], consequence: str
) -> Value | None:
    """`parse` of a file's content, or None if it is missing or corrupt. I/O errors are raised.

    Args:
      parse: raises `AttributeError`, `KeyError`, `TypeError` or `ValueError` on invalid content.
      consequence: the clause that ends the warning about a corrupt file.
    """
    try:
        return parse(read_json(path))
    except FileNotFoundError:
        pass
    except StorageError:
        raise
    except SpotError, AttributeError, KeyError, TypeError, ValueError:
        from spot_jax.core.progress import log_warnings  # `spot report` does not need its tqdm.

        log_warnings([f"{path} is damaged, so {consequence}"])
    return None


def write_json(path: Location, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    write_bytes(path, text.encode())


@contextlib.contextmanager
def stage_directory(directory: Location) -> Iterator[Path]:
    """Yields `directory` if it is local, or else a temporary one that is uploaded on exit."""
    if isinstance(directory, Path):
        directory.mkdir(parents=True, exist_ok=True)
        yield directory
        return
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        copy(Path(local), directory)


def copy(source: Location, target: Location) -> None:
    """Copy a file, or a directory recursively."""
    if source.is_dir():
        for name in list_names(source):
            copy(source / name, target / name)
    elif isinstance(source, BucketPath) and isinstance(target, Path):  # Data may be large.
        source.call_gcsfs("get_file", source.key, str(target))
    else:
        write_bytes(target, source.read_bytes())
