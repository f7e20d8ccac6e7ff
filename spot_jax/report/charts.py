"""The geometry of a report's charts, which `templates/blocks.html` draws as SVG.

Positions are percentages of the plot area, so that a plot can be resized without scaling its text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spot_jax.report.markup import Number

IMAGES_PER_CELL = 8
_GREY_LEVELS, _IMAGE_GAP = 4, 2


class Axis(NamedTuple):
    """A value range, and its tick labels by value."""

    low: float
    high: float
    ticks: dict[float, str]
    title: str = ""

    @classmethod
    def from_values(cls, values: ArrayLike, title: str = "", min_span: float = 0.0) -> Axis:
        """An axis that covers `values`, with round limits and at most six ticks.

        `min_span` keeps small differences from being magnified.
        """
        numbers = np.asarray(values, float)
        low, high = float(numbers.min()), float(numbers.max())
        span = max(high - low, min_span, 1e-3 * abs(high)) or 1.0
        padding = (span - (high - low)) / 2
        low, high = low - padding, high + padding
        power = 10.0 ** math.floor(math.log10(span / 5))
        for step in (factor * power for factor in (1, 2, 5, 10, 20)):
            first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
            if last - first <= 5:
                break
        ticks = {
            n * step: str(Number(n * step, format_spec="z.5g")) for n in range(first, last + 1)
        }
        return cls(first * step, last * step, ticks, title)

    def to_percent(self, value: ArrayLike) -> np.ndarray:
        """The position of each value, in percent of the axis length."""
        return np.round(100 * (np.asarray(value, float) - self.low) / (self.high - self.low), 2)


class Series(NamedTuple):
    """Points of one colour.

    Attributes:
      name: the legend label. A series with an empty name has no legend entry.
      colour: a key of `palette.COLOURS`, which is also a CSS class.
      mark: "line", "area", "dot", "point", "cross" or "speck".
    """

    name: str
    colour: str
    mark: str
    x: ArrayLike
    y: ArrayLike


@dataclass(frozen=True)
class Plot:
    """Series on two axes.

    Attributes:
      mark_legend: labels marks that mean the same in every colour.
      file_name: the stem of its PDF file, if it is exported.
    """

    kind: ClassVar = "plot"
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    shape: str = "wide"
    mark_legend: dict[str, str] = field(default_factory=dict)
    file_name: str = ""

    def format_path(self, series: Series) -> str:
        """SVG path data in a 100 by 100 view box. Non-finite points are omitted."""
        points = np.column_stack([self.x.to_percent(series.x), 100 - self.y.to_percent(series.y)])
        coordinates = [f"{x:.4g} {y:.4g}" for x, y in points[np.isfinite(points).all(axis=1)]]
        if series.mark in ("line", "area"):
            return f"M{' '.join(coordinates)}"
        stroke = "m-1 0h2m-1-1v2" if series.mark == "cross" else "h.001"
        return "".join(f"M{coordinate}{stroke}" for coordinate in coordinates)


@dataclass(frozen=True)
class Intervals:
    """Values with error bars on one axis. `rows` is keyed by row label, then by colour."""

    kind: ClassVar = "intervals"
    title: str
    rows: dict[str, dict[str, Number]]
    from_zero: bool = False
    file_name: str = ""

    @property
    def axis(self) -> Axis:
        bounds = [
            bound
            for row in self.rows.values()
            for n in row.values()
            for bound in self.get_bounds(n)
        ]
        return Axis.from_values(bounds + [0.0] * self.from_zero, min_span=2)

    @staticmethod
    def get_bounds(number: Number) -> tuple[float, float]:
        assert number.value is not None
        half_width = number.margin or number.std or 0
        return number.value - half_width, number.value + half_width


@dataclass(frozen=True)
class ImageGrid:
    """Square images [N, image_size²] with values in [0, 1], by row and column title."""

    kind: ClassVar[str] = "images"

    rows: dict[str, dict[str, np.ndarray]]
    image_size: int

    @property
    def width(self) -> int:
        return IMAGES_PER_CELL * (self.image_size + _IMAGE_GAP)

    def format_paths(self, images: np.ndarray) -> dict[float, str]:
        """Lays out `images` [N, image_size²] in a row, and returns an SVG path per opacity."""
        levels = np.rint(_GREY_LEVELS * images.reshape(-1, self.image_size, self.image_size))
        return {
            level / _GREY_LEVELS: "".join(
                f"M{index * (self.image_size + _IMAGE_GAP) + x} {y}h1"
                for index, y, x in np.argwhere(levels == level).tolist()
            )
            for level in range(1, _GREY_LEVELS + 1)
        }


class Photo(NamedTuple):
    """A row's id, and the URL of its image: a file's, or a data URL."""

    title: str
    url: str


@dataclass(frozen=True)
class PhotoGrid:
    """The user's images, by row and column title."""

    kind: ClassVar[str] = "images"

    rows: dict[str, dict[str, list[Photo]]]
