"""An SQLite cache of encoded vectors, from which an interrupted extraction resumes."""

import hashlib
import json
import sqlite3
from pathlib import Path

import numpy as np

from spot_jax.data.tables.encoder_record import EncoderRecord
from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample


class VectorCache:
    """Vectors by `compute_cache_key`, so a hit needs the same encoder and an unchanged sample."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._connection = sqlite3.connect(path, timeout=0)
            self._connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB); COMMIT;"
            )
        except sqlite3.Error as error:
            raise SpotError(
                f"{path} is in use by another extraction, or else corrupt and safe to delete "
                f"({error})."
            ) from error

    def get(self, key: bytes) -> np.ndarray | None:
        row = self._connection.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()
        return row and np.frombuffer(row[0], "<f4")

    def put(self, vectors: dict[bytes, np.ndarray]) -> None:
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
        try:
            with self._connection:
                self._connection.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            raise SpotError(f"{self.path} cannot be written: {error}.") from error

    def close(self) -> None:
        self._connection.close()


def compute_cache_key(record: EncoderRecord, sample: Sample) -> bytes:
    content = sample.content
    if isinstance(content, Path):
        file_stat = content.stat()
        content = ascii(
            (content.resolve(), file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
        )
    digest = hashlib.sha256(json.dumps(record).encode())
    for part in content if isinstance(content, list) else [content]:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.digest()
