"""The types that inputs and encoders share, and the lookup of a model's files."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from spot_jax.data.hashes import describe_file
from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.errors import SpotError

COMMIT_PATTERN = re.compile("[0-9a-f]{40}")  # A revision's directory name in the hub's cache.


@dataclass(frozen=True)
class Sample:
    """One image, clip or text.

    Attributes:
      content: a path, a text, an image or its bytes, or the bytes of each frame of a clip.
      row: the 1-based position in its source, for error messages.
    """

    id: str
    content: Any
    row: int
    label: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Encoder:
    """A loaded model.

    Attributes:
      prepare: maps a sample's content to the model's input. Runs in worker threads, and raises if
        the content cannot be read.
      embed: maps a list of N prepared inputs to vectors [N, d].
      batch_size: the number of samples per call of `embed`.
    """

    record: EncoderRecord
    prepare: Callable[[Any], Any]
    embed: Callable[[list[Any]], np.ndarray]
    batch_size: int

    def encode_contents(self, contents: Iterable[Any]) -> np.ndarray:
        """Vectors [N, d], in one call of `embed` and without worker threads."""
        return self.embed(list(map(self.prepare, contents)))


def import_optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SpotError(
            f"This needs {error.name}. Install spot_jax with the extra: 'spot_jax[{extra}]'."
        ) from error


@dataclass(frozen=True)
class ModelSource:
    """The location of a model's files: a local directory, or else a Hugging Face hub name."""

    name: str
    extra: str
    may_download: bool
    revision: str | None = None

    @property
    def directory(self) -> Path | None:
        path = Path(os.path.expanduser(self.name))
        return path.resolve() if path.is_dir() else None

    def file(self, *names: str) -> Path:
        """The local path of the first of `names` that exists. Raises if none does."""
        for name in names:
            if path := self.find_file(name):
                return path
        raise SpotError(f"The model {self.directory or self.name} has no {' or '.join(names)}.")

    def find_file(self, name: str) -> Path | None:
        """A file's local path, or None if the model is known not to have it.

        Raises:
          SpotError: if the download fails, or if only a download could tell whether it exists.
        """
        if directory := self.directory:
            return directory / name if (directory / name).is_file() else None
        hub = import_optional("huggingface_hub", self.extra)
        try:
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
            if cached is None and not self.may_download:  # The record's hashes detect a change.
                cached = hub.try_to_load_from_cache(self.name, name)
        except ValueError:  # `name` is not a valid hub name.
            raise SpotError(f"The model {self.name} is no directory or hub name.") from None
        if cached is not None:  # A path, or the marker of a cached HTTP 404.
            return Path(cached) if isinstance(cached, str) else None
        if not self.may_download:
            raise SpotError(
                f"The model {self.name} is no directory, and its {name} has not been downloaded. "
                "Add --download to fetch it from the Hugging Face hub, or give a directory."
            )
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except import_optional("huggingface_hub.errors", self.extra).RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The client raises its HTTP library's types too.
            raise SpotError(
                f"Could not fetch {name} of {self.name}: {error.__cause__ or error}\n"
                "Try again, or give a directory with the model's files."
            ) from error

    def pin_revision(self, name: str) -> ModelSource:
        """This model at the commit of its file `name`, so that all files come from one commit."""
        return replace(self, revision=self.revision or self._get_commit(self.file(name)))

    def _get_commit(self, path: Path) -> str | None:
        return (
            None
            if self.directory
            else next(filter(COMMIT_PATTERN.fullmatch, reversed(path.parts)), None)
        )

    def build_record(
        self, kind: str, weights: Path, preprocessing: dict[str, Any]
    ) -> EncoderRecord:
        commit = self._get_commit(weights)
        return {
            "kind": kind,
            "model": str(self.directory or self.name),
            "weights": _hash_weights(weights, weights.stat().st_mtime_ns),
            "preprocessing": preprocessing,
        } | ({"revision": commit} if commit else {})


@functools.cache
def _hash_weights(path: Path, _modification_time: int) -> str:
    """Cached, since a model's image and text towers share one large file."""
    return str(describe_file(path)["sha256"])
