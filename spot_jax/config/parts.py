"""The settings that name a part of the selector or the classifier, which may be a plug-in."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from spot_jax.config.defaults import OMITTED_SELECTOR_DEFAULTS, base_config
from spot_jax.config.plugins import (
    collect_plain_defaults,
    find_default_fields,
    is_plugin,
    load_plugin,
)
from spot_jax.config.ranges import Settings
from spot_jax.errors import SpotError, build_unknown_name_error

NETWORKS = ("transformer", "gru", "lstm")
_FIXED_SELECTORS = (
    *("rule", "herding", "margin", "random", "all"),
    *("k_center", "knn_shapley", "influence", "covariance_matching"),
)
# The built-in choices of the settings that also accept a plug-in, "FILE.py:NAME".
BUILT_IN_PARTS = {
    "selector.name": ("auto", "none", *NETWORKS, *_FIXED_SELECTORS),
    "selector.baselines": (*NETWORKS, *_FIXED_SELECTORS),
    "selector.network": NETWORKS,
    "selector.algorithm": ("ppo", "reinforce", "trpo"),
    "selector.tokens": ("margins", "features"),
    "selector.reward": ("zero_shot", "seen_accuracy"),
    "selector.advantage": ("auto", "gradient", "value"),
    "classifier.name": ("softmax", "discriminant", "prototype", "plain", "reference"),
}
# By group, the keys whose plug-ins' fields take that group's settings.
PLUGIN_GROUPS = {"selector": ("name", "baselines", "network", "algorithm"), "classifier": ("name",)}
_SEPARATORS = {"classifier.name": r"\+", "selector.baselines": r"[+,]"}
_STANDARD_BASELINES = ("rule", "herding", "random", "all")  # Every run with a selector has them.
_RESERVED_ARMS = (*_STANDARD_BASELINES, "spot", "trained", "inductive", "examples", "nearest")


def resolve_parts(settings: Settings, overridden: Collection[str]) -> None:
    """Validates and normalises, in place, every key of `BUILT_IN_PARTS`.

    It stores each plug-in's digest, so that an edit is a new run, and under "plugin_defaults" the
    settings for which a plug-in keeps its own default.
    """
    for key in BUILT_IN_PARTS:
        _resolve_part(settings, key)
    _resolve_network(settings["selector"])
    _check_baselines(settings["selector"])
    for group in PLUGIN_GROUPS:
        if fields := _find_plugin_defaults(settings, group, overridden):
            settings[group]["plugin_defaults"] = " ".join(sorted(fields))


def list_group_plugins(group: str, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The key and name of each plug-in in a group's `settings` whose fields take them."""
    return [
        (f"{group}.{name}", entry)
        for name in PLUGIN_GROUPS[group]
        for entry in _split_entries(f"{group}.{name}", settings.get(name))
        if is_plugin(entry)
    ]


def collect_group_fields(group: str, settings: Mapping[str, Any]) -> Settings:
    """The fields with plain defaults of `list_group_plugins`."""
    plugins = list_group_plugins(group, settings)
    return collect_plain_defaults(load_plugin(name, key)[0] for key, name in plugins)


def list_baselines(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The arm's name and the entry of each selector that `selector.baselines` adds to a run."""
    entries = _split_entries("selector.baselines", settings.get("baselines"))
    return [(_get_arm_name(entry), entry) for entry in entries if entry not in _STANDARD_BASELINES]


def _get_arm_name(entry: str) -> str:
    return getattr(load_plugin(entry)[0], "__name__", "plugin") if is_plugin(entry) else entry


def _split_entries(key: str, value: str | None) -> list[str]:
    entries = re.split(_SEPARATORS.get(key, r"(?!)"), value or "")
    return list(filter(None, (entry.strip() for entry in entries)))


def _resolve_part(settings: Settings, key: str) -> None:
    group, name = key.split(".")
    group_settings, choices = settings[group], BUILT_IN_PARTS[key]
    entries = _split_entries(key, group_settings.get(name))
    is_optional = name in OMITTED_SELECTOR_DEFAULTS
    if is_optional and [entry.lower() for entry in entries] in ([], ["none"]):
        group_settings[name] = None
        return
    plugins = [entry for entry in entries if is_plugin(entry)]
    built_in = {entry.lower() for entry in entries or [""] if not is_plugin(entry)}
    for entry in sorted(built_in.difference(choices)):
        raise SpotError(
            f"{build_unknown_name_error(key, entry, choices)} Name your own as FILE.py:NAME."
        )
    group_settings[name] = "+".join([*(entry for entry in choices if entry in built_in), *plugins])
    if plugins:
        group_settings[f"{name}_sha256"] = "+".join(load_plugin(entry, key)[1] for entry in plugins)


def _resolve_network(selector: Settings) -> None:
    """A built-in network is stored as `selector.name`, so that one run has one set of settings."""
    network = selector["network"]
    if network and selector["name"] not in ("auto", "transformer", network):
        raise SpotError(
            f"selector.network={network} conflicts with selector.name={selector['name']}. "
            "Set only one of them."
        )
    if network in NETWORKS:
        selector["name"], selector["network"] = network, None


def _check_baselines(selector: Settings) -> None:
    arms = [arm for arm, _ in list_baselines(selector)]
    if arms and selector["name"] in ("none", "all"):
        raise SpotError(
            f"selector.baselines needs a selector to compare with, but selector.name is "
            f"{selector['name']}. Choose another, such as rule."
        )
    for arm in arms:
        if arm in _RESERVED_ARMS or arms.count(arm) > 1:
            raise SpotError(f"selector.baselines gives a second arm named {arm}. Rename the class.")


def _find_plugin_defaults(
    settings: Mapping[str, Any], group: str, overridden: Collection[str]
) -> set[str]:
    """The settings that the user has not set, and for which a plug-in has a default of its own."""
    if not (plugins := list_group_plugins(group, settings[group])):
        return set()
    unset_keys = {"name", "candidates", "zsl_candidates"} | {
        key
        for key, default in base_config("", settings["recipe"])[group].items()
        if settings[group].get(key) == default and f"{group}.{key}" not in overridden
    }
    plugin_classes = (load_plugin(name, key)[0] for key, name in plugins)
    return unset_keys & set().union(*map(find_default_fields, plugin_classes))
