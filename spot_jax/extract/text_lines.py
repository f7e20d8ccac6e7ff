"""`.txt` files with one text per line, and the detection of labels inside those lines."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from spot_jax.data.names import normalize_name
from spot_jax.data.tables.text import read_text
from spot_jax.errors import SpotError
from spot_jax.extract.base import Sample

_HEADER_REMEDY = (
    "To read it as a table, add a header row that titles the columns 'label' and 'text'"
)


def read_lines(path: Path) -> list[Sample]:
    """One unlabelled sample per non-blank line. Raises if most lines have several columns."""
    lines = enumerate(read_text(path).split("\n"), 1)
    samples = [Sample(str(row), line, row) for row, line in lines if line.strip()]
    tabbed = [sample for sample in samples if "\t" in sample.content.strip()]
    if 2 * len(tabbed) > len(samples):
        raise SpotError(
            f"{path} has no header row, but {_describe_lines(tabbed, samples)} have tab-separated "
            f"columns. {_HEADER_REMEDY}. If each line is one text, replace the tabs with spaces."
        )
    prefixed = [sample for sample in samples if sample.content.startswith("__label__")]
    if 2 * len(prefixed) > len(samples):
        raise SpotError(
            f"{path}: {_describe_lines(prefixed, samples)} start with a fastText label. Convert "
            "the file to a table with the columns 'label' and 'text'."
        )
    return samples


def check_no_inline_labels(source: str, samples: Sequence[Sample], labels: Iterable[str]) -> None:
    """Raise if most of the unlabelled texts have one of `labels` as their first or last field."""
    keys, labelled = set(map(normalize_name, labels)), []
    for sample in samples:
        fields = re.split("[,;|:]", sample.content) if isinstance(sample.content, str) else []
        if len(fields) > 1 and keys & {normalize_name(fields[0]), normalize_name(fields[-1])}:
            labelled.append(sample)
    if 2 * len(labelled) > len(samples):
        raise SpotError(
            f"{source}: {_describe_lines(labelled, samples)} have a label of --classes inside the "
            f"text. {_HEADER_REMEDY}. If each line is one text, extract --classes separately."
        )


def _describe_lines(matches: Sequence[Sample], samples: Sequence[Sample]) -> str:
    first = matches[0]
    return f"{len(matches):,} of {len(samples):,} lines (line {first.row}: {first.content[:60]!r})"
