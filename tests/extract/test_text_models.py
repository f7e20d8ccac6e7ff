"""Text models' config and weight files, from a directory and from a hub on loopback."""

import hashlib
import http.server
import json
import threading

import numpy as np
import onnx
import pictures
import pytest
from huggingface_hub import constants

from spot_jax.cli import main
from spot_jax.data.table import read_table
from spot_jax.errors import SpotError
from spot_jax.extract import encode, load_encoder, rebuild_encoder

HUB_NAME, COMMIT = "nobody/no-model", "ab" * 20


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        self.server.requested_names.append(name)
        path = self.server.directory / name
        body = path.read_bytes() if path.is_file() else b""
        status = self.server.statuses.get(name, 200 if body else 404)
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def model_directory(tmp_path):
    return pictures.write_text_model(tmp_path / "model")


@pytest.fixture
def hub(model_directory, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.statuses, server.requested_names = model_directory, {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):  # Not the environment's.
            monkeypatch.setattr(constants, name, 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client's backoff.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_json_files(model_directory, files):
    for name, content in files.items():
        (model_directory / name).write_text(json.dumps(content))


def externalize_weights(model_directory, location):
    path = model_directory / "onnx/model.onnx"
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location=location, size_threshold=0
    )
    return path.with_name(location)


def assert_mean_of_words(actual, words):
    expected = pictures.make_word_vectors()[[pictures.WORDS.index(word) for word in words]].sum(
        axis=0
    )
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)


def test_hub_is_contacted_only_with_download(hub, tmp_path, capsys):
    (tmp_path / "classes.csv").write_text("label,text\nhot,red\n")
    command = ["extract", f"--classes={tmp_path}/classes.csv", f"--text-model={HUB_NAME}"]
    command += [f"--out={tmp_path}/out", "--overwrite"]
    assert main(command) == 1
    assert "Add --download" in capsys.readouterr().err
    assert hub.requested_names == []
    assert main([*command, "--download"]) == 0
    hub.requested_names.clear()
    assert main(command) == 0
    assert hub.requested_names == []


@pytest.mark.parametrize("location", ["model.onnx_data", "weights.bin"])
def test_external_data_is_downloaded(hub, model_directory, location):
    externalize_weights(model_directory, location)
    record = load_encoder("text", HUB_NAME, download=True).record
    assert_mean_of_words(encode(record, ["red disc"]).x[0], ["red", "disc"])


def test_external_data_may_be_a_symlink_to_another_directory(model_directory, tmp_path):
    """The hub's cache stores large files this way."""
    path = externalize_weights(model_directory, "model.onnx_data")
    path.symlink_to(path.rename(tmp_path / "blob"))
    assert_mean_of_words(
        encode(load_encoder("text", str(model_directory)).record, ["red"]).x[0], ["red"]
    )


def test_changed_external_data_is_rejected(model_directory):
    path = externalize_weights(model_directory, "model.onnx_data")
    record = load_encoder("text", str(model_directory)).record
    unhashed_record = {key: value for key, value in record.items() if key != "external_data"}
    assert_mean_of_words(encode(unhashed_record, ["red"]).x[0], ["red"])
    path.write_bytes((-pictures.make_word_vectors()).tobytes())
    with pytest.raises(SpotError, match=r"another encoder.*external_data"):
        rebuild_encoder(record)


def test_external_data_outside_the_directory_is_rejected(model_directory):
    externalize_weights(model_directory, "xx_weights")
    path = model_directory / "onnx/model.onnx"
    path.write_bytes(path.read_bytes().replace(b"xx_weights", b"../weights"))
    with pytest.raises(SpotError, match="outside its directory"):
        load_encoder("text", str(model_directory))


def test_server_error_does_not_drop_the_prompt(hub, model_directory):
    name = "config_sentence_transformers.json"
    write_json_files(
        model_directory, {name: {"prompts": {"q": "black "}, "default_prompt_name": "q"}}
    )
    hub.statuses[name] = 500
    with pytest.raises(SpotError, match=rf"Could not fetch {name}.*500"):
        load_encoder("text", HUB_NAME, download=True)
    with pytest.raises(SpotError, match=f"{name} has not been downloaded"):
        load_encoder("text", HUB_NAME)
    hub.statuses.clear()
    record = load_encoder("text", HUB_NAME, download=True).record
    assert_mean_of_words(encode(record, ["red"]).x[0], ["black", "red"])


def test_unstated_pooling_is_an_error(model_directory):
    (model_directory / "1_Pooling/config.json").unlink()
    with pytest.raises(SpotError, match="--text-pooling"):
        load_encoder("text", str(model_directory))
    record = load_encoder("text", str(model_directory), pooling="cls").record
    assert_mean_of_words(encode(record, ["red disc"]).x[0], ["red"])


def test_overrides_do_not_hide_an_unsupported_module(model_directory):
    write_json_files(
        model_directory, {"modules.json": [{"type": "models.Dense", "path": "2_Dense"}]}
    )
    with pytest.raises(SpotError, match="Dense module"):
        load_encoder("text", str(model_directory), pooling="mean", prefix="")


@pytest.mark.parametrize(
    ("max_seq_length", "model_max_length", "max_position_embeddings", "expected"),
    [(2, 512, 512, 2), (4000, 512, 8192, 4000), (None, 3, 512, 3), (None, 10**30, 300, 300)],
)
def test_token_limit_follows_the_config(
    model_directory, max_seq_length, model_max_length, max_position_embeddings, expected
):
    files = {
        "sentence_bert_config.json": {"max_seq_length": max_seq_length},
        "tokenizer_config.json": {"model_max_length": model_max_length},
        "config.json": {"max_position_embeddings": max_position_embeddings},
    }
    write_json_files(model_directory, files)
    words = ["red"] * (expected - 1) + ["blue", "green"]
    vectors = encode(load_encoder("text", str(model_directory)).record, [" ".join(words), "disc"]).x
    assert_mean_of_words(vectors[0], words[:expected])
    assert_mean_of_words(vectors[1], ["disc"])


def test_token_limit_can_be_overridden(model_directory, tmp_path):
    (tmp_path / "classes.csv").write_text("label,text\nhot,red disc\n")
    arguments = [f"--classes={tmp_path}/classes.csv", f"--text-model={model_directory}"]
    assert main(["extract", *arguments, "--text-max-tokens=1", f"--out={tmp_path}/out"]) == 0
    assert_mean_of_words(read_table(tmp_path / "out/classes.parquet").x[0], ["red"])


def test_do_lower_case_is_applied(model_directory):
    tokenizer = json.loads((model_directory / "tokenizer.json").read_text()) | {"normalizer": None}
    files = {"tokenizer.json": tokenizer, "sentence_bert_config.json": {"do_lower_case": True}}
    write_json_files(model_directory, files)
    assert_mean_of_words(
        encode(load_encoder("text", str(model_directory)).record, ["RED"]).x[0], ["red"]
    )


def test_record_keeps_its_token_limit_and_pooling(model_directory):
    record = load_encoder("text", str(model_directory)).record
    (model_directory / "1_Pooling/config.json").unlink()
    write_json_files(model_directory, {"sentence_bert_config.json": {"max_seq_length": 1}})
    assert_mean_of_words(encode(record, ["red disc"]).x[0], ["red", "disc"])
