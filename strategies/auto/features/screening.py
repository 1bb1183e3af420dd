"""Selects the encoded features of a wide table from which the GLM's features are built.

Screening keeps the features that, each on its own, correlate most with the residuals.
"""

from dataclasses import dataclass

import numpy as np

from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import OuterProductSum, Query
from ....privacy.dp.sampling import RowSample
from .additive import REDUCED_FEATURE_COUNT


@dataclass(frozen=True)
class ScreeningConfig:
    """The hyperparameters of feature screening."""

    # A feature is selected if its correlation with the residuals exceeds this z-score.
    z_threshold: float = 3.5
    # The lower bound on the number of selected features.
    min_feature_count: int = 5


DEFAULT_SCREENING_CONFIG = ScreeningConfig()


async def screen_features(
    aggregator: Aggregator,
    labelled_sample: RowSample,
    features: np.ndarray,
    residuals: np.ndarray,
    mu_squared: float,
    *,
    config: ScreeningConfig = DEFAULT_SCREENING_CONFIG,
) -> np.ndarray:
    """Return the sorted indices of the features that correlate most with the residuals.

    This is sure independence screening (Fan and Lv, 2008).

    Args:
        aggregator: Sums statistics over the peers.
        labelled_sample: The rows of `features` and `residuals`.
        features: Standardised features, of shape `(row_count, feature_count)`.
        residuals: The residuals, of shape `(row_count, output_count)`.
        mu_squared: The privacy budget.
        config: The hyperparameters.
    """
    feature_count = features.shape[1]
    output_count = residuals.shape[1]
    statistic = OuterProductSum(features, residuals, (feature_count * output_count) ** 0.5)
    query = Query("gradients of the loss", labelled_sample, mu_squared, statistic)
    totals = await aggregator.release_sums("screening", {"sums": query})

    null_variance = labelled_sample.noisy_total_count + aggregator.get_noise_std(query) ** 2
    squared_z_scores = np.sum(totals["sums"] ** 2, 1) / null_variance
    z_threshold = config.z_threshold + output_count**0.5 - 1
    significant_count = np.count_nonzero(squared_z_scores**0.5 > z_threshold)
    selected_count = int(
        np.clip(significant_count, config.min_feature_count, REDUCED_FEATURE_COUNT)
    )
    return np.sort(np.argsort(-squared_z_scores, kind="stable")[:selected_count])
