"""Evaluating a model on labelled rows, overall and by subgroup."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import format_names
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.partitioning import assign_privacy_unit_ids
from ..models.model import Model
from .curves import compute_classification_curves, compute_regression_curves
from .intervals import compute_metrics_with_intervals
from .metrics import choose_positive_class
from .thresholds import DecisionThreshold, round_probabilities, select_classes

# The probabilities in the table of thresholds. They are denser near 0, for rare classes.
DECISION_THRESHOLDS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07),
    *(0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
)
# The minimum row count for the note that the model never predicts some class.
MIN_ROWS_FOR_ALL_CLASSES = 50


def evaluate_model(
    model: Model,
    dataset: Dataset,
    threshold: DecisionThreshold | None = None,
    subgroups: dict[str, np.ndarray] | None = None,
    include_curves: bool = False,
) -> dict[str, Any]:
    """Return the metrics of `model` on `dataset`, with the keys described in docs/reference.md.

    Args:
        model: The model to evaluate.
        dataset: The rows to evaluate on, which must all be labelled.
        threshold: Overrides the rule of predicting the most probable class, and sets the
            positive class.
        subgroups: The rows of each subgroup to evaluate separately, by name.
        include_curves: Whether to add the data for the report's charts, as `curves`.
    """
    classes = model.schema.classes
    predicted = model.predict(dataset.features).astype(float)
    if classes:
        predicted = round_probabilities(predicted)
    y = encode_labels(dataset, classes)
    group_ids = assign_privacy_unit_ids(dataset)
    positive_class_index = threshold.class_index if threshold else choose_positive_class(y)
    has_positive_class = len(classes) == 2 or threshold is not None

    def evaluate_rows(rows: np.ndarray | slice) -> dict[str, Any]:
        metrics = compute_metrics_with_intervals(
            y[rows], predicted[rows], group_ids[rows], positive_class_index, threshold
        )
        if has_positive_class:
            flagged_mask = select_classes(predicted[rows], threshold) == positive_class_index
            metrics |= _compute_confusion_rates(y[rows] == positive_class_index, flagged_mask)
        return metrics

    evaluation = evaluate_rows(slice(None))
    evaluation["notes"] = []
    if has_positive_class:
        evaluation["positive"] = classes[positive_class_index]
        evaluation["thresholds"] = _evaluate_thresholds(
            y == positive_class_index, predicted[:, positive_class_index]
        )
    if classes:
        predicted_classes = select_classes(predicted, threshold)
        evaluation["classes"] = _evaluate_classes(classes, y, predicted_classes)
        prediction_counts = np.bincount(predicted_classes, minlength=len(classes))
        evaluation["notes"] = describe_unpredicted_classes(classes, prediction_counts, threshold)
    if subgroups:
        evaluation["groups"] = {name: evaluate_rows(rows) for name, rows in subgroups.items()}
    if include_curves and classes:
        evaluation["curves"] = compute_classification_curves(y, predicted, positive_class_index)
    elif include_curves:
        evaluation["curves"] = compute_regression_curves(y, predicted)
    return evaluation


def describe_unpredicted_classes(
    classes: Sequence[str], prediction_counts: np.ndarray, threshold: DecisionThreshold | None
) -> list[str]:
    """Return a note on the `classes` whose `prediction_counts` (class_count,) are 0, if any.

    The suggested remedy depends on whether the predictions already used a `threshold`.
    """
    unpredicted_classes = [
        name for name, count in zip(classes, prediction_counts, strict=True) if not count
    ]
    row_count = prediction_counts.sum()
    if not unpredicted_classes or row_count < MIN_ROWS_FOR_ALL_CLASSES:
        return []
    remedy = "Try another `threshold`." if threshold else "To flag a rare class, give `threshold`."
    return [
        f"The model never predicts {format_names(unpredicted_classes)} in these {row_count:,} "
        f"rows. {remedy} `peerfit evaluate` shows the sensitivity and precision of each threshold."
    ]


def _evaluate_thresholds(
    positive_mask: np.ndarray, probabilities: np.ndarray
) -> list[dict[str, float | None]]:
    """Return the confusion rates of the positive class at each of `DECISION_THRESHOLDS`."""
    return [
        {
            "threshold": threshold,
            **_compute_confusion_rates(positive_mask, probabilities >= threshold),
        }
        for threshold in DECISION_THRESHOLDS
    ]


def _evaluate_classes(
    classes: Sequence[str], y: np.ndarray, predicted_classes: np.ndarray
) -> list[dict[str, Any]]:
    """Return the name, row count and one-vs-rest confusion rates of each of `classes`.

    `y` and `predicted_classes` hold indices into `classes`, with shape (row_count,).
    """
    return [
        {
            "name": name,
            "rows": int(np.sum(y == index)),
            **_compute_confusion_rates(y == index, predicted_classes == index),
        }
        for index, name in enumerate(classes)
    ]


def _compute_confusion_rates(
    positive_mask: np.ndarray, flagged_mask: np.ndarray
) -> dict[str, float | None]:
    """Return the predicted positive rate (`flagged`), recall, precision and specificity.

    `positive_mask` marks the actual positives, and `flagged_mask` the predicted ones. A rate is
    None if its denominator is 0.
    """
    negative_mask = ~positive_mask
    return {
        "flagged": float(flagged_mask.mean()),
        "recall": float(flagged_mask[positive_mask].mean()) if positive_mask.any() else None,
        "precision": float(positive_mask[flagged_mask].mean()) if flagged_mask.any() else None,
        "specificity": (
            float(1 - flagged_mask[negative_mask].mean()) if negative_mask.any() else None
        ),
    }
