import unicodedata

import numpy as np
import pytest

from spot_jax.core.types import Rows, Task
from spot_jax.data.benchmarks.glyphs import render_glyphs
from spot_jax.data.dataset import assemble_dataset
from spot_jax.data.splits.episodes import (
    build_episodes,
    describe_class_shortage,
    drop_unseen_classes,
    split_off_seen_rows,
)


def make_task(sizes):
    """Builds a task with `sizes` rows per seen class, in which a class's vector is its label."""
    y = np.repeat(np.arange(len(sizes)), sizes)
    vectors = np.arange(len(sizes) + 3.0)[:, None]
    return Task(Rows.of(np.zeros((len(y), 1)), y), vectors, len(sizes))


def get_indices(rows):
    return set(rows.unpadded()[0])


@pytest.mark.parametrize("seed", range(20))
def test_episodes_do_not_leak_rows_or_classes(seed):
    rng = np.random.default_rng(seed)
    task = make_task([*rng.integers(3, 12, 6), *rng.integers(1, 12, rng.integers(0, 40))])
    scoring, reward = build_episodes(task, rng.integers(1, 7), rng.integers(1, 5), rng)
    for episode in scoring + reward:
        episode_task = episode.task
        assert not get_indices(episode_task.rows) & get_indices(episode.held_out)
        assert set(episode_task.rows.unpadded()[1]) == set(range(episode_task.num_seen))
        scored = set(episode.held_out.unpadded()[1])
        assert scored > set(range(episode_task.num_seen, episode_task.num_classes))
        for indices, y in (episode_task.rows.unpadded(), episode.held_out.unpadded()):
            np.testing.assert_array_equal(episode_task.class_vectors[y, 0], task.rows.y[indices])
        assert episode_task.rows.x.shape == scoring[0].task.rows.x.shape
    validation_classes = {c for e in scoring for c in e.task.class_vectors[e.task.num_seen :, 0]}
    assert not any(
        validation_classes & set(task.rows.y[episode.held_out.unpadded()[0]]) for episode in reward
    )


def test_scoring_episodes_are_independent_of_reward_count():
    task = make_task(np.arange(5, 25))
    with_one_reward, with_four_rewards = (
        build_episodes(task, 2, n, np.random.default_rng(0))[0] for n in (1, 4)
    )
    for first, second in zip(with_one_reward, with_four_rewards, strict=True):
        assert get_indices(first.held_out) == get_indices(second.held_out)


def test_paper_reward_and_calibration_rows_are_disjoint():
    (episode,), _ = build_episodes(make_task([3, 4, 9] * 4), 1, 0, np.random.default_rng(0))
    scoring, reward = split_off_seen_rows(episode)
    assert not get_indices(scoring.held_out) & get_indices(reward)
    assert get_indices(scoring.held_out) | get_indices(reward) == get_indices(episode.held_out)
    assert set(reward.y) == set(range(episode.task.num_seen))


GROUPINGS = {
    "within classes": lambda index: index // 4,
    "across neighbouring classes": lambda index: (index + 2) // 4,
    "across all classes": lambda index: index % 10,
}


@pytest.mark.parametrize("num_seen", [8, 30])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_training_and_scored_groups_are_disjoint(grouping, num_seen):
    get_group = GROUPINGS[grouping]
    task = make_task([40] * num_seen).replace(groups=get_group(np.arange(40 * num_seen)))
    scoring, reward = build_episodes(task, 2, 3, np.random.default_rng(0))
    for episode in scoring + reward:
        trained, scored = (
            set(map(get_group, get_indices(rows))) for rows in (episode.task.rows, episode.held_out)
        )
        assert not trained & scored
        assert episode.task.groups is None
        assert np.bincount(episode.task.rows.unpadded()[1]).min() >= 28
    for episode in scoring:
        assert set(episode.held_out.unpadded()[1]) == set(range(num_seen))


def test_single_group_classes_do_not_count_for_validation():
    task = make_task([9] * 8)
    assert "more than one group, but the data has 0" in describe_class_shortage(
        task.replace(groups=task.rows.y)
    )


def test_descriptions_are_reordered_with_classes():
    task = make_task([9] * 8)
    task = task.replace(descriptions=-task.class_vectors)
    scoring, reward = build_episodes(task, 2, 3, np.random.default_rng(0))
    for subtask in (
        *(episode.task for episode in scoring + reward),
        drop_unseen_classes(scoring[0].task),
    ):
        np.testing.assert_array_equal(subtask.descriptions, -subtask.class_vectors)


def test_too_few_seen_classes_give_message():
    assert describe_class_shortage(make_task([9] * 5 + [2] * 3)).endswith("but the data has 5.")
    assert describe_class_shortage(make_task([9] * 6)) is None


def test_unseen_letters_combine_seen_attributes():
    dataset = assemble_dataset(render_glyphs())
    task, names = dataset.task, dataset.class_names
    parts = [set(unicodedata.normalize("NFD", name)) for name in names]
    shared = [[len(first & second) for second in parts] for first in parts]
    np.testing.assert_array_equal(task.class_vectors @ task.class_vectors.T, shared)
    assert set().union(*parts[task.num_seen :]) <= set().union(*parts[: task.num_seen])
    assert task.rows.y.max() == task.num_seen - 1
    assert task.num_unseen >= 20
    assert task.rows.x.any(axis=1).all()


def test_episode_shapes_are_independent_of_seed():
    y = np.repeat(np.arange(30), np.random.default_rng(0).integers(5, 200, 30))
    task = Task(Rows.of(np.zeros((len(y), 1)), y), np.eye(32), 30)
    episodes = [build_episodes(task, 2, 3, np.random.default_rng(seed))[0][0] for seed in range(6)]
    assert len({(len(episode.task.rows.y), len(episode.held_out.y)) for episode in episodes}) == 1
    assert len({episode.task.rows.weight.sum() for episode in episodes}) > 1
