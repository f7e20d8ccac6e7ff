"""A small video benchmark in every supported layout. A row's first feature encodes its index."""

import numpy as np
from scipy.io import savemat

from spot_jax.config import load_config, override, resolve
from spot_jax.data.sources import load_splits

NAMES = ["Basketball", "SalsaSpin", "swing_baseball", "YoYo", *(f"Play{c}" for c in "ABCDEFGHIJKL")]
GROUPS_PER_CLASS, CLIPS_PER_GROUP = 10, 3
LABELS = np.repeat(np.arange(len(NAMES)), GROUPS_PER_CLASS * CLIPS_PER_GROUP)
GROUPS = np.arange(len(LABELS)) // CLIPS_PER_GROUP
CLIPS = [
    f"v_{NAMES[label]}_g{GROUPS[row] % GROUPS_PER_CLASS:02}_c{row % CLIPS_PER_GROUP:02}.avi"
    for row, label in enumerate(LABELS)
]

_rng = np.random.default_rng(0)
VECTORS = _rng.standard_normal((len(NAMES), 4)).astype(np.float32)
FEATURES = (
    (VECTORS @ _rng.standard_normal((4, 12)))[LABELS]
    + _rng.standard_normal((GROUPS.max() + 1, 12))[GROUPS]
    + 0.05 * _rng.standard_normal((len(LABELS), 12))
)
FEATURES[:, 0] = np.arange(len(LABELS)) / 1024
ORDERS = [_rng.permutation(len(NAMES)) for _ in range(11)]  # The first eight of each are seen.


def write_benchmark(directory, num_splits=3, **feature_variables):
    variables = {"features": FEATURES.T, "labels": LABELS + 1} | feature_variables
    savemat(directory / "i3d.mat", variables)
    for number, order in enumerate(ORDERS[:num_splits], 1):
        write_split(directory / f"split_{number}", order[:8])


def write_split(directory, seen_classes):
    is_seen, is_held_out = np.isin(LABELS, seen_classes), GROUPS % 5 == 0
    variables = {
        "att": VECTORS.T,
        "allclasses_names": np.array(NAMES, object),
        "trainval_loc": np.flatnonzero(is_seen & ~is_held_out) + 1,
        "test_seen_loc": np.flatnonzero(is_seen & is_held_out) + 1,
        "test_unseen_loc": np.flatnonzero(~is_seen) + 1,
    }
    directory.mkdir(exist_ok=True)
    savemat(directory / "att_splits.mat", variables)


def write_xu_files(directory, orders=ORDERS, **label_overrides):
    orders = np.array(orders) + 1
    splits = {"Train": orders[:, :8], "Test": orders[:, 8:]}
    savemat(directory / "Split.mat", {"Split": {"HMDB51": {"Train": 1}, "UCF101": splits}})
    labels = {
        "Label": LABELS + 1,
        "ClassName": np.array(NAMES, object),
        "VideoName": np.array(CLIPS, object),
        "WordVec": VECTORS,
    }
    savemat(directory / "Label.mat", {"VideoLabel": {"UCF101": labels | label_overrides}})


def make_config(directory, name="ucf101", **data):
    result = load_config(name)
    for key, value in (data if directory is None else {"dir": directory, **data}).items():
        override(result, f"data.{key}", str(value))
    return result


def load_clip_splits(directory, name="ucf101", **data):
    return load_splits(resolve(make_config(directory, name, **data)).data)


def load_clip_dataset(directory, name="ucf101", **data):
    (split,) = load_clip_splits(directory, name, **data).named_splits
    return split.build_dataset()


def get_row_indices(rows):
    return np.round(rows.unpadded()[0][:, 0] * 1024).astype(int)
