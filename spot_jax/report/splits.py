"""The `results.json` of a run over several class splits."""

from typing import Any

from spot_jax.report.scores import BASELINES, TEST, VALIDATION, Scores
from spot_jax.report.statistics import reduce_leaves, serialize_gains
from spot_jax.report.text import merge_lines

_SUMMED_KEYS = ("generator_steps", "seconds")
_SHARED_KEYS = ("format", "scored_on", "validated", "protocol", "generator")
_MACHINE_KEYS = ("versions", "devices", "dtype")


def aggregate_splits(
    splits: dict[str, dict[str, Any]], config: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    """The `results.json` layout of one run with mean scores, plus "spread" and "splits"."""
    runs = list(splits.values())
    scores = Scores.from_runs(runs)

    def fill_missing(numbers: dict[str, Any]) -> dict[str, Any]:
        """Adds None for each score that some split lacks."""
        return {
            part: {arm: dict.fromkeys(runs[0][part][arm]) | x for arm, x in numbers[part].items()}
            for part in (TEST, VALIDATION)
        }

    def merge_messages(key: str) -> list[str]:
        return merge_lines({name: results.get(key, []) for name, results in splits.items()})

    files = {file["sha256"]: file for run in runs for file in run["data"]["files"]}
    return {
        **{key: runs[-1][key] for key in (*_SHARED_KEYS, *_MACHINE_KEYS) if key in runs[-1]},
        "selector": {"used": "+".join(scores.used)},
        "chance": scores.chance,
        **fill_missing(scores.mean),
        "spread": fill_missing(scores.std),
        "errors": scores.mean["errors"],
        "differences": serialize_gains(scores.gains),
        "validation_chance": scores.mean["validation_chance"] or None,
        BASELINES: _aggregate_baselines(scores.baselines),
        **reduce_leaves([{key: run[key] for key in _SUMMED_KEYS} for run in runs], sum),
        "notes": notes + merge_messages("notes"),
        "warnings": merge_messages("warnings"),
        "config": config,
        "data": {"files": list(files.values())},
        "splits": splits,
    }


def _aggregate_baselines(scores: Scores | None) -> dict[str, Any]:
    if scores is None:
        return {}
    return {
        name: scores.mean[TEST][name] | {"differences": differences}
        for name, differences in serialize_gains(scores.gains).items()
    }
