"""Converts a safetensors checkpoint of transformers or timm to the params of `Transformer`."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from spot_jax.core.types import Params
from spot_jax.extract.base import import_optional

_CUBIC_COEFFICIENT = -0.75  # PyTorch's bicubic interpolation; Pillow and JAX use -0.5.


class Layout(NamedTuple):
    """A checkpoint's names, by those of `Transformer`.

    Attributes:
      roots: the possible prefixes of all names, since a model with a head nests its backbone.
      top: of the parts outside the blocks. A name that starts with "/" has no root.
      block: of a block's parts, after `block_prefix`. "inputs" joins query, key and value.
    """

    roots: tuple[str, ...]
    top: dict[str, str]
    block_prefix: str
    block: dict[str, str]


_PERCEPTRON = {"hidden": "mlp.fc1", "projection": "mlp.fc2"}
_TOWER_BLOCK = _PERCEPTRON | {
    "attention_norm": "layer_norm1",
    "perceptron_norm": "layer_norm2",
    "output": "self_attn.out_proj",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
}
_POOLER = _PERCEPTRON | {
    "inputs": "attention.in_proj_",
    "output": "attention.out_proj",
    "perceptron_norm": "layernorm",
    "probe": "probe",
}
_VIT_ATTENTION = {
    "output": "attention.output.dense",
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
}
_VIT_TOP = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
}
_TIMM_NORMS = {"attention_norm": "norm1", "perceptron_norm": "norm2"}
_IMAGE_TOP = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "norm": "post_layernorm",
}
_TEXT_TOP = {
    "vocabulary": "embeddings.token_embedding.weight",
    "positions": "embeddings.position_embedding.weight",
    "norm": "final_layer_norm",
}
_CLIP_IMAGE_TOP = _IMAGE_TOP | {
    "class_token": "embeddings.class_embedding",
    "input_norm": "pre_layrnorm",
    "head": "/visual_projection",
}
LAYOUTS = {
    f"{family}-{tower}": Layout((root,), top, "encoder.layers.{}.", _TOWER_BLOCK)
    for family, tower, root, top in (
        ("siglip", "image", "vision_model.", _IMAGE_TOP | {"pooler": "head."}),
        ("siglip", "text", "text_model.", _TEXT_TOP | {"head": "head"}),
        ("clip", "image", "vision_model.", _CLIP_IMAGE_TOP),
        ("clip", "text", "text_model.", _TEXT_TOP | {"head": "/text_projection"}),
    )
} | {
    "vit-image": Layout(
        ("", "vit."),
        _VIT_TOP,
        "encoder.layer.{}.",
        _VIT_ATTENTION
        | {"attention_norm": "layernorm_before", "perceptron_norm": "layernorm_after"}
        | {"hidden": "intermediate.dense", "projection": "output.dense"},
    ),
    "dinov2-image": Layout(
        ("", "dinov2."),
        _VIT_TOP,
        "encoder.layer.{}.",
        _VIT_ATTENTION
        | _TIMM_NORMS
        | _PERCEPTRON
        | {"output_scale": "layer_scale1.lambda1", "projection_scale": "layer_scale2.lambda1"},
    ),
    "timm-image": Layout(
        ("",),
        {
            "patches": "patch_embed.proj",
            "class_token": "cls_token",
            "positions": "pos_embed",
            "norm": "norm",
        },
        "blocks.{}.",
        _TIMM_NORMS
        | _PERCEPTRON
        | {"inputs": "attn.qkv.", "output": "attn.proj"}
        | {"output_scale": "ls1.gamma", "projection_scale": "ls2.gamma"},
    ),
}


def read_transformer_params(path: Path, layout: Layout, image_size: int | None = None) -> Params:
    """The params in float32. An image model's position codes are resized for `image_size`.

    Raises:
      ValueError: with the name of a missing tensor.
    """
    with import_optional("safetensors", "images").safe_open(path, "numpy") as file:
        checkpoint = _Checkpoint(file)
        roots = (x for x in layout.roots if x + layout.top["positions"] in checkpoint.names)
        root = next(roots, layout.roots[0])
        params = checkpoint.read_parts(root, layout.top)
        blocks: list[Params] = []
        while not blocks or checkpoint.has_prefix(root + layout.block_prefix.format(len(blocks))):
            prefix = root + layout.block_prefix.format(len(blocks))
            blocks.append(checkpoint.read_parts(prefix, layout.block))
    positions = params["positions"] = params["positions"].reshape(-1, params["positions"].shape[-1])
    if image_size:
        kernel = params["patches"]["kernel"] = params["patches"]["kernel"].transpose(0, 2, 3, 1)
        start = int("class_token" in params)
        grid = _resize_positions(positions[start:], image_size // kernel.shape[1])
        params["positions"] = np.vstack([positions[:start], grid])
    stacked = jax.tree.map(lambda *parts: np.stack(parts)[:-1], *blocks)
    return params | {"blocks": stacked, "last_block": blocks[-1]}


class _Checkpoint:
    """An open safetensors file."""

    def __init__(self, file: Any) -> None:
        self._file, self.names = file, set(file.keys())

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)

    def read_parts(self, prefix: str, names: dict[str, str]) -> Params:
        parts: Params = {}
        for part, name in names.items():
            name = name[1:] if name.startswith("/") else prefix + name
            if part == "pooler":
                parts[part] = self.read_parts(name, _POOLER)
            elif part in ("vocabulary", "positions", "class_token", "probe"):
                parts[part] = self._read_tensor(name)
            elif part == "inputs":
                kernels, biases = (np.split(x, 3) for x in self._read_layer(name).values())
                for key, *layer in zip(("query", "key", "value"), kernels, biases, strict=True):
                    parts[key] = dict(zip(("kernel", "bias"), layer, strict=True))
            elif not part.endswith("_scale"):
                key = "scale" if part.endswith("norm") else "kernel"
                parts[part] = self._read_layer(f"{name}.", key)
            elif name in self.names:  # LayerScale is folded into the layer before it.
                scale, layer = self._read_tensor(name), parts[part.removesuffix("_scale")]
                layer.update(kernel=scale[:, None] * layer["kernel"], bias=scale * layer["bias"])
        return parts

    def _read_layer(self, prefix: str, key: str = "kernel") -> Any:
        weight = self._read_tensor(f"{prefix}weight")
        has_bias = f"{prefix}bias" in self.names
        bias = self._read_tensor(f"{prefix}bias") if has_bias else np.zeros(len(weight), "f4")
        return {key: weight, "bias": bias}

    def _read_tensor(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"they lack {name}.")
        return np.asarray(self._file.get_tensor(name), np.float32)


def _resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
    """Interpolates the codes [S², d] of a square grid to [side², d], as transformers does."""
    stored_side = math.isqrt(len(positions))
    centres = (np.arange(side) + 0.5) * stored_side / side - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t, a = np.abs(centres[:, None] - taps), _CUBIC_COEFFICIENT
    weights = np.where(t <= 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    is_tap = taps.clip(0, stored_side - 1)[..., None] == np.arange(stored_side)
    matrix = np.vecmat(weights, is_tap).astype(np.float32)
    grid = positions.reshape(stored_side, stored_side, -1)
    return np.einsum("ai,bj,ijd->abd", matrix, matrix, grid, optimize=True).reshape(side**2, -1)
