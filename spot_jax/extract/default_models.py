"""Chooses the encoders that `spot extract` uses where the user names none."""

from pathlib import Path

from spot_jax.data.table import stream_table
from spot_jax.data.table_writer import SUFFIXES
from spot_jax.extract.base import ModelSource
from spot_jax.extract.model_config import has_text_tower
from spot_jax.extract.text_config import MEAN_POOLED_EXPORTS

SHARED_MODEL = "google/siglip-base-patch16-224"
IMAGE_MODEL, TEXT_MODEL = "timm/resnet50.a1_in1k", MEAN_POOLED_EXPORTS[0]


def choose_model_pair(
    image_model: str | None, text_model: str | None, may_download: bool
) -> tuple[str, str]:
    """The models of images and of their classes' texts: one with both towers, if possible."""
    if image_model and text_model:
        return image_model, text_model
    name = image_model or text_model or SHARED_MODEL
    if name == SHARED_MODEL or (
        name != TEXT_MODEL and has_text_tower(ModelSource(name, "images", may_download))
    ):
        return name, name
    return image_model or IMAGE_MODEL, text_model or TEXT_MODEL


def find_extracted_image_model(directory: Path) -> str | None:
    """The encoder of the images or clips that an earlier extraction wrote to `directory`."""
    for path in filter(Path.is_file, (directory / f"features{suffix}" for suffix in SUFFIXES)):
        record = next(stream_table(path)).encoder
        if record and record["kind"] != "text":
            return str(record["model"])
    return None
