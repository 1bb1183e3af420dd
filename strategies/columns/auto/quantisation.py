"""Fits the codebook that quantises a guest's scores, by differentially private k-means.

A cluster is a "band" in user-facing text. Clusters with too few rows are removed, so that no
quantised score is rare.
"""

import numpy as np

from ....models.numerics import compute_row_norms
from ....models.vertical import find_nearest_centroids
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import BinnedSums, Histograms, Query
from ....privacy.dp.sampling import RowSample
from .config import DEFAULT_VERTICAL_CONFIG, CodebookConfig

CODEBOOK_QUERY_DESCRIPTION = "the bands of the scores"
MIN_CODEBOOK_SIZE = 2
# The clip norm of a row's term in a Lloyd iteration: its scaled offset, followed by a count of 1.
LLOYD_CLIP_NORM = 2.0
# Keeps the offset scale positive if all scores are 0.
MIN_OFFSET_SCALE = 1e-9


async def fit_codebook(
    aggregator: Aggregator,
    row_sample: RowSample,
    scores: np.ndarray,
    synthetic_scores: np.ndarray,
    mu_squared: float,
    *,
    config: CodebookConfig = DEFAULT_VERTICAL_CONFIG.codebook,
) -> np.ndarray:
    """Return the centroids of `scores`, of shape `(centroid_count, score_width)`.

    Args:
        aggregator: Releases this peer's sums, with noise.
        row_sample: The rows that are clustered.
        scores: Their scores, `(row_count, score_width)`.
        synthetic_scores: The scores of synthetic rows, `(synthetic_count, score_width)`. They
            initialise the centroids at no privacy cost.
        mu_squared: The budget of all queries together.
        config: The hyperparameters.
    """
    count_mu_squared = config.count_budget_fraction * mu_squared
    step_mu_squared = (1 - config.count_budget_fraction) * mu_squared / config.private_step_count
    row_count = row_sample.noisy_total_count
    noise_multiplier = aggregator.get_noise_multiplier(count_mu_squared)
    cluster_size = config.cluster_size_in_noise_stds * noise_multiplier
    cluster_count = int(np.clip(row_count / cluster_size, MIN_CODEBOOK_SIZE, config.max_size))
    centroids = _initialise_centroids(synthetic_scores, cluster_count, config)
    offset_scale = _compute_offset_scale(synthetic_scores, centroids, config)

    for _ in range(config.private_step_count):
        assignments = find_nearest_centroids(scores, centroids)
        offsets = (scores - centroids[assignments]) / offset_scale
        terms = np.column_stack([offsets, np.ones(len(scores))])
        statistic = BinnedSums(assignments[:, None], cluster_count, terms, LLOYD_CLIP_NORM)
        query = Query(CODEBOOK_QUERY_DESCRIPTION, row_sample, step_mu_squared, statistic)
        (sums,) = (await aggregator.release_sums("centres", {"sums": query}))["sums"]
        count_margin = config.count_z_threshold * aggregator.get_noise_std(query)
        damped_counts = np.maximum(sums[:, -1:], 0) + count_margin
        centroids = centroids + offset_scale * sums[:, :-1] / damped_counts

    histogram = Histograms(find_nearest_centroids(scores, centroids)[:, None], cluster_count)
    query = Query(CODEBOOK_QUERY_DESCRIPTION, row_sample, count_mu_squared, histogram)
    (counts,) = (await aggregator.release_sums("bands", {"counts": query}))["counts"]
    count_margin = config.count_z_threshold * aggregator.get_noise_std(query)
    min_count = config.min_cluster_fraction * row_count + count_margin
    # A removed cluster's rows are reassigned, so the retained clusters can only grow.
    return centroids[counts >= min(min_count, counts.max())]


def _initialise_centroids(
    synthetic_scores: np.ndarray, cluster_count: int, config: CodebookConfig
) -> np.ndarray:
    """Run k-means on `synthetic_scores`, starting from quantiles along their principal axis."""
    principal_axis = np.linalg.eigh(synthetic_scores.T @ synthetic_scores)[1][:, -1]
    order = np.argsort(synthetic_scores @ principal_axis)
    quantile_ranks = (len(order) * (np.arange(cluster_count) + 0.5) / cluster_count).astype(int)
    centroids = synthetic_scores[order[quantile_ranks]]
    for _ in range(config.synthetic_step_count):
        membership = np.eye(cluster_count)[find_nearest_centroids(synthetic_scores, centroids)]
        # The previous centroid counts as a member, so an empty cluster does not move.
        cluster_sizes = membership.sum(axis=0) + 1
        centroids = (membership.T @ synthetic_scores + centroids) / cluster_sizes[:, None]
    return centroids


def _compute_offset_scale(
    synthetic_scores: np.ndarray, centroids: np.ndarray, config: CodebookConfig
) -> float:
    """Return the distance by which a score's offset from its centroid is divided for clipping."""
    offsets = synthetic_scores - centroids[find_nearest_centroids(synthetic_scores, centroids)]
    mean_offset = float(np.mean(compute_row_norms(offsets)))
    mean_norm = float(np.mean(compute_row_norms(synthetic_scores)))
    margin = config.mean_norm_multiplier * mean_norm + MIN_OFFSET_SCALE
    return config.mean_offset_multiplier * mean_offset + margin
