"""The learner's numerical components, compared with independent reference computations."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax
from scipy.stats import norm

from peerfit.models.encoders import BIN_COUNT, EncodedFeatures
from peerfit.models.families import Gaussian, Multinomial
from peerfit.models.feature_maps import InteractionFeatures
from peerfit.models.numerics import shrink_to_prior
from peerfit.models.trees import ObliviousTrees
from peerfit.strategies.auto.features.feature_block import FeatureType
from peerfit.strategies.auto.glm.hessian import HessianEstimate, HessianVectorProduct
from peerfit.strategies.auto.glm.leave_one_out import compute_loo_corrections
from peerfit.strategies.auto.glm.local_refit import (
    NewtonStepRecord,
    RefitConfig,
    refit_local_weights,
)
from peerfit.strategies.auto.glm.newton_messages import SolverState, StateAfterLineSearch
from peerfit.strategies.auto.glm.posterior import Posterior, PosteriorConfig
from peerfit.strategies.auto.trees.split_criterion import BayesianSplitCriterion, GradientHistogram

LOCAL_ROW_COUNT = 40


def make_linear_posterior(row_count, gram_estimate, **config_fields):
    """Return a single-output posterior with an intercept and one linear feature per column."""
    column_count = len(gram_estimate) - 1
    config = PosteriorConfig(**config_fields)
    posterior = Posterior(column_count, 1, row_count, signal_variance=1.0, config=config)
    feature_types = np.full(column_count, FeatureType.LINEAR)
    posterior.add_features(feature_types, np.arange(column_count), gram_estimate)
    return posterior


def fit_ridge(x, y, penalties):
    return np.linalg.solve(x.T @ x + np.diag(penalties), x.T @ y)


@pytest.mark.parametrize("class_priors", [[0.97, 0.03], [0.5, 0.3, 0.2], [0.25] * 4])
def test_multinomial_residuals_equal_the_log_likelihood_gradient(class_priors):
    family = Multinomial(np.array(class_priors))
    rng = np.random.default_rng(0)

    def compute_log_likelihood(scores, label):
        return log_softmax(family.apply_inverse_link(scores[None]))[0, label]

    step_size = np.sqrt(np.finfo(float).eps)
    for label, scores in enumerate(rng.normal(size=(len(class_priors), family.output_count))):
        expected = approx_fprime(scores, compute_log_likelihood, step_size, label)
        (actual,) = family.compute_residuals(scores[None], np.array([label]))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_shrinkage_equals_the_numerically_integrated_posterior_mean(seed):
    rng = np.random.default_rng(seed)
    estimate, prior_mean = rng.normal(size=2)
    noise_std, prior_std = rng.uniform(0.2, 2, 2)
    grid = np.linspace(-20, 20, 4001)
    densities = norm.pdf(grid, prior_mean, prior_std) * norm.pdf(estimate, grid, noise_std)

    actual = shrink_to_prior(
        estimate, noise_std**2, prior_mean=prior_mean, prior_variance=prior_std**2
    )

    assert actual == pytest.approx(np.average(grid, weights=densities))


def test_filtered_noisy_gradients_give_the_exact_gaussian_posterior_mean():
    rng = np.random.default_rng(0)
    row_count = 200
    correlated_columns = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 3))
    x = np.column_stack([np.ones(row_count), correlated_columns])
    y = x @ rng.normal(size=(4, 1)) + rng.normal(size=(row_count, 1))
    hessian = x.T @ x
    posterior = make_linear_posterior(row_count, hessian / row_count, evidence_iteration_count=0)

    noise_precision = np.zeros((4, 4))
    precision_weighted_sum = np.zeros((4, 1))
    for noise_std in (9.0, 4.0, 6.0):
        whitener = posterior.compute_whitener()
        whitening_matrix = whitener.matrix
        noisy_gradient = whitening_matrix @ x.T @ y + noise_std * rng.normal(size=(4, 1))
        whitened_hessian = whitening_matrix @ hessian @ whitening_matrix.T / row_count
        posterior.observe_hessian(whitener, HessianEstimate(whitened_hessian, 0, 1))
        posterior.gradient_filter.observe_gradient(whitener.inverse, noisy_gradient, noise_std)
        noise_precision += whitening_matrix.T @ whitening_matrix / noise_std**2
        precision_weighted_sum += whitening_matrix.T @ noisy_gradient / noise_std**2

    # The weights and the pooled measurement of x'y are jointly normal.
    measurement = np.linalg.solve(noise_precision, precision_weighted_sum)
    prior_covariance = np.diag(posterior.prior_variances)
    measurement_covariance = (
        hessian @ prior_covariance @ hessian + hessian + np.linalg.inv(noise_precision)
    )
    expected = prior_covariance @ hessian @ np.linalg.solve(measurement_covariance, measurement)
    actual, _ = posterior.compute_newton_step()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_exact_hessian_vector_product_corrects_the_hessian_along_its_direction():
    rng = np.random.default_rng(0)
    row_count = 500
    x = rng.normal(size=(row_count, 6)) + 2 * rng.normal(size=(row_count, 1))
    true_hessian = x.T @ x / row_count
    posterior = make_linear_posterior(row_count, np.eye(6))
    whitener = posterior.compute_whitener()
    direction = rng.normal(size=6)
    direction /= np.sqrt(direction @ posterior.mean_hessian @ direction)
    expected = true_hessian @ direction
    product = HessianVectorProduct(
        whitener.matrix @ expected, noise_std=1e-9, curvature_ratio=direction @ expected
    )

    posterior.observe_hessian_product(whitener, direction, product)

    np.testing.assert_allclose(posterior.mean_hessian @ direction, expected, atol=1e-6)
    assert np.linalg.eigvalsh(posterior.mean_hessian).min() > 0


@pytest.mark.parametrize(
    ("noise_std", "effective_rows"),
    [
        pytest.param(1e-6, slice(None), id="all rows under negligible noise"),
        pytest.param(1e6, slice(LOCAL_ROW_COUNT), id="local rows under extreme noise"),
    ],
)
def test_local_refit_equals_ridge_regression(noise_std, effective_rows):
    rng = np.random.default_rng(0)
    prior_variances = np.array([0.1, 0.02, 0.5])
    x = rng.normal(size=(200, 3))
    y = x @ [0.3, -0.2, 0.1] + rng.uniform(-1, 1, 200)
    local_x, remote_x = np.split(x, [LOCAL_ROW_COUNT])
    local_y, remote_y = np.split(y, [LOCAL_ROW_COUNT])
    variances, eigenvectors = np.linalg.eigh(remote_x.T @ remote_x / len(remote_x))
    state_before = SolverState(
        weights=np.zeros((3, 1)),
        prior_variances=prior_variances,
        column_relevance=np.full(3, 1 / 3),
        whitening_matrix=eigenvectors.T,
        whitened_variances=variances,
        mean_curvature=1.0,
        dispersion=1.0,
    )
    fields_after = vars(state_before) | {"weights": np.ones((3, 1))}
    state_after = StateAfterLineSearch(**fields_after, curvature_ratio=1.0, explained_variance=0.0)
    remote_gradient = eigenvectors.T @ remote_x.T @ remote_y[:, None]
    step = NewtonStepRecord(state_before, state_after, remote_gradient, noise_std)
    config = RefitConfig(iteration_count=30)

    actual = refit_local_weights(
        [step], len(remote_x), Gaussian(0, 1), local_x, local_y, config=config
    )

    expected = fit_ridge(x[effective_rows], y[effective_rows], 1 / prior_variances)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-4)


def test_split_gain_without_noise_and_with_a_flat_prior_equals_the_least_squares_gain():
    rng = np.random.default_rng(0)
    row_count = 500
    bin_count = 12
    prior_variance = 1e9
    bins = rng.integers(bin_count, size=row_count)
    residuals = (bins > 7) + rng.normal(size=row_count)
    gradient_sums = np.bincount(bins, residuals)[None, None, :, None]
    hessian_sums = np.bincount(bins)[None, None].astype(float)
    histogram = GradientHistogram(gradient_sums, hessian_sums, 0, 0)

    gains = BayesianSplitCriterion(prior_variance, dispersion=1).compute_split_gains(histogram)

    for split_bin in range(bin_count - 1):
        left = residuals[bins <= split_bin]
        right = residuals[bins > split_bin]
        expected = row_count * residuals.var() - len(left) * left.var() - len(right) * right.var()
        occam_penalty = np.log(prior_variance * len(left) * len(right) / row_count)
        np.testing.assert_allclose(gains[0, split_bin] + occam_penalty, expected, rtol=1e-3)


def test_oblivious_trees_index_leaves_by_their_latest_splits_and_attributions_sum_to_scores():
    rng = np.random.default_rng(0)
    depths = (1, 2, 3, 3, 3)
    output_count = 2
    bins = rng.integers(BIN_COUNT, size=(4, 50)).astype(np.uint8)
    leaf_values = [rng.normal(size=(2**depth, output_count)).astype(np.float32) for depth in depths]
    split_columns = rng.integers(4, size=len(depths))
    right_bin_masks = rng.random((len(depths), BIN_COUNT)) < 0.5
    trees = ObliviousTrees(split_columns, right_bin_masks, leaf_values)

    branches = [
        mask[bins[column]] for column, mask in zip(split_columns, right_bin_masks, strict=True)
    ]
    expected = np.zeros((50, output_count))
    for tree_index, depth in enumerate(depths):
        leaf_indices = sum(branches[tree_index - bit] * 2**bit for bit in range(depth))
        expected += leaf_values[tree_index][leaf_indices]
    np.testing.assert_allclose(trees(bins), expected, atol=1e-5)

    baseline = sum(tree_leaves.mean(0) for tree_leaves in leaf_values)
    attribution_sums = trees.compute_attributions(bins, output_count).sum(0)
    np.testing.assert_allclose(baseline + attribution_sums, expected, atol=1e-5)


def test_attributions_of_a_product_feature_equal_its_shapley_values():
    rng = np.random.default_rng(0)
    row_count = 9
    tables = np.vstack([np.ones(BIN_COUNT), rng.normal(size=(3, BIN_COUNT))]).astype(np.float32)
    means = np.array([1, 0.3, -0.5, 0.9], np.float32)
    bins = rng.integers(BIN_COUNT, size=(3, row_count)).astype(np.uint8)
    feature_map = InteractionFeatures(np.array([0, 0, 1, 2]), tables, means, np.array([[1, 2, 3]]))

    factors = np.take_along_axis(tables[1:], bins.astype(int), axis=1)
    permutations = list(itertools.permutations(range(3)))
    expected = np.zeros((3, row_count))
    for permutation in permutations:
        current_factors = np.tile(means[1:, None], row_count)
        for column in permutation:
            previous_product = current_factors.prod(0)
            current_factors[column] = factors[column]
            expected[column] += (current_factors.prod(0) - previous_product) / len(permutations)

    inputs = EncodedFeatures(np.zeros((0, row_count)), np.zeros((0, row_count)), bins)
    encoder = SimpleNamespace(column_names=("a", "b", "c"))
    actual = feature_map.compute_attributions(inputs, np.ones((1, 1)), encoder)
    np.testing.assert_allclose(actual[..., 0], expected, atol=1e-5)


def test_loo_scores_equal_ridge_regression_without_the_privacy_unit():
    rng = np.random.default_rng(0)
    row_count = 40
    x = rng.normal(size=(row_count, 5))
    y = rng.normal(size=(row_count, 2))
    unit_ids = rng.integers(15, size=row_count)
    penalties = np.ones(5)
    influence = np.linalg.inv(x.T @ x + np.diag(penalties))
    scores = x @ fit_ridge(x, y, penalties)

    corrections = compute_loo_corrections(x, influence, y - scores, np.ones(row_count), unit_ids)

    loo_scores = scores - corrections
    for unit_id in np.unique(unit_ids):
        is_omitted = unit_ids == unit_id
        expected = x[is_omitted] @ fit_ridge(x[~is_omitted], y[~is_omitted], penalties)
        np.testing.assert_allclose(loo_scores[is_omitted], expected, atol=1e-9)
