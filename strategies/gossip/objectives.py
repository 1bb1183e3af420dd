"""Local objectives: one peer's term in the sum that all peers minimise together."""

from collections.abc import Callable
from dataclasses import replace
from typing import override

import numpy as np

from ...core.errors import Outcome, RunFailed
from ..solvers.proximal import LossTerms, ProximalOperator
from .iteration import compute_relative_change

# The weight of the previous preconditioner in the next. An abrupt decrease would amplify errors.
PRECONDITIONER_DECAY = 0.3
# The smoothing of the preconditioner halves at each update, from 1 down to this.
MIN_SMOOTHING = 1e-5
# Added to the preconditioner's diagonal, times its trace. With L1 and no ridge it may be singular.
PRECONDITIONER_RELATIVE_RIDGE = 1e-12
# Parameters of the proximal point method in `NonsmoothObjective.find_minimum`. The coefficient of
# its proximal term is the relative weight times the L1 penalty.
PROXIMAL_POINT_RELATIVE_WEIGHT = 1e-4
PROXIMAL_POINT_MAX_ITERATIONS = 2000
PROXIMAL_POINT_TOLERANCE = 1e-11

# Maps a linear term c to the w that minimises an objective minus c'w.
# Both are (node_count, output_count).
type Minimiser = Callable[[np.ndarray], np.ndarray]


class QuadraticObjective:
    """The objective w'Aw / 2 - b'w. Minimising the peers' sum solves sum(A) w = sum(b).

    Args:
        hessian: A, symmetric positive definite, (node_count, node_count).
        linear_term: b, (node_count, output_count).
    """

    has_piecewise_linear_loss = False

    def __init__(self, hessian: np.ndarray, linear_term: np.ndarray) -> None:
        self.hessian = hessian
        self.linear_term = linear_term

    def make_minimiser(self, hessian: np.ndarray) -> Minimiser:
        """Return a function from c to the minimiser of this objective minus c'w.

        `hessian` replaces A, so that the caller can include a quadratic penalty in it.
        """
        # Applying two triangular factors loses half as many digits as applying one inverse.
        inverse_factor = np.linalg.inv(compute_cholesky_factor(hessian))

        def minimise_objective(extra_linear_term: np.ndarray) -> np.ndarray:
            return inverse_factor.T @ (inverse_factor @ (self.linear_term + extra_linear_term))

        return minimise_objective

    def find_minimum(self) -> np.ndarray:
        """Return the weights, (node_count, output_count), that minimise this objective alone."""
        return self.make_minimiser(self.hessian)(np.zeros_like(self.linear_term))

    def update_preconditioner(self) -> np.ndarray | None:
        """Return the matrix on which to base ADMM penalties, or None to use `hessian`."""
        return None

    def with_quadratic_terms(
        self, hessian: np.ndarray, linear_term: np.ndarray
    ) -> QuadraticObjective:
        """Return a new objective with `hessian`, `linear_term` and any non-smooth terms."""
        return QuadraticObjective(hessian, linear_term)


def compute_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangular F with FF' = `matrix`, or raise `RunFailed` if there is none.

    Unlike an eigendecomposition it is unique, so peers with different CPUs get the same factor.
    """
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise RunFailed(
            "The run diverged: its system matrix is numerically singular. "
            "Raise lambda with `settings`.",
            Outcome.DIVERGED,
        ) from None


class NonsmoothObjective(QuadraticObjective):
    """A quadratic for one output, plus a hinge or Huber loss, an L1 penalty, or both.

    Each minimisation is warm-started from the previous one.

    Args:
        hessian: The quadratic's Hessian, (node_count, node_count).
        linear_term: The quadratic's linear term, (node_count, 1).
        loss: The loss terms, or None if the loss is part of the quadratic.
        l1_penalty: The coefficient of the weights' L1 norm.
    """

    def __init__(
        self,
        hessian: np.ndarray,
        linear_term: np.ndarray,
        loss: LossTerms | None,
        l1_penalty: float,
    ) -> None:
        super().__init__(hessian, linear_term)
        self.loss = loss
        self.l1_penalty = l1_penalty
        self.has_piecewise_linear_loss = loss is not None and not loss.smoothing_weights.any()
        terms = []
        if loss:
            terms.append(loss)
        if l1_penalty:
            terms.append(LossTerms.from_l1_penalty(len(hessian), l1_penalty))
        self.nonsmooth_terms = LossTerms.from_terms(terms)
        self._weights = np.zeros(len(hessian))
        self._slopes = np.zeros(len(self.nonsmooth_terms.design_matrix))
        self._preconditioner = np.zeros_like(hessian)
        self._smoothing = 1.0

    @override
    def make_minimiser(self, hessian: np.ndarray) -> Minimiser:
        # In the coordinates x = F'w, where FF' = `hessian`, the minimiser is a proximal operator.
        factor = compute_cholesky_factor(hessian)
        inverse_factor = np.linalg.inv(factor)
        whitened_terms = replace(
            self.nonsmooth_terms,
            design_matrix=self.nonsmooth_terms.design_matrix @ inverse_factor.T,
        )
        proximal_operator = ProximalOperator(whitened_terms, self._weights @ factor, self._slopes)

        def minimise_objective(extra_linear_term: np.ndarray) -> np.ndarray:
            point = inverse_factor @ (self.linear_term + extra_linear_term)[:, 0]
            self._weights = proximal_operator(point) @ inverse_factor
            self._slopes = proximal_operator.slopes
            if self.l1_penalty:
                # A weight whose L1 subgradient is strictly inside its bounds is exactly zero.
                l1_slopes = self._slopes[-len(hessian) :]
                self._weights[np.abs(l1_slopes) < self.l1_penalty] = 0
            return self._weights[:, None]

        return minimise_objective

    @override
    def update_preconditioner(self) -> np.ndarray:
        """Return a smoothed Hessian at the last minimiser. Each call halves the smoothing."""
        hessian = self.hessian + self.nonsmooth_terms.compute_smoothed_hessian(
            self._weights, self._slopes, self._smoothing
        )
        hessian += PRECONDITIONER_RELATIVE_RIDGE * np.trace(hessian) * np.eye(len(hessian))
        self._preconditioner = hessian + PRECONDITIONER_DECAY * self._preconditioner
        self._smoothing = max(self._smoothing / 2, MIN_SMOOTHING)
        return self._preconditioner

    @override
    def find_minimum(self) -> np.ndarray:
        # With L1 and no ridge the Hessian may be singular, so use the proximal point method.
        proximal_weight = PROXIMAL_POINT_RELATIVE_WEIGHT * self.l1_penalty
        minimise = self.make_minimiser(self.hessian + proximal_weight * np.eye(len(self.hessian)))
        weights = np.zeros_like(self.linear_term)
        for _ in range(PROXIMAL_POINT_MAX_ITERATIONS):
            previous_weights = weights
            weights = minimise(proximal_weight * previous_weights)
            change = compute_relative_change(weights - previous_weights, weights)
            if change < PROXIMAL_POINT_TOLERANCE:
                break
        return weights

    @override
    def with_quadratic_terms(
        self, hessian: np.ndarray, linear_term: np.ndarray
    ) -> NonsmoothObjective:
        return NonsmoothObjective(hessian, linear_term, self.loss, self.l1_penalty)
