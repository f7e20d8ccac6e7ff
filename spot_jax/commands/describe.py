"""`spot describe`: prints a data set's statistics and problems."""

from collections.abc import Sequence

from spot_jax.commands.options import build_config_parser, parse_config
from spot_jax.errors import SpotError


def run(program: str, arguments: Sequence[str]) -> None:
    parser = build_config_parser(
        program,
        "Show a data set's counts, widths, splits and problems, without training. The exit status "
        "is 1 if a run would refuse the data.",
    )
    parser.add_argument("--download", action="store_true", help="fetch missing benchmark files")
    options, overrides = parser.parse_known_args(arguments)
    config = parse_config(options.config, overrides)

    from spot_jax.config import resolve
    from spot_jax.data.overview import describe_dataset, list_data_warnings
    from spot_jax.method.limits import check_size
    from spot_jax.runtime.staging import load_splits_from_anywhere

    settings = resolve(config)
    splits = load_splits_from_anywhere(settings.data, options.download)
    problems, errors = list(splits.notes), []
    for split in splits.named_splits:
        dataset = split.build_dataset()
        prefix = f"{split.reference}: " if len(splits.named_splits) > 1 else ""
        fields = ({"Split": split.reference} if split.reference else {}) | describe_dataset(dataset)
        lines = (f"{heading:<18}{value}" for heading, value in fields.items())
        print(*(line.replace("\n", "\n" + " " * 18) for line in lines), "", sep="\n")
        try:
            problems += [f"{warning[0].upper()}{warning[1:]}." for warning in dataset.check()]
            check_size(settings, dataset.task)
        except SpotError as error:
            errors.append(f"{prefix}{error}")
        problems += list_data_warnings(dataset)
    if problems:
        print("Problems", *(f"- {problem}" for problem in dict.fromkeys(problems)), sep="\n")
    if errors:
        raise SpotError("\n".join(errors))
    if not problems:
        print("No problems found.")
