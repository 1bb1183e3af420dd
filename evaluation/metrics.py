"""Point estimates of prediction quality.

Throughout, `y` holds class indices or target values, shape (row_count,). `predicted` is the output
of `Model.predict`: probabilities (row_count, class_count), or values (row_count,).
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.table import Table
from ..models.model import Model, Predictor
from .thresholds import select_classes

# Of two classes, the second is the positive one unless the first has less than this frequency.
MINORITY_CLASS_FRACTION = 0.4

# One class against the rest: its row mask and its predicted probabilities, both (row_count,).
type BinaryProblem = tuple[np.ndarray, np.ndarray]


def choose_positive_class(y: np.ndarray) -> int:
    """Return the default positive class of binary `y`: 0 if it is present but rare, or else 1."""
    is_first_class_rare = 0 < np.mean(y == 0) < MINORITY_CLASS_FRACTION
    return 0 if is_first_class_rare else 1


def encode_targets(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return `y` in the shape of `predicted`: one-hot for classes, and unchanged for values."""
    if predicted.ndim == 1:
        return y
    return (y[:, None] == np.arange(predicted.shape[1])).astype(float)


def compute_mean_prediction(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the constant baseline, the mean or class frequencies of `y`, shaped as `predicted`."""
    return np.broadcast_to(encode_targets(y, predicted).mean(axis=0), predicted.shape)


def compute_squared_errors(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return each row's squared error of `predicted` against `y`: for classes, its Brier score."""
    squared_errors = (predicted - encode_targets(y, predicted)) ** 2
    return squared_errors.reshape(len(y), -1).sum(axis=1)


def compute_error(y: np.ndarray, predicted: np.ndarray) -> float:
    """Return the error rate of `predicted` against `y` for classes, or the RMSE for values."""
    if predicted.ndim == 1:
        return float(np.mean((predicted - y) ** 2) ** 0.5)
    return float(np.mean(select_classes(predicted) != y))


def compute_skill_score(y: np.ndarray, predicted: np.ndarray) -> float | None:
    """Return the Brier skill score (classes) or R² (values) of `predicted` against `y`.

    It is 1 minus the ratio of the squared error to that of the constant baseline, or None if `y`
    is constant.
    """
    if not np.ptp(y):
        return None
    baseline_errors = compute_squared_errors(y, compute_mean_prediction(y, predicted))
    return float(1 - compute_squared_errors(y, predicted).sum() / baseline_errors.sum())


def compute_roc_auc(y: np.ndarray, predicted: np.ndarray) -> float | None:
    """Return the area under the ROC curve of `predicted`, or None if `y` has only one class.

    With more than two classes, it is the one-vs-rest macro average over the classes in `y`.
    """
    return compute_mean_auc(split_one_vs_rest(y, predicted, positive_class_index=1))


def compute_mean_auc(problems: Sequence[BinaryProblem]) -> float | None:
    """Return the mean ROC AUC of `problems` on the same rows, or None if there is none.

    It uses the Mann-Whitney U statistic, which ranks all classes in one call. scikit-learn would
    validate its input again for each class of each site and training method.
    """
    from scipy.stats import rankdata  # Lazy: `predict` must start fast.

    if not problems:
        return None
    positive_masks = np.array([positive_mask for positive_mask, _ in problems])
    ranks = rankdata(np.array([probabilities for _, probabilities in problems], float), axis=1)
    positive_counts = positive_masks.sum(axis=1)
    negative_counts = (~positive_masks).sum(axis=1)
    min_rank_sums = positive_counts * (positive_counts + 1) / 2
    u_statistics = (ranks * positive_masks).sum(axis=1) - min_rank_sums
    return compute_finite_mean(u_statistics / (positive_counts * negative_counts))


def compute_mean_average_precision(problems: Sequence[BinaryProblem]) -> float | None:
    """Return the mean average precision of `problems`, or None if there is none."""
    average_precisions = []
    for problem in problems:
        _, recalls, precisions = compute_ranking_curves(*problem)
        average_precisions.append(np.diff(recalls) @ precisions[1:])
    return compute_finite_mean(average_precisions)


def compute_ranking_curves(
    positive_mask: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false positive rate, recall and precision at each threshold, highest first.

    `positive_mask` and `probabilities` have shape (row_count,), and there must be both positive and
    negative rows. No row reaches the first threshold, so the first precision is NaN. The other
    thresholds are the distinct `probabilities`.
    """
    from sklearn.metrics import confusion_matrix_at_thresholds  # Lazy: `predict` must start fast.

    # scikit-learn rejects NaN, so a row with no valid prediction is ranked last.
    scores = np.nan_to_num(probabilities.astype(float))
    _, false_positives, _, true_positives, _ = confusion_matrix_at_thresholds(
        positive_mask, scores, pos_label=True
    )
    return (
        np.append(0, false_positives / false_positives[-1]),
        np.append(0, true_positives / true_positives[-1]),
        np.append(np.nan, true_positives / (true_positives + false_positives)),
    )


def split_one_vs_rest(
    y: np.ndarray, predicted: np.ndarray, positive_class_index: int
) -> list[BinaryProblem]:
    """Return the binary problems that ranking metrics are averaged over.

    If `predicted` has two classes, there is one for `positive_class_index`. If it has more, there
    is one for each class in `y`. There is none for a regression, or if `y` has only one class.
    """
    if predicted.ndim == 1 or not np.ptp(y):
        return []
    class_indices = [positive_class_index] if predicted.shape[1] == 2 else np.unique(y).astype(int)
    return [(y == index, predicted[:, index]) for index in class_indices]


def compute_finite_mean(values: Iterable[Any]) -> float | None:
    """Return the mean of the finite `values`, or None if there is none."""
    finite_values = [value for value in values if np.isfinite(value)]
    return float(np.mean(finite_values)) if finite_values else None


def compute_model_error(model: Model, dataset: Dataset) -> float:
    """Return the error rate or RMSE of `model` on `dataset`, whose rows must all be labelled."""
    y = encode_labels(dataset, model.schema.classes)
    return compute_error(y, model.predict(dataset.features))


def compute_relative_gap(predictor: Predictor, reference: Predictor, table: Table) -> float:
    """Return the relative L2 distance of `predictor`'s scores on `table` from `reference`'s."""
    reference_scores = reference.predict_scores(table)
    distance = np.linalg.norm(predictor.predict_scores(table) - reference_scores)
    return float(distance / (np.linalg.norm(reference_scores) or 1))
