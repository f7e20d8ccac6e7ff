"""The default recipe's softmax regression, trained by one scan of Nesterov steps."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax

from spot_jax.classifiers.base import flatten_pool, normalize_weights
from spot_jax.classifiers.linear import Linear, balance_rows, replace_unseen_kernel
from spot_jax.core.dense import inner, matmul
from spot_jax.core.types import Array, Key, Params, Pool, Rows, Task

_EPSILON = 1e-12
# The maximum real rows, and candidates, per step, unless `_MIN_EPOCHS` needs more. Four times as
# many change the kernel by under 2% on CUB and FLO, and no validation score by over 0.03.
_BATCH_SIZE = 1024
_MIN_EPOCHS = 4
_SMALL_FIT_WIDTH = 64  # Selections of up to this size share one program.


class Softmax(Linear):
    """Minimises Σ weight · cross-entropy + l2 / 2 · |kernel|², with a weight of 1 for each class.

    For rows of norm at most 1, the curvature lies between l2 and about 1 + l2 whatever the data.
    That fixes the step size and the momentum, and the error falls by about sqrt(l2) a step.
    """

    l2: float
    steps: int = struct.field(pytree_node=False)

    def fit(self, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        real = jax.tree.map(lambda part: part[:, None], balance_rows(task))
        labels = jnp.broadcast_to(pool.classes[:, None], pool.shape)
        # Adjacent candidates stay in one batch, as the Gaussian's antithetic pairs need.
        pairs = jax.tree.map(
            lambda part: _group_rows(part.swapaxes(0, 1), 2),
            Rows(pool.x, labels, normalize_weights(weight)),
        )
        batch_sets = [self._split_batches(rows) for rows in (real, pairs) if rows.y.size]

        def grad_fn(kernel: jax.Array, step: jax.Array) -> jax.Array:
            batches = (
                jax.tree.map(lambda part: part[step % len(part)], rows) for rows in batch_sets
            )
            gradients = (
                _compute_gradient(_compute_probs(kernel, batch.x, self.dtype), batch, self.dtype)
                for batch in batches
            )
            return reduce(jnp.add, gradients)

        start = jnp.zeros((task.num_classes, pool.x.shape[-1]))
        return {"kernel": self._minimise(grad_fn, start, self.steps)}

    def get_fit_width(self, weight: np.ndarray) -> int:
        """Truncates a small selection, whose batches would otherwise be mostly zero weights."""
        return weight.shape[1] if weight[:, _SMALL_FIT_WIDTH:].any() else _SMALL_FIT_WIDTH

    def warm_start(self, params: Params, task: Task, pool: Pool) -> Params:
        """Adds the full pool's gradient, and a model of each unseen class's block of the Hessian.

        That block is `isotropic` * I + `axis` `axis`ᵀ: the rows that a class competes for have a
        mean, and are whitened around it.
        """
        rows = flatten_pool(pool, jnp.full(pool.shape, 1 / pool.shape[1]))
        probs = _compute_unseen_probs(params["kernel"], task, pool)
        gradient, curvatures = _differentiate_unseen(probs, rows, task.num_seen)
        trace = curvatures.sum(axis=1, keepdims=True)
        axis = curvatures @ rows.x * lax.rsqrt(trace + _EPSILON)
        variance = trace - _dot_rows(axis, axis)
        isotropic = self.l2 + variance / axis.shape[1]
        return params | {"gradient": gradient, "axis": axis, "isotropic": isotropic}

    def bind_pool(self, start: Params, task: Task, pool: Pool) -> Params:
        return start | {"probs": _compute_unseen_probs(start["kernel"], task, pool)}

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        """One approximate Newton step for each unseen class. The seen classes' weights are fixed.

        Its direction comes from `warm_start`'s model of the Hessian, and its length from the exact
        curvature of the selected candidates' loss along that direction.
        """
        rows = flatten_pool(pool, normalize_weights(weight))
        axis, isotropic = start["axis"], start["isotropic"]
        probs = (start if "probs" in start else self.bind_pool(start, task, pool))["probs"]
        gradient, curvatures = _differentiate_unseen(probs, rows, task.num_seen)
        residual = start["gradient"] - gradient
        direction = residual - axis * _dot_rows(axis, residual) / (
            isotropic + _dot_rows(axis, axis)
        )
        logit_changes = inner(direction, rows.x, "float32")
        curvature = _dot_rows(curvatures, jnp.square(logit_changes))
        curvature += self.l2 * _dot_rows(direction, direction)
        # For the full pool this is 0 / 0, and the model's length gives the weights a gradient.
        length = (_dot_rows(residual, direction) + _EPSILON) / (curvature + _EPSILON * isotropic)
        unseen = start["kernel"][task.num_seen :] + length * direction
        return replace_unseen_kernel(start, task, unseen)

    def _split_batches(self, rows: Rows) -> Rows:
        """Splits groups of rows [G, ...] into batches [B, N], with weights scaled by B."""
        count = min(-(-rows.y.size // _BATCH_SIZE), len(rows.y), max(1, self.steps // _MIN_EPOCHS))
        x, y, weight = (
            _group_rows(part, count).swapaxes(0, 1) for part in (rows.x, rows.y, rows.weight)
        )
        x = x.astype(self.dtype).reshape(count, -1, x.shape[-1])
        return Rows(x, y.reshape(count, -1), count * weight.reshape(count, -1))

    def _minimise(
        self, grad_fn: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array, steps: int
    ) -> jax.Array:
        rate = jnp.sqrt(self.l2 / (1 + self.l2))
        sgd = optax.sgd(1 / (1 + self.l2), momentum=(1 - rate) / (1 + rate), nesterov=True)

        def step(state: tuple[jax.Array, optax.OptState], index: jax.Array) -> tuple[tuple, None]:
            kernel, opt_state = state
            updates, opt_state = sgd.update(grad_fn(kernel, index) + self.l2 * kernel, opt_state)
            return (kernel + updates, opt_state), None

        return lax.scan(step, (start, sgd.init(start)), jnp.arange(steps))[0][0]


def _compute_gradient(probs: Array, rows: Rows, dtype: str, first_class: int = 0) -> jax.Array:
    """Of Σ weight · cross-entropy, for the classes from `first_class` on, with `probs` [C, N]."""
    errors = probs - (first_class + jnp.arange(len(probs))[:, None] == rows.y[None])
    return matmul(errors * rows.weight[None], rows.x, dtype)


def _compute_unseen_probs(kernel: Array, task: Task, pool: Pool) -> jax.Array:
    """[U, C * K], of the pool's candidates."""
    return _compute_probs(kernel, pool.x.reshape(-1, pool.x.shape[-1]), "float32")[task.num_seen :]


def _differentiate_unseen(probs: Array, rows: Rows, num_seen: int) -> tuple[jax.Array, jax.Array]:
    """For the unseen classes: the gradient [U, d], and second derivatives in the logits [U, N]."""
    curvatures = probs * (1 - probs) * rows.weight[None]
    return _compute_gradient(probs, rows, "float32", num_seen), curvatures


def _compute_probs(kernel: Array, x: Array, dtype: str) -> jax.Array:
    """As [classes, N], which keeps the rows in the fast layout for both of a step's matmuls."""
    logits = inner(kernel, x, dtype)
    return jnp.exp(logits - jax.nn.logsumexp(logits, axis=0, keepdims=True))


def _dot_rows(a: Array, b: Array) -> jax.Array:
    """The rows' inner products [N, 1], of two arrays [N, d]."""
    return jnp.sum(a * b, axis=1, keepdims=True)


def _group_rows(x: Array, size: int) -> jax.Array:
    """Reshapes `x` [N, ...] to [ceil(N / size), size, ...], padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(len(padded) // size, size, *x.shape[1:])
