"""Denoising of a symmetric matrix that was released with Gaussian noise in each entry."""

import numpy as np

# The measurement is shrunk towards a multiple of the expected matrix. That multiple has a prior
# mean of 1, with this weight in units of `noise_edge**2 / size`, and is within the limits.
SCALE_PRIOR_WEIGHT = 12
SCALE_LIMITS = (0.2, 3)
# When the variance of the bulk is estimated, a squared eigenvalue is capped at this multiple of
# `noise_edge**2`.
MAX_BULK_SQUARE_RATIO = 1.2
# The lowest weight of the measurement, relative to the expected matrix.
MIN_MEASUREMENT_WEIGHT = 0.05


def denoise_symmetric_matrix(
    measured: np.ndarray, expected: np.ndarray, noise_edge: float
) -> np.ndarray:
    """Return a multiple of `expected`, plus the shrunk difference between `measured` and that.

    The noise is a Wigner matrix whose eigenvalues extend to `noise_edge`. Eigenvalues beyond the
    edge are shrunk as in Donoho and Feldman (2022), and the others linearly. All matrices have
    shape `(size, size)`.
    """
    scaled_expected = _estimate_scale(measured, expected, noise_edge) * expected
    eigenvalues, eigenvectors = np.linalg.eigh(measured - scaled_expected)
    bulk_squares: np.ndarray = np.minimum(eigenvalues**2, MAX_BULK_SQUARE_RATIO * noise_edge**2)
    noise_variance = noise_edge**2 / 4
    bulk_weight = max(1 - noise_variance / bulk_squares.mean(), MIN_MEASUREMENT_WEIGHT)
    spike_magnitudes = _compute_spike_magnitudes(eigenvalues, noise_edge)
    magnitudes: np.ndarray = np.maximum(spike_magnitudes, bulk_weight * np.abs(eigenvalues))
    scaled_eigenvectors: np.ndarray = eigenvectors * np.sign(eigenvalues) * magnitudes
    return scaled_expected + scaled_eigenvectors @ eigenvectors.T


def apply_diagonal_lower_bound(matrix: np.ndarray, lower_bounds: np.ndarray) -> np.ndarray:
    """Return `matrix`, raised so that `matrix - diag(lower_bounds)` is positive semi-definite.

    `matrix` is symmetric, of shape `(size, size)`. `lower_bounds` is positive, of shape `(size,)`.
    """
    root_bounds: np.ndarray = np.sqrt(lower_bounds)
    scales: np.ndarray = np.outer(root_bounds, root_bounds)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / scales)
    scaled_eigenvectors: np.ndarray = eigenvectors * np.maximum(eigenvalues, 1)
    return (scaled_eigenvectors @ eigenvectors.T) * scales


def _estimate_scale(measured: np.ndarray, expected: np.ndarray, noise_edge: float) -> float:
    """Return the ridge regression coefficient of `measured`, without its spikes, on `expected`."""
    eigenvalues, eigenvectors = np.linalg.eigh(measured - expected)
    spikes: np.ndarray = np.sign(eigenvalues) * _compute_spike_magnitudes(eigenvalues, noise_edge)
    bulk: np.ndarray = measured - (eigenvectors * spikes) @ eigenvectors.T
    prior_weight = SCALE_PRIOR_WEIGHT * noise_edge**2 / len(measured)
    inner_product = float(np.sum(bulk * expected))
    squared_norm = float(np.sum(expected**2))
    scale = (inner_product + prior_weight) / (squared_norm + prior_weight)
    return float(np.clip(scale, *SCALE_LIMITS))


def _compute_spike_magnitudes(eigenvalues: np.ndarray, noise_edge: float) -> np.ndarray:
    """Return the debiased absolute `eigenvalues`, which are 0 for those within `noise_edge`."""
    excess_squares: np.ndarray = np.maximum(eigenvalues**2 - noise_edge**2, 0)
    return np.sqrt(excess_squares)
