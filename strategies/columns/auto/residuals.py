"""The label owner's residuals: its operand in the secure products with the guests' features.

In a private run, the base model and the clip norm are differentially private. Otherwise one label
could change every row's residual, and the sensitivity of a product would not hold.
"""

import math
from dataclasses import dataclass

import numpy as np

from ....datasets.schema import Schema
from ....models.encoders import FeatureEncoder, MarginalDistributions
from ....models.ensemble import StagedEnsemble
from ....models.numerics import clip_row_norms, compute_row_norms, shrink_to_prior
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.deferred_charges import DeferredCharges
from ....privacy.dp.queries import OuterProductSum, Query
from ....privacy.dp.sampling import RowSample
from ...auto.pipeline import AutoLearner
from ...auto.preprocessing.target import estimate_target_summary
from ...peer import Peer, public_rng
from ..alignment import VerticalSetup
from .config import ResidualConfig, VerticalConfig

BASE_MODEL_QUERY_DESCRIPTION = "a rough model of the labels"
RESIDUAL_SCALE_QUERY_DESCRIPTION = "the size of the errors"


@dataclass(frozen=True)
class ClippedResiduals:
    """The label owner's residuals, divided by their clip norm.

    Attributes:
        values: An array `(row_count, output_count)` over all of the label owner's rows. Each row
            has norm at most 1, and is zero if it has no label.
        std: The root mean square of a labelled entry, with noise in a private run. It is the only
            statistic of the residuals that is published to all peers.
    """

    values: np.ndarray
    std: float


async def compute_clipped_residuals(
    peer: Peer,
    setup: VerticalSetup,
    deferred_charges: DeferredCharges,
    local_model: StagedEnsemble | None,
    config: VerticalConfig,
) -> ClippedResiduals:
    """Fit a base model to the label owner's columns, and return its residuals. Nothing is sent.

    Args:
        peer: The label owner.
        setup: Its schema, labels and training rows.
        deferred_charges: Records the cost of the local releases.
        local_model: With `disclosure=open` (no differential privacy), its noise-free model, which
            serves as the base model. It must be None in a private run.
        config: The hyperparameters.
    """
    row_indices = setup.alignment.row_indices
    labelled_sample = _make_labelled_sample(setup.y[row_indices])
    labelled_rows = row_indices[labelled_sample.indices]
    base_model = await _fit_base_model(peer, setup, deferred_charges, local_model, config)
    base_scores = base_model.predict_raw(peer.data.features.take_rows(labelled_rows))
    residuals = base_model.family.compute_residuals(base_scores, setup.y[labelled_rows])
    output_count = residuals.shape[1]

    # The clip norm relative to the residuals' root mean square norm increases with the label count.
    residual_config = config.residuals
    effective_label_count = len(labelled_rows) * peer.mechanism.accountant.mu**2
    clip_multiplier = (effective_label_count / residual_config.clip_reference_labels) ** (1 / 3)
    clip_multiplier = np.clip(clip_multiplier, 1, residual_config.max_clip_multiplier)
    relative_clip_norm = residual_config.clip_scale * clip_multiplier

    # The scale is estimated twice, before and after clipping, with half of its budget each time.
    scale_mu_squared = config.budget.residual_scale_fraction * _get_residual_budget(peer, config)
    estimator = _RmsNormEstimator(
        deferred_charges.make_aggregator(), labelled_sample, scale_mu_squared / 2, residual_config
    )
    cap_per_output = residual_config.squared_norm_cap_multiplier * max(relative_clip_norm, 1) ** 2
    rms_norm = await estimator.estimate_rms_norm(
        residuals, max_squared_norm=cap_per_output * output_count, prior_mean=output_count
    )
    residuals = clip_row_norms(residuals / (relative_clip_norm * rms_norm))
    clipped_rms_norm = await estimator.estimate_rms_norm(
        residuals, max_squared_norm=1, prior_mean=1 / (1 + relative_clip_norm**2)
    )

    values = np.zeros((peer.data.row_count, output_count))
    values[labelled_rows] = residuals
    return ClippedResiduals(values, clipped_rms_norm / output_count**0.5)


async def fit_constant_model(
    aggregator: Aggregator, y: np.ndarray, schema: Schema, mu_squared: float
) -> StagedEnsemble:
    """Return a model that reads no column, and predicts the mean or the class frequencies.

    Args:
        aggregator: Releases the statistics of the labels.
        y: Values or class indices, `(row_count,)`, with NaN for unlabelled rows.
        schema: Provides the classes.
        mu_squared: The budget of those statistics.
    """
    labelled_sample = _make_labelled_sample(y)
    target = await estimate_target_summary(
        aggregator, labelled_sample, y[labelled_sample.indices], len(schema.classes), mu_squared
    )
    empty = np.zeros(0, int)
    empty_encoder = FeatureEncoder(
        numeric_columns=(),
        mean=empty,
        scale=empty,
        marginals=MarginalDistributions(quantiles=np.zeros((0, 2)), zero_fractions=empty),
        columns_with_missing=empty,
        categorical_columns=(),
        bucket_count=2,
        vocabulary_buckets=[],
        indicator_means=empty,
    )
    return StagedEnsemble.create_empty(empty_encoder, target.family, None)


@dataclass(frozen=True)
class _RmsNormEstimator:
    """Estimates root mean square row norms over `row_sample`, each at the cost `mu_squared`."""

    aggregator: Aggregator
    row_sample: RowSample
    mu_squared: float
    config: ResidualConfig

    async def estimate_rms_norm(
        self, rows: np.ndarray, max_squared_norm: float, prior_mean: float
    ) -> float:
        """Return the root of the noisy mean squared norm of `rows`, `(row_count, output_count)`.

        Each squared norm is capped at `max_squared_norm`. Their mean is shrunk towards `prior_mean`
        as the noise increases.
        """
        # Centring the terms halves their clip norm.
        centre = max_squared_norm / 2
        squared_norms = np.minimum(compute_row_norms(rows) ** 2, max_squared_norm)
        statistic = OuterProductSum(None, squared_norms[:, None] - centre, centre)
        query = Query(RESIDUAL_SCALE_QUERY_DESCRIPTION, self.row_sample, self.mu_squared, statistic)
        totals = await self.aggregator.release_sums("size", {"size": query})

        noisy_mean = totals["size"][0] / len(rows) + centre
        standard_error = self.aggregator.get_noise_std(query) / len(rows)
        prior_std = self.config.scale_prior_cv * prior_mean
        posterior_mean = shrink_to_prior(
            noisy_mean, standard_error**2, prior_mean=prior_mean, prior_variance=prior_std**2
        )
        return math.sqrt(max(posterior_mean, prior_mean / self.config.max_scale_reduction))


async def _fit_base_model(
    peer: Peer,
    setup: VerticalSetup,
    deferred_charges: DeferredCharges,
    local_model: StagedEnsemble | None,
    config: VerticalConfig,
) -> StagedEnsemble:
    """Return the model whose residuals the guests fit. See `compute_clipped_residuals`."""
    row_indices = setup.alignment.row_indices
    schema = setup.schema
    y = setup.y[row_indices]
    label_count = int(np.count_nonzero(~np.isnan(y)))
    has_enough_labels = (
        label_count * peer.mechanism.accountant.mu**2 > config.budget.min_labels_for_base_model
    )
    uses_columns = has_enough_labels and bool(schema.columns)
    mu_squared = (1 - config.budget.residual_scale_fraction) * _get_residual_budget(peer, config)
    # A separate accountant prevents the learner from spending the products' budget.
    aggregator = deferred_charges.reserve_budget(
        BASE_MODEL_QUERY_DESCRIPTION, "all" if uses_columns else "labelled", mu_squared
    )
    if local_model is not None:
        overfit_fraction = config.residuals.overfit_scale / label_count**0.5
        overfit_fraction = min(overfit_fraction, config.residuals.max_overfit_fraction)
        return local_model.apply_calibration(1 - overfit_fraction, 0)
    if not uses_columns:
        return await fit_constant_model(aggregator, y, schema, mu_squared)
    learner = AutoLearner(aggregator, public_rng(peer.plan, "rough"))
    result = await learner.fit_model(peer.data.features.take_rows(row_indices), y, schema)
    return result.predictor


def _get_residual_budget(peer: Peer, config: VerticalConfig) -> float:
    """Return the mu^2 for the base model and the residuals' scale together."""
    return (1 - config.budget.product_fraction) * peer.mechanism.accountant.mu**2


def _make_labelled_sample(y: np.ndarray) -> RowSample:
    """Return the sample of the rows in which `y` is not NaN."""
    indices = np.flatnonzero(~np.isnan(y))
    return RowSample("labelled", indices, len(indices))
