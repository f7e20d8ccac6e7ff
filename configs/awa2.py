"""Animals with Attributes 2: 40 seen and 10 unseen classes, with 85 attributes.

python -m spot_jax.main --config=configs/awa2.py[:paper] [--download]

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a weighted sum of linear classifiers. It has no measured score.
"""

from ml_collections import ConfigDict

from spot_jax.config import benchmark_config


def get_config(recipe: str = "default") -> ConfigDict:
    return benchmark_config("awa2", "AWA2", recipe)
