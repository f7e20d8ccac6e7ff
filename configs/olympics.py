"""Olympic Sports: 8 seen and 8 unseen actions, with 300-wide word vectors.

A run covers ten class splits. The public I3D download lacks this data set: see docs/data.md.

  python -m spot_jax.main --config=configs/olympics.py[:paper]
  python -m spot_jax.main --config=configs/olympics.py --config.data.splits=split_3/att_splits.mat

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a weighted sum of linear classifiers. It has no measured score.
"""

from ml_collections import ConfigDict

from spot_jax.config import video_config

# The "6qszUMe_7ro" of 6qszUMe_7ro_00323_00464.
_SOURCE_VIDEO = r"[^/\\]+(?=_\d+_\d+)"


def get_config(recipe: str = "default") -> ConfigDict:
    config = video_config("olympics", "OlympicSports", _SOURCE_VIDEO, recipe)
    config.data.url = ""
    return config
