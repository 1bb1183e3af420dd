"""Gradient boosting (Friedman, 2001) with early stopping, for training without noise.

Boosting starts from the constant prediction, and the result is blended with the GLM. It does not
fit the GLM's residuals, because the residual of a smooth fit to a step function is much harder for
trees to learn than the step function itself.
"""

import math
from dataclasses import dataclass

import numpy as np

from ....models.families import Family
from ....models.numerics import compute_row_norms
from ....models.trees import DecisionTrees
from ....privacy.dp.aggregator import Aggregator
from ..validation import ValidationSet
from .binned_sample import BinnedSample
from .blending import BLEND_WEIGHTS, compute_blend_errors
from .grower import TreeConfig, TreeGrower
from .histograms import get_candidate_count


@dataclass(frozen=True)
class GradientBoostingConfig:
    """The hyperparameters of gradient boosting."""

    # The depth, learning rate and L2 penalty at the reference number of labels.
    reference_label_count: int = 3000
    reference_depth: int = 6
    reference_learning_rate: float = 0.12
    reference_l2_penalty: float = 7
    # Each tenfold increase in labels adds to the depth, and multiplies the rate and the penalty.
    depth_per_decade: float = 0.4
    learning_rate_factor_per_decade: float = 1.7
    l2_factor_per_decade: float = 2

    # The number of groups into which a column's bins are merged.
    bin_group_count: int = 32
    # The minimum sum of Hessians in a leaf.
    min_leaf_weight: float = 3
    # The clip norm of a row's residual, in standard deviations of the target.
    residual_clip_norm: float = 10
    # The fraction of the columns that each level of a tree evaluates, and limits on their count.
    feature_fraction: float = 0.35
    candidate_count_range: tuple[int, int] = (4, 10)
    # A split in a tree's first nodes, up to this count, increases its column's sampling weight.
    top_node_count: int = 15

    max_tree_count: int = 200
    # Boosting stops after this many trees without improvement, plus this fraction of the best
    # number of trees.
    early_stopping_rounds: int = 12
    early_stopping_fraction: float = 0.2
    # An improvement must reduce the validation error by this fraction for each added tree.
    min_relative_improvement: float = 1e-4
    # The validation error is the minimum over blend weights above this. At a lower weight any
    # model may reduce the error, only by shrinking overconfident scores.
    min_evaluated_blend_weight: float = 0.25
    # Progress is checked once, when the trees' learning rates sum to this. Boosting stops then
    # unless the excess error of an equal blend over the GLM has decreased by this fraction.
    progress_check_learning_rate_sum: float = 1.3
    min_excess_error_reduction: float = 0.33

    def get_learning_rate(self, label_count: float) -> float:
        """Return the learning rate for `label_count` labelled rows over all peers."""
        decades = math.log10(label_count / self.reference_label_count)
        return self.reference_learning_rate * self.learning_rate_factor_per_decade**decades

    def make_tree_config(self, label_count: float, column_count: int) -> TreeConfig:
        """Return each tree's hyperparameters for `label_count` rows and `column_count` columns."""
        decades = math.log10(label_count / self.reference_label_count)
        return TreeConfig(
            max_depth=round(self.reference_depth + self.depth_per_decade * decades),
            candidate_feature_count=get_candidate_count(
                column_count, self.feature_fraction, self.candidate_count_range
            ),
            bin_group_count=self.bin_group_count,
            min_leaf_weight=self.min_leaf_weight,
            l2_penalty=self.reference_l2_penalty * self.l2_factor_per_decade**decades,
        )


DEFAULT_GRADIENT_BOOSTING_CONFIG = GradientBoostingConfig()


async def fit_gradient_boosting(
    aggregator: Aggregator,
    sample: BinnedSample,
    family: Family,
    validation_set: ValidationSet,
    public_rng: np.random.Generator,
    *,
    config: GradientBoostingConfig = DEFAULT_GRADIENT_BOOSTING_CONFIG,
) -> tuple[DecisionTrees, np.ndarray]:
    """Return the trees up to the best iteration, and their scores for `validation_set`.

    Args:
        aggregator: Sums over the peers, without noise.
        sample: The local rows, including those of `validation_set`.
        family: The loss and the link function.
        validation_set: The rows that are held out for early stopping, with the scores of the
            model with which the trees will be blended.
        public_rng: A generator that gives the same draws at every peer.
        config: The hyperparameters.
    """
    row_sample = sample.row_sample
    y = sample.y
    validation_indices = np.searchsorted(row_sample.indices, validation_set.row_sample.indices)
    training_indices = np.delete(np.arange(len(y)), validation_indices)
    tree_indices = np.zeros_like(training_indices)

    learning_rate = config.get_learning_rate(row_sample.noisy_total_count)
    tree_config = config.make_tree_config(row_sample.noisy_total_count, len(sample.bins))
    grower = TreeGrower(
        aggregator, row_sample, sample.encoder, sample.bins, tree_config, public_rng
    )
    early_stopping = _EarlyStopping(config, learning_rate)

    trees = []
    scores = np.zeros((len(y), family.output_count), np.float32)
    best_validation_scores = scores[validation_indices]
    while not early_stopping.should_stop():
        row_statistics = _compute_row_statistics(
            family, scores[training_indices], y[training_indices], config.residual_clip_norm
        )
        tree = await grower.grow_trees(1, tree_indices, training_indices, row_statistics)
        tree = tree.scale_values(learning_rate)
        trees.append(tree)
        grower.update_sampling_weights(_get_top_split_columns(tree, config.top_node_count))
        scores += tree(sample.bins)

        validation_scores = scores[validation_indices]
        errors = await compute_blend_errors(aggregator, validation_set, family, validation_scores)
        early_stopping.record_errors(errors)
        if early_stopping.best_tree_count == len(trees):
            best_validation_scores = validation_scores
    best_trees = DecisionTrees.from_ensembles(trees[: early_stopping.best_tree_count])
    return best_trees, best_validation_scores


class _EarlyStopping:
    """Tracks the validation error after each tree. Its state is the same at every peer."""

    def __init__(self, config: GradientBoostingConfig, learning_rate: float) -> None:
        self.best_tree_count = 0
        self._config = config
        self._best_error = math.inf
        self._progress_check_tree_count = round(
            config.progress_check_learning_rate_sum / learning_rate
        )
        # After each tree, the error at blend weight 0.5 minus the error at blend weight 0.
        self._excess_errors: list[float] = []

    def record_errors(self, blend_errors: np.ndarray) -> None:
        """Record `blend_errors`, the validation error at each of `BLEND_WEIGHTS`, of a new tree."""
        config = self._config
        self._excess_errors.append(blend_errors[len(BLEND_WEIGHTS) // 2] - blend_errors[0])
        tree_count = len(self._excess_errors)
        error = blend_errors[config.min_evaluated_blend_weight < BLEND_WEIGHTS].min()
        min_improvement = config.min_relative_improvement * (tree_count - self.best_tree_count)
        if error < self._best_error * (1 - min_improvement):
            self.best_tree_count = tree_count
            self._best_error = error

    def should_stop(self) -> bool:
        """Return whether a tree limit has been reached or the progress check has failed."""
        config = self._config
        tree_count = len(self._excess_errors)
        if self._excess_errors and tree_count == self._progress_check_tree_count:
            max_excess_error = (1 - config.min_excess_error_reduction) * self._excess_errors[0]
            if self._excess_errors[-1] > max(max_excess_error, 0):
                return True
        scaled_best_count = (1 + config.early_stopping_fraction) * self.best_tree_count
        early_stopping_limit = scaled_best_count + config.early_stopping_rounds
        return tree_count >= min(config.max_tree_count, early_stopping_limit)


def _compute_row_statistics(
    family: Family, scores: np.ndarray, y: np.ndarray, clip_norm: float
) -> np.ndarray:
    """Return each row's clipped residuals and its Hessian, `(row_count, output_count + 1)`."""
    residuals, hessians = family.compute_derivatives(scores, y)
    clip_divisors = np.maximum(compute_row_norms(residuals) / clip_norm, 1)
    return np.column_stack([residuals / clip_divisors[:, None], hessians])


def _get_top_split_columns(tree: DecisionTrees, node_count: int) -> np.ndarray:
    """Return the column of each split among the first `node_count` nodes, in level order."""
    is_split = tree.right_bin_masks[:node_count] > 0
    return tree.split_columns[:node_count][is_split]
