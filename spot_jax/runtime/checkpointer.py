"""An Orbax checkpointer with which each process of a job writes and reads independently.

Orbax's handlers of host values assume that all processes save the same tree, and silently write
nothing outside process 0. These write the same files in whichever process calls them.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import type_handlers


def create_checkpointer() -> ocp.Checkpointer:
    """A checkpointer for trees of NumPy arrays and strings, which waits for no other process."""
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    registry = type_handlers.create_type_handler_registry(
        (np.ndarray, _NumpyHandler()),
        (str, _StringHandler()),
        *((cls, type_handlers.get_type_handler(cls)) for cls in (int, float, jax.Array)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=options, use_compression=False, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)


class _NumpyHandler(type_handlers.NumpyHandler):
    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        await asyncio.gather(*map(_write_array, values, infos, strict=True))
        return []


class _StringHandler(type_handlers.StringHandler):
    async def serialize(
        self, values: Sequence[str], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        for value, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            kvstore = {"driver": "file", "path": str(info.parent_dir / "_strings.json")}
            spec = {"driver": "json", "kvstore": kvstore, "json_pointer": f"/{info.name}"}
            await (await ts.open(spec, open=True)).write(value)
        return []


async def _write_array(value: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = type_handlers.get_json_tspec_write(
        info=info,
        global_shape=value.shape,
        local_shape=value.shape,
        dtype=value.dtype,
        use_ocdbt=info.is_ocdbt_checkpoint,
        process_index=jax.process_index(),
    )
    store = await ts.open(spec, create=True, open=True, context=info.ts_context)
    await store.write(value, can_reference_source_data_indefinitely=True)
