"""The text encoder: a sentence model on ONNX Runtime."""

import hashlib

import numpy as np

from spot_jax.data.hashes import describe_file
from spot_jax.errors import SpotError
from spot_jax.extract.base import Encoder, ModelSource, import_optional
from spot_jax.extract.external_data import fetch_external_data
from spot_jax.extract.text_config import TextConfig
from spot_jax.extract.tokenization import load_tokenizer

_BATCH_SIZE = 32
_MAX_ATTENTION_SCORES = _BATCH_SIZE * 512**2  # Per head and call, which bounds the memory use.
_POOLINGS = {
    "mean": lambda states, mask: np.einsum("ntd,nt->nd", states, mask.astype(np.float32)),
    "cls": lambda states, mask: states[:, 0, :],
    "max": lambda states, mask: states.max(axis=1, where=mask[..., None], initial=-np.inf),
    "lasttoken": lambda states, mask: states[np.arange(len(mask)), mask.sum(axis=1) - 1, :],
}


def load_text_encoder(model: ModelSource, config: TextConfig) -> Encoder:
    """Load an encoder that pools the tokens' last hidden states, and L2-normalises the result."""
    onnxruntime, pooling = import_optional("onnxruntime", "text"), config.pooling
    if pooling not in _POOLINGS:
        raise SpotError(
            f"{model.name} is to pool by {pooling}, which is not one of {', '.join(_POOLINGS)}."
        )
    pool = _POOLINGS[pooling]
    graph_name = "onnx/model.onnx" if model.find_file("onnx/model.onnx") else "model.onnx"
    tokenize, preprocessing = load_tokenizer(model, config)
    graph_path = model.file("onnx/model.onnx", "model.onnx")
    external_data = fetch_external_data(model, graph_name)
    onnxruntime.disable_telemetry_events()
    try:
        # ONNX Runtime does not follow the hub cache's symlinks into other directories.
        options = onnxruntime.SessionOptions()
        buffers = [np.memmap(path, mode="r") for path in external_data.values()]
        options.add_external_initializers_from_files_in_memory(
            list(external_data), buffers, list(map(len, buffers))
        )
        session = onnxruntime.InferenceSession(
            graph_path, options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # Each library has its own exception types.
        raise SpotError(f"{model.name} cannot be loaded as a sentence model: {error}") from error
    input_names = [graph_input.name for graph_input in session.get_inputs()]

    def embed(sequences: list[list[int]]) -> np.ndarray:
        batch_size = max(1, _MAX_ATTENTION_SCORES // max(1, *map(len, sequences)) ** 2)
        return np.concatenate(
            [
                embed_batch(sequences[start : start + batch_size])
                for start in range(0, len(sequences), batch_size)
            ]
        )

    def embed_batch(sequences: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(sequence) for sequence in sequences])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(sequences)
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": 0 * ids,
        }
        try:
            pooled = pool(session.run(None, {name: inputs[name] for name in input_names})[0], mask)
        except Exception as error:
            raise SpotError(f"{model.name} does not turn tokens into states: {error!r}") from error
        return pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)

    record = model.build_record("text", graph_path, preprocessing)
    if external_data:
        digests = "".join(describe_file(path)["sha256"] for path in external_data.values())
        record["external_data"] = hashlib.sha256(digests.encode()).hexdigest()
    return Encoder(record, tokenize, embed, _BATCH_SIZE)
