"""Tests of joining datasets on their IDs."""

import numpy as np
import pytest

from peerfit.core.errors import InputError
from peerfit.core.serialisation import STRING_DTYPE
from peerfit.datasets.dataset import Dataset
from peerfit.datasets.joining import RowAlignment, deduplicate_column_names, join_on_id
from peerfit.datasets.table import Column, make_numeric_table


def make_dataset(ids, column_name, values, labels=None):
    """Return a dataset with one feature column, whose first row is on line 2."""
    table = make_numeric_table(np.array(values, float)[:, None], [column_name])
    target = None if labels is None else Column("y", "number", np.array(labels, float))
    return Dataset("file", table, target, np.array(ids, STRING_DTYPE), np.arange(len(ids)) + 2)


def test_join_aligns_values_by_id_and_never_matches_empty_ids():
    first = make_dataset(["b", "", "a", "c"], "age", [2, 9, 1, 3])
    second = make_dataset(["a", "", "d", "b"], "Age", [10, 90, 40, 20], labels=[-1, -9, -4, -2])
    joined = join_on_id([first, second])
    assert joined.ids.tolist() == ["b", "a"]
    assert joined.features.to_numeric_matrix(["age", "age (2)"]).tolist() == [[2, 20], [1, 10]]
    assert joined.target.values.tolist() == [-2, -1]
    alignment = RowAlignment.from_datasets([first, second])
    assert alignment.ids.tolist() == ["b", "", "a", "c", "d"]
    assert alignment.row_indices.tolist() == [[0, -1, 2, 3, -1], [3, -1, 0, -1, 2]]


def test_generated_column_name_does_not_collide_with_an_original_name():
    expected = [{"a": "a"}, {"a": "a (3)"}, {"a (2)": "a (2)"}]
    assert deduplicate_column_names([["a"], ["a"], ["a (2)"]]) == expected


def test_duplicate_id_is_rejected_with_line_numbers():
    datasets = [make_dataset(["a", "", "", "a"], "x", range(4)), make_dataset(["a"], "z", [0])]
    with pytest.raises(InputError, match="'a' is on lines 2, 5"):
        join_on_id(datasets)
