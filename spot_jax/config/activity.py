"""Which settings cannot change a run's scores, so that a sweep over them would compare nothing."""

from collections.abc import Iterator

from spot_jax.config.defaults import GENERATOR_SETTINGS, OUTPUT_KEYS
from spot_jax.config.generator_choice import get_members
from spot_jax.config.parts import NETWORKS, PLUGIN_GROUPS, list_group_plugins
from spot_jax.config.plugins import get_field_defaults, is_plugin, load_plugin
from spot_jax.config.ranges import Settings
from spot_jax.config.resolution import get_generator_keys

_KEYS_BY_CLASSIFIER = {
    "softmax": ("steps", "l2"),
    "prototype": ("ratio", "vector_noise"),
    "reference": ("epochs", "learning_rate", "rescale"),
}
_KEYS_BY_ALGORITHM = {"ppo": ("clip", "epochs"), "trpo": ("max_kl",)}
_NETWORK_KEYS = ("layers", "heads", "width", "sequence")
_TRAINING_KEYS = (
    *("advantage", "algorithm", "clip", "entropy_weight", "episodes", "epochs", "learning_rate"),
    *("max_kl", "patience", "reward", "rollouts", "smoothing"),
)
_POLICY_KEYS = (*_NETWORK_KEYS, *_TRAINING_KEYS, "herding", "shortlist", "steps", "tokens")


def explain_inactive_key(key: str, settings: Settings) -> str:
    """Why the dotted `key` has no effect under the resolved `settings`; "" if it may have one."""
    group, _, name = key.partition(".")
    if group in PLUGIN_GROUPS and any(
        name in get_field_defaults(load_plugin(plugin, plugin_key)[0])
        for plugin_key, plugin in list_group_plugins(group, settings[group])
    ):
        return ""
    if group == "selector":
        return next(_explain_selector_key(name, settings), "")
    if group == "classifier":
        return next(_explain_classifier_key(name, settings["classifier"]["name"].split("+")), "")
    if group == "generator" and name not in _list_generator_keys(settings["generator"]):
        return f"it is not a setting of {settings['generator']['name']}. Set generator.name"
    if key == "feedback.learning_rate" and not settings["feedback"]["steps"]:
        return "feedback.steps is 0"
    return "it changes only the files that a run writes" if key in OUTPUT_KEYS else ""


def _list_generator_keys(generator: Settings) -> set[str]:
    """Also the keys that resolved settings omit at some value."""
    recipes = (GENERATOR_SETTINGS.get(member["name"], {}) for member in get_members(generator))
    return get_generator_keys(generator).union(*(x.get("default", {}) for x in recipes))


def _explain_classifier_key(name: str, members: list[str]) -> Iterator[str]:
    for member, keys in _KEYS_BY_CLASSIFIER.items():
        if name in keys and member not in members:
            yield f"it needs {member} in classifier.name"
    if name == "shrinkage" and members == ["reference"]:
        yield "the classifier reference does not whiten the features"


def _explain_selector_key(name: str, settings: Settings) -> Iterator[str]:
    selector = settings["selector"]
    names = {selector["name"], *(selector.get("baselines") or "").split("+")}
    if name in ("budget", "fallback") and selector["name"] in ("none", "all"):
        yield f"selector.name is {selector['name']}"
    if name not in _POLICY_KEYS:
        return
    if names.isdisjoint(("auto", *NETWORKS)):
        yield f"it needs a learned selector, but selector.name is {selector['name']}"
    if name in _TRAINING_KEYS and not selector["steps"]:
        yield "selector.steps is 0"
    if name == "heads" and names.isdisjoint(("auto", "transformer")):
        yield "it needs the network transformer"
    if name == "herding" and selector["shortlist"]:
        yield "it needs selector.shortlist=0"
    for algorithm, keys in _KEYS_BY_ALGORITHM.items():
        if name in keys and selector["algorithm"] != algorithm:
            yield f"it needs selector.algorithm={algorithm}"
    if name == "clip" and selector["epochs"] == 1:
        yield "with selector.epochs=1, every probability ratio is 1"
    if _has_gradient_advantage(settings):
        if name == "smoothing" and selector["patience"] is None:
            yield "it needs selector.advantage=value or selector.patience"
        if name == "learning_rate" and selector["algorithm"] == "trpo":
            yield "under TRPO it trains the value head, which needs selector.advantage=value"


def _has_gradient_advantage(settings: Settings) -> bool:
    """Whether it is certain. `auto` may depend on a plug-in's code, or on a generator's gate."""
    selector, classifiers = settings["selector"], settings["classifier"]["name"].split("+")
    if selector["advantage"] != "auto":
        return bool(selector["advantage"] == "gradient")
    return (
        selector["reward"] == "zero_shot"
        and not any(is_plugin(name) or name == "reference" for name in classifiers)
        and not any(
            is_plugin(x["name"]) or x.get("gate") for x in get_members(settings["generator"])
        )
    )
