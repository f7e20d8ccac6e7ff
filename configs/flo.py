"""Oxford Flowers: 82 seen and 20 unseen classes, with 1024-wide sentence vectors.

python -m spot_jax.main --config=configs/flo.py[:paper] [--download]

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a sum of three linear classifiers.
With ResNet-50 features: ZSL 65.3 and H 72.6.
"""

from ml_collections import ConfigDict

from spot_jax.config import benchmark_config


def get_config(recipe: str = "default") -> ConfigDict:
    return benchmark_config("flo", "FLO", recipe)
