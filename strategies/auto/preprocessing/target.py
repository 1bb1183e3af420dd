"""Estimates the target's class priors or scale, and selects its family (loss and link function)."""

from dataclasses import dataclass

import numpy as np

from ....models.families import Family, Gaussian, Multinomial, Tweedie
from ....models.numerics import compute_row_norms, shrink_to_prior
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import Histograms, Query
from ....privacy.dp.sampling import RowSample
from .distribution_config import DEFAULT_DISTRIBUTION_CONFIG, DistributionConfig
from .quantiles import ColumnDistributions, estimate_distributions

# The absolute value of a standard normal variable exceeds this with a probability of about 0.1.
NORMAL_RESIDUAL_SCALE = 1.6
# Indices in `QUANTILE_LEVELS` of about the 2nd, the 9th and 91st, and the 94th percentiles.
PERCENTILE_2_INDEX = 1
DECILE_INDICES = [6, -7]
PERCENTILE_94_INDEX = -5
VARIANCE_EPSILON = 1e-9


@dataclass(frozen=True)
class TargetConfig:
    """The hyperparameters of `estimate_target_summary`.

    The signal-to-noise ratio (SNR) is the number of non-zero labels over the noise multiplier.
    """

    distributions: DistributionConfig = DEFAULT_DISTRIBUTION_CONFIG

    # Added to each class's noisy count.
    class_pseudocount: float = 0.5
    # Below this SNR, the distribution is estimated again with this fraction of the budget left.
    retry_snr_threshold: float = 10
    retry_budget_fraction: float = 0.2
    # A non-negative target gets a log link if its coefficient of variation exceeds this.
    log_link_min_cv: float = 0.5
    # Under that link, predictions saturate at this multiple of the largest typical value.
    ceiling_factor: float = 1.5
    # Below this SNR, the largest typical value may be overestimated fourfold, and clipped gradients
    # barely correct an overshoot. It is then limited to this multiple of the 94th percentile.
    reliable_maximum_snr: float = 400
    max_percentile_multiple: float = 1.5

    # The prior variance of a good model's logits, and its prior R^2 in regression.
    prior_logit_variance: float = 3.0
    prior_r_squared: float = 0.4
    # The logits' variance is proportional to these powers of the class balance (1 for equal
    # classes) and of the number of outputs.
    class_balance_exponent: float = 0.5
    output_count_exponent: float = 0.7


DEFAULT_TARGET_CONFIG = TargetConfig()


@dataclass(frozen=True)
class TargetSummary:
    """The target's family and scale.

    Attributes:
        family: The loss and the link function. A score of 0 is the constant model's prediction.
        residual_scale: The norm of a large residual of the constant model, in the family's units.
        signal_variance: The prior variance of a good model's scores.
        is_scale_unknown: Whether the estimated standard deviation of a numeric target is 0.
    """

    family: Family
    residual_scale: float
    signal_variance: float
    is_scale_unknown: bool = False

    @staticmethod
    def from_family(
        family: Family,
        residual_scale: float = NORMAL_RESIDUAL_SCALE,
        is_scale_unknown: bool = False,
        *,
        config: TargetConfig = DEFAULT_TARGET_CONFIG,
    ) -> TargetSummary:
        """Return the summary for `family`, with the prior signal variance that `config` implies.

        `residual_scale`, which is raised to at least its default, and `is_scale_unknown` apply
        only to regression.
        """
        if isinstance(family, Multinomial):
            return _summarise_class_target(family, config)
        signal_variance = config.prior_r_squared
        if isinstance(family, Tweedie):
            log_link_variance = config.prior_logit_variance / 2 * (family.mean / family.scale) ** 2
            signal_variance = min(signal_variance, log_link_variance)
        residual_scale = max(residual_scale, NORMAL_RESIDUAL_SCALE)
        return TargetSummary(family, residual_scale, signal_variance, is_scale_unknown)


async def estimate_target_summary(
    aggregator: Aggregator,
    labelled_sample: RowSample,
    y: np.ndarray,
    class_count: int,
    mu_squared: float,
    *,
    config: TargetConfig = DEFAULT_TARGET_CONFIG,
) -> TargetSummary:
    """Return the target's family and scale, estimated from all peers' labels.

    Args:
        aggregator: Sums statistics over the peers.
        labelled_sample: The local labelled rows.
        y: Their values or class indices, of shape `(row_count,)`.
        class_count: The number of classes, or 0 for regression.
        mu_squared: The privacy budget. A regression target with few non-zero values may also spend
            `config.retry_budget_fraction` of the labelled rows' remaining budget.
        config: The hyperparameters.
    """
    if class_count:
        statistic = Histograms(y[:, None].astype(int), class_count)
        query = Query("class sizes", labelled_sample, mu_squared, statistic)
        totals = await aggregator.release_sums("classes", {"sizes": query})
        priors = _estimate_class_priors(totals["sizes"][0], aggregator.get_noise_std(query), config)
        return TargetSummary.from_family(Multinomial(priors), config=config)

    async def estimate_distribution(budget: float) -> ColumnDistributions:
        return await estimate_distributions(
            aggregator,
            labelled_sample,
            y[:, None],
            budget,
            "the target",
            config=config.distributions,
        )

    distribution = await estimate_distribution(mu_squared)
    nonzero_fraction = 1 - distribution.marginals.zero_fractions[0]
    nonzero_count = nonzero_fraction * labelled_sample.noisy_total_count
    signal_to_noise_ratio = nonzero_count / aggregator.get_noise_multiplier(mu_squared)
    remaining_budget = aggregator.accountant.get_remaining_budget("labelled")
    retry_mu_squared = config.retry_budget_fraction * remaining_budget
    if signal_to_noise_ratio < config.retry_snr_threshold and retry_mu_squared > mu_squared:
        distribution = await estimate_distribution(retry_mu_squared)
    return _summarise_numeric_target(distribution, signal_to_noise_ratio, config)


def _estimate_class_priors(
    noisy_counts: np.ndarray, noise_std: float, config: TargetConfig
) -> np.ndarray:
    """Return positive class probabilities from `noisy_counts`, of shape `(class_count,)`."""
    # Shrink the counts towards their mean, the more so as the noise explains their variance.
    counts = shrink_to_prior(
        noisy_counts,
        noise_std**2,
        prior_mean=noisy_counts.mean(),
        prior_variance=noisy_counts.var() + VARIANCE_EPSILON,
    )
    # A smooth approximation of max(counts, 0).
    counts = (counts + np.hypot(counts, noise_std)) / 2 + config.class_pseudocount
    return counts / counts.sum()


def _summarise_class_target(family: Multinomial, config: TargetConfig) -> TargetSummary:
    residuals_by_class = family.contrasts - family.class_priors @ family.contrasts
    residual_scale = float(compute_row_norms(residuals_by_class).max())
    max_impurity = 1 - 1 / len(family.class_priors)
    balance = family.gini_impurity / max_impurity
    logit_variance = (
        config.prior_logit_variance
        * balance**config.class_balance_exponent
        * family.output_count**config.output_count_exponent
    )
    signal_variance = logit_variance / 2 * family.gini_impurity / family.output_count
    return TargetSummary(family, residual_scale, signal_variance)


def _summarise_numeric_target(
    distribution: ColumnDistributions, signal_to_noise_ratio: float, config: TargetConfig
) -> TargetSummary:
    """Select a Tweedie family if `distribution` is non-negative and skewed, or else a Gaussian."""
    means, stds = distribution.compute_trimmed_moments()
    mean = float(means[0])
    std = float(stds[0])
    if std == 0:
        family = Gaussian(mean, abs(mean) or 1)
        return TargetSummary.from_family(family, is_scale_unknown=True, config=config)

    quantiles = distribution.marginals.quantiles[0]
    is_non_negative = quantiles[PERCENTILE_2_INDEX] >= 0 and mean > 0
    if is_non_negative and std > config.log_link_min_cv * mean:
        # If most targets are 0, a row's expected target is unlikely to exceed the median non-zero
        # target. So the quantile level falls from 1 (no zeros) to 0.5 (only zeros).
        zero_fraction = distribution.marginals.zero_fractions[0]
        typical_maximum = float(np.quantile(quantiles, 1 - zero_fraction**2 / 2))
        if signal_to_noise_ratio < config.reliable_maximum_snr:
            limit = config.max_percentile_multiple * float(quantiles[PERCENTILE_94_INDEX])
            typical_maximum = min(typical_maximum, limit)
        family = Tweedie(mean, std, config.ceiling_factor * typical_maximum)
    else:
        family = Gaussian(mean, std)
    residual_scale = float(np.abs(quantiles[DECILE_INDICES] - mean).max() / family.scale)
    return TargetSummary.from_family(family, residual_scale, config=config)
