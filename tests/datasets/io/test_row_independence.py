"""Adding a row does not change how other rows are parsed, in training or in prediction."""

import numpy as np
import pytest
from cell_styles import STYLES
from tables import format_csv, get_column_values, write_and_read_dataset, write_data_file

from peerfit.core.errors import InputError
from peerfit.datasets.io.batch_reader import SchemaReader
from peerfit.datasets.schema import Schema
from peerfit.strategies.schema_agreement import build_column_declarations, select_usable_columns
from peerfit.workflows.parser_file import get_column_parsers

DATE_FORMATS = "%d/%m/%Y", "%m/%d/%Y"


def try_parse_rows(directory, header, rows, separator):
    """Return the column declarations and each column's values, or None on an ambiguity error."""
    content = format_csv([header, *rows], delimiter=separator)
    try:
        dataset = write_and_read_dataset(directory, content, "y", is_private=True)
    except InputError as error:
        assert any(option in str(error) for option in ("`type=", "`dialect=")), error
        return None
    values = {column.name: get_column_values(column) for column in dataset.features.columns}
    return build_column_declarations(dataset, True), values


@pytest.mark.parametrize("seed", range(6))
def test_adding_a_row_raises_or_leaves_other_rows_unchanged(tmp_path, seed):
    """Each table grows row by row and switches cell style, so that it crosses the thresholds."""
    rng = np.random.default_rng(seed)
    comparison_count = 0
    for _ in range(8):
        initial_styles, final_styles = rng.choice(len(STYLES), (2, 2))
        separator = rng.choice([",", ";"])
        header = [rng.choice(["a", "case_id"]), "b", "y"]
        switch_index = rng.choice([1, 3, 12, 25])
        rows = []
        previous = None
        for index in range(2 * switch_index + 12):
            styles = initial_styles if index < switch_index else final_styles
            rows.append([*(STYLES[style](index) for style in styles), "ab"[index % 2]])
            current = try_parse_rows(tmp_path, header, rows, separator)
            if previous and current:
                expected_declarations, expected_values = previous
                declarations, values = current
                assert declarations == expected_declarations, rows
                assert {name: cells[:-1] for name, cells in values.items()} == expected_values, rows
                comparison_count += 1
            previous = current
    assert comparison_count > 100


@pytest.mark.parametrize("outlier_count", [1, 2, 5])
def test_few_decimal_commas_do_not_rescale_other_rows(tmp_path, outlier_count):
    rows = [["x", "y"], *([f"5,{index:03}", "a"] for index in range(499))]
    rows += [["12,5", "b"]] * outlier_count
    with pytest.raises(InputError, match="`dialect=decimal-point` or `dialect=decimal-comma`"):
        write_and_read_dataset(tmp_path, rows, "y")
    dataset = write_and_read_dataset(tmp_path, rows, "y", dialect=("decimal-point",))
    values = get_column_values(dataset.features["x"])
    assert values[1] == 5001
    assert values[-1] == 12.5


def make_localised_rows(rng, marks, date_format, row_count):
    """Return rows of an amount, a date and a label. `marks` are the thousands and decimal marks."""
    rows = []
    for _ in range(row_count):
        amount = rng.choice([f"{rng.uniform(1, 9):.3f}", f"{rng.integers(1000, 9999):,}", "0.75"])
        date = np.datetime64("2024-01-01") + np.timedelta64(rng.integers(365), "D")
        localised_amount = amount.translate(str.maketrans(",.", marks))
        rows.append([localised_amount, date.item().strftime(date_format), "a"])
    return rows


@pytest.mark.parametrize("marks", [",.", ".,"])
@pytest.mark.parametrize("date_format", DATE_FORMATS)
@pytest.mark.parametrize("separator", ",;")
def test_prediction_parses_any_subset_as_in_training(tmp_path, marks, date_format, separator):
    rng = np.random.default_rng(0)
    row_count = 40
    feature_names = ["amount", "day"]
    header = [*feature_names, "y"]
    rows = make_localised_rows(rng, marks, date_format, row_count)
    dataset = write_and_read_dataset(
        tmp_path, format_csv([header, *rows], delimiter=separator), "y"
    )
    column_types = {column.name: column.column_type for column in dataset.features.columns}
    schema = Schema(select_usable_columns(column_types)[0], "y")
    expected = dataset.features.to_numeric_matrix(feature_names)

    def parse_for_prediction(new_rows):
        content = format_csv([header, *new_rows], delimiter=separator)
        path = write_data_file(tmp_path, content, "new.csv")
        new_dataset = SchemaReader(schema, get_column_parsers(dataset)).read_dataset(path)
        return new_dataset.features.to_numeric_matrix(feature_names)

    # The same values, written with the opposite decimal mark and date order.
    (other_date_format,) = set(DATE_FORMATS) - {date_format}
    other_locale_rows = make_localised_rows(
        np.random.default_rng(0), marks[::-1], other_date_format, row_count
    )
    for subset_size in [1] * 12 + [2, 3, 5, 20]:
        indices = rng.choice(row_count, subset_size)
        subset = [rows[index] for index in indices]
        np.testing.assert_equal(parse_for_prediction(subset), expected[indices])
        extra_row = other_locale_rows[rng.integers(row_count)]
        np.testing.assert_equal(parse_for_prediction([*subset, extra_row])[:-1], expected[indices])
    np.testing.assert_equal(parse_for_prediction(other_locale_rows), expected)


def test_empty_column_is_declared_as_numeric(tmp_path):
    def get_declarations(cells):
        rows = [["x", "z", "y"], *([0.5, cell, "a"] for cell in cells)]
        dataset = write_and_read_dataset(tmp_path, rows, "y", is_private=True)
        return build_column_declarations(dataset, True)

    expected = get_declarations(["1", "2", "3"])
    assert get_declarations(["", "", ""]) == expected
    assert get_declarations(["", "7", ""]) == expected
    with pytest.raises(InputError, match="one row would decide how column 'z'"):
        get_declarations(["", "HIV", ""])
