"""A dense layer whose three matmuls use the operand layouts that are fastest in XLA.

On a CPU, XLA's fast kernels need a left operand that is contracted over its last axis, and
reach bfloat16's doubled throughput only with float32 output. The autodiff weight gradient contracts
the first axis and runs several times slower, hence the explicit backward pass.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

from spot_jax.core.types import Array, Key, Params


def matmul(a: Array, b: Array, dtype: str) -> jax.Array:
    """a @ b in float32, from inputs rounded to `dtype`."""
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def inner(a: Array, b: Array, dtype: str) -> jax.Array:
    """`matmul(a, b.T)`, written so that XLA keeps `dtype`: a folded transpose goes to float32."""
    axes = (((1,), (1,)), ((), ()))
    return lax.dot_general(
        a.astype(dtype), b.astype(dtype), axes, preferred_element_type=jnp.float32
    )


def transpose_matrix(a: Array) -> jax.Array:
    """a.T, materialised. On a CPU, XLA multiplies it in float32 regardless of its dtype."""
    return lax.platform_dependent(a.T, cpu=lax.optimization_barrier, default=jnp.asarray)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(x: Array, kernel: Array, dtype: str) -> jax.Array:
    """x [N, in] @ kernel [out, in].T, with products in `dtype` and sums in float32."""
    if not (len(x) <= 64 < len(kernel) and x.shape[1] >= 1024):
        return inner(x, kernel, dtype)
    # XLA's CPU matmul repacks its right operand, which for few rows doubles the run time.
    return lax.platform_dependent(
        cpu=lambda: lax.optimization_barrier(inner(kernel, x, dtype)).T,
        default=lambda: inner(x, kernel, dtype),
    )


def _compute_linear_forward(
    x: Array, kernel: Array, dtype: str
) -> tuple[jax.Array, tuple[Array, Array]]:
    return linear(x, kernel, dtype), (x, kernel)


def _compute_linear_backward(
    dtype: str, inputs: tuple[Array, Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    return matmul(cotangent, kernel, dtype), matmul(transpose_matrix(cotangent), x, dtype)


linear.defvjp(_compute_linear_forward, _compute_linear_backward)

# The initialisation of the f-CLSWGAN family, and the slope of its leaky ReLU.
kernel_init = nn.initializers.normal(0.02)
NEGATIVE_SLOPE = 0.2


class Dense(nn.Module):
    """An affine map of rows [N, in], with float32 weights and products in `dtype`."""

    features: int
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        if self.is_initializing():
            self.param("kernel", kernel_init, (self.features, x.shape[1]))
            self.param("bias", nn.initializers.zeros, (self.features,))
        weights = self.variables["params"]
        return linear(x, weights["kernel"], self.dtype) + weights["bias"][None]


class Network(nn.Module):
    """A module of `Dense` layers. Only `create` needs the sizes: `run` infers them from params."""

    dtype: str
    hidden: int = 0
    outputs: int = 0

    @nn.nowrap
    def create(self, key: Key, *inputs: Array) -> Params:
        """Initial parameters for the widths of `inputs`."""
        return dict(self.init(key, *inputs)["params"])

    @nn.nowrap
    def run(self, params: Params, *inputs: Array) -> Any:
        return self.apply({"params": params}, *inputs)

    @nn.nowrap
    def apply_hidden_layer(
        self, x: Array, name: str = "hidden", leak: float = NEGATIVE_SLOPE, units: int = 0
    ) -> jax.Array:
        return nn.leaky_relu(Dense(units or self.hidden, self.dtype, name=name)(x), leak)

    @nn.nowrap
    def apply_output_layer(self, x: Array) -> jax.Array:
        return Dense(self.outputs, self.dtype, name="output")(x)


class Perceptron(Network):
    """Up to two hidden layers, with the negative slopes `leaks`, and a linear output layer."""

    leaks: tuple[float, ...] = (NEGATIVE_SLOPE,)

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        for name, leak in zip(("hidden", "second"), self.leaks, strict=False):
            x = self.apply_hidden_layer(x, name, leak)
        return self.apply_output_layer(x)


def init_perceptron(key: Key, inputs: int, *widths: int) -> Params:
    """The weights of a `Perceptron` of rows [N, inputs], whose hidden layers are equally wide."""
    module = Perceptron("float32", widths[0], widths[-1], (NEGATIVE_SLOPE,) * (len(widths) - 1))
    return module.create(key, jnp.zeros((1, inputs)))


def apply_perceptron(
    params: Params,
    x: Array,
    dtype: str,
    leaks: tuple[float, ...] = (NEGATIVE_SLOPE, NEGATIVE_SLOPE),
) -> jax.Array:
    """Apply the `Perceptron` that `params` belong to."""
    return jnp.asarray(Perceptron(dtype, leaks=leaks[: len(params) - 1]).run(params, x))
