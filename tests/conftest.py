import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# Before JAX is imported, here or in a child process: no accelerator is probed for unless
# JAX_PLATFORMS names one, and tests share one compilation cache.
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the one GPU.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = _cache.name  # In the default location, commands skip tracing.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/spot_jax/compiled"
    Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).mkdir(parents=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
if os.environ["JAX_PLATFORMS"] == "cpu":
    # These programs are tiny and run briefly. Unoptimised, they compile in a quarter of the time.
    _FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
    os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # So child processes match this one's results.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
os.environ["no_proxy"] = "127.0.0.1"
# Disables gcsfs's credential and cloud lookups. The tests serve a bucket on loopback.
os.environ.update(FSSPEC_GCS_TOKEN="anon", GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with the files of the toy benchmark."""
    import toy  # It imports JAX, which must follow the environment variables above.

    return toy.write_benchmark(tmp_path_factory.mktemp("data"))[0].parent


@pytest.fixture(scope="session", autouse=True)
def original_render_pdf():
    """Writes empty figure files, since drawing them takes a second for each of many runs."""
    from spot_jax.report.figures import render_pdf

    with mock.patch("spot_jax.report.figures.render_pdf", return_value=b""):
        yield render_pdf


@pytest.fixture
def real_figures(original_render_pdf, monkeypatch):
    monkeypatch.setattr("spot_jax.report.figures.render_pdf", original_render_pdf)


@pytest.fixture(params=["host", "device"])
def execution_path(request, monkeypatch):
    """Runs portable functions in NumPy, as toy data does, and then compiled, as large data does."""
    if request.param == "device":
        monkeypatch.setattr("spot_jax.core.mapping._MAX_HOST_BYTES", 0)
    return request.param
