"""One stage's Orbax checkpoints: `step-N` while it runs, and only `result` once it is done."""

import contextlib
import hashlib
import io
import re
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from spot_jax.core.types import Params
from spot_jax.errors import SpotError, StorageError
from spot_jax.runtime import storage
from spot_jax.runtime.storage import Location

RESULT = "result"
_DIGEST_FILE = "sha256.txt"
_PLACEHOLDER_KEY = "_filler"  # Orbax rejects a tree without arrays.
_ARCHIVE_SUFFIX = ".zip"
_COMMIT_MARKER = "commit_success.txt"  # Orbax's marker of a complete directory in a bucket.


class CorruptCheckpointError(SpotError):
    """A checkpoint has a digest mismatch, a missing file or an invalid archive."""


class Checkpoints:
    """Arrays are saved from host memory, so that they can be restored on any devices.

    One host writes a stage, and any may read it. A checkpoint is valid only once complete, and
    older ones are removed only after that, so a process may be killed at any moment. In a bucket,
    Orbax's directory is one zip file, which takes one request.
    """

    def __init__(self, directory: Location) -> None:
        self.directory = directory.absolute() if isinstance(directory, Path) else directory

    def find_latest(self, read_only: bool = False) -> str | None:
        """The name of the result, or else of the last step that was saved.

        Unless `read_only`, it removes the checkpoints that a killed run left beside the result.
        """
        names = storage.list_names(self.directory)
        complete_names = {
            name.removesuffix(_ARCHIVE_SUFFIX) for name in names if self._is_complete(name)
        }
        if RESULT not in complete_names:
            return max(complete_names, key=parse_step, default=None)
        if not read_only:
            self._remove_all_except(RESULT, names)
        return RESULT

    def read(self, name: str = RESULT) -> Params:
        """The tree that was written under `name`.

        Raises:
          CorruptCheckpointError: if the stored files differ from those that were written.
          StorageError: if reading fails for another reason.
        """
        path = self.directory / name
        try:
            with _fetch_checkpoint(path) as local, _open_checkpointer() as reader:
                has_digest = storage.exists(local / _DIGEST_FILE)  # Formats 1 and 2 have none.
                try:
                    if has_digest and (local / _DIGEST_FILE).read_bytes() != _compute_digest(local):
                        raise CorruptCheckpointError(f"{path} does not match its digest")
                    stored = reader.restore(local)
                except FileNotFoundError as error:
                    if has_digest:  # A missing file would have caused a digest mismatch.
                        raise
                    raise CorruptCheckpointError(f"{path} lacks a file ({error})") from error
                return jax.tree.map(
                    _from_stored, {k: x for k, x in stored.items() if k != _PLACEHOLDER_KEY}
                )
        except SpotError, MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore have no common error type.
            raise StorageError(
                f"Could not read the checkpoint {path} ({type(error).__name__}: {error}). It is "
                "kept: fix the cause and run the same command again, or delete it to recompute "
                "the stage."
            ) from error

    def write(self, tree: Params, name: str = RESULT) -> None:
        path, tree = self.directory / name, jax.tree.map(np.asarray, tree)
        try:
            with _upload_on_exit(path) as local, _open_checkpointer() as writer:
                writer.save(local, jax.tree.map(_to_stored, tree) | {_PLACEHOLDER_KEY: np.zeros(1)})
                (local / _DIGEST_FILE).write_bytes(_compute_digest(local))
        except (OSError, ValueError) as error:
            raise StorageError(
                f"Could not write {path} ({error}). Earlier checkpoints are kept."
            ) from error
        self._remove_all_except(name, storage.list_names(self.directory))

    def read_state(self, name: str, initial: Any) -> Any:
        """A loop's state, with the structure, shapes and dtypes of `initial`."""
        tree = self.read(name)
        try:
            stored = serialization.from_state_dict(initial, tree["state"])
            return jax.tree.map(lambda x, y: y.astype(x.dtype).reshape(x.shape), initial, stored)
        except (KeyError, ValueError) as error:
            raise SpotError(
                f"The checkpoint {self.directory / name} does not match the structure of the "
                f"training state ({error}). Restore the code that wrote it, or delete it to "
                "restart the stage."
            ) from error

    def write_state(self, state: Any, step: int) -> None:
        self.write({"state": serialization.to_state_dict(state)}, f"step-{step}")

    def move(self, name: str, target_directory: Location) -> None:
        for filename in (name, f"{name}{_ARCHIVE_SUFFIX}"):
            if storage.exists(self.directory / filename):
                storage.move(self.directory / filename, target_directory / filename)

    def _is_complete(self, name: str) -> bool:
        if not re.fullmatch(rf"({RESULT}|step-\d+)({_ARCHIVE_SUFFIX})?", name):
            return False
        is_atomic = isinstance(self.directory, Path) or name.endswith(_ARCHIVE_SUFFIX)
        return is_atomic or (self.directory / name / _COMMIT_MARKER).exists()

    def _remove_all_except(self, name: str, names: list[str]) -> None:
        retained_name = f"{name}{_ARCHIVE_SUFFIX}" if f"{name}{_ARCHIVE_SUFFIX}" in names else name
        for other in names:
            if other != retained_name:
                storage.remove(self.directory / other)


def _open_checkpointer() -> Any:
    """Orbax is slow to import, and neither a finished run nor one in memory needs it."""
    from spot_jax.runtime.checkpointer import create_checkpointer

    return create_checkpointer()


def parse_step(name: str) -> int:
    return int(name.removeprefix("step-"))


def _compute_digest(directory: Path) -> bytes:
    """Hashes the raw files, so that corruption is detected before parsing."""
    digest = hashlib.sha256()
    for path in sorted(_list_files(directory)):
        if not path.name.startswith(".") and path.name != _DIGEST_FILE:
            digest.update(path.relative_to(directory).as_posix().encode())
            digest.update(path.read_bytes())
    return digest.hexdigest().encode()


def _list_files(directory: Path) -> Iterator[Path]:
    """Raises I/O errors. `rglob` and `is_file` suppress them, which would change the digest."""
    for path in directory.iterdir():
        yield from _list_files(path) if stat.S_ISDIR(path.stat().st_mode) else [path]


def _to_stored(leaf: np.ndarray) -> np.ndarray | str:
    """Orbax rejects an empty array, so it is stored as a string of its dtype and shape."""
    return leaf if leaf.size else " ".join(map(str, (leaf.dtype, *leaf.shape)))


def _from_stored(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, str):
        return np.asarray(leaf)
    dtype, *shape = leaf.split()
    return np.zeros(tuple(map(int, shape)), dtype)


@contextlib.contextmanager
def _upload_on_exit(path: Location) -> Iterator[Path]:
    """Yields a temporary local directory, which becomes `path` if the block succeeds."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.remove(temporary_path := path.with_name(f"{path.name}.tmp"))
        yield temporary_path
        temporary_path.rename(path)
        return
    with tempfile.TemporaryDirectory() as directory:
        yield (local := Path(directory, path.name))
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for file in local.rglob("*"):
                archive.write(file, file.relative_to(local))
        storage.write_bytes(path.with_name(f"{path.name}{_ARCHIVE_SUFFIX}"), buffer.getvalue())


@contextlib.contextmanager
def _fetch_checkpoint(path: Location) -> Iterator[Path]:
    if isinstance(path, Path) and storage.exists(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        local = Path(directory, path.name)
        archive_path = path.with_name(f"{path.name}{_ARCHIVE_SUFFIX}")
        try:
            content = archive_path.read_bytes()
        except FileNotFoundError as error:  # A workdir that was copied from a disk, or of format 2.
            if not storage.exists(path):
                raise CorruptCheckpointError(f"{path} is missing") from error
            storage.copy(path, local)
        else:
            _validate_archive(archive_path, content)
            zipfile.ZipFile(io.BytesIO(content)).extractall(local)
        yield local


def _validate_archive(path: Location, content: bytes) -> None:
    """Parses in memory, so that no I/O error can be mistaken for corruption."""
    try:
        if member := zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise zipfile.BadZipFile(f"{member} fails its CRC check")
    except MemoryError:
        raise
    except Exception as error:  # Corrupt headers raise many types besides BadZipFile.
        raise CorruptCheckpointError(f"{path} is not a valid archive ({error})") from error
