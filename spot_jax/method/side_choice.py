"""Decides on the episodes whether a run uses its side information, and with which arm."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from spot_jax.classifiers.calibration import calibrate, is_clearly_better
from spot_jax.core.metrics import Outcomes
from spot_jax.core.progress import log_warnings
from spot_jax.method.arms import choose_arm
from spot_jax.method.side_simulation import Simulation, improves_class_means
from spot_jax.side.rows import EXAMPLES
from spot_jax.side.trust import rate_candidate_labels

# In standard errors. One mislabelled cluster shifts a score a lot, so a control needs this many.
_CONTROL_THRESHOLD = 2.0
_MIN_ZSL_OVER_CHANCE = 1.1  # As a factor. Below it, the episodes cannot tell what helps.


class SideChoice(NamedTuple):
    """The arm to use, and whether the outside candidates were rejected for their labels."""

    arm: str
    has_wrong_labels: bool = False


def choose_side_arm(
    simulation: Simulation, outcomes: dict[str, list[Outcomes]], available: Collection[str]
) -> SideChoice:
    """Rows that may be wrong must validate clearly better than doing without."""
    recipe, rows = simulation.run.recipe, simulation.rows
    used = recipe.side_arm if recipe.side_arm in available else "rule"
    # A user who asks for "all" gets it, and examples always count.
    if used == "all" or not recipe.fallback or rows.count_rows(EXAMPLES) == len(rows.y):
        return SideChoice(used)
    fallback = "examples" if "examples" in available else "inductive"
    if not simulation.scoring:
        return SideChoice(fallback)
    if _has_wrong_labels(simulation):
        return SideChoice(fallback, has_wrong_labels=True)
    controls = dict.fromkeys(("rule", "all"), _CONTROL_THRESHOLD)
    used = choose_arm(outcomes, used, controls)
    chance = 100 / simulation.scoring[0].episode.task.num_unseen
    is_near_chance = calibrate(outcomes[used]).zsl <= _MIN_ZSL_OVER_CHANCE * chance
    if is_near_chance or is_clearly_better(outcomes[fallback], outcomes[used]):
        return SideChoice(fallback)
    is_better = is_clearly_better(outcomes[used], outcomes[fallback])
    return SideChoice(used if is_better or improves_class_means(simulation) else fallback)


def _has_wrong_labels(simulation: Simulation) -> bool:
    """Whether the outside candidates' labels fit more like chance than like the episodes' do."""
    real, simulated = (
        np.concatenate([rate_candidate_labels(x.side, x.prior) for x in tasks])
        for tasks in ([block.task for block in simulation.blocks], simulation.scoring)
    )
    if not (len(real) and len(simulated)) or real.mean() > (0.5 + simulated.mean()) / 2:
        return False
    log_warnings(
        ["the outside candidates do not resemble the classes of their labels, and are not used"]
    )
    return True
