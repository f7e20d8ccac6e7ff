"""Several CPU devices and processes, compared with one device. Child processes run `pods.py`."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import chex
import jax
import loops
import numpy as np
import pods
import pytest
import toy

from spot_jax import cli
from spot_jax.commands import doctor
from spot_jax.engine import diagnostics
from spot_jax.errors import SpotError
from spot_jax.job import train_and_evaluate
from spot_jax.runtime import cluster, storage, workdir
from spot_jax.runtime.checkpoints import Checkpoints

CPU_ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
TWO_PROCESS_COMMAND = [pods.ROOT / "launch/local.sh", "2", sys.executable]


def run_command(command, **variables):
    env = CPU_ENVIRONMENT | variables
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            stderr = process.communicate(timeout=600)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, stderr


@pytest.fixture(scope="module")
def three_device_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("devices")
    run_command([sys.executable, pods.__file__, "devices", directory], JAX_NUM_CPU_DEVICES="3")
    return json.loads((directory / "0.json").read_text())


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    toy.write_benchmark(directory := tmp_path_factory.mktemp("hosts"))
    return directory


@pytest.fixture(scope="module")
def killed_jobs(shared_directory):
    """Kills process 0 and then process 1 in one study. Returns (job, finished run count) pairs."""
    env, outcomes = CPU_ENVIRONMENT | {"SPOT_HEARTBEAT_SECONDS": "4", "DEVICES": "2"}, []
    for index in range(2):
        command = [*TWO_PROCESS_COMMAND, pods.__file__, f"kill-{index}", shared_directory]
        job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        outcomes.append((job, len(list(shared_directory.glob("killed/points/*/*/results.json")))))
    return outcomes


@pytest.fixture(scope="module")
def host_results(shared_directory, killed_jobs):
    """The scenario results of two processes with two devices each."""
    run_command([*TWO_PROCESS_COMMAND, pods.__file__, "hosts", shared_directory], DEVICES="2")
    return [json.loads((shared_directory / f"{index}.json").read_text()) for index in (0, 1)]


@pytest.fixture(scope="module")
def single_device_results(shared_directory):
    """The results of a full run on one device."""
    return train_and_evaluate(
        toy.make_config(data__dir=shared_directory), shared_directory / "single-device"
    )


def assert_equals_uninterrupted_study(name, host_results, shared_directory, directory):
    toy.write_benchmark(directory)
    expected = pods.run_study(directory, name)["scores"]
    for result in host_results:
        chex.assert_trees_all_close(result[name]["scores"], expected, rtol=1e-5)
    paths = list(directory.glob(f"{name}/points/*/*/checkpoints/selector"))
    assert len(paths) == len(pods.STUDIES[name])
    for path in paths:
        actual = Checkpoints(shared_directory / path.relative_to(directory)).read()
        chex.assert_trees_all_close(actual, Checkpoints(path).read(), atol=1e-5)


@pytest.mark.slow
def test_two_hosts_divide_points_that_share_one_generator(host_results, shared_directory, tmp_path):
    first, second = (result["shared"]["written"] for result in host_results)
    assert not set(first) & set(second)
    for written_stages in (first, second):
        assert sum(path.endswith("/selector") for path in written_stages) == 1
    assert [path for path in first if not path.startswith("points/")] == []
    assert (
        len(list(shared_directory.glob("shared/shared/*/checkpoints/generator/task/result"))) == 1
    )
    assert_equals_uninterrupted_study("shared", host_results, shared_directory, tmp_path)


@pytest.mark.slow
def test_hosts_share_an_adaptive_search(host_results):
    for result in host_results:  # It covers the same points as the grid "killed".
        chex.assert_trees_all_close(
            result["adaptive"]["scores"], result["killed"]["scores"], rtol=1e-5
        )
        assert any(path.endswith("/selector") for path in result["adaptive"]["written"])


@pytest.mark.slow
def test_signal_to_one_host_stops_a_study_on_both(host_results, shared_directory):
    for result in host_results:
        assert (result["stopped_study"], result["result_count_when_stopped"]) == (signal.SIGTERM, 0)
    assert not list(shared_directory.glob("shared/.job-*"))


@pytest.mark.slow
def test_killed_study_resumes_to_uninterrupted_scores(
    killed_jobs, host_results, shared_directory, tmp_path
):
    for job, finished_count in killed_jobs:
        assert job.returncode not in (0, 1, 2), job.stderr
        assert finished_count < len(pods.STUDIES["killed"])
    assert_equals_uninterrupted_study("killed", host_results, shared_directory, tmp_path)


@pytest.mark.slow
def test_two_host_scores_are_within_two_points_of_single_device(
    host_results, shared_directory, single_device_results
):
    first, second = (result["run"] for result in host_results)
    assert first == second == storage.read_json(shared_directory / "run/results.json")
    assert len(first["devices"]) == 4
    assert len(list((shared_directory / "run/tensorboard").iterdir())) == 1
    for arm, scores in single_device_results["arms"].items():
        for metric in ("zsl", "h"):
            assert first["arms"][arm][metric] == pytest.approx(scores[metric], abs=2)


@pytest.mark.slow
@pytest.mark.usefixtures("single_device_results")
def test_workdir_with_existing_output_name_is_rejected(shared_directory, tmp_path):
    names = set(storage.list_names(shared_directory / "single-device")) - {
        ".lock",
        "run.json",
        "model",
    }
    identity = storage.read_json(shared_directory / "single-device/run.json")
    assert "report.html" in names
    for name in names:
        storage.write_bytes(tmp_path / name / name, b"user content")
        with (
            pytest.raises(SpotError, match="not this run's"),
            workdir.lock_workdir(tmp_path / name, identity),
        ):
            pass


@pytest.mark.slow
def test_selector_gradient_is_independent_of_device_count(
    three_device_results, host_results, tmp_path
):
    run_command([sys.executable, pods.__file__, "gradient", tmp_path], JAX_NUM_CPU_DEVICES="4")
    expected = pods.compute_selector_gradient()["gradient"]
    assert sum(np.any(leaf) for leaf in expected) > 10
    for result in (three_device_results, storage.read_json(tmp_path / "0.json"), *host_results):
        for actual_leaf, expected_leaf in zip(result["gradient"], expected, strict=True):
            np.testing.assert_allclose(
                actual_leaf, expected_leaf, 0, 1e-4 * np.abs(expected_leaf).max() + 1e-9
            )


@pytest.mark.slow
def test_tasks_are_distributed_over_each_hosts_local_devices(three_device_results, host_results):
    grams = [n * n * loops.X.T @ loops.X for n in range(pods.TASK_COUNT)]
    for result in (three_device_results, *host_results):
        np.testing.assert_allclose(result["stack"]["grams"], grams, atol=1e-3)
    assert three_device_results["stack"]["task_indices"] == [[0, 3, 6], [1, 4, 0], [2, 5, 0]]
    assert [result["stack"]["task_indices"] for result in host_results] == [
        [[0, 2, 4, 6], [1, 3, 5, 0]]
    ] * 2


@pytest.mark.slow
def test_each_device_computes_only_its_shard_of_stack(three_device_results, host_results):
    total_flops = 12 * 2 * 10 * 6 * 6  # Twelve products of [6, 10] and [10, 6].
    # One more operation checks whether the device is idle.
    assert three_device_results["stack"]["flops"] == total_flops / 3 + 1
    assert host_results[1]["stack"]["flops"] == total_flops / 2 + 1


@pytest.mark.slow
def test_all_reduced_gradients_match_numpy_reference(three_device_results, host_results):
    for result in (three_device_results, *host_results):
        np.testing.assert_allclose(result["regression"], loops.fit_regression_in_numpy(), atol=1e-6)
        points = [loops.fit_regression_in_numpy(loops.X / n) for n in range(1, 4)]
        np.testing.assert_allclose(result["swept_kernels"], points, atol=1e-6)
    assert [result["restored_regression"] for result in host_results] == [
        host_results[0]["regression"]
    ] * 2


@pytest.mark.slow
def test_signal_stops_all_hosts_and_loops_resume_on_any_device_count(
    three_device_results, host_results, shared_directory, tmp_path
):
    assert list(shared_directory.glob("process-0/moved/checkpoints/count-*/step-*"))
    expected = pods.train_counting_loops(tmp_path)
    assert "count-1 turned NaN" in expected[1]
    assert pods.train_counting_loops(shared_directory / "process-0/moved") == expected
    for result in (three_device_results, *host_results):
        assert result["signal"] == [signal.SIGTERM] * 2
        assert result["resumed"] == expected


@pytest.mark.slow
def test_each_host_writes_complete_checkpoints(host_results):
    for index, result in enumerate(host_results):
        assert result["checkpoint"] == {"full": [[2], [index, index]], "empty": [[0, 3], []]}


@pytest.mark.slow
def test_primary_host_value_or_error_is_broadcast(host_results):
    for result in host_results:
        assert result["long_value"] == "é" * 5000 + "0"
        assert result["unwritable"].startswith("True: ")  # An OSError on both.
        assert result["stale_handle"] is True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "message"),
    [("unshared", "The hosts do not share"), ("mismatched", "seed: 0 there, 1 here")],
)
def test_unshared_workdir_or_mismatched_config_is_rejected(
    host_results, shared_directory, scenario, message
):
    assert all(message in result[scenario] for result in host_results)
    assert not list(shared_directory.glob("unshared-*/*"))


def test_shared_directory_check_outlasts_nfs_lookup_cache(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    monkeypatch.setattr(type(tmp_path), "exists", lambda _: clock[0] > 60)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(workdir.hosts, "run_on_all_hosts", lambda function: [function()])
    workdir.check_shared_directory(tmp_path)
    assert 60 < clock[0] < 62


KILL_SCRIPT = """
import os, signal, sys
from spot_jax import cli
from spot_jax.commands import doctor
from spot_jax.runtime import cluster
from spot_jax.runtime import hosts

def kill_one_process(*_):
    with cluster.join_cluster():
        hosts.run_on_primary_host(dict)
        if os.environ["SPOT_PROCESS_ID"] == sys.argv[1]:
            os.kill(os.getpid(), signal.SIGKILL)
        hosts.run_on_primary_host(dict)

doctor.run = kill_one_process
sys.exit(cli.main(["doctor"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed_index", ["0", "1"])
def test_surviving_process_exits_with_message_when_peer_is_killed(killed_index):
    command = [*TWO_PROCESS_COMMAND, "-c", KILL_SCRIPT, killed_index]
    env = CPU_ENVIRONMENT | {"SPOT_HEARTBEAT_SECONDS": "4"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert result.returncode not in (0, 1, 2)  # These would prevent a JobSet restart.
    assert "Lost contact" in result.stderr or "another task died" in result.stderr
    assert "Waiting up to 300 s (SPOT_JOIN_SECONDS) for all 2 processes" in result.stderr


def test_multi_process_job_without_distributed_flag_is_rejected(monkeypatch, capsys):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert cli.main(["doctor"]) == 1
    assert "one of a job's 4 processes. Give each --distributed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {}),
        (
            {
                "JAX_COORDINATOR_ADDRESS": "first:8476",
                "SPOT_NUM_PROCESSES": "4",
                "SPOT_PROCESS_ID": "3",
            },
            {
                "coordinator_address": "first:8476",
                "num_processes": 4,
                "process_id": 3,
                "cluster_detection_method": "deactivate",
            },
        ),
    ],
)
def test_cluster_detection_runs_only_without_process_variables(monkeypatch, variables, expected):
    calls = []

    def initialize(initialization_timeout, **options):
        assert initialization_timeout == 7
        cluster_options = {key: x for key, x in options.items() if "timeout" not in key}
        calls.append(cluster_options)
        raise ValueError("No cluster.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with cluster.join_cluster(False):
        assert not calls
    for name, value in (variables | {"SPOT_JOIN_SECONDS": "7"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SpotError, match=r"No cluster\. Outside a TPU pod"), cluster.join_cluster():
        pass
    assert calls == [expected]


def test_doctor_passes_and_leaves_no_files(tmp_path, capsys):
    assert cli.main(["doctor", "--hidden=8", f"--workdir={tmp_path}"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 5
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_detects_low_precision_matmul_and_invalid_workdir(tmp_path, capsys, monkeypatch):
    def compute_bfloat16_products(a, b):
        return dict.fromkeys(("float32", "bfloat16"), diagnostics.matmul(a, b, "bfloat16"))

    monkeypatch.setattr(diagnostics, "_compute_matmuls", compute_bfloat16_products)
    (tmp_path / "file").touch()
    assert cli.main(["doctor", "--hidden=8", f"--workdir={tmp_path / 'file'}"]) == 1
    assert "failed: matmul precision, save and restore." in capsys.readouterr().err


def test_device_out_of_memory_prints_remedy(monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Attempting to allocate 9.00G.")

    monkeypatch.setattr(doctor, "run", raise_out_of_memory)
    assert cli.main(["doctor"]) == 1
    assert "out of memory; lower" in capsys.readouterr().err


def test_package_imports_no_private_names():
    for path in (pods.ROOT / "spot_jax").rglob("*.py"):
        imports = re.findall(r"^\s*(?:from|import) (?!__future__).*", path.read_text("utf-8"), re.M)
        assert not [line for line in imports if re.search(r"[ .]_\w", line)], path
