"""Principal components from a noisy Gram matrix (Dwork, Talwar, Thakurta and Zhang, 2014)."""

from dataclasses import dataclass, field

import numpy as np

from ....communication.aggregation import Arrays
from ....models.encoders import FeatureEncoder
from ....models.feature_maps import LinearFeatures
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import GramMatrix, Query
from ..budget import MAX_ENCODED_FEATURES
from ..leader_messages import LeaderMessage, describe_array, release_to_leader
from .additive import (
    DEFAULT_ADDITIVE_CONFIG,
    AdditiveConfig,
    build_linear_features,
    draw_random_projection,
)
from .encoded_sample import EncodedSample

CLUSTERING_QUERY_DESCRIPTION = "how the rows cluster"
# The value of a constant feature that is appended so that the Gram matrix contains the mean.
CONSTANT_FEATURE_VALUE = 0.3
# Small constants that keep an eigenvalue and a squared eigenvalue positive.
MIN_EIGENVALUE = 1e-12
MIN_SQUARED_EIGENVALUE = 1e-20


@dataclass(frozen=True)
class PcaConfig:
    """The hyperparameters of private PCA."""

    max_component_count: int = 20
    # A row's squared clip norm is this multiple of the signal-to-noise ratio, divided by the input
    # dimension to the power 1.5. The clip norm is within the limits, and a typical norm is 1.
    clip_scale: float = 0.1
    clip_norm_limits: tuple[float, float] = (0.75, 5)
    # A component's weight is the fraction of its eigenvalue that exceeds the largest discarded
    # one, at least `min_excess_fraction`, to the power `wiener_exponent`.
    min_excess_fraction: float = 0.01
    wiener_exponent: float = 0.75
    # A debiased eigenvalue is at least the largest eigenvalue of the noise divided by this.
    eigenvalue_floor_divisor: float = 20


DEFAULT_PCA_CONFIG = PcaConfig()


@dataclass(frozen=True)
class PrincipalComponents:
    """An affine embedding of the rows, scaled so that a typical point has norm 1.

    Attributes:
        linear_features: The input features.
        matrix: The projection, of shape `(feature_count, component_count)`.
        offset: Subtracted after the projection, of shape `(component_count,)`.
        component_stds: The standard deviation of each component, of shape `(component_count,)`.
        loadings: The change in each feature per standard deviation of each component, of shape
            `(feature_count, component_count)`.
    """

    linear_features: LinearFeatures
    matrix: np.ndarray
    offset: np.ndarray
    component_stds: np.ndarray
    loadings: np.ndarray


@dataclass(frozen=True)
class _ComponentsMessage(LeaderMessage):
    """The arrays of `PrincipalComponents`."""

    matrix: np.ndarray = field(metadata=describe_array("feature", "component", dtype=np.float32))
    offset: np.ndarray = field(metadata=describe_array("component", dtype=np.float32))
    component_stds: np.ndarray = field(metadata=describe_array("component", dtype=np.float32))
    loadings: np.ndarray = field(metadata=describe_array("feature", "component", dtype=np.float32))


async def fit_private_pca(
    aggregator: Aggregator,
    sample: EncodedSample,
    encoder: FeatureEncoder,
    mu_squared: float,
    public_rng: np.random.Generator,
    *,
    config: PcaConfig = DEFAULT_PCA_CONFIG,
    additive_config: AdditiveConfig = DEFAULT_ADDITIVE_CONFIG,
) -> PrincipalComponents:
    """Return the principal components of all peers' rows.

    Args:
        aggregator: Sums statistics over the peers.
        sample: The local rows and their encoding.
        encoder: The feature encoder.
        mu_squared: The privacy budget.
        public_rng: Draws the random projection that first reduces a wide input.
        config: The hyperparameters.
        additive_config: The hyperparameters of the linear features to which PCA is applied.
    """
    if encoder.width > MAX_ENCODED_FEATURES:
        sketch = draw_random_projection(encoder.width, public_rng)
    else:
        sketch = np.eye(encoder.width, dtype=np.float32)
    sketch_width = sketch.shape[1]
    linear_features = build_linear_features(encoder, config=additive_config)
    sketched_rows = linear_features(sample.encoded_features).T @ sketch / encoder.width**0.5
    constants = np.full(len(sample.encoded_features), CONSTANT_FEATURE_VALUE)

    row_count = sample.row_sample.noisy_total_count
    noise_multiplier = aggregator.get_noise_multiplier(mu_squared)
    squared_clip_norm = config.clip_scale * row_count / noise_multiplier / sketch_width**1.5
    clip_norm = float(np.clip(np.sqrt(squared_clip_norm), *config.clip_norm_limits))
    statistic = GramMatrix(np.column_stack([sketched_rows, constants]), clip_norm)
    query = Query(CLUSTERING_QUERY_DESCRIPTION, sample.row_sample, mu_squared, statistic)

    message_format = _ComponentsMessage.make_format(
        feature=encoder.width, component=min(config.max_component_count, sketch_width)
    )
    postprocessor = _GramPostprocessor(sketch, row_count, config)
    release = await release_to_leader(
        aggregator, "directions", {"gram": query}, postprocessor.compute_components, message_format
    )
    return PrincipalComponents(linear_features, **vars(release.message))


@dataclass(frozen=True)
class _GramPostprocessor:
    """Decomposes the released Gram matrix of `row_count` rows. It holds no private rows.

    The rows were first multiplied by `sketch`, of shape `(feature_count, sketch_width)`.
    """

    sketch: np.ndarray
    row_count: float
    config: PcaConfig

    def compute_components(self, totals: Arrays, noise_stds: NoiseStds) -> _ComponentsMessage:
        """Return the projection onto the leading eigenvectors of the rows' covariance matrix.

        The covariance is derived from the noisy Gram matrix `totals["gram"]`, whose noise has the
        standard deviation `noise_stds["gram"]`. The eigenvalues are corrected for that noise. A
        component is scaled down if its eigenvalue is close to the largest discarded one, and the
        projection is normalised so that the components' variances sum to 1.
        """
        config = self.config
        gram = totals["gram"] / self.row_count
        mean = gram[-1, :-1] / CONSTANT_FEATURE_VALUE
        covariance = gram[:-1, :-1] - np.outer(mean, mean)
        all_eigenvalues, all_eigenvectors = np.linalg.eigh(covariance)
        max_count = config.max_component_count
        eigenvalues = all_eigenvalues[::-1][:max_count]
        eigenvectors = all_eigenvectors[:, ::-1][:, :max_count]

        # A component that barely exceeds the discarded ones would only add noise to distances.
        bulk_eigenvalue = 0.0
        if len(all_eigenvalues) > max_count:
            bulk_eigenvalue = max(float(all_eigenvalues[-max_count - 1]), 0.0)
        excess_fractions = 1 - bulk_eigenvalue / np.maximum(eigenvalues, MIN_EIGENVALUE)
        weights = np.maximum(excess_fractions, config.min_excess_fraction) ** config.wiener_exponent

        # The noise alone has eigenvalues up to `noise_edge`, and biases larger ones upwards.
        noise_edge = noise_stds["gram"] / self.row_count * np.sqrt(2 * len(gram))
        debiased_squares = np.maximum(eigenvalues, 0) ** 2 - noise_edge**2
        min_square = noise_edge**2 / config.eigenvalue_floor_divisor**2 + MIN_SQUARED_EIGENVALUE
        # An eigenvalue is a variance, so the fourth root of its square is a standard deviation.
        stds = np.maximum(debiased_squares, min_square) ** 0.25
        gains = weights / np.linalg.norm(stds * weights)

        feature_count, sketch_width = self.sketch.shape
        typical_norm = feature_count**0.5
        directions = self.sketch @ eigenvectors
        return _ComponentsMessage(
            matrix=(directions * gains / typical_norm).astype(np.float32),
            offset=(mean @ eigenvectors * gains).astype(np.float32),
            component_stds=(stds * gains).astype(np.float32),
            loadings=(directions * stds * sketch_width / typical_norm).astype(np.float32),
        )
