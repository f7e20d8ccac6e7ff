"""Options and helpers of the commands that load a model."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from spot_jax.errors import SpotError

if TYPE_CHECKING:
    from spot_jax.model.base import Model
    from spot_jax.model.inputs import InputReader


def parse_local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} must be a local path")
    return Path(os.path.expanduser(text))


def parse_positive_int(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def build_model_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's model directory, DIR/model; it may be a gs:// path")
    add(
        "--out",
        type=parse_local_path,
        metavar="FILE",
        required=True,
        help="the table to write: .csv, .tsv, .parquet, .npz or .mat",
    )
    add("--overwrite", action="store_true", help="replace an output that is already there")
    add("--id-column", metavar="TITLE", help="the column of row names, if not as in training")
    for part in ("generator", "classifier"):
        add(f"--{part}", metavar="FILE.py:NAME", help=f"your own {part}, if the model asks for it")
    return parser


def add_encoder_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag in ("--image-model", "--text-model"):
        add(flag, metavar="MODEL", help="the encoder's directory or hub name, if it has moved")
    add("--text-column", metavar="TITLE", help="of a table of texts (default: text)")
    add("--download", action="store_true", help="fetch missing encoders from the Hugging Face hub")


def build_reader(model: Model, options: argparse.Namespace) -> InputReader:
    from spot_jax.extract.encoders import OpenEncoders
    from spot_jax.extract.text_tables import ColumnNames
    from spot_jax.model.inputs import InputReader

    kind = model.card.encoders.get("features", {}).get("kind")
    if options.text_column and kind != "text":
        raise SpotError("--text-column is for a model of the texts that spot extract encoded.")
    encoder_overrides = {
        "image": options.image_model,
        "clip": options.image_model,
        "text": options.text_model,
    }
    encoders = OpenEncoders(options.download, encoder_overrides)
    return InputReader(model, encoders, options.id_column, ColumnNames(text=options.text_column))


def open_model(options: argparse.Namespace, inputs: Iterable[Path], training: bool) -> Model:
    """Loads the model, after checking that `inputs` exist and that --out overwrites none."""
    from spot_jax.data.table_writer import check_output
    from spot_jax.data.tables.text import split_reference

    for path, _ in map(split_reference, inputs):
        if not path.exists():
            raise SpotError(f"There is no file or directory {path}.")
        if options.out.exists() and options.out.samefile(path):
            raise SpotError(f"{options.out} is an input. Give another --out.")
    check_output(options.out, options.overwrite)

    from spot_jax.model.files import load_model
    from spot_jax.runtime import storage

    return load_model(
        storage.parse_location(options.model), training, options.generator, options.classifier
    )
