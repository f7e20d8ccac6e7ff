"""Settings: their defaults, and how config files and overrides are resolved. Imports no JAX."""

from spot_jax.config.data import (
    benchmark_config,
    custom_config,
    demo_config,
    symbols_config,
    video_config,
)
from spot_jax.config.defaults import base_config
from spot_jax.config.resolution import load_config, override, resolve

__all__ = [
    "base_config",
    "benchmark_config",
    "custom_config",
    "demo_config",
    "load_config",
    "override",
    "resolve",
    "symbols_config",
    "video_config",
]
