"""Recognise arrows and shapes that were never seen, from their names and unlabelled images.

The images are drawn at run time, so nothing is downloaded.

  python -m spot_jax.main --config=configs/demo.py
"""

from ml_collections import ConfigDict

from spot_jax.config import symbols_config


def get_config(recipe: str = "default") -> ConfigDict:
    return symbols_config("demo", recipe)
