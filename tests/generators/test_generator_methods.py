"""Method-specific behaviour, checked against NumPy on random weights and by ablation."""

import jax
import numpy as np
import pytest
import toy
from scipy.spatial.distance import pdist
from scipy.special import expit, log_softmax
from toy_generators import KEY, build_toy_generator, get_toy_task, train_toy_generator

from spot_jax.generators.adversarial import adapt_penalty_weight, compute_gradients
from spot_jax.generators.daa import mask_vectors
from spot_jax.generators.ffg import consistency_loss
from spot_jax.generators.free import centre_loss
from spot_jax.generators.gan_state import Batch
from spot_jax.generators.ggm import fit_two_way_regression
from spot_jax.generators.losses import gaussian_kl
from spot_jax.generators.nerenet import find_nearest_classes

NOISE_WIDTH = 4


def build_untrained(name, task=None, **overrides):
    """Returns a generator with the `paper` settings, random params for it, and a batch."""
    generator, rng = build_toy_generator(name, "paper", **overrides), np.random.default_rng(0)
    task = task or get_toy_task("paper")[0]
    loop = generator.loop(task, generator.fit_helpers(KEY, task))
    _, task, helpers = loop.step.args
    shapes = jax.eval_shape(generator.init, task, KEY)
    state = jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes)
    params = jax.tree.map(np.array, generator.collect_params(helpers, state))
    indices = np.array([30, 48, 31, 32, 33, 34])
    y = task.rows.y[indices]
    assert y[0] == y[1] != y[2]
    return generator, params, Batch(task.rows.x[indices], y, np.asarray(task.class_vectors)[y])


def zero_noise_weights(params):
    """Makes the decoder ignore its noise, so that NumPy can reproduce its output."""
    params["decoder"]["hidden"]["kernel"][:, :NOISE_WIDTH] = 0


def leaky_relu(x, slope=0.2):
    return np.where(x > 0, x, slope * x)


def apply_dense(layer, x):
    return x @ layer["kernel"].T + layer["bias"]


def apply_network(params, x, second_slope=0.2):
    for name, slope in (("hidden", 0.2), ("second", second_slope)):
        x = leaky_relu(apply_dense(params[name], x), slope) if name in params else x
    return apply_dense(params["output"], x)


def apply_decoder(params, vectors, noise=None, **options):
    noise = np.zeros((len(vectors), NOISE_WIDTH)) if noise is None else noise
    return apply_network(params["decoder"], np.hstack([noise, vectors]), **options)


def compute_scores(critic, x, vectors):
    return leaky_relu(x @ critic["w"].T + vectors @ critic["u"].T + critic["b"]) @ critic["v"]


def compute_cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def call_jitted(generator, method, *arguments):
    return jax.device_get(jax.jit(getattr(generator, method))(*arguments))


def assert_losses(losses, **expected):
    for name, value in expected.items():
        assert losses[f"{name}_loss"] == pytest.approx(value, rel=1e-3, abs=1e-6), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "weight", "term"),
    [
        ("wgan", "classification_weight", "classification"),
        ("cycle_wgan", "cycle_weight", "cycle"),
        ("f_vaegan", "reconstruction_weight", "reconstruction"),
        ("free", "centre_weight", "centre"),
        ("free", "attribute_weight", "cycle"),
        ("cmc_gan", "direction_weight", "direction"),
        ("cmc_gan", "cycle_weight", "cycle"),
        ("nerenet", "reconstruction_weight", "reconstruction"),
        ("daa", "group_weight", "group"),
        ("daa", "norm_weight", "norm"),
        ("bidir_gan", "cycle_weight", "cycle"),
        ("bidir_gan", "reconstruction_weight", "reconstruction"),
        ("od", "cosine_weight", "cosine"),
        ("od", "cycle_weight", "cycle"),
        ("ffg", "consistency_weight", "event"),
        ("ffg", "consistency_weight", "action"),
    ],
)
def test_loss_weight_lowers_its_term_and_changes_decoder(name, weight, term):
    strong, weak = 100.0, 1e-12
    (_, strong_params, strong_losses), (_, weak_params, weak_losses) = (
        train_toy_generator(name, vector_noise=0.0, **{weight: value}) for value in (strong, weak)
    )
    assert strong_losses[f"{term}_loss"] / strong < 0.9 * weak_losses[f"{term}_loss"] / weak
    # An auxiliary network could lower the term alone, so the decoder must have changed too.
    weights = [jax.tree.leaves(params["decoder"])[-1] for params in (strong_params, weak_params)]
    assert not np.allclose(*weights, atol=1e-3)


def test_wgan_adds_classification_loss_to_adversarial_loss():
    wgan, params, batch = build_untrained("wgan", classification_weight=0.5)
    zero_noise_weights(params)
    fake = np.maximum(apply_decoder(params, batch.vectors), 0)
    errors = -log_softmax(apply_dense(params["classifier"], fake), axis=1)[np.arange(6), batch.y]
    losses = call_jitted(wgan, "generator_losses", params, KEY, batch)
    assert len(losses) == 2
    adversarial = -compute_scores(params["critic"], fake, batch.vectors).mean()
    assert_losses(losses, adversarial=adversarial, classification=0.5 * errors.mean())


def test_wgan_trains_in_seen_span_and_returns_full_width_decoder():
    task, rng, span_params = get_toy_task("default")[0], np.random.default_rng(0), {}
    vectors = rng.standard_normal((25, 30), np.float32)
    wgan, task = build_toy_generator("wgan", noise=None), task.replace(class_vectors=vectors)

    def train(_, loop):
        shapes = jax.eval_shape(jax.device_put(loop).init, KEY)
        state = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), shapes)
        span_params.update(loop.result(state), vectors=loop.step.args[1].class_vectors)
        return loop.result(state)

    params, noise = wgan.fit(KEY, task, train), rng.standard_normal((25, 30))
    reduced = span_params["vectors"]
    assert reduced.shape == (25, toy.NUM_SEEN)
    actual = apply_decoder(params, vectors, noise)
    np.testing.assert_allclose(actual, apply_decoder(span_params, reduced, noise), atol=1e-3)
    # Distances between seen classes are preserved, in units of the jitter.
    assert params["jitter"] == pytest.approx(1.5 * vectors[:20].std(axis=0).mean())
    distances = pdist(reduced[:20]) / span_params["jitter"], pdist(vectors[:20]) / params["jitter"]
    np.testing.assert_allclose(*distances, rtol=1e-4)


def test_shared_fakes_meet_new_real_rows_of_their_own_classes(monkeypatch):
    wgan, task, calls = build_toy_generator("wgan"), get_toy_task("default")[0], []

    def record_inputs(self, task, params, state, key, batches, critic_batches):
        calls.append((batches.y, *critic_batches["critic"]))
        return state, {}

    monkeypatch.setattr(type(wgan), "_run_critic_steps", record_inputs)
    loop = wgan.loop(task, {})
    step = jax.jit(lambda loop, key: (loop.step(loop.init(key), key), calls.pop())[1])
    samples = [step(loop, key) for key in jax.random.split(KEY, 100)]
    y, real, fake, _ = (np.reshape(x, (100, 3, 32, -1)) for x in zip(*samples, strict=True))
    assert (y == y[:, :1]).all() and (fake == fake[:, :1]).all()
    assert (real[:, 0] != real[:, 1]).any(axis=2).mean() > 0.8
    # Every real row is equally likely, and padding is never drawn.
    rows, counts = np.unique(real.reshape(-1, real.shape[-1]), axis=0, return_counts=True)
    np.testing.assert_array_equal(rows, np.unique(task.rows.unpadded()[0], axis=0))
    assert counts.std() < 1.5 * np.sqrt(counts.mean())


def test_critic_has_separate_width_and_learning_rate():
    wgan, task, one = build_toy_generator("wgan"), get_toy_task("default")[0], np.float32(1)
    assert jax.eval_shape(wgan.init, task, KEY).networks["critic"].params["v"].shape == (16,)
    for name, factor in (("decoder", 1), ("critic", wgan.critic_rate_factor)):
        adam = wgan.optimizer(name, task)
        step = adam.update(one, adam.init(one))[0]
        assert step == pytest.approx(-factor * wgan.learning_rate, rel=1e-3)


@pytest.mark.parametrize("name", ["wgan", "cycle_wgan"])
def test_pretrained_network_has_no_optimizer_state(name):
    state = jax.eval_shape(build_toy_generator(name).init, get_toy_task("default")[0], KEY)
    assert state.networks.keys() == {"decoder", "critic"} and len(state.frozen) == 1


def test_cycle_wgan_regressor_recovers_class_vectors():
    cycle, params, batch = build_untrained("cycle_wgan", regressor_learning_rate=0.02)
    params |= call_jitted(cycle, "pretrain", KEY, get_toy_task("paper")[0])
    predicted = apply_network(params["regressor"], batch.x)
    assert np.square(predicted - batch.vectors).mean() < 0.2 * np.square(batch.vectors).mean()
    compute_losses = jax.jit(cycle.fake_losses)
    assert_losses(compute_losses(params, batch.x, batch._replace(vectors=predicted)), cycle=0)
    assert_losses(
        compute_losses(params, batch.x, batch._replace(vectors=predicted + 2)), cycle=0.01 * 4
    )


def test_cycle_wgan_learning_rates_decay_per_epoch():
    cycle = build_toy_generator(
        "cycle_wgan", "paper", rate_decay=1.0, critic_rate_decay=3.0, batch_size=200
    )
    # An epoch is two iterations, of three critic steps each. Adam's steps here equal its rate.
    for name, expected in (("decoder", [1, 1, 0.5]), ("critic", [10] * 6 + [2.5])):
        adam, one = cycle.optimizer(name, get_toy_task("paper")[0]), np.float32(1)
        opt_state, update = adam.init(one), jax.jit(adam.update)
        for multiple in expected:
            step, opt_state = update(one, opt_state)
            assert step == pytest.approx(-multiple * cycle.learning_rate, rel=1e-3)


@pytest.mark.parametrize("rectified", [True, False])
def test_f_vaegan_adds_evidence_lower_bound(rectified):
    vae, params, batch = build_untrained("f_vaegan", rectified=rectified, prior_fakes=not rectified)
    params["encoder"]["output"]["bias"][NOISE_WIDTH:] = -40  # A posterior with zero variance.
    heads = apply_network(params["encoder"], np.hstack([batch.x, batch.vectors]))
    mean, log_variance = np.split(heads, 2, axis=1)
    reconstructed = apply_decoder(params, batch.vectors, mean)
    errors = np.square(reconstructed - batch.x)
    if rectified:
        reconstructed = expit(reconstructed)
        errors = -batch.x * np.log(reconstructed) - (1 - batch.x) * np.log1p(-reconstructed)
    divergence = (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(1) / 2
    losses = call_jitted(vae, "generator_losses", params, KEY, batch)
    assert_losses(losses, reconstruction=errors.sum(1).mean(), kl=divergence.mean())
    adversarial_loss = -10 * compute_scores(params["critic"], reconstructed, batch.vectors).mean()
    assert np.isclose(losses["adversarial_loss"], adversarial_loss, rtol=1e-3) != vae.prior_fakes
    assert gaussian_kl(np.zeros(3), np.zeros(3)) == 0


def test_free_samples_in_unit_interval_without_encoder():
    free, params, metrics = train_toy_generator("free", "paper")
    assert "encoder" not in params
    x = call_jitted(free, "sample", params, KEY, 100 * get_toy_task("paper")[0].class_vectors)
    assert x.min() >= 0 and x.max() <= 1
    assert metrics["penalty_weight"] < 1


def test_penalty_weight_adapts_to_keep_penalty_near_1():
    weights = adapt_penalty_weight(np.array([11, 11, 11, 1e-6]), np.array([1.1, 1.02, 1.0, 0]))
    np.testing.assert_allclose(weights, [12.1, 11, 10, 1e-6], rtol=1e-6)


def test_free_refine_appends_refiner_activations():
    free, params, batch = build_untrained("free")
    hidden = leaky_relu(apply_dense(params["refiner"]["hidden"], batch.x))
    predicted = expit(apply_network(params["refiner"], batch.x)[:, : toy.NUM_ATTRIBUTES])
    expected = np.hstack([batch.x, hidden, predicted])
    np.testing.assert_allclose(free.refine(params, batch.x), expected, atol=1e-5)


def test_free_refine_scales_extra_columns_of_signed_rows():
    free, params, _ = train_toy_generator("free")
    x = get_toy_task("default")[0].rows.unpadded()[0]
    original, extra = np.split(np.asarray(free.refine(params, x)), [toy.WIDTH], axis=1)
    np.testing.assert_array_equal(original, x)
    assert np.linalg.norm(extra) == pytest.approx(free.refined_length * np.linalg.norm(x), 1e-3)


def test_free_centre_and_attribute_losses_match_numpy():
    free, params, batch = build_untrained("free", nearest_rival=True, margin=1.0)
    params["refiner"]["output"]["bias"][toy.NUM_ATTRIBUTES :] = -40  # No noise in â.
    m = apply_network(params["refiner"], batch.x)[:, : toy.NUM_ATTRIBUTES]
    distances = np.square(m[:, None] - params["centres"][None]).sum(2)
    hinges = [
        max(0, 1 + 0.8 * row[y] - 0.2 * np.delete(row, y).min())
        for row, y in zip(distances, batch.y, strict=True)
    ]
    error = expit(m) - batch.vectors
    cubes = (np.abs(error) ** 3).sum(1) / np.linalg.norm(error, axis=1)
    losses = call_jitted(free, "real_losses", params, KEY, batch)
    assert_losses(losses, centre=0.5 * np.mean(hinges), attribute=0.001 * cubes.mean())
    at_centre, negatives = np.zeros((2, 1)), np.array([[2.0], [1.0]])
    assert centre_loss(at_centre, at_centre, negatives, 2.0, 0.5).tolist() == [0, 1.5]


def test_cmc_gan_shifts_class_vector_by_residual_difference():
    cmc, params, batch = build_untrained("cmc_gan")
    shifts = call_jitted(cmc, "compute_shift", params, batch.vectors, batch.x)
    np.testing.assert_allclose(np.linalg.norm(shifts, axis=1), 0.3, rtol=1e-5)
    sample = jax.jit(cmc.sample)
    before = np.array(sample(params, KEY, batch.vectors))
    params["residuals"]["x"] *= -1
    assert np.abs(sample(params, KEY, batch.vectors) - before).max() > 1e-3

    cmc, _, metrics = train_toy_generator("cmc_gan")
    assert 1 - metrics["direction_loss"] / cmc.direction_weight > 0.1  # The mean cosine.
    assert metrics["regression_loss"] < 1  # Untrained, it is the vectors' squared norm, 4.


def test_nerenet_donors_are_nearest_other_classes():
    angles = np.radians([0, 10, 30, 100, 60])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.arange(1, 6)[:, None]
    nearest = jax.jit(find_nearest_classes, static_argnums=2)(vectors, vectors[:4], 5)
    assert nearest.tolist() == [[1, 2, 3], [0, 2, 3], [1, 0, 3], [2, 1, 0], [2, 3, 1]]


def test_nerenet_samples_residuals_only_from_donors():
    nerenet, params, batch = build_untrained("nerenet")
    vectors, sample = np.repeat(batch.vectors[:1], 64, axis=0), jax.jit(nerenet.sample)
    donors = np.argsort(-params["seen_vectors"] @ vectors[0])[1:6]
    rows, before = params["residuals"]["x"], np.array(sample(params, KEY, vectors))
    is_donor = np.isin(np.sort(get_toy_task("paper")[0].rows.unpadded()[1]), donors)
    rows[np.flatnonzero(~is_donor)] += 1
    np.testing.assert_array_equal(sample(params, KEY, vectors), before)
    rows[np.flatnonzero(is_donor)] += 1
    assert np.abs(sample(params, KEY, vectors) - before).max(axis=1).min() > 1e-3


def test_daa_masks_one_attribute_group_per_row():
    task = get_toy_task("paper")[0]
    task = task.replace(class_vectors=np.tile(task.class_vectors[:, :2], 2))
    daa, params, batch = build_untrained("daa", task, masked_weight=0.25)
    assert params["groups"].tolist() == [1, 2, 1, 2]
    variants = batch.vectors[0] * np.array([[1, 1, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0]])
    vectors = np.repeat(batch.vectors[:1], 3000, axis=0)
    np.testing.assert_array_equal(
        mask_vectors(vectors[:3], params["groups"], np.arange(3)), variants
    )

    zero_noise_weights(params)
    variant_fakes = np.maximum(apply_decoder(params, variants), 0)
    for fakes, expected in (
        (call_jitted(daa, "sample", params, KEY, vectors), [4 / 6, 1 / 6, 1 / 6]),
        (call_jitted(daa, "fakes", params, KEY, batch._replace(vectors=vectors)), [0.8, 0.1, 0.1]),
    ):
        frequencies = (
            np.isclose(fakes[:, None], variant_fakes[None], atol=1e-5).all(axis=2).mean(axis=0)
        )
        np.testing.assert_allclose(frequencies, expected, atol=0.03)


def test_daa_critic_scores_masked_fakes_with_unmasked_class_vector():
    daa, params, batch = build_untrained("daa", groups=1, classification_weight=0.0)
    zero_noise_weights(params)
    unmasked, zeroed = (
        np.maximum(apply_decoder(params, scale * batch.vectors), 0) for scale in (1, 0)
    )
    unmasked_log_probs, zeroed_log_probs = (
        log_softmax(apply_network(params["namer"], x), 1) for x in (unmasked, zeroed)
    )
    assert_losses(
        call_jitted(daa, "generator_losses", params, KEY, batch),
        adversarial=-compute_scores(params["critic"], unmasked, batch.vectors).mean(),
        masked=-0.01 * compute_scores(params["critic"], zeroed, batch.vectors).mean(),
        group=-0.01 * (unmasked_log_probs[:, 0] + zeroed_log_probs[:, 1]).mean() / 2,
    )


def test_bidir_gan_trains_on_both_cycle_losses():
    bidir, params, batch = build_untrained("bidir_gan")
    zero_noise_weights(params)
    predicted = apply_network(params["regressor"], batch.x)
    fake, reconstructed = (
        np.maximum(apply_decoder(params, vectors), 0) for vectors in (batch.vectors, predicted)
    )

    def compute_term_gradients(term):
        def compute_losses(params):
            return {term: bidir.generator_losses(params, KEY, batch)[term]}

        return compute_gradients(
            compute_losses, params, ("decoder", *bidir.roles().with_generator)
        )[0]

    for gradients in jax.jit(
        lambda: [
            compute_term_gradients("cycle_loss"),
            compute_term_gradients("reconstruction_loss"),
        ]
    )():
        assert all(np.any(gradients[name]["hidden"]["bias"]) for name in ("decoder", "regressor"))
    assert_losses(
        call_jitted(bidir, "generator_losses", params, KEY, batch),
        semantic=-compute_scores(params["semantic_critic"], predicted, np.zeros((6, 1))).mean(),
        regression=np.square(predicted - batch.vectors).sum(1).mean(),
        cycle=np.square(apply_network(params["regressor"], fake) - batch.vectors).sum(1).mean(),
        reconstruction=0.1 * np.linalg.norm(reconstructed - batch.x, axis=1).mean(),
    )
    _, params, metrics = train_toy_generator("bidir_gan")
    assert "regressor" not in params
    assert metrics["semantic_penalty"] < 0.5  # An untrained critic's is 1.


def test_ggm_regression_solves_sylvester_equation():
    rng = np.random.default_rng(0)
    targets, kernel = rng.standard_normal((9, 5)), rng.standard_normal((5, 5))
    w = fit_two_way_regression(targets, kernel, 0.1, 3.0)
    reverse = 3 / np.linalg.norm(targets, 2) ** 2
    left = reverse * targets @ targets.T @ w + w @ (kernel @ kernel.T + 0.1 * np.eye(5))
    np.testing.assert_allclose(left, (1 + reverse) * targets @ kernel.T, atol=1e-10)


def test_ggm_without_penalties_recovers_seen_class_moments():
    ggm, params, _ = train_toy_generator(
        "ggm", ridge=1e-9, reverse_weight=0.0, bandwidth=0.2, candidates=4000
    )
    task = get_toy_task("default")[0]
    x, y = task.rows.unpadded()
    samples = ggm.pool(params, KEY, task, np.array([0, 7])).x
    np.testing.assert_allclose(samples.mean(1), [x[y == 0][0], x[y == 7].mean(0)], atol=0.04)
    np.testing.assert_allclose(samples[1].std(0), x[y == 7].std(0), rtol=0.15)
    assert samples[0].std(0).min() > 0.1  # The class of one row.


def test_od_cosine_loss_aligns_fakes_with_same_class_only():
    od, params, batch = build_untrained("od")
    zero_noise_weights(params)
    fake = np.maximum(apply_decoder(params, batch.vectors, second_slope=0), 0)
    others = compute_cosines(fake, batch.x[[5, 0, 1, 2, 3, 4]])
    others[1] = 1 - others[1]  # The one pair of the same class.
    assert_losses(
        call_jitted(od, "generator_losses", params, KEY, batch),
        cosine=0.1 * (1 - compute_cosines(fake, batch.x) + others).mean(),
        cycle=0.01 * np.square(apply_network(params["regressor"], fake) - batch.vectors).mean(),
    )
    assert train_toy_generator("od")[2]["regression_loss"] < 0.3  # Untrained, it is 1.


def test_ffg_consistency_loss_is_invariant_to_negative_count():
    fake, real = np.array([[2.0, 0.0]]), np.array([[0.1, 1.0], [0.2, 1.0], [-0.3, 1.0]])
    scores = 10 * real[:, 0] / np.linalg.norm(real, axis=1)
    positive, negative = np.logaddexp(0, -scores[0]), np.logaddexp(0, scores[1:]).mean()
    loss, labels = jax.jit(consistency_loss), np.array([0, 1, 2])
    for rows in ([0, 1, 2], [0, 1, 2, 1, 2]):
        assert loss(fake, real[rows], labels[:1], labels[rows]) == pytest.approx(
            positive + negative
        )
    assert loss(fake, real[:1], labels[:1], labels[:1]) == pytest.approx(positive)


def test_ffg_description_changes_motion_but_not_content():
    base_task = get_toy_task("paper")[0]
    descriptions = 9 + base_task.class_vectors @ np.random.default_rng(0).random((4, 7), np.float32)
    task = base_task.replace(descriptions=descriptions)
    ffg, params, batch = build_untrained("ffg", task)
    assert ffg.notes(base_task) and not ffg.notes(task)
    np.testing.assert_allclose(np.linalg.norm(batch.vectors[:, 4:], axis=1), 1, rtol=1e-3)
    compute_levels, noise = jax.jit(ffg.compute_levels), np.ones((6, NOISE_WIDTH), np.float32)
    before, after = (
        compute_levels(params, noise, batch.vectors + b * (np.arange(11) >= 4)) for b in (0, 1)
    )
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [1, 0, 0]

    # A class without a description gets the one that its name predicts, which here is near its own.
    described, predicted, mismatched = (
        ffg.pool(params, KEY, task.replace(descriptions=variant), np.arange(20, 25)).x
        for variant in (descriptions, None, descriptions[::-1])
    )
    assert 0 < np.abs(predicted - described).mean() < 0.2 * np.abs(mismatched - described).mean()
