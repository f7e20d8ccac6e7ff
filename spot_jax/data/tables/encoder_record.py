"""Records the encoder of a file's vectors. Different encoders are incompatible even at equal width.

A record is a JSON-serialisable dict: `kind` ("image", "clip" or "text"), `model` (a hub name or a
directory), `weights` (their SHA-256) and `preprocessing`. A hub model also has its `revision`,
and an ONNX model with separate weight files has their hash in `external_data`. A table's record may
also have its classes' templates or its images' directory, which are no part of the identity.
"""

import json
from collections.abc import Iterable
from typing import Any

from spot_jax.errors import SpotError

EncoderRecord = dict[str, Any]

IMAGE_DIRECTORY_KEY = "image_directory"  # Relative to the table's directory.
_FIELD_TYPES = {"kind": str, "model": str, "weights": str, "preprocessing": dict}


def check_same_encoder(
    expected: EncoderRecord | None,
    actual: EncoderRecord | None,
    expected_source: str,
    actual_source: str,
) -> None:
    """Raise `SpotError` if the records describe different encoders. A missing record passes.

    `model` is not compared, since weights can be moved. The sources are names for the message.
    """
    if expected is None or actual is None:
        return
    expected_identity, actual_identity = (_get_identity(record) for record in (expected, actual))
    if "external_data" in expected and "external_data" in actual:  # Older records lack it.
        expected_identity["external_data"] = str(expected["external_data"])[:16]
        actual_identity["external_data"] = str(actual["external_data"])[:16]
    if differences := [
        f"{key} {actual_identity.get(key)} against {expected_identity.get(key)}"
        for key in expected_identity | actual_identity
        if expected_identity.get(key) != actual_identity.get(key)
    ]:
        raise SpotError(
            f"{actual_source} comes from another encoder ({actual['model']}) than "
            f"{expected_source} ({expected['model']}): {'; '.join(differences)}. Extract both with "
            "the same model, options and version of spot_jax, or give a trained model the "
            "unencoded inputs."
        )


def parse_record(texts: Iterable[str], source: str) -> EncoderRecord | None:
    """Parse a file's `encoder` cells, which must agree. Returns None if all are empty."""
    first_record = None
    for text in dict.fromkeys(filter(None, texts)):
        try:
            record = json.loads(text)
            is_valid = all(
                isinstance(record[key], field_type) for key, field_type in _FIELD_TYPES.items()
            )
        except KeyError, TypeError, ValueError, RecursionError:
            is_valid = False
        if not is_valid:
            raise SpotError(
                f"{source}: 'encoder' is reserved for the record that spot extract writes, but "
                f"it holds {text[:40]!r}. Rename or remove it."
            )
        check_same_encoder(first_record, record, "its first rows", f"Part of {source}")
        first_record = first_record or record
    return first_record


def _get_identity(record: EncoderRecord) -> dict[str, Any]:
    identity = {"kind": record["kind"], "weights": record["weights"][:16]}
    return {"decoding": 1} | record["preprocessing"] | identity
