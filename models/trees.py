"""Prediction and attribution for oblivious trees, decision trees and random forests.

`bins` is always feature-major: uint8 bin indices with shape (column_count, row_count).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from ..core.serialisation import Serialisable
from .attribution import rescale_attributions
from .families import Family
from .numerics import make_batch_slices

# Pairs of a tree and a row per batch. A batch of this size fits in the CPU cache.
TRAVERSAL_BATCH_CELL_COUNT = 2**14
BYTE_VALUE_COUNT = 256


def apply_lookup_table(table: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return `table[bins]` as a flat uint8 array, for uint8 `bins` and byte values in `table`.

    `bytes.translate` avoids NumPy's conversion of each index to 64 bits.
    """
    table_bytes = table.astype(np.uint8).tobytes().ljust(BYTE_VALUE_COUNT, b"\0")
    return np.frombuffer(bins.tobytes().translate(table_bytes), np.uint8)


def advance_node_indices(
    node_indices: np.ndarray, column_bins: np.ndarray, right_bin_mask: np.ndarray
) -> np.ndarray:
    """Return `node_indices` shifted left by one bit, with a new split's branch as the lowest bit.

    Args:
        node_indices: Each row's last eight branches as the bits of a uint8, (row_count,).
        column_bins: Each row's bin in the split column, (row_count,).
        right_bin_mask: True for each bin that takes the right branch.
    """
    return node_indices + node_indices + apply_lookup_table(right_bin_mask, column_bins)


@dataclass(frozen=True)
class ObliviousTrees(Serialisable, tag="trees"):
    """Boosted oblivious trees over a sliding window of splits.

    Tree t adds one split. If its depth is d, it also uses the splits of the previous d - 1 trees.

    Attributes:
        split_columns: The column of each tree's new split, (tree_count,).
        right_bin_masks: For each tree, a mask of the bins that take the right branch of its new
            split, (tree_count, bin_count).
        leaf_values: For each tree, an array with shape (2**depth, output_count).
    """

    split_columns: np.ndarray = field(metadata={"stored_name": "columns"})
    right_bin_masks: np.ndarray = field(metadata={"stored_name": "rights"})
    leaf_values: Sequence[np.ndarray] = field(metadata={"stored_name": "leaves"})

    def scale_values(self, factor: float) -> ObliviousTrees:
        """Return a copy whose leaf values are multiplied by `factor`."""
        return replace(self, leaf_values=[factor * values for values in self.leaf_values])

    def __call__(self, bins: np.ndarray) -> np.ndarray | float:
        """Return summed leaf values, (row_count, output_count), for `bins`, or 0 if no trees."""
        node_indices = np.zeros(bins.shape[1], np.uint8)
        scores = 0.0
        for column_index, right_bin_mask, values in zip(
            self.split_columns, self.right_bin_masks, self.leaf_values, strict=True
        ):
            node_indices = advance_node_indices(node_indices, bins[column_index], right_bin_mask)
            leaf_indices = node_indices & (len(values) - 1)
            scores += values.take(leaf_indices, axis=0, mode="wrap")
        return scores

    def compute_attributions(self, bins: np.ndarray, output_count: int) -> np.ndarray:
        """Return Saabas attributions, (column_count, row_count, `output_count`), for `bins`.

        A split contributes the change that it causes in the mean of the reachable leaves. The
        mean is unweighted, because the model stores no row counts.
        """
        node_indices = np.zeros(bins.shape[1], np.uint8)
        attributions = np.zeros((*bins.shape, output_count), np.float32)
        for tree_index, values in enumerate(self.leaf_values):
            node_indices = advance_node_indices(
                node_indices, bins[self.split_columns[tree_index]], self.right_bin_masks[tree_index]
            )
            leaf_count = len(values)
            leaf_indices = node_indices & (leaf_count - 1)
            depth = leaf_count.bit_length() - 1
            # Bit k of a leaf index is the branch at the split that was added k trees earlier.
            for bit_index in range(depth):
                sibling_indices = np.arange(leaf_count) ^ (1 << bit_index)
                parent_values = (values + values[sibling_indices]) / 2
                column_index = self.split_columns[tree_index - bit_index]
                attributions[column_index] += (values - parent_values).take(leaf_indices, axis=0)
                values = parent_values
        return attributions


@dataclass(frozen=True)
class DecisionTrees(Serialisable, tag="decision trees"):
    """An additive ensemble of binary decision trees, stored as flat arrays of nodes.

    Attributes:
        root_indices: The root node of each tree, (tree_count,).
        depth: The maximum depth of any tree.
        split_columns: The column on which each node splits, (node_count,).
        right_bin_masks: 64-bit masks, (node_count,). Bit b is set if bin b takes the right branch.
        left_children: Each node's left child, (node_count,). The right child is the next node.
            A leaf is its own left child.
        node_values: The value of each node, (node_count, output_count).
    """

    root_indices: np.ndarray = field(metadata={"stored_name": "roots"})
    depth: int
    split_columns: np.ndarray = field(metadata={"stored_name": "columns"})
    right_bin_masks: np.ndarray = field(metadata={"stored_name": "rights"})
    left_children: np.ndarray = field(metadata={"stored_name": "left"})
    node_values: np.ndarray = field(metadata={"stored_name": "values"})

    @staticmethod
    def from_ensembles(ensembles: Sequence[DecisionTrees]) -> DecisionTrees:
        """Return one ensemble with all the trees of `ensembles`."""
        node_offsets = np.cumsum([0, *(len(trees.left_children) for trees in ensembles)])[:-1]
        root_indices = []
        left_children = []
        for trees, node_offset in zip(ensembles, node_offsets, strict=True):
            root_indices.append(trees.root_indices + node_offset)
            left_children.append(trees.left_children + node_offset)
        return DecisionTrees(
            root_indices=np.concatenate(root_indices),
            depth=max(trees.depth for trees in ensembles),
            split_columns=np.concatenate([trees.split_columns for trees in ensembles]),
            right_bin_masks=np.concatenate([trees.right_bin_masks for trees in ensembles]),
            left_children=np.concatenate(left_children),
            node_values=np.concatenate([trees.node_values for trees in ensembles]),
        )

    def scale_values(self, factor: float) -> DecisionTrees:
        """Return a copy whose node values are multiplied by `factor`."""
        return replace(self, node_values=factor * self.node_values)

    def __call__(self, bins: np.ndarray) -> np.ndarray:
        """Return the leaf values for `bins`, summed over trees: (row_count, output_count)."""
        batch_size = 1 + TRAVERSAL_BATCH_CELL_COUNT // len(self.root_indices)
        batch_sums = [
            self.predict_leaf_values(bins[:, batch]).sum(axis=0, dtype=float)
            for batch in make_batch_slices(bins.shape[1], batch_size)
        ]
        return np.vstack(batch_sums)

    def predict_leaf_values(self, bins: np.ndarray) -> np.ndarray:
        """Return each tree's leaf value, (tree_count, row_count, output_count), for `bins`."""
        *_, leaf_indices = self._iter_node_indices(bins)
        return self.node_values.take(leaf_indices, axis=0)

    def compute_attributions(self, bins: np.ndarray) -> np.ndarray:
        """Return Saabas attributions, (column_count, row_count, output_count), for `bins`.

        A split contributes the value of the child minus the value of the parent.
        """
        attributions = np.zeros((*bins.shape, self.node_values.shape[1]), np.float32)
        row_indices = np.arange(bins.shape[1])
        for parents, children in pairwise(self._iter_node_indices(bins)):
            value_changes = self.node_values[children] - self.node_values[parents]
            np.add.at(attributions, (self.split_columns[parents], row_indices), value_changes)
        return attributions

    def _iter_node_indices(self, bins: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the current nodes, (tree_count, row_count), at each depth from roots to leaves."""
        row_count = bins.shape[1]
        row_indices = np.arange(row_count)
        flat_bins = bins.ravel()
        column_offsets = self.split_columns * np.intp(row_count)
        node_indices = self.root_indices[:, None] + np.zeros_like(row_indices)
        yield node_indices
        for _ in range(self.depth):
            split_bins = flat_bins.take(column_offsets.take(node_indices) + row_indices)
            shifted_masks = self.right_bin_masks.take(node_indices) >> split_bins
            takes_right_branch = shifted_masks.view(np.int64) & 1
            node_indices = self.left_children.take(node_indices) + takes_right_branch
            yield node_indices


@dataclass(frozen=True)
class BlendedTrees(Serialisable, tag="opinion"):
    """A tree ensemble that contributes the fraction `blend_weight` (0 to 1) of the raw score.

    The raw score is the linear predictor of a GLM. If `is_forest`, `trees` is a random forest
    (Breiman, 2001), whose leaves sum to a mean of `Family.encode_targets`. Otherwise the trees are
    boosted, and their leaves sum to a raw score.
    """

    trees: DecisionTrees
    blend_weight: float = field(metadata={"stored_name": "share"})
    is_forest: bool

    def __call__(self, bins: np.ndarray, family: Family) -> np.ndarray:
        """Return raw scores, (row_count, output_count), for `bins`, under the link of `family`."""
        leaf_sums = self.trees(bins)
        if self.is_forest:
            return family.convert_means_to_scores(leaf_sums)
        return leaf_sums

    def compute_attributions(self, bins: np.ndarray, family: Family) -> np.ndarray:
        """Return attributions, (column_count, row_count, output_count), for `bins`.

        They are in raw score units, under the link of `family`.
        """
        leaf_attributions = self.trees.compute_attributions(bins)
        if not self.is_forest:
            return leaf_attributions
        root_mean = self.trees.node_values[self.trees.root_indices].sum(0, keepdims=True)
        baseline = family.convert_means_to_scores(root_mean)
        attributions = [
            family.convert_means_to_scores(root_mean + mean_change) - baseline
            for mean_change in leaf_attributions
        ]
        return rescale_attributions(np.array(attributions), self(bins, family) - baseline)
