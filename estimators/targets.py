"""Conversion of the target `y`, and detection of its unlabelled rows."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

# `str()` of None, NaN, `pandas.NA` and NaT. Comparing strings avoids importing pandas.
_MISSING_VALUE_STRINGS = ("None", "nan", "<NA>", "NaT")


def convert_to_label_array(y: ArrayLike) -> np.ndarray:
    """Return `y` as an array of shape (n_samples,). A column vector is flattened with a warning."""
    labels = np.asarray(y)
    if isinstance(y, list | tuple) and labels.dtype.kind == "U":
        # A string dtype would convert the markers -1 and NaN to text.
        labels = np.array(y, object)
    return column_or_1d(labels, warn=True)


def get_missing_mask(labels: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the `labels` that are None, NaN, `pandas.NA` or NaT."""
    if labels.dtype.kind == "O":
        is_missing = [
            not isinstance(label, str) and str(label) in _MISSING_VALUE_STRINGS for label in labels
        ]
        return np.array(is_missing, bool)
    if labels.dtype.kind == "U":
        return labels == "nan"
    return labels != labels  # True for NaN and NaT. Unlike `np.isnan`, it accepts every dtype.


def select_labelled_targets(
    y: ArrayLike, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the labelled rows of `y`, of shape (n_samples,), and those rows' labels.

    A missing value always marks an unlabelled row. The label -1 also does, unless it is one of
    `classes`, or `classes` is None, which means regression.
    """
    labels = convert_to_label_array(y)
    labelled_mask = ~get_missing_mask(labels)
    if classes is not None and not _is_minus_one(classes).any():
        labelled_mask[labelled_mask] = ~_is_minus_one(labels[labelled_mask])
    labels = labels[labelled_mask]
    if labels.dtype == object and not any(isinstance(label, str) for label in labels):
        # The object dtype was needed only for the missing values, so infer the dtype again.
        labels = np.array(labels.tolist())
    return labelled_mask, labels


def is_sign_encoded(labels: np.ndarray) -> bool:
    """Return whether `labels` include +1 and have no value other than -1 and +1."""
    is_plus_one = (labels == 1) | (labels == "1") | (labels == "+1")
    return bool(is_plus_one.any() and (is_plus_one | _is_minus_one(labels)).all())


def _is_minus_one(labels: np.ndarray) -> np.ndarray:
    return (labels == -1) | (labels == "-1")
