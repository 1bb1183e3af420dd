"""Estimates the weight with which a tree ensemble is blended into a model, from validation errors.

All sums here are exact, so these functions require an aggregator without noise.
"""

from dataclasses import dataclass, replace

import numpy as np

from ....models.families import Family
from ....models.numerics import compute_softmax
from ....privacy.dp.aggregator import Aggregator
from ....privacy.dp.queries import Histograms, OuterProductSum, Query
from ..validation import ERROR_QUERY_DESCRIPTION, ValidationSet

# The grid of blend weights at which the validation error is evaluated.
BLEND_WEIGHTS = np.linspace(0, 1, 11)
# The clip norm of one row's errors, in units of the constant prediction's mean squared error.
ERROR_CLIP_NORM = 1e3
# The lower bound on a summed error, so that its logarithm is finite.
MIN_ERROR_SUM = 1e-9


@dataclass(frozen=True)
class BlendingConfig:
    """The hyperparameters of the posterior of a tree ensemble's weight in the model average."""

    # The mean and standard deviation of the normal prior on the blend weight.
    prior_mean: float = 0.35
    prior_std: float = 0.2
    # The GLM's priors were fitted on the validation rows, so its leave-one-out errors are
    # optimistic. The log-likelihood of n rows is therefore scaled by n / (n + this).
    optimism_discount_row_count: int = 2500


DEFAULT_BLENDING_CONFIG = BlendingConfig()


async def sample_holdout_set(
    aggregator: Aggregator, validation_set: ValidationSet, sample_rate: float
) -> ValidationSet:
    """Return a subset of `validation_set`, with each privacy unit sampled at `sample_rate`.

    `aggregator` draws the sample, and counts its rows over all peers.
    """
    row_sample = validation_set.row_sample
    (holdout_mask,) = aggregator.sampler.sample_bagging_masks(
        row_sample, 1, sample_rate, "held out"
    )
    holdout_sample = replace(row_sample, indices=row_sample.indices[holdout_mask])
    row_counter = Histograms(np.zeros((len(holdout_sample.indices), 1), int), bin_count=1)
    query = Query.make_exact(ERROR_QUERY_DESCRIPTION, holdout_sample, row_counter)
    totals = await aggregator.release_sums("held out", {"held": query})
    return ValidationSet(
        replace(holdout_sample, noisy_total_count=round(totals["held"].item())),
        validation_set.y[holdout_mask],
        validation_set.scores[holdout_mask],
    )


async def compute_blend_errors(
    aggregator: Aggregator,
    validation_set: ValidationSet,
    family: Family,
    other_scores: np.ndarray,
) -> np.ndarray:
    """Return the squared error, summed over all peers' rows, at each of `BLEND_WEIGHTS`.

    Args:
        aggregator: Sums the errors over the peers.
        validation_set: The local rows, with the scores of the current model.
        family: Defines the squared error.
        other_scores: The scores that get the blend weight, of shape `(row_count, output_count)`.
    """
    row_errors = []
    for blend_weight in BLEND_WEIGHTS:
        scores = validation_set.blend_scores(other_scores, blend_weight).scores
        row_errors.append(family.compute_squared_errors(scores, validation_set.y))
    statistic = OuterProductSum(None, np.column_stack(row_errors), ERROR_CLIP_NORM)
    query = Query.make_exact(ERROR_QUERY_DESCRIPTION, validation_set.row_sample, statistic)
    totals = await aggregator.release_sums("blend", {"errors": query})
    return np.maximum(totals["errors"], MIN_ERROR_SUM)


async def estimate_blend_weight(
    aggregator: Aggregator,
    validation_set: ValidationSet,
    family: Family,
    other_scores: np.ndarray,
    *,
    config: BlendingConfig = DEFAULT_BLENDING_CONFIG,
) -> float:
    """Return the posterior mean of the blend weight of `other_scores`, to two decimal places.

    `config` defines the prior. The other arguments are those of `compute_blend_errors`.
    """
    errors = await compute_blend_errors(aggregator, validation_set, family, other_scores)
    row_count = validation_set.row_sample.noisy_total_count
    effective_row_count = row_count**2 / (row_count + config.optimism_discount_row_count)
    log_likelihoods = -effective_row_count / 2 * np.log(errors)
    prior_z_scores = (BLEND_WEIGHTS - config.prior_mean) / config.prior_std
    posterior = compute_softmax(log_likelihoods - prior_z_scores**2 / 2)
    return round(float(posterior @ BLEND_WEIGHTS), 2)
