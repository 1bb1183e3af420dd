"""Tests of class inference and label encoding."""

import numpy as np
import pytest
from tables import write_and_read_dataset

from peerfit.core.errors import InputError
from peerfit.datasets.dataset import concatenate_datasets
from peerfit.datasets.labels import encode_labels, find_classes


def make_dataset(directory, labels, file_name="data.csv"):
    """Write a CSV file whose target column `y` holds `labels`, and read it back."""
    rows = [["x", "y"], *([0.5, label] for label in labels)]
    return write_and_read_dataset(directory, rows, "y", file_name)


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        (["dog", "Cat", " cat", "", "?", "NA"], ("Cat", "dog")),
        (["+1", "-1", "1"], ("-1", "+1")),
        (["02", "10", "01"] * 2, ("01", "02", "10")),
        (["1.0", "0.0", ""], ("0.0", "1.0")),
        (["grade 10", "grade 2", "None", "3"], ("3", "grade 2", "grade 10", "None")),
        ([*[1, 2] * 20, "other"], ("1", "2", "other")),
        ([*range(13), 14], tuple(map(str, [*range(13), 14]))),
        ([1.5, 2.5] * 9, ()),
        ([*range(3, 18)] * 9, ()),
        ([*range(100)] * 3, ()),
        ([150, 320, 275, 410, 95], ()),
        ([*range(50), "lost"], ()),
    ],
)
def test_inferred_classes_keep_spelling_and_sort_naturally(tmp_path, labels, expected_classes):
    assert find_classes([make_dataset(tmp_path, labels)], None) == expected_classes


def test_explicit_task_overrides_inference(tmp_path):
    assert find_classes([make_dataset(tmp_path, [0, 1])], "regression") == ()
    classes = find_classes([make_dataset(tmp_path, range(100))], "classification")
    assert classes == tuple(map(str, range(100)))


@pytest.mark.parametrize(
    ("labels", "task", "expected_message"),
    [
        (["", "?"], None, "No row has a label"),
        (["a", "A", ""], None, "Every label in 'y' is 'a'"),
        ([f"name {index}" for index in range(40)], None, "hardly ever repeat"),
        (range(1001), "classification", "1,001 classes, and the limit is 1,000"),
        (["2024-01-01", "2024-01-02"], None, "holds dates"),
    ],
)
def test_unusable_target_is_rejected(tmp_path, labels, task, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_classes([make_dataset(tmp_path, labels)], task)


@pytest.mark.parametrize(
    ("first_labels", "second_labels"),
    [([1, -1], ["yes", "no"]), ([1, -1], [1, 0])],
)
@pytest.mark.parametrize("task", [None, "classification"])
def test_conflicting_class_encodings_are_rejected(tmp_path, first_labels, second_labels, task):
    datasets = [
        make_dataset(tmp_path, first_labels, "a.csv"),
        make_dataset(tmp_path, second_labels, "b.csv"),
    ]
    with pytest.raises(InputError, match=r"a\.csv has the classes .*b\.csv has"):
        find_classes(datasets, task)


def test_files_may_lack_classes_or_labels(tmp_path):
    labels_by_file = [["1.0", "2.0"], ["2", "Other"], ["other"], [""]]
    datasets = [make_dataset(tmp_path, labels) for labels in labels_by_file]
    classes = find_classes(datasets, None)
    assert classes == ("1.0", "2.0", "Other")
    np.testing.assert_equal(
        encode_labels(concatenate_datasets(datasets), classes), [0, 1, 1, 2, 2, np.nan]
    )


@pytest.mark.parametrize(
    ("classes", "expected_message"),
    [(("1", "2"), "is not one of the classes"), ((), "is not a number")],
)
def test_invalid_label_is_reported_with_line_number(tmp_path, classes, expected_message):
    with pytest.raises(InputError, match=f"line 4: the label 'tow' {expected_message}"):
        encode_labels(make_dataset(tmp_path, [1, "", "tow", 2]), classes)
