"""Files of class names: plain lists, rows' labels, TruZe's `ZSL.txt`, and a run's `split.json`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from spot_jax.data.names import normalize_name, select_section
from spot_jax.data.tables import arrays
from spot_jax.data.tables.header import NO_SEPARATOR, split_lines
from spot_jax.data.tables.text import WORKBOOK_SUFFIXES, read_text, split_reference
from spot_jax.errors import SpotError

_FORMAT_VERSION = 1
_HEADING = re.compile(r"^[ \t]*##+(.*)$", re.MULTILINE)
_LIST_TITLE = re.compile(
    r"^\s*(training|testing)\s*(?:\([^)]*\))?\s*:", re.MULTILINE | re.IGNORECASE
)


class ClassList(NamedTuple):
    """Class names, and the seen classes' test rows (1-based) if the file specifies them.

    Without `seen`, every other class is seen.
    """

    seen: list[str] | None
    unseen: list[str]
    test_seen_rows: list[int] | None = None

    def to_record(self) -> dict[str, Any]:
        return {"format": _FORMAT_VERSION, **self._asdict()}


def read_names(path: Path) -> list[str]:
    """Reads one name per line. Numbered lines, as in AwA and CUB, are sorted by their number."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    matches = [re.fullmatch(r"(\d{1,9})\s+(.+)", line) for line in lines]
    numbered = {int(match[1]): match[2] for match in matches if match}
    return [numbered[n] for n in sorted(numbered)] if len(numbered) == len(lines) else lines


def read_labels(reference: Path, header: str) -> list[str]:
    """Reads an array of labels, or one label per line, optionally quoted and under `header`."""
    path, variable = split_reference(reference)
    if path.suffix.lower() in arrays.ARRAY_SUFFIXES:
        with arrays.open_arrays(path) as file:
            if not (labels := arrays.read_string_list(path, file, (variable or ", ".join(file),))):
                raise SpotError(f"Pick one of {', '.join(file)}, as in {path}:VARIABLE.")
            return labels
    if path.suffix.lower() in (*WORKBOOK_SUFFIXES, ".parquet"):
        raise SpotError(f"{path}: save the labels as a text file, with one label a line.")
    labels = [
        "".join(row) for row in split_lines(read_text(path).rstrip().split("\n"), NO_SEPARATOR)
    ]
    return labels[1:] if normalize_name("".join(labels[:1])) == normalize_name(header) else labels


def read_class_list(path: Path, section: str) -> ClassList:
    """Reads the lists after "Training:" and "Testing:", under "##SECTION" if there are headings.

    A file with neither title lists the unseen classes.
    """
    if not _LIST_TITLE.search(read_text(path)):
        return ClassList(None, read_names(path))
    text, *parts = _HEADING.split(read_text(path))
    if parts:
        titles = [title.strip() for title in parts[::2]]
        if len(set(titles)) < len(titles):
            raise SpotError(f"{path} has the same ## heading twice.")
        text = select_section(dict(zip(titles, parts[1::2], strict=True)), section, path)
    _, *parts = _LIST_TITLE.split(text)
    list_titles = [title.lower() for title in parts[::2]]
    if sorted(list_titles) != ["testing", "training"]:
        raise SpotError(
            f"{path} must have one list of classes after 'Training:' and one after 'Testing:'."
        )
    lists = dict(zip(list_titles, parts[1::2], strict=True))
    return ClassList(_parse_names(lists["training"]), _parse_names(lists["testing"]))


def _parse_names(text: str) -> list[str]:
    # With commas, a line may end within a name. Without commas, each line is one name.
    names = re.split("[,;]" if re.search("[,;]", text) else "\n", text.strip().removesuffix("."))
    return [" ".join(name.split()) for name in names if name.strip()]


def read_saved_split(path: Path) -> ClassList:
    """Reads a JSON file in the format of `ClassList.to_record`."""
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise SpotError(f"{path} is not valid JSON: {error}.") from error
    fields = content if isinstance(content, dict) else {}
    if fields.get("format", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise SpotError(
            f"{path} has format {fields['format']!r}, but this release reads {_FORMAT_VERSION}."
        )
    rows = fields.get("test_seen_rows")
    if not (_is_list_of(fields.get("seen"), str) and _is_list_of(fields.get("unseen"), str)):
        raise SpotError(f"{path} must have lists of class names under 'seen' and 'unseen'.")
    if rows is not None and not _is_list_of(rows, int):
        raise SpotError(f"{path}: 'test_seen_rows' must be a list of integers.")
    return ClassList(fields["seen"], fields["unseen"], rows)


def _is_list_of(value: object, item_type: type) -> bool:
    return isinstance(value, list) and all(type(item) is item_type for item in value)
