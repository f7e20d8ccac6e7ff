import jax
import numpy as np
import pytest
import toy
from scipy.special import softmax
from scipy.stats import entropy
from single_task import compare_scores, fit_classifier

from spot_jax.classifiers.gate import EntropyGate
from spot_jax.core.types import Pool, Rows, Task

KEY = jax.random.key(0)
NUM_SEEN = 3


def sample_blobs(rng, labels):
    return (3 * np.eye(6)[labels] + 0.2 * rng.standard_normal((len(labels), 6))).astype(np.float32)


@pytest.fixture(scope="module", params=["default", "paper"])
def fitted_gate(request):
    """A gate fitted to padded rows and a pool whose dropped candidates come from a seen class."""
    rng, y = np.random.default_rng(0), np.arange(300) % NUM_SEEN
    task = Task(Rows.of(sample_blobs(rng, y), y, size=400), np.eye(5, dtype=np.float32), NUM_SEEN)
    task.rows.x[300:] = sample_blobs(rng, np.full(100, 3))
    labels = np.array([[3] * 8 + [0] * 24, [4] * 8 + [0] * 24])
    pool = Pool(sample_blobs(rng, labels.ravel()).reshape(2, 32, 6), np.array([3, 4]))
    overrides = (
        {"classifier__name": "softmax"}
        if request.param == "default"
        else {"classifier__learning_rate": 0.03}
    )
    inner = toy.make_recipe(request.param, **overrides).classifier
    gate = EntropyGate(dtype="float32", inner=inner, hidden=32, learning_rate=0.01)
    embedding, y = gate.fit_embedding(task), np.arange(100) % 5
    rows, pool, test_rows = (
        gate.embed(embedding, part) for part in (task.rows, pool, Rows.of(sample_blobs(rng, y), y))
    )
    task = task.replace(rows=rows)
    params = fit_classifier(gate, task, pool, (labels > 0).astype(np.float32))
    return gate, jax.tree.map(np.array, params), task, test_rows


def compute_outcomes(gate, params, task, rows):
    return compare_scores(*jax.device_get(jax.jit(gate.scores)(params, task, rows.x)), rows.y)


def compute_entropies(detector, x):
    for name in ("hidden", "second"):
        x = np.maximum(x @ detector[name]["kernel"].T + detector[name]["bias"], 0)
    logits = x @ detector["output"]["kernel"].T + detector["output"]["bias"]
    return entropy(softmax(logits.astype(np.float64), axis=1), axis=1)


def test_gate_separates_seen_and_unseen_rows(fitted_gate):
    unseen, seen = compute_outcomes(*fitted_gate).compute_generalised_accuracies(
        -np.log(NUM_SEEN) / 2
    )
    assert min(unseen, seen) > 95


def test_seen_margin_is_half_mean_entropy_minus_row_entropy(fitted_gate):
    _, params, task, test_rows = fitted_gate
    threshold = compute_entropies(params["detector"], task.rows.unpadded()[0]).mean() / 2
    expected = threshold - compute_entropies(params["detector"], test_rows.x)
    np.testing.assert_allclose(compute_outcomes(*fitted_gate).seen_margin, expected, atol=1e-5)


@pytest.mark.parametrize(("peak", "expected_margin"), [(0, 0.1 - np.log(NUM_SEEN)), (50, 0.1)])
def test_uniform_logits_route_to_unseen_and_peaked_logits_to_seen(
    fitted_gate, peak, expected_margin
):
    gate, params, task, test_rows = fitted_gate
    output = {"kernel": np.zeros((NUM_SEEN, 32)), "bias": peak * np.eye(NUM_SEEN)[0]}
    params = params | {"detector": params["detector"] | {"output": output}, "threshold": 0.1}
    result = compute_outcomes(gate, params, task, test_rows)
    np.testing.assert_allclose(result.seen_margin, expected_margin, atol=1e-5)
    np.testing.assert_allclose(
        result.compute_generalised_accuracies(0.0), (0, 100) if peak else (100, 0), atol=1e-6
    )
