"""Unsupervised features from the clusters of the rows. An anchor is a k-means centroid.

The features are the principal components, a Nystrom map of a kernel to the anchors (Williams and
Seeger, 2001), and the eigenfunctions of an anchor graph (Liu, He and Chang, 2010).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ....communication.aggregation import Arrays
from ....models.feature_maps import AnchorFeatures
from ....models.numerics import (
    compute_anchor_weights,
    compute_laplace_kernel,
    compute_squared_distances,
)
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import GramMatrix, Query
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .encoded_sample import EncodedSample
from .feature_block import FeatureBlock, FeatureType
from .kmeans import DEFAULT_KMEANS_CONFIG, EmbeddedSample, KMeansConfig, fit_private_kmeans
from .pca import CLUSTERING_QUERY_DESCRIPTION, PrincipalComponents

# Added to the diagonal of the anchors' kernel matrix, to keep it positive definite.
KERNEL_RIDGE = 1e-3


@dataclass(frozen=True)
class AnchorConfig:
    """The hyperparameters of the features that are built from k-means centroids (anchors)."""

    kmeans: KMeansConfig = DEFAULT_KMEANS_CONFIG

    # The fraction of the budget for the graph. The rest is for k-means.
    graph_budget_fraction: float = 0.25
    # The clip norm of a row's vector of anchor weights.
    anchor_weight_clip_norm: float = 0.75
    # An edge weight below this many standard deviations of the noise is set to 0.
    edge_z_threshold: float = 2
    max_eigenfunction_count: int = 40
    # An eigenfunction's prior variance is proportional to its eigenvalue, at least the minimum, to
    # this power. Smoother functions are more likely to predict the target.
    min_eigenvalue: float = 0.05
    diffusion_exponent: float = 3


DEFAULT_ANCHOR_CONFIG = AnchorConfig()


@dataclass(frozen=True)
class _ScaleMessage(LeaderMessage):
    """The matrix that converts the activations of `AnchorFeatures` to GLM features."""

    scale: np.ndarray = field(metadata=describe_array("activation", "feature", dtype=np.float32))


async def fit_anchor_features(
    aggregator: Aggregator,
    sample: EncodedSample,
    principal_components: PrincipalComponents,
    max_anchor_count: int,
    mu_squared: float,
    public_rng: np.random.Generator,
    *,
    config: AnchorConfig = DEFAULT_ANCHOR_CONFIG,
) -> tuple[FeatureBlock, np.ndarray]:
    """Cluster the rows, and return features built from the centroids, and those centroids.

    The centroids (anchors) have shape `(anchor_count, component_count)`.

    Args:
        aggregator: Sums statistics over the peers.
        sample: The local rows and their encoding.
        principal_components: The embedding in which the rows are clustered.
        max_anchor_count: The limit on the number of anchors.
        mu_squared: The privacy budget.
        public_rng: The generator for `fit_private_kmeans`. The caller must not reuse it.
        config: The hyperparameters.
    """
    feature_map = AnchorFeatures(
        principal_components.linear_features,
        principal_components.matrix,
        principal_components.offset,
        anchors=np.zeros(0),
    )
    points = feature_map.compute_embedding(sample.encoded_features)
    anchors = await fit_private_kmeans(
        aggregator,
        EmbeddedSample(sample.row_sample, points, principal_components.component_stds),
        max_anchor_count,
        (1 - config.graph_budget_fraction) * mu_squared,
        public_rng,
        config=config.kmeans,
    )
    anchor_count, component_count = anchors.shape

    anchor_weights = compute_anchor_weights(compute_squared_distances(points, anchors))
    statistic = GramMatrix(anchor_weights, config.anchor_weight_clip_norm)
    graph_mu_squared = config.graph_budget_fraction * mu_squared
    query = Query(CLUSTERING_QUERY_DESCRIPTION, sample.row_sample, graph_mu_squared, statistic)
    postprocessor = _GraphPostprocessor(anchors, sample.row_sample.noisy_total_count, config)
    message_format = _ScaleMessage.make_format(
        activation=component_count + 2 * anchor_count, feature=None
    )
    release = await release_to_leader(
        aggregator, "anchor graph", {"links": query}, postprocessor.compute_scale, message_format
    )

    scale = release.message.scale
    eigenfunction_count = scale.shape[1] - component_count - anchor_count
    feature_types = np.repeat(
        [FeatureType.PROJECTION, FeatureType.NYSTROM, FeatureType.GRAPH],
        [component_count, anchor_count, eigenfunction_count],
    )
    feature_map = replace(feature_map, anchors=anchors)
    return FeatureBlock.from_feature_map(feature_map, scale, feature_types), anchors


@dataclass(frozen=True)
class _GraphPostprocessor:
    """Derives features from the released graph of `row_count` rows. It holds no private rows."""

    anchors: np.ndarray
    row_count: float
    config: AnchorConfig

    def compute_scale(self, totals: Arrays, noise_stds: NoiseStds) -> _ScaleMessage:
        """Return the block-diagonal matrix that converts anchor activations to GLM features.

        `totals["links"]` is the noisy adjacency matrix of the anchors, and `noise_stds["links"]` is
        its noise standard deviation. The blocks are for the principal components, the Nystrom map
        and the graph's eigenfunctions.
        """
        anchor_count, component_count = self.anchors.shape
        kernel = compute_laplace_kernel(compute_squared_distances(self.anchors, self.anchors))
        kernel = kernel + KERNEL_RIDGE * np.eye(anchor_count)
        nystrom_map = np.linalg.inv(np.linalg.cholesky(kernel)).T
        eigenfunctions = self._compute_eigenfunctions(totals["links"], noise_stds["links"])
        blocks = [np.eye(component_count), nystrom_map, eigenfunctions * self.row_count**0.5]
        return _ScaleMessage(_build_block_diagonal(blocks))

    def _compute_eigenfunctions(self, adjacency: np.ndarray, noise_std: float) -> np.ndarray:
        """Return the graph's smoothest functions, of shape `(anchor_count, function_count)`."""
        config = self.config
        # Most pairs of anchors share no row, so thresholding removes most of the noise.
        edge_threshold = config.edge_z_threshold * noise_std
        adjacency = adjacency * (adjacency > edge_threshold)
        root_degrees: np.ndarray = np.sqrt(adjacency.sum(1) + 1 + edge_threshold)
        degree_products = np.outer(root_degrees, root_degrees)
        # Subtract the trivial eigenvector, which corresponds to a constant function.
        normalised = adjacency / degree_products - degree_products / np.sum(root_degrees**2)

        eigenvalues, eigenvectors = np.linalg.eigh(normalised)
        max_count = config.max_eigenfunction_count
        eigenvalues = np.clip(eigenvalues[::-1][:max_count], config.min_eigenvalue, 1)
        eigenvectors = eigenvectors[:, ::-1][:, :max_count]
        diffusion_weights = eigenvalues**config.diffusion_exponent
        variance_fractions = diffusion_weights / np.sum(diffusion_weights)
        return eigenvectors / root_degrees[:, None] * np.sqrt(variance_fractions / eigenvalues)


def _build_block_diagonal(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the float32 block-diagonal matrix of `blocks`."""
    # Not `scipy.linalg.block_diag`: a peer would import `scipy.linalg` only for this call.
    grid = [[np.zeros((len(row), column.shape[1])) for column in blocks] for row in blocks]
    for index, block in enumerate(blocks):
        grid[index][index] = block
    return np.block(grid).astype(np.float32)
