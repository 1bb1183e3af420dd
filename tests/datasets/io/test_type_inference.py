"""Inference of column types, and parsing of numbers, dates and missing values."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import format_csv, get_column_values, write_and_read_dataset

from peerfit.core.errors import InputError


def write_and_read_cells(directory, cells, separator=",", name="x", **options):
    """Return the dataset of a file with a constant first column, and `cells` in column `name`."""
    rows = [["group", name], *(["a", cell] for cell in cells)]
    return write_and_read_dataset(directory, format_csv(rows, delimiter=separator), **options)


def parse_cells(directory, cells, separator=",", **options):
    """Return the values that a column of `cells` is parsed to."""
    dataset = write_and_read_cells(directory, cells, separator, **options)
    return get_column_values(dataset.features["x"])


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1,234.5", "1,234", "2"], ",", [1234.5, 1234, 2]),
        (["1,234", "950"], ",", [1234, 950]),
        (["1,234", "0,5", "2,25"], ",", [1.234, 0.5, 2.25]),
        (["1.234,5", "1.234", "1,234"], ";", [1234.5, 1234, 1.234]),
        (["1.234", "0.125"], ";", [1.234, 0.125]),
        (["1.234", "1.234.567"], ";", [1234, 1234567]),
        (["1.234", "2"], "\t", [1.234, 2]),
        (["1\xa0234,5", "1'234", "12,34,567"], ";", [1234.5, 1234, 1234567]),
        (["(3.5)", "3-", "\u22122", "+4", "\uff11\uff12", "1e3"], ",", [-3.5, -3, -2, 4, 12, 1000]),
        (["$1,200.50", "-$3", "5 USD"], ",", [1200.5, -3, 5]),
        (["CHF 1'234.50", "Fr. 7", "-2 CHF"], ",", [1234.5, 7, -2]),
        (["45%", "0.2"], ",", [0.45, 0.2]),
        (["1 year", "3 years"], ",", [1, 3]),
        (["2 days 06:00:00", "1 day, 12:00:00", "6:00:00"], ",", [2.25, 1.5, 0.25]),
        (["48:00:00", "6:00:00", "120:00"], ",", [2, 0.25, 5]),
        (["70 kg", "82.5kg", "", "61 KG"], ",", [70, 82.5, None, 61]),
        (["1", "?", "NA", "n/a", "#DIV/0!", "NaN", "2"], ",", [1, *[None] * 5, 2]),
        (["1", "-", "-", "inf", "2"], ",", [1, None, None, None, 2]),
    ],
)
def test_number_formats(tmp_path, cells, separator, expected):
    assert parse_cells(tmp_path, cells, separator) == expected


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(",;\t"),
)
def test_amounts_round_trip_in_any_locale(tmp_path_factory, amounts_in_cents, marks, separator):
    amounts = [cents / 100 for cents in amounts_in_cents]
    cells = [f"{amount:,.2f}".translate(str.maketrans(",.", marks)) for amount in amounts]
    assert parse_cells(tmp_path_factory.getbasetemp(), cells, separator) == amounts


def test_decimal_mark_is_inferred_from_another_column(tmp_path):
    dataset = write_and_read_dataset(tmp_path, "a;b\n1.234;0,5\n950;2\n")
    assert get_column_values(dataset.features["a"]) == [1234, 950]
    with pytest.raises(InputError, match=r"line 3, column 'a': '1.234' may have a decimal mark"):
        write_and_read_dataset(tmp_path, "a;b\n950;2\n1.234;5\n")


@pytest.mark.parametrize("numbers", [[index / 7 for index in range(40)], [1, 2, 3] * 3])
def test_single_unparseable_cell_is_missing_and_reported(tmp_path, numbers):
    dataset = write_and_read_cells(tmp_path, [*numbers, "about 3"])
    assert get_column_values(dataset.features["x"]) == [*numbers, None]
    assert f"'about 3' (first on line {len(numbers) + 2})" in " ".join(dataset.notes)


def test_numeric_category_levels_are_canonicalised(tmp_path):
    cells = ["1", "1.0", "01", "3+", "3+", "3+", "None"]
    assert parse_cells(tmp_path, cells) == ["1", "1", "1", "3+", "3+", "3+", "None"]


def test_declared_missing_markers_match_by_value_and_ignore_case(tmp_path):
    cells = ["-200,0", "1,5", "-200", "refused"]
    dataset = write_and_read_cells(tmp_path, cells, ";", missing=("-200", "Refused"))
    assert get_column_values(dataset.features["x"]) == [None, 1.5, None, None]
    assert dataset.notes == ()
    assert parse_cells(tmp_path, ["a", "REFUSED", "b"], missing=("Refused",)) == ["a", None, "b"]


def test_suspected_missing_marker_note_suggests_the_option(tmp_path):
    rows = [
        [-200, -200, 0] if index % 5 == 0 else [index, index / 9, index + 500]
        for index in range(30)
    ]
    (note,) = write_and_read_dataset(tmp_path, [["a", "b", "c"], *rows]).notes
    assert note.endswith("add `missing=-200`.")


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%y", "%d %b %Y",
        "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p",
        "%d%b%Y:%H:%M:%S", "%d%b%y:%H:%M",
    ],
)  # fmt: skip
def test_date_formats(tmp_path, date_format):
    timestamps = [datetime.datetime(2024, 2, 1, 18), datetime.datetime(1999, 12, 31)]
    cells = [timestamp.strftime(date_format) for timestamp in timestamps]
    column = write_and_read_cells(tmp_path, [*cells, ""]).features["x"]
    has_time = "%M" in date_format
    assert column.column_type == "date"
    assert get_column_values(column) == [19754.75 if has_time else 19754, 10956, None]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["18.00.00", "06.00.00"], [0.75, 0.25]),
        (["18:00", "6:00 AM"], [0.75, 0.25]),
        (["1970-01-02T08:00:00+02:00", "1970-01-02 06:00"], [1.25, 1.25]),
        (["01.02.1970", "02.01.1970"], [31, 1]),
        (["1970-01-02", "1970-02-30", "1970-01-03"], [1, None, 2]),
    ],
)
def test_times_utc_offsets_and_invalid_dates(tmp_path, cells, expected):
    assert parse_cells(tmp_path, cells) == expected


@pytest.mark.parametrize(
    "cells", [["01/02/2024", "03/04/2024"], ["01/02/2024", "13/02/2024", "02/13/2024"]]
)
def test_ambiguous_date_order_is_rejected(tmp_path, cells):
    with pytest.raises(InputError, match=rf"line 2, column 'x': '{cells[0]}' may have its day"):
        parse_cells(tmp_path, cells)


@pytest.mark.parametrize("cells", [["may", "oct"], ["10-19", "20-29"], ["1.2.3", "2.0.1"]])
def test_month_names_ranges_and_versions_are_categories(tmp_path, cells):
    assert parse_cells(tmp_path, cells * 2) == cells * 2


@pytest.mark.parametrize(
    ("row_count", "expected_type"), [(3, "category"), (30, "text"), (11_000, "text")]
)
def test_type_of_unique_strings_depends_on_row_count(tmp_path, row_count, expected_type):
    dataset = write_and_read_cells(tmp_path, [f"name {index}" for index in range(row_count)])
    assert dataset.features["x"].column_type == expected_type


@pytest.mark.parametrize(
    ("name", "step", "is_key"),
    [
        ("PatientID", 7, True),
        ("order_no", 7, True),
        ("paid", 7, False),
        ("price index", 7, False),
        ("shop_id", 0, False),
    ],
)
def test_key_columns_are_dropped_and_reported(tmp_path, name, step, is_key):
    cells = [index * step + index % 3 for index in range(30)]
    dataset = write_and_read_cells(tmp_path, cells, name=name)
    assert (name not in dataset.features) == is_key
    assert ("a row number or a key" in " ".join(dataset.notes)) == is_key


@pytest.mark.parametrize(("start", "is_feature"), [(1, False), (501, False), (1990, True)])
def test_consecutive_first_column_is_dropped_unless_years(tmp_path, start, is_feature):
    rows = [["n", "x"], *([start + index, index % 4] for index in range(30))]
    assert ("n" in write_and_read_dataset(tmp_path, rows).features) == is_feature
