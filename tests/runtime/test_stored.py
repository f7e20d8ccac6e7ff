"""Compatibility with stored models, results and checkpoints. Never regenerate the archives.

Release 0.2.0 wrote `demo/`, which has its first 20 test rows, 0.3.0 wrote `run/`, and 0.4.0 wrote
`format-4/`. Orbax records a path in each `commit_success.txt`, so those were emptied, and the
digests recomputed.
"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import chex
import numpy as np
import own
import pytest

from spot_jax import ZeroShotClassifier, cli
from spot_jax.runtime.checkpoints import Checkpoints


@pytest.fixture(autouse=True)
def extracted_workdirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extract_archive("format-2")
    extract_archive("format-3")
    extract_archive("format-4")


def extract_archive(name):
    with tarfile.open(Path(__file__).parents[1] / f"stored/{name}.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize(
    ("workdir", "rows_path"),
    [
        ("demo", "demo/test_rows.parquet"),
        ("run", "test.csv"),
        ("format-4/run", "format-4/test.csv"),
    ],
)
def test_stored_model_reproduces_stored_predictions(workdir, rows_path):
    assert cli.main(["predict", f"{workdir}/model", rows_path, "--out=actual.csv"]) == 0
    actual = own.read_output_table("actual.csv")
    expected = own.read_output_table(f"{workdir}/test_predictions.csv")
    assert actual.label.tolist() == expected.label.tolist()
    np.testing.assert_allclose(actual.probability, expected.probability, atol=1e-4)


def test_stored_model_accepts_new_class():
    classifier = ZeroShotClassifier.load("demo/model")
    vector = classifier.model_.weights["class_vectors"][:9].mean(axis=0)
    assert "new" in classifier.add_classes({"new": vector}).unseen_classes_


def test_stored_checkpoints_match_model_weights():
    model = ZeroShotClassifier.load("demo/model").model_
    checkpoints = {
        name: Checkpoints(Path("demo/checkpoints", name).absolute()).read()
        for name in ("selector", "tuning", "generator/task")
    }
    chex.assert_trees_all_close(checkpoints["tuning"], model.weights["tuning"])
    chex.assert_trees_all_close(
        checkpoints["generator/task"]["generator"], model.training["generator"]
    )
    assert checkpoints["selector"]["policy"]["kernel"].any()


def test_model_is_rebuilt_from_stored_checkpoints(capsys):
    results = json.loads(Path("run/results.json").read_text("utf-8"))
    shutil.rmtree("run/model")
    assert cli.main(own.make_train_arguments(Path())) == 0
    assert json.loads(Path("run/results.json").read_text("utf-8")) == results
    assert Path("run/model/model.json").exists()
    log = capsys.readouterr().err
    assert "computed again" not in log and "selector/ppo" not in log


def test_format_4_run_finishes_from_its_checkpoints(capsys):
    expected = json.loads(Path("format-4/run/results.json").read_text("utf-8"))["arms"]
    Path("format-4/run/results.json").unlink()
    settings = own.SETTINGS | {"classifier.name": "discriminant+plain"}
    assert cli.main(own.make_train_arguments(Path("format-4"), settings=settings)) == 0
    actual = json.loads(Path("format-4/run/results.json").read_text("utf-8"))["arms"]
    chex.assert_trees_all_close(actual, expected, atol=1e-3)
    assert "selector/ppo" not in capsys.readouterr().err


def test_stored_adaptive_search_keeps_its_points(capsys):
    before = sorted(Path("format-4/search/points").iterdir())
    options = "--workdir=format-4/search --sampler=tpe --samples=2"
    options += " --over=classifier.shrinkage=0.1..0.9"
    settings = "data.dir=format-4 selector.name=none classifier.name=discriminant"
    settings += " generator.candidates=16"
    overrides = (f"--config.{setting}" for setting in settings.split())
    with mock.patch("spot_jax.studies.tpe.propose_points", side_effect=AssertionError):
        assert cli.main(["sweep", "--config=custom", *options.split(), *overrides]) == 0
    assert sorted(Path("format-4/search/points").iterdir()) == before
    assert "The best point is" in capsys.readouterr().out


def test_report_renders_stored_results():
    assert cli.main(["report", "demo", "--out=page.html"]) == 0
    spot = json.loads(Path("demo/results.json").read_text("utf-8"))["arms"]["spot"]
    assert f"{spot['zsl']:.1f}" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    "command",
    [
        "sweep --config=cub --workdir=sweep --over=selector.clip=0.1,0.15",
        "reproduce 2 --data=cub --generators=gaussian --seeds=0 --workdir=paper",
        "train --config=cub --workdir=mix --config.generator.name=wgan+gaussian "
        "--config.generator.hidden=16",
    ],
)
def test_stored_studies_and_mixtures_load_with_original_command(command, tmp_path, capsys):
    extract_archive("format-2-studies")
    sizes = "generator.candidates=16 episodes.scoring=1 episodes.reward=1 selector.width=8"
    settings = f"data.dir=data classifier.name=discriminant selector.layers=1 {sizes}".split()
    before = {path: path.read_bytes() for path in tmp_path.rglob("results.json")}
    assert cli.main([*command.split(), *(f"--config.{setting}" for setting in settings)]) == 0
    assert {path: path.read_bytes() for path in tmp_path.rglob("results.json")} == before
    assert "100.0" in capsys.readouterr().out
