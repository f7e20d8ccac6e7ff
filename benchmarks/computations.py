"""Times single computations in this process, beside the same work in PyTorch.

It needs `pip install ".[benchmarks]"` and no data. docs/speed.md says what is compared.
"""

import argparse
import itertools
import os
import sys

from spot_jax import environment

environment.prepare(cache=False)
# By default JAX preallocates most of the GPU's memory, which leaves too little for PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import torch
import torch_baseline
from harness import CheckParser
from stages import SIZES, STAGES, build_workloads
from workloads import (
    build_generator_workloads,
    compare_workloads,
    create_random_task,
    measure_peak_flops,
)

from spot_jax.config import load_config, resolve
from spot_jax.generators import GENERATORS, build_generator
from spot_jax.runtime.devices import select_matmul_dtype

# The widths of features and class vectors, and the number of seen classes.
DATASET_SIZES = {
    "cub": (2048, 312, 150),
    "awa": (2048, 85, 40),
    "sun": (2048, 102, 645),
    "flo": (2048, 1024, 82),
    "ucf101": (8192, 300, 51),
}


def compare_stages(options: argparse.Namespace) -> None:
    """Each training stage beside PyTorch, at the same precision, on a CPU or a GPU."""
    device = jax.devices()[0]
    if device.platform != {"cpu": "cpu", "cuda": "gpu"}[torch_baseline.DEVICE]:
        sys.exit(f"JAX is on {device.platform}, but PyTorch is on {torch_baseline.DEVICE}.")
    # Where the hardware lacks bfloat16, PyTorch takes many minutes in it.
    dtypes = dict.fromkeys(options.precisions or ("float32", select_matmul_dtype("auto")))
    peak_flops_by_dtype = {d: measure_peak_flops(d) for d in dtypes}
    compiled = options.compiled or device.platform == "gpu"
    print(f"{device.device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    for dtype, peak_flops in peak_flops_by_dtype.items():
        print(f"Matmul peak in {dtype}: {peak_flops / 1e12:.2f} TFLOP/s.", flush=True)
    for size, build_stage in itertools.product(options.sizes, map(STAGES.get, options.stages)):
        jax_ms, torch_ms = {}, {}
        for dtype, peak_flops in peak_flops_by_dtype.items():
            title = f"{build_stage.__doc__} ({size}, {dtype})"
            implementations = build_stage(SIZES[size], dtype)
            medians = compare_workloads(
                title, build_workloads(implementations, dtype, compiled), options.rounds, peak_flops
            )
            jax_ms[dtype], torch_ms[dtype] = medians.pop("spot_jax"), min(medians.values())
        ratios = [f"{torch_ms[dtype] / jax_ms[dtype]:.2f}x in {dtype}" for dtype in dtypes]
        if len(dtypes) > 1:
            ratios += [
                f"{min(torch_ms.values()) / min(jax_ms.values()):.2f}x at each side's best",
                f"{torch_ms['float32'] / jax_ms['bfloat16']:.2f}x for bfloat16 against float32",
            ]
        print(f"  Against the fastest PyTorch form: {', '.join(ratios)}", flush=True)


def time_generators(options: argparse.Namespace) -> None:
    """One training iteration of each generator at the reference size, in JAX only."""
    dtype = select_matmul_dtype(options.precision)
    peak_flops = measure_peak_flops(dtype)
    width, vector_width, num_seen = DATASET_SIZES[options.config]
    task = create_random_task(4 * num_seen, width, vector_width, num_seen)
    print(f"{jax.devices()[0].device_kind}, {dtype}: median (range) of an iteration")
    for name in options.names:
        config = load_config(f"{options.config}:paper")
        config.generator.name = name
        generator = build_generator(resolve(config).generator.to_dict(), dtype)
        for workload in build_generator_workloads(generator, task):
            compare_workloads(name, {"spot_jax": workload}, options.rounds, peak_flops)


def main() -> None:
    parser = CheckParser(__doc__)
    stages = parser.add_check("stages", compare_stages)
    stages.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    stages.add_argument("--sizes", nargs="+", choices=SIZES, default=["usual"])
    stages.add_argument("--precisions", nargs="+", choices=("float32", "bfloat16"))
    stages.add_argument("--compiled", action="store_true", help="time torch.compile on a CPU too")
    stages.add_argument("--rounds", type=int, default=3)
    generators = parser.add_check("generators", time_generators)
    generators.add_argument("names", nargs="*", default=list(GENERATORS))
    generators.add_argument("--config", choices=DATASET_SIZES, default="cub")
    generators.add_argument("--precision", choices=("auto", "float32", "bfloat16"), default="auto")
    generators.add_argument("--rounds", type=int, default=5)
    parser.run_check()


if __name__ == "__main__":
    main()
