"""The feature space that a task's generator, candidates and classifier share.

Each is fitted on the task's own training rows, and then applied unchanged to any other row.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import chex
import numpy as np
from flax import struct

from spot_jax.core.linear import (
    Sketch,
    average_classes,
    compute_principal_axes,
    compute_right_singular_vectors,
    compute_squared_norms,
    get_namespace,
    map_blocks,
    normalize_rows,
    split_row_blocks,
    sum_blocks,
)
from spot_jax.core.mapping import map_portable
from spot_jax.core.types import Array, Rows, Task

# Root-mean-square lengths at which adversarial generators learn fastest from N(0, 0.02²) weights.
_FEATURE_LENGTH = 5.0
_CLASS_VECTOR_LENGTH = 2.0
VECTOR_SHRINKAGE = 0.4  # Of the whitening under which `fit_vectors` takes the class means.
_RIDGE = 0.3
_STANDARD_ERRORS = 4  # Of a sum of cosines between unrelated directions.
# The magnitude of a column's deviation transfers between classes better than its sign.
SIGNED_WEIGHT = 0.3
_CACHE_BLOCK_ROWS = 64
# A shared space keeps every column if there are at most this many for each of its components.
_MAX_SHARED_COLUMNS = 4
_SHARED_CONSTANT = 0.25  # As small as a typical column, so that it hardly turns a row.


class SpaceKind(NamedTuple):
    """The settings common to all the spaces of a run, which give them the same widths.

    Attributes:
      name: one of `KINDS`, or `SHARED`.
      projected: whether the class vectors lie in the feature space, and use its projection.
    """

    name: str = "root"
    projected: bool = False

    @property
    def rooted(self) -> bool:
        """Whether rows take the signed root and unit length."""
        return self.name in ("root", "root-standard")

    @property
    def unit_vectors(self) -> bool:
        """Whether class vectors take unit length, or else have standardised columns."""
        return self.name in ("root", SHARED)


KINDS = ("root", "root-standard", "standard", "magnitudes")
SHARED = "shared"  # The kind for rows and class vectors from one encoder.


class RowMap(struct.PyTreeNode):
    """The part of a `Space` that maps rows, with the same fields. Its methods are portable."""

    origin: Array
    transform: Array
    scale: Array | None = None
    bias: Array | None = None
    rooted: bool = struct.field(pytree_node=False, default=False)
    magnitudes: bool = struct.field(pytree_node=False, default=False)
    normalized: bool = struct.field(pytree_node=False, default=False)

    def compute_columns(self, x: Any) -> Any:
        """The input of `transform`, for raw features [N, d]."""
        x = _apply_signed_sqrt(x) if self.rooted else normalize_rows(x) if self.normalized else x
        xp, z = get_namespace(x), x - self.origin[None]
        z = z if self.scale is None else z * self.scale[None]
        return xp.hstack([SIGNED_WEIGHT * xp.arcsinh(z), xp.log1p(z * z)]) if self.magnitudes else z

    def apply(self, x: Any) -> Any:
        """Raw float32 features [N, d] in the space."""
        columns = _compute_columns(self, x)
        if self.transform.ndim == 1:
            return columns * self.transform[None]
        return (
            columns @ self.transform
            if self.bias is None
            else columns @ self.transform + self.bias[None]
        )


class Space(NamedTuple):
    """A map of raw features [d] and raw class vectors [A]. Models store these fields by name.

    Attributes:
      rooted: whether the features' signed square root and L2 normalisation come first.
      origin: [d], subtracted from the features.
      transform: a scale for each dimension, or a projection to k dimensions.
      vector_origin: [A], subtracted from the class vectors.
      vector_length: the final length of class vectors if `vector_unit`, or else a scale factor.
      vector_rooted: whether class vectors have their signed square root taken first.
      vector_scale: [A], a factor for each entry of the centred class vectors.
      vector_damping: B [r, A], after which a class vector a becomes a - a BᵀB.
      vector_projected: whether class vectors take the features' projection in place of damping.
      vector_unit: whether class vectors get unit length, before `vector_origin` and at the end.
      scale: [d], which standardises the centred features to z.
      magnitudes: whether z then becomes asinh z and log(1 + z²), concatenated.
      bias: [k], added after the projection.
      offset: [d], float64, subtracted from raw features before they are rounded to float32. Only a
        model's space has one: a `Dataset`'s rows have it subtracted already.
      normalized: whether the features' L2 normalisation comes first, without a root.
    """

    rooted: bool
    origin: np.ndarray
    transform: np.ndarray
    vector_origin: np.ndarray
    vector_length: float
    vector_rooted: bool = False
    vector_scale: np.ndarray | None = None
    vector_damping: np.ndarray | None = None
    vector_projected: bool = False
    vector_unit: bool = True
    scale: np.ndarray | None = None
    magnitudes: bool = False
    bias: np.ndarray | None = None
    offset: np.ndarray | None = None
    normalized: bool = False

    @property
    def feature_width(self) -> int:
        return len(self.origin)

    @property
    def vector_width(self) -> int:
        return len(self.vector_origin)

    @property
    def row_map(self) -> RowMap:
        flags = bool(self.rooted), bool(self.magnitudes), bool(self.normalized)
        return RowMap(self.origin, self.transform, self.scale, self.bias, *flags)

    @property
    def has_cosine(self) -> bool:
        """Whether rows and class vectors share a space, and the rows' map is affine."""
        return bool(self.vector_projected) and self.bias is not None

    def compute_cosine_kernel(self, vectors: np.ndarray) -> np.ndarray:
        """A kernel [C, k] that scores mapped rows as their raw product with unit `vectors` would.

        That is exact unless the projection drops columns.
        """
        assert self.bias is not None
        unit = normalize_rows(np.asarray(vectors, np.float64))
        scale = 1 if self.scale is None else np.where(self.scale > 0, self.scale, np.inf)
        kernel = (unit / scale) @ self.transform / np.square(self.transform).sum(axis=0).max()
        kernel[:, -1] = (unit @ self.origin - kernel @ self.bias) / self.bias[-1]
        return kernel.astype(np.float32)

    def rows(self, rows: Rows) -> Rows:
        """Raw rows in the space. It runs in NumPy, so that prediction compiles nothing."""
        chex.assert_shape(rows.x, (None, self.feature_width))
        row_map, offset = self.row_map, self.offset
        blocks = [
            row_map.apply(np.asarray(x if offset is None else x - offset, np.float32))
            for x in split_row_blocks(np.asarray(rows.x))
        ]
        return rows.replace(x=np.concatenate(blocks, dtype=np.float32))

    def vectors(self, vectors: Array) -> np.ndarray:
        chex.assert_shape(vectors, (None, self.vector_width))
        a = np.asarray(vectors)
        if self.vector_unit:
            a = _apply_signed_sqrt(a) if self.vector_rooted else normalize_rows(a)
        a = a - self.vector_origin
        if self.vector_scale is not None:
            a = a * self.vector_scale
        if self.vector_projected:
            a = a @ self.transform
        elif self.vector_damping is not None:
            a = a - a @ self.vector_damping.T @ self.vector_damping
        return float(self.vector_length) * (normalize_rows(a) if self.vector_unit else a)


def fit_min_max(task: Task) -> Space:
    """The f-CLSWGAN family's space: each dimension's training values span [0, 1].

    Class vectors get unit length, or one common factor if normalising would make two equal.
    """
    x, vectors = task.rows.unpadded()[0], np.asarray(task.class_vectors)
    minimum, span = x.min(axis=0), np.ptp(x, axis=0)
    space = Space(False, minimum, 1 / np.where(span > 0, span, 1), np.zeros_like(vectors[0]), 1.0)
    if differ_only_in_norm(vectors):
        return space._replace(vector_unit=False, vector_length=1 / _compute_rms_norm(vectors))
    return space


def create_identity_space(task: Task) -> Space:
    """For rows and class vectors that are in a space already."""
    rows, vectors = (np.zeros(x.shape[1], np.float32) for x in (task.rows.x, task.class_vectors))
    return Space(False, rows, rows + 1, vectors, 1.0, vector_unit=False)


def fit_row_maps(requests: Iterable[tuple[Any, Rows, int, SpaceKind]]) -> list[Space]:
    """Spaces of principal components, which map no class vectors until `fit_vectors`.

    Args:
      requests: raw features [N, d], on the host or uploaded; the training rows, as indices into
        them; the maximum number of components; and the kind.
    """
    placeholder, spaces, calls = np.zeros(0, np.float32), [], []
    for features, rows, width, kind in requests:
        origin, scale = np.zeros(features.shape[1], np.float32), None
        if not kind.rooted and kind.name != SHARED:
            origin, scale = compute_standardisation(np.asarray(features)[rows.unpadded()[0]])
        magnitudes = kind.name == "magnitudes"
        spaces.append(
            Space(
                kind.rooted,
                origin,
                placeholder,
                placeholder,
                1.0,
                scale=scale,
                magnitudes=magnitudes,
                normalized=kind.name == SHARED,
            )
        )
        # Capped by the padded shape, which episodes share, and not by each episode's rank.
        count = min(width, len(rows.y), len(origin) * (1 + magnitudes))
        sketch: Sketch | None = Sketch.draw(np.asarray(rows.weight), count)
        if kind.name == SHARED and len(origin) <= _MAX_SHARED_COLUMNS * width:
            sketch = None  # The seen rows' axes would drop much of the unseen classes' vectors.
        calls.append(partial(_fit_axes, spaces[-1].row_map, features, rows, sketch, count=count))
    return [
        _attach_axes(space, *fit) for space, fit in zip(spaces, map_portable(calls), strict=True)
    ]


def _fit_axes(
    row_map: RowMap, features: Any, rows: Rows, sketch: Sketch | None, *, count: int
) -> tuple[Any, Any, Any]:
    """The columns' mean, their principal axes, and their mean squared distance from the mean.

    Without a `sketch`, the axes are the columns themselves.
    """

    def load_columns(block: Rows, centre: Any) -> Any:
        columns = _compute_columns(row_map, features[block.x])
        return (columns - centre) * block.weight[:, None]

    row_count = rows.weight.sum()
    centre = sum_blocks(lambda block: load_columns(block, 0).sum(axis=0), rows) / row_count
    load = partial(load_columns, centre=centre[None])
    variance = sum_blocks(lambda block: compute_squared_norms(load(block)).sum(), rows) / row_count
    if sketch is None:
        return centre, np.eye(len(centre), dtype=np.float32), variance
    return centre, compute_principal_axes(rows, count, sketch, load), variance


def _attach_axes(space: Space, centre: np.ndarray, axes: np.ndarray, variance: float) -> Space:
    axes = axes * np.float32(_FEATURE_LENGTH / (np.sqrt(variance) if variance > 1e-12 else 1))
    if space.rooted:
        return space._replace(origin=centre, transform=axes)
    # Classifiers give rows unit length. A constant column preserves a row's norm as an angle.
    constant = _SHARED_CONSTANT if space.normalized else _FEATURE_LENGTH
    axes, bias = np.pad(axes, ((0, 0), (0, 1))), np.hstack([-centre @ axes, [constant]])
    return space._replace(transform=axes, bias=bias.astype(np.float32))


def _compute_columns(row_map: RowMap, x: Any) -> Any:
    """NumPy processes `_CACHE_BLOCK_ROWS` rows at a time, which stay in the CPU cache."""
    return map_blocks(
        row_map.compute_columns, x, _CACHE_BLOCK_ROWS if isinstance(x, np.ndarray) else len(x)
    )


def fit_vectors(space: Space, seen: np.ndarray, means: np.ndarray | None, kind: SpaceKind) -> Space:
    """`space` with a map of class vectors, from the seen ones [C, A].

    Args:
      means: [C, k], of those classes' whitened rows. None projects the vectors as the rows are.
    """
    if kind.unit_vectors:
        # The root stabilises the variance of counts and fractions; it degrades signed vectors.
        is_rooted = kind.rooted and (means is None or bool(seen.min() >= 0))
        origin = (_apply_signed_sqrt(seen) if is_rooted else normalize_rows(seen)).mean(axis=0)
        space = space._replace(vector_origin=origin, vector_rooted=is_rooted)
    else:
        origin, scale = compute_standardisation(seen)
        space = space._replace(vector_origin=origin, vector_scale=scale, vector_unit=False)
    if means is None:
        space = space._replace(vector_projected=True)
    else:
        scale, damping = _estimate_vector_noise(normalize_rows(means), space.vectors(seen))
        scale = scale if space.vector_scale is None else scale * space.vector_scale
        space = space._replace(vector_scale=scale, vector_damping=damping)
    length = 1.0 if kind.unit_vectors else _compute_rms_norm(space.vectors(seen))
    return space._replace(vector_length=_CLASS_VECTOR_LENGTH / length)


def compute_column_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance, in float64."""
    mean = x.mean(axis=0, dtype=np.float64)
    blocks = (block - mean for block in split_row_blocks(x, _CACHE_BLOCK_ROWS))
    squares = (np.einsum("nd,nd->d", block, block) for block in blocks)
    return mean, sum(squares, np.zeros_like(mean)) / len(x)


def compute_standardisation(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and 1 / standard deviation. A constant column gets 0, in any unit."""
    mean, variance = compute_column_moments(x)
    is_varying = (np.ptp(x, axis=0) > 0) & (variance > float(np.finfo(np.float32).tiny) ** 2)
    return mean.astype(np.float32), (np.where(is_varying, variance, np.inf) ** -0.5).astype(
        np.float32
    )


def differ_only_in_norm(vectors: np.ndarray) -> bool:
    """Whether two of `vectors` differ in norm but are equal after normalisation."""
    quantised_directions = map(bytes, np.rint(1e4 * normalize_rows(vectors)).astype(np.int16))
    lengths, first_by_direction = np.sqrt(np.vecdot(vectors, vectors)), dict[bytes, float]()
    first_lengths = [
        first_by_direction.setdefault(*pair)
        for pair in zip(quantised_directions, lengths, strict=True)
    ]
    return not np.allclose(lengths, first_lengths, rtol=1e-3, atol=0)


def select_space_kind(name: str, task: Task) -> SpaceKind:
    """Kind `name`, projected if class vectors align with class means, as from a joint encoder."""
    (x, y), seen = task.rows.unpadded(), np.asarray(task.class_vectors)[: task.num_seen]
    if seen.shape[1] != x.shape[1] or name not in ("root", "standard", SHARED):
        return SpaceKind(name)
    if name != "standard":
        normalize = _apply_signed_sqrt if name == "root" else normalize_rows
        seen, means = normalize(seen), average_classes(normalize(x), y)
    else:
        seen = seen * compute_standardisation(seen)[1]
        means = average_classes(x, y) * compute_standardisation(x)[1]
    a, b = (normalize_rows(v - v.mean(axis=0)) for v in (seen, means))
    return SpaceKind(name, bool(np.vdot(a, b) > _STANDARD_ERRORS * np.sqrt(len(a) / a.shape[1])))


def _estimate_vector_noise(means: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scale and a damping that half whiten the part of `vectors` that `means` do not predict.

    That part is the leave-one-out residual of a ridge regression from each seen class's mean to
    its vector.
    """
    inverse = np.linalg.inv(means @ means.T + _RIDGE * np.eye(len(means)))
    errors = inverse @ (vectors - vectors.mean(axis=0)) / np.diag(inverse)[:, None]
    variances = np.square(errors).mean(axis=0)
    scale = (variances + 0.01 * variances.mean() + 1e-12) ** -0.25
    singular_values, directions = compute_right_singular_vectors(errors * scale)
    attenuation = (1 + singular_values**2 / (2 * np.mean(singular_values**2) + 1e-12)) ** -0.5
    return scale.astype(np.float32), (np.sqrt(1 - attenuation)[:, None] * directions).astype(
        np.float32
    )


def _compute_rms_norm(x: np.ndarray) -> float:
    """The rows' root-mean-square length, or 1 for rows of zeros."""
    length = float(np.sqrt(np.vecdot(x, x).mean(dtype=np.float64)))
    return length if length > 1e-6 else 1.0


def _apply_signed_sqrt(x: Any) -> Any:
    xp = get_namespace(x)
    return normalize_rows(xp.copysign(xp.sqrt(xp.abs(x)), x))
