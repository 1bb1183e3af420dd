"""The constant, ridge and logistic regression baselines that federated models are compared with.

scikit-learn is imported with this module, and not lazily. Baselines are fitted in a thread pool
inside `limit_blas_threads`, which covers SciPy's BLAS only if that is already loaded.
"""

import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV

from ..core.threads import limit_blas_threads
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.table import Column, Table
from ..datasets.text import normalise_name
from ..models.encoders import StandardEncoding

RIDGE_PENALTIES = np.logspace(-2, 4, 13)
# L2 penalties: scikit-learn's default, and a stronger one for few labels.
LOGISTIC_PENALTIES = (1.0, 10.0)
LOGISTIC_MAX_ITERATIONS = 300
LOGISTIC_GRADIENT_TOLERANCE = 1e-5
# Only this many of a column's most frequent categories are one-hot encoded.
MAX_CATEGORY_COUNT = 100
# Training rows are subsampled so that the design matrix has at most this many entries.
MAX_DESIGN_MATRIX_SIZE = 2**24
PREDICTION_BATCH_SIZE = 8192
# Standardised features are clipped to this, so that a mistyped value cannot overflow.
MAX_Z_SCORE = 1e6

# Maps features (row_count, feature_count) to predictions in the format of `Model.predict`.
type PredictFunction = Callable[[np.ndarray], np.ndarray]

# Users cannot act on these warnings: a baseline that stops at its iteration limit is still usable,
# and a small site may have few rows of each class. The filters are process-wide because
# `warnings.catch_warnings` is not thread-safe. The Python estimators do not import this module.
warnings.filterwarnings("ignore", category=ConvergenceWarning, module=r"sklearn\.linear_model")
warnings.filterwarnings("ignore", "The number of unique classes", module=r"sklearn\.")


def fit_ridge_regression(x: np.ndarray, y: np.ndarray) -> PredictFunction:
    """Fit `y` (row_count,) to `x` (row_count, feature_count), and return the predict function.

    The penalty is the one of `RIDGE_PENALTIES` with the least leave-one-out error.
    """
    return RidgeCV(alphas=RIDGE_PENALTIES).fit(x, y).predict


def fit_logistic_regression(
    x: np.ndarray, y: np.ndarray, class_count: int, penalty: float
) -> PredictFunction:
    """Fit a logistic regression, and return a function that predicts all classes' probabilities.

    Args:
        x: The features, shape (row_count, feature_count).
        y: The class indices, shape (row_count,), with at least two distinct values.
        class_count: The number of classes. One that is absent from `y` gets probability 0.
        penalty: The loss is the summed log loss plus `penalty` / 2 times the squared weights.
    """
    classifier = LogisticRegression(
        alpha=penalty, tol=LOGISTIC_GRADIENT_TOLERANCE, max_iter=LOGISTIC_MAX_ITERATIONS
    ).fit(x, y)

    def predict_probabilities(features: np.ndarray) -> np.ndarray:
        probabilities = np.zeros((len(features), class_count))
        probabilities[:, classifier.classes_] = classifier.predict_proba(features)
        return probabilities

    return predict_probabilities


@limit_blas_threads()
@np.errstate(over="ignore", invalid="ignore")
def predict_linear_baselines(
    dataset: Dataset, test_table: Table, classes: tuple[str, ...]
) -> list[np.ndarray]:
    """Fit the baselines to `dataset`, and return each one's predictions for `test_table`.

    The first is the constant baseline. Unless the labels are constant or no column is usable, it
    is followed by a logistic regression for each of `LOGISTIC_PENALTIES`, or by a ridge regression.

    Args:
        dataset: The training rows, which must all be labelled.
        test_table: The features to predict from.
        classes: The class names, which are empty for a regression.

    Returns:
        Arrays of shape (test_row_count, class_count), or (test_row_count,) for a regression.
    """
    encoding = _fit_encoding(dataset.features, test_table)
    dataset = dataset.sample_rows(MAX_DESIGN_MATRIX_SIZE // (encoding.width + 1))
    y = encode_labels(dataset, classes)
    constant_predictions = _predict_constant(y, len(classes), test_table.row_count)
    if not np.ptp(y) or not encoding.width:
        return [constant_predictions]

    def encode_table(table: Table) -> np.ndarray:
        features = encoding(table).astype(float, copy=False).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        # A column whose mean overflows is encoded as NaN, which scikit-learn rejects.
        return np.nan_to_num(features, copy=False)

    x = encode_table(dataset.features)
    if classes:
        predict_functions = [
            fit_logistic_regression(x, y.astype(int), len(classes), penalty)
            for penalty in LOGISTIC_PENALTIES
        ]
    else:
        predict_functions = [fit_ridge_regression(x, y)]
    predictions_by_batch = []
    for batch in test_table.iter_batches(PREDICTION_BATCH_SIZE):
        x_batch = encode_table(batch)
        predictions_by_batch.append([predict(x_batch) for predict in predict_functions])
    return [constant_predictions, *np.concatenate(predictions_by_batch, axis=1)]


def _predict_constant(y: np.ndarray, class_count: int, row_count: int) -> np.ndarray:
    """Return the class frequencies of `y`, or its mean if `class_count` is 0, `row_count` times."""
    if not class_count:
        return np.full(row_count, y.mean())
    # Laplace smoothing, so that a class that is absent from a few labels is not ruled out.
    class_counts = np.bincount(y.astype(int), minlength=class_count) + 1
    return np.broadcast_to(class_counts / class_counts.sum(), (row_count, class_count))


def _fit_encoding(training_table: Table, test_table: Table) -> StandardEncoding:
    """Return a standardising and one-hot encoding of the columns that both tables have."""
    columns = [
        column
        for column in training_table.columns
        if column.name in test_table and column.column_type == test_table[column.name].column_type
    ]
    numeric_names = tuple(
        column.name for column in columns if column.column_type in ("number", "date")
    )
    categories_by_column = {
        column.name: _find_most_frequent_categories(column)
        for column in columns
        if column.column_type == "category"
    }
    return StandardEncoding.from_table(training_table, numeric_names, categories_by_column)


def _find_most_frequent_categories(column: Column) -> tuple[str, ...]:
    """Return the normalised names of up to `MAX_CATEGORY_COUNT` categories, most frequent first."""
    counts = np.bincount(column.values[column.present_mask])
    codes = np.argsort(-counts)[:MAX_CATEGORY_COUNT]
    return tuple(normalise_name(column.levels[code]) for code in codes if counts[code])
