"""Zero-shot learning with generated features, and SPOT's learned selection among them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spot_jax.episodes import build_pooled_tasks
    from spot_jax.estimator import ZeroShotClassifier

__all__ = ["ZeroShotClassifier", "build_pooled_tasks"]
__version__ = "0.4.0"

_MODULES = {"ZeroShotClassifier": "estimator", "build_pooled_tasks": "episodes"}


def __getattr__(name: str) -> object:
    """Imports lazily, so that the command line starts without JAX."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
