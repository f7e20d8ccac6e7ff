"""`spot select`: scores and selects candidates from an external source."""

from typing import NamedTuple

import numpy as np

from spot_jax.data.splits.holdout import rank_in_class
from spot_jax.data.table import Table
from spot_jax.model.base import Model
from spot_jax.model.side import build_side_information, fit_side_information
from spot_jax.model.statistics import add_surrogate_rows


class SelectionResult(NamedTuple):
    """For each candidate, the log-odds of keeping it [N], and whether it is kept [N]."""

    score: np.ndarray
    kept: np.ndarray


def select_external_candidates(
    model: Model, candidates: Table, count: int | None = None
) -> SelectionResult:
    """Keeps the raw candidates with a positive score, or each unseen class's top `count`.

    Candidates of seen classes only estimate the source's errors. They score NaN and are not kept.
    No candidate is kept if validation rejects the source's labels.
    """
    model = add_surrogate_rows(model)
    side = build_side_information(model, {"candidates": candidates})
    assert side.candidates is not None
    y = np.asarray(side.candidates.y) - model.card.num_seen
    result, is_unseen = fit_side_information(model, side, is_selection_only=True)[2], y >= 0
    score = np.full(len(y), np.nan, np.float32)
    score[is_unseen] = result.decisions.scores
    if result.has_wrong_labels:
        return SelectionResult(score, np.zeros(len(y), bool))
    if not count:
        return SelectionResult(score, is_unseen if result.used == "all" else score > 0)
    return SelectionResult(score, (rank_in_class(y, -score) < count) & is_unseen)
