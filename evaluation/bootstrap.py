"""The cluster bootstrap, which resamples all the rows of one person together."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

RESAMPLE_COUNT = 500
# More groups (people) than this are merged at random into this many clusters. The bootstrap
# variance is the same, and one pass over the rows serves all the resamples.
MAX_CLUSTER_COUNT = 500
# The percentiles that bound a 95% confidence interval.
CONFIDENCE_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class ClusterBootstrap:
    """A fixed set of bootstrap resamples. Resample 0 is the original sample.

    Attributes:
        cluster_indices: The cluster of each row, shape (row_count,).
        resample_counts: How many times each resample contains each cluster, shape
            (1 + RESAMPLE_COUNT, cluster_count).
    """

    cluster_indices: np.ndarray
    resample_counts: np.ndarray

    @staticmethod
    def from_group_ids(group_ids: np.ndarray) -> ClusterBootstrap:
        """Return seeded resamples that keep rows with equal `group_ids` (row_count,) together."""
        unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
        cluster_count = min(len(unique_ids), MAX_CLUSTER_COUNT)
        cluster_by_group = np.random.default_rng(0).permutation(len(unique_ids)) % cluster_count
        return ClusterBootstrap(
            cluster_by_group[group_indices], _draw_resample_counts(cluster_count)
        )

    def compute_sums(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` (row_count,) in each resample, (1 + RESAMPLE_COUNT,)."""
        cluster_count = self.resample_counts.shape[1]
        return self.resample_counts @ np.bincount(self.cluster_indices, values, cluster_count)

    def compute_histograms(self, values: np.ndarray, bin_indices: np.ndarray) -> np.ndarray:
        """Return the sum of `values` by resample and bin, (1 + RESAMPLE_COUNT, bin_count).

        `values` and `bin_indices` have shape (row_count,).
        """
        cluster_count = self.resample_counts.shape[1]
        bin_count = bin_indices.max() + 1
        flat_indices = self.cluster_indices * bin_count + bin_indices
        cluster_histograms = np.bincount(flat_indices, values, cluster_count * bin_count)
        return self.resample_counts @ cluster_histograms.reshape(cluster_count, bin_count)


@lru_cache(maxsize=1)
def _draw_resample_counts(cluster_count: int) -> np.ndarray:
    """Return a row of ones for the original sample, and multinomial counts for each resample.

    The shape is (1 + RESAMPLE_COUNT, `cluster_count`).
    """
    probabilities = np.full(cluster_count, 1 / cluster_count)
    counts = np.random.default_rng(1).multinomial(cluster_count, probabilities, RESAMPLE_COUNT)
    return np.vstack([np.ones(cluster_count), counts])


def compute_confidence_interval(
    estimates: np.ndarray, point_estimate: float | None = None
) -> list[float] | None:
    """Return the 95% percentile bootstrap confidence interval, as [lower, upper].

    Args:
        estimates: A statistic of the original sample and then of each resample.
        point_estimate: The exact statistic, if `estimates` are approximations. The interval is
            shifted by the approximation error on the original sample.

    Returns:
        None if the statistic is not finite in the original sample or in most resamples.
    """
    resample_estimates = estimates[1:]
    finite_estimates = resample_estimates[np.isfinite(resample_estimates)]
    if len(finite_estimates) < RESAMPLE_COUNT / 2 or not np.isfinite(estimates[0]):
        return None
    shift = 0 if point_estimate is None else point_estimate - estimates[0]
    return (np.quantile(finite_estimates, CONFIDENCE_QUANTILES) + shift).tolist()
