import json
import shutil
import signal

import clips
import numpy as np
import pytest
import toy
from scipy import stats

from spot_jax import job
from spot_jax.config import override
from spot_jax.data.benchmarks import xlsa
from spot_jax.data.tables import matfile
from spot_jax.engine import driver
from spot_jax.errors import Interrupted, SpotError
from spot_jax.report.splits import aggregate_splits
from spot_jax.report.statistics import compute_mean_and_std
from spot_jax.report.table import format_summary

FAST_SETTINGS = {
    "generator.name": "gaussian",
    "classifier.name": "discriminant",
    "episodes.reward": 1,
}


def train_splits(directory, workdir, **data):
    config = clips.make_config(directory, **{"splits": "random", "num_splits": 2} | data)
    for key, value in toy.make_settings(**FAST_SETTINGS).items():
        override(config, key, str(value))
    return job.train_and_evaluate(config, workdir)


def drop_seconds(results):
    return {key: value for key, value in results.items() if key != "seconds"}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    clips.write_benchmark(directory)
    clips.write_xu_files(directory)
    return directory, train_splits(directory, directory / "run")


def test_summary_contains_split_results_and_means(finished_run):
    directory, results = finished_run
    assert results == json.loads((directory / "run/results.json").read_text())
    splits = [json.loads((directory / f"run/split_{n}/results.json").read_text()) for n in (1, 2)]
    assert list(results["splits"].values()) == splits
    first, second = (split["arms"]["all"]["h"] for split in splits)
    assert first != second
    assert results["arms"]["all"]["h"] == pytest.approx((first + second) / 2)
    assert results["spread"]["arms"]["all"]["h"] == pytest.approx(abs(first - second) / 2**0.5)
    stored_split = json.loads((directory / "run/split_2/split.json").read_text())
    assert stored_split["unseen"] == splits[1]["data"]["unseen_classes"]


def test_single_split_run_matches_multi_split_run(finished_run, tmp_path):
    directory, results = finished_run
    split_results = train_splits(directory, tmp_path, splits="random:2")
    assert drop_seconds(split_results) == drop_seconds(results["splits"]["split_2"])


def test_run_resumes_after_signal_at_end_of_split(finished_run, tmp_path, monkeypatch):
    directory, results = finished_run
    shutil.copytree(directory / "run", tmp_path, dirs_exist_ok=True)
    for number in (1, 2):
        (tmp_path / f"split_{number}/results.json").unlink()
    evaluate, evaluated_batches = driver.evaluate_runs, []

    def evaluate_and_signal(*arguments):
        evaluated_batches.append(evaluations := evaluate(*arguments))
        signal.raise_signal(signal.SIGTERM)
        return evaluations

    monkeypatch.setattr(driver, "evaluate_runs", evaluate_and_signal)
    with pytest.raises(Interrupted):
        train_splits(directory, tmp_path)
    assert [path.parent.name for path in tmp_path.rglob("results.json")] == ["split_1"]
    assert train_splits(directory, tmp_path)["arms"] == results["arms"]
    assert len(evaluated_batches) == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"split_seed": 1}, "data.split: "),
        ({"splits": "random:1"}, "data.splits: several there, unset here"),
        ({"groups": "none"}, r"Label\.mat .* there, no such file here"),
    ],
)
def test_workdir_of_different_splits_is_rejected(finished_run, data, message):
    directory, _ = finished_run
    with pytest.raises(SpotError, match=message):
        train_splits(directory, directory / "run", **data)


def test_features_are_read_once_and_splits_validated_before_training(tmp_path, monkeypatch):
    clips.write_benchmark(tmp_path)
    clips.write_split(tmp_path / "split_3", [0, 1, 2])
    opened_paths = []

    def record_paths(function):
        return lambda path, *arguments: opened_paths.append(str(path)) or function(path, *arguments)

    monkeypatch.setattr(matfile, "read_mat", record_paths(matfile.read_mat))
    monkeypatch.setattr(xlsa, "describe_file", record_paths(xlsa.describe_file))
    with pytest.raises(SpotError, match=r"split_3/att_splits\.mat: Validation needs"):
        train_splits(tmp_path, tmp_path / "run", splits="split_*/att_splits.mat", num_splits=3)
    assert opened_paths.count(str(tmp_path / "i3d.mat")) == 2  # To parse it, and to hash it.
    assert not (tmp_path / "run").exists()


def test_only_numeric_keys_common_to_all_runs_are_averaged():
    runs = [{"a": {"x": x, "name": "n"}, f"unique {x}": 1} for x in (1, 2, 6)]
    assert compute_mean_and_std(runs) == ({"a": {"x": 3}}, {"a": {"x": pytest.approx(np.sqrt(7))}})
    assert compute_mean_and_std([{"x": 4}]) == ({"x": 4}, {"x": None})


def test_table_shows_std_paired_differences_standing_and_notes():
    def build_results(h, gain, notes):
        scores = {"zsl": 50, "unseen": 40, "seen": 60}
        arms = {
            "spot": scores | {"h": h + gain, "kept_per_class": 4},
            "all": scores | {"h": h, "kept_per_class": 9},
        }
        other_fields = {
            "validation": {},
            "generator_steps": 5,
            "seconds": {},
            "data": {"files": []},
        }
        return {
            "arms": arms,
            "generator": {"standing": "reconstructed"},
            "notes": notes,
            **other_fields,
        }

    splits = {
        "split_1": build_results(10, -1, ["Shared."]),
        "split_2": build_results(20, 2, ["Shared.", "Own."]),
        "split_3": build_results(30, 5, ["Shared."]),
    }
    config = {"name": "ucf101", "recipe": "default", "generator": {"name": "ffg"}, "seed": 0}
    combined = aggregate_splits(splits, config, ["Skipped."])
    assert combined["generator_steps"] == 15
    t_test = stats.ttest_rel([9, 22, 35], [10, 20, 30])
    low, high = t_test.confidence_interval()
    lines = [" ".join(line.split()) for line in format_summary(combined).splitlines() if line]
    assert lines[:4] + lines[-3:] == [
        "ucf101: default recipe, ffg generator (reconstructed), seed 0, "
        "mean ± standard deviation over 3 splits",
        "arm kept ZSL U S H spot-arm H p H H wins",
        "spot 4 50.0 ± 0.0 40.0 ± 0.0 60.0 ± 0.0 22.0 ± 13.0",
        "all 9 50.0 ± 0.0 40.0 ± 0.0 60.0 ± 0.0 20.0 ± 10.0 "
        f"+2.0 [{low:.1f}, {high:.1f}] {t_test.pvalue:.3f} 2",
        "Note: Skipped.",
        "Note: Shared.",
        "Note: split_2: Own.",
    ]
