"""Replaces the plug-in names in a model's settings, so that building a recipe imports none."""

from typing import Any

from flax import struct

from spot_jax.config.generator_choice import get_members
from spot_jax.config.plugins import is_plugin
from spot_jax.config.ranges import Settings
from spot_jax.errors import SpotError
from spot_jax.generators import Generator
from spot_jax.model.plugins import PluginCode, find_selector_plugins, split_members


class _GeneratorStub(Generator):
    """A stub for a plug-in that was not provided. It leaves the features unchanged."""

    is_gated: bool = struct.field(pytree_node=False)

    @property
    def gated(self) -> bool:
        return self.is_gated

    def fit(self, *_: Any, **__: Any) -> Any:
        raise SpotError("This needs the code of the model's generator.")

    sample = fit


def replace_plugin_names(settings: Settings, code: dict[str, PluginCode], gated: bool) -> Settings:
    """`settings` with each plug-in name replaced by the provided `code`, a stub or a built-in part.

    If the code of the selector, its tokens or its network is not provided, the fixed rule is used.
    """
    selector, classifier = dict(settings["selector"]), dict(settings["classifier"])
    # Only training uses these.
    selector |= {"reward": "seen_accuracy", "advantage": "auto", "baselines": None}
    if is_plugin(selector["algorithm"]):
        selector["algorithm"] = "ppo"
    if plugin_keys := list(find_selector_plugins(selector)):
        selector_code = code.get("selector")
        selector |= (
            dict(zip(plugin_keys, selector_code, strict=True))
            if selector_code
            else {"name": "rule"}
        )
    if classifier_code := code.get("classifier"):
        built_in = (name for name in split_members(classifier["name"]) if not is_plugin(name))
        classifier["name"] = (*built_in, *classifier_code)
    generator = _replace_generator_plugins(settings["generator"], code.get("generator", ()), gated)
    return settings | {"generator": generator, "selector": selector, "classifier": classifier}


def _replace_generator_plugins(settings: Settings, code: PluginCode, gated: bool) -> Settings:
    """The generator's settings, with `code` or else a stub for each plug-in member."""
    plugin_count = sum(is_plugin(member["name"]) for member in get_members(settings))
    if code and len(code) != plugin_count:
        raise SpotError(
            f"The model's generator, {settings['name']}, has {plugin_count} from outside the "
            f"package, but {len(code)} are given."
        )
    plugins = iter(code)

    def replace_names(group: Settings) -> Settings:
        if group.get("members"):
            return group | {
                "members": {str(n): replace_names(m) for n, m in enumerate(get_members(group), 1)}
            }
        if not is_plugin(group["name"]):
            return group
        return (
            group | {"name": next(plugins, _GeneratorStub)} | ({} if code else {"is_gated": gated})
        )

    return replace_names(settings)
