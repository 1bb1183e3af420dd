"""HDSSL's non-smooth objectives against scikit-learn's and SciPy's solvers."""

import numpy as np
import pytest
from reference_manifold import NODE_COUNT, RIDGE_PENALTY, ManifoldProblem
from scipy.optimize import least_squares
from sklearn.linear_model import lars_path
from sklearn.svm import LinearSVC

from peerfit.peers.local_runtime import run_jobs_locally

SOLVER_SETTINGS = [{}, {"solver": "masked"}]
MAX_RELATIVE_GAP = 1e-6


@pytest.mark.parametrize(
    "settings", [*SOLVER_SETTINGS, {"solver": "exact"}, {"drop": 0.2}], ids=str
)
@pytest.mark.parametrize("ridge", [0, RIDGE_PENALTY], ids=["l1", "elastic net"])
def test_l1_solution_matches_lars(settings, ridge):
    l1 = 0.1
    problem = ManifoldProblem(unlabelled_peers=[2])
    results = problem.run_federation(l1=l1, ridge=ridge, **settings)

    h = problem.compute_hidden_outputs(results[0])
    design, targets = problem.build_least_squares_system(h, ridge)
    # Scale the problem up, because LARS stops within an absolute tolerance of `alpha_min`.
    scale = 1e6
    _, _, coefficient_path = lars_path(
        design, scale * targets[:, 0], alpha_min=scale * l1 / len(design), method="lasso"
    )
    expected = coefficient_path[:, -1:] / scale
    assert problem.compute_max_relative_gap(results, expected) < MAX_RELATIVE_GAP
    assert np.array_equal(results[0].model.predictor.weights == 0, np.abs(expected) < 1e-12)
    assert (expected == 0).any()


@pytest.mark.parametrize("settings", SOLVER_SETTINGS, ids=str)
def test_large_l1_penalty_sets_all_weights_to_zero(settings):
    results = ManifoldProblem().run_federation(l1=1e4, **settings)
    assert not results[0].model.predictor.weights.any()


@pytest.mark.parametrize("settings", [*SOLVER_SETTINGS, {"trigger": True}], ids=str)
def test_huber_solution_matches_scipy(settings):
    delta = 0.2
    problem = ManifoldProblem(unlabelled_peers=[2])
    results = problem.run_federation(loss="huber", delta=delta, **settings)
    design, targets = problem.build_least_squares_system(problem.compute_hidden_outputs(results[0]))
    is_data_row = np.arange(len(design)) < len(problem.y)

    def compute_loss(squared_residuals):
        """Return the loss and its two derivatives: Huber on data rows, squared on penalty rows."""
        magnitudes = np.sqrt(squared_residuals) + 1e-100
        linear_piece = [
            2 * delta * magnitudes - delta**2,
            delta / magnitudes,
            -delta / (2 * magnitudes**3),
        ]
        quadratic_piece = [squared_residuals, np.ones(len(design)), np.zeros(len(design))]
        is_linear = is_data_row & (squared_residuals > delta**2)
        return np.where(is_linear, linear_piece, quadratic_piece)

    reference = least_squares(
        lambda weights: design @ weights - targets[:, 0],
        np.zeros(NODE_COUNT),
        jac=lambda _: design.copy(),
        loss=compute_loss,
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    )
    assert problem.compute_max_relative_gap(results, reference.x[:, None]) < MAX_RELATIVE_GAP
    min_gap_to_squared_loss = 1e-2
    assert problem.compute_max_relative_gap(results) > min_gap_to_squared_loss


@pytest.mark.parametrize("settings", SOLVER_SETTINGS, ids=str)
@pytest.mark.parametrize("class_count", [2, 3])
def test_hinge_solution_matches_liblinear(settings, class_count):
    ridge = 0.1
    problem = ManifoldProblem([30] * 4, class_count, unlabelled_peers=[2])
    jobs = problem.make_jobs(loss="hinge", ridge=ridge, **settings)
    results = run_jobs_locally(jobs)

    h = problem.compute_hidden_outputs(results[0])
    graph_rows = problem.build_graph_penalty_matrix(h)
    # After whitening, the ridge and the graph penalty together are |w|^2 / 2, as in an SVM.
    penalty_matrix = graph_rows.T @ graph_rows + ridge * np.eye(NODE_COUNT)
    whitening = np.linalg.inv(np.linalg.cholesky(penalty_matrix)).T
    whitened_h = h[problem.labelled_mask] @ whitening
    svm = LinearSVC(loss="hinge", fit_intercept=False, tol=1e-11, max_iter=10**6, random_state=0)
    coefficients = [svm.fit(whitened_h, y).coef_[0] for y in problem.y.T]
    expected = whitening @ np.transpose(coefficients)
    assert problem.compute_max_relative_gap(results, expected) < MAX_RELATIVE_GAP

    plan = jobs[0].plan
    centralised = plan.implementation.fit_centralised(results[0].model, problem.partitions, plan)
    assert problem.compute_max_relative_gap(results, centralised.weights) < MAX_RELATIVE_GAP
