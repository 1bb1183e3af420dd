"""Fits a random forest and gradient-boosted trees, and estimates their blend weights.

Blending takes a weighted mean of an ensemble's scores and those of the model that `select_stage`
chose. The ensembles need exact sums, so they are fitted only in runs that add no privacy noise. The
forest uses the labelled sample, to which the GLM was fitted. Boosting uses the tree sample, a
superset of those rows.
"""

from dataclasses import dataclass

import numpy as np

from ....models.trees import BlendedTrees
from ..context import TrainingContext
from ..stage import Stage
from ..validation import ValidationSet
from .binned_sample import BinnedSample
from .blending import (
    DEFAULT_BLENDING_CONFIG,
    BlendingConfig,
    estimate_blend_weight,
    sample_holdout_set,
)
from .gradient_boosting import (
    DEFAULT_GRADIENT_BOOSTING_CONFIG,
    GradientBoostingConfig,
    fit_gradient_boosting,
)
from .random_forest import DEFAULT_RANDOM_FOREST_CONFIG, RandomForestConfig, fit_random_forest


@dataclass(frozen=True)
class TreeEnsemblesConfig:
    """The hyperparameters of the tree ensembles, and those that determine which are blended in."""

    random_forest: RandomForestConfig = DEFAULT_RANDOM_FOREST_CONFIG
    gradient_boosting: GradientBoostingConfig = DEFAULT_GRADIENT_BOOSTING_CONFIG
    blending: BlendingConfig = DEFAULT_BLENDING_CONFIG

    # The fraction of the tree sample that is held out for early stopping.
    holdout_fraction: float = 0.15
    # The holdout rows come from the labelled sample, at no more than this sample rate.
    max_holdout_sample_rate: float = 0.5
    # With few privacy units, the holdout set may be much smaller or larger than planned. Boosting
    # is skipped below this fraction of its expected size, or above this fraction of the sample.
    min_relative_holdout_size: float = 0.25
    max_actual_holdout_fraction: float = 0.75
    # Boosted trees are discarded unless their blend weight exceeds this.
    min_blend_weight: float = 0.05
    # Above this mean fraction of zeros, the numeric columns are mostly indicators and counts.
    max_continuous_zero_fraction: float = 0.25


DEFAULT_TREE_ENSEMBLES_CONFIG = TreeEnsemblesConfig()


async def fit_tree_ensembles(
    context: TrainingContext,
    validation_set: ValidationSet,
    binned_features: np.ndarray,
    *,
    config: TreeEnsemblesConfig = DEFAULT_TREE_ENSEMBLES_CONFIG,
) -> tuple[list[BlendedTrees], ValidationSet]:
    """Return the ensembles to blend in, and out-of-sample scores of the blended model.

    Args:
        context: The rows, the preprocessing results and the stages that run.
        validation_set: The selected model's out-of-sample scores on the labelled sample.
        binned_features: The bins of those rows, of shape `(column_count, row_count)`.
        config: The hyperparameters.
    """
    ensembles = []
    if _should_fit_forest(context, config):
        forest, validation_set = await _fit_blended_forest(
            context, validation_set, binned_features, config
        )
        ensembles.append(forest)
    if Stage.GRADIENT_BOOSTING not in context.budget.stages:
        return ensembles, validation_set

    holdout_set = await _sample_balanced_holdout_set(context, validation_set, config)
    if holdout_set is None:
        return ensembles, validation_set
    boosted_trees, holdout_set = await _fit_blended_boosting(
        context, holdout_set, binned_features, config
    )
    if boosted_trees.blend_weight > config.min_blend_weight:
        return [*ensembles, boosted_trees], holdout_set
    return ensembles, validation_set


def _should_fit_forest(context: TrainingContext, config: TreeEnsemblesConfig) -> bool:
    stages = context.budget.stages
    if Stage.RANDOM_FOREST not in stages:
        return False
    if Stage.ANCHORS not in stages:
        return True
    # On continuous columns, the anchor (cluster centre) features capture the same local structure
    # as a forest, and need fewer labels.
    zero_fraction = context.encoder.marginals.zero_fractions.mean()
    return bool(zero_fraction >= config.max_continuous_zero_fraction)


async def _fit_blended_forest(
    context: TrainingContext,
    validation_set: ValidationSet,
    binned_features: np.ndarray,
    config: TreeEnsemblesConfig,
) -> tuple[BlendedTrees, ValidationSet]:
    """Return a random forest, and `validation_set` blended with its out-of-bag scores."""
    family = context.target.family
    sample = BinnedSample(
        validation_set.row_sample, context.encoder, binned_features, validation_set.y
    )
    trees, scores = await fit_random_forest(
        context.aggregator, sample, family, context.public_rng, config=config.random_forest
    )
    weight = await estimate_blend_weight(
        context.aggregator, validation_set, family, scores, config=config.blending
    )
    return BlendedTrees(trees, weight, is_forest=True), validation_set.blend_scores(scores, weight)


async def _sample_balanced_holdout_set(
    context: TrainingContext, validation_set: ValidationSet, config: TreeEnsemblesConfig
) -> ValidationSet | None:
    """Return a random subset of `validation_set`, or None if it or its complement is too small."""
    label_count = validation_set.row_sample.noisy_total_count
    holdout_count = config.holdout_fraction * context.samples.tree_sample.noisy_total_count
    sample_rate = min(holdout_count / label_count, config.max_holdout_sample_rate)
    holdout_set = await sample_holdout_set(context.aggregator, validation_set, sample_rate)
    actual_fraction = holdout_set.row_sample.noisy_total_count / label_count
    min_fraction = config.min_relative_holdout_size * sample_rate
    if min_fraction < actual_fraction < config.max_actual_holdout_fraction:
        return holdout_set
    return None


async def _fit_blended_boosting(
    context: TrainingContext,
    holdout_set: ValidationSet,
    labelled_bins: np.ndarray,
    config: TreeEnsemblesConfig,
) -> tuple[BlendedTrees, ValidationSet]:
    """Fit gradient-boosted trees to the labelled rows in `context.samples.tree_sample`.

    Return the trees with their weight in the model average, and `holdout_set` with their scores
    averaged in at that weight.
    """
    family = context.target.family
    row_sample = context.samples.tree_sample
    binned_features = labelled_bins
    if row_sample.noisy_total_count > context.samples.labelled_sample.noisy_total_count:
        batches = context.encoder.iter_batches(context.table.take_rows(row_sample.indices))
        binned_features = np.hstack([encoded_features.bins for _, encoded_features in batches])
    sample = BinnedSample(
        row_sample, context.encoder, binned_features, context.y[row_sample.indices]
    )
    trees, scores = await fit_gradient_boosting(
        context.aggregator,
        sample,
        family,
        holdout_set,
        context.public_rng,
        config=config.gradient_boosting,
    )
    weight = await estimate_blend_weight(
        context.aggregator, holdout_set, family, scores, config=config.blending
    )
    return BlendedTrees(trees, weight, is_forest=False), holdout_set.blend_scores(scores, weight)
