"""Builds a sweep's validated and named points from config changes. Imports no JAX."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FrozenConfigDict

from spot_jax.config import override, resolve
from spot_jax.config.activity import explain_inactive_key
from spot_jax.config.digest import compute_digest
from spot_jax.config.plugins import is_plugin
from spot_jax.config.resolution import flatten, format_value
from spot_jax.errors import SpotError
from spot_jax.studies.search import LABEL, Changes, TpeSearch, check_count

BASE = "base"
_MAX_NAME_LENGTH = 100


class Point(NamedTuple):
    """Runs that differ only in their seed.

    Attributes:
      changes: its overrides of the config, each converted to its setting's type.
      name: its directory name. `BASE` is the point whose changes have no effect.
      runs: the resolved settings, by seed.
      config: the config that `runs` were resolved from, except for the seed.
      title: the "label" of its changes, if they have one.
    """

    changes: dict[str, Any]
    name: str
    runs: dict[int, FrozenConfigDict]
    config: ConfigDict
    title: str = ""

    @property
    def settings(self) -> FrozenConfigDict:
        """Those of its first seed."""
        return next(iter(self.runs.values()))

    @property
    def label(self) -> str:
        text = self.title or format_settings(self.changes)
        return f"{text} ({BASE})" if text and self.name == BASE else text or BASE


def build_points(config: ConfigDict, changes: Sequence[Changes]) -> list[Point]:
    """Validate every run's settings, and group them. Equivalent changes count once."""
    check_count(len(changes))
    base, points = resolve(config).to_dict(), dict[str, Point]()
    for labelled_changes in changes:
        run_changes = {key: x for key, x in labelled_changes.items() if key != LABEL}
        try:
            run_config = apply_changes(config, run_changes)
            settings = resolve(run_config)
        except SpotError as error:
            raise SpotError(f"At {format_settings(run_changes)}: {error}") from error
        typed_changes = {key: run_config[key] for key in run_changes if key != "seed"}
        changed_values = diff_settings(base, settings.to_dict() | {"seed": base["seed"]})
        name = _format_directory_name(typed_changes, changed_values) if changed_values else BASE
        title = str(labelled_changes.get(LABEL, ""))
        point = points.setdefault(
            compute_digest(changed_values), Point(typed_changes, name, {}, run_config, title)
        )
        point.runs[settings.seed] = settings
    return list(points.values())


def validate_search(config: ConfigDict, changes: Sequence[Changes] | TpeSearch) -> list[Point]:
    """The points of `changes`; for an adaptive search, a random sample of those it may propose.

    Raises:
      SpotError: if a point is invalid, or if the points would be compared by a setting that has no
        effect at any of them.
    """
    if isinstance(changes, TpeSearch):
        changes = changes.draw_probes()
    points = build_points(config, changes)
    labels = [label for point in points if (label := point.title)]
    if len(set(labels)) < len(labels):
        raise SpotError(f"Two points have the label '{max(labels, key=labels.count)}'.")
    keys = {key for run_changes in changes for key in run_changes} - {LABEL, "seed"}
    messages = explain_inactive_keys(points, keys)
    for key, message in messages.items():
        is_axis = len(changes) > 1 and all(key in run_changes for run_changes in changes)
        # One point compares nothing, and a ready study keeps its other factors.
        if is_axis or (len(changes) > 1 and len(messages) == len(keys)):
            raise SpotError(f"{message}.")
    return points


def collect_changed_keys(points: Iterable[Point]) -> set[str]:
    return {key for point in points for key in point.changes}


def explain_inactive_keys(points: Sequence[Point], keys: Iterable[str]) -> dict[str, str]:
    """A message for each of `keys` that has no effect at any of the `points`."""
    settings = [point.settings.to_dict() for point in points]
    return {
        key: f"{key} has no effect at any point of this sweep: {reasons[0]}"
        for key in sorted(keys)
        if all(reasons := [explain_inactive_key(key, x) for x in settings])
    }


def apply_changes(config: ConfigDict, changes: Changes) -> ConfigDict:
    """A copy of `config` with `changes`. "none" leaves an unset setting unset."""
    result = copy.deepcopy(config)
    unset = {key for key, value in flatten(config.to_dict()) if value is None}
    # Plugins first, since they add their own keys.
    for key in sorted(changes, key=lambda key: not is_plugin(str(changes[key]))):
        if not (key in unset and str(changes[key]).lower() == "none"):
            override(result, key, str(changes[key]))
    return result


def diff_settings(base: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `settings`, by dotted key, that differ from those of `base`."""
    before, after = dict(flatten(base)), dict(flatten(settings))
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def build_file_name(label: str, content: Any) -> str:
    """A portable file name: the sanitised `label` and a digest of `content`."""
    return (
        f"{re.sub(r'[^A-Za-z0-9.=+,_-]', '_', label)[:_MAX_NAME_LENGTH]}-{compute_digest(content)}"
    )


def format_settings(changes: Changes) -> str:
    return " ".join(f"{key}={format_value(x)}" for key, x in changes.items())


def _format_directory_name(changes: Changes, changed_values: Changes) -> str:
    """Omits changes without effect, so that a larger grid reuses the same directory."""
    keys = sorted(changes.keys() & changed_values.keys() or changes)
    return build_file_name(format_settings({key: changes[key] for key in keys}), changed_values)
