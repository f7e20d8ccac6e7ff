"""Training curves of the reward and the losses, for one run or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spot_jax.report.charts import Axis, Plot, Series
from spot_jax.report.page import Section

Histories = Mapping[str, Mapping[str, list[Any]]]  # The result of `read_histories`.

MAX_CURVES = 6  # Per plot; the number of `class-N` colours in `palette.py`.
_GENERATOR_PREFIX = "generator/task/"
_SELECTOR_METRICS = ("reward", "validation_reward", "kept_share", "policy_loss", "value_loss")
_EXPORTED_METRICS = ("reward", "validation_reward")
_MAX_PLOTS = 24


def build_curve_sections(runs: Mapping[str, Sequence[Histories]], note: str = "") -> list[Section]:
    """Plots one line per name: the mean over its runs. `note` is appended to the section text."""
    selector_plots: dict[str, list[Series]] = {}
    generator_plots: dict[str, list[Series]] = {}
    for index, (name, repeats) in enumerate(runs.items()):
        for stage, history in (repeats[0] if repeats else {}).items():
            if stage.startswith(("selector/", "side/policy/")):
                plots = selector_plots
                titles = {key: key for key in _SELECTOR_METRICS if key in history}
            elif stage.startswith(_GENERATOR_PREFIX):
                phase = stage.removeprefix(_GENERATOR_PREFIX)
                plots = generator_plots
                titles = {k: f"{k} ({phase})" for k in history if k != "step"}
            else:
                continue
            steps = history["step"]
            aligned_histories = [
                run[stage] for run in repeats if run.get(stage, {}).get("step") == steps
            ]
            for key, title in titles.items():
                values = np.mean([aligned[key] for aligned in aligned_histories], axis=0)
                if np.isfinite(values).any():
                    mark = "line" if len(steps) > 1 else "point"
                    line = Series(name, f"class-{index}", mark, steps, values)
                    plots.setdefault(title, []).append(line)
    return [
        Section(
            "The selector's training",
            "The reward is what a sampled selection gains on an episode, in a score between 0 and "
            f"1. Episodes differ, so it moves from step to step. {note}",
            [_build_plot(*item) for item in selector_plots.items()],
        ),
        Section(
            "The generator's training",
            f"The losses of the generator that made the final pool, with each one's phase. {note}",
            [_build_plot(*item) for item in generator_plots.items()][:_MAX_PLOTS],
        ),
    ]


def _build_plot(title: str, lines: list[Series]) -> Plot:
    last_step = max(np.asarray(line.x).max().item() for line in lines)
    values = np.hstack([line.y for line in lines])
    return Plot(
        title.replace("_", " ").capitalize(),
        Axis(0, last_step, {0: "0", last_step: f"{last_step:,}"}, "Step"),
        Axis.from_values(values[np.isfinite(values)]),
        lines,
        "small",
        file_name=title.replace("_", "-") if title in _EXPORTED_METRICS else "",
    )
