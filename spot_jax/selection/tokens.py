"""The policy's input for each candidate: functions from a pooled task to an array [C, K, F]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.core.device_arrays import download
from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_runs
from spot_jax.core.types import Array, ClassMeans, Pool, PooledTask
from spot_jax.errors import SpotError
from spot_jax.selection.geometry import compute_cosines, compute_pool_means

Tokens = Callable[[PooledTask], Array]

_TEMPERATURE = 0.25  # In standard deviations of the cosines to seen classes.


def features(pooled: PooledTask) -> Array:
    """The paper's tokens: the candidate itself."""
    return pooled.pool.x


def margins(pooled: PooledTask) -> Array:
    """Cosines and margins to class means. Unlike features, they transfer to unseen classes."""
    return compute_tokens([(margins, pooled)])[0]


TOKENS: dict[str, Tokens] = {"margins": margins, "features": features}


def compute_tokens(requests: Sequence[tuple[Tokens, PooledTask]]) -> list[Any]:
    """`tokens(pooled)` for each request. The `margins` of all of them are computed together."""
    calls = [
        partial(compute_margin_tokens, x.pool, x.means, source_count=_count_sources(x.pool))
        for tokens, x in requests
        if tokens is margins
    ]
    results = iter(map_runs(calls))
    return [
        next(results) if tokens is margins else _call_token_function(tokens, pooled)
        for tokens, pooled in requests
    ]


def _call_token_function(function: Tokens, pooled: PooledTask) -> Any:
    if function is features:
        return features(pooled)
    tokens = np.asarray(function(download(pooled)), np.float32)
    if tokens.shape[:-1] != pooled.pool.shape:
        raise SpotError(
            f"selector.tokens returned shape {tokens.shape}, but must return (classes, "
            f"candidates, tokens) for a pool of shape {pooled.pool.shape}."
        )
    return tokens


def _count_sources(pool: Pool) -> int:
    return 1 if pool.source is None else int(pool.source.max()) + 1


def compute_margin_tokens(pool: Pool, means: ClassMeans, *, source_count: int = 1) -> jax.Array:
    """`margins` [C, K, F] in pure JAX, for a pool from `source_count` generators.

    Tokens are standardised over the full pool, which preserves differences between classes.
    """
    generated, regressed = compute_pool_means(pool, means)
    projections = jnp.einsum("ckd,cd->ck", pool.x, regressed - generated)
    columns = [projections - projections.mean(axis=1, keepdims=True)]
    for pool_means in (regressed, generated):
        positives, *negatives = compute_cosines(pool, pool_means, means.seen)
        scale = _TEMPERATURE * negatives[1].std() + 1e-12
        soft_margins = (positives - scale * jax.nn.logsumexp(x / scale, axis=2) for x in negatives)
        for value in (positives, *soft_margins):
            class_mean = value.mean(axis=1, keepdims=True)
            columns += [value - class_mean, class_mean]
    columns.append(
        (normalize_rows(regressed) * normalize_rows(generated)).sum(axis=1, keepdims=True)
    )
    columns += [jnp.asarray(pool.source == index) for index in range(1, source_count)]
    tokens = jnp.stack(jnp.broadcast_arrays(*columns), axis=2, dtype=jnp.float32)
    mean, variance = (x(axis=(0, 1), keepdims=True) for x in (tokens.mean, tokens.var))
    return (tokens - mean) / jnp.sqrt(variance + 1e-10)
