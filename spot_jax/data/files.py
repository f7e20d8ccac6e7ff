"""Resolution of the file names in the `data.*` settings, and handling of missing files."""

import glob
import os
import re
from pathlib import Path

from ml_collections import FrozenConfigDict

from spot_jax.data.benchmarks.download import download_archive
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import MissingFilesError, SpotError

_XU_ORIGIN = (
    "Xu, Hospedales and Gong publish it in https://github.com/alex-xun-xu/alex-xun-xu.github.io"
)
_ORIGIN_BY_FILENAME = {
    "split.mat": _XU_ORIGIN,
    "label.mat": _XU_ORIGIN,
    "zsl.txt": "TruZe's authors publish it in https://github.com/kini5gowda/TruZe",
}


class FileResolver:
    """Resolves file names, which are absolute or relative to the data set's directory."""

    def __init__(self, data: FrozenConfigDict, may_download: bool) -> None:
        self._data, self._may_download = data, may_download
        self.directory = Path(os.path.expanduser(data.get("dir", ""))).absolute()

    def resolve_path(self, name: str | Path) -> Path:
        return self.directory / os.path.expanduser(name)

    def expand_pattern(self, pattern: str) -> dict[str, str]:
        """Returns the names that match `pattern`, keyed by the path components that match a `*`.

        They are in natural order: split_2 comes before split_10.
        """
        pattern = os.path.expanduser(pattern)
        escaped = "*".join(map(glob.escape, pattern.split("*")))
        names = glob.glob(escaped, root_dir=self.directory)  # noqa: PTH207 (it may be absolute)
        wildcard_indices = [n for n, part in enumerate(Path(pattern).parts) if "*" in part]
        return {
            "-".join(Path(name).parts[n] for n in wildcard_indices).replace(".", "_"): name
            for name in sorted(names, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), x))
        }

    def require_file(self, name: str | Path, key: str) -> Path:
        """Returns the path for the setting `key`. The file must exist: it is never downloaded."""
        path = self.resolve_path(name)
        if not split_reference(path)[0].is_file():
            origin = _ORIGIN_BY_FILENAME.get(path.name.lower())
            raise SpotError(
                f"There is no file {path}, which {key} needs." + (f" {origin}" if origin else "")
            )
        return path

    def ensure_available(self, *names: str) -> None:
        """Downloads any missing files if allowed, or raises an error on how to obtain them."""
        data = self._data
        if not (missing := self._describe_missing(names)):
            return
        message = (
            f"Missing data files:\n{missing}\nSet SPOT_DATA_DIR to the directory that contains "
            f"{data.folder}/, or set data.dir, data.features and data.splits."
        )
        if not data.archive_folder:
            remedy = (
                f"Download them manually from {data.url} and unzip them."
                if data.url
                else "No public copy is known, so store your own features in this layout."
            )
            raise SpotError(f"{message}\n{remedy}")
        if not self._may_download:
            raise MissingFilesError(message)
        download_archive(data.url, data.archive_folder, self.directory)
        if missing := self._describe_missing(names):
            raise SpotError(
                f"The directory {data.archive_folder} of {data.url} does not have:\n{missing}"
            )

    def _describe_missing(self, names: tuple[str, ...]) -> str:
        paths = [
            self.resolve_path(name)
            for name in names
            if not (self.expand_pattern(name) if "*" in name else self.resolve_path(name).is_file())
        ]
        return "\n".join(f"  {path.name}, looked for in {path.parent}" for path in paths)
