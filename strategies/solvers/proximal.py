"""One representation of the hinge loss, Huber loss and L1 penalty, and its proximal operator."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...core.errors import Outcome, RunFailed

# The range of the temporary smoothing of a non-smooth term, relative to the squared norm of the
# term's row in the design matrix. The method of multipliers removes the smoothing's bias.
MAX_SMOOTHING = 1e-6
MIN_SMOOTHING = 1e-13
# Keeps the smoothing positive for a row of zeros.
SMOOTHING_EPSILON = 1e-100
# The smoothing is divided by SMOOTHING_REDUCTION_FACTOR after every this many multiplier updates.
SMOOTHING_REDUCTION_INTERVAL = 5
SMOOTHING_REDUCTION_FACTOR = 10
MAX_NEWTON_STEPS = 20_000
# After this many multiplier updates, only rounding error still changes the solution.
MAX_MULTIPLIER_UPDATES = 150
# The squared relative norm at or below which a Newton step has converged.
SQUARED_STEP_TOLERANCE = 1e-22
# A term's curvature is capped at its slope range times the square of this, or one row would
# dominate ADMM's residual.
MAX_CURVATURE_RATIO = 300


@dataclass(frozen=True)
class LossTerms:
    """A sum of piecewise linear or quadratic terms, each in its dual (conjugate) form.

    With the residuals r = `targets` - `design_matrix` @ w, term i is the maximum of
    s r[i] - `smoothing_weights`[i] s^2 / 2 over slopes s from `min_slopes`[i] to `max_slopes`[i].
    `design_matrix` is (term_count, node_count), and the other arrays are (term_count,).
    """

    design_matrix: np.ndarray
    targets: np.ndarray
    min_slopes: np.ndarray
    max_slopes: np.ndarray
    smoothing_weights: np.ndarray

    @classmethod
    def from_huber_loss(cls, h: np.ndarray, y: np.ndarray, delta: float) -> Self:
        """Return the Huber loss, of width `delta`, for hidden outputs `h` and targets `y`.

        `h` is (row_count, node_count), and `y` is (row_count,).
        """
        ones = np.ones(len(h))
        return cls(h, y, -delta * ones, delta * ones, ones)

    @classmethod
    def from_hinge_loss(cls, h: np.ndarray, in_class: np.ndarray) -> Self:
        """Return the one-vs-rest hinge loss for hidden outputs `h` and 0/1 labels `in_class`.

        `h` is (row_count, node_count), and `in_class` is (row_count,).
        """
        return cls(h, 2 * in_class - 1, in_class - 1, in_class, np.zeros(len(h)))

    @classmethod
    def from_l1_penalty(cls, node_count: int, strength: float) -> Self:
        """Return `strength` times the L1 norm of `node_count` weights."""
        zeros = np.zeros(node_count)
        return cls(np.eye(node_count), zeros, zeros - strength, zeros + strength, zeros)

    @classmethod
    def from_terms(cls, loss_terms: Sequence[LossTerms]) -> Self:
        """Return the sum of `loss_terms`, which is the concatenation of their arrays."""
        arrays_by_field = zip(*(vars(terms).values() for terms in loss_terms), strict=True)
        return cls(*map(np.concatenate, arrays_by_field))

    def compute_smoothed_hessian(
        self, weights: np.ndarray, slopes: np.ndarray, smoothing: float
    ) -> np.ndarray:
        """Return a surrogate Hessian, (node_count, node_count), for use as a preconditioner.

        It is evaluated at `weights`, (node_count,), and their dual `slopes`, (term_count,). Terms
        at a non-smooth point get a curvature that increases as `smoothing` decreases.
        """
        slope_ranges = self.max_slopes - self.min_slopes
        bound_distances = np.minimum(slopes - self.min_slopes, self.max_slopes - slopes)
        relative_bound_distances = bound_distances / slope_ranges
        residuals = self.targets - self.design_matrix @ weights
        excess_residuals = np.abs(residuals - self.smoothing_weights * slopes)
        ratios = (relative_bound_distances + smoothing) / (excess_residuals + smoothing)
        curvatures = slope_ranges * np.minimum(ratios, MAX_CURVATURE_RATIO) ** 2
        curvatures = curvatures / (1 + self.smoothing_weights * curvatures)
        return (self.design_matrix.T * curvatures) @ self.design_matrix


class ProximalOperator:
    """Maps a point to the x that minimises |x - point|^2 / 2 plus `terms`.

    It runs Newton's method with an exact line search inside the method of multipliers. Each call
    is warm-started from the last, so it costs a few matrix products if the set of terms at
    non-smooth points has not changed.

    Args:
        terms: The non-smooth terms.
        x: The initial solution, (node_count,).
        slopes: The initial multipliers, (term_count,). The attribute holds the latest ones.
    """

    def __init__(self, terms: LossTerms, x: np.ndarray, slopes: np.ndarray) -> None:
        self.terms = terms
        self.x = x
        self.slopes = slopes
        self._set_smoothing(MAX_SMOOTHING)

    def __call__(self, point: np.ndarray) -> np.ndarray:
        """Return the x that minimises |x - `point`|^2 / 2 plus `terms`. Both are (node_count,).

        Raises `RunFailed` if it does not converge within `MAX_NEWTON_STEPS`.
        """
        design_matrix = self.terms.design_matrix
        multiplier_update_count = 0
        for _ in range(MAX_NEWTON_STEPS):
            residuals = self.terms.targets - design_matrix @ self.x
            raw_slopes = (residuals + self._added_smoothing * self.slopes) / self._total_smoothing
            slopes = self._clip_slopes(raw_slopes)
            quadratic_mask = slopes == raw_slopes
            inverse_factor = self._get_inverse_hessian_factor(quadratic_mask)
            step = inverse_factor @ ((point + slopes @ design_matrix - self.x) @ inverse_factor)

            # The full step is exact if no term moves between its quadratic and linear pieces.
            slope_decreases = design_matrix @ step / self._total_smoothing
            new_slopes = self._clip_slopes(raw_slopes - slope_decreases)
            predicted_slopes = np.where(quadratic_mask, raw_slopes - slope_decreases, slopes)
            squared_scale = self.x @ self.x + point @ point
            has_converged = step @ step <= SQUARED_STEP_TOLERANCE * squared_scale
            if not (has_converged or np.array_equal(new_slopes, predicted_slopes)):
                step_length = self._find_step_length(raw_slopes, slope_decreases, step, point)
                self.x = self.x + step * step_length
                continue

            self.x = self.x + step
            self.slopes = new_slopes
            multiplier_update_count += 1
            if has_converged or multiplier_update_count > MAX_MULTIPLIER_UPDATES:
                return self.x
            if multiplier_update_count % SMOOTHING_REDUCTION_INTERVAL == 0:
                # Less smoothing is needed to separate nearly collinear rows.
                reduced_smoothing = self._relative_smoothing / SMOOTHING_REDUCTION_FACTOR
                self._set_smoothing(max(reduced_smoothing, MIN_SMOOTHING))
        raise RunFailed(
            "The loss could not be minimised. Raise lambda with `settings`.", Outcome.DIVERGED
        )

    def _set_smoothing(self, relative_smoothing: float) -> None:
        """Smooth each non-smooth term by `relative_smoothing` times its row's squared norm."""
        squared_norms = np.sum(self.terms.design_matrix**2, axis=1)
        self._relative_smoothing = relative_smoothing
        self._added_smoothing = np.where(
            self.terms.smoothing_weights, 0, relative_smoothing * squared_norms + SMOOTHING_EPSILON
        )
        self._total_smoothing = self.terms.smoothing_weights + self._added_smoothing
        # Reset the cached factor to the one for no quadratic terms.
        self._cached_quadratic_mask = np.zeros(len(squared_norms), bool)
        self._cached_inverse_factor = np.eye(len(self.x))

    def _clip_slopes(self, slopes: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(slopes, self.terms.min_slopes), self.terms.max_slopes)

    def _get_inverse_hessian_factor(self, quadratic_mask: np.ndarray) -> np.ndarray:
        """Return F, (node_count, node_count), such that FF' is the inverse Hessian.

        `quadratic_mask`, (term_count,), marks the terms that are in their quadratic piece. F is
        cached until the mask changes. A QR decomposition avoids forming the Gram matrix, which
        would square the condition number.
        """
        if not np.array_equal(quadratic_mask, self._cached_quadratic_mask):
            row_scales = np.sqrt(self._total_smoothing[quadratic_mask, None])
            scaled_rows = self.terms.design_matrix[quadratic_mask] / row_scales
            upper_factor = np.linalg.qr(np.vstack([scaled_rows, np.eye(len(self.x))]), mode="r")
            self._cached_quadratic_mask = quadratic_mask
            self._cached_inverse_factor = np.linalg.inv(upper_factor)
        return self._cached_inverse_factor

    def _find_step_length(
        self,
        raw_slopes: np.ndarray,
        slope_decreases: np.ndarray,
        step: np.ndarray,
        point: np.ndarray,
    ) -> float:
        """Return the multiple of `step`, from 0 to 1, that minimises the objective for `point`.

        At length t, the unclipped slopes are `raw_slopes` - t `slope_decreases`. The directional
        derivative is piecewise linear in t, so its root is found by bisection over breakpoints.
        """
        proximal_derivative = (self.x - point) @ step
        proximal_curvature = step @ step
        residual_decreases = slope_decreases * self._total_smoothing

        def compute_derivative(length: float) -> float:
            slopes = self._clip_slopes(raw_slopes - length * slope_decreases)
            return float(
                proximal_derivative + length * proximal_curvature - slopes @ residual_decreases
            )

        slope_bounds = [self.terms.min_slopes, self.terms.max_slopes]
        with np.errstate(divide="ignore", invalid="ignore"):
            breakpoints = (raw_slopes - slope_bounds) / slope_decreases
        interior_breakpoints = np.sort(breakpoints[(breakpoints > 0) & (breakpoints < 1)])
        breakpoints = np.concatenate([[0], interior_breakpoints, [1]])
        upper_index = bisect(breakpoints, 0, lo=1, hi=len(breakpoints) - 1, key=compute_derivative)
        bracket = breakpoints[upper_index - 1 : upper_index + 1]
        return float(np.interp(0, [compute_derivative(length) for length in bracket], bracket))
