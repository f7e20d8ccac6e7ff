"""The manual's commands and examples run as written, under smaller defaults."""

import functools
import importlib.util
import json
import re
import shlex
from pathlib import Path

import numpy as np
import own
import pytest
import toy

from spot_jax import cli
from spot_jax.config import defaults
from spot_jax.data import sources
from spot_jax.data.benchmarks import glyphs
from spot_jax.engine import driver

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
COMMAND_PATTERN = re.compile(
    r"^ *(?:launch/in_venv.sh )?(?:spot|python -m spot_jax\.(main)) (.*)", re.M
)
CACHED_RENDERERS = {name: functools.cache(render) for name, render in glyphs.RENDERERS.items()}


class TrainingReached(BaseException):
    """A command has passed every check, and is about to train."""


def read_code_blocks(page, language):
    matches = re.findall(r"```(\w*)\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)
    return [code for kind, code in matches if (kind == "python") == (language == "python")]


def read_commands(page):
    """The page's `spot` commands, except those with [optional] parts or shell variables."""
    lines = COMMAND_PATTERN.findall("\n".join(read_code_blocks(page, "shell")).replace("\\\n", " "))
    return [
        ["train"] * bool(is_main) + shlex.split(command_line, comments=True)
        for is_main, command_line in lines
        if not re.search(r"[\[$]", command_line) and not re.match(r"\s*\d", command_line)
    ]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPOT_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(sources, "RENDERERS", CACHED_RENDERERS)
    default_recipe = defaults._RECIPES["default"]
    small_settings = {
        "components": 16,
        "episodes": {"scoring": 1, "reward": 1},
        "selector": default_recipe["selector"] | {"steps": 2, "layers": 1, "width": 8},
        "classifier": default_recipe["classifier"] | {"name": "discriminant"},
    }
    monkeypatch.setitem(defaults._RECIPES, "default", default_recipe | small_settings)
    monkeypatch.setitem(defaults.GENERATOR_SETTINGS["gaussian"]["default"], "candidates", 16)
    Path("configs").symlink_to(ROOT / "configs")


def write_example_files():
    own.ROWS.to_csv("rows.csv", index=False)
    own.CLASSES.drop(own.ADDED_LATER).to_csv("classes.csv")
    own.CLASSES.loc[own.ADDED_LATER].to_csv("more.csv")
    own.ROWS[own.COLUMNS].to_csv("sensor.txt", sep=" ", header=False, index=False)
    own.ROWS.label.to_csv("labels.txt", header=False, index=False)
    own.TEST[own.TEST.label.isin(own.UNSEEN[:3])].to_csv("candidates.csv", index=False)


def run_python_examples(page):
    namespace = {}
    for code in read_code_blocks(page, "python"):
        if "import torch" not in code or importlib.util.find_spec("torch"):
            exec(code, namespace)
    return namespace


@pytest.mark.slow
def test_config_example_trains_within_its_budget():
    arms = run_python_examples("config.md")["results"]["arms"]
    assert 1 <= arms["inductive"]["kept_per_class"] <= 10  # `spot` may count unlabelled rows.


def test_estimator_example_classifies_unseen_classes(capsys):
    run_python_examples("python.md")
    predictions, unseen_classes, *_ = capsys.readouterr().out.split("]")
    assert predictions == "['class 20' 'class 21' 'class 22'"
    assert float(unseen_classes.split()[0]) > 0.8 and "'newcomer'" in unseen_classes


@pytest.mark.slow
def test_sweep_example_returns_the_best_point_by_validation():
    namespace = run_python_examples("studies.md")
    best, (other,) = namespace["best"], namespace["others"]
    assert {row.point.changes["selector.clip"] for row in (best, other)} == {0.1, 0.15}
    assert best.score >= other.score and best.mean["arms.spot.h"] > 20


def test_predict_and_select_examples_run():
    write_example_files()
    demo, predict, add, train, select, export = read_commands("predict.md")
    for command in (demo, predict):
        assert cli.main(command) == 0
    Path("run").rename("demo")
    Path("predictions.csv").unlink()
    for command in (train, select, add, export):
        assert cli.main(command) == 0
    assert len(own.read_output_table("predictions.csv")) == len(own.ROWS)
    assert own.read_output_table("selection.csv").kept.any()
    namespace = {"rows": own.ROWS[own.COLUMNS].to_numpy("float32")}
    exec(*read_code_blocks("predict.md", "python"), namespace)
    assert set(namespace["class_names"]) >= set(namespace["label"])
    assert (namespace["label"] == own.ROWS.label).mean() > 0.8


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "extending.md", "generators.md", "own-data.md"),
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("results.md", "studies.md")),
    ],
)
def test_slow_commands_reach_training(page, monkeypatch):
    def stop_before_training(*_):
        raise TrainingReached

    monkeypatch.setattr(driver, "train_runs", stop_before_training)
    write_example_files()
    for name in ("AWA1", "CUB", "FLO"):
        features, splits = toy.write_benchmark(Path(name))
        Path(name, "res50.mat").hardlink_to(features)
        Path(name, "sent_splits.mat").hardlink_to(splits)
    for code in read_code_blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)", code):
            Path(name[1]).write_text(code)
    training_commands = [
        command for command in read_commands(page) if command[0] in ("train", "sweep", "reproduce")
    ]
    assert training_commands
    for command in training_commands:
        if "--no-train" in command or "--data=ucf101" in command:
            assert cli.main(command) == 0, command  # Missing runs and data are listed.
        else:
            with pytest.raises(TrainingReached):
                cli.main(command)


def test_library_example_trains_a_policy_for_each_seed():
    rewards = np.asarray(run_python_examples("library.md")["rewards"])
    gains = rewards[:, -5:].mean(axis=1) - rewards[:, :5].mean(axis=1)
    assert len(set(gains)) == 64 and gains.mean() > 3 * gains.std() / 8


def test_map_runs_example_computes_gram_matrices():
    namespace = {}
    exec(*read_code_blocks("pods.md", "python"), namespace)
    np.testing.assert_array_equal(namespace["grams"], [x.T @ x for x in namespace["tasks"]])


def test_network_and_algorithm_examples_train_against_a_baseline():
    Path("policy.py").write_text(read_code_blocks("extending.md", "python")[1])
    own.write_tables(Path("data"))
    (example,) = (x for x in read_commands("extending.md") if "policy.py" in " ".join(x))
    overrides = [argument for argument in example if argument.startswith("--config.")]
    arguments = ["--config=custom", "--config.data.dir=data", "--workdir=run"]
    assert cli.main(["train", *arguments, *overrides, "--config.selector.fallback=false"]) == 0
    results = json.loads(Path("run/results.json").read_text())
    assert results["selector"]["used"] == "trained" and "influence" in results["differences"]


@pytest.mark.slow
def test_selector_reward_and_classifier_examples_train():
    Path("mine.py").write_text(read_code_blocks("extending.md", "python")[0])
    own.write_tables(Path("data"))
    examples = [command for command in read_commands("extending.md") if "mine.py" in command[-1]]
    assert len(examples) == 2
    for index, (_, _, *overrides) in enumerate(examples):
        arguments = ["--config=custom", "--config.data.dir=data", f"--workdir=run-{index}"]
        arguments += ["--config.generator.name=gaussian", "--config.selector.fallback=false"]
        assert cli.main(["train", *arguments, *overrides]) == 0
        results = json.loads(Path(f"run-{index}/results.json").read_text())
        assert results["selector"]["used"] == ("rule", "trained")[index]
        assert results["arms"]["spot"]["zsl"] > 60  # Chance is 20.


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
