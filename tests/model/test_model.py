"""A run's model: `spot predict`, `spot select` and the estimator, which share compiled programs."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import own
import pandas as pd
import pictures
import pytest
from own import ADDED_LATER, CLASSES, COLUMNS, ROWS, SEEN, TEST, UNSEEN
from scipy.sparse import csr_matrix
from scipy.special import softmax
from single_task import train_run
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from spot_jax import ZeroShotClassifier
from spot_jax.classifiers.gate import EntropyGate
from spot_jax.cli import main
from spot_jax.config import custom_config, resolve
from spot_jax.core.device_arrays import download
from spot_jax.data.sources import load_dataset
from spot_jax.data.table import read_table
from spot_jax.data.table_writer import write_table
from spot_jax.generators.gaussian import Gaussian
from spot_jax.method import generation, limits, recipes
from spot_jax.model.building import assemble_model
from spot_jax.model.files import load_model, save_model
from spot_jax.runtime import storage

X, Y, TEST_X = ROWS[COLUMNS], ROWS.label, TEST[COLUMNS]
FEW_SEEN = SEEN[:4]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = own.write_tables(tmp_path_factory.mktemp("own"))
    assert main(own.make_train_arguments(directory)) == 0
    return directory


@pytest.fixture
def run_command(data_directory, tmp_path):
    def run(*arguments, model=data_directory / "run/model", command="predict"):
        out = tmp_path / "out.csv"
        status = main([command, str(model), *map(str, arguments), f"--out={out}", "--overwrite"])
        return None if status else own.read_output_table(out)

    return run


def read_results(directory):
    return json.loads((directory / "run/results.json").read_text())


def assert_scores_match_run(directory, run_command):
    scores, model = read_results(directory)["arms"]["spot"], directory / "run/model"
    gzsl_labels = run_command(directory / "test.csv", model=model).label
    zsl_labels = run_command(directory / "test.csv", "--unseen-only", model=model).label
    assert own.compute_mean_class_accuracy(gzsl_labels, TEST.label, SEEN) == pytest.approx(
        scores["seen"]
    )
    assert own.compute_mean_class_accuracy(gzsl_labels, TEST.label, UNSEEN) == pytest.approx(
        scores["unseen"]
    )
    assert own.compute_mean_class_accuracy(zsl_labels, TEST.label, UNSEEN) == pytest.approx(
        scores["zsl"]
    )
    assert set(zsl_labels) <= set(UNSEEN)


def test_model_reproduces_run_scores(data_directory, run_command):
    assert_scores_match_run(data_directory, run_command)
    assert read_results(data_directory)["arms"]["spot"]["zsl"] > 60  # Chance is 20.


def test_new_process_reproduces_predictions_from_card_and_weights(data_directory, tmp_path):
    shutil.copytree(
        data_directory / "run/model", tmp_path / "m", ignore=shutil.ignore_patterns("training*")
    )
    script = (
        "import sys; from spot_jax.cli import main; assert 'jax' not in sys.modules;"
        "assert main(sys.argv[1:]) == 0; "
        "slow = {'matplotlib', 'sklearn', 'optax', 'scipy.optimize', 'spot_jax.generators'};"
        "assert not slow & set(sys.modules)"
    )
    arguments = [
        "predict",
        tmp_path / "m",
        data_directory / "test.csv",
        "--out",
        tmp_path / "p.csv",
    ]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    text = (tmp_path / "p.csv").read_text()
    assert text == (data_directory / "run/test_predictions.csv").read_text()
    assert '"\'=SUM(A1)"' in text and '"=SUM' not in text


def test_top_classes_are_sorted_and_probabilities_sum_to_one(data_directory, run_command):
    table = run_command(data_directory / "test.csv", "--top=99")
    probabilities = table.filter(like="probability").to_numpy()
    assert probabilities.shape == (len(TEST), len(CLASSES)) and (np.diff(probabilities) <= 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    assert table.id.tolist() == TEST.id.tolist()
    assert table.given_label.tolist() == TEST.label.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_prediction_is_independent_of_other_rows_and_file_layout(
    data_directory, run_command, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("spot_jax.data.tables.arrays.BATCH_VALUES", 16 * 7**seed)
    rng = np.random.default_rng(seed)
    rows = TEST.sample(rng.integers(1, 900), replace=True, random_state=seed)
    rows_with_text = rows.assign(description="a note")[
        rng.permutation([*COLUMNS, "id", "description"])
    ]
    rows_with_text.to_parquet(tmp_path / "a.parquet", index=False)
    np.save(tmp_path / "b.npy", rows[COLUMNS].to_numpy())
    expected = own.read_output_table(data_directory / "run/test_predictions.csv").loc[rows.index]
    for name in ("a.parquet", "b.npy"):
        actual = run_command(tmp_path / name)
        assert actual.label.tolist() == expected.label.tolist()
        np.testing.assert_allclose(actual.probability, expected.probability, rtol=1e-4)


def test_labelled_and_unlabelled_files_are_concatenated(data_directory, run_command, tmp_path):
    TEST_X[:3].to_csv(tmp_path / "bare.csv", index=False)
    for files in (
        [data_directory / "test.csv", tmp_path / "bare.csv"],
        [tmp_path / "bare.csv", data_directory / "test.csv"],
    ):
        table = run_command(*files)
        assert len(table) == len(TEST) + 3 and table.id.is_unique


def test_invalid_input_is_reported_and_output_is_preserved(
    data_directory, run_command, tmp_path, capsys
):
    def get_error_output(*arguments, **options):
        assert run_command(*arguments, **options) is None
        assert (tmp_path / "out.csv").read_text() == "existing"
        return capsys.readouterr().err

    (tmp_path / "out.csv").write_text("existing")
    np.save(tmp_path / "wide.npy", np.ones((3, 17)))
    assert "has 17 columns of numbers, but 16 are expected" in get_error_output(
        tmp_path / "wide.npy"
    )
    assert "is an input" in get_error_output(tmp_path / "out.csv")
    assert "spot extract" in get_error_output(data_directory)
    assert "There is no" in get_error_output(data_directory / "test.csv", model=tmp_path)
    (2 * CLASSES[:1]).to_csv(tmp_path / "c.csv")
    assert "another vector" in get_error_output(
        data_directory / "test.csv", "--add-classes", tmp_path / "c.csv"
    )
    assert "no row of an unseen class" in get_error_output(
        data_directory / "features.csv", command="select"
    )
    assert (
        main(
            [
                "predict",
                f"{data_directory}/run",
                f"{data_directory}/test.csv",
                f"--out={tmp_path}/out.csv",
            ]
        )
        == 1
    )
    assert "--overwrite" in capsys.readouterr().err

    model = shutil.copytree(data_directory / "run/model", tmp_path / "m")
    card = json.loads((model / "model.json").read_text())
    for change, message in (
        ({"format": 99}, "has format 99"),
        ({"offset": 0.0}, "damaged"),
        ({"class_names": card["class_names"][::-1]}, "damaged"),
        ({"class_names": ["a"]}, "damaged"),
        ({"settings": {}}, "damaged"),
        ({"sha256": {"weights.msgpack": "0"}}, "belongs to another model"),
    ):
        (model / "model.json").write_text(json.dumps(card | change))
        assert message in get_error_output(data_directory / "test.csv", model=model)


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", range(5))
def test_interrupted_save_is_atomic(
    data_directory, tmp_path, monkeypatch, failing_call, error_type
):
    directory = shutil.copytree(data_directory / "run/model", tmp_path / "m")
    call_indices = iter(range(9))
    old = load_model(directory, training=True)
    changed = (
        jax.tree.map(lambda x: x[::-1] if np.ndim(x) else x, x) for x in (old.weights, old.training)
    )
    new = type(old)(replace(old.card, offset=7.0), *changed)

    original_replace = type(directory).replace

    def replace_or_raise(path, target):
        if next(call_indices) == failing_call:
            raise error_type
        return original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(error_type):
        patch.setattr(type(directory), "replace", replace_or_raise)
        save_model(new, directory)
    actual, expected = load_model(directory, training=True), new if failing_call > 2 else old
    assert actual.card == expected.card
    chex.assert_trees_all_equal(
        (actual.weights, actual.training), (expected.weights, expected.training)
    )
    save_model(old, directory)
    assert storage.list_names(directory) == storage.list_names(data_directory / "run/model")


def test_run_does_not_overwrite_another_model(data_directory, tmp_path, capsys):
    shutil.copytree(data_directory / "run/model", tmp_path / "run/model")
    assert main(own.make_train_arguments(own.write_tables(tmp_path))) == 1
    assert "not this run's" in capsys.readouterr().err


def test_run_exceeding_limits_is_rejected_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SEEN_CLASSES", 19)
    assert main(own.make_train_arguments(own.write_tables(tmp_path))) == 1
    assert "up to 19 seen classes" in capsys.readouterr().err and not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="up to 19 seen classes"):
        ZeroShotClassifier().fit(X, Y, CLASSES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X.assign(notes="seen")}, "column 'notes' must hold numbers"),
        ({"X": csr_matrix(X)}, "sparse"),
        ({"y": Y.to_frame()}, "labels must be a flat list"),
        ({"groups": np.zeros((len(X), 2))}, "groups must be a flat list"),
    ],
)
def test_estimator_error_names_malformed_argument(changes, message):
    with pytest.raises(ValueError, match=message):
        ZeroShotClassifier().fit(**{"X": X, "y": Y, "class_vectors": np.eye(2)} | changes)


def test_estimator_matches_train_command(data_directory):
    fitted = ZeroShotClassifier(settings=own.SETTINGS).fit(X, Y, CLASSES)
    expected = own.read_output_table(data_directory / "run/test_predictions.csv")
    assert fitted.predict(TEST_X[COLUMNS[::-1]]).tolist() == expected.label.tolist()
    probabilities = fitted.predict_proba(TEST_X.to_numpy())
    np.testing.assert_allclose(probabilities.max(axis=1), expected.probability, rtol=1e-5)
    loaded = ZeroShotClassifier.load(data_directory / "run/model")
    np.testing.assert_array_equal(loaded.predict_proba(TEST_X), probabilities)
    assert b"ZeroShotClassifier" in pickle.dumps(loaded)  # As joblib's workers need.
    assert fitted.classes_.tolist() == sorted(CLASSES.index)
    assert fitted.score(TEST_X, TEST.label.str.upper()) == (expected.label == TEST.label).mean()
    assert fitted.results_["validation"] == read_results(data_directory)["validation"]
    with pytest.raises(ValueError, match="15 columns of numbers, but 16"):
        fitted.predict(np.ones((2, 15)))
    with pytest.raises(NotFittedError):
        clone(fitted).predict(TEST_X)


def test_adding_classes_matches_training_with_them(data_directory, run_command, tmp_path, capsys):
    """The run also has no test rows, and so reports its validation."""
    directory = own.write_tables(tmp_path / "fewer", classes=CLASSES.drop(ADDED_LATER), test=None)
    assert main([*own.make_train_arguments(directory), "--config.keep_training_rows=true"]) == 0
    results, output = read_results(directory), capsys.readouterr().out.splitlines()
    assert results["scored_on"] == "validation" and results["arms"]["spot"]["h"] is None
    estimate = [f"{results['validation']['spot'][key]:.1f}" for key in ("zsl", "h", "accuracy")]
    assert output[2].startswith("Validation estimate") and output[4].split()[2:] == estimate

    arguments = ["--add-classes", data_directory / "classes.csv", "--save-model", tmp_path / "more"]
    added = run_command(data_directory / "test.csv", *arguments, model=directory / "run/model")
    pd.testing.assert_frame_equal(
        added, own.read_output_table(data_directory / "run/test_predictions.csv"), atol=1e-5
    )
    pd.testing.assert_frame_equal(
        run_command(data_directory / "test.csv", model=tmp_path / "more"), added
    )


@pytest.mark.slow
def test_paper_recipe_model_restores_refiner_gate_and_descriptions(tmp_path, monkeypatch):
    """One mixture covers all three. Random weights avoid compiling the training loops."""
    rng = np.random.default_rng(0)

    def create_random_params(loop):
        shapes = jax.eval_shape(lambda x: x.result(x.init(jax.random.key(0))), download(loop))
        return jax.tree.map(lambda leaf: rng.uniform(0.01, 0.3, leaf.shape).astype("f"), shapes)

    monkeypatch.setattr(
        generation,
        "train_loops",
        lambda requests: [create_random_params(*x.arguments) for x in requests],
    )
    monkeypatch.setattr(recipes, "EntropyGate", partial(EntropyGate, hidden=8, epochs=5))
    sizes = dict.fromkeys(("hidden", "refiner_hidden", "regressor_hidden", "zsl_candidates"), 12)
    generator = {"name": "free+od+ffg", "gate": True, "candidates": 12, **sizes}
    config = custom_config("custom", "paper")
    config.update(
        generator=generator, selector={"name": "none"}, classifier={"learning_rate": 0.03}
    )
    config.data.update(dir=str(own.write_tables(tmp_path)), descriptions="classes.csv")
    settings = resolve(config)
    dataset, recipe = load_dataset(settings.data), recipes.build_recipe(settings, "float32")
    trained = train_run(dataset.task, recipe, settings.seed)
    save_model(assemble_model(trained, dataset, settings.to_dict(), "float32"), tmp_path)

    arm, encoding = trained.arms["spot"], trained.encoding
    x = encoding.embed(encoding.space.rows(dataset.test)).x
    scores, zsl_scores = encoding.classifier.scores(arm.params, trained.run.real.task, x)
    scores = np.asarray(scores) - arm.calibration.offset * np.isin(CLASSES.index, SEEN)
    loaded = ZeroShotClassifier.load(tmp_path)
    for expected, names in ((scores, CLASSES.index), (zsl_scores, UNSEEN)):
        actual = pd.DataFrame(loaded.predict_proba(TEST_X, names is UNSEEN), None, loaded.classes_)
        np.testing.assert_allclose(actual[names], softmax(expected, axis=1), atol=1e-4)
    loaded.add_classes({"new": [1, 0, 0, 0]})
    assert loaded.predict_proba(TEST_X, unseen_only=True).astype(bool).sum(axis=1).max() == 6


def test_function_generator_runs_full_recipe_but_cannot_add_classes(tmp_path):
    class_counts = []

    def fit_linear_generator(x, y, vectors):
        class_counts.append(len(vectors))
        weights = np.linalg.lstsq(vectors[y], x, rcond=None)[0]
        residuals = x - vectors[y] @ weights
        return lambda a, n, seed: (a @ weights)[:, None] + residuals[:n]

    class_indices = {name: n for n, name in enumerate(CLASSES.index)}
    fitted = ZeroShotClassifier(fit_linear_generator, settings=own.SETTINGS)
    fitted.fit(X.to_numpy(), Y.map(class_indices), CLASSES.to_numpy()).save(tmp_path)
    assert class_counts == [16, 16, 20]  # Two episodes, and the real task.
    loaded, unseen = ZeroShotClassifier.load(tmp_path), TEST[TEST.label.isin(UNSEEN)]
    predicted = loaded.predict(unseen[COLUMNS], unseen_only=True)
    assert (predicted == unseen.label.map(class_indices)).mean() > 0.6
    with pytest.raises(ValueError, match="its generator was a function"):
        loaded.add_classes({99: [1, 0, 0, 0]})
    with pytest.raises(ValueError, match="already holds a model"):
        loaded.save(tmp_path)


class NegatingGenerator(Gaussian):
    def refine(self, params, x):
        return -x


def test_plugin_runs_only_when_provided_at_load(data_directory, tmp_path, run_command, capsys):
    fitted = ZeroShotClassifier(NegatingGenerator, settings=own.SETTINGS).fit(X, Y, CLASSES)
    fitted.save(tmp_path / "m")
    assert run_command(data_directory / "test.csv", model=tmp_path / "m") is None
    assert "--generator" in capsys.readouterr().err
    predictions = run_command(
        data_directory / "test.csv",
        f"--generator={__name__}:NegatingGenerator",
        model=tmp_path / "m",
    )
    assert predictions.label.tolist() == fitted.predict(TEST_X).tolist()
    assert fitted.score(TEST_X, TEST.label) > 0.5

    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = shutil.copytree(data_directory / "run/model", tmp_path / "naming")
    card = json.loads((model / "model.json").read_text())
    card["settings"]["generator"]["name"] = f"{tmp_path / 'trap.py'}:Trap"
    loaded = load_model(model, training=True)
    save_model(replace(loaded, card=replace(loaded.card, settings=card["settings"])), model)
    assert len(run_command(data_directory / "test.csv", model=model)) == len(TEST)
    with pytest.raises(ValueError, match="needs the code"):
        ZeroShotClassifier.load(model).add_classes({"new": [1, 0, 0, 0]})
    assert not (tmp_path / "ran").exists()


def test_select_prefers_correctly_labelled_rows(run_command, tmp_path):
    real = TEST[TEST.label.isin(UNSEEN)][3:]  # So that the classes differ in size.
    mislabelled = TEST[TEST.label.isin(SEEN)][:50].assign(label=np.resize(UNSEEN, 50))
    pool = pd.concat([real, mislabelled]).sample(frac=1, random_state=0)
    pool.to_csv(tmp_path / "pool.csv", index=False)
    table = run_command(tmp_path / "pool.csv", "--keep=6", command="select")
    assert table.id.tolist() == pool.id.tolist()
    for _, rows in table.groupby("label"):
        assert rows.kept.sum() == 6 and rows.score[rows.kept].min() >= rows.score[~rows.kept].max()
    is_real = table.id.isin(real.id)
    assert is_real[table.kept].mean() > is_real.mean() + 0.1


def test_too_few_classes_keeps_full_pool_and_reports_it(tmp_path, run_command, capsys):
    test = TEST[TEST.label.isin(UNSEEN)]
    own.write_tables(tmp_path, ROWS[Y.isin(FEW_SEEN)], CLASSES.loc[[*FEW_SEEN, *UNSEEN]], test)
    assert main(own.make_train_arguments(tmp_path, settings={"selector.steps": 5})) == 0
    results, output = read_results(tmp_path), capsys.readouterr().out
    assert "gaussian generator" in output and "without selection" in output
    assert not results["validated"] and set(results["validation"]["spot"].values()) == {None}
    assert results["generator_steps"] == 0 and results["arms"]["spot"]["h"] is None
    actual = run_command(tmp_path / "test.csv", "--unseen-only", model=tmp_path / "run/model")
    assert own.compute_mean_class_accuracy(actual.label, test.label, UNSEEN) == pytest.approx(
        results["arms"]["spot"]["zsl"]
    )
    assert run_command(tmp_path / "test.csv", model=tmp_path / "run", command="select").kept.any()


def test_extract_train_and_predict_on_images_and_texts(tmp_path, run_command, capsys):
    pictures.write_images(tmp_path, per_class=4)
    for name in pictures.CLASSES[6:]:
        shutil.rmtree(tmp_path / "pictures" / name)
    *first, last = (tmp_path / "classes.csv").read_text().splitlines()
    (tmp_path / "first.csv").write_text("\n".join(first))
    inputs = [f"--images={tmp_path}/pictures", f"--classes={tmp_path}/first.csv"]
    inputs += [f"--test={tmp_path}/pictures", *pictures.write_models(tmp_path)]
    assert main(["extract", *inputs, f"--out={tmp_path}"]) == 0
    (tmp_path / "classes.csv").rename(tmp_path / "all.csv")
    assert main(own.make_train_arguments(tmp_path)) == 0
    model = tmp_path / "run/model"
    expected = own.read_output_table(tmp_path / "run/test_predictions.csv")
    pd.testing.assert_frame_equal(
        run_command(tmp_path / "pictures", model=model), expected, atol=1e-5
    )
    more = run_command(
        tmp_path / "new", "--add-classes", tmp_path / "all.csv", "--top=10", model=model
    )
    assert last.split(",")[0] in more.filter(regex="^label").iloc[0].tolist()

    assert run_command(tmp_path / "new", "--id-column=key", model=model) is None
    assert "--id-column is for tables" in capsys.readouterr().err

    rows = read_table(tmp_path / "test.parquet")
    write_table(tmp_path / "other.npz", [{"features": rows.x}], rows.encoder | {"weights": "00"})
    assert run_command(tmp_path / "other.npz", model=model) is None
    assert "another encoder" in capsys.readouterr().err


def test_each_split_saves_model_when_all_are_too_small_to_validate(tmp_path, capsys):
    own.write_tables(tmp_path, ROWS[Y.isin(SEEN[:5])], test=None)
    assert (
        main(
            own.make_train_arguments(
                tmp_path, settings={"data.splits": "random", "data.num_splits": 2}
            )
        )
        == 0
    )
    results = read_results(tmp_path)
    assert results["validation"]["spot"]["h"] is None and "without selection" in results["notes"][0]
    assert f"{results['arms']['all']['h']:.1f} ±" in capsys.readouterr().out
    for name, split in results["splits"].items():
        model = ZeroShotClassifier.load(tmp_path / "run" / name)
        assert model.unseen_classes_.tolist() == split["data"]["unseen_classes"]
