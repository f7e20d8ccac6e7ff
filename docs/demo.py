"""Writes demo.svg from the first image rows of a demo report: python docs/demo.py WORKDIR."""

import re
import sys
from pathlib import Path

ROW_COUNT, LABEL_WIDTH, COLUMN_WIDTH, ROW_HEIGHT = 4, 320, 310, 40


def render_svg(report):
    rows = re.findall(r"<tr><td><bdi>([^<]* kept\))</bdi></td>(.*?)</tr>", report, re.DOTALL)[
        :ROW_COUNT
    ]
    parts = [
        f'<text x="{LABEL_WIDTH + column * COLUMN_WIDTH}" y="20" font-weight="bold">{title}</text>'
        for column, title in enumerate(("Kept", "Dropped"))
    ]
    for row_index, (name, cells) in enumerate(rows):
        top = 30 + row_index * ROW_HEIGHT
        parts.append(f'<text x="8" y="{top + 21}">{name.lower()}</text>')
        for column, svg in enumerate(re.findall(r"<svg .*?</svg>", cells, re.DOTALL)):
            position = f'x="{LABEL_WIDTH + column * COLUMN_WIDTH}" y="{top}" height="32"'
            parts.append(svg.replace("<svg", f"<svg {position}"))
    box = f'viewBox="0 0 {LABEL_WIDTH + 2 * COLUMN_WIDTH} {34 + len(rows) * ROW_HEIGHT}"'
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {box} font-family="sans-serif" font-size="12">'
    )
    return "\n".join(
        [header, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    report = Path(sys.argv[1], "report.html").read_text("utf-8")
    Path(__file__).with_suffix(".svg").write_text(render_svg(report), "utf-8")
