import json
import random
import re
import shutil
import statistics
from unittest import mock

import numpy as np
import pytest
import toy
from scipy import stats
from toy_generators import NEAREST_CLASS_SOURCE

from spot_jax import cli
from spot_jax.core.stages import Scope
from spot_jax.engine import driver
from spot_jax.studies import runs as study_runs
from spot_jax.studies.published import TABLES

FAST_SETTINGS = {"classifier.name": "discriminant", "episodes.reward": 1, "selector.steps": 0}
CONFIG_OPTIONS = [
    f"--config.{key}={value}"
    for key, value in (toy.make_settings() | FAST_SETTINGS).items()
    if key != "generator.name"
]


def run_reproduce(capsys, *arguments):
    assert cli.main(["reproduce", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def parse_row(text, data, generator, arm):
    """A printed row's cells by column title. Titles and cells are matched by their right edges."""
    section = re.search(rf"^{data}\n.*?(?=\n\n(?!generator))", text, re.MULTILINE | re.DOTALL)[0]
    row_cells = {}
    for line in section.splitlines():  # A wide table continues under a second header.
        fields = {field.end(): field[0] for field in re.finditer(r"\S+( \S+)*", line)}
        if line.startswith("generator"):
            titles = fields
        elif line.split()[:2] == [generator, arm]:
            row_cells |= {title: fields.get(end) for end, title in titles.items()}
    return row_cells


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmarks")
    features, _ = toy.write_benchmark(directory / "CUB")
    for number in (1, 2, 3):
        content = toy.make_variables()
        content["att"] = np.roll(content["att"], number, axis=0)
        toy.write_benchmark(directory / f"ucf101/split_{number}", content)
    shutil.copy(features, directory / "ucf101/i3d.mat")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPOT_DATA_DIR", str(directory))
        yield directory


@pytest.fixture(scope="module")
def root(data_directory, tmp_path_factory):
    """A workdir filled one seed at a time, as separate processes would."""
    root = tmp_path_factory.mktemp("paper")
    for seed in (0, 4):
        options = ["--generators=gaussian", f"--seeds={seed}", f"--workdir={root}"]
        assert cli.main(["reproduce", "1", *options, *CONFIG_OPTIONS]) == 0
    return root


@pytest.fixture
def json_only_root(root, tmp_path):
    for path in root.rglob("*.json"):
        (tmp_path / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to(root))
    return tmp_path


def test_zsl_and_gzsl_share_runs_and_missing_data_is_listed(root, capsys):
    options = ["--generators=gaussian", "--seeds=0,4", f"--workdir={root}", *CONFIG_OPTIONS]
    with mock.patch.object(driver, "train_runs") as train_runs:
        text = run_reproduce(capsys, 2, *options)
    train_runs.assert_not_called()
    assert parse_row(text, "cub", "gaussian", "spot")["runs"] == "2"
    assert text.count("Not run: Missing data files") == 3
    assert "here: 16-wide features of res101.mat" in text
    assert "4-wide class vectors; with att_splits.mat" in text
    assert "swap S and U" in text


def test_table_is_printed_from_json_files_only(json_only_root, capsys, monkeypatch):
    monkeypatch.delenv("SPOT_DATA_DIR")
    rng, runs = random.Random(0), []
    for path in json_only_root.rglob("results.json"):  # So that no two columns agree by chance.
        results = json.loads(path.read_text())
        for arm in results["arms"].values():
            arm.update({key: rng.uniform(0, 100) for key in arm})
        del results["differences"]
        path.write_text(json.dumps(results))
        runs.append(results["arms"])
    text = run_reproduce(capsys, 2, "--no-train", f"--workdir={json_only_root}")
    row = parse_row(text, "cub", "gaussian", "random")
    for title, key in {"S": "seen", "H": "h", "raw U": "unseen_uncalibrated"}.items():
        values = [run["random"][key] for run in runs]
        assert row[title] == f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
    gains = [run["spot"]["h"] - run["random"]["h"] for run in runs]
    test = stats.ttest_1samp(gains, 0)
    low, high = test.confidence_interval()
    assert row["spot-arm H"] == f"{statistics.mean(gains):+.1f} [{low:.1f}, {high:.1f}]"
    assert (row["p H"], row["H wins"]) == (f"{test.pvalue:.3f}", str(sum(x > 0 for x in gains)))
    assert parse_row(text, "cub", "wgan", "all")["paper H"] == "49.7"
    assert parse_row(text, "flo", "free", "spot")["paper S"] == "67.8"
    assert "selector.steps=0" in next(x for x in text.splitlines() if x.startswith("Changed:"))


def test_runs_with_different_settings_are_not_averaged(json_only_root, capsys):
    path = next(json_only_root.rglob("results.json"))
    path.write_text(path.read_text().replace('"clip": 0.15', '"clip": 0.5'))
    assert cli.main(["reproduce", "1", "--no-train", f"--workdir={json_only_root}"]) == 1
    assert "selector.clip=0.5" in capsys.readouterr().err


def test_separately_run_splits_are_printed_together(data_directory, tmp_path, capsys):
    options = ["--generators=gaussian", "--data=ucf101", f"--workdir={tmp_path}"]
    for split in (3, 1):
        run_reproduce(
            capsys, 3, *options, f"--splits={split}", *CONFIG_OPTIONS, "--config.data.groups=none"
        )
    assert sorted(path.parent.name for path in tmp_path.rglob("results.json")) == [
        "split_1",
        "split_3",
    ]
    for split_options, run_count in (([], "2"), (["--splits=1-2"], "1")):
        text = run_reproduce(capsys, 4, *options, "--no-train", *split_options)
        assert parse_row(text, "ucf101", "gaussian", "all")["runs"] == run_count


PLUGIN_SOURCE = f"""{NEAREST_CLASS_SOURCE}
from spot_jax.selection.base import Selector

class Last(Selector):
    def priority(self, params, key, pooled):
        return np.broadcast_to(np.arange(pooled.pool.shape[1]), pooled.pool.shape)
"""


def test_plugins_get_rows_next_to_built_in_generators(
    json_only_root, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Own.py").write_text(PLUGIN_SOURCE)
    options = [1, "--data=cub", f"--workdir={json_only_root}"]
    plugin_options = [
        "--generators=./Own.py:Nearest",
        "--config.selector.name=Own.py:Last",
        "--seeds=0",
    ]
    name = "./Own.py:Nearest,selector.name=Own.py:Last"
    row = parse_row(
        run_reproduce(capsys, *options, *CONFIG_OPTIONS, *plugin_options), "cub", name, "spot"
    )
    (path,) = json_only_root.glob("default/standard/cub/Own.py_Nearest*/seed-0/results.json")
    assert row["ZSL"] == f"{json.loads(path.read_text())['arms']['spot']['zsl']:.1f}"
    kept = np.load(path.parent / "candidates.npz")["kept"].reshape(toy.NUM_UNSEEN, -1)
    assert kept[:, -1].all() and not kept[:, 0].any()

    (tmp_path / "Own.py").unlink()  # Printing must not import the plug-ins.
    text = run_reproduce(capsys, *options, "--no-train")
    assert parse_row(text, "cub", name, "spot")["ZSL"] == row["ZSL"]
    assert parse_row(text, "cub", "gaussian", "spot")["runs"] == "2"


@pytest.mark.slow
def test_ablation_has_one_row_per_single_change(root, tmp_path, capsys):
    results = json.loads(next(root.rglob("results.json")).read_text())

    jobs = []

    def write_results(requested_jobs, *_, **__):
        jobs.extend(requested_jobs)
        outcomes = [results | {"config": job.settings.to_dict()} for job in requested_jobs]
        for job, outcome in zip(requested_jobs, outcomes, strict=True):
            job.workdir.mkdir(parents=True)
            (job.workdir / "results.json").write_text(json.dumps(outcome))
        return outcomes

    with mock.patch.object(study_runs, "run_jobs", write_results):
        text = run_reproduce(capsys, "ablation", f"--workdir={tmp_path}")
    assert {job.settings.generator.name for job in jobs} == {"wgan"}
    generator_directories = {job.get_stage_directory(Scope.GENERATOR) for job in jobs}
    assert len(generator_directories) == 2 * 3  # With feedback and without.
    rows = re.findall(r"^\d+ +(\S+) +3/3", text, re.MULTILINE)
    assert len(jobs) == 3 * len(rows) == 3 * 17
    assert {"base", "selector.name=lstm", "selector.algorithm=trpo", "selector.steps=0"} < {*rows}
    assert run_reproduce(capsys, "ablation", "--no-train", f"--workdir={tmp_path}") == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1", "--data=ucf101"], "Unknown data set of this table 'ucf101'"),
        (["1", "--generators=wgn"], "Did you mean wgan?"),
        (["1", "--config.seed=1"], "--seeds"),
        (["1", "--config.data.dir=here"], "locate one data set, but 4 are selected"),
        (["5", "--recipe=paper", "--config.selector.clip=0"], "selector.clip must be above 0"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, tmp_path, capsys):
    assert cli.main(["reproduce", *arguments, f"--workdir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("table", "gain"), [("1", 4.1), ("4", 4.2)])
def test_largest_published_gain_matches_paper_text(table, gain):
    table = TABLES[table]
    gains = [
        with_spot[0][0] - table.get_figures(data, name, False)[0][0]
        for data in table.data
        for name in table.figures
        if (with_spot := table.get_figures(data, name, True))
    ]
    assert max(gains) == pytest.approx(gain)


def test_published_h_matches_harmonic_mean_of_u_and_s():
    table = TABLES["2"]
    triples = [
        [figure for figure, _ in figures]
        for data in table.data
        for name in table.figures
        for with_spot in (False, True)
        if (figures := table.get_figures(data, name, with_spot))
    ]
    assert len(triples) == 50
    for *pair, h in triples:
        assert h == pytest.approx(statistics.harmonic_mean(pair), abs=0.15)
