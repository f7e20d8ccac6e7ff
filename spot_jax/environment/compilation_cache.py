"""Maintenance of JAX's persistent compilation cache, before JAX is imported.

JAX writes entries in place and never overwrites one, so a truncated entry would cause a warning and
a recompilation in every run. Its own size limit scans the whole cache, under a lock, on each write.
"""

import contextlib
import os
import re
import time
import zlib
from pathlib import Path

MAX_CACHE_BYTES = 2**30
_ENTRY_PATTERN = re.compile(r".+-[0-9a-f]{64}-cache")
_MARKER_NAME = ".verified"  # Entries last changed before its modification time are complete.
_FLUSH_SECONDS = 60.0  # A more recent write can still be lost in a power failure.
_ZLIB_HEADER = b"\x78"

START_TIME = time.time()  # A command imports this module before any code that it traces.

_program_directory: Path | None = None


def get_program_directory() -> Path | None:
    """The directory of `core/program_cache.py`, or None if that cache is disabled."""
    return _program_directory


def set_program_directory(directory: Path | None) -> None:
    global _program_directory
    _program_directory = directory


def prune_cache(directory: Path, max_bytes: int | None) -> None:
    """Delete truncated entries, and the least recently used ones beyond `max_bytes`, if given."""
    marker, verified_until = directory / _MARKER_NAME, time.time() - _FLUSH_SECONDS
    previously_verified_until = marker.stat().st_mtime if marker.exists() else 0.0
    entries: list[tuple[float, int, Path]] = []
    for path in directory.iterdir():
        if not _ENTRY_PATTERN.fullmatch(path.name):
            continue
        with contextlib.suppress(FileNotFoundError):  # Another process may be pruning too.
            status = path.stat()
            if status.st_ctime >= previously_verified_until and _is_truncated(path.read_bytes()):
                path.unlink()
            else:
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if max_bytes is not None and total_bytes > max_bytes:
            path.unlink(missing_ok=True)
    marker.touch()
    os.utime(marker, (verified_until, verified_until))


def _is_truncated(content: bytes) -> bool:
    """JAX compresses an entry with Zstandard, or with zlib on a Python that was built without."""
    if content.startswith(_ZLIB_HEADER):
        try:
            zlib.decompress(content)
        except zlib.error:
            return True
        return False
    try:
        from compression import zstd
    except ImportError:
        return not content
    try:
        return zstd.get_frame_size(content) != len(content)
    except zstd.ZstdError:
        return True
