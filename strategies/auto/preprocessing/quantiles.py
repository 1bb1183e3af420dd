"""Estimates the quantiles of numeric columns from noisy histograms.

A log-scale histogram locates each column, whatever its unit. Each refinement then counts the rows
in bins that have equal probability under the current estimate, and corrects the quantiles.
"""

from dataclasses import dataclass, field

import numpy as np

from ....communication.aggregation import Arrays
from ....models.encoders import MarginalDistributions
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import Histograms, Query
from ....privacy.dp.sampling import RowSample
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .distribution_config import DEFAULT_DISTRIBUTION_CONFIG, DistributionConfig
from .log_histogram import (
    COUNT_EPSILON,
    QUANTILE_LEVELS,
    LogHistogramSummary,
    interpolate_quantiles,
    release_log_histogram,
)

QUANTILE_COUNT = len(QUANTILE_LEVELS)
# At most an eighth of the quantiles is trimmed from each tail.
MAX_TRIMMED_QUANTILE_COUNT = QUANTILE_COUNT // 8


@dataclass(frozen=True)
class ColumnDistributions:
    """The estimated distributions of numeric columns. Each array has shape `(column_count,)`.

    Attributes:
        marginals: The distributions of the present values.
        missing_fractions: The fraction of the values that are missing.
        uninformative_mask: Whether no bin of values is significant, although most are present.
        trimmed_quantile_counts: The number of quantiles in each tail that may be due to noise.
    """

    marginals: MarginalDistributions
    missing_fractions: np.ndarray
    uninformative_mask: np.ndarray
    trimmed_quantile_counts: np.ndarray

    def compute_trimmed_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's mean and standard deviation, with its tails winsorised."""
        quantiles = self.marginals.quantiles
        midpoints = (quantiles[:, 1:] + quantiles[:, :-1]) / 2
        column_indices = np.arange(len(quantiles))
        lower_bounds = midpoints[column_indices, self.trimmed_quantile_counts, None]
        upper_bounds = midpoints[column_indices, -1 - self.trimmed_quantile_counts, None]
        values = np.clip(midpoints, lower_bounds, upper_bounds)

        zero_fractions = self.marginals.zero_fractions
        means = (1 - zero_fractions) * values.mean(1)
        nonzero_mean_squares = np.mean((values - means[:, None]) ** 2, 1)
        variances = (1 - zero_fractions) * nonzero_mean_squares + zero_fractions * means**2
        return means, np.sqrt(variances)


@dataclass(frozen=True)
class _Refinement(LeaderMessage):
    """Corrected `quantiles`, and the width of each column's crowded bin, or 0 if it has none.

    A bin is crowded if it holds over `crowded_bin_fraction` of the column's non-zero values.
    """

    quantiles: np.ndarray = field(metadata=describe_array("column", "quantile"))
    crowded_bin_widths: np.ndarray = field(metadata=describe_array("column"))


async def estimate_distributions(
    aggregator: Aggregator,
    row_sample: RowSample,
    numeric_values: np.ndarray,
    mu_squared_budget: float,
    description: str,
    *,
    config: DistributionConfig = DEFAULT_DISTRIBUTION_CONFIG,
) -> ColumnDistributions:
    """Return the estimated distribution of each column over all peers' rows.

    Args:
        aggregator: Sums statistics over the peers.
        row_sample: The local rows.
        numeric_values: Their values, of shape `(row_count, column_count)`, with NaN if missing.
        mu_squared_budget: The privacy budget, of which some may remain unspent.
        description: The name of the columns in the privacy report, after "histograms of".
        config: The hyperparameters.
    """
    column_count = numeric_values.shape[1]
    if column_count == 0:
        marginals = MarginalDistributions(np.zeros((0, QUANTILE_COUNT)), np.zeros(0))
        return ColumnDistributions(marginals, np.zeros(0), np.zeros(0, bool), np.zeros(0, int))

    description = f"histograms of {description}"
    first_mu_squared = config.log_histogram_budget_fraction * mu_squared_budget
    summary = await release_log_histogram(
        aggregator, row_sample, numeric_values, first_mu_squared, description, config
    )
    refiner = _QuantileRefiner(aggregator, row_sample, numeric_values, description, config)
    quantiles = await refiner.refine_quantiles(summary, mu_squared_budget)
    quantiles[summary.integer_mask] = np.rint(quantiles[summary.integer_mask])

    row_count = row_sample.noisy_total_count
    nonzero_counts = row_count * (1 - summary.zero_fractions) * (1 - summary.missing_fractions)
    noise_multiplier = aggregator.get_noise_multiplier(mu_squared_budget)
    trimmed_row_count = config.trimmed_tail_z_threshold * noise_multiplier * column_count**0.5
    trimmed_fractions = trimmed_row_count / np.maximum(nonzero_counts, 1)
    trimmed_counts = np.clip(trimmed_fractions * QUANTILE_COUNT, 1, MAX_TRIMMED_QUANTILE_COUNT)
    return ColumnDistributions(
        MarginalDistributions(quantiles, summary.zero_fractions),
        summary.missing_fractions,
        summary.uninformative_mask,
        trimmed_counts.astype(int),
    )


@dataclass(frozen=True)
class _QuantileRefiner:
    """Releases rank histograms of the private `values`, of shape `(row_count, column_count)`."""

    aggregator: Aggregator
    row_sample: RowSample
    values: np.ndarray
    description: str
    config: DistributionConfig

    async def refine_quantiles(
        self, summary: LogHistogramSummary, mu_squared_budget: float
    ) -> np.ndarray:
        """Return the quantiles of `summary`, corrected by up to `max_refinement_count` histograms.

        A column is refined again while one bin holds over `crowded_bin_fraction` of its non-zero
        values and can still be subdivided. `mu_squared_budget` includes the fraction that was spent
        on `summary`. The result has shape `(column_count, QUANTILE_COUNT)`.
        """
        config = self.config
        quantiles = np.array(summary.quantiles)
        # An integer column needs no bin narrower than 1.
        min_bin_widths = np.where(summary.integer_mask, 1, 0)
        columns = np.flatnonzero(summary.zero_fractions < 1)
        remaining_fraction = 1 - config.log_histogram_budget_fraction
        for step in range(config.max_refinement_count):
            if len(columns) == 0:
                break
            column_fraction = len(columns) / len(quantiles)
            step_fraction = min(config.refinement_budget_fraction, 2 * column_fraction)
            budget_fraction = remaining_fraction * step_fraction
            refinement = await self._release_rank_histograms(
                columns, quantiles[columns], budget_fraction * mu_squared_budget
            )
            quantiles[columns] = refinement.quantiles
            remaining_fraction -= budget_fraction
            # Exact sums cost no budget, so without noise every column is refined at least twice.
            if step > 0 or self.aggregator.is_private:
                columns = columns[refinement.crowded_bin_widths > min_bin_widths[columns]]
        return quantiles

    async def _release_rank_histograms(
        self, columns: np.ndarray, quantiles: np.ndarray, mu_squared: float
    ) -> _Refinement:
        """Correct the `quantiles` of `columns` from histograms of the values' ranks among them."""
        config = self.config
        column_count = len(columns)
        noise_std = self.aggregator.get_noise_multiplier(mu_squared) * column_count**0.5
        signal_to_noise_ratio = self.row_sample.noisy_total_count / noise_std
        supported_count = signal_to_noise_ratio / config.refinement_bin_z_threshold
        bin_count = int(
            np.clip(supported_count, config.min_refinement_bin_count, QUANTILE_COUNT - 1)
        )

        values = self.values[:, columns]
        ranks = MarginalDistributions(quantiles, np.zeros(column_count)).compute_ranks(values)
        # Zeros and missing values go to one further bin, which post-processing ignores.
        is_excluded = np.isnan(ranks) | (values == 0)
        bins = np.where(is_excluded, bin_count, np.minimum(ranks * bin_count, bin_count - 1))
        statistic = Histograms(bins.astype(np.int16), bin_count + 1)
        query = Query(self.description, self.row_sample, mu_squared, statistic)

        postprocess = _RankHistogramPostprocessor(quantiles, config).correct_quantiles
        message_format = _Refinement.make_format(column=column_count, quantile=QUANTILE_COUNT)
        release = await release_to_leader(
            self.aggregator, "refinement", {"counts": query}, postprocess, message_format
        )
        return release.message


@dataclass(frozen=True)
class _RankHistogramPostprocessor:
    """Corrects `quantiles`, of shape `(column_count, QUANTILE_COUNT)`. It holds no private rows."""

    quantiles: np.ndarray
    config: DistributionConfig

    def correct_quantiles(self, totals: Arrays, noise_stds: NoiseStds) -> _Refinement:
        """Return the quantiles that fit the rank histograms in `totals`, given `noise_stds`."""
        counts, crowded_mask = self._denoise_counts(totals["counts"][:, :-1], noise_stds["counts"])
        rank_edges = np.linspace(0, 1, counts.shape[1] + 1)
        corrected_quantiles = []
        fullest_bin_widths = []
        for column_counts, column_quantiles in zip(counts, self.quantiles, strict=True):
            rank_quantiles = interpolate_quantiles(column_counts, rank_edges)
            corrected_quantiles.append(np.interp(rank_quantiles, QUANTILE_LEVELS, column_quantiles))
            bin_widths = np.diff(np.interp(rank_edges, QUANTILE_LEVELS, column_quantiles))
            fullest_bin_widths.append(bin_widths[column_counts.argmax()])
        crowded_bin_widths = np.array(fullest_bin_widths) * crowded_mask
        return _Refinement(np.array(corrected_quantiles), crowded_bin_widths)

    def _denoise_counts(
        self, counts: np.ndarray, noise_std: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return denoised `counts`, `(column_count, bin_count)`, and a mask of crowded columns.

        A column is crowded if one bin is significant at `noise_std` and holds over
        `crowded_bin_fraction` of the total. Its insignificant counts are set to 0. Any other
        column's counts are shrunk towards their mean.
        """
        config = self.config
        crowded_counts = np.maximum(
            config.crowded_bin_fraction * counts.sum(1), config.occupied_bin_z_threshold * noise_std
        )
        crowded_mask = counts.max(1) > crowded_counts
        threshold = config.expected_bin_z_threshold * noise_std + COUNT_EPSILON
        thresholded_counts = counts * (counts > threshold)

        mean_counts = np.maximum(counts.mean(1, keepdims=True), noise_std / counts.shape[1])
        count_variances = counts.var(1, keepdims=True) + noise_std**2 / 4
        shrinkage_weights = np.maximum(1 - noise_std**2 / count_variances, 0)
        shrunk_counts = np.maximum(mean_counts + shrinkage_weights * (counts - mean_counts), 0)
        return np.where(crowded_mask[:, None], thresholded_counts, shrunk_counts), crowded_mask
