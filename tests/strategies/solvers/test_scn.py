"""The centralised stochastic configuration network against a reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
from reference_scn import (
    CONTRACTION_FACTORS,
    compute_hidden_outputs,
    compute_xi,
    fit_reference_scn,
    get_node_parameters,
    solve_mean_teacher,
    solve_ridge,
)

from peerfit.models.rvfl import Sigmoids
from peerfit.strategies.solvers.scn import IncrementalSolver, ScnBuilder, fit_scn
from peerfit.strategies.solvers.scn_objectives import (
    MeanTeacherObjective,
    StackedObjective,
    SupervisedObjective,
    add_gaussian_noise,
    add_impulse_noise,
)

FEATURE_COUNT = 4
CLASS_COUNT = 3
RIDGE = 0.5
BUILDER = ScnBuilder(
    labelled_count=60,
    max_node_count=12,
    ridge=RIDGE,
    tolerance=1e-4,
    candidate_count=8,
    nodes_per_round=1,
)


def make_classification_data(seed, row_count=60):
    """Return standard normal features, and one-hot labels that depend non-linearly on them."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, FEATURE_COUNT))
    scores = np.sin(x @ rng.standard_normal((FEATURE_COUNT, CLASS_COUNT)))
    return x, np.eye(CLASS_COUNT)[np.argmax(scores, axis=1)]


@pytest.mark.parametrize("seed", range(3))
def test_growth_by_single_nodes_matches_reference_algorithm_1(seed):
    x, y = make_classification_data(seed)
    hidden, weights = fit_scn(SupervisedObjective(x, y), BUILDER, np.random.default_rng(seed))
    expected_nodes, expected_weights = fit_reference_scn(
        [(x, y)],
        BUILDER.max_node_count,
        BUILDER.candidate_count,
        RIDGE,
        np.random.default_rng(seed),
    )
    assert hidden.biases.tolist() == [bias for _, bias in expected_nodes]
    np.testing.assert_allclose(weights, expected_weights, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_each_node_of_a_batch_is_the_best_remaining_candidate_for_the_current_residual(seed):
    x, y = make_classification_data(seed, row_count=700)
    # With 7 candidates at each of 12 scales, all 84 fit in the shortlist.
    builder = replace(BUILDER, labelled_count=700, nodes_per_round=12, candidate_count=7)
    hidden, weights = fit_scn(SupervisedObjective(x, y), builder, np.random.default_rng(seed))

    candidates = builder.draw_candidates(FEATURE_COUNT, np.random.default_rng(seed))
    h = compute_hidden_outputs(x, get_node_parameters(hidden))
    remaining = dict(enumerate(compute_hidden_outputs(x, get_node_parameters(candidates)).T))
    for node_count, actual_bias in enumerate(hidden.biases):
        previous_h = h[:, :node_count]
        residuals = y - previous_h @ solve_ridge(previous_h, y, RIDGE)
        sort_keys = []
        for r in CONTRACTION_FACTORS:
            for index, candidate_outputs in remaining.items():
                xi = compute_xi(candidate_outputs, residuals, r, node_count + 1, RIDGE)
                if xi.min() >= 0:
                    scale_index = index // builder.candidate_count
                    sort_keys.append((r, scale_index, -xi.sum(), index))
        *_, best_index = min(sort_keys)
        assert actual_bias == candidates.biases[best_index]
        del remaining[best_index]
    np.testing.assert_allclose(weights, solve_ridge(h, y, RIDGE), atol=1e-9)


def test_growth_stops_at_the_first_node_that_meets_the_tolerance():
    x, _ = make_classification_data(0)
    y = np.tanh(x[:, :1])
    builder = replace(BUILDER, max_node_count=100, ridge=1e-6, tolerance=0.05, nodes_per_round=10)
    hidden, _ = fit_scn(SupervisedObjective(x, y), builder, np.random.default_rng(0))

    def compute_rmse(h):
        return np.sqrt(np.mean((y - h @ solve_ridge(h, y, builder.ridge)) ** 2))

    h = hidden(x)
    assert compute_rmse(h) <= builder.tolerance < compute_rmse(h[:, :-1])


@pytest.mark.parametrize("initial_node_count", [0, 7])
def test_incremental_solver_matches_direct_solve_of_non_symmetric_matrix(initial_node_count):
    rng = np.random.default_rng(initial_node_count)
    matrix = rng.standard_normal((30, 30)) + 6 * np.eye(30)
    moment = rng.standard_normal((30, 2))
    solver = IncrementalSolver(matrix, moment, initial_node_count)
    node_indices = list(range(initial_node_count))
    for node_index in rng.permutation(np.arange(initial_node_count, 30)):
        node_indices.append(node_index)
        expected = np.linalg.solve(matrix[np.ix_(node_indices, node_indices)], moment[node_indices])
        np.testing.assert_allclose(solver.add_node(node_index), expected, atol=1e-12)


def test_stacked_objective_is_rescaled_least_squares_with_zero_targets():
    x, y = make_classification_data(0)
    x_unlabelled, _ = make_classification_data(1, row_count=540)
    objective = StackedObjective(x, y, x_unlabelled)
    hidden, weights = fit_scn(objective, BUILDER, np.random.default_rng(0))

    h = compute_hidden_outputs(np.vstack([x, x_unlabelled]), get_node_parameters(hidden))
    stacked_y = np.vstack([y, np.zeros((len(x_unlabelled), CLASS_COUNT))])
    rows_per_label = len(h) / len(x)
    expected = rows_per_label * solve_ridge(h, stacked_y, rows_per_label * RIDGE)
    np.testing.assert_allclose(weights, expected, atol=1e-9)


def test_mean_teacher_weights_are_the_fixed_point_of_the_moving_average():
    x, y = make_classification_data(0)
    x_unlabelled, _ = make_classification_data(1, row_count=600)
    rng = np.random.default_rng(0)
    x_student = x_unlabelled + 0.1 * rng.standard_normal(x_unlabelled.shape)
    x_teacher = x_unlabelled + 0.1 * rng.standard_normal(x_unlabelled.shape)
    builder = replace(BUILDER, ridge=5, nodes_per_round=4)
    hidden, weights = fit_scn(MeanTeacherObjective(x, y, x_student, x_teacher), builder, rng)

    nodes = get_node_parameters(hidden)
    h = compute_hidden_outputs(x, nodes)
    h_student = compute_hidden_outputs(x_student, nodes)
    h_teacher = compute_hidden_outputs(x_teacher, nodes)
    expected = solve_mean_teacher(h, y, h_student, h_teacher, builder.ridge)
    np.testing.assert_allclose(weights, expected, atol=1e-8)
    supervised_weights = solve_ridge(h, y, builder.ridge)
    assert np.abs(weights - supervised_weights).max() > 0.01


def test_damping_applies_only_to_an_unstable_teacher_and_makes_it_converge():
    x, y = make_classification_data(0)
    x_student, _ = make_classification_data(1, row_count=600)
    hidden = Sigmoids.draw(FEATURE_COUNT, 6, np.random.default_rng(0))
    damped_builder = replace(BUILDER, is_damped=True)
    equations = MeanTeacherObjective(x, y, x_student, x_student).compute_normal_equations(hidden)
    _, damping = damped_builder.build_system_matrix(equations)
    assert damping == 1

    # Scaling up the teacher's inputs makes the undamped iteration diverge.
    x_teacher = 3 * x_student
    equations = MeanTeacherObjective(x, y, x_student, x_teacher).compute_normal_equations(hidden)
    undamped_matrix, _ = BUILDER.build_system_matrix(equations)
    assert np.linalg.eigvals(undamped_matrix).real.min() < 0
    _, damping = damped_builder.build_system_matrix(equations)
    h_student = np.sqrt(damping) * hidden(x_student)
    h_teacher = np.sqrt(damping) * hidden(x_teacher)
    expected = solve_mean_teacher(hidden(x), y, h_student, h_teacher, RIDGE)
    np.testing.assert_allclose(damped_builder.solve_output_weights(equations), expected, atol=1e-8)


@pytest.mark.parametrize(("noise_axis", "mean", "std"), [("columns", 0, 1), ("rows", 5, 3)])
def test_gaussian_and_impulse_noise_have_the_specified_distributions(noise_axis, mean, std):
    rng = np.random.default_rng(0)
    x = np.tile([2.0, 8.0], (2000, 20))
    noise = add_gaussian_noise(x, 0.1, noise_axis, rng) - x
    assert noise.mean() == pytest.approx(mean, abs=0.005)
    assert noise.std() == pytest.approx(0.1 * std, abs=0.005)

    corrupted = add_impulse_noise(x, 0.01, noise_axis, rng)
    is_replaced = corrupted != x
    assert is_replaced.mean() == pytest.approx(0.01, abs=0.002)
    assert set(corrupted[is_replaced]) == {mean}
