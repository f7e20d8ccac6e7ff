"""Attribute Pascal and Yahoo (aPY): 20 seen and 12 unseen classes, with 64 attributes.

python -m spot_jax.main --config=configs/apy.py[:paper] [--download]
"""

from ml_collections import ConfigDict

from spot_jax.config import benchmark_config


def get_config(recipe: str = "default") -> ConfigDict:
    return benchmark_config("apy", "APY", recipe)
