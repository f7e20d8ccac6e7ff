"""What the algorithm returns for a run."""

from typing import NamedTuple

import numpy as np

from spot_jax.core.metrics import Outcomes
from spot_jax.core.types import Params
from spot_jax.method.arms import Arm
from spot_jax.method.choices import CountChoice
from spot_jax.method.encoding import Encoding
from spot_jax.method.runs import REAL, PooledRun


class RowDecisions(NamedTuple):
    """Of the unlabelled rows, and then of the candidates and the examples of unseen classes.

    Attributes:
      classes: [N], among the unseen ones: a row's label, or else its likeliest class.
      scores: [N], the selector's log-odds of keeping the row for that class.
      is_kept: [N], by the arm that is used.
    """

    classes: np.ndarray
    scores: np.ndarray
    is_kept: np.ndarray


class SideResult(NamedTuple):
    """What side information has added.

    Attributes:
      arms: by name, without `spot`.
      used: the arm that validation chose, or "inductive".
      policy: its params, which are empty if there was nothing to select or nothing to learn on.
      baseline: the outcomes without side information, on the rows that the arms are validated on.
      has_wrong_labels: whether the outside candidates do not resemble the classes of their labels.
    """

    arms: dict[str, Arm]
    used: str
    policy: Params
    decisions: RowDecisions
    baseline: list[Outcomes]
    has_wrong_labels: bool


class Trained(NamedTuple):
    """What a run has learned.

    Attributes:
      choices: how each arm selects from the generator's pool. Side information changes none.
      inductive_arm: what `spot` is without side information: "trained", "rule" or "all".
    """

    run: PooledRun
    choices: dict[str, CountChoice]
    inductive_arm: str
    arms: dict[str, Arm]
    side: SideResult | None = None

    @property
    def used(self) -> str:
        """The arm that `spot` is."""
        return self.side.used if self.side else self.inductive_arm

    @property
    def protocol(self) -> str:
        return self.run.side.protocol if self.side else "inductive"

    @property
    def encoding(self) -> Encoding:
        """From raw rows to those that the arms' tuned classifier takes."""
        return self.run.encodings[REAL]._replace(classifier=self.run.classifier)


def add_spot_arm[Value](arms: dict[str, Value], used: str) -> dict[str, Value]:
    """`arms`, preceded by `spot`, which is the arm `used`. "trained" is not listed twice."""
    return {"spot": arms[used]} | {x: arms[x] for x in arms if not x == used == "trained"}
