"""Compares the image encoders with transformers or timm: their features, and their speed.

It needs `pip install ".[benchmarks]"`, and downloads the models. Both sides go from the same
JPEG files, which are cropped from scikit-learn's sample photographs, to the features.
"""

import argparse
import os
from pathlib import Path

from spot_jax import environment

environment.prepare(cache=False)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import numpy as np
from harness import build_parser, create_temporary_directory, parse_integers
from PIL import Image
from reference_encoders import load_image_reference
from sklearn.datasets import load_sample_images
from workloads import Workload, compare_workloads

from spot_jax.core.linear import normalize_rows
from spot_jax.data.table import concatenate_tables
from spot_jax.extract import load_encoder
from spot_jax.extract.default_models import SHARED_MODEL
from spot_jax.extract.encoders import run_encoder, warn_unreadable
from spot_jax.extract.samples import find_samples


def write_images(directory: Path, count: int) -> None:
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    for index in range(count):
        top, left = rng.integers(50), rng.integers(140)
        pixels = photographs[index % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)


def compare_encoders(name: str, directory: Path, options: argparse.Namespace) -> None:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    encoder = load_encoder("image", name, download=True, precision=options.precision)
    encode_batch = load_image_reference(name, options.precision, device)
    samples, features = find_samples(directory, "image"), {}

    def encode_with_flax() -> np.ndarray:
        return concatenate_tables(run_encoder(encoder, samples, 0, name, warn_unreadable)).x

    def encode_with_torch(size: int) -> np.ndarray:
        paths = [sample.content for sample in samples]
        return np.vstack([encode_batch(paths[n : n + size]) for n in range(0, len(paths), size)])

    def build_workload(label: str, encode, *arguments) -> dict[str, Workload]:
        def run(count: int) -> None:
            for _ in range(count):
                features[label] = normalize_rows(encode(*arguments))

        return {label: Workload(run)}

    workloads = build_workload("spot_jax", encode_with_flax)
    for size in options.batch_sizes:
        workloads |= build_workload(f"PyTorch, batches of {size}", encode_with_torch, size)
    title = f"{name}: {len(samples)} images in {options.precision}"
    compare_workloads(title, workloads, options.rounds)
    actual, reference, *_ = features.values()
    print(f"  Lowest cosine: {np.vecdot(actual, reference).min():.6f}")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("models", nargs="*", default=[SHARED_MODEL])
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--batch-sizes", type=parse_integers, default="4,32", help="PyTorch's")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with create_temporary_directory() as directory:
        write_images(directory, options.images)
        for name in options.models:
            compare_encoders(name, directory, options)


if __name__ == "__main__":
    main()
