"""Valid ranges of numeric settings, as (predicate, description for error messages)."""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]
Range = tuple[Callable[[float], bool], str]

POSITIVE: Range = (lambda value: value > 0, "above 0")
NON_NEGATIVE: Range = (lambda value: value >= 0, "0 or more")
DECAY: Range = (lambda value: 0 <= value < 1, "at least 0 and below 1")
FRACTION: Range = (lambda value: 0 < value <= 1, "above 0 and at most 1")


def make_closed_range(low: float, high: float) -> Range:
    return (lambda value: low <= value <= high, f"from {low} to {high}")
