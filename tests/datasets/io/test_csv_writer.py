"""Round trips of written datasets, and the CSV format of predictions."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import get_column_values, write_and_read_dataset

from peerfit.core.serialisation import STRING_DTYPE
from peerfit.datasets.dataset import Dataset, ReadOptions
from peerfit.datasets.io.csv_writer import write_dataset
from peerfit.datasets.io.date_parser import SECONDS_PER_DAY
from peerfit.datasets.io.reader import read_dataset
from peerfit.datasets.schema import Schema
from peerfit.datasets.table import Column, Table
from peerfit.reporting.prediction_csv import write_predictions

# A number, a timestamp in seconds, a category code and an ID.
ROW_STRATEGY = st.tuples(
    st.floats(allow_infinity=False),
    st.integers(-(10**9), 4 * 10**9),
    st.integers(-1, 2),
    st.text('ab0,;"\n é', max_size=5).map(str.strip),
)


@given(st.lists(ROW_STRATEGY, max_size=6))
def test_dataset_round_trip(tmp_path_factory, rows):
    numbers, seconds, codes, ids = zip((1.234, 0, 0, "NA"), *rows, strict=True)
    columns = (
        Column('size, in "m"', "number", np.array(numbers)),
        Column("when", "date", np.array(seconds) / SECONDS_PER_DAY),
        Column("what", "category", np.array(codes, np.int32), ("a;b", 'c "d"', "e\nf")),
    )
    target = Column("y", "number", np.ones(len(ids)), ("+1",))
    dataset = Dataset("", Table(columns, len(ids)), target, np.array(ids, STRING_DTYPE))
    path = tmp_path_factory.getbasetemp() / "written.csv"

    write_dataset(dataset, path, "id")
    actual = read_dataset(path, ReadOptions("y", "id"))

    assert actual.ids.tolist() == list(ids)
    assert actual.target.levels == ("+1",)
    for column in columns:
        assert get_column_values(actual.features[column.name]) == get_column_values(column)


def test_headerless_dataset_round_trip_with_the_same_options(tmp_path):
    dataset = write_and_read_dataset(tmp_path, "a,1.5,2\nb,2.5,3\n", "1", header=False)
    write_dataset(dataset, tmp_path / "partition.csv", None)
    actual = read_dataset(tmp_path / "partition.csv", ReadOptions("1", header=False))
    assert get_column_values(actual.target) == ["a", "b"]
    assert get_column_values(actual.features["column3"]) == [2, 3]


def format_prediction_rows(schema, ids, predictions):
    """Return the output of `write_predictions` as rows of strings, starting with the header."""
    file = io.BytesIO()
    write_predictions(file, schema, np.array(ids, STRING_DTYPE), np.array(predictions))
    return list(csv.reader(io.StringIO(file.getvalue().decode())))


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "+A1", "-2+3", "-cmd|x", "=a,\n=b"])
def test_spreadsheet_formula_is_escaped(text):
    header, row = format_prediction_rows(Schema({}, "y", (text, "b"), text), [text], [[1.0, 0.0]])
    assert [header[0], *row[:2]] == [f"'{text}"] * 3


@pytest.mark.parametrize("text", ["-1", "+1", "-", "+", "-0.5", "<=50K", "007", 'a;"b"'])
def test_text_that_is_not_a_formula_is_unchanged(text):
    schema = Schema({}, "y", (text, "b"), "id")
    assert format_prediction_rows(schema, [text], [[0.75, 0.25]]) == [
        ["id", "prediction", f"probability_{text}", "probability_b"],
        [text, text, "0.75", "0.25"],
    ]


def test_nan_prediction_is_written_as_empty_cells():
    classifier_rows = format_prediction_rows(Schema({}, "y", ("a", "b")), ["1"], [[np.nan] * 2])
    assert classifier_rows[1] == ["1", "", "", ""]
    regressor_rows = format_prediction_rows(Schema({}, "y"), ["1", "2"], [np.nan, -2.5])
    assert regressor_rows[1:] == [["1", ""], ["2", "-2.5"]]
