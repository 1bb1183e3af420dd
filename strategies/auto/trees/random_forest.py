"""Fits a random forest from exact histograms, for training without noise.

A forest captures local structure that the smooth GLM does not. The two models make different
errors, so their weighted mean is more accurate than either.
"""

from dataclasses import dataclass

import numpy as np

from ....models.families import Family
from ....models.trees import DecisionTrees
from ....privacy.dp.aggregator import Aggregator
from .binned_sample import BinnedSample
from .grower import TreeConfig, TreeGrower
from .histograms import get_candidate_count

# The weight, in a row's out-of-bag mean, of a tree that was trained on the row. It is positive so
# that the mean is defined for a row that is in every bag.
IN_BAG_WEIGHT = 1e-9


@dataclass(frozen=True)
class RandomForestConfig:
    """The hyperparameters of the random forest."""

    tree_count: int = 40
    max_depth: int = 13
    # The minimum sum of row weights in a leaf.
    min_leaf_weight: float = 2.5
    # The number of groups into which a column's bins are merged.
    bin_group_count: int = 8
    # The expected fraction of the rows in each tree's bag.
    bagging_fraction: float = 0.65
    # The upper bound on the expected number of rows in a bag, over all peers.
    max_bag_row_count: int = 2000
    # The fraction of the columns that each node evaluates, and limits on their count.
    feature_fraction: float = 0.3
    candidate_count_range: tuple[int, int] = (2, 8)

    def make_tree_config(self, column_count: int) -> TreeConfig:
        """Return the hyperparameters of each tree, for a table with `column_count` columns."""
        return TreeConfig(
            max_depth=self.max_depth,
            candidate_feature_count=get_candidate_count(
                column_count, self.feature_fraction, self.candidate_count_range
            ),
            bin_group_count=self.bin_group_count,
            min_leaf_weight=self.min_leaf_weight,
            l2_penalty=0,
        )


DEFAULT_RANDOM_FOREST_CONFIG = RandomForestConfig()


async def fit_random_forest(
    aggregator: Aggregator,
    sample: BinnedSample,
    family: Family,
    public_rng: np.random.Generator,
    *,
    config: RandomForestConfig = DEFAULT_RANDOM_FOREST_CONFIG,
) -> tuple[DecisionTrees, np.ndarray]:
    """Return the forest, and the local rows' out-of-bag scores, `(row_count, output_count)`.

    Args:
        aggregator: Sums over the peers, without noise.
        sample: The local training rows.
        family: Converts labels to regression targets, and target means to scores.
        public_rng: A generator that gives the same draws at every peer.
        config: The hyperparameters.
    """
    row_sample = sample.row_sample
    y = sample.y
    sample_rate = min(
        config.bagging_fraction, config.max_bag_row_count / row_sample.noisy_total_count
    )
    is_in_bag = aggregator.sampler.sample_bagging_masks(
        row_sample, config.tree_count, sample_rate, "bags"
    )
    tree_indices, row_indices = np.nonzero(is_in_bag)
    row_statistics = np.column_stack([family.encode_targets(y), np.ones(len(y))])

    tree_config = config.make_tree_config(len(sample.bins))
    grower = TreeGrower(
        aggregator, row_sample, sample.encoder, sample.bins, tree_config, public_rng
    )
    trees = await grower.grow_trees(
        config.tree_count, tree_indices, row_indices, row_statistics[row_indices]
    )

    tree_weights = np.where(is_in_bag, IN_BAG_WEIGHT, 1)[..., None]
    leaf_values = trees.predict_leaf_values(sample.bins)
    out_of_bag_means = np.sum(tree_weights * leaf_values, 0) / tree_weights.sum(0)
    forest = trees.scale_values(1 / config.tree_count)
    return forest, family.convert_means_to_scores(out_of_bag_means)
