"""Download of a benchmark's public archive, which happens only with `--download`."""

import hashlib
import math
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from contextlib import closing
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock

from spot_jax.core.progress import Progress, log
from spot_jax.environment import get_cache_directory
from spot_jax.errors import SpotError

_TIMEOUT_SECONDS = 60
_MEGABYTE = 1_000_000


def download_archive(url: str, archive_directory: str, destination: Path) -> None:
    """Extracts the files in `archive_directory` of the zip archive at `url` into `destination`.

    Each file appears atomically, and only after all of them have been extracted and have passed
    their checksums. Existing files are not overwritten. The archive is cached, because several
    data sets share it.
    """
    destination.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    archive_path = get_cache_directory() / "archives" / f"{digest}.zip"
    try:
        archive_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(archive_path.with_suffix(".lock")):
            if not archive_path.exists():
                _store_archive(url, archive_path)
            # Inside `destination`, so that the last step is a rename within one file system.
            with tempfile.TemporaryDirectory(dir=destination, prefix=".unpacking-") as staging:
                try:
                    _extract_directory(
                        archive_path, PurePosixPath(archive_directory), Path(staging)
                    )
                except zipfile.BadZipFile, zlib.error, EOFError:
                    archive_path.unlink()  # The next attempt downloads it again.
                    raise
                for path in Path(staging).iterdir():
                    if not (destination / path.name).exists():
                        path.replace(destination / path.name)
    except (OSError, EOFError, ValueError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise SpotError(
            f"Could not download {url}: {error}. Try again, or put the files of its directory "
            f"{archive_directory} into {destination}. Archives are cached in "
            f"{archive_path.parent}; XDG_CACHE_HOME sets another location."
        ) from error
    log.info("data: %s is cached for other data sets, and can be deleted", archive_path)


def _store_archive(url: str, archive_path: Path) -> None:
    partial_path = archive_path.with_suffix(".partial")
    try:
        with partial_path.open("wb") as archive:
            _stream_response(url, archive)
        partial_path.replace(archive_path)
    finally:
        partial_path.unlink(missing_ok=True)


def _stream_response(url: str, archive: IO[bytes]) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        size = response.length
        with closing(Progress(url, 0, size and math.ceil(size / _MEGABYTE), "MB")) as progress:
            while block := response.read(_MEGABYTE):
                archive.write(block)
                progress.update(math.ceil(archive.tell() / _MEGABYTE))
    if size is not None and archive.tell() < size:
        raise ConnectionError(f"the connection was closed after {archive.tell()} of {size} bytes")


def _extract_directory(archive_path: Path, directory: PurePosixPath, staging: Path) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        for member in archive.infolist():
            path = PurePosixPath(member.filename)
            if path.parent == directory and not member.is_dir():
                with archive.open(member) as source, (staging / path.name).open("wb") as target:
                    shutil.copyfileobj(source, target)
