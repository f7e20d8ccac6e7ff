"""The model directory: a JSON card and MessagePack arrays. It contains no executable code."""

import dataclasses
import hashlib
import json
import re
from typing import Any

from flax import serialization

import spot_jax
from spot_jax.core.types import Params
from spot_jax.errors import SpotError, StorageError
from spot_jax.model.base import Card, Model
from spot_jax.model.plugins import PartSpec, filter_plugins
from spot_jax.runtime import storage
from spot_jax.runtime.layout import MODEL
from spot_jax.runtime.storage import Location, read_json, write_json

FORMAT_VERSION = 3
CARD_FILE, WEIGHTS_FILE, TRAINING_FILE = "model.json", "weights.msgpack", "training.msgpack"
_STAGING_PATTERN = re.compile(r"(weights|training)\.msgpack\.[0-9a-f]{12}")


def check_no_existing_model(directory: Location, overwrite: bool) -> None:
    """Raises if `load_model` would find a model in `directory`, unless `overwrite` is set."""
    if not overwrite and any(storage.exists(x / CARD_FILE) for x in (directory, directory / MODEL)):
        raise SpotError(
            f"{directory} already holds a model. Give another directory, or set overwrite."
        )


def save_model(model: Model, directory: Location) -> None:
    """Writes `model` to `directory`, atomically replacing any model in it.

    The arrays are first written to staging files named by their hashes, which readers also accept.
    Writing the card, which lists those hashes, commits the change.
    """
    card, hashes = dataclasses.asdict(model.card), {}
    existing_names = storage.list_names(directory)
    try:
        for name, arrays in ((WEIGHTS_FILE, model.weights), (TRAINING_FILE, model.training)):
            if arrays is not None:
                content = serialization.msgpack_serialize(arrays)
                hashes[name] = hashlib.sha256(content).hexdigest()
                storage.write_bytes(_get_staging_path(directory, name, hashes), content)
        header = {"format": FORMAT_VERSION, "spot_jax": spot_jax.__version__}
        write_json(
            directory / CARD_FILE,
            header | {"sha256": hashes | {CARD_FILE: _hash_card(card, hashes)}} | card,
        )
    except Exception:
        for staging_path in (_get_staging_path(directory, name, hashes) for name in hashes):
            if staging_path.name not in existing_names:
                staging_path.unlink(missing_ok=True)
        raise
    for name in hashes:
        storage.move(_get_staging_path(directory, name, hashes), directory / name)
    for name in existing_names:
        if _STAGING_PATTERN.fullmatch(name) or (name == TRAINING_FILE and name not in hashes):
            (directory / name).unlink(missing_ok=True)


def load_model(
    directory: Location,
    training: bool = False,
    generator: PartSpec = None,
    classifier: PartSpec = None,
) -> Model:
    """Loads a model from its directory, or from the workdir that contains it.

    Args:
      training: whether to also read the arrays for retraining, if the directory has them.
      generator, classifier: the model's plug-ins, where it needs their code.
    """
    model_directories = [
        path for path in (directory, directory / MODEL) if (path / CARD_FILE).exists()
    ]
    if not model_directories:
        raise SpotError(
            f"There is no {directory / CARD_FILE}. A finished run has its model in "
            f"WORKDIR/{MODEL}, or in WORKDIR/split_1/{MODEL} and so on."
        )
    directory = model_directories[0]
    stored = read_json(directory / CARD_FILE)
    if stored.get("format") not in range(1, FORMAT_VERSION + 1):
        raise SpotError(
            f"{directory / CARD_FILE} has format {stored.get('format')}, but this release reads "
            f"formats up to {FORMAT_VERSION}. Upgrade spot_jax."
        )
    try:
        hashes = dict(stored["sha256"])
        if (weights := _read_arrays(directory, WEIGHTS_FILE, hashes)) is None:
            raise SpotError(f"{directory} has no {WEIGHTS_FILE}. Copy the entire directory.")
        training_arrays = _read_arrays(directory, TRAINING_FILE, hashes) if training else None
        if stored["format"] == 1:
            from spot_jax.model.upgrade import upgrade_format_1

            stored, weights, training_arrays = upgrade_format_1(stored, weights, training_arrays)
        card = _parse_card(stored)
        if stored["format"] <= 2:
            from spot_jax.model.upgrade import upgrade_format_2_settings

            card = dataclasses.replace(card, settings=upgrade_format_2_settings(card.settings))
        code = {"generator": filter_plugins(generator), "classifier": filter_plugins(classifier)}
        model = Model(card, weights, training_arrays, code)
        if not 0 < card.num_seen <= len(card.class_names) == len(weights["class_vectors"]):
            raise ValueError("class_names or num_seen does not match the class vectors")
        model.scorer  # noqa: B018 (validates the settings by building it)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SpotError(f"{directory / CARD_FILE} is damaged: {error!r}") from error
    return model


def is_model_intact(directory: Location) -> bool:
    """Whether `directory` holds a model of format 2 or later that matches its hashes."""
    try:
        stored = read_json(directory / CARD_FILE)
        card, hashes = _parse_card(stored), stored["sha256"]
        _read_arrays(directory, TRAINING_FILE, hashes)  # The user may have removed it.
        return bool(card and _read_arrays(directory, WEIGHTS_FILE, hashes))
    except StorageError:
        raise
    except FileNotFoundError, KeyError, SpotError, TypeError, ValueError:
        return False


def _parse_card(stored: dict[str, Any]) -> Card:
    card = {field.name: stored[field.name] for field in dataclasses.fields(Card)}
    hashes = dict(stored["sha256"])
    if stored["format"] > 1 and hashes.pop(CARD_FILE) != _hash_card(card, hashes):
        raise ValueError("its content does not match its sha256")
    return Card(**card)


def _read_arrays(directory: Location, name: str, hashes: dict[str, Any]) -> Params | None:
    if name not in hashes:
        return None
    paths = [
        path
        for path in (directory / name, _get_staging_path(directory, name, hashes))
        if path.exists()
    ]
    for path in paths:
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == hashes[name]:
            return dict(serialization.msgpack_restore(content))
    if paths:
        raise SpotError(f"{directory / name} is damaged, or belongs to another model.")
    return None


def _get_staging_path(directory: Location, name: str, hashes: dict[str, Any]) -> Location:
    return directory / f"{name}.{int(hashes[name][:12], 16):012x}"


def _hash_card(card: dict[str, Any], hashes: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([card, hashes], sort_keys=True).encode()).hexdigest()
