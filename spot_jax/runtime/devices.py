"""The devices and library versions of a run."""

import platform
import re
from collections import Counter
from importlib import metadata
from pathlib import Path

import jax

import spot_jax

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "scipy")
# AMD architectures with bfloat16 matrix instructions: CDNA, and RDNA from version 3.
_ROCM_BFLOAT16_PATTERN = re.compile(r"gfx(908|90a|9[45]\w|1[12]\w\w)")


def select_matmul_dtype(precision: str) -> str:
    """The input dtype of large matmuls. `auto` is bfloat16 only with native hardware support."""
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        is_native = cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    elif device.platform == "tpu":
        is_native = True
    else:
        capability = str(getattr(device, "compute_capability", ""))  # Such as "9.0" or "gfx942".
        major = capability.partition(".")[0]
        is_native = (
            int(major) >= 8 if major.isdecimal() else bool(_ROCM_BFLOAT16_PATTERN.match(capability))
        )
    return "bfloat16" if is_native else "float32"


def describe_devices() -> list[dict[str, str]]:
    """The platform and kind of each device of the job."""
    return [{"platform": d.platform, "kind": d.device_kind} for d in jax.devices()]


def format_devices(devices: list[dict[str, str]]) -> str:
    """Formats the result of `describe_devices`, as in "8 x NVIDIA H100"."""
    counts = Counter(device["kind"] for device in devices)
    return ", ".join(f"{count} x {kind}" for kind, count in counts.items())


def get_versions() -> dict[str, str]:
    versions = {"spot_jax": spot_jax.__version__, "python": platform.python_version()}
    return versions | {name: metadata.version(name) for name in _LIBRARIES}
