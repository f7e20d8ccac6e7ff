"""Selection from unlabelled rows, outside candidates and examples."""

import json

import numpy as np
import pandas as pd
import pytest
import toy
from scipy import special
from single_task import build_pooled_task
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from spot_jax import ZeroShotClassifier
from spot_jax.cli import main
from spot_jax.core.device_arrays import download
from spot_jax.core.linear import normalize_rows
from spot_jax.core.mapping import map_portable, map_runs
from spot_jax.core.stacks import flatten_call
from spot_jax.core.types import Pool, Rows, Selection, Task
from spot_jax.data import side as side_data
from spot_jax.data.custom import dataset_from_tables
from spot_jax.data.table import Table
from spot_jax.side import episodes, policy, rule
from spot_jax.side.episodes import SimulatedEpisode, SimulationConfig
from spot_jax.side.means import Totals, compute_kept_means, compute_posterior, create_prior
from spot_jax.side.pool import build_joint_pools
from spot_jax.side.rows import CANDIDATES, EXAMPLES, UNLABELLED, SideRows, pack_groups
from spot_jax.side.rule import SideRule

NUM_SEEN, NUM_UNSEEN, WIDTH = 25, 5, 48
SETTINGS = {
    "precision": "float32",
    "generator.name": "gaussian",
    "generator.candidates": 128,
    "episodes.reward": 2,
    "selector.name": "auto",
    "classifier.name": "discriminant",
}
RNG = np.random.default_rng(0)
VECTORS = RNG.standard_normal((NUM_SEEN + NUM_UNSEEN, 8))
# The class vectors explain only part of the class means.
MEANS = VECTORS @ RNG.standard_normal((8, WIDTH)) / 8**0.5 + RNG.standard_normal((30, WIDTH))
NAMES = np.array([f"c{number}" for number in range(len(VECTORS))])


def sample_rows(classes, count, seed):
    y = np.repeat(classes, count)
    return MEANS[y] + 1.6 * np.random.default_rng(seed).standard_normal((len(y), WIDTH)), y


ALL_CLASSES = np.arange(NUM_SEEN + NUM_UNSEEN)
UNSEEN_CLASSES = np.arange(NUM_SEEN, NUM_SEEN + NUM_UNSEEN)
TRAIN_DATA = sample_rows(ALL_CLASSES[:NUM_SEEN], 40, 1)
TEST_DATA = sample_rows(ALL_CLASSES, 30, 2)
UNLABELLED_DATA = sample_rows(ALL_CLASSES, 30, 3)


def write_csv(path, x, y=None, **columns):
    labels = {} if y is None else {"label": NAMES[y]}
    pd.DataFrame(x).add_prefix("f").assign(**labels, **columns).to_csv(path, index=False)
    return path


def run_training(directory, test_data=TEST_DATA, **settings):
    directory.mkdir(exist_ok=True)
    write_csv(directory / "features.csv", *TRAIN_DATA)
    write_csv(directory / "classes.csv", VECTORS, ALL_CLASSES)
    write_csv(directory / "test.csv", *test_data)
    overrides = SETTINGS | {"data.dir": directory} | {f"data.{k}": x for k, x in settings.items()}
    arguments = [f"--config.{key}={value}" for key, value in overrides.items()]
    assert main(["train", "--config=custom", f"--workdir={directory / 'run'}", *arguments]) == 0
    return json.loads((directory / "run/results.json").read_text())


def compute_h(labels):
    is_correct = np.asarray(labels) == NAMES[TEST_DATA[1]]
    seen = is_correct[TEST_DATA[1] < NUM_SEEN].mean()
    unseen = is_correct[TEST_DATA[1] >= NUM_SEEN].mean()
    return 200 * seen * unseen / (seen + unseen)


@pytest.fixture(scope="module")
def inductive_model():
    return ZeroShotClassifier(settings=SETTINGS).fit(
        TRAIN_DATA[0], NAMES[TRAIN_DATA[1]], dict(zip(NAMES, VECTORS, strict=True))
    )


@pytest.fixture(scope="module")
def transductive_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("side")
    return directory, run_training(directory, unlabelled="test")


@pytest.fixture(scope="module")
def base_episode():
    """An episode whose pool is biased by noise, with held-out rows of all its classes."""
    (x, y), (held_out, labels) = TRAIN_DATA, UNLABELLED_DATA
    noise = np.random.default_rng(4).standard_normal((NUM_UNSEEN, 16, WIDTH))
    pool = Pool(
        np.float32(normalize_rows(MEANS[UNSEEN_CLASSES, None] + noise[:, :1] + noise)),
        UNSEEN_CLASSES,
    )
    task = Task(Rows.of(normalize_rows(x), y), VECTORS, NUM_SEEN)
    pooled = build_pooled_task(task, pool, Rows.of(normalize_rows(held_out), labels))
    full_selection = Selection(pooled.full_pool_weights, pooled.full_pool_weights)
    examples = sample_rows(UNSEEN_CLASSES, 2, 5)
    parts = [
        SideRows.of(UNLABELLED, normalize_rows(held_out)),
        SideRows.of(
            CANDIDATES, normalize_rows(TEST_DATA[0][-120:]), TEST_DATA[1][-120:] - NUM_SEEN
        ),
        SideRows.of(EXAMPLES, normalize_rows(examples[0]), examples[1] - NUM_SEEN),
    ]
    prior = create_prior(pooled, *compute_kept_means([(pooled, full_selection.keep)]))
    return SimulatedEpisode(pooled, full_selection, prior, SideRows.concatenate(parts))


def assign_rows(task, keep_all=False):
    return episodes.assign_rows([(task, SideRule())], keep_all)[0]


def test_posterior_matches_gaussian_process_regression(base_episode):
    prior, rng = base_episode.prior, np.random.default_rng(0)
    x, y = rng.standard_normal((7, WIDTH)), np.array([0, 0, 0, 1, 3, 3, 4])
    memberships = np.eye(NUM_UNSEEN)[y] / 4
    zero_totals = Totals(np.zeros(NUM_UNSEEN), np.zeros((NUM_UNSEEN, WIDTH)))
    posterior = compute_posterior(
        prior, Totals(memberships.sum(axis=0), memberships.T @ x), zero_totals
    )
    kernel = np.linalg.inv(prior.precision)
    gain = kernel[:, y] @ np.linalg.inv(kernel[np.ix_(y, y)] + 4 * np.eye(len(y)))
    np.testing.assert_allclose(
        posterior.means, prior.means + gain @ (x - prior.means[y]), atol=1e-4
    )
    np.testing.assert_allclose(posterior.variances, np.diag(kernel - gain @ kernel[y]), atol=1e-4)


def test_leave_one_out_cosines_and_one_vs_rest_log_odds_match_definitions():
    rng = np.random.default_rng(0)
    x, means, leverage = rng.normal(size=(6, 4)), rng.normal(size=(3, 4)), rng.random((6, 3))
    leave_one_out_means = normalize_rows(means[None] - leverage[..., None] * x[:, None])
    cosines = rule._compute_leave_one_out_cosines(
        x @ means.T, np.vecdot(x, x)[:, None], means, leverage
    )
    np.testing.assert_allclose(cosines, np.vecdot(leave_one_out_means, normalize_rows(x)[:, None]))
    expected = special.logit(special.softmax(np.c_[5 * cosines, x[:, 0]], axis=1))[:, :-1]
    np.testing.assert_allclose(rule._compute_one_vs_rest(5 * cosines, x[:, 0]), expected)


@pytest.mark.parametrize("common", [0, 1])
def test_em_removes_domain_shift_of_outside_candidates(base_episode, common, execution_path):
    domain_shift, common_direction = np.float32(
        normalize_rows(np.random.default_rng(0).normal(size=(2, WIDTH)))
    )
    prior = base_episode.prior._replace(common=common * common_direction)
    is_outside = base_episode.side.source == CANDIDATES
    side = base_episode.side._replace(x=base_episode.side.x + is_outside[:, None] * domain_shift)
    assignments = assign_rows(base_episode._replace(prior=prior, side=side))
    directions = rule.get_directions(prior, side, assignments.shift)
    np.testing.assert_allclose(
        directions[~is_outside], normalize_rows(prior.remove_common(side.x))[~is_outside]
    )
    assert abs(directions[is_outside] @ domain_shift).mean() < 0.3
    temperature = rule.get_temperature(prior)
    seen = temperature * special.logsumexp(
        directions @ prior.compute_directions()[1].T / temperature, axis=1
    )
    np.testing.assert_allclose(assignments.seen, seen, atol=1e-5)


@pytest.mark.parametrize("sources", [[UNLABELLED], [CANDIDATES, EXAMPLES], [0, 1, 2]])
def test_em_and_tokens_match_on_device_and_ignore_padding(base_episode, sources, monkeypatch):
    side = SideRows(
        *(part[np.isin(base_episode.side.source, sources)] for part in base_episode.side)
    )
    task, row_count = base_episode._replace(side=side), len(side.y)
    expected, expected_all = assign_rows(task), assign_rows(task, keep_all=True)
    pairs = policy.Shortlist.of(side, expected.log_odds)
    (expected_tokens,) = policy.compute_tokens([(task, expected, pairs)])
    padded = task._replace(side=side.pad(row_count + 30))
    for max_host_bytes in (np.inf, 0):
        monkeypatch.setattr("spot_jax.core.mapping._MAX_HOST_BYTES", max_host_bytes)
        actual, actual_all = assign_rows(padded), assign_rows(padded, keep_all=True)
        assert (actual.log_odds[row_count:] == rule.NEVER).all()
        assert (actual_all.log_odds[row_count:] == rule.NEVER).all()
        np.testing.assert_allclose(actual.log_odds[:row_count], expected.log_odds, atol=2e-3)
        np.testing.assert_array_equal(actual_all.log_odds[:row_count], expected_all.log_odds)
        np.testing.assert_allclose(actual.means, expected.means, atol=1e-5)
        (tokens,) = policy.compute_tokens([(padded, actual, pairs)])
        np.testing.assert_allclose(tokens, expected_tokens, atol=2e-3)


def test_neighbours_match_scikit_learn(base_episode, execution_path):
    side = SideRows.of(UNLABELLED, normalize_rows(UNLABELLED_DATA[0][::9]))
    task = base_episode._replace(side=side.pad(128))
    calls = policy._bind_neighbour_search(task, assign_rows(task), np.arange(100))
    actual = np.concatenate(map_portable(calls))[:100]
    search = NearestNeighbors(n_neighbors=8, metric="cosine").fit(
        base_episode.prior.remove_common(side.x)
    )
    np.testing.assert_array_equal(np.sort(actual), np.sort(search.kneighbors()[1]))


def test_pack_groups_subsamples_large_groups_and_pads_small_ones():
    indices, weight = pack_groups(np.array([2, 0, 2, 2, 2]), 3, 2)
    assert indices[[0, 2]].tolist() == [[1, 1], [0, 2]]
    assert weight.tolist() == [[1, 0], [0, 0], [2, 2]]


def test_joint_pool_and_reward_means_match_rule(base_episode, execution_path):
    log_odds = assign_rows(base_episode).log_odds
    row_weights = SideRule().weights(base_episode.side)[:, None]
    means = rule.fit_means(
        base_episode.prior, base_episode.side, (log_odds > 0) * row_weights
    ).means
    ((pool, (keep, _)),) = build_joint_pools([(base_episode, SideRule(), log_odds)])
    pool_means = np.einsum("ck,ckd->cd", keep / keep.sum(axis=1, keepdims=True), np.asarray(pool.x))
    np.testing.assert_allclose(pool_means, means, atol=1e-5)
    assert set(pool.source[keep > 0].tolist()) == {-3, -2, -1, 0}

    side = SideRows(*(part[::2] for part in base_episode.side))
    subsampled = base_episode._replace(side=side, is_scored=np.ones(len(UNLABELLED_DATA[1]), bool))
    assignments = assign_rows(subsampled)
    log_odds = assignments.log_odds
    means = rule.fit_means(
        subsampled.prior, subsampled.side, (log_odds > 0) * row_weights[::2]
    ).means
    ((tokens, reward),) = download(
        policy.build_training_episodes([(subsampled, SideRule(), assignments)])
    )
    refit_arguments = (
        reward.start["warm"],
        None,
        reward.task,
        reward.pool,
        np.float32(tokens[..., 0] > 0),
    )
    kernel = reward.classifier.refit(*refit_arguments)["kernel"]
    np.testing.assert_allclose(kernel[NUM_SEEN:], normalize_rows(means), atol=1e-4)


@pytest.mark.slow
def test_side_policy_learns_to_prefer_correctly_labelled_candidates(base_episode):
    x, y = sample_rows(UNSEEN_CLASSES, 40, 6)
    is_mislabelled = np.arange(len(y)) % 2 == 1
    labels = (
        y - NUM_SEEN + is_mislabelled * (1 + np.arange(len(y)) // 2 % (NUM_UNSEEN - 1))
    ) % NUM_UNSEEN
    side = SideRows.of(CANDIDATES, normalize_rows(x), labels)
    task = base_episode._replace(side=side, is_scored=np.ones(len(UNLABELLED_DATA[1]), bool))
    ((tokens, reward),) = download(
        policy.build_training_episodes([(task, SideRule(), assign_rows(task))])
    )
    tokens[..., 0] = 0  # Without the rule's log-odds, the initial keep probability is 0.5.
    changes = {"selector__steps": 30, "selector__learning_rate": 0.02, "selector__name": "auto"}
    trainer = toy.make_recipe(**changes).side_trainer
    params = toy.train_loop("policy", trainer.loop([(tokens, reward)]))
    log_odds = np.ravel(trainer.policy.apply({"params": params}, tokens)[0])
    row_indices = (reward.pool.x @ side.x.T).argmax(axis=2).ravel()
    assert roc_auc_score(~is_mislabelled[row_indices], log_odds) > 0.75  # Untrained, it is 0.5.


@pytest.mark.parametrize("is_transductive", [False, True])
def test_episode_scores_no_row_whose_label_is_in_side_information(base_episode, is_transductive):
    no_rows = np.empty((0, WIDTH), np.float32), np.empty(0, int)
    config = SimulationConfig(absent=0.4, error=0)
    simulated = episodes.simulate_episode(
        np.random.default_rng(0), config, base_episode, NUM_UNSEEN, no_rows, is_transductive
    )
    simulated = download(simulated)
    x, y = (part[simulated.is_scored] for part in simulated.episode.held_out.unpadded())
    is_same = x[y >= NUM_SEEN] @ simulated.side.x.T > 0.9999
    overlapping_sources = {int(source) for source in simulated.side.source[is_same.any(axis=0)]}
    assert overlapping_sources == ({UNLABELLED} if is_transductive else set())
    assert simulated.side.sizes(EXAMPLES, NUM_UNSEEN).tolist() == [2] * NUM_UNSEEN
    unlabelled = simulated.side.x[simulated.side.source == UNLABELLED]
    classes = UNLABELLED_DATA[1][(unlabelled @ normalize_rows(UNLABELLED_DATA[0]).T).argmax(axis=1)]
    assert len(set(classes[classes >= NUM_SEEN])) == 3


def test_unlabelled_sample_is_uniform_and_independent_of_chunking(monkeypatch):
    monkeypatch.setattr(side_data, "MAX_UNLABELLED_ROWS", 500)
    unlabelled = np.arange(20_000)[:, None]
    (sample,) = side_data.sample_rows(zip(np.array_split(unlabelled, 171)))
    _, indices = side_data.sample_rows([(unlabelled, np.arange(len(unlabelled)))])
    np.testing.assert_array_equal(sample, unlabelled[indices])
    assert len(np.unique(sample)) == 500 and np.histogram(sample, 5)[0].min() > 70


def test_unlabelled_test_rows_improve_h_and_every_arm_is_reported(transductive_run):
    directory, results = transductive_run
    arms = results["arms"]
    assert results["protocol"] == "unlabelled" and arms["spot"]["h"] > arms["inductive"]["h"] + 5
    assert {"trained", "rule", "all", "random"} <= {*arms, results["selector"]["used"]}
    predictions = pd.read_csv(directory / "run/test_predictions.csv")
    assert compute_h(predictions.label) == pytest.approx(arms["spot"]["h"])
    assert (directory / "run/report.html").exists()


def test_training_reads_no_test_label(transductive_run, tmp_path):
    run_training(
        tmp_path,
        (TEST_DATA[0], np.random.default_rng(0).permutation(TEST_DATA[1])),
        unlabelled="test",
    )
    original, shuffled = (directory / "run/model" for directory in (transductive_run[0], tmp_path))
    assert (original / "weights.msgpack").read_bytes() == (
        shuffled / "weights.msgpack"
    ).read_bytes()
    assert len({ZeroShotClassifier.load(x).model_.card.offset for x in (original, shuffled)}) == 1


def test_inductive_arm_matches_run_without_side_information(transductive_run, inductive_model):
    assert compute_h(inductive_model.predict(TEST_DATA[0])) == pytest.approx(
        transductive_run[1]["arms"]["inductive"]["h"]
    )


def test_saved_model_adapts_to_each_source(inductive_model, tmp_path):
    inductive_model.save(tmp_path / "model")
    baseline_h = compute_h(inductive_model.predict(TEST_DATA[0]))
    test_path = write_csv(tmp_path / "test.csv", TEST_DATA[0])
    sources = {
        "unlabelled": UNLABELLED_DATA[:1],
        "candidates": sample_rows(UNSEEN_CLASSES, 20, 6),
        "examples": sample_rows(UNSEEN_CLASSES, 5, 7),
    }
    for name, data in sources.items():
        output_path = tmp_path / f"{name}-out.csv"
        source_path = write_csv(tmp_path / f"{name}.csv", *data)
        arguments = [
            tmp_path / "model",
            test_path,
            f"--{name}={source_path}",
            f"--out={output_path}",
        ]
        assert main(["predict", *map(str, arguments), f"--save-model={tmp_path / name}"]) == 0
        labels = pd.read_csv(output_path).label
        assert compute_h(labels) > baseline_h + 5
        assert ZeroShotClassifier.load(tmp_path / name).predict(TEST_DATA[0]).tolist() == list(
            labels
        )


@pytest.mark.slow
def test_adapt_works_with_policy_trained_on_mixture():
    settings = SETTINGS | {"generator.name": "gaussian+gaussian", "generator.candidates": 16}
    settings |= {"selector.name": "transformer", "selector.steps": 1, "selector.fallback": False}
    settings |= {"selector.layers": 1, "selector.width": 8, "episodes.reward": 1}
    model = ZeroShotClassifier(settings=settings).fit(*TRAIN_DATA, VECTORS)
    baseline_h = compute_h(NAMES[model.predict(TEST_DATA[0])])
    assert model.results_["selector"]["used"] == "trained"
    assert (
        compute_h(
            NAMES[model.adapt(examples=sample_rows(UNSEEN_CLASSES, 5, 7)).predict(TEST_DATA[0])]
        )
        > baseline_h + 5
    )


def test_unlabelled_rows_without_unseen_classes_do_not_reduce_h(inductive_model, tmp_path):
    inductive_model.save(tmp_path)
    adapted = ZeroShotClassifier.load(tmp_path).adapt(
        unlabelled=UNLABELLED_DATA[0][UNLABELLED_DATA[1] < NUM_SEEN]
    )
    assert (
        compute_h(adapted.predict(TEST_DATA[0]))
        > compute_h(inductive_model.predict(TEST_DATA[0])) - 2
    )


def test_out_of_domain_rows_are_not_assigned_to_unseen_classes(base_episode):
    rng = np.random.default_rng(0)
    class_means = np.vstack([base_episode.prior.seen, base_episode.prior.means])
    domain = np.linalg.svd(class_means)[2][-1] + 0.15 * normalize_rows(class_means[-1])
    out_of_domain = normalize_rows(domain + 0.13 * rng.standard_normal((900, WIDTH)))
    side = SideRows.of(UNLABELLED, np.vstack([out_of_domain, normalize_rows(UNLABELLED_DATA[0])]))
    kept = assign_rows(base_episode._replace(side=side)).log_odds > 0
    assert kept[:900].sum() < 10 and kept[900:][UNLABELLED_DATA[1] >= NUM_SEEN].sum() > 100


def test_add_classes_preserves_gain_from_unlabelled_rows(transductive_run):
    model = ZeroShotClassifier.load(transductive_run[0] / "run").add_classes(
        {"far": -VECTORS.sum(0)}
    )
    assert (
        compute_h(model.predict(TEST_DATA[0])) > transductive_run[1]["arms"]["inductive"]["h"] + 5
    )


def test_select_drops_duplicate_and_mislabelled_rows_and_preserves_text(inductive_model, tmp_path):
    (correct, y) = sample_rows(UNSEEN_CLASSES, 20, 8)
    (mislabelled, _) = sample_rows(ALL_CLASSES[:NUM_SEEN], 1, 9)
    x = np.vstack([correct, mislabelled, np.tile(3 * RNG.standard_normal(WIDTH), (15, 1))])
    y = np.append(y, np.resize(UNSEEN_CLASSES, 40))
    texts = [f"text {number}" for number in range(len(x))]
    inductive_model.save(tmp_path / "model")
    arguments = [tmp_path / "model", write_csv(tmp_path / "pool.csv", x, y, text=texts)]
    assert main(["select", *map(str, arguments), f"--out={tmp_path / 'out.csv'}"]) == 0
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.text.tolist() == texts and table.kept[:100].mean() > 0.9
    assert roc_auc_score(table.index < 100, table.score) > 0.95
    assert table.score[125:].max() < table.score[:100].quantile(0.05)


def test_classes_with_very_few_rows_become_examples():
    x, y = (
        np.concatenate(parts)
        for parts in zip(TRAIN_DATA, sample_rows(UNSEEN_CLASSES, 3, 0), strict=True)
    )
    classes = Table.of("classes", VECTORS, NAMES)
    dataset = dataset_from_tables(Table.of("x", x, NAMES[y]), classes)
    assert dataset.task.num_seen == NUM_SEEN and "very few rows" in dataset.notes[-1]
    np.testing.assert_allclose(dataset.side.examples.x, x[y >= NUM_SEEN], rtol=1e-6)
    all_seen = dataset_from_tables(Table.of("x", TEST_DATA[0], NAMES[TEST_DATA[1]]), classes)
    assert all_seen.task.num_unseen == 0


def test_examples_are_used_with_too_few_classes_for_episodes():
    classes = [0, 1, 2, 3, *UNSEEN_CLASSES]
    (x, y) = sample_rows(classes[:4], 40, 1)
    (examples, labels) = sample_rows(UNSEEN_CLASSES, 5, 0)
    is_unseen = TEST_DATA[1] >= NUM_SEEN
    fit_arguments = x, NAMES[y], dict(zip(NAMES[classes], VECTORS[classes], strict=True))
    model = ZeroShotClassifier(settings=SETTINGS).fit(
        *fit_arguments, examples=(examples, NAMES[labels])
    )
    assert (
        model.score(TEST_DATA[0][is_unseen], NAMES[TEST_DATA[1][is_unseen]], unseen_only=True) > 0.7
    )


@pytest.mark.parametrize(
    ("side_arguments", "message"),
    [
        ({}, "Give unlabelled rows"),
        ({"examples": TEST_DATA[0]}, "must be a pair"),
        ({"candidates": (TRAIN_DATA[0], NAMES[TRAIN_DATA[1]])}, "no row of an unseen class"),
        ({"unlabelled": TEST_DATA[0][:, :5]}, "5 columns"),
    ],
)
def test_invalid_side_information_is_rejected(inductive_model, side_arguments, message):
    with pytest.raises(ValueError, match=message):
        inductive_model.adapt(**side_arguments)


def test_paper_classifier_rejects_side_information():
    with pytest.raises(ValueError, match="linear classifiers"):
        ZeroShotClassifier(recipe="paper").fit(*TRAIN_DATA, VECTORS, unlabelled=UNLABELLED_DATA[0])


def test_select_fits_all_classifiers_with_one_program(inductive_model, monkeypatch):
    signatures = []

    def record_signatures(calls):
        calls = list(calls)
        signatures.extend(flatten_call(call)[0] for call in calls)
        return map_runs(calls)

    monkeypatch.setattr("spot_jax.classifiers.training.map_runs", record_signatures)
    x, y = sample_rows(UNSEEN_CLASSES, 20, 8)
    inductive_model.select(x, NAMES[y])
    assert len(signatures) > 4 and len(set(signatures)) == 1
