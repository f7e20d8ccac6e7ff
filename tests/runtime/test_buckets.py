"""Workdirs and data under gs://, through gcsfs and a mock server on loopback."""

import errno
import itertools
import json
import os
import signal
import tempfile
import time
import zipfile
from functools import partial
from types import SimpleNamespace

import loops
import numpy as np
import pytest
import toy
from bucket import Bucket
from gcsfs import retry
from gcsfs.core import GCSFileSystem

from spot_jax import cli
from spot_jax.config import load_config, resolve
from spot_jax.data.sources import load_splits
from spot_jax.engine import driver
from spot_jax.errors import Interrupted, SpotError, StorageError, is_retriable
from spot_jax.job import train_and_evaluate
from spot_jax.runtime import hosts, lease, records, storage, workdir
from spot_jax.runtime.checkpoints import Checkpoints
from spot_jax.runtime.history import read_histories
from spot_jax.runtime.staging import load_splits_from_anywhere

LEASE_OBJECT = "run/.lease"
INTERRUPTED_STATUS = 128 + signal.SIGTERM


@pytest.fixture
def server(monkeypatch):
    with Bucket() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.address)
        assert GCSFileSystem(use_listings_cache=False).storage_options["token"] == "anon"
        yield server
        server.shutdown()


@pytest.fixture
def bucket(server):
    return storage.parse_location("gs://fake")


@pytest.mark.slow
def test_bucket_run_equals_local_run(bucket, server, tmp_path, monkeypatch):
    """With the default number of episodes, and a generator with more stages than the default."""
    toy.write_benchmark(tmp_path / "data/CUB")
    storage.copy(tmp_path / "data", bucket / "data")
    config, run_directory = toy.make_config(), bucket / "run"
    config.episodes = load_config("cub").episodes
    monkeypatch.setenv("SPOT_DATA_DIR", str(tmp_path / "data"))
    local_results = train_and_evaluate(config, tmp_path / "run")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setenv("SPOT_DATA_DIR", "gs://fake/data")
    server.requests.clear()

    assert train_and_evaluate(config, str(run_directory))["arms"] == local_results["arms"]
    assert (
        len(server.requests) - len(server.writes[LEASE_OBJECT]) <= 200
    )  # Renewals depend on time.
    assert all((np.diff(times) >= 1).all() for times in server.writes.values())
    assert (
        json.loads((run_directory / "results.json").read_bytes())["arms"] == local_results["arms"]
    )
    assert read_histories(run_directory) == read_histories(tmp_path / "run") != {}
    assert storage.list_names(run_directory / "tensorboard")
    assert not storage.list_names(tmp_path / "empty")
    config.seed = 1
    with pytest.raises(SpotError, match="gs://fake/run belongs to another run"):
        train_and_evaluate(config, str(run_directory))


def test_reading_stored_stage_takes_two_requests(bucket, server):
    with loops.open_stages(bucket / "run") as runner:
        computed = runner.train("toy", loops.create_counting_loop(5))
        assert storage.list_names(bucket / "run/checkpoints/toy") == ["result.zip"]
    with loops.open_stages(bucket / "run") as runner:
        server.requests.clear()
        assert runner.train("toy", loops.create_counting_loop(9))["count"] == computed["count"] == 5
    assert len(server.requests) == 2


def test_seconds_file_is_written_at_most_once_per_second(bucket, server):
    with loops.open_stages(bucket) as runner:
        for name in "abc":
            loops.persist_stage(runner, name, dict)
        runner.save_records(), runner.save_records()
    assert min(np.diff(server.writes["seconds.json"])) >= 1


def test_directory_checkpoint_in_bucket_requires_commit_marker(bucket, tmp_path):
    Checkpoints(tmp_path).write({"count": 3})
    storage.copy(tmp_path, bucket / "stage")
    checkpoints = Checkpoints(bucket / "stage")
    assert checkpoints.find_latest() == "result"
    assert checkpoints.read() == {"count": 3}
    (bucket / "stage/result/commit_success.txt").unlink()
    assert checkpoints.find_latest() is None
    checkpoints.write({"count": 4})
    storage.copy(bucket / "stage", tmp_path / "fetched")
    assert storage.list_names(tmp_path / "fetched") == ["result.zip"]
    assert checkpoints.read() == Checkpoints(tmp_path / "fetched").read() == {"count": 4}


def test_directory_markers_are_not_copied_as_files(bucket, server, tmp_path):
    server.objects |= {"data/": b"", "data/inner/": b"", "data/inner/a": b"a", "data/empty/": b""}
    assert storage.list_names(bucket / "data") == ["empty", "inner"]
    storage.copy(bucket / "data", tmp_path)
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"a"]


def test_missing_credentials_error_suggests_login(server, capsys):
    server.statuses = [401] * 9
    assert cli.main(["report", "gs://fake/run", "--out=gs://fake/page.html"]) == 1
    assert "gcloud auth" in capsys.readouterr().err


def test_transient_error_is_retried_and_permanent_error_is_not_corruption(bucket, server):
    checkpoints, server.statuses = Checkpoints(bucket / "stage"), [503]
    checkpoints.write({"count": 3})
    server.statuses = [401]
    with pytest.raises(StorageError, match="Status 401"):  # An OSError, which ends a sweep.
        checkpoints.read()


@pytest.fixture
def train(server, tmp_path, monkeypatch):
    """Runs `spot train` on gs://fake/run, with `callback(stages)` instead of the training."""
    toy.write_benchmark(tmp_path)

    async def skip_backoff(_seconds):
        pass

    def run_command(callback=lambda _: None):
        def train_runs(runs):
            callback(runs[0].stages)
            raise Interrupted(signal.SIGTERM)

        monkeypatch.setattr(driver, "train_runs", train_runs)
        return cli.main(["train", *toy.make_arguments(tmp_path), "--workdir=gs://fake/run"])

    monkeypatch.setattr(retry, "asyncio", SimpleNamespace(sleep=skip_backoff))
    monkeypatch.setattr(lease, "_POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(records, "_MIN_BUCKET_WRITE_INTERVAL_SECONDS", 0)
    return run_command


def write_foreign_lease(server, remaining_seconds):
    metadata = {"owner": "other-host", "expires_at": str(time.time() + remaining_seconds)}
    server.put_object(LEASE_OBJECT, metadata=metadata)


def test_second_job_is_rejected_until_first_job_exits(train, server, monkeypatch, capsys):
    monkeypatch.setattr(lease, "_RENEWAL_INTERVAL_SECONDS", 0.05)
    statuses = []
    assert train(lambda _: statuses.append(train())) == INTERRUPTED_STATUS
    assert statuses == [1]
    assert "gs://fake/run is in use by a running job" in capsys.readouterr().err
    assert LEASE_OBJECT not in server.objects
    assert train() == INTERRUPTED_STATUS


@pytest.mark.parametrize("remaining_seconds", [-1, 1e9])  # The second owner's clock is wrong.
def test_lease_of_killed_job_expires(train, server, monkeypatch, remaining_seconds):
    monkeypatch.setattr(lease, "_DURATION_SECONDS", 0.1)
    write_foreign_lease(server, remaining_seconds)
    owners = []
    assert (
        train(lambda _: owners.append(server.metadata[LEASE_OBJECT]["owner"])) == INTERRUPTED_STATUS
    )
    assert f"pid {os.getpid()}," in owners[0]


def test_job_that_lost_its_lease_modifies_nothing(train, server, monkeypatch, capsys):
    monkeypatch.setattr(lease, "_DURATION_SECONDS", 0)  # As after a long suspension.
    expected = {}

    def write_after_takeover(stages):
        write_foreign_lease(server, 60)
        server.put_object("run/checkpoints/toy/step-5.zip")
        expected.update({name: server.get_generation(name) for name in server.objects})
        loops.persist_stage(stages, "toy", dict)

    assert train(write_after_takeover) == 1
    assert {name: server.get_generation(name) for name in server.objects} == expected
    assert "lost its lease on gs://fake/run" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["takeover", "release", "expiry"])
def test_other_host_stops_writing_once_the_lease_is_lost(bucket, server, monkeypatch, change):
    monkeypatch.setattr(lease, "_MIN_REMAINING_SECONDS", 1e9)  # Every write reads the lease.
    write_foreign_lease(server, 60)
    with lease.watch_lease(bucket / "run", "other-host"):
        (bucket / "run/before").write_bytes(b"")
        if change == "takeover":
            server.put_object(
                LEASE_OBJECT, metadata=server.metadata[LEASE_OBJECT] | {"owner": "another-job"}
            )
        elif change == "release":
            del server.objects[LEASE_OBJECT]
        else:
            write_foreign_lease(server, -1)
        for write in (
            (bucket / "run/before").unlink,
            partial(Checkpoints(bucket / "run").write, {}),
        ):
            with pytest.raises(StorageError, match="no longer holds the lease") as raised:
                write()
            assert is_retriable(raised.value)
    assert set(server.objects) - {LEASE_OBJECT} == {"run/before"}


def test_secondary_host_lock_watches_lease_of_primary_host(bucket, server, monkeypatch):
    monkeypatch.setattr(hosts, "is_primary_host", lambda: False)
    monkeypatch.setattr(hosts, "run_on_primary_host", lambda _: "replaced-owner")
    write_foreign_lease(server, 60)
    identity = {"config": {}, "files": [], "started_on": {}}
    with (
        workdir.lock_workdir(bucket / "run", identity),
        pytest.raises(StorageError, match="no longer holds the lease"),
        workdir.lock_local_workdir(bucket / "run/points/base", identity),
    ):
        pass
    assert list(server.objects) == [LEASE_OBJECT]


def test_lease_is_acquired_when_response_to_its_write_is_lost(train, server, monkeypatch):
    build_response, write_counter = server.build_response, itertools.count()

    def drop_first_write_response(method, *request):
        response = build_response(method, *request)
        return (503, {}) if method == "POST" and next(write_counter) == 0 else response

    monkeypatch.setattr(server, "build_response", drop_first_write_response)
    assert train() == INTERRUPTED_STATUS
    assert LEASE_OBJECT in server.writes
    assert LEASE_OBJECT not in server.objects


@pytest.mark.parametrize(("http_status", "exit_status"), [(503, 75), (429, 75), (403, 1)])
def test_outage_exits_with_retriable_status(train, server, capsys, http_status, exit_status):
    def write_during_outage(stages):
        loops.persist_stage(
            stages, "toy", lambda: server.statuses.extend([http_status] * 100) or {}
        )

    assert train(write_during_outage) == exit_status
    assert "Traceback" not in capsys.readouterr().err


def test_invalid_archive_is_moved_and_recomputed(train, server):
    archive = "run/checkpoints/toy/result.zip"
    train_once = partial(
        train, lambda stages: loops.persist_stage(stages, "toy", lambda: {"count": 3})
    )
    assert train_once() == INTERRUPTED_STATUS
    truncated = server.objects[archive] = server.objects[archive][:-40]
    assert train_once() == INTERRUPTED_STATUS
    assert [x for name, x in server.objects.items() if "/set-aside/corrupt-" in name] == [truncated]
    assert Checkpoints(storage.parse_location("gs://fake/run/checkpoints/toy")).read() == {
        "count": 3
    }


def test_full_temporary_directory_keeps_checkpoint(train, server, monkeypatch, capsys):
    train_once = partial(
        train, lambda stages: loops.persist_stage(stages, "toy", lambda: {"count": 3})
    )
    assert train_once() == INTERRUPTED_STATUS
    expected = server.objects["run/checkpoints/toy/result.zip"]

    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", raise_no_space)
    assert train_once() == 1
    assert server.objects["run/checkpoints/toy/result.zip"] == expected
    assert "No space left on device" in capsys.readouterr().err


def test_downloaded_data_is_uploaded_to_bucket(bucket, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOT_DATA_DIR", "gs://fake/data/")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = toy.make_config(data__url=f"{server.address}/o/all.zip?alt=media")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in toy.write_benchmark(tmp_path):
            archive.write(path, f"{config.data.archive_folder}/{path.name}")
    server.objects["all.zip"] = (tmp_path / "all.zip").read_bytes()
    load_splits_from_anywhere(resolve(config).data, may_download=True)
    del server.objects["all.zip"]
    assert sorted(server.objects) == ["data/CUB/att_splits.mat", "data/CUB/res101.mat"]
    assert load_splits_from_anywhere(resolve(config).data).named_splits


def test_only_configured_files_are_fetched(bucket, tmp_path, monkeypatch):
    for number in (1, 2):
        toy.write_benchmark(tmp_path / f"split_{number}", toy.make_variables(number))
    storage.copy(tmp_path, bucket)
    copy, copied_paths = storage.copy, []
    monkeypatch.setattr(
        storage, "copy", lambda *paths: (copied_paths.append(paths[0]), copy(*paths))
    )

    def build_data_config(root):
        names = {"data__features": "split_1/res101.mat", "data__splits": "split_*/att_splits.mat"}
        return resolve(
            toy.make_config(**{key: f"{root}/{name}" for key, name in names.items()})
        ).data

    remote = load_splits_from_anywhere(build_data_config(bucket))
    local = load_splits(build_data_config(tmp_path))
    assert [path.name for path in copied_paths] == [
        "res101.mat",
        "att_splits.mat",
        "att_splits.mat",
    ]
    assert [split.name for split in remote.named_splits] == ["split_1", "split_2"]
    assert remote.named_splits[1].reference == "gs://fake/split_2/att_splits.mat"
    for remote_split, local_split in zip(remote.named_splits, local.named_splits, strict=True):
        assert remote_split.build_dataset().files == local_split.build_dataset().files
        np.testing.assert_array_equal(
            remote_split.build_dataset().test.x, local_split.build_dataset().test.x
        )


def test_missing_file_error_names_bucket_path(bucket):
    with pytest.raises(SpotError, match=r"res101\.mat, looked for in gs://fake/nothing"):
        load_splits_from_anywhere(resolve(toy.make_config(data__dir="gs://fake/nothing")).data)


def test_unsupported_url_scheme_is_rejected():
    with pytest.raises(SpotError, match="neither a local path nor a gs:// one"):
        storage.parse_location("ftp://fake/run")
