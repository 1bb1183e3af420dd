"""Tests of RVFL layers, the Lap-RVFL objective and similarity graphs against references."""

import numpy as np
import pytest
from scipy import optimize, sparse, special
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.neighbors import kneighbors_graph

from peerfit.core.errors import InputError
from peerfit.models.rvfl import Sigmoids
from peerfit.strategies.laplacian_settings import HorizontalLaplacianSettings
from peerfit.strategies.rows.laplacian import build_objectives
from peerfit.strategies.rows.standardising import StandardisedRows
from peerfit.strategies.solvers import graph_laplacian
from peerfit.strategies.solvers.graph_laplacian import (
    compute_laplacian_term,
    iter_similarity_blocks,
)

INPUT_COUNT = 3
NODE_COUNT = 12
L2_PENALTY = 0.1
HIDDEN_LAYER = Sigmoids.draw(INPUT_COUNT, NODE_COUNT, np.random.default_rng(0))


def fit_output_weights(x, y, labelled_mask, graph_penalty):
    settings = HorizontalLaplacianSettings(
        **{"nodes": NODE_COUNT, "lambda": L2_PENALTY, "eta": graph_penalty}
    )
    rows = StandardisedRows(x, y, labelled_mask)
    [objective] = build_objectives([rows], HIDDEN_LAYER, settings, 1)
    return objective.find_minimum()


def make_problem(row_count, output_count):
    """Return random inputs, random targets, and a mask that labels every second row."""
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, INPUT_COUNT))
    y = rng.normal(size=(row_count, output_count))
    return x, y, np.arange(row_count) % 2 == 0


def test_sigmoid_layer_matches_expit_including_extreme_inputs():
    layer = Sigmoids.draw(2, 5, np.random.default_rng(0))
    x = np.array([[0.3, -1], [1e9, 0]])
    expected = special.expit(x @ layer.weights + layer.biases)
    np.testing.assert_allclose(layer(x), expected, atol=1e-15)


@pytest.mark.parametrize("row_count", [8, 40], ids=["wide", "tall"])
def test_rvfl_equals_ridge_regression_on_labelled_rows(row_count):
    x, y, labelled_mask = make_problem(row_count, output_count=3)
    ridge = Ridge(L2_PENALTY, fit_intercept=False)
    expected = ridge.fit(HIDDEN_LAYER(x)[labelled_mask], y[labelled_mask]).coef_.T
    actual = fit_output_weights(x, y, labelled_mask, graph_penalty=0)
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("row_count", [8, 40], ids=["wide", "tall"])
def test_lap_rvfl_minimises_the_pairwise_objective(row_count):
    graph_penalty = 0.7
    x, y, labelled_mask = make_problem(row_count, output_count=1)
    activations = HIDDEN_LAYER(x)
    similarity = np.exp(-cdist(x, x, "sqeuclidean") / (2 * INPUT_COUNT))

    def compute_residuals(weights):
        outputs = activations @ weights
        normalised_outputs = outputs / np.sqrt(similarity.sum(axis=1))
        pair_differences = normalised_outputs[:, None] - normalised_outputs
        graph_residuals = np.sqrt(graph_penalty * similarity / 2) * pair_differences
        label_residuals = (outputs - y[:, 0])[labelled_mask]
        return np.r_[label_residuals, np.sqrt(L2_PENALTY) * weights, graph_residuals.ravel()]

    expected = optimize.least_squares(
        compute_residuals, np.zeros(NODE_COUNT), "3-point", xtol=1e-14, ftol=1e-14
    ).x
    actual = fit_output_weights(x, y, labelled_mask, graph_penalty)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-6)


def test_knn_laplacian_term_matches_scikit_learn_graph(monkeypatch):
    monkeypatch.setattr(graph_laplacian, "DENSE_GRAPH_ROW_THRESHOLD", 50)
    bandwidth = 1.5
    neighbour_count = 5
    x = np.random.default_rng(0).normal(size=(60, INPUT_COUNT))
    adjacency = kneighbors_graph(x, neighbour_count + 1, include_self=True).toarray()
    kernel = np.exp(-cdist(x, x, "sqeuclidean") / (2 * bandwidth**2))
    weights = np.maximum(adjacency, adjacency.T) * kernel
    degrees = weights.sum(axis=1)
    laplacian = (np.diag(degrees) - weights) / np.sqrt(np.outer(degrees, degrees))
    expected = HIDDEN_LAYER(x).T @ laplacian @ HIDDEN_LAYER(x)

    def compute_term(inputs, count):
        return compute_laplacian_term(inputs, HIDDEN_LAYER, "knn", bandwidth, count)

    for _ in range(2):  # The second iteration checks that a cached graph is not confused.
        actual = compute_term(x, neighbour_count)
        np.testing.assert_allclose(actual, expected, atol=1e-12)
        assert not np.allclose(compute_term(x, neighbour_count + 1), actual)
        assert not np.allclose(compute_term(x * 2, neighbour_count), actual)


def test_large_graph_is_sparse_and_has_high_neighbour_recall():
    max_edges_per_row = 20
    min_recall = 0.85
    x = np.random.default_rng(0).normal(size=(9000, INPUT_COUNT))
    x[:50] = x[50]  # Duplicate rows have zero distances.
    block_row_indices, blocks = zip(*iter_similarity_blocks(x), strict=True)
    graph = sparse.block_diag(blocks)
    exact_graph = kneighbors_graph(x[np.hstack(block_row_indices)], 10)
    assert graph.nnz < max_edges_per_row * len(x)
    assert np.isfinite(graph.data).all()
    assert (graph != 0).multiply(exact_graph).sum() > min_recall * exact_graph.sum()


def test_dense_graph_above_row_limit_is_rejected():
    x = np.zeros((graph_laplacian.MAX_DENSE_GRAPH_ROWS + 1, INPUT_COUNT))
    with pytest.raises(InputError, match="graph=knn"):
        compute_laplacian_term(x, HIDDEN_LAYER, "dense")
