"""Checkpoints, signals and shared stages, on small loops. `test_resume.py` tests full runs."""

import json
import logging
import signal

import chex
import jax.numpy as jnp
import loops
import numpy as np
import pytest
from jax.tree_util import Partial
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from spot_jax.core import stacks
from spot_jax.core.progress import log
from spot_jax.core.stages import FailedRunsError, Scope, Stages, map_requests, run_stage
from spot_jax.errors import Interrupted, SpotError
from spot_jax.runtime.checkpoints import Checkpoints, CorruptCheckpointError, parse_step
from spot_jax.runtime.coordination import Coordinator, coordinate_hosts
from spot_jax.runtime.history import History, read_histories
from spot_jax.runtime.stores import CheckpointStore, RemoteStore, get_failure_marker

TREE = {
    "weights": {"kernel": loops.X.T, "moment": np.ones(3, jnp.bfloat16), "none": np.ones((0, 2))},
    "scalars": {"flag": True, "count": 3, "rate": 0.1},
    "empty": {},
    "unset": None,
}


@pytest.fixture(autouse=True)
def _capture_logs(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)


def raise_if_called():
    raise AssertionError("A stored stage was recomputed.")


@pytest.mark.parametrize("tree", [TREE, {}])
def test_restored_stage_equals_computed_stage(tmp_path, tree):
    with loops.open_stages(tmp_path) as runner:
        computed = loops.persist_stage(runner, "toy", lambda: tree)
    with loops.open_stages(tmp_path) as runner:
        stored = loops.persist_stage(runner, "toy", raise_if_called)
    chex.assert_trees_all_equal(computed, stored, tree)
    chex.assert_trees_all_equal_shapes_and_dtypes(computed, stored)


def test_bit_flip_in_any_checkpoint_file_is_detected(tmp_path):
    checkpoints, rng = Checkpoints(tmp_path), np.random.default_rng(0)
    checkpoints.write(TREE)
    paths = [path for path in sorted(tmp_path.rglob("*")) if path.is_file() and path.stat().st_size]
    assert len(paths) > 4
    for path in paths:
        content = path.read_bytes()
        flipped = bytearray(content)
        flipped[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        with pytest.raises(CorruptCheckpointError):
            checkpoints.read()
        path.write_bytes(content)
    chex.assert_trees_all_equal(checkpoints.read(), TREE)


def interrupt_after_first_chunk(directory, monkeypatch, names=("toy",)):
    """SIGTERM arrives during the callback of the first step."""
    add = History.add

    def add_and_signal(self, *chunk):
        add(self, *chunk)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as raised:
        patch.setattr(History, "add", add_and_signal)
        with loops.open_stages(directory, 1e9) as runner:
            loops.train_named_loops(runner, dict.fromkeys(names, loops.create_counting_loop(600)))
    assert raised.value.signal_number == signal.SIGTERM


@pytest.mark.parametrize("corrupt_name", [None, "checkpoints", "history/toy.json", "seconds.json"])
def test_resumed_loop_equals_uninterrupted_loop(tmp_path, monkeypatch, caplog, corrupt_name):
    interrupt_after_first_chunk(tmp_path, monkeypatch)
    step = parse_step(Checkpoints(tmp_path / "checkpoints/toy").find_latest())
    if corrupt_name == "checkpoints":
        (tmp_path / f"checkpoints/toy/step-{step}/manifest.ocdbt").write_text("")
    elif corrupt_name:
        (tmp_path / corrupt_name).write_text('{"steps": "many"}')
    with loops.open_stages(tmp_path, 1e9) as runner:
        result = runner.train("toy", loops.create_counting_loop(600))
        runner.save_records()
    chex.assert_trees_all_equal(result, Stages(0).train("toy", loops.create_counting_loop(600)))
    assert ("Warning" in caplog.text) == bool(corrupt_name)
    assert (f"resuming at step {step}" in caplog.text) == (corrupt_name != "checkpoints")
    first_step = step // 3 * 3 if corrupt_name == "history/toy.json" else 0
    assert read_histories(tmp_path)["toy"]["step"] == list(range(first_step + 3, 601, 3))
    assert json.loads((tmp_path / "seconds.json").read_text())["total"] > 0


def test_later_saves_append_to_one_event_file(tmp_path):
    with loops.open_stages(tmp_path) as runner:
        for step in (1, 2):
            runner.records.add("toy", {"loss": step / 2}, step)
            runner.save_records()
    (path,) = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(path)).Reload().Scalars("toy/loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 1.0)]


def test_signal_saves_every_loop_of_a_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "get_max_width", lambda _: 3)
    interrupt_after_first_chunk(tmp_path, monkeypatch, names="abc")
    assert all(Checkpoints(tmp_path / "checkpoints" / name).find_latest() for name in "abc")


def test_signal_handler_is_restored_and_pending_signal_is_cleared(tmp_path):
    previous_handler = signal.getsignal(signal.SIGTERM)
    with coordinate_hosts(tmp_path) as coordinator:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Interrupted):
            coordinator.check_interrupt()
    assert signal.getsignal(signal.SIGTERM) == previous_handler
    with coordinate_hosts(tmp_path) as coordinator:
        coordinator.check_interrupt()


def test_incomplete_checkpoint_is_ignored(tmp_path):
    checkpoints, state = Checkpoints(tmp_path), {"count": np.ones(())}
    checkpoints.write_state(state, 3)
    for name in ("step-9.tmp", "result.tmp", "result.tmp.orbax-checkpoint-tmp"):
        (tmp_path / name / "d").mkdir(parents=True)
    assert checkpoints.read_state(checkpoints.find_latest(), {"count": np.zeros(())}) == state
    checkpoints.write(state)
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


def test_only_writer_removes_step_checkpoint_beside_result(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.write({})
    (tmp_path / "step-3").mkdir()
    for read_only in (True, False):
        assert checkpoints.find_latest(read_only) == "result"
        assert (tmp_path / "step-3").exists() == read_only


def test_converged_loop_takes_no_step_after_resume(tmp_path):
    state = {"count": np.array(5.0), "noise": np.zeros(3)}
    Checkpoints(tmp_path / "checkpoints/toy").write_state(state, 5)
    loop = loops.create_counting_loop(1000).replace(
        converged=Partial(lambda state: state["count"] >= 5)
    )
    with loops.open_stages(tmp_path) as runner:
        assert runner.train("toy", loop)["count"] == runner.train("fresh", loop)["count"] == 5


def test_nan_error_names_stage_and_keeps_last_finite_checkpoint(tmp_path):
    with loops.open_stages(tmp_path) as runner, pytest.raises(SpotError, match="stage toy turned"):
        runner.train("toy", loops.create_counting_loop(1000, limit=700))
    checkpoints = Checkpoints(tmp_path / "checkpoints/toy")
    latest_name = checkpoints.find_latest()
    assert (
        700 - 256
        < parse_step(latest_name)
        == checkpoints.read(latest_name)["state"]["count"]
        <= 701
    )


def test_shared_stage_is_computed_once_and_an_error_fails_only_its_runs(tmp_path):
    shared_store = CheckpointStore(tmp_path / "a")
    other_store = CheckpointStore(tmp_path / "b")
    computed_indices = []
    batch = [
        loops.create_stages(tmp_path / str(index), Coordinator(None), shared_store=store)
        for index, store in enumerate([other_store, shared_store, shared_store])
    ]

    def compute_stage(index):
        computed_indices.append(index)
        return {"by": index} if index else SpotError("The first run fails.")

    def request_stage(scope, indices):
        requests = (batch[index].request(scope, "stage", index) for index in indices)
        return [
            int(x["by"]) for x in run_stage(map_requests(compute_stage), requests, persist=True)
        ]

    with pytest.raises(FailedRunsError, match="The first run fails") as failure:
        request_stage(Scope.GENERATOR, range(3))
    assert list(failure.value.errors) == batch[:1]
    assert request_stage(Scope.GENERATOR, [1, 2]) == [1, 1]
    assert request_stage(Scope.RUN, [1, 2, 2]) == [1, 2, 2]
    assert computed_indices == [0, 1, 1, 2]
    assert Checkpoints(tmp_path / "a/checkpoints/stage").read() == {"by": 1}
    batch[1].train("loop", loops.create_counting_loop(5), Scope.GENERATOR)
    batch[2].save_records()
    assert read_histories(tmp_path / "2")["loop"]["step"] == [1, 2, 3, 4, 5]


def test_remote_store_takes_over_from_a_failed_writer_without_writing(tmp_path, monkeypatch):
    shared_directory, coordinator = tmp_path / "shared", Coordinator(None)
    CheckpointStore(shared_directory).write("stored", {"count": 3})
    expected_paths = set(tmp_path.rglob("*"))
    store = RemoteStore(shared_directory, 1, coordinator)
    stages = loops.create_stages(tmp_path / "run", coordinator, shared_store=store)
    assert stages.train("stored", loops.create_counting_loop(5), Scope.GENERATOR)["count"] == 3
    coordinator.publish_marker(get_failure_marker(shared_directory))
    assert stages.train("missing", loops.create_counting_loop(5), Scope.GENERATOR)["count"] == 5
    assert set(tmp_path.rglob("*")) == expected_paths

    monkeypatch.setattr(store, "read", lambda _: coordinator.request_stop())
    with pytest.raises(Interrupted):
        stages.train("interrupted", loops.create_counting_loop(5), Scope.GENERATOR)
