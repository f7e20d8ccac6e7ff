"""Inputs that are rejected before any training, without modifying the user's files."""

import numpy as np
import pytest
import toy

from spot_jax import ZeroShotClassifier
from spot_jax.errors import SpotError
from spot_jax.method import limits
from spot_jax.sweep import sweep


def test_sweep_does_not_overwrite_unrelated_table(tmp_path):
    (tmp_path / "sweep.csv").write_text("user content")
    with pytest.raises(SpotError, match=r"holds a sweep\.csv"):
        sweep(
            toy.make_config(data__dir=toy.write_benchmark(tmp_path / "data")[0].parent),
            [{}],
            tmp_path,
        )
    assert (tmp_path / "sweep.csv").read_text() == "user content"


def test_sweep_rejects_data_too_small_for_validation(tmp_path):
    variables = toy.make_variables()
    variables["trainval_loc"] = variables["trainval_loc"][: 2 * toy.NUM_SEEN]
    config = toy.make_config(data__dir=toy.write_benchmark(tmp_path / "data", variables)[0].parent)
    with pytest.raises(SpotError, match=r"att_splits\.mat: Validation needs.*spot train still"):
        sweep(config, [{}], tmp_path / "sweep")


def test_class_limit_applies_without_episodes():
    class_count, rng = limits.MAX_SEEN_CLASSES + 1, np.random.default_rng(0)
    with pytest.raises(SpotError, match="up to 10,000 seen classes"):
        ZeroShotClassifier().fit(
            rng.random((class_count, 3)), range(class_count), rng.random((class_count + 2, 3))
        )
