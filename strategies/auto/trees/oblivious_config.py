"""The hyperparameters of boosted oblivious trees, and their dependence on the noise level."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ObliviousTreeSizes:
    """The sizes that are derived from the signal-to-noise ratio of one run.

    Attributes:
        tree_count: The number of trees.
        max_depth: The depth of each tree, once that many splits exist.
        candidate_feature_count: The number of columns that each round evaluates.
        interval_count: The number of intervals into which a numeric column's bins are merged.
    """

    tree_count: int
    max_depth: int
    candidate_feature_count: int
    interval_count: int


@dataclass(frozen=True)
class ObliviousTreeConfig:
    """The hyperparameters of the oblivious tree stage.

    The signal-to-noise ratio (SNR) is the row count divided by the noise standard deviation of a
    sum of residuals that spends the stage's whole budget.
    """

    learning_rate: float = 0.8
    # The prior variance of a leaf value, in squared logits or relative to the residual variance.
    leaf_prior_variance: float = 0.3
    # A row's Hessian is clipped to this multiple of the Hessian at the constant prediction.
    max_hessian: float = 3
    # The largest scaled Hessian in a row's statistics, where the residual has norm at most 1.
    hessian_weight: float = 0.35
    # Sorting categories by their residuals gives a positive split gain on pure noise, so this is
    # subtracted for each category.
    category_ordering_penalty: float = 0.7
    # The fraction of the column sampling probability that is uniform. The rest follows the gains.
    exploration_fraction: float = 0.3
    # The step size of the moving average of each column's split gain.
    gain_averaging_rate: float = 0.4

    # The tree count is this times sqrt(SNR), within limits. Each tree takes a communication round.
    trees_per_sqrt_snr: float = 0.25
    min_tree_count: int = 8
    max_tree_count: int = 250
    # The capacity scales the depth, candidate count and interval count. It is log10(SNR / base_snr)
    # / decades_per_capacity, clipped to [0, max_capacity].
    base_snr: float = 10_000
    decades_per_capacity: float = 1.5
    max_capacity: float = 1.5
    # Each size at capacity 0, and its increase with the capacity.
    base_depth: int = 4
    depth_per_capacity: float = 2
    base_candidate_count: int = 3
    candidates_per_capacity: float = 2
    base_interval_count: int = 4
    intervals_per_squared_capacity: float = 12

    def compute_sizes(self, signal_to_noise_ratio: float, column_count: int) -> ObliviousTreeSizes:
        """Return the sizes for `signal_to_noise_ratio` and a table with `column_count` columns.

        With less noise they approach ordinary boosting: deep trees, fine bins and many columns.
        """
        decades = math.log10(signal_to_noise_ratio / self.base_snr)
        capacity = float(np.clip(decades / self.decades_per_capacity, 0, self.max_capacity))
        tree_count = self.trees_per_sqrt_snr * signal_to_noise_ratio**0.5
        candidate_count = round(self.base_candidate_count + self.candidates_per_capacity * capacity)
        extra_interval_count = self.intervals_per_squared_capacity * capacity**2
        return ObliviousTreeSizes(
            tree_count=int(np.clip(tree_count, self.min_tree_count, self.max_tree_count)),
            max_depth=round(self.base_depth + self.depth_per_capacity * capacity),
            candidate_feature_count=min(column_count, candidate_count),
            interval_count=round(self.base_interval_count + extra_interval_count),
        )


DEFAULT_OBLIVIOUS_TREE_CONFIG = ObliviousTreeConfig()
