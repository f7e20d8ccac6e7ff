"""Resolution of `generator.name` to the settings of a built-in generator, plug-in or mixture."""

import math

from spot_jax.config.defaults import GENERATOR_SETTINGS
from spot_jax.config.generators import SHARED_FAKES
from spot_jax.config.plugins import (
    collect_plain_defaults,
    find_default_fields,
    get_base_modules,
    get_field_defaults,
    is_plugin,
    load_plugin,
)
from spot_jax.config.ranges import Settings
from spot_jax.errors import SpotError, build_unknown_name_error

_MAX_MEMBERS, _MIN_POOL_SIZE = 16, 8
_POOL_SIZE_KEYS = ("candidates", "zsl_candidates")


def resolve_generator(settings: Settings, recipe: str, dataset_name: str) -> Settings:
    """Return the named generator's defaults, overridden by the values in `settings` that are set.

    A mixture has its name, its pool sizes, and "members": each member's settings by 1-based index.
    """
    overrides = {key: value for key, value in settings.items() if value is not None}
    member_settings = [
        _resolve_member(name, overrides, recipe, dataset_name) for name in _parse_names(overrides)
    ]
    if len(member_settings) == 1:
        return member_settings[0]
    pool_sizes = {
        "candidates": max(member["candidates"] for member in member_settings),
        "zsl_candidates": None,
    }
    if any(member.get("zsl_candidates") for member in member_settings):
        pool_sizes["zsl_candidates"] = max(
            member.get("zsl_candidates") or member["candidates"] for member in member_settings
        )
    member_pool_size = math.ceil(
        max(size or 0 for size in pool_sizes.values()) / len(member_settings)
    )
    return {
        "name": "+".join(member["name"] for member in member_settings),
        **pool_sizes,
        "members": {
            str(index): member | {"candidates": member_pool_size, "zsl_candidates": None}
            for index, member in enumerate(member_settings, 1)
        },
    }


def apply_pool_limit(settings: Settings, limit: int | None, num_classes: int) -> Settings:
    """Halve `candidates` until `candidates * num_classes <= limit`, down to `_MIN_POOL_SIZE`."""
    pool_size = settings["candidates"]
    while limit and pool_size * num_classes > limit and pool_size // 2 >= _MIN_POOL_SIZE:
        pool_size //= 2
    if pool_size == settings["candidates"]:
        return settings
    member_pool_sizes = {
        "candidates": math.ceil(pool_size / len(get_members(settings))),
        "zsl_candidates": None,
    }
    resized_members = {
        index: member | member_pool_sizes for index, member in settings.get("members", {}).items()
    }
    return (
        settings
        | member_pool_sizes
        | {"candidates": pool_size}
        | ({"members": resized_members} if resized_members else {})
    )


def get_members(settings: Settings) -> list[Settings]:
    """The settings of each member of a mixture, in order, or [settings] for a single generator."""
    by_index = settings.get("members") or {"1": settings}
    return [by_index[index] for index in sorted(by_index, key=int)]


def collect_plugin_fields(settings: Settings) -> Settings:
    """The fields with defaults of the plug-in classes in `settings["name"]`."""
    names = filter(is_plugin, _parse_names(settings))
    return collect_plain_defaults(load_plugin(name)[0] for name in names)


def _parse_names(settings: Settings) -> list[str]:
    names = [name.strip() for name in (settings.get("name") or "").split("+")]
    if len(names) > _MAX_MEMBERS:
        raise SpotError(f"generator.name may join {_MAX_MEMBERS} generators, not {len(names)}.")
    return [name if is_plugin(name) else name.lower() for name in names]


def _resolve_member(name: str, overrides: Settings, recipe: str, dataset_name: str) -> Settings:
    if is_plugin(name):
        defaults = _get_plugin_settings(name, recipe, dataset_name)
    elif name in GENERATOR_SETTINGS:
        defaults = _get_built_in_settings(name, recipe, dataset_name)
    else:
        raise build_unknown_name_error("generator.name", name, GENERATOR_SETTINGS)
    if "epochs" in overrides and defaults.get("steps") and "epochs" in defaults:
        defaults["steps"] = None
    if is_plugin(name) or not overrides.get(SHARED_FAKES, True):
        defaults.pop(SHARED_FAKES, None)
    # Other generators' keys are dropped, so that one command line works for every generator.
    keys = [*defaults, *(key for key in _POOL_SIZE_KEYS if key in overrides)]
    return {"name": name} | {key: overrides.get(key, defaults.get(key)) for key in keys}


def _get_built_in_settings(name: str, recipe: str, dataset_name: str) -> Settings:
    layers = GENERATOR_SETTINGS[name]
    return layers[recipe] | layers.get(f"{recipe}/{dataset_name}", {})


def _get_plugin_settings(name: str, recipe: str, dataset_name: str) -> Settings:
    """The settings of the nearest built-in ancestor (or wgan), overridden by the class's defaults.

    They include the source file's digest, so that edited code never reuses an old run's results.
    """
    plugin, digest = load_plugin(name)
    fields = get_field_defaults(plugin)
    parent = next(
        (module for module in get_base_modules(plugin) if module in GENERATOR_SETTINGS), "wgan"
    )
    inherited = _get_built_in_settings(parent, recipe, dataset_name).items()
    inherited_keys = (fields.keys() - find_default_fields(plugin)) | set(_POOL_SIZE_KEYS)
    return (
        {key: value for key, value in inherited if key in inherited_keys}
        | {key: default for key, default in fields.items() if default is not None}
        | {"source_sha256": digest}
    )
