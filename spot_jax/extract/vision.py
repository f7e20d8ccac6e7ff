"""The image and clip encoder: a pretrained network with its own preprocessing."""

from functools import partial

import numpy as np

from spot_jax.errors import SpotError
from spot_jax.extract.base import Encoder, ModelSource, import_optional
from spot_jax.extract.model_config import read_architecture, read_image_preprocessing
from spot_jax.extract.networks import load_network
from spot_jax.extract.pixels import DECODING_VERSION, Crop
from spot_jax.runtime.devices import select_matmul_dtype

_MIN_IMAGES_PER_BATCH = 32
_MAX_FRAMES = 256


def load_vision_encoder(
    model: ModelSource,
    frames: int | None,
    white_level: int | None,
    decoding: int = DECODING_VERSION,
    *,
    crop: bool = True,
    precision: str = "auto",
) -> Encoder:
    """Load a clip encoder that averages `frames` frames, or an image encoder if it is None.

    Args:
      white_level, decoding: as in `Crop`.
      crop: whether to apply the model's centre crop, if it has one.
      precision: of a transformer's products: "auto", "float32" or "bfloat16".
    """
    if frames is not None and not (isinstance(frames, int) and 1 <= frames <= _MAX_FRAMES):
        raise SpotError(f"A clip takes from 1 to {_MAX_FRAMES} frames, not {frames}.")
    if white_level is not None and white_level < 1:
        raise SpotError(f"--white-level must be positive, not {white_level}.")
    if decoding not in range(1, DECODING_VERSION + 1):
        raise SpotError(f"The encoder record has decoding={decoding}. Upgrade spot_jax to use it.")
    if frames:
        import_optional("av", "clips")
    architecture, preprocessing = read_architecture(model, "image"), read_image_preprocessing(model)
    if not crop:
        preprocessing = {
            k: x for k, x in preprocessing.items() if k not in ("crop", "shorter_side")
        }
    size = preprocessing["size"]
    network = load_network(model, architecture, select_matmul_dtype(precision), size)
    mean, std = (np.float32([[[preprocessing[key]]]]) for key in ("mean", "std"))
    compute_features = network.compile(lambda pixels: (pixels / 255 - mean) / std)

    def embed(samples: list[np.ndarray]) -> np.ndarray:
        ends = np.cumsum([len(sample) for sample in samples])
        by_sample = np.split(compute_features(np.concatenate(samples)), ends[:-1])
        return np.stack([vectors.mean(axis=0) for vectors in by_sample])

    transform = Crop(
        size,
        preprocessing.get("crop"),
        preprocessing["interpolation"],
        white_level,
        decoding,
        preprocessing.get("shorter_side"),
    )
    if decoding > 1:
        preprocessing["decoding"] = decoding
    if white_level:
        preprocessing["white_level"] = white_level
    batch_size = _MIN_IMAGES_PER_BATCH + -_MIN_IMAGES_PER_BATCH % network.batch_size
    if not frames:
        record = model.build_record("image", network.path, preprocessing)
        return Encoder(record, transform.decode_image, embed, batch_size)
    record = model.build_record("clip", network.path, preprocessing | {"frames": frames})
    decode_clip = partial(transform.decode_clip, frames=frames)
    return Encoder(record, decode_clip, embed, max(batch_size // frames, 4))
