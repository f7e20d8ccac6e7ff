"""Parses a report page into its tables and plots."""

from html.parser import HTMLParser


class ReportPage(HTMLParser):
    """A page's tags and text, its tables by caption, and its plots' SVG paths by label."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.tables, self.paths, self._open_tag = [], "", {}, {}, None
        self._caption, self._is_in_cell = "", False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        self._open_tag = tag
        if tag == "figure":
            self._caption = ""  # An image grid has no caption.
        elif tag == "table":
            self._rows = self.tables[self._caption] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._is_in_cell = True
        elif "aria-label" in attributes:
            self._paths = self.paths.setdefault(attributes["aria-label"], [])
        elif "aria-hidden" in attributes:
            self._paths = []
        elif tag == "path":
            self._paths.append((attributes.get("class", ""), attributes["d"]))

    def handle_endtag(self, tag):
        self._open_tag = None
        if tag in ("td", "th"):
            self._is_in_cell = False

    def handle_data(self, text):
        self.text += text
        if self._open_tag in ("figcaption", "summary"):
            self._caption = text
        elif self._is_in_cell:
            self._rows[-1][-1] += text

    def get_table(self, prefix):
        """The rows of the tables whose caption starts with `prefix`, keyed by their first cell."""
        matches = (rows for caption, rows in self.tables.items() if caption.startswith(prefix))
        return {
            row[0]: dict(zip(header, row, strict=True)) for header, *rows in matches for row in rows
        }
