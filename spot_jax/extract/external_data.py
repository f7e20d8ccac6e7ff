"""The weight files that an ONNX graph references, such as `model.onnx_data`."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from spot_jax.data.tables.text import wrap_read_errors
from spot_jax.errors import SpotError
from spot_jax.extract.base import ModelSource, import_optional


def fetch_external_data(model: ModelSource, graph_name: str) -> dict[str, Path]:
    """Map each external location in the model's file `graph_name` to its local path."""
    graph_path = model.file(graph_name)
    if b"location" not in graph_path.read_bytes():  # Avoids the cost of importing and parsing.
        return {}
    onnx = import_optional("onnx", "text")

    def find_locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL:
                yield from (x.value for x in message.external_data if x.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for child in value if isinstance(value, Sequence) else [value]:
                    yield from find_locations(child)

    with wrap_read_errors(graph_path, "an ONNX model"):
        locations = sorted(set(find_locations(onnx.load(graph_path, load_external_data=False))))
    for location in map(PurePosixPath, locations):
        if location.is_absolute() or ".." in location.parts:
            raise SpotError(
                f"{graph_path} references {location}, which is outside its directory. Export the "
                "model with its weights beside it."
            )
    directory = PurePosixPath(graph_name).parent
    return {location: model.file(str(directory / location)) for location in locations}
