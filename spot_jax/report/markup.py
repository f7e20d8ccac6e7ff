"""Renders tables as plain text, Markdown and LaTeX, with special characters escaped."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from tabulate import tabulate

CONSOLE_WIDTH = 120
_COLUMN_GAP, _MAX_CONSOLE_CELL_WIDTH = 2, 64
_PAGE_WIDTH, _MAX_LATEX_ROWS = 132, 30  # In characters, and in rows.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_~\[\]<>|&$@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LATEX_RESIZEBOX = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # Braces prevent ligatures, and keep the previous row's "\\" from parsing "[" or "*".
    | {char: f"{{{char}}}" for char in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "−": "$-$",
    }
)


class Number(NamedTuple):
    """A value with its standard deviation or error, or its interval's margin. Each may be None."""

    value: float | None
    std: float | None = None
    format_spec: str = "z.1f"
    margin: float | None = None
    prefix: str = ""

    def __str__(self) -> str:
        if self.value is None:
            return "–"
        text = f"{self.prefix}{self.value:{self.format_spec}}"
        if self.margin is not None:
            text += f" [{self.value - self.margin:z.1f}, {self.value + self.margin:z.1f}]"
        text = text.replace("-", "−")
        return text if self.std is None else f"{text} ± {self.std:.1f}"


Cell = str | Number


@dataclass(frozen=True)
class Table:
    """Rows of text and numbers.

    Attributes:
      is_collapsed: whether it is collapsed on the page and omitted from the exported tables.
    """

    kind: ClassVar = "table"
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    is_collapsed: bool = False

    @classmethod
    def from_rows(
        cls, caption: str, rows: Sequence[Mapping[str, Cell]], is_collapsed: bool = False
    ) -> Table:
        """Builds a table from rows of cells by column title. Empty columns are omitted."""
        titles: list[str] = []
        for keys in dict.fromkeys(map(tuple, rows)):
            index = len(titles)
            for title in reversed(keys):  # Inserts a new column before its successor.
                if title not in titles:
                    titles.insert(index, title)
                index = titles.index(title)
        header = [t for t in titles if any(_has_value(row.get(t, "")) for row in rows)]
        return cls(
            caption, header, [[row.get(t, "") for t in header] for row in rows], is_collapsed
        )

    @property
    def numeric_column_mask(self) -> list[bool]:
        columns = zip(*self.rows, strict=True)
        return [any(isinstance(cell, Number) for cell in column) for column in columns]

    @property
    def is_wide(self) -> bool:
        """Whether the table is wider than half of the page."""
        return self._measure_width() > _PAGE_WIDTH / 2

    @property
    def is_dense(self) -> bool:
        """Whether the table fits the page only in a compact style."""
        return self._measure_width() > _PAGE_WIDTH

    def to_text(self, key_count: int = 1) -> str:
        """The table as aligned plain text of at most `CONSOLE_WIDTH` columns, without the caption.

        A wider table continues below itself, where its first `key_count` columns are repeated.
        """
        _, *lines = self._escape_cells(_escape_console)
        widths = [max(map(len, column)) + _COLUMN_GAP for column in zip(*lines, strict=True)]
        parts = [list(range(min(key_count, len(widths))))]
        for index in range(key_count, len(widths)):
            if sum(widths[n] for n in (*parts[-1], index)) > CONSOLE_WIDTH + _COLUMN_GAP:
                parts.append(parts[0][:key_count])
            parts[-1].append(index)
        # The header is passed as a row, since `tabulate` widens the columns of real headers.
        return "\n\n".join(self._align_cells(lines, "plain", columns) for columns in parts)

    def to_markdown(self) -> str:
        (caption,), header, *rows = self._escape_cells(_escape_markdown)
        return f"{caption}\n\n{self._align_cells(rows, 'pipe', range(len(header)), header)}"

    def to_latex(self) -> str:
        """A float cannot span pages, so a long table continues in further ones."""
        parts = itertools.batched(self.rows, _MAX_LATEX_ROWS, strict=False)
        return "\n\n".join(
            replace(self, caption="Continued." if n else self.caption, rows=[*rows])._format_float()
            for n, rows in enumerate(parts)
        )

    def _measure_width(self) -> int:
        """In characters, without the header."""
        widths = [max(len(str(cell)) for cell in column) for column in zip(*self.rows, strict=True)]
        return sum(widths) + _COLUMN_GAP * len(widths)

    def _format_float(self) -> str:
        caption, header, *rows = (" & ".join(cells) for cells in self._escape_cells(_escape_latex))
        alignments = "".join("r" if is_number else "l" for is_number in self.numeric_column_mask)
        # A \midrule separates groups of rows with the same first cells, such as one run's arms.
        key_count = max(self.header.index("arm") if "arm" in self.header else 1, 1)
        first_cells = [row[:key_count] for row in self.rows]
        group_starts = [
            n for n in range(1, len(first_cells)) if first_cells[n] != first_cells[n - 1]
        ]
        group_starts = group_starts if len(group_starts) + 1 < len(first_cells) else []
        tabular = [
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            rf"{header} \\",
            *(
                ("\\midrule\n" if not n or n in group_starts else "") + rf"{x} \\"
                for n, x in enumerate(rows)
            ),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        if self.is_wide or sum(map(len, self.header)) > _PAGE_WIDTH / 3:
            tabular = [_LATEX_RESIZEBOX, *tabular, "}"]
        preamble = r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"
        return "\n".join([*preamble, *tabular, r"\end{table}"])

    def _align_cells(
        self, rows: list[list[str]], style: str, columns: Sequence[int], header: Sequence[str] = ()
    ) -> str:
        """Lays out `columns` of escaped `rows` in a `tabulate` style, with numbers on the right."""
        is_numeric = self.numeric_column_mask
        alignments = ["right" if is_numeric[n] else "left" for n in columns]
        cells = [[row[n] for n in columns] for row in rows]
        return tabulate(cells, header, style, disable_numparse=True, colalign=alignments)

    def _escape_cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """The escaped caption, header and rows, with each cell on one line."""
        lines: list[Sequence[Cell]] = [[self.caption], self.header, *self.rows]
        return [
            [escape(re.sub(r"[\s\x00-\x1f\x7f]+", " ", str(cell))) for cell in cells]
            for cells in lines
        ]


def _escape_console(text: str) -> str:
    """A long cell keeps its end, which is what differs between two paths."""
    if len(text) > _MAX_CONSOLE_CELL_WIDTH:
        return f"...{text[3 - _MAX_CONSOLE_CELL_WIDTH :]}"
    return "" if text == "–" else text.replace("−", "-")


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return re.sub(r"([-,'])(?=\1)", r"\1{}", text.translate(_LATEX_ESCAPES))


def _has_value(cell: Cell) -> bool:
    return cell.value is not None if isinstance(cell, Number) else bool(cell)
