"""The leader's side of oblivious tree boosting: leaf values, splits and column sampling.

The leader is the peer that post-processes the totals over all peers and broadcasts the result.
It computes everything here from released histograms and public values, and holds no rows.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ....models.encoders import BIN_COUNT, FeatureEncoder
from ..leader_messages import LeaderMessage, describe_array
from .histograms import group_ordered_bins
from .oblivious_config import ObliviousTreeConfig, ObliviousTreeSizes
from .split_criterion import BayesianSplitCriterion, GradientHistogram

# With fewer categories than this, their order does not affect the split.
MIN_CATEGORIES_TO_SORT = 3
# The ordering penalty applies to columns with at least this many categories.
MIN_CATEGORIES_TO_PENALISE = 4
# The gain of a threshold that leaves the right child empty.
INVALID_SPLIT_GAIN = -1e9


@dataclass(frozen=True)
class SplitCandidates(LeaderMessage):
    """The columns to evaluate in the next round.

    Attributes:
        columns: The index of each candidate column.
        bin_groups: For each candidate, the histogram group of each of its bins.
    """

    columns: np.ndarray = field(metadata=describe_array("candidate", dtype=np.int16))
    bin_groups: np.ndarray = field(metadata=describe_array("candidate", "bin", dtype=np.int16))


@dataclass(frozen=True)
class RoundUpdate(SplitCandidates):
    """The result of one round, together with the candidates for the next round.

    Attributes:
        leaf_values: The current tree's leaf values, including the learning rate.
        split_column: The column of the next tree's new split.
        right_bin_mask: True for each bin of that column that takes the right branch.
    """

    leaf_values: np.ndarray = field(metadata=describe_array("leaf", "output", dtype=np.float32))
    split_column: int
    right_bin_mask: np.ndarray = field(metadata=describe_array("bin", dtype=bool))


@dataclass(frozen=True)
class HistogramLayout:
    """The indexing of one boosting round's histograms. A cell is one entry of a histogram.

    Each candidate has a histogram with a cell for each node and bin group. One more histogram,
    the last, has a cell for each leaf of the current tree.

    Attributes:
        candidates: The columns that the round evaluates.
        leaf_count: The number of leaves in the current tree, a power of two.
        node_count: The number of nodes that the next tree's new split divides, a power of two.
    """

    candidates: SplitCandidates
    leaf_count: int
    node_count: int

    @property
    def group_count(self) -> int:
        """The largest number of bin groups of any candidate."""
        return int(self.candidates.bin_groups.max()) + 1

    @property
    def cell_count(self) -> int:
        """The length of every histogram. It is at least `2 * node_count`, so the leaves fit."""
        return max(self.group_count, 2) * self.node_count


@dataclass(frozen=True)
class StatisticScales:
    """The bounds by which a row's residual and Hessian are divided before they are summed."""

    residual_clip_norm: float
    max_hessian: float


class ObliviousTreeGrower:
    """Converts each round's noisy histograms to a `RoundUpdate`. Only the leader's state is valid.

    Args:
        column_sampler: Draws the candidates of each round.
        criterion: Computes leaf values and split gains.
        scales: The scales of the summed statistics.
        config: The hyperparameters.
    """

    def __init__(
        self,
        column_sampler: ColumnSampler,
        criterion: BayesianSplitCriterion,
        scales: StatisticScales,
        config: ObliviousTreeConfig,
    ) -> None:
        self._column_sampler = column_sampler
        self._criterion = criterion
        self._scales = scales
        self._config = config

    def compute_round_update(
        self, layout: HistogramLayout, histograms: np.ndarray, noise_std: float
    ) -> RoundUpdate:
        """Return the current tree's leaf values, the next split and the next candidates.

        Args:
            layout: The candidate columns, and the node, bin group and leaf counts by which
                `histograms` is indexed.
            histograms: The noisy sums, `(candidate_count + 1, cell_count, output_count + 1)`.
            noise_std: The standard deviation of the noise in each sum.
        """
        leaf_histogram = self._make_gradient_histogram(
            histograms[-1, : layout.leaf_count], noise_std
        )
        posterior_means = self._criterion.compute_leaf_values(leaf_histogram)

        candidate_sums = histograms[:-1, : layout.node_count * layout.group_count].reshape(
            len(layout.candidates.columns), layout.node_count, layout.group_count, -1
        )
        split_column, right_bin_mask = self._find_best_split(
            layout.candidates, self._make_gradient_histogram(candidate_sums, noise_std)
        )
        next_candidates = self._column_sampler.sample_candidates()
        return RoundUpdate(
            columns=next_candidates.columns,
            bin_groups=next_candidates.bin_groups,
            leaf_values=(self._config.learning_rate * posterior_means).astype(np.float32),
            split_column=split_column,
            right_bin_mask=right_bin_mask,
        )

    def _make_gradient_histogram(self, sums: np.ndarray, noise_std: float) -> GradientHistogram:
        """Convert `sums` of scaled row statistics back to the units of residuals and Hessians."""
        gradient_scale = self._scales.residual_clip_norm
        hessian_scale = self._scales.max_hessian / self._config.hessian_weight
        return GradientHistogram(
            gradient_sums=sums[..., :-1] * gradient_scale,
            hessian_sums=sums[..., -1] * hessian_scale,
            gradient_noise_std=noise_std * gradient_scale,
            hessian_noise_std=noise_std * hessian_scale,
        )

    def _find_best_split(
        self, candidates: SplitCandidates, histogram: GradientHistogram
    ) -> tuple[int, np.ndarray]:
        """Return the best split's column and right bin mask, and record each candidate's gain."""
        category_counts = self._column_sampler.category_counts[candidates.columns]
        group_counts = candidates.bin_groups.max(1) + 1
        bin_ranks = candidates.bin_groups.copy()
        for index, group_count in enumerate(group_counts):
            # Cells beyond a candidate's last group contain only noise.
            histogram.gradient_sums[index, :, group_count:] = 0
            histogram.hessian_sums[index, :, group_count:] = 0
            if category_counts[index] >= MIN_CATEGORIES_TO_SORT:
                group_ranks = self._sort_categories(histogram, index, group_count)
                bin_ranks[index] = group_ranks[bin_ranks[index]]

        is_penalised = category_counts >= MIN_CATEGORIES_TO_PENALISE
        penalties = self._config.category_ordering_penalty * category_counts * is_penalised
        gains = self._criterion.compute_split_gains(histogram) - penalties[:, None]
        gains[np.arange(gains.shape[1]) >= group_counts[:, None] - 1] = INVALID_SPLIT_GAIN
        self._column_sampler.record_gains(candidates.columns, gains.max(1))
        best_index, threshold = np.unravel_index(gains.argmax(), gains.shape)
        return int(candidates.columns[best_index]), bin_ranks[best_index] > threshold

    def _sort_categories(
        self, histogram: GradientHistogram, candidate_index: int, group_count: int
    ) -> np.ndarray:
        """Sort the category groups of one split candidate in `histogram`, in place.

        Return the new index of each of the `group_count` groups.
        """
        gradient_sums = histogram.gradient_sums[candidate_index, :, :group_count]
        hessian_sums = histogram.hessian_sums[candidate_index, :, :group_count]
        order = self._criterion.order_categories(
            replace(histogram, gradient_sums=gradient_sums, hessian_sums=hessian_sums)
        )
        gradient_sums[:] = gradient_sums[:, order]
        hessian_sums[:] = hessian_sums[:, order]
        return np.argsort(order)


class ColumnSampler:
    """Samples candidate columns, with a preference for those with large recent split gains.

    Args:
        encoder: Gives the type of each column.
        sampling_weights: The initial weight of each column, of shape `(column_count,)`.
        sizes: The numbers of candidates and of intervals.
        config: The hyperparameters.
        leader_rng: Draws the columns and their bin groups. Only the leader uses it.

    Attributes:
        category_counts: The number of bins that each categorical column uses, or 0 if numeric.
    """

    def __init__(
        self,
        encoder: FeatureEncoder,
        sampling_weights: np.ndarray,
        sizes: ObliviousTreeSizes,
        config: ObliviousTreeConfig,
        leader_rng: np.random.Generator,
    ) -> None:
        used_bin_counts = [
            min(len(buckets) + 1, BIN_COUNT) for buckets in encoder.vocabulary_buckets
        ]
        self.category_counts = np.array([0] * len(encoder.numeric_columns) + used_bin_counts)
        self._columns_with_missing = encoder.columns_with_missing
        self._sampling_weights = sampling_weights.copy()
        self._sizes = sizes
        self._config = config
        self._leader_rng = leader_rng

    def sample_candidates(self) -> SplitCandidates:
        """Return distinct columns, each with a new grouping of its bins."""
        column_count = len(self.category_counts)
        exploration = self._config.exploration_fraction
        weights = self._sampling_weights
        probabilities = exploration / column_count + (1 - exploration) * weights / weights.sum()
        columns = self._leader_rng.choice(
            column_count, self._sizes.candidate_feature_count, replace=False, p=probabilities
        )
        bin_groups = [self._draw_bin_groups(int(column)) for column in columns]
        return SplitCandidates(columns.astype(np.int16), np.array(bin_groups, np.int16))

    def record_gains(self, columns: np.ndarray, gains: np.ndarray) -> None:
        """Move the sampling weight of each of `columns` towards 1 plus its entry of `gains`."""
        differences = gains.clip(0) + 1 - self._sampling_weights[columns]
        self._sampling_weights[columns] += self._config.gain_averaging_rate * differences

    def _draw_bin_groups(self, column: int) -> np.ndarray:
        """Return the group of each bin of `column`, of shape `(BIN_COUNT,)`."""
        category_count = self.category_counts[column]
        if category_count:
            return np.minimum(np.arange(BIN_COUNT), category_count - 1)
        # A few groups at a random offset accumulate less noise than many fine bins.
        groups = group_ordered_bins(self._sizes.interval_count, self._leader_rng.random())
        if column in self._columns_with_missing:
            # The last bin holds missing values. It gets its own group, below or above all others.
            if self._leader_rng.random() < 0.5:
                groups[:-1] += 1
                groups[-1] = 0
            else:
                groups[-1] = groups[-2] + 1
        return groups
