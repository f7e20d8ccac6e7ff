"""What a sweep has found: its best point, how clearly it leads, and which settings matter."""

import math
import statistics
from collections.abc import Sequence

from spot_jax.report.markup import Cell, Number, Table
from spot_jax.report.scores import TEST, format_gain
from spot_jax.report.statistics import ACCURACIES, Gain
from spot_jax.studies.importance import estimate_importances
from spot_jax.studies.ranking import RANKED, Row, list_varied_keys


def format_findings(rows: Sequence[Row]) -> list[str]:
    """Sentences on the best point, and on its lead over the next."""
    if not (scored := [row for row in rows if not math.isnan(row.score)]):
        return []
    best, subject = scored[0], "best" if len(rows) > 1 else "only"
    test_scores = [
        f"{ACCURACIES[key]} {best.mean[name]:.1f}"
        for key in ("zsl", "h")
        if (name := f"{TEST}.{RANKED}.{key}") in best.mean
    ]
    suffix = f", and on the test rows {' and '.join(test_scores)}" if test_scores else ""
    sentence = f"The {subject} point is {best.point.label}, with a validation score of"
    return [
        f"{sentence} {best.score:.1f}{suffix}.",
        *(_compare_points(best, x) for x in scored[1:2]),
    ]


def _compare_points(best: Row, runner_up: Row) -> str:
    scores, others = best.seed_scores, runner_up.seed_scores
    differences = [Gain(scores[seed] - x) for seed, x in others.items() if seed in scores]
    next_point = f"the next, {runner_up.point.label}"
    if len(differences) < 2:
        return (
            f"It leads {next_point}, by {best.score - runner_up.score:.1f}. Telling that from "
            "noise needs several seeds of both, as with --over seed=0,1,2."
        )
    gain = Gain.from_runs(differences)
    relation = "clearly above" if gain.sign > 0 else "not distinguishable from"
    return (
        f"It is {relation} {next_point}: the difference is {format_gain(gain)} over "
        f"{len(differences)} paired seeds, with its 95% confidence interval."
    )


def build_importance_table(rows: Sequence[Row]) -> Table:
    """The table has no rows unless the points separate the settings' effects."""
    scored = [row for row in rows if not math.isnan(row.score)]
    values = {key: [row.get_setting(key) for row in scored] for key in list_varied_keys(scored)}
    # Pruning chose the further seeds by the scores, so only those that all points ran are unbiased.
    seeds = set.intersection(*(set(row.results) for row in scored)) if scored else set()
    scores = [
        statistics.fmean(row.seed_scores[n] for n in seeds) if seeds else row.score
        for row in scored
    ]
    lines: list[dict[str, Cell]] = [
        {
            "setting": key,
            "% of variance": Number(x.variance_percentage, format_spec="z.0f"),
            "effect": Number(x.effect),
            "best value": x.best_level,
        }
        for key, x in estimate_importances(values, scores).items()
    ]
    caption = (
        "Each setting's importance in an additive model of the points' validation scores. The "
        "effect is the score at its best value minus that at its worst."
    )
    return Table.from_rows(caption, lines)
