"""Estimates the Hessian of the loss on the unsupervised sample, since it depends on no label.

The unsupervised sample is the rows used for statistics that need no label. Whitening decorrelates
the features and orders the resulting directions by decreasing expected curvature. The leading
block is the top-left square submatrix of the whitened Hessian, over the directions whose curvature
is measurable under the noise. The remaining directions are the tail, for which only a common scale
of the diagonal is measured. A Hessian-vector product needs far less noise than the matrix, and
captures the effect of correlated columns in the tail.

A curvature ratio is the true curvature along a direction, divided by the current estimate of it.
"""

import math
from dataclasses import dataclass

import numpy as np

from ....communication.aggregation import Arrays
from ....models.numerics import compute_row_norms, shrink_to_prior
from ....privacy.dp.aggregator import Aggregator, NoiseStds
from ....privacy.dp.queries import ClippedSum, GramMatrix, OuterProductSum, Query
from ....privacy.dp.sampling import RowSample

HESSIAN_QUERY_DESCRIPTION = "how the features vary together"
# Below this noise level in the mean Hessian, the whole matrix is measured.
NEGLIGIBLE_NOISE_STD = 1e-9
# Keeps the expected variance outside the leading block positive.
MIN_TAIL_VARIANCE = 1e-9
# A row's squared norm outside the leading block is clipped at this multiple of its expected value.
MAX_TAIL_RATIO = 4
# The two summary statistics, a row's clip weight and its scaled tail norm, are centred on these
# values. That halves their joint clip norm.
CLIP_WEIGHT_CENTRE = 0.75
TAIL_CENTRE = 0.3
SUMMARY_CLIP_NORM = 0.85


@dataclass(frozen=True)
class HessianConfig:
    """The hyperparameters of Hessian estimation."""

    # A direction is in the leading block if its expected curvature is at least this fraction of
    # the largest eigenvalue of the noise.
    min_signal_to_noise_ratio: float = 0.25
    # The limits of the Gram matrix's squared clip norm, relative to a typical row's squared norm.
    gram_clip_limits: tuple[float, float] = (1.1, 1000)
    # The fraction of each measurement's budget for its scalar statistics.
    scalar_budget_fraction: float = 0.12
    # In a Hessian-vector product, a row's projection is clipped at this many standard deviations.
    projection_clip_z: float = 1.2
    # The clip norm of a row's curvature ratios is this multiple of the signal-to-noise ratio,
    # within the limits.
    ratio_clip_scale: float = 0.2
    ratio_clip_limits: tuple[float, float] = (8, 1e4)
    # The prior standard deviations of a curvature ratio and of the tail's scale. Both have mean 1.
    ratio_prior_std: float = 0.4
    tail_scale_prior_std: float = 0.3
    # Limits on the noisy estimates.
    min_mean_clip_weight: float = 0.4
    min_tail_scale: float = 0.2
    min_curvature_ratio: float = 0.2
    min_product_curvature_ratio: float = 0.5


DEFAULT_HESSIAN_CONFIG = HessianConfig()


@dataclass(frozen=True)
class HessianEstimate:
    """An estimate of the whitened Hessian per row.

    Attributes:
        leading_block: The top-left submatrix, over the directions with the largest expected
            curvature, of shape `(block_size, block_size)`.
        noise_std: The standard deviation of the noise in each entry of the block.
        tail_diagonal_scale: The diagonal outside that block, as a multiple of its expected value.
    """

    leading_block: np.ndarray
    noise_std: float
    tail_diagonal_scale: float


@dataclass(frozen=True)
class HessianVectorProduct:
    """An estimate of the whitened Hessian per row, times a direction.

    Attributes:
        vector: The product, of shape `(feature_count,)`.
        noise_std: The standard deviation of the noise in each entry of `vector`.
        curvature_ratio: The true curvature along the direction, divided by the previous estimate.
    """

    vector: np.ndarray
    noise_std: float
    curvature_ratio: float


@dataclass
class HessianPostprocessor:
    """Converts the totals of a `HessianQueryBuilder`'s queries to estimates. It holds no rows.

    Each method takes the `totals` and their `noise_stds`, by query name.

    Attributes:
        row_count: The noisy size of the sample over all peers.
        is_private: Whether the totals have noise.
        config: The hyperparameters.
        mean_clip_weight: The mean factor by which clipping scales a row's features, from the last
            call of `estimate_hessian`.
    """

    row_count: float
    is_private: bool
    config: HessianConfig = DEFAULT_HESSIAN_CONFIG
    mean_clip_weight: float = 1.0

    def estimate_hessian(self, totals: Arrays, noise_stds: NoiseStds) -> HessianEstimate:
        """Return the Hessian from `build_hessian_queries` totals, and set `mean_clip_weight`."""
        config = self.config
        centres = (CLIP_WEIGHT_CENTRE, TAIL_CENTRE)
        mean_clip_weight, mean_tail_norm = totals["summary"] / self.row_count + centres
        self.mean_clip_weight = float(np.clip(mean_clip_weight, config.min_mean_clip_weight, 1))
        weighted_count = self.mean_clip_weight * self.row_count

        measured_scale = MAX_TAIL_RATIO * mean_tail_norm / self.mean_clip_weight
        standard_error = MAX_TAIL_RATIO * noise_stds["summary"] / self.row_count
        tail_scale = shrink_to_prior(
            measured_scale,
            standard_error**2,
            prior_mean=1,
            prior_variance=config.tail_scale_prior_std**2,
        )
        tail_scale = np.clip(tail_scale, config.min_tail_scale, MAX_TAIL_RATIO)

        noise_std = noise_stds["gram"] if self.is_private else 0
        leading_block = totals["gram"] / weighted_count
        return HessianEstimate(leading_block, noise_std / weighted_count, tail_scale)

    def estimate_product(self, totals: Arrays, noise_stds: NoiseStds) -> HessianVectorProduct:
        """Return the Hessian-vector product from the totals of `build_product_queries`."""
        (ratio,) = self.estimate_curvature_ratios(
            totals["ratios"] / self.mean_clip_weight, noise_stds["ratios"]
        )
        ratio = max(float(ratio), self.config.min_product_curvature_ratio)
        # Clipping a normally distributed projection reduces the product by this factor.
        attenuation = math.erf(self.config.projection_clip_z / math.sqrt(2 * ratio))
        divisor = self.mean_clip_weight * self.row_count * attenuation
        vector = totals["product"][:, 0] / divisor
        return HessianVectorProduct(vector, noise_stds["product"] / divisor, ratio)

    def estimate_curvature_ratios(self, ratio_sums: np.ndarray, noise_std: float) -> np.ndarray:
        """Return `ratio_sums / row_count`, shrunk towards 1 as the sums' `noise_std` increases."""
        ratios = shrink_to_prior(
            ratio_sums / self.row_count,
            (noise_std / self.row_count) ** 2,
            prior_mean=1,
            prior_variance=self.config.ratio_prior_std**2,
        )
        return np.maximum(ratios, self.config.min_curvature_ratio)


@dataclass
class HessianQueryBuilder:
    """Holds this peer's rows at the current weights, and builds the Hessian's queries.

    A row whose norm exceeds `clip_norm` is down-weighted. The weights depend on the features only
    (Mallows), so the proportion of a rare class stays unbiased.

    Attributes:
        aggregator: Provides the noise level.
        row_sample: The rows.
        whitened_features: Their features, of shape `(row_count, feature_count)`.
        curvatures: The second derivative of the loss at each row, of shape `(row_count,)`.
        clip_norm: The norm at which a row of `whitened_features` is clipped.
        config: The hyperparameters.
    """

    aggregator: Aggregator
    row_sample: RowSample
    whitened_features: np.ndarray
    curvatures: np.ndarray
    clip_norm: float
    config: HessianConfig = DEFAULT_HESSIAN_CONFIG

    def __post_init__(self) -> None:
        row_norms = compute_row_norms(self.whitened_features)
        self._clip_weights = self.clip_norm / np.maximum(row_norms, self.clip_norm)

    def build_hessian_queries(self, variances: np.ndarray, mu_squared: float) -> dict[str, Query]:
        """Return the queries that measure the whitened Hessian, costing `mu_squared` together.

        `variances` is the expected diagonal of the whitened Hessian, in decreasing order.

        "gram" measures its top-left submatrix (the leading block). "summary" sums the rows' clip
        weights and their scaled squared norms in the remaining directions.
        """
        row_scales = np.sqrt(self._clip_weights * self.curvatures).astype(np.float32)
        rows = self.whitened_features * row_scales[:, None]
        noise_multiplier = self.aggregator.get_noise_multiplier(mu_squared)
        relative_noise_std = noise_multiplier / self.row_sample.noisy_total_count
        block_size = self._choose_block_size(variances, relative_noise_std)

        block_variance = float(variances[:block_size].sum())
        clip_multiplier = (relative_noise_std * block_variance * block_size**0.5) ** -0.5 / 2
        clip_multiplier = np.clip(clip_multiplier, *self.config.gram_clip_limits)
        gram = GramMatrix(rows[:, :block_size], math.sqrt(block_variance * clip_multiplier))

        tail_variance = float(variances[block_size:].sum()) + MIN_TAIL_VARIANCE
        tail_ratios = compute_row_norms(rows[:, block_size:]) ** 2 / tail_variance
        tail_norms = np.minimum(tail_ratios, MAX_TAIL_RATIO) / MAX_TAIL_RATIO
        summary_terms = np.column_stack(
            [self._clip_weights - CLIP_WEIGHT_CENTRE, tail_norms - TAIL_CENTRE]
        )
        summary = OuterProductSum(None, summary_terms, SUMMARY_CLIP_NORM)

        scalar_fraction = self.config.scalar_budget_fraction
        return {
            "gram": self._make_query(gram, (1 - scalar_fraction) * mu_squared),
            "summary": self._make_query(summary, scalar_fraction * mu_squared),
        }

    def build_product_queries(
        self, projections: np.ndarray, mean_curvature: float, mu_squared: float
    ) -> dict[str, Query]:
        """Return queries for a Hessian-vector product and its curvature ratio.

        Args:
            projections: Each row's features times the direction, of shape `(row_count,)`. The
                direction is scaled so that the estimated curvature along it is 1.
            mean_curvature: The mean of `curvatures` over all peers.
            mu_squared: The budget of the two queries together.
        """
        coefficients = projections * self.curvatures
        bound = self.config.projection_clip_z * math.sqrt(mean_curvature)
        clipped_coefficients = self._clip_weights * np.clip(coefficients, -bound, bound)
        product = OuterProductSum(
            self.whitened_features, clipped_coefficients[:, None], self.clip_norm * bound
        )
        ratios = (self._clip_weights * coefficients * projections)[:, None]
        scalar_fraction = self.config.scalar_budget_fraction
        return {
            "product": self._make_query(product, (1 - scalar_fraction) * mu_squared),
            "ratios": self.build_curvature_ratio_query(ratios, scalar_fraction * mu_squared),
        }

    def build_curvature_ratio_query(self, ratios: np.ndarray, mu_squared: float) -> Query:
        """Return a query, costing `mu_squared`, that sums `ratios` `(row_count, ratio_count)`."""
        noise_multiplier = self.aggregator.get_noise_multiplier(mu_squared)
        row_count = self.row_sample.noisy_total_count
        clip_norm = self.config.ratio_clip_scale * row_count / noise_multiplier
        clip_norm = float(np.clip(clip_norm, *self.config.ratio_clip_limits))
        return self._make_query(OuterProductSum(None, ratios, clip_norm), mu_squared)

    def _choose_block_size(self, variances: np.ndarray, relative_noise_std: float) -> int:
        """Return the number of leading directions whose curvature is measurable under the noise."""
        if relative_noise_std < NEGLIGIBLE_NOISE_STD:
            return len(variances)
        block_sizes = np.arange(1, len(variances) + 1)
        max_noise_eigenvalues = relative_noise_std * variances.cumsum() * np.sqrt(2 * block_sizes)
        is_measurable = variances > self.config.min_signal_to_noise_ratio * max_noise_eigenvalues
        return max(int(is_measurable.sum()), 1)

    def _make_query(self, statistic: ClippedSum, mu_squared: float) -> Query:
        return Query(HESSIAN_QUERY_DESCRIPTION, self.row_sample, mu_squared, statistic)
