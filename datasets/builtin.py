"""Datasets that need no file: two that scikit-learn bundles, and two synthetic ones.

The synthetic datasets are those of Xie, Liu, Dai and Rong (2020).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .dataset import Dataset
from .labels import make_target_column
from .table import make_numeric_table

SINC_MAX_ABSOLUTE_X = 10
SINC_NOISE_STD = 0.05
MOON_NOISE_STD = 0.1
# The lower moon is the upper one, rotated by 180 degrees and centred on this point.
LOWER_MOON_CENTRE = (1, 0.5)


def make_dataset_from_arrays(
    source: str,
    x: np.ndarray,
    y: np.ndarray,
    classes: Sequence[str] = (),
    column_names: Sequence[str] | None = None,
) -> Dataset:
    """Return a dataset with numeric features.

    Args:
        source: The dataset's name in messages.
        x: The features, (row_count, column_count), with NaN for missing values.
        y: Indices into `classes`, or target values, (row_count,), with NaN if unlabelled.
        classes: The class names. Empty for a regression.
        column_names: The feature names. The default is x1, x2 and so on.
    """
    return Dataset(source, make_numeric_table(x, column_names), make_target_column(y, classes))


def load_wdbc() -> Dataset:
    """Return Wisconsin Diagnostic Breast Cancer (Wolberg, Street and Mangasarian; UCI)."""
    from sklearn.datasets import load_breast_cancer  # Imported lazily, because it is slow.

    bunch: Any = load_breast_cancer()
    return make_dataset_from_arrays(
        "WDBC", bunch.data, bunch.target, bunch.target_names.tolist(), bunch.feature_names.tolist()
    )


def load_digits_dataset() -> Dataset:
    """Return handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak; UCI)."""
    from sklearn.datasets import load_digits  # Imported lazily, because it is slow.

    x, y = map(np.asarray, load_digits(return_X_y=True))
    column_names = [f"pixel {index:02}" for index in range(x.shape[1])]
    return make_dataset_from_arrays("digits", x, y, tuple("0123456789"), column_names)


def make_sinc(row_count: int = 4000, seed: int = 0) -> Dataset:
    """Return `row_count` noisy samples of sin(x) / x, drawn with `seed`: a regression."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-SINC_MAX_ABSOLUTE_X, SINC_MAX_ABSOLUTE_X, row_count)
    y = np.sinc(x / np.pi) + rng.normal(0, SINC_NOISE_STD, row_count)
    return make_dataset_from_arrays("SinC", x[:, None], y)


def make_two_moons(row_count: int = 800, seed: int = 0) -> Dataset:
    """Return `row_count` noisy points, drawn with `seed`, on two interleaved half circles."""
    rng = np.random.default_rng(seed)
    is_lower = rng.permutation(row_count) % 2
    angles = rng.uniform(0, np.pi, row_count)
    x = np.column_stack([np.cos(angles), np.sin(angles)])
    x = np.where(is_lower[:, None], np.array(LOWER_MOON_CENTRE) - x, x)
    x += rng.normal(0, MOON_NOISE_STD, x.shape)
    return make_dataset_from_arrays("2-Moon", x, is_lower, ("upper", "lower"))
