"""The linear baselines, against NumPy references and on degenerate tables."""

import subprocess
import sys

import numpy as np
import pytest

from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.evaluation.baselines import (
    RIDGE_PENALTIES,
    fit_logistic_regression,
    fit_ridge_regression,
    predict_linear_baselines,
)

# (row_count, feature_count): two wide tables and a tall one.
TABLE_SHAPES = [(5, 30), (60, 200), (2000, 8)]
TEST_ROW_COUNT = 50


def make_regression_problem(row_count, feature_count):
    """Return training features, targets and test features, with collinear and constant columns."""
    rng = np.random.default_rng(row_count)
    total_count = row_count + TEST_ROW_COUNT
    x = rng.normal(size=(total_count, feature_count)) + rng.normal(1, 1, (total_count, 1))
    x[:, 2] = 7
    x[:, 3] = x[:, 4] + x[:, 5]
    y = x[:, 0] - 2 * x[:, 1] + rng.normal(size=total_count)
    return x[:row_count], y[:row_count], x[row_count:]


def prepend_intercept(x):
    return np.column_stack([np.ones(len(x)), x])


def predict_reference_ridge(x, y, x_test):
    """Solve the normal equations at each penalty, and predict with the least PRESS statistic."""
    design = prepend_intercept(x)
    penalty_matrix = np.diag([0] + [1] * x.shape[1])
    leave_one_out_errors = []
    predictions = []
    for penalty in RIDGE_PENALTIES:
        solution_matrix = np.linalg.solve(design.T @ design + penalty * penalty_matrix, design.T)
        weights = solution_matrix @ y
        leverages = np.einsum("ij,ji->i", design, solution_matrix)
        leave_one_out_errors.append(np.sum(((y - design @ weights) / (1 - leverages)) ** 2))
        predictions.append(prepend_intercept(x_test) @ weights)
    return predictions[np.argmin(leave_one_out_errors)]


def predict_reference_logistic(x, y, x_test, penalty):
    """Minimise the penalised log loss by Newton's method, and predict the classes that `y` has."""
    targets = y[:, None] == np.unique(y)
    class_count = targets.shape[1]
    if class_count == 2:
        penalty *= 2  # A binary model penalises the difference of the two softmax weight vectors.
    design = prepend_intercept(x)
    penalties = np.array([1e-8] + [penalty] * x.shape[1])
    weights = np.zeros((class_count, design.shape[1]))

    def compute_probabilities(design):
        exponentials = np.exp(design @ weights.T)
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    for _ in range(15):
        p = compute_probabilities(design)
        gradient = (p - targets).T @ design + penalties * weights
        blocks = [
            [(design.T * p[:, j] * ((j == k) - p[:, k])) @ design for k in range(class_count)]
            for j in range(class_count)
        ]
        hessian = np.block(blocks) + np.diag(np.tile(penalties, class_count))
        weights -= np.linalg.solve(hessian, gradient.ravel()).reshape(weights.shape)
    return compute_probabilities(prepend_intercept(x_test))


@pytest.mark.parametrize("shape", TABLE_SHAPES)
def test_ridge_regression_matches_normal_equations(shape):
    x, y, x_test = make_regression_problem(*shape)

    actual = fit_ridge_regression(x, y)(x_test)

    assert actual == pytest.approx(predict_reference_ridge(x, y, x_test), abs=1e-6)


@pytest.mark.parametrize("shape", TABLE_SHAPES)
@pytest.mark.parametrize("present_classes", [[0, 3], [0, 2, 3]])
@pytest.mark.parametrize("penalty", [1, 10])
def test_logistic_regression_matches_newton_with_absent_classes(shape, present_classes, penalty):
    class_count = 4
    x, scores, x_test = make_regression_problem(*shape)
    ranks = scores.argsort().argsort()
    y = np.array(present_classes)[ranks * len(present_classes) // len(x)]
    expected = np.zeros((TEST_ROW_COUNT, class_count))
    expected[:, present_classes] = predict_reference_logistic(x, y, x_test, penalty)

    actual = fit_logistic_regression(x, y, class_count, penalty)(x_test)

    assert actual == pytest.approx(expected, abs=0.005)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [(), ("a", "b", "c")])
@pytest.mark.parametrize(
    ("x", "y", "has_linear_baselines"),
    [
        pytest.param([[1, 2]], [1], False, id="one row"),
        pytest.param([[1, 2], [3, 4], [5, 7]], [1, 1, 1], False, id="constant labels"),
        pytest.param([[1, 2], [3, 5]], [0, 2], True, id="two rows"),
        pytest.param([[1, 2], [1, 2], [1, 2]], [0, 1, 1], True, id="constant features"),
        pytest.param([[1.7e308, 2], [1.6e308, 5], [1, 6]], [0, 1, 1], True, id="overflow"),
    ],
)
def test_degenerate_table_gives_finite_predictions(x, y, has_linear_baselines, classes):
    dataset = make_dataset_from_arrays("table", np.array(x, float), np.array(y), classes)

    predictions = predict_linear_baselines(dataset, dataset.features, classes)

    assert (len(predictions) > 1) == has_linear_baselines
    for predicted in predictions:
        assert predicted.shape == ((len(y), len(classes)) if classes else (len(y),))
        assert np.isfinite(predicted).all()


def test_iteration_limit_and_many_classes_print_no_warning_in_threads():
    # A subprocess, because pytest replaces the warning filters.
    script = """
from multiprocessing.pool import ThreadPool
import numpy as np
from peerfit.evaluation import baselines

baselines.LOGISTIC_MAX_ITERATIONS = 1
x = np.random.default_rng(0).normal(size=(30, 4))
with ThreadPool(4) as pool:
    pool.starmap(baselines.fit_logistic_regression, [(x, np.arange(30) % 20, 20, 1.0)] * 40)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert process.stderr == ""
    assert process.returncode == 0
