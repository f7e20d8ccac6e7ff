"""Finds finished runs in directory trees, and reads and validates their `results.json`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from spot_jax.errors import SpotError
from spot_jax.report.statistics import ACCURACIES
from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location

_MAX_DEPTH = 4
_SCORES_SCHEMA = {"*": {"*": float}}
# What a comparison reads. "*" matches every key, and a trailing "?" marks an optional key.
_SPLIT_SCHEMA: dict[str, Any] = dict.fromkeys(
    ("arms?", "validation?", "count_search?", "errors?"), _SCORES_SCHEMA
) | {
    "differences?": {"*": {"error?": {"*": float}, "df?": {"*": float}}},
    "chance?": float,
    "validation_chance?": float,
    "baselines?": {
        "*": {f"{key}?": float for key in (*ACCURACIES, "accuracy")}
        | {"validation?": {"*": float}, "differences?": {"*": {"*": float}}}
    },
    "protocol?": str,
    "selector?": {"used": str},
}
_RESULTS_SCHEMA = _SPLIT_SCHEMA | {
    "config": {"name": str, "seed": int, "generator": {"name": str}},
    "generator?": {"name?": str},
    "data": {"files": [{"name": str, "sha256": str}]},
    "notes?": [str],
    "warnings?": [str],
    "splits?": {"*": _SPLIT_SCHEMA},
}


def read_runs(paths: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Reads the results in `paths`, which are files or directory trees, keyed by unique labels."""
    files: dict[str, Location] = {}
    for argument in paths:
        root = storage.parse_location(argument)
        if not root.exists():
            raise SpotError(f"There is no file or directory {root}.")
        results_files = list(_find_results_files(root, _MAX_DEPTH)) if root.is_dir() else [root]
        if not results_files:
            raise SpotError(f"{root} holds no {layout.RESULTS}, so no run there has finished.")
        files |= {str(file.resolve()): file for file in results_files}
    posix_paths = [PurePosixPath(path.replace("\\", "/")) for path in files]
    parts = [(p.parent if p.name == layout.RESULTS else p).parts for p in posix_paths]
    prefix_length = 0
    while all(
        len(path_parts) > prefix_length + 1 and path_parts[prefix_length] == parts[0][prefix_length]
        for path_parts in parts
    ):
        prefix_length += 1
    return {
        str(PurePosixPath(*path_parts[prefix_length:])): _read_results(file)
        for path_parts, file in zip(parts, files.values(), strict=True)
    }


def _find_results_files(directory: Location, depth: int) -> Iterator[Location]:
    """Does not descend into a finished run's subdirectories, such as its splits."""
    names = storage.list_names(directory)
    if layout.RESULTS in names:
        yield directory / layout.RESULTS
    elif depth:
        for name in names:
            if (
                name != layout.CHECKPOINTS
                and not name.startswith(".")
                and (directory / name).is_dir()
            ):
                yield from _find_results_files(directory / name, depth - 1)


def _read_results(file: Location) -> dict[str, Any]:
    results = storage.read_json(file)
    if results.get("format", layout.FORMAT) != layout.FORMAT:
        raise SpotError(
            f"{file} has format {results['format']!r}, but this release reads format "
            f"{layout.FORMAT}."
        )
    if invalid_key := next(_find_invalid_keys(results, _RESULTS_SCHEMA, ""), None):
        raise SpotError(f"{file} is not the results of a run: '{invalid_key}' is missing or wrong.")
    return results


def _find_invalid_keys(value: Any, schema: Any, key: str) -> Iterator[str]:
    """The dotted keys at which `value` does not match `schema`."""
    if isinstance(schema, list) and isinstance(value, list):
        for entry in value:
            yield from _find_invalid_keys(entry, schema[0], key)
    elif isinstance(schema, dict) and isinstance(value, dict):
        for pattern, child_schema in schema.items():
            for name in value if pattern == "*" else [pattern.rstrip("?")]:
                if value.get(name) is not None or pattern[-1] not in "*?":
                    yield from _find_invalid_keys(
                        value.get(name), child_schema, f"{key}.{name}".lstrip(".")
                    )
    elif schema is float:
        if not (isinstance(value, int | float) and math.isfinite(value)):
            yield key
    elif type(value) is not schema:
        yield key
