"""Migration of workdirs of earlier formats, whose settings, defaults and stages differ."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from spot_jax.config import base_config, benchmark_config, load_config, resolve
from spot_jax.config.generators import SHARED_FAKES
from spot_jax.config.resolution import flatten
from spot_jax.errors import SpotError
from spot_jax.runtime import layout, storage
from spot_jax.runtime.checkpoints import RESULT, Checkpoints
from spot_jax.runtime.storage import Location

_GENERATORS, _SIDE = "generator", "side"
_MEMBER_PREFIX = re.compile(r"members\.\d+\.(?!name$|(zsl_)?candidates$)")  # Set for all members.
_IMMUTABLE_KEYS = ("name", "recipe", "seed", "precision")


def add_former_defaults(config: ConfigDict, stored: dict[str, Any]) -> tuple[ConfigDict, list[str]]:
    """`config` with the stored value for each key that has its default, and the changed keys."""
    config, changed_keys = copy.deepcopy(config), list[str]()
    if any(config.get(key) != stored.get(key) for key in ("name", "recipe")):
        return config, changed_keys
    defaults = [
        dict(flatten(candidate.to_dict()))
        for candidate in _get_former_defaults(config.name, config.recipe)
    ]
    current = dict(flatten(resolve(config).to_dict()))
    # Names first, since they determine the other keys of their groups.
    for key, value in sorted(flatten(stored), key=lambda item: not item[0].endswith(".name")):
        unresolved, config_key = dict(flatten(config.to_dict())), _MEMBER_PREFIX.sub("", key)
        if key in _IMMUTABLE_KEYS or config_key not in unresolved or current.get(key) == value:
            continue
        if any(unresolved[config_key] == default.get(config_key) for default in defaults):
            with config.ignore_type():
                config.update_from_flattened_dict({config_key: value})
            current = dict(flatten(resolve(config).to_dict()))
            changed_keys.append(key)
    if config.generator.get(SHARED_FAKES) is None:  # No earlier release shared them.
        config.generator[SHARED_FAKES] = False
    return config, changed_keys


def archive_stages(workdir: Location, archive_directory: Location, version: int) -> list[str]:
    """Move all stages but the finished generators, and return their names. Safe to retry.

    Those of format 3 are still valid in a run without side information.
    """
    checkpoints = workdir / layout.CHECKPOINTS
    if not (stages := storage.list_names(checkpoints)):
        return []
    if version >= 3 and _SIDE not in stages:
        return []
    generators = [f"{_GENERATORS}/{name}" for name in storage.list_names(checkpoints / _GENERATORS)]
    finished_generators = [
        name for name in generators if Checkpoints(checkpoints / name).find_latest() == RESULT
    ]
    stages = [
        name for name in stages + generators if name not in (_GENERATORS, *finished_generators)
    ]
    for stage in stages:
        storage.move(checkpoints / stage, archive_directory / stage)
    prefixes = tuple(f"{name.replace('/', '.')}." for name in finished_generators)
    histories = [
        n for n in storage.list_names(workdir / layout.HISTORY) if not n.startswith(prefixes)
    ]
    for name in (layout.MODEL, *(f"{layout.HISTORY}/{name}" for name in histories)):
        if storage.exists(workdir / name):
            storage.move(workdir / name, archive_directory / name)
    return stages


def _get_former_defaults(name: str, recipe: str) -> Iterator[ConfigDict]:
    """The configs that a command or a user's config file may have started from."""
    yield base_config(name, recipe)
    yield benchmark_config(name, name, recipe)
    if name.isalnum():  # A bundled config's name, and never a file's.
        with contextlib.suppress(SpotError):
            yield load_config(f"{name}:{recipe}")
