"""Chooses the clip norms of a gradient query from released values."""

import math
from dataclasses import dataclass

import numpy as np

from ..preprocessing.target import TargetSummary
from .newton_config import NewtonConfig
from .newton_messages import SolverState


@dataclass(frozen=True)
class GradientClipping:
    """The clip norms of one Newton step.

    Attributes:
        multiplier: The factor, at least 1, that widens the clip norms. It is 1 under heavy noise.
        feature_norm: The clip norm of a row's whitened features.
        residual_norm: The clip norm of a row's residual.
        residual_attenuation: The factor by which clipping the residuals reduces the gradient.
    """

    multiplier: float
    feature_norm: float
    residual_norm: float
    residual_attenuation: float


def compute_clip_multiplier(
    signal_to_noise_ratio: float, effective_dof: float, output_count: int, max_multiplier: float
) -> float:
    """Return the factor, from 1 to `max_multiplier`, by which clip norms widen under light noise.

    It is the fourth root of `signal_to_noise_ratio` per parameter, for a model that has
    `effective_dof` degrees of freedom for each of its `output_count` outputs.
    """
    snr_per_parameter = signal_to_noise_ratio / effective_dof / output_count
    return float(np.clip(snr_per_parameter**0.25, 1, max_multiplier))


def choose_gradient_clipping(
    state: SolverState,
    target: TargetSummary,
    label_count: float,
    noise_multiplier: float,
    config: NewtonConfig,
) -> GradientClipping:
    """Return clip norms that widen as the signal-to-noise ratio increases.

    Args:
        state: The solver's state before the step.
        target: The target's family and scale.
        label_count: The noisy number of labelled rows.
        noise_multiplier: The gradient's noise standard deviation per unit of clip norm.
        config: The hyperparameters.
    """
    family = target.family
    snr_scale = config.regression_snr_scale
    if family.is_classification:
        snr_scale = config.classification_snr_scale
    effective_dof = float(state.whitened_variances.sum())
    signal_to_noise_ratio = label_count / (noise_multiplier * target.residual_scale) ** 2
    multiplier = compute_clip_multiplier(
        snr_scale * signal_to_noise_ratio,
        effective_dof,
        family.output_count,
        config.max_clip_multiplier,
    )
    typical_row_norm = math.sqrt(effective_dof / state.mean_curvature)
    feature_norm = config.feature_clip_scale * multiplier * typical_row_norm

    if family.is_classification:
        residual_norm = target.residual_scale * min(1, multiplier * state.mean_curvature**0.5)
        if family.output_count > 1:
            scale = config.multiclass_residual_clip_scale
            residual_norm = min(residual_norm, scale * multiplier * family.output_count**0.5)
        return GradientClipping(multiplier, feature_norm, residual_norm, 1.0)

    # Clipping gives the Huber loss, whose attenuation is known for normally distributed residuals.
    z_threshold = config.regression_residual_clip_scale * target.residual_scale * multiplier**1.5
    residual_norm = z_threshold * math.sqrt(state.dispersion * state.mean_curvature)
    attenuation = math.erf(z_threshold / math.sqrt(2))
    return GradientClipping(multiplier, feature_norm, residual_norm, attenuation)
