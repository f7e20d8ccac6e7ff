"""The requested subset of one of the paper's tables, and its runs. Imports no JAX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from spot_jax.config import load_config
from spot_jax.config.parts import BUILT_IN_PARTS
from spot_jax.config.plugins import is_plugin
from spot_jax.errors import SpotError, build_unknown_name_error
from spot_jax.studies import predefined, search
from spot_jax.studies.points import Point, apply_changes, build_points
from spot_jax.studies.published import ABLATION, PublishedTable

_ADDITIONAL_GENERATOR = "gaussian"
_OPTION_BY_KEY = {"seed": "--seeds", "generator.name": "--generators"}


def get_method(settings: Mapping[str, Any]) -> str:
    """The name of a table's rows: the generator, and any other components that are plugins."""
    part_names = {key: str(settings.get(key, "")) for key in BUILT_IN_PARTS}
    plugin_settings = [f"{key}={name}" for key, name in part_names.items() if is_plugin(name)]
    return ",".join([settings["generator.name"], *plugin_settings])


@dataclass(frozen=True)
class ReproductionScope:
    """An empty sequence selects all of the table's values. `changes` apply to every config."""

    table: PublishedTable
    recipe: str = "default"
    changes: search.Changes = field(default_factory=dict)
    data: Sequence[str] = ()
    generators: Sequence[str] = ()
    seeds: Sequence[int] = ()
    splits: Sequence[int] = ()

    @property
    def is_ablation(self) -> bool:
        return self.table.protocol == ABLATION

    @property
    def data_sets(self) -> Sequence[str]:
        return self.data or self.table.data

    @property
    def generators_to_run(self) -> Sequence[str]:
        defaults = (
            [predefined.STUDY_GENERATOR]
            if self.is_ablation
            else [*self.table.figures, _ADDITIONAL_GENERATOR]
        )
        return self.generators or defaults

    def get_method_name(self, generator: str) -> str:
        return get_method({**self.changes, "generator.name": generator})

    def has_split(self, name: str) -> bool:
        """Whether the class split `name` is selected. Unnumbered splits always are."""
        match = re.fullmatch(r"split_(\d+)", name)
        return not (self.splits and match) or int(match[1]) in self.splits

    @cached_property
    def points(self) -> dict[tuple[str, str], list[Point]]:
        """The validated points by data set and generator: one each, except in the ablation."""
        self._validate_options()
        changes = search.cross_changes(
            predefined.one_at_a_time(
                [ABLATION, "controls"] if self.is_ablation else [], self.recipe
            ),
            search.grid({"seed": self.seeds or self.table.seeds}),
        )
        points = {}
        for data in self.data_sets:
            config = load_config(f"{data}:{self.recipe}")
            for generator in self.generators_to_run:
                overrides = {**self.table.changes, **self.changes, "generator.name": generator}
                points[data, generator] = build_points(apply_changes(config, overrides), changes)
        return points

    def _validate_options(self) -> None:
        for name in set(self.data) - set(self.table.data):
            raise build_unknown_name_error("data set of this table", name, self.table.data)
        for key in self.changes.keys() & _OPTION_BY_KEY:
            raise SpotError(f"Choose {key} with {_OPTION_BY_KEY[key]}.")
        if self.changes.keys() & {"data.dir", "data.folder"} and len(self.data_sets) > 1:
            raise SpotError(
                f"data.dir and data.folder locate one data set, but {len(self.data_sets)} are "
                "selected. Name one with --data, or set SPOT_DATA_DIR."
            )
