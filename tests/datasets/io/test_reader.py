"""Variants of a file's encoding and layout give the same values, and invalid files are rejected."""

import codecs
import csv
import datetime
import gzip
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from tables import format_csv, get_column_values, write_and_read_dataset, write_data_file

from peerfit.core.errors import InputError
from peerfit.datasets import limits
from peerfit.datasets.dataset import ReadOptions
from peerfit.datasets.io import csv_reader
from peerfit.datasets.io.reader import read_dataset
from peerfit.datasets.text import normalise_name

ROWS = [
    ["id", "amount", "city", "born", "ok", "count", "y"],
    ["007", "1234.5", "Zürich", "2024-01-15", "true", "3", "Yes"],
    ["NA", "-20.25", "Bern, BE", "2023-11-02", "false", "4", "no"],
    ["7", "", "Zürich", "1970-01-03", "true", "5", "?"],
    ["a b", "1.125", "", "2022-03-24", "false", "1", "no"],
]
EXPECTED_FEATURES = {
    "amount": [1234.5, -20.25, None, 1.125],
    "city": ["zürich", "bern, be", "zürich", None],
    "born": [19737, 19663, 2, 19075],
    "ok": ["true", "false", "true", "false"],
    "count": [3, 4, 5, 1],
}
CLEAN_CSV = format_csv(ROWS)
HEADER, *LINES = CLEAN_CSV.splitlines(keepends=True)
BODY = "".join(LINES)
QUOTED_CRLF_CSV = format_csv(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\r\n")
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "byte order mark": codecs.BOM_UTF8 + QUOTED_CRLF_CSV.encode(),
    "utf-16": format_csv(ROWS, delimiter="\t").encode("utf-16"),
    "cp1252": CLEAN_CSV.encode("cp1252"),
    "full stops": CLEAN_CSV.replace(",no\n", ",no.\n", 1).replace("Zürich", "Zürich.", 1),
    "combining accents": CLEAN_CSV.replace("ü", "u\u0308", 1),
    "CR line endings": CLEAN_CSV.replace("\n", "\r"),
    "mixed line endings": CLEAN_CSV.replace("\n", "\r\n", 2),
    "no final newline": CLEAN_CSV[:-1],
    "decimal commas": format_csv(ROWS, delimiter=";").replace(".", ",").replace("1234", "1.234"),
    "pipes": format_csv(ROWS, delimiter="|"),
    "space after commas": format_csv(ROWS, delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "padded cells": format_csv([[f" {cell}\xa0" for cell in row] for row in ROWS]),
    "upper case": HEADER.upper() + BODY.replace("true", "TRUE").replace("Zürich", "ZÜRICH", 1),
    "reversed columns": format_csv([row[::-1] for row in ROWS]),
    "titles": "sep=,\nSurvey 2024\n\nExported by,y\n" + CLEAN_CSV,
    "padded titles": "Survey,,,,,,\n,,,,,,\n" + CLEAN_CSV,
    "two headers": "who,a,b,c,d,e,what\n" + CLEAN_CSV,
    "units": HEADER + ",EUR,,,,pieces,\n" + BODY,
    "empty rows": "\n" + HEADER + "\n".join(LINES) + "  \n,,,,,,\n\n",
    "empty columns": format_csv([["", *row, "", ""] for row in ROWS]),
    "separator after rows": HEADER + BODY.replace("\n", ",\n"),
    "separator after header": HEADER.replace("\n", ",\n") + BODY,
    "totals": CLEAN_CSV + "Total,1215.375,,,,13,\n",
    "concatenated files": HEADER + "".join(LINES[:2]) + HEADER + "".join(LINES[2:]),
    "pandas index": f",{HEADER}" + "".join(f"{index},{line}" for index, line in enumerate(LINES)),
}
HEADERLESS_CSV = "sick,72,M,0.6\nwell,15,F,1.7\nsick,24,M,0.2\n"


def assert_expected_values(dataset):
    """Assert that `dataset` has the features, IDs and labels of `ROWS`."""
    actual_features = {}
    for column in dataset.features.columns:
        actual_features[normalise_name(column.name)] = [
            normalise_name(value) if isinstance(value, str) else value
            for value in get_column_values(column)
        ]
    assert actual_features == EXPECTED_FEATURES
    assert dataset.features["born"].column_type == "date"
    assert dataset.ids.tolist() == ["007", "NA", "7", "a b"]
    assert get_column_values(dataset.target) == ["Yes", "no", None, "no"]


def iter_typed_rows():
    """Yield the data rows of `ROWS` as Python values, with None for an empty cell."""
    for row_id, amount, city, born, ok, count, label in ROWS[1:]:
        yield [
            row_id,
            float(amount) if amount else None,
            city or None,
            datetime.date.fromisoformat(born),
            ok == "true",
            int(count),
            label,
        ]


def set_block_size(monkeypatch, block_size):
    monkeypatch.setattr(csv_reader, "_MIN_BLOCK_SIZE", block_size)
    monkeypatch.setattr(csv_reader, "_BLOCK_SIZE_PER_COLUMN", 0)


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_the_same_values(tmp_path, variant):
    assert_expected_values(write_and_read_dataset(tmp_path, FILE_VARIANTS[variant], "y", id="id"))


def test_all_unicode_whitespace_is_trimmed(tmp_path):
    whitespace = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
    rows = [ROWS[0], *([cell + whitespace for cell in row] for row in ROWS[1:])]
    rows.append([whitespace] * len(ROWS[0]))
    assert_expected_values(write_and_read_dataset(tmp_path, rows, "y", id="id"))


def test_non_unicode_encoding_is_reported(tmp_path):
    dataset = write_and_read_dataset(tmp_path, FILE_VARIANTS["cp1252"], id="id")
    assert "read as Windows-1252" in dataset.notes[0]
    assert not write_and_read_dataset(tmp_path, CLEAN_CSV, id="id").notes


def test_text_after_an_ascii_sample_is_decoded_as_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_MAX_HEAD_SIZE", 30)
    dataset = write_and_read_dataset(tmp_path, "x,city\n" + "1,Bern\n" * 9 + "2,Zürich\n")
    assert dataset.features["city"].levels == ("Bern", "Zürich")
    assert dataset.notes == ()


def test_workbook_is_read_from_the_sheet_with_the_target(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me", "first"])
    sheet = workbook.create_sheet("Rows")
    for row in [[], [], ["Survey"], ROWS[0], *iter_typed_rows()]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "book.XLSX")
    dataset = read_dataset(tmp_path / "book.XLSX", ReadOptions("y", "id"))
    assert_expected_values(dataset)
    assert dataset.line_numbers.tolist() == [5, 6, 7, 8]
    assert "only 'Rows' was read" in dataset.notes[0]


def test_parquet_gives_the_same_values_and_drops_nested_columns(tmp_path):
    columns = dict(zip(ROWS[0], zip(*iter_typed_rows(), strict=True), strict=True))
    columns["city"] = pa.array(columns["city"]).dictionary_encode()
    pyarrow.parquet.write_table(pa.table(columns | {"tags": [[1]] * 4}), tmp_path / "table")
    dataset = read_dataset(tmp_path / "table", ReadOptions("y", "id"))
    assert_expected_values(dataset)
    assert "'tags' contains lists" in dataset.notes[0]


@pytest.mark.parametrize("block_size", [1, 40, 2**20])
def test_values_and_line_numbers_do_not_depend_on_block_size(tmp_path, monkeypatch, block_size):
    set_block_size(monkeypatch, block_size)
    content = 'x,note\n1,5" disk\n\n2,"two\n\n3,lines"\n4,"a ""b"""\n5,c\n'
    dataset = write_and_read_dataset(tmp_path, content)
    expected = ['5" disk', "two\n\n3,lines", 'a "b"', "c"]
    assert get_column_values(dataset.features["note"]) == expected
    assert dataset.line_numbers.tolist() == [2, 4, 7, 8]


def test_column_type_is_inferred_from_all_batches(tmp_path, monkeypatch):
    set_block_size(monkeypatch, 100)
    rows = [[index % 2, "", "pending"] for index in range(30)]
    rows += [["ab"[index % 2], "2024-05-06", index] for index in range(30, 99)]
    table = write_and_read_dataset(tmp_path, [["code", "day", "score"], *rows]).features
    assert [column.column_type for column in table.columns] == ["category", "date", "number"]
    assert get_column_values(table["code"]) == [str(row[0]) for row in rows]


@pytest.mark.parametrize("target", ["class", "sick"])
def test_headerless_file_error_suggests_no_header(tmp_path, target):
    with pytest.raises(InputError, match=r"add `no_header`.*column1 to column4"):
        write_and_read_dataset(tmp_path, HEADERLESS_CSV, target)


@pytest.mark.parametrize("target", ["column1", "1"])
def test_headerless_columns_are_named_by_position(tmp_path, target):
    dataset = write_and_read_dataset(tmp_path, HEADERLESS_CSV, target, header=False)
    assert get_column_values(dataset.target) == ["sick", "well", "sick"]
    assert get_column_values(dataset.features["column2"]) == [72, 15, 24]


def test_numbers_are_valid_column_names(tmp_path):
    dataset = write_and_read_dataset(tmp_path, "0,1,2\n5,6,0\n7,8,1\n9,9,2\n", "1")
    assert get_column_values(dataset.target) == [6, 8, 9]


def test_columns_with_duplicate_names_are_both_read(tmp_path):
    table = write_and_read_dataset(tmp_path, "age,Age,y\n1,2,a\n3,4,b\n", "y").features
    assert get_column_values(table["age"]) == [1, 3]
    assert get_column_values(table["age (2)"]) == [2, 4]


def test_repeated_category_named_total_is_not_a_footer(tmp_path):
    assert write_and_read_dataset(tmp_path, "sex,n\nF,1\nTotal,2\nF,3\nTotal,4\n").row_count == 4


def test_only_the_id_column_is_required_if_the_target_is_optional(tmp_path):
    path = write_data_file(tmp_path, "id,x\na,1\n")
    assert read_dataset(path, ReadOptions("y", "id", ("z",)), require_target=False).target is None
    with pytest.raises(InputError, match="no column 'ID2'"):
        read_dataset(path, ReadOptions("y", "ID2"), require_target=False)


INVALID_INPUTS = [
    (CLEAN_CSV, {"target": "amonut"}, "no column 'amonut'. Did you mean 'amount'"),
    (CLEAN_CSV, {"target": "Yes"}, "no column 'Yes'"),
    (CLEAN_CSV, {"ignore": ("zzz",)}, "no column 'zzz'. Its columns are 'id', 'amount'"),
    (CLEAN_CSV, {"target": "y", "ignore": ("Y",)}, "is the target"),
    ("y,x,y\n1,2,3\n", {"target": "y"}, "several columns named 'y'"),
    ("", {}, "is empty"),
    (",,\n\n", {}, "is empty"),
    (HEADER, {}, "no rows"),
    (CLEAN_CSV + "8,1.5\n", {}, "line 6: 2 cells, where the table has 7"),
    (CLEAN_CSV + "8,1,5,a,2024-01-01,true,3,no\n", {}, "line 6: 8 cells"),
    ('x,y\n1,a\n2,"b\n3,c\n4,d\n', {}, "line 3: a quotation mark is never closed"),
    ('x,y\n1,a\n2,"b\n3,c\n4,"d"\n', {}, "line 3: a quotation mark is never closed"),
    (gzip.compress(CLEAN_CSV.encode())[:-20], {}, "truncated"),
    (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1\0\0\0", {}, "not a table"),
    (b"x,y\n" + "1,é\n".encode("cp1252") + b"2,\x81\n", {}, r"Save it as CSV \(UTF-8\)"),
    (b"PK\3\4 and no more", {}, "cannot be read as a workbook"),
    (b"PAR1\x15 and no more", {}, "cannot be read as Parquet"),
]


@pytest.mark.parametrize(
    ("content", "options", "message"), INVALID_INPUTS, ids=range(len(INVALID_INPUTS))
)
def test_invalid_input_error_names_the_cause(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        write_and_read_dataset(tmp_path, content, **options)


def test_column_and_row_limits_are_enforced(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="5,001 columns, and the limit is 5,000"):
        write_and_read_dataset(tmp_path, [[f"x{index}" for index in range(5001)], [0] * 5001])
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    assert write_and_read_dataset(tmp_path, "x,y\n" + "1,2\n" * 1000).row_count == 1000
    # The malformed line would raise a different error if rows were parsed before the size check.
    with pytest.raises(InputError, match="more than 1,000 rows"):
        write_and_read_dataset(tmp_path, "x,y\n1,2\n1,2,3\n" + "1,2\n" * 1000)


def test_reading_and_writing_do_not_import_pandas(tmp_path):
    path = write_data_file(tmp_path, FILE_VARIANTS["decimal commas"] + "\n \n")
    script = (
        "import sys, pathlib; from peerfit.datasets import dataset;"
        "from peerfit.datasets.io import csv_writer, reader;"
        "path = pathlib.Path(sys.argv[1]);"
        "data = reader.read_dataset(path, dataset.ReadOptions('y', 'id'));"
        "csv_writer.write_dataset(data, path, 'id');"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
