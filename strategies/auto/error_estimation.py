"""Estimates the final model's loss and, in regression, its bias and error quantiles."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from ...communication.aggregation import Arrays
from ...models.ensemble import ERROR_QUANTILE_LEVELS
from ...models.families import Family, Gaussian
from ...models.numerics import shrink_to_prior
from ...privacy.dp.aggregator import Aggregator, NoiseStds
from ...privacy.dp.queries import ClippedSum, Histograms, OuterProductSum, Query
from .leader_messages import LeaderMessage, describe_array, release_to_leader
from .validation import ERROR_QUERY_DESCRIPTION, ValidationSet

# The bin edges of the residuals' histogram, in residual standard deviations.
RESIDUAL_BIN_EDGES = np.sinh(np.linspace(-4, 4, 49)) / 2
# Bounds that prevent overflow: in the target's units, and in residual standard deviations.
MAX_RAW_RESIDUAL = 1e150
MAX_STANDARDISED_RESIDUAL = 1e6
# The lower bound on a noisy count.
MIN_COUNT = 1e-9
# Added per bin to the cumulative distribution function (CDF), to make it strictly increasing.
CDF_INCREMENT = 1e-9


@dataclass(frozen=True)
class ErrorEstimationConfig:
    """The hyperparameters for regression. Residuals are in standard deviations."""

    # The budget fractions of the residuals' histogram, sum and sum of squares.
    histogram_budget_fraction: float = 0.6
    sum_budget_fraction: float = 0.2
    squares_budget_fraction: float = 0.2
    # A residual's clip norm is this multiple of the signal-to-noise ratio, within the limits.
    clip_scale: float = 0.02
    clip_limits: tuple[float, float] = (4, 300)
    # A further upper bound on the clip norm for the sum.
    max_sum_clip_norm: float = 30
    # The prior standard deviations of the residuals' mean around 0, of their mean square around 1,
    # and of their CDF around the normal one.
    bias_prior_std: float = 0.25
    mean_square_prior_std: float = 0.5
    cdf_prior_std: float = 0.04
    # The sampling variance assumed for a value of the CDF, times the row count.
    cdf_sampling_variance: float = 0.05
    # The lower bound on the estimated variance of the residuals.
    min_variance: float = 0.01
    # With few rows, even leave-one-out errors are too small, because the priors were fitted to all
    # rows. Quantiles are multiplied by 1 + this / row count, and at most by 2.
    interval_inflation_rows: float = 10


DEFAULT_ERROR_ESTIMATION_CONFIG = ErrorEstimationConfig()


@dataclass(frozen=True)
class ErrorEstimate(LeaderMessage):
    """A model's estimated errors.

    Attributes:
        bias_correction: The constant to add to the scores. It is 0 in classification.
        loss: The error rate or the RMSE, after `bias_correction` is applied.
        quantiles: The errors at `ERROR_QUANTILE_LEVELS`, in units of the family's error scale. It
            is empty in classification.
    """

    bias_correction: float
    loss: float
    quantiles: np.ndarray = field(metadata=describe_array("levels"))


async def estimate_errors(
    aggregator: Aggregator,
    validation_set: ValidationSet,
    family: Family,
    dispersion: float,
    mu_squared: float,
    *,
    config: ErrorEstimationConfig = DEFAULT_ERROR_ESTIMATION_CONFIG,
) -> ErrorEstimate:
    """Return the errors of the scores in `validation_set`, over all peers.

    Args:
        aggregator: Sums the errors over the peers.
        validation_set: This peer's labels and out-of-sample scores.
        family: The link function.
        dispersion: The prior estimate of the residual variance.
        mu_squared: The budget.
        config: The hyperparameters.
    """
    if not isinstance(family, Gaussian):
        error_rate = await _estimate_error_rate(aggregator, validation_set, family, mu_squared)
        return ErrorEstimate(0, error_rate, np.zeros(0))

    residual_std = math.sqrt(dispersion)
    queries = _build_residual_queries(
        aggregator, validation_set, family, residual_std, mu_squared, config
    )
    postprocessor = _ResidualPostprocessor(
        row_count=validation_set.row_sample.noisy_total_count,
        is_private=aggregator.is_private,
        target_scale=family.scale,
        residual_std=residual_std,
        config=config,
    )
    message_format = ErrorEstimate.make_format(levels=len(ERROR_QUANTILE_LEVELS))
    release = await release_to_leader(
        aggregator, "errors", queries, postprocessor.estimate_errors, message_format
    )
    return release.message


async def _estimate_error_rate(
    aggregator: Aggregator, validation_set: ValidationSet, family: Family, mu_squared: float
) -> float:
    predicted_classes = family.apply_inverse_link(validation_set.scores).argmax(1)
    is_misclassified = predicted_classes != validation_set.y
    histogram = Histograms(is_misclassified[:, None].astype(int), 2)
    query = Query(ERROR_QUERY_DESCRIPTION, validation_set.row_sample, mu_squared, histogram)
    totals = await aggregator.release_sums("errors", {"counts": query})
    correct_count, error_count = np.maximum(totals["counts"][0], MIN_COUNT)
    return float(error_count / (correct_count + error_count))


def _build_residual_queries(
    aggregator: Aggregator,
    validation_set: ValidationSet,
    family: Gaussian,
    residual_std: float,
    mu_squared: float,
    config: ErrorEstimationConfig,
) -> dict[str, Query]:
    """Return queries for the histogram, sum and sum of squares of the standardised residuals."""
    row_sample = validation_set.row_sample
    scores = validation_set.scores
    with np.errstate(over="ignore"):
        residuals = validation_set.y[:, None] - family.apply_inverse_link(scores)
    residuals = np.clip(residuals, -MAX_RAW_RESIDUAL, MAX_RAW_RESIDUAL)
    pearson_residuals = residuals / family.compute_error_scales(scores) / residual_std
    bin_indices = np.searchsorted(RESIDUAL_BIN_EDGES[1:-1], pearson_residuals)
    residuals = residuals / family.scale / residual_std
    residuals = np.clip(residuals, -MAX_STANDARDISED_RESIDUAL, MAX_STANDARDISED_RESIDUAL)

    noise_multiplier = aggregator.get_noise_multiplier(mu_squared)
    clip_norm = config.clip_scale * row_sample.noisy_total_count / noise_multiplier
    clip_norm = float(np.clip(clip_norm, *config.clip_limits))

    def make_query(statistic: ClippedSum, budget_fraction: float) -> Query:
        return Query(ERROR_QUERY_DESCRIPTION, row_sample, budget_fraction * mu_squared, statistic)

    histogram = Histograms(bin_indices, len(RESIDUAL_BIN_EDGES) - 1)
    residual_sum = OuterProductSum(None, residuals, min(clip_norm, config.max_sum_clip_norm))
    square_sum = OuterProductSum(None, residuals**2, clip_norm**2 / 2)
    return {
        "counts": make_query(histogram, config.histogram_budget_fraction),
        "sum": make_query(residual_sum, config.sum_budget_fraction),
        "squares": make_query(square_sum, config.squares_budget_fraction),
    }


@dataclass(frozen=True)
class _ResidualPostprocessor:
    """Estimates prediction errors from the totals of `_build_residual_queries`. Holds no rows."""

    row_count: float
    is_private: bool
    target_scale: float
    residual_std: float
    config: ErrorEstimationConfig

    def estimate_errors(self, totals: Arrays, noise_stds: NoiseStds) -> ErrorEstimate:
        """Estimate the model's bias, loss and error quantiles from the residual sums `totals`.

        The estimates shrink towards their priors as `noise_stds` increase.
        """
        config = self.config
        row_count = self.row_count
        mean_square = shrink_to_prior(
            totals["squares"][0] / row_count,
            (noise_stds["squares"] / row_count) ** 2,
            prior_mean=1,
            prior_variance=config.mean_square_prior_std**2,
        )
        # Clipped gradients fit the median of skewed errors. This correction restores the mean.
        mean_variance = (noise_stds["sum"] / row_count) ** 2 + 1 / row_count
        bias = shrink_to_prior(
            totals["sum"][0] / row_count,
            mean_variance,
            prior_mean=0,
            prior_variance=config.bias_prior_std**2,
        )
        variance = max(mean_square - bias**2, config.min_variance)

        cdf = self._estimate_cdf(totals["counts"][0], noise_stds["counts"])
        quantiles = np.interp(ERROR_QUANTILE_LEVELS, cdf, RESIDUAL_BIN_EDGES) - bias
        inflation_rows = config.interval_inflation_rows
        inflation = 1 + inflation_rows / max(row_count, inflation_rows)
        return ErrorEstimate(
            bias_correction=float(self.residual_std * bias),
            loss=float(self.target_scale * self.residual_std * variance**0.5),
            quantiles=self.residual_std * inflation * quantiles,
        )

    def _estimate_cdf(self, bin_counts: np.ndarray, noise_std: float) -> np.ndarray:
        """Return a strictly increasing CDF at `RESIDUAL_BIN_EDGES`, shrunk towards the normal."""
        cumulative_counts = np.append(0, bin_counts.cumsum())
        total_count = self.row_count if self.is_private else max(cumulative_counts[-1], 1)
        # The difference from the known total is noise, which is removed evenly from all bins.
        drift = np.linspace(0, cumulative_counts[-1] - total_count, len(cumulative_counts))
        cdf = (cumulative_counts - drift) / total_count

        normal_cdf = np.array([NormalDist().cdf(edge) for edge in RESIDUAL_BIN_EDGES])
        noise_variance = len(bin_counts) / 4 * (noise_std / self.row_count) ** 2
        variance = noise_variance + self.config.cdf_sampling_variance / self.row_count
        cdf = shrink_to_prior(
            cdf, variance, prior_mean=normal_cdf, prior_variance=self.config.cdf_prior_std**2
        )
        return np.sort(np.clip(cdf, 0, 1)) + CDF_INCREMENT * np.arange(len(cdf))
