"""Resolution of a config file and overrides to the complete, validated settings of a run."""

import math
import os
import runpy
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from spot_jax.bundled import find_bundled_configs
from spot_jax.config import data, generators
from spot_jax.config.defaults import OMITTED_SELECTOR_DEFAULTS, base_config
from spot_jax.config.generator_choice import collect_plugin_fields, get_members, resolve_generator
from spot_jax.config.parts import PLUGIN_GROUPS, collect_group_fields, resolve_parts
from spot_jax.config.ranges import DECAY, FRACTION, NON_NEGATIVE, POSITIVE, Range, make_closed_range
from spot_jax.errors import SpotError, build_unknown_name_error

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false"}
_CHOICES = {
    "precision": ("auto", "float32", "bfloat16"),
    "data.format": data.FORMATS,
    "space": ("auto", "root", "root-standard", "standard", "magnitudes", "shared"),
}
_OVERRIDDEN_KEY = "overridden_keys"  # In an unresolved config: the overridden plug-in group keys.
_GROUPS_WITH_PLUGIN_FIELDS = ("generator", *PLUGIN_GROUPS)
_CLOSED_FORM_GENERATORS = ("gaussian", "ggm")

# Any other number must be positive.
_RANGES: dict[str, Range] = {
    **data.RANGES,
    **generators.RANGES,
    "seed": NON_NEGATIVE,
    "checkpoint_seconds": NON_NEGATIVE,
    "episodes.scoring": make_closed_range(1, 20),
    "episodes.reward": make_closed_range(0, 20),
    "selector.episodes": make_closed_range(1, 1024),
    "selector.shortlist": (lambda value: value == 0 or value >= 1, "0, or at least 1"),
    "generator.candidates": make_closed_range(2, 10_000),
    "generator.residual_weight": NON_NEGATIVE,
    "generator.shrinkage": FRACTION,
    "feedback.steps": NON_NEGATIVE,
    "selector.entropy_weight": NON_NEGATIVE,
    "selector.steps": NON_NEGATIVE,
    "classifier.vector_noise": NON_NEGATIVE,
    "selector.smoothing": DECAY,
    "classifier.shrinkage": FRACTION,
    "classifier.unseen_share": make_closed_range(0, 1),
}


def load_config(reference: str) -> ConfigDict:
    """Run `get_config` of "FILE.py" or of a bundled "NAME", either with an optional ":RECIPE"."""
    source, _, recipe = reference.rpartition(":")
    if not source or recipe.endswith(".py"):
        source, recipe = reference, ""
    path = Path(os.path.expanduser(source))
    if not path.suffix:
        bundled = find_bundled_configs()
        if source.lower() not in bundled:
            raise build_unknown_name_error("config", source, bundled)
        path = bundled[source.lower()]
    if not path.is_file():
        raise SpotError(f"There is no config file {path}.")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        return ConfigDict(get_config(recipe.lower()) if recipe else get_config())
    except SpotError:
        raise
    except Exception as error:  # User code can raise any type.
        raise SpotError(f"get_config of {path} failed: {error!r}") from error


def override(config: ConfigDict, key: str, text: str) -> None:
    """Set the dotted `key` in place, parsing `text` as the setting's type."""
    group, _, name = key.partition(".")
    if group in _GROUPS_WITH_PLUGIN_FIELDS and name not in config[group]:
        plugin_fields = _collect_plugin_fields(group, config[group].to_dict())
        if name in plugin_fields:
            config[group][name] = plugin_fields[name]
    known_keys = dict(flatten(config.to_dict()))
    overridden = known_keys.pop(_OVERRIDDEN_KEY, ())
    if key not in known_keys:
        raise build_unknown_name_error("config key", key, known_keys)
    if key == "recipe":
        raise SpotError(f"Choose the recipe with the config itself: --config=FILE:{text}")
    if key in ("name", "data.format"):
        raise SpotError(f"{key} is set by the config itself. Choose another with --config.")
    if group in PLUGIN_GROUPS:
        with config.unlocked():
            config[_OVERRIDDEN_KEY] = (*overridden, key)
    *groups, name = key.split(".")
    for group in groups:
        config = config[group]
    value_type = config.get_type(name)
    try:
        config[name] = _BOOLEANS[text.lower()] if value_type is bool else value_type(text)
    except KeyError, TypeError, ValueError:
        raise SpotError(
            f"{key} must be {_TYPE_DESCRIPTIONS.get(value_type, value_type)}, not '{text}'."
        ) from None
    if groups == ["selector"] and name != "name" and config.name == "auto":
        config.name = "transformer"  # Setting any selector key enables the selector.


def resolve(config: ConfigDict) -> FrozenConfigDict:
    """Return a frozen, validated copy with the generator's defaults and `data.dir` filled in."""
    settings = config.to_dict()
    overridden = settings.pop(_OVERRIDDEN_KEY, ())
    _check_keys(settings)
    for key, choices in _CHOICES.items():
        group, _, name = key.rpartition(".")
        group_settings = settings[group] if group else settings
        if name in group_settings:
            group_settings[name] = group_settings[name].strip().lower()
            if group_settings[name] not in choices:
                raise build_unknown_name_error(key, group_settings[name], choices)
    resolve_parts(settings, overridden)

    # Validate the overrides, not the resolved values, which may be a plug-in's defaults.
    generator_overrides, settings["data"] = (
        settings["generator"],
        data.resolve_data(settings["data"]),
    )
    defaults = base_config("", config.recipe).to_dict()
    _check_numbers(
        settings
        | {
            group: {key: settings[group].get(key) for key in defaults[group]}
            for group in _GROUPS_WITH_PLUGIN_FIELDS
        }
    )
    settings["generator"] = resolve_generator(generator_overrides, config.recipe, config.name)
    if generator_overrides.get("candidates"):
        settings["pool_limit"] = None
    # A closed-form pool has exactly its class's mean, which leaves a selector nothing to learn.
    is_closed_form = all(
        member["name"] in _CLOSED_FORM_GENERATORS for member in get_members(settings["generator"])
    )
    is_default_selector = settings["selector"] == defaults["selector"]
    if settings["selector"]["name"] == "auto" and not (is_closed_form and is_default_selector):
        settings["selector"]["name"] = "transformer"
    for key, default in OMITTED_SELECTOR_DEFAULTS.items():
        if settings["selector"].get(key) == default:
            del settings["selector"][key]
    return FrozenConfigDict(settings)


def format_resolved_settings(config: ConfigDict) -> str:
    """A line KEY=VALUE for each key that `override` takes, except other generators' keys."""
    resolved = resolve(config).to_dict()
    values, members = dict(flatten(resolved)), get_members(resolved["generator"])
    lines = []
    for key, value in sorted(flatten(config.to_dict())):
        group, _, name = key.partition(".")
        choices = [values.get(key, value)]
        if group == "generator" and key not in values:
            choices = [member[name] for member in members if name in member]
        if choices and key != _OVERRIDDEN_KEY:
            texts = dict.fromkeys(map(format_value, choices))
            lines.append(f"{key}={' | '.join(texts)}")
    return "\n".join(lines)


def format_value(value: Any) -> str:
    """A setting's value as `spot sweep --over` takes it."""
    return "none" if value is None else str(value)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted key, value) pairs."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def get_generator_keys(generator: Mapping[str, Any]) -> set[str]:
    """The names of the settings that a resolved generator, or any member of a mixture, has."""
    return {key.rpartition(".")[2] for key, _ in flatten(generator)}


def _collect_plugin_fields(group: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields with plain defaults of the plug-ins that one group's `settings` name."""
    if group == "generator":
        return collect_plugin_fields(dict(settings))
    return collect_group_fields(group, settings)


def _check_keys(settings: Mapping[str, Any]) -> None:
    """Reject unknown keys from a config file or a script, which would be silently ignored."""
    if "recipe" not in settings:
        raise SpotError("A config must start from spot_jax.config.base_config or benchmark_config.")
    if "format" not in settings["data"]:
        raise build_unknown_name_error("data.format", "", data.FORMATS)
    known_keys = set(_list_built_in_keys(settings["recipe"]))
    for group in _GROUPS_WITH_PLUGIN_FIELDS:
        known_keys |= {f"{group}.{name}" for name in _collect_plugin_fields(group, settings[group])}
    for key, _ in flatten(settings):
        if key not in known_keys:
            raise build_unknown_name_error("config key", key, known_keys)


@cache
def _list_built_in_keys(recipe: str) -> tuple[str, ...]:
    keys = (key for key, _ in flatten(base_config("", recipe).to_dict()))
    return *keys, *(f"data.{name}" for name in data.get_known_keys())


def _check_numbers(settings: Mapping[str, Any]) -> None:
    for key, value in flatten(settings):
        if isinstance(value, int | float) and not isinstance(value, bool):
            is_valid, description = _RANGES.get(key, POSITIVE)
            if not (math.isfinite(value) and is_valid(value)):
                raise SpotError(f"{key} must be {description}, not {value}.")
            if isinstance(value, int) and value >= 2**31:
                raise SpotError(f"{key} must be below {2**31}, not {value}.")
    width, heads = settings["selector"]["width"], settings["selector"]["heads"]
    if width % heads and settings["selector"]["name"] in ("auto", "transformer"):
        raise SpotError(f"selector.width ({width}) must be a multiple of selector.heads ({heads}).")
