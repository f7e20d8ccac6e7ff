"""The choice of a count from the validation outcomes at each count."""

import numpy as np
import pytest

from spot_jax.core.metrics import Outcomes
from spot_jax.method.choices import _choose_count
from spot_jax.selection.baselines import Herding, Rule

LABELS = np.arange(20).repeat(10)


def create_outcomes(is_correct):
    is_unseen = LABELS >= 10
    return Outcomes(LABELS, is_unseen, is_correct, is_correct, np.where(is_unseen, -1.0, 1.0))


@pytest.mark.parametrize(("selector", "expected"), [(Rule(), 32), (Herding(), 64)])
def test_only_rule_prefers_smaller_count_within_one_standard_error(selector, expected):
    rank = np.tile(np.arange(10), 20)
    best = rank < 7
    close = rank < 7 + np.where(LABELS % 2, 2, -2) - (LABELS == 19)  # One row fewer, with noise.
    outcomes = [create_outcomes(x) for x in (best, close, rank < 3)]
    assert _choose_count(selector, (64, 32, 16), [outcomes])["count"] == expected
