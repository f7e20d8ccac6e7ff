"""A text model's preprocessing, from the config files that sentence-transformers writes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from spot_jax.errors import SpotError
from spot_jax.extract.base import ModelSource

TOWER_POOLING = "tower"  # Marks the record of a SigLIP's or CLIP's text tower.
_DEFAULT_MAX_TOKENS = 256
_UNLIMITED_TOKENS = 10**9  # transformers writes 1e30 for a tokenizer without a limit.
# Exports without sentence-transformers' files. Their originals use the mean of up to 256 tokens.
MEAN_POOLED_EXPORTS = ("Xenova/all-MiniLM-L6-v2",)
# As sentence-transformers names them. After L2 normalisation, the two means are equal.
_POOLING_ALIASES = {
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",
    "cls_token": "cls",
    "max_tokens": "max",
}


@dataclass(frozen=True)
class TextConfig:
    """The tokenization and pooling settings of a text encoder."""

    pooling: str
    prefix: str
    max_tokens: int
    lowercase: bool = False


def read_text_config(
    model: ModelSource, pooling: str | None, prefix: str | None, max_tokens: int | None
) -> TextConfig:
    """Read the model's config. `pooling`, `prefix` and `max_tokens` override it unless None."""
    if max_tokens is not None and max_tokens < 1:
        raise SpotError(f"--text-max-tokens must be positive, not {max_tokens}.")
    if model.name in MEAN_POOLED_EXPORTS:
        return TextConfig(pooling or "mean", prefix or "", max_tokens or _DEFAULT_MAX_TOKENS)
    try:
        pooling_config = _read_pooling_config(model)
        pooling = pooling or _parse_pooling(pooling_config)
        prefix = _read_prefix(model) if prefix is None else prefix
        transformer_config = _read_optional_json(model, "sentence_bert_config.json")
        max_tokens = int(
            max_tokens or transformer_config.get("max_seq_length") or _read_token_limit(model)
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SpotError(f"The config of {model.name} cannot be read: {error!r}") from error
    if not pooling:
        raise SpotError(
            f"{model.name} has no pooling config. Give --text-pooling (mean, cls, max or "
            "lasttoken), as its model card states."
        )
    if prefix and not pooling_config.get("include_prompt", True):
        raise SpotError(f"{model.name} pools without its prefix's tokens, which is not supported.")
    return TextConfig(pooling, prefix, max_tokens, bool(transformer_config.get("do_lower_case")))


def _read_pooling_config(model: ModelSource) -> dict[str, Any]:
    config = {}
    for module in _read_optional_json(model, "modules.json"):
        module_type = module["type"].rpartition(".")[2]
        if module_type == "Pooling":
            path = model.file(str(PurePosixPath(module["path"], "config.json")))
            config = json.loads(path.read_bytes())
        elif module_type not in ("Transformer", "Normalize"):
            raise SpotError(f"{model.name} has a {module_type} module, which is not supported.")
    return config or _read_optional_json(model, "1_Pooling/config.json")


def _parse_pooling(config: dict[str, Any]) -> str:
    """The configured modes joined by "+", or "" if there are none."""
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_enabled in config.items()
        if key.startswith("pooling_mode_") and is_enabled
    ]
    modes = [modes] if isinstance(modes, str) else modes
    return "+".join(_POOLING_ALIASES.get(mode, mode) for mode in modes)


def _read_prefix(model: ModelSource) -> str:
    config = _read_optional_json(model, "config_sentence_transformers.json")
    if default := config.get("default_prompt_name"):
        return str(config["prompts"][default])
    prompts = list(filter(None, (config.get("prompts") or {}).values()))
    if not prompts and re.search(r"\be5-", Path(model.name).name, re.IGNORECASE):
        prompts = ["query: "]  # Only the model cards of the E5 family state it.
    if prompts:
        raise SpotError(
            f"{model.name} expects a prefix before each text: {' or '.join(map(repr, prompts))}. "
            "Choose with --text-prefix, which may be empty."
        )
    return ""


def _read_token_limit(model: ModelSource) -> int:
    """The limit that sentence-transformers applies without `max_seq_length`."""
    limits = (
        _read_optional_json(model, "tokenizer_config.json").get("model_max_length"),
        _read_optional_json(model, "config.json").get("max_position_embeddings"),
    )
    return min(
        (limit for limit in limits if limit and 0 < limit < _UNLIMITED_TOKENS),
        default=_DEFAULT_MAX_TOKENS,
    )


def _read_optional_json(model: ModelSource, name: str) -> Any:
    path = model.find_file(name)
    return json.loads(path.read_bytes()) if path else {}
