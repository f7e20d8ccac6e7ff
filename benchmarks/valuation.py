"""Compares `knn_shapley` and `influence` with pyDVL's, in values and in time, on a simulated pool.

  python benchmarks/valuation.py PYTHON

PYTHON is an interpreter that has pyDVL and PyTorch. Both sides get the same fitted softmax. Times
are the best of three, or of one for pyDVL's KNN-Shapley, so they exclude compilation.
"""

import subprocess
import timeit
from functools import partial
from pathlib import Path

import jax
import numpy as np
from harness import build_parser, create_temporary_directory, print_metrics
from sklearn.linear_model import LogisticRegression

from spot_jax.core.linear import normalize_rows
from spot_jax.core.types import Rows
from spot_jax.selection.valuation import compute_influence, compute_knn_shapley

L2, NEIGHBOUR_COUNT, VALIDATION_ROWS = 0.01, 10, 32


def sample_rows(rng: np.random.Generator, means: np.ndarray, count: int) -> Rows:
    """`count` unit rows around each of the `means`, with weights that sum to 1 in each class."""
    y = np.repeat(np.arange(len(means)), count)
    x = normalize_rows(means[y] + rng.standard_normal(means[y].shape))
    return Rows(x.astype(np.float32), y, np.full(len(y), 1 / count, np.float32))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("python")
    parser.add_argument("--shape", type=int, nargs=3, default=(50, 512, 512), help="C K d")
    options = parser.parse_args()
    (class_count, pool_size, width), rng = options.shape, np.random.default_rng(0)
    means = 0.2 * rng.standard_normal((class_count, width))
    rows, validation = (sample_rows(rng, means, count) for count in (pool_size, VALIDATION_ROWS))
    model = LogisticRegression(alpha=L2, fit_intercept=False).fit(rows.x, rows.y, rows.weight)
    kernel = model.coef_.astype(np.float32)
    with create_temporary_directory() as directory:
        paths = directory / "task.npz", directory / "results.npz"
        arrays = {
            "x": rows.x,
            "y": rows.y,
            "validation_x": validation.x,
            "validation_y": validation.y,
        }
        np.savez(paths[0], **arrays, kernel=kernel, l2=L2, neighbour_count=NEIGHBOUR_COUNT)
        script = Path(__file__).with_name("pydvl_baseline.py")
        subprocess.run([options.python, script, *paths], check=True)
        expected = dict(np.load(paths[1]))
    pools = (x.x.reshape(class_count, -1, width) for x in (rows, validation))
    calls = {
        "knn_shapley": partial(jax.jit(compute_knn_shapley), *jax.device_put(list(pools))),
        "influence": partial(
            jax.jit(compute_influence), *jax.device_put((kernel, rows, validation)), L2
        ),
    }
    for name, call in calls.items():
        error = np.linalg.norm(np.ravel(call()) - expected[name]) / np.linalg.norm(expected[name])
        seconds = min(
            timeit.repeat(lambda call=call: call().block_until_ready(), number=1, repeat=3)
        )
        baseline = expected[f"{name}_seconds"]
        metrics = {"s": seconds, "pyDVL s": baseline, "ratio": baseline / seconds}
        print_metrics(name, metrics | {"relative error": error})


if __name__ == "__main__":
    main()
