"""The leader's search for the best split of each node, in exact histograms. It holds no rows.

The last axis of a histogram has `output_count + 1` statistics: the weighted sum of the targets for
each output, and then the sum of the weights.
"""

from dataclasses import dataclass, field

import numpy as np

from ..leader_messages import LeaderMessage, describe_array
from .histograms import DIVISION_EPSILON

# A node is split only if the split gain is at least this.
MIN_SPLIT_GAIN = 1e-6
# When categories are sorted, each mean is shrunk towards the node's mean by a prior weight of this
# many times `min_leaf_weight`.
CATEGORY_SMOOTHING = 3


@dataclass(frozen=True)
class NodeSplits(LeaderMessage):
    """The split of each node in one level. A node that is not split sends all groups left.

    Attributes:
        grouping_indices: The bin grouping, and thus the column, on which each node splits.
        right_group_masks: True for each bin group that takes the right branch.
        child_sums: The summed statistics of the left child and of the right child.
    """

    grouping_indices: np.ndarray = field(metadata=describe_array("node", dtype=np.int64))
    right_group_masks: np.ndarray = field(metadata=describe_array("node", "group", dtype=bool))
    child_sums: np.ndarray = field(metadata=describe_array("node", "child", "statistic"))


@dataclass(frozen=True)
class SplitFinder:
    """Selects the splits of one level by their reduction in squared error.

    Attributes:
        candidate_groupings: The bin groupings to evaluate, `(candidate_count, node_count)`.
        is_categorical: Whether the column of each of those is categorical, with the same shape.
        min_leaf_weight: The minimum sum of weights in a child.
        l2_penalty: The L2 penalty on leaf values, which is added to each sum of weights.
    """

    candidate_groupings: np.ndarray
    is_categorical: np.ndarray
    min_leaf_weight: float
    l2_penalty: float

    def find_best_splits(self, histograms: np.ndarray, _noise_std: float) -> NodeSplits:
        """Return each node's split with the largest gain.

        `histograms` has shape `(candidate_count, node_count * group_count, output_count + 1)`. The
        sums are exact, so `_noise_std` is unused.
        """
        candidate_count, node_count = self.candidate_groupings.shape
        histograms = histograms.reshape(candidate_count, node_count, -1, histograms.shape[-1])
        group_count = histograms.shape[2]
        sorted_histograms, group_orders = self._sort_groups(histograms)

        left_sums = sorted_histograms.cumsum(2)
        right_sums = left_sums[:, :, -1:] - left_sums
        gains = self._compute_split_gains(left_sums, right_sums)
        best_indices = gains.swapaxes(0, 1).reshape(node_count, -1).argmax(1)
        candidates, thresholds = np.divmod(best_indices, group_count)

        nodes = np.arange(node_count)
        group_ranks = np.argsort(group_orders[candidates, nodes], 1)
        best_split = (candidates, nodes, thresholds)
        return NodeSplits(
            grouping_indices=self.candidate_groupings[candidates, nodes],
            right_group_masks=group_ranks > thresholds[:, None],
            child_sums=np.stack([left_sums[best_split], right_sums[best_split]], 1),
        )

    def _sort_groups(self, histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a copy of `histograms` with categorical groups sorted, and the order of each."""
        group_count = histograms.shape[2]
        categorical_histograms = histograms[self.is_categorical]
        category_orders = self._order_categories(categorical_histograms)
        sorted_histograms = histograms.copy()
        sorted_histograms[self.is_categorical] = np.take_along_axis(
            categorical_histograms, category_orders[..., None], 1
        )
        group_orders = np.tile(np.arange(group_count), (*self.is_categorical.shape, 1))
        group_orders[self.is_categorical] = category_orders
        return sorted_histograms, group_orders

    def _order_categories(self, histograms: np.ndarray) -> np.ndarray:
        """Return the order of each histogram's categories by smoothed mean (Fisher, 1958).

        `histograms` has shape `(histogram_count, group_count, output_count + 1)`. The mean is that
        of the output with the largest variance between categories.
        """
        weights = histograms[..., -1:]
        node_sums = histograms.sum(1, keepdims=True)
        expected_sums = weights * node_sums[..., :-1] / (node_sums[..., -1:] + DIVISION_EPSILON)
        centred_sums = histograms[..., :-1] - expected_sums
        means = centred_sums / (weights + CATEGORY_SMOOTHING * self.min_leaf_weight)
        output_indices = np.sum(means * centred_sums, 1).argmax(1)
        return np.argsort(means[np.arange(len(means)), :, output_indices], 1)

    def _compute_split_gains(self, left_sums: np.ndarray, right_sums: np.ndarray) -> np.ndarray:
        """Return the gain of each threshold, `(candidate_count, node_count, group_count)`."""
        gains = (
            self._compute_leaf_gains(left_sums)
            + self._compute_leaf_gains(right_sums)
            - self._compute_leaf_gains(left_sums[:, :, -1:])
        )
        smaller_child_weights = np.minimum(left_sums[..., -1], right_sums[..., -1])
        gains[smaller_child_weights < self.min_leaf_weight] = 0
        # The last threshold sends every group left, so it represents not splitting.
        gains[..., -1] = MIN_SPLIT_GAIN
        return gains

    def _compute_leaf_gains(self, sums: np.ndarray) -> np.ndarray:
        """Return the reduction in penalised squared error from fitting a constant to `sums`."""
        squared_norms = np.einsum("...c,...c->...", sums[..., :-1], sums[..., :-1])
        return squared_norms / (sums[..., -1] + self.l2_penalty + DIVISION_EPSILON)
