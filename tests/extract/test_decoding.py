"""Bit depths, transparency, trimmed clips, and the records that select their decoding."""

import json
import shutil
import struct
import zlib

import av
import numpy as np
import pandas as pd
import pictures
import pytest
from PIL import Image

from spot_jax.cli import main
from spot_jax.data.table import read_table
from spot_jax.errors import SpotError
from spot_jax.extract import check_same_encoder, encode, load_encoder, rebuild_encoder
from spot_jax.extract.base import Sample
from spot_jax.extract.cache import VectorCache, compute_cache_key
from spot_jax.extract.pixels import Crop

CROP = Crop(32, 1.0, "bilinear")  # The identity on 32 x 32 images.
GREY = np.arange(1024).reshape(32, 32) // 4
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], axis=2)
MASK = GREY.T < 128


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = pictures.write_image_model(tmp_path_factory.mktemp("resnet"))
    config = json.loads((directory / "config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = 1.0
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def load_v1_record(kind, model_directory):
    record = load_encoder(kind, model_directory, frames=4).record
    record["preprocessing"].pop("decoding", None)
    return record


def scale_values(values, white_level):
    return np.rint(values * (white_level / 255))


def make_shape(level):
    return np.dstack([np.full((32, 32, 3), level), 255 * MASK]).astype(np.uint8)


def write_16_bit_png(path, values):
    """Pillow cannot write several 16-bit channels."""
    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    body = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))


def write_video(path, codec, pixel_format, frames, first_pts=0, skipped_packets=0):
    with av.open(path, "w") as clip:
        stream = clip.add_stream(codec, rate=25, width=32, height=32, pix_fmt=pixel_format)
        stream.codec_context.gop_size = 20
        if codec == "libx264":
            stream.codec_context.options = {"x264-params": "scenecut=0:bframes=0:qp=1"}
        packets = []
        for pts, frame in enumerate(frames, first_pts):
            frame.pts = pts
            packets += stream.encode(frame)
        clip.mux([*packets, *stream.encode()][skipped_packets:])
    return path


def make_ramp_frames():
    """Frame n has the grey level 6 n."""
    return [av.VideoFrame.from_image(Image.new("RGB", (32, 32), (6 * n,) * 3)) for n in range(40)]


def get_frame_indices(crops):
    return np.rint(crops.mean(axis=(1, 2, 3)) / 6).tolist()


@pytest.mark.parametrize("white_level", [255, 1023, 4095, 65535])
@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint16), ("tiff", np.int32)])
def test_grey_values_keep_their_range(tmp_path, white_level, suffix, dtype):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(scale_values(GREY, white_level).astype(dtype)).save(path)
    np.testing.assert_array_equal(CROP.decode_image(path)[0, ..., 0], GREY)


@pytest.mark.parametrize("white_level", [255, 4095, 65535])
def test_16_bit_colour_values_keep_their_range(tmp_path, white_level):
    values, alpha = scale_values(COLOUR, white_level), np.full((32, 32), 65535)
    for channels, expected in (
        (values, COLOUR),
        (np.dstack([values, alpha]), COLOUR),
        (np.dstack([values[..., 0], alpha]), np.dstack([GREY] * 3)),
    ):
        write_16_bit_png(tmp_path / "a.png", channels)
        np.testing.assert_array_equal(CROP.decode_image(tmp_path / "a.png")[0], expected)
    for compression in ("raw", "deflate"):
        encoder = av.CodecContext.create("tiff", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 32, 32, "rgb48le"
        encoder.options = {"compression_algo": compression}
        (packet,) = encoder.encode(av.VideoFrame.from_ndarray(values.astype(np.uint16), "rgb48le"))
        np.testing.assert_array_equal(CROP.decode_image(bytes(packet))[0], COLOUR)


@pytest.mark.parametrize(("level", "background"), [(255, 0), (235, 0), (0, 255)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_background_contrasts_with_the_foreground(tmp_path, level, background, mode):
    Image.fromarray(make_shape(level)).convert(mode).save(tmp_path / "a.png")
    actual = CROP.decode_image(tmp_path / "a.png")[0, ..., 0]
    np.testing.assert_array_equal(actual, np.where(MASK, level, background))


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        ((GREY - 100).astype(np.int32), "pixel value -100"),
        (GREY.astype(np.float32), "--white-level"),
        (np.zeros((32, 32, 4), np.uint8), "transparent"),
    ],
)
def test_image_without_a_defined_appearance_is_rejected(pixels, message):
    with pytest.raises(ValueError, match=message):
        CROP.decode_image(pixels)


def test_white_level_is_recorded_and_applied(tmp_path, model_directory):
    Image.fromarray(np.full((32, 32), 200, np.uint16)).save(tmp_path / "dark.png")
    arguments = [f"--images={tmp_path}/dark.png", f"--image-model={model_directory}"]
    assert main(["extract", *arguments, "--white-level=1000", f"--out={tmp_path}/out"]) == 0
    encoder = rebuild_encoder(read_table(tmp_path / "out/features.parquet").encoder)
    assert (encoder.prepare(tmp_path / "dark.png") == 51).all()
    assert (encoder.prepare(np.full((32, 32), 400, np.float32)) == 102).all()
    with pytest.raises(ValueError, match="1001, above --white-level=1000"):
        encoder.prepare(np.full((32, 32), 1001, np.uint16))


def test_trimmed_clip_is_sampled_over_its_visible_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", "libx264", "yuv420p", make_ramp_frames(), first_pts=-16)
    assert get_frame_indices(CROP.decode_clip(path, frames=4)) == [19, 25, 31, 37]


def test_clip_cut_between_key_frames_is_sampled_over_its_decodable_frames(tmp_path):
    frames = make_ramp_frames()
    path = write_video(tmp_path / "a.mkv", "libx264", "yuv420p", frames, skipped_packets=4)
    assert get_frame_indices(CROP.decode_clip(path, frames=4)) == [22, 27, 32, 37]


@pytest.mark.parametrize(
    ("pixels", "pixel_format", "expected"),
    [(make_shape(255), "bgra", 255 * MASK), (GREY.astype(np.uint16), "gray16le", GREY)],
)
def test_video_frames_are_converted_like_images(tmp_path, pixels, pixel_format, expected):
    frame = av.VideoFrame.from_ndarray(pixels, pixel_format)
    path = write_video(tmp_path / "a.mkv", "ffv1", pixel_format, [frame])
    np.testing.assert_array_equal(CROP.decode_clip(path, frames=1)[0, ..., 0], expected)


def test_v1_record_keeps_its_decoding(tmp_path, model_directory):
    encoder = rebuild_encoder(load_v1_record("image", model_directory))
    values = scale_values(GREY, 4095).astype(np.uint16)
    np.testing.assert_array_equal(encoder.prepare(values)[0, ..., 0], values // 257)
    write_16_bit_png(tmp_path / "a.png", 16 * COLOUR)
    np.testing.assert_array_equal(encoder.prepare(tmp_path / "a.png")[0], COLOUR // 16)
    assert (encoder.prepare(make_shape(255)) == 255).all()
    path = write_video(tmp_path / "a.mp4", "libx264", "yuv420p", make_ramp_frames(), first_pts=-16)
    crops = rebuild_encoder(load_v1_record("clip", model_directory)).prepare(path)
    assert get_frame_indices(crops) == [21, 31]


def test_v1_features_are_neither_reused_nor_mixed(tmp_path, model_directory):
    path, record = tmp_path / "a.png", load_v1_record("image", model_directory)
    Image.fromarray(GREY.astype(np.uint16)).save(path)
    (tmp_path / "out").mkdir()
    cache = VectorCache(tmp_path / "out/.features-so-far")
    cache.put({compute_cache_key(record, Sample("a.png", path, 1)): encode(record, [path]).x[0]})
    cache.close()
    arguments = [f"--images={path}", f"--image-model={model_directory}", f"--out={tmp_path}/out"]
    assert main(["extract", *arguments]) == 0
    table = read_table(tmp_path / "out/features.parquet")
    expected = encode(record, [Image.fromarray(GREY.astype(np.uint8))])
    np.testing.assert_allclose(table.x, expected.x, rtol=1e-5)
    with pytest.raises(SpotError, match="decoding 2 against 1"):
        check_same_encoder(record, table.encoder, "the model", "the table")


@pytest.mark.parametrize("option", ["--images", "--test", "--examples"])
def test_class_without_readable_files_is_an_error(tmp_path, model_directory, capsys, option):
    (tmp_path / "intact/cat").mkdir(parents=True)
    Image.fromarray(COLOUR.astype(np.uint8)).save(tmp_path / "intact/cat/a.png")
    shutil.copytree(tmp_path / "intact", tmp_path / "corrupt")
    (tmp_path / "corrupt/dog").mkdir()
    (tmp_path / "corrupt/dog/a.png").write_text("no image")
    inputs = {"--images": tmp_path / "intact", option: tmp_path / "corrupt"}
    command = ["extract", f"--image-model={model_directory}", f"--out={tmp_path}/out"]
    command += [f"{name}={path}" for name, path in inputs.items()]
    assert main(command) == 1
    assert "no readable image of the classes 'dog'" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "out/unreadable.csv").id.tolist() == ["dog/a.png"]
    assert not list((tmp_path / "out").glob("*.parquet"))
    shutil.copy(tmp_path / "intact/cat/a.png", tmp_path / "corrupt/dog")
    assert main(command) == 0
