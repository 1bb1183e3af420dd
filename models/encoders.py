"""Encoders that convert a table to numeric arrays.

`FeatureEncoder` produces the standardised values, quantile ranks and bins that the `auto` strategy
uses. `StandardEncoding` produces the standardised, one-hot matrix of the papers' strategies.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..core.serialisation import Serialisable
from ..datasets.table import Column, Table
from ..datasets.text import normalise_category, normalise_name
from .numerics import make_batch_slices

# Standardised values are clipped to this many standard deviations. It is large enough for heavy
# tails, and small enough to limit the effect of a typing error.
MAX_Z_SCORE = 100
# Multiplier of the centred 0/1 indicator features.
INDICATOR_SCALE = 1.3

# Bins per column. The last bin of a numeric column holds its missing values.
BIN_COUNT = 64
# Maps ranks from 0 to 1 onto all bins but the last.
RANK_TO_BIN_SCALE = np.float32(BIN_COUNT - 1.01)
# The rank that is imputed for a missing value.
MEDIAN_RANK = 0.5
# Values per batch when ranking. A batch of this size fits in the CPU cache.
RANK_BATCH_CELL_COUNT = 2**14
# Values per batch when encoding. It is large because each batch hashes every category level again.
ENCODING_BATCH_CELL_COUNT = 2**21
# These two prevent division by zero: for an all-zero column, and between equal quantiles.
MIN_NONZERO_FRACTION = 1e-9
QUANTILE_WIDTH_EPSILON = 1e-300

# Absolute values are counted against powers of 4. The outlier limit is OUTLIER_FACTOR times the
# first threshold that at most OUTLIER_PERCENT of the values exceed. It is therefore 16 to 64 times
# the largest magnitude among the remaining values.
MAGNITUDE_THRESHOLDS = 4.0 ** np.arange(-24, 40)
OUTLIER_FACTOR = 16
OUTLIER_PERCENT = 1
# A column with at least this many non-zero values may have one outlier, whatever the percentage.
MIN_COUNT_FOR_OUTLIER = 5
# Allows for rounding error in counts that were summed over peers.
COUNT_TOLERANCE = 1e-6
# An outlier's standardised value is clipped to this many standard deviations.
OUTLIER_Z_SCORE = 6
# A column is constant if its standard deviation is at most this fraction of its absolute mean.
CONSTANT_COLUMN_TOLERANCE = 1e-13


def hash_levels(
    column: Column, bucket_count: int, normalise_text: Callable[[str], str] = normalise_name
) -> np.ndarray:
    """Return the hash bucket of each row of the categorical `column`, (row_count,).

    Bucket 0 is reserved for missing values. Each level is passed through `normalise_text`, and
    hashed to a bucket from 1 to `bucket_count` - 1.
    """
    bucket_by_level = []
    for level in column.levels:
        level_bytes = normalise_text(level).encode(errors="surrogatepass")
        digest = hashlib.blake2b(level_bytes, digest_size=8).digest()
        bucket_by_level.append(int.from_bytes(digest) % (bucket_count - 1))
    return column.map_levels(bucket_by_level) + 1


def hash_categories(column: Column, bucket_count: int) -> np.ndarray:
    """Return `hash_levels(column, bucket_count)`, with the spellings of yes and no unified."""
    return hash_levels(column, bucket_count, normalise_category)


def standardise_values(values: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the clipped float32 z-scores of `values`, (row_count, column_count).

    `mean` and `scale` have shape (column_count,). Missing values become 0, as do all values of a
    column whose `scale` is 0.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        z_scores = (values - mean) / np.where(scale > 0, scale, np.inf)
    z_scores = np.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE, out=z_scores).astype(np.float32)
    z_scores[np.isnan(z_scores)] = 0
    return z_scores


@dataclass(frozen=True)
class MarginalDistributions(Serialisable, tag="marginals"):
    """The distribution of each numeric column, as a point mass at zero plus a quantile function.

    Zero is modelled separately because many columns are mostly zero.

    Attributes:
        quantiles: Evenly spaced quantiles of the non-zero values, (column_count, quantile_count).
        zero_fractions: The fraction of values that are zero, (column_count,).
    """

    quantiles: np.ndarray
    zero_fractions: np.ndarray = field(metadata={"stored_name": "zeros"})

    @property
    def quantile_levels(self) -> np.ndarray:
        """The cumulative probability of each quantile, (quantile_count,)."""
        return np.linspace(0, 1, self.quantiles.shape[1])

    def compute_ranks(self, values: np.ndarray) -> np.ndarray:
        """Return the quantile ranks, from 0 to 1, of `values`, (row_count, column_count).

        The result is float32 with the same shape, and is NaN where a value is missing.
        """
        row_count, column_count = values.shape
        ranks = np.empty((column_count, row_count), np.float32)
        columns_per_batch = 1 + RANK_BATCH_CELL_COUNT // (1 + row_count)
        for start in range(0, column_count, columns_per_batch):
            batch = slice(start, start + columns_per_batch)
            batch_values = values.T[batch]
            zero_fractions = self.zero_fractions[batch, None]
            ranks[batch] = _interpolate_ranks(batch_values, self.quantiles[batch])
            if zero_fractions.any():
                ranks_among_zeros = (np.sign(batch_values) + 1) / 2
                ranks[batch] += zero_fractions * (ranks_among_zeros - ranks[batch])
        return ranks.T

    def transform_uniform_draws(self, draws: np.ndarray) -> np.ndarray:
        """Convert uniform `draws`, (row_count, column_count), to samples of each column.

        The map is not monotonic: the smallest draws become zeros, even if a column has negatives.
        """
        nonzero_fractions = np.maximum(1 - self.zero_fractions, MIN_NONZERO_FRACTION)
        levels = (draws - self.zero_fractions) / nonzero_fractions
        samples = [
            np.interp(column_levels, self.quantile_levels, column_quantiles)
            for column_levels, column_quantiles in zip(levels.T, self.quantiles, strict=True)
        ]
        return np.reshape(samples, draws.shape[::-1]).T * (levels > 0)


def _interpolate_ranks(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the ranks of `values`, (column_count, row_count), among each column's `quantiles`.

    This equals `np.interp` on each column. A vectorised, branch-free binary search takes a third
    of the time.
    """
    column_count = len(values)
    row_count: int = values.shape[1]
    quantile_count: int = quantiles.shape[1]
    interval_count = quantile_count - 1
    flat_quantiles = quantiles.ravel()
    column_offsets = quantile_count * np.arange(column_count)[:, None]
    lower_indices = np.repeat(column_offsets, row_count, axis=1)
    search_width = interval_count
    while search_width > 1:
        step = search_width // 2
        midpoints = _take_unchecked(flat_quantiles[step:], lower_indices)
        np.add(lower_indices, np.int8(step) * (midpoints <= values), out=lower_indices)
        search_width -= step

    fractions = _compute_interval_fractions(
        values,
        lower=_take_unchecked(flat_quantiles, lower_indices),
        upper=_take_unchecked(flat_quantiles[1:], lower_indices),
    )
    return (lower_indices - column_offsets + fractions) / interval_count


def _take_unchecked(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`, without NumPy's bounds check. `indices` must be in range."""
    return array.take(indices, mode="wrap")


def _compute_interval_fractions(
    values: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return the position of `values` from `lower` (0) to `upper` (1). All have the same shape."""
    with np.errstate(over="ignore"):
        fractions = (values - lower) / (upper - lower + QUANTILE_WIDTH_EPSILON)
    # The lower bound is 0, or 1 at the upper quantile, which matters where the two are equal.
    np.maximum(fractions, values >= upper, out=fractions)
    return np.minimum(fractions, 1, out=fractions)


@dataclass(frozen=True)
class EncodedFeatures:
    """The output of `FeatureEncoder`. In all three arrays, the last axis indexes the rows.

    Attributes:
        values: Standardised numbers, then centred indicators: float32, (encoder.width, row_count).
        ranks: Quantile ranks from 0 to 1: float32, (numeric_column_count, row_count).
        bins: Bin indices, numeric columns first: uint8, (column_count, row_count).
    """

    values: np.ndarray
    ranks: np.ndarray
    bins: np.ndarray

    def __len__(self) -> int:
        """Return the number of rows."""
        return self.bins.shape[1]

    def take_rows(self, row_selector: slice | np.ndarray) -> EncodedFeatures:
        """Return the rows that `row_selector` selects: a slice, a mask or an array of indices."""
        return EncodedFeatures(
            self.values[:, row_selector], self.ranks[:, row_selector], self.bins[:, row_selector]
        )


@dataclass(frozen=True)
class FeatureEncoder(Serialisable, tag="coding"):
    """Converts a table to `EncodedFeatures`. It stores hashes of categories, never their names.

    Attributes:
        numeric_columns: The names of the number and date columns.
        mean: The mean of each numeric column, (numeric_column_count,).
        scale: The standard deviation of each numeric column, (numeric_column_count,).
        marginals: The distributions from which ranks are computed.
        columns_with_missing: Indices of the numeric columns that have a missing value indicator.
        categorical_columns: The names of the categorical columns.
        bucket_count: The number of hash buckets for each categorical column.
        vocabulary_buckets: For each categorical column, the buckets that have an indicator, most
            frequent first.
        indicator_means: The means of the missing value indicators, then of the bucket indicators.
    """

    numeric_columns: tuple[str, ...] = field(metadata={"stored_name": "numeric"})
    mean: np.ndarray = field(metadata={"stored_name": "centre"})
    scale: np.ndarray = field(metadata={"stored_name": "spread"})
    marginals: MarginalDistributions
    columns_with_missing: np.ndarray = field(metadata={"stored_name": "gappy"})
    categorical_columns: tuple[str, ...] = field(metadata={"stored_name": "categorical"})
    bucket_count: int = field(metadata={"stored_name": "buckets"})
    vocabulary_buckets: Sequence[np.ndarray] = field(metadata={"stored_name": "kept"})
    indicator_means: np.ndarray = field(metadata={"stored_name": "shares"})

    @property
    def width(self) -> int:
        """The number of features in `EncodedFeatures.values`."""
        return len(self.numeric_columns) + len(self.indicator_means)

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of the input columns, in the order of `EncodedFeatures.bins`."""
        return (*self.numeric_columns, *self.categorical_columns)

    @property
    def source_column_indices(self) -> np.ndarray:
        """For each feature of `EncodedFeatures.values`, its index in `column_names`: (width,)."""
        numeric_count = len(self.numeric_columns)
        vocabulary_sizes = [len(buckets) for buckets in self.vocabulary_buckets]
        categorical_indices = np.arange(numeric_count, len(self.column_names))
        index_groups = [
            np.arange(numeric_count),
            self.columns_with_missing,
            np.repeat(categorical_indices, vocabulary_sizes),
        ]
        return np.concatenate(index_groups).astype(int)

    def __call__(self, table: Table) -> EncodedFeatures:
        """Encode all the rows of `table`."""
        category_codes = np.empty((len(self.categorical_columns), table.row_count), np.int16)
        for column_codes, name, buckets in zip(
            category_codes, self.categorical_columns, self.vocabulary_buckets, strict=True
        ):
            code_by_bucket = np.zeros(self.bucket_count, np.int16)
            code_by_bucket[buckets] = np.arange(1, 1 + len(buckets))
            column_codes[:] = code_by_bucket[hash_categories(table[name], self.bucket_count)]
        return self.encode_arrays(table.to_numeric_matrix(self.numeric_columns), category_codes)

    def iter_batches(self, table: Table) -> Iterator[tuple[slice, EncodedFeatures]]:
        """Encode `table` in batches, yielding each batch's row slice and its features."""
        batch_size = 1 + ENCODING_BATCH_CELL_COUNT // (1 + self.width)
        for batch in make_batch_slices(table.row_count, batch_size):
            yield batch, self(table.take_rows(batch))

    def encode_arrays(
        self, numeric_values: np.ndarray, category_codes: np.ndarray
    ) -> EncodedFeatures:
        """Encode rows that are given as arrays.

        Args:
            numeric_values: Row-major, (row_count, numeric_column_count), with NaN if missing.
            category_codes: Feature-major, (categorical_column_count, row_count). A code is 1 plus
                the index in the column's `vocabulary_buckets`, or 0 for an unknown category.
        """
        row_count, numeric_count = numeric_values.shape
        ranks = self.marginals.compute_ranks(numeric_values)
        missing_mask = np.isnan(ranks)
        ranks[missing_mask] = MEDIAN_RANK

        bins = np.empty((len(self.column_names), row_count), np.uint8)
        bins[:numeric_count] = np.where(missing_mask, BIN_COUNT - 1, ranks * RANK_TO_BIN_SCALE).T
        bins[numeric_count:] = category_codes * (category_codes < BIN_COUNT)

        indicators = [missing_mask.T[self.columns_with_missing]]
        for column_codes, buckets in zip(category_codes, self.vocabulary_buckets, strict=True):
            vocabulary_codes = np.arange(1, 1 + len(buckets), dtype=np.int16)
            indicators.append(column_codes == vocabulary_codes[:, None])
        values = np.empty((self.width, row_count), np.float32)
        values[:numeric_count] = standardise_values(numeric_values, self.mean, self.scale).T
        values[numeric_count:] = np.vstack(indicators)
        values[numeric_count:] -= self.indicator_means[:, None].astype(np.float32)
        values[numeric_count:] *= INDICATOR_SCALE
        return EncodedFeatures(values, np.ascontiguousarray(ranks.T), bins)


@dataclass(frozen=True)
class StandardEncoding(Serialisable, tag="standard-encoding"):
    """Standardises numeric columns and one-hot encodes categorical columns.

    A missing number becomes the mean, and an unknown category becomes all zeros.

    Attributes:
        numeric_columns: The names of the number and date columns.
        mean: The mean of each numeric column, (numeric_column_count,).
        scale: The divisor of each numeric column, (numeric_column_count,).
        levels: The categories of each categorical column.
        outlier_limit: Per numeric column, the absolute value above which a value is an outlier.
            Outliers are excluded from `mean` and `scale`, and are clipped when encoded.
    """

    numeric_columns: tuple[str, ...] = field(metadata={"stored_name": "numeric"})
    mean: np.ndarray
    scale: np.ndarray
    levels: dict[str, tuple[str, ...]]
    outlier_limit: np.ndarray | float = field(default=np.inf, metadata={"stored_name": "limit"})

    @staticmethod
    def from_table(
        table: Table, numeric_columns: tuple[str, ...], levels: dict[str, tuple[str, ...]]
    ) -> StandardEncoding:
        """Fit the statistics of `numeric_columns` on `table`. `levels` is stored unchanged."""
        values = table.to_numeric_matrix(numeric_columns)
        outlier_limit = compute_outlier_limits(count_magnitudes(table, numeric_columns))
        inliers = np.ma.masked_invalid(np.where(np.abs(values) > outlier_limit, np.nan, values))
        mean = inliers.mean(axis=0).filled(0)
        std = inliers.std(axis=0).filled(0)
        scale = compute_safe_scale(std, mean)
        return StandardEncoding(numeric_columns, mean, scale, levels, outlier_limit)

    @property
    def width(self) -> int:
        """The number of encoded features."""
        return len(self.numeric_columns) + sum(map(len, self.levels.values()))

    def __call__(self, table: Table) -> np.ndarray:
        """Encode `table` as a row-major matrix, (row_count, width)."""
        values = table.to_numeric_matrix(self.numeric_columns)
        with np.errstate(over="ignore"):
            z_scores = np.nan_to_num((values - self.mean) / self.scale, copy=False)
        outlier_mask = np.abs(values) > self.outlier_limit
        z_scores[outlier_mask] = z_scores[outlier_mask].clip(-OUTLIER_Z_SCORE, OUTLIER_Z_SCORE)
        indicators = [
            table[name].find_level_indices(levels)[:, None] == np.arange(len(levels))
            for name, levels in self.levels.items()
        ]
        return np.hstack([z_scores, *indicators])


def count_magnitudes(table: Table, numeric_columns: tuple[str, ...]) -> np.ndarray:
    """Count the absolute values in `numeric_columns` of `table` above each magnitude threshold.

    The result has shape (column_count, threshold_count), and can be summed over peers.
    """
    counts = np.empty((len(numeric_columns), len(MAGNITUDE_THRESHOLDS)))
    for column_index, name in enumerate(numeric_columns):
        column = table[name]
        magnitudes = np.sort(np.abs(column.values[column.present_mask]))
        counts_at_or_below = np.searchsorted(magnitudes, MAGNITUDE_THRESHOLDS, side="right")
        counts[column_index] = len(magnitudes) - counts_at_or_below
    return counts


def compute_outlier_limits(magnitude_counts: np.ndarray) -> np.ndarray:
    """Return each column's outlier limit, (column_count,), which is infinite if it has none.

    `magnitude_counts`, (column_count, threshold_count), is the result of `count_magnitudes`.
    """
    nonzero_counts = magnitude_counts[:, :1]
    allows_one_outlier = nonzero_counts > MIN_COUNT_FOR_OUTLIER - 0.5
    max_outlier_counts = np.maximum(nonzero_counts * OUTLIER_PERCENT / 100, allows_one_outlier)
    is_rarely_exceeded = magnitude_counts.round() <= max_outlier_counts + COUNT_TOLERANCE
    has_limit = is_rarely_exceeded.any(axis=1) & ~is_rarely_exceeded[:, 0]
    limits = OUTLIER_FACTOR * MAGNITUDE_THRESHOLDS[is_rarely_exceeded.argmax(axis=1)]
    return np.where(has_limit, limits, np.inf)


def compute_safe_scale(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return `std`, but max(|`mean`|, 1) for constant columns. All have shape (column_count,).

    Dividing a constant column by its computed standard deviation would amplify rounding error.
    """
    is_variable = std > CONSTANT_COLUMN_TOLERANCE * np.abs(mean)
    return np.where(is_variable, std, np.maximum(np.abs(mean), 1))
