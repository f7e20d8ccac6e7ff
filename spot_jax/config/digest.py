"""Short hashes of settings, which identify directories and shared stages."""

import hashlib
import json
from typing import Any


def compute_digest(content: Any) -> str:
    """Twelve hexadecimal digits that depend on the JSON value `content` alone."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
