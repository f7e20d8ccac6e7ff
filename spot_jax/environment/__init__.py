"""The environment variables that make a run fast. JAX and NumPy read them as they are imported."""

import contextlib
import os
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from spot_jax.environment import compilation_cache

_COMPILED_DIRECTORY = "compiled"
_MAX_CPU_DEVICES = 4  # Each holds a separate task, or a copy of the selector's episodes.
_NVIDIA_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg")  # The last is WSL's.
_TPU_DEVICE_FILES = ("/dev/accel0", "/dev/vfio")
# XLA aborts on an unknown flag, and any release may remove an experimental one.
_EXPERIMENTAL_FLAG_JAXLIB_VERSIONS = ("0.12.2",)


def prepare(distributed: bool = False, cache: bool = True) -> None:
    """Sets the command line's environment defaults. Call it before importing JAX or NumPy.

    Args:
      distributed: whether this is one of a job's processes, whose launcher sets the devices.
      cache: whether to keep compiled programs in the user's cache directory.
    """
    user_flags = os.environ.get("XLA_FLAGS", "")
    flags = _select_xla_flags(_detect_platform(), distributed)
    if added_flags := [
        f"--{name}={value}" for name, value in flags.items() if name not in user_flags
    ]:
        os.environ["XLA_FLAGS"] = " ".join([user_flags, *added_flags]).strip()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Idle threads spin on XLA's cores.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if not distributed and "xla_force_host_platform_device_count" not in user_flags:
        # Small matmuls parallelise poorly, so each core is a device that runs a separate task.
        os.environ.setdefault(
            "JAX_NUM_CPU_DEVICES", str(min(count_usable_cores(), _MAX_CPU_DEVICES))
        )
    if cache:
        with contextlib.suppress(OSError):  # A run also works without a writable cache.
            _prepare_compilation_cache(distributed)


def enable_program_cache() -> None:
    """Enables `core/program_cache.py`, if `prepare` chose the default cache directory.

    It stays disabled once JAX is imported, since the importer may have changed the traced code.
    """
    directory = get_cache_directory() / _COMPILED_DIRECTORY
    if os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(directory) and "jax" not in sys.modules:
        compilation_cache.set_program_directory(directory)


def count_usable_cores() -> int:
    """The number of cores in this process's CPU affinity, which a scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_cache_directory() -> Path:
    """The package's directory in the user's cache. It may not exist yet."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "spot_jax")


def _detect_platform() -> str:
    """Predicts JAX's default backend without importing it: "cpu", "cuda", or another name."""
    plugins = [entry.name for entry in metadata.entry_points(group="jax_plugins")]
    has_cuda_plugin = any("cuda" in name for name in plugins)
    requested = os.environ.get("JAX_PLATFORM_NAME") or os.environ.get("JAX_PLATFORMS", "")
    if platform := requested.partition(",")[0].strip().lower():
        if platform in ("cuda", "gpu"):
            return "cuda" if has_cuda_plugin else "gpu"
        return platform
    if find_spec("libtpu") and any(Path(name).exists() for name in _TPU_DEVICE_FILES):
        return "tpu"
    has_visible_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(
        Path(name).exists() for name in _NVIDIA_DEVICE_FILES
    )
    if has_cuda_plugin and has_visible_gpu:
        return "cuda"
    return next((name for name in plugins if "cuda" not in name), "cpu")


def _select_xla_flags(platform: str, distributed: bool) -> dict[str, str]:
    flags = {}
    if platform == "cuda":
        # Autotuning takes longer than a run. Triton's matmuls depend on it, so cuBLAS is used.
        flags["xla_gpu_autotune_level"] = "0"
        flags["xla_gpu_enable_triton_gemm"] = "false"
        if distributed:
            # A host with a cache hit never sends its shard of the results, so the others hang.
            flags["xla_gpu_shard_autotuning"] = "false"
    elif platform == "cpu":
        # XLA aborts once a device has waited a minute in a collective, as it may after Ctrl-Z.
        flags["xla_cpu_collective_call_warn_stuck_timeout_seconds"] = "86400"
        flags["xla_cpu_collective_call_terminate_timeout_seconds"] = "86400"
        if metadata.version("jaxlib") in _EXPERIMENTAL_FLAG_JAXLIB_VERSIONS:
            # YNNPACK's reductions raise the peak memory of cub:paper from 4.5 to 8.5 GB.
            flags["xla_cpu_experimental_ynn_fusion_type"] = "-reduce"
    return flags


def _prepare_compilation_cache(distributed: bool) -> None:
    """Only the default directory gets a size limit: another one may serve other programs too."""
    if (configured := os.environ.get("JAX_COMPILATION_CACHE_DIR")) is not None:
        if configured and "://" not in configured:
            compilation_cache.prune_cache(Path(configured), max_bytes=None)
    elif not distributed:  # Only process 0 writes entries, so a job must name a shared directory.
        directory = get_cache_directory() / _COMPILED_DIRECTORY
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        has_jax_limit = "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ
        max_bytes = None if has_jax_limit else compilation_cache.MAX_CACHE_BYTES
        compilation_cache.prune_cache(directory, max_bytes)
