"""A first estimate of each numeric column's distribution, from a noisy log-scale histogram.

The bins are fixed and span 48 orders of magnitude, so the estimate needs no bounds from the user
and no minimum or maximum from the data.
"""

from dataclasses import dataclass, field

import numpy as np

from ....communication.aggregation import Arrays
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import Histograms, Query
from ....privacy.dp.sampling import RowSample
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .distribution_config import DistributionConfig

# The cumulative probabilities at which a distribution's quantiles are estimated.
QUANTILE_LEVELS = np.linspace(0, 1, 65)

# The positive edges are powers of 4 from about 1e-24 to 1e24, lowered by 1% so that no integer is
# on an edge.
MAX_EXPONENT = 40
POSITIVE_EDGES = 0.99 * 4.0 ** np.arange(-MAX_EXPONENT, MAX_EXPONENT + 1)
BIN_EDGES = np.concatenate([-POSITIVE_EDGES[::-1], POSITIVE_EDGES])
# The indices of the bins that contain 0 and 1, and of the bin for a typical magnitude (16 to 63).
ZERO_BIN = len(POSITIVE_EDGES) - 1
ONE_BIN = len(POSITIVE_EDGES) + MAX_EXPONENT
TYPICAL_MAGNITUDE_BIN = ONE_BIN + 2
# The bins that contain the integers from 1 to 15, in which values are expected.
SMALL_INTEGER_BINS = slice(ONE_BIN, ONE_BIN + 2)
# One further bin counts missing values.
MISSING_BIN = len(BIN_EDGES) - 1
LOG_BIN_COUNT = MISSING_BIN + 1

# A count up to this is treated as 0, even without noise.
COUNT_EPSILON = 0.01
# The smallest count that represents a row.
MIN_ROW_COUNT = 0.5
# In interpolation, a bin is empty below this fraction of the largest count.
MIN_RELATIVE_COUNT = 1e-9
DIVISION_EPSILON = 1e-300


@dataclass(frozen=True)
class LogHistogramSummary(LeaderMessage):
    """The estimate of each column's distribution from its log-scale histogram.

    Attributes:
        quantiles: The quantiles of the non-zero values at `QUANTILE_LEVELS`.
        zero_fractions: The fraction of the present values that are 0.
        missing_fractions: The fraction of the values that are missing.
        integer_mask: Whether all values in bins with a significant count are integers.
        uninformative_mask: Whether no bin of values is significant, although most are present.
    """

    quantiles: np.ndarray = field(metadata=describe_array("column", "quantile"))
    zero_fractions: np.ndarray = field(metadata=describe_array("column"))
    missing_fractions: np.ndarray = field(metadata=describe_array("column"))
    integer_mask: np.ndarray = field(metadata=describe_array("column", dtype=bool))
    uninformative_mask: np.ndarray = field(metadata=describe_array("column", dtype=bool))


async def release_log_histogram(
    aggregator: Aggregator,
    row_sample: RowSample,
    values: np.ndarray,
    mu_squared: float,
    description: str,
    config: DistributionConfig,
) -> LogHistogramSummary:
    """Release a log-scale histogram of each column, and return the estimated distributions.

    Args:
        aggregator: Sums statistics over the peers.
        row_sample: The local rows.
        values: Their values, of shape `(row_count, column_count)`, with NaN if missing.
        mu_squared: The privacy budget.
        description: The query's description in the privacy report.
        config: The hyperparameters.
    """
    statistic = Histograms(_assign_log_bins(values), 2 * LOG_BIN_COUNT)
    query = Query(description, row_sample, mu_squared, statistic)
    postprocessor = _LogHistogramPostprocessor(row_sample.noisy_total_count, config)
    message_format = LogHistogramSummary.make_format(
        column=values.shape[1], quantile=len(QUANTILE_LEVELS)
    )
    release = await release_to_leader(
        aggregator,
        "log histogram",
        {"counts": query},
        postprocessor.summarise_histograms,
        message_format,
    )
    return release.message


def interpolate_quantiles(counts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the quantiles at `QUANTILE_LEVELS` of a histogram that is uniform within each bin.

    `counts` has shape `(bin_count,)`, and `edges` has shape `(bin_count + 1,)`.
    """
    occupied_bins = np.flatnonzero(counts > MIN_RELATIVE_COUNT * counts.max())
    cdf = np.append(0, np.cumsum(counts[occupied_bins])) / counts.sum()
    indices = np.clip(np.searchsorted(cdf, QUANTILE_LEVELS) - 1, 0, len(occupied_bins) - 1)
    fractions = (QUANTILE_LEVELS - cdf[indices]) / (np.diff(cdf)[indices] + DIVISION_EPSILON)
    bins = occupied_bins[indices]
    return edges[bins] + fractions * np.diff(edges)[bins]


def _assign_log_bins(values: np.ndarray) -> np.ndarray:
    """Return the bin index of each of `values`, from 0 to `2 * LOG_BIN_COUNT - 1`.

    Non-zero integers use the second half of the bins, so that integer columns can be recognised.
    """
    with np.errstate(divide="ignore", over="ignore"):
        magnitudes = np.floor(np.log2(np.abs(values) / POSITIVE_EDGES[0]) / 2) + 1
    magnitudes = np.clip(magnitudes, 0, len(POSITIVE_EDGES) - 1)
    bins = ZERO_BIN + np.copysign(magnitudes, values)
    bins = np.where(np.isnan(bins), MISSING_BIN, bins).astype(np.int16)
    is_nonzero_integer = (values == np.rint(values)) & (values != 0)
    bins += np.int16(LOG_BIN_COUNT) * is_nonzero_integer
    return bins


@dataclass(frozen=True)
class _LogHistogramPostprocessor:
    """Denoises the released histograms of `row_count` rows. It holds no private rows."""

    row_count: float
    config: DistributionConfig

    def summarise_histograms(self, totals: Arrays, noise_stds: NoiseStds) -> LogHistogramSummary:
        """Estimate each column's distribution from the counts in `totals`, given `noise_stds`."""
        noise_std = noise_stds["counts"]
        non_integer_counts, integer_counts = np.split(np.array(totals["counts"]), 2, axis=1)
        missing_counts = self._threshold_expected_bin(non_integer_counts[:, MISSING_BIN], noise_std)
        zero_counts = self._threshold_expected_bin(non_integer_counts[:, ZERO_BIN], noise_std)
        non_integer_counts[:, [MISSING_BIN, ZERO_BIN]] = 0

        counts, integer_mask = self._merge_histograms(integer_counts, non_integer_counts, noise_std)
        expected_totals = self.row_count - missing_counts - zero_counts
        occupied_mask = self._find_occupied_bins(counts, noise_std, expected_totals)
        counts = np.maximum(counts, 0) * occupied_mask

        nonzero_counts = counts.sum(1)
        is_undetected = (nonzero_counts == 0) & (zero_counts == 0)
        # If a column appears to be all zeros, any other value is most likely a rare 1.
        counts[nonzero_counts == 0, ONE_BIN] = 1
        nonzero_counts = np.maximum(nonzero_counts, max(noise_std, MIN_ROW_COUNT))
        return LogHistogramSummary(
            quantiles=np.array([interpolate_quantiles(row, BIN_EDGES) for row in counts]),
            zero_fractions=np.where(is_undetected, 1, zero_counts / (zero_counts + nonzero_counts)),
            missing_fractions=missing_counts / (missing_counts + zero_counts + nonzero_counts),
            integer_mask=integer_mask | (counts.sum(1) <= 1),
            uninformative_mask=is_undetected & (missing_counts < self.row_count / 2),
        )

    def _threshold_expected_bin(self, counts: np.ndarray, noise_std: float) -> np.ndarray:
        """Return each column's `counts` of zeros or of missing values, with 0 where insignificant.

        Such values are common, so the threshold is a lower multiple of `noise_std` than usual.
        """
        threshold = max(self.config.expected_bin_z_threshold * noise_std, COUNT_EPSILON)
        return counts * (counts > threshold)

    def _merge_histograms(
        self, integer_counts: np.ndarray, non_integer_counts: np.ndarray, noise_std: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's counts without `MISSING_BIN`, and a mask of the integer columns.

        Most of a column's values are in either `integer_counts` or `non_integer_counts`. The
        histogram with the lower peak contributes only its bins that are significant at `noise_std`.
        """
        is_mostly_integer = integer_counts.max(1) > non_integer_counts.max(1)
        major_counts = np.where(is_mostly_integer[:, None], integer_counts, non_integer_counts)
        minor_counts = np.where(is_mostly_integer[:, None], non_integer_counts, integer_counts)
        threshold = self.config.occupied_bin_z_threshold * noise_std + COUNT_EPSILON
        minor_counts = minor_counts * (minor_counts > threshold)
        counts = major_counts + minor_counts
        return counts[:, :MISSING_BIN], is_mostly_integer & ~minor_counts.any(1)

    def _find_occupied_bins(
        self, counts: np.ndarray, noise_std: float, expected_totals: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the bins that hold more than noise, `(column_count, bin_count)`.

        `expected_totals` is each column's number of values that are neither zero nor missing.
        """
        config = self.config
        bin_count = counts.shape[1]
        thresholds = np.full(bin_count, config.occupied_bin_z_threshold * noise_std)
        thresholds[SMALL_INTEGER_BINS] = config.expected_bin_z_threshold * noise_std
        occupied_mask = counts > np.maximum(thresholds, COUNT_EPSILON)

        # A column with significantly many values has an occupied bin, even if none is significant.
        min_total = 2 * config.expected_bin_z_threshold * noise_std + MIN_ROW_COUNT
        undetected_columns = np.flatnonzero(~occupied_mask.any(1) & (expected_totals > min_total))
        likeliest_bins = self._find_likeliest_bins(counts[undetected_columns], noise_std)
        occupied_mask[undetected_columns, likeliest_bins] = True

        # A false positive far from the fullest bin would determine the column's scale.
        fullest_bins = (counts * occupied_mask).argmax(1)
        distances = np.abs(np.arange(bin_count) - fullest_bins[:, None])
        is_near = distances <= config.isolated_bin_distance
        occupied_mask &= is_near | (counts > config.isolated_bin_z_threshold * noise_std)

        candidate_mask = counts > config.adjacent_bin_z_threshold * noise_std + COUNT_EPSILON
        occupied_mask = self._dilate_mask(occupied_mask, candidate_mask)

        # A column with both signs has similar magnitudes on each side, so test those bins jointly.
        mirror_mask = occupied_mask[:, ::-1] & ~occupied_mask
        mirror_totals = np.sum(counts * mirror_mask, 1)
        min_totals = config.opposite_sign_z_threshold * noise_std * np.sqrt(mirror_mask.sum(1))
        has_both_signs = mirror_totals > min_totals
        occupied_mask |= mirror_mask & candidate_mask & has_both_signs[:, None]
        return self._dilate_mask(occupied_mask, candidate_mask)

    def _find_likeliest_bins(self, counts: np.ndarray, noise_std: float) -> np.ndarray:
        """Return each column's bin with the largest smoothed count, favouring typical values."""
        magnitudes = np.abs(np.arange(counts.shape[1]) - ZERO_BIN)
        distances = np.abs(magnitudes - (TYPICAL_MAGNITUDE_BIN - ZERO_BIN))
        penalties = distances / self.config.magnitude_prior_width
        penalties[:ZERO_BIN] += self.config.negative_value_penalty
        neighbour_means = (np.roll(counts, 1, axis=1) + np.roll(counts, -1, axis=1)) / 2
        scores = (counts + neighbour_means) / noise_std - penalties
        return scores.argmax(1)

    def _dilate_mask(self, occupied_mask: np.ndarray, candidate_mask: np.ndarray) -> np.ndarray:
        """Return `occupied_mask` extended through adjacent bins of `candidate_mask`."""
        for _ in range(self.config.max_dilation_count):
            is_adjacent = np.roll(occupied_mask, 1, axis=1) | np.roll(occupied_mask, -1, axis=1)
            occupied_mask = occupied_mask | (is_adjacent & candidate_mask)
        return occupied_mask
