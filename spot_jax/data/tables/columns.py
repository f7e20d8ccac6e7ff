"""Assigns each column a role: label, id, group, encoder record or feature."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from spot_jax.data.names import find_names, normalize_name, parse_integers, summarize_names
from spot_jax.data.tables.header import NUMBER_PATTERN
from spot_jax.data.tables.sheets import Sheet
from spot_jax.errors import SpotError

ENCODER_COLUMN = "encoder"
CLASS_TITLES = ("class", "name")
# The titles that pandas and R give to a row index after it is saved and read back.
INDEX_TITLE_PATTERN = re.compile(
    r"|id|index|unnamed: ?\d+(\.\d+)?|__index_level_\d+__|level_0|\.\.\.\d+"
)

# The required names of a table's feature columns, or only their count.
ExpectedColumns = Sequence[str] | int | None


class KeyColumns(NamedTuple):
    """The titles of the non-feature columns. `ignore` is a comma-separated list."""

    label: str = "label"
    id: str = "id"
    group: str = "group"
    ignore: str = ""


def find_roles(
    sheet: Sheet,
    first_batch: list[pa.Array],
    keys: KeyColumns,
    expected: ExpectedColumns,
    per_class: bool,
) -> tuple[dict[str, int], list[int], list[int]]:
    """Infer the role of each column from the titles and `first_batch`.

    Returns the column index of each role that is present, the indices of the feature columns, and
    those of the untitled empty columns.
    """
    titles, has_titles = sheet.titles, any(sheet.titles)
    expected_titles = (
        set() if isinstance(expected, int) else set(map(normalize_name, expected or ()))
    )

    def get_cells(n: int) -> list[str]:
        return (
            ["0.5"]
            if pa.types.is_nested(first_batch[n].type)
            else sheet.read_strings(first_batch[n])
        )

    def has_words(n: int) -> bool:
        return any(cell and not NUMBER_PATTERN.fullmatch(cell) for cell in get_cells(n))

    def is_index(n: int) -> bool:
        title = normalize_name(titles[n])
        if not has_titles or title in expected_titles or not INDEX_TITLE_PATTERN.fullmatch(title):
            return False
        if title != "index" or expected_titles or has_words(n):
            return True
        if (integers := parse_integers(get_cells(n))) and len(set(integers)) < len(integers):
            raise SpotError(
                f"{sheet.source}: column '{titles[n]}' could be ids or a feature. Name it in "
                "data.id_column, or give it another title."
            )
        return bool(integers)

    role_titles = {
        "label": keys.label,
        "id": keys.id,
        "group": keys.group,
        ENCODER_COLUMN: ENCODER_COLUMN,
    }
    role_indices = {
        role: sheet.find_column(title)
        for role, title in role_titles.items()
        if normalize_name(title) not in expected_titles
    }
    roles = {role: n for role, n in role_indices.items() if n is not None}
    empty_indices = [n for n, title in enumerate(titles) if not title and not any(get_cells(n))]
    assigned = {*roles.values(), *empty_indices, *map(sheet.find_column, keys.ignore.split(","))}
    remaining = [n for n in range(len(titles)) if n not in assigned]
    if has_titles and (untitled := [n for n in remaining[1:] if not titles[n]]):
        raise SpotError(f"{sheet.source}: column {untitled[0] + 1} has no title.")
    index_columns = list(filter(is_index, remaining))
    features = [n for n in remaining if n not in index_columns]
    ids = [roles["id"], *index_columns] if "id" in roles else index_columns
    if per_class and "label" not in roles and features:
        first_feature = features[0]
        label_candidates = [n for n in (*ids, first_feature) if has_words(n)]
        label_candidates += [
            n for n in features if normalize_name(titles[n]) in set(CLASS_TITLES) - expected_titles
        ]
        has_extra_column = len(features) > (
            len(expected_titles) or (expected if isinstance(expected, int) else 1)
        )
        if (
            not label_candidates
            and has_extra_column
            and _is_integer_label_column(get_cells(first_feature), sheet.source)
        ):
            label_candidates = [first_feature]
        if label_candidates := label_candidates or ids:
            roles["label"], features = (
                label_candidates[0],
                [n for n in features if n != label_candidates[0]],
            )
    if expected_titles and expected_titles <= set(map(normalize_name, titles)):
        # Extra text columns are dropped. Extra numeric ones stay, to be reported as a mismatch.
        features = [
            n for n in features if normalize_name(titles[n]) in expected_titles or not has_words(n)
        ]
    if not features:
        raise SpotError(
            f"{sheet.source} has no columns of numbers, only {summarize_names(titles)}. Separate "
            "cells by commas, semicolons or tabs. Texts are turned into numbers by spot extract."
        )
    return roles | ({"id": ids[0]} if ids else {}), features, empty_indices


def _is_integer_label_column(cells: list[str], source: str) -> bool:
    labels = sorted(parse_integers(cells))
    if len(set(labels)) < max(len(cells), 3) or not 0 <= labels[0] <= labels[-1] < 2 * len(cells):
        return False
    if labels[0] > 1 or labels[-1] - labels[0] >= len(cells):
        raise SpotError(
            f"{source}: its first column of numbers could be the classes' labels or an attribute. "
            "Title the column of labels 'label'."
        )
    return True


def find_column_order(
    names: Sequence[str] | int, expected: ExpectedColumns, source: str
) -> list[int] | None:
    """Return the index in `names` of each expected column; None if in order or unnamed.

    `names` and `expected` are each column names or a count. Raises `SpotError` if they differ.
    """
    width, expected_width = (
        n if isinstance(n, int) else len(n) for n in (names, expected or names)
    )
    order, problems = list(range(width)), []
    if not isinstance(names, int):
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise SpotError(
                f"{source} has more than one column titled {summarize_names(duplicates)}."
            )
        if expected and not isinstance(expected, int):
            order = find_names(expected, names).tolist()
            if missing := [name for name, n in zip(expected, order, strict=True) if n < 0]:
                problems.append(f"It lacks {summarize_names(missing)}.")
            if extra := sorted(set(range(width)) - set(order)):
                problems.append(f"It should not have {summarize_names([names[n] for n in extra])}.")
    if problems or width != expected_width:
        width_mismatch = f"{width} columns of numbers, but {expected_width} are"
        summary = (
            f"{source} has "
            f"{'other columns than' if width == expected_width else width_mismatch} expected."
        )
        raise SpotError(" ".join([summary, *problems]))
    return None if order == list(range(width)) else order
