import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from sklearn.metrics import balanced_accuracy_score, recall_score

from spot_jax.core.dense import linear
from spot_jax.core.metrics import Predictions, compute_harmonic_mean, compute_per_class_mean
from spot_jax.selection.network import attention


def test_metrics_match_worked_example():
    # Classes 0 and 1 are seen. Class 2 has three rows and class 3 has one.
    y = np.array([0, 0, 1, 2, 2, 2, 3])
    scores = np.array(
        [
            [5, 0, 0, 0],
            [2, 0, 1, 0],
            [3, 0, 0, 0],
            [0, 0, 4, 0],
            [3, 0, 2, 0],
            [0, 0, 1, 2],
            [0, 9, 0, 1],
        ],
        float,
    )
    outcomes = Predictions.from_scores(scores, scores[:, 2:]).compare_with_labels(y, 2)
    assert outcomes.compute_zsl_accuracy() == pytest.approx(100 * (2 / 3 + 1) / 2)
    assert outcomes.compute_generalised_accuracies(0.0) == pytest.approx((100 / 6, 50))
    assert outcomes.compute_generalised_accuracies(1.5) == pytest.approx((100 / 3, 25))
    assert compute_harmonic_mean(30.0, 60.0) == pytest.approx(40)
    assert compute_harmonic_mean(0.0, 0.0) == 0


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(7, 300, p=rng.dirichlet(np.full(7, 5)))
    scores, offset = rng.standard_normal((300, 7)) + np.eye(7)[y], rng.normal()
    predicted = (scores - offset * (np.arange(7) < 4)).argmax(1)
    expected = [
        100 * recall_score(y, predicted, labels=group_labels, average="macro")
        for group_labels in ([4, 5, 6], [0, 1, 2, 3])
    ]
    outcomes = Predictions.from_scores(scores, scores[:, 4:]).compare_with_labels(y, 4)
    assert outcomes.compute_generalised_accuracies(offset) == pytest.approx(expected)
    is_padding = np.arange(300) >= 250
    mean = compute_per_class_mean(predicted == y, y, 1.0 - is_padding, 9)
    assert mean == pytest.approx(balanced_accuracy_score(y[:250], predicted[:250]), abs=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize(("output_width", "input_width"), [(4, 5), (70, 1024)])
def test_dense_backward_pass_matches_analytic_gradient(dtype, tolerance, output_width, input_width):
    """The two shapes cover both operand layouts of `linear`."""
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.standard_normal((row_count, input_width), np.float32) for row_count in (6, output_width)
    )
    kernel /= input_width**0.5
    gradients = jax.jit(jax.grad(lambda *a: jnp.sin(linear(*a, dtype)).sum(), (0, 1)))(x, kernel)
    cotangent = np.cos(x @ kernel.T)
    for actual, expected in zip(gradients, (cotangent @ kernel, cotangent.T @ x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("chunk_count", [3, 12])  # 12 chunks are processed in blocks.
def test_selector_attention_and_derivatives_match_flax(chunk_count):
    rng = np.random.default_rng(chunk_count)
    inputs, tangents = (
        tuple(rng.standard_normal((3, chunk_count, 100, 8, 2), np.float32)) for _ in range(2)
    )
    inputs[0][0] *= 100  # Scores that overflow an unshifted softmax.

    def compute_derivatives(function, inputs, tangents):
        output, forward = jax.jvp(function, inputs, tangents)
        return output, forward, *jax.vjp(function, *inputs)[1](tangents[0])

    with jax.default_matmul_precision("highest"):
        actual_results, expected_results = (
            jax.jit(compute_derivatives, static_argnums=0)(function, inputs, tangents)
            for function in (attention, nn.dot_product_attention)
        )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
