import http.server
import io
import threading
import zipfile

import pytest
import toy

from spot_jax import cli
from spot_jax.config import resolve
from spot_jax.data.sources import load_dataset
from spot_jax.errors import MissingFilesError, SpotError


class ArchiveHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        body = self.server.body
        self.send_response(404 if self.path == "/absent" else 200)
        if self.path != "/truncated-without-length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.path == "/corrupt":
            index = body.index(b"trainval_loc")
            body = body[:index] + b"X" + body[index + 1 :]
        self.wfile.write(body[: len(body) // 2] if self.path.startswith("/truncated") else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        for path in toy.write_benchmark(tmp_path / "source"):
            zip_file.write(path, f"xlsa17/data/CUB/{path.name}")
            zip_file.write(path, f"xlsa17/data/APY/{path.name}")
        zip_file.writestr("xlsa17/data/SUN/res101.mat", "another data set")
        zip_file.writestr("xlsa17/data/CUB/../../../../outside", "not in the directory")
    with http.server.HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:
        server.body, server.request_count = archive.getvalue(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load_from_server(server, directory, path="/", download=True, **overrides):
    url = f"http://127.0.0.1:{server.server_port}{path}"
    return load_dataset(
        resolve(toy.make_config(data__dir=directory, data__url=url, **overrides)).data, download
    )


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_only_dataset_files_are_extracted_and_downloaded_once(server, tmp_path):
    for _ in range(2):
        assert load_from_server(server, tmp_path / "data" / "CUB").task.num_seen == toy.NUM_SEEN
    assert read_files(tmp_path / "data" / "CUB") == read_files(tmp_path / "source")
    assert server.request_count == 1
    assert not list(tmp_path.rglob("outside"))


def test_datasets_in_one_archive_share_download(server, tmp_path):
    for name in ("CUB", "APY"):
        load_from_server(server, tmp_path / name, data__archive_folder=f"xlsa17/data/{name}")
        assert read_files(tmp_path / name) == read_files(tmp_path / "source")
    assert server.request_count == 1


def test_corrupt_cached_archive_is_downloaded_again(server, tmp_path):
    load_from_server(server, tmp_path / "first")
    (archive_path,) = (tmp_path / "cache").rglob("*.zip")
    archive_path.write_bytes(server.body[:100])
    with pytest.raises(SpotError, match="Try again"):
        load_from_server(server, tmp_path / "second")
    load_from_server(server, tmp_path / "second")
    assert read_files(tmp_path / "second") == read_files(tmp_path / "source")


def test_download_flag_fetches_files_and_prints_progress(server, tmp_path, capsys):
    url = f"http://127.0.0.1:{server.server_port}/"
    # The workdir cannot be created, which ends the run after the data has been read.
    flags = ["--download", f"--workdir={tmp_path / 'source/res101.mat/run'}"]
    cli.main(["train", *toy.make_arguments(tmp_path / "CUB", data__url=url), *flags])
    assert f"{url}: MB 1/1" in capsys.readouterr().err
    assert read_files(tmp_path / "CUB") == read_files(tmp_path / "source")


def test_nothing_is_downloaded_without_flag(server, tmp_path):
    with pytest.raises(MissingFilesError):
        load_from_server(server, tmp_path / "CUB", download=False)
    assert server.request_count == 0


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/truncated", "connection was closed"),
        ("/truncated-without-length", "not a zip file"),
        ("/corrupt", "CRC"),
        ("/absent", "404"),
    ],
)
def test_failed_download_leaves_no_files_and_can_be_retried(server, tmp_path, path, cause):
    with pytest.raises(SpotError, match=cause):
        load_from_server(server, tmp_path / "CUB", path)
    assert read_files(tmp_path / "CUB") == {}
    assert {path.suffix for path in (tmp_path / "cache").rglob("*.*")} <= {".lock"}
    assert load_from_server(server, tmp_path / "CUB").task.num_seen == toy.NUM_SEEN


def test_existing_file_is_not_overwritten(server, tmp_path):
    features, splits = toy.write_benchmark(tmp_path / "CUB", toy.make_variables(seed=1))
    original_bytes = splits.read_bytes()
    features.unlink()
    load_from_server(server, tmp_path / "CUB")
    assert splits.read_bytes() == original_bytes


def test_error_names_file_missing_from_archive(server, tmp_path):
    with pytest.raises(SpotError, match=r"does not have:\n  res50\.mat"):
        load_from_server(server, tmp_path / "CUB", data__features="res50.mat")
