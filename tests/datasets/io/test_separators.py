"""Separator detection where no column name identifies the separator."""

import pytest
from tables import get_column_values, write_and_read_dataset

from peerfit.core.errors import InputError


@pytest.mark.parametrize("separator", ";\t|")
def test_decimal_commas_are_not_separators(tmp_path, separator):
    rows = [[f"{index},5", f"{index},25", "ab"[index % 2]] for index in range(6)]
    content = "".join(separator.join(row) + "\n" for row in rows)
    dataset = write_and_read_dataset(tmp_path, content, "3", header=False)
    assert get_column_values(dataset.features["column2"]) == [index + 0.25 for index in range(6)]


@pytest.mark.parametrize(("separator", "in_cell_separator"), [",;", ";,", "\t|", "|,"])
def test_separator_character_in_only_some_rows_is_text(tmp_path, separator, in_cell_separator):
    compound_cell = f"red{in_cell_separator}blue"
    cells = [compound_cell, "red", compound_cell, "blue"] * 2
    content = "".join(f"{cell}{separator}{'ab'[index % 2]}\n" for index, cell in enumerate(cells))
    dataset = write_and_read_dataset(tmp_path, content, "2", header=False)
    assert get_column_values(dataset.features["column1"]) == cells


def test_ambiguous_separator_is_rejected(tmp_path):
    with pytest.raises(InputError, match="ambiguous separator: ';' and ','"):
        write_and_read_dataset(tmp_path, "red,small;a\nblue,large;b\n" * 3, "2", header=False)
