"""Conversion of images of any mode and bit depth to 8-bit RGB."""

import re
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFile, ImageOps

_BIT_DEPTHS = range(8, 33, 2)
_MIN_CONTRAST = 64  # Mean distance from white, of 255, that a foreground needs on white.
_RAW_MODE_16_BIT = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def convert_to_rgb(image: Image.Image, white_level: int | None) -> Image.Image:
    """Scale to 8 bits, and composite on white, or on black if the foreground is nearly white.

    Args:
      white_level: the value that maps to 255 in an image of more than 8 bits per channel.
    """
    if image.mode == "F" and white_level is None:
        raise ValueError("its pixels are floating-point numbers. Give --white-level")
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image), white_level))
    if not image.has_transparency_data:
        return image.convert("RGB")
    pixels = np.asarray(image.convert("RGBA"))
    alpha, contrast = pixels[..., 3], 255 - pixels[..., :3].min(axis=2)
    is_light = alpha.any() and np.average(contrast, weights=alpha) < _MIN_CONTRAST
    return _composite_on_background(image, "black" if is_light else "white")


def convert_to_rgb_v1(image: Image.Image) -> Image.Image:
    """The conversion of encoder records without `decoding`, which stored models depend on."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, with no known range")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    return (
        _composite_on_background(image, "white")
        if image.has_transparency_data
        else image.convert("RGB")
    )


def has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow will drop the low byte of each value. `image` must not be loaded yet."""
    return any(_RAW_MODE_16_BIT.search(str(tile.args)) for tile in image.tile)


def read_16_bit_colour(
    open_image: Callable[[], ImageFile.ImageFile], white_level: int | None
) -> Image.Image:
    """Scale a 16-bit colour file to 8 bits, and apply its EXIF orientation.

    Pillow decodes only the high bytes. Decoding in the opposite byte order gives the low bytes.
    """

    def swap_byte_order(raw_mode: str) -> str:
        if raw_mode == "LA;16B":  # There is no "LA;16L". This puts the low byte into channel 0.
            return "ARGB"
        return raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]

    with open_image() as high, open_image() as low:
        is_grey = "LA;16B" in str(low.tile[0].args)
        low.tile = [
            tile._replace(
                args=(swap_byte_order(tile.args[0]), *tile.args[1:])
                if isinstance(tile.args, tuple)
                else swap_byte_order(str(tile.args))
            )
            for tile in low.tile
        ]
        pixels, low_bytes = (np.array(ImageOps.exif_transpose(image)) for image in (high, low))
    values = 256 * pixels[..., :3].astype(np.uint16) + low_bytes[..., : 1 if is_grey else 3]
    pixels[..., :3] = _scale_to_8_bits(values, white_level)
    return Image.fromarray(pixels)


def _scale_to_8_bits(values: np.ndarray, white_level: int | None) -> np.ndarray:
    """Without `white_level`, the smallest of `_BIT_DEPTHS` that holds the values sets the range."""
    minimum, maximum = values.min().item(), values.max().item()
    if not minimum >= 0:
        raise ValueError(f"it has the pixel value {minimum}. Convert it to values of 0 or more")
    if white_level is None:
        white_level = next(2**depth - 1 for depth in _BIT_DEPTHS if maximum < 2**depth)
    if maximum > white_level:
        raise ValueError(f"it has the pixel value {maximum}, above --white-level={white_level}")
    return np.rint(values * np.float32(255 / white_level)).astype(np.uint8)


def _composite_on_background(image: Image.Image, background: str) -> Image.Image:
    canvas = Image.new("RGBA", image.size, background)
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")
