from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
from scipy import optimize
from scipy.special import log_softmax, softmax
from scipy.stats import hmean
from single_task import build_pooled_task, compare_scores, fit_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid, NearestNeighbors

from spot_jax.classifiers import training, weighting
from spot_jax.classifiers.calibration import calibrate, is_clearly_better
from spot_jax.classifiers.ensemble import LinearEnsemble
from spot_jax.classifiers.linear import Discriminant
from spot_jax.classifiers.prototype import Prototype, estimate_vector_noise
from spot_jax.classifiers.reference import ReferenceSoftmax
from spot_jax.classifiers.softmax import Softmax
from spot_jax.classifiers.weighting import ScoredEpisode, fit_group_weights, fit_member_weights
from spot_jax.core.linear import normalize_rows
from spot_jax.core.metrics import Outcomes, compute_harmonic_mean
from spot_jax.core.softmax import AdamSchedule
from spot_jax.core.stages import Stages
from spot_jax.core.types import NO_ROWS, Pool, Rows, Selection, Task
from spot_jax.method.runs import PooledRun, ProjectedTask
from spot_jax.method.tuning import tune_classifiers

KEY = jax.random.key(0)


def build_problem(seed, width=6):
    """Builds three padded seen classes of unequal size, and a partly kept pool of two unseen."""
    rng = np.random.default_rng(seed)
    means, y = rng.standard_normal((5, width)), np.repeat([0, 1, 2], [40, 20, 10])
    x = normalize_rows(means[y] + 1.5 * rng.standard_normal((70, width)))
    candidates = normalize_rows(means[3:, None] + 1.5 * rng.standard_normal((2, 25, width)))
    keep = rng.random((2, 25)) < [[0.9], [0.5]]
    task = Task(Rows.of(x, y, 75), np.eye(5, dtype=np.float32), 3)
    pool = Pool(candidates.astype(np.float32), np.array([3, 4]))
    kept = np.concatenate([x, candidates[keep]]), np.concatenate([y, 3 + keep.nonzero()[0]])
    return task, pool, keep.astype(np.float32), kept


def tune_classifier(classifier, episodes):
    unused = dict.fromkeys(("real", "encodings", "generator_steps", "space_name"))
    unused |= {"scoring": [], "seen_episodes": []}
    recipe = SimpleNamespace(classifier=classifier)
    projected = {x.name: ProjectedTask(x.task, x.held_out, np.arange(5)) for x in episodes}
    run = PooledRun(None, recipe, Stages(0), reward=episodes, projected=projected, **unused)
    return tune_classifiers([run])[0].classifier


@pytest.mark.parametrize(("seed", "width"), [(0, 6), (1, 2), (2, 40)])
def test_balanced_softmax_matches_sklearn(seed, width):
    task, pool, keep, (x, y) = build_problem(seed, width)
    params = Softmax("float32", l2=0.01, steps=200).fit(KEY, task, pool, keep)
    reference = LogisticRegression(alpha=0.01, fit_intercept=False, tol=1e-10, max_iter=5000)
    reference.fit(x, y, sample_weight=1 / np.bincount(y)[y])
    np.testing.assert_allclose(params["kernel"], reference.coef_, atol=2e-3)


def test_minibatch_softmax_approximates_full_batch(monkeypatch):
    task, pool, keep, _ = build_problem(0)
    full_batch = Softmax("float32", 0.01, 200).fit(KEY, task, pool, keep)["kernel"]
    monkeypatch.setattr("spot_jax.classifiers.softmax._BATCH_SIZE", 25)
    batched = Softmax("float32", 0.01, 200).fit(KEY, task, pool, keep)["kernel"]
    assert 0 < np.linalg.norm(batched - full_batch) < 0.1 * np.linalg.norm(full_batch)


@pytest.mark.parametrize("count", [32, 128])
def test_softmax_refit_approximates_retraining(count):
    """It must reproduce most of the change that a selection causes, and none for the full pool."""
    rng = np.random.default_rng(count)
    means, y = 0.5 * rng.standard_normal((12, 64)), np.arange(8).repeat(30)
    x = normalize_rows(means[y] + rng.standard_normal((len(y), 64)))
    candidates = normalize_rows(means[8:, None] + rng.standard_normal((4, 256, 64)))
    task, pool = Task(Rows.of(x, y), np.eye(12), 8), Pool(np.float32(candidates), np.arange(8, 12))

    def fit_reference(count):
        labels = np.append(y, pool.classes.repeat(count))
        rows = np.vstack([x, *candidates[:, :count]])
        reference = LogisticRegression(alpha=0.01, fit_intercept=False, tol=1e-8)
        return reference.fit(rows, labels, sample_weight=1 / np.bincount(labels)[labels]).coef_

    classifier, full, expected = Softmax("float32", 0.01, 1), *map(fit_reference, (256, count))
    start = classifier.warm_start({"kernel": np.float32(full)}, task, pool)

    def refit(count):
        weight = np.tile(np.float32(np.arange(256) < count), (4, 1))
        return classifier.refit(start, KEY, task, pool, weight)["kernel"]

    error, change = (np.linalg.norm((x - expected)[8:]) for x in (refit(count), full))
    assert error < 0.35 * change
    np.testing.assert_allclose(refit(256), full, atol=1e-4)
    unbound, start = refit(count), classifier.bind_pool(start, task, pool)
    np.testing.assert_array_equal(refit(count), unbound)


def test_fit_in_class_blocks_matches_single_fit(monkeypatch):
    task, _, _, _ = build_problem(0)
    task = task.replace(class_vectors=np.eye(10, dtype=np.float32))
    pool = Pool(np.random.default_rng(0).standard_normal((7, 4, 6), np.float32), np.arange(3, 10))
    classifier = LinearEnsemble("float32", {"d": Discriminant("float32")}, {"d": 2.0}, 0.4)
    expected = fit_classifier(classifier, task, pool, np.ones((7, 4)))["kernel"]
    monkeypatch.setattr("spot_jax.classifiers.ensemble.MAX_BLOCK_CLASSES", 3)
    in_blocks = fit_classifier(classifier, task, pool, np.ones((7, 4)))
    np.testing.assert_allclose(in_blocks.pop("kernel"), expected, atol=1e-6)
    assert not in_blocks


def test_tuning_keeps_only_discriminant_above_max_block_classes():
    task, pool, _, (x, y) = build_problem(0)
    members = {"softmax": Softmax("float32", 0.01, 40), "discriminant": Discriminant("float32")}
    for num_unseen, expected in ((1024, list(members)), (1025, ["discriminant"])):
        classifier = LinearEnsemble("float32", members, {}, 0.4, num_unseen)
        tuned = tune_classifier(classifier, [build_pooled_task(task, pool, Rows.of(x, y))])
        assert sorted(tuned.members) == sorted(expected)


def test_discriminant_matches_cosine_to_sklearn_centroids():
    task, pool, keep, (x, y) = build_problem(0)
    classifier = Discriminant("float32")
    scores, _ = classifier.scores(classifier.fit(KEY, task, pool, keep), task, x)
    expected = cosine_similarity(x, NearestCentroid().fit(x, y).centroids_)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_prototype_ignores_dropped_candidates_and_high_ratio_favours_unseen():
    task, pool, keep, (x, y) = build_problem(0, width=40)

    @jax.jit
    def compute_scores(ratio, pool):
        classifier = Prototype("float32", ratio=ratio, vector_noise=0.1)
        return classifier.scores(classifier.fit(KEY, task, pool, keep), task, x)[0]

    baseline = compute_scores(1.0, pool)
    assert (baseline.argmax(axis=1) == y).mean() > 0.95
    corrupted = pool.replace(x=np.where(keep[..., None], pool.x, -pool.x))
    np.testing.assert_array_equal(compute_scores(1.0, corrupted), baseline)
    margins = [s[:, :3].max(1) - s[:, 3:].max(1) for s in (baseline, compute_scores(1000.0, pool))]
    assert margins[1].mean() < margins[0].mean() - 1


@pytest.mark.parametrize(
    ("shape", "tolerance"), [((2, 3), 1e-4), ((40, 85), 1e-4), ((900, 20), 0.03)]
)
def test_vector_noise_is_an_eighth_of_the_nearest_neighbour_distance(shape, tolerance):
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)
    distances, _ = NearestNeighbors(n_neighbors=1).fit(vectors).kneighbors()
    assert estimate_vector_noise(vectors) == pytest.approx(distances.mean() / 8, rel=tolerance)


def test_vector_noise_of_one_class_is_zero():
    assert estimate_vector_noise(np.ones((1, 4), np.float32)) == 0


def test_only_episodes_shorten_the_prototype_training():
    task, pool, _, (x, y) = build_problem(0)
    classifier, stages = Prototype("float32", 3.0, 0.1), Stages(0)
    pooled = build_pooled_task(task, pool, Rows.of(x, y))
    selection = Selection(pooled.full_pool_weights, pooled.full_pool_weights)

    def fit_kernel(is_shortened, is_episode):
        member = classifier.replace(is_shortened=is_shortened)
        fitted = pooled if is_episode else pooled.replace(held_out=NO_ROWS)
        request = training.FitRequest(member, stages, fitted, selection)
        return training.fit_classifiers([request])[0]["kernel"]

    np.testing.assert_array_equal(fit_kernel(False, True), fit_kernel(True, False))
    assert not np.allclose(fit_kernel(False, True), fit_kernel(False, False), atol=0.1)


def test_member_weights_recover_true_weights(execution_path, monkeypatch):
    monkeypatch.setattr(weighting, "_MAX_ROWS", 20_000)
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((3, 20_000, 6)).astype(np.float32)
    probabilities = softmax(2.0 * scores[0] + 0.5 * scores[1] + 0.3 * (np.arange(6) < 3), axis=1)
    y = (probabilities.cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1).clip(max=5)
    ((weights, _),) = fit_member_weights([[build_scored_episode(scores, y, 3)]])
    np.testing.assert_allclose(weights, [2, 0.5, 0], atol=0.06)


@pytest.mark.parametrize("shift", [0, -3])
def test_group_weights_recover_true_weights_of_unseen_and_seen_classes(shift, monkeypatch):
    """A constant added to the scores changes only the best offset."""
    monkeypatch.setattr(weighting, "_MAX_ROWS", 20_000)
    monkeypatch.setattr(weighting, "_MAX_ITERATIONS", 10)
    rng, expected = np.random.default_rng(0), np.array([[2.0, 0.5], [0.7, 1.5]])
    scores = rng.standard_normal((2, 20_000, 6)).astype(np.float32)
    logits = (scores * expected[[1, 1, 1, 0, 0, 0]].T[:, None]).sum(axis=0)
    y = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1).clip(max=5)
    episode = build_scored_episode(scores, y, 3)
    (actual,) = fit_group_weights([[build_scored_episode(scores + shift, y, 3)]])
    np.testing.assert_allclose(actual, expected, atol=0.08)

    members = {name: Discriminant("float32") for name in "ab"}
    tuning = {
        n: {"weight": u, "seen_weight": s} for n, (u, s) in zip("ab", expected.T, strict=True)
    }
    fits = {name: {"kernel": x} for name, x in zip("ab", episode.kernels, strict=True)}
    ensemble = LinearEnsemble("float32", members, {}, 0.4).tuned(tuning)
    kernel = ensemble.sum_fits(Task(episode.rows, np.eye(6), 3), fits)["kernel"]
    np.testing.assert_allclose(episode.rows.unpadded()[0] @ kernel.T, logits, atol=1e-5)


def build_scored_episode(scores, y, num_seen):
    """Concatenates `scores` [M, N, C] into rows; each kernel selects its member's columns."""
    member_count, _, class_count = scores.shape
    kernels = np.eye(member_count * class_count, dtype=np.float32)
    rows = Rows.of(np.hstack(scores), y, size=len(y) + 7)
    return ScoredEpisode(kernels.reshape(member_count, class_count, -1), rows, num_seen)


def test_batched_member_weights_match_scipy_minimize(execution_path):
    """The members are correlated, so the optimum of most runs has a weight at its lower bound."""
    rng, y = np.random.default_rng(0), np.arange(240) % 6
    is_unseen, runs, expected = y >= 3, [], []
    for _ in range(12):
        noise = rng.standard_normal((3, 240, 6)) * rng.uniform(0.05, 1, (3, 1, 1))
        noise += rng.standard_normal((240, 6))
        scores = noise + rng.uniform(0, 3, (3, 1, 1)) * np.eye(6)[y]
        scores /= scores.std(axis=2).mean(axis=1)[:, None, None]

        def compute_loss(point, scores=scores):
            logits = np.tensordot(point[:3], scores, 1) + point[3] * (np.arange(6) < 3)
            generalised = log_softmax(logits, axis=1)[np.arange(240), y]
            zsl = log_softmax(logits[is_unseen, 3:], axis=1)[np.arange(120), y[is_unseen] - 3]
            return 1e-4 * point @ point - generalised.mean() - zsl.mean()

        bounds = [*[(1e-3, None)] * 3, (None, None)]
        expected.append(optimize.minimize(compute_loss, np.ones(4), bounds=bounds, tol=1e-12).x[:3])
        runs.append([build_scored_episode(scores, y, 3)])
    weights = [fit.weights for fit in fit_member_weights(runs)]
    np.testing.assert_allclose(weights, expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("num_unseen", [0, 2])
def test_blockwise_predictions_match_argmax(execution_path, num_unseen, monkeypatch):
    monkeypatch.setattr(training, "_MAX_BLOCK_SCORES", 100)
    task, _, _, (x, y) = build_problem(0)
    task = task.replace(class_vectors=task.class_vectors[: 3 + num_unseen])
    kernel = np.random.default_rng(0).standard_normal((task.num_classes, 6), np.float32)
    request = training.ScoreRequest(
        Discriminant("float32"), {"kernel": kernel}, task, Rows.of(x, y)
    )
    (actual,), (seen, unseen) = training.predict_rows([request]), np.split(x @ kernel.T, [3], 1)
    np.testing.assert_array_equal(actual.seen, seen.argmax(axis=1))
    for classes in (actual.unseen, actual.zsl):
        np.testing.assert_array_equal(classes, 3 + unseen.argmax(axis=1) if num_unseen else -1)
    expected_margin = seen.max(axis=1) - unseen.max(axis=1, initial=-np.inf)
    np.testing.assert_allclose(actual.seen_margin, expected_margin, atol=1e-5)


def test_truncated_selection_gives_same_ensemble_kernel():
    task, pool, _, _ = build_problem(0)
    pool = pool.replace(x=np.tile(pool.x, (1, 8, 1)))
    keep = np.random.default_rng(0).random(pool.shape) < 0.1
    members = {"softmax": Softmax("float32", 0.01, 40), "discriminant": Discriminant("float32")}
    classifier = LinearEnsemble("float32", members, {"softmax": 2.0, "discriminant": 3.0}, 0.4)
    priority = np.random.default_rng(1).random(keep.shape)
    weight = Selection(keep, priority).sort_by_priority()[1]
    assert members["softmax"].get_fit_width(weight) < pool.shape[1]
    softmax_fit, means = (m.fit(KEY, task, pool, np.float32(keep)) for m in members.values())
    np.testing.assert_allclose(
        fit_classifier(classifier, task, pool, keep, priority)["kernel"],
        2 * softmax_fit["kernel"] + 3 * means["kernel"],
        atol=1e-4,
    )


@pytest.mark.parametrize("rescale", [False, True])
def test_reference_softmax_converges_to_sklearn(rescale):
    task, pool, keep, (x, y) = build_problem(0, width=3)
    classifier = ReferenceSoftmax("float32", 0.003, 12000, 25, 25, rescale)
    scores, zsl = classifier.scores(classifier.fit(KEY, task, pool, keep), task, x)
    # A real row weighs 1, and so does a kept candidate, unless its class is rescaled to 25.
    weight = np.where((y < 3) | (not rescale), 1, 25 / np.bincount(y)[y])
    for actual, rows in ((scores, y >= 0), (zsl, y >= 3)):
        reference = LogisticRegression(alpha=1e-8, tol=1e-10, max_iter=5000)
        reference.fit(x[rows], y[rows], sample_weight=weight[rows])
        np.testing.assert_allclose(jax.nn.softmax(actual), reference.predict_proba(x), atol=0.03)


@pytest.mark.parametrize("row_count", [3, 20, 26])  # Under 1, 1 and 1.5 unrolled iterations.
def test_unrolled_gpu_schedule_matches_cpu_schedule(row_count, monkeypatch):
    x = np.random.default_rng(0).random((row_count, 4), np.float32)
    arguments = KEY, Rows.of(x, np.arange(row_count) % 3), 3
    schedule = AdamSchedule(0.1, epochs=2, batch_size=5, dtype="float32")
    expected, _ = schedule.fit(*arguments)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    chex.assert_trees_all_close(schedule.fit(*arguments)[0], expected, atol=1e-5)


def test_zsl_softmax_uses_highest_priority_kept_candidates():
    task, pool, _, _ = build_problem(0)
    classifier = ReferenceSoftmax("float32", 0.01, 5, 25, 4)
    keep = np.tile(np.arange(25) >= 5, (2, 1))
    ordered = pool, keep, np.tile(np.arange(25.0), (2, 1))
    best = pool.replace(x=pool.x[:, :-5:-1]), np.ones((2, 4))
    chex.assert_trees_all_close(
        *(fit_classifier(classifier, task, *arguments)["zsl"] for arguments in (ordered, best))
    )


def test_reference_softmax_keeps_best_validation_epoch():
    task, pool, _, (x, y) = build_problem(0)
    classifier = ReferenceSoftmax("float32", 0.01, epochs=8, candidates=25, zsl_candidates=25)
    weight, episode = np.ones(pool.shape, np.float32), build_pooled_task(task, pool, Rows.of(x, y))
    _, epochs = classifier.fit_generalised(KEY, task, pool, weight, lambda params: params)
    predictions = (epochs["kernel"] @ x.T + epochs["bias"][..., None]).argmax(axis=1)
    h = [
        hmean(
            [recall_score(y, p, labels=classes, average="macro") for classes in ([0, 1, 2], [3, 4])]
        )
        for p in np.asarray(predictions)
    ]
    tuned = classifier.tuned(classifier.tune(KEY, [episode]))
    assert min(h) < h[tuned.kept_epoch - 1] == max(h)
    early, short = classifier.replace(kept_epoch=2), classifier.replace(epochs=2)
    chex.assert_trees_all_equal(
        *(c.fit(KEY, task, pool, weight)["generalised"] for c in (early, short))
    )


@pytest.mark.parametrize("seed", range(5))
def test_calibration_is_no_worse_than_grid_search(seed):
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(2):
        y = rng.integers(0, 6, 80)
        scores = rng.standard_normal((80, 6)) + 2 * np.eye(6)[y] + 3 * (np.arange(6) < 4)
        episodes.append(compare_scores(scores, scores[:, 4:], y))

    def compute_mean_h(offset):
        return np.mean(
            [
                compute_harmonic_mean(*episode.compute_generalised_accuracies(offset))
                for episode in episodes
            ]
        )

    fitted = calibrate(episodes)
    assert fitted.h == pytest.approx(compute_mean_h(fitted.offset))
    assert fitted.h >= max(map(compute_mean_h, np.linspace(-3, 9, 500))) - 1e-9
    assert 2 < fitted.offset < 4


def test_calibration_offset_is_midpoint_between_margins():
    scores = np.array([[9.0, 0.0], [3.0, 0.0]])
    fitted = calibrate([compare_scores(scores, scores[:, 1:], np.array([0, 1]))])
    assert fitted == pytest.approx((6, 100, 100))


def test_is_clearly_better_requires_consistent_gain_across_classes():
    y = np.repeat(np.arange(20), 10)

    def build_outcomes(correct_counts):
        is_correct = np.arange(200) % 10 < np.repeat(correct_counts, 10)
        return [
            Outcomes(y, y >= 10, is_correct & (y >= 10), is_correct, np.where(y >= 10, -1.0, 1.0))
        ]

    baseline = build_outcomes([5] * 20)
    even = build_outcomes([6] * 20)
    uneven = build_outcomes([10, 2] * 10)
    assert calibrate(even).validation_score == pytest.approx(calibrate(uneven).validation_score)
    assert is_clearly_better(even, baseline)
    assert not is_clearly_better(build_outcomes([10, 1] * 10), baseline)
    assert not is_clearly_better(baseline, even) and not is_clearly_better(baseline, baseline)
