"""The images of the commonest mistakes, and the unlabelled images that were kept and dropped."""

import base64
import io
import math
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image

from spot_jax.data.dataset import Dataset
from spot_jax.extract.pixels import Crop
from spot_jax.method.trained import SideResult
from spot_jax.report.charts import IMAGES_PER_CELL, ImageGrid, Photo, PhotoGrid
from spot_jax.report.diagnosis import count_confusions
from spot_jax.report.page import Block, Section
from spot_jax.report.predictions import ArmPredictions
from spot_jax.runtime.storage import Location

_MAX_GRID_ROWS = 8
_THUMBNAIL = Crop(96, 1.0, "bicubic")
_LINK_NOTE = " The page links to your files; embed_images=true copies them into it."

type Cells = dict[str, dict[str, np.ndarray]]  # Row indices, by row and column title.


@dataclass(frozen=True)
class ImageRenderer:
    """Shows rows as images, on a page in `directory`.

    Attributes:
      has_pixels: whether the features are the pixels of square images.
      embeds_files: whether the page holds thumbnails of the user's files, or else links to them.
    """

    directory: Location
    has_pixels: bool
    embeds_files: bool

    def build_section(
        self, title: str, text: str, cells: Cells, x: np.ndarray, origins: np.ndarray
    ) -> Section:
        """It is empty if the rows x [N, d], with their `origins` [N], are not images."""
        blocks: list[Block] = []
        if cells and self.has_pixels:
            pixels = {name: {k: x[i] for k, i in row.items()} for name, row in cells.items()}
            blocks.append(ImageGrid(pixels, math.isqrt(x.shape[1])))
        elif cells and any(origins["image"]):
            photos = {
                name: {k: [self._create_photo(*x) for x in origins[i]] for k, i in row.items()}
                for name, row in cells.items()
            }
            blocks.append(PhotoGrid(photos))
            text += "" if self.embeds_files else _LINK_NOTE
        return Section(title, text, blocks)

    def _create_photo(self, row_id: str, image_path: str) -> Photo:
        path = Path(image_path)
        if self.embeds_files and path.is_file():
            buffer = io.BytesIO()
            Image.fromarray(_THUMBNAIL.decode_image(path)[0]).save(buffer, "JPEG")
            encoded = base64.b64encode(buffer.getvalue()).decode()
            return Photo(row_id, f"data:image/jpeg;base64,{encoded}")
        if not isinstance(self.directory, Path) or path.anchor != self.directory.resolve().anchor:
            return Photo(row_id, path.absolute().as_uri())
        relative = Path(os.path.relpath(path, self.directory.resolve())).as_posix()
        return Photo(row_id, f"./{quote(os.fsencode(relative))}")


def build_mistake_section(
    renderer: ImageRenderer, spot: ArmPredictions, dataset: Dataset
) -> Section:
    y, names, cells = spot.outcomes.y, dataset.class_names, {}
    for (true, predicted), count in count_confusions(spot, _MAX_GRID_ROWS):
        is_mistaken = (y == true) & (spot.predicted == predicted)
        cells[f"{names[true]}, predicted as {names[predicted]} ({count})"] = {
            "Mistaken": np.flatnonzero(is_mistaken)[:IMAGES_PER_CELL],
            "The predicted class": np.flatnonzero(y == predicted)[:IMAGES_PER_CELL],
        }
    return renderer.build_section(
        "Mistakes in images",
        "Test images of spot's commonest confusions, beside those of the class that it predicted.",
        cells,
        np.asarray(dataset.test.x),
        dataset.test_origins,
    )


def build_selection_section(renderer: ImageRenderer, side: SideResult, dataset: Dataset) -> Section:
    x, cells = dataset.side.subsample_unlabelled().unlabelled, {}
    assert x is not None
    classes, scores, is_kept = (part[: len(x)] for part in side.decisions)
    order, present = np.argsort(-scores, kind="stable"), np.unique(classes)
    for index in np.unique(np.linspace(0, len(present) - 1, _MAX_GRID_ROWS, dtype=int)):
        rows = order[classes[order] == present[index]]
        kept, name = (
            rows[is_kept[rows]],
            dataset.class_names[dataset.task.num_seen + present[index]],
        )
        cells[f"{name} ({len(kept)} kept)"] = {
            "Kept": kept[:: -(-len(kept) // IMAGES_PER_CELL) or 1],
            "Dropped": rows[~is_kept[rows]][:IMAGES_PER_CELL],
        }
    return renderer.build_section(
        "What was kept",
        "Unlabelled images for evenly spaced unseen classes: some that the class kept, from the "
        "surest down, and those that it came nearest to keeping. No label had a part in this.",
        cells,
        x,
        dataset.side_origins[: len(x)],
    )
