"""Every default, by recipe, generator and data set. `docs/settings.md` explains the keys."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from spot_jax.config import generators
from spot_jax.config.ranges import Settings
from spot_jax.errors import build_unknown_name_error

_RECIPES: dict[str, Settings] = {
    "default": {
        "space": "auto",
        "components": 512,
        "pool_limit": 2**18,
        "generator": {"name": "gaussian"},
        "episodes": {"scoring": 2, "reward": 3},
        "selector": {
            "name": "auto",
            "tokens": "margins",
            "reward": "zero_shot",
            "shortlist": 1.5,
            "fallback": True,
            "steps": 15,
            "episodes": 4,
            "learning_rate": 1e-3,
            "layers": 2,
            "heads": 2,
            "width": 32,
            "sequence": 64,
            "epochs": 2,
        },
        "classifier": {"name": "softmax+discriminant+prototype+plain"},
    },
    "paper": {
        "generator": {"name": "wgan"},
        "episodes": {"scoring": 1, "reward": 0},
        "selector": {
            "name": "transformer",
            "tokens": "features",
            "reward": "seen_accuracy",
            "shortlist": 0.0,
            "fallback": False,
            "steps": 50,
            "episodes": 1,
            "learning_rate": 2e-4,
            "layers": 8,
            "heads": 8,
            "width": 64,
            "sequence": 100,
            "epochs": 4,
            "patience": 10,
        },
        "classifier": {"name": "reference"},
    },
}
# Reduced recipes, as (base recipe, overrides).
_VARIANTS: dict[str, tuple[str, Settings]] = {
    "paper_quick": (
        "paper",
        {
            "generator": {
                "steps": 1000,
                "hidden": 512,
                "learning_rate": 1e-3,
                "candidates": 100,
                "zsl_candidates": 100,
            },
            "selector": {"steps": 10},
        },
    )
}

OUTPUT_KEYS = ("checkpoint_seconds", "keep_training_rows", "embed_images")  # They change no score.
NON_METHOD_KEYS = ("data", *OUTPUT_KEYS)  # A workdir's identity has none of these.

# Resolved settings omit these keys at these values, so that stored runs keep their identity.
OMITTED_SELECTOR_DEFAULTS = {
    "baselines": None,
    "herding": None,
    "network": None,
    "entropy_weight": 0.0,
}

_GAUSSIAN = {"shrinkage": 0.4, "residual_weight": 0.7}
GENERATOR_SETTINGS = generators.SETTINGS | {
    "gaussian": {
        "default": _GAUSSIAN | {"candidates": 512},
        "paper": _GAUSSIAN | {"candidates": 256},
    }
}


def base_config(name: str, recipe: str = "default") -> ConfigDict:
    """The settings that all data sets share, under `default`, `paper` or `paper_quick`.

    The generator's settings stay unset until `resolve` knows which generator was chosen.
    """
    recipe, overrides = _VARIANTS.get(recipe, (recipe, {}))
    if recipe not in _RECIPES:
        raise build_unknown_name_error("recipe", recipe, [*_RECIPES, *_VARIANTS])
    generator = {
        key: placeholder(type(value))
        for layers in GENERATOR_SETTINGS.values()
        for settings in layers.values()
        for key, value in settings.items()
        if value is not None
    }
    config = ConfigDict(
        {
            "name": name,
            "recipe": recipe,
            "seed": 0,
            "precision": "auto",
            "checkpoint_seconds": 30.0,
            "keep_training_rows": False,
            "embed_images": False,
            "data": {},
            "pool_limit": placeholder(int),
            "generator": generator,
            "feedback": {"steps": 0, "learning_rate": 1e-4},
            "selector": {
                "baselines": placeholder(str),
                "network": placeholder(str),
                "herding": placeholder(bool),
                "algorithm": "ppo",
                "entropy_weight": 0.0,
                "advantage": "auto",
                "rollouts": 1,
                "smoothing": 0.5,
                "patience": placeholder(int),
                "clip": 0.15,
                "max_kl": 0.01,
                "budget": placeholder(int),
            },
            "classifier": {
                "steps": 40,
                "l2": 0.01,
                "shrinkage": 0.4,
                "ratio": placeholder(float),
                "vector_noise": placeholder(float),
                "epochs": 25,
                "learning_rate": 1e-3,
                "rescale": False,
                "unseen_share": placeholder(float),
            },
        }
    )
    config.update(ConfigDict(_RECIPES[recipe]))
    config.update(ConfigDict(overrides))
    return config
