"""Saves tiny random encoders with transformers and timm, and the features that those compute.

It also records the real models' features of the same inputs. Run it from the repository's root,
after `pip install ".[benchmarks]"`: PYTHONPATH=benchmarks python tests/data/encoders/make.py
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from reference_encoders import encode_reference_texts, load_image_reference
from safetensors.torch import save_file

DIRECTORY = Path(__file__).parent
REAL_MODELS = (
    "google/siglip-base-patch16-224",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "timm/vit_small_patch14_dinov2.lvd142m",
)
TEXTS = ["A photo of a red disc.", "blue", "black and yellow stripes " * 20]
WORDS = ["<unk>", "</s>", "<s>", "a", "photo", "of", "disc", "stripes"]
WORDS += ["red", "green", "blue", "yellow", "black"]
SIZES = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 3}
IMAGE = SIZES | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
TEXT = SIZES | {"intermediate_size": 16, "vocab_size": len(WORDS), "max_position_embeddings": 10}
TEXT |= {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 1}
SQUARE, CROPPED = {"height": 32, "width": 32}, {"shortest_edge": 36}


def write_images():
    """Smooth random colours, in a wide and a tall image whose margins are odd."""
    rng, paths = np.random.default_rng(0), [DIRECTORY / "wide.png", DIRECTORY / "tall.png"]
    for path, size in zip(paths, ((79, 50), (45, 64)), strict=True):
        colours = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        colours.resize(size, Image.Resampling.BICUBIC).save(path)
    return paths


def randomize_weights(model):
    """Initial biases and gains are constant, which would hide a misplaced one."""
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        parameter.data = is_gain + 0.3 * torch.randn_like(parameter)
    return model


def write_tokenizer(directory):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": word, "special": True} | flags for n, word in enumerate(WORDS[:3])
        ],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 2], "sep": ["</s>", 1]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: n for n, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps(config | {"model_max_length": 10}))


def write_transformers_models():
    towers, t = {"vision_config": IMAGE, "text_config": TEXT}, transformers
    crop = {"size": CROPPED, "crop_size": SQUARE}
    models = {
        "siglip": (t.SiglipModel(t.SiglipConfig(**towers)), t.SiglipImageProcessor(size=SQUARE)),
        "clip": (
            t.CLIPModel(t.CLIPConfig(**towers, projection_dim=8)),
            t.CLIPImageProcessor(**crop),
        ),
        "vit": (
            t.ViTForImageClassification(t.ViTConfig(**IMAGE)),
            t.ViTImageProcessor(size=SQUARE),
        ),
        "dinov2": (  # Its position codes are for a larger image.
            t.Dinov2Model(t.Dinov2Config(**SIZES, image_size=56, patch_size=8, mlp_ratio=2)),
            t.BitImageProcessor(**crop),
        ),
    }
    for name, (model, processor) in models.items():
        randomize_weights(model).save_pretrained(DIRECTORY / name)
        processor.save_pretrained(DIRECTORY / name)
        if name in ("siglip", "clip"):
            write_tokenizer(DIRECTORY / name)
    return list(models)


def write_timm_model():
    sizes = {"embed_dim": 12, "depth": 3, "img_size": 32, "patch_size": 8, "init_values": 1.0}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic"}
    preprocessing |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3], "num_classes": 0}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": sizes, "num_classes": 0}
    (DIRECTORY / "timm").mkdir(exist_ok=True)
    save_file(randomize_weights(model).state_dict(), DIRECTORY / "timm/model.safetensors")
    (DIRECTORY / "timm/config.json").write_text(
        json.dumps(config | {"pretrained_cfg": preprocessing})
    )
    return "timm"


def main():
    torch.manual_seed(0)
    paths, expected = write_images(), {"texts": TEXTS}
    tiny = {x: str(DIRECTORY / x) for x in (*write_transformers_models(), write_timm_model())}
    for key, name in (tiny | {name: name for name in REAL_MODELS}).items():
        expected[f"{key}:image"] = load_image_reference(name, backend="pil")(paths)
        if "siglip" in key or "clip" in key:
            expected[f"{key}:text"] = encode_reference_texts(name, TEXTS)
    np.savez(DIRECTORY / "expected.npz", **expected)


if __name__ == "__main__":
    main()
