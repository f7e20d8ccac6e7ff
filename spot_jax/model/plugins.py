"""A model's plug-ins. Loading a model never runs the code that it names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spot_jax.config.plugins import is_plugin

# Each as in `generator.name`: "FILE.py:NAME", or the function or class itself.
PluginCode = Sequence[str | Callable[..., Any]]
PartSpec = str | Callable[..., Any] | PluginCode | None


@dataclass(frozen=True)
class MissingPlugin:
    """The value of a loaded estimator's parameter whose plug-in the user has not provided."""

    name: str


def restore_code(stored_name: str, code: PluginCode) -> Any:
    """Converts a stored setting to a parameter, with `code` replacing its plug-in names."""
    names = split_members(stored_name)
    if not (plugin_count := sum(map(is_plugin, names))):
        return stored_name
    if len(code) != plugin_count:
        return MissingPlugin(stored_name)
    plugins = iter(code)
    parts = [next(plugins) if is_plugin(name) else name for name in names]
    return parts if len(parts) > 1 else parts[0]


def find_selector_plugins(settings: Mapping[str, Any]) -> dict[str, str]:
    """The `selector.*` settings that name code without which the selector cannot select."""
    keys = (key for key in ("name", "tokens", "network") if is_plugin(settings.get(key) or ""))
    return {key: settings[key] for key in keys}


def split_members(spec: PartSpec) -> list[Any]:
    """The members of `spec`: a name, names joined by "+", a callable or a list."""
    if isinstance(spec, str):
        return [name.strip() for name in spec.split("+")]
    return [spec] if callable(spec) else list(spec or ())


def filter_plugins(spec: PartSpec) -> PluginCode:
    """The members of `spec` that are not built in."""
    return tuple(member for member in split_members(spec) if callable(member) or is_plugin(member))
