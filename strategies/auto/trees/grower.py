"""Grows decision trees level by level from exact histograms, with one aggregation per level.

Deep nodes contain few rows, so noise would dominate their sums. These trees are therefore used
only without noise: with `disclosure=open`, and to personalise a model on a site's local rows.

A grouping is a lookup table that merges a column's bins into a few bin groups. A split candidate is
one grouping of one column.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ....models.encoders import BIN_COUNT, FeatureEncoder
from ....models.trees import DecisionTrees, apply_lookup_table
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import BinnedSums
from ....privacy.dp.sampling import RowSample
from .histograms import DIVISION_EPSILON, group_ordered_bins, release_histograms
from .splitting import NodeSplits, SplitFinder

# Each column has this many random groupings of its bins. A split candidate uses one of them.
GROUPINGS_PER_COLUMN = 4
# The clip norm of a row's statistics. Only an erroneous value is expected to exceed it.
ROW_STATISTICS_CLIP_NORM = 50
# The initial sampling weight of each column, to which the weight decays if it is not used.
BASE_SAMPLING_WEIGHT = 3
# Each update moves a sampling weight by 1 / this of its distance from the base weight.
SAMPLING_WEIGHT_DECAY_PERIOD = 4


@dataclass(frozen=True)
class TreeConfig:
    """The hyperparameters of a decision tree."""

    max_depth: int
    # The number of columns that are evaluated for each split.
    candidate_feature_count: int
    # The number of groups into which a column's bins are merged.
    bin_group_count: int
    # The minimum sum of row weights in a leaf.
    min_leaf_weight: float
    # The L2 penalty on leaf values, which is added to each leaf's sum of weights.
    l2_penalty: float


class _ActiveRows(NamedTuple):
    """The local rows in nodes that may still split. A row occurs once for each tree that uses it.

    Attributes:
        node_indices: The index of each row's node among the active nodes.
        row_indices: The index of each row in the grower's row sample.
        statistics: Each row's weighted targets and its weight.
    """

    node_indices: np.ndarray
    row_indices: np.ndarray
    statistics: np.ndarray

    def select_nodes(self, node_mask: np.ndarray) -> Self:
        """Return the rows in the nodes of `node_mask`, with those nodes renumbered from 0."""
        if node_mask.all():
            return self
        selected = np.flatnonzero(node_mask.take(self.node_indices))
        new_node_indices = node_mask.cumsum() - 1
        return self._replace(
            node_indices=new_node_indices[self.node_indices[selected]],
            row_indices=self.row_indices[selected],
            statistics=self.statistics[selected],
        )


class _Level(NamedTuple):
    """The splits at one depth of all trees. The first axis of each array is the node."""

    node_ids: np.ndarray
    split_columns: np.ndarray
    right_bin_masks: np.ndarray
    child_sums: np.ndarray


class TreeGrower:
    """Holds this peer's rows, builds each level's histogram query, and applies the splits.

    Args:
        aggregator: Sums the histograms over the peers, without noise.
        row_sample: The local rows.
        encoder: The encoder that produced `binned_features`.
        binned_features: The bins of those rows, of shape `(column_count, row_count)`.
        config: The hyperparameters.
        public_rng: Draws the bin groupings and the candidates, identically at every peer.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        row_sample: RowSample,
        encoder: FeatureEncoder,
        binned_features: np.ndarray,
        config: TreeConfig,
        public_rng: np.random.Generator,
    ) -> None:
        self._aggregator = aggregator
        self._row_sample = row_sample
        self._config = config
        self._public_rng = public_rng
        self._numeric_column_count = len(encoder.numeric_columns)
        self._groupings = _draw_bin_groupings(encoder, config.bin_group_count, public_rng)
        self._column_by_grouping = np.arange(len(self._groupings)) // GROUPINGS_PER_COLUMN
        # Each row's group under each grouping, of shape (grouping_count, row_count).
        self._row_groups = np.array(
            [
                apply_lookup_table(grouping, binned_features[column])
                for grouping, column in zip(self._groupings, self._column_by_grouping, strict=True)
            ]
        )
        # Integers, because every peer must compute exactly the same weights.
        self._sampling_weights = np.full(len(binned_features), BASE_SAMPLING_WEIGHT)

    async def grow_trees(
        self,
        tree_count: int,
        tree_indices: np.ndarray,
        row_indices: np.ndarray,
        row_statistics: np.ndarray,
    ) -> DecisionTrees:
        """Grow and return `tree_count` trees, from pairs of a tree and a row.

        Args:
            tree_count: The number of trees. They are grown together, in the same aggregations.
            tree_indices: The tree of each pair, of shape `(pair_count,)`.
            row_indices: The row of each pair, as an index into the row sample, `(pair_count,)`.
            row_statistics: For each pair, the targets times the row's weight, and then that
                weight. The shape is `(pair_count, output_count + 1)`.
        """
        rows = _ActiveRows(tree_indices, row_indices, row_statistics)
        active_node_ids = np.arange(tree_count)
        total_node_count = tree_count
        levels: list[_Level] = []
        while len(active_node_ids) and len(levels) < self._config.max_depth:
            # The nodes of a single tree share their candidates, which halves the time.
            splits = await self._split_nodes(
                rows, len(active_node_ids), share_candidates=tree_count == 1
            )
            split_columns = self._column_by_grouping[splits.grouping_indices]
            right_bin_masks = np.take_along_axis(
                splits.right_group_masks, self._groupings[splits.grouping_indices], 1
            )
            levels.append(
                _Level(active_node_ids, split_columns, right_bin_masks, splits.child_sums)
            )

            is_large_enough = splits.child_sums[..., -1] > 2 * self._config.min_leaf_weight
            is_child_active = is_large_enough & right_bin_masks.any(1, keepdims=True)
            rows = self._assign_rows_to_children(rows, splits).select_nodes(is_child_active)
            active_node_ids = total_node_count + np.flatnonzero(is_child_active)
            total_node_count += is_child_active.size
        return self._assemble_trees(levels, tree_count, total_node_count)

    def update_sampling_weights(self, split_columns: np.ndarray) -> None:
        """Decay the columns' sampling weights, and add 1 for each entry of `split_columns`."""
        period = SAMPLING_WEIGHT_DECAY_PERIOD
        decayed_weights = ((period - 1) * self._sampling_weights + BASE_SAMPLING_WEIGHT) // period
        split_counts = np.bincount(split_columns, minlength=len(decayed_weights))
        self._sampling_weights = decayed_weights + split_counts

    async def _split_nodes(
        self, rows: _ActiveRows, node_count: int, *, share_candidates: bool
    ) -> NodeSplits:
        """Aggregate the histograms of the `node_count` active nodes, and return their splits."""
        config = self._config
        node_offsets = rows.node_indices * config.bin_group_count
        if share_candidates:
            shared_candidates = self._sample_candidate_groupings(1)
            row_groups = self._row_groups[shared_candidates[:, 0]].take(rows.row_indices, axis=1)
            cell_indices = row_groups + node_offsets.astype(np.int16)
            candidates = np.repeat(shared_candidates, node_count, 1)
        else:
            candidates = self._sample_candidate_groupings(node_count)
            cell_indices = self._get_row_groups(rows, candidates) + node_offsets

        cell_count = node_count * config.bin_group_count
        is_categorical = self._column_by_grouping[candidates] >= self._numeric_column_count
        finder = SplitFinder(candidates, is_categorical, config.min_leaf_weight, config.l2_penalty)
        message_format = NodeSplits.make_format(
            node=node_count,
            group=config.bin_group_count,
            child=2,
            statistic=rows.statistics.shape[1],
        )
        return await release_histograms(
            self._aggregator,
            replace(self._row_sample, indices=self._row_sample.indices[rows.row_indices]),
            BinnedSums(cell_indices.T, cell_count, rows.statistics, ROW_STATISTICS_CLIP_NORM),
            finder.find_best_splits,
            message_format,
        )

    def _sample_candidate_groupings(self, node_count: int) -> np.ndarray:
        """Return grouping indices of shape `(candidate_count, node_count)`.

        Each node's columns are a weighted sample without replacement (Efraimidis and Spirakis).
        """
        draws = self._public_rng.exponential(size=(len(self._sampling_weights), node_count))
        sort_keys = draws / self._sampling_weights[:, None]
        columns = np.argsort(sort_keys, 0)[: self._config.candidate_feature_count]
        grouping_offsets = self._public_rng.integers(GROUPINGS_PER_COLUMN, size=columns.shape)
        return columns * GROUPINGS_PER_COLUMN + grouping_offsets

    def _get_row_groups(self, rows: _ActiveRows, node_groupings: np.ndarray) -> np.ndarray:
        """Return each row's bin group under the grouping of its node.

        `node_groupings` has shape `(..., node_count)`, and the result `(..., active_row_count)`.
        """
        grouping_offsets = node_groupings * self._row_groups.shape[1]
        flat_indices = grouping_offsets.take(rows.node_indices, axis=-1) + rows.row_indices
        return self._row_groups.take(flat_indices)

    def _assign_rows_to_children(self, rows: _ActiveRows, splits: NodeSplits) -> _ActiveRows:
        """Return `rows`, with those of node i moved to child 2i (left) or 2i + 1 (right)."""
        row_groups = self._get_row_groups(rows, splits.grouping_indices)
        cell_indices = rows.node_indices * self._config.bin_group_count + row_groups
        takes_right_branch = splits.right_group_masks.take(cell_indices)
        return rows._replace(node_indices=2 * rows.node_indices + takes_right_branch)

    def _assemble_trees(
        self, levels: list[_Level], tree_count: int, node_count: int
    ) -> DecisionTrees:
        """Convert `levels` to flat node arrays: the roots, then the two children of each split."""
        splits = _Level(*map(np.concatenate, zip(*levels, strict=True)))
        split_columns = np.zeros(node_count, np.int32)
        split_columns[splits.node_ids] = splits.split_columns
        left_children = np.arange(node_count)
        left_children[splits.node_ids] = np.arange(tree_count, node_count, 2)
        packed_masks = np.packbits(splits.right_bin_masks, axis=1, bitorder="little")
        right_bin_masks = np.zeros(node_count, np.uint64)
        right_bin_masks[splits.node_ids] = packed_masks.view("<u8")[:, 0]

        root_sums = splits.child_sums[:tree_count].sum(1)
        node_sums = np.vstack([root_sums, splits.child_sums.reshape(-1, root_sums.shape[1])])
        penalised_weights = node_sums[:, -1:] + self._config.l2_penalty + DIVISION_EPSILON
        return DecisionTrees(
            root_indices=np.arange(tree_count),
            depth=len(levels),
            split_columns=split_columns,
            right_bin_masks=right_bin_masks,
            left_children=left_children,
            node_values=(node_sums[:, :-1] / penalised_weights).astype(np.float32),
        )


def _draw_bin_groupings(
    encoder: FeatureEncoder, group_count: int, public_rng: np.random.Generator
) -> np.ndarray:
    """Draw split candidates: lookup tables that merge a column's bins into `group_count` groups.

    The result has shape `(column_count * GROUPINGS_PER_COLUMN, BIN_COUNT)`.
    """
    grouping_indices = np.arange(GROUPINGS_PER_COLUMN)
    jitter = public_rng.random((len(encoder.column_names), GROUPINGS_PER_COLUMN))
    offsets = (grouping_indices + jitter) / GROUPINGS_PER_COLUMN
    groupings = group_ordered_bins(group_count - 1, offsets)

    numeric_count = len(encoder.numeric_columns)
    # The last bin holds missing values. They alternate between the lowest and the highest group.
    groupings[:numeric_count, :, -1] = grouping_indices % 2 * (group_count - 1)
    # The most frequent categories have one group each. The others are assigned at random.
    categorical_groupings = groupings[numeric_count:]
    categorical_groupings[:] = public_rng.integers(group_count, size=categorical_groupings.shape)
    categorical_groupings[..., :group_count] = np.arange(group_count)
    return groupings.reshape(-1, BIN_COUNT)
