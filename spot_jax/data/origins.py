"""Each row's id and image file, which only the report and the exported tables read."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spot_jax.data.tables.encoder_record import IMAGE_DIRECTORY_KEY
from spot_jax.data.tables.text import split_reference
from spot_jax.data.tables.types import Table

# A structured array [N] of these is indexed together with its rows. "image" is empty if unknown.
_ORIGIN = np.dtype([("id", object), ("image", object)])


def create_origins(ids: Sequence[str], directory: Path | None = None) -> np.ndarray:
    """For rows whose `ids` are the paths of their images under any `directory`."""
    origins = np.empty(len(ids), _ORIGIN)
    origins["id"] = ids
    origins["image"] = [f"{directory}{os.sep}{x}" for x in ids] if directory else ""
    return origins


def number_origins(indices: np.ndarray) -> np.ndarray:
    """For rows that have no ids but their numbers, from 1."""
    return create_origins([str(index + 1) for index in indices.tolist()])


def read_origins(table: Table) -> np.ndarray:
    """`spot extract` records the images' directory relative to the table's."""
    if not isinstance(relative := (table.encoder or {}).get(IMAGE_DIRECTORY_KEY), str):
        return create_origins(table.ids)
    parent = split_reference(Path(table.source))[0].resolve().parent
    return create_origins(table.ids, Path(os.path.normpath(parent / relative)))
