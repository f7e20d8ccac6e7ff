"""A report as sections of tables and charts, and its output files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jinja2

from spot_jax.report import figures
from spot_jax.report.charts import ImageGrid, Intervals, PhotoGrid, Plot
from spot_jax.report.markup import Number, Table
from spot_jax.report.palette import COLOURS
from spot_jax.runtime import storage
from spot_jax.runtime.layout import PAGE, list_report_files
from spot_jax.runtime.storage import Location

type Block = Table | Plot | Intervals | ImageGrid | PhotoGrid

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("spot_jax.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Section(NamedTuple):
    """A heading, an explanatory paragraph and its blocks. Omitted if `blocks` is empty."""

    title: str
    text: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    """A complete report.

    Attributes:
      headline: the numbers to highlight, by caption.
      verdict: the conclusion in words.
    """

    title: str
    subtitle: str
    sections: list[Section]
    headline: dict[str, Number] = field(default_factory=dict)
    verdict: str = ""
    notes: Sequence[str] = ()

    def write(self, directory: Location, name: str = PAGE, with_figures: bool = True) -> None:
        """Writes the HTML page `name`, its tables as Markdown and LaTeX, and its figures as PDF."""
        *file_names, figure_directory = list_report_files(name)
        blocks = [block for section in self.sections for block in section.blocks]
        if with_figures:
            charts = [x for x in blocks if isinstance(x, Plot | Intervals) and x.file_name]
            figures.write_figures(directory / figure_directory, charts)
        tables = [block for block in blocks if isinstance(block, Table) and not block.is_collapsed]
        contents = (
            _TEMPLATES.get_template("page.html").render(page=self, colours=COLOURS),
            "\n\n".join(table.to_markdown() for table in tables),
            "\n\n".join(
                [r"% Needs \usepackage{booktabs,graphicx}", *(table.to_latex() for table in tables)]
            ),
        )
        for file_name, text in zip(file_names, contents, strict=True):
            # The text may contain directory names that are not valid Unicode.
            storage.write_bytes(directory / file_name, f"{text}\n".encode(errors="replace"))
