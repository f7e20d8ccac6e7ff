import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import spot_jax
from spot_jax import cli
from spot_jax.engine import outputs
from spot_jax.job import train_and_evaluate
from spot_jax.runtime.checkpoints import Checkpoints

ARMS = ["spot", "rule", "all", "random", "herding"]


def read_checkpoints(workdir):
    checkpoint_directory = workdir / "checkpoints"
    stages = (path.parent for path in checkpoint_directory.rglob("result"))
    return {
        str(stage.relative_to(checkpoint_directory)): Checkpoints(stage).read() for stage in stages
    }


@pytest.fixture(scope="module", params=["default", pytest.param("paper", marks=pytest.mark.slow)])
def finished_run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    toy.write_benchmark(directory)
    config = toy.make_config(request.param, data__dir=directory, generator__steps=600)
    if request.param == "paper":
        config.classifier.learning_rate = 0.03
    return config, directory, train_and_evaluate(config, directory / "run")


def test_results_are_complete(finished_run):
    config, directory, results = finished_run
    assert results == json.loads((directory / "run/results.json").read_text())
    extra_arms = [] if results["selector"]["used"] == "trained" else ["trained"]
    assert list(results["arms"]) == list(results["validation"]) == ARMS + extra_arms
    kept_counts = {name: arm["kept_per_class"] for name, arm in results["arms"].items()}
    assert kept_counts.pop("all") == 16 and max(kept_counts.values()) <= 8
    for arm in results["arms"].values():
        assert arm["zsl"] > 60  # Chance is 20.
        for suffix in ("", "_uncalibrated"):
            unseen, seen = arm[f"unseen{suffix}"], arm[f"seen{suffix}"]
            assert arm[f"h{suffix}"] == pytest.approx(2 * unseen * seen / (unseen + seen))
    assert len({arm["calibration"] for arm in results["arms"].values()}) >= 4
    assert results["generator_steps"] == 600 * (4 if config.recipe == "default" else 2)
    *stage_seconds, total_seconds = results["seconds"].values()
    assert 0 < min(stage_seconds) < sum(stage_seconds) <= total_seconds
    assert results["config"]["generator"]["batch_size"] == 64
    digest = hashlib.sha256((directory / "att_splits.mat").read_bytes()).hexdigest()
    assert results["data"]["files"][1]["sha256"] == digest
    assert results["devices"][0]["platform"] == jax.default_backend()
    assert "jax" in results["versions"]


@pytest.mark.parametrize(
    "output_name", ["model", "model/weights.msgpack", "results.json", "report.html"]
)
def test_rerun_regenerates_missing_or_corrupt_output(finished_run, tmp_path, output_name):
    config, directory, results = finished_run
    workdir = shutil.copytree(directory / "run", tmp_path / "run")
    if output_name in ("model", "report.html"):
        (workdir / output_name).rename(tmp_path / "removed")
    else:
        (workdir / output_name).write_text("{")
    assert train_and_evaluate(config, workdir)["arms"] == results["arms"]
    for name in ("model/weights.msgpack", "model/model.json", "test_predictions.csv"):
        assert (workdir / name).read_bytes() == (directory / "run" / name).read_bytes()
    assert json.loads((workdir / "results.json").read_text())["arms"] == results["arms"]
    assert (workdir / "report.html").exists()


def test_results_are_written_when_report_fails(finished_run, tmp_path, monkeypatch):
    config, directory, results = finished_run
    workdir = shutil.copytree(
        directory / "run", tmp_path / "run", ignore=shutil.ignore_patterns("re*.*")
    )
    monkeypatch.setattr(outputs, "write_run_report", lambda *_: 1 / 0)
    train_and_evaluate(config, workdir)
    assert json.loads((workdir / "results.json").read_text())["arms"] == results["arms"]


def test_finished_stages_keep_only_result_checkpoint(finished_run):
    _, directory, _ = finished_run
    assert not list((directory / "run").rglob("step-*"))
    assert {"generator/task", "selector"} < read_checkpoints(directory / "run").keys()


def test_tensorboard_records_reward_and_scores(finished_run):
    _, directory, results = finished_run
    (path,) = (directory / "run/tensorboard").iterdir()
    events = EventAccumulator(str(path)).Reload()
    tags = set(events.Tags()["scalars"])
    assert {"selector/ppo/reward", "generator/task/adversarial/wasserstein"} <= tags
    assert events.Scalars("test/spot/h")[-1].value == pytest.approx(results["arms"]["spot"]["h"])


def test_training_is_independent_of_test_rows(finished_run, tmp_path):
    config, directory, results = finished_run
    variables, rng = toy.make_variables(), np.random.default_rng(0)
    for key in ("test_seen_loc", "test_unseen_loc"):
        rows = variables[key] - 1
        variables["features"][:, rows] = 50 * rng.standard_normal((toy.WIDTH, len(rows)))
        variables["labels"][rows] = rng.permutation(variables["labels"][rows])
    toy.write_benchmark(tmp_path, variables)
    config = config.copy_and_resolve_references()
    config.data.dir = str(tmp_path)
    noisy_results = train_and_evaluate(config, tmp_path / "run")

    # The arms' checkpoints hold the classifiers, which depend on the selections.
    chex.assert_trees_all_equal(
        read_checkpoints(directory / "run"), read_checkpoints(tmp_path / "run")
    )
    assert noisy_results["validation"] == results["validation"]
    for name, arm in noisy_results["arms"].items():
        assert arm["calibration"] == results["arms"][name]["calibration"]
        assert arm["zsl"] < 40


def test_command_prints_one_arm_without_selection(tmp_path, capsys, monkeypatch):
    toy.write_benchmark(tmp_path)
    monkeypatch.chdir(tmp_path)
    arguments = toy.make_arguments(
        tmp_path, generator__name="gaussian", generator__candidates=6, selector__name="none"
    )
    assert cli.main(["train", *arguments, "--config.seed", "3"]) == 0
    captured = capsys.readouterr()
    assert "gaussian has no use for generator.hidden, " in captured.err
    title, _, header, row, *lines = captured.out.splitlines()
    assert title == "cub: default recipe, gaussian generator (this package's own), seed 3"
    assert header.split()[:6] == ["arm", "kept", "ZSL", "U", "S", "H"]
    (path,) = Path("runs").glob("cub-default-gaussian-*/results.json")
    spot = json.loads(path.read_text())["arms"]["spot"]
    scores = [f"{spot[key]:.1f}" for key in ("zsl", "unseen", "seen", "h")]
    assert row.split() == ["spot", "6", *scores]
    assert [x.split()[0] for x in lines[:4]] == ["ridge", "eszsl", "mahalanobis", "probe"]
    assert not lines[4] and "spot is the whole pool." in lines
    assert list(json.loads(path.read_text())["arms"]) == ARMS
    assert not (path.parent / "checkpoints/selector").exists()
    assert lines[-2:] == [f"Report: {path.parent}/report.html", f"Model: {path.parent}/model"]


def test_command_line_shows_version_configs_and_settings(capsys):
    for arguments in (["--version"], ["train", "--help"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(arguments)
    version, *help_lines = capsys.readouterr().out.splitlines()
    assert version == f"spot_jax {spot_jax.__version__}"
    assert {"awa2,", "demo,", "--print-settings"} <= set(" ".join(help_lines).split())
    assert (
        cli.main(["train", "--config=cub", "--config.selector.clip=0.3", "--print-settings"]) == 0
    )
    settings = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines())
    assert (settings["selector.clip"], settings["selector.budget"]) == ("0.3", "none")
    assert settings["generator.shrinkage"] == "0.4" and "generator.donors" not in settings


def test_callback_receives_every_training_step_of_a_run(finished_run, tmp_path):
    config, directory, results = finished_run
    workdir, events = shutil.copytree(directory / "run", tmp_path / "run"), []
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "checkpoints/generator/task")
    train_and_evaluate(config, workdir, callback=events.append)
    assert [x.step for x in events if x.stage == "generator/task/adversarial"] == [*range(1, 601)]
    assert next(x for x in events if x.stage == "test/spot").metrics == results["arms"]["spot"]


def test_missing_data_error_shows_download_command(tmp_path, capsys):
    arguments = ["--config=cub", f"--config.data.dir={tmp_path / 'my data'}"]
    assert cli.main(["train", *arguments]) == 1
    message = capsys.readouterr().err
    for name in ("res101.mat", "att_splits.mat"):
        assert f"{name}, looked for in {tmp_path / 'my data'}" in message
    assert shlex.split(message.splitlines()[-1]) == ["spot", "train", *arguments, "--download"]


@pytest.mark.parametrize(
    ("extra_argument", "message"),
    [
        ("--config.sed=1", "Unknown config key 'sed'"),
        ("--seed=1", "--config.KEY=VALUE"),
        ("--config.data.features=att_splits.mat", "no variable 'features'"),
        ("--config.data.format=glyphs", "set by the config itself"),
        ("--workdir=res101.mat/run", "res101.mat"),
    ],
)
def test_invalid_argument_prints_one_line_and_creates_no_workdir(
    tmp_path, capsys, monkeypatch, extra_argument, message
):
    toy.write_benchmark(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["train", *toy.make_arguments(tmp_path), extra_argument]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def run_with_xla_optimization(workdir, *arguments):
    """Runs in a subprocess, since full-size data needs XLA's default optimisation level."""
    command = [sys.executable, "-m", "spot_jax.main", *arguments, f"--workdir={workdir}"]
    subprocess.run(command, check=True, env=os.environ | {"XLA_FLAGS": ""})
    return json.loads((workdir / "results.json").read_text())["arms"]


@pytest.mark.slow
def test_demo_improves_with_unlabelled_images_and_reports_them(tmp_path):
    """The gain in H has a standard deviation of 4 over seeds, so one seed cannot show it."""
    runs = [
        run_with_xla_optimization(tmp_path / seed, "--config=demo", f"--config.seed={seed}")
        for seed in "01"
    ]
    assert all(arms["inductive"]["zsl"] >= 65 for arms in runs)
    assert sum(arms["spot"]["h"] - arms["inductive"]["h"] for arms in runs) / len(runs) > 3
    assert 'aria-label="Dropped"' in (tmp_path / "0/report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(
    not Path(os.environ.get("SPOT_DATA_DIR", "data"), "CUB/res50.mat").exists(),
    reason="needs CUB's ResNet-50 features under SPOT_DATA_DIR",
)
def test_cub_features_reach_minimum_accuracy(tmp_path):
    full_pool_scores = run_with_xla_optimization(
        tmp_path,
        "--config=cub",
        "--config.data.features=res50.mat",
        "--config.generator.name=gaussian",
    )["all"]
    assert full_pool_scores["zsl"] >= 50
    assert full_pool_scores["h"] >= 45
