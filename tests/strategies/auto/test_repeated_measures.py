"""Tests of `open` runs on data in which each person, identified by an ID, has several rows."""

from dataclasses import replace

import numpy as np
import pytest
from federations import make_jobs
from sklearn.metrics import r2_score

from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import make_dataset_from_arrays
from peerfit.peers.local_runtime import run_jobs_locally

ROW_COUNT = 1500
COLUMN_COUNT = 6


def make_dataset_with_ids(x, y, person_ids):
    return replace(make_dataset_from_arrays("visits", x, y, ()), ids=person_ids.astype(str))


@pytest.mark.parametrize("person_count", [2, 500])
def test_validation_does_not_leak_between_rows_of_one_person(person_count):
    max_blend_weight = 0.6
    min_estimated_error = 0.8  # The true error is 1.
    rng = np.random.default_rng(0)
    person_ids = np.arange(ROW_COUNT) % person_count
    x_by_person = rng.normal(size=(person_count, COLUMN_COUNT))
    y_by_person = x_by_person[:, 0] + rng.normal(size=person_count)
    y = y_by_person[person_ids] + rng.normal(0, 0.05, ROW_COUNT)
    dataset = make_dataset_with_ids(x_by_person[person_ids], y, person_ids)
    partitions = [dataset.take_rows(person_ids % 2 == peer_index) for peer_index in range(2)]

    results = run_jobs_locally(make_jobs(partitions, classes=(), disclosure="open"))

    assert len({pack_value(result.model) for result in results}) == 1
    if person_count > 2:
        ensembles = results[0].model.predictor.blended_trees
        assert max(ensemble.blend_weight for ensemble in ensembles) < max_blend_weight
        assert results[0].details["estimate"]["together"] > min_estimated_error


@pytest.mark.parametrize(
    ("person_count", "has_duplicate_rows", "min_r2"),
    [(30, True, 0.2), (150, True, 0.2), (30, False, 0.55)],
)
def test_row_weights_reflect_the_correlation_within_a_person(
    person_count, has_duplicate_rows, min_r2
):
    test_row_count = 2000
    nominal_coverage = 0.9
    min_coverage = 0.8
    rng = np.random.default_rng(0)
    person_ids = np.arange(ROW_COUNT) % person_count
    source_indices = person_ids if has_duplicate_rows else np.arange(ROW_COUNT)
    x = rng.normal(size=(ROW_COUNT, COLUMN_COUNT))[source_indices]
    x_test = rng.normal(size=(test_row_count, COLUMN_COUNT))
    y = x[:, 0] + np.sin(2 * x[:, 1]) + rng.normal(size=ROW_COUNT)[source_indices]
    y_test = x_test[:, 0] + np.sin(2 * x_test[:, 1]) + rng.normal(size=test_row_count)
    dataset = make_dataset_with_ids(x + rng.normal(0, 0.02, x.shape), y, person_ids)
    test_set = make_dataset_from_arrays("test", x_test, y_test, ())

    (result,) = run_jobs_locally(make_jobs([dataset], classes=(), disclosure="open"))

    predictor = result.model.predictor
    scores = predictor.predict_scores(test_set.features)
    lower_bounds, upper_bounds = predictor.predict_interval(scores, nominal_coverage).T
    assert np.mean((lower_bounds < y_test) & (y_test < upper_bounds)) > min_coverage
    assert r2_score(y_test, scores) > min_r2
