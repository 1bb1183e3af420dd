"""Inferring the task and the classes from a target column, and encoding its labels as numbers.

A numeric target column may store the original spellings of its values in `Column.levels`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations

import numpy as np

from ..core.errors import InputError, format_names
from .dataset import Dataset
from .limits import check_class_count
from .schema import Task
from .table import MISSING_CODE, Column
from .text import (
    format_number,
    normalise_boolean,
    normalise_level,
    normalise_name,
    parse_plain_number,
)

# An integer target with more distinct values than this is inferred as a regression.
MAX_INTEGER_CLASS_COUNT = 20
# Up to this many distinct integers that repeat are classes, even if they could be counts.
MAX_UNAMBIGUOUS_CLASS_COUNT = 10
# Integers "repeat" if there are at least this many labels per distinct value.
MIN_LABELS_PER_CLASS = 2
# Integer labels are class codes if the smallest is one of these, and their range is less than
# MAX_CODE_RANGE_RATIO times the number of distinct labels.
FIRST_CLASS_CODES = (-1, 0, 1)
MAX_CODE_RANGE_RATIO = 1.2
# A target with more distinct values than this fraction of its labels is not inferred as classes.
MAX_DISTINCT_LABEL_FRACTION = 0.9
# Digit sequences are zero-padded to this width for natural sorting.
NATURAL_SORT_DIGIT_COUNT = 20
# Two binary encodings that must not be mixed across files.
CONFLICTING_BINARY_ENCODINGS = {frozenset(("-1", "1")), frozenset(("0", "1"))}

type ClassKeys = frozenset[str]


def normalise_class_name(name: str) -> str:
    """Return the comparison key of the class `name`. `1`, `+1` and `1.0` have the same key."""
    return normalise_level(name)


def _normalise_boolean_class_name(name: str) -> str:
    return normalise_boolean(normalise_class_name(name))


def _select_class_normaliser(names: Iterable[str]) -> Callable[[str], str]:
    """Return the function that maps each of the class `names` to its comparison key.

    If `names` are all spellings of yes and no, the function maps them to "1" and "0". Three single
    letters, such as T, F and N, remain three classes.
    """
    keys = set(map(normalise_class_name, names))
    is_boolean = set(map(normalise_boolean, keys)) == {"0", "1"}
    is_three_letters = len(keys) == 3 and all(len(key) == 1 and key.isalpha() for key in keys)
    if is_boolean and not is_three_letters:
        return _normalise_boolean_class_name
    return normalise_class_name


def is_classification_target(target: Column) -> bool:
    """Return whether `target` is inferred to hold classes.

    It does if it holds text, or a few distinct integers that repeat or are nearly consecutive
    from -1, 0 or 1.
    """
    if target.is_dictionary_encoded:
        return True
    labels = target.values[target.present_mask]
    distinct_values = np.unique(labels)
    distinct_count = len(distinct_values)
    if target.column_type == "date" or distinct_count > MAX_INTEGER_CLASS_COUNT:
        return False
    if np.any(distinct_values % 1):
        return False
    if distinct_count <= 2:
        return True
    is_nearly_consecutive = np.ptp(distinct_values) < MAX_CODE_RANGE_RATIO * distinct_count
    if distinct_values[0] in FIRST_CLASS_CODES and is_nearly_consecutive:
        return True
    has_repeats = len(labels) >= MIN_LABELS_PER_CLASS * distinct_count
    return distinct_count <= MAX_UNAMBIGUOUS_CLASS_COUNT and has_repeats


def find_classes(datasets: Sequence[Dataset], task: Task | None) -> tuple[str, ...]:
    """Return the class names in `datasets`, in natural order, or an empty tuple for a regression.

    The task is inferred if `task` is None. Each class keeps its spelling in the first dataset that
    has it. Raises InputError if the labels are unsuitable for training.
    """
    sources = []
    targets = []
    for dataset in datasets:
        if dataset.target is not None and dataset.labelled_mask.any():
            sources.append(dataset.source)
            targets.append(dataset.target)
    if not targets:
        raise InputError("No row has a label. Fill in the target for some rows.")
    target_name = targets[0].name
    if any(target.column_type == "date" for target in targets):
        raise InputError(
            f"The target {target_name!r} holds dates. Write it as a number, such as days."
        )
    if task == "regression" or (task is None and _is_regression_inferred(targets)):
        return ()

    classes = _merge_class_names(sources, targets)
    check_class_count(target_name, len(classes))
    if len(classes) == 1:
        raise InputError(
            f"Every label in {target_name!r} is {classes[0]!r}. "
            "Label some rows of another class too."
        )
    label_count = sum(int(target.present_mask.sum()) for target in targets)
    max_inferred_count = max(MAX_INTEGER_CLASS_COUNT, MAX_DISTINCT_LABEL_FRACTION * label_count)
    if task is None and len(classes) > max_inferred_count:
        raise InputError(
            f"The labels in {target_name!r} hardly ever repeat: {format_names(classes, 3)}. "
            "Check `target`, or add `task=classification`."
        )
    return classes


def _is_regression_inferred(targets: Sequence[Column]) -> bool:
    """Return whether all `targets` are numeric, and their combined labels are not classes."""
    if any(target.is_dictionary_encoded for target in targets):
        return False
    labels = np.concatenate([target.values[target.present_mask] for target in targets])
    return not is_classification_target(Column(targets[0].name, "number", labels))


def _merge_class_names(sources: Sequence[str], targets: Sequence[Column]) -> tuple[str, ...]:
    """Return the distinct classes of `targets` in natural order. `sources` are for messages."""
    name_lists = [_factorise_labels(target)[0] for target in targets]
    normalise = _select_class_normaliser(name for names in name_lists for name in names)
    if normalise is normalise_class_name:
        _check_class_names_match(sources, name_lists)
    # Reversed, so that the spelling in the first file takes precedence.
    name_by_key = {normalise(name): name for names in reversed(name_lists) for name in names}
    return tuple(sorted(name_by_key.values(), key=_make_natural_sort_key))


def encode_labels(dataset: Dataset, classes: Sequence[str]) -> np.ndarray:
    """Return the labels of `dataset` as floats, (row_count,), with NaN for unlabelled rows.

    A label becomes its index in `classes`, or its numeric value if `classes` is empty. Raises
    InputError, with the line number, for a label that cannot be encoded.
    """
    labelled_mask = dataset.labelled_mask
    if dataset.target is None or not labelled_mask.any():
        return np.full(dataset.row_count, np.nan)
    if not classes and not dataset.target.is_dictionary_encoded:
        return dataset.target.values

    names, name_indices = _factorise_labels(dataset.target)
    if classes:
        normalise = _select_class_normaliser(classes) if len(classes) == 2 else normalise_class_name
        class_index_by_key = {normalise(name): index for index, name in enumerate(classes)}
        values = [class_index_by_key.get(normalise(name)) for name in names]
        problem = f"is not one of the classes {format_names(tuple(classes))}. Correct it"
    else:
        values = [parse_plain_number(name) for name in names]
        problem = "is not a number, but the task is regression. Name the classes with `classes`"
    if None in values:
        invalid_index = values.index(None)
        location = dataset.source
        if dataset.line_numbers is not None:
            line_numbers = dataset.line_numbers[labelled_mask][name_indices == invalid_index]
            location += f", line {line_numbers[0]}"
        raise InputError(
            f"{location}: the label {names[invalid_index]!r} {problem}, or leave the cell empty."
        )
    y = np.full(dataset.row_count, np.nan)
    y[labelled_mask] = np.array(values, float)[name_indices]
    return y


def make_target_column(y: np.ndarray, classes: Sequence[str]) -> Column:
    """Return the column that `encode_labels` would encode as `y`, (row_count,), given `classes`."""
    if not classes:
        return Column("target", "number", np.asarray(y, float))
    codes = np.nan_to_num(y, nan=MISSING_CODE).astype(np.int32)
    return Column("target", "category", codes, tuple(classes))


def _factorise_labels(target: Column) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels of `target` as text, and each labelled row's index into them."""
    values, name_indices = np.unique(target.values[target.present_mask], return_inverse=True)
    if target.is_dictionary_encoded:
        return [target.levels[code] for code in values], name_indices
    spelling_by_value = {parse_plain_number(level): level for level in target.levels}
    names = [spelling_by_value.get(value) or format_number(value) for value in values.tolist()]
    return names, name_indices


def _make_natural_sort_key(name: str) -> tuple[bool, float, list[str]]:
    """Return a key that sorts numbers by value, then text, with `grade 2` before `grade 10`."""
    number = parse_plain_number(name)
    padded_name = re.sub(
        r"\d+", lambda digits: digits[0].zfill(NATURAL_SORT_DIGIT_COUNT), normalise_name(name)
    )
    return number is None, number or 0, padded_name.split()


def _check_class_names_match(sources: Sequence[str], name_lists: Sequence[list[str]]) -> None:
    """Raise InputError if two `sources` appear to name the same classes differently.

    `name_lists` holds the class names of each source.
    """
    files_by_keys = {
        frozenset(map(normalise_class_name, names)): (source, names)
        for source, names in zip(sources, name_lists, strict=True)
    }
    is_numeric = {
        keys: all(parse_plain_number(key) is not None for key in keys) for keys in files_by_keys
    }
    for keys, other_keys in combinations(files_by_keys, 2):
        is_mixed = is_numeric[keys] != is_numeric[other_keys]
        if _has_encoding_conflict(keys, other_keys, is_mixed, files_by_keys):
            source, names = files_by_keys[keys]
            other_source, other_names = files_by_keys[other_keys]
            raise InputError(
                f"{source} has the classes {format_names(names, 4)}, and {other_source} has "
                f"{format_names(other_names, 4)}. Use the same class names in all the files."
            )


def _has_encoding_conflict(
    keys: ClassKeys, other_keys: ClassKeys, is_mixed: bool, all_key_sets: Collection[ClassKeys]
) -> bool:
    """Return whether the class sets `keys` and `other_keys` of two files are incompatible.

    A file may lack classes, so disjoint sets are allowed in general. The conflicts are {-1, 1}
    against {0, 1}, and disjoint sets of which exactly one is all numeric (`is_mixed`). There is no
    conflict if some file's class set in `all_key_sets` contains both a class that only `keys` has
    and a class that only `other_keys` has.
    """
    if is_mixed:
        is_suspect = keys.isdisjoint(other_keys)
    else:
        is_suspect = {keys, other_keys} == CONFLICTING_BINARY_ENCODINGS
    return is_suspect and not any(
        key_set & (keys - other_keys) and key_set & (other_keys - keys) for key_set in all_key_sets
    )
