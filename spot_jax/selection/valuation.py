"""Baselines that value each candidate on validation rows: KNN-Shapley and influence functions.

An unseen class has no validation rows. Its proxies are its regressed mean, which the rule also
knows, plus the deviations of random real rows from their own classes' means.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.classifiers.base import flatten_pool
from spot_jax.classifiers.softmax import Softmax
from spot_jax.core.dense import inner
from spot_jax.core.keys import create_host_rng
from spot_jax.core.linear import compute_squared_norms, normalize_rows
from spot_jax.core.mapping import map_nested, map_runs
from spot_jax.core.types import Array, ClassMeans, Pool, Rows, Task
from spot_jax.selection.base import PriorityRequest, Selector
from spot_jax.selection.geometry import compute_pool_means

_PROXIES_PER_CLASS = 32
_MAX_BLOCK_CLASSES = 128  # Classes that compete, which keeps the cost linear in their number.
_NEIGHBOUR_COUNT = 10
_L2, _FIT_STEPS = 0.01, 60
_CG_TOLERANCE, _CG_ITERATIONS = 1e-3, 50


class KnnShapley(Selector):
    """Each candidate's exact Shapley value for a nearest-neighbour classifier of the pool."""

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return _compute_pool_values(compute_knn_shapley, requests)


class Influence(Selector):
    """How fast the validation loss of a softmax of the pool falls with each candidate's weight."""

    @classmethod
    def prioritize_batch(cls, requests: Sequence[PriorityRequest]) -> list[Array]:
        return _compute_pool_values(fit_and_compute_influence, requests)


def compute_knn_shapley(
    x: Array, validation_x: Array, neighbour_count: int = _NEIGHBOUR_COUNT
) -> jax.Array:
    """Shapley values [C, K] of x [C, K, d], averaged over `validation_x` [C, M, d].

    A row's label is its index along the first axis. The utility is the number of correct labels
    among the nearest `neighbour_count`, divided by that count (Jia et al., 2019, Theorem 1).
    """
    rows, pool_size = x.reshape(-1, x.shape[2]), x.shape[1]
    norms, ranks = compute_squared_norms(rows), np.arange(1, len(rows) + 1)
    coefficients = np.float32(1 / np.maximum(ranks, neighbour_count))

    def compute_class_values(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, label = inputs
        order = jnp.argsort(norms[None] - 2 * inner(queries, rows, "float32"), axis=1)
        is_match = jnp.float32(order // pool_size == label)
        increments = (is_match - jnp.pad(is_match[:, 1:], ((0, 0), (0, 1)))) * coefficients[None]
        values = jax.lax.cumsum(increments, axis=1, reverse=True)
        return jnp.zeros(len(rows)).at[order].add(values)

    totals = jax.lax.map(compute_class_values, (validation_x, jnp.arange(len(x)))).mean(axis=0)
    return totals.reshape(x.shape[:2]) / validation_x.shape[1]


def compute_influence(kernel: Array, rows: Rows, validation: Rows, l2: float) -> jax.Array:
    """[N]: -d(validation loss) / d(row's weight), or ∇ℓᵀ H⁻¹ ∇L (Koh and Liang, 2017).

    `kernel` [C, d] minimises Σ weight · cross-entropy + l2 / 2 · |kernel|² over `rows`.
    """

    def compute_probs_and_errors(part: Rows) -> tuple[jax.Array, jax.Array]:
        probs = jax.nn.softmax(inner(kernel, part.x, "float32"), axis=0)
        return probs, probs - (jnp.arange(len(kernel))[:, None] == part.y[None])

    probs, errors = compute_probs_and_errors(rows)

    def multiply_hessian(direction: jax.Array) -> jax.Array:
        changes = inner(direction, rows.x, "float32")
        changes -= (probs * changes).sum(axis=0, keepdims=True)
        return (probs * changes * rows.weight[None]) @ rows.x + l2 * direction

    gradient = (compute_probs_and_errors(validation)[1] * validation.weight[None]) @ validation.x
    solution, _ = jax.scipy.sparse.linalg.cg(
        multiply_hessian, gradient, tol=_CG_TOLERANCE, maxiter=_CG_ITERATIONS
    )
    return (errors * inner(solution, rows.x, "float32")).sum(axis=0)


def fit_and_compute_influence(x: Array, validation_x: Array) -> jax.Array:
    """Influences [C, K] of x [C, K, d] on `validation_x` [C, M, d], both at unit length."""
    classes, no_rows = jnp.arange(len(x)), Rows(x[0, :0], np.zeros(0, int), np.zeros(0))
    pool, proxies = (Pool(normalize_rows(part), classes) for part in (x, validation_x))
    rows, validation = (flatten_pool(p, jnp.full(p.shape, 1 / p.shape[1])) for p in (pool, proxies))
    task = Task(no_rows, classes[:, None], num_seen=0)
    fit = Softmax("float32", _L2, _FIT_STEPS).fit(
        jax.random.key(0), task, pool, jnp.ones(pool.shape)
    )
    return compute_influence(fit["kernel"], rows, validation, _L2).reshape(pool.shape)


def _compute_pool_values(
    compute_values: Callable[[Array, Array], jax.Array], requests: Sequence[PriorityRequest]
) -> list[Array]:
    """`compute_values(candidates, proxies)` for each block of each request's classes."""

    def build_calls(request: PriorityRequest) -> list[partial[jax.Array]]:
        _, _, key, pooled = request
        rows, class_count = pooled.task.rows, len(pooled.pool.classes)
        block_count = -(-class_count // _MAX_BLOCK_CLASSES)
        blocks = np.resize(np.arange(class_count), (block_count, -(-class_count // block_count)))
        shape = *blocks.shape, _PROXIES_PER_CLASS
        row_indices = create_host_rng(key).integers(len(rows.labels), size=shape)
        return [
            partial(
                _compute_block_values,
                pooled.pool.x,
                rows,
                pooled.means,
                *block,
                compute_values=compute_values,
            )
            for block in zip(blocks, row_indices, strict=True)
        ]

    blocks = map_nested(map_runs, map(build_calls, requests))
    return [
        np.concatenate(values)[: len(x.pooled.pool.classes)]
        for x, values in zip(requests, blocks, strict=True)
    ]


def _compute_block_values(
    x: Array,
    rows: Rows,
    means: ClassMeans,
    classes: Array,
    row_indices: Array,
    *,
    compute_values: Callable[[Array, Array], jax.Array],
) -> jax.Array:
    assert means.regressed is not None
    pool = Pool(x[classes], classes)
    _, regressed = compute_pool_means(pool, means._replace(regressed=means.regressed[classes]))
    deviations = rows.x[row_indices] - means.seen[rows.y[row_indices]]
    return compute_values(pool.x, regressed[:, None] + deviations)
