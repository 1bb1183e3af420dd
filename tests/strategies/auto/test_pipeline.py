"""The accuracy, calibration and robustness of `auto` in complete runs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss, root_mean_squared_error

from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_digits_dataset, make_dataset_from_arrays
from peerfit.datasets.dataset import concatenate_datasets
from peerfit.datasets.labels import encode_labels
from peerfit.datasets.table import Column, Table, make_numeric_table
from peerfit.evaluation.active_learning import select_rows_to_label
from peerfit.evaluation.metrics import compute_model_error
from peerfit.models.model import Model
from peerfit.peers.local_runtime import run_jobs_locally

BOTH_DISCLOSURES = pytest.mark.parametrize("disclosure", ["guarded", "open"])
PLAN_OPTIONS_BY_NOISE_LEVEL = {"none": {"disclosure": "open"}, "low": {"epsilon": 43}}
BINARY_CLASSES = ("no", "yes")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mark_expected_failure(*values, reason):
    """Return the parameters `values` of a test whose accuracy bound the learner does not meet."""
    mark = pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
    return pytest.param(*values, marks=mark)


def train_federation(dataset, labelled_fraction=1.0, **plan_options):
    """Partition `dataset` among three peers, train, and return the first peer's result."""
    partitions = make_row_partitions(dataset, 3, labelled_fraction)
    return run_jobs_locally(make_jobs(partitions, **plan_options))[0]


def split_train_test(dataset):
    """Shuffle `dataset`, and return its two halves."""
    shuffled = dataset.take_rows(np.random.default_rng(0).permutation(dataset.row_count))
    train_count = shuffled.row_count // 2
    return shuffled.take_rows(slice(train_count)), shuffled.take_rows(slice(train_count, None))


def get_feature_matrix(dataset):
    column_names = [column.name for column in dataset.features.columns]
    return dataset.features.to_numeric_matrix(column_names)


def get_estimated_loss(result):
    return result.details["estimate"]["together"]


def make_overlapping_classes(row_count, seed=0):
    """Return a dataset of two Gaussian classes, and each row's true probability of class 1."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    x = rng.normal(size=(row_count, 8))
    x[:, :2] += 0.7 * (2 * y[:, None] - 1)
    true_probabilities = 1 / (1 + np.exp(-1.4 * x[:, :2].sum(1)))
    return make_dataset_from_arrays("overlap", x, y, BINARY_CLASSES), true_probabilities


@cache
def train_on_digits(noise_level):
    """Return the results of eight peers, their labelled rows, and a test set."""
    train, test = split_train_test(load_digits_dataset())
    partitions = make_row_partitions(train, 8, 0.1)
    results = run_jobs_locally(make_jobs(partitions, **PLAN_OPTIONS_BY_NOISE_LEVEL[noise_level]))
    pooled = concatenate_datasets(partitions)
    return results, pooled.take_rows(pooled.labelled_mask), test


@pytest.mark.parametrize(
    "noise_level",
    ["none", mark_expected_failure("low", reason="The error rate exceeds the baseline's.")],
)
def test_digits_error_rate_is_below_centralised_logistic_regression(noise_level):
    results, labelled, test = train_on_digits(noise_level)
    model = results[0].model
    classes = model.schema.classes
    max_pixel_value = 16
    baseline = LogisticRegression(max_iter=500)
    baseline.fit(get_feature_matrix(labelled) / max_pixel_value, encode_labels(labelled, classes))
    baseline_accuracy = baseline.score(
        get_feature_matrix(test) / max_pixel_value, encode_labels(test, classes)
    )
    assert compute_model_error(model, test) < 1 - baseline_accuracy


@pytest.mark.parametrize("noise_level", PLAN_OPTIONS_BY_NOISE_LEVEL)
def test_all_peers_return_the_same_digits_model_without_notes(noise_level):
    results, _, _ = train_on_digits(noise_level)
    assert len({pack_value(result.model) for result in results}) == 1
    assert not results[0].notes


@pytest.mark.parametrize("noise_level", PLAN_OPTIONS_BY_NOISE_LEVEL)
def test_saved_digits_model_gives_identical_predictions(noise_level, tmp_path):
    results, _, test = train_on_digits(noise_level)
    model = results[0].model
    model.save(tmp_path)
    assert np.array_equal(Model.load(tmp_path).predict(test.features), model.predict(test.features))


@pytest.mark.parametrize(
    ("noise_level", "distribution"),
    [
        ("none", "normal"),
        ("none", "lognormal"),
        ("low", "normal"),
        mark_expected_failure("low", "lognormal", reason="The RMSE exceeds the bound."),
    ],
)
def test_rmse_on_a_nearly_exact_linear_target_is_close_to_least_squares(noise_level, distribution):
    rng = np.random.default_rng(1)
    x = getattr(rng, distribution)(size=(4000, 8))
    signal = x @ rng.normal(size=8)
    y = 500 + signal + 0.05 * signal.std() * rng.normal(size=4000)
    train, test = split_train_test(make_dataset_from_arrays("line", x, y))
    baseline = LinearRegression().fit(get_feature_matrix(train), train.target.values)
    baseline_predictions = baseline.predict(get_feature_matrix(test))
    baseline_rmse = root_mean_squared_error(test.target.values, baseline_predictions)

    result = train_federation(train, 0.15, **PLAN_OPTIONS_BY_NOISE_LEVEL[noise_level])

    max_rmse_ratio = 1.15
    assert compute_model_error(result.model, test) < max_rmse_ratio * baseline_rmse


def test_nonlinear_regression_outperforms_a_random_forest_and_estimates_its_rmse():
    x, y = make_friedman1(4000, noise=0.3, random_state=0)
    train, test = split_train_test(make_dataset_from_arrays("friedman", x, y))
    baseline_rows = train.take_rows(slice(300))
    baseline = RandomForestRegressor(30, random_state=0)
    baseline.fit(get_feature_matrix(baseline_rows), baseline_rows.target.values)
    baseline_predictions = baseline.predict(get_feature_matrix(test))

    result = train_federation(train, 0.15)

    rmse = compute_model_error(result.model, test)
    assert rmse < root_mean_squared_error(test.target.values, baseline_predictions)
    # The estimate is conservative: it was 8% to 40% too high over twenty noise seeds.
    max_estimate_ratio = 1.5
    assert rmse < get_estimated_loss(result) < max_estimate_ratio * rmse


@BOTH_DISCLOSURES
def test_probabilities_are_calibrated_and_the_error_rate_is_estimated(disclosure):
    train, _ = make_overlapping_classes(2000)
    test, true_probabilities = make_overlapping_classes(4000, seed=1)
    y_true = encode_labels(test, BINARY_CLASSES)

    result = train_federation(train, 0.2, disclosure=disclosure)

    probabilities = result.model.predict(test.features)[:, 1]
    optimal_brier_score = brier_score_loss(y_true, true_probabilities)
    max_excess_brier_score = 0.02
    assert brier_score_loss(y_true, probabilities) < optimal_brier_score + max_excess_brier_score
    accuracy = np.mean((probabilities > 0.5) == y_true)
    mean_confidence = np.maximum(probabilities, 1 - probabilities).mean()
    assert mean_confidence == pytest.approx(accuracy, abs=0.05)
    assert get_estimated_loss(result) == pytest.approx(1 - accuracy, abs=0.06)


@BOTH_DISCLOSURES
def test_estimated_error_rate_on_random_labels_is_near_chance(disclosure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 60))
    dataset = make_dataset_from_arrays("noise", x, rng.integers(2, size=1200), BINARY_CLASSES)
    result = train_federation(dataset, 0.25, disclosure=disclosure)
    min_error_rate = 0.42
    assert get_estimated_loss(result) > min_error_rate


def test_unlabelled_rows_reduce_the_error_rate():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=4000)
    x = rng.normal(size=(4000, 60)) + 0.25 * (2 * y[:, None] - 1)
    train, test = split_train_test(make_dataset_from_arrays("clusters", x, y, BINARY_CLASSES))

    semi_supervised = train_federation(train.mask_labels(slice(20, None)), disclosure="open")
    supervised = train_federation(train.take_rows(slice(20)), disclosure="open")

    max_error_ratio = 0.7
    supervised_error = compute_model_error(supervised.model, test)
    assert compute_model_error(semi_supervised.model, test) < max_error_ratio * supervised_error


@pytest.mark.parametrize(("scale", "offset"), [(1e6, 1e6), (1e-12, 0), (1e3, 1.8e9), (-1e3, -1e4)])
def test_error_rate_is_low_for_any_column_scale_and_offset(scale, offset):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 7)) * [1, 1e-2, 1e2, 0, 1e4, 1e-4, 1e8]
    y = x[:, 0] > 0
    x[:, 0] = offset + scale * x[:, 0]
    train, test = split_train_test(make_dataset_from_arrays("units", x, y, BINARY_CLASSES))
    max_error_rate = 0.1
    assert compute_model_error(train_federation(train, 0.1).model, test) < max_error_rate


def test_categories_and_missing_values_are_used_and_unknown_categories_are_flagged():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 6))
    codes = rng.integers(4, size=4000, dtype=np.int32)
    x[rng.random(4000) < 0.3, 0] = np.nan
    y = (codes == 1) | np.isnan(x[:, 0])
    dataset = make_dataset_from_arrays("mixed", x, y, BINARY_CLASSES)
    colour = Column("colour", "category", codes, ("red", "green", "blue", "grey"))
    dataset = replace(dataset, features=Table((*dataset.features.columns, colour), 4000))
    train, test = split_train_test(dataset)

    model = train_federation(train, 0.1).model

    max_error_rate = 0.03
    assert compute_model_error(model, test) < max_error_rate
    respelled = replace(test.features["colour"], levels=("RED", " green", "Blue", "mauve"))
    table = Table((*test.features.columns[:-1], respelled), test.row_count)
    unknown_mask = respelled.values == 3
    assert np.array_equal(model.predictor.find_unknown_categories(table)["colour"], unknown_mask)
    expected = model.predict(test.features)[~unknown_mask]
    assert np.array_equal(model.predict(table)[~unknown_mask], expected)


def test_probabilities_are_finite_far_from_the_labelled_rows():
    rng = np.random.default_rng(0)
    clusters = rng.integers(3, size=900)
    x = rng.normal(size=(900, 6)) + 1000 * clusters[:, None]
    labelled_mask = clusters < 2
    y = np.where(labelled_mask, clusters, np.nan)
    model = train_federation(make_dataset_from_arrays("far", x, y, BINARY_CLASSES), 0.2).model
    extreme_rows = np.array([1e308, -1e308, np.inf, np.nan])[:, None] * np.ones(6)

    probabilities = model.predict(make_numeric_table(np.vstack([x, extreme_rows])))

    assert np.isfinite(probabilities).all()
    assert np.allclose(probabilities.sum(1), 1)
    min_accuracy = 0.98
    assert np.mean((probabilities[:900].argmax(1) == clusters)[labelled_mask]) > min_accuracy


@BOTH_DISCLOSURES
@pytest.mark.parametrize("classes", [BINARY_CLASSES, ()])
@pytest.mark.parametrize(
    ("row_count", "column_count", "scale"), [(3, 1, 1), (12, 40, 1), (30, 2, 0)]
)
def test_tiny_table_gives_a_finite_model_and_a_noise_warning_only_if_private(
    disclosure, classes, row_count, column_count, scale
):
    x = scale * np.random.default_rng(0).normal(size=(row_count, column_count))
    dataset = make_dataset_from_arrays("tiny", x, np.arange(row_count) % 2, classes)
    result = train_federation(dataset, classes=classes, disclosure=disclosure)
    assert np.isfinite(result.model.predict(dataset.features)).all()
    assert np.isfinite(get_estimated_loss(result))
    assert any("swamps" in note for note in result.notes) == (disclosure == "guarded")


def test_rows_selected_for_labelling_are_unlabelled_distinct_and_near_the_decision_boundary():
    row_count = 1500
    label_count = 150
    dataset, true_probabilities = make_overlapping_classes(row_count)
    dataset = dataset.mask_labels(slice(label_count, None))
    model = train_federation(dataset).model

    row_indices = select_rows_to_label(model, dataset, 40)

    assert len(set(row_indices)) == 40
    assert row_indices.min() >= label_count
    margins = np.abs(true_probabilities - 0.5)
    max_margin_ratio = 0.7
    assert margins[row_indices].mean() < max_margin_ratio * margins.mean()
    all_indices = select_rows_to_label(model, dataset, 10**6)
    assert sorted(all_indices) == list(range(label_count, row_count))
    assert len(select_rows_to_label(model, dataset.take_rows(slice(label_count)), 5)) == 0
