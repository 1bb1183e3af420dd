"""A Kalman filter that combines noisy gradients, which were measured at different weights.

Near the current weights w, the log-likelihood is approximated as quadratic, with Hessian -H. Every
noisy gradient is then a measurement of the same vector, gradient + H w.
"""

from dataclasses import dataclass

import numpy as np

# This multiple of the prior precision is added to the Hessian, to keep it invertible.
RELATIVE_RIDGE = 1e-5


@dataclass(frozen=True)
class QuadraticLikelihood:
    """The log-likelihood of weights v in information form: v' b - v' A v / 2.

    Attributes:
        information_matrix: A, of shape `(feature_count, feature_count)`.
        information_vector: b, of shape `(feature_count, output_count)`.
        gain_matrix: Maps a change in the gradient to the change in b. It has the shape of A.
    """

    information_matrix: np.ndarray
    information_vector: np.ndarray
    gain_matrix: np.ndarray


class GradientFilter:
    """Estimates the gradient of the log-likelihood at the current weights.

    Attributes:
        gradient: The estimate, of shape `(feature_count, output_count)`.
        covariance: The covariance of each output's error, `(feature_count, feature_count)`.
    """

    def __init__(self) -> None:
        self.gradient: np.ndarray = np.zeros((0, 0))
        self.covariance: np.ndarray = np.zeros((0, 0))

    def observe_gradient(
        self, inverse_whitener: np.ndarray, whitened_gradient: np.ndarray, noise_std: float
    ) -> None:
        """Update the estimate with a measurement, which may have more features than the last one.

        Args:
            inverse_whitener: The inverse of the whitening matrix, `(feature_count, feature_count)`.
            whitened_gradient: The measurement, of shape `(feature_count, output_count)`.
            noise_std: The standard deviation of the noise in each of its entries. If it is 0, the
                measurement replaces the estimate.
        """
        gradient = inverse_whitener @ whitened_gradient
        covariance = noise_std**2 * inverse_whitener @ inverse_whitener.T
        old_count = len(self.gradient)
        if noise_std != 0 and old_count > 0:
            innovation = self.gradient - gradient[:old_count]
            innovation_covariance = covariance[:old_count, :old_count] + self.covariance
            kalman_gain = np.linalg.solve(innovation_covariance, covariance[:old_count]).T
            gradient = gradient + kalman_gain @ innovation
            covariance = covariance - kalman_gain @ covariance[:old_count]
        self.gradient = gradient
        self.covariance = covariance

    def apply_step(
        self, hessian: np.ndarray, weight_update: np.ndarray, explained_variance: float
    ) -> None:
        """Predict the gradient after `weight_update`, using `hessian` (H).

        The process noise is proportional to `explained_variance`, the variance that the update
        adds to the scores, because the quadratic approximation is worse over a longer step.
        """
        self.gradient = self.gradient - hessian @ weight_update
        self.covariance = self.covariance + explained_variance * hessian

    def compute_likelihood(
        self,
        hessian: np.ndarray,
        weights: np.ndarray,
        dispersion: float,
        prior_variances: np.ndarray,
    ) -> QuadraticLikelihood:
        """Return the likelihood of the weights, allowing for sampling error and for the noise.

        Args:
            hessian: H, summed over the rows, of shape `(feature_count, feature_count)`.
            weights: The current weights, of shape `(feature_count, output_count)`.
            dispersion: The variance of the residuals.
            prior_variances: The prior variance of each feature's weights, which scales a ridge.
        """
        regularised_hessian = hessian + np.diag(RELATIVE_RIDGE / prior_variances)
        total_covariance = dispersion * regularised_hessian + self.covariance
        gain_matrix = np.linalg.solve(total_covariance, hessian).T
        gradient_at_zero = self.gradient + hessian @ weights
        return QuadraticLikelihood(
            information_matrix=gain_matrix @ hessian,
            information_vector=gain_matrix @ gradient_at_zero,
            gain_matrix=gain_matrix,
        )
