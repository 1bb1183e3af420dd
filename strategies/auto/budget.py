"""Divides the privacy budget among the stages. Each stage divides its own part among its queries.

Budgets are in mu^2 of Gaussian differential privacy. Labelled and unlabelled rows are disjoint, so
each of the two partitions has the whole budget.

The unsupervised sample is the rows used for statistics that need no label. The GLM is the
generalised linear model.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Self

from ...datasets.schema import Schema
from ...privacy.dp.aggregator import Aggregator
from .preprocessing.row_counts import TrainingSamples
from .stage import Stage

# Wider inputs are screened or sketched, because the GLM's time is cubic in the feature count.
MAX_ENCODED_FEATURES = 400


@dataclass(frozen=True)
class BudgetConfig:
    """The proportions in which the stages that run divide the budget."""

    # Relative weights of the stages that query the unsupervised sample.
    encoder_weight: float = 0.35
    anchors_weight: float = 1.6
    hessian_weight: float = 0.5
    # Relative weights of the stages that query labels.
    target_weight: float = 0.03
    gradients_weight: float = 0.94
    mlp_weight: float = 1.6
    trees_weight: float = 0.9
    validation_weight: float = 0.03
    # If the unsupervised sample contains labelled rows, its stages use part of those rows' budget.
    # The fraction is `unsupervised_reference_snr` over the sample's signal-to-noise ratio (SNR),
    # clipped to these limits.
    min_unsupervised_fraction: float = 0.25
    max_unsupervised_fraction: float = 0.5
    unsupervised_reference_snr: float = 40
    # If an MLP follows the GLM, this multiplies the unsupervised fraction and `gradients_weight`.
    glm_scale_before_mlp: float = 0.3
    # The upper bound on the factor by which a larger tree sample increases `trees_weight`.
    max_trees_weight_scale: float = 2
    # A regression target's scale costs more to estimate than class counts do. So `target_weight` is
    # multiplied by max(1, this / sqrt(effective label count)), where the effective label count is
    # the label count divided by the noise variance of a count that spends the whole budget.
    target_reference_sqrt_labels: float = 40
    # The effective label count below which `target_weight` stops increasing.
    target_min_effective_labels: float = 9
    # The fraction of the gradients' budget that is moved to feature screening, if that runs.
    screening_fraction: float = 0.3


DEFAULT_BUDGET_CONFIG = BudgetConfig()


@dataclass(frozen=True)
class BudgetAllocation:
    """The stages that run, and their budgets.

    Attributes:
        stages: All stages that run.
        mu_squared_by_stage: The budget of each stage that has its own. The additive, pairs and
            triples stages spend those of `Stage.GRADIENTS` and `Stage.HESSIAN`.
        reserved_hessian_mu_squared: The labelled rows' budget that is reserved for Hessian
            queries. It is 0 if the unsupervised sample contains no labelled row.
    """

    stages: frozenset[Stage]
    mu_squared_by_stage: Mapping[Stage, float]
    reserved_hessian_mu_squared: float

    def reallocate_gradient_budget(self, aggregator: Aggregator) -> Self:
        """Return a copy that gives `Stage.GRADIENTS` the labelled rows' remaining unreserved
        budget.

        Call this after the encoder and target stages, whose actual cost `aggregator` has recorded.
        """
        if not aggregator.is_private:
            return self
        later_stages = (Stage.MLP, Stage.OBLIVIOUS_TREES, Stage.VALIDATION)
        later_mu_squared = sum(self.mu_squared_by_stage.get(stage, 0) for stage in later_stages)
        remaining_mu_squared = aggregator.accountant.get_remaining_budget("labelled")
        mu_squared_by_stage = dict(self.mu_squared_by_stage)
        mu_squared_by_stage[Stage.GRADIENTS] = (
            remaining_mu_squared - later_mu_squared - self.reserved_hessian_mu_squared
        )
        return replace(self, mu_squared_by_stage=mu_squared_by_stage)

    def add_screening_stage(self, fraction: float) -> Self:
        """Return a copy with a screening stage that has `fraction` of the gradients' budget."""
        mu_squared_by_stage = dict(self.mu_squared_by_stage)
        mu_squared_by_stage[Stage.SCREENING] = fraction * mu_squared_by_stage[Stage.GRADIENTS]
        mu_squared_by_stage[Stage.GRADIENTS] *= 1 - fraction
        return replace(
            self, stages=self.stages | {Stage.SCREENING}, mu_squared_by_stage=mu_squared_by_stage
        )


def compute_noise_precision(aggregator: Aggregator) -> float:
    """Return 1 / noise variance of a count that spends the whole budget of `aggregator`."""
    return aggregator.get_noise_multiplier(aggregator.accountant.mu**2) ** -2


def has_free_unsupervised_sample(aggregator: Aggregator, samples: TrainingSamples) -> bool:
    """Return whether the label-free statistics use none of the labelled rows' budget.

    That holds if the unsupervised sample of `samples` has only unlabelled rows, or if `aggregator`
    adds no noise.
    """
    return samples.unsupervised_sample.partition == "unlabelled" or not aggregator.is_private


def allocate_budget(
    aggregator: Aggregator,
    samples: TrainingSamples,
    schema: Schema,
    stages: Set[Stage],
    *,
    config: BudgetConfig = DEFAULT_BUDGET_CONFIG,
) -> BudgetAllocation:
    """Divide the remaining budget among `stages`.

    Args:
        aggregator: Provides the remaining budget and the noise level.
        samples: The training samples. Only their partitions and noisy counts are used.
        schema: The columns and the classes.
        stages: The stages that run, from `plan_stages`.
        config: The proportions of the division.
    """
    accountant = aggregator.accountant
    noise_precision = compute_noise_precision(aggregator)
    unsupervised_sample = samples.unsupervised_sample
    unsupervised_mu_squared = accountant.get_remaining_budget(unsupervised_sample.partition)
    supervised_mu_squared = accountant.get_remaining_budget("labelled")
    shares_labelled_budget = not has_free_unsupervised_sample(aggregator, samples)
    if shares_labelled_budget:
        signal_to_noise_ratio = (
            unsupervised_sample.noisy_total_count * (noise_precision / len(schema.columns)) ** 0.5
        )
        fraction = _compute_unsupervised_fraction(signal_to_noise_ratio, stages, config)
        unsupervised_mu_squared *= fraction
        supervised_mu_squared *= 1 - fraction

    unsupervised_weights = {
        Stage.ENCODER: config.encoder_weight,
        Stage.ANCHORS: config.anchors_weight,
        Stage.HESSIAN: config.hessian_weight,
    }
    supervised_weights = _compute_supervised_weights(
        samples, schema, stages, noise_precision, config
    )
    mu_squared_by_stage = {
        **_split_budget(unsupervised_mu_squared, unsupervised_weights, stages),
        **_split_budget(supervised_mu_squared, supervised_weights, stages),
    }
    reserved_mu_squared = mu_squared_by_stage[Stage.HESSIAN] if shares_labelled_budget else 0
    return BudgetAllocation(frozenset(stages), mu_squared_by_stage, reserved_mu_squared)


def _compute_unsupervised_fraction(
    signal_to_noise_ratio: float, stages: Set[Stage], config: BudgetConfig
) -> float:
    """Return the fraction of the labelled rows' budget for the unsupervised stages."""
    fraction = config.unsupervised_reference_snr / signal_to_noise_ratio
    fraction = max(fraction, config.min_unsupervised_fraction)
    fraction = min(fraction, config.max_unsupervised_fraction)
    if Stage.MLP in stages:
        fraction *= config.glm_scale_before_mlp
    return fraction


def _compute_supervised_weights(
    samples: TrainingSamples,
    schema: Schema,
    stages: Set[Stage],
    noise_precision: float,
    config: BudgetConfig,
) -> dict[Stage, float]:
    label_count = samples.labelled_sample.noisy_total_count
    weights = {
        Stage.TARGET: config.target_weight,
        Stage.GRADIENTS: config.gradients_weight,
        Stage.MLP: config.mlp_weight,
        Stage.OBLIVIOUS_TREES: config.trees_weight,
        Stage.VALIDATION: config.validation_weight,
    }
    if Stage.MLP in stages:
        weights[Stage.GRADIENTS] *= config.glm_scale_before_mlp
    # The GLM is fitted to a subsample, so on a large table the trees gain more per unit of budget.
    sample_size_ratio = samples.tree_sample.noisy_total_count / label_count
    sample_size_ratio = min(sample_size_ratio, config.max_trees_weight_scale**3)
    weights[Stage.OBLIVIOUS_TREES] *= sample_size_ratio ** (1 / 3)
    if not schema.classes:
        effective_count = max(label_count * noise_precision, config.target_min_effective_labels)
        weights[Stage.TARGET] *= max(1, config.target_reference_sqrt_labels / effective_count**0.5)
    return weights


def _split_budget(
    mu_squared: float, weights: Mapping[Stage, float], stages: Set[Stage]
) -> dict[Stage, float]:
    """Divide `mu_squared` in proportion to `weights`, among their keys that are in `stages`."""
    active_weights = {stage: weight for stage, weight in weights.items() if stage in stages}
    total_weight = sum(active_weights.values())
    return {stage: mu_squared * weight / total_weight for stage, weight in active_weights.items()}
