"""A ResNet in Flax that takes timm's weights, for inference only."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from spot_jax.core.types import Array, Params
from spot_jax.extract.model_config import RESNETS

_BATCH_NORM_EPSILON = 1e-5  # Of timm's batch normalisation.
# In bfloat16, the cosine to timm's features falls to 0.97 on a noise image.
_PRECISION = lax.Precision.HIGHEST


class Convolution(nn.Module):
    """A square convolution with its batch normalisation folded in. The kernel sets the size."""

    stride: int

    def __call__(self, x: Array) -> jax.Array:
        kernel, bias = (self.variables["params"][name] for name in ("kernel", "bias"))
        if len(kernel) == 1:  # On a CPU, XLA's matmul is faster than its convolution.
            rows = x[:, :: self.stride, :: self.stride]
            return jnp.dot(rows, kernel[0, 0], precision=_PRECISION) + bias[None, None, None]
        padding = (len(kernel) // 2,) * 2  # "SAME" is asymmetric at stride 2, unlike PyTorch.
        y = lax.conv_general_dilated(
            jnp.asarray(x),
            kernel,
            (self.stride, self.stride),
            (padding, padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=_PRECISION,
        )
        return y + bias[None, None, None]


class ResNet(nn.Module):
    """Maps normalised images [N, H, W, 3] to the last stage's average-pooled features [N, d]."""

    architecture: str

    @nn.compact
    def __call__(self, x: Array) -> jax.Array:
        def apply_convolution(x: Array, name: str, stride: int = 1) -> jax.Array:
            return Convolution(stride, name=name)(x)

        stages, depth = RESNETS[self.architecture]
        x = nn.relu(apply_convolution(x, "conv1", 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, block_count in enumerate(stages, 1):
            for block_index in range(block_count):
                block = f"layer{stage}.{block_index}"
                stride = 2 if stage > 1 and block_index == 0 else 1
                y = x
                for n in range(1, depth + 1):
                    # The stride is on the first 3 x 3 convolution.
                    y = apply_convolution(y, f"{block}.conv{n}", stride if n == depth - 1 else 1)
                    y = nn.relu(y) if n < depth else y
                if self.has_variable("params", f"{block}.downsample.0"):
                    x = apply_convolution(x, f"{block}.downsample.0", stride)
                x = nn.relu(x + y)
        return jnp.mean(x, axis=(1, 2))

    @nn.nowrap
    def check_params(self, params: Params) -> None:
        """Raise `ValueError` for another depth's `params`, since `apply` ignores extra layers."""
        stages, depth = RESNETS[self.architecture]
        expected = {"conv1"} | {
            f"layer{stage}.{block_index}.conv{n + 1}"
            for stage, block_count in enumerate(stages, 1)
            for block_index in range(block_count)
            for n in range(depth)
        }
        if mismatched := sorted(expected ^ {name for name in params if "downsample" not in name}):
            raise ValueError(
                f"they {'lack' if mismatched[0] in expected else 'also have'} {mismatched[0]}."
            )


def convert_timm_weights(weights: Mapping[str, np.ndarray]) -> Params:
    """Convert a timm or torchvision state dict to `ResNet` parameters, folding in batch norm."""
    params = {}
    for key, kernel in weights.items():
        if kernel.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain, offset, mean, variance = (
                weights[f"{norm}.{part}"].astype(np.float32)
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
            params[name] = {
                "kernel": kernel.transpose(2, 3, 1, 0).astype(np.float32) * scale,
                "bias": offset - mean * scale,
            }
    return params
