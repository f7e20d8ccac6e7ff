"""The policy's input tokens for the rule's candidates, and its reward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from spot_jax.classifiers.linear import Discriminant, replace_unseen_kernel
from spot_jax.core.device_arrays import upload
from spot_jax.core.linear import (
    get_namespace,
    normalize_rows,
    normalize_rows_smoothly,
    split_row_blocks,
)
from spot_jax.core.mapping import map_nested, map_portable, map_row_blocks
from spot_jax.core.types import Array, Key, Params, Pool, Task
from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.selection.learned import bind_policy
from spot_jax.selection.rewards import ZeroShotReward
from spot_jax.side.episodes import SimulatedEpisode
from spot_jax.side.means import Prior, Totals, compute_posterior
from spot_jax.side.rows import CANDIDATES, EXAMPLES, PADDING, UNLABELLED, SideRows, pack_groups
from spot_jax.side.rule import (
    Assignments,
    SideRule,
    compute_probabilities,
    get_directions,
    get_temperature,
)

_CHUNK_SIZE = 64  # Candidates of one class in one input sequence of the policy.
_CHUNKS_PER_CALL = 32  # Fixed, so that one program serves any number of chunks.
_MIN_SHORTLIST_LOG_ODDS = -4.0  # Above this, an unlabelled row is a class's candidate.
_MAX_TOKEN_VALUE = 4.0  # Clipping lets rollouts occasionally drop even a high-confidence row.
_NEIGHBOUR_COUNT, _MAX_SEARCHED_ROWS, _QUERY_ROWS = 8, 8192, 512


class Shortlist(NamedTuple):
    """M pairs of a row and a class that may keep it, in no order. Examples are always kept."""

    rows: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, side: SideRows, log_odds: np.ndarray) -> Shortlist:
        is_label = side.y[:, None] == np.arange(log_odds.shape[1])
        is_plausible = (side.source == UNLABELLED)[:, None] & (log_odds > _MIN_SHORTLIST_LOG_ODDS)
        pairs = np.argwhere(is_plausible | is_label & (side.source == CANDIDATES)[:, None])
        return cls(*np.random.default_rng(0).permutation(pairs).T)


def compute_tokens(
    requests: Sequence[tuple[SimulatedEpisode, Assignments, Shortlist]],
) -> list[np.ndarray]:
    """Tokens [M, F] of each shortlist, which mean the same in any class.

    The first is the rule's log-odds. They are not standardised within a class, which would hide how
    far the class can be trusted.
    """
    queries = [np.unique(pairs.rows, return_inverse=True) for _, _, pairs in requests]
    calls = (
        _bind_neighbour_search(task, assignments, rows)
        for (task, assignments, _), (rows, _) in zip(requests, queries, strict=True)
    )
    return [
        _describe_pairs(*request, np.concatenate(blocks)[inverse])
        for request, (_, inverse), blocks in zip(
            requests, queries, map_nested(map_portable, calls), strict=True
        )
    ]


def correct_log_odds(
    requests: Sequence[tuple[Any, Params, SimulatedEpisode, Assignments]],
) -> list[np.ndarray]:
    """The rule's log-odds [N, U], as each policy corrects them on the rule's shortlist."""
    results = [assignments.log_odds.copy() for *_, assignments in requests]
    shortlists = [Shortlist.of(task.side, x.log_odds) for _, _, task, x in requests]
    indices = [index for index, pairs in enumerate(shortlists) if len(pairs.rows)]
    chunks = [_split_into_chunks(shortlists[index].classes) for index in indices]
    tokens = compute_tokens([(*requests[index][2:], shortlists[index]) for index in indices])
    inputs = [
        (bind_policy(*requests[index][:2]), pair_tokens[chunk_indices])
        for index, pair_tokens, chunk_indices in zip(indices, tokens, chunks, strict=True)
    ]
    outputs = map_row_blocks(inputs, _CHUNKS_PER_CALL)
    for index, members, (_, x), output in zip(indices, chunks, inputs, outputs, strict=True):
        rows, classes = shortlists[index]
        results[index][rows[members], classes[members]] += output - x[..., 0]
    return results


def _split_into_chunks(classes: np.ndarray) -> np.ndarray:
    """Indices [chunks, `_CHUNK_SIZE`] into pairs of these `classes` [M]. A chunk has one class."""
    counts = -(-np.bincount(classes) // _CHUNK_SIZE)
    chunks = (np.cumsum(counts) - counts)[classes] + rank_in_class(classes) % counts[classes]
    return pack_groups(chunks, int(counts.sum()), _CHUNK_SIZE).indices


def _describe_pairs(
    task: SimulatedEpisode, assignments: Assignments, pairs: Shortlist, neighbours: np.ndarray
) -> np.ndarray:
    prior, side, (prior_means, seen) = task.prior, task.side, task.prior.compute_directions()
    scale, probs = 1 / (5 * get_temperature(prior)), compute_probabilities(assignments.log_odds)
    log_odds, prior_cosines = assignments.log_odds[pairs], assignments.prior_cosines
    row_features = [
        log_odds,
        np.arcsinh(log_odds) / 2,
        4 * side.repeats[pairs.rows],
        2 * (side.source[pairs.rows] == CANDIDATES),
        4 * probs[neighbours, pairs.classes[:, None]].mean(axis=1) - 2,
        scale * (assignments.cosines[pairs] - prior.mean_cosine),
        scale * (assignments.cosines[pairs] - assignments.seen[pairs.rows]),
        scale * _compute_margins(assignments.cosines)[pairs],
        scale * (prior_cosines[pairs] - prior.mean_cosine / 2),
        scale * _compute_margins(prior_cosines)[pairs],
    ]
    # Each class's rows form a cluster, which may have the wrong label or split another cluster.
    counts, sums = side.multiplicity @ probs, assignments.cluster_sums
    clusters, sizes = normalize_rows(sums), np.log1p(counts)
    match_cosines = clusters @ prior_means.T
    cluster_cosines = clusters @ clusters.T - 2 * np.eye(len(sums))
    prior_match, nearest = np.diag(match_cosines), cluster_cosines.argmax(axis=1)
    class_features = [
        sizes - 2,
        sizes - sizes.mean(),
        sizes - sizes[nearest],
        5 * (prior_match - 0.5),
        5 * (prior_match - prior_match[nearest]),
        5 * np.diag(_compute_margins(match_cosines)),
        5 * np.diag(_compute_margins(match_cosines.T)),
        5 * (cluster_cosines.max(axis=1).clip(0) - 0.5),
        5 * ((clusters @ seen.T).max(axis=1) - (prior_means @ seen.T).max(axis=1)),
        scale * (np.linalg.norm(sums, axis=1) / (counts + 1) - prior.mean_cosine),
    ]
    columns = [*row_features, *(column[pairs.classes] for column in class_features)]
    return np.stack(columns, axis=1, dtype=np.float32).clip(-_MAX_TOKEN_VALUE, _MAX_TOKEN_VALUE)


class PosteriorMeans(Discriminant):
    """The discriminant, with the unseen classes' means as `means.compute_posterior` gives them."""

    def refit(self, start: Params, key: Key, task: Task, pool: Pool, weight: Array) -> Params:
        real, outside = (
            Totals(source_weight.sum(axis=1), jnp.einsum("ck,ckd->cd", source_weight, pool.x))
            for source_weight in (weight * start["real"], weight * start["outside"])
        )
        real = jax.tree.map(jnp.add, real, start["examples"])
        means = compute_posterior(start["prior"], real, outside).means
        return replace_unseen_kernel(
            {"kernel": start["prior"].seen}, task, normalize_rows_smoothly(means)
        )


def build_training_episodes(
    requests: Sequence[tuple[SimulatedEpisode, SideRule, Assignments]],
) -> list[tuple[np.ndarray, ZeroShotReward] | None]:
    """Tokens [U, K, F], and the reward of a selection over that of having no side information.

    A task with an empty shortlist gives None.
    """
    packed = {}
    for index, (task, _, assignments) in enumerate(requests):
        rows, classes = Shortlist.of(task.side, assignments.log_odds)
        if len(rows):
            members, multiplicity = pack_groups(classes, task.episode.task.num_unseen, _CHUNK_SIZE)
            packed[index] = Shortlist(rows[members].ravel(), classes[members].ravel()), multiplicity
    all_tokens = compute_tokens(
        [(requests[i][0], requests[i][2], x) for i, (x, _) in packed.items()]
    )
    episodes = {
        index: (
            tokens.reshape(*multiplicity.shape, -1),
            _build_reward(*requests[index][:2], pairs, multiplicity),
        )
        for (index, (pairs, multiplicity)), tokens in zip(packed.items(), all_tokens, strict=True)
    }
    return [episodes.get(index) for index in range(len(requests))]


def _build_reward(
    simulated: SimulatedEpisode, rule: SideRule, pairs: Shortlist, multiplicity: np.ndarray
) -> ZeroShotReward:
    episode, _, prior, side, is_scored = simulated
    task, rows, weights = episode.task, pairs.rows.reshape(multiplicity.shape), rule.weights(side)
    weight = weights[rows] * multiplicity
    is_outside = side.source[rows] == CANDIDATES
    x = np.asarray(side.x)
    is_example = side.source == EXAMPLES
    examples = (side.y[is_example] == np.arange(task.num_unseen)[:, None]) * weights[is_example]
    warm = {
        "prior": prior,
        "real": weight * ~is_outside,
        "outside": weight * is_outside,
        "examples": Totals(examples.sum(axis=1), examples @ x[is_example]),
    }
    start = {"warm": warm, "fit": {"kernel": np.vstack([prior.seen, normalize_rows(prior.means)])}}
    assert is_scored is not None
    row_weight = np.pad(is_scored, (0, len(episode.held_out.y) - len(is_scored))).astype(np.float32)
    pool = Pool(upload(x[rows]), task.unseen_classes)
    held_out = episode.held_out.replace(weight=row_weight)
    return ZeroShotReward(PosteriorMeans("float32"), task.replace(rows=None), pool, held_out, start)


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    """Each of the scores [N, U], less the best other one of its row."""
    second, best = np.partition(np.c_[scores, np.zeros(len(scores))], -2, axis=1)[:, -2:].T
    return scores - np.where(scores == best[:, None], second[:, None], best[:, None])


def _bind_neighbour_search(
    task: SimulatedEpisode, assignments: Assignments, rows: np.ndarray
) -> list[partial[Any]]:
    row_count = np.count_nonzero(task.side.source != PADDING)
    stride = -(-len(task.side.y) // _MAX_SEARCHED_ROWS)
    count = int(np.clip(row_count // stride - 1, 1, _NEIGHBOUR_COUNT))
    search = partial(
        _find_neighbours, task.prior, task.side, assignments.shift, stride=stride, count=count
    )
    return [
        partial(search, np.resize(block, _QUERY_ROWS))
        for block in split_row_blocks(rows, _QUERY_ROWS)
    ]


def _find_neighbours(
    prior: Prior, side: SideRows, shift: Any, rows: Any, *, stride: int, count: int
) -> Any:
    """The `count` nearest other rows [M, count] of `rows` [M], among every `stride`-th row."""
    xp, x = get_namespace(side.x), get_directions(prior, side, shift)
    is_excluded = rows[:, None] == np.arange(0, len(x), stride)[None]
    is_excluded |= (side.source[::stride] == PADDING)[None]
    cosines = xp.where(is_excluded, -np.inf, x[rows] @ x[::stride].T)
    if xp is np:
        return stride * np.argpartition(-cosines, count - 1, axis=1)[:, :count]
    return stride * jax.lax.top_k(cosines, count)[1]
