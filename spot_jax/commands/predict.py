"""`spot predict`: classifies new rows, images, clips or texts with a run's model."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from spot_jax.commands.model_options import (
    add_encoder_options,
    build_model_parser,
    build_reader,
    open_model,
    parse_local_path,
    parse_positive_int,
)
from spot_jax.errors import SpotError

_SIDE_HELP = {
    "unlabelled": "rows of any classes, from which the unseen ones learn; INPUT itself may be it",
    "candidates": "rows with labels that may be wrong, from any outside source",
    "examples": "a few trusted rows, which are added to their classes",
}


def run(program: str, arguments: Sequence[str]) -> None:
    options = _build_parser(program).parse_intermixed_args(arguments)
    side_paths = {name: path for name in _SIDE_HELP if (path := getattr(options, name))}
    retraining_paths = [*filter(None, [options.add_classes]), *side_paths.values()]
    if options.keep_training_rows and not options.save_model:
        raise SpotError("--keep-training-rows is for the model of --save-model. Give that too.")
    model = open_model(
        options,
        [*options.inputs, *retraining_paths],
        training=bool(retraining_paths or options.save_model),
    )

    from spot_jax.data.table_writer import write_table
    from spot_jax.extract import needs_encoding
    from spot_jax.model.files import check_no_existing_model, save_model
    from spot_jax.model.predictions import stream_top_classes
    from spot_jax.model.statistics import prepare_for_saving
    from spot_jax.runtime.storage import parse_location

    if options.unseen_share is not None:
        model = model.with_unseen_share(options.unseen_share)
    if options.reject is not None:
        model.compute_threshold(options.reject, options.unseen_only)  # Validates --reject early.
    reader, record = build_reader(model, options), model.card.encoders.get("features")
    if (
        options.id_column
        and record
        and needs_encoding(options.inputs[0], record["kind"], reader.titles)
    ):
        raise SpotError(
            "--id-column is for tables of features. A text is named by the column 'id', and a "
            "file by its path."
        )
    if options.save_model:
        check_no_existing_model(parse_location(options.save_model), options.overwrite)
        if options.keep_training_rows:
            model = prepare_for_saving(model, True)  # Raises before any training.
    batches = reader.stream_rows(options.inputs)
    first_batch = next(batches)  # An invalid file raises before any training.
    tables = {name: reader.read_side_table(name, path) for name, path in side_paths.items()}
    if options.add_classes:
        from spot_jax.model.retraining import add_classes

        model = add_classes(model, reader.read_classes(options.add_classes))
    if side_paths:
        from spot_jax.model.side import adapt_model

        is_transductive = "unlabelled" in side_paths and options.inputs == [options.unlabelled]
        model = adapt_model(model, tables, is_transductive)
    if options.save_model:
        saved = prepare_for_saving(model, options.keep_training_rows)
        save_model(saved, parse_location(options.save_model))
    counts = Counter[str]()

    def stream_predictions() -> Iterator[dict[str, Any]]:
        rows = chain([first_batch], batches)
        for columns in stream_top_classes(
            model, rows, options.top, options.unseen_only, options.reject
        ):
            counts.update(rows=len(columns["id"]), rejected=columns["label"].count(""))
            yield columns

    write_table(options.out, stream_predictions())
    rejected_suffix = f", of which {counts['rejected']:,} are rejected" if options.reject else ""
    print(f"{options.out}: {counts['rows']:,} rows{rejected_suffix}")


def _build_parser(program: str) -> argparse.ArgumentParser:
    parser = build_model_parser(
        program, "Write each row's id, and its likeliest classes with their probabilities."
    )
    add = parser.add_argument
    add(
        "inputs",
        type=parse_local_path,
        nargs="+",
        metavar="INPUT",
        help="a table of features; after spot extract, images, clips, texts or their directories",
    )
    add(
        "--top",
        type=parse_positive_int,
        default=3,
        metavar="N",
        help="classes per row (default: %(default)s)",
    )
    add("--unseen-only", action="store_true", help="choose among the unseen classes alone")
    add(
        "--reject",
        type=float,
        metavar="SHARE",
        help="leave the label empty for rows less familiar than all but that share of known ones",
    )
    add(
        "--unseen-share",
        type=float,
        metavar="SHARE",
        help="the expected share of rows of unseen classes; the offset then aims at accuracy",
    )
    add(
        "--add-classes",
        type=parse_local_path,
        metavar="FILE",
        help="more unseen classes: their names, or a table of 'label' and a vector or 'text'",
    )
    for name, help_text in _SIDE_HELP.items():
        add(f"--{name}", type=parse_local_path, metavar="PATH", help=help_text)
    add("--save-model", metavar="DIR", help="save the model, with what those five options change")
    add(
        "--keep-training-rows",
        action="store_true",
        help="the saved model holds its rows, and not only their class statistics",
    )
    add_encoder_options(parser)
    return parser
