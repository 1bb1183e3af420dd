"""Tests that the estimators parse data frames and arrays as the commands parse files."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tables import get_column_values

from peerfit.estimators import PeerClassifier
from peerfit.estimators.features import convert_to_table, convert_to_table_by_name

ROW_COUNT = 80


def fit_classifier(frame):
    """Return a classifier fitted to the `ROW_COUNT` rows of `frame`, with alternating labels."""
    return PeerClassifier(2, strategy="hdssl", random_state=0).fit(frame, np.arange(ROW_COUNT) % 2)


def test_pyarrow_table_and_pandas_frame_give_the_same_columns():
    frame = pd.DataFrame(
        {
            "dose": [1.5, None, 3.0],
            "ward": ["east", None, "west"],
            "code": pd.Categorical([428, None, 250]),
            "seen": pd.to_datetime(["1970-01-02", None, "1970-01-04"]),
        }
    )
    expected = [[1.5, None, 3], ["east", None, "west"], ["428", None, "250"], [1, None, 3]]
    for features in frame, pa.Table.from_pandas(frame):
        table = convert_to_table(PeerClassifier(), features)
        assert [get_column_values(column) for column in table.columns] == expected


def test_single_row_is_parsed_with_the_training_formats():
    frame = pd.DataFrame(
        {
            "x": [f"{index / 8:.3f}".replace(".", ",") for index in range(ROW_COUNT)],
            "day": [f"{index % 12 + 1:02}/{index % 28 + 1:02}/2024" for index in range(ROW_COUNT)],
        }
    )
    estimator = fit_classifier(frame)
    assert frame.iloc[13].tolist() == ["1,625", "02/14/2024"]
    expected = estimator.predict_proba(frame)
    # In isolation, row 13 has an ambiguous number, and row 32 an ambiguous date.
    for row_index in 13, 32:
        (actual,) = estimator.predict_proba(frame[row_index : row_index + 1])
        np.testing.assert_allclose(actual, expected[row_index])


def test_unit_that_differs_from_training_is_rejected():
    frame = pd.DataFrame({"w": [f"{weight} kg" for weight in range(ROW_COUNT)]})
    with pytest.warns(UserWarning, match="in 'kg'"):
        estimator = fit_classifier(frame)
    with pytest.raises(ValueError, match="is in 'lb', but the model takes it in 'kg'"):
        estimator.predict(pd.DataFrame({"w": ["154 lb"]}))


def test_messages_recommend_nan_and_dtypes_instead_of_command_options():
    with pytest.warns(UserWarning, match=r"999999 lies far .* replace it with NaN"):
        convert_to_table(PeerClassifier(), np.array([[*range(30), *[999999] * 3]]).T)
    with pytest.raises(ValueError, match=r"is number or category\. Give it a numeric"):
        convert_to_table(PeerClassifier(), np.array([["1"], ["red"]], object))
    mixed_cells = ["1", "2", "3", "absent"] * 20
    with pytest.warns(UserWarning, match=r"mixes numbers with .* Use NaN for missing values\.$"):
        convert_to_table(PeerClassifier(), pd.DataFrame({"dose": mixed_cells}))


def test_pandas_column_may_be_named_like_a_pyarrow_attribute():
    frame = pd.DataFrame({"column_names": np.arange(ROW_COUNT) / 8})
    schema = fit_classifier(frame).model_.schema
    (column,) = convert_to_table_by_name(frame, schema).columns
    assert get_column_values(column) == frame["column_names"].tolist()
