"""Matches class and column names between files that spell them differently."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from spot_jax.errors import SpotError, build_unknown_name_error

# TruZe's published list uses different names for three classes.
_ALIASES = {
    "basketballshooting": "basketball",
    "salsaspins": "salsaspin",
    "swingbasketball": "swingbaseball",
}


class NameIndex:
    """Looks up names, ignoring letter case, spaces, punctuation and a prefix such as "001."."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indices = defaultdict(list)
        for index, name in enumerate(names):
            self._indices[_strip_name(name)].append(index)

    def find_matches(self, name: str) -> list[int]:
        """Return the indices of `name`: exact matches, or else normalised ones, or else aliases."""
        key = _strip_name(name)
        indices = self._indices.get(key) or self._indices.get(_ALIASES.get(key, key), [])
        return [index for index in indices if self._names[index] == name] or indices

    def get_index(self, name: str, path: Path) -> int:
        """Return the index of `name`, read from `path`. Raises `SpotError` unless one matches."""
        indices = self.find_matches(name)
        if len(indices) > 1:
            spellings = " or ".join(f"'{self._names[index]}'" for index in indices)
            raise SpotError(f"{path}: the class '{name}' could be {spellings}.")
        if not indices:
            raise SpotError(f"{path}: Unknown class '{name}'. {self.suggest_names(name)}")
        return indices[0]

    def is_numeric(self) -> bool:
        return all(name.isdigit() for name in self._names)

    def suggest_names(self, name: str) -> str:
        """Return a sentence for an error message that lists the names most similar to `name`."""
        if self.is_numeric():
            return "There are only numbers to join it to, and no names."
        close_keys = difflib.get_close_matches(_strip_name(name), list(self._indices), cutoff=0)
        names = (self._names[self._indices[key][0]] for key in close_keys)
        return f"The nearest names are {', '.join(names)}."


def normalize_name(name: str) -> str:
    """Normalise the case, outer spaces and Unicode form of a name. "C++" and "C#" stay distinct."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def find_names(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return each name's index in `known`, or -1 if it has no match.

    An exact match takes precedence. Otherwise a name matches the only known name that differs from
    it in letter case or surrounding spaces, or that is the same integer, as 1.0 is 1.
    """
    exact_indices = {_normalize_unicode(name): index for index, name in enumerate(known)}
    loose_indices: dict[str, int] = {}
    for index, key in enumerate(map(_make_loose_key, known)):
        loose_indices[key] = -1 if key in loose_indices else index
    indices = {
        name: exact_indices.get(
            _normalize_unicode(name), loose_indices.get(_make_loose_key(name), -1)
        )
        for name in set(names)
    }
    return np.array([indices[name] for name in names], int)


def parse_integers(names: Sequence[str]) -> list[int]:
    """Parse names such as "7" and "7.0" as integers. Returns [] unless all of them parse."""
    integers = [number for number in map(_parse_integer, names) if number is not None]
    return integers if len(integers) == len(names) else []


def summarize_names(names: Collection[str], max_count: int = 5) -> str:
    """Format the first `max_count` names for a message, with the count of the rest."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(f"'{name[:40]}'" for name in islice(names, max_count)) + suffix


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _parse_integer(name: str) -> int | None:
    if not re.fullmatch(r"-?\d{1,18}([.,]0+|\.\d+e[-+]\d\d)?", name):
        return None
    number = Decimal(name.replace(",", "."))
    return int(number) if number == int(number) else None


def _make_loose_key(name: str) -> str:
    """The key for inexact matching. A string of digits is not parsed, so "007" is not "7"."""
    key = normalize_name(name)
    return key if key.isdigit() or (number := _parse_integer(key)) is None else str(number)


def to_names(values: Iterable[Any]) -> list[str]:
    """Convert labels or ids to strings: 7 and 7.0 become "7", and a missing value ""."""
    return [_to_name(v) for v in (values.tolist() if isinstance(values, np.ndarray) else values)]


def _to_name(value: Any) -> str:
    if type(value) is str:
        return value.strip()
    if isinstance(value, np.ndarray):  # A cell of a MATLAB file.
        value = value.item() if value.size == 1 else None
    if isinstance(value, float | np.floating):
        value = None if np.isnan(value) else int(value) if float(value).is_integer() else value
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    is_missing = value is None or type(value).__name__ in ("NAType", "NaTType")  # From pandas.
    return "" if is_missing else str(value).strip()


def select_section[T](sections: Mapping[str, T], section: str, path: Path) -> T:
    """Return the data set that `data.section` names, from a file that contains several."""
    titles = list(sections)
    if not (indices := NameIndex(titles).find_matches(section)):
        raise SpotError(f"{path}: {build_unknown_name_error('data.section', section, titles)}")
    return sections[titles[indices[0]]]


def _strip_name(name: str) -> str:
    return re.sub(r"^\d+\.(?=\D)|[\W_]", "", normalize_name(name)) or name
