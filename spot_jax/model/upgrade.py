"""Converts a model of an earlier format to the current one, with identical predictions."""

from typing import Any

from spot_jax.classifiers.ensemble import DEFAULT_TUNING
from spot_jax.config.ranges import Settings
from spot_jax.config.upgrade import upgrade_settings
from spot_jax.core.types import Params

_OBSOLETE_POLICY_WARNING = (
    "An earlier release trained this model's selector, on other tokens than today's, so the fixed "
    "rule selects in its place"
)


def upgrade_format_2_settings(settings: Settings) -> Settings:
    """Up to format 2, a policy without a shortlist selected by sampling under every recipe."""
    selector = settings["selector"]
    if selector["shortlist"] or settings["recipe"] == "paper":
        return settings
    return settings | {"selector": selector | {"herding": False}}


def upgrade_format_1(
    card: dict[str, Any], weights: Params, training: Params | None
) -> tuple[dict[str, Any], Params, Params | None]:
    settings, used, count, warnings = upgrade_settings(card["settings"]), "all", 0, []
    if not card["validated"]:  # Such a run ignored its settings.
        gaussian_settings = {
            "name": settings["name"],
            "recipe": "default",
            "generator": {"name": "gaussian"},
        }
        settings = upgrade_settings(gaussian_settings | {"seed": settings["seed"]})
        weights = weights | {"tuning": DEFAULT_TUNING}
    elif card["rule"] == "policy":
        used, count = "trained", settings["selector"]["budget"] or 0
    elif (count := int(card["rule"].removeprefix("best-"))) < settings["generator"]["candidates"]:
        used = "rule"
        warnings = [] if settings["selector"]["name"] == "margin" else [_OBSOLETE_POLICY_WARNING]
    if training:
        policy = {"policy": training["policy"], "count": 0} if used == "trained" else {}
        training = training | {"policy": policy}
    selection = {"used": used, "count": count or None, "warnings": warnings}
    return (
        card | {"settings": settings, "selection": selection},
        weights | {"summary": {}},
        training,
    )
