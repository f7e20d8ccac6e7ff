"""What a command sets up for each platform: XLA flags, devices, precision and the cache."""

import os
import subprocess
import sys
from compression import zstd
from importlib import metadata
from types import SimpleNamespace

import jax
import pytest

from spot_jax import cli, environment
from spot_jax.commands import doctor
from spot_jax.environment import compilation_cache
from spot_jax.runtime import devices

CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Returns the variables that a command sets for JAX, starting from the user's."""
    monkeypatch.setattr(doctor, "run", lambda *_: None)

    def run_with_variables(*arguments, **variables):
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), **variables})
        assert cli.main(["doctor", *arguments]) == 0
        return os.environ

    return run_with_variables


@pytest.fixture
def mock_machine(monkeypatch, tmp_path):
    def configure_machine(plugin=None, device=None):
        plugins = [SimpleNamespace(name=plugin)] if plugin else []
        monkeypatch.setattr(metadata, "entry_points", lambda group: plugins)
        monkeypatch.setattr(environment, "find_spec", lambda _: device == "TPU")
        for kind in ("NVIDIA", "TPU"):
            monkeypatch.setattr(environment, f"_{kind}_DEVICE_FILES", [tmp_path] * (device == kind))

    return configure_machine


@pytest.mark.parametrize(
    ("plugin", "device", "variables", "expected_prefixes"),
    [
        (None, None, {}, {"--xla_cpu"}),
        (None, "NVIDIA", {}, {"--xla_cpu"}),
        ("xla_cuda13", None, {}, {"--xla_cpu"}),
        ("xla_cuda13", "NVIDIA", {}, {"--xla_gpu"}),
        ("xla_cuda12", "NVIDIA", {"JAX_PLATFORMS": "cuda,cpu"}, {"--xla_gpu"}),
        ("xla_cuda12", "NVIDIA", {"JAX_PLATFORMS": "cpu"}, {"--xla_cpu"}),
        ("xla_cuda12", "NVIDIA", {"CUDA_VISIBLE_DEVICES": ""}, {"--xla_cpu"}),
        ("xla_rocm7", None, {}, set()),
        ("xla_rocm7", None, {"JAX_PLATFORMS": "gpu"}, set()),
        (None, "TPU", {}, set()),
        (None, None, {"JAX_PLATFORMS": "tpu,cpu"}, set()),
    ],
)
def test_xla_flags_are_set_only_for_backend_in_use(
    run_command, mock_machine, plugin, device, variables, expected_prefixes
):
    mock_machine(plugin, device)
    flags = run_command(**variables).get("XLA_FLAGS", "").split()
    assert {flag[: len("--xla_cpu")] for flag in flags} == expected_prefixes


def test_user_flags_take_precedence(run_command, mock_machine):
    mock_machine("xla_cuda13", "NVIDIA")
    user_flags = "--xla_dump_to=here --xla_gpu_autotune_level=4"
    expected = f"{user_flags} --xla_gpu_enable_triton_gemm=false"
    assert run_command(XLA_FLAGS=user_flags)["XLA_FLAGS"] == expected
    distributed_flags = run_command("--distributed", XLA_FLAGS=user_flags)["XLA_FLAGS"]
    assert distributed_flags == f"{expected} --xla_gpu_shard_autotuning=false"


@pytest.mark.parametrize(("version", "is_set"), [("0.12.2", True), ("0.12.99", False)])
def test_experimental_flag_needs_verified_jaxlib(run_command, monkeypatch, version, is_set):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    assert ("experimental" in run_command(JAX_PLATFORMS="cpu")["XLA_FLAGS"]) == is_set


@pytest.mark.parametrize(("core_count", "device_count"), [(1, "1"), (2, "2"), (64, "4")])
def test_cpu_device_count_follows_cores_unless_configured(
    run_command, monkeypatch, core_count, device_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    name = "JAX_NUM_CPU_DEVICES"
    assert run_command()[name] == device_count
    assert run_command(**{name: "3"})[name] == "3"
    assert name not in run_command("--distributed")
    assert name not in run_command(XLA_FLAGS="--xla_force_host_platform_device_count=8")


@pytest.mark.parametrize(
    ("capability", "expected_dtype"),
    [
        ("7.5", "float32"),
        ("10.0", "bfloat16"),
        ("gfx906", "float32"),
        ("gfx90a:sramecc+:xnack-", "bfloat16"),
        ("gfx942", "bfloat16"),
        ("gfx1030", "float32"),
        (None, "float32"),
    ],
)
def test_auto_precision_follows_gpu_architecture(monkeypatch, capability, expected_dtype):
    device = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert devices.select_matmul_dtype("auto") == expected_dtype


def test_distributed_job_has_no_default_cache(run_command, tmp_path):
    assert run_command()[CACHE_VARIABLE] == str(tmp_path / "spot_jax/compiled")
    assert CACHE_VARIABLE not in run_command("--distributed")
    assert run_command("--distributed", **{CACHE_VARIABLE: "shared"})[CACHE_VARIABLE] == "shared"


def test_default_cache_evicts_least_recently_used_entries(run_command, tmp_path, monkeypatch):
    directory, content = tmp_path / "spot_jax/compiled", zstd.compress(b"executable")
    directory.mkdir(parents=True)
    (directory / "notes-cache").write_text("Not an entry.")
    paths = [directory / f"jit_f-{index:064x}-cache" for index in range(3)]
    for path, access_time in zip(paths, (3000, 1000, 2000), strict=True):
        path.write_bytes(content)
        os.utime(path, (access_time, 0))
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 2 * len(content))
    run_command()
    assert [path.exists() for path in paths] == [True, False, True]
    assert (directory / "notes-cache").exists()
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 0)
    run_command(**{CACHE_VARIABLE: str(directory)})
    assert [path.exists() for path in paths] == [True, False, True]


def test_truncated_cache_entry_is_replaced_without_warning(tmp_path):
    """With real entries and flags, so that a change of either in JAX fails here."""
    script = "from spot_jax.environment import prepare; prepare(); import jax; jax.jit(abs)(-1.0)"
    variables = {CACHE_VARIABLE: str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def compile_in_subprocess():
        command = [sys.executable, "-W", "error::UserWarning", "-c", script]
        subprocess.run(command, env=os.environ | variables | {"JAX_PLATFORMS": "cpu"}, check=True)

    compile_in_subprocess()
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:-10])
    compile_in_subprocess()
    assert zstd.decompress(entry.read_bytes())
