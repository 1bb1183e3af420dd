"""Detection of columns that are row numbers, keys or identifiers of people."""

import re

import numpy as np

from ..table import Column
from .type_inference import LOW_CARDINALITY_LIMIT

_PERSON_NOUNS = "account|client|customer|member|participant|patient|person|respondent|subject|user"
_ID_NAME_PATTERN = re.compile(
    r"(?i:id|key|index|idx|row|rownames|#|unnamed\W*0\S*|__.*__|id[\W_].*|.+[\W_](id|key|no|nr|#)\.?"
    rf"|(row|record|serial|case|order|{_PERSON_NOUNS})[\W_]?(id|number))"
    r"|.*[a-z](ID|Id|No|Nr|Key)"
)
# A column is a key only if its count of distinct integers exceeds this fraction of its value count.
_MIN_DISTINCT_FRACTION = 0.95
# A column is a row number only if more than this fraction of its successive differences equal 1.
_MIN_INCREMENT_FRACTION = 0.75
# Consecutive values between these bounds are taken to be years, and not row numbers.
_MIN_YEAR = 1500
_MAX_YEAR = 2200


def compute_id_vote_margin(column: Column, is_first: bool, is_named: bool) -> float:
    """Return a vote margin above 1 if `column` is a numeric key or a row number.

    A model that used such a column would learn the order of the file. A vote margin is a statistic
    that one row changes by at most 1: above 1 means true, and 0 or less means false.

    Args:
        column: The column to test.
        is_first: Whether it is the first column of the file.
        is_named: False if its cell in the header row is empty.
    """
    has_id_name = bool(_ID_NAME_PATTERN.fullmatch(column.name)) or (is_first and not is_named)
    if column.column_type != "number" or column.parser.unit or not (is_first or has_id_name):
        return -np.inf
    values = column.values[column.present_mask]
    # This margin is above 1 if the column has at least `LOW_CARDINALITY_LIMIT` values.
    value_count_margin = len(values) - LOW_CARDINALITY_LIMIT + 2

    key_margin = -np.inf
    if has_id_name and len(values):
        distinct_integer_count = len(np.unique(values[values % 1 == 0]))
        uniqueness_margin = 1 + distinct_integer_count - _MIN_DISTINCT_FRACTION * len(values)
        key_margin = min(uniqueness_margin, len(values) if is_first else value_count_margin)

    row_number_margin = -np.inf
    if is_first:
        increment_count = int(np.count_nonzero(np.diff(values) == 1))
        increment_margin = (increment_count - _MIN_INCREMENT_FRACTION * (len(values) - 1)) / 2
        non_year_count = int(np.count_nonzero((values <= _MIN_YEAR) | (values >= _MAX_YEAR)))
        row_number_margin = min(increment_margin, non_year_count - 1, value_count_margin)
    return max(key_margin, row_number_margin)


def count_repeated_ids(column: Column, is_key: bool) -> int:
    """Count the distinct values that repeat in `column`, or return 0 if it is not an identifier.

    It is an identifier if `is_key`, or if it has many distinct values and a name such as `patient`.
    """
    has_id_name = _ID_NAME_PATTERN.fullmatch(column.name) or re.fullmatch(
        _PERSON_NOUNS, column.name, re.IGNORECASE
    )
    if not is_key and not has_id_name:
        return 0
    _, value_counts = np.unique(column.values[column.present_mask], return_counts=True)
    if not is_key and len(value_counts) <= LOW_CARDINALITY_LIMIT:
        return 0
    return int(np.count_nonzero(value_counts > 1))
