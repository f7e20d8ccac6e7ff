"""Decoding of images and clips into the square crops that a network takes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from spot_jax.extract.base import import_optional
from spot_jax.extract.rgb import (
    convert_to_rgb,
    convert_to_rgb_v1,
    has_16_bit_colour,
    read_16_bit_colour,
)

# An encoder record's `decoding`. Increment it when a file's pixels or sampled frames change.
DECODING_VERSION = 2

# Pillow would pass some other formats, such as EPS, to external programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# No playlists, which could reference other files or URLs.
_VIDEO_CONTAINERS = "avi,mov,matroska,mpeg,mpegts,flv,ogg,asf,gif"


@dataclass(frozen=True)
class Crop:
    """Resizes an image's shorter side and crops the centre, or else stretches it to a square.

    Attributes:
      fraction: timm's transform, in which the shorter side becomes `size` / `fraction`.
      shorter_side: transformers' transform, which rounds the crop's position down.
      white_level: the value of white in images of more than 8 bits, or None to infer it.
      decoding: 1 reproduces the features of encoder records that have no `decoding`.
    """

    size: int
    fraction: float | None
    interpolation: str
    white_level: int | None = None
    decoding: int = DECODING_VERSION
    shorter_side: int | None = None

    def decode_image(self, content: Path | bytes | Image.Image | np.ndarray) -> np.ndarray:
        """The crop as uint8 [1, size, size, 3], after applying the EXIF orientation."""
        if isinstance(content, Path | bytes):
            image = self._read_image(content)
        else:
            original = content if isinstance(content, Image.Image) else Image.fromarray(content)
            image = ImageOps.exif_transpose(original)
        if self.decoding == 1:
            return self._crop_centre(convert_to_rgb_v1(image))[None]
        if image.has_transparency_data and not image.convert("RGBA").getbbox():
            raise ValueError("all its pixels are transparent")
        return self._crop_centre(convert_to_rgb(image, self.white_level))[None]

    def decode_clip(self, content: Path | list[bytes], frames: int) -> np.ndarray:
        """Crops uint8 [F, size, size, 3] at the centres of `frames` equal segments; F <= frames."""
        if isinstance(content, list):
            return np.concatenate(
                [
                    self.decode_image(content[index])
                    for index in _select_frame_indices(len(content), frames)
                ]
            )
        # Many containers do not state their length, or misstate it. The packets that an edit list
        # discards are decoded, but yield no frames.
        with _open_clip(content) as clip:
            packet_count = sum(
                packet.size > 0 and (self.decoding == 1 or not packet.is_discard)
                for packet in clip.demux(video=0)
            )
        indices = _select_frame_indices(packet_count, frames)
        crops, frame_count = self._decode_frames(content, indices)
        if not frame_count:
            raise ValueError("none of its frames can be decoded")
        if len(crops) < len(indices) and self.decoding > 1:  # Such as a cut between key frames.
            crops, _ = self._decode_frames(content, _select_frame_indices(frame_count, frames))
        if not crops:
            raise ValueError(f"only {frame_count} of its {packet_count} frames can be decoded")
        return np.stack(crops)

    def _read_image(self, content: Path | bytes) -> Image.Image:
        Image.init()
        formats = [name for name in _IMAGE_FORMATS if name in Image.OPEN]

        def open_image() -> ImageFile.ImageFile:
            file = content if isinstance(content, Path) else io.BytesIO(content)
            return Image.open(file, formats=formats)

        with open_image() as image:
            if self.decoding > 1 and has_16_bit_colour(image):
                return read_16_bit_colour(open_image, self.white_level)
            image.draft(None, (4 * self.size, 4 * self.size))  # A large JPEG decodes smaller.
            return ImageOps.exif_transpose(image)

    def _decode_frames(self, path: Path, indices: list[int]) -> tuple[list[np.ndarray], int]:
        """The crops at `indices`, and the number of frames decoded up to the last index."""
        crops, frame_count = [], 0
        with _open_clip(path) as clip:
            for frame in clip.decode(video=0):
                if frame_count in indices:
                    image = self._convert_frame(frame).rotate(frame.rotation, expand=True)
                    crops.append(self._crop_centre(image))
                frame_count += 1
                if frame_count > indices[-1]:
                    break
        return crops, frame_count

    def _convert_frame(self, frame: Any) -> Image.Image:
        is_16_bit_grey = frame.format.name.startswith("gray16")
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if self.decoding == 1 or not (is_16_bit_grey or has_alpha):
            return frame.to_image()
        pixels = frame.to_ndarray(format="gray16le" if is_16_bit_grey else "rgba")
        return convert_to_rgb(Image.fromarray(pixels), self.white_level)

    def _crop_centre(self, image: Image.Image) -> np.ndarray:
        original_size, scaled_size = np.array(image.size), np.full(2, self.size)
        if side := int(self.size / self.fraction) if self.fraction else self.shorter_side:
            scaled_size = original_size * side // original_size.min()
        start = (np.round if self.fraction else np.floor)((scaled_size - self.size) / 2)
        # Only the cropped region is resized, so the cost does not grow with the aspect ratio.
        (left, top), (right, bottom) = (
            edge * original_size / scaled_size for edge in (start, start + self.size)
        )
        resampling = Image.Resampling[self.interpolation.upper()]
        return np.asarray(
            image.resize((self.size, self.size), resampling, (left, top, right, bottom))
        )


@contextmanager
def _open_clip(path: Path) -> Iterator[Any]:
    options = {"format_whitelist": _VIDEO_CONTAINERS, "protocol_whitelist": "file"}
    with (
        path.open("rb") as file,
        import_optional("av", "clips").open(file, options=options) as clip,
    ):
        if not clip.streams.video:
            raise ValueError("it has no video")
        yield clip


def _select_frame_indices(frame_count: int, frames: int) -> list[int]:
    if not frame_count:
        raise ValueError("it has no frames")
    return sorted({(2 * n + 1) * frame_count // (2 * frames) for n in range(frames)})
