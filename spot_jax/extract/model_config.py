"""A pretrained network's architecture and preprocessing, from its config files. Imports no JAX."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from spot_jax.errors import SpotError
from spot_jax.extract.base import ModelSource

# Blocks per stage, and convolutions per block.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), 2),
    "resnet34": ((3, 4, 6, 3), 2),
    "resnet50": ((3, 4, 6, 3), 3),
    "resnet101": ((3, 4, 23, 3), 3),
    "resnet152": ((3, 8, 36, 3), 3),
}
_TIMM_HEAD_COUNTS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_TIMM_VIT_PATTERN = re.compile(rf"vit_({'|'.join(_TIMM_HEAD_COUNTS)})_patch\d+_(\d+|dinov2)")
_SUPPORTED_KINDS = (
    "The supported kinds are SigLIP, CLIP, DINOv2 and ViT as transformers saves them, and timm's "
    f"{', '.join(RESNETS)} and vit_SIZE_patchN_RESOLUTION or vit_SIZE_patch14_dinov2, of the sizes "
    f"{', '.join(_TIMM_HEAD_COUNTS)}."
)
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # By Pillow's number.
_DUAL_TOWER_FAMILIES = ("siglip", "clip")
# By family and tower: the heads, epsilon and activation that transformers omits from a config.
_DEFAULTS = {
    "siglip-image": (12, 1e-6, "gelu_pytorch_tanh"),
    "siglip-text": (12, 1e-6, "gelu_pytorch_tanh"),
    "clip-image": (12, 1e-5, "quick_gelu"),
    "clip-text": (8, 1e-5, "quick_gelu"),
    "dinov2-image": (12, 1e-6, "gelu"),
    "vit-image": (12, 1e-12, "gelu"),
}


class Architecture(NamedTuple):
    """`name` is in `RESNETS`, or else in `transformer_weights.LAYOUTS`, which needs the rest."""

    name: str
    head_count: int = 0
    epsilon: float = 0.0
    activation: str = ""


def has_text_tower(model: ModelSource) -> bool:
    """Whether `model` encodes images and texts into one space."""
    with _raise_as_config_error(model):
        is_configured = model.find_file("config.json") is not None
        return is_configured and _read_json(model).get("model_type") in _DUAL_TOWER_FAMILIES


def read_architecture(model: ModelSource, tower: str) -> Architecture:
    """Of the `tower` "image" or "text". Raises `SpotError` if it is not supported."""
    with _raise_as_config_error(model):
        config = _read_json(model)
        if name := config.get("architecture"):
            if name in RESNETS:
                return Architecture(name)
            match = _TIMM_VIT_PATTERN.fullmatch(name)
            if match and config.get("global_pool", "token") == "token":
                return Architecture("timm-image", _TIMM_HEAD_COUNTS[match[1]], 1e-6, "gelu")
        else:
            name, key = config["model_type"], f"{config['model_type']}-{tower}"
            section = "vision_config" if tower == "image" else "text_config"
            config = config | (config.get(section) or {}) | (config.get(f"{section}_dict") or {})
            if config.get("use_swiglu_ffn"):
                name += " with SwiGLU"
            elif key in _DEFAULTS:
                head_count, epsilon, activation = _DEFAULTS[key]
                return Architecture(
                    key,
                    int(config.get("num_attention_heads", head_count)),
                    float(config.get("layer_norm_eps", epsilon)),
                    str(config.get("hidden_act", activation)),
                )
    raise SpotError(f"{model.name} is a {name}, which is not supported. {_SUPPORTED_KINDS}")


def read_image_preprocessing(model: ModelSource) -> dict[str, Any]:
    """An encoder record's "size", "interpolation", "mean" and "std", and its centre crop.

    That is timm's fraction "crop", or transformers' "shorter_side". Without either, the whole image
    is resized to a square.
    """
    with _raise_as_config_error(model):
        if "architecture" in (config := _read_json(model)):
            config = config["pretrained_cfg"]
            preprocessing: dict[str, Any] = {
                "size": int(config["input_size"][-1]),
                "crop": float(config["crop_pct"]),
                "interpolation": config["interpolation"],
            }
            mean, std = config["mean"], config["std"]
        else:
            config = _read_json(model, "preprocessor_config.json")
            preprocessing = _parse_sizes(config)
            preprocessing["interpolation"] = _INTERPOLATIONS.get(config.get("resample", 2))
            mean, std = config["image_mean"], config["image_std"]
            if not config.get("do_normalize", True):
                mean, std = [0] * 3, [1] * 3
        for key, values in (("mean", mean), ("std", std)):
            preprocessing[key] = [float(values[channel]) for channel in range(3)]
        if preprocessing["interpolation"] not in _INTERPOLATIONS.values():
            raise ValueError("its interpolation must be bilinear or bicubic")
        if not 0 < preprocessing.get("crop", 1) <= 1:
            raise ValueError("its crop_pct must be above 0, and at most 1")
    return preprocessing


def read_pad_token(model: ModelSource) -> int:
    """The id that a text tower's tokenizer pads with."""
    with _raise_as_config_error(model):
        token = _read_json(model, "tokenizer_config.json")["pad_token"]
        ids = {x["content"]: x["id"] for x in _read_json(model, "tokenizer.json")["added_tokens"]}
        return int(ids[token if isinstance(token, str) else token["content"]])


def _parse_sizes(config: dict[str, Any]) -> dict[str, Any]:
    def parse_side(size: Any, key: str) -> int:
        if isinstance(size, dict) and size.get("height") != size.get("width"):
            raise ValueError(f"its images must be square, not {size}")
        return int(size[key] if isinstance(size, dict) else size)

    if not config.get("do_center_crop"):
        return {"size": parse_side(config["size"], "height")}
    size = parse_side(config["crop_size"], "height")
    if (shorter_side := parse_side(config["size"], "shortest_edge")) < size:
        raise ValueError(f"its size {shorter_side} must be at least its crop_size {size}")
    return {"size": size, "shorter_side": shorter_side}


def _read_json(model: ModelSource, name: str = "config.json") -> Any:
    return json.loads(model.file(name).read_bytes())


@contextlib.contextmanager
def _raise_as_config_error(model: ModelSource) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SpotError(
            f"The config of {model.name} cannot be read ({error!r}). {_SUPPORTED_KINDS}"
        ) from error
