"""Copies data from a bucket to a temporary directory, since the readers need local files."""

import glob
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ml_collections import FrozenConfigDict

from spot_jax.core.progress import log
from spot_jax.data.benchmarks.xu import LABEL_FILENAME
from spot_jax.data.side_tables import SOURCES
from spot_jax.data.sources import Splits, load_splits
from spot_jax.errors import SpotError
from spot_jax.runtime import hosts, storage
from spot_jax.runtime.buckets import BUCKET_SCHEME
from spot_jax.runtime.storage import Location

_FILE_KEYS = (
    "features",
    "splits",
    "classes",
    "test",
    "labels",
    "test_labels",
    "descriptions",
    "groups",
    "class_names",
    *SOURCES,
)
_SPLITS_FILE = "att_splits.mat"
# The file patterns that the readers match in data.dir when a key is unset.
_DEFAULT_PATTERNS = {
    "features": ("features.*",),
    "classes": ("classes.*", _SPLITS_FILE, f"split_1/{_SPLITS_FILE}"),
    **{key: (f"{key}.*",) for key in ("test", *SOURCES)},
}


def load_splits_from_anywhere(data: FrozenConfigDict, may_download: bool = False) -> Splits:
    """`load_splits`, where `data.dir` and the keys that name files may be `gs://` paths."""
    settings = data.to_dict()
    remote_keys = [
        key for key in ("dir", *_FILE_KEYS) if storage.is_bucket(settings.get(key) or "")
    ]
    if not remote_keys:
        return load_splits(data, may_download)
    with tempfile.TemporaryDirectory() as mirror:

        def to_local_path(text: str) -> str:
            return f"{mirror}/{text.removeprefix(BUCKET_SCHEME)}"

        def restore_bucket_paths(text: str) -> str:
            return text.replace(f"{mirror}/", BUCKET_SCHEME)

        for path in dict.fromkeys(_list_required_files(settings)):
            log.info("data: copying %s", path)
            storage.copy(path, Path(to_local_path(str(path))))
        staged = FrozenConfigDict(
            settings | {key: to_local_path(settings[key]) for key in remote_keys}
        )
        try:
            splits = load_splits(staged, may_download)
        except SpotError as error:
            error.args = (restore_bucket_paths(str(error)),)
            raise
        finally:
            if may_download and "dir" in remote_keys and hosts.is_primary_host():
                _upload_downloads(Path(staged.dir), storage.parse_location(data.dir))
    restored_splits = [
        replace(split, reference=split.reference and restore_bucket_paths(split.reference))
        for split in splits.named_splits
    ]
    return Splits(restored_splits, [restore_bucket_paths(note) for note in splits.notes])


def _upload_downloads(mirror: Path, directory: Location) -> None:
    for name in sorted(set(storage.list_names(mirror)) - set(storage.list_names(directory))):
        log.info("data: storing %s", directory / name)
        storage.copy(mirror / name, directory / name)


def _list_required_files(settings: dict[str, Any]) -> Iterator[Location]:
    """The files in buckets that the readers may open. A directory's other files can be large."""
    names = [LABEL_FILENAME]
    for key in _FILE_KEYS:
        names += [settings[key]] if settings.get(key) else _DEFAULT_PATTERNS.get(key, ())
    directory = settings.get("dir") or ""
    for name in names:
        is_absolute = storage.is_bucket(name) or name.startswith(("/", "~"))
        full_path = name if is_absolute else f"{directory}/{name}"
        if not storage.is_bucket(full_path):
            continue
        # ":NAME" selects a split or a variable. A split's classes are in the same directory.
        for path in _list_matching_files(
            storage.parse_location(re.sub(r":[^:/]+$", "", full_path))
        ):
            files = (
                [path / _SPLITS_FILE] if path.is_dir() else [path, path.with_name(LABEL_FILENAME)]
            )
            yield from (file for file in files if file.exists())


def _list_matching_files(pattern: Location) -> list[Location]:
    if "*" not in str(pattern):
        return [pattern]
    name = "*".join(map(glob.escape, pattern.name.split("*")))
    return [
        directory / entry_name
        for directory in _list_matching_files(pattern.parent)
        if directory.is_dir()
        for entry_name in storage.list_names(directory)
        if fnmatchcase(entry_name, name)
    ]
