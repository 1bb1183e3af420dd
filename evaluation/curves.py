"""The data for the report's ROC, precision-recall, calibration and residual charts.

A curve is a list of x coordinates and a list of y coordinates.
"""

from typing import Any

import numpy as np

from .metrics import compute_ranking_curves

# Longer curves are downsampled to at most this many points.
CURVE_POINT_COUNT = 100
MIN_CALIBRATION_BIN_COUNT = 3
MAX_CALIBRATION_BIN_COUNT = 10
# Within those limits, there is one calibration bin for this many rows of the rarer outcome.
MINORITY_ROWS_PER_CALIBRATION_BIN = 8
REGRESSION_ROWS_PER_CALIBRATION_BIN = 10
RESIDUAL_BIN_COUNT = 20
# Residuals are clipped to these quantiles, or a few outliers would put all others in one bin.
RESIDUAL_CLIP_QUANTILES = (0.005, 0.995)

type Curve = list[list[float]]


def compute_classification_curves(
    y: np.ndarray, predicted: np.ndarray, positive_class_index: int
) -> dict[str, Any]:
    """Return the `roc`, `precision_recall` and `calibration` curves, and the `prevalence`.

    Args:
        y: The class indices, shape (row_count,).
        predicted: The class probabilities, shape (row_count, class_count).
        positive_class_index: The positive one of two classes. More than two classes are
            micro-averaged: each pair of a row and a class is one binary case.

    Returns:
        An empty dictionary if there is no positive case or no negative case.
    """
    class_count = predicted.shape[1]
    if class_count > 2:
        positive_mask = (y[:, None] == np.arange(class_count)).ravel()
        probabilities = predicted.ravel()
    else:
        positive_mask = y == positive_class_index
        probabilities = predicted[:, positive_class_index]
    if positive_mask.all() or not positive_mask.any():
        return {}
    false_positive_rates, recalls, precisions = compute_ranking_curves(positive_mask, probabilities)
    return {
        "roc": _downsample_curve(false_positive_rates, recalls),
        # In order of decreasing recall, without the point where precision is undefined.
        "precision_recall": _downsample_curve(recalls[:0:-1], precisions[:0:-1]),
        "calibration": _compute_calibration_curve(
            positive_mask, probabilities, use_quantile_bins=class_count == 2
        ),
        "prevalence": float(positive_mask.mean()),
    }


def _compute_calibration_curve(
    positive_mask: np.ndarray, probabilities: np.ndarray, *, use_quantile_bins: bool
) -> Curve:
    """Return the mean probability and the fraction of positives in each non-empty bin."""
    minority_count = min(positive_mask.sum(), (~positive_mask).sum())
    bin_count = np.clip(
        minority_count // MINORITY_ROWS_PER_CALIBRATION_BIN,
        MIN_CALIBRATION_BIN_COUNT,
        MAX_CALIBRATION_BIN_COUNT,
    )
    edges = np.linspace(0, 1, int(bin_count) + 1)[1:-1]
    if use_quantile_bins:
        edges = np.quantile(probabilities, edges)
    _, bin_indices = np.unique(np.searchsorted(edges, probabilities), return_inverse=True)
    bin_sizes = np.bincount(bin_indices)
    mean_probabilities = np.bincount(bin_indices, probabilities) / bin_sizes
    positive_fractions = np.bincount(bin_indices, positive_mask) / bin_sizes
    return _downsample_curve(mean_probabilities, positive_fractions)


def compute_regression_curves(y: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """Return the histogram of `residuals` (`predicted` minus `y`) and the `calibration` curve.

    Both arguments have shape (row_count,). The curve has the mean prediction and the mean target
    in quantile bins of the prediction.
    """
    residuals = predicted - y
    lower, upper = np.quantile(residuals, RESIDUAL_CLIP_QUANTILES)
    counts, edges = np.histogram(residuals.clip(lower, upper), RESIDUAL_BIN_COUNT)

    bin_count = np.clip(len(y) // REGRESSION_ROWS_PER_CALIBRATION_BIN, 1, MAX_CALIBRATION_BIN_COUNT)
    row_indices_by_bin = np.array_split(np.argsort(predicted), int(bin_count))
    mean_predictions = np.array([predicted[indices].mean() for indices in row_indices_by_bin])
    mean_targets = np.array([y[indices].mean() for indices in row_indices_by_bin])
    return {
        "residuals": {"counts": counts.tolist(), "edges": edges.tolist()},
        "calibration": _downsample_curve(mean_predictions, mean_targets),
    }


def _downsample_curve(x: np.ndarray, y: np.ndarray) -> Curve:
    """Return points evenly spaced by arc length, so that steep segments keep their shape."""
    if len(x) <= CURVE_POINT_COUNT:
        return [x.tolist(), y.tolist()]
    arc_lengths = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
    target_lengths = np.linspace(0, arc_lengths[-1], CURVE_POINT_COUNT)
    indices = np.unique(np.searchsorted(arc_lengths, target_lengths))
    return [x[indices].tolist(), y[indices].tolist()]
