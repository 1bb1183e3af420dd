"""Data quality checks that run before training. Their notes never leave the site."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ..core.errors import format_names
from ..datasets.dataset import Dataset
from ..datasets.io.header_footer import TOTALS_ROW_PATTERN
from ..datasets.labels import encode_labels
from ..datasets.table import Column
from ..datasets.text import normalise_name, parse_plain_number

# A class or a category with at most this many rows is rare.
MAX_RARE_ROW_COUNT = 5
MAX_RARE_CLASS_NOTE_COUNT = 5
MAX_EXAMPLE_COUNT = 3
# A column with more categories than this has high cardinality.
HIGH_CARDINALITY_THRESHOLD = 50
# A category named like "Total" is reported if fewer than one in this many rows have it.
MIN_ROWS_PER_SUBTOTAL = 20

# A column is reported as target leakage if it explains more than this fraction of the variance.
CLASSIFICATION_LEAKAGE_THRESHOLD = 0.9
REGRESSION_LEAKAGE_THRESHOLD = 0.98
# Added to the leakage check's count of label changes between rows sorted by a column, because in a
# small sample a legitimate column can have few changes by chance.
LEAKAGE_ERROR_PSEUDOCOUNT = 3
# The leakage check needs more label changes than this to be expected in a random row order.
MIN_EXPECTED_LABEL_CHANGE_COUNT = 10
MIN_LEAKAGE_ROW_COUNT = 60
# Larger datasets are subsampled for the leakage check.
MAX_LEAKAGE_ROW_COUNT = 5000


def check_data_quality(datasets: Sequence[Dataset], classes: Sequence[str]) -> list[str]:
    """Return user-facing notes on suspicious labels and columns.

    Args:
        datasets: One peer's file, or all the files of a simulation.
        classes: The class names, which are empty for a regression.
    """
    targets = [encode_labels(dataset, classes) for dataset in datasets]
    notes = []
    if classes:
        notes += _check_shifted_class_codes(datasets, targets, classes)
        notes += _check_rare_classes(datasets, targets, classes)
    for dataset, y in zip(datasets, targets, strict=True):
        labelled_indices = np.flatnonzero(~np.isnan(y))
        stride = len(labelled_indices) // MAX_LEAKAGE_ROW_COUNT + 1
        sample_indices = labelled_indices[::stride]
        for column in dataset.features.columns:
            note = (
                _check_subtotal_rows(column)
                or _check_high_cardinality(column)
                or _check_target_leakage(
                    column.take_rows(sample_indices), y[sample_indices], bool(classes)
                )
            )
            if note:
                notes.append(f"{dataset.source}: column {column.name!r} {note}")
    return notes


def _check_shifted_class_codes(
    datasets: Sequence[Dataset], targets: Sequence[np.ndarray], classes: Sequence[str]
) -> list[str]:
    """Return a note if two files' numeric classes differ by an offset, such as 0/1 and 1/2.

    `targets` has the indices into `classes` for each of `datasets`, with NaN for unlabelled rows.
    """
    if any(parse_plain_number(name) is None for name in classes):
        return []
    source_by_class_indices: dict[tuple[int, ...], str] = {
        tuple(np.unique(y[~np.isnan(y)]).astype(int).tolist()): dataset.source
        for dataset, y in zip(datasets, targets, strict=True)
    }
    local_indices = list(next(iter(source_by_class_indices), ()))
    if len(datasets) == 1 and len(local_indices) == len(classes) - 1:
        # A real peer has only its own file. If that lacks one class, compare it with shifted codes.
        start = 1 if local_indices[0] == 0 else 0
        shifted_indices = tuple(range(start, start + len(local_indices)))
        source_by_class_indices[shifted_indices] = "another peer, perhaps,"

    for first, second in combinations(source_by_class_indices, 2):
        if len(first) == len(second) > 1 and len(set(np.subtract(first, second))) == 1:
            first_names = format_names([classes[index] for index in first])
            second_names = format_names([classes[index] for index in second])
            return [
                f"{source_by_class_indices[first]} has the classes {first_names}, and "
                f"{source_by_class_indices[second]} has {second_names}. If those are two ways to "
                "write the same classes, write each class one way in all the files."
            ]
    return []


def _check_rare_classes(
    datasets: Sequence[Dataset], targets: Sequence[np.ndarray], classes: Sequence[str]
) -> list[str]:
    """Return notes on the classes with so few rows in all `datasets` that they may be typos."""
    class_counts = np.zeros(len(classes), int)
    for y in targets:
        class_counts += np.bincount(y[~np.isnan(y)].astype(int), minlength=len(classes))
    rare_indices = np.flatnonzero((class_counts > 0) & (class_counts <= MAX_RARE_ROW_COUNT))

    notes = []
    for class_index in rare_indices[:MAX_RARE_CLASS_NOTE_COUNT].tolist():
        file_index = next(index for index, y in enumerate(targets) if class_index in y)
        dataset = datasets[file_index]
        location = ""
        if dataset.line_numbers is not None:
            line_number = dataset.line_numbers[targets[file_index] == class_index][0]
            location = f" (first on line {line_number})"
        row_count = class_counts[class_index]
        noun = "row" if row_count == 1 else "rows"
        notes.append(
            f"{dataset.source}: the class {classes[class_index]!r} has only {row_count} "
            f"{noun}{location}. If it is not a typo, label more rows of that class."
        )
    omitted_count = len(rare_indices) - MAX_RARE_CLASS_NOTE_COUNT
    if omitted_count > 0:
        notes.append(f"{omitted_count:,} more classes have at most {MAX_RARE_ROW_COUNT} rows.")
    return notes


def _check_subtotal_rows(column: Column) -> str | None:
    """Return a note if `column` has an infrequent category with a name like "Total"."""
    if column.column_type != "category" or len(column.levels) > HIGH_CARDINALITY_THRESHOLD:
        return None
    counts = np.bincount(column.values[column.present_mask], minlength=len(column.levels))
    infrequent_codes = np.flatnonzero(counts < counts.sum() / MIN_ROWS_PER_SUBTOTAL).tolist()
    subtotal_names = [
        column.levels[code]
        for code in infrequent_codes
        if TOTALS_ROW_PATTERN.fullmatch(normalise_name(column.levels[code]))
    ]
    if not subtotal_names:
        return None
    return (
        f"has {format_names(subtotal_names, MAX_EXAMPLE_COUNT)} among its values. "
        "If those rows are totals, delete them."
    )


def _check_high_cardinality(column: Column) -> str | None:
    """Return a note if most rows of `column` have a rare category.

    Typical causes are compound values such as 120/80, or a list of options in each cell.
    """
    if column.column_type != "category" or len(column.levels) <= HIGH_CARDINALITY_THRESHOLD:
        return None
    counts = np.bincount(column.values[column.present_mask])
    if counts[counts <= MAX_RARE_ROW_COUNT].sum() <= counts.sum() / 2:
        return None
    return (
        f"is of little or no use as it is: its {len(column.levels):,} categories, such as "
        f"{format_names(column.levels[:2])}, rarely repeat. If a cell holds several values, "
        "split them into separate columns."
    )


def _check_target_leakage(column: Column, y: np.ndarray, is_classification: bool) -> str | None:
    """Return a note if adjacent rows have almost the same label `y` when sorted by `column`."""
    if len(y) < MIN_LEAKAGE_ROW_COUNT or column.column_type in ("text", "empty"):
        return None
    # Break ties at random, because the file may be sorted by label.
    permutation = np.random.default_rng(0).permutation(len(y))
    y_sorted = y[permutation[np.argsort(column.values[permutation], kind="stable")]]
    if is_classification:
        class_fractions = np.bincount(y.astype(int)) / len(y)
        total_variance = 1 - class_fractions @ class_fractions  # The Gini impurity.
        if total_variance * len(y) <= MIN_EXPECTED_LABEL_CHANGE_COUNT:
            return None
        # Even with a perfect predictor, the label changes once between consecutive classes.
        min_change_count = np.count_nonzero(class_fractions) - 1
        error_count = np.count_nonzero(np.diff(y_sorted)) - min_change_count
        residual_variance = (error_count + LEAKAGE_ERROR_PSEUDOCOUNT) / len(y)
        threshold = CLASSIFICATION_LEAKAGE_THRESHOLD
    else:
        total_variance = np.var(y)
        # The difference of two independent residuals has twice their variance.
        residual_variance = np.mean(np.diff(y_sorted) ** 2) / 2
        threshold = REGRESSION_LEAKAGE_THRESHOLD
    if residual_variance >= (1 - threshold) * total_variance:
        return None
    return (
        "almost determines the target, which suggests target leakage. If it is not known at "
        f"prediction time, exclude it with `ignore={column.name}`."
    )


def describe_columns(dataset: Dataset) -> list[str]:
    """Return a line for each column of `dataset` that says how it was parsed, for `--check`."""
    lines = [f"{column.name}: {_describe_column(column)}." for column in dataset.features.columns]
    if dataset.target:
        lines.append(f"{dataset.target.name} (the target): {_describe_column(dataset.target)}.")
    return lines


def _describe_column(column: Column) -> str:
    """Return the type, format and missing value count of `column`, as a phrase."""
    parser = column.parser
    examples = format_names(column.levels[:MAX_EXAMPLE_COUNT])
    type_descriptions = {
        "number": f"numbers in {parser.unit}" if parser.unit else "numbers",
        "date": "dates",
        "category": f"categories, such as {examples}",
        "text": "text, left out",
        "empty": "empty",
    }
    description = type_descriptions[column.column_type]
    if parser.convention:
        description += f", {parser.convention}"
    missing_count = int(np.count_nonzero(~column.present_mask))
    if missing_count and column.column_type != "text":
        description += f", {missing_count:,} missing"
    return description
