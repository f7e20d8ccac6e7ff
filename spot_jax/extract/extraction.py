"""Encoding of inputs into a directory of tables that the config `custom` reads."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from spot_jax.core.progress import log
from spot_jax.data.names import find_names, summarize_names
from spot_jax.data.table import Table, concatenate_tables, find_class_indices
from spot_jax.data.table_writer import check_output, write_table
from spot_jax.data.tables.encoder_record import IMAGE_DIRECTORY_KEY
from spot_jax.errors import SpotError
from spot_jax.extract.base import Encoder, Sample
from spot_jax.extract.cache import VectorCache
from spot_jax.extract.class_texts import PHOTO_TEMPLATE, ClassTexts
from spot_jax.extract.domains import add_domain
from spot_jax.extract.encoders import UnreadableCallback, run_encoder, warn_unreadable
from spot_jax.extract.samples import find_samples
from spot_jax.extract.text_lines import check_no_inline_labels
from spot_jax.extract.text_tables import (
    DEFAULT_COLUMN_NAMES,
    ColumnNames,
)

UNREADABLE_FILE = "unreadable.csv"
_SIDE_TABLES = ("unlabelled", "candidates", "examples")


@dataclass(frozen=True)
class Input:
    """The samples of one output table. `source` names them in messages.

    Attributes:
      templates: for class texts, the templates that the table's encoder record keeps.
      default_texts: the class names, if they have the default template, which may be improved.
    """

    source: str
    kind: str
    samples: Iterable[Sample]
    count: int
    templates: dict[str, str] = field(default_factory=dict)
    default_texts: ClassTexts | None = None

    @classmethod
    def at(cls, path: Path, kind: str, column_names: ColumnNames = DEFAULT_COLUMN_NAMES) -> Input:
        samples = find_samples(path, kind, column_names)
        return cls(str(path), kind, samples, len(samples))

    @classmethod
    def from_classes(
        cls, path: Path, classes: ClassTexts, template: str | None, has_images: bool
    ) -> Input:
        """Without a `template`, texts are unchanged, and names get that of images or none."""
        templates = {"name_template": PHOTO_TEMPLATE if has_images else "{}"}
        templates |= {} if template is None else {classes.template_key: template}
        samples = classes.apply_template(templates)
        _build_metadata_table(str(path), samples).require_class_names()
        is_default = has_images and classes.are_names and template is None
        return cls(
            str(path), "text", samples, len(samples), templates, classes if is_default else None
        )

    def list_labels(self) -> list[str]:
        """The distinct labels, unless the samples are a stream."""
        samples = self.samples if isinstance(self.samples, list) else []
        return list(dict.fromkeys(sample.label for sample in samples if sample.label))


@dataclass(frozen=True)
class Extraction:
    """The encoders and the output location of `spot extract`.

    Attributes:
      load_encoder: loads the encoder of an input kind.
      suffix: the tables' file extension, such as ".parquet".
    """

    output_directory: Path
    load_encoder: Callable[[str], Encoder]
    suffix: str
    overwrite: bool

    def run(self, inputs: dict[str, Input]) -> list[str]:
        """Write one table per input, named after its key, and return the summary lines to print."""
        if "unlabelled" in inputs:
            inputs = inputs | {"unlabelled": _drop_labels(inputs["unlabelled"])}
        paths = {name: self.output_directory / f"{name}{self.suffix}" for name in inputs}
        self._check_inputs(inputs, paths)
        kinds = dict.fromkeys(table_input.kind for table_input in inputs.values())
        encoders = {kind: self.load_encoder(kind) for kind in kinds}
        self.output_directory.mkdir(parents=True, exist_ok=True)
        unreadable: dict[str, list[str]] = {"source": [], "id": [], "reason": []}

        texts: dict[str, dict[int, str]] = {name: {} for name in inputs}

        def encode_input(name: str, table_input: Input, cache: VectorCache) -> Table:
            failed_labels: set[str | None] = set()

            def record_unreadable(sample: Sample, reason: str) -> None:
                failed_labels.add(sample.label)
                if len(unreadable["id"]) < 10:
                    warn_unreadable(sample, reason)
                for column, cell in zip(
                    unreadable, (table_input.source, sample.id, reason), strict=True
                ):
                    unreadable[column].append(cell)

            encoder = encoders[table_input.kind]
            samples = _skip_unclassified_files(table_input.samples, record_unreadable)
            if name in _SIDE_TABLES:
                samples = _record_texts(samples, texts[name])
            table = concatenate_tables(
                run_encoder(
                    encoder,
                    samples,
                    table_input.count,
                    table_input.source,
                    record_unreadable,
                    cache,
                )
            )
            if missing_labels := sorted(filter(None, failed_labels - set(table.labels or ()))):
                write_table(self.output_directory / UNREADABLE_FILE, [unreadable])
                raise SpotError(
                    f"{table_input.source} has no readable {table_input.kind} of the classes "
                    f"{summarize_names(missing_labels)}. "
                    f"{self.output_directory / UNREADABLE_FILE} gives "
                    "each file's reason. Repair or remove those files, and repeat the command to "
                    "resume."
                )
            record, source = encoder.record | table_input.templates, Path(table_input.source)
            if table_input.kind == "image" and source.is_dir():
                relative = os.path.relpath(source.resolve(), self.output_directory.resolve())
                record[IMAGE_DIRECTORY_KEY] = Path(relative).as_posix()
            return replace(table, encoder=record)

        # A later extraction of only the classes must not delete the samples' cache.
        has_samples = "features" in inputs
        cache_path = self.output_directory / f".{'features' if has_samples else 'classes'}-so-far"
        with contextlib.closing(VectorCache(cache_path)) as cache:
            # Tables are written last, so the same command resumes an interrupted extraction.
            tables = {
                name: encode_input(name, table_input, cache) for name, table_input in inputs.items()
            }
            if has_samples and "classes" in inputs:
                tables["classes"] = _improve_template(encoders, inputs, tables)
            for name, table in tables.items():
                _write_output_table(paths[name], table, name != "classes", texts[name])
        lines = [
            f"{paths[name]}: {len(table.x):,} rows, {table.x.shape[1]} wide"
            for name, table in tables.items()
        ]
        if unreadable_count := len(unreadable["id"]):
            write_table(self.output_directory / UNREADABLE_FILE, [unreadable])
            return [
                *lines,
                f"{self.output_directory / UNREADABLE_FILE}: {unreadable_count:,} left out. After "
                "fixing them, add --overwrite to the command: only what has changed is encoded "
                "again.",
            ]
        cache_path.unlink()
        if has_samples:
            (self.output_directory / UNREADABLE_FILE).unlink(missing_ok=True)
        return lines

    def _check_inputs(self, inputs: dict[str, Input], paths: dict[str, Path]) -> None:
        """Validate paths and labels before any model is loaded, since encoding can take hours."""
        sources = [Path(table_input.source).resolve() for table_input in inputs.values()]
        for path in paths.values():
            if any(path.resolve().is_relative_to(source) for source in sources):
                raise SpotError(f"{path} is, or is among, the inputs. Give another --out.")
            check_output(path, self.overwrite)
        for name, table_input in inputs.items():
            if name == "unlabelled" or not isinstance(table_input.samples, list):
                continue
            labelled = [sample for sample in table_input.samples if sample.label is not None]
            if not labelled and name in _SIDE_TABLES:
                raise SpotError(
                    f"{table_input.source} needs a column 'label', or a directory per class."
                )
            if not labelled and "classes" in inputs:
                class_labels = [sample.label or "" for sample in inputs["classes"].samples]
                check_no_inline_labels(table_input.source, table_input.samples, class_labels)
            if not labelled:
                log.warning(
                    "Warning: %s has neither a column 'label' nor a directory per class, so its "
                    "rows can be predicted, but not trained or tested on. See --label-column.",
                    table_input.source,
                )
            elif "classes" in inputs:
                classes = inputs["classes"]
                find_class_indices(
                    _build_metadata_table(table_input.source, labelled),
                    _build_metadata_table(classes.source, classes.samples),
                )


def _improve_template(
    encoders: dict[str, Encoder], inputs: dict[str, Input], tables: dict[str, Table]
) -> Table:
    """The class table. Only one model's towers, on labelled samples, can compare templates."""
    texts, classes, images = inputs["classes"].default_texts, tables["classes"], tables["features"]
    is_shared = len({encoder.record["weights"] for encoder in encoders.values()}) == 1
    if texts and is_shared and (find_names(images.labels or [""], classes.labels or ()) >= 0).all():
        return add_domain(encoders["text"], texts, classes, images)
    return classes


def _build_metadata_table(source: str, samples: Iterable[Sample]) -> Table:
    """The rows, ids and labels of `samples`, with vectors of width 0."""
    rows, ids, labels = zip(*((s.row, s.id, s.label or "") for s in samples), strict=True)
    return Table(source, np.empty((len(rows), 0)), np.array(rows), list(ids), list(labels))


def _skip_unclassified_files(
    samples: Iterable[Sample], on_skip: UnreadableCallback
) -> Iterator[Sample]:
    """Skip and report the files beside the class directories, such as a list of the classes."""
    has_class_directories = isinstance(samples, list) and any(sample.label for sample in samples)
    for sample in samples:
        if has_class_directories and sample.label is None:
            on_skip(sample, "it is not in a class directory")
        else:
            yield sample


def _drop_labels(table_input: Input) -> Input:
    return replace(
        table_input, samples=(replace(sample, label=None) for sample in table_input.samples)
    )


def _record_texts(samples: Iterable[Sample], texts: dict[int, str]) -> Iterator[Sample]:
    for sample in samples:
        if isinstance(sample.content, str):
            texts[sample.row] = sample.content
        yield sample


def _write_output_table(path: Path, table: Table, has_ids: bool, texts: dict[int, str]) -> None:
    """Write the non-empty columns. A file's id is its path; `texts`, by row, identify texts."""
    columns = {"id": table.ids if has_ids else [], "label": table.labels, "group": table.groups}
    columns["text"] = [texts.get(row, "") for row in table.rows.tolist()]
    non_empty_columns = {column: cells for column, cells in columns.items() if any(cells or ())}
    write_table(path, [non_empty_columns | {"features": table.x}], table.encoder)
