"""CSV formatting, and a dataset writer whose output reads back as the same values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.files import OWNER_ONLY_FILE_MODE, open_atomic_writer
from ..dataset import Dataset
from ..table import Column
from ..text import format_number, parse_plain_number
from .arrow import CellArray, cast_to_text, make_numeric_array, make_string_array, pc, take_cells
from .date_parser import format_date

# The number of cells that are formatted at a time.
_BATCH_CELL_COUNT = 2**20


def write_dataset(dataset: Dataset, path: Path, id_column: str | None) -> None:
    """Atomically write `dataset` to `path` as a CSV file with owner-only permissions.

    The target is the last column. If `id_column` is given and the dataset has IDs, they are the
    first column, under that name.
    """
    columns = list(dataset.features.columns)
    if dataset.target is not None:
        columns.append(dataset.target)
    names = [column.name for column in columns]
    ids = None
    if id_column is not None and dataset.ids is not None:
        names.insert(0, id_column)
        ids = dataset.ids
    batch_size = _BATCH_CELL_COUNT // len(names) + 1
    with open_atomic_writer(path, OWNER_ONLY_FILE_MODE) as file:
        file.write(format_csv_lines([quote_cells(make_string_array([name])) for name in names]))
        for start in range(0, dataset.row_count, batch_size):
            row_slice = slice(start, start + batch_size)
            formatted_columns = [_format_column(column.take_rows(row_slice)) for column in columns]
            if ids is not None:
                formatted_columns.insert(0, quote_cells(make_string_array(ids[row_slice].tolist())))
            file.write(format_csv_lines(formatted_columns))


def format_csv_lines(columns: Sequence[CellArray]) -> bytes:
    """Join `columns` of already quoted cells into comma-separated UTF-8 lines."""
    comma, newline, empty_string = make_string_array([",", "\n", ""])
    rows = pc.binary_join_element_wise(*columns, comma)
    lines = pc.binary_join_element_wise(rows, empty_string, newline)
    # The data buffer of a string array is the concatenation of its elements.
    _, _, data_buffer = lines.buffers()
    byte_count = pc.sum(pc.binary_length(lines)).as_py() or 0
    return data_buffer[:byte_count].to_pybytes()


def quote_cells(cells: CellArray) -> CellArray:
    """Quote the `cells` that contain a quotation mark, a line break or any supported separator."""
    escaped_cells = pc.replace_substring(cells, '"', '""')
    return pc.replace_substring_regex(escaped_cells, r'(?s)^.*[",;|\t\r\n].*$', r'"\0"')


def format_number_cells(values: np.ndarray) -> CellArray:
    """Format the one-dimensional `values` as strings, with an empty string for NaN."""
    cells = cast_to_text(make_numeric_array(values))
    return pc.replace_substring(cells, "nan", "") if np.isnan(values).any() else cells


def _format_column(column: Column) -> CellArray:
    """Return the quoted cells of `column`, with its unit and any original spellings of numbers."""
    if column.is_dictionary_encoded:
        # The code of a missing value is -1, which selects the empty string.
        return take_cells(quote_cells(make_string_array(["", *column.levels])), column.values + 1)
    unit_suffix = f" {column.parser.unit}".rstrip()
    if column.column_type == "number" and not column.levels and not unit_suffix:
        return format_number_cells(column.values)
    distinct_values, value_indices = np.unique(column.values, return_inverse=True)
    spelling_by_value = {parse_plain_number(text): text for text in column.levels}
    format_value = format_date if column.column_type == "date" else format_number
    texts = []
    for value in distinct_values.tolist():
        if np.isnan(value):
            texts.append("")
        else:
            texts.append((spelling_by_value.get(value) or format_value(value)) + unit_suffix)
    return take_cells(quote_cells(make_string_array(texts)), value_indices)
