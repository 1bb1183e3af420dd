"""Selects one of the fitted stages, and its calibration slope, by noisy out-of-sample error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...communication.aggregation import Arrays
from ...models.numerics import compute_softmax
from ...privacy.dp.aggregator import Aggregator, NoiseStds
from ...privacy.dp.queries import OuterProductSum, Query
from .leader_messages import LeaderMessage, release_to_leader
from .preprocessing.target import TargetSummary
from .validation import ERROR_QUERY_DESCRIPTION, ValidationSet

# The multiples of the last stage's scores at which the error is measured.
CALIBRATION_SLOPES = np.array([0.5, 0.7, 1, 1.4, 2])
# Those errors are smoothed by a polynomial in the log slope, and evaluated on a grid.
SMOOTHING_POLYNOMIAL_DEGREE = 3
SLOPE_GRID_SIZE = 41


@dataclass(frozen=True)
class SelectionConfig:
    """The hyperparameters for selecting among the models that the training stages produce."""

    # An earlier stage is selected if its error is lower by this many standard errors, which
    # include the noise.
    z_threshold: float = 2.5
    # The prior standard deviation of the log of the calibration slope. The prior mean is 0.
    log_slope_prior_std: float = 0.15
    # In regression, the clip norm is widened by this multiple of the signal-to-noise ratio, up to
    # the maximum.
    clip_multiplier_scale: float = 0.01
    max_clip_multiplier: float = 5


DEFAULT_SELECTION_CONFIG = SelectionConfig()


@dataclass(frozen=True)
class StageSelection(LeaderMessage):
    """The result of `select_stage`.

    Attributes:
        stage_index: The index of the selected candidate.
        calibration_slope: Multiplies the difference between that candidate's scores and those of
            the first candidate, the constant model.
    """

    stage_index: int
    calibration_slope: float


async def select_stage(
    aggregator: Aggregator,
    candidates: Sequence[ValidationSet],
    target: TargetSummary,
    dispersion: float,
    mu_squared: float,
    *,
    config: SelectionConfig = DEFAULT_SELECTION_CONFIG,
) -> StageSelection:
    """Select and calibrate the last candidate, unless an earlier one is significantly better.

    Args:
        aggregator: Sums the errors over the peers.
        candidates: Each stage's out-of-sample scores for the same rows. The first is the constant
            model.
        target: The target's family and scale.
        dispersion: The residual variance.
        mu_squared: The budget.
        config: The hyperparameters.
    """
    family = target.family
    fallback = candidates[0]
    last = candidates[-1]
    rescaled = [fallback.blend_scores(last.scores, slope) for slope in CALIBRATION_SLOPES]
    errors = [
        family.compute_squared_errors(candidate.scores, candidate.y)
        for candidate in (*candidates[:-1], *rescaled)
    ]
    # The stages' errors are correlated, so their differences need a much smaller clip norm.
    last_errors = family.compute_squared_errors(last.scores, last.y)
    differences = np.column_stack(errors) - last_errors[:, None]

    clip_multiplier = 1.0
    if not family.is_classification:
        scaled_count = config.clip_multiplier_scale * last.row_sample.noisy_total_count
        clip_multiplier = scaled_count / aggregator.get_noise_multiplier(mu_squared)
        clip_multiplier = float(np.clip(clip_multiplier, 1, config.max_clip_multiplier))
    clip_norm = 2 * clip_multiplier * target.residual_scale * dispersion**0.5
    statistic = OuterProductSum(None, differences, clip_norm)

    # Only clipping and noise make a fit underconfident. Without them, a slope above 1 would reflect
    # the slight optimism of leave-one-out scores.
    max_slope = math.inf if aggregator.is_private else 1.0
    release = await release_to_leader(
        aggregator,
        "check",
        {"differences": Query(ERROR_QUERY_DESCRIPTION, last.row_sample, mu_squared, statistic)},
        partial(_select_from_totals, dispersion, max_slope, config),
        StageSelection.make_format(),
    )
    return release.message


def _select_from_totals(
    dispersion: float,
    max_slope: float,
    config: SelectionConfig,
    totals: Arrays,
    noise_stds: NoiseStds,
) -> StageSelection:
    """Select one of the candidate models, of which each training stage produced one.

    `totals` has each candidate's sum of squared errors, minus that of the last candidate.
    """
    noise_std = noise_stds["differences"]
    stage_differences, slope_differences = np.split(
        totals["differences"], [-len(CALIBRATION_SLOPES)]
    )
    # A difference d in mean squared error over n rows has a standard error of 2 * sqrt(d / n).
    standard_errors = np.sqrt(noise_std**2 + 4 * dispersion * np.abs(stage_differences))
    upper_bounds = stage_differences + config.z_threshold * standard_errors
    if np.any(upper_bounds < 0):
        return StageSelection(int(np.argmin(upper_bounds)), 1.0)

    log_slopes = np.linspace(
        math.log(CALIBRATION_SLOPES[0]), math.log(CALIBRATION_SLOPES[-1]), SLOPE_GRID_SIZE
    )
    coefficients = np.polyfit(
        np.log(CALIBRATION_SLOPES), slope_differences, SMOOTHING_POLYNOMIAL_DEGREE
    )
    log_likelihoods = -np.polyval(coefficients, log_slopes) / (2 * dispersion + noise_std)
    log_posteriors = log_likelihoods - (log_slopes / config.log_slope_prior_std) ** 2 / 2
    slope = math.exp(compute_softmax(log_posteriors) @ log_slopes)
    return StageSelection(len(stage_differences), min(slope, max_slope))
