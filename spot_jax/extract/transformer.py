"""One pre-norm transformer in Flax, for inference: SigLIP's and CLIP's towers, DINOv2 and ViT."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from spot_jax.core.dense import inner
from spot_jax.core.types import Array, Params

# By the name in a transformers config.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * (1 + lax.erf(x * 0.5**0.5)) / 2,
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}


class Transformer(nn.Module):
    """Maps normalised images [N, H, W, 3], or token ids [N, T], to features [N, d].

    The params, which `transformer_weights` makes, determine the sizes and the optional layers. A
    kernel is [outputs, inputs]. "blocks" stacks all the blocks except the last.

    Attributes:
      epsilon: of the layer normalisations.
      is_causal: whether a token attends only to itself and to earlier ones.
      dtype: of the inputs of the products. Sums and the residual stream are in float32.
    """

    head_count: int
    epsilon: float
    activation: str
    is_causal: bool = False
    dtype: str = "float32"

    def __call__(self, inputs: Array, pooled_indices: Array | None = None) -> jax.Array:
        """The result is the state at `pooled_indices` [N], by default of the first token.

        A model with a "pooler" pools all the states by attention instead.
        """
        params: Any = self.variables["params"]
        x = self._embed_inputs(params, inputs)
        x = self._normalize(params["input_norm"], x) if "input_norm" in params else x
        indices: Array = jnp.arange(x.shape[1])[None]
        x, _ = lax.scan(
            lambda x, block: (self._apply_block(block, x, indices), None), x, params["blocks"]
        )
        if "pooler" not in params:  # The last block computes only the state that is the result.
            indices = indices[:, :1] if pooled_indices is None else pooled_indices[:, None]
        x = self._normalize(params["norm"], self._apply_block(params["last_block"], x, indices))
        if pooler := params.get("pooler"):
            probe = jnp.broadcast_to(pooler["probe"], (len(x), 1, x.shape[2]))
            x = self._add_perceptron(pooler, self._attend(pooler, probe, x, None))
        return (self._apply_dense(params["head"], x) if "head" in params else x)[:, 0]

    @nn.nowrap
    def _embed_inputs(self, params: Params, inputs: Array) -> jax.Array:
        if "vocabulary" in params:
            return params["vocabulary"][inputs] + params["positions"][None, : inputs.shape[1]]
        kernel = params["patches"]["kernel"]  # [d, patch height, patch width, 3]
        size, count = kernel.shape[1], inputs.shape[1] // kernel.shape[1]
        grid = inputs[:, : count * size, : count * size].reshape(-1, count, size, count, size * 3)
        layer = params["patches"] | {"kernel": kernel.reshape(len(kernel), -1)}
        x = self._apply_dense(layer, grid.swapaxes(2, 3).reshape(len(grid), count**2, -1))
        if "class_token" in params:
            x = jnp.hstack([jnp.broadcast_to(params["class_token"], x[:, :1].shape), x])
        return x + params["positions"][None]

    @nn.nowrap
    def _apply_block(self, block: Params, x: jax.Array, indices: Array) -> jax.Array:
        """The next states [N, Q, d] of the tokens at `indices` [N or 1, Q]."""
        queries = context = self._normalize(block["attention_norm"], x)
        if indices.shape[1] < x.shape[1]:
            x, queries = (jnp.take_along_axis(a, indices[..., None], 1) for a in (x, context))
        is_visible = jnp.arange(context.shape[1])[None, None] <= indices[..., None]
        x += self._attend(block, queries, context, is_visible[:, None] if self.is_causal else None)
        return self._add_perceptron(block, x)

    @nn.nowrap
    def _attend(self, block: Params, queries: Array, context: Array, mask: Any) -> jax.Array:
        query, key, value = (
            self._apply_dense(block[name], x)
            .reshape(*x.shape[:2], self.head_count, -1)
            .astype(self.dtype)
            for name, x in (("query", queries), ("key", context), ("value", context))
        )
        mixed = jax.nn.dot_product_attention(query, key, value, mask=mask)
        return self._apply_dense(block["output"], mixed.reshape(queries.shape))

    @nn.nowrap
    def _add_perceptron(self, block: Params, x: jax.Array) -> jax.Array:
        hidden = self._apply_dense(block["hidden"], self._normalize(block["perceptron_norm"], x))
        return x + self._apply_dense(block["projection"], ACTIVATIONS[self.activation](hidden))

    @nn.nowrap
    def _apply_dense(self, layer: Params, x: Array) -> jax.Array:
        y = inner(x.reshape(-1, x.shape[-1]), layer["kernel"], self.dtype) + layer["bias"][None]
        return y.reshape(*x.shape[:-1], -1)

    @nn.nowrap
    def _normalize(self, layer: Params, x: jax.Array) -> jax.Array:
        norm = nn.LayerNorm(self.epsilon, use_fast_variance=False, parent=None)
        return jnp.asarray(norm.apply({"params": layer}, x))
