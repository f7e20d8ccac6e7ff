"""Writes a run's report and its exported tables. The directory may be in a bucket."""

from dataclasses import replace

from spot_jax.data.benchmarks.glyphs import RENDERERS
from spot_jax.data.table_writer import write_table
from spot_jax.report import diagnosis
from spot_jax.report.arms import build_arm_charts, build_arm_sections, build_headline
from spot_jax.report.candidates import build_candidate_columns
from spot_jax.report.curves import build_curve_sections
from spot_jax.report.feature_maps import build_map_section, sample_real_rows
from spot_jax.report.images import ImageRenderer, build_mistake_section, build_selection_section
from spot_jax.report.markup import Table
from spot_jax.report.metadata import build_metadata_section, format_subtitle
from spot_jax.report.page import Page, Section
from spot_jax.report.results import Evaluation
from spot_jax.report.scores import TEST, Results, Scores
from spot_jax.report.table import NO_SCORES_NOTE
from spot_jax.report.text import format_method, list_messages
from spot_jax.report.verdict import format_verdict
from spot_jax.runtime import storage
from spot_jax.runtime.history import read_histories
from spot_jax.runtime.layout import CANDIDATE_FEATURES, CANDIDATES, PER_CLASS
from spot_jax.runtime.storage import Location


def write_run_report(
    directory: Location, results: Results, evaluation: Evaluation, with_figures: bool = True
) -> None:
    """Writes the report of one run, from its `results.json` and its evaluation."""
    trained, dataset = evaluation.trained, evaluation.dataset
    scores = Scores.from_runs([results])
    scores = replace(scores, std=scores.std | {TEST: scores.mean["errors"]})
    config, exports, sections = results["config"], {}, list[Section]()
    renderer = ImageRenderer(
        directory, config["data"]["format"] in RENDERERS, config.get("embed_images", False)
    )
    if predictions := evaluation.predictions:
        exports[PER_CLASS] = diagnosis.build_class_columns(predictions, dataset)
        shown_predictions = {arm: predictions[arm] for arm in scores.arms}
        sections += (
            diagnosis.build_trade_off_section(shown_predictions),
            diagnosis.build_class_section(shown_predictions, dataset),
            build_mistake_section(renderer, predictions["spot"], dataset),
        )
    if trained.side and dataset.side.unlabelled is not None:
        sections.append(build_selection_section(renderer, trained.side, dataset))
    if dataset.task.num_unseen:
        real_rows = sample_real_rows(trained, evaluation.test)
        kept_rows = real_rows if config.get("keep_training_rows", True) else None
        columns, arrays = build_candidate_columns(trained, dataset, kept_rows)
        exports |= {CANDIDATES: columns, CANDIDATE_FEATURES: columns | arrays}
        sections.append(build_map_section(trained.arms["spot"], real_rows, dataset.class_names))
    _build_page(
        results, scores, sections, build_curve_sections({"": [read_histories(directory)]})
    ).write(directory, with_figures=with_figures)
    with storage.stage_directory(directory) as local_directory:
        for file_name, content in exports.items():
            write_table(local_directory / file_name, [content])


def write_summary_report(directory: Location, results: Results) -> None:
    """Writes the report of a run over several class splits."""
    scores_by_split = {name: Scores.from_runs([split]) for name, split in results["splits"].items()}
    rows = [
        {"split": name, **scores.build_row("spot", TEST)}
        for name, scores in scores_by_split.items()
    ]
    caption = "Test accuracy of spot in each split, in percent, and candidates kept per class."
    section = Section(
        "Each split",
        "Each split's directory has its own report, with its curves, mistakes and feature maps.",
        [Table.from_rows(caption, rows), *build_arm_charts(scores_by_split, TEST)],
    )
    _build_page(results, Scores.from_runs([results]), [section], []).write(directory)


def _build_page(
    results: Results, scores: Scores, test_sections: list[Section], trailing_sections: list[Section]
) -> Page:
    name, numbers = results["config"]["name"], build_headline(scores)
    test, *validation = build_arm_sections(scores, f"{name}: {format_method(results)}")
    sections = [
        test,
        *test_sections,
        *validation,
        *trailing_sections,
        build_metadata_section(results),
    ]
    verdict_text = " ".join(format_verdict(scores)) if numbers else NO_SCORES_NOTE
    return Page(
        name, format_subtitle(results), sections, numbers, verdict_text, list_messages(results)
    )
