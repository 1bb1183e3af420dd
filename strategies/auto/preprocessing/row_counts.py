"""Estimates the numbers of labelled and unlabelled rows, and samples the rows for each stage."""

from dataclasses import dataclass

import numpy as np

from ....privacy.dp.accountant import Partition
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import Histograms, Query
from ....privacy.dp.sampling import RowSample

ROW_COUNT_QUERY_DESCRIPTION = "the number of rows"
# The fraction of the budget for the row counts, which are released before the rest is divided.
ROW_COUNT_BUDGET_FRACTION = 0.015
# The size limit of a sample of unlabelled rows. A sample of all rows may be twice as large.
MAX_UNSUPERVISED_ROWS = 12_000


@dataclass(frozen=True)
class SamplingConfig:
    """The hyperparameters of row counting and sampling. Sizes are totals over all peers."""

    # The limit on the budget for counting. It gives an error of about three rows, which suffices.
    max_count_mu_squared: float = 0.15
    # A label count below this many standard deviations of the noise is consistent with no labels.
    label_count_z_threshold: float = 2
    # Larger samples than these slow a run down, and barely improve its model.
    max_unsupervised_rows: int = MAX_UNSUPERVISED_ROWS
    max_glm_rows: int = 24_000
    max_tree_rows: int = 1_000_000
    # The limit on a sample's row count times the number of values per row.
    max_cell_count: int = 30_000_000


DEFAULT_SAMPLING_CONFIG = SamplingConfig()


@dataclass(frozen=True)
class TrainingSamples:
    """The samples of this peer's rows on which the stages are fitted.

    Attributes:
        unsupervised_sample: The rows for statistics that use no label.
        labelled_sample: The labelled rows to which the GLM is fitted.
        tree_sample: The labelled rows to which trees are fitted. They include `labelled_sample`.
        has_labels: Whether the noisy label count is significantly above 0.
        remote_label_fraction: The estimated fraction of the labels that the other peers hold.
    """

    unsupervised_sample: RowSample
    labelled_sample: RowSample
    tree_sample: RowSample
    has_labels: bool
    remote_label_fraction: float


async def estimate_row_counts(
    aggregator: Aggregator,
    labelled_mask: np.ndarray,
    values_per_row: int,
    *,
    config: SamplingConfig = DEFAULT_SAMPLING_CONFIG,
) -> TrainingSamples:
    """Release the numbers of labelled and unlabelled rows, and return the samples for training.

    Args:
        aggregator: Sums statistics over the peers.
        labelled_mask: Whether each local row has a label, of shape `(row_count,)`.
        values_per_row: The number of values in a row, which limits the size of a sample.
        config: The hyperparameters.
    """
    all_rows = RowSample("all", np.arange(len(labelled_mask)), 0)
    mu_squared = min(
        ROW_COUNT_BUDGET_FRACTION * aggregator.accountant.mu**2, config.max_count_mu_squared
    )
    statistic = Histograms(labelled_mask[:, None].astype(int), 2)
    query = Query(ROW_COUNT_QUERY_DESCRIPTION, all_rows, mu_squared, statistic)
    total_counts, local_counts = await aggregator.release_row_counts(query)
    noise_std = aggregator.get_noise_std(query)
    unlabelled_count, label_count = np.maximum(total_counts, max(1, noise_std))

    def sample_rows(
        partition: Partition, mask: np.ndarray, total_count: float, max_count: float
    ) -> RowSample:
        sample_size = float(min(total_count, max_count, config.max_cell_count / values_per_row))
        indices = aggregator.sampler.sample_poisson(mask, sample_size / total_count, partition)
        return RowSample(partition, indices, sample_size)

    # Unlabelled rows have a separate budget. The labelled rows' budget is spent on unsupervised
    # statistics only if the unlabelled rows are too few.
    max_rows = config.max_unsupervised_rows
    if aggregator.is_private and unlabelled_count >= min(label_count, max_rows / 2):
        unsupervised_sample = sample_rows("unlabelled", ~labelled_mask, unlabelled_count, max_rows)
    else:
        row_count = unlabelled_count + label_count
        all_mask = np.ones_like(labelled_mask)
        unsupervised_sample = sample_rows("all", all_mask, row_count, 2 * max_rows)

    # Both samples use the same random draws, so the smaller is a subset of the larger.
    labelled_sample = sample_rows("labelled", labelled_mask, label_count, config.max_glm_rows)
    tree_sample = sample_rows("labelled", labelled_mask, label_count, config.max_tree_rows)
    remote_label_count = total_counts[1] - local_counts[1]
    return TrainingSamples(
        unsupervised_sample,
        labelled_sample,
        tree_sample,
        has_labels=bool(total_counts[1] > config.label_count_z_threshold * noise_std),
        remote_label_fraction=float(np.clip(remote_label_count / label_count, 0, 1)),
    )
