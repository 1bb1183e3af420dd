"""A model's metrics with 95% bootstrap confidence intervals, beside the constant baseline's.

`y` holds class indices or target values, shape (row_count,). `predicted` holds probabilities
(row_count, class_count) or values (row_count,). An array of estimates has one entry for the
original sample, followed by one for each resample.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .bootstrap import ClusterBootstrap, compute_confidence_interval
from .metrics import (
    BinaryProblem,
    compute_finite_mean,
    compute_mean_auc,
    compute_mean_average_precision,
    compute_mean_prediction,
    compute_squared_errors,
    split_one_vs_rest,
)
from .thresholds import DecisionThreshold, select_classes

# Ranking metrics are bootstrapped from histograms of the probabilities. The bin edges are this many
# quantiles of the positive rows, and as many of the negative rows.
RANKING_QUANTILE_COUNT = 64
# Probabilities are clipped to this distance from 0 and 1, so that their log-odds are finite.
PROBABILITY_EPSILON = 1e-9
MAX_NEWTON_STEPS = 30
CALIBRATION_SLOPE_TOLERANCE = 1e-7
# The metrics whose intervals are clipped to [0, 1].
UNIT_INTERVAL_METRICS = ("auc", "average_precision")


def compute_metrics_with_intervals(
    y: np.ndarray,
    predicted: np.ndarray,
    group_ids: np.ndarray,
    positive_class_index: int = 1,
    threshold: DecisionThreshold | None = None,
) -> dict[str, Any]:
    """Return each metric by name, with `rows`, `intervals` and `baseline`.

    `intervals` has each metric's confidence interval, and `baseline` its value for the constant
    baseline. The metric `constant` is that baseline's error rate or RMSE. An undefined metric or
    interval is None.

    Args:
        y: The class indices or target values.
        predicted: The model's predictions.
        group_ids: The person of each row, shape (row_count,). A person is resampled as a whole.
        positive_class_index: The positive one of two classes.
        threshold: The decision rule for the model's error rate.
    """
    bootstrap = ClusterBootstrap.from_group_ids(group_ids)
    baseline_predicted = compute_mean_prediction(y, predicted)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = _bootstrap_mean_metrics(bootstrap, y, predicted, threshold)
        baseline_estimates = _bootstrap_mean_metrics(bootstrap, y, baseline_predicted)
    metrics = _get_point_estimates(estimates)
    baseline_metrics = _get_point_estimates(baseline_estimates)

    if predicted.ndim > 1:
        problems = split_one_vs_rest(y, predicted, positive_class_index)
        metrics |= _compute_one_vs_rest_metrics(problems)
        baseline_metrics |= _compute_baseline_one_vs_rest_metrics(problems)
        estimates |= _bootstrap_one_vs_rest_metrics(bootstrap, problems)

    error_name = "rmse" if predicted.ndim == 1 else "error"
    metrics["constant"] = baseline_metrics[error_name]
    estimates["constant"] = baseline_estimates[error_name]
    return {
        "rows": len(y),
        **metrics,
        "intervals": _compute_intervals(metrics, estimates),
        "baseline": baseline_metrics,
    }


def _get_point_estimates(estimates: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Return each metric's value on the original sample, or None if that is not finite."""
    return {
        name: float(values[0]) if np.isfinite(values[0]) else None
        for name, values in estimates.items()
    }


def _compute_intervals(
    metrics: dict[str, float | None], estimates: dict[str, np.ndarray]
) -> dict[str, list[float] | None]:
    """Return the confidence interval of each of `metrics`, from its bootstrap `estimates`."""
    intervals = {}
    for name, value in metrics.items():
        interval = None if value is None else compute_confidence_interval(estimates[name], value)
        if interval and name in UNIT_INTERVAL_METRICS:
            interval = np.clip(interval, 0, 1).tolist()
        intervals[name] = interval
    return intervals


def _bootstrap_mean_metrics(
    bootstrap: ClusterBootstrap,
    y: np.ndarray,
    predicted: np.ndarray,
    threshold: DecisionThreshold | None = None,
) -> dict[str, np.ndarray]:
    """Return the estimates of the metrics that are functions of means over rows, by name.

    Each has shape (1 + RESAMPLE_COUNT,): the original sample, then each resample of `bootstrap`.
    """
    row_counts = bootstrap.compute_sums(np.ones(len(y)))

    def compute_means(values: np.ndarray) -> np.ndarray:
        return bootstrap.compute_sums(values) / row_counts

    mse = compute_means(compute_squared_errors(y, predicted))
    baseline_mse = compute_means(compute_squared_errors(y, compute_mean_prediction(y, predicted)))
    skill = 1 - mse / baseline_mse if np.ptp(y) else np.full_like(mse, np.nan)
    if predicted.ndim == 1:
        return {"skill": skill, "rmse": mse**0.5, "mae": compute_means(np.abs(predicted - y))}
    likelihoods = predicted[np.arange(len(y)), y.astype(int)] / predicted.sum(axis=1)
    return {
        "skill": skill,
        "error": compute_means(select_classes(predicted, threshold) != y),
        "log_loss": compute_means(-np.log(np.maximum(likelihoods, np.finfo(float).eps))),
    }


def _compute_one_vs_rest_metrics(problems: Sequence[BinaryProblem]) -> dict[str, float | None]:
    """Return the exact AUC, average precision and calibration slope, averaged over `problems`."""
    slopes = []
    for positive_mask, probabilities in problems:
        positive_counts = positive_mask[None].astype(float)  # Each row is its own bin.
        log_odds = _compute_log_odds(probabilities)
        slopes.append(_fit_calibration_slopes(log_odds, positive_counts, 1 - positive_counts)[0])
    return {
        "auc": compute_mean_auc(problems),
        "average_precision": compute_mean_average_precision(problems),
        "calibration_slope": compute_finite_mean(slopes),
    }


def _compute_baseline_one_vs_rest_metrics(
    problems: Sequence[BinaryProblem],
) -> dict[str, float | None]:
    """Return the constant baseline's AUC, average precision and slope (None) on `problems`."""
    prevalences = [positive_mask.mean() for positive_mask, _ in problems]
    return {
        "auc": 0.5 if problems else None,
        "average_precision": compute_finite_mean(prevalences),
        "calibration_slope": None,
    }


def _bootstrap_one_vs_rest_metrics(
    bootstrap: ClusterBootstrap, problems: Sequence[BinaryProblem]
) -> dict[str, np.ndarray]:
    """Return `bootstrap` estimates of the AUC, average precision and calibration slope, by name.

    Each is a mean over `problems`, computed from histograms, with shape (1 + RESAMPLE_COUNT,).
    """
    if not problems:
        return {}
    estimates_by_class = [_bootstrap_binary_metrics(bootstrap, *problem) for problem in problems]
    mean_estimates = {}
    for name in estimates_by_class[0]:
        # A metric is undefined for a class that is absent from a resample.
        values = np.ma.masked_invalid([estimates[name] for estimates in estimates_by_class])
        mean_estimates[name] = values.mean(axis=0).filled(np.nan)
    return mean_estimates


@np.errstate(divide="ignore", invalid="ignore")
def _bootstrap_binary_metrics(
    bootstrap: ClusterBootstrap, positive_mask: np.ndarray, probabilities: np.ndarray
) -> dict[str, np.ndarray]:
    """Return estimates of one class's AUC, average precision and calibration slope.

    They are computed from histograms of `probabilities`, for all resamples at once.
    """
    quantiles = np.linspace(0, 1, RANKING_QUANTILE_COUNT)
    positive_edges = np.quantile(probabilities[positive_mask], quantiles, method="nearest")
    negative_edges = np.quantile(probabilities[~positive_mask], quantiles, method="nearest")
    edges = np.union1d(positive_edges, negative_edges)
    # Bin 0 has the highest probabilities.
    bin_indices = len(edges) - np.searchsorted(edges, probabilities, side="right")
    positive_counts = bootstrap.compute_histograms(positive_mask, bin_indices)
    negative_counts = bootstrap.compute_histograms(~positive_mask, bin_indices)

    true_positives = positive_counts.cumsum(axis=1)
    flagged_counts = (positive_counts + negative_counts).cumsum(axis=1)
    positive_totals = positive_counts.sum(axis=1, keepdims=True)
    recalls = true_positives / positive_totals
    recall_increments = positive_counts / positive_totals
    trapezoid_areas = (recalls - recall_increments / 2) * negative_counts
    weighted_precisions = recall_increments * true_positives / np.maximum(flagged_counts, 1)

    log_odds_sums = np.bincount(bin_indices, _compute_log_odds(probabilities))
    mean_log_odds = log_odds_sums / np.bincount(bin_indices)
    slopes = _fit_calibration_slopes(mean_log_odds, positive_counts, negative_counts)
    return {
        "auc": trapezoid_areas.sum(axis=1) / negative_counts.sum(axis=1),
        "average_precision": weighted_precisions.sum(axis=1),
        "calibration_slope": slopes,
    }


@np.errstate(all="ignore")
def _fit_calibration_slopes(
    log_odds: np.ndarray, positive_counts: np.ndarray, negative_counts: np.ndarray
) -> np.ndarray:
    """Return each sample's slope in a logistic regression of the outcome on `log_odds` (Cox 1958).

    All samples are fitted at once by Newton's method. A slope is NaN if that does not converge.

    Args:
        log_odds: The predicted log-odds of each bin, shape (bin_count,).
        positive_counts: The number of positive rows, shape (sample_count, bin_count).
        negative_counts: The number of negative rows, with the same shape.
    """
    from scipy.special import expit  # Lazy: `predict` must start fast.

    sample_count = len(positive_counts)
    x = log_odds - log_odds.mean()
    if not np.ptp(x):
        return np.full(sample_count, np.nan)
    row_counts = positive_counts + negative_counts
    intercepts = np.zeros((sample_count, 1))
    slopes = np.zeros((sample_count, 1))
    slope_steps = np.full((sample_count, 1), np.inf)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = expit(intercepts + slopes * x)
        expected_counts = row_counts * probabilities
        residuals = positive_counts - expected_counts
        weights = expected_counts * (1 - probabilities)
        # Centring x on its weighted mean makes the 2 x 2 Hessian diagonal.
        weight_sums = weights.sum(axis=1, keepdims=True)
        x_means = weights @ x[:, None] / weight_sums
        x_centred = x - x_means
        slope_hessians = (weights * x_centred**2).sum(axis=1, keepdims=True)
        slope_steps = (residuals * x_centred).sum(axis=1, keepdims=True) / slope_hessians
        slopes += slope_steps
        intercepts += residuals.sum(axis=1, keepdims=True) / weight_sums - x_means * slope_steps
        if not (np.abs(slope_steps) > CALIBRATION_SLOPE_TOLERANCE).any():
            break
    return np.where(np.abs(slope_steps) <= CALIBRATION_SLOPE_TOLERANCE, slopes, np.nan)[:, 0]


def _compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    from scipy.special import logit  # Lazy: `predict` must start fast.

    clipped = np.clip(probabilities.astype(float), PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    return logit(clipped)
