"""The inverse of `resolve`: the overrides that give stored settings. Loads no plug-in."""

from spot_jax.config.defaults import GENERATOR_SETTINGS, base_config
from spot_jax.config.generator_choice import get_members, resolve_generator
from spot_jax.config.parts import PLUGIN_GROUPS, list_group_plugins
from spot_jax.config.ranges import Settings
from spot_jax.config.resolution import flatten

_NOT_GENERATOR_FIELDS = ("name", "source_sha256", "candidates", "zsl_candidates")


def find_overrides(settings: Settings) -> Settings:
    """The resolved `settings` that differ from their recipe's defaults, by dotted key."""
    defaults = base_config(settings["name"], settings["recipe"]).to_dict()
    stored = dict(flatten(settings))

    def is_overridden(key: str, default: object) -> bool:
        group, _, name = key.partition(".")
        if stored.get(key) is None or (group == "generator" and name != "name"):
            return False
        if group in PLUGIN_GROUPS and list_group_plugins(group, settings[group]) and name != "name":
            # A plug-in's default would otherwise replace a value that equals the recipe's.
            return name not in settings[group].get("plugin_defaults", "").split()
        return bool(stored[key] != default)

    overrides = {key: stored[key] for key, value in flatten(defaults) if is_overridden(key, value)}
    overrides |= {
        f"{group}.{key}": value
        for group in PLUGIN_GROUPS
        if list_group_plugins(group, settings[group])
        for key, value in settings[group].items()
        if key not in (*defaults[group], "plugin_defaults") and not key.endswith("_sha256")
    }
    selector_keys = [key for key in overrides if key.startswith("selector.")]
    if overrides.get("selector.name") == "transformer" and len(selector_keys) > 1:
        del overrides["selector.name"]  # Any other selector setting implies it.
    generator = _find_generator_overrides(settings, defaults["pool_limit"] is not None)
    return overrides | {f"generator.{key}": value for key, value in generator.items()}


def _find_generator_overrides(settings: Settings, recipe_limits_pool: bool) -> Settings:
    generator = settings["generator"]
    overrides: Settings = {}

    def resolve_defaults(name: str) -> Settings:
        is_built_in = set(name.split("+")) <= GENERATOR_SETTINGS.keys()
        return resolve_generator({"name": name}, settings["recipe"], "") if is_built_in else {}

    for member in get_members(generator):
        defaults = resolve_defaults(member["name"])
        if defaults.get("steps") and member.get("steps") is None:
            defaults.pop("epochs", None)  # Setting epochs has unset steps.
        overrides |= {
            key: value
            for key, value in member.items()
            if key not in _NOT_GENERATOR_FIELDS
            and value not in (None, defaults.get(key))
            # An override applies to every member that has the key.
            and all(other.get(key, value) == value for other in get_members(generator))
        }
    defaults = resolve_defaults(generator["name"])
    # Setting generator.candidates unsets pool_limit.
    if settings.get("pool_limit") is None and (
        recipe_limits_pool or generator["candidates"] != defaults.get("candidates")
    ):
        overrides["candidates"] = generator["candidates"]
    if generator.get("zsl_candidates") not in (None, defaults.get("zsl_candidates")):
        overrides["zsl_candidates"] = generator["zsl_candidates"]
    return overrides
