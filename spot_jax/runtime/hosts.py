"""Exchanges between a job's processes, by JAX's collectives, which all must call in one order.

They are used only before and after training. During it, use `runtime/coordination.py`.
"""

import json
import secrets
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from spot_jax.errors import SpotError, StorageError, TransientStorageError, is_retriable

# An error has one type on every host, so that all of them handle it identically.
_ERROR_TYPES: tuple[tuple[type[Exception], type[Exception]], ...] = (
    (TransientStorageError, TransientStorageError),
    (StorageError, StorageError),
    (OSError, OSError),
    (SpotError, SpotError),
    (Exception, RuntimeError),
)


def is_primary_host() -> bool:
    """Whether this process writes the files that belong to the whole job."""
    return jax.process_index() == 0


def run_on_primary_host(function: Callable[[], Any]) -> Any:
    """Calls `function` in process 0 alone. All processes get its JSON value or its error."""
    return run_on_all_hosts(function if is_primary_host() else lambda: None)[0]


def create_shared_name(prefix: str) -> str:
    """`prefix` with a random suffix that is the same in all processes."""
    return run_on_primary_host(lambda: f"{prefix}-{secrets.token_hex(8)}")


def run_on_all_hosts(function: Callable[[], Any]) -> list[Any]:
    """Each process's JSON value of `function`, which uses no collective. If one raises, all do."""
    if jax.process_count() == 1:
        return [function()]
    try:
        text = json.dumps([None, function()])
    except Exception as error:
        code = next(n for n, (cls, _) in enumerate(_ERROR_TYPES) if isinstance(error, cls))
        _gather_text(json.dumps([0 if is_retriable(error) else code, str(error) or repr(error)]))
        raise
    outcomes = [json.loads(text) for text in _gather_text(text)]
    for index, (code, message) in enumerate(outcomes):
        if code is not None:
            raise _ERROR_TYPES[code][1](f"Process {index}: {message}")
    return [value for _, value in outcomes]


def _gather_text(text: str) -> list[str]:
    size, max_length = 256, multihost_utils.process_allgather(np.asarray(len(text))).max()
    while size < max_length:  # Few sizes, since each is a compiled program.
        size *= 8
    padded = np.frombuffer(text.ljust(size).encode("ascii"), np.uint8)
    return [row.tobytes().decode() for row in multihost_utils.process_allgather(padded)]
