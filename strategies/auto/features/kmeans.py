"""Differentially private k-means: a few Lloyd steps on clipped offsets from the centroids."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ....communication.aggregation import Arrays
from ....models.numerics import clip_row_norms, compute_row_norms, compute_squared_distances
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import BinnedSums, Query
from ....privacy.dp.sampling import RowSample
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .pca import CLUSTERING_QUERY_DESCRIPTION

# A row's term is its offset from its centroid, in units of the clip radius, followed by the norm of
# that offset and a count of 1. The last two are multiplied by these weights.
OFFSET_NORM_WEIGHT = 0.125
MEMBER_COUNT_WEIGHT = 0.5
# The norm is capped at this many clip radii.
MAX_OFFSET_NORM = 1.5
TERM_CLIP_NORM = math.hypot(1, MAX_OFFSET_NORM * OFFSET_NORM_WEIGHT, MEMBER_COUNT_WEIGHT)
# Keeps a noisy member count positive.
MIN_MEMBER_COUNT = 1e-3


@dataclass(frozen=True)
class KMeansConfig:
    """The hyperparameters of private k-means. Distances are relative to a typical point's norm."""

    step_count: int = 4
    min_centroid_count: int = 6
    # There is one centroid per `rows_per_centroid + rows_per_noise_std * noise_multiplier` rows.
    rows_per_centroid: float = 5
    rows_per_noise_std: float = 6
    # The standard deviation of the initial centroids, relative to that of the points.
    initial_std_ratio: float = 0.5
    # The clip radius of an offset in the first step. Each step multiplies it by the decay and by
    # the mean offset norm, in clip radii and within the limits.
    initial_clip_radius: float = 0.85
    clip_radius_decay: float = 0.85
    mean_offset_norm_limits: tuple[float, float] = (0.6, 1.3)
    # A cluster is retained if its noisy size exceeds both this count and this z-score.
    min_cluster_size: float = 1.5
    cluster_size_z_threshold: float = 4
    # The standard deviation of a reinitialised centroid around that of a large cluster.
    reinitialisation_std: float = 0.02


DEFAULT_KMEANS_CONFIG = KMeansConfig()


@dataclass(frozen=True)
class EmbeddedSample:
    """This peer's private rows, as points that are centred and have a typical norm of 1.

    Attributes:
        row_sample: The rows.
        points: Their coordinates, of shape `(row_count, component_count)`.
        component_stds: The released standard deviation of each coordinate over all peers.
    """

    row_sample: RowSample
    points: np.ndarray
    component_stds: np.ndarray


@dataclass(frozen=True)
class _KMeansState(LeaderMessage):
    """The `centroids`, and the radius to which a point's offset from its centroid is clipped."""

    centroids: np.ndarray = field(
        metadata=describe_array("centroid", "component", dtype=np.float32)
    )
    clip_radius: float


async def fit_private_kmeans(
    aggregator: Aggregator,
    sample: EmbeddedSample,
    max_centroid_count: int,
    mu_squared: float,
    public_rng: np.random.Generator,
    *,
    config: KMeansConfig = DEFAULT_KMEANS_CONFIG,
) -> np.ndarray:
    """Return the centroids of all peers' points, of shape `(centroid_count, component_count)`.

    Args:
        aggregator: Sums statistics over the peers.
        sample: The local points.
        max_centroid_count: The limit on the number of centroids. Noise or few rows give fewer.
        mu_squared: The privacy budget of all steps together.
        public_rng: Draws the initial centroids at every peer. Only the leader makes further draws,
            so the caller must not reuse it.
        config: The hyperparameters.
    """
    step_mu_squared = mu_squared / config.step_count
    noise_multiplier = aggregator.get_noise_multiplier(step_mu_squared)
    cluster_size = config.rows_per_centroid + config.rows_per_noise_std * noise_multiplier
    supported_count = sample.row_sample.noisy_total_count / cluster_size
    centroid_count = int(np.clip(supported_count, config.min_centroid_count, max_centroid_count))

    component_count = len(sample.component_stds)
    normal_draws = public_rng.normal(size=(centroid_count, component_count))
    centroids = normal_draws * sample.component_stds * config.initial_std_ratio
    state = _KMeansState(centroids.astype(np.float32), config.initial_clip_radius)

    postprocessor = _LloydPostprocessor(public_rng, config)
    message_format = _KMeansState.make_format(centroid=None, component=component_count)
    for step in range(config.step_count):
        statistic = _build_offset_sums(sample.points, state)
        query = Query(CLUSTERING_QUERY_DESCRIPTION, sample.row_sample, step_mu_squared, statistic)
        is_last_step = step == config.step_count - 1
        postprocess = partial(postprocessor.update_centroids, state, is_last_step)
        release = await release_to_leader(
            aggregator, "anchors", {"pulls": query}, postprocess, message_format
        )
        state = release.message
    return state.centroids


def _build_offset_sums(points: np.ndarray, state: _KMeansState) -> BinnedSums:
    """Return the per-cluster sums of the offsets of `points`, of their norms, and of ones."""
    cluster_indices = compute_squared_distances(points, state.centroids).argmin(1)
    # An offset is much shorter than the point itself, so its sum needs less noise.
    offsets = (points - state.centroids[cluster_indices]) / state.clip_radius
    norms = np.minimum(compute_row_norms(offsets), MAX_OFFSET_NORM) * OFFSET_NORM_WEIGHT
    counts = np.full_like(norms, MEMBER_COUNT_WEIGHT)
    terms = np.column_stack([clip_row_norms(offsets), norms, counts])
    return BinnedSums(cluster_indices[:, None], len(state.centroids), terms, TERM_CLIP_NORM)


@dataclass(frozen=True)
class _LloydPostprocessor:
    """Updates the centroids from released sums. It holds no private rows."""

    leader_rng: np.random.Generator
    config: KMeansConfig

    def update_centroids(
        self, state: _KMeansState, is_last_step: bool, totals: Arrays, noise_stds: NoiseStds
    ) -> _KMeansState:
        """Apply one Lloyd step to `state`, and return the new centroids and clip radius.

        `totals` has the noisy result of `_build_offset_sums`, and `noise_stds` its noise standard
        deviation. Centroids of small clusters are reinitialised, or removed if `is_last_step`.
        """
        config = self.config
        noise_std = noise_stds["pulls"]
        offset_sums, norm_sums, count_sums = np.split(totals["pulls"][0], [-2, -1], axis=1)
        cluster_sizes = np.maximum(count_sums[:, 0] / MEMBER_COUNT_WEIGHT, MIN_MEMBER_COUNT)
        # This is 1 / size without noise. With noise, small clusters move less.
        component_count = offset_sums.shape[1]
        step_sizes = cluster_sizes / (cluster_sizes**2 + noise_std**2 * component_count / 2)
        centroids = state.centroids + state.clip_radius * offset_sums * step_sizes[:, None]

        min_size = max(config.min_cluster_size, config.cluster_size_z_threshold * noise_std)
        keep_mask = cluster_sizes > min_size
        keep_mask[np.argsort(-cluster_sizes)[: config.min_centroid_count]] = True
        if is_last_step:
            centroids = centroids[keep_mask]
        else:
            centroids[~keep_mask] = self._draw_replacements(centroids, cluster_sizes, keep_mask)

        mean_norm = norm_sums[keep_mask].sum() / OFFSET_NORM_WEIGHT / cluster_sizes[keep_mask].sum()
        mean_norm = float(np.clip(mean_norm, *config.mean_offset_norm_limits))
        clip_radius = state.clip_radius * (config.clip_radius_decay * mean_norm)
        return _KMeansState(centroids.astype(np.float32), clip_radius)

    def _draw_replacements(
        self, centroids: np.ndarray, cluster_sizes: np.ndarray, keep_mask: np.ndarray
    ) -> np.ndarray:
        """Return one new centroid for each one outside `keep_mask`, to split a large cluster."""
        weights = (cluster_sizes * keep_mask) ** 2
        replacement_count = int(np.sum(~keep_mask))
        parent_indices = self.leader_rng.choice(
            len(centroids), replacement_count, p=weights / weights.sum()
        )
        parents = centroids[parent_indices]
        return parents + self.leader_rng.normal(0, self.config.reinitialisation_std, parents.shape)
