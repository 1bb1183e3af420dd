"""The datasets, train/test split and scikit-learn baselines of the accuracy benchmarks."""

import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC

from peerfit.datasets.dataset import Dataset, ReadOptions
from peerfit.datasets.io.reader import read_dataset
from peerfit.datasets.labels import encode_labels, find_classes

CLASSIFICATION_DATASETS = (
    "wdbc", "g241c", "bci", "ozone", "cancer", "vehicle",
    "digit1", "usps", "coil", "g241d", "satellite", "letter", "adult",
)  # fmt: skip
MAX_ROW_COUNT = 6000
LABELLED_FRACTION = 0.05
MIN_LABELS_PER_CLASS = 5
# Without this floor, one dataset with no errors would make a geometric mean zero.
MIN_ERROR_RATE = 0.01


@cache
def load_dataset(data_directory: Path, name: str) -> Dataset:
    """Read `name`.csv.gz from any depth under `data_directory`, or exit if it is missing."""
    path = next(data_directory.rglob(f"{name}.csv.gz"), None)
    if path is None:
        raise SystemExit(f"{data_directory} has no {name}.csv.gz.")
    return read_dataset(path, ReadOptions("target"))


def shuffle_rows(dataset: Dataset, seed: int) -> Dataset:
    """Return at most `MAX_ROW_COUNT` rows of `dataset`, in a random order fixed by `seed`."""
    indices = np.random.default_rng(seed).permutation(dataset.row_count)
    return dataset.take_rows(indices[:MAX_ROW_COUNT])


def split_train_test(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Return the last three quarters of `dataset` for training, and the first for testing."""
    test_count = dataset.row_count // 4
    return dataset.take_rows(slice(test_count, None)), dataset.take_rows(slice(test_count))


def split_semi_supervised(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Shuffle `dataset` with `seed`. Return a training set with few labels, and a test set."""
    shuffled = shuffle_rows(dataset, seed)
    train, test = split_train_test(shuffled)
    y = encode_labels(train, find_classes([shuffled], "classification"))
    unlabelled_mask = np.ones(train.row_count, bool)
    for class_index in np.unique(y):
        row_indices = np.flatnonzero(y == class_index)
        label_count = max(MIN_LABELS_PER_CLASS, round(LABELLED_FRACTION * len(row_indices)))
        unlabelled_mask[row_indices[:label_count]] = False
    return train.mask_labels(unlabelled_mask), test


def encode_features(train: Dataset, test: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return one-hot encoded matrices of `train` and `test`, scaled by `train`'s moments."""
    x_train = _encode_one_hot(train)
    scaler = StandardScaler().fit(x_train)
    return scaler.transform(x_train), scaler.transform(_encode_one_hot(test))


def _encode_one_hot(dataset: Dataset) -> np.ndarray:
    blocks = []
    for column in dataset.features.columns:
        if column.is_dictionary_encoded:
            blocks.append(column.values[:, None] == np.arange(len(column.levels)))
        else:
            blocks.append(column.values)
    return np.column_stack(blocks)


def compute_baseline_errors(train: Dataset, test: Dataset) -> dict[str, float]:
    """Return the error rate on `test` of each scikit-learn baseline, fitted to all of `train`."""
    classes = find_classes([train, test], "classification")
    x_train, x_test = encode_features(train, test)
    y_train = np.nan_to_num(encode_labels(train, classes), nan=-1)
    y_test = encode_labels(test, classes)
    x_labelled = x_train[train.labelled_mask]
    y_labelled = y_train[train.labelled_mask]
    with warnings.catch_warnings(action="ignore"):
        models = {
            "forest": RandomForestClassifier(random_state=0).fit(x_labelled, y_labelled),
            "SVC": SVC().fit(x_labelled, y_labelled),
            "logistic": LogisticRegression().fit(x_labelled, y_labelled),
            "spreading": LabelSpreading("knn", alpha=0.8).fit(x_train, y_train),
        }
        return {
            name: float(np.mean(model.predict(x_test) != y_test)) for name, model in models.items()
        }


def compute_geometric_means(error_rates: Iterable[Iterable[float]]) -> np.ndarray:
    """Return the geometric mean of each column of `error_rates` `(dataset_count, method_count)`."""
    return np.exp(np.mean(np.log(np.maximum(list(error_rates), MIN_ERROR_RATE)), axis=0))
