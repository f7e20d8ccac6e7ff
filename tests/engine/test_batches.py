"""Batched runs compared with the same runs unbatched, and failure handling within a batch."""

import contextlib
import re

import chex
import jax
import numpy as np
import pytest
import toy

from spot_jax.core import loops as core_loops
from spot_jax.core import mapping, stacks
from spot_jax.engine import driver, scheduling
from spot_jax.job import train_and_evaluate
from spot_jax.runtime import storage, workdir
from spot_jax.runtime.checkpoints import Checkpoints
from spot_jax.sweep import grid, sweep

FEW_STEPS = {"generator.steps": 5, "selector.steps": 2}
WITH_SIDE_INFORMATION = FEW_STEPS | {"episodes.reward": 1, "data.unlabelled": "test"}
CHANGES = [{}, {"seed": 1}, {"generator.learning_rate": 0.001, "selector.learning_rate": 0.002}]
DIVERGING_CHANGES = {"generator.learning_rate": 1e30}
CLIP_GRID = grid({"selector.clip": [0.1, 0.2, 0.3, 0.4]})

FAILING_SELECTOR = """
from spot_jax.selection.base import Selector

class Failing(Selector):
    def priority(self, params, key, pooled):
        raise ZeroDivisionError("in the plug-in")
"""


@contextlib.contextmanager
def record_stacks():
    """Sends every call to the devices, and yields a dict that gets a stack of each signature."""
    recorded_stacks = {}

    def record_and_compile(stack, *arguments, compile_stack=stacks.Stack.compile, **options):
        recorded_stacks[stack.signature] = stack
        return compile_stack(stack, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "_MAX_HOST_BYTES", 0)
        patch.setattr(stacks.Stack, "compile", record_and_compile)
        yield recorded_stacks


def record_batch_sizes(patch, max_size=None):
    """Returns a list that gets each batch's size. One above `max_size` runs out of memory."""
    sizes = []

    def train_runs(runs, train=driver.train_runs):
        sizes.append(len(runs))
        trained = train(runs)
        if max_size and len(runs) > max_size:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Attempting to allocate 9.00G.")
        return trained

    patch.setattr(driver, "train_runs", train_runs)
    return sizes


def read_stages(*directories):
    paths = (path.parent for directory in directories for path in directory.rglob("result"))
    return {path.as_posix().split("/checkpoints/")[1]: Checkpoints(path).read() for path in paths}


def assert_close_for_magnitude(path, actual, expected):
    """The rounding error of a solve is proportional to the largest entry of its result.

    Adam normalises tiny gradients, which makes their rounding error a fraction of one step.
    """
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    tolerance = 1e-3 * np.abs(expected).max(initial=0) + 2e-4
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=jax.tree_util.keystr(path))


def get_scores(rows):
    return {row.point.name: row.mean for row in rows if not row.errors}


@pytest.fixture(scope="module", autouse=True)
def few_prototype_steps():
    """Its 120 Adam steps would amplify rounding until it flips a prediction."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spot_jax.classifiers.prototype._STEP_COUNT", 10)
        patch.setattr("spot_jax.classifiers.prototype._SHORT_STEP_COUNT", 10)
        patch.setattr("spot_jax.classifiers.prototype._MOMENTUM_HORIZON", 1.0)
        patch.setattr("spot_jax.classifiers.prototype._TOTAL_LEARNING_RATE", 0.003)
        stacks._get_programs.cache_clear()
        yield
    stacks._get_programs.cache_clear()


@pytest.fixture(scope="module")
def config(data_directory):
    return toy.make_config(data__dir=data_directory, **WITH_SIDE_INFORMATION)


@pytest.fixture(scope="module")
def unbatched(config, tmp_path_factory):
    """A sweep whose batches have one run each."""
    root = tmp_path_factory.mktemp("unbatched")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "split_into_batches", lambda jobs: ([job] for job in jobs))
        return root, sweep(config, CHANGES, root)


@pytest.fixture(scope="module")
def vectorized(config, tmp_path_factory):
    """The same sweep and a diverging point, batched and stacked as on an accelerator."""
    root = tmp_path_factory.mktemp("vectorized")
    with pytest.MonkeyPatch.context() as patch, record_stacks() as recorded_stacks:
        for module in (stacks, scheduling):
            patch.setattr(module, "get_accelerator_memory", lambda: 2**36)
        sizes = record_batch_sizes(patch)
        rows = sweep(config, [DIVERGING_CHANGES, *CHANGES], root, keep_models=True)
    assert sizes == [4, 3]
    return root, rows, recorded_stacks


@pytest.fixture
def single_batch(monkeypatch):
    monkeypatch.setattr(driver, "split_into_batches", lambda jobs: [jobs])


@pytest.mark.slow
@pytest.mark.usefixtures("single_batch")
def test_batched_runs_equal_unbatched_runs(config, unbatched, tmp_path):
    assert get_scores(sweep(config, CHANGES, tmp_path)) == get_scores(unbatched[1])
    for directory in (*unbatched[0].glob("shared/*/"), *unbatched[0].glob("points/*/*/")):
        actual = read_stages(tmp_path / directory.relative_to(unbatched[0]))
        chex.assert_trees_all_equal(actual, read_stages(directory))


@pytest.mark.slow
def test_vectorized_runs_equal_unbatched_runs_within_tolerance(unbatched, vectorized):
    root, rows, recorded_stacks = vectorized
    loop_widths = [x.width for x in recorded_stacks.values() if is_loop(x.signature)]
    assert len(loop_widths) >= 3 and max(loop_widths) > 1
    compared_stages = set()
    for directory in (*unbatched[0].glob("shared/*/"), *unbatched[0].glob("points/*/*/")):
        expected = read_stages(directory)
        actual = read_stages(root / directory.relative_to(unbatched[0]))
        jax.tree.map_with_path(assert_close_for_magnitude, actual, expected)
        compared_stages.update(expected)
    assert {"generator/task", "tuning", "control-arms", "selector", "side/arms"} <= compared_stages
    chex.assert_trees_all_close(get_scores(rows), get_scores(unbatched[1]), atol=0.1)


@pytest.mark.slow
def test_nan_fails_only_affected_run_of_stack(vectorized):
    root, (*finished, failed), _ = vectorized
    assert sum(len(row.results) for row in finished) == len(CHANGES)
    assert failed.point.changes == DIVERGING_CHANGES and not failed.results
    (path,) = root.rglob("failure.json")
    assert path.parts[-3] == failed.point.name
    assert "turned NaN" in storage.read_json(path)["error"]


def is_loop(signature):
    return signature.function is core_loops._run_chunk


def assert_lowers_for_accelerators(recorded_stacks, width=2):
    assert len(recorded_stacks) > 5
    for signature, stack in recorded_stacks.items():

        def run_on_device(arguments, signature=signature):
            if not is_loop(signature):
                return stacks.map_slots(signature, width, arguments)
            initializer = signature._replace(function=core_loops._create_state)
            state = stacks.map_slots(initializer, width, arguments)
            bounds = np.array([[0, 1]] * width, np.int32)
            return stacks.map_slots(signature, width, arguments, state, bounds)

        types = [jax.ShapeDtypeStruct((1, width, *x[0]), x[1]) for x in signature.leaf_types]
        program = jax.jit(jax.pmap(run_on_device, stack.axis))
        text = jax.export.export(program, platforms=["tpu", "cuda"])(types).mlir_module()
        assert "lapack" not in text, signature.function
        assert not re.search(r"dot_general(?!.*HIGHEST).*\(tensor<[^>]*f32>", text)


@pytest.mark.slow
def test_default_recipe_and_side_information_lower_for_accelerators(vectorized):
    packages = {signature.function.__module__.split(".")[1] for signature in vectorized[2]}
    assert {"classifiers", "selection", "side"} <= packages
    assert_lowers_for_accelerators(vectorized[2])


@pytest.mark.slow
def test_paper_recipe_lowers_for_accelerators(data_directory, tmp_path):
    config = toy.make_config("paper", data__dir=data_directory, classifier__epochs=2, **FEW_STEPS)
    with record_stacks() as recorded_stacks:
        train_and_evaluate(config, tmp_path)
    assert_lowers_for_accelerators(recorded_stacks)


@pytest.fixture(scope="module")
def fast_config(data_directory):
    changes = {"generator.name": "gaussian", "classifier.name": "discriminant"}
    return toy.make_config(
        data__dir=data_directory, episodes__reward=1, selector__steps=1, **changes
    )


@pytest.fixture(scope="module")
def expected_scores(fast_config, tmp_path_factory):
    return get_scores(sweep(fast_config, CLIP_GRID, tmp_path_factory.mktemp("clips")))


@pytest.mark.usefixtures("single_batch")
def test_batch_that_runs_out_of_memory_is_halved(
    fast_config, expected_scores, tmp_path, monkeypatch
):
    sizes = record_batch_sizes(monkeypatch, max_size=1)
    assert get_scores(sweep(fast_config, CLIP_GRID, tmp_path, keep_models=True)) == expected_scores
    assert sizes == [4, 2, 1, 1, 1, 1]  # A size that has failed is not tried again.


def test_run_out_of_memory_at_every_width_fails_and_resets_width(
    fast_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(stacks, "get_accelerator_memory", lambda: 2**36)
    widths = []

    def raise_memory_error(_runs):
        widths.append(stacks.get_max_width(0))
        raise MemoryError

    monkeypatch.setattr(driver, "train_runs", raise_memory_error)
    assert get_scores(sweep(fast_config, CLIP_GRID[:2], tmp_path)) == {}
    assert widths == [16, 8, 4, 2, 1] * 2
    assert len(list(tmp_path.rglob("failure.json"))) == 2


@pytest.mark.usefixtures("single_batch")
def test_plugin_exception_fails_only_affected_run(fast_config, expected_scores, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_SELECTOR)
    changes = [CLIP_GRID[0], {"selector.name": f"{tmp_path}/failing.py:Failing"}, *CLIP_GRID[1:]]
    assert get_scores(sweep(fast_config, changes, tmp_path / "sweep")) == expected_scores
    (path,) = tmp_path.rglob("failure.json")
    assert storage.read_json(path)["error"] == "ZeroDivisionError('in the plug-in')"


@pytest.mark.usefixtures("single_batch")
def test_locked_workdir_fails_only_affected_run(fast_config, expected_scores, tmp_path):
    locked_name, *other_names = expected_scores
    with workdir._lock_directory(tmp_path / "points" / locked_name / "seed-0"):
        rows = sweep(fast_config, CLIP_GRID, tmp_path)
    assert get_scores(rows) == {name: expected_scores[name] for name in other_names}


def test_run_with_only_shared_checkpoints_regenerates_report(fast_config, tmp_path):
    changes = [{"selector.name": "none"}]
    expected = get_scores(sweep(fast_config, changes, tmp_path))
    (report,) = tmp_path.glob("points/*/*/report.html")
    report.unlink()
    assert get_scores(sweep(fast_config, changes, tmp_path)) == expected
    assert report.exists()
