"""The text encoder of SigLIP and CLIP, whose vectors share a space with their images'."""

import numpy as np

from spot_jax.core.linear import normalize_rows
from spot_jax.errors import SpotError
from spot_jax.extract.base import Encoder, ModelSource
from spot_jax.extract.model_config import read_architecture, read_pad_token
from spot_jax.extract.networks import load_network
from spot_jax.extract.text_config import TOWER_POOLING, TextConfig
from spot_jax.extract.tokenization import load_tokenizer

_MIN_BATCH_SIZE = 32


def load_text_tower(model: ModelSource, prefix: str, max_tokens: int | None) -> Encoder:
    """Load an encoder of unit vectors. It runs in float32, so that machines agree on a class."""
    architecture = read_architecture(model, "text")
    network = load_network(model, architecture, "float32")
    length, pad_token = len(network.params["positions"]), read_pad_token(model)
    if max_tokens is not None and not 1 <= max_tokens <= length:
        raise SpotError(f"--text-max-tokens must be from 1 to {length}, not {max_tokens}.")
    config = TextConfig(TOWER_POOLING, prefix, max_tokens or length, lowercase=True)
    tokenize, preprocessing = load_tokenizer(model, config)
    compute_features = network.compile()

    def embed(sequences: list[list[int]]) -> np.ndarray:
        lengths = np.array([len(sequence) for sequence in sequences], np.int32)
        ids = np.full((len(sequences), length), pad_token, np.int32)
        ids[np.arange(length) < lengths[:, None]] = np.concatenate(sequences)
        # CLIP pools at the end of the text. SigLIP attends to the padding, and pools at its end.
        pooled_indices = lengths if network.module.is_causal else np.full_like(lengths, length)
        return normalize_rows(compute_features(ids, pooled_indices - 1))

    record = model.build_record("text", network.path, preprocessing)
    return Encoder(record, tokenize, embed, max(network.batch_size, _MIN_BATCH_SIZE))
