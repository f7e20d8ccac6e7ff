import av
import jax
import numpy as np
import pictures
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from spot_jax.errors import SpotError
from spot_jax.extract import load_encoder, resnet
from spot_jax.extract.pixels import Crop

CROP = Crop(32, 0.875, "bicubic")
IMAGE = pictures.draw_image("red disc", np.random.default_rng(0))


def compute_reference_features(weights, x, stages, depth):
    """The ResNet of the original paper, in NumPy, with PyTorch's layout and padding."""

    def extract_windows(x, size, stride, fill=0):
        padded = np.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def apply_layer(x, convolution, norm, stride):
        kernel = weights[f"{convolution}.weight"]
        y = np.einsum("nchwij,ocij->nohw", extract_windows(x, kernel.shape[-1], stride), kernel)
        gain, bias, mean, variance = (
            weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * gain + bias

    x = apply_layer(x.transpose(0, 3, 1, 2), "conv1", "bn1", 2).clip(0)
    x = extract_windows(x, 3, 2, -np.inf).max(axis=(-1, -2))
    for stage, block_count in enumerate(stages, 1):
        for block_index in range(block_count):
            name = f"layer{stage}.{block_index}."
            stride = 2 if (stage > 1 and not block_index) else 1
            strides, y = (stride, 1) if depth == 2 else (1, stride, 1), x
            for n, layer_stride in enumerate(strides, 1):
                y = apply_layer(
                    y if n == 1 else y.clip(0), f"{name}conv{n}", f"{name}bn{n}", layer_stride
                )
            if y.shape != x.shape:
                x = apply_layer(x, f"{name}downsample.0", f"{name}downsample.1", stride)
            x = (x + y).clip(0)
    return x.mean(axis=(2, 3))


def test_bottleneck_resnet_matches_numpy_reference(monkeypatch):
    shape = ((2, 1, 1), 3)
    monkeypatch.setitem(resnet.RESNETS, "small", shape)
    weights = pictures.make_resnet_weights(*shape)
    x = np.random.default_rng(0).normal(size=(2, 37, 40, 3)).astype(np.float32)
    apply = jax.jit(resnet.ResNet("small").apply)
    actual = apply({"params": resnet.convert_timm_weights(weights)}, x)
    expected = compute_reference_features(weights, x, *shape)
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


def test_image_is_normalised_with_config_mean_and_std(tmp_path):
    encoder = load_encoder("image", str(pictures.write_image_model(tmp_path)))
    pixels = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    x = (pixels / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.25, 0.3]
    frame_features = compute_reference_features(
        pictures.make_resnet_weights((2, 2, 2, 2), 2), x, (2, 2, 2, 2), 2
    )
    expected = np.stack([frame_features[:2].mean(axis=0), frame_features[2:].mean(axis=0)])
    actual = encoder.embed([pixels[:2], pixels[2:]])
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", b"resnet18", b"resnet34", "weights of a resnet34: they lack layer1.2"),
        ("config.json", b"resnet18", b"vit_base", "is a vit_base, which is not supported"),
        ("config.json", b"pretrained_cfg", b"other", "cannot be read .*pretrained_cfg"),
        ("model.safetensors", b"{", b"", "does not hold the weights"),
    ],
)
def test_incompatible_model_is_rejected(tmp_path, file, old, new, message):
    path = pictures.write_image_model(tmp_path) / file
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(SpotError, match=message):
        load_encoder("image", str(tmp_path))


def save_and_crop(directory, image, name="a.png", **options):
    image.save(directory / name, **options)
    return CROP.decode_image(directory / name)[0].astype(int)


@pytest.mark.parametrize(
    ("size", "resized", "corner"), [((56, 48), (42, 36), (5, 2)), ((20, 91), (36, 163), (2, 66))]
)
def test_crop_is_centre_of_resized_image(tmp_path, size, resized, corner):
    image = IMAGE.resize(size)
    expected = image.resize(resized, Image.Resampling.BICUBIC).crop(
        (*corner, *np.add(corner, 32).tolist())
    )
    assert np.abs(save_and_crop(tmp_path, image) - np.asarray(expected)).max() <= 1


def test_image_modes_and_exif_orientation_decode_to_equivalent_rgb(tmp_path):
    grey = IMAGE.convert("L")
    grey_16_bit = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    half_transparent, half_white = IMAGE.convert("RGBA"), IMAGE.copy()
    half_transparent.paste((0, 0, 0, 0), (0, 0, 28, 48))
    half_white.paste((255, 255, 255), (0, 0, 28, 48))
    rotated_exif = Image.Exif()
    rotated_exif[0x0112] = 6
    for image, options, expected in (
        (grey, {}, grey.convert("RGB")),
        (grey_16_bit, {}, grey.convert("RGB")),
        (half_transparent, {}, half_white),
        (IMAGE.convert("CMYK"), {"name": "a.tiff"}, IMAGE),
        (IMAGE.rotate(90, expand=True), {"exif": rotated_exif}, IMAGE),
    ):
        np.testing.assert_array_equal(
            save_and_crop(tmp_path, image, **options), save_and_crop(tmp_path, expected)
        )


@pytest.mark.parametrize(
    ("suffix", "frame_count", "expected"),
    [("avi", 20, [2, 7, 12, 17]), ("mkv", 20, [2, 7, 12, 17]), ("mp4", 3, [0, 1, 2])],
)
def test_clip_frames_are_evenly_spaced(tmp_path, suffix, frame_count, expected):
    frames = [Image.new("RGB", (48, 32), (12 * n,) * 3) for n in range(frame_count)]
    pictures.write_clip(tmp_path / f"a.{suffix}", frames)
    crops = CROP.decode_clip(tmp_path / f"a.{suffix}", frames=4)
    assert np.round(crops.mean(axis=(1, 2, 3)) / 12).tolist() == expected


def test_playlist_is_rejected_as_clip(tmp_path):
    pictures.write_clip(tmp_path / "a.avi", [IMAGE])
    (tmp_path / "list.avi").write_text("ffconcat version 1.0\nfile a.avi\n")
    with pytest.raises(av.FFmpegError):
        CROP.decode_clip(tmp_path / "list.avi", frames=1)


def test_mean_pooling_ignores_padding(tmp_path):
    encoder = load_encoder("text", str(pictures.write_text_model(tmp_path)))
    texts = ["Red", "a blue disc", "red " * 256 + "blue"]
    sums = [
        sum(
            pictures.make_word_vectors()[pictures.WORDS.index(word)]
            for word in text.lower().split()[:256]
        )
        for text in texts
    ]
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose(
        encoder.embed(list(map(encoder.prepare, texts))), expected, atol=1e-5
    )
