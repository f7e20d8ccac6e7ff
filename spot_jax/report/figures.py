"""Draws a report's charts as PDF files, at the width of a paper's column."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from spot_jax.report.charts import Intervals, Plot
from spot_jax.report.palette import COLOURS
from spot_jax.runtime import storage
from spot_jax.runtime.storage import Location

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MANIFEST = ".figures.json"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "text.parse_math": False,  # Labels may be the user's text.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MARK_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.2},
    "dot": {"linestyle": "", "marker": "o", "markersize": 5},
    "point": {"linestyle": "", "marker": "o", "markersize": 2.5},
}
_WIDTH_INCHES, _PLOT_HEIGHT_INCHES, _ROW_HEIGHT_INCHES = 3.3, 2.4, 0.07


def write_figures(directory: Location, charts: Sequence[Plot | Intervals]) -> None:
    """Writes each chart to `directory`/FILE_NAME.pdf. A repeated name gets a number.

    It removes the other figures of the previous call, and no file of the user's.
    """
    name_counts, file_names = Counter[str](), []
    for chart in charts:
        name_counts[chart.file_name] += 1
        suffix = f"-{count}" if (count := name_counts[chart.file_name]) > 1 else ""
        file_names.append(f"{chart.file_name}{suffix}.pdf")
        storage.write_bytes(directory / file_names[-1], render_pdf(chart))
    previous_names = storage.read_optional_json(
        directory / _MANIFEST, lambda x: set(x["files"]), "earlier figures are kept"
    )
    for name in storage.list_names(directory):
        if name in (previous_names or ()) and name not in file_names:
            (directory / name).unlink(missing_ok=True)
    if file_names or previous_names:
        storage.write_json(directory / _MANIFEST, {"files": file_names})


def render_pdf(chart: Plot | Intervals) -> bytes:
    import matplotlib  # Its import takes half a second.
    from matplotlib.figure import Figure

    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")
        figure = Figure((_WIDTH_INCHES, _PLOT_HEIGHT_INCHES))
        axes = figure.add_subplot()
        legend = (
            _draw_plot(axes, chart) if isinstance(chart, Plot) else _draw_intervals(axes, chart)
        )
        if legend:
            labels = list(map(_replace_surrogates, legend))
            axes.legend(legend.values(), labels, loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(content, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return content.getvalue()


def _draw_plot(axes: Axes, plot: Plot) -> dict[str, Any]:
    """Returns the legend's artists by label."""
    legend = {}
    for index, series in enumerate(plot.series):
        style: dict[str, Any] = _MARK_STYLES[series.mark] | {"color": _get_colour(series.colour)}
        (line,) = axes.plot(series.x, series.y, clip_on=False, zorder=3 - index / 1000, **style)
        if series.name:
            legend[series.name] = line
    axes.set_xticks(list(plot.x.ticks), list(plot.x.ticks.values()))
    axes.set_yticks(list(plot.y.ticks), list(plot.y.ticks.values()))
    axes.set(xlim=plot.x[:2], ylim=plot.y[:2], xlabel=plot.x.title)
    axes.set_ylabel(plot.y.title or plot.title)
    return legend


def _draw_intervals(axes: Axes, chart: Intervals) -> dict[str, Any]:
    """Returns the legend's artists by label."""
    colours = list(dict.fromkeys(colour for row in chart.rows.values() for colour in row))
    row_size = max(map(len, chart.rows.values()))
    legend = {}
    for colour in colours:
        entries = [
            (index + (list(row).index(colour) - (len(row) - 1) / 2) / (row_size + 2), row[colour])
            for index, row in enumerate(chart.rows.values())
            if colour in row
        ]
        positions, numbers = zip(*entries, strict=True)
        lows, highs = zip(*map(chart.get_bounds, numbers), strict=True)
        axes.hlines(positions, lows, highs, _get_colour(colour), linewidth=1)
        values = [number.value for number in numbers]
        (legend[colour],) = axes.plot(values, positions, "o", ms=3, color=_get_colour(colour))
    if chart.from_zero:
        axes.axvline(0, color="grey", linewidth=0.6)
    axis = chart.axis
    axes.set_xticks(list(axis.ticks), list(axis.ticks.values()))
    axes.set_yticks(range(len(chart.rows)), list(map(_replace_surrogates, chart.rows)))
    axes.set(xlim=axis[:2], ylim=(len(chart.rows) - 0.5, -0.5), xlabel=chart.title)
    height = 0.5 + _ROW_HEIGHT_INCHES * (row_size + 2) * len(chart.rows)
    axes.figure.set_figheight(height)  # type: ignore[union-attr]
    return {} if chart.from_zero else legend


def _get_colour(name: str) -> str:
    return COLOURS[name][0] if name in COLOURS else "black"


def _replace_surrogates(text: str) -> str:
    """A label may be a directory's name that is not valid Unicode."""
    return text.encode(errors="replace").decode()
