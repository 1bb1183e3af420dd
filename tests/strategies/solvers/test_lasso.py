"""The active-set lasso solver against its optimality conditions."""

import numpy as np
import pytest

from peerfit.strategies.solvers.lasso import solve_lasso


@pytest.mark.parametrize("seed", range(20))
def test_solution_satisfies_optimality_conditions(seed):
    l1_penalty = 0.5
    rng = np.random.default_rng(seed)
    h = rng.normal(size=(10, 15))
    linear_term = rng.normal(size=(15, 2))
    hessian = h.T @ h + 0.01 * np.eye(15)
    initial_weights = rng.normal(size=linear_term.shape)

    weights = solve_lasso(hessian, linear_term, l1_penalty, initial_weights)

    negative_gradient = linear_term - hessian @ weights
    is_active = weights != 0
    assert np.abs(negative_gradient).max() < l1_penalty + 1e-9
    assert negative_gradient[is_active] == pytest.approx(l1_penalty * np.sign(weights[is_active]))
