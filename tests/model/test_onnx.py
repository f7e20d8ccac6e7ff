"""`spot export`: ONNX Runtime gives the estimator's probabilities, labels and familiarity."""

import json
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from test_side_updates import SEEN, SETTINGS, VECTORS, WIDTH, sample_rows

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main
from spot_jax.core.dense import init_perceptron
from spot_jax.errors import SpotError
from spot_jax.model.onnx_graph import build_onnx_model

(X, Y), (TEST_X, _) = sample_rows(SEEN, 12, 1), sample_rows(range(30), 4, 2)
NAMES = np.array([f"é {n * 7 % 30}" for n in range(30)], object)
PLAIN = SETTINGS | {"classifier.name": "discriminant+plain"}


def fit_estimator(settings=PLAIN, offset=0.0, vectors=VECTORS, **parameters):
    estimator = ZeroShotClassifier(settings=settings, **parameters)
    return estimator.fit(X + offset, NAMES[Y], dict(zip(NAMES, vectors, strict=True)))


def assert_export_matches(estimator, x=TEST_X):
    graph = build_onnx_model(estimator.model_)
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    is_double = session.get_inputs()[0].type == "tensor(double)"
    x = x.astype(np.float64 if is_double else np.float32)
    probabilities, labels, familiarity = session.run(None, {"features": x})
    np.testing.assert_allclose(probabilities, estimator.predict_proba(x), atol=1e-4)
    np.testing.assert_allclose(familiarity, estimator.score_samples(x), atol=1e-4)
    assert labels.tolist() == estimator.predict(x).tolist()
    assert len(set(labels)) > 1
    return session


@pytest.mark.parametrize("space", ["root", "root-standard", "standard", "magnitudes", "shared"])
def test_every_space_is_exported(space):
    vectors = np.pad(VECTORS, ((0, 0), (0, WIDTH - 8))) if space == "shared" else VECTORS
    assert_export_matches(fit_estimator(PLAIN | {"space": space}, vectors=vectors))


def test_columns_far_from_zero_take_float64():
    session = assert_export_matches(fit_estimator(offset=1e9), TEST_X + 1e9)
    assert session.get_inputs()[0].type == "tensor(double)"


def test_unseen_share_and_integer_labels_are_exported():
    assert_export_matches(ZeroShotClassifier(settings=PLAIN).fit(X, Y, VECTORS).calibrate(0.9))


def test_reference_softmax_and_entropy_gate_are_exported():
    settings = {"generator.candidates": 16, "selector.name": "none", "classifier.epochs": 8}
    estimator = fit_estimator(settings, generator="gaussian", recipe="paper")
    assert_export_matches(estimator)
    model, width = estimator.model_, estimator.n_features_in_
    detector = jax.tree.map(lambda x: 30 * x, init_perceptron(jax.random.key(0), width, 8, 8, 24))
    params = {"inner": model.weights["classifier"], "detector": detector, "threshold": 2.5}
    generator = {"name": "plugin.py:Gated", "candidates": 16}
    card = replace(model.card, gated=True, settings=model.card.settings | {"generator": generator})
    estimator._set_model(replace(model, card=card, weights=model.weights | {"classifier": params}))
    assert_export_matches(estimator)


def test_exported_file_runs_without_jax(tmp_path, capsys):
    estimator = fit_estimator()
    estimator.save(tmp_path / "model")
    arguments = ["export", f"{tmp_path}/model", f"--out={tmp_path}/new/model.onnx"]
    assert (main(arguments), main(arguments), main([*arguments, "--overwrite"])) == (0, 1, 0)
    program = f"""
import json, sys
sys.modules.update(dict.fromkeys(["jax", "onnx", "spot_jax"]))
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
labels, familiarity = session.run(["label", "familiarity"], {{"features": {(3 * TEST_X).tolist()}}})
metadata = {{k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}}
threshold = metadata["reject_thresholds"]["0.1"]
labels = [x if score >= threshold else None for x, score in zip(labels, familiarity)]
print(json.dumps([labels, metadata["class_names"], metadata["unseen_classes"]]))
"""
    command = [sys.executable, "-", tmp_path / "new/model.onnx"]
    actual = json.loads(subprocess.check_output(command, input=program, text=True))
    expected = estimator.predict(3 * TEST_X, reject=0.1), estimator.classes_, sorted(NAMES[24:])
    assert actual == list(map(list, expected))


def test_refiner_is_rejected():
    model = fit_estimator().model_
    with pytest.raises(SpotError, match="refines the features"):
        build_onnx_model(replace(model, weights=model.weights | {"generator": {}}))
