"""Refits the GLM at one site, with that site's rows free of noise. Nothing is sent.

A site knows its own contribution to each noisy gradient. The remainder of the total is the other
peers' gradient plus their noise, and enters the likelihood as it did in the shared fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....models.families import Family
from .gradient_filter import GradientFilter, QuadraticLikelihood
from .newton_messages import SolverState, StateAfterLineSearch

# The lower bound on a row's curvature. Without it, one Newton step could flip the predictions for
# all confidently classified rows.
MIN_CURVATURE = 0.05


@dataclass(frozen=True)
class RefitConfig:
    """The hyperparameters of the local refit."""

    # The number of Newton iterations, and the factor on each step.
    iteration_count: int = 4
    damping: float = 0.8
    # In regression, the loss is linear (Huber) beyond this many residual standard deviations.
    huber_z_threshold: float = 3


DEFAULT_REFIT_CONFIG = RefitConfig()


@dataclass(frozen=True)
class NewtonStepRecord:
    """One Newton step of the shared fit, as observed by one peer.

    Attributes:
        state_before: The solver's state before the step.
        state_after: The solver's state after the line search.
        remote_gradient: The other peers' noisy, whitened gradient, of shape
            `(feature_count, output_count)`.
        noise_std: The standard deviation of the noise in each entry of `remote_gradient`.
    """

    state_before: SolverState
    state_after: StateAfterLineSearch
    remote_gradient: np.ndarray
    noise_std: float


def refit_local_weights(
    step_history: Sequence[NewtonStepRecord],
    remote_label_count: float,
    family: Family,
    features: np.ndarray,
    y: np.ndarray,
    *,
    config: RefitConfig = DEFAULT_REFIT_CONFIG,
) -> np.ndarray:
    """Return the posterior mode, of shape `(feature_count, output_count)`, given this site's rows.

    Args:
        step_history: All Newton steps of the shared fit, in order.
        remote_label_count: The estimated number of labelled rows at the other peers.
        family: The loss and the link function.
        features: This site's design matrix, of shape `(row_count, feature_count)`.
        y: This site's labels, of shape `(row_count,)`.
        config: The hyperparameters.
    """
    final_state = step_history[-1].state_after
    weights = final_state.weights
    dispersion = final_state.dispersion
    remote_likelihood = _estimate_remote_likelihood(step_history, remote_label_count)
    precision = remote_likelihood.information_matrix + np.diag(1 / final_state.prior_variances)
    for _ in range(config.iteration_count):
        residuals, curvatures = family.compute_derivatives(features @ weights, y)
        curvatures = np.maximum(curvatures, MIN_CURVATURE)
        row_weights = np.full(len(y), 1 / dispersion)
        if not family.is_classification:
            z_scores = np.abs(residuals[:, 0]) / np.sqrt(curvatures * dispersion)
            row_weights /= np.maximum(z_scores / config.huber_z_threshold, 1)
        local_gradient = features.T @ (row_weights[:, None] * residuals)
        local_hessian = (features.T * (row_weights * curvatures)) @ features
        gradient = remote_likelihood.information_vector - precision @ weights + local_gradient
        weights = weights + config.damping * np.linalg.solve(precision + local_hessian, gradient)
    return weights


def _estimate_remote_likelihood(
    step_history: Sequence[NewtonStepRecord], remote_label_count: float
) -> QuadraticLikelihood:
    """Replay `step_history` in a Kalman filter, to approximate the other peers' log-likelihood."""
    gradient_filter = GradientFilter()
    hessian = np.zeros(0)
    inverse_whitener = np.zeros(0)
    for step in step_history:
        before = step.state_before
        after = step.state_after
        if len(inverse_whitener) != len(before.whitening_matrix):  # Features were added.
            inverse_whitener = np.linalg.inv(before.whitening_matrix.astype(float))
        gradient_filter.observe_gradient(inverse_whitener, step.remote_gradient, step.noise_std)
        inverse_whitener = np.linalg.inv(after.whitening_matrix.astype(float))
        scaled_axes = remote_label_count * (inverse_whitener * after.whitened_variances)
        hessian = scaled_axes @ inverse_whitener.T
        weight_update = after.weights - before.weights
        gradient_filter.apply_step(
            after.curvature_ratio * hessian, weight_update, after.explained_variance
        )
    final_state = step_history[-1].state_after
    return gradient_filter.compute_likelihood(
        hessian, final_state.weights, final_state.dispersion, final_state.prior_variances
    )
