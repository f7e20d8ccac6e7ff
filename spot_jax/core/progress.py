"""A progress bar with the remaining time on a terminal, and log lines otherwise."""

import logging
import time
from collections.abc import Iterable

from tqdm import tqdm

_LOG_SECONDS = 15.0

log = logging.getLogger("spot_jax")


def log_warnings(messages: Iterable[str]) -> None:
    """Log each distinct message as a warning, with a full stop appended."""
    for message in dict.fromkeys(messages):
        log.warning("Warning: %s.", message)


class Progress:
    """Shows the progress of one job. Silent unless the `spot_jax` logger shows INFO."""

    def __init__(self, name: str, start: int, total: int | None, unit: str = "step") -> None:
        self._name, self._total, self._unit = name, total, unit
        self._logged: tuple[float, int] | None = None  # The last log line's time and count.
        disable = None if log.isEnabledFor(logging.INFO) else True  # None: show only on a TTY.
        self._bar = tqdm(
            desc=name, initial=start, total=total, unit=unit, disable=disable, dynamic_ncols=True
        )

    def update(self, count: int, metrics: dict[str, float] | None = None) -> None:
        if not self._bar.disable:
            self._bar.update(count - self._bar.n)
            return
        now, parts = time.monotonic(), [f"{self._name}: {self._unit} {count}/{self._total or '?'}"]
        if self._logged:
            logged_time, logged_count = self._logged
            if count == logged_count or (now - logged_time < _LOG_SECONDS and count != self._total):
                return
            if self._total and count < self._total:
                remaining_seconds = (
                    (now - logged_time) / (count - logged_count) * (self._total - count)
                )
                parts.append(f"{tqdm.format_interval(remaining_seconds)} left")
        log.info(", ".join(parts + [f"{key} {x:.4g}" for key, x in (metrics or {}).items()]))
        self._logged = now, count

    def close(self) -> None:
        self._bar.close()
