"""Identifies a file by the hash of its content."""

import hashlib
from pathlib import Path
from typing import Any

from spot_jax.data.tables.text import split_reference


def describe_file(reference: Path) -> dict[str, Any]:
    """Return a file's name, SHA-256 and size, and for FILE:NAME the variable or worksheet."""
    path, part = split_reference(reference)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"name": path.name, "sha256": digest, "bytes": path.stat().st_size} | (
        {"read_as": part} if part else {}
    )
