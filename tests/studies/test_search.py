import itertools
import random
import statistics
import subprocess
import sys
from unittest import mock

import pytest

from spot_jax import cli
from spot_jax.config import load_config, resolve
from spot_jax.studies.points import build_points, diff_settings
from spot_jax.studies.predefined import one_at_a_time
from spot_jax.studies.search import Interval, draws, grid


class StopBeforeTraining(Exception):
    """Stops a command before it trains."""


def parse_sweep_points(*arguments):
    with (
        mock.patch("spot_jax.sweep.sweep", side_effect=StopBeforeTraining) as sweep,
        pytest.raises(StopBeforeTraining),
    ):
        cli.main(["sweep", "--config=cub", "--workdir=unused", *arguments])
    return build_points(*sweep.call_args.args[:2])


def test_draws_are_uniform_and_larger_count_extends_sequence():
    axes = {"a": Interval(1e-4, 1.0, log=True), "b": Interval(1, 3), "c": Interval(-1.0, 0.0)}
    points = draws(axes | {"d": ["x", "y"]}, 900)
    assert sum(point["a"] < 1e-2 for point in points) == pytest.approx(450, abs=50)
    for value in (1, 2, 3):
        assert sum(point["b"] == value for point in points) == pytest.approx(300, abs=50)
    assert statistics.mean(point["c"] for point in points) == pytest.approx(-0.5, abs=0.04)
    assert {point["d"] for point in points} == {"x", "y"}
    assert draws(axes, 5) == draws(axes, 9)[:5] != draws(axes, 5, seed=1)


def test_interval_sample_stays_within_bounds():
    rng = random.Random(0)
    for _ in range(500):
        low = 10 ** rng.uniform(-6, 3)
        high = low * (1 + 10 ** rng.uniform(-7, 2))
        assert low <= Interval(low, high, log=rng.random() < 0.5).sample(rng) <= high


def test_range_takes_setting_type_and_seeds_repeat_each_draw():
    axes = "generator.residual_weight=0..2", "selector.steps=log:1..50", "seed=3,4"
    options = "--samples=3", "--config.generator.name=gaussian"
    points = parse_sweep_points(*options, *(f"--over={axis}" for axis in axes))
    assert [list(point.runs) for point in points] == [[3, 4]] * 3
    assert all(point.runs[3].generator.residual_weight % 1 for point in points)


def test_equivalent_changes_form_one_point():
    points = parse_sweep_points(
        "--over=selector.clip=0.1, 0.10,.15,", "--over=selector.budget=None,30"
    )
    settings = [point.runs[0].selector for point in points]
    assert [(selector.clip, selector.budget) for selector in settings] == [
        (0.1, None),
        (0.1, 30),
        (0.15, None),
        (0.15, 30),
    ]
    assert len({point.name for point in points}) == 4
    assert parse_sweep_points("--over=selector.budget=30")[0].name == points[3].name


def test_any_value_gives_a_unique_valid_directory_name():
    values = ["../a b.mat", "../a/b.mat", "../A b.mat", "é" * 300, "é" * 301]
    names = [
        point.name for point in build_points(load_config("cub"), grid({"data.features": values}))
    ]
    assert len({name.lower() for name in names}) == len(values)
    assert all("/" not in name and len(name.encode()) < 200 for name in names)


@pytest.mark.parametrize("flags", [[], ["--keep-models"]])
def test_keep_models_flag_is_forwarded(flags):
    with (
        mock.patch("spot_jax.sweep.sweep", side_effect=StopBeforeTraining) as sweep,
        pytest.raises(StopBeforeTraining),
    ):
        cli.main(["sweep", "--config=apy", "--workdir=unused", "--study=clip", *flags])
    assert sweep.call_args.kwargs["keep_models"] == bool(flags)
    assert sweep.call_args.args[0].data.archive_folder == "xlsa17/data/APY"


def test_predefined_study_defaults_to_wgan_and_three_seeds():
    runs = [run for point in parse_sweep_points("--study=network") for run in point.runs.values()]
    assert [(run.generator.name, run.selector.name, run.seed) for run in runs] == [
        ("wgan", name, seed) for name in ("transformer", "gru", "lstm") for seed in range(3)
    ]
    points = parse_sweep_points("--study=margin", "--config.seed=7", "--config.generator.name=od")
    assert [point.runs[7].generator.name for point in points if len(point.runs) == 1] == ["od"] * 2


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_each_predefined_study_point_changes_one_setting(recipe):
    changes = one_at_a_time(["ablation", "controls"], recipe)
    base, *others = build_points(load_config(f"cub:{recipe}"), changes)
    assert not base.changes
    assert {len(point.changes) for point in others} == {1}


@pytest.mark.parametrize(
    "arguments",
    [
        "--over=selector.smoothing=0,0.9 --over=selector.advantage=value,gradient",
        "--over=selector.smoothing=0,0.9 --config.classifier.name=reference",
        "--study=controls --config.selector.name=rule",
        "--over=generator.shared_fakes=false --over=components=8,9",
        "--over=selector.max_kl=0.1,0.2 --over=selector.algorithm=ppo,trpo",
        "--over=selector.clip=0.1,0.2 --config.selector.name=rule --config.selector.baselines=gru",
    ],
)
def test_setting_that_acts_at_some_point_is_accepted(arguments):
    assert len(parse_sweep_points(*arguments.split())) > 1


def test_labels_stay_unique_when_a_study_has_another_axis():
    points = parse_sweep_points("--study=replication", "--over=components=8,9", "--over=seed=0")
    assert len({point.label for point in points}) == len(points) == 36


@pytest.mark.slow
def test_replication_goes_from_the_papers_selector_to_the_default_one():
    points = parse_sweep_points("--study=replication")
    assert {tuple(point.runs) for point in points} == {(0, 1, 2, 3, 4)}
    first, paper = points[0].runs[0], resolve(load_config("cub:paper"))
    for key in ("selector.tokens", "selector.reward", "selector.shortlist", "classifier.name"):
        assert first[key] == paper[key]
    assert [point.name for point in points[:9]].index("base") == 8
    for earlier, later in itertools.pairwise(points[:9]):
        changed = diff_settings(earlier.runs[0].to_dict(), later.runs[0].to_dict())
        assert 1 <= len(changed) <= 3
    variants = [diff_settings(*(x.runs[0].to_dict() for x in (points[5], p))) for p in points[9:]]
    assert {key for variant in variants for key in variant} == {
        *("selector.name", "selector.algorithm", "selector.clip", "feedback.steps")
    }
    assert len(variants) == 9 and {len(variant) for variant in variants} == {1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over=selector.clp=1", "Did you mean selector.clip"),
        ("--over=selector.clip", "KEY=A,B"),
        ("--over=selector.clip=0.1,x", "must be a number, not 'x'"),
        ("--over=selector.clip=none", "must be a number, not 'none'"),
        ("--over=selector.clip=0.1..0.3", "needs --samples"),
        ("--over=selector.clip=0.3..0.1 --samples=2", "below its end"),
        ("--over=feedback.steps=log:0..9 --samples=2", "above 0"),
        ("--over=selector.clip=0.1..0.3 --samples=999999999", "from 1 to 2000 runs"),
        ("--over=seed=0..3", "takes no range"),
        ("--over=seed=0 --over=seed=1", "varied twice"),
        ("--study=clip --over=selector.clip=0.5", "varied twice"),
        ("--study=clp", "Did you mean clip?"),
        ("--over=selector.smoothing=0,0.9", "selector.smoothing has no effect at any point"),
        ("--over=selector.max_kl=0.1,0.2", "needs selector.algorithm=trpo"),
        ("--study=clip --config.selector.name=rule", "needs a learned selector"),
        ("--over=classifier.epochs=1..9 --samples=9 --sampler=tpe", "needs reference"),
        ("--over=seed=0,1 --samples=9 --sampler=tpe", "a setting to vary"),
        ("--over=selector.clip=0.1..0.3 --samples=9 --sampler=tpe --batch-size=0", "at least 1"),
        (
            "--over=generator.hidden=8,16 --config.generator.name=gaussian",
            "not a setting of gaussian",
        ),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, tmp_path, capsys):
    assert cli.main(["sweep", "--config=cub", f"--workdir={tmp_path}", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_invalid_arguments_are_reported_without_importing_jax(tmp_path):
    script = """import sys; from spot_jax.cli import main
assert main("sweep --config=cub --workdir=. --over=selector.clip=0.1,0".split()) == 1
assert main("reproduce 1 --config.selector.clip=0".split()) == 1
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, capture_output=True)
