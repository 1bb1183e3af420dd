"""Converting class probabilities to predicted classes."""

from dataclasses import dataclass

import numpy as np

PROBABILITY_DECIMAL_COUNT = 9


@dataclass(frozen=True)
class DecisionThreshold:
    """Predict class `class_index` whenever its probability is at least `min_probability`."""

    class_index: int
    min_probability: float


def round_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return `probabilities` as float64, rounded to the precision of a predictions file."""
    return probabilities.astype(float).round(PROBABILITY_DECIMAL_COUNT)


def select_classes(
    probabilities: np.ndarray, threshold: DecisionThreshold | None = None
) -> np.ndarray:
    """Return the predicted class index for each row of `probabilities` (row_count, class_count).

    Without a `threshold`, this is the most probable class. With one, it is the threshold's class
    in the rows that reach it, and the most probable other class in the rest.
    """
    if threshold is None:
        return probabilities.argmax(axis=1)
    is_threshold_class = np.arange(probabilities.shape[1]) == threshold.class_index
    best_other_classes = np.where(is_threshold_class, -1, probabilities).argmax(axis=1)
    flagged_mask = probabilities[:, threshold.class_index] >= threshold.min_probability
    return np.where(flagged_mask, threshold.class_index, best_other_classes)
