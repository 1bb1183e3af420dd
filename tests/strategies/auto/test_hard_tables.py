"""`auto` on difficult tables: rare outcomes, sparse columns, Boolean rules and outliers."""

from dataclasses import replace

import numpy as np
import pytest
from federations import make_jobs, make_row_partitions
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, root_mean_squared_error

from peerfit.core.serialisation import pack_value, unpack_value
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.datasets.table import Column, Table, make_numeric_table
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.strategies.auto.personalisation import personalise_model

BOTH_DISCLOSURES = pytest.mark.parametrize("disclosure", ["guarded", "open"])
BINARY_CLASSES = ("no", "yes")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def train_federation(x, y, classes=(), **plan_options):
    """Partition the rows among three peers, train, and return the first peer's result."""
    partitions = make_row_partitions(make_dataset_from_arrays("table", x, y, classes), 3)
    return run_jobs_locally(make_jobs(partitions, classes=classes, **plan_options))[0]


def predict_rows(model, x):
    return model.predict(make_numeric_table(x))


def compute_error_rate(model, x, y_true):
    return np.mean(predict_rows(model, x).argmax(1) != y_true)


def keep_first_labels(y, label_count):
    """Return `y` with NaN in place of all but the first `label_count` labels."""
    return np.where(np.arange(len(y)) < label_count, y, np.nan)


def assert_attributions_sum_to_scores(predictor, table, tolerance):
    base_scores, attributions = predictor.compute_attributions(table)
    actual = base_scores + sum(attributions.values())
    np.testing.assert_allclose(actual, predictor.predict_scores(table), atol=tolerance)


def test_regression_r2_with_signed_target_and_150_labels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    y = 40 * (x[:, 0] + 0.3 * rng.normal(size=1500))

    results = [train_federation(x, keep_first_labels(y, 150), seed=seed) for seed in range(6)]

    r2_scores = [r2_score(y, predict_rows(result.model, x)) for result in results]
    min_median_r2 = 0.8
    min_r2 = 0.5
    assert np.median(r2_scores) > min_median_r2
    assert min(r2_scores) > min_r2


@pytest.mark.parametrize(("scale", "offset"), [(1e4, 0), (1, -3)], ids=["unit", "sign"])
def test_site_model_fits_a_target_outside_the_range_of_the_shared_link(scale, offset):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    y = np.exp(x[:, 0] + 0.1 * rng.normal(size=2000))
    y_site = scale * y + offset
    site_dataset = make_dataset_from_arrays("site", x[:300], y_site[:300], ())

    site_model = personalise_model(train_federation(x, y).model, site_dataset)

    min_r2 = 0.8
    assert r2_score(y_site, predict_rows(site_model, x)) > min_r2


@BOTH_DISCLOSURES
def test_separable_rare_class_is_detected(disclosure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 5))
    y = np.arange(12_000) % 150 == 0
    x[y, 0] += 7

    model = train_federation(x[:9000], y[:9000], BINARY_CLASSES, disclosure=disclosure).model

    y_predicted = predict_rows(model, x[9000:])[:, 1] > 0.5
    min_sensitivity = 0.8
    max_false_positive_rate = 0.005
    assert y_predicted[y[9000:]].mean() > min_sensitivity
    assert y_predicted[~y[9000:]].mean() < max_false_positive_rate


@BOTH_DISCLOSURES
def test_zero_inflated_target_is_learned(disclosure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 4))
    true_means = 5000 / (1 + np.exp(4.5 - 2 * x[:, 0]))
    y = (rng.random(8000) < true_means / 5000) * rng.gamma(8, 5000 / 8, 8000)
    assert np.mean(y == 0) > 0.9

    result = train_federation(x[:5000], y[:5000], disclosure=disclosure)

    predictions = predict_rows(result.model, x[5000:])
    assert predictions.min() >= 0
    optimal_r2 = r2_score(y[5000:], true_means[5000:])
    min_r2_ratio = 0.5
    assert r2_score(y[5000:], predictions) > min_r2_ratio * optimal_r2
    rmse = root_mean_squared_error(y[5000:], predictions)
    assert result.details["estimate"]["together"] == pytest.approx(rmse, rel=0.3)


@BOTH_DISCLOSURES
def test_sparse_columns_are_used(disclosure):
    rng = np.random.default_rng(0)
    x = (rng.random((5000, 8)) < 0.02) * rng.lognormal(3, 1, (5000, 8))
    y = (x[:, :4] > 0).any(1)
    model = train_federation(x[:4000], y[:4000], BINARY_CLASSES, disclosure=disclosure).model
    max_error_rate = 0.01
    assert compute_error_rate(model, x[4000:], y[4000:]) < max_error_rate


@BOTH_DISCLOSURES
def test_column_that_is_missing_in_all_unlabelled_rows_is_used(disclosure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 4))
    y = x[:, 0] + 0.3 * rng.normal(size=5000) > 0
    label_count = 350
    x_train = x[:4000].copy()
    x_train[label_count:, 0] = np.nan
    y_train = keep_first_labels(y[:4000], label_count)

    model = train_federation(x_train, y_train, BINARY_CLASSES, disclosure=disclosure).model

    max_error_rate = 0.14
    assert compute_error_rate(model, x[4000:], y[4000:]) < max_error_rate


@pytest.mark.parametrize(
    "rule", [lambda a, b, c: a ^ b, lambda a, b, c: a & (b ^ c)], ids=["xor", "and-xor"]
)
def test_boolean_rule_is_learned_with_default_settings(rule):
    bits = np.random.default_rng(0).integers(2, size=(6000, 10))
    y = rule(*bits.T[:3])
    x = bits.astype(float)
    model = train_federation(x[:5000], y[:5000], BINARY_CLASSES).model
    max_error_rate = 0.01
    assert compute_error_rate(model, x[5000:], y[5000:]) < max_error_rate


def test_skewed_regression_is_stable_across_noise_seeds():
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [rng.uniform(18, 65, 3000), rng.random(3000) < 0.2, rng.normal(30, 6, 3000)]
    )
    y = 250 * x[:, 0] + x[:, 1] * (14_000 + 20_000 * (x[:, 2] > 30)) + rng.lognormal(7, 1.2, 3000)
    y_train = keep_first_labels(y[:1200], 120)

    results = [train_federation(x[:1200], y_train, seed=seed) for seed in range(12)]

    r2_scores = [r2_score(y[1200:], predict_rows(result.model, x[1200:])) for result in results]
    min_r2 = 0.5
    assert min(r2_scores) > min_r2


def test_note_names_a_column_whose_categories_are_all_below_the_noise_level():
    x = np.random.default_rng(0).normal(size=(600, 3))
    dataset = make_dataset_from_arrays("table", x, x[:, 0] > 0, BINARY_CLASSES)
    ward_count = 200
    ward_codes = np.arange(600, dtype=np.int32) % ward_count
    wards = Column("ward", "category", ward_codes, tuple(map(str, range(ward_count))))
    dataset = replace(dataset, features=Table((*dataset.features.columns, wards), 600))

    (note,) = run_jobs_locally(make_jobs(make_row_partitions(dataset, 3)))[0].notes

    assert "Nothing was learned from 'ward'" in note


def test_screening_finds_the_informative_columns_of_a_wide_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 450))
    y = x[:, 7] - x[:, 440] + 0.3 * rng.normal(size=1300)
    model = train_federation(x[:300], y[:300], disclosure="open").model
    min_r2 = 0.9
    assert r2_score(y[300:], predict_rows(model, x[300:])) > min_r2


@pytest.mark.parametrize("seed", range(3))
def test_model_is_constant_without_labels(seed):
    x = np.random.default_rng(0).normal(size=(2000, 4))
    partitions = [
        make_dataset_from_arrays("part", rows, np.full(1000, np.nan), BINARY_CLASSES)
        for rows in (x[::2], x[1::2])
    ]
    result = run_jobs_locally(make_jobs(partitions, classes=BINARY_CLASSES, seed=seed))[0]
    assert result.details["swamped"]
    assert result.details["stage"] == "constant"
    assert np.ptp(predict_rows(result.model, x)[:, 1]) == 0


def test_site_model_matches_the_local_prevalence_and_has_additive_attributions():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7000, 5))
    intercepts = np.where(np.arange(7000) < 4000, -2.5, -1.0)
    y = rng.random(7000) < 1 / (1 + np.exp(-intercepts - x[:, 0] - 0.7 * x[:, 1] * x[:, 2]))
    site_rows = slice(4000, 4600)
    test_rows = slice(4600, None)
    shared_model = train_federation(x[:4600], y[:4600], BINARY_CLASSES).model
    site_dataset = make_dataset_from_arrays("site", x[site_rows], y[site_rows], BINARY_CLASSES)
    baseline = LogisticRegression().fit(x[site_rows], y[site_rows])

    site_model = unpack_value(pack_value(personalise_model(shared_model, site_dataset)))

    x_test = x[test_rows]
    y_test = y[test_rows]
    probabilities = predict_rows(site_model, x_test)
    site_loss = log_loss(y_test, probabilities)
    assert site_loss < log_loss(y_test, predict_rows(shared_model, x_test))
    assert site_loss < log_loss(y_test, baseline.predict_proba(x_test))
    assert probabilities[:, 1].mean() == pytest.approx(y_test.mean(), abs=0.04)
    assert_attributions_sum_to_scores(site_model.predictor, make_numeric_table(x_test), 1e-4)


def test_attributions_sum_to_the_score_of_a_row_at_the_mean_of_every_column():
    x = np.ones((600, 2))
    y = np.arange(600) % 2
    predictor = train_federation(x, y, BINARY_CLASSES, disclosure="open").model.predictor
    assert_attributions_sum_to_scores(predictor, make_numeric_table(x[:5]), 1e-5)


def test_local_refit_outperforms_the_shared_model_and_runs_only_on_request():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 12))
    y = x @ np.full(12, 0.3) + 0.5 * rng.normal(size=3000)
    dataset = make_dataset_from_arrays("table", x, keep_first_labels(y, 100), ())
    partitions = make_row_partitions(dataset, 2)

    r2_gains = []
    for seed in range(4):
        jobs = make_jobs(partitions, seed=seed)
        jobs = [replace(job, needs_site_model=job.peer_index == 0) for job in jobs]
        with_refit, without_refit = run_jobs_locally(jobs)
        assert without_refit.site_model is None
        assert pack_value(with_refit.model) == pack_value(without_refit.model)
        site_r2 = r2_score(y, predict_rows(with_refit.site_model, x))
        shared_r2 = r2_score(y, predict_rows(with_refit.model, x))
        r2_gains.append(site_r2 - shared_r2)

    min_mean_r2_gain = 0.05
    assert np.mean(r2_gains) > min_mean_r2_gain
