"""Fits a `FeatureEncoder` that all peers share, from noisy histograms of the columns."""

from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from ....communication.aggregation import Arrays
from ....datasets.schema import Schema
from ....datasets.table import Table
from ....models.encoders import FeatureEncoder, hash_categories
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import Histograms, Query
from ....privacy.dp.sampling import RowSample
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .distribution_config import DEFAULT_DISTRIBUTION_CONFIG, DistributionConfig
from .quantiles import estimate_distributions
from .row_counts import ROW_COUNT_QUERY_DESCRIPTION

# The maximum number of categories of one column that get an indicator feature.
MAX_CATEGORIES_PER_COLUMN = 256
# The hash bucket of a missing category (see `hash_categories`).
MISSING_BUCKET = 0
# A count of rows with values is significant above this many standard deviations of the noise.
PRESENT_COUNT_Z_THRESHOLD = 2


@dataclass(frozen=True)
class EncoderConfig:
    """The hyperparameters of `fit_private_encoder`."""

    distributions: DistributionConfig = DEFAULT_DISTRIBUTION_CONFIG

    # A numeric column's budget relative to a categorical column's, which needs only one histogram.
    numeric_budget_weight: float = 2.0
    # This many hash buckets are divided among the categorical columns, within the limits for one.
    total_bucket_count: int = 2**17
    min_bucket_count: int = 128
    max_bucket_count: int = 4096
    # Noise can turn any empty bucket into a false category, so a private sample of up to this many
    # rows has a lower limit.
    small_sample_row_count: int = 5000
    small_sample_max_bucket_count: int = 1024
    # A bucket holds a category if its noisy count exceeds both this z-score and this count.
    category_z_threshold: float = 3.6
    min_category_count: float = 1.5
    # The maximum number of category indicators over all columns.
    max_indicator_count: int = 1500
    # A column is mostly missing above this fraction of missing values.
    mostly_missing_fraction: float = 0.9


DEFAULT_ENCODER_CONFIG = EncoderConfig()


@dataclass(frozen=True)
class EncoderFit:
    """The result of `fit_private_encoder`.

    Attributes:
        encoder: The feature encoder.
        uninformative_columns: The columns that are not mostly missing, but in whose noisy histogram
            no bin of values has a significant count. The model cannot learn from their values.
        mostly_missing_columns: The columns in which almost all values are missing.
    """

    encoder: FeatureEncoder
    uninformative_columns: tuple[str, ...]
    mostly_missing_columns: tuple[str, ...]


@dataclass(frozen=True)
class _Vocabulary(LeaderMessage):
    """The hash buckets that hold a category, ordered by column and then by decreasing frequency.

    Attributes:
        flat_indices: Each category's `column_index * bucket_count + bucket`.
        frequencies: The fraction of the rows that have each category.
    """

    flat_indices: np.ndarray = field(metadata=describe_array("category", dtype=np.int64))
    frequencies: np.ndarray = field(metadata=describe_array("category"))


async def fit_private_encoder(
    aggregator: Aggregator,
    unsupervised_sample: RowSample,
    table: Table,
    schema: Schema,
    mu_squared_budget: float,
    *,
    config: EncoderConfig = DEFAULT_ENCODER_CONFIG,
) -> EncoderFit:
    """Return an encoder that is fitted to all peers' rows, and the columns that it cannot use.

    Args:
        aggregator: Sums statistics over the peers.
        unsupervised_sample: The local rows.
        table: The values of those rows.
        schema: The names and the types of the columns.
        mu_squared_budget: The privacy budget, of which some may remain unspent.
        config: The hyperparameters.
    """
    numeric_count = len(schema.numeric_columns)
    categorical_count = len(schema.categorical_columns)
    total_weight = config.numeric_budget_weight * numeric_count + categorical_count
    unit_mu_squared = mu_squared_budget / total_weight

    bucket_count = _choose_bucket_count(aggregator, unsupervised_sample, categorical_count, config)
    vocabulary = _Vocabulary(np.zeros(0, int), np.zeros(0))
    if categorical_count:
        hashed = [hash_categories(table[name], bucket_count) for name in schema.categorical_columns]
        statistic = Histograms(np.column_stack(hashed), bucket_count)
        vocabulary = await _release_vocabulary(
            aggregator, unsupervised_sample, statistic, unit_mu_squared * categorical_count, config
        )
    distributions = await estimate_distributions(
        aggregator,
        unsupervised_sample,
        table.to_numeric_matrix(schema.numeric_columns),
        config.numeric_budget_weight * unit_mu_squared * numeric_count,
        "numbers",
        config=config.distributions,
    )

    means, stds = distributions.compute_trimmed_moments()
    missing_fractions = distributions.missing_fractions
    columns_with_missing = np.flatnonzero(missing_fractions)
    columns, buckets = np.divmod(vocabulary.flat_indices, bucket_count)
    encoder = FeatureEncoder(
        numeric_columns=schema.numeric_columns,
        mean=means,
        scale=stds,
        marginals=distributions.marginals,
        columns_with_missing=columns_with_missing,
        categorical_columns=schema.categorical_columns,
        bucket_count=bucket_count,
        vocabulary_buckets=tuple(buckets[columns == index] for index in range(categorical_count)),
        indicator_means=np.append(missing_fractions[columns_with_missing], vocabulary.frequencies),
    )

    is_missing = buckets == MISSING_BUCKET
    categorical_missing_fractions = np.bincount(
        columns, vocabulary.frequencies * is_missing, categorical_count
    )
    has_no_category = np.bincount(columns, ~is_missing, categorical_count) == 0
    has_values = categorical_missing_fractions < config.mostly_missing_fraction
    uninformative_mask = np.append(distributions.uninformative_mask, has_no_category & has_values)
    all_missing_fractions = np.append(missing_fractions, categorical_missing_fractions)
    mostly_missing_mask = all_missing_fractions > config.mostly_missing_fraction
    return EncoderFit(
        encoder,
        uninformative_columns=tuple(compress(encoder.column_names, uninformative_mask)),
        mostly_missing_columns=tuple(compress(encoder.column_names, mostly_missing_mask)),
    )


async def has_values_in_labelled_rows(
    aggregator: Aggregator, labelled_sample: RowSample, table: Table, mu_squared: float
) -> bool:
    """Return whether most labelled rows, over all peers, have a value in some column of `table`.

    `table` holds the rows of `labelled_sample`. The release by `aggregator` costs `mu_squared`.
    """
    has_value = np.any([column.present_mask for column in table.columns], axis=0)
    statistic = Histograms(has_value[:, None].astype(int), 2)
    query = Query(ROW_COUNT_QUERY_DESCRIPTION, labelled_sample, mu_squared, statistic)
    totals = await aggregator.release_sums("filled", {"rows": query})
    empty_count, present_count = totals["rows"][0]
    min_count = PRESENT_COUNT_Z_THRESHOLD * aggregator.get_noise_std(query)
    return bool(present_count > max(empty_count, min_count))


def _choose_bucket_count(
    aggregator: Aggregator, row_sample: RowSample, column_count: int, config: EncoderConfig
) -> int:
    """Return the number of hash buckets for each of `column_count` categorical columns."""
    max_count = config.max_bucket_count
    if aggregator.is_private and row_sample.noisy_total_count <= config.small_sample_row_count:
        max_count = config.small_sample_max_bucket_count
    bucket_count = config.total_bucket_count // max(column_count, 1)
    return int(np.clip(bucket_count, config.min_bucket_count, max_count))


async def _release_vocabulary(
    aggregator: Aggregator,
    row_sample: RowSample,
    bucket_histograms: Histograms,
    mu_squared: float,
    config: EncoderConfig,
) -> _Vocabulary:
    """Release `bucket_histograms`, and return the buckets that hold a category."""
    query = Query("counts of hashed categories", row_sample, mu_squared, bucket_histograms)
    postprocess = _VocabularyPostprocessor(row_sample.noisy_total_count, config).select_buckets
    message_format = _Vocabulary.make_format(category=None)
    release = await release_to_leader(
        aggregator, "categories", {"categories": query}, postprocess, message_format
    )
    return release.message


@dataclass(frozen=True)
class _VocabularyPostprocessor:
    """Selects categories from the released counts of `row_count` rows. It holds no private rows."""

    row_count: float
    config: EncoderConfig

    def select_buckets(self, totals: Arrays, noise_stds: NoiseStds) -> _Vocabulary:
        """Return the hash buckets whose noisy counts are large enough to indicate a category.

        `totals["categories"]` has the counts, `(column_count, bucket_count)`, and `noise_stds`
        their noise standard deviation. The limits per column and in total keep the most frequent
        buckets.
        """
        config = self.config
        counts = totals["categories"]
        noise_threshold = config.category_z_threshold * noise_stds["categories"]
        is_significant = counts > max(noise_threshold, config.min_category_count)
        ranks = np.argsort(np.argsort(-counts, axis=1), axis=1)
        indices = np.flatnonzero(is_significant & (ranks < MAX_CATEGORIES_PER_COLUMN))

        flat_counts = counts.ravel()
        indices = indices[np.argsort(-flat_counts[indices])[: config.max_indicator_count]]
        column_indices = indices // counts.shape[1]
        indices = indices[np.argsort(column_indices, kind="stable")]
        return _Vocabulary(indices, np.clip(flat_counts[indices] / self.row_count, 0, 1))
