"""Caltech-UCSD Birds: 150 seen and 50 unseen classes, with 312 attributes.

python -m spot_jax.main --config=configs/cub.py[:paper] [--download]

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a weighted sum of linear classifiers. Measured scores and times are
in docs/results.md and docs/speed.md.
"""

from ml_collections import ConfigDict

from spot_jax.config import benchmark_config


def get_config(recipe: str = "default") -> ConfigDict:
    return benchmark_config("cub", "CUB", recipe)
