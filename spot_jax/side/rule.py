"""The fixed rule: expectation-maximisation with leave-one-out class means.

`run_em` is portable: it is one `lax.scan` on a device, and a plain loop for small NumPy arrays.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from spot_jax.core.linear import compute_squared_norms, get_namespace, normalize_rows
from spot_jax.side.means import Posterior, Prior, Totals, compute_posterior
from spot_jax.side.rows import CANDIDATES, EXAMPLES, PADDING, UNLABELLED, SideRows

_ANNEALING = np.linspace(2, 0.7, 8, dtype=np.float32)  # Each round's factor of the temperature.
_NO_ANNEALING = np.ones(2, np.float32)  # The rounds without unlabelled rows.
_TEMPERATURE = 0.45  # Of cosines, in those of unrelated directions: 0.02 in 512 dimensions.
# A candidate's log-odds fall to 0 at this cosine to its class's mean, in `Prior.mean_cosine`.
_OFF_TOPIC_COSINE = 0.25
_MIN_COSINE = 0.1  # Of a row to the generator's mean, in `Prior.mean_cosine`.
_MIN_GAIN = 0.5  # In ZSL + H, for a setting to change from its default. Less is noise.
# Of the inductive classifier's logits in each E-step. They keep a class from taking a similar
# class's cluster, since that classifier is more accurate than the prior means alone.
_ANCHOR_WEIGHT = np.float32(0.5)
_OUTLIER_FRACTIONS = (0.1, 0.3)
NEVER = -100.0


class SideRule(NamedTuple):
    """By source: a kept row's weight relative to the generator's 1, and a bias of its log-odds."""

    unlabelled_weight: float = 1 / 24
    unlabelled_bias: float = 2.0
    candidates_weight: float = 1 / 16
    candidates_bias: float = 2.0
    examples_weight: float = 1 / 4

    def weights(self, side: SideRows) -> Any:
        """Of each row [N], if it is kept."""
        by_source = self.unlabelled_weight, self.candidates_weight, self.examples_weight
        xp = get_namespace(side.multiplicity)
        weights = xp.asarray(by_source, np.float32)[side.source] * side.multiplicity
        return xp.maximum(weights, side.min_weight)


_OPTIONS = {
    "examples_weight": (EXAMPLES, (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)),
    "candidates_weight": (CANDIDATES, (1 / 128, 1 / 48, 1 / 16, 1 / 6)),
    "candidates_bias": (CANDIDATES, (0.0, 1.0, 2.0, 4.0)),
    "unlabelled_bias": (UNLABELLED, (-4.0, -2.0, 0.0, 2.0, 4.0, 10.0)),
    "unlabelled_weight": (UNLABELLED, (1 / 128, 1 / 48, 1 / 24, 1 / 12, 1 / 4)),
}


class Assignments(NamedTuple):
    """The last E-step's result for N rows and U classes. Rows are as `get_directions` gives them.

    Attributes:
      log_odds: [N, U], that a row belongs to each class; `NEVER` for padding.
      cosines: [N, U], to each class's mean as it would be without that row.
      prior_cosines: [N, U], to each class's prior mean.
      seen: [N], a soft maximum of a row's cosines to the seen classes.
      shift: [d], what the outside candidates have in common, after `Prior.remove_common`.
      cluster_sums: [U, d], of the rows, weighted by their probabilities and multiplicities.
      means: [U, d], the posterior means, given the rows of positive log-odds.
    """

    log_odds: Any
    cosines: Any
    prior_cosines: Any
    seen: Any
    shift: Any
    cluster_sums: Any
    means: Any

    def pad(self, count: int) -> Assignments:
        """Appends `count` rows of padding to NumPy arrays."""
        widths = (0, count), (0, 0)
        return self._replace(
            log_odds=np.pad(self.log_odds, widths, constant_values=NEVER),
            cosines=np.pad(self.cosines, widths),
            prior_cosines=np.pad(self.prior_cosines, widths),
            seen=np.pad(self.seen, widths[0]),
        )


def get_temperature(prior: Prior) -> float:
    return _TEMPERATURE * prior.means.shape[1] ** -0.5


def compute_probabilities(log_odds: Any) -> Any:
    return 1 / (1 + get_namespace(log_odds).exp(-log_odds.clip(-40, 40)))  # Denormals are slow.


def get_directions(prior: Prior, side: SideRows, shift: Any) -> Any:
    """The rows [N, d] without `common` and any outside candidate's `shift`, at length 1."""
    return normalize_rows(
        prior.remove_common(side.x) - (side.source == CANDIDATES)[:, None] * shift[None]
    )


def fit_means(prior: Prior, side: SideRows, weight: Any, has_candidates: bool = True) -> Posterior:
    """From each row's weight in each class [N, U]. Without candidates, it saves a product."""
    xp, is_outside = get_namespace(weight), (side.source == CANDIDATES)[:, None]
    real, outside = weight * ~is_outside, weight * is_outside
    outside_sums = outside.T @ side.x if has_candidates else xp.zeros_like(prior.means)
    return compute_posterior(
        prior, Totals(real.sum(axis=0), real.T @ side.x), Totals(outside.sum(axis=0), outside_sums)
    )


def run_em(
    prior: Prior,
    side: SideRows,
    rule: SideRule,
    keep_all: Any,
    *,
    has_unlabelled: bool,
    has_candidates: bool,
) -> Assignments:
    """Alternates between assigning rows (E-step) and updating the means (M-step).

    The first rounds have a higher temperature and row weight, so that a class can leave a wrong
    cluster (deterministic annealing).

    Args:
      keep_all: disables selection. Keeps every candidate, and every row for its likeliest class.
    """
    xp, scale = get_namespace(side.x), get_temperature(prior)
    if xp is np and 0 < (padding := side.count_rows(PADDING)) < len(side.y):
        flags = {"has_unlabelled": has_unlabelled, "has_candidates": has_candidates}
        unpadded = SideRows(*(part[:-padding] for part in side))  # NumPy needs no fixed shapes.
        return run_em(prior, unpadded, rule, keep_all, **flags).pad(padding)
    row_weight = rule.weights(side)[:, None]
    is_unlabelled, is_outside, is_example = (side.source[:, None] == source for source in range(3))
    is_label = side.y[:, None] == xp.arange(len(prior.means))[None]
    bias = is_unlabelled * xp.asarray(xp.where(keep_all, 0, rule.unlabelled_bias), np.float32)
    (prior_directions, seen_directions), x = prior.compute_directions(), prior.remove_common(side.x)
    squared_norms, seen_products = compute_squared_norms(x)[:, None], x @ seen_directions.T
    if prior.kernel is not None:
        logits = side.x @ prior.kernel.T
        anchors = _ANCHOR_WEIGHT * is_unlabelled * (logits - logits.max(axis=1, keepdims=True))
    else:
        anchors = np.float32(0)
    prior_margins = _compute_prior_margins(prior, normalize_rows(x), is_unlabelled[:, 0])

    def score_seen(products: Any, squared_norms: Any) -> Any:
        return _log_sum_exp(products / (scale * xp.sqrt(xp.maximum(squared_norms, 1e-24))))

    def run_round(carry: tuple[Any, ...], factor: Any) -> tuple[Any, ...]:
        weight, _, _, seen, _ = carry
        fit = fit_means(prior, side, weight, has_candidates)
        means, shift = prior.remove_common(fit.means), prior.remove_common(fit.shift[None])[0]
        products, norms = x @ means.T, squared_norms
        if has_candidates:  # Their shift changes in each round, so correct the products for it.
            products = products - is_outside * (means @ shift)[None]
            norms = norms + is_outside * (shift @ shift - 2 * (x @ shift)[:, None])
            seen = score_seen(seen_products - is_outside * (seen_directions @ shift)[None], norms)
        cosines = _compute_leave_one_out_cosines(
            products, norms, means, weight * fit.variances[None]
        )
        log_odds = _compute_one_vs_rest((cosines / scale + bias) / factor + anchors, seen / factor)
        is_best = log_odds == log_odds.max(axis=1, keepdims=True)
        is_kept = is_label | is_unlabelled & is_best & (cosines > scale * seen[:, None])
        # A labelled row's log-odds fall more slowly than an unlabelled one's, mostly if off topic.
        on_topic = (cosines - _OFF_TOPIC_COSINE * prior.mean_cosine) / scale
        labelled = (on_topic + log_odds / 2 - 10 * side.repeats[:, None]) / 4
        labelled = xp.where(is_example, -NEVER, labelled + rule.candidates_bias)
        inferred = xp.minimum(log_odds, prior_margins / scale)
        log_odds = xp.where(is_unlabelled, inferred, xp.where(is_label, labelled, NEVER))
        log_odds = xp.where(keep_all, xp.where(is_kept, np.float32(-NEVER), NEVER), log_odds)
        weight = compute_probabilities(log_odds) * xp.where(is_unlabelled, factor, 1) * row_weight
        return weight, log_odds, cosines, seen, shift

    zeros, seen = xp.zeros(is_label.shape, np.float32), score_seen(seen_products, squared_norms)
    carry = is_label * row_weight, zeros, zeros, seen, xp.zeros_like(prior.common)
    factors = _ANNEALING if has_unlabelled else _NO_ANNEALING
    if xp is np:
        carry = functools.reduce(run_round, factors, carry)
    else:
        carry = jax.lax.scan(lambda *inputs: (run_round(*inputs), None), carry, factors)[0]
    _, log_odds, cosines, seen, shift = carry
    directions = get_directions(prior, side, shift)
    cluster_sums = (compute_probabilities(log_odds) * side.multiplicity[:, None]).T @ directions
    means = fit_means(prior, side, (log_odds > 0) * row_weight, has_candidates).means
    prior_cosines = directions @ prior_directions.T
    return Assignments(log_odds, cosines, prior_cosines, scale * seen, shift, cluster_sums, means)


def tune_rules(
    score_rules: Callable[[list[tuple[int, SideRule]]], Sequence[float]],
    sources: Sequence[set[int]],
) -> list[SideRule]:
    """For each set in `sources`, the rule with their best settings, found one setting at a time.

    Args:
      score_rules: the validation score of each pair of an index into `sources` and a rule.
    """
    best, scores = [SideRule()] * len(sources), dict[tuple[int, SideRule], float]()
    for name, (source, values) in _OPTIONS.items():
        trials = {
            index: [(index, best[index]._replace(**{name: value})) for value in values]
            for index, tuned_sources in enumerate(sources)
            if source in tuned_sources
        }
        unscored = [trial for group in trials.values() for trial in group if trial not in scores]
        scores.update(zip(unscored, score_rules(unscored), strict=True))
        for index, group in trials.items():
            best_trial = max(group, key=scores.__getitem__)
            if scores[best_trial] > scores[index, best[index]] + _MIN_GAIN:
                best[index] = best_trial[1]
    return best


def _compute_prior_margins(prior: Prior, x: Any, is_unlabelled: Any) -> Any:
    """[N, U]: how much nearer unit rows x [N, d] are to each prior mean than to outliers' means.

    The outliers are the unlabelled rows least like any class. Their means have a large norm only if
    they are similar, as rows of another domain are. Assigning a few of those to a class would move
    its mean towards them, until all were assigned to it.
    """
    xp, (prior_directions, seen_directions) = get_namespace(x), prior.compute_directions()
    cosines = x @ prior_directions.T
    nearest = xp.maximum(cosines.max(axis=1), (x @ seen_directions.T).max(axis=1))
    ranks = xp.argsort(xp.argsort(xp.where(is_unlabelled, nearest, np.inf)))
    sizes = xp.floor(xp.asarray(_OUTLIER_FRACTIONS) * is_unlabelled.sum())[:, None]
    outlier_means = ((ranks[None] < sizes) / (sizes + 10)).astype(np.float32) @ x
    to_outliers = (x @ outlier_means.T).max(axis=1, keepdims=True)
    return cosines - xp.maximum(to_outliers, _MIN_COSINE * prior.mean_cosine)


def _log_sum_exp(logits: Any) -> Any:
    """Along the last axis of [N, C], several times faster than SciPy's."""
    xp, max_logits = get_namespace(logits), logits.max(axis=1)
    return max_logits + xp.log(xp.exp(xp.maximum(logits - max_logits[:, None], -60)).sum(axis=1))


def _compute_leave_one_out_cosines(
    products: Any, squared_norms: Any, means: Any, leverage: Any
) -> Any:
    """[N, U]: of each row to `means`, from each of which `leverage` times that row is subtracted.

    Args:
      products, squared_norms: each row's products with the means [N, U], and with itself [N, 1].
    """
    xp = get_namespace(products)
    norms = compute_squared_norms(means)[None] - leverage * (
        2 * products - leverage * squared_norms
    )
    return (products - leverage * squared_norms) / xp.sqrt(xp.maximum(norms * squared_norms, 1e-12))


def _compute_one_vs_rest(logits: Any, seen_logit: Any) -> Any:
    """Each of the `logits` [N, U], less the log-sum-exp of the others and of `seen_logit` [N]."""
    xp = get_namespace(logits)
    logits = xp.hstack([logits, seen_logit[:, None]])
    logits = logits - logits.max(axis=1, keepdims=True)
    is_best = xp.arange(logits.shape[1])[None] == logits.argmax(axis=1, keepdims=True)
    # The best is left out of the sum, since subtracting it afterwards would leave only rounding.
    odds = xp.where(is_best, 0, xp.exp(xp.maximum(logits, -60)))
    others = odds.sum(axis=1, keepdims=True)
    return (logits - xp.log(xp.where(is_best, others, others + 1 - odds)))[:, :-1]
