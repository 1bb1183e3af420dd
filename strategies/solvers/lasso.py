"""An exact active-set solver for a positive definite quadratic plus an L1 penalty."""

import numpy as np

# Every step lowers the objective, so only rounding error could cycle until this limit.
MAX_STEPS_PER_WEIGHT = 100
# The relative tolerance of the optimality condition for a zero weight, |gradient| <= l1.
OPTIMALITY_TOLERANCE = 1e-12


def solve_lasso(
    hessian: np.ndarray,
    linear_term: np.ndarray,
    l1_penalty: float,
    initial_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the w, (node_count, output_count), that minimises w'Aw / 2 - b'w + l1 |w|.

    Args:
        hessian: A, positive definite, (node_count, node_count).
        linear_term: b, (node_count, output_count). Each column is a separate problem.
        l1_penalty: The coefficient l1 of the L1 norm.
        initial_weights: A warm start in the shape of the result. By default, zeros.
    """
    if not l1_penalty:
        return np.linalg.solve(hessian, linear_term)
    if initial_weights is None:
        initial_weights = np.zeros_like(linear_term)
    return np.column_stack(
        [
            _solve_lasso_column(hessian, column, l1_penalty, weights.copy())
            for column, weights in zip(linear_term.T, initial_weights.T, strict=True)
        ]
    )


def _solve_lasso_column(
    hessian: np.ndarray, linear_term: np.ndarray, l1_penalty: float, weights: np.ndarray
) -> np.ndarray:
    """Return the result of `solve_lasso` for one output, by an active set method.

    `linear_term` and the warm start `weights`, which may be overwritten, have shape (node_count,).
    """
    signs = np.sign(weights)
    for _ in range(MAX_STEPS_PER_WEIGHT * len(linear_term)):
        # With the signs fixed, the objective is quadratic in the active weights.
        active = np.flatnonzero(signs)
        candidate = np.zeros_like(weights)
        candidate[active] = np.linalg.solve(
            hessian[np.ix_(active, active)], (linear_term - l1_penalty * signs)[active]
        )
        sign_changes = np.flatnonzero(candidate * signs < 0)
        if len(sign_changes):
            # Move towards the candidate until the first weight is zero, and deactivate it.
            step_lengths = weights[sign_changes] / (weights[sign_changes] - candidate[sign_changes])
            leaving_index = sign_changes[np.argmin(step_lengths)]
            weights += step_lengths.min() * (candidate - weights)
            weights[leaving_index] = 0
            signs[leaving_index] = 0
            continue
        # Activate the zero weight that violates its optimality condition most, if any does.
        weights = candidate
        negative_gradient = np.where(signs == 0, linear_term - hessian @ weights, 0)
        entering_index = np.argmax(np.abs(negative_gradient))
        if abs(negative_gradient[entering_index]) <= l1_penalty * (1 + OPTIMALITY_TOLERANCE):
            break
        signs[entering_index] = np.sign(negative_gradient[entering_index])
    return weights
