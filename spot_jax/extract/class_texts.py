"""The text of each class: from a table of texts, or from its name and a template."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from spot_jax.data.names import NameIndex, find_names, parse_integers
from spot_jax.data.splits.class_lists import read_names
from spot_jax.data.tables.sheets import SHEET_SUFFIXES
from spot_jax.data.tables.text import split_reference
from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample
from spot_jax.extract.text_tables import (
    DEFAULT_COLUMN_NAMES,
    ColumnNames,
    has_texts,
    is_plain_text,
    read_label_column,
    read_texts,
)

PHOTO_TEMPLATE = "a photo of a {}."
_NAME_TITLES = ("label", "name", "class")


class ClassTexts(NamedTuple):
    """One sample per class, whose content is its name or a text that describes it."""

    samples: list[Sample]
    are_names: bool

    @classmethod
    def from_names(cls, names: Iterable[str], source: str) -> ClassTexts:
        """In a name's text, underscores become spaces, and a prefix such as "001." is dropped."""
        names = list(names)
        if not names or not all(names) or parse_integers(names):
            raise SpotError(
                f"{source} must give each class a name in words, or else be a table with the "
                "columns 'label' and 'text'."
            )
        texts = (re.sub(r"^\d+\.\s*(?=\D)", "", name).replace("_", " ") for name in names)
        pairs = enumerate(zip(names, texts, strict=True), 1)
        return cls([Sample(str(row), text, row, name) for row, (name, text) in pairs], True)

    @property
    def template_key(self) -> str:
        """The key of their template in an encoder record, for classes that are added later."""
        return "name_template" if self.are_names else "text_template"

    def apply_template(self, templates: Mapping[str, Any]) -> list[Sample]:
        """The samples under the template that `templates`, or a record, has at `template_key`."""
        if "{}" not in (template := str(templates.get(self.template_key, "{}"))):
            raise SpotError(f"--template must contain {{}} for the class's name, not {template!r}.")
        if template == "{}":  # A content may then be a text's path.
            return self.samples
        return [replace(x, content=template.replace("{}", x.content)) for x in self.samples]

    def match_labels(self, labels: Iterable[str]) -> ClassTexts:
        """Relabels each name that differs from one of `labels` only in spacing or punctuation."""
        if not self.are_names:
            return self
        names, labels, samples = [x.label or "" for x in self.samples], [*labels], [*self.samples]
        index = NameIndex(names)
        for label, class_index in zip(labels, find_names(labels, names), strict=True):
            if class_index < 0 and len(matches := index.find_matches(label)) == 1:
                samples[matches[0]] = replace(samples[matches[0]], label=label)
        return self._replace(samples=samples)


def read_name_table(path: Path, label_title: str | None = None) -> list[str]:
    """The names in a table of one column; empty for any other file."""
    titles = [label_title or "label", *_NAME_TITLES]
    return read_label_column(path, titles) if _is_sheet(path) else []


def read_class_texts(path: Path, column_names: ColumnNames = DEFAULT_COLUMN_NAMES) -> ClassTexts:
    """Reads a `.txt` file with a name per line, or a table of labels with or without texts."""
    if not split_reference(path)[0].is_file():
        raise SpotError(f"There is no file {path}.")
    column_names = column_names._replace(required=False)
    if is_plain_text(path, column_names):
        names = read_names(path)
        if any("\t" in name for name in names):
            raise SpotError(
                f"{path} has tab-separated columns. Give one name a line, or add a header row that "
                "titles the columns 'label' and 'text'."
            )
        has_header = len(names) > 1 and names[0].casefold() in _NAME_TITLES
        return ClassTexts.from_names(names[has_header:], str(path))
    if _is_sheet(path) and has_texts(path, column_names):
        samples = list(read_texts(path, column_names))
        if samples and samples[0].label is not None:
            return ClassTexts(samples, False)
    elif names := read_name_table(path, column_names.label):
        return ClassTexts.from_names(names, str(path))
    raise SpotError(
        f"{path} must be a table with the columns 'label' and 'text', or a .txt file of names. "
        "Name other columns with spot extract's --label-column and --text-column."
    )


def _is_sheet(path: Path) -> bool:
    return split_reference(path)[0].suffix.lower() in SHEET_SUFFIXES
