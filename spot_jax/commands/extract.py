"""`spot extract`: encodes images, clips or texts as the tables that the config `custom` reads."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spot_jax.commands.model_options import parse_local_path
from spot_jax.errors import SpotError

if TYPE_CHECKING:
    from spot_jax.extract.base import Encoder
    from spot_jax.extract.extraction import Input

_SIDE_HELP = {
    "unlabelled": "samples of any classes, without labels",
    "candidates": "samples from an outside source, whose labels may be wrong",
    "examples": "a few trusted samples of unseen classes",
}
_EXTRA_TABLES = ("test", *_SIDE_HELP)


def run(program: str, arguments: Sequence[str]) -> None:
    options = _build_parser(program).parse_args(arguments)
    has_extra_tables = any(getattr(options, name) for name in _EXTRA_TABLES)
    has_samples = options.images or options.clips or options.texts or options.tfds
    if not has_samples and (has_extra_tables or not options.classes):
        raise SpotError("Give one of --images, --clips, --texts and --tfds, or only --classes.")
    if options.template is not None and not options.classes:
        raise SpotError("--template makes the texts of --classes. Give that too.")
    if not options.benchmark:
        _extract_tables(options)
    elif options.images and not (has_extra_tables or options.classes):
        _extract_benchmark(options)
    else:
        raise SpotError("--benchmark takes --images alone: its files have the classes and splits.")


def _extract_tables(options: argparse.Namespace) -> None:
    from spot_jax.extract import default_models
    from spot_jax.extract.class_texts import read_class_texts
    from spot_jax.extract.extraction import Extraction, Input
    from spot_jax.extract.text_tables import ColumnNames

    titles = ColumnNames(options.label_column, options.text_column)
    classes = read_class_texts(options.classes, titles) if options.classes else None
    inputs, image_model, text_model = _list_inputs(options), options.image_model, options.text_model
    if not (inputs or image_model or text_model):
        image_model = default_models.find_extracted_image_model(options.out)
    has_images = inputs["features"].kind != "text" if inputs else bool(image_model)
    if classes:
        if has_images:
            image_model, text_model = default_models.choose_model_pair(
                image_model, text_model, options.download
            )
        classes = classes.match_labels(label for x in inputs.values() for label in x.list_labels())
        class_input = Input.from_classes(options.classes, classes, options.template, has_images)
        inputs = {"classes": class_input} | inputs
    load_encoder = partial(_load_encoder, options, image_model, text_model)
    extraction = Extraction(options.out, load_encoder, f".{options.format}", options.overwrite)
    print(*extraction.run(inputs), sep="\n")


def _extract_benchmark(options: argparse.Namespace) -> None:
    from spot_jax.data.table_writer import check_output
    from spot_jax.extract import benchmark

    path = options.out if options.out.suffix.lower() == ".mat" else options.out / "features.mat"
    check_output(path, options.overwrite)
    published_path = benchmark.find_published_features(options.benchmark, options.download)
    if path.resolve() == published_path.resolve():
        raise SpotError(f"{path} gives the order of the rows. Give another --out.")
    samples = benchmark.list_benchmark_samples(published_path, options.images)
    encoder = _load_encoder(options, options.image_model, None, "image")
    benchmark.write_benchmark(encoder, samples, published_path, path)
    print(f"{path}: {len(samples):,} rows")
    print(f"Train with --config.data.dir={path.parent} --config.data.features={path.name}")


def _list_inputs(options: argparse.Namespace) -> dict[str, Input]:
    """The samples of each table other than the classes'."""
    from spot_jax.extract.base import import_optional
    from spot_jax.extract.extraction import Input
    from spot_jax.extract.text_tables import ColumnNames

    sources = {name: source for name in _EXTRA_TABLES if (source := getattr(options, name))}
    if options.tfds:
        import_optional("tensorflow_datasets", "tfds")
        from spot_jax.extract.tfds import PreparedDataset

        prepared = PreparedDataset(options.tfds)
        return {
            name: Input(f"{options.tfds}:{split}", prepared.kind, *prepared.samples(split))
            for name, split in ({"features": options.split} | sources).items()
            if split
        }
    paths_by_kind = {"image": options.images, "clip": options.clips, "text": options.texts}
    return {
        name: Input.at(
            Path(os.path.expanduser(source)),
            kind,
            ColumnNames(options.label_column, options.text_column, name not in _SIDE_HELP),
        )
        for kind, path in paths_by_kind.items()
        if path
        for name, source in ({"features": path} | sources).items()
    }


def _load_encoder(
    options: argparse.Namespace, image_model: str | None, text_model: str | None, kind: str
) -> Encoder:
    from spot_jax.extract.default_models import IMAGE_MODEL, TEXT_MODEL
    from spot_jax.extract.encoders import load_encoder

    return load_encoder(
        kind,
        (text_model or TEXT_MODEL) if kind == "text" else (image_model or IMAGE_MODEL),
        options.download,
        options.frames,
        pooling=options.text_pooling,
        prefix=options.text_prefix,
        max_tokens=options.text_max_tokens,
        white_level=options.white_level,
        crop=options.crop,
        precision=options.precision,
    )


def _build_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        program,
        description="Turn images, clips or texts into features, and class descriptions into "
        "class vectors. The same command resumes a stopped extraction.",
        epilog="Then: spot train --config=custom --config.data.dir=DIR",
        allow_abbrev=False,
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--images", type=parse_local_path, metavar="DIR", help="images, in a directory per class")
    add("--clips", type=parse_local_path, metavar="DIR", help="videos, in a directory per class")
    add(
        "--texts",
        type=parse_local_path,
        metavar="PATH",
        help="a table of 'label' and 'text', or directories",
    )
    add("--tfds", metavar="NAME", help="a prepared TFDS data set, or its directory")
    add = parser.add_argument
    add("--split", default="train", help="of the TFDS data set (default: %(default)s)")
    add("--test", metavar="PATH", help="test samples of the same kind, or a TFDS split")
    for name, help_text in _SIDE_HELP.items():
        add(f"--{name}", metavar="PATH", help=f"likewise, {help_text}")
    add(
        "--classes",
        type=parse_local_path,
        metavar="FILE",
        help="a .txt file of class names, or a table of each class's 'label' and 'text'",
    )
    add(
        "--template",
        metavar="TEXT",
        help="a class's text, with {} for its name (default for images: 'a photo of a {}.', "
        "with the images' domain if that classifies them better)",
    )
    add(
        "--benchmark",
        metavar="NAME",
        help="encode --images in the row order of a config such as cub, or of a features .mat file",
    )
    for role in ("label", "text"):
        add(f"--{role}-column", metavar="TITLE", help=f"of the tables of texts (default: {role})")
    add(
        "--out",
        type=parse_local_path,
        metavar="DIR",
        required=True,
        help="the directory for the tables",
    )
    add("--format", default="parquet", choices=("parquet", "csv", "tsv", "npz", "mat"))
    add(
        "--image-model",
        metavar="MODEL",
        help="a directory or hub name (default: SigLIP with --classes, and otherwise ResNet-50)",
    )
    add(
        "--text-model",
        metavar="MODEL",
        help="likewise (default: the image model's text tower if it has one, or else MiniLM)",
    )
    add("--no-crop", dest="crop", action="store_false", help="resize whole images to a square")
    add(
        "--precision",
        default="auto",
        choices=("auto", "float32", "bfloat16"),
        help="of an image transformer (default: bfloat16 where the hardware has it)",
    )
    add("--text-pooling", metavar="NAME", help="mean, cls, max or lasttoken (default: the model's)")
    add("--text-prefix", metavar="TEXT", help="put before every text (default: the model's)")
    add("--text-max-tokens", type=int, metavar="N", help="kept of each text (default: the model's)")
    add(
        "--white-level",
        type=int,
        metavar="N",
        help="the value of white in images of more than 8 bits (default: inferred per image)",
    )
    add("--frames", type=int, default=8, help="averaged for each clip (default: %(default)s)")
    add("--download", action="store_true", help="fetch missing models from the Hugging Face hub")
    add("--overwrite", action="store_true", help="replace tables that are already in --out")
    return parser
