"""What a model keeps of its scoring episodes, to set an offset or a threshold later."""

from spot_jax.classifiers.familiarity import compute_familiarity_quantiles
from spot_jax.core.types import Params, PooledTask, Rows
from spot_jax.method.arms import Arm, Trial
from spot_jax.method.runs import PooledRun


def summarise_arm(run: PooledRun, arm: Arm) -> Params:
    """Empty without episodes. The curve's offsets are relative to the one that aims at H."""
    if not (arm.episodes and arm.offset):
        return {}
    episodes = [
        (_filter_scored_rows(x), x.selection.keep, run.encodings[x.pooled.name].embedding)
        for x in arm.episodes
    ]
    return {"curve": arm.offset.curve, "familiarity": compute_familiarity_quantiles(episodes)}


def _filter_scored_rows(trial: Trial) -> PooledTask:
    if trial.is_scored is None:
        return trial.pooled
    x, y = trial.pooled.held_out.unpadded()
    return trial.pooled.replace(held_out=Rows.of(x[trial.is_scored], y[trial.is_scored]))
