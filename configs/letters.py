"""Recognise accented letters that were never seen, from their base letter and accent.

The images are drawn at run time, so nothing is downloaded.

  python -m spot_jax.main --config=configs/letters.py
"""

from ml_collections import ConfigDict

from spot_jax.config import demo_config


def get_config(recipe: str = "default") -> ConfigDict:
    return demo_config("letters", recipe)
