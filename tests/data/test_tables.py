import csv
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from spot_jax.data.names import NameIndex, find_names
from spot_jax.data.table import KeyColumns, read_class_table, read_table, stream_table
from spot_jax.data.table_writer import SUFFIXES, check_output, write_table
from spot_jax.data.tables import arrays, sheets
from spot_jax.errors import SpotError

LABELS = ["007", "NA", "a b"]
X = np.array([[1.5, -2, 1e-3], [0, 1234.5, 4], [-0.25, 6, 7]], np.float32)[:, :2]
FRAME = pd.DataFrame({"label": LABELS, "a": X[:, 0], "b": X[:, 1]})
PLAIN_CSV = FRAME.to_csv(index=False)
GERMAN_CSV = FRAME.to_csv(index=False, sep=";", decimal=",")
RECORD = {"kind": "image", "model": "m", "weights": "ab", "preprocessing": {"size": 8}}


def write_file(directory, content, name="table.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def map_lines(text, transform):
    return "".join(transform(n, line) + "\n" for n, line in enumerate(text.splitlines()))


CSV_VARIANTS = {
    "clean": PLAIN_CSV,
    "Excel": "\ufeff" + GERMAN_CSV.replace("\n", "\r\n"),
    "Excel with a title": "Birds, 2024;;\n;;\n" + GERMAN_CSV + ";;\n;;\n",
    "Excel for Mac": PLAIN_CSV.replace("\n", "\r"),
    "sep line": "sep=;\n" + GERMAN_CSV,
    "semicolons and points": PLAIN_CSV.replace(",", ";"),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "title and notes": '"Two\nlines"\nExported,2024\n\n' + PLAIN_CSV,
    "blank rows": PLAIN_CSV.replace("\nNA", "\n\n  \n,,\n,\nNA") + "\n\n",
    "pandas": FRAME.to_csv(),
    "pandas twice": FRAME.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "R write.csv": FRAME.to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "R write.table": FRAME.to_csv(sep="\t", index_label=False),
    "spaces and capitals": PLAIN_CSV.replace(",", " , ").replace("label", "LABEL"),
    "other order": FRAME[["b", "label", "a"]].to_csv(index=False),
    "trailing separators": map_lines(PLAIN_CSV, lambda n, line: line + "," * (n > 0)),
    "empty columns": map_lines(PLAIN_CSV, lambda _, line: f",{line},"),
    "a column of notes": FRAME.assign(notes=["seen", "", "twice"]).to_csv(index=False),
    "minus sign": PLAIN_CSV.replace("-", "−"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_same_table(tmp_path, variant):
    table = read_table(write_file(tmp_path, CSV_VARIANTS[variant]), ["a", "b"], require=["label"])
    np.testing.assert_array_equal(table.x, X)
    assert (table.labels, table.columns) == (LABELS, ("a", "b"))


INVALID_CSV_BY_MESSAGE = {
    "row 3, column 'a' is empty": PLAIN_CSV.replace("NA,0.0", "NA,"),
    "row 7, column 'b' has 'n/a'": "Title\n"
    + PLAIN_CSV.replace("\na b,-0.25,6.0", "\n \n\na b,1,n/a"),
    "row 4, column 'b' is empty, NaN": PLAIN_CSV.replace("6.0", "1e60"),
    "row 4 has 4 cells, but the table has 3": PLAIN_CSV.replace("6.0", "6,5"),
    "row 2 has 2 cells": PLAIN_CSV.replace("1.5,", ""),
    "row 3, column 'b' has '1,234.5'": PLAIN_CSV.replace("1234.5", '"1,234.5"'),
    "'1,234', but other cells have a decimal point": PLAIN_CSV.replace("1234.5", '"1,234"'),
    "'1.234', but other cells have a decimal comma": GERMAN_CSV.replace("1234,5", "1.234"),
    "comma could mark decimals or thousands": "label\ta\nx\t1,234\ny\t12\n",
    "point could mark decimals or thousands": "label;a\nx;1.234\ny;12\n",
    "row 2, column 'a' has 'cm'": PLAIN_CSV.replace("b\n", "b\n,cm,kg\n", 1),
    "needs a header row": FRAME.to_csv(index=False, header=False),
    "no column 'label'. Its columns are 'class', 'a', 'b'": PLAIN_CSV.replace("label", "class"),
    "more than one column titled 'a'": PLAIN_CSV.replace(",b", ",a"),
    "2 columns titled 'label'": PLAIN_CSV.replace(",b", ",Label"),
    "column 3 has no title": PLAIN_CSV.replace(",b", ","),
    "has no rows": "label,a,b\n",
    "is not UTF-8": PLAIN_CSV.encode("utf-16"),
    "not UTF-8 text": (PLAIN_CSV + "x,1,2\n" * 5000 + "é,1,2\n").encode("latin-1"),
}


@pytest.mark.parametrize("message", INVALID_CSV_BY_MESSAGE)
def test_invalid_csv_raises_specific_error(tmp_path, message):
    with pytest.raises(SpotError, match=message):
        read_table(write_file(tmp_path, INVALID_CSV_BY_MESSAGE[message]), require=["label"])


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(sheets, "_MAX_ROW_BYTES", 1024)
    monkeypatch.setattr(sheets, "BATCH_VALUES", 64)
    monkeypatch.setattr(arrays, "BATCH_VALUES", 64)


@pytest.mark.parametrize(
    ("first_cell", "last_cell", "message"),
    [("1,5", "1.234", "decimal comma"), ("1.5", "1,5", "decimal point"), ("1", "x", "a number")],
)
def test_number_format_is_enforced_across_batches(
    tmp_path, small_batches, first_cell, last_cell, message
):
    text = "label\ta\n" + f"x\t{first_cell}\n \n" * 500 + "x\t1\n" * 500 + f"x\t{last_cell}\n"
    with pytest.raises(SpotError, match=f"row 1502, column 'a' has '{last_cell}'.*{message}"):
        read_table(write_file(tmp_path, text))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_read_round_trip(tmp_path, small_batches, suffix):
    rng = np.random.default_rng(0)
    special_labels = [
        "=A1",
        "+1",
        "-x",
        "@y",
        "'=z",
        "'tis",
        'a "b", c;\td',
        "two\nlines",
        "é鳥",
        "007",
    ]
    labels, ids = rng.choice(special_labels, 60).tolist(), [f"={n}" for n in range(60)]
    x = (rng.normal(size=(60, 5)) * 10.0 ** rng.integers(-30, 30, (60, 5))).astype(np.float32)
    slices = (slice(0, 7), slice(7, 60))
    path = tmp_path / f"new/table{suffix}"
    write_table(
        path, ({"id": ids[p], "label": labels[p], "features": x[p]} for p in slices), RECORD
    )
    table = read_table(path, 5)
    np.testing.assert_array_equal(table.x, x)
    assert (table.ids, table.labels, table.encoder) == (ids, labels, RECORD)
    assert len(list(stream_table(path))) > 1


def test_writer_escapes_formulas(tmp_path):
    write_table(
        tmp_path / "a.csv", [{"=title": ["=1+1", " @x", "plain"], "p": np.array([-1.0] * 3)}]
    )
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows == [["'=title", "p"], ["'=1+1", "-1"], ["' @x", "-1"], ["plain", "-1"]]


def test_failed_write_preserves_existing_file(tmp_path):
    def generate_batches():
        yield {"label": ["a"]}
        raise SpotError("bad row")

    path = write_file(tmp_path, "old")
    with pytest.raises(SpotError, match="bad row"):
        write_table(path, generate_batches())
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]
    with pytest.raises(SpotError, match="--overwrite"):
        check_output(path)


def write_hdf5(path, **variables):
    with h5py.File(path, "w") as file:
        file.update(variables)


BINARY_FILE_WRITERS = {
    "rows.npz": lambda path: np.savez(path, features=X, labels=LABELS),
    "columns.npz": lambda path: np.savez_compressed(path, X=X.T.copy(), y=np.array(LABELS, "S")),
    "fortran.npz": lambda path: np.savez(path, x=np.asfortranarray(X), label=LABELS),
    "named.npz": lambda path: np.savez(path, x=X[:, ::-1], label=LABELS, columns=["B", "A"]),
    "cells.mat": lambda path: savemat(path, {"features": X.T, "labels": np.array(LABELS, object)}),
    "chars.mat": lambda path: savemat(path, {"features": X, "labels": LABELS}),
    "index.parquet": lambda path: FRAME.set_axis([7, 3, 5]).rename_axis("n").to_parquet(path),
    "categories.parquet": lambda path: FRAME.astype({"label": "category"}).to_parquet(path),
    "other-name.mat": lambda path: savemat(path, {"feat": X, "labels": LABELS, "n": 3}),
    "rows.h5": lambda path: write_hdf5(path, **{"train/data": X, "labels": np.array(LABELS, "S")}),
    "texts.hdf5": lambda path: write_hdf5(path, x=X.T, labels=LABELS),
    "rows.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    "lists.parquet": lambda path: pq.write_table(pa.table({"label": LABELS, "v": list(X)}), path),
}


@pytest.mark.parametrize("name", BINARY_FILE_WRITERS)
def test_binary_formats_give_same_table_as_csv(tmp_path, name):
    BINARY_FILE_WRITERS[name](tmp_path / name)
    table = read_table(tmp_path / name, ["a", "b"])
    np.testing.assert_array_equal(table.x, X)
    assert table.labels == LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": X, "labels": np.array(LABELS, object)}, "Python objects"),
        ({"x": X, "labels": LABELS * 2}, "names 6 rows"),
        ({"x": np.where(X == 6, np.nan, X)}, "row 3, column 2 is NaN"),
        ({"a": X, "b": X.T}, r"holds a \[3 x 2\], b \[2 x 3\]. Pick.*a.npz:VARIABLE"),
        ({"x": X, "encoder": "resnet"}, "Rename or remove"),
    ],
)
def test_invalid_npz_raises_specific_error(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(SpotError, match=message):
        read_table(tmp_path / "a.npz")


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".mat", ".parquet", ".xlsx", ".h5"])
def test_text_file_with_binary_suffix_is_rejected(tmp_path, suffix):
    with pytest.raises(SpotError, match="It is text that begins 'label,a,b"):
        read_table(write_file(tmp_path, PLAIN_CSV, f"a{suffix}"))


def test_missing_parquet_value_is_reported_with_row_and_column(tmp_path):
    FRAME.assign(b=[1, None, 2]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(SpotError, match="row 2, column 'b' is empty"):
        read_table(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (3, "has 2 columns of numbers, but 3 are expected"),
        (["a"], "has 2 columns of numbers, but 1 are expected. It should not have 'b'"),
        (["a", "c"], "It lacks 'c'"),
    ],
)
def test_unexpected_columns_are_rejected(tmp_path, expected, message):
    with pytest.raises(SpotError, match=message):
        read_table(write_file(tmp_path, PLAIN_CSV), expected)


@pytest.mark.parametrize(
    ("text", "expected", "ids"),
    [
        ("1.5,-2\n0,1234.5\n-.25,6\n", ["a", "b"], ["1", "2", "3"]),
        (pd.DataFrame(X).to_csv(), ["0", "1"], ["0", "1", "2"]),
        (pd.DataFrame(X).to_csv(), 2, ["0", "1", "2"]),
        (pd.DataFrame(X).to_csv(index=False), ["0", "1"], ["1", "2", "3"]),
        (PLAIN_CSV.replace("label", "File"), 2, LABELS),
    ],
)
def test_rows_without_labels_keep_their_ids(tmp_path, text, expected, ids):
    table = read_table(write_file(tmp_path, text), expected, KeyColumns(id="file"))
    np.testing.assert_array_equal(table.x, X)
    assert (table.ids, table.labels) == (ids, None)


@pytest.mark.parametrize(
    "text",
    [
        "cat,0,1\ndog,1,0\n",
        ",group,solitary\ncat,False,True\ndog,TRUE,FALSE\n",
        "class,0,1\ncat,0,1\ndog,1,0\n",
        "id,a,b\ncat,0,1\ndog,1,0\n",
        ",name,group,solitary\n0,cat,0,1\n1,dog,1,0\n",
    ],
)
def test_classes_may_be_named_by_their_first_column(tmp_path, text):
    table = read_class_table(write_file(tmp_path, text))
    assert (table.labels, table.x.tolist()) == (["cat", "dog"], [[0, 1], [1, 0]])


ATTRIBUTES = pd.DataFrame(np.random.default_rng(0).random((9, 4)), list("abcdefghi"), list("wxyz"))


@pytest.mark.parametrize("decimals", [1, 2, 6])
@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_summary_row_is_detected_by_values(tmp_path, statistic, decimals):
    frame = ATTRIBUTES.copy()
    frame.loc["平均"] = getattr(ATTRIBUTES, statistic)().round(decimals)
    with pytest.raises(SpotError, match=f"row 11, '平均', is the {statistic}"):
        read_class_table(write_file(tmp_path, frame.to_csv()))
    frame.loc["Total"] = 0.5
    assert read_class_table(write_file(tmp_path, frame.drop("平均").to_csv())).labels[-1] == "Total"


def test_sum_row_in_tiny_table_only_adds_note(tmp_path):
    table = read_class_table(write_file(tmp_path, "label,a,b\ncat,1,0\ndog,0,1\nfox,1,1\n"))
    assert len(table.x) == 3 and "'fox', is the sum" in table.notes[0]


def test_name_lookup_ignores_unicode_normalization_form():
    assert NameIndex(["Grevy", "Gr\u00e9vy"]).find_matches("gre\u0301vy") == [1]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("bird,0,1,2\nowl,5.5,6,7\n", ["owl"]),
        (",class,a\n0,1,0.5\n1,0,0.25\n", ["1", "0"]),
        ("no,a\n2,0.5\n3,0.1\n1,0.7\n", ["2", "3", "1"]),
        (",a\n7,0.5\n3,0.1\n1,0.7\n", ["7", "3", "1"]),
        ("1,0,0\n1,1,1\n0,1,0\n", None),
        ("legs\n0\n1\n2\n", None),
    ],
)
def test_classes_may_be_numbered_or_unnamed(tmp_path, text, labels):
    assert read_class_table(write_file(tmp_path, text)).labels == labels


@pytest.mark.parametrize("first_title", [0, 1])
def test_numeric_header_is_not_read_as_data(tmp_path, first_title):
    x = ATTRIBUTES.to_numpy(np.float32)
    text = pd.DataFrame(x, columns=range(first_title, first_title + 4)).to_csv(index=False)
    np.testing.assert_array_equal(read_table(write_file(tmp_path, text), 4).x, x)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n7,0,4\n", "row 1 .* could be titles or data"),
        ("400,410,420\n0.1,0.5,0.2\n", "could be titles or data"),
        ("code,a\n1,0.5\n2,0.1\n5,0.7\n", "could be the classes' labels or an attribute"),
        ("label,index,a\nx,1,0.5\ny,1,0.1\n", "could be ids or a feature.*data.id_column"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, message):
    with pytest.raises(SpotError, match=message):
        read_class_table(write_file(tmp_path, text))


def test_index_column_with_decimals_is_a_feature(tmp_path):
    table = read_table(write_file(tmp_path, PLAIN_CSV.replace(",a,", ",index,")))
    assert (table.columns, table.x.tolist()) == (("index", "b"), X.tolist())
    table = read_table(write_file(tmp_path, FRAME.reset_index().to_csv(index=False)))
    assert (table.columns, table.ids) == (("a", "b"), ["0", "1", "2"])


@pytest.mark.parametrize(
    "options", [{}, {"fmt": "%8.2f"}, {"header": "a b"}, {"header": "a,b", "delimiter": ","}]
)
def test_savetxt_output_is_read(tmp_path, options):
    np.savetxt(tmp_path / "a.txt", X, **options)
    np.testing.assert_array_equal(read_table(tmp_path / "a.txt", ["a", "b"]).x, X)


def test_word_vectors_are_read(tmp_path):
    words = ["the", ",", '"', "name", ";", "id"]
    text = "".join(f"{word} {n}.5 -0.{n * n}\n" for n, word in enumerate(words))
    table = read_class_table(write_file(tmp_path, text, "glove.txt"))
    assert table.labels == words and table.x[:, 0].tolist() == [n + 0.5 for n in range(6)]


def test_unlabelled_matrix_is_not_transposed(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((17, 9)))
    with pytest.raises(SpotError, match="has 9 columns of numbers, but 17 are expected"):
        read_table(tmp_path / "a.npy", 17)


def test_variable_or_worksheet_is_selected_by_name(tmp_path):
    savemat(tmp_path / "a.mat", {"one": X, "two": 2 * X[:, :1], "labels": LABELS})
    np.testing.assert_array_equal(read_table(tmp_path / "a.mat:two").x, 2 * X[:, :1])
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME[:1].to_excel(book, sheet_name="old")
        FRAME.to_excel(book, sheet_name="new")
    np.testing.assert_array_equal(read_table(tmp_path / "a.xlsx:new").x, X)
    with pytest.raises(SpotError, match=r"sheets 'old', 'new'.*a\.xlsx:SHEET"):
        read_table(tmp_path / "a.xlsx")


def test_wide_file_does_not_change_csv_field_size_limit(tmp_path):
    limit, x = csv.field_size_limit(), np.random.default_rng(0).random((2, 8192), np.float32)
    np.savetxt(tmp_path / "a.csv", x, delimiter=",")
    np.testing.assert_array_equal(read_table(tmp_path / "a.csv").x, x)
    assert csv.field_size_limit() == limit < (tmp_path / "a.csv").stat().st_size / 2


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".npy"])
def test_missing_values_are_counted_across_batches(tmp_path, small_batches, suffix):
    frame, path = pd.DataFrame(np.full((200, 3), 0.5), columns=list("abc")), tmp_path / f"a{suffix}"
    frame.loc[[3, 199], "c"] = frame.loc[150, "a"] = np.nan
    if suffix == ".npy":
        np.save(path, frame.to_numpy())
    else:
        getattr(frame, f"to_{suffix[1:].replace('xlsx', 'excel')}")(path, index=False)
    columns = "1, 3" if suffix == ".npy" else "'a', 'c'"
    with pytest.raises(SpotError, match=rf"3 in all, in 2 of 3 columns \({columns}\)\. Fill"):
        read_table(path)


def test_missing_value_markers_are_counted(tmp_path):
    with pytest.raises(SpotError, match=r"row 2, column 'b' is empty.*4 in all"):
        read_table(write_file(tmp_path, "a,b\n1,NA\n?,2\n#N/A,NaN\n"))


@pytest.mark.parametrize(
    "text",
    [
        '"label" "a" "b"\n"1" "red oak" 1.5 -2\n"2" "6\\" pine, dry" 0 1234.5\n',
        '"a" "b" "label"\n"1" 1.5 -2 "red oak"\n"2" 0 1234.5 "6\\" pine, dry"\n',
        '"label" "a" "b"\n"red oak" 1,5 -2\n"6\\" pine, dry" 0 1234,5\n',
        'label a b\n"red oak"  1.5 -2\n"6"" pine, dry" 0 1234.5\n',
    ],
)
def test_space_separated_quoted_cells_are_read(tmp_path, text):
    table = read_table(write_file(tmp_path, text, "rows.txt"), require=["label"])
    assert (table.labels, table.columns) == (["red oak", '6" pine, dry'], ("a", "b"))
    np.testing.assert_array_equal(table.x, X[:2])


def write_ods(path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, line.split(',')))}</table:table-row>"
        for line in PLAIN_CSV.splitlines()
    )
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr("content.xml", f'<table:table table:name="rows">{rows}</table:table>')


@pytest.mark.parametrize("suffix", [".xls", ".xlsm", ".ods"])
def test_other_workbook_formats_are_read(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    if suffix == ".xls":
        path = Path(__file__).with_name("table.xls")  # FRAME, written by xlwt.
    elif suffix == ".ods":
        write_ods(path)
    else:
        FRAME.to_excel(path, sheet_name="rows", index=False)
    for table in map(read_table, (path, Path(f"{path}:rows"))):
        assert (table.labels, table.x.tolist()) == (LABELS, X.tolist())


def test_row_named_total_is_rejected_in_a_small_table(tmp_path):
    with pytest.raises(SpotError, match="'Total', is the sum"):
        read_class_table(write_file(tmp_path, "label,a,b\ncat,1,0\ndog,0,1\nTotal,1,1\n"))


def test_header_of_increasing_decimals_is_not_read_as_a_class(tmp_path):
    x = np.random.default_rng(0).random((3, 12))
    text = pd.DataFrame(x, LABELS, 400.5 + np.arange(12)).to_csv(index_label="mineral")
    with pytest.raises(SpotError, match="could be titles or data"):
        read_class_table(write_file(tmp_path, text))


def test_find_names_prefers_exact_match():
    known = ["A", "a", "Été", "1", "007"]
    names = ["a", "A", "ÉTÉ", "1.0", "7", "b", "1.000000000000000000e+00", "1.5"]
    assert find_names(names, known).tolist() == [1, 0, 2, 3, -1, -1, 3, -1]
    assert find_names(["AB"], ["Ab", "aB"]).tolist() == [-1]
