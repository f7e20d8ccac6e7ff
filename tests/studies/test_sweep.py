import contextlib
import csv
import json
import logging
import os
import shutil
import signal
import statistics
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import toy
from pages import ReportPage
from scipy import stats

from spot_jax import cli
from spot_jax.core import stages
from spot_jax.engine import outputs
from spot_jax.errors import Interrupted, SpotError
from spot_jax.job import train_and_evaluate
from spot_jax.method import planning, projection
from spot_jax.runtime.history import read_histories
from spot_jax.studies.page import write_sweep_report
from spot_jax.studies.points import build_points
from spot_jax.studies.tables import format_ranking
from spot_jax.sweep import Interval, TpeSearch, grid, sweep

FAST_SETTINGS = {
    "generator__name": "wgan",
    "classifier__name": "discriminant",
    "episodes__reward": 1,
}
AXES = {"selector.learning_rate": [0.001, 0.3], "seed": [0, 1]}
COMPARED_KEYS = ("arms", "validation", "count_search", "classifier", "generator_steps", "config")


def create_spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def list_loop_names(loop_spy):
    return [job.callback.name for call in loop_spy.call_args_list for job in call.args[0]]


@contextlib.contextmanager
def record_compilations(caplog):
    names = []
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield names
    names += [text[:80] for text in caplog.messages if text.startswith("Compiling")]


def enable_log_propagation():
    """The command line, which other tests call, stops the package's logger from propagating."""
    return mock.patch.object(logging.getLogger("spot_jax"), "propagate", True)


@pytest.fixture(scope="module")
def config(data_directory):
    return toy.make_config(data__dir=data_directory, **FAST_SETTINGS)


@pytest.fixture(scope="module")
def initial_sweep(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    with create_spy(stages, "run_loops") as loop_spy:
        return root, sweep(config, grid(AXES), root), list_loop_names(loop_spy)


@pytest.fixture
def root(initial_sweep, tmp_path):
    return shutil.copytree(initial_sweep[0], tmp_path / "sweep")


def test_no_generator_is_trained_twice(initial_sweep):
    names = initial_sweep[2]
    generators = [name for name in names if name.startswith("generator/task/")]
    assert generators
    assert {generators.count(name) for name in generators} == {len(AXES["seed"])}
    assert names.count("selector/ppo") == 4


def test_sweep_over_generator_rates_fits_each_pca_and_generator_once(config, root):
    changes = grid({"generator.learning_rate": [0.001, 0.002], "seed": [0, 1]})
    with (
        create_spy(projection, "_fit_principal_spaces") as fit_spy,
        create_spy(stages, "run_loops") as loop_spy,
    ):
        sweep(config, changes, root)
    requests = [request for call in fit_spy.call_args_list for request in call.args[0]]
    tasks = ["reward-0", "scoring-0", "task"]
    assert sorted((run.stages.seed, plan.name) for run, plan in requests) == [
        (seed, task) for seed in (0, 1) for task in tasks
    ]
    expected = [*(f"generator/{task}/adversarial" for task in tasks), "selector/ppo"]
    assert sorted(list_loop_names(loop_spy)) == sorted(expected * len(changes))


@pytest.mark.parametrize(
    "change",
    [
        {"selector.learning_rate": 0.3, "seed": 1},
        {"classifier.shrinkage": 0.9},
    ],
)
def test_point_matches_standalone_run_exactly(change, config, data_directory, root, tmp_path):
    (row,) = sweep(config, [change], root)
    standalone = train_and_evaluate(
        toy.make_config(data__dir=data_directory, **FAST_SETTINGS, **change), tmp_path / "own"
    )
    (shared,) = row.results.values()
    assert {key: shared[key] for key in COMPARED_KEYS} == {
        key: standalone[key] for key in COMPARED_KEYS
    }
    base = json.loads(
        (root / f"points/base/seed-{standalone['config']['seed']}/results.json").read_text()
    )
    assert any(shared[key] != base[key] for key in ("arms", "count_search"))


def test_changing_numeric_settings_does_not_recompile(config, root, caplog):
    numbers = {"selector.clip": 0.3, "generator.learning_rate": 0.002, "classifier.shrinkage": 0.5}
    with record_compilations(caplog) as names:
        sweep(config, [numbers], root)
        jax.jit(lambda x: x + 1)(0)  # The only expected compilation.
    assert len(names) == 1, names


def test_csv_has_mean_and_std_of_each_points_results(initial_sweep):
    with (initial_sweep[0] / "sweep.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [line["rank"] for line in lines] == ["1", "2"]
    scores = []
    for line in lines:
        paths = (initial_sweep[0] / "points" / line["folder"]).glob("*/results.json")
        seeds = [json.loads(path.read_text()) for path in paths]
        assert sorted(run["config"]["seed"] for run in seeds) == [0, 1]
        assert {run["config"]["selector"]["learning_rate"] for run in seeds} == {
            float(line["selector.learning_rate"])
        }
        h = [run["arms"]["spot"]["h"] for run in seeds]
        assert float(line["arms.spot.h"]) == pytest.approx(statistics.mean(h))
        assert float(line["arms.spot.h.spread"]) == pytest.approx(statistics.stdev(h))
        policies = [x["validation"].get("trained") or x["validation"]["spot"] for x in seeds]
        scores.append(sum(x[key] for x in policies for key in ("zsl", "h")) / 4)
        ausuc = [run["arms"]["spot"]["ausuc"] for run in seeds]
        assert float(line["arms.spot.ausuc"]) == pytest.approx(statistics.mean(ausuc))
    assert [float(line["score"]) for line in lines] == pytest.approx(scores)
    assert scores == sorted(scores, reverse=True)


def test_report_has_effects_curves_and_latex_tables(initial_sweep):
    root, rows = initial_sweep[:2]
    page, (base, other) = ReportPage(root / "report.html"), sorted(rows, key=lambda r: r.point.name)
    zsl = [[x["arms"]["spot"]["zsl"] for x in row.ranked_results.values()] for row in (other, base)]
    low, high = stats.ttest_rel(*zsl).confidence_interval()
    cell = page.get_table("Test accuracy of spot minus")["0.3"]["ZSL-base"]
    assert cell.replace("−", "-").endswith(f"[{low:z.1f}, {high:z.1f}]")

    heights = dict(page.paths["H against selector.learning_rate"])["validation line"].split()[1::2]
    h_difference = other.mean["validation.ranked.h"] - base.mean["validation.ranked.h"]
    assert np.sign(float(heights[0]) - float(heights[1])) == np.sign(h_difference)

    lines = dict(page.paths["Reward"])
    for index, row in enumerate(rows):
        seeds = (read_histories(path) for path in (root / "points" / row.point.name).iterdir())
        reward = np.mean([histories["selector/ppo"]["reward"] for histories in seeds], axis=0)
        plotted = np.array(lines[f"class-{index} line"].split()[1::2], float)
        assert np.corrcoef(plotted, reward)[0, 1] < -0.999  # SVG's y points down.

    latex = (root / "report-tables.tex").read_text("utf-8")
    assert "Data: cub; recipe: default; generator: wgan" in latex
    for row in rows:
        for arm in ("spot", "all", "random"):
            h = f"{row.mean[f'arms.{arm.replace("spot", "ranked")}.h']:.1f} $"
            prefix = f"{row.point.changes['selector.learning_rate']} & {arm} &"
            assert any(line.startswith(prefix) and h in line for line in latex.splitlines())


def test_study_plots_each_factor_from_its_points_only(config, initial_sweep, tmp_path):
    changes = [{}, {"selector.name": "gru"}, {"selector.clip": 0.3}]
    rows = [
        initial_sweep[1][0]._replace(point=point, mean={"arms.ranked.h": h}, base_gains={})
        for point, h in zip(build_points(config, changes), (10, 20, 60), strict=True)
    ]
    write_sweep_report(tmp_path, rows)
    page = ReportPage(tmp_path / "report.html")
    assert "test: 10.0" in page.text and "test: 20.0" in page.text
    assert dict(page.paths["H against selector.clip"])["test point"] == "M0 100h.001M100 0h.001"


def test_only_best_point_has_models_without_keep_models(initial_sweep, data_directory, root):
    def list_points_with(name):
        return [path.parts[-3] for path in root.glob(f"points/*/seed-*/{name}")]

    assert (
        list_points_with("model")
        == list_points_with("candidates.npz")
        == [initial_sweep[1][0].point.name] * 2
    )
    assert len(list_points_with("history")) == 4
    table = (root / "sweep.csv").read_bytes()
    over_options = [f"--over={key}={','.join(map(str, values))}" for key, values in AXES.items()]
    command = [
        "sweep",
        *toy.make_arguments(data_directory, **FAST_SETTINGS),
        f"--workdir={root}",
        *over_options,
    ]
    with create_spy(stages, "run_loops") as loop_spy:
        assert cli.main([*command, "--keep-models"]) == 0
    assert len(list_points_with("model")) == 4 and not list_loop_names(loop_spy)
    assert (root / "sweep.csv").read_bytes() == table


def test_rank_follows_validation_scores_not_test_scores(config, initial_sweep, root):
    names = [row.point.name for row in initial_sweep[1]]
    for index, name in enumerate(names):
        for path in (root / "points" / name).glob("*/results.json"):
            results = json.loads(path.read_text())
            arm = "trained" if "trained" in results["arms"] else "spot"
            results["validation"][arm] |= {"zsl": index, "h": index}
            results["arms"][arm] |= {"zsl": 9 - index, "h": 9 - index}
            path.write_text(json.dumps(results))
    assert [row.point.name for row in sweep(config, grid(AXES), root)] == names[::-1]


def test_selector_sweep_ranks_the_policy_and_not_its_fallback(config, initial_sweep, root):
    names = [row.point.name for row in initial_sweep[1]]
    for path in (root / "points" / names[0]).glob("*/results.json"):
        results = json.loads(path.read_text())
        results["selector"] = {"used": "rule"}
        for part in ("validation", "arms"):
            results[part]["trained"] = results[part]["spot"] | {"zsl": 1.0, "h": 3.0}
            results[part]["spot"] |= {"zsl": 100.0, "h": 100.0}
        path.write_text(json.dumps(results))
    rows = sweep(config, grid(AXES), root)
    assert [row.point.name for row in rows] == names[::-1]
    assert (rows[1].score, rows[1].mean["arms.spot.h"], rows[1].mean["arms.ranked.h"]) == (
        2,
        100,
        3,
    )
    assert "The scores are the selector's own" in format_ranking(rows)
    assert max(map(len, format_ranking(rows).partition("Data: ")[0].splitlines())) <= 120


def test_callback_receives_each_step_and_score_and_its_error_stops_the_sweep(config, root, caplog):
    events = []
    with caplog.at_level(logging.INFO, "spot_jax"), enable_log_propagation():
        (row,) = sweep(config, [{"selector.clip": 0.3}], root, callback=events.append)
    workdir = root / "points" / row.point.name / "seed-0"
    assert {(x.workdir, x.config.selector.clip) for x in events} == {(str(workdir), 0.3)}
    rewards = {x.step: x.metrics["reward"] for x in events if x.stage == "selector/ppo"}
    history = read_histories(workdir)["selector/ppo"]
    assert rewards == pytest.approx(dict(zip(history["step"], history["reward"], strict=True)))
    scores = {x.stage: x.metrics for x in events if not x.step}
    assert scores["test/all"]["h"] == row.results[0]["arms"]["all"]["h"]
    assert scores["validation/spot"] == row.results[0]["validation"]["spot"]
    assert "[selector.clip=0.3, seed 0] classifier: fitting the arms trained" in caplog.messages

    def fail(event):
        raise KeyError(event.stage)

    with pytest.raises(KeyError, match="selector/ppo"):
        sweep(config, grid({"selector.clip": [0.2, 0.25]}), root, callback=fail)
    assert not list(root.rglob("failure.json"))


@pytest.mark.slow
def test_adaptive_search_resumes_and_extends_without_repeating_a_run(config, root):
    axes = {"selector.learning_rate": Interval(1e-3, 0.3, log=True), "seed": [0, 1]}
    rows = sweep(config, TpeSearch(axes, 4, batch_size=2), root, prune=True)
    assert len(rows) == 4 and all(len(row.results) == 2 for row in rows[:3])
    with create_spy(stages, "run_loops") as loop_spy:
        repeated = sweep(config, TpeSearch(axes, 4, batch_size=3), root, prune=True)
    assert not list_loop_names(loop_spy)
    assert [(x.point.name, x.score) for x in repeated] == [(x.point.name, x.score) for x in rows]
    extended = sweep(config, TpeSearch(axes, 5), root, prune=True)
    assert {row.point.name for row in rows} < {row.point.name for row in extended}


def test_adaptive_search_rejects_incompatible_parts_before_training(config, tmp_path):
    axes = {
        "selector.advantage": ["gradient", "value"],
        "classifier.name": ["softmax", "reference"],
    }
    with pytest.raises(SpotError, match="needs a reward and a classifier"):
        sweep(config, TpeSearch(axes, 4), tmp_path)
    assert not list(tmp_path.iterdir())


def test_inactive_settings_change_no_score(config, initial_sweep, root):
    changes = {
        **{"selector.smoothing": 0.9, "selector.max_kl": 0.5, "selector.herding": False},
        **{"classifier.steps": 3, "classifier.l2": 1.0, "classifier.ratio": 9.0},
        **{"classifier.epochs": 1, "classifier.rescale": True, "feedback.learning_rate": 0.5},
    }
    for key, value in changes.items():
        with pytest.raises(SpotError, match=f"{key} has no effect"):
            sweep(config, grid({key: [value], "seed": [0, 1]}), root)
    changed = sweep(config, [changes], root)[0].results[0]  # A single run only gets a warning.
    base = json.loads((root / "points/base/seed-0/results.json").read_text())
    assert (changed["arms"], changed["validation"]) == (base["arms"], base["validation"])


def test_seeds_share_one_choice_of_space(config, tmp_path):
    changes = {"generator.name": "gaussian", "selector.name": "none"}
    with mock.patch.object(planning, "choose_space", wraps=planning.choose_space) as choose_space:
        (row,) = sweep(config, [changes | {"seed": seed} for seed in (0, 1)], tmp_path)
    assert len(row.results) == 2 and choose_space.call_count == 1


def test_sweep_exports_its_figures(initial_sweep, root, real_figures):
    write_sweep_report(root, initial_sweep[1])
    figures = {path.name: path.read_bytes() for path in root.glob("report-figures/[!.]*")}
    assert {"h-selector.learning_rate.pdf", "arms-zsl.pdf", "reward.pdf"} < figures.keys()
    assert all(x.startswith(b"%PDF") and b"/Type3" not in x for x in figures.values())


def test_interrupted_sweep_resumes_with_identical_results(config, initial_sweep, root):
    for row in initial_sweep[1]:
        shutil.rmtree(root / "points" / row.point.name / "seed-1")

    def write_and_stop(*arguments, write_outputs=outputs.write_outputs):
        write_outputs(*arguments)
        os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(outputs, "write_outputs", write_and_stop), pytest.raises(Interrupted):
        sweep(config, grid(AXES), root)
    with create_spy(stages, "run_loops") as loop_spy:
        rows = sweep(config, grid(AXES), root)
    assert list_loop_names(loop_spy) == ["selector/ppo"]
    assert [(row.mean, row.spread) for row in rows] == [
        (row.mean, row.spread) for row in initial_sweep[1]
    ]


def test_diverging_point_is_listed_and_other_points_finish(data_directory, root, capsys):
    command = ["sweep", *toy.make_arguments(data_directory, **FAST_SETTINGS), f"--workdir={root}"]
    assert cli.main([*command, "--over", "generator.learning_rate=1e30,0.002"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("The best point is generator.learning_rate=0.002, with")
    header, finished, failed = (x.split()[:3] for x in lines[lines.index("") + 1 :][:3])
    assert header == ["rank", "generator.learning_rate", "seeds"]
    assert (finished, failed) == (["1", "0.002", "1/1"], ["-", "1e+30", "0/1"])
    assert lines[-4].startswith("Failed: generator.learning_rate=1e+30, seed 0: The loss of stage")
    assert lines[-2] == f"Report: {root}/report.html"
    assert (Path(lines[-1].removeprefix("Model: ")) / "model.json").exists()
    assert cli.main([*command, "--over", "generator.learning_rate=1e30"]) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"selector.clip": -1}, "At selector.clip=-1: selector.clip must be above 0"),
        ({"data.features": "absent.mat"}, "absent.mat"),
    ],
)
def test_invalid_last_point_stops_sweep_before_training(change, message, config, tmp_path):
    with pytest.raises(SpotError, match=message):
        sweep(config, [{}, change], tmp_path)
    assert not (tmp_path / "points").exists()


def test_workdir_of_another_config_or_run_is_rejected(config, data_directory, root):
    table = (root / "sweep.csv").read_bytes()
    with pytest.raises(SpotError, match="steps: 4 there, 5 here"):
        sweep(
            toy.make_config(data__dir=data_directory, **FAST_SETTINGS, selector__steps=5),
            [{}],
            root,
        )
    with pytest.raises(SpotError, match="belongs to another run"):
        sweep(config, [{}], root / "points/base/seed-0")
    assert (root / "sweep.csv").read_bytes() == table


@pytest.mark.slow
def test_point_over_several_splits_matches_standalone_run(data_directory, tmp_path):
    for number in (1, 2):
        content = toy.make_variables()
        toy.write_benchmark(
            tmp_path / f"split_{number}", content | {"att": np.roll(content["att"], number, 0)}
        )
    splits = tmp_path / "split_*/att_splits.mat"
    config = toy.make_config(
        data__dir=data_directory, data__splits=splits, **FAST_SETTINGS, selector__steps=0
    )
    (row,) = sweep(config, [{}], tmp_path / "sweep")
    standalone = train_and_evaluate(config, tmp_path / "own")
    stored = json.loads((tmp_path / "sweep/points/base/seed-0/results.json").read_text())
    assert stored == row.results[0]
    for key in ("arms", "validation", "spread", "differences", "config"):
        assert stored[key] == standalone[key]
