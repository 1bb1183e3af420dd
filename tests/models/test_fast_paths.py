"""Tests of optimised numerical code against straightforward reference implementations."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from peerfit.models.encoders import MarginalDistributions
from peerfit.models.families import Multinomial
from peerfit.privacy.dp.queries import BinnedSums
from peerfit.strategies.solvers.graph_laplacian import iter_similarity_blocks


@pytest.mark.parametrize("row_count", [0, 7, 9000])
@pytest.mark.parametrize("quantile_count", [2, 10, 65])
def test_ranks_match_interp_with_ties_missing_values_and_outliers(row_count, quantile_count):
    rng = np.random.default_rng(quantile_count)
    quantiles = np.sort(rng.normal(0, [[0], [0.4], [1], [50]], (4, quantile_count)).round())
    values = rng.normal(0, [1, 1, 2, 80], (row_count, 4)).round(1)
    values[:3] = np.array([np.nan, 1e300, -1e300])[:row_count, None]
    levels = np.linspace(0, 1, quantile_count)
    expected = [
        np.interp(column_values, column_quantiles, levels)
        for column_values, column_quantiles in zip(values.T, quantiles, strict=True)
    ]
    actual = MarginalDistributions(quantiles, np.zeros(4)).compute_ranks(values)
    np.testing.assert_allclose(actual.T, expected, atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 5])
def test_multinomial_derivatives_match_softmax_formulas(class_count):
    rng = np.random.default_rng(class_count)
    family = Multinomial(rng.dirichlet(np.ones(class_count)))
    scores = rng.normal(size=(50, class_count - 1))
    y = rng.integers(class_count, size=50)
    scores[0] *= 1e4  # Overflows a softmax that does not subtract the maximum.
    probabilities = softmax(family.apply_inverse_link(scores), 1)
    expected_residuals = (np.eye(class_count)[y] - probabilities) @ family.contrasts
    expected_information = (1 - (probabilities**2).sum(1)) / family.gini_impurity

    residuals, fisher_information = family.compute_derivatives(scores, y)

    np.testing.assert_allclose(residuals, expected_residuals, atol=1e-9)
    np.testing.assert_allclose(fisher_information, expected_information, atol=1e-9)


@pytest.mark.parametrize("width", [1, 2, 5])
def test_binned_sums_match_one_hot_product_of_clipped_rows(width):
    row_count = 40_000
    bin_count = 7
    clip_norm = 1
    rng = np.random.default_rng(width)
    bins = rng.integers(-1, bin_count + 1, (row_count, 3))  # Includes out-of-range indices.
    values = rng.normal(size=(row_count, width))
    weights = rng.random(row_count)
    clipped = values * (weights / np.maximum(clip_norm, np.linalg.norm(values, axis=1)))[:, None]
    expected = [np.eye(bin_count)[column.clip(0, bin_count - 1)].T @ clipped for column in bins.T]
    actual = BinnedSums(bins, bin_count, values, clip_norm).compute_sum(weights)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("row_count", [3, 40, 700])
def test_knn_graph_matches_brute_force_neighbours(row_count):
    default_neighbour_count = 10
    x = 1000 + np.random.default_rng(row_count).normal(size=(row_count, 6))
    is_neighbour = cdist(x, x).argsort(1).argsort(1) <= default_neighbour_count
    [(_, similarity)] = iter_similarity_blocks(x, "knn")
    assert np.array_equal(similarity.toarray() != 0, is_neighbour | is_neighbour.T)
