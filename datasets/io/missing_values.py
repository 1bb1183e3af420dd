"""Markers of missing values, and detection of undeclared numeric markers such as -999."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..table import Column
from ..text import normalise_name, parse_plain_number
from .arrow import CellArray, is_in_set, make_string_array

# These denote a missing value in a column of any type.
_DEFAULT_MARKERS = {
    "", "?", "NA", "na", "N/A", "n/a", "N/a", "NaN", "nan", "NAN", "Nan", "NULL", "null", "Null",
    "<NA>", "NaT", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!",
}  # fmt: skip
# These are valid categories, but are no evidence against a column being numbers or dates.
NUMERIC_MISSING_MARKERS = frozenset(
    ("-", "--", "\u2013", "\u2014", ".", "n.a.", "none", "missing", "unknown", "inf", "-inf")
)
# In the target column, this also denotes a missing value.
TARGET_MISSING_MARKER = "."

# A suspected marker has at least this absolute value and this many occurrences in its column.
_MIN_SENTINEL_MAGNITUDE = 99
_MIN_SENTINEL_COUNT = 3


class MissingValues:
    """The set of strings that denote a missing value: the defaults, such as `NA`, and `markers`.

    `markers` match regardless of case and spacing, and numeric ones also match by value.
    """

    def __init__(self, markers: Sequence[str] = ()) -> None:
        self.marker_cells = make_string_array([*_DEFAULT_MARKERS, *markers])
        self._normalised_markers = {normalise_name(marker) for marker in markers}
        self._numeric_markers = [
            number for number in map(parse_plain_number, markers) if number is not None
        ]

    def __contains__(self, text: str) -> bool:
        if text in _DEFAULT_MARKERS:
            return True
        if not self._normalised_markers:
            return False
        return (
            normalise_name(text) in self._normalised_markers
            or parse_plain_number(text) in self._numeric_markers
        )

    def compute_missing_mask(self, texts: CellArray) -> np.ndarray:
        """Return a boolean mask of the `texts` that denote a missing value."""
        needs_normalisation = bool(self._normalised_markers - {TARGET_MISSING_MARKER})
        if needs_normalisation:
            return np.array([text in self for text in texts.to_pylist()], bool)
        return is_in_set(texts, self.marker_cells)

    def replace_markers_with_nan(self, values: np.ndarray) -> np.ndarray:
        """Replace numeric markers in `values` with NaN, in place, and return `values`."""
        for marker in self._numeric_markers:
            values[values == marker] = np.nan
        return values


def describe_suspected_markers(
    columns: Sequence[Column], advice_template: str = "add `missing={}`"
) -> list[str]:
    """Return a note for each value in `columns` that probably denotes a missing value.

    Such a value is a repeated outlier that either has only the digit 9, or is negative and occurs
    in several columns. `advice_template` is the remedy, with `{}` where the value is inserted.
    """
    column_counts = Counter[int]()
    for column in columns:
        if column.column_type == "number":
            column_counts.update(_find_repeated_outliers(column))
    notes = []
    for marker, column_count in column_counts.items():
        is_all_nines = set(str(abs(marker))) == {"9"}
        if is_all_nines or (marker < 0 and column_count > 1):
            noun = "column" if column_count == 1 else "columns"
            notes.append(
                f"{marker} lies far from all other values in {column_count} {noun}. "
                f"If it means that a value is missing, {advice_template.format(marker)}."
            )
    return notes


def _find_repeated_outliers(column: Column) -> list[int]:
    """Return the minimum and the maximum of `column`, each only if it could be a missing marker.

    It must be a large, repeated integer that is either the only negative value, or further from
    the other values than their range.
    """
    outliers = []
    for extreme in np.fmin.reduce(column.values), np.fmax.reduce(column.values):
        is_large_integer = abs(extreme) >= _MIN_SENTINEL_MAGNITUDE and extreme % 1 == 0
        if not is_large_integer or np.count_nonzero(column.values == extreme) < _MIN_SENTINEL_COUNT:
            continue
        other_values = column.values[(column.values != extreme) & column.present_mask]
        if not len(other_values):
            continue
        is_distant = np.abs(other_values - extreme).min() > np.ptp(other_values)
        is_only_negative_value = extreme < 0 <= other_values.min()
        if is_distant or is_only_negative_value:
            outliers.append(int(extreme))
    return outliers
