"""Adapts a user's Flax module to the interface that the trainer needs of a policy."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from spot_jax.core.types import Array, Params
from spot_jax.errors import SpotError


class PluginPolicy(nn.Module):
    """Tokens [C, K, F] to log-odds [C, K] and values [C], as `SelectorPolicy` gives them.

    Attributes:
      network: maps the tokens to log-odds, or to log-odds and values. Without values, a linear
        head estimates them from each class's mean token.
      prior: this multiple of the first token is added to the log-odds.
    """

    network: nn.Module
    prior: float

    @nn.compact
    def __call__(self, tokens: Array) -> tuple[jax.Array, jax.Array]:
        outputs = self.network(tokens)
        head = nn.Dense(1, kernel_init=nn.initializers.zeros, name="value")
        values = head(jnp.mean(tokens, axis=1))[:, 0]
        log_odds, network_values = outputs if isinstance(outputs, tuple) else (outputs, values * 0)
        shapes = jnp.shape(log_odds), jnp.shape(network_values)
        if shapes != (tokens.shape[:2], tokens.shape[:1]):
            raise SpotError(
                f"selector.network returned shapes {jax.tree.map(jnp.shape, outputs)} for tokens "
                f"of shape {tokens.shape}, but must return log-odds (classes, candidates), or "
                "those and values (classes,)."
            )
        return log_odds + self.prior * tokens[..., 0], values + network_values

    @nn.nowrap
    def get_block_size(self, classes: int, candidates: int) -> int:
        return classes

    @nn.nowrap
    def apply_in_blocks(self, params: Params, tokens: Array) -> Any:
        return self.apply({"params": params}, tokens)
