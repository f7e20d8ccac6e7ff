import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import own
import pytest
import toy

from spot_jax import cli
from spot_jax.config import resolve
from spot_jax.errors import Interrupted, SpotError
from spot_jax.runtime import workdir
from spot_jax.runtime.checkpoints import Checkpoints

# bfloat16 moments must survive a checkpoint too.
LONG_RUN_SETTINGS = {
    "generator__steps": 600,
    "selector__steps": 300,
    "precision": "bfloat16",
    "classifier__name": "discriminant",
    "episodes__reward": 1,
    "checkpoint_seconds": 0,
}


FULL_DISK = None  # Instead of a signal, the file size limit is set to 0.


def start_training(directory, *extra_arguments, stderr=subprocess.PIPE, min_compile_seconds=0):
    command = [
        sys.executable,
        "-m",
        "spot_jax.main",
        *toy.make_arguments(directory, **LONG_RUN_SETTINGS),
        *extra_arguments,
    ]
    env = os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": str(min_compile_seconds),
    }
    return subprocess.Popen(
        command, cwd=directory, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True
    )


def wait_for_path(process, directory, pattern):
    deadline = time.monotonic() + 300
    while True:
        try:
            if any(directory.glob(pattern)):
                return
        except FileNotFoundError:  # Pruned during the search.
            continue
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_untimed_results(path):
    results = json.loads(path.read_text())
    del results["seconds"]
    return results


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits a running process")
def test_run_interrupted_in_every_stage_equals_uninterrupted_run(tmp_path):
    toy.write_benchmark(tmp_path)
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 120))
    uninterrupted = start_training(tmp_path, "--workdir=uninterrupted", stderr=terminal_fd)
    os.close(terminal_fd)
    terminal_output = b""
    with os.fdopen(controller_fd, "rb", buffering=0) as reader:
        while b"selector/ppo: 100%" not in terminal_output:
            terminal_output += reader.read(4096)
        expected_table = uninterrupted.communicate()[0].partition("Report:")[0]
    assert b"<00:00" in terminal_output

    logs = ""
    for signal_number, expected_status, pattern in (
        (signal.SIGTERM, 143, "generator/scoring-0/adversarial/step-*[0-9]"),
        (signal.SIGKILL, -9, "generator/reward-0/adversarial/step-*[0-9]"),
        (FULL_DISK, 1, "generator/task/adversarial/step-*[0-9]"),
        (signal.SIGINT, 130, "selector/ppo/step-*[0-9]"),
        (signal.SIGKILL, -9, "selector-arm/result*"),
    ):
        process = start_training(tmp_path, min_compile_seconds=1e9)  # Avoids partial cache entries.
        wait_for_path(process, tmp_path, f"runs/*/checkpoints/{pattern}")
        if signal_number is FULL_DISK:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
        else:
            process.send_signal(signal_number)
        logs += process.communicate()[1]
        assert process.returncode == expected_status, logs
    assert start_training(tmp_path).communicate()[0].partition("Report:")[0] == expected_table

    (results_path,) = tmp_path.glob("runs/*/results.json")
    assert read_untimed_results(results_path) == read_untimed_results(
        tmp_path / "uninterrupted/results.json"
    )
    assert not list(results_path.parent.rglob("*tmp*"))
    for stage in ("scoring-0/adversarial", "reward-0/adversarial", "selector/ppo"):
        assert f"{stage}: resuming at step" in logs
    assert "File too large" in logs
    assert "Traceback" not in logs
    assert "%|" not in logs
    assert b"absl" not in terminal_output


def test_run_with_side_information_resumes_without_repeating_stages(tmp_path, monkeypatch):
    settings = own.SETTINGS | {"data.unlabelled": "test"}
    arguments = own.make_train_arguments(own.write_tables(tmp_path), settings=settings)
    write, written_paths = Checkpoints.write, []

    def write_and_interrupt(checkpoints, tree, name="result"):
        write(checkpoints, tree, name)
        written_paths.append(
            path := (checkpoints.directory / name).relative_to(tmp_path).as_posix()
        )
        if path.endswith("/side/policy/result") and written_paths.count(path) == 1:
            raise Interrupted(signal.SIGTERM)

    monkeypatch.setattr(Checkpoints, "write", write_and_interrupt)
    assert cli.main(arguments) == 143
    assert cli.main(arguments) == 0

    expected = read_untimed_results(results_path := tmp_path / "run/results.json")
    results_path.unlink()
    assert cli.main(arguments) == 0
    assert read_untimed_results(results_path) == expected
    assert [path for path in written_paths if written_paths.count(path) > 1] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("library", ["jaxlib", "tensorstore"])
def test_sigint_during_startup_exits_without_traceback(tmp_path, library):
    toy.write_benchmark(tmp_path)
    process = start_training(tmp_path)
    while library not in Path(f"/proc/{process.pid}/maps").read_text():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130


def create_identity(sha256="a" * 64, dtype="float32", **changes):
    files = ({"name": "res101.mat", "sha256": sha256, "bytes": 1},)
    return workdir.build_identity(resolve(toy.make_config(**changes)), files, {"dtype": dtype})


def read_json_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.json")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector__clip": 0.3}, "selector.clip: 0.15 there, 0.3 here"),
        ({"generator__name": "gaussian"}, "generator.name: wgan there, gaussian here"),
        ({"sha256": "b" * 64}, r"res101.mat \(SHA-256 a+\) there, res101.mat \(SHA-256 b+\) here"),
    ],
)
def test_workdir_of_different_run_is_rejected(tmp_path, changes, message):
    with workdir.lock_workdir(tmp_path, create_identity()):
        before = read_json_files(tmp_path)
    with (
        pytest.raises(SpotError, match=message),
        workdir.lock_workdir(tmp_path, create_identity(**changes)),
    ):
        pass
    assert read_json_files(tmp_path) == before
    assert workdir.get_default_workdir(create_identity()) != workdir.get_default_workdir(
        create_identity(**changes)
    )


def test_identity_ignores_data_directory_and_checkpoint_interval():
    assert create_identity(data__dir="old") == create_identity(
        data__dir="new", checkpoint_seconds=5
    )


def test_resume_on_different_machine_warns(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(workdir.log, "propagate", True)
    for dtype in ("float32", "bfloat16"):
        with workdir.lock_workdir(tmp_path, create_identity(dtype=dtype)):
            assert ("dtype: float32 there, bfloat16 here" in caplog.text) == (dtype == "bfloat16")


def test_locked_workdir_is_rejected(tmp_path):
    toy.write_benchmark(tmp_path)
    with workdir.lock_workdir(tmp_path / "run", create_identity()):
        process = start_training(tmp_path, "--workdir=run")
        assert "in use by a running job" in process.communicate()[1]
    assert process.returncode == 1


def test_unrelated_results_file_is_not_overwritten(tmp_path, capsys):
    toy.write_benchmark(tmp_path)
    (tmp_path / "results.json").write_text("user content")
    assert cli.main(["train", *toy.make_arguments(tmp_path), f"--workdir={tmp_path}"]) == 1
    assert "not this run's" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "user content"


def test_diverging_generator_fails_command(tmp_path, capsys):
    toy.write_benchmark(tmp_path)
    arguments = toy.make_arguments(tmp_path, generator__learning_rate=1e30)
    assert cli.main(["train", *arguments, f"--workdir={tmp_path / 'run'}"]) == 1
    assert "stage generator/scoring-0/adversarial turned NaN" in capsys.readouterr().err
    assert not (tmp_path / "run/results.json").exists()
