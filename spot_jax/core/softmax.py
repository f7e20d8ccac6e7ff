"""Softmax regression as one scan, shared by the classifiers, the rewards and the generators.

Classes run along the first axis of logits, which gives each matmul XLA's fast operand layout.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct
from jax import lax

from spot_jax.core.dense import kernel_init, linear
from spot_jax.core.keys import to_philox_key
from spot_jax.core.types import Array, Key, Params, Rows

_UNROLL_STEPS = 4  # Steps per device-to-host sync on a GPU. More are no faster on an H200.


class Logits(nn.Module):
    """Rows [N, d] to logits [C, N]."""

    num_classes: int
    use_bias: bool
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        kernel = self.param("kernel", kernel_init, (self.num_classes, x.shape[1]))
        logits = linear(kernel, x, self.dtype)
        if self.use_bias:
            logits += self.param("bias", nn.initializers.zeros, (self.num_classes,))[:, None]
        return logits


def compute_logits(params: Params, x: Array, dtype: str = "float32") -> jax.Array:
    """Apply the `Logits` module that `params` belong to."""
    module = Logits(len(params["kernel"]), "bias" in params, dtype)
    return jnp.asarray(module.apply({"params": params}, x))


def compute_cross_entropy(scores: jax.Array, y: Array) -> jax.Array:
    """Each row's loss [N] under scores [C, N], for labels [N]."""
    is_label = jnp.arange(len(scores))[:, None] == y[None]
    return jax.nn.logsumexp(scores, axis=0) - jnp.where(is_label, scores, 0).sum(axis=0)


def fit_scan(
    loss: Callable[[Params, Any], jax.Array],
    optimizer: optax.GradientTransformation,
    initial_params: Params,
    batches: Array,
    observe: Callable[[Params], Any] = lambda _: None,
) -> tuple[Params, Any]:
    """Minimise loss(params, batch) over batches [epochs, steps, ...], observing each epoch."""

    def take_step(state: tuple[Params, Any], batch: Any) -> tuple[tuple[Params, Any], None]:
        params, opt_state = state
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    def run_epoch(state: tuple[Params, Any], steps: Array) -> tuple[tuple[Params, Any], Any]:
        state, _ = lax.scan(take_step, state, steps)
        return state, observe(state[0])

    (params, _), observations = lax.scan(
        run_epoch, (initial_params, optimizer.init(initial_params)), batches
    )
    return params, observations


class AdamSchedule(struct.PyTreeNode):
    """The f-CLSWGAN family's softmax training: shuffled epochs of Adam with β₁ = 0.5."""

    learning_rate: float
    epochs: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)

    def fit(
        self,
        key: Key,
        rows: Rows,
        num_classes: int,
        observe: Callable[[Params], Any] = lambda _: None,
    ) -> tuple[Params, Any]:
        """The parameters after the last epoch, and `observe(params)` stacked over the epochs.

        Rows of weight 0 are in no batch, so an epoch over fewer rows takes fewer steps.
        """
        init_key, order_key = jax.random.split(to_philox_key(key))
        adam, count = optax.adam(self.learning_rate, b1=0.5), jnp.count_nonzero(rows.weight)

        def loss(params: Params, batch: jax.Array) -> jax.Array:
            scores = compute_logits(params, rows.x[batch], self.dtype)
            return (rows.weight[batch] * compute_cross_entropy(scores, rows.y[batch])).mean()

        def run_epoch(state: tuple[Params, Any], key: Key) -> tuple[tuple[Params, Any], Any]:
            order = jnp.argsort(jax.random.uniform(key, rows.y.shape) + (rows.weight == 0))

            def take_step(index: jax.Array, state: tuple[Params, Any]) -> tuple[Params, Any]:
                batch = order[(index * self.batch_size + jnp.arange(self.batch_size)) % count]
                updates, opt_state = adam.update(jax.grad(loss)(state[0], batch), state[1])
                return optax.apply_updates(state[0], updates), opt_state

            state = _run_steps(take_step, -(-count // self.batch_size), state)
            return state, observe(state[0])

        rows = jax.tree.map(jnp.asarray, rows)
        initial_params = Logits(num_classes, use_bias=True).init(init_key, rows.x[:1])["params"]
        keys = jax.random.split(order_key, self.epochs)
        (params, _), observations = lax.scan(
            run_epoch, (initial_params, adam.init(initial_params)), keys
        )
        return params, observations


def _run_steps(take_step: Callable[[jax.Array, Any], Any], count: jax.Array, state: Any) -> Any:
    """`lax.fori_loop`, unrolled on a GPU, where each loop predicate needs a device-to-host sync."""
    if jax.default_backend() != "gpu":
        return lax.fori_loop(0, count, take_step, state)

    def step_if_in_range(state: Any, index: jax.Array) -> tuple[Any, None]:
        return optax.tree.where(index < count, take_step(index, state), state), None

    def run_unrolled_steps(index: jax.Array, state: Any) -> Any:
        step_indices = index * _UNROLL_STEPS + jnp.arange(_UNROLL_STEPS)
        return lax.scan(step_if_in_range, state, step_indices, unroll=True)[0]

    return lax.fori_loop(0, -(-count // _UNROLL_STEPS), run_unrolled_steps, state)
