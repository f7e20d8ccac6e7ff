"""Labels in `.txt` files are read as labels, or cause an error."""

import numpy as np
import pictures
import pytest

from spot_jax.cli import main
from spot_jax.data.table import read_table
from spot_jax.extract.samples import find_samples

ROWS = [("hot", "a red disc"), ("cold", "a blue disc"), ("hot", "red stripes")]


def run_extract(directory, header, template):
    lines = [template.format(label=label, text=text) for label, text in ROWS]
    (directory / "lines.txt").write_text(header + "\n".join(lines))
    (directory / "classes.csv").write_text("label,text\nhot,a red disc\ncold,a blue disc\n")
    arguments = [f"--texts={directory}/lines.txt", f"--classes={directory}/classes.csv"]
    model_directory = pictures.write_text_model(directory / "model")
    return main(["extract", *arguments, f"--text-model={model_directory}", f"--out={directory}/o"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{label}\t{text}", "tab-separated columns"),
        ("{text}\t{label}", "tab-separated columns"),
        ("__label__{label} {text}", "fastText label"),
        ("{label},{text}", "label of --classes inside the text"),
        ("{text}; {label}", "label of --classes inside the text"),
    ],
)
def test_labels_without_a_header_are_an_error(tmp_path, capsys, template, message):
    assert run_extract(tmp_path, "", template) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("separator", "\t,;")
def test_txt_file_with_a_header_is_a_table(tmp_path, separator):
    assert run_extract(tmp_path, f"Label{separator}Text\n", f"{{label}}{separator}{{text}}") == 0
    rows, classes = (read_table(tmp_path / f"o/{name}.parquet") for name in ("features", "classes"))
    assert rows.labels == ["hot", "cold", "hot"]
    np.testing.assert_allclose(rows.x[:2], classes.x, atol=1e-6)


def test_txt_file_with_quoted_titles_is_a_table(tmp_path):
    assert run_extract(tmp_path, '"label" "text"\n', '"{label}" "{text}"') == 0
    assert read_table(tmp_path / "o/features.parquet").labels == ["hot", "cold", "hot"]


def test_punctuation_and_indentation_stay_in_lines(tmp_path):
    lines = ["Text, or call me", "\tindented", "one\ttab", "last"]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert [sample.content for sample in find_samples(tmp_path / "lines.txt", "text")] == lines
