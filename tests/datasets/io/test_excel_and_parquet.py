"""Reading of workbooks and Parquet files: sheet selection, merged cells and typed columns."""

import datetime
import decimal
import uuid
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from tables import get_column_values, make_clinic_rows

from peerfit.core.errors import InputError
from peerfit.datasets.dataset import ReadOptions
from peerfit.datasets.io import parquet_reader
from peerfit.datasets.io.reader import read_dataset

CODEBOOK_ROWS = [["Variable", "Meaning"], ["outcome", "State"], ["dose", "Milligrams"]]
LAST_EXCEL_CELL = "XFD1048576"


def make_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for sheet_name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    return workbook


def save_and_read_workbook(directory, workbook, sheet_name=None):
    path = directory / "book.xlsx"
    workbook.save(path)
    return read_dataset(path, ReadOptions("outcome", sheet=sheet_name))


def write_and_read_parquet(directory, columns, id_column=None, **writer_options):
    path = directory / "table"
    pyarrow.parquet.write_table(pa.table(columns), path, **writer_options)
    return read_dataset(path, ReadOptions(id=id_column))


def test_data_sheet_is_preferred_to_a_codebook(tmp_path):
    workbook = make_workbook(Codebook=CODEBOOK_ROWS, Data=make_clinic_rows(30))
    assert save_and_read_workbook(tmp_path, workbook).row_count == 30


def test_several_candidate_sheets_require_the_sheet_option(tmp_path):
    workbook = make_workbook(Y2023=make_clinic_rows(100), Y2024=make_clinic_rows(12))
    with pytest.raises(InputError, match=r"could be on 'Y2023', 'Y2024'. Name one with `sheet`"):
        save_and_read_workbook(tmp_path, workbook)
    assert save_and_read_workbook(tmp_path, workbook, "y2024").row_count == 12
    with pytest.raises(InputError, match=r"no sheet 'Y2025'\. Its sheets are 'Y2023', 'Y2024'"):
        save_and_read_workbook(tmp_path, workbook, "Y2025")


def test_merged_cell_is_repeated_in_each_row(tmp_path):
    rows = [[], [None, "ward", "x", "outcome"]]
    rows += [[None, ward, 0.5, "ill"] for ward in ("north", None, None, "south", None, None)]
    workbook = make_workbook(Data=rows)
    workbook["Data"].merge_cells("B3:B5")
    workbook["Data"].merge_cells("B6:B7")
    column = save_and_read_workbook(tmp_path, workbook).features["ward"]
    assert get_column_values(column) == [*["north"] * 3, "south", "south", None]


def format_ods_cell(text, row_span=1):
    attributes = f'office:value-type="string" table:number-rows-spanned="{row_span}"'
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def write_ods_file(path, row_elements):
    """Write a minimal OpenDocument workbook with one sheet of XML `row_elements`."""
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{"".join(row_elements)}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


def test_merged_cell_is_repeated_in_each_row_of_an_ods_file(tmp_path):
    padding = '<table:table-cell table:number-columns-repeated="2"/>'
    covered_cell = "<table:covered-table-cell/>"
    ward_cells = (
        format_ods_cell("ward"),
        format_ods_cell("north", row_span=3),
        covered_cell,
        covered_cell,
        format_ods_cell("south", row_span=2),
        covered_cell,
        "<table:table-cell/>",
    )
    rows = [f'<table:table-row table:number-rows-repeated="2">{padding}</table:table-row>']
    for index, ward_cell in enumerate(ward_cells):
        outcome_cell = format_ods_cell("outcome" if index == 0 else "ill")
        rows.append(f"<table:table-row>{padding}{ward_cell}{outcome_cell}</table:table-row>")
    path = tmp_path / "book.ods"
    write_ods_file(path, rows)
    column = read_dataset(path, ReadOptions("outcome")).features["ward"]
    assert get_column_values(column) == [*["north"] * 3, "south", "south", None]


def test_distant_cell_is_an_error_only_on_the_data_sheet(tmp_path):
    def read_with_extra_cell(sheet_name, cell_reference):
        workbook = make_workbook(Codebook=CODEBOOK_ROWS, Data=make_clinic_rows(30))
        workbook[sheet_name][cell_reference] = "x"
        return save_and_read_workbook(tmp_path, workbook)

    with pytest.raises(InputError, match=f"'Data' has a stray cell, {LAST_EXCEL_CELL}"):
        read_with_extra_cell("Data", LAST_EXCEL_CELL)
    assert read_with_extra_cell("Codebook", LAST_EXCEL_CELL).row_count == 30
    assert read_with_extra_cell("Data", "K900").row_count == 30


def test_durations_are_read_as_days(tmp_path):
    durations = [datetime.timedelta(hours=hours) for hours in (6, 36, 240)]
    expected = [0.25, 1.5, 10]
    for unit in "s", "us", "ns":
        columns = {"stay": pa.array([*durations, None], pa.duration(unit)), "x": [1] * 4}
        dataset = write_and_read_parquet(tmp_path, columns)
        assert get_column_values(dataset.features["stay"]) == [*expected, None]
    rows = [["stay", "outcome"], *([duration, "ill"] for duration in durations)]
    dataset = save_and_read_workbook(tmp_path, make_workbook(Data=rows))
    assert get_column_values(dataset.features["stay"]) == expected


@pytest.mark.parametrize("data_type", [pa.float64(), pa.decimal128(20, 0), pa.decimal128(20, 2)])
def test_long_numeric_ids_keep_all_digits(tmp_path, data_type):
    ids = pa.array([decimal.Decimal(41000677502), None]).cast(data_type)
    dataset = write_and_read_parquet(tmp_path, {"id": ids, "x": [1, 2]}, id_column="id")
    assert dataset.ids.tolist() == ["41000677502", ""]


def test_uuids_and_int96_timestamps_in_year_9999(tmp_path):
    ids = [uuid.UUID(int=2**127 + offset) for offset in range(2)]
    end_date = datetime.datetime(9999, 12, 31)
    columns = {
        "id": pa.array([identifier.bytes for identifier in ids], pa.uuid()),
        "until": [end_date, end_date],
    }
    dataset = write_and_read_parquet(
        tmp_path, columns, id_column="id", use_deprecated_int96_timestamps=True
    )
    expected_days = (end_date - datetime.datetime(1970, 1, 1)).days
    assert dataset.ids.tolist() == [str(identifier) for identifier in ids]
    assert get_column_values(dataset.features["until"]) == [expected_days] * 2


@pytest.mark.parametrize("codes", [[428, 250], ["428", "250"]])
def test_pandas_categorical_is_read_as_category(tmp_path, codes):
    pd.DataFrame({"code": pd.Categorical(codes)}).to_parquet(tmp_path / "table")
    column = read_dataset(tmp_path / "table", ReadOptions()).features["code"]
    assert get_column_values(column) == ["428", "250"]


def test_long_repeated_values_are_not_expanded(tmp_path, monkeypatch):
    max_allocated_bytes = 20_000_000  # The expanded column would take 200 MB.
    texts = ["a" * 100_000 + suffix for suffix in "xy"]
    array = pa.DictionaryArray.from_arrays(np.arange(2000, dtype=np.int32) % 2, texts)
    memory_pool = pa.default_memory_pool()
    pyarrow.parquet.write_table(pa.table({"t": array}), tmp_path / "table", store_schema=False)
    initial_bytes = memory_pool.total_bytes_allocated()

    column = read_dataset(tmp_path / "table", ReadOptions()).features["t"]

    assert len(column.levels) == 2
    assert column.values[0] == column.values[2] != column.values[1]
    assert memory_pool.total_bytes_allocated() - initial_bytes < max_allocated_bytes

    monkeypatch.setattr(parquet_reader, "_MAX_UNCOMPRESSED_BYTES", 10_000)
    with pytest.raises(InputError, match=r"bytes of text\. Save it without 't'"):
        write_and_read_parquet(tmp_path, {"t": texts * 9}, use_dictionary=False, compression="zstd")
