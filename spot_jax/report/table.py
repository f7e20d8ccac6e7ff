"""The summary that a run prints."""

import textwrap

from spot_jax.report.markup import Table
from spot_jax.report.scores import TEST, Results, Scores
from spot_jax.report.text import format_method, list_messages
from spot_jax.report.verdict import format_legend, format_verdict, get_verdict_keys
from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location

NO_SCORES_NOTE = "This run has no scores: it had no test rows, and too few classes for validation."


def format_summary(results: Results) -> str:
    """Formats a run's title, arm scores, verdicts, warnings and notes."""
    scores = Scores.from_runs([results])
    title = f"{results['config']['name']}: {format_method(results)}"
    if scores.run_count > 1:
        title += f", mean ± standard deviation over {scores.repeat_label}"
    body = [NO_SCORES_NOTE]
    if scores.get_accuracy_titles(scores.primary_part):
        compared_keys = get_verdict_keys(scores) if len(scores.arms) > 1 or scores.baselines else []
        label = "" if scores.primary_part == TEST else "Validation estimate, not a test score:\n"
        rows = scores.build_rows(scores.primary_part, compared_keys)
        rows += scores.build_baseline_rows(scores.primary_part, compared_keys)
        body = [
            label + Table.from_rows("", rows).to_text(),
            textwrap.fill(format_legend([scores]), 100) if compared_keys else "",
            "\n".join(format_verdict(scores)),
        ]
    return "\n\n".join(filter(None, [title, *body, "\n".join(list_messages(results))]))


def format_output_paths(root: Location, workdir: Location, results: Results) -> str:
    """The paths of the report in `root` and of the run's model, or its first class split's."""
    directory = workdir / next(iter(results["splits"])) if "splits" in results else workdir
    paths = {"Report": root / layout.PAGE, "Model": directory / layout.MODEL}
    return "\n".join(f"{title}: {path}" for title, path in paths.items() if storage.exists(path))
