"""Reads a model's inputs: numeric tables, or images, clips and texts that need encoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from spot_jax.core.progress import log
from spot_jax.data.side_tables import exclude_text_column, sample_table
from spot_jax.data.table import (
    SUFFIXES,
    KeyColumns,
    Table,
    concatenate_tables,
    read_class_table,
    stream_table,
)
from spot_jax.data.tables.encoder_record import EncoderRecord, check_same_encoder
from spot_jax.data.tables.frames import make_row_table
from spot_jax.data.tables.sheets import SHEET_SUFFIXES
from spot_jax.data.tables.summaries import SummaryRowDetector
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import SpotError
from spot_jax.extract.class_texts import ClassTexts, read_class_texts, read_name_table
from spot_jax.extract.encoders import OpenEncoders
from spot_jax.extract.samples import is_sample, needs_encoding
from spot_jax.extract.text_tables import DEFAULT_COLUMN_NAMES, ColumnNames
from spot_jax.model.base import Model

_SPREADSHEET_SUFFIXES = set(SHEET_SUFFIXES) - {".parquet"}
_NO_ENCODER_HINT = (
    "A model takes images, clips or texts only if it was trained on what spot extract made of "
    "the same kind."
)


@dataclass(frozen=True)
class InputReader:
    """Reads inputs in the format that `model` was trained on.

    Attributes:
      id_column: the name of the id column, if it differs from training.
      titles: the name of the text column, if the user has set it.
    """

    model: Model
    encoders: OpenEncoders
    id_column: str | None = None
    titles: ColumnNames = DEFAULT_COLUMN_NAMES

    @property
    def _keys(self) -> KeyColumns:
        return KeyColumns(*(title or "" for title in self.model.card.keys))

    def stream_rows(self, paths: Sequence[Path]) -> Iterator[Table]:
        """Yields batches of features, in the order of `paths`."""
        record = self.model.card.encoders.get("features")
        raw_paths = [path for path in paths if self._needs_encoding(path, record, self.titles)]
        if record and raw_paths:
            if len(raw_paths) < len(paths):
                raise SpotError(f"Give either tables of features, or {record['kind']}s, not both.")
            yield from self.encoders.stream(record, raw_paths, self.titles)
            return
        keys, required_keys = self._keys, ["id"] if self.id_column else []
        keys = exclude_text_column(
            keys._replace(id=self.id_column or keys.id), self.model.expected_features
        )
        for path in paths:
            detector = SummaryRowDetector()
            is_spreadsheet = split_reference(path)[0].suffix.lower() in _SPREADSHEET_SUFFIXES
            for batch in stream_table(path, self.model.expected_features, keys, required_keys):
                check_same_encoder(record, batch.encoder, "the model's features", str(path))
                if is_spreadsheet:
                    detector.add_batch(batch)
                if len(paths) > 1:  # Ids as in `stream_encoded`. Some files may lack labels.
                    ids, labels = [f"{path}/{row_id}" for row_id in batch.ids], [""] * len(batch.x)
                    batch = replace(batch, ids=ids, labels=batch.labels or labels)
                yield batch
            _warn_if_encoder_unknown(record, batch)
            if (totals_row := detector.find_summary_row()) and not totals_row.may_be_coincidence:
                log.warning(
                    "Warning: %s: %s. If it is not a sample, remove it.",
                    path,
                    totals_row.description,
                )

    def read_features(self, samples: Any) -> np.ndarray:
        """Features [N, d] from rows, texts, images, or paths that `stream_rows` accepts."""
        record = self.model.card.encoders.get("features")
        column_names = list(getattr(samples, "columns", ()))
        if (
            record
            and record["kind"] == "text"
            and "text" in column_names
            and "encoder" not in column_names
        ):
            samples = samples["text"]
        if (inputs := to_sample_list(samples)) is None:
            table = make_row_table(samples, expected=self.model.expected_features, source="X")
            check_same_encoder(record, table.encoder, "the model's features", "X")
            return table.x
        paths = [path for path in inputs if isinstance(path, Path)]
        if len(paths) == len(inputs) and not any(
            self._needs_encoding(path, record) for path in paths
        ):
            return concatenate_tables(self.stream_rows(paths)).x
        return self.encode_inputs("features", inputs)

    def encode_inputs(self, role: str, inputs: list[Any]) -> np.ndarray:
        """Encodes `inputs` with the model's encoder for `role`: "features" or "classes"."""
        if not (record := self.model.card.encoders.get(role)):
            raise SpotError(f"This model's {role} must be given as numbers. {_NO_ENCODER_HINT}")
        return self.encoders.vectors(record, inputs)

    def encode_classes(self, classes: ClassTexts, source: str) -> Table:
        """The vectors of class names or texts, under the template that the model's had."""
        samples = classes.apply_template(self.model.card.encoders.get("classes", {}))
        vectors = self.encode_inputs("classes", [sample.content for sample in samples])
        table = Table.of(source, vectors, [sample.label for sample in samples])
        return replace(table, rows=np.array([sample.row for sample in samples]))

    def read_side_table(self, source: str, path: Path) -> Table:
        """Reads side information. `source` is one of `data.side.SOURCES`."""
        reader = replace(self, titles=self.titles._replace(required=False))
        return (sample_table if source == "unlabelled" else concatenate_tables)(
            reader.stream_rows([path])
        )

    def read_classes(self, path: Path) -> Table:
        """Reads one vector per class, from a table of vectors or of texts."""
        record = self.model.card.encoders.get("classes")
        if (self._needs_encoding(path, record) or read_name_table(path)) and record:
            return self.encode_classes(read_class_texts(path), str(path))
        table = read_class_table(path, self.model.expected_vectors, ignore=self._keys.ignore)
        check_same_encoder(record, table.encoder, "the model's class vectors", str(path))
        _warn_if_encoder_unknown(record, table)
        return table

    def _needs_encoding(
        self, path: Path, record: EncoderRecord | None, titles: ColumnNames = DEFAULT_COLUMN_NAMES
    ) -> bool:
        if not split_reference(path)[0].exists():
            raise SpotError(f"There is no file or directory {path}.")
        if (
            is_raw := needs_encoding(path, record["kind"] if record else None, titles)
        ) and not record:
            raise SpotError(f"{path} is not a table ({', '.join(SUFFIXES)}). {_NO_ENCODER_HINT}")
        return is_raw


def to_sample_list(value: Any) -> list[Any] | None:
    """One or more texts, images or paths as a list, or None for any other value."""
    if is_sample(value):
        return [value]
    is_flat = isinstance(value, list | tuple) or getattr(value, "ndim", 0) in (1, 4)
    return list(value) if is_flat and is_sample(next(iter(value), None)) else None


def _warn_if_encoder_unknown(record: EncoderRecord | None, table: Table) -> None:
    if record and not table.encoder:
        log.warning(
            "Warning: %s does not record its encoder. The model needs the vectors of %s.",
            table.source,
            record["model"],
        )
