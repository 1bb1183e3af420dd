"""Tests of the decision trees and the MLP, against reference implementations and in full runs."""

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from learner_config import override_learner_config
from scipy.optimize import approx_fprime
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeRegressor

from peerfit.core.serialisation import pack_value, unpack_value
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.models.encoders import BIN_COUNT, FeatureEncoder, MarginalDistributions
from peerfit.models.families import Gaussian
from peerfit.models.feature_maps import compute_activations
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.privacy.dp.aggregator import make_local_aggregator
from peerfit.privacy.dp.sampling import RowSample
from peerfit.strategies.auto.mlp import OUTPUT_SCALE, DpAdamTrainer, MlpSample
from peerfit.strategies.auto.personalisation import PersonalisationConfig, personalise_model
from peerfit.strategies.auto.stage_planning import StageThresholds
from peerfit.strategies.auto.trees.grower import TreeConfig, TreeGrower

# How far the test R2 may be below that of scikit-learn's gradient boosting on the pooled rows.
BASELINE_R2_TOLERANCE = 0.03


def run_without_suspending(coroutine):
    """Return the result of `coroutine`, which must finish without waiting for a message."""
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


def make_numeric_encoder(column_names):
    """Return an encoder that has only column names, which is all that the grower reads."""
    empty = np.zeros(0, int)
    return FeatureEncoder(
        numeric_columns=column_names,
        mean=empty,
        scale=empty,
        marginals=MarginalDistributions(empty, empty),
        columns_with_missing=empty,
        categorical_columns=(),
        bucket_count=2,
        vocabulary_buckets=[],
        indicator_means=empty,
    )


def compute_step_target(x):
    """Return a piecewise constant function of the first five columns of `x`."""
    is_in_box = (x[:, 0] > 0) & (x[:, 1] > -0.5) & (x[:, 2] < 0.3) & (x[:, 3] > -1)
    is_in_corner = (x[:, 0] < -1) & (x[:, 4] > 0.2)
    return 2.0 * is_in_box - is_in_corner


def compute_interaction_target(x):
    """Return a smooth function of the first five columns of `x` that has no main effects."""
    return np.tanh(x[:, 0] + x[:, 1] - x[:, 2]) * np.tanh(x[:, 3] - x[:, 4])


def make_regression_data(compute_target, row_count, seed):
    """Return a dataset, and its arrays `x` and `y`. The last of its six columns is irrelevant."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 6))
    y = compute_target(x) + rng.normal(0, 0.2, row_count)
    return make_dataset_from_arrays("synthetic", x, y, ()), x, y


def compute_baseline_r2(x_train, y_train, x_test, y_test):
    baseline = HistGradientBoostingRegressor(random_state=0).fit(x_train, y_train)
    return r2_score(y_test, baseline.predict(x_test))


def assert_models_are_identical(results):
    assert len({pack_value(result.model) for result in results}) == 1


def assert_attributions_are_valid(model, table):
    """Assert that attributions sum to the scores, and are small for the irrelevant last column."""
    restored_predictor = unpack_value(pack_value(model)).predictor
    base_score, attributions = restored_predictor.compute_attributions(table)
    expected_scores = model.predictor.predict_scores(table)
    np.testing.assert_allclose(base_score + sum(attributions.values()), expected_scores, atol=1e-4)
    importances = [np.abs(values).mean() for values in attributions.values()]
    assert importances[-1] < min(importances[:-1]) / 2


@pytest.mark.parametrize("tree_count", [1, 3])
def test_grower_with_exhaustive_split_search_matches_scikit_learn(tree_count):
    row_count = 600
    rng = np.random.default_rng(0)
    bins = rng.integers(BIN_COUNT - 1, size=(3, row_count)).astype(np.uint8)
    y = np.sin(bins[0] / 9) * (bins[1] > 20) + rng.normal(0, 0.3, row_count)
    row_indices = np.arange(row_count)
    tree_indices = rng.integers(tree_count, size=row_count)
    config = TreeConfig(
        max_depth=4,
        candidate_feature_count=3,
        bin_group_count=BIN_COUNT,
        min_leaf_weight=10,
        l2_penalty=0,
    )
    row_sample = RowSample("labelled", row_indices, row_count)
    encoder = make_numeric_encoder(("a", "b", "c"))
    grower = TreeGrower(make_local_aggregator(), row_sample, encoder, bins, config, rng)
    row_statistics = np.column_stack([y, np.ones(row_count)])

    trees = run_without_suspending(
        grower.grow_trees(tree_count, tree_indices, row_indices, row_statistics)
    )

    for tree_index, leaf_values in enumerate(trees.predict_leaf_values(bins)):
        is_in_bag = tree_indices == tree_index
        x = bins.T[is_in_bag]
        reference = DecisionTreeRegressor(max_depth=4, min_samples_leaf=10).fit(x, y[is_in_bag])
        np.testing.assert_allclose(leaf_values[is_in_bag, 0], reference.predict(x), atol=1e-5)
    root_value_sum = trees.node_values[trees.root_indices].sum(0)
    attribution_sums = trees.compute_attributions(bins).sum(0)
    np.testing.assert_allclose(root_value_sum + attribution_sums, trees(bins), atol=1e-5)


def test_mlp_row_gradient_matches_finite_differences_rescaled_to_the_residual():
    label = 3
    clip_norm = 9
    layer_shapes = [(4, 3), (4, 2), (3, 1)]
    rng = np.random.default_rng(0)
    weights = rng.normal(size=23) / 2
    x = np.append(rng.normal(size=3), 1)[:, None]

    def split_into_layers(flat_weights):
        flat_layers = np.split(flat_weights, [12, 20])
        return list(map(np.reshape, flat_layers, layer_shapes, strict=True))

    def compute_score(flat_weights):
        *hidden_layers, output_layer = split_into_layers(flat_weights)
        return OUTPUT_SCALE * (compute_activations(x, hidden_layers)[-1].T @ output_layer).item()

    trainer = DpAdamTrainer(
        aggregator=None,
        sample=MlpSample(None, x, y=np.full(1, label), base_scores=np.zeros((1, 1))),
        family=Gaussian(0, 1),
        clip_norm=clip_norm,
        score_scale=1,
    )
    statistic = trainer._compute_gradients(split_into_layers(weights), x, np.arange(1))
    (actual,) = statistic.compute_sum(np.ones(1)).T

    gradient = approx_fprime(weights, compute_score, 1e-3)
    residual = label - compute_score(weights)
    expected = gradient / np.linalg.norm(gradient) * residual / clip_norm
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_open_run_matches_pooled_gradient_boosting_on_a_step_function():
    train_set, x_train, y_train = make_regression_data(compute_step_target, 3000, seed=0)
    test_set, x_test, y_test = make_regression_data(compute_step_target, 1000, seed=1)

    results = run_jobs_locally(make_jobs(make_row_partitions(train_set, 2), disclosure="open"))

    assert_models_are_identical(results)
    model = results[0].model
    actual_r2 = r2_score(y_test, model.predictor.predict_scores(test_set.features))
    baseline_r2 = compute_baseline_r2(x_train, y_train, x_test, y_test)
    assert actual_r2 > baseline_r2 - BASELINE_R2_TOLERANCE
    assert_attributions_are_valid(model, test_set.features)


def test_guarded_mlp_learns_an_interaction_without_main_effects(monkeypatch):
    min_r2 = 0.7
    max_budget_fraction = 1.001  # Allows for rounding in the reported fractions.
    override_learner_config(monkeypatch, thresholds=StageThresholds(mlp_min_rows=5000))
    train_set, _, _ = make_regression_data(compute_interaction_target, 12_000, seed=0)
    test_set, _, y_test = make_regression_data(compute_interaction_target, 1000, seed=1)

    results = run_jobs_locally(make_jobs(make_row_partitions(train_set, 2)))

    assert_models_are_identical(results)
    releases = results[0].details["releases"]
    spent_fraction = sum(release["share"] for release in releases if release["rows"] == "labelled")
    assert spent_fraction < max_budget_fraction
    model = results[0].model
    assert r2_score(y_test, model.predictor.predict_scores(test_set.features)) > min_r2
    assert_attributions_are_valid(model, test_set.features)


def test_personalisation_at_a_large_site_matches_local_gradient_boosting():
    site_set, x_site, y_site = make_regression_data(compute_step_target, 3000, seed=0)
    test_set, x_test, y_test = make_regression_data(compute_step_target, 1000, seed=1)
    small_set, _, _ = make_regression_data(compute_step_target, 200, seed=2)
    shared_model = run_jobs_locally(make_jobs(make_row_partitions(small_set, 2)))[0].model

    config = PersonalisationConfig(large_site_label_count=1000)
    site_model = personalise_model(shared_model, site_set, config=config)

    actual_r2 = r2_score(y_test, site_model.predictor.predict_scores(test_set.features))
    baseline_r2 = compute_baseline_r2(x_site, y_site, x_test, y_test)
    assert actual_r2 > baseline_r2 - BASELINE_R2_TOLERANCE
