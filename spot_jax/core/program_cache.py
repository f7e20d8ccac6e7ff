"""Compiled programs on disk, by call signature, so that a later command skips their tracing.

JAX's own cache is keyed by the traced program. This key assumes that a signature and the installed
code determine the program, so only the command line enables the cache, and only without user code.
Entries are kept in the user's private cache directory, never in a directory that a setting names.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import threading
import zlib
from collections.abc import Hashable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from spot_jax.environment import compilation_cache

_TRACED_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_VARIABLE_PREFIXES = ("JAX_", "XLA_", "FLAX_", "LIBTPU_")
_SERIALISATION_ERRORS = (pickle.PicklingError, TypeError, ValueError)

_thread_state = threading.local()


def get_entry_path(key: Hashable, devices: Sequence[jax.Device]) -> Path | None:
    """The file of the program `key` on `devices`, or None if it cannot be cached."""
    directory = compilation_cache.get_program_directory()
    if directory is None or jax.process_count() > 1 or not _describe_installation():
        return None
    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.fast = True  # Without the memo, equal keys give equal bytes.
    try:
        pickler.dump((_describe_installation(), key, [device.id for device in devices]))
    except _SERIALISATION_ERRORS:  # A closure, for example, has no importable name.
        return None
    return directory / f"program-{hashlib.sha256(content.getvalue()).hexdigest()}-cache"


def load_program(path: Path | None, devices: Sequence[jax.Device]) -> jax.stages.Compiled | None:
    """The program that `compile_program` wrote to `path`, or None if there is no usable one."""
    with contextlib.suppress(OSError, zlib.error, jax.errors.JaxRuntimeError):
        if path:
            executable, in_tree, out_tree = pickle.loads(zlib.decompress(path.read_bytes()))
            return serialize_executable.deserialize_and_load(
                executable, in_tree, out_tree, execution_devices=devices
            )
    return None


def compile_program(
    lowered: jax.stages.Lowered, options: dict[str, Any] | None, path: Path | None
) -> jax.stages.Compiled:
    """Compiles `lowered`, and writes the program to `path` if that is possible."""
    _thread_state.is_cache_hit = False
    program = lowered.compile(options)
    # XLA serialises a CPU program that it loaded from JAX's cache without its machine code.
    if path and not _thread_state.is_cache_hit:
        with contextlib.suppress(OSError, *_SERIALISATION_ERRORS):
            content = pickle.dumps(serialize_executable.serialize(program))
            path.write_bytes(zlib.compress(content, level=1))  # Its checksum detects truncation.
    return program


def _record_cache_hit(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread_state.is_cache_hit = True


jax.monitoring.register_event_listener(_record_cache_hit)


@functools.cache
def _describe_installation() -> str | None:
    """A digest of the source, the libraries, the environment variables and the hardware.

    None if a source file changed after the process started, and so may differ from the loaded code.
    """
    sources = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))
    contents, device = [path.read_bytes() for path in sources], jax.local_devices()[0]
    if any(path.stat().st_mtime > compilation_cache.START_TIME for path in sources):
        return None
    description = (
        contents,
        [metadata.version(name) for name in _TRACED_LIBRARIES],
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)),
        (platform.node(), np.show_config("dicts")["SIMD Extensions"]),
        (device.device_kind, device.client.platform_version, jax.local_device_count()),
    )
    return hashlib.sha256(repr(description).encode()).hexdigest()
