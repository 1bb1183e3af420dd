"""Tests of label sampling, and of row and column partitioning."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from peerfit.datasets.builtin import load_wdbc
from peerfit.datasets.partitioning import (
    assign_rows_to_peers,
    partition_columns,
    sample_labelled_rows,
)


@given(
    class_sizes=st.lists(st.integers(1, 60), min_size=2, max_size=6),
    fraction=st.floats(0.05, 0.6),
    seed=st.integers(0, 99),
)
def test_sample_leaves_one_labelled_row_of_every_class(class_sizes, fraction, seed):
    class_count = len(class_sizes)
    label_count = sum(class_sizes)
    labels = np.repeat(np.arange(class_count), class_sizes)
    y = np.r_[labels, [np.nan] * 9]
    rng = np.random.default_rng(seed)
    selected_mask = sample_labelled_rows(y, fraction, True, rng, min_unselected_per_class=1)
    assert selected_mask.sum() == min(round(fraction * label_count), label_count - class_count)
    assert not selected_mask[label_count:].any()
    assert set(labels[~selected_mask[:label_count]]) == set(range(class_count))


def test_stratified_sample_keeps_class_proportions_and_includes_rare_class():
    y = np.repeat([0.0, 1, 2], [700, 298, 2])
    selected_mask = sample_labelled_rows(y, 0.1, True, np.random.default_rng(0))
    class_counts = np.bincount(y[selected_mask].astype(int))
    assert class_counts.sum() == 100
    assert class_counts[2] == 1
    np.testing.assert_allclose(class_counts[:2], [70, 30], atol=1)


def test_rows_are_assigned_evenly_unless_skew_is_set():
    row_count = 1000
    peer_count = 8
    max_even_purity = 0.35
    min_skewed_purity = 0.55
    y = np.arange(row_count, dtype=float) % 4
    rng = np.random.default_rng(0)

    def compute_purity(peer_indices):
        """Return the fraction of rows that are in their peer's majority class."""
        majority_counts = [
            np.bincount(y[peer_indices == peer_index].astype(int)).max()
            for peer_index in range(peer_count)
        ]
        return sum(majority_counts) / row_count

    even_assignment = assign_rows_to_peers(y, peer_count, rng)
    skewed_assignment = assign_rows_to_peers(y, peer_count, rng, skew=0.1)
    assert set(np.bincount(even_assignment)) == {row_count // peer_count}
    assert compute_purity(even_assignment) < max_even_purity
    assert compute_purity(skewed_assignment) > min_skewed_purity


def test_each_column_goes_to_one_peer_and_the_target_to_peer_0():
    dataset = load_wdbc()
    partitions = partition_columns(dataset, 4, np.random.default_rng(0))
    names = [column.name for partition in partitions for column in partition.features.columns]
    assert sorted(names) == sorted(column.name for column in dataset.features.columns)
    assert [partition.target is not None for partition in partitions] == [True, False, False, False]
