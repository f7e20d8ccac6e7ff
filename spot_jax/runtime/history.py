"""Each loop's metrics over its steps, as a short series in the workdir's `history/`."""

from typing import Any

import numpy as np

from spot_jax.runtime import layout, storage
from spot_jax.runtime.storage import Location

_MAX_POINTS = 200


class History:
    """Means over fixed bins of steps, which do not depend on how often the loop was resumed."""

    def __init__(self, workdir: Location, stage: str, num_steps: int) -> None:
        self._stage = stage
        self._path = workdir / layout.HISTORY / f"{stage.replace('/', '.')}.json"
        self._bin_width = max(1, -(-num_steps // _MAX_POINTS))
        self._first_step, self._end_step = 0, 0
        self._sums: dict[str, np.ndarray] = {}

    def load(self) -> None:
        """Resume from the stored history. If it is missing or corrupt, a new one starts."""
        if stored := _read_history(self._path):
            self._first_step = stored["first"]
            self._end_step = stored["steps"]
            self._sums = stored["sums"]

    def add(self, first: int, end: int, metrics: dict[str, np.ndarray]) -> None:
        """Add the metrics of steps `first` to `end`. Repeated steps count once."""
        if not self._sums:
            self._first_step = first
        start = max(first, self._end_step)
        for key, values in metrics.items():
            sums = self._sums.setdefault(key, np.zeros(_MAX_POINTS))
            np.add.at(sums, np.arange(start, end) // self._bin_width, values[start - first :])
        self._end_step = max(end, self._end_step)

    def save(self) -> None:
        content = {
            "stage": self._stage,
            "width": self._bin_width,
            "steps": self._end_step,
            "sums": {key: x.tolist() for key, x in self._sums.items()},
            "first": self._first_step,
        }
        storage.write_json(self._path, content)


def read_histories(workdir: Location) -> dict[str, dict[str, list[Any]]]:
    """By stage name: `step`, the end of each bin, and each metric's mean in each bin."""
    histories = {}
    for stored in filter(None, map(_read_history, _list_files(workdir))):
        edges = np.append(np.arange(0, stored["steps"], stored["width"]), stored["steps"])
        counts = np.diff(np.maximum(edges, stored["first"]))
        points = np.flatnonzero(counts)
        histories[stored["stage"]] = {"step": edges[points + 1].tolist()} | {
            key: (sums[points] / counts[points]).tolist() for key, sums in stored["sums"].items()
        }
    return histories


def copy_histories(source: Location, target: Location) -> None:
    """Copy the history files of the workdir `source` to the workdir `target`."""
    for path in _list_files(source):
        storage.write_bytes(target / layout.HISTORY / path.name, path.read_bytes())


def _list_files(workdir: Location) -> list[Location]:
    directory = workdir / layout.HISTORY
    return [directory / name for name in storage.list_names(directory) if name.endswith(".json")]


def _read_history(path: Location) -> dict[str, Any] | None:
    consequence = "its steps are omitted from the training curves"
    return storage.read_optional_json(path, _parse_history, consequence)


def _parse_history(stored: dict[str, Any]) -> dict[str, Any]:
    counts = {key: int(stored[key]) for key in ("first", "steps", "width")}
    first, steps, width = counts.values()
    if not (width > 0 and 0 <= first <= steps <= width * _MAX_POINTS):
        raise ValueError(f"The step counts {counts} are inconsistent.")
    sums = {key: np.array(x, float).reshape(_MAX_POINTS) for key, x in stored["sums"].items()}
    return counts | {"stage": str(stored["stage"]), "sums": sums}
