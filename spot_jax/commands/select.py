"""`spot select`: scores and selects candidates from an external source."""

import contextlib
from collections.abc import Sequence

from spot_jax.commands.model_options import (
    add_encoder_options,
    build_model_parser,
    build_reader,
    open_model,
    parse_local_path,
    parse_positive_int,
)
from spot_jax.errors import SpotError


def run(program: str, arguments: Sequence[str]) -> None:
    parser = build_model_parser(
        program, "Write a score and a kept flag for each candidate of the unseen classes."
    )
    parser.add_argument(
        "candidates",
        type=parse_local_path,
        metavar="CANDIDATES",
        help="a table of labelled rows; or, after spot extract, labelled images, clips or texts",
    )
    parser.add_argument(
        "--keep",
        type=parse_positive_int,
        metavar="N",
        help="per class (default: all that are found to help)",
    )
    add_encoder_options(parser)
    options = parser.parse_args(arguments)
    model = open_model(options, [options.candidates], training=True)

    from spot_jax.data.table import concatenate_tables
    from spot_jax.data.table_writer import write_table
    from spot_jax.extract.text_tables import read_texts
    from spot_jax.model.candidates import select_external_candidates

    reader = build_reader(model, options)
    pool = concatenate_tables(reader.stream_rows([options.candidates]))
    score, kept = select_external_candidates(model, pool, options.keep)
    columns = {"id": pool.ids, "label": pool.labels, "score": score, "kept": kept}
    if "text" not in (pool.columns or ()):
        with contextlib.suppress(SpotError):  # The input is not a table, or has no texts.
            texts = {x.row: str(x.content) for x in read_texts(options.candidates, reader.titles)}
            columns["text"] = [texts.get(row, "") for row in pool.rows.tolist()]
    write_table(options.out, [columns])
    print(f"{options.out}: kept {kept.sum():,} of {len(kept):,} candidates")
