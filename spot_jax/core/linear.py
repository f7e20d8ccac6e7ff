"""Linear algebra on rows. Large products run on the devices, and float64 solves on the host.

A function that takes its namespace from an argument is portable: it accepts NumPy or traced arrays.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse

from spot_jax.core.dense import transpose_matrix
from spot_jax.core.mapping import map_portable, map_runs
from spot_jax.core.types import Array, Rows

_EPSILON = 1e-12
_NOISE_FLOOR = 1e-6  # The fraction of the largest variance below which float32 products are noise.
_MIN_SHRINKAGE = 1e-4  # Keeps that noise from making a covariance indefinite.
_BLOCK_ROWS = 1024
_OVERSAMPLING = 32
# Of this many axes only the span matters, so one power iteration suffices. On CUB a second adds
# 0.15% to the variance that new classes keep.
_MIN_SPAN_AXES = 256
_MIN_PROBES = 64  # Random projections of the targets, in the hyperparameter search.
_SEARCH_MULTIPLICATIONS = 50_000_000  # Multiplications for each (width, ridge) pair in that search.
_MIN_DEVICE_SEARCH_ROWS = 100  # With fewer, that search is faster than its compilation.


def get_namespace(array: Any) -> Any:
    """`numpy` for a NumPy array, and `jax.numpy` for a traced one."""
    return array.__array_namespace__()


def normalize_rows(x: Any) -> Any:
    """Rows scaled to length 1; a row of zeros is unchanged."""
    xp = get_namespace(x)
    return x / xp.maximum(xp.sqrt(compute_squared_norms(x)), _EPSILON)[..., None]


def compute_squared_norms(x: Any) -> Any:
    """Along the last axis. XLA's batched dot product is slower than its reduction."""
    return np.vecdot(x, x) if isinstance(x, np.ndarray) else jnp.square(x).sum(axis=-1)


def normalize_rows_smoothly(x: Array) -> jax.Array:
    """`normalize_rows` with a finite gradient at 0."""
    return jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _EPSILON) * x


def split_row_blocks(x: np.ndarray, size: int = _BLOCK_ROWS) -> list[np.ndarray]:
    """Views of at most `size` rows each. An empty `x` gives one empty view."""
    return [x[start : start + size] for start in range(0, max(len(x), 1), size)]


def map_blocks(function: Callable[[Any], Any], x: Any, size: int) -> Any:
    """`function(x)` for a row-wise `function`, with at most `size` rows in memory at a time."""
    if len(x) <= size:
        return function(x)
    if isinstance(x, np.ndarray):
        return jax.tree.map(
            lambda *parts: np.concatenate(parts), *map(function, split_row_blocks(x, size))
        )
    blocks = _split_traced(x, size)
    return jax.tree.map(
        lambda part: part.reshape(-1, *part.shape[2:])[: len(x)], jax.lax.map(function, blocks)
    )


def sum_blocks(function: Callable[[Any], Any], rows: Any) -> Any:
    """The sum of `function` over blocks of a tree of arrays [N, ...]. Rows of zeros must add 0."""
    first_leaf = jax.tree.leaves(rows)[0]
    if len(first_leaf) <= _BLOCK_ROWS:
        return function(rows)
    add = partial(jax.tree.map, operator.add)
    if isinstance(first_leaf, np.ndarray):
        slices = (
            slice(start, start + _BLOCK_ROWS) for start in range(0, len(first_leaf), _BLOCK_ROWS)
        )
        return reduce(add, (function(jax.tree.map(operator.itemgetter(x), rows)) for x in slices))
    blocks, traced = jax.tree.map(partial(_split_traced, size=_BLOCK_ROWS), rows), jax.jit(function)
    zeros = jax.tree.map(
        jnp.zeros_like, traced.eval_shape(jax.tree.map(operator.itemgetter(0), blocks))
    )
    return jax.lax.scan(lambda total, block: (add(total, traced(block)), None), zeros, blocks)[0]


def _split_traced(x: Array, size: int) -> jax.Array:
    """[N, ...] as [blocks, at most `size`, ...], with minimal zero padding for equal blocks."""
    block_count = -(-len(x) // size)
    padded = jnp.pad(x, [(0, -len(x) % block_count)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(block_count, -1, *x.shape[1:])


def sum_segments(x: Any, segments: Any, weights: Any, count: int) -> Any:
    """[count, d]: the weighted sum of the rows x [N, d] in each of the `segments` [N]."""
    if isinstance(x, np.ndarray):
        return sparse.csr_array((weights, (segments, np.arange(len(x)))), (count, len(x))) @ x
    return jax.ops.segment_sum(weights[:, None] * x, segments, count)


class Sketch(NamedTuple):
    """A count sketch that initialises `compute_principal_axes`, and saves a pass over the rows.

    Attributes:
      signs, segments: [N], each row's sign (0 for padding) and the sum that it is added to.
    """

    signs: Array
    segments: Array

    @classmethod
    def draw(cls, weight: np.ndarray, axis_count: int) -> Sketch:
        """The deterministic sketch for rows with `weight` [N]."""
        rng, row_count = np.random.default_rng(0), int(np.count_nonzero(weight))
        signs = rng.choice([-1, 1], row_count).astype(np.float32)
        segments = rng.permutation(row_count) % (axis_count + _OVERSAMPLING)
        padding = (0, len(weight) - row_count)
        return cls(np.pad(signs, padding), np.pad(segments, padding))


def compute_principal_axes(
    rows: Any, count: int, sketch: Sketch, load: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Orthonormal axes [d, count] of maximum variance in `rows` [N, d]; zeros past their rank.

    Wide rows use a randomised SVD (Halko et al., 2011), which is linear in d. NumPy's small solves
    are in float64. No step squares the condition number, so float32 suffices on a device.

    Args:
      rows, load: the centred rows are `load(rows)`, which is computed a block at a time.
    """
    first_row = load(jax.tree.map(lambda x: x[:1], rows))
    xp, size, width = get_namespace(first_row), count + _OVERSAMPLING, first_row.shape[1]

    def sum_rows(function: Callable[[Any, Sketch], Any]) -> Any:
        return sum_blocks(lambda block: function(load(block[0]), block[1]), (rows, sketch)).astype(
            float
        )

    if width <= 2 * size:
        variances, axes = xp.linalg.eigh(sum_rows(lambda x, _: x.T @ x))
    else:
        # Vectors are rows here, which gives both large products XLA's fast layouts on a CPU.
        image = sum_rows(
            lambda x, block_sketch: sum_segments(x, block_sketch.segments, block_sketch.signs, size)
        )
        for _ in range(1 if count >= _MIN_SPAN_AXES else 2):
            basis = xp.linalg.qr(image.T)[0].T
            image = sum_rows(partial(_multiply_scatter, basis.astype(first_row.dtype)))
        gram = image @ basis.T
        gram += (_NOISE_FLOOR * xp.trace(gram) + _EPSILON**2) * xp.eye(size)
        factor = xp.linalg.solve(xp.linalg.cholesky(gram), image)  # Of the Nyström approximation.
        variances, rotation = xp.linalg.eigh(factor @ factor.T)
        axes = factor.T @ (rotation / xp.sqrt(xp.maximum(variances, _EPSILON))[None])
    variances, axes = variances[::-1][:count], axes[:, ::-1][:, :count]
    # Rounding must not decide an axis's sign, or a change of units would change the random draws.
    signs = xp.sign(xp.cos(xp.arange(width)) @ axes) * (variances > _NOISE_FLOOR * variances[0])
    return (axes * signs[None]).astype(np.float32)


def _multiply_scatter(basis: Any, x: Any, _: Sketch) -> Any:
    return (basis @ x.T) @ x


def compute_right_singular_vectors(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values [r] and right singular vectors [r, d] of x [N, d], for r = min(N, d).

    An eigendecomposition of the smaller Gram matrix takes a third of an SVD's time. In float64 it
    resolves singular values down to float32's precision; vectors past the rank may be 0.
    """
    x, is_wide = x.astype(np.float64), len(x) < x.shape[1]
    variances, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    singular_values, vectors = np.sqrt(variances[::-1].clip(0)), vectors.T[::-1]
    if not is_wide:
        return singular_values, vectors
    is_resolved = singular_values > _NOISE_FLOOR * singular_values[0]
    return singular_values, vectors @ x / np.where(is_resolved, singular_values, np.inf)[:, None]


def average_classes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[C, d], in float64, for labels `y` that include every class."""
    chex.assert_equal_shape_prefix([x, y], 1)
    counts = np.bincount(y)
    return sum_segments(x, y, 1 / counts[y], len(counts))


def compute_class_means(row_sets: Iterable[Rows]) -> list[np.ndarray]:
    """The class means [C, d] of each set of rows, whose labels include every class."""
    return map_portable(bind_class_weights(_average_classes, rows) for rows in row_sets)


def compute_class_moments(row_sets: Iterable[Rows]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The class means [C, d] and the within-class covariance [d, d] of each set, in float64."""
    moments = map_portable(bind_class_weights(compute_moments, rows) for rows in row_sets)
    return [(means.astype(np.float64), within.astype(np.float64)) for means, within in moments]


def shrink_covariance(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    """Moves `covariance` towards the multiple of the identity that has the same trace."""
    shrinkage = max(shrinkage, _MIN_SHRINKAGE)
    variance = max(covariance.diagonal().mean(), _EPSILON)
    return (1 - shrinkage) * covariance + shrinkage * variance * np.eye(len(covariance))


def fit_whitenings(row_sets: Iterable[Rows], shrinkage: float) -> list[np.ndarray]:
    """For each set, a triangular matrix [d, d] that whitens its shrunk within-class covariance."""
    factors = (
        linalg.cholesky(shrink_covariance(within, shrinkage)).astype(np.float32)
        for _, within in compute_class_moments(row_sets)
    )
    # A factor has the root of the covariance's condition number, so float32 can invert it.
    return [np.ascontiguousarray(linalg.lapack.strtri(factor)[0]) for factor in factors]


def whiten_rows(x: Any, whitening: Any) -> Any:
    """Features [..., d] times `whitening`, scaled to length 1."""
    return normalize_rows(x.reshape(-1, len(whitening)) @ whitening).reshape(x.shape)


def bind_class_weights(function: Callable[..., Any], rows: Rows) -> partial[Any]:
    """`function` of `rows`, weights [N] that sum to 1 in each class, and the class `count`."""
    counts = np.bincount(rows.y, rows.weight)
    return partial(
        function, rows, (rows.weight / counts[rows.y]).astype(np.float32), count=len(counts)
    )


def _average_classes(rows: Rows, class_weights: Any, *, count: int) -> Any:
    return sum_segments(rows.x, rows.y, class_weights, count)


def compute_moments(rows: Rows, class_weights: Any, *, count: int) -> tuple[Any, Any]:
    """The class means and the within-class covariance, for `bind_class_weights`."""
    means = _average_classes(rows, class_weights, count=count)
    residuals = (rows.x - means[rows.y]) * rows.weight[:, None]
    transposed = residuals.T if isinstance(residuals, np.ndarray) else transpose_matrix(residuals)
    return means, transposed @ residuals / rows.weight.sum()


def compute_squared_distances(a: Any, b: Any) -> Any:
    return (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * a @ b.T


class KernelRidge(NamedTuple):
    """The regression mean + exp(-|a - centres|² / width) @ coefficients, plus any slope * a."""

    centres: Array
    width: Array | float
    coefficients: Array
    mean: Array
    slope: Array | float | None = None

    def predict(self, inputs: Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self.predict_with(jnp, inputs)

    def predict_with(self, xp: ModuleType, inputs: Any) -> Any:
        """`predict` in the array module `xp`. NumPy compiles nothing."""
        kernel = xp.exp(-compute_squared_distances(inputs, self.centres) / self.width)
        outputs = xp.add(self.mean[None], kernel @ self.coefficients)
        return outputs if self.slope is None else outputs + self.slope * inputs


def fit_kernel_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    sloped: bool = False,
    widths: tuple[float, ...] = (0.5, 1, 2, 4, 8, 32),
    ridges: tuple[float, ...] = (3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1),
) -> tuple[KernelRidge, np.ndarray]:
    """The RBF kernel ridge with the minimum leave-one-out error, and its errors [N, d].

    Args:
      sloped: whether to add slope * inputs, with a fitted slope, if `inputs` and `targets` have one
        shape. Otherwise a prediction is a linear combination of the training targets.
      widths: multiples of the mean squared distance between the inputs.
    """
    chex.assert_equal_shape_prefix([inputs, targets], 1)
    inputs = inputs.astype(np.float64)
    # Errors are linear in the targets, so those of the inputs themselves give the best slope.
    regressands = np.stack(
        [targets, inputs] if sloped and inputs.shape == targets.shape else [targets],
        dtype=np.float64,
    )
    means = regressands.mean(axis=1)
    probes = regressands = regressands - means[:, None]
    # With many rows, a few random projections rank the hyperparameters nearly as all columns do.
    if regressands.shape[2] > (
        count := max(_MIN_PROBES, _SEARCH_MULTIPLICATIONS // len(inputs) ** 2)
    ):
        probes = regressands @ np.random.default_rng(0).standard_normal(
            (regressands.shape[2], count)
        )
    # The search needs only the rows' inner products, which a triangular factor preserves.
    if probes.shape[2] > (row_count := len(regressands) * len(inputs)):
        factor = np.linalg.qr(probes.reshape(row_count, -1).T, mode="r").T
        probes = factor.reshape(len(regressands), len(inputs), row_count)
    probes = (probes / (np.abs(probes).max() or 1)).astype(np.float32)
    distances = compute_squared_distances(inputs, inputs)
    kernel_widths = np.array(widths) * max(distances.mean(), _EPSILON)
    map_calls = map_runs if len(inputs) >= _MIN_DEVICE_SEARCH_ROWS else map_portable
    losses = map_calls(
        partial(_compute_search_losses, distances, x, probes, np.array(ridges))
        for x in kernel_widths
    )
    width_index, ridge_index = divmod(int(np.argmin(losses)), len(ridges))
    width, ridge = kernel_widths[width_index], np.array([ridges[ridge_index]])
    (slope,), (coefficients,), (errors,) = _compute_leave_one_out_errors(
        np.exp(-distances / width), regressands, ridge
    )
    if len(regressands) == 1:
        return KernelRidge(inputs, width, coefficients, means[0]), errors
    return KernelRidge(inputs, width, coefficients, means[0] - slope * means[1], slope), errors


def _compute_search_losses(distances: Any, width: Any, probes: Any, ridges: Any) -> Any:
    kernel = get_namespace(probes).exp(-distances / width)
    errors = _compute_leave_one_out_errors(kernel, probes, ridges)[2]
    return compute_squared_norms(errors.reshape(len(ridges), -1))


def _compute_leave_one_out_errors(
    kernel: Any, regressands: Any, ridges: Any
) -> tuple[Any, Any, Any]:
    """For each ridge [R]: the best slope [R], and the coefficients and errors [R, N, d].

    The target is the first of `regressands` [S, N, d], minus the slope times any second one. The
    results have the dtype of `regressands`.
    """
    xp, dtype = get_namespace(regressands), regressands.dtype
    eigenvalues, basis = xp.linalg.eigh(kernel)
    inverse_eigenvalues = (1 / (eigenvalues[None] + ridges[:, None])).astype(dtype)
    basis = basis.astype(dtype)
    coefficients = basis @ (inverse_eigenvalues[:, None, :, None] * (basis.T @ regressands)[None])
    leverages = (inverse_eigenvalues @ xp.square(basis).T)[:, :, None]
    slopes, combined = xp.zeros(len(ridges), dtype), coefficients[:, 0]
    if len(regressands) == 2:
        errors = (coefficients / leverages[:, None]).reshape(len(ridges), 2, -1)
        products = xp.vecdot(errors, errors[:, 1:])
        slopes = products[:, 0] / xp.maximum(products[:, 1], _EPSILON)
        combined = combined - slopes[:, None, None] * coefficients[:, 1]
    return slopes, combined, combined / leverages
