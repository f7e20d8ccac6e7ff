"""Loading an encoder from a model name or an encoder record, and running it over samples."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from spot_jax.core.progress import Progress, log
from spot_jax.data.table import Table, concatenate_tables
from spot_jax.data.tables.encoder_record import EncoderRecord, check_same_encoder
from spot_jax.environment import count_usable_cores
from spot_jax.errors import SpotError, build_unknown_name_error
from spot_jax.extract.base import COMMIT_PATTERN, Encoder, ModelSource, Sample
from spot_jax.extract.cache import VectorCache, compute_cache_key
from spot_jax.extract.model_config import has_text_tower
from spot_jax.extract.samples import collect_samples
from spot_jax.extract.sentences import load_text_encoder
from spot_jax.extract.text_config import (
    MEAN_POOLED_EXPORTS,
    TOWER_POOLING,
    TextConfig,
    read_text_config,
)
from spot_jax.extract.text_tables import DEFAULT_COLUMN_NAMES, ColumnNames

INPUT_KINDS = ("image", "clip", "text")

UnreadableCallback = Callable[[Sample, str], None]


def load_encoder(
    kind: str,
    model: str,
    download: bool = False,
    frames: int = 8,
    *,
    revision: str | None = None,
    pooling: str | None = None,
    prefix: str | None = None,
    max_tokens: int | None = None,
    white_level: int | None = None,
    crop: bool = True,
    precision: str = "auto",
) -> Encoder:
    """Load the encoder of `kind` "image", "clip" or "text" from a directory or a hub name.

    Args:
      download: whether a model that is not in the hub's cache may be fetched.
      frames: the number of frames whose vectors are averaged per clip.
      revision: a commit on the hub.
      pooling, prefix, max_tokens: override a text model's config unless None.
      white_level: the value of white in images of more than 8 bits. None infers it per image.
      crop, precision: as in `load_vision_encoder`.
    """
    if kind not in INPUT_KINDS:
        raise build_unknown_name_error("kind of encoder", kind, INPUT_KINDS)
    if kind == "text":
        source = ModelSource(model, "text", download, revision).pin_revision("tokenizer.json")
        if model in MEAN_POOLED_EXPORTS or not has_text_tower(source):
            return load_text_encoder(source, read_text_config(source, pooling, prefix, max_tokens))
        if pooling:
            raise SpotError(f"--text-pooling is for sentence models, and {model} has its own.")
        from spot_jax.extract.text_tower import load_text_tower

        return load_text_tower(source, prefix or "", max_tokens)
    from spot_jax.extract.vision import load_vision_encoder

    source = ModelSource(model, "images", download, revision).pin_revision("config.json")
    frame_count = frames if kind == "clip" else None
    return load_vision_encoder(source, frame_count, white_level, crop=crop, precision=precision)


def rebuild_encoder(
    record: EncoderRecord, download: bool = False, model: str | None = None
) -> Encoder:
    """Load the encoder of `record`, from the location `model` if given. Raises if it changed.

    The record's preprocessing takes precedence over the model's config and the current defaults.
    """
    name, kind, preprocessing = model or record["model"], record["kind"], record["preprocessing"]
    if kind not in INPUT_KINDS:
        raise build_unknown_name_error("kind of encoder", kind, INPUT_KINDS)
    is_pinned = not model and COMMIT_PATTERN.fullmatch(str(record.get("revision")))
    revision = record["revision"] if is_pinned else None
    if kind == "text":
        config = TextConfig(
            str(preprocessing.get("pooling")),
            str(preprocessing.get("prefix", "")),
            preprocessing.get("tokens"),
            preprocessing.get("lowercase", False),
        )
        source = ModelSource(name, "text", download, revision)
        if config.pooling == TOWER_POOLING:
            from spot_jax.extract.text_tower import load_text_tower

            encoder = load_text_tower(source, config.prefix, config.max_tokens)
        else:
            encoder = load_text_encoder(source, config)
    else:
        from spot_jax.extract.vision import load_vision_encoder

        encoder = load_vision_encoder(
            ModelSource(name, "images", download, revision),
            preprocessing.get("frames", 1) if kind == "clip" else None,
            preprocessing.get("white_level"),
            preprocessing.get("decoding", 1),
            crop="crop" in preprocessing or "shorter_side" in preprocessing,
        )
    check_same_encoder(record, encoder.record, "the one on record", f"What is now at {name}")
    return encoder


def encode(
    record: EncoderRecord, paths: Iterable[Any], download: bool = False, model: str | None = None
) -> Table:
    """Concatenate the batches of `stream_encoded` into one table."""
    return concatenate_tables(stream_encoded(record, paths, download, model))


def stream_encoded(
    record: EncoderRecord, paths: Iterable[Any], download: bool = False, model: str | None = None
) -> Iterator[Table]:
    """Encode images, clips or texts, or their directories or files, as batches of ids and vectors.

    The encoder comes from `rebuild_encoder`. An id is a file's relative path, or a text's id or
    line number. Labels are the top-level subdirectories' names or the column `label`: "" for a
    sample without one, and None if no sample has one. An unreadable file is skipped with a
    warning; it is an error if all files are unreadable.
    """
    return OpenEncoders(download, {record["kind"]: model}).stream(record, paths)


@dataclass
class OpenEncoders:
    """Rebuilds each record's encoder on first use, and caches it. The cache is not pickled.

    Attributes:
      download: whether a model that is not in the hub's cache may be fetched.
      moved: the current location of an encoder's files, by input kind.
    """

    download: bool = False
    moved: dict[str, str | None] = field(default_factory=dict)
    _open: list[tuple[EncoderRecord, Encoder]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": []}

    def get_encoder(self, record: EncoderRecord) -> Encoder:
        for cached_record, encoder in self._open:
            if cached_record == record:
                return encoder
        location = self.moved.get(record["kind"])
        if record["preprocessing"].get("pooling") == TOWER_POOLING:  # One directory has both.
            location = location or self.moved.get("image")
        encoder = rebuild_encoder(record, self.download, location)
        self._open.append((record, encoder))
        return encoder

    def stream(
        self,
        record: EncoderRecord,
        inputs: Iterable[Any],
        column_names: ColumnNames = DEFAULT_COLUMN_NAMES,
    ) -> Iterator[Table]:
        """Yield batches like `stream_encoded`, with the cached encoder."""
        samples, source = collect_samples(inputs, record["kind"], column_names)
        has_labels = any(sample.label is not None for sample in samples)
        for batch in run_encoder(
            self.get_encoder(record), samples, len(samples), source, warn_unreadable
        ):
            yield replace(batch, labels=batch.labels if has_labels else None, groups=None)

    def vectors(self, record: EncoderRecord, inputs: Iterable[Any]) -> np.ndarray:
        """Vectors [N, d]. An unreadable sample raises, since only the index identifies a row."""

        def raise_unreadable(sample: Sample, reason: str) -> None:
            raise SpotError(f"The {record['kind']} {sample.id} cannot be encoded: {reason}.")

        (samples, source) = collect_samples(inputs, record["kind"])
        encoder = self.get_encoder(record)
        contents = [sample.content for sample in samples]
        if len(samples) > encoder.batch_size or not all(isinstance(x, str) for x in contents):
            return concatenate_tables(
                run_encoder(encoder, samples, len(samples), source, raise_unreadable)
            ).x
        # Starting threads would take as long as encoding a text does.
        return encoder.encode_contents(contents)


def warn_unreadable(sample: Sample, reason: str) -> None:
    log.warning("Warning: left out %s: %s", sample.id, reason)


def run_encoder(
    encoder: Encoder,
    samples: Iterable[Sample],
    sample_count: int,
    source: str,
    on_unreadable: UnreadableCallback,
    cache: VectorCache | None = None,
) -> Iterator[Table]:
    """Encode in order, while threads decode the next batch. Missing labels and groups are ""."""
    progress, processed_count, has_output = Progress(source, 0, sample_count, "sample"), 0, False
    try:
        for batch in _prefetch_batches(encoder, iter(samples), cache):
            vectors, inputs = {}, {}
            for index, (sample, _, pending) in enumerate(batch):
                if isinstance(pending, np.ndarray):
                    vectors[index] = pending
                elif error := pending.exception():
                    on_unreadable(sample, _format_reason(error))
                else:
                    inputs[index] = pending.result()
            if inputs:
                embeddings = encoder.embed(list(inputs.values()))
                if not np.isfinite(embeddings).all():
                    raise SpotError(f"{encoder.record['model']} gives NaN or infinite values.")
                vectors |= dict(zip(inputs, embeddings, strict=True))
                if cache:
                    cache.put({batch[index][1]: vectors[index] for index in inputs})
            processed_count += len(batch)
            progress.update(processed_count)
            if vectors:
                has_output, encoded_samples = True, [batch[index][0] for index in sorted(vectors)]
                yield Table(
                    source,
                    np.stack([vectors[index] for index in sorted(vectors)]).astype(np.float32),
                    np.array([sample.row for sample in encoded_samples]),
                    [sample.id for sample in encoded_samples],
                    [sample.label or "" for sample in encoded_samples],
                    [sample.group or "" for sample in encoded_samples],
                    encoder=encoder.record,
                )
    finally:
        progress.close()
    if not has_output:
        raise SpotError(f"{source} has no {encoder.record['kind']} that can be read.")


def _prefetch_batches(
    encoder: Encoder, samples: Iterator[Sample], cache: VectorCache | None
) -> Iterator[list[tuple[Sample, bytes, np.ndarray | Future[Any]]]]:
    """Yield batches of (sample, cache key, cached vector or future input), one batch ahead."""

    def prepare_content(content: Any) -> Any:
        if isinstance(content, Path) and not content.is_file():  # A pipe would block.
            raise ValueError("it is a broken link, or not a regular file")
        return encoder.prepare(content)

    def submit_sample(sample: Sample) -> tuple[Sample, bytes, np.ndarray | Future[Any]]:
        key, vector = b"", None
        if cache and (not isinstance(sample.content, Path) or sample.content.is_file()):
            key = compute_cache_key(encoder.record, sample)
            vector = cache.get(key)
        return (
            sample,
            key,
            executor.submit(prepare_content, sample.content) if vector is None else vector,
        )

    with ThreadPoolExecutor(min(count_usable_cores(), 16)) as executor:
        next_batch = list(map(submit_sample, islice(samples, encoder.batch_size)))
        while batch := next_batch:
            next_batch = list(map(submit_sample, islice(samples, encoder.batch_size)))
            yield batch


def _format_reason(error: BaseException) -> str:
    """Escapes the message, which may quote a file name that is not valid UTF-8."""
    return (str(error) or type(error).__name__).encode(errors="backslashreplace").decode()
