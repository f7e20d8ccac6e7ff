"""Migration of resolved settings that an earlier release stored."""

from spot_jax.config.data import demo_config
from spot_jax.config.defaults import GENERATOR_SETTINGS, NON_METHOD_KEYS
from spot_jax.config.generator_choice import resolve_generator
from spot_jax.config.generators import SHARED_FAKES
from spot_jax.config.ranges import Settings
from spot_jax.config.resolution import resolve

_LEGACY_DEFAULTS = {"pool_limit": None, "space": "root"}
_LEGACY_WGAN_DEFAULTS = {
    "critic_rate_factor": 1.0,
    "critic_width_factor": 1.0,
    "classifier_epochs": 50,
    "seen_span": False,
}


def upgrade_settings(settings: Settings) -> Settings:
    """Fill missing keys with the current defaults, and drop the keys that no longer exist.

    No plug-in is loaded, so a plug-in generator's settings are unchanged.
    """
    name, recipe = settings["name"], settings["recipe"]
    defaults = resolve(demo_config(name, recipe)).to_dict()
    preserved = {key: settings[key] for key in NON_METHOD_KEYS if key in settings}
    preserved |= {
        key: settings.get(key, default)
        for key, default in _LEGACY_DEFAULTS.items()
        if key in defaults
    }
    preserved["generator"] = _upgrade_generator(settings["generator"], recipe, name)
    method_defaults = {key: value for key, value in defaults.items() if key not in NON_METHOD_KEYS}
    return _fill_defaults(method_defaults, settings) | preserved


def _upgrade_generator(stored: Settings, recipe: str, dataset_name: str) -> Settings:
    if stored_members := stored.get("members"):
        return stored | {
            "members": {
                index: _upgrade_generator(member, recipe, dataset_name)
                for index, member in stored_members.items()
            }
        }
    if stored["name"] not in GENERATOR_SETTINGS:
        return stored
    overrides = {key: stored.get(key) for key in ("name", "zsl_candidates")}
    preserved = {key: stored[key] for key in overrides if key in stored}
    legacy_defaults = _LEGACY_WGAN_DEFAULTS if stored["name"] == "wgan" else {}
    defaults = resolve_generator(overrides | {SHARED_FAKES: False}, recipe, dataset_name)
    return _fill_defaults(defaults, legacy_defaults | stored) | preserved


def _fill_defaults(defaults: Settings, stored: Settings) -> Settings:
    return {
        key: _fill_defaults(value, stored.get(key, {}))
        if isinstance(value, dict)
        else stored.get(key, value)
        for key, value in defaults.items()
    }
