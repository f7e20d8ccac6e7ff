"""Compares the selector's network with the same architecture in Flax's built-in layers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree

from spot_jax.selection import network
from spot_jax.selection.network import SelectorPolicy, compute_sinusoids

POLICY = SelectorPolicy("transformer", 2, 2, 8, sequence=5, positions=True, prior=0.5)
TOKENS = np.random.default_rng(0).standard_normal((4, 10, 3), np.float32)


class ReferencePolicy(nn.Module):
    """`POLICY`, with the names and shapes that stored models have."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Dense(8)(tokens).reshape(-1, 5, 8) + compute_sinusoids(5, 8)[None]
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(8)(nn.relu(nn.Dense(16)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x).reshape(-1, 10, 8)
        actions, value = nn.Dense(2, name="policy")(x), nn.Dense(1, name="value")(x.mean(axis=1))
        return actions[..., 1] - actions[..., 0] + 0.5 * tokens[..., 0], value[:, 0]


def sample_params(module, seed=0):
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, jax.random.key(0), TOKENS)["params"]
    return jax.tree.map(lambda x: 0.4 * rng.standard_normal(x.shape, np.float32), shapes)


def compute_derivatives(function):
    """The outputs, and their derivatives in forward and in reverse mode."""

    def compute_flattened(params, tangents):
        outputs, forward = jax.jvp(function, (params,), (tangents,))
        backward = jax.vjp(function, params)[1](jax.tree.map(jnp.ones_like, outputs))
        return [ravel_pytree(part)[0] for part in (outputs, forward, backward)]

    return jax.jit(compute_flattened)(
        sample_params(ReferencePolicy()), sample_params(ReferencePolicy(), 1)
    )


@pytest.fixture(scope="module")
def expected():
    return compute_derivatives(lambda params: ReferencePolicy().apply({"params": params}, TOKENS))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_outputs_and_derivatives_match_flax(dtype, tolerance, expected, monkeypatch):
    monkeypatch.setattr(network, "_MAX_BLOCK_FLOATS", 2 * 10 * 8)
    policy = POLICY.clone(dtype=dtype)
    chex.assert_trees_all_equal(sample_params(policy), sample_params(ReferencePolicy()))
    if dtype == "float32":
        actual = compute_derivatives(lambda params: policy.apply_in_blocks(params, TOKENS))
    else:  # As on an accelerator.
        actual = compute_derivatives(lambda params: policy.apply({"params": params}, TOKENS))
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_part - expected_part) < tolerance * np.linalg.norm(
            expected_part
        )


def test_grouped_gpu_matmuls_match_flax(expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(network, "_MAX_GROUPS", 5)  # Four groups of the eight chunks.
    actual = compute_derivatives(lambda params: POLICY.apply({"params": params}, TOKENS))
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_part - expected_part) < 1e-4 * np.linalg.norm(expected_part)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
def test_bfloat16_attention_is_close_to_float32():
    inputs = np.random.default_rng(0).standard_normal((3, 6, 25, 4, 8), np.float32)

    def compute_output_and_gradient(dtype):
        output, pullback = jax.vjp(lambda x: network.attention(*x, dtype=dtype), inputs)
        return ravel_pytree((output, pullback(inputs[0])))[0]

    actual, expected = map(compute_output_and_gradient, ("bfloat16", "float32"))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_cpu_uses_blocks_and_only_accelerators_use_bfloat16(platform, monkeypatch):
    monkeypatch.setattr(network, "_MAX_BLOCK_FLOATS", 2 * 10 * 8)
    traced = jax.jit(POLICY.clone(dtype="bfloat16").apply_in_blocks).trace(
        sample_params(ReferencePolicy()), TOKENS
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.while" in text) == (platform == "cpu") != ("bf16" in text)


def test_padded_candidates_do_not_affect_outputs():
    policy, params = POLICY.clone(sequence=10), sample_params(POLICY)
    valid = np.arange(10)[None] < np.array([6, 6, 6, 0])[:, None]
    apply_policy = jax.jit(policy.apply_in_blocks)
    log_odds, values = apply_policy(params, np.where(valid[..., None], TOKENS, np.nan), valid)
    assert np.isfinite(log_odds).all() and np.isfinite(values).all()
    unpadded_outputs = apply_policy(params, TOKENS[:3, :6])
    chex.assert_trees_all_close((log_odds[:3, :6], values[:3]), unpadded_outputs, atol=1e-5)
