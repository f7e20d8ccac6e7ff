"""The settings of the paper's generators. `docs/generators.md` explains the keys."""

from spot_jax.config.ranges import DECAY, NON_NEGATIVE, Range, Settings, make_closed_range

_SHORT: Settings = {
    "candidates": 512,
    "steps": 600,
    "epochs": None,
    "learning_rate": 7e-4,
    "batch_size": 64,
    "critic_steps": 5,
    "hidden": 512,
    "noise": 256,
    "vector_noise": 1.5,
    "averaging": 0.97,
    "rectified": False,
}
_REFERENCE: Settings = {
    "candidates": 300,
    "zsl_candidates": None,
    "steps": None,
    "epochs": 56,
    "learning_rate": 1e-4,
    "batch_size": 64,
    "critic_steps": 5,
    "hidden": 4096,
    "noise": None,
    "vector_noise": 0.0,
    "averaging": 0.0,
    "rectified": True,
}
# OD's schedule and ZSL pool, the fallback for generators without published video settings.
_VIDEO: dict[str, Settings] = {
    "ucf101": {"epochs": 50, "candidates": 600},
    "hmdb51": {"epochs": 50, "candidates": 1200},
    "olympics": {"epochs": 200, "candidates": 100},
}
_WGAN: dict[str, Settings] = {
    "awa": {"learning_rate": 1e-5, "epochs": 30, "candidates": 1800, "zsl_candidates": 300},
    "sun": {"learning_rate": 2e-4, "epochs": 40, "candidates": 400, "zsl_candidates": 100},
    "flo": {"epochs": 80, "candidates": 1200, "zsl_candidates": 300, "classification_weight": 0.1},
    **_VIDEO,
}


def _build_layers(default: Settings, paper: Settings, **datasets: Settings) -> dict[str, Settings]:
    """One generator's settings by recipe and data set. `awa2` defaults to the values of `awa`."""
    if "awa" in datasets:
        datasets.setdefault("awa2", datasets["awa"])
    by_dataset = {f"paper/{name}": settings for name, settings in datasets.items()}
    return {"default": default, "paper": paper, **by_dataset}


def _build_adversarial_layers(
    common: Settings, default: Settings, paper: Settings, **datasets: Settings
) -> dict[str, Settings]:
    return _build_layers(_SHORT | common | default, _REFERENCE | common | paper, **datasets)


def _build_wgan_layers(
    common: Settings, default: Settings, paper: Settings | None = None, **overrides: Settings
) -> dict[str, Settings]:
    return _build_adversarial_layers(
        common,
        {"classification_weight": 0.1} | default,
        {"classification_weight": 0.01} | (paper or {}),
        **{name: settings | overrides.get(name, {}) for name, settings in _WGAN.items()},
    )


_WGAN_REFERENCE: Settings = {
    "critic_rate_factor": 1.0,
    "critic_width_factor": 1.0,
    "classifier_epochs": 50,
    "seen_span": False,
}
# Resolved settings omit this key where it is false, so that stored runs keep their identity.
SHARED_FAKES = "shared_fakes"
# A narrow critic with a high learning rate matches the validation score of `_SHORT`.
_WGAN_SHORT: Settings = {
    "steps": 500,
    "learning_rate": 5e-4,
    "critic_steps": 3,
    "critic_rate_factor": 8.0,
    "critic_width_factor": 0.5,
    "classifier_epochs": 10,
    "seen_span": True,
    SHARED_FAKES: True,
}
_VAE: Settings = {
    "adversarial_weight": 10.0,
    "reconstruction_weight": 1.0,
    "prior_fakes": False,
    "adaptive_penalty": True,
}
_VAE_SHORT: Settings = {"noise": 64, "prior_fakes": True, "adaptive_penalty": False}
_FREE_AWA: Settings = {
    "learning_rate": 1e-5,
    "candidates": 4600,
    "margin": 50.0,
    "nearest_rival": True,
    "refine_fakes": False,
}
_GGM: Settings = {"ridge": 0.1, "reverse_weight": 0.1, "bandwidth": 1.0}

# By generator, then by recipe, and then by "recipe/data set" where that differs. The reference code
# of f_vaegan and free makes two passes over the rows per epoch; here an epoch is one pass.
SETTINGS: dict[str, dict[str, Settings]] = {
    "wgan": _build_wgan_layers({}, _WGAN_SHORT, _WGAN_REFERENCE),
    "cycle_wgan": _build_adversarial_layers(
        {"rate_decay": 0.0, "critic_rate_decay": 0.0, "regressor_l2": 0.0},
        default={
            "cycle_weight": 100.0,
            "critic_rate_factor": 1.0,
            "momentum": 0.5,
            "regressor_epochs": 10,
            "regressor_learning_rate": 1e-3,
        },
        paper={
            "cycle_weight": 0.01,
            "critic_rate_factor": 10.0,
            "momentum": 0.9,
            "regressor_epochs": 40,
            "regressor_learning_rate": 1e-4,
            "critic_steps": 1,
            "epochs": 926,
            "candidates": 200,
        },
        awa={"epochs": 350, "candidates": 1200},
        sun={
            "epochs": 985,
            "candidates": 141,
            "learning_rate": 6.2e-4,
            "critic_rate_factor": 14.0,
            "rate_decay": 0.018,
            "critic_rate_decay": 0.00253,
            "regressor_epochs": 100,
            "regressor_l2": 1e-3,
        },
        flo={"epochs": 1000, "candidates": 300},
        **_VIDEO,
    ),
    "f_vaegan": _build_adversarial_layers(
        _VAE,
        default=_VAE_SHORT,
        paper={"epochs": 600},
        awa={"learning_rate": 1e-5, "epochs": 240, "candidates": 1800},
        sun={"learning_rate": 1e-3, "epochs": 800, "candidates": 400, "adversarial_weight": 1.0},
        flo={"epochs": 1000, "candidates": 1200, "prior_fakes": True},
        **_VIDEO,
    ),
    "free": _build_adversarial_layers(
        _VAE
        | {
            "margin": 200.0,
            "centre_balance": 0.8,
            "centre_weight": 0.5,
            "attribute_weight": 0.001,
            "nearest_rival": False,
            "refine_fakes": True,
        },
        default=_VAE_SHORT
        | {"refiner_learning_rate": 1e-3, "refiner_hidden": 64, "refined_length": 0.3},
        paper={
            "refiner_learning_rate": 1e-4,
            "refiner_hidden": None,
            "refined_length": None,
            "critic_steps": 1,
            "epochs": 1002,
            "candidates": 700,
        },
        awa=_FREE_AWA | {"epochs": 602, "centre_balance": 0.1},
        awa2=_FREE_AWA | {"epochs": 802, "centre_balance": 0.5},
        sun={
            "learning_rate": 2e-4,
            "epochs": 1202,
            "batch_size": 512,
            "candidates": 300,
            "adversarial_weight": 1.0,
            "margin": 120.0,
            "attribute_weight": 0.1,
        },
        flo={"batch_size": 256, "critic_steps": 5, "candidates": 2400, "prior_fakes": True},
        **_VIDEO,
    ),
    "cmc_gan": _build_wgan_layers(
        {"variation": 0.3, "cycle_weight": 0.1, "direction_weight": 1.0}, {}
    ),
    "nerenet": _build_wgan_layers(
        {"reconstruction_weight": 1.0, "fresh_noise": 0.1, "donors": 5}, {}
    ),
    "daa": _build_wgan_layers(
        {"groups": 15, "masked_weight": 0.01, "group_weight": 0.01, "norm_weight": 0.01},
        default={},
        flo={"groups": 30},
    )
    | {"paper/cub": {"groups": 30}},
    "bidir_gan": _build_adversarial_layers(
        {"cycle_weight": 1.0, "reconstruction_weight": 0.1},
        default={},
        paper=_VIDEO["ucf101"],
        **_VIDEO,
    ),
    "ggm": _build_layers(
        default=_GGM | {"candidates": 512, "rectified": False},
        paper=_GGM | {"candidates": 600, "rectified": True},
        **{name: {"candidates": video["candidates"]} for name, video in _VIDEO.items()},
    ),
    "od": _build_adversarial_layers(
        {"cosine_weight": 0.1, "cycle_weight": 0.01},
        default={"gate": False, "regressor_hidden": 128},
        paper={
            "gate": True,
            "regressor_hidden": None,
            "epochs": 50,
            "candidates": 50,
            "zsl_candidates": 600,
        },
        hmdb51={"zsl_candidates": 1200},
        olympics={"epochs": 200, "zsl_candidates": 100},
    ),
    "ffg": _build_wgan_layers({"consistency_weight": 0.1}, {}),
}

_NON_NEGATIVE_KEYS = (
    "adversarial_weight",
    "attribute_weight",
    "centre_weight",
    "classification_weight",
    "consistency_weight",
    "cosine_weight",
    "critic_rate_decay",
    "cycle_weight",
    "direction_weight",
    "fresh_noise",
    "group_weight",
    "margin",
    "masked_weight",
    "norm_weight",
    "rate_decay",
    "reconstruction_weight",
    "refined_length",
    "regressor_l2",
    "reverse_weight",
    "vector_noise",
)
RANGES: dict[str, Range] = {
    **{f"generator.{key}": NON_NEGATIVE for key in _NON_NEGATIVE_KEYS},
    "generator.averaging": DECAY,
    "generator.centre_balance": make_closed_range(0, 1),
    "generator.momentum": DECAY,
    "generator.zsl_candidates": make_closed_range(2, 10_000),
}
