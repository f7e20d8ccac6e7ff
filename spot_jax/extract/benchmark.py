"""Encodes a benchmark's images in the row order of its published features file."""

import contextlib
import shutil
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np

from spot_jax.config import load_config, resolve
from spot_jax.core.progress import log
from spot_jax.data.benchmarks.xlsa import CLASS_NAMES_KEY, ROW_NAMES_KEY
from spot_jax.data.files import FileResolver
from spot_jax.data.names import NameIndex
from spot_jax.data.table import concatenate_tables
from spot_jax.data.table_writer import write_table
from spot_jax.data.tables.matfile import MatFile
from spot_jax.data.tables.text import read_text
from spot_jax.errors import SpotError
from spot_jax.extract.base import Encoder, Sample
from spot_jax.extract.cache import VectorCache
from spot_jax.extract.encoders import run_encoder
from spot_jax.extract.samples import find_samples

_SPLITS_FILE, _SPLITS_PATTERN = "att_splits.mat", "*_splits.mat"
_CUB_LIST_FILE = "images.txt"


def find_published_features(reference: str, may_download: bool) -> Path:
    """The features file `reference`, or that of the bundled config of this name."""
    if reference.lower().endswith(".mat"):
        return Path(reference).expanduser()
    data = resolve(load_config(reference)).data
    if data.format != "xlsa17":
        raise SpotError(f"--benchmark must name an image benchmark, such as cub, not {reference}.")
    files = FileResolver(data, may_download)
    files.ensure_available(data.features)
    return files.resolve_path(data.features)


def list_benchmark_samples(features_path: Path, directory: Path) -> list[Sample]:
    """The image under `directory` of each row of the features file, labelled with its number."""
    if not features_path.is_file():
        raise SpotError(f"There is no file {features_path}.")
    file = MatFile(features_path, ("labels",), (ROW_NAMES_KEY,))
    labels = file.get_indices("labels", 2**31, "the labels") + 1
    paths = [sample.content for sample in find_samples(directory, "image")]
    if names := file.get_strings(ROW_NAMES_KEY, "row"):
        paths = _match_file_names(names, paths, directory)
    else:
        paths = _assign_by_class(labels, paths, features_path.with_name(_SPLITS_FILE), directory)
    return [
        Sample(path.relative_to(directory).as_posix(), path, row, str(label))
        for row, (path, label) in enumerate(zip(paths, labels, strict=True), 1)
    ]


def write_benchmark(
    encoder: Encoder, samples: list[Sample], features_path: Path, output_path: Path
) -> None:
    """Writes the features to `output_path`, and copies the splits files beside it."""

    def raise_unreadable(sample: Sample, reason: str) -> None:
        raise SpotError(f"{sample.id} is unreadable: {reason}. Repair it, and repeat the command.")

    output_path.parent.mkdir(parents=True, exist_ok=True)
    cache_path = output_path.with_name(f".{output_path.stem}-so-far")
    with contextlib.closing(VectorCache(cache_path)) as cache:
        table = concatenate_tables(
            run_encoder(encoder, samples, len(samples), output_path.name, raise_unreadable, cache)
        )
    labels = np.array(table.labels, np.int32)
    columns = {"features": table.x, "labels": labels, ROW_NAMES_KEY: table.ids}
    write_table(output_path, [columns], encoder.record)
    cache_path.unlink()
    for path in features_path.parent.glob(_SPLITS_PATTERN):
        if not (destination := output_path.with_name(path.name)).exists():
            shutil.copyfile(path, destination)


def _match_file_names(names: list[str], paths: list[Path], directory: Path) -> list[Path]:
    """By the file's name, and among equal ones by its directory's."""
    paths_by_name, matches = defaultdict(list), []
    for path in paths:
        paths_by_name[path.name].append(path)
    for name in map(PurePosixPath, names):
        candidates = paths_by_name[name.name]
        candidates = (
            candidates
            if len(candidates) < 2
            else [x for x in candidates if x.parent.name == name.parent.name]
        )
        if len(candidates) != 1:
            raise SpotError(
                f"{directory} must have one image {name.name}, but has {len(candidates)}."
            )
        matches += candidates
    return matches


def _assign_by_class(
    labels: np.ndarray, paths: list[Path], splits_path: Path, directory: Path
) -> list[Path]:
    """Gives each row the next image in its class's directory, which has its name or its number."""
    names = MatFile(splits_path, (), (CLASS_NAMES_KEY,)).get_strings(CLASS_NAMES_KEY, "class")
    index = NameIndex(names or [str(label) for label in range(1, labels.max() + 1)])
    lists = [x / _CUB_LIST_FILE for x in (directory, directory.resolve().parent)]
    if list_path := next(filter(Path.is_file, lists), None):
        ranks = {PurePosixPath(x).name: n for n, x in enumerate(read_text(list_path).split())}
        paths = sorted((x for x in paths if x.name in ranks), key=lambda x: ranks[x.name])
    else:
        log.warning(
            "Warning: the features file has no '%s', so each class's images are taken by name. "
            "The seen classes' test images may differ from the official ones.",
            ROW_NAMES_KEY,
        )
        paths = sorted(paths, key=lambda x: x.name)
    paths_by_label = defaultdict(list)
    for path in paths:
        for class_index in index.find_matches(path.parent.name)[:1]:
            paths_by_label[class_index + 1].append(path)
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        if len(paths_by_label[label]) != count:
            raise SpotError(
                f"{directory} has {len(paths_by_label[label])} images in directories named "
                f"'{names[label - 1] if names else label}', but that class has {count} rows."
            )
    return [paths_by_label[label].pop(0) for label in labels]
