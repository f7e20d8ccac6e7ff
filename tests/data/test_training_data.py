"""Tests of which rows are trained on and scored, through the commands and the estimator."""

import copy
import json
import logging

import numpy as np
import own
import pandas as pd
import pytest
import toy

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main

SETTINGS = own.SETTINGS | {"selector.name": "rule"}
X, Y = own.ROWS[own.COLUMNS].to_numpy(np.float64), own.ROWS.label.to_numpy()
TEST_X, TEST_Y = own.TEST[own.COLUMNS].to_numpy(np.float64), own.TEST.label.to_numpy()
IS_SEEN = np.isin(TEST_Y, own.SEEN)
OFFSET = 1.7e9 * (np.arange(toy.WIDTH) < 12)


def fit_estimator(x=X, y=Y, classes=own.CLASSES, settings=SETTINGS, **side):
    return ZeroShotClassifier(settings=settings).fit(x, y, classes, **side)


def run_training(directory, **tables):
    settings = SETTINGS | {"keep_training_rows": True}
    own.write_tables(directory, **tables)
    assert main(own.make_train_arguments(directory, settings=settings)) == 0
    return json.loads((directory / "run/results.json").read_text("utf-8"))


def add_offset(frame):
    return frame.assign(
        **dict(zip(own.COLUMNS, (frame[own.COLUMNS] + OFFSET).T.values, strict=True))
    )


@pytest.fixture(scope="module")
def baseline():
    return fit_estimator()


def test_run_without_unseen_classes_accepts_added_classes(tmp_path, baseline):
    results = run_training(tmp_path, classes=own.CLASSES.loc[own.SEEN], test=own.TEST[IS_SEEN])
    assert (results["data"]["unseen_classes"], results["data"]["training_rows"]) == ([], len(X))
    spot = results["arms"]["spot"]
    assert (spot["zsl"], spot["h"], results["chance"]) == (None, None, None)
    predictions = own.read_output_table(tmp_path / "run/test_predictions.csv")
    assert spot["seen"] == pytest.approx(
        own.compute_mean_class_accuracy(predictions.label, TEST_Y[IS_SEEN], own.SEEN)
    )
    assert spot["seen"] > 80
    assert "Every class has training rows" in (tmp_path / "run/report.html").read_text("utf-8")
    assert main(["report", str(tmp_path / "run"), f"--out={tmp_path / 'page.html'}"]) == 0

    model = ZeroShotClassifier.load(tmp_path / "run")
    with pytest.raises(ValueError, match="every class of this model has training rows"):
        model.predict(TEST_X, unseen_only=True)
    model.add_classes(own.CLASSES.loc[own.UNSEEN])
    np.testing.assert_allclose(
        model.predict_proba(TEST_X), baseline.predict_proba(TEST_X), atol=1e-3
    )


@pytest.mark.parametrize("classifier", ["softmax+prototype", "reference"])
def test_fit_keeps_all_classes_seen_without_episodes(classifier):
    names, settings = own.SEEN[:3], SETTINGS | {"classifier.name": classifier}
    rows, test = np.isin(Y, names), np.isin(TEST_Y, names)
    model = fit_estimator(X[rows], Y[rows], own.CLASSES.loc[names], settings)
    assert not len(model.unseen_classes_)
    assert model.score(TEST_X[test], TEST_Y[test]) > 0.9


def test_duplicated_test_rows_are_predicted_but_not_scored(tmp_path):
    unseen = own.TEST[~IS_SEEN].drop(columns="id")
    unseen[:4].to_csv(tmp_path / "examples.csv", index=False)
    unseen[4:10].to_csv(tmp_path / "candidates.csv", index=False)
    test = pd.concat([own.TEST, own.ROWS[:50].assign(id=[f"copy{n}" for n in range(50)])])
    results = run_training(tmp_path, test=test)
    assert results["data"]["test_rows"] == len(own.TEST) - 10
    for count, source in ((50, "training rows"), (4, "examples"), (6, "candidates")):
        assert f"{count} of 250 test rows duplicate {source}" in " ".join(results["notes"])
    predictions = own.read_output_table(tmp_path / "run/test_predictions.csv")
    assert predictions.id.tolist() == test.id.tolist()
    scored = predictions[: len(own.TEST)].drop(unseen.index[:10])
    expected = 100 * np.mean(scored.label == scored.given_label)
    assert results["arms"]["spot"]["accuracy"] == pytest.approx(expected)


def test_benchmark_scores_duplicated_test_rows(tmp_path, capsys):
    content = toy.make_variables()
    features = content["features"]
    features[:, content["test_seen_loc"] - 1] = features[:, content["trainval_loc"][:100] - 1]
    toy.write_benchmark(tmp_path, content)
    assert main(["describe", "--config=cub", f"--config.data.dir={tmp_path}"]) == 0
    assert "Seen test rows 100," in " ".join(capsys.readouterr().out.split())


def test_sweep_prints_data_notes(tmp_path, capsys):
    own.write_tables(tmp_path, test=pd.concat([own.TEST.drop(columns="id"), own.ROWS[:50]]))
    assert (
        main(["sweep", *own.make_train_arguments(tmp_path, settings=SETTINGS)[1:], "--over=seed=0"])
        == 0
    )
    assert "Note: 50 of 250 test rows duplicate training rows" in capsys.readouterr().out


def test_fit_logs_data_notes(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("spot_jax"), "propagate", True)
    fit_estimator(np.vstack([X[:-9], X[:9]]), np.append(Y[:-9], Y[:9]))
    assert "9 of 300 training rows are copies" in caplog.text


def test_seen_class_examples_are_training_rows(baseline):
    model = fit_estimator(X[:-20], Y[:-20], examples=(X[-20:], Y[-20:]))
    assert model.results_["data"]["training_rows"] == len(X)
    np.testing.assert_array_equal(model.predict_proba(TEST_X), baseline.predict_proba(TEST_X))


def test_column_offset_does_not_change_predictions(tmp_path, baseline):
    run_training(tmp_path, rows=add_offset(own.ROWS), test=add_offset(own.TEST))
    expected = baseline.predict(TEST_X).tolist()
    assert own.read_output_table(tmp_path / "run/test_predictions.csv").label.tolist() == expected
    output = tmp_path / "predictions.csv"
    assert (
        main(["predict", *(str(tmp_path / n) for n in ("run", "test.csv")), f"--out={output}"]) == 0
    )
    assert own.read_output_table(output).label.tolist() == expected
    model = ZeroShotClassifier.load(tmp_path / "run")
    assert [model.predict(row[None] + OFFSET)[0] for row in TEST_X[:20]] == expected[:20]
    assert baseline.model_.space.offset is None


def test_column_offset_applies_to_side_information(baseline):
    def compute_probabilities(offset):
        x, y = TEST_X + offset, TEST_Y
        fitted = fit_estimator(X + offset, Y, examples=(x[::10], y[::10]))
        adapted = copy.copy(fitted).adapt(examples=(x[~IS_SEEN][:10], y[~IS_SEEN][:10]))
        return [model.predict_proba(x) for model in (fitted, adapted)]

    np.testing.assert_allclose(compute_probabilities(OFFSET), compute_probabilities(0), atol=1e-2)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (np.s_[7], "16 of 16 feature columns: training row 8\\."),
        (np.s_[:30], "training row 1, .* and 25 more rows"),
        (np.s_[np.arange(16), np.arange(16)], "training row 1, .* and 11 more rows"),
    ],
)
def test_sentinel_values_error_names_the_rows(cells, message):
    x = X.copy()
    x[cells] = -9999
    with pytest.raises(ValueError, match=message):
        fit_estimator(x)


HEAVY_TAILED = {
    "cauchy": lambda rng: rng.standard_cauchy(X.shape),
    "pareto row scale": lambda rng: X * rng.pareto(1, (len(X), 1)),
    "lognormal": lambda rng: rng.lognormal(0, 3, X.shape),
    "sparse counts": lambda rng: rng.zipf(1.5, X.shape) * (rng.random(X.shape) < 0.05),
    "one-hot": lambda rng: np.eye(toy.WIDTH)[rng.geometric(0.5, len(X)) % toy.WIDTH],
    "distant class": lambda rng: X + 1e4 * np.equal(Y, Y[0])[:, None],
}


@pytest.mark.parametrize("name", HEAVY_TAILED)
def test_heavy_tails_are_accepted(tmp_path, name):
    x = HEAVY_TAILED[name](np.random.default_rng(0))
    own.write_tables(tmp_path, pd.DataFrame(x, columns=own.COLUMNS).assign(label=Y), test=None)
    assert main(["describe", "--config=custom", f"--config.data.dir={tmp_path}"]) == 0
