"""The hyperparameters of `auto` on a column split, including the division of the privacy budget.

Budgets are in mu^2 of Gaussian differential privacy. An effective label count is a label count
times the run's mu^2.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class VerticalBudgetConfig:
    """The division of each peer's budget, and the label counts at which optional stages run."""

    # The fraction of the labelled rows' budget for the secure products. The label owner spends the
    # rest on its residuals. A guest with too few unlabelled rows spends it on its local releases.
    product_fraction: float = 0.75
    # The division of a guest's budget for local releases.
    encoder_fraction: float = 0.4
    hessian_fraction: float = 0.4
    codebook_fraction: float = 0.2
    # The fraction of the label owner's budget for residuals that estimates their scale.
    residual_scale_fraction: float = 0.1
    # Above this effective label count, the residuals are those of a model of the label owner's
    # columns. Otherwise they are those of a constant.
    min_labels_for_base_model: float = 1000
    # The effective label counts above which the first, second and third product rounds run.
    min_labels_by_round: tuple[float, float, float] = (0, 200, 2000)
    # The cap on mu^2 in those three counts, since sampling error remains however small the noise.
    max_label_weight: float = 2.0


@dataclass(frozen=True)
class FeaturePartyConfig:
    """The hyperparameters of a guest's Bayesian linear regression."""

    # The prior fraction of the residuals' variance that a guest's columns explain.
    prior_signal_variance: float = 0.2
    # The clip norm of a row's whitened features under heavy noise, relative to a typical row norm.
    feature_clip_scale: float = 0.7
    # That norm is multiplied by (`snr_scale` * signal-to-noise ratio per weight) ** 0.25, clipped
    # to the range from 1 to `max_clip_multiplier`.
    snr_scale: float = 0.3
    max_clip_multiplier: float = 4.0
    # The number of evidence maximisation steps for the priors after each product.
    evidence_step_count: int = 3


@dataclass(frozen=True)
class CodebookConfig:
    """The hyperparameters of the private k-means that quantises a guest's scores.

    `max_size` and `min_cluster_fraction` limit what a score reveals: see docs/columns.md.
    """

    # The maximum number of centroids.
    max_size: int = 16
    # A cluster is retained only if its noisy count exceeds this fraction of the rows, by
    # `count_z_threshold` noise standard deviations.
    min_cluster_fraction: float = 0.01
    count_z_threshold: float = 2.0
    # The intended cluster size, in noise standard deviations. It sets the number of centroids.
    cluster_size_in_noise_stds: float = 5.0
    # The numbers of Lloyd iterations on synthetic scores, and then on real scores with noise.
    synthetic_step_count: int = 6
    private_step_count: int = 2
    # The fraction of the budget for the final cluster counts.
    count_budget_fraction: float = 0.5
    # The scale of a score's offset from its centroid, which sets its clip norm, is the sum of these
    # multiples of the synthetic scores' mean offset and of their mean norm.
    mean_offset_multiplier: float = 1.5
    mean_norm_multiplier: float = 0.1


@dataclass(frozen=True)
class ResidualConfig:
    """The hyperparameters of the label owner's residuals."""

    # The residuals' clip norm under heavy noise, relative to their root mean square norm.
    clip_scale: float = 0.6
    # Above this effective label count, the clip norm increases as the count's cube root, by a
    # factor of at most `max_clip_multiplier`.
    clip_reference_labels: float = 200
    max_clip_multiplier: float = 8.0
    # When the root mean square norm is estimated, a squared norm per output is capped at this
    # multiple of 1 or of the squared relative clip norm, whichever is larger.
    squared_norm_cap_multiplier: float = 3
    # The prior coefficient of variation of a mean squared norm.
    scale_prior_cv: float = 0.4
    # An estimated mean squared norm is at least its prior mean divided by this.
    max_scale_reduction: float = 100
    # With `disclosure=open`, the base model is fitted to the same labels without noise. To offset
    # its overfitting, its scores are reduced by the fraction `overfit_scale` / sqrt(label count),
    # which is capped at `max_overfit_fraction`.
    overfit_scale: float = 8.0
    max_overfit_fraction: float = 0.6


@dataclass(frozen=True)
class LabelOwnerConfig:
    """The hyperparameters of the label owner's model of its columns and the guests' scores."""

    # Predictions are shrunk towards those of the local model, whose weight is
    # `local_weight_scale` / sqrt(label count), capped at `max_local_weight`.
    local_weight_scale: float = 3.0
    max_local_weight: float = 0.25
    # The lower bound on the mean Fisher information that converts residuals to raw scores.
    min_curvature: float = 0.05
    # The upper bound on the optimism bias of a guest's scores, relative to the scores.
    max_optimism_bias: float = 10.0
    # With `disclosure=open`, the fraction of the signal variance that the guests' total scores are
    # expected to leave. It exceeds the learner's default: their column terms add to the totals.
    open_residual_signal_fraction: float = 0.25


@dataclass(frozen=True)
class VerticalConfig:
    """All hyperparameters of `auto` on a column split. All peers must use the same values."""

    budget: VerticalBudgetConfig = VerticalBudgetConfig()
    feature_party: FeaturePartyConfig = FeaturePartyConfig()
    codebook: CodebookConfig = CodebookConfig()
    residuals: ResidualConfig = ResidualConfig()
    label_owner: LabelOwnerConfig = LabelOwnerConfig()


DEFAULT_VERTICAL_CONFIG = VerticalConfig()
