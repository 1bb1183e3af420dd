"""The ranking metrics, against scikit-learn's scoring functions."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from peerfit.evaluation.intervals import compute_metrics_with_intervals


@pytest.mark.parametrize(
    ("class_count", "present_classes", "scored_classes"),
    [(2, [0, 1], [1]), (3, [0, 1, 2], [0, 1, 2]), (4, [0, 3], [0, 3])],
)
def test_ranking_metrics_with_ties_and_absent_classes(class_count, present_classes, scored_classes):
    row_count = 200
    rng = np.random.default_rng(class_count)
    y = rng.choice(present_classes, row_count)
    one_hot = np.eye(class_count)[y]
    weights = rng.integers(1, 5, (row_count, class_count)) + one_hot
    predicted = weights / weights.sum(axis=1, keepdims=True)
    constant = np.tile(one_hot.mean(axis=0), (row_count, 1))

    metrics = compute_metrics_with_intervals(y.astype(float), predicted, np.arange(row_count))

    for actual, probabilities in [(metrics, predicted), (metrics["baseline"], constant)]:
        for name, score in [("auc", roc_auc_score), ("average_precision", average_precision_score)]:
            expected = np.mean([score(y == k, probabilities[:, k]) for k in scored_classes])
            assert actual[name] == pytest.approx(expected), name


def test_ranking_metrics_are_none_with_one_class():
    predicted = np.array([[0.2, 0.8], [0.6, 0.4]])

    metrics = compute_metrics_with_intervals(np.ones(2), predicted, np.arange(2))

    for name in ("auc", "average_precision", "calibration_slope"):
        assert metrics[name] is None
        assert metrics["intervals"][name] is None
        assert metrics["baseline"][name] is None
