"""Private k-means and the anchor features, without noise, on well-separated clusters."""

import asyncio
import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from peerfit.datasets.schema import Schema
from peerfit.datasets.table import make_numeric_table
from peerfit.privacy.dp.aggregator import (
    ExactAggregator,
    make_local_aggregator,
    make_local_all_reduce,
)
from peerfit.privacy.dp.noise_keys import NoiseKeySource
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto.features.anchor_graph import fit_anchor_features
from peerfit.strategies.auto.features.encoded_sample import EncodedSample
from peerfit.strategies.auto.features.feature_block import FeatureType
from peerfit.strategies.auto.features.kmeans import (
    DEFAULT_KMEANS_CONFIG,
    EmbeddedSample,
    fit_private_kmeans,
)
from peerfit.strategies.auto.features.pca import fit_private_pca
from peerfit.strategies.auto.preprocessing.encoder import fit_private_encoder

CLUSTER_COUNT = 4
ROW_COUNT = 800
MAX_ANCHOR_COUNT = 24
# The vertices of a regular tetrahedron on the unit sphere, which are 1.63 apart.
CENTRES = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / math.sqrt(3)
CLUSTER_STD = 0.05
CLUSTER_IDS = np.arange(ROW_COUNT) % CLUSTER_COUNT
ROW_SAMPLE = RowSample("all", np.arange(ROW_COUNT), ROW_COUNT)


class LateNoiseAggregator(ExactAggregator):
    """Reports overwhelming noise from the start of the last k-means release.

    A dropout likewise raises the noise level after the caller has built its query.
    """

    def __init__(self):
        super().__init__(make_local_all_reduce(), NoiseKeySource(bytes(32)))
        self.release_count = 0

    def get_unit_noise_std(self, mu_squared, partition):
        if self.release_count == DEFAULT_KMEANS_CONFIG.step_count:
            return ROW_COUNT
        return super().get_unit_noise_std(mu_squared, partition)

    async def execute_release(self, *arguments):
        self.release_count += 1
        return await super().execute_release(*arguments)


def draw_points(rng):
    return CENTRES[CLUSTER_IDS] + rng.normal(0, CLUSTER_STD, (ROW_COUNT, 3))


def fit_centroids(aggregator, seed):
    rng = np.random.default_rng(seed)
    points = draw_points(rng).astype(np.float32)
    sample = EmbeddedSample(ROW_SAMPLE, points, points.std(0))
    return asyncio.run(fit_private_kmeans(aggregator, sample, MAX_ANCHOR_COUNT, math.inf, rng))


async def compute_graph_features(x, rng):
    """Fit an encoder, PCA and anchors to `x`, and return its anchor graph features."""
    aggregator = make_local_aggregator()
    table = make_numeric_table(x)
    schema = Schema({column.name: "number" for column in table.columns}, "target")
    encoder_fit = await fit_private_encoder(aggregator, ROW_SAMPLE, table, schema, math.inf)
    encoder = encoder_fit.encoder
    encoded_features = encoder(table)
    sample = EncodedSample(ROW_SAMPLE, encoded_features)
    components = await fit_private_pca(aggregator, sample, encoder, math.inf, rng)
    block, _ = await fit_anchor_features(
        aggregator, sample, components, MAX_ANCHOR_COUNT, math.inf, rng
    )
    return block(encoded_features)[:, block.feature_types == FeatureType.GRAPH]


@pytest.mark.parametrize("seed", range(5))
def test_every_cluster_has_a_centroid_and_every_centroid_is_in_a_cluster(seed):
    distances = cdist(CENTRES, fit_centroids(make_local_aggregator(), seed))
    cluster_radius = 4 * CLUSTER_STD
    assert distances.min(1).max() < cluster_radius
    assert distances.min(0).max() < cluster_radius


@pytest.mark.parametrize("seed", range(5))
def test_leading_graph_features_separate_the_clusters(seed):
    rng = np.random.default_rng(seed)
    graph_features = asyncio.run(compute_graph_features(draw_points(rng), rng))

    # A graph with k components has k - 1 non-constant eigenfunctions that are constant on each.
    embedding = graph_features[:, : CLUSTER_COUNT - 1]
    means = np.array([embedding[index == CLUSTER_IDS].mean(0) for index in range(CLUSTER_COUNT)])
    max_radius = np.linalg.norm(embedding - means[CLUSTER_IDS], axis=1).max()
    min_separation_ratio = 4
    assert pdist(means).min() > min_separation_ratio * max_radius


def test_kmeans_uses_the_noise_level_at_the_time_of_the_release():
    min_count = DEFAULT_KMEANS_CONFIG.min_centroid_count
    assert len(fit_centroids(make_local_aggregator(), seed=0)) > min_count
    assert len(fit_centroids(LateNoiseAggregator(), seed=0)) == min_count
