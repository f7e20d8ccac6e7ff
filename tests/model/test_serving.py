"""Serving a model: in-memory texts and images, rejection, and `unseen_share`."""

import inspect
import json
import pickle
import tarfile
from copy import copy
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import own
import pandas as pd
import pictures
import pytest
from own import ADDED_LATER, CLASSES, COLUMNS, ROWS, SEEN, TEST, UNSEEN
from PIL import Image
from scipy.special import softmax
from single_task import compare_scores
from sklearn.utils import estimator_checks

from spot_jax import ZeroShotClassifier
from spot_jax.classifiers.calibration import calibrate
from spot_jax.classifiers.familiarity import compute_reject_threshold
from spot_jax.cli import main
from spot_jax.errors import SpotError
from spot_jax.extract import encode, load_encoder, rebuild_encoder
from spot_jax.model.files import save_model

SETTINGS = {key: x for key, x in own.SETTINGS.items() if not key.startswith("selector")}
X, Y, TEST_X = ROWS[COLUMNS], ROWS.label, TEST[COLUMNS]
TEXTS = ["a red disc", "Blue stripes", "picture of green"]


@pytest.fixture(scope="module")
def fitted():
    return ZeroShotClassifier(settings=SETTINGS).fit(X, Y, CLASSES)


@pytest.fixture
def model(fitted):
    return copy(fitted)


@pytest.fixture
def run_predict(fitted, tmp_path):
    fitted.save(tmp_path / "model")

    def run(*arguments, model=tmp_path / "model"):
        out = tmp_path / "out.csv"
        status = main(["predict", *map(str, (model, *arguments)), f"--out={out}", "--overwrite"])
        return None if status else own.read_output_table(out)

    return run


def attach_encoder(model, directory, kind, width):
    """The toy model with an encoder record, and a random projection from `width` features."""
    write_encoder = pictures.write_text_model if kind == "text" else pictures.write_image_model
    record, original = load_encoder(kind, str(write_encoder(directory / kind))).record, model.model_
    rng, space = np.random.default_rng(0), original.weights["space"]
    transform = rng.normal(size=(width, space["transform"].shape[1])).astype("f")
    space = space | {"origin": np.zeros(width, "f"), "transform": transform, "scale": None}
    card = replace(original.card, encoders={"features": record}, feature_columns=None)
    save_model(
        replace(original, card=card, weights=original.weights | {"space": space}),
        directory / "served",
    )
    return ZeroShotClassifier.load(directory / "served"), record


def test_text_prediction_reuses_one_onnx_session(model, tmp_path, monkeypatch, run_predict):
    served, record = attach_encoder(model, tmp_path, "text", 12)
    table = pd.DataFrame({"message": TEXTS, "text": "a"})
    table.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "t.txt").write_text("\n".join(TEXTS))
    expected = served.predict_proba(encode(record, [tmp_path / "t.txt"]).x)
    np.testing.assert_allclose(served.predict_proba(encode(record, TEXTS).x), expected)
    actual = run_predict(tmp_path / "t.csv", "--text-column=message", model=tmp_path / "served")
    np.testing.assert_allclose(actual.probability, expected.max(axis=1), rtol=1e-4)
    assert run_predict(tmp_path / "t.csv", "--text-column=no", model=tmp_path / "served") is None

    served.predict(TEXTS[0])
    unpickled = pickle.loads(pickle.dumps(served))
    assert unpickled.predict(TEXTS).tolist() == actual.label.tolist()
    monkeypatch.delattr(onnxruntime, "InferenceSession")
    frame = pd.DataFrame({"text": TEXTS})
    for samples in (TEXTS, np.array(TEXTS), table.message, frame, tmp_path / "t.txt"):
        np.testing.assert_allclose(served.predict_proba(samples), expected, atol=1e-5)
    np.testing.assert_allclose(served.predict_proba(TEXTS * 20)[-3:], expected, atol=1e-5)
    for samples, message in (
        (["a", " "], "Text 2 is empty"),
        (["a", None], "Input 2 is a NoneType"),
    ):
        with pytest.raises(ValueError, match=message):
            served.predict(samples)
    with pytest.raises(ValueError, match="must be given as numbers"):
        model.predict(TEXTS)


def test_image_scores_are_independent_of_input_type(model, tmp_path):
    served, record = attach_encoder(model, tmp_path, "image", 32)
    pictures.draw_image("red disc", np.random.default_rng(0)).save(path := tmp_path / "p.png")
    with Image.open(path) as image:
        scores = served.decision_function([str(path), path.read_bytes(), image, np.array(image)])
    expected = served.decision_function(encode(record, [path]).x)
    np.testing.assert_allclose(scores, expected.repeat(4, axis=0), atol=1e-3)
    with pytest.raises(ValueError, match="image 2 cannot be encoded"):
        served.predict([path, b"no picture"])


def test_classes_are_added_from_texts(tmp_path):
    record = load_encoder("text", str(pictures.write_text_model(tmp_path))).record
    vectors = pd.DataFrame(np.tile(CLASSES, 3), CLASSES.index).add_prefix("v")
    original = ZeroShotClassifier(settings=SETTINGS)
    original.fit(X, Y, vectors.assign(encoder=json.dumps(record)))
    (tmp_path / "more.csv").write_text(f"label,text\nnew,{TEXTS[0]}\n")
    expected = copy(original).add_classes({"new": encode(record, TEXTS[:1]).x[0]})
    for classes in ({"new": TEXTS[0]}, tmp_path / "more.csv"):
        actual = copy(original).add_classes(classes).predict_proba(TEST_X)
        np.testing.assert_allclose(actual, expected.predict_proba(TEST_X), atol=1e-5)


def test_decision_function_returns_logits_of_predict_proba(model):
    scores = model.decision_function(TEST_X)
    np.testing.assert_allclose(softmax(scores, axis=1), model.predict_proba(TEST_X))
    assert model.classes_[scores.argmax(axis=1)].tolist() == model.predict(TEST_X).tolist()


def test_threshold_is_quantile_of_mixture():
    quantiles = np.linspace([1, 0], [2, 1], 501).T  # Seen rows are uniform on [1, 2].
    assert compute_reject_threshold(quantiles, 0.1, 0.2) == pytest.approx(0.5, abs=0.01)
    assert compute_reject_threshold(quantiles, 0.6, 0.2) == pytest.approx(1.5, abs=0.01)


def test_reject_drops_noise_and_requested_fraction_of_known_rows(model, run_predict, tmp_path):
    noise = np.random.default_rng(0).normal(size=(100, len(COLUMNS)))
    rows = pd.concat([TEST_X[TEST.label.isin(SEEN)], pd.DataFrame(noise, columns=COLUMNS)])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    table = run_predict(tmp_path / "rows.csv", "--reject=0.2", "--unseen-share=0")
    assert 0.05 < table.label[:-100].isna().mean() < 0.35 and table.label[-100:].isna().mean() > 0.9
    labels = model.calibrate(0).predict(rows, reject=0.2)
    assert [x or "" for x in labels] == table.label.fillna("").tolist()
    np.testing.assert_allclose(model.score_samples(rows), table.familiarity, atol=1e-5)
    for invalid_option in ("--reject=0", "--reject=5", "--unseen-share=nan"):
        assert run_predict(tmp_path / "rows.csv", invalid_option) is None


@pytest.mark.parametrize("unseen_share", [0, 0.1, 0.5, 0.9])
def test_offset_maximises_accuracy(unseen_share):
    rng = np.random.default_rng(0)
    y, scores = rng.choice(5, 300, p=[0.6, 0.1, 0.1, 0.1, 0.1]), rng.normal(size=(300, 5))
    scores[np.arange(300), y] += 1.5

    def compute_accuracy(offset):
        is_correct = (scores - offset * (np.arange(5) < 3)).argmax(axis=1) == y
        return (
            unseen_share * is_correct[y >= 3].mean() + (1 - unseen_share) * is_correct[y < 3].mean()
        )

    actual = calibrate([compare_scores(scores, scores[:, 3:], y)], unseen_share).offset
    assert compute_accuracy(actual) >= max(map(compute_accuracy, np.linspace(-2.5, 6, 999))) - 1e-9


def test_unseen_share_in_training_matches_later_calibration(model, run_predict, tmp_path, capsys):
    own.write_tables(tmp_path)
    assert (
        main(own.make_train_arguments(tmp_path, settings=SETTINGS | {"classifier.unseen_share": 0}))
        == 0
    )
    output = capsys.readouterr().out
    expected = own.read_output_table(tmp_path / "run/test_predictions.csv")
    accuracy = json.loads((tmp_path / "run/results.json").read_text())["arms"]["spot"]["accuracy"]
    assert accuracy == pytest.approx(100 * (expected.label == TEST.label).mean())
    assert "accuracy" in output and f"{accuracy:.1f}" in output
    actual = run_predict(
        tmp_path / "test.csv", "--unseen-share=0", "--save-model", tmp_path / "aimed"
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    assert actual.label.isin(UNSEEN).sum() < np.isin(model.predict(TEST_X), UNSEEN).sum()
    for directory in ("aimed", "run"):
        loaded = ZeroShotClassifier.load(tmp_path / directory)
        assert loaded.model_.training and loaded.predict(TEST_X).tolist() == actual.label.tolist()
        assert loaded.calibrate(None).model_.offset == pytest.approx(model.model_.offset)


def assert_same_calibration(first, second):
    for unseen_share in (None, 0.05, 0.9):
        actual, expected = (
            estimator.calibrate(unseen_share).model_ for estimator in (first, second)
        )
        assert actual.offset == pytest.approx(expected.offset, abs=0.02)
        assert actual.compute_threshold(0.1, False) == pytest.approx(
            expected.compute_threshold(0.1, False), abs=0.01
        )
    np.testing.assert_allclose(first.score_samples(TEST_X), second.score_samples(TEST_X), atol=0.01)


def test_added_classes_preserve_calibration_and_rejection(model):
    fewer = ZeroShotClassifier(settings=SETTINGS).fit(X, Y, CLASSES.drop(ADDED_LATER))
    assert_same_calibration(fewer.add_classes(CLASSES.loc[ADDED_LATER]), model)


def test_side_information_updates_summary():
    """The class vectors are noisy, so examples move the unseen class means towards their rows."""
    example_rows = TEST[TEST.label.isin(UNSEEN)].groupby("label").head(5)
    examples = (example_rows[COLUMNS], example_rows.label)
    settings = SETTINGS | {"selector.name": "none"}
    classes = CLASSES + np.random.default_rng(0).normal(0, 0.5, CLASSES.shape)
    baseline = ZeroShotClassifier(settings=settings).fit(X, Y, classes)
    with_examples = ZeroShotClassifier(settings=settings).fit(X, Y, classes, examples=examples)
    rows = TEST_X[TEST.label.isin(UNSEEN)].drop(example_rows.index)
    for estimator in (with_examples, copy(baseline).adapt(examples=examples)):
        assert estimator.model_.compute_threshold(0.5, True) > baseline.model_.compute_threshold(
            0.5, True
        )
        assert 0.2 < pd.isna(estimator.predict(rows, unseen_only=True, reject=0.5)).mean() < 0.8
        unseen_counts = [
            np.isin(estimator.calibrate(x).predict(TEST_X), UNSEEN).sum() for x in (0, 1)
        ]
        assert unseen_counts[0] < unseen_counts[1]


def test_missing_summary_error_states_reason(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old = ZeroShotClassifier.load(tmp_path / "demo/model")
    rows = tmp_path / "demo/test_rows.parquet"
    for call in (lambda: old.predict(rows, reject=0.1), lambda: old.calibrate(0.1)):
        with pytest.raises(ValueError, match="An earlier release made this model"):
            call()
    small = ZeroShotClassifier(settings={"classifier.unseen_share": 0.1})
    with pytest.raises(ValueError, match="unseen_share needs validation"):
        small.fit(X[Y.isin(SEEN[:4])], Y[Y.isin(SEEN[:4])], CLASSES)


@pytest.mark.parametrize("aggregation", ["sum", "mean", None])
def test_totals_row_logs_warning(run_predict, tmp_path, capsys, aggregation):
    rows = pd.concat([TEST_X, TEST_X.agg([aggregation]).round(2)]) if aggregation else TEST_X
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert len(run_predict(tmp_path / "rows.csv")) == len(rows)
    stderr = capsys.readouterr().err
    assert (
        f"row {len(rows) + 1} is the {aggregation} of the rows above" in stderr
        if aggregation
        else not stderr
    )


def test_random_state_follows_scikit_learn_convention(monkeypatch):
    def get_seed(state):
        with pytest.raises(StopIteration) as stop:
            ZeroShotClassifier(random_state=state).fit(X=X, y=Y, class_vectors=CLASSES)
        return stop.value.args[0]

    def stop_job(settings, *_):
        raise StopIteration(settings.seed)

    monkeypatch.setattr("spot_jax.job.train_in_memory", stop_job)
    assert get_seed(7) == 7 and get_seed(None) != get_seed(None)
    assert get_seed(np.random.RandomState(1)) == get_seed(np.random.RandomState(1))


class EstimatorWithVectors(ZeroShotClassifier):
    """scikit-learn's checks give `fit` no class vectors."""

    def fit(self, X, y):
        labels = [*np.unique(y).tolist(), 99]
        return super().fit(X, y, dict(zip(labels, np.eye(len(labels)), strict=True)))


# Omits checks that need `classes_` to be the labels of y, exact messages, or sums in float64.
CHECKS = """estimator_cloneable estimator_repr no_attributes_set_in_init get_params_invariance
set_params parameters_default_constructible estimators_unfitted estimators_fit_returns_self
estimators_overwrite_params dont_overwrite_parameters dict_unchanged estimators_pickle
methods_sample_order_invariance fit_idempotent fit_check_is_fitted
n_features_in"""


@pytest.mark.parametrize("check", CHECKS.split())
def test_estimator_passes_scikit_learn_checks(check):
    estimator = EstimatorWithVectors(settings={"classifier.name": "discriminant"})
    getattr(estimator_checks, f"check_{check}")("EstimatorWithVectors", estimator)


def write_sentence_model(directory, pooling, modules=("Transformer", "Pooling"), **config):
    pictures.write_text_model(directory)
    (directory / "pool").mkdir()
    files = {
        "modules.json": [{"type": f"models.{kind}", "path": "pool"} for kind in modules],
        "pool/config.json": {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True},
        "config_sentence_transformers.json": config,
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return str(directory)


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("cls_token", lambda states: states[0]),
        ("lasttoken", lambda states: states[-1]),
        ("max_tokens", lambda states: states.max(axis=0)),
        ("mean_tokens", lambda states: states.mean(axis=0)),
    ],
)
def test_text_encoder_uses_configured_pooling_and_prefix(tmp_path, mode, pool):
    directory = write_sentence_model(
        tmp_path, mode, prompts={"q": "black "}, default_prompt_name="q"
    )
    actual = encode(load_encoder("text", directory).record, TEXTS).x
    for text, vector in zip(TEXTS, actual, strict=True):
        words = [pictures.WORDS.index(word) for word in ["black", *text.lower().split()]]
        expected = pool(pictures.make_word_vectors()[words])
        np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("m", {"pooling": "weightedmean_tokens"}, "pool by weightedmean"),
        ("m", {"modules": ["Pooling", "Dense"]}, "Dense module"),
        ("m", {"prompts": {"query": "q: ", "document": "d: "}}, "--text-prefix"),
        ("e5-small", {}, "'query: '"),
    ],
)
def test_unsupported_text_encoder_config_is_rejected(tmp_path, name, changes, message):
    with pytest.raises(SpotError, match=message):
        load_encoder(
            "text", write_sentence_model(tmp_path / name, **{"pooling": "cls_token"} | changes)
        )


def test_rebuilt_encoder_uses_recorded_pooling_and_revision(tmp_path, monkeypatch):
    commit, requested_revisions = "ab" * 20, []
    directory = Path(write_sentence_model(tmp_path / commit, "cls_token"))
    (directory / "config.json").write_text('{"model_type": "bert"}')

    def mock_download(_, name, revision):
        requested_revisions.append(revision)
        return directory / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    record = load_encoder("text", "nobody/no-model", download=True, pooling="mean").record
    assert record["revision"] == commit
    assert (
        rebuild_encoder(record, download=True).record == record
        and requested_revisions[-1] == commit
    )
    del record["revision"]  # As 0.2.0 wrote it, which always used mean pooling.
    assert record["preprocessing"].keys() == {"tokenizer", "tokens", "pooling"}
    assert rebuild_encoder(record, download=True).record["preprocessing"]["pooling"] == "mean"


def test_public_method_signatures_can_be_inspected():
    methods = inspect.getmembers(ZeroShotClassifier, inspect.isroutine)
    signatures = {name: inspect.signature(x) for name, x in methods if not name.startswith("_")}
    assert list(signatures["select"].parameters) == ["self", "X", "y", "keep"]
