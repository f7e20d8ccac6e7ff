"""The selector's network (SPOT, section 3.2)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from spot_jax.core.dense import transpose_matrix
from spot_jax.core.types import Array, Params

_MAX_BLOCK_FLOATS = (
    20_000  # Maximum floats in one layer's output, so that a block fits in the CPU cache.
)
_MAX_GROUPS = 128  # About the number of multiprocessors of a large GPU.


def compute_sinusoids(length: int, width: int) -> np.ndarray:
    """Position codes [length, width] (Vaswani et al., 2017)."""
    columns = np.arange(width)
    angles = np.arange(length)[:, None] / 10_000 ** (columns // 2 * 2 / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Array | None = None,
    dtype: str = "float32",
) -> jax.Array:
    """softmax(Q Kᵀ / √depth) V (SPOT, Eq. 1), within each chunk.

    The inputs are [chunks, length, heads, depth], and the keys' mask is [chunks, length].
    """
    # cuDNN's fused kernel never writes the scores to memory.
    if mask is None and _supports_cudnn(query.shape, dtype):
        inputs = (x.astype(dtype) for x in (query, key, value))
        return jax.nn.dot_product_attention(*inputs, implementation="cudnn").astype(jnp.float32)
    # The head depth is small, so the queries are on the last axis, which is the vectorised one.
    scores = _einsum("bkhd,bqhd->bhkq", key, query * query.shape[-1] ** -0.5, dtype)
    if mask is not None:
        scores = jnp.where(mask[:, None, :, None], scores, -1e30)
    weights = jnp.exp(scores - lax.stop_gradient(scores).max(axis=2, keepdims=True))
    mixed = _einsum("bkhd,bhkq->bhdq", value, weights, dtype) / weights.sum(axis=2, keepdims=True)
    return mixed.transpose(0, 3, 1, 2)


def _supports_cudnn(shape: tuple[int, ...], dtype: str) -> bool:
    device, (_, length, _, depth) = jax.local_devices()[0], shape
    is_ampere = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return is_ampere and dtype == "bfloat16" and length > 1 and depth % 8 == 0 and depth <= 128


def _einsum(axes: str, a: Array, b: Array, dtype: str) -> jax.Array:
    # With a float32 result, the gradient's products would be in float32.
    return jnp.einsum(axes, a.astype(dtype), b.astype(dtype)).astype(jnp.float32)


def _apply_affine(x: Array, kernel: Array, bias: Array, dtype: str) -> jax.Array:
    """x [B, K, in] @ kernel + bias, in a layout whose gradient XLA multiplies fast."""
    if jax.default_backend() != "gpu":
        return _einsum("bki,oi->bko", x, transpose_matrix(kernel), dtype) + bias[None, None]
    # A single matmul for the kernel's gradient would reduce all rows on a few multiprocessors.
    groups = _find_divisor(len(x), _MAX_GROUPS)
    kernels = jnp.broadcast_to(kernel, (groups, *kernel.shape))
    product = _einsum("gki,gio->gko", x.reshape(groups, -1, len(kernel)), kernels, dtype)
    return product.reshape(*x.shape[:2], -1) + bias[None, None]


def _find_divisor(number: int, max_divisor: int) -> int:
    return max(n for n in range(1, max_divisor + 1) if number % n == 0)


class Affine(nn.Module):
    """`nn.DenseGeneral`'s weights, from the shape `inputs` to the shape `outputs`, as a matrix."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kernel_init: Callable[..., jax.Array] = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        matrix_shape = math.prod(self.inputs), math.prod(self.outputs)
        if self.is_initializing():
            shape = *self.inputs, *self.outputs
            self.param("kernel", lambda key: self.kernel_init(key, matrix_shape).reshape(shape))
            self.param("bias", nn.initializers.zeros, self.outputs)
        weights = self.variables["params"]
        return weights["kernel"].reshape(matrix_shape), weights["bias"].ravel()


class SelfAttention(nn.Module):
    """Multi-head attention (SPOT, Eqs. 2 and 3), with one product for queries, keys and values."""

    heads: int
    dtype: str

    @nn.compact
    def __call__(self, x: jax.Array, mask: Array | None) -> jax.Array:
        model_shape, head_shape = x.shape[2:], (self.heads, x.shape[2] // self.heads)
        parts = [Affine(model_shape, head_shape, name=name)() for name in ("query", "key", "value")]
        kernel, bias = map(jnp.hstack, zip(*parts, strict=True))
        qkv = _apply_affine(x, kernel, bias, self.dtype).reshape(*x.shape[:2], 3, *head_shape)
        query, key, value = jnp.unstack(qkv, axis=2)
        mixed = attention(query, key, value, mask, self.dtype).reshape(x.shape)
        return _apply_affine(mixed, *Affine(head_shape, model_shape, name="out")(), self.dtype)


class SelectorPolicy(nn.Module):
    """Tokens [C, K, F] to each candidate's log-odds of being kept [C, K], and values [C].

    A candidate's context is limited to its class, within a chunk of at most `sequence`
    candidates, so the cost is linear in the pool.

    Attributes:
      kind: "transformer", or "gru" or "lstm", which read a chunk in both directions.
      prior: the log-odds start as this multiple of the first token, and not as 0.
      dtype: of the inputs of the layers' products. `apply_in_blocks` uses float32 on a CPU, which
        is as fast there.
    """

    kind: str = "transformer"
    layers: int = 2
    heads: int = 2
    width: int = 32
    sequence: int = 64
    positions: bool = False
    prior: float = 0.0
    dtype: str = "float32"

    @nn.compact
    def __call__(self, tokens: Array, valid: Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The tokens of candidates that are not `valid` [C, K] change no output."""
        return self.decide(*self.embed(tokens, valid), valid)

    @nn.nowrap
    def get_block_size(self, classes: int, candidates: int) -> int:
        """The number of classes in one block on a CPU: a divisor of `classes`."""
        return _find_divisor(classes, max(1, _MAX_BLOCK_FLOATS // (candidates * self.width)))

    @nn.nowrap
    def apply_in_blocks(self, params: Params, tokens: Array, valid: Array | None = None) -> Any:
        """`apply`. On a CPU it runs by blocks of classes, rematerialised in the backward pass.

        That is faster than loading the stored activations, and needs a tenth of the memory.
        """
        classes, size = len(tokens), self.get_block_size(*tokens.shape[:2])

        def apply_blockwise(tokens: Array, valid: Array | None) -> Any:
            apply = partial(self.clone(dtype="float32").apply, {"params": params})
            if size == classes:
                return apply(tokens, valid)
            decide = jax.checkpoint(partial(apply, method="decide"), prevent_cse=False)
            inputs = *apply(tokens, valid, method="embed"), valid
            blocks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), inputs)
            log_odds, values = lax.map(lambda block: decide(*block), blocks)
            return log_odds.reshape(classes, -1), values.ravel()

        apply_full = partial(self.apply, {"params": params})
        if size == classes and self.dtype == "float32":
            return apply_full(tokens, valid)
        return lax.platform_dependent(tokens, valid, cpu=apply_blockwise, default=apply_full)

    @nn.compact
    def embed(self, tokens: Array, valid: Array | None) -> tuple[jax.Array, Array]:
        """The tokens at the network's width, and the prior's log-odds."""
        chex.assert_rank(tokens, 3)
        if valid is not None:
            chex.assert_shape(valid, tokens.shape[:2])
            tokens = jnp.where(valid[..., None], tokens, 0)
        return self._apply_dense(0, tokens, self.width), self.prior * tokens[..., 0]

    @nn.compact
    def decide(
        self, x: jax.Array, prior: Array, valid: Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The layers, each attention and then a feed-forward part (SPOT, Eq. 4), and the heads."""
        classes, candidates, _ = x.shape
        chunks = -(-candidates // self.sequence)
        length = -(-candidates // chunks)

        def split_chunks(part: Array) -> jax.Array:
            """The last chunk is padded with the class's first candidates, as context only."""
            padded = jnp.concatenate([part, part[:, : chunks * length - candidates]], axis=1)
            return padded.reshape(classes * chunks, length, *part.shape[2:])

        x, mask = split_chunks(x), None if valid is None else split_chunks(valid)
        if self.positions:
            x += compute_sinusoids(length, self.width)[None]
        for layer in range(self.layers):
            x += self._mix_tokens(layer, nn.LayerNorm()(x), mask)
            hidden = nn.relu(self._apply_dense(2 * layer + 2, nn.LayerNorm()(x), 2 * self.width))
            x += self._apply_dense(2 * layer + 1, hidden, self.width)
        x = nn.LayerNorm()(x).reshape(classes, -1, self.width)[:, :candidates]

        pooling_weights = jnp.ones((classes, candidates)) if valid is None else valid
        pooling_weights = pooling_weights / jnp.maximum(
            pooling_weights.sum(axis=1, keepdims=True), 1
        )
        # Zero-initialised heads make the initial log-odds equal to the prior.
        zeros = nn.initializers.zeros
        actions = _apply_affine(x, *Affine((self.width,), (2,), zeros, name="policy")(), "float32")
        value = nn.Dense(1, kernel_init=zeros, name="value")(
            (pooling_weights[..., None] * x).sum(axis=1)
        )
        return actions[..., 1] - actions[..., 0] + prior, value[:, 0]

    @nn.nowrap
    def _apply_dense(self, index: int, x: Array, width: int) -> jax.Array:
        return _apply_affine(
            x, *Affine(x.shape[-1:], (width,), name=f"Dense_{index}")(), self.dtype
        )

    @nn.nowrap
    def _mix_tokens(self, layer: int, x: jax.Array, mask: Array | None) -> Any:
        if self.kind == "transformer":
            name = f"MultiHeadDotProductAttention_{layer}"
            return SelfAttention(self.heads, self.dtype, name=name)(x, mask)
        cell = {"gru": nn.GRUCell, "lstm": nn.OptimizedLSTMCell}[self.kind]
        return nn.Bidirectional(nn.RNN(cell(self.width)), nn.RNN(cell(self.width)), jnp.add)(x)
