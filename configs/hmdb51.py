"""HMDB51: 26 seen and 25 unseen actions, with 300-wide word vectors.

A run covers ten class splits. The features are a manual download: see docs/data.md.

  python -m spot_jax.main --config=configs/hmdb51.py[:paper]
  python -m spot_jax.main --config=configs/hmdb51.py --config.data.splits=split_3/att_splits.mat

By default the pool is wgan+gaussian, with 512 candidates a class. A transformer that PPO trains for
15 rounds selects from it, for a weighted sum of linear classifiers. It has no measured score.
"""

from ml_collections import ConfigDict

from spot_jax.config import video_config

# The "April_09_brush_hair" of April_09_brush_hair_u_nm_np1_ba_goo_0.avi.
_SOURCE_VIDEO = r"[^/\\]+(?=_[a-z]_[a-z]{2}_np\d+_)"


def get_config(recipe: str = "default") -> ConfigDict:
    return video_config("hmdb51", "HMDB51", _SOURCE_VIDEO, recipe)
