"""UCF101: 51 seen and 50 unseen actions, with 300-wide word vectors.

A run covers ten class splits. The features are a manual download: see docs/data.md.

  python -m spot_jax.main --config=configs/ucf101.py[:paper]
  python -m spot_jax.main --config=configs/ucf101.py --config.data.splits=split_3/att_splits.mat

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a weighted sum of linear classifiers. It has no measured score.
"""

from ml_collections import ConfigDict

from spot_jax.config import video_config

# The "v_Archery_g01" of v_Archery_g01_c02.avi.
_SOURCE_VIDEO = r"[^/\\]+_g\d+(?=_c\d+)"


def get_config(recipe: str = "default") -> ConfigDict:
    return video_config("ucf101", "UCF101", _SOURCE_VIDEO, recipe)
