"""The metrics that a run sends to the user's callback, as for an experiment tracker."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import FrozenConfigDict

from spot_jax.engine.jobs import Job
from spot_jax.errors import CallbackError
from spot_jax.report.scores import PART_LABELS


class MetricEvent(NamedTuple):
    """The metrics of one training step, or one arm's final scores.

    Attributes:
      workdir: identifies the run.
      config: the run's resolved settings.
      stage: a training loop, such as "selector/ppo"; or "validation/ARM" or "test/ARM".
      step: counts from 1 within a loop, and is 0 for final scores.
    """

    workdir: str
    config: FrozenConfigDict
    stage: str
    step: int
    metrics: dict[str, float]


type Callback = Callable[[MetricEvent], object]


def send_metrics(
    callback: Callback, job: Job, stage: str, step: int, metrics: dict[str, float]
) -> None:
    try:
        callback(MetricEvent(str(job.workdir), job.settings, stage, step, metrics))
    except Exception as error:  # User code can raise any type.
        raise CallbackError from error


def collect_scores(results: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """The measured scores in `results`, by "test/ARM" and "validation/ARM"."""
    scores = {
        f"{label}/{arm}": {key: x for key, x in values.items() if x is not None}
        for part, label in PART_LABELS.items()
        for arm, values in results.get(part, {}).items()
    }
    return {stage: values for stage, values in scores.items() if values}
