"""Converts texts to token ids with a model's `tokenizer.json`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from spot_jax.data.hashes import describe_file
from spot_jax.data.tables.text import read_text
from spot_jax.errors import SpotError
from spot_jax.extract.base import ModelSource, import_optional
from spot_jax.extract.text_config import TextConfig


def load_tokenizer(
    model: ModelSource, config: TextConfig
) -> tuple[Callable[[Path | str], list[int]], dict[str, Any]]:
    """A function from a text or its file to ids, and the encoder record's `preprocessing`."""
    tokenizers, path = import_optional("tokenizers", model.extra), model.file("tokenizer.json")
    try:
        tokenizer_config = tokenizers.Tokenizer.from_file(path)
        tokenizer_config.padding = None
        tokenizer_config.truncation = tokenizers.Truncation(max_length=config.max_tokens)
        tokenizer = tokenizer_config.compile()
    except Exception as error:  # The library raises plain `Exception`s.
        raise SpotError(f"The tokenizer of {model.name} cannot be loaded: {error}") from error

    def tokenize(content: Path | str) -> list[int]:
        text = (read_text(content) if isinstance(content, Path) else content).strip()
        if not text:
            raise ValueError("it is empty")
        text = config.prefix + text
        return list(tokenizer.encode(text.lower() if config.lowercase else text).ids)

    preprocessing = {
        "tokenizer": describe_file(path)["sha256"][:16],
        "tokens": config.max_tokens,
        "pooling": config.pooling,
    }
    options = {"prefix": config.prefix, "lowercase": config.lowercase}
    return tokenize, preprocessing | {key: value for key, value in options.items() if value}
