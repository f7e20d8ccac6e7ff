"""Locates the bundled configs. Imports no library, so that `--help` can list them quickly."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


def find_bundled_configs() -> dict[str, Path]:
    """The files by name. A wheel has them inside the package, and a checkout beside it."""
    directory = _PACKAGE_DIRECTORY / "configs"
    if not directory.is_dir():
        directory = _PACKAGE_DIRECTORY.parent / "configs"
    return {file.stem: file for file in sorted(directory.glob("*.py"))}
