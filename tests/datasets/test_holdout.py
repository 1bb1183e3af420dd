"""Tests that hash-based test set selection treats each privacy unit independently."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from peerfit.core.serialisation import STRING_DTYPE
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.holdout import select_by_hash
from peerfit.datasets.table import Column, Table


def make_dataset(cells, ids=None):
    """Return a dataset from `cells`, (row_count, 3): a number, a category and a label.

    Levels are ordered by first appearance, so removing a row can change their codes. The label 2
    means unlabelled.
    """
    categories = [f"ward {cell}" for cell in cells[:, 1]]
    levels = tuple(dict.fromkeys(categories))
    codes = np.array([levels.index(category) for category in categories], np.int32)
    y = np.where(cells[:, 2] == 2, np.nan, cells[:, 2])
    dataset = make_dataset_from_arrays("table", cells[:, :1].astype(float), y, ("no", "yes"))
    columns = (*dataset.features.columns, Column("ward", "category", codes, levels))
    return replace(dataset, features=Table(columns, len(cells)), ids=ids)


@pytest.mark.parametrize("has_ids", [False, True])
def test_removing_one_privacy_unit_changes_no_other_assignment(has_ids):
    row_count = 1500
    test_fraction = 0.25
    rng = np.random.default_rng(0)
    cells = rng.integers(3, size=(row_count, 3))  # Few distinct rows, so many are duplicates.
    unit_ids = rng.integers(600, size=row_count) if has_ids else np.arange(row_count)

    def count_training_rows(keep_mask):
        selected_unit_ids = unit_ids[keep_mask]
        ids = selected_unit_ids.astype(STRING_DTYPE) if has_ids else None
        dataset = make_dataset(cells[keep_mask], ids)
        test_mask = select_by_hash(dataset, test_fraction, 0)
        assert test_mask[dataset.labelled_mask].mean() == pytest.approx(test_fraction, abs=0.05)
        assert set(selected_unit_ids[test_mask]).isdisjoint(selected_unit_ids[~test_mask])
        return Counter(map(tuple, cells[keep_mask][~test_mask]))

    full_counts = count_training_rows(np.ones(row_count, bool))
    for removed_id in unit_ids[:10]:
        remaining_counts = count_training_rows(unit_ids != removed_id)
        removed_counts = Counter(map(tuple, cells[unit_ids == removed_id]))
        assert remaining_counts <= full_counts
        assert full_counts - remaining_counts <= removed_counts
