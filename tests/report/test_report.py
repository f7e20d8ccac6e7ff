import copy
import csv
import json
import re
import statistics
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import toy
from pages import ReportPage
from single_task import compare_scores
from sklearn.metrics import confusion_matrix

from spot_jax import cli
from spot_jax.classifiers import training
from spot_jax.config import resolve
from spot_jax.core.metrics import Outcomes, Predictions
from spot_jax.core.stages import Stages
from spot_jax.core.types import Rows
from spot_jax.data.sources import load_splits
from spot_jax.engine import driver
from spot_jax.job import train_and_evaluate
from spot_jax.report import diagnosis
from spot_jax.report import results as evaluation
from spot_jax.report.charts import Axis, ImageGrid, Intervals
from spot_jax.report.comparison import group_runs
from spot_jax.report.files import write_comparison
from spot_jax.report.markup import Number, Table
from spot_jax.report.page import Page, Section
from spot_jax.report.predictions import ArmPredictions, compute_row_error
from spot_jax.report.run import write_run_report, write_summary_report
from spot_jax.report.splits import aggregate_splits

ARMS = ["spot", "rule", "all", "random", "herding"]
UNSAFE_NAME = '=<script>"{{ 7*7 }}"</script> & 50%_|é'


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, content = tmp_path_factory.mktemp("report"), toy.make_variables()
    content["allclasses_names"] = np.array([f"{UNSAFE_NAME} {n}" for n in range(25)], object)
    toy.write_benchmark(directory, content)
    config = toy.make_config(
        data__dir=directory,
        keep_training_rows=True,
        generator__steps=20,
        selector__steps=2,
        selector__fallback=False,
        episodes__reward=1,
        classifier__name="discriminant",
    )
    trained_runs, train_runs = [], driver.train_runs
    with mock.patch.object(
        driver, "train_runs", lambda runs: trained_runs.extend(train_runs(runs)) or trained_runs
    ):
        results = train_and_evaluate(config, directory / "run")
    dataset = load_splits(resolve(config).data, False).named_splits[0].build_dataset()
    page = ReportPage(directory / "run/report.html")
    return SimpleNamespace(
        workdir=directory / "run",
        results=results,
        trained=trained_runs[0],
        dataset=dataset,
        page=page,
    )


def evaluate_run(trained, dataset):
    """Evaluates with new stages, because the run's stages have cached its test rows."""
    trained = trained._replace(run=replace(trained.run, stages=Stages(0)))
    return evaluation.evaluate_runs([trained], [dataset])[0]


def override_results(results, seed=0, h=50.0, validation=50.0, **selector):
    """A copy of `results` in which `spot` has H = `h`, and the other arms H = 40 + `seed`."""
    results = copy.deepcopy(results)
    results["config"]["seed"] = seed
    results["config"]["selector"] |= selector
    results["differences"] = {}
    for name in ARMS:
        results["arms"][name]["h"] = h if name == "spot" else 40.0 + seed
    results["validation"]["spot"] = {"zsl": validation, "h": validation}
    return results


def test_page_shows_scores_and_curves(run):
    test = run.page.get_table("Test accuracy")
    validation = run.page.get_table("Validation accuracy")
    for name in ARMS:
        for key, title in (("zsl", "ZSL"), ("unseen", "U"), ("seen", "S"), ("h", "H")):
            assert test[name][title].startswith(f"{run.results['arms'][name][key]:.1f} ± ")
        assert validation[name]["H"] == f"{run.results['validation'][name]['h']:.1f}"
    for plot in ("Reward", "Policy loss", "Validation H", "Accuracy of each unseen class"):
        assert run.page.paths[plot]
    assert run.page.paths["Adversarial loss (adversarial)"]
    line = dict(run.page.paths["Validation H"])["rule line"]
    assert len(line.split()) == 2 * len(run.results["count_search"])
    paths = [path for plot_paths in run.page.paths.values() for _, path in plot_paths]
    assert not any(re.search("nan|inf", path) for path in paths)


def test_feature_map_has_one_mark_per_row(run):
    mark_counts = {kind: path.count("M") for kind, path in run.page.paths["A map of features"]}
    kept_counts = run.trained.arms["spot"].keep.sum(axis=1)
    assert mark_counts["class-0 cross"] == kept_counts[0]
    for class_index in range(3):
        real, *pool = (
            mark_counts[f"class-{class_index} {mark}"] for mark in ("point", "cross", "speck")
        )
        assert (real, sum(pool)) == (toy.ROWS_PER_CLASS, 16) and pool[0] in kept_counts


def test_page_escapes_names_and_is_self_contained(run):
    assert not {tag for tag, _ in run.page.tags} & {"script", "link", "img", "iframe"}
    links = [a[key] for _, a in run.page.tags for key in ("href", "src") if key in a]
    assert links and all(link.startswith("#") for link in links)
    assert set(run.page.get_table("Every class")) == set(run.dataset.class_names)
    assert "<script>" not in (run.workdir / "report-tables.md").read_text("utf-8")


def test_class_accuracies_and_confusions_match_confusion_matrix(run, monkeypatch):
    encoding, arm, y = run.trained.encoding, run.trained.arms["spot"], run.dataset.test.y
    task, x = run.trained.run.real.task, encoding.embed(encoding.space.rows(run.dataset.test)).x
    scores = np.asarray(encoding.classifier.scores(arm.params, task, x)[0])
    predicted = (scores - arm.calibration.offset * (np.arange(25) < toy.NUM_SEEN)[None]).argmax(
        axis=1
    )
    matrix, rows = confusion_matrix(y, predicted), read_csv(run.workdir / "per_class.csv")
    accuracy = [float(row["spot"]) for row in rows]
    np.testing.assert_allclose(accuracy, 100 * matrix.diagonal() / matrix.sum(axis=1))
    assert np.mean(accuracy[toy.NUM_SEEN :]) == pytest.approx(run.results["arms"]["spot"]["unseen"])
    zsl = [float(row["spot_zsl"]) for row in rows if row["spot_zsl"]]
    assert np.mean(zsl) == pytest.approx(run.results["arms"]["spot"]["zsl"])

    np.fill_diagonal(matrix, 0)
    (confusions,) = (
        rows[1:] for caption, rows in run.page.tables.items() if "confusions" in caption
    )
    assert [int(row[2]) for row in confusions] == sorted(matrix.ravel())[::-1][: len(confusions)]
    for *pair, count, _ in confusions:
        true_class, predicted_class = (
            run.dataset.class_names.index(name.rpartition(" (")[0]) for name in pair
        )
        assert matrix[true_class, predicted_class] == int(count)

    monkeypatch.setattr(training, "_MAX_BLOCK_SCORES", 150 * 25)
    with mock.patch.object(Predictions, "from_scores", wraps=Predictions.from_scores) as predict:
        blockwise = evaluate_run(run.trained, run.dataset).predictions["spot"]
    real_task_calls = (x for x in predict.call_args_list if x.args[0].shape[1] == 25)
    assert {len(call.args[0]) for call in real_task_calls} == {150, 50}
    np.testing.assert_array_equal(blockwise.predicted, predicted)


def test_candidates_are_exported_with_scores_and_kept_flags(run):
    rows, arrays = read_csv(run.workdir / "candidates.csv"), np.load(run.workdir / "candidates.npz")
    pool = run.trained.arms["spot"].pool
    assert len(rows) == len(arrays["features"]) == toy.NUM_UNSEEN * 16
    for row, label, features in zip(rows, arrays["label"], arrays["features"], strict=True):
        assert row["label"] == f"'{label}"  # Escaped against spreadsheet formula evaluation.
        index = run.dataset.class_names.index(label) - toy.NUM_SEEN, int(row["candidate"])
        assert float(row["score"]) == pytest.approx(
            run.trained.arms["spot"].trial.selection.priority[index]
        )
        assert (row["kept"] == "true") == run.trained.arms["spot"].keep[index]
        np.testing.assert_allclose(features, np.asarray(pool.x)[index], atol=1e-3)


def test_exported_tokens_reproduce_scores_and_real_rows_are_embedded(run):
    arrays, choice = np.load(run.workdir / "candidates.npz"), run.trained.choices["spot"]
    is_shortlisted = ~np.isnan(arrays["tokens"]).any(axis=1)
    shortlist_size = round(1.5 * int(choice.params["count"]))
    tokens = np.float32(arrays["tokens"][is_shortlisted]).reshape(
        toy.NUM_UNSEEN, shortlist_size, -1
    )
    log_odds, _ = choice.selector.trainer.policy.apply({"params": choice.params["policy"]}, tokens)
    np.testing.assert_allclose(log_odds.ravel(), arrays["score"][is_shortlisted], atol=0.02)
    assert not arrays["kept"][~is_shortlisted].any()

    for class_index, rows in ((0, run.dataset.task.rows), (toy.NUM_SEEN, run.dataset.test)):
        real = arrays["real_features"][arrays["real_label"] == run.dataset.class_names[class_index]]
        encoding = run.trained.encoding
        encoded = encoding.embed(encoding.space.rows(rows)).x[rows.y == class_index]
        np.testing.assert_allclose(real, encoded, atol=1e-3)


@pytest.mark.parametrize("rows", ["none", "unseen", "seen"])
@pytest.mark.parametrize("validated", [True, False])
def test_page_shows_only_measured_scores(run, tmp_path, rows, validated):
    x, y = run.dataset.test.unpadded()
    row_mask = {"none": y < 0, "unseen": y >= toy.NUM_SEEN, "seen": y < toy.NUM_SEEN}[rows]
    measured = {"none": [], "unseen": ["zsl", "unseen"], "seen": ["seen"]}[rows]
    trained = run.trained
    if not validated:
        trained = trained._replace(
            run=replace(trained.run, scoring=[]),
            choices={name: replace(x, count_search={}) for name, x in trained.choices.items()},
        )
    dataset = replace(run.dataset, test=Rows.of(x[row_mask], y[row_mask]))
    evaluated = evaluate_run(trained, dataset)
    results = run.results | evaluated.scores | {"warnings": ["Mind <this>."]}
    spot = results["arms"]["spot"]
    assert [key for key in ("zsl", "unseen", "seen", "h") if spot[key] is not None] == measured
    write_run_report(tmp_path, results, evaluated)
    write_comparison(tmp_path / "both", {"part": results, "whole": run.results})

    page = ReportPage(tmp_path / "report.html")
    assert ("Test accuracy" in page.text) == bool(measured)
    assert ("Validation accuracy" in page.text) == validated
    assert ("H, validation" in page.text) == (validated and not measured)
    assert ("has no scores" in page.text) == (not validated and not measured)
    assert "AUSUC" not in page.text and "Warning: Mind <this>." in page.text
    assert any("point" in kind for kind, _ in page.paths["A map of features"])
    compared = ReportPage(tmp_path / "both/report.html").get_table("Accuracy of spot")
    assert compared["part"]["H"] == "–" != compared["whole"]["H"]


@pytest.mark.parametrize("seed", range(3))
def test_ausuc_equals_weighted_fraction_of_separable_pairs(seed):
    rng, y = np.random.default_rng(seed), np.repeat(np.arange(5), [3, 9, 5, 4, 8])
    scores = rng.integers(0, 4, (len(y), 5)) + 2.0 * np.eye(5)[y]  # Integers, to produce ties.
    outcomes = compare_scores(scores, scores[:, 3:], y)
    weights = outcomes.group_correct / np.bincount(y)[y]
    margins, seen = outcomes.seen_margin, y < 3
    ordered = (1 + np.sign(margins[seen, None] - margins[None, ~seen])) / 2
    expected_area = 100 * (weights[seen] / 3) @ ordered @ (weights[~seen] / 2)
    assert outcomes.compute_trade_off()[2] == pytest.approx(expected_area)


def test_standard_errors_match_std_over_resampled_test_rows():
    rng, y = np.random.default_rng(0), np.repeat(np.arange(6), [10, 20, 40, 15, 30, 60])

    def sample_scores():
        correct = rng.random(len(y)) < 0.7 - 0.06 * y
        outcomes = Outcomes(y, y >= 4, correct, correct, np.where(y >= 4, -1.0, 1.0))
        contributions = ArmPredictions(
            outcomes, np.where(correct, y, -1), 0.0
        ).compute_contributions()
        unseen, seen = map(float, outcomes.compute_generalised_accuracies(0.0))
        values = {"zsl": unseen, "h": statistics.harmonic_mean([unseen, seen])}
        return [(value, compute_row_error(contributions[key], y)) for key, value in values.items()]

    values, errors = np.array([sample_scores() for _ in range(400)]).T
    np.testing.assert_allclose(errors.mean(axis=1), values.std(axis=1), rtol=0.12)


def test_page_size_is_bounded_for_many_classes_and_rows(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(100_000) % 2000
    correct = rng.random(len(y)) < y / 2000
    outcomes = Outcomes(y, y >= 1500, correct, correct, rng.standard_normal(len(y)))
    predicted = np.where(correct, y, rng.integers(0, 2000, len(y)))
    predictions = dict.fromkeys(ARMS, ArmPredictions(outcomes, predicted, 0.0))
    names = [f"class {n}" for n in range(2000)]
    dataset = SimpleNamespace(class_names=names, task=SimpleNamespace(num_seen=1500))
    sections = [
        diagnosis.build_trade_off_section(predictions),
        diagnosis.build_class_section(predictions, dataset),
    ]
    Page("large", "", sections).write(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 120_000
    assert len(ReportPage(tmp_path / "report.html").get_table("The first 300 classes")) == 300


def test_summary_report_shows_std_over_splits_and_each_split(run, tmp_path):
    splits = {
        f"split_{n}": override_results(run.results, n, h) for n, h in enumerate([38.0, 45.0, 52.0])
    }
    write_summary_report(
        tmp_path, aggregate_splits(splits, run.results["config"], ["A <b>note</b>."])
    )
    page = ReportPage(tmp_path / "report.html")
    assert page.get_table("Test accuracy in")["spot"]["H"] == "45.0 ± 7.0"
    gain = page.get_table("Paired differences")["random"]
    assert (gain["spot-arm H"], gain["H wins"]) == ("+4.0 [−10.9, 18.9]", "2")  # t = 4.303
    assert page.get_table("Test accuracy of spot in each")["split_2"]["H"] == "52.0"
    assert "A <b>note</b>." in page.text


def test_comparison_averages_seeds_and_ranks_by_validation(run, tmp_path):
    runs = {
        f"clip={clip}, seed {seed}": override_results(
            run.results, seed, h + 3 * seed, validation, clip=clip
        )
        for clip, h, validation in ((0.1, 60, 30), (0.2, 45, 70))
        for seed in range(3)
    }
    write_comparison(tmp_path, runs)
    page = ReportPage(tmp_path / "report.html")
    rows = page.get_table("Accuracy of spot")
    assert [(name, row["over"], row["H"]) for name, row in rows.items()] == [
        ("clip=0.2", "3 seeds", "48.0 ± 3.0"),
        ("clip=0.1", "3 seeds", "63.0 ± 3.0"),
    ]
    assert page.get_table("Paired differences")["clip=0.2"]["spot-arm H"] == "+7.0 [2.0, 12.0]"
    assert page.get_table("Each row's runs")["clip=0.1"]["settings"] == "selector.clip=0.1"


def test_comparison_separates_different_data_and_duplicate_seeds(run, tmp_path):
    runs = {
        name: override_results(run.results, seed)
        for name, seed in zip("abcde", [0, 1, 1, 2, 3], strict=True)
    }
    runs["b"]["config"]["data"]["dir"] = "/elsewhere"
    runs["d"]["data"]["files"][0]["sha256"] = "other"
    runs["e"]["config"]["data"]["class_vectors"] = "original_att"
    labels = [[group.labels for group in groups.values()] for groups in group_runs(runs)]
    assert labels == [[["a", "b"], ["c"]], [["d"]], [["e"]]]
    write_comparison(tmp_path, runs)
    tables = ReportPage(tmp_path / "report.html").tables
    captions = {rows[1][0]: text for text, rows in tables.items() if text.startswith("Accuracy of")}
    assert ["res101.mat (other)" in text for text in captions.values()] == [False, True, False]
    assert "class_vectors=original_att" in captions["e"]


def test_markdown_and_latex_escape_special_characters():
    table = Table("50%", ["a_b", "H"], [["[x](y)|<b>\n\\$&#^~{}--", Number(-1.25, 0.5, "+.2f")]])
    assert table.to_markdown().splitlines() == [
        "50%",
        "",
        r"| a\_b                           |           H |",
        r"|:-------------------------------|------------:|",
        r"| \[x\](y)\|\<b\> \\\$\&#^\~{}-- | −1.25 ± 0.5 |",
    ]
    lines = table.to_latex().splitlines()
    assert lines[2:4] == [r"\caption{50\%}", r"\begin{tabular}{lr}"]
    assert lines[7] == (
        r"{[}x{]}(y)\textbar{}\textless{}b\textgreater{} \textbackslash{}\$\&\#\textasciicircum{}"
        r"\textasciitilde{}\{\}-{}- & $-$1.25 $\pm$ 0.5 \\"
    )


def test_long_latex_table_continues_in_floats_that_fit_a_page():
    floats = Table("Long", ["n"], [[str(n)] for n in range(70)]).to_latex().split("\n\n")
    rows = [re.findall(r"^(\d+) ", text, re.MULTILINE) for text in floats]
    assert list(map(len, rows)) == [30, 30, 10] and rows[2][-1] == "69"


def test_wide_console_table_continues_below_with_its_key_column():
    header = ["rank", *(f"column {n}" for n in range(12))]
    rows = [[str(rank), *(f"{rank}-{n}-{'x' * 15}" for n in range(12))] for rank in (1, 2)]
    parts = [x.splitlines() for x in Table("", header, rows).to_text().split("\n\n")]
    assert len(parts) == 3 and max(len(line) for part in parts for line in part) <= 120
    for index, (rank, *cells) in enumerate(rows, 1):
        assert {part[index].split()[0] for part in parts} == {rank}
        assert [cell for part in parts for cell in part[index].split()[1:]] == cells


def test_run_exports_figures_and_ausuc(run, tmp_path, real_figures):
    evaluated = evaluate_run(run.trained, run.dataset)
    write_run_report(tmp_path, run.results, evaluated)
    for name in ("seen-unseen", "gain-zsl", "gain-h"):
        assert (tmp_path / f"report-figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    area = evaluated.predictions["all"].outcomes.compute_trade_off()[2]
    assert run.results["arms"]["all"]["ausuc"] == area
    assert 0 < run.results["baselines"]["ridge"]["ausuc"] <= 100


def test_figure_labels_are_not_parsed_as_markup(tmp_path, real_figures):
    rows = {label: {"_arm": Number(1.0, 0.5)} for label in (r"$\undefined{$", "鳥", "\udcff")}
    charts = [Intervals("$_$", rows, file_name="chart")] * 2
    Page("", "", [Section("", "", charts)]).write(tmp_path)
    names = sorted(path.name for path in tmp_path.glob("report-figures/[!.]*"))
    assert names == ["chart-2.pdf", "chart.pdf"]


def test_new_page_removes_stale_figures_but_not_the_users_files(tmp_path):
    def write_page(*names):
        charts = [Intervals("", {"a": {"b": Number(1.0, 0.5)}}, file_name=x) for x in names]
        Page("", "", [Section("", "", charts)]).write(tmp_path)

    write_page("stale", "kept")
    (tmp_path / "report-figures/mine.pdf").touch()
    write_page("kept", "new")
    assert {x.stem for x in tmp_path.glob("report-figures/[!.]*")} == {"kept", "new", "mine"}


def test_image_grid_draws_pixels_at_their_opacity(tmp_path):
    images = np.array([[1.0, 0.0, 0.0, 0.5]])
    grid = ImageGrid({"a class": {"Kept": images, "Dropped": images[:0]}}, image_size=2)
    Page("images", "", [Section("Images", "", [grid])]).write(tmp_path)
    page = ReportPage(tmp_path / "report.html")
    assert [path for _, path in page.paths["Kept"]] == ["", "M1 1h1", "", "M0 0h1"]
    assert not any(path for _, path in page.paths["Dropped"])
    assert list(page.get_table("")) == ["a class"]


def test_axis_covers_values_with_two_to_six_distinct_ticks():
    rng = np.random.default_rng(0)
    for _ in range(300):
        centre, scale = rng.choice([-1, 0, 1], 2) * 10 ** rng.uniform(-8, 6, 2)
        values = centre + scale * rng.standard_normal(3)
        axis = Axis.from_values(values)
        assert 0 <= axis.to_percent(values).min() <= axis.to_percent(values).max() <= 100
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 6


def write_results(directory, results):
    directory.mkdir(parents=True)
    (directory / "results.json").write_text(json.dumps(results))


def test_report_command_finds_all_run_layouts_and_requires_overwrite_flag(
    run, tmp_path, monkeypatch
):
    first_release = override_results(run.results, h=12.0, clip=0.3)
    for key in ("notes", "generator", "warnings", "errors", "chance", "selector", "protocol"):
        del first_release[key]
    del first_release["data"]["training_groups"], first_release["config"]["feedback"]
    write_results(tmp_path / "old", first_release)
    for seed in (0, 1):
        write_results(tmp_path / f"sweep/point/seed={seed}", override_results(run.results, seed))
    splits = {name: override_results(run.results, h=h) for name, h in (("a", 20.0), ("b", 30.0))}
    write_results(tmp_path / "splits", aggregate_splits(splits, run.results["config"], []))
    write_results(tmp_path / "splits/a", splits["a"])
    monkeypatch.chdir(tmp_path)

    assert cli.main(["report", "old/results.json", "sweep", "splits", "sweep/point/"]) == 0
    page = ReportPage(tmp_path / "report.html")
    rows = page.get_table("Accuracy of spot")
    assert {name: (row["over"], row["H"]) for name, row in rows.items()} == {
        "old": ("1 seed", "12.0"),
        "sweep/point": ("2 seeds", "50.0 ± 0.0"),
        "splits": ("2 splits", "25.0 ± 7.1"),
    }
    before = (tmp_path / "report.html").read_bytes()
    assert cli.main(["report", "old"]) == 1
    assert (tmp_path / "report.html").read_bytes() == before
    assert cli.main(["report", "old", "--overwrite"]) == 0
    assert re.search(r"\| old +\|", (tmp_path / "report-tables.md").read_text("utf-8"))
    assert "splits &" not in (tmp_path / "report-tables.tex").read_text("utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no run there has finished"),
        ("{", "is damaged"),
        ('{"accuracy": 1}', "'config' is missing or wrong"),
        ('{"format": 2}', "has format 2"),
        ('{"arms": {"spot": {"h": "high"}}}', "'arms.spot.h' is missing or wrong"),
    ],
)
def test_report_command_rejects_invalid_results(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert cli.main(["report", str(tmp_path), f"--out={tmp_path}/out.html"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.html").exists()
