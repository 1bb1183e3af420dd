"""The features of the GLM's additive stage.

Each additive feature is a function of one column, except in the random projection of a wide table.
"""

from dataclasses import dataclass

import numpy as np

from ....models.encoders import FeatureEncoder
from ....models.feature_maps import CosineBasis, LinearFeatures
from ..budget import MAX_ENCODED_FEATURES
from .feature_block import FeatureBlock, FeatureType

# The maximum number of cosine features, in total and for one numeric column.
MAX_COSINE_FEATURES = 200
COSINE_FEATURES_PER_COLUMN = 5
# The z-score beyond which a linear feature is soft-clipped.
TAIL_Z_THRESHOLD = 2.0
# That z-score under an identity link, where a linear trend should extrapolate much further.
LONG_TAIL_Z_THRESHOLD = 100.0
# The number of features in a random projection, and the most that `screen_features` selects.
REDUCED_FEATURE_COUNT = MAX_ENCODED_FEATURES // 2


@dataclass(frozen=True)
class AdditiveConfig:
    """The hyperparameters of the linear features."""

    # Numeric columns are assumed to share one unit if at least this number and this fraction of
    # them vary, and these two quantiles of their standard deviations differ by less than the ratio.
    shared_unit_min_column_count: int = 8
    shared_unit_min_column_fraction: float = 0.6
    shared_unit_quantile_levels: tuple[float, float] = (0.25, 0.9)
    shared_unit_max_std_ratio: float = 4
    # Their standard deviations are then capped at this multiple of the upper quantile.
    max_relative_std: float = 2
    # A column is sparse if at least this fraction of its values is zero.
    sparse_zero_fraction: float = 0.5


DEFAULT_ADDITIVE_CONFIG = AdditiveConfig()


def build_linear_features(
    encoder: FeatureEncoder,
    feature_indices: np.ndarray | None = None,
    tail_z_threshold: float = TAIL_Z_THRESHOLD,
    *,
    config: AdditiveConfig = DEFAULT_ADDITIVE_CONFIG,
) -> LinearFeatures:
    """Return a feature map that scales and soft-clips the outputs of `encoder`.

    Args:
        encoder: The feature encoder.
        feature_indices: The indices of the encoded features to use, or None for all.
        tail_z_threshold: The soft-clipping threshold of the numeric columns that are not sparse.
        config: The hyperparameters.
    """
    if feature_indices is None:
        feature_indices = np.arange(encoder.width)
    scales = _compute_relative_scales(encoder, config)
    # Sparse columns keep the default: their scale may be estimated from too few non-zero values.
    is_dense = encoder.marginals.zero_fractions < config.sparse_zero_fraction
    thresholds = np.full(encoder.width, TAIL_Z_THRESHOLD, np.float32)
    thresholds[np.flatnonzero(is_dense)] = tail_z_threshold
    return LinearFeatures(feature_indices, scales[feature_indices], thresholds[feature_indices])


def build_additive_features(
    encoder: FeatureEncoder,
    feature_indices: np.ndarray,
    tail_z_threshold: float,
    rng: np.random.Generator,
    *,
    config: AdditiveConfig = DEFAULT_ADDITIVE_CONFIG,
) -> list[FeatureBlock]:
    """Return linear features for `feature_indices`, and a cosine basis for the numeric ones.

    If `feature_indices` omits some encoded features, a third block holds a random projection of
    all of them, drawn from `rng`. The other arguments are those of `build_linear_features`.
    """
    linear_block = FeatureBlock.from_feature_map(
        build_linear_features(encoder, feature_indices, tail_z_threshold, config=config),
        np.ones(len(feature_indices)),
        FeatureType.LINEAR,
        encoder.source_column_indices[feature_indices],
    )
    numeric_indices = feature_indices[feature_indices < len(encoder.numeric_columns)]
    blocks = [linear_block, _build_cosine_block(numeric_indices)]
    if len(feature_indices) < encoder.width:
        projection = draw_random_projection(encoder.width, rng) / encoder.width**0.5
        all_features = build_linear_features(encoder, config=config)
        blocks.append(
            FeatureBlock.from_feature_map(all_features, projection, FeatureType.PROJECTION)
        )
    return blocks


def draw_random_projection(feature_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a Johnson-Lindenstrauss matrix, `(feature_count, REDUCED_FEATURE_COUNT)`, from `rng`."""
    signs = rng.choice([-1, 1], (feature_count, REDUCED_FEATURE_COUNT))
    return (signs / REDUCED_FEATURE_COUNT**0.5).astype(np.float32)


def _compute_relative_scales(encoder: FeatureEncoder, config: AdditiveConfig) -> np.ndarray:
    """Return a factor for each encoded feature, of shape `(encoder.width,)`.

    If the numeric columns appear to share one unit, the factors restore their relative standard
    deviations, which standardisation removed. All other factors are 1.
    """
    scales = np.ones(encoder.width, np.float32)
    positive_stds = encoder.scale[encoder.scale > 0]
    min_column_count = max(
        config.shared_unit_min_column_count,
        config.shared_unit_min_column_fraction * len(encoder.scale),
    )
    if len(positive_stds) < min_column_count:
        return scales
    lower_std, upper_std = np.quantile(positive_stds, config.shared_unit_quantile_levels)
    if upper_std < config.shared_unit_max_std_ratio * lower_std:
        relative_stds = np.minimum(encoder.scale / upper_std, config.max_relative_std)
        scales[: len(relative_stds)] = relative_stds / np.sqrt(np.mean(relative_stds**2))
    return scales


def _build_cosine_block(numeric_indices: np.ndarray) -> FeatureBlock:
    """Return cosines of the ranks of the columns `numeric_indices`, scaled down with frequency."""
    column_count = len(numeric_indices)
    order_count = min(MAX_COSINE_FEATURES // max(column_count, 1), COSINE_FEATURES_PER_COLUMN)
    column_indices = np.repeat(numeric_indices, order_count)
    orders = np.tile(np.arange(1, order_count + 1), column_count)
    basis = CosineBasis(column_indices, (np.pi * orders).astype(np.float32))
    scales = 2**0.5 / np.maximum(orders - 1, 1)
    feature_types = np.where(orders == 1, FeatureType.RANK, FeatureType.COSINE)
    return FeatureBlock.from_feature_map(basis, scales, feature_types, column_indices)
