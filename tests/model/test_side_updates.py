"""Side information loses no stored row, is checked for its units, and scales to many classes."""

import json
import tracemalloc
from copy import copy

import numpy as np
import pandas as pd
import pytest

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main

SETTINGS = {
    "precision": "float32",
    "space": "standard",
    "generator.candidates": 16,
    "episodes.scoring": 1,
    "episodes.reward": 1,
    "classifier.name": "discriminant",
}
KEEPING_ROWS = SETTINGS | {"keep_training_rows": True}
WIDTH = 32
SEEN, RARE, UNSEEN = np.split(np.arange(30), [24, 27])
_rng = np.random.default_rng(0)
VECTORS = _rng.normal(size=(30, 8))
MEANS = VECTORS @ _rng.normal(size=(8, WIDTH)) / 8**0.5 + 1.2 * _rng.normal(size=(30, WIDTH))


def sample_rows(classes, row_count, seed, means=MEANS):
    y = np.repeat(classes, row_count)
    return means[y] + np.random.default_rng(seed).normal(size=(len(y), WIDTH)), y


def write_rows(path, x, y):
    pd.DataFrame(x).add_prefix("f").assign(label=y).to_csv(path, index=False)
    return path


def get_examples(estimator):
    return estimator.model_.training["side"]["examples"]


TRAINING = sample_rows([*SEEN, *RARE], [30] * len(SEEN) + [5] * len(RARE), 1)
UNLABELLED, LABELLED = sample_rows(range(30), 10, 2)[0], sample_rows(UNSEEN, 5, 3)


@pytest.fixture(scope="module")
def fitted():
    return ZeroShotClassifier(settings=KEEPING_ROWS).fit(*TRAINING, VECTORS)


@pytest.fixture
def estimator(fitted):
    return copy(fitted)


def test_examples_are_appended_to_rows_of_rare_classes(estimator):
    stored, examples = get_examples(estimator), sample_rows([RARE[0], UNSEEN[0]], 3, 4)
    for _ in range(2):  # Rows that the model has are not added again.
        actual = get_examples(estimator.adapt(examples=examples))
        np.testing.assert_array_equal(actual["x"][:15], stored["x"])
        assert np.bincount(actual["y"])[24:].tolist() == [8, 5, 5, 3]
    assert estimator.score(*sample_rows(RARE, 50, 5)) > 0.95


def test_examples_of_seen_class_become_training_rows(estimator):
    means = 1.5 * np.random.default_rng(9).normal(size=MEANS.shape)
    test = sample_rows([0], 100, 5, means)
    assert estimator.score(*test) < 0.2
    estimator.adapt(examples=sample_rows([0], 30, 4, means))
    assert estimator.score(*test) > 0.8
    assert np.bincount(estimator.model_.training["rows"]["y"])[:2].tolist() == [60, 30]


@pytest.mark.parametrize("seen_count", [4, 24])  # Without and with validation episodes.
def test_model_without_unseen_classes_accepts_examples_and_classes(seen_count):
    training = sample_rows(range(seen_count), 30, 1)
    estimator = ZeroShotClassifier(settings=KEEPING_ROWS).fit(*training, VECTORS[:seen_count])
    with pytest.raises(ValueError, match="Add classes first"):
        estimator.adapt(unlabelled=UNLABELLED)
    adapted = copy(estimator).adapt(examples=sample_rows([0], 2, 2))
    assert len(adapted.model_.training["rows"]["y"]) == 30 * seen_count + 2

    estimator.add_classes({label: VECTORS[label] for label in (seen_count, seen_count + 1)})
    expected = ZeroShotClassifier(settings=SETTINGS).fit(*training, VECTORS[: seen_count + 2])
    np.testing.assert_allclose(
        estimator.predict_proba(UNLABELLED), expected.predict_proba(UNLABELLED), atol=1e-3
    )


def test_save_does_not_shadow_model_in_workdir(estimator, tmp_path, capsys):
    estimator.save(tmp_path / "run/model")
    rows, workdir = write_rows(tmp_path / "rows.csv", *LABELLED), tmp_path / "run"
    command = ["predict", str(workdir), str(rows), f"--out={tmp_path / 'out.csv'}"]
    command += ["--unseen-share=0.5", f"--save-model={workdir}"]
    assert main(command) == 1
    assert "already holds a model" in capsys.readouterr().err
    with pytest.raises(ValueError, match="already holds a model"):
        estimator.save(workdir)
    assert ZeroShotClassifier.load(workdir).model_.unseen_share is None
    assert main([*command, "--overwrite"]) == 0
    assert ZeroShotClassifier.load(workdir).model_.unseen_share == 0.5


@pytest.mark.parametrize("scale", [1000, 0.001, np.r_[1000, np.ones(WIDTH - 1)]])
@pytest.mark.parametrize("source", ["unlabelled", "candidates", "examples"])
def test_adapt_rejects_source_in_other_units(estimator, source, scale):
    rows = scale * UNLABELLED if source == "unlabelled" else (scale * LABELLED[0], LABELLED[1])
    with pytest.raises(ValueError, match=f"^{source}: .* units of the training features"):
        estimator.adapt(**{source: rows})


def test_unit_check_covers_fit_select_and_single_example(estimator):
    with pytest.raises(ValueError, match=r"^unlabelled: .* units"):
        ZeroShotClassifier(settings=SETTINGS).fit(*TRAINING, VECTORS, unlabelled=1000 * UNLABELLED)
    with pytest.raises(ValueError, match=r"^candidates: .* units"):
        estimator.select(1000 * LABELLED[0], LABELLED[1])
    with pytest.raises(ValueError, match=r"^examples: .* units"):
        estimator.adapt(examples=(1000 * LABELLED[0][:1], LABELLED[1][:1]))


def test_unit_check_accepts_outliers_and_shifted_candidates(estimator):
    noise = np.random.default_rng(0).normal(size=(600, WIDTH))
    estimator.adapt(
        unlabelled=np.vstack([UNLABELLED, 10 * noise[:300], 6 + noise]),
        candidates=(LABELLED[0] + 5 * noise[0], LABELLED[1]),
        examples=(4 * noise[1:2], UNSEEN[:1]),
    )
    assert estimator.score(*sample_rows(SEEN, 10, 5)) > 0.9


def test_each_arm_trains_classifier_on_its_selection(tmp_path):
    """Each class keeps one of two candidates, so `rule` and `random` differ only in their pools."""
    classes = np.r_[RARE, UNSEEN]
    x, y = sample_rows(classes, 1, 2)
    write_rows(tmp_path / "candidates.csv", np.vstack([x, -x]), np.tile(y, 2))
    write_rows(tmp_path / "features.csv", *sample_rows(SEEN, 30, 1))
    write_rows(tmp_path / "classes.csv", VECTORS, range(30))
    write_rows(tmp_path / "test.csv", *sample_rows(range(30), 60, 3))
    settings = SETTINGS | {"data.dir": tmp_path, "selector.name": "rule"}
    settings |= {"selector.fallback": False}
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    assert main(["train", "--config=custom", f"--workdir={tmp_path / 'run'}", *overrides]) == 0
    arms = json.loads((tmp_path / "run/results.json").read_text())["arms"]
    assert arms["rule"]["zsl"] > arms["random"]["zsl"] + 5


@pytest.mark.slow
def test_adapt_memory_is_subquadratic_in_class_count():
    class_count, rng = 3000, np.random.default_rng(0)
    vectors = np.vstack([VECTORS[SEEN], rng.normal(size=(class_count, 8))])
    means = vectors @ rng.normal(size=(8, WIDTH)) / 8**0.5 + rng.normal(size=(len(vectors), WIDTH))
    classes = len(SEEN) + np.arange(class_count)
    estimator = ZeroShotClassifier(settings=SETTINGS).fit(*sample_rows(SEEN, 30, 1, means), vectors)
    test, (x, y) = sample_rows(classes[-50:], 4, 2, means), sample_rows(classes, 1, 3, means)
    assert estimator.score(*test, unseen_only=True) < 0.5

    tracemalloc.start()
    try:
        estimator.adapt(
            unlabelled=sample_rows(classes, 1, 4, means)[0],
            candidates=(x, y),
            examples=sample_rows(classes[-50:], 5, 5, means),
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * 8 * class_count**2  # Two float64 arrays of all pairs.
    assert estimator.score(*test, unseen_only=True) > 0.8

    x[::2] *= -1
    scores = estimator.select(x, y).score
    assert np.mean(scores[1::2] > scores[::2]) > 0.95
