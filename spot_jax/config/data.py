"""The `data.*` settings. `docs/data.md` explains the keys."""

import os
import re
from functools import cache

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from spot_jax.config.defaults import base_config
from spot_jax.config.ranges import FRACTION, NON_NEGATIVE, Range, Settings, make_closed_range
from spot_jax.errors import SpotError

_XLSA17 = ("https://datasets.d2.mpi-inf.mpg.de/xian/xlsa17.zip", "xlsa17/data")
_CVPR18 = ("https://datasets.d2.mpi-inf.mpg.de/xian/cvpr18xian.zip", "cvpr18xian/data")
_I3D = "https://drive.google.com/open?id=15Fge1p6a4ZZ7ZQCXYzPSFSQXN8XvZrAe"

FORMATS = ("xlsa17", "glyphs", "symbols", "tables")
RANGES: dict[str, Range] = {
    "data.num_splits": make_closed_range(1, 100),
    "data.split_seed": NON_NEGATIVE,
    "data.unseen_share": FRACTION,
    "data.first_label": make_closed_range(0, 1),
}


def _build_common_config() -> ConfigDict:
    """The keys that every data set has, with their defaults."""
    return ConfigDict(
        {
            "splits": placeholder(str),
            "num_splits": 10,
            "split_seed": 0,
            "unseen_share": 0.2,
            "section": "",
            "descriptions": placeholder(str),
            "class_names": placeholder(str),
            "unlabelled": placeholder(str),
            "candidates": placeholder(str),
            "examples": placeholder(str),
        }
    )


def demo_config(name: str, recipe: str = "default") -> ConfigDict:
    """`base_config` for the letters that are rendered at run time."""
    config = base_config(name, recipe)
    config.data = _build_common_config()
    config.data.update(format="glyphs", section=name)
    return config


def symbols_config(name: str, recipe: str = "default") -> ConfigDict:
    """`demo_config` for the symbols, with unlabelled images under the recipe `default` only."""
    config = demo_config(name, recipe)
    config.data.update(format="symbols", unlabelled=None if recipe == "default" else "none")
    return config


def custom_config(name: str, recipe: str = "default") -> ConfigDict:
    """`base_config` for user-supplied tables. `docs/own-data.md` explains the keys."""
    config = base_config(name, recipe)
    config.data = _build_common_config()
    config.data.update(
        format="tables",
        section=name,
        dir="",
        features=placeholder(str),
        classes=placeholder(str),
        test=placeholder(str),
        labels=placeholder(str),
        test_labels=placeholder(str),
        label_column="label",
        id_column="id",
        group_column="group",
        ignore_column=placeholder(str),
        keep_column=placeholder(str),
        first_label=placeholder(int),
    )
    return config


def benchmark_config(name: str, folder: str, recipe: str = "default") -> ConfigDict:
    """`base_config` for the benchmark whose files the public archive keeps in `folder`."""
    url, archive_root = _CVPR18 if folder == "FLO" else _XLSA17
    config = base_config(name, recipe)
    if config.recipe == "default":
        config.generator.name = "wgan+gaussian"
    config.data = _build_common_config()
    config.data.update(
        format="xlsa17",
        folder=folder,
        dir=placeholder(str),
        features="res101.mat",
        splits="att_splits.mat",
        section=folder,
        classes=placeholder(str),
        groups="none",
        group_pattern=placeholder(str),
        url=url,
        archive_folder=f"{archive_root}/{folder}",
    )
    return config


def video_config(
    name: str, section: str, group_pattern: str, recipe: str = "default"
) -> ConfigDict:
    """`benchmark_config` for the layout of the public I3D features, in the directory `name`.

    Args:
      section: the data set's name in Xu's and TruZe's files.
      group_pattern: matches the part of a clip's name that identifies its source video.
    """
    config = benchmark_config(name, name, recipe)
    config.data.update(
        features="i3d.mat",
        splits="split_*/att_splits.mat",
        section=section,
        unseen_share=0.5,
        groups="auto",
        group_pattern=group_pattern,
        url=_I3D,
        archive_folder="",
    )
    return config


@cache
def get_known_keys() -> set[str]:
    """The union of the `data` keys of all formats."""
    return {*benchmark_config("", "").data, *custom_config("").data}


def resolve_data(data: Settings) -> Settings:
    """Fill in `data.dir` and the defaults of missing keys, and validate `data.group_pattern`."""
    defaults_by_format = {"xlsa17": benchmark_config("", "").data, "tables": custom_config("").data}
    defaults = defaults_by_format.get(data["format"], _build_common_config())
    data = defaults.to_dict() | data
    try:
        re.compile(data.get("group_pattern") or "")
    except re.error as error:
        raise SpotError(f"data.group_pattern is not a regular expression: {error}.") from None
    if "folder" in data and not data["dir"]:
        root = os.environ.get("SPOT_DATA_DIR") or "data"  # As a Path, gs:// would lose a slash.
        return data | {"dir": f"{root.rstrip('/')}/{data['folder']}"}
    return data
