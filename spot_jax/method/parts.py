"""Builds one part of a recipe, built in or a plug-in, from its settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from spot_jax.config.plugins import find_default_fields, is_plugin, load_plugin
from spot_jax.errors import SpotError


def load_part(name: Any, built_in: Mapping[str, Any], key: str, base: type | None = None) -> Any:
    """The class or function that `name`, the value of the setting `key`, refers to."""
    part = name
    if isinstance(name, str):
        part = load_plugin(name, key)[0] if is_plugin(name) else built_in[name]
    if base and not (isinstance(part, type) and issubclass(part, base)):
        raise SpotError(
            f"{key} must be a subclass of {base.__module__}.{base.__name__}, but is {name}."
        )
    return part


def build_part(part_class: Any, settings: Mapping[str, Any], **overrides: Any) -> Any:
    """Builds `part_class`. Fields come from `overrides`, then `settings`, then their defaults.

    A plug-in keeps its own default of each field that `resolve` has listed in "plugin_defaults".
    """
    defaulted = find_default_fields(part_class) & set(settings.get("plugin_defaults", "").split())
    configured = {
        field.name: settings[field.name]
        for field in dataclasses.fields(part_class)
        if field.name in settings and field.name not in defaulted
    }
    try:
        return part_class(**configured | overrides)
    except TypeError as error:
        raise SpotError(f"Give each field of {part_class.__name__} a default: {error}") from error
