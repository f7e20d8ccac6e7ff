"""`--config=FILE` and `--config.KEY=VALUE`, which several commands take."""

import argparse
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from spot_jax import environment
from spot_jax.bundled import find_bundled_configs
from spot_jax.errors import SpotError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_OVERRIDE_PREFIX = "--config."


def build_config_parser(
    program: str, description: str, default: str | None = None
) -> argparse.ArgumentParser:
    """A parser for `--config`. Pass the remainder from `parse_known_args` to `parse_config`."""
    parser = argparse.ArgumentParser(
        program,
        description=description,
        epilog="Change a setting with --config.KEY=VALUE, as in --config.generator.name=gaussian. "
        "`spot train --config=NAME --print-settings` lists the keys and their values.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        required=default is None,
        default=default,
        metavar="FILE[:paper]",
        help=f"a config file, or one of: {', '.join(find_bundled_configs())}. "
        "':paper' picks the paper's recipe",
    )
    return parser


def add_job_options(parser: argparse.ArgumentParser) -> None:
    """Adds `--download` and `--distributed`, for the commands that train."""
    parser.add_argument("--download", action="store_true", help="fetch missing benchmark files")
    add_distributed_option(parser)


def add_distributed_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--distributed", action="store_true", help="run as one of a job's several processes"
    )


def split_comma_list(text: str) -> list[str]:
    """The distinct items of a comma-separated list, in order."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def parse_config(reference: str, overrides: Sequence[str]) -> ConfigDict:
    """Loads the config `reference`, applies `overrides` and validates the result."""
    from spot_jax.config import load_config, override, resolve

    config = load_config(reference)
    for key, text in parse_overrides(overrides):
        override(config, key, text)
    environment.enable_program_cache()
    resolve(config)
    return config


def parse_overrides(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the key and the unparsed value of each `--config.KEY=VALUE`."""
    arguments = iter(overrides)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE_PREFIX):
            raise SpotError(
                f"Unknown argument '{argument}'. Settings take the form --config.KEY=VALUE."
            )
        key, has_value, text = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        yield key, text if has_value else next(arguments, "")
