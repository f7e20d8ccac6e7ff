"""Migration of workdirs that earlier releases wrote. `stored/make.py` created the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from spot_jax import cli
from spot_jax.commands.options import parse_config
from spot_jax.config import load_config, resolve
from spot_jax.config.upgrade import upgrade_settings
from spot_jax.core.keys import derive_rng
from spot_jax.data.sources import load_splits
from spot_jax.data.splits.episodes import build_episodes
from spot_jax.method.recipes import build_recipe
from spot_jax.runtime import storage, workdir
from spot_jax.runtime.checkpoints import Checkpoints

# The overrides with which the stored runs were created. They do not set generator.name.
COMMON_OVERRIDES = (
    "data.dir=data precision=float32 generator.candidates=16 generator.steps=60 "
    "generator.hidden=32 generator.noise=4 generator.learning_rate=0.003 selector.layers=1 "
    "selector.heads=2 selector.width=8 selector.budget=8"
)
RECIPE_OVERRIDES = {"default": "episodes.scoring=1 episodes.reward=2", "paper": "selector.steps=2"}


@pytest.fixture(autouse=True)
def extracted_workdirs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def build_overrides(recipe, *extra_settings):
    return [
        f"--config.{setting}"
        for setting in (
            *COMMON_OVERRIDES.split(),
            *RECIPE_OVERRIDES[recipe].split(),
            *extra_settings,
        )
    ]


def run_train_command(directory, *extra_settings):
    recipe = directory.split("/")[0]
    arguments = [
        f"--config=cub:{recipe}",
        f"--workdir={directory}",
        *build_overrides(recipe, *extra_settings),
    ]
    return cli.main(["train", *arguments])


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def migrate_workdir(directory):
    """Locks and migrates the workdir, as a run does before training."""
    recipe = directory.split("/")[0]
    settings = resolve(
        workdir.restore_initial_settings(
            parse_config(f"cub:{recipe}", build_overrides(recipe)), directory
        )
    )
    dataset = load_splits(settings.data).named_splits[0].build_dataset()
    with workdir.lock_workdir(Path(directory), workdir.build_identity(settings, dataset.files, {})):
        return settings, dataset


@pytest.mark.parametrize("recipe", RECIPE_OVERRIDES)
def test_finished_run_prints_results_and_is_not_modified(recipe, capsys):
    directory = f"{recipe}/finished"
    before = read_files(directory)
    assert run_train_command(directory) == 0
    output = capsys.readouterr().out.splitlines()
    assert "wgan generator" in output[0]
    for name, arm in read_results(directory)["arms"].items():
        assert any(line.startswith(name) and f" {arm['h']:.1f}" in line for line in output)
    assert read_files(directory) == before


@pytest.mark.parametrize("directory", ["default/finished", "default/generator"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=1", "seed: 0 there, 1 here"),
        ("generator.steps=70", "generator.steps: 60 there, 70 here"),
        ("selector.steps=7", "selector.steps: 90 there, 7 here"),
        ("generator.name=gaussian", "generator.name: wgan there, gaussian here"),
        ("feedback.steps=5", "feedback.steps: 0 there, 5 here"),
    ],
)
def test_mismatched_settings_are_rejected(directory, setting, message, capsys):
    before = read_files(directory)
    assert run_train_command(directory, setting) == 1
    assert message in capsys.readouterr().err
    assert read_files(directory) == before


def test_every_bundled_config_matches_its_stored_run():
    for index, case in enumerate(json.loads(Path("defaults.json").read_text())):
        directory, config = Path(str(index)), load_config(case["config"])
        storage.write_json(directory / "run.json", case["run"])
        storage.write_json(
            directory / "results.json", expected := read_results("paper/finished") | {"n": index}
        )
        config.generator.name = case["generator"] or config.generator.name
        settings = resolve(workdir.restore_initial_settings(config, directory))
        identity = workdir.build_identity(settings, case["run"]["files"], {})
        if (case["config"], case["generator"]) == ("demo:default", ""):
            dataset = load_splits(settings.data).named_splits[0].build_dataset()
            identity = workdir.build_identity(
                settings, dataset.files, {}, dataset.compute_digests()
            )
        assert workdir.read_finished_results(directory, identity) == expected


@pytest.mark.parametrize(
    ("directory", "stages"),
    [
        ("default/generator", ["generator/task"]),
        ("default/classifier", ["classifier", "selector"]),
        ("paper/generator", ["generator/task"]),
        ("paper/classifier", ["classifier", "selector"]),
    ],
)
def test_stages_are_archived_once_without_data_loss(directory, stages):
    before = read_files(directory)
    migrate_workdir(directory)
    after = read_files(directory)
    for name, content in before.items():
        stage = name.removeprefix("checkpoints/")
        is_moved = stage.startswith((*stages, "run.json"))
        assert after[f"set-aside/format-1/{stage}" if is_moved else name] == content
        assert (name in after) == (not is_moved or name == "run.json")

    Path(directory, "run.json").write_bytes(
        before["run.json"]
    )  # As if killed before the last write.
    migrate_workdir(directory)
    assert read_files(directory) == after
    Path(directory, "checkpoints/classifier").mkdir()
    migrate_workdir(directory)
    assert Path(directory, "checkpoints/classifier").exists()


def test_retained_generator_was_trained_on_current_episode_split():
    """Otherwise the generator would have been trained on the episode's pseudo-unseen classes."""
    settings, dataset = migrate_workdir("default/classifier")
    recipe = build_recipe(settings, "float32")
    (scoring,), reward = build_episodes(
        dataset.task, *recipe.episodes, derive_rng(settings.seed, "episodes")
    )
    for name, episode in {
        "scoring-0": scoring,
        "reward-0": reward[0],
        "reward-1": reward[1],
    }.items():
        checkpoint = Checkpoints(Path("default/classifier/checkpoints/generator", name)).read()
        x = dataset.task.rows.x[episode.task.rows.unpadded()[0]]
        origin = np.sqrt(x / x.sum(axis=1, keepdims=True)).mean(axis=0)
        np.testing.assert_allclose(checkpoint["space"]["origin"], origin, atol=1e-6)


@pytest.mark.slow
def test_paper_run_retrains_unfinished_generator(capsys):
    assert run_train_command("paper/generator") == 0
    log = capsys.readouterr().err
    assert "generator/task/adversarial: step 60/60" in log
    assert "resuming" not in log
    assert "generator/scoring-0" not in log


def test_finished_format_2_run_prints_results(capsys):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-2.tar.xz") as archive:
        archive.extractall(filter="data")
    settings = (
        "components=8 episodes.reward=1 episodes.scoring=1 generator.candidates=16 "
        "selector.budget=8 selector.layers=1 selector.steps=2 selector.width=8"
    )
    before, arguments = read_files("demo"), [f"--config.{setting}" for setting in settings.split()]
    assert cli.main(["train", "--config=demo", "--workdir=demo", *arguments]) == 0
    assert f"{read_results('demo')['arms']['spot']['zsl']:.1f}" in capsys.readouterr().out
    assert read_files("demo") == before


def test_settings_are_upgraded_without_importing_plugins():
    current_config = resolve(load_config("cub")).to_dict()
    current_config["generator"] = {"name": "missing.py:Custom", "custom_key": 3}
    old_config = current_config | {
        "selector": current_config["selector"] | {"removed": 1},
        "removed": {"key": 2},
    }
    del old_config["feedback"], old_config["selector"]["clip"]
    assert upgrade_settings(old_config) == current_config


def test_default_run_resumes_with_stored_generators_and_former_defaults(capsys):
    assert run_train_command("default/classifier") == 0
    output, log = capsys.readouterr()
    assert "Its stages classifier, selector are computed again" in log
    assert "adversarial" not in log
    resumed, original = read_results("default/classifier"), read_results("default/finished")
    assert resumed["config"]["generator"].items() >= original["config"]["generator"].items()
    assert resumed["config"]["generator"]["critic_rate_factor"] == 1
    assert resumed["config"]["selector"]["steps"] == 90
    assert resumed["arms"]["all"]["zsl"] > original["arms"]["all"]["zsl"]
    assert run_train_command("default/classifier") == 0
    assert capsys.readouterr().out == output


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"format": 1}', "lacks config"), ('{"format": 5}', "has format 5")],
)
def test_invalid_identity_file_is_reported(content, message, capsys):
    Path("default/finished/run.json").write_text(content)
    assert run_train_command("default/finished") == 1
    assert message in capsys.readouterr().err
