"""Random zero-shot tasks that vary in size, noise, units and nonlinearity."""

import numpy as np

from spot_jax.core.types import Rows, Task
from spot_jax.data.dataset import Dataset

MAX_TRAINING_ROWS, TEST_ROWS = 8000, 3000


def simulate_task(index: int, seed: int = 0) -> tuple[str, Dataset]:
    """A description of the task `index`, and its data under `seed`."""
    rng = np.random.default_rng(index)

    def sample_size(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    class_count, rows_per_class = sample_size(4, 200), sample_size(2, 200)
    num_seen = class_count - max(2, class_count // 4)
    rows_per_class = min(rows_per_class, MAX_TRAINING_ROWS // num_seen)
    vector_width, width = int(rng.choice([4, 8, 24])), int(rng.choice([16, 48, 128]))
    residual, noise, drift = rng.choice([0, 0.3, 0.8]), rng.uniform(0.5, 3), rng.choice([0, 0, 10])
    nonlinearity = rng.choice(["linear", "tanh", "relu"])
    has_units, is_binary = rng.random(2) < [0.5, 0.3]

    rng = np.random.default_rng([index, seed])
    vectors = rng.standard_normal((class_count, vector_width))
    if is_binary and 2**vector_width > 4 * class_count:
        codes = rng.choice(2**vector_width, class_count, replace=False)
        vectors = 2.0 * (codes[:, None] >> np.arange(vector_width) & 1) - 1

    def project_randomly(x: np.ndarray, width: int) -> np.ndarray:
        return x @ rng.standard_normal((x.shape[1], width)) / np.sqrt(x.shape[1])

    hidden = np.tanh(1.5 * project_randomly(vectors, 64)) if nonlinearity == "tanh" else vectors
    means = project_randomly(hidden, width) + residual * rng.standard_normal((class_count, width))
    y = np.arange(num_seen).repeat(rows_per_class)
    test_y = np.arange(class_count).repeat(min(TEST_ROWS // class_count, 100))
    labels = np.append(y, test_y)
    x = means[labels] + noise * rng.standard_normal((len(labels), width))
    x += drift * project_randomly(rng.standard_normal((len(labels), 3)), width)
    x = np.maximum(x, 0) if nonlinearity == "relu" else x
    x *= 10.0 ** rng.integers(-2, 3, width) if has_units else 1
    task = Task(Rows.of(x[: len(y)], y), vectors.astype(np.float32), num_seen)
    description = (
        f"{class_count} classes x {rows_per_class} rows, widths {width} and {vector_width}, "
        f"{nonlinearity}, residual {residual}, noise {noise:.1f}, drift {drift}"
    )
    names = tuple(map(str, range(class_count)))
    return description, Dataset(task, Rows.of(x[len(y) :], test_y), names, ())
