"""Synthetic rows that follow the released distributions, and therefore cost no privacy budget.

They provide initial estimates of statistics that are then measured with noise.
"""

import numpy as np

from ....models.encoders import EncodedFeatures, FeatureEncoder
from .pca import PrincipalComponents

SYNTHETIC_ROW_COUNT = 1500
# The standard deviation of points around an anchor, relative to that of each principal component.
ANCHOR_SCATTER_STD = 0.4
# At least this fraction of a feature's variance is independent of the principal components.
MIN_UNIQUE_VARIANCE_FRACTION = 0.02
# The code of a categorical column's most frequent category (see `FeatureEncoder.encode_arrays`).
MODAL_CATEGORY_CODE = 1


def generate_synthetic_features(
    encoder: FeatureEncoder,
    rng: np.random.Generator,
    principal_components: PrincipalComponents | None = None,
    anchors: np.ndarray | None = None,
) -> EncodedFeatures:
    """Return `SYNTHETIC_ROW_COUNT` encoded synthetic rows.

    Args:
        encoder: Provides each column's marginal distribution.
        rng: The source of all draws.
        principal_components: If given, each column is reordered to reproduce their correlations
            (Iman and Conover, 1982). Otherwise the columns are independent.
        anchors: If given with `principal_components`, the rows also cluster around these points,
            of shape `(anchor_count, component_count)`.
    """
    uniform_draws = rng.random((SYNTHETIC_ROW_COUNT, len(encoder.numeric_columns)))
    numeric_values = encoder.marginals.transform_uniform_draws(uniform_draws)

    # The indicators are those of missing values, followed by those of each categorical column.
    vocabulary_sizes = [len(buckets) for buckets in encoder.vocabulary_buckets]
    indicator_offsets = np.cumsum([len(encoder.columns_with_missing), *vocabulary_sizes])[:-1]
    missing_fractions, *frequencies_by_column = np.split(encoder.indicator_means, indicator_offsets)
    category_codes = np.empty((len(vocabulary_sizes), SYNTHETIC_ROW_COUNT), int)
    for index, frequencies in enumerate(frequencies_by_column):
        category_codes[index] = _draw_category_codes(frequencies, rng)

    if principal_components is not None:
        independent_features = encoder.encode_arrays(numeric_values, category_codes)
        latent_features = _sample_latent_features(
            independent_features, principal_components, anchors, rng
        )
        first_indicator_indices = len(encoder.numeric_columns) + indicator_offsets
        _reorder_columns(numeric_values, category_codes, latent_features, first_indicator_indices)

    missing_mask = rng.random((SYNTHETIC_ROW_COUNT, len(missing_fractions))) < missing_fractions
    numeric_values[:, encoder.columns_with_missing] += np.where(missing_mask, np.nan, 0)
    return encoder.encode_arrays(numeric_values, category_codes)


def _draw_category_codes(frequencies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one categorical column's codes from `rng`, of shape `(SYNTHETIC_ROW_COUNT,)`.

    Code `i + 1` has probability `frequencies[i]`, and code 0 (an unknown category) has the
    remaining probability. If the noisy `frequencies` sum to more than 1, they are normalised.
    """
    draws = rng.random(SYNTHETIC_ROW_COUNT) * max(frequencies.sum(), 1)
    return (np.searchsorted(frequencies.cumsum(), draws) + 1) % (len(frequencies) + 1)


def _sample_latent_features(
    independent_features: EncodedFeatures,
    principal_components: PrincipalComponents,
    anchors: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sample a factor model, of shape `(feature_count, SYNTHETIC_ROW_COUNT)`.

    Its factors are `principal_components`, and its variances those of `independent_features`.
    """
    component_stds = principal_components.component_stds
    scores = rng.normal(size=(SYNTHETIC_ROW_COUNT, len(component_stds)))
    if anchors is not None:
        centres = rng.choice(anchors, SYNTHETIC_ROW_COUNT)
        points = ANCHOR_SCATTER_STD * component_stds * scores + centres
        scores = (points - points.mean(0)) / points.std(0)

    loadings = principal_components.loadings
    variances = principal_components.linear_features(independent_features).var(1)
    unique_variances = variances - np.sum(loadings**2, 1)
    unique_stds = np.maximum(unique_variances, MIN_UNIQUE_VARIANCE_FRACTION * variances) ** 0.5
    unique_draws = rng.normal(size=(len(unique_stds), SYNTHETIC_ROW_COUNT))
    return loadings @ scores.T + unique_stds[:, None] * unique_draws


def _reorder_columns(
    numeric_values: np.ndarray,
    category_codes: np.ndarray,
    latent_features: np.ndarray,
    first_indicator_indices: np.ndarray,
) -> None:
    """Permute each column in place, so that its ranks match those of its latent feature.

    A categorical column is ranked by the indicator of its most frequent category, whose index in
    `latent_features` is in `first_indicator_indices`.
    """
    row_orders = latent_features.argsort(1)
    for index, column_values in enumerate(numeric_values.T):
        column_values[row_orders[index]] = np.sort(column_values)
    for codes, feature_index in zip(category_codes, first_indicator_indices, strict=True):
        if feature_index < len(row_orders):  # A trailing column may have no indicator.
            indicator_order = np.argsort(codes == MODAL_CATEGORY_CODE, kind="stable")
            codes[row_orders[feature_index]] = codes[indicator_order]
