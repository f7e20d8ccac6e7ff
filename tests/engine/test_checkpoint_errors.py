"""`spot train` on a stored checkpoint that is corrupt, or that temporarily cannot be read."""

import errno
import os
import signal
from functools import partial
from pathlib import Path

import loops
import numpy as np
import orbax.checkpoint as ocp
import pytest
import toy

from spot_jax import cli
from spot_jax.engine import driver
from spot_jax.errors import Interrupted

INTERRUPTED_STATUS = 128 + signal.SIGTERM
STAGE_DIRECTORY = "run/checkpoints/outer/inner"


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs two nested stages, and returns the exit status and the inner stage's value, if reached.

    The inner stage is already stored with the value 1. If it is recomputed, its value is 2.
    """
    toy.write_benchmark(tmp_path)

    def run_command(new_value=2, completes_outer_stage=True):
        values = []

        def train_runs(runs):
            run_stage = partial(loops.persist_stage, runs[0].stages)

            def run_inner_stage():
                result = run_stage("outer/inner", lambda: {"value": np.full(500, new_value)})
                values.append(int(result["value"][0]))
                return {}

            run_stage("outer", run_inner_stage) if completes_outer_stage else run_inner_stage()
            raise Interrupted(signal.SIGTERM)

        monkeypatch.setattr(driver, "train_runs", train_runs)
        status = cli.main(["train", *toy.make_arguments(tmp_path), f"--workdir={tmp_path / 'run'}"])
        return status, values[0] if values else None

    assert run_command(1, completes_outer_stage=False) == (INTERRUPTED_STATUS, 1)
    return run_command


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("owner", "function_name", "error", "expected_status"),
    [
        (ocp.Checkpointer, "restore", MemoryError(), 1),
        (ocp.Checkpointer, "restore", ValueError("RESOURCE_EXHAUSTED: too many open files"), 1),
        (Path, "read_bytes", OSError(errno.EIO, "Input/output error"), 1),
        (Path, "read_bytes", OSError(errno.ESTALE, "Stale file handle"), 75),
        (os, "stat", OSError(errno.ESTALE, "Stale file handle"), 75),  # `is_file` suppresses it.
    ],
)
def test_read_error_is_raised_and_checkpoint_is_kept(
    train, tmp_path, monkeypatch, owner, function_name, error, expected_status
):
    expected_files = read_files(tmp_path / STAGE_DIRECTORY)
    original = getattr(owner, function_name)

    def fail_on_checkpoint(*arguments, **options):
        if any(f"{STAGE_DIRECTORY}/result" in str(argument) for argument in arguments):
            raise error
        return original(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, function_name, fail_on_checkpoint)
        assert train() == (expected_status, None)
    assert read_files(tmp_path / STAGE_DIRECTORY) == expected_files
    assert train() == (INTERRUPTED_STATUS, 1)


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"corrupt")])
def test_corrupt_checkpoint_is_moved_and_survives_cleanup(train, tmp_path, capsys, corrupt_file):
    corrupt_file(tmp_path / STAGE_DIRECTORY / "result/manifest.ocdbt")
    expected_files = read_files(tmp_path / STAGE_DIRECTORY)
    assert train() == (INTERRUPTED_STATUS, 2)
    (target,) = tmp_path.glob("run/set-aside/corrupt-*/outer/inner")
    assert read_files(target) == expected_files
    assert f"does not match its digest. It was moved to {target}" in capsys.readouterr().err
