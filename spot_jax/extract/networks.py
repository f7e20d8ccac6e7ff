"""Loads a pretrained network onto every local device, and applies it in batches."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spot_jax.core.types import Params
from spot_jax.errors import SpotError
from spot_jax.extract.base import ModelSource, import_optional
from spot_jax.extract.model_config import RESNETS, Architecture
from spot_jax.extract.resnet import ResNet, convert_timm_weights
from spot_jax.extract.transformer import ACTIVATIONS, Transformer
from spot_jax.extract.transformer_weights import LAYOUTS, read_transformer_params

# Inputs for each device and call. A CPU is fastest while a batch's activations fit its cache.
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 2, 64


class Network(NamedTuple):
    """A module, its params on the devices, and the file that they came from."""

    module: nn.Module
    params: Params
    path: Path

    @property
    def batch_size(self) -> int:
        """The inputs of one call, on all the devices together."""
        is_cpu = jax.default_backend() == "cpu"
        return jax.local_device_count() * (_CPU_BATCH_SIZE if is_cpu else _ACCELERATOR_BATCH_SIZE)

    def compile(self, preprocess: Callable[[Any], Any] = lambda x: x) -> Callable[..., np.ndarray]:
        """A function from arrays [N, ...] to features [N, d]. `preprocess` maps the first array."""

        @jax.jit
        def apply_module(params: Params, inputs: Any, *others: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return self.module.apply({"params": params}, preprocess(inputs), *others)

        def compute_features(*arrays: np.ndarray) -> np.ndarray:
            count, size = len(arrays[0]), self.batch_size
            batches = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
            outputs = [  # All are dispatched before any is awaited.
                apply_module(self.params, *_distribute([x[indices] for x in arrays], "batch"))
                for indices in batches
            ]
            return np.concatenate(outputs)[:count]

        return compute_features


def load_network(
    model: ModelSource, architecture: Architecture, dtype: str, image_size: int | None = None
) -> Network:
    """A transformer multiplies in `dtype`, and a ResNet always in float32."""
    name, head_count, epsilon, activation = architecture
    if name not in RESNETS and activation not in ACTIVATIONS:
        raise SpotError(
            f"{model.name} has the activation {activation}, not one of {', '.join(ACTIVATIONS)}."
        )
    path, safetensors = model.file("model.safetensors"), import_optional("safetensors", "images")
    try:
        if name in RESNETS:
            params = convert_timm_weights(
                import_optional("safetensors.numpy", "images").load_file(path)
            )
            ResNet(name).check_params(params)
            return Network(ResNet(name), _distribute(params), path)
        params = read_transformer_params(path, LAYOUTS[name], image_size)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise SpotError(f"{path} does not hold the weights of a {name}: {error}") from error
    module = Transformer(head_count, epsilon, activation, name == "clip-text", dtype)
    return Network(module, _distribute(jax.tree.map_with_path(partial(_cast, dtype), params)), path)


def _cast(dtype: str, path: tuple[Any, ...], x: np.ndarray) -> np.ndarray:
    return x.astype(dtype, copy=False) if path[-1].key == "kernel" else x


def _distribute(tree: Any, *axes: str) -> Any:
    """`tree` on the local devices: replicated, or with "batch" split along the first axis."""
    mesh = Mesh(np.array(jax.local_devices()), ("batch",))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))
