"""The transformer encoders, against the features that transformers and timm computed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pictures
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from spot_jax.core.linear import normalize_rows
from spot_jax.errors import SpotError
from spot_jax.extract import encode, load_encoder

MODELS = Path(__file__).parents[1] / "data/encoders"
EXPECTED = dict(np.load(MODELS / "expected.npz"))
INPUTS = {
    "image": [MODELS / "wide.png", MODELS / "tall.png"],
    "text": EXPECTED.pop("texts").tolist(),
}
TINY, REAL = ([key for key in EXPECTED if ("/" in key) == is_real] for is_real in (False, True))


def compute_features(kind, model, **options):
    encoder = load_encoder(kind, str(model), **{"precision": "float32"} | options)
    return encoder.embed(list(map(encoder.prepare, INPUTS[kind])))


def compute_min_cosine(actual, expected):
    return np.vecdot(normalize_rows(actual), normalize_rows(expected)).min()


def copy_model(name, directory, **changes):
    shutil.copytree(MODELS / name, directory, dirs_exist_ok=True)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | changes))
    return directory


@pytest.mark.parametrize("key", TINY)
def test_tiny_model_matches_reference(key):
    name, kind = key.split(":")
    actual, expected = compute_features(kind, MODELS / name), EXPECTED[key]
    if kind == "text":
        np.testing.assert_allclose(actual, normalize_rows(expected), atol=1e-5)
    else:  # Resizing only the crop rounds some pixels to another level.
        assert np.linalg.norm(actual - expected) < 0.005 * np.linalg.norm(expected)
    assert compute_min_cosine(actual, expected[::-1]) < 0.999


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("SPOT_TEST_DOWNLOADS"),
    reason="It downloads 1.3 GB from Hugging Face. Set SPOT_TEST_DOWNLOADS=1 to allow that.",
)
@pytest.mark.parametrize("key", REAL)
def test_real_model_matches_reference(key):
    name, kind = key.split(":")
    try:
        actual = compute_features(kind, name, download=True)
    except SpotError as error:
        if "Could not fetch" in str(error):
            pytest.skip(str(error))
        raise
    assert compute_min_cosine(actual, EXPECTED[key]) > 0.9999


def test_bfloat16_products_and_weights_stay_close(tmp_path):
    path = copy_model("siglip", tmp_path) / "model.safetensors"
    save_file({name: x.astype(jnp.bfloat16) for name, x in load_file(path).items()}, path)
    rounded, exact = (
        compute_features("image", tmp_path, precision=x) for x in ("bfloat16", "float32")
    )
    assert (rounded != exact).any()
    assert compute_min_cosine(rounded, EXPECTED["siglip:image"]) > 0.999


def test_sharded_batches_keep_the_order_of_images():
    program = f"""
import json, jax
from pathlib import Path
from spot_jax.extract import load_encoder
encoder = load_encoder("image", {str(MODELS / "vit")!r}, precision="float32")
wide, tall = (encoder.prepare(Path(path)) for path in {list(map(str, INPUTS["image"]))!r})
assert jax.local_device_count() == 3
print(json.dumps(encoder.embed([wide, tall, tall, wide] * 2).tolist()))
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    actual = np.array(json.loads(subprocess.check_output([sys.executable, "-c", program], env=env)))
    assert compute_min_cosine(actual, EXPECTED["vit:image"][[0, 1, 1, 0] * 2]) > 0.9999


def test_clip_is_the_mean_of_its_frames():
    frames = [path.read_bytes() for path in INPUTS["image"]]
    encoder = load_encoder("clip", str(MODELS / "dinov2"), frames=2, precision="float32")
    actual = encoder.embed([encoder.prepare(frames)])
    assert compute_min_cosine(actual, EXPECTED["dinov2:image"].mean(0, keepdims=True)) > 0.9999


@pytest.mark.parametrize("crop", [True, False])
def test_record_restores_the_crop(crop):
    encoder = load_encoder("image", str(MODELS / "clip"), crop=crop)
    pixels = list(map(encoder.prepare, INPUTS["image"]))
    np.testing.assert_array_equal(encode(encoder.record, INPUTS["image"]).x, encoder.embed(pixels))
    stretched = Image.open(INPUTS["image"][0]).resize((32, 32), Image.Resampling.BICUBIC)
    assert np.array_equal(pixels[0][0], stretched) != crop


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("vit", {"model_type": "swin"}, "is a swin, .* SigLIP, CLIP, DINOv2 and ViT .* resnet50"),
        ("timm", {"architecture": "convnext_tiny"}, "is a convnext_tiny, .* supported kinds"),
        ("timm", {"global_pool": "avg"}, "not supported"),
        ("dinov2", {"use_swiglu_ffn": True}, "dinov2 with SwiGLU"),
        ("vit", {"hidden_act": "relu"}, "activation relu"),
        ("vit", {"model_type": "dinov2"}, "does not hold the weights of a dinov2"),
        ("vit", {"model_type": None, "architecture": None}, "supported kinds"),
    ],
)
def test_unsupported_model_is_rejected(name, changes, message, tmp_path):
    with pytest.raises(SpotError, match=message):
        load_encoder("image", str(copy_model(name, tmp_path, **changes)))


def test_text_tower_rejects_options_of_sentence_models(tmp_path):
    for options, message in (({"pooling": "mean"}, "has its own"), ({"max_tokens": 11}, "1 to 10")):
        with pytest.raises(SpotError, match=message):
            load_encoder("text", str(MODELS / "clip"), **options)
    sentences = load_encoder("text", str(pictures.write_text_model(tmp_path)), pooling="cls")
    assert sentences.record["preprocessing"]["pooling"] == "cls"
