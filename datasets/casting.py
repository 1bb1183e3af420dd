"""Casting columns to a common type, since types are inferred separately for each file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from .table import DICTIONARY_ENCODED_TYPES, MISSING_CODE, Column, ColumnType, Table
from .text import format_number

# A numeric column with more distinct values than this holds measurements, not category codes.
MAX_CATEGORY_CODES = 50


def make_empty_column(name: str, row_count: int, column_type: ColumnType = "empty") -> Column:
    """Return a column called `name`, of `column_type`, with `row_count` missing values."""
    if column_type in DICTIONARY_ENCODED_TYPES:
        return Column(name, column_type, np.full(row_count, MISSING_CODE, np.int32))
    return Column(name, column_type, np.full(row_count, np.nan))


def blank_text_columns(table: Table) -> Table:
    """Return `table` with every value of its free-text columns replaced by a missing value.

    The file reader discards a text column's values once their distinct count exceeds a limit, and
    one added row can exceed it. A differentially private run therefore must not use any text
    column's values, even if the column is categorical at other peers.
    """
    columns = []
    for column in table.columns:
        if column.column_type == "text":
            empty_column = make_empty_column(column.name, table.row_count, "text")
            column = replace(empty_column, parser=column.parser)
        columns.append(column)
    return Table(tuple(columns), table.row_count)


def find_common_type(column_types: Sequence[ColumnType]) -> ColumnType | None:
    """Return a type to which all `column_types` can be cast, or None if dates conflict with others.

    Numbers, categories and text are compatible, because one column can be inferred as any of them:

    - In a small table, categories may not repeat, and are inferred as text.
    - A table with the categories `1` and `2` but not `3+` is inferred as numeric.
    - In a differentially private run, a peer reports an empty column as numeric.
    """
    type_counts = Counter[ColumnType](column_types)
    del type_counts["empty"]
    if not type_counts:
        return "empty"
    if len(type_counts) == 1:
        return next(iter(type_counts))
    if "date" in type_counts:
        return None
    return "text" if type_counts["text"] > type_counts["category"] else "category"


def cast_column(
    column: Column, column_type: ColumnType, max_code_count: int | None = None
) -> Column:
    """Return `column` cast to `column_type`, which is a result of `find_common_type`.

    Raises InputError if more than `max_code_count` distinct numbers would become categories.
    """
    if column.column_type == column_type:
        return column
    if column.is_dictionary_encoded or column_type not in DICTIONARY_ENCODED_TYPES:
        return replace(column, column_type=column_type)
    present_mask = column.present_mask
    distinct_values, present_codes = np.unique(column.values[present_mask], return_inverse=True)
    if max_code_count is not None and len(distinct_values) > max_code_count:
        raise InputError(
            f"Column {column.name!r} holds numbers in one file and text in another. "
            "Use one format, declare missing value markers with `missing`, or set its `type`."
        )
    codes = np.full(len(column.values), MISSING_CODE, np.int32)
    codes[present_mask] = present_codes
    levels = tuple(map(format_number, distinct_values.tolist()))
    return Column(column.name, column_type, codes, levels)
