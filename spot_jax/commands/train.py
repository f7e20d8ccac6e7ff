"""`spot train`: trains and evaluates one config."""

from collections.abc import Sequence

from spot_jax.commands.options import (
    add_job_options,
    build_config_parser,
    parse_config,
    parse_overrides,
)


def run(program: str, arguments: Sequence[str]) -> None:
    parser = build_config_parser(
        program,
        "Train a feature generator, the selector and a classifier for each arm, and print their "
        "scores. The same command resumes a stopped run.",
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="a directory or gs:// path; by default under runs/"
    )
    parser.add_argument(
        "--print-settings",
        action="store_true",
        help="print each setting's key and value, and do not train",
    )
    add_job_options(parser)
    options, overrides = parser.parse_known_args(arguments)
    config = parse_config(options.config, overrides)
    if options.print_settings:
        from spot_jax.config.resolution import format_resolved_settings

        print(format_resolved_settings(config))
        return

    from spot_jax.job import train_in_workdir
    from spot_jax.report.table import format_output_paths, format_summary
    from spot_jax.runtime.cluster import join_cluster
    from spot_jax.runtime.workdir import restore_initial_settings

    with join_cluster(options.distributed) as is_primary:
        config = restore_initial_settings(config, options.workdir, dict(parse_overrides(overrides)))
        results, workdir = train_in_workdir(config, options.workdir, options.download)
    if is_primary:
        print(format_summary(results), format_output_paths(workdir, workdir, results), sep="\n\n")
