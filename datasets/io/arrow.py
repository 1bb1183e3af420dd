"""Arrow arrays of cells, and conversions between Arrow, Python lists and NumPy.

Arrow's own conversions import pandas if it is installed, which takes longer than reading most
files. These functions therefore convert through buffers, and never pass a Python value where
Arrow expects an array or a scalar.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute

# Arrow generates its compute functions at import time, so a type checker cannot resolve them.
pc: Any = pyarrow.compute
# An Arrow array of strings without nulls. A numeric Parquet column keeps its type and its nulls.
type CellArray = Any

# Every character that `str.strip` removes, so that Arrow and Python agree on which cells are empty.
_WHITESPACE = (
    " \t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007"
    "\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000"
)
# NUL, the zero-width space and the byte order mark are trimmed as well.
_TRIMMED_CHARACTERS = _WHITESPACE + "\0\u200b\ufeff"


@dataclass(frozen=True)
class RowBatch:
    """Rows of a file, stored by column.

    Attributes:
        columns: One array of `row_count` cells for each column.
        line_numbers: The 1-based line on which each row starts, with shape `(row_count,)`.
    """

    columns: Sequence[CellArray]
    line_numbers: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[str]], line_numbers: Sequence[int]) -> Self:
        """Build a batch from `rows` of equal length, which start on `line_numbers`."""
        columns = [make_string_array(texts) for texts in zip(*rows, strict=True)]
        return cls(columns, np.array(line_numbers))

    @property
    def row_count(self) -> int:
        """The number of rows in the batch."""
        return len(self.line_numbers)

    def take_rows(self, row_indices: np.ndarray) -> RowBatch:
        """Return a batch of the rows at `row_indices`."""
        columns = [take_cells(cells, row_indices) for cells in self.columns]
        return RowBatch(columns, self.line_numbers[row_indices])

    def drop_rows(self, row_indices: np.ndarray | list[int]) -> RowBatch:
        """Return a batch without the rows at `row_indices`."""
        if not len(row_indices):
            return self
        return self.take_rows(np.delete(np.arange(self.row_count), row_indices))

    def get_row(self, index: int) -> list[str]:
        """Return the cells of the row at `index` as strings without surrounding whitespace."""
        return [cast_to_text(cells.slice(index, 1))[0].as_py().strip() for cells in self.columns]


def make_string_array(texts: Sequence[str]) -> CellArray:
    """Return `texts` as an Arrow string array."""
    encoded_texts = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded_texts)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_texts))]
    return pa.Array.from_buffers(pa.string(), len(encoded_texts), buffers)


def make_numeric_array(values: np.ndarray) -> CellArray:
    """Return the one-dimensional `values` as an Arrow array of the same dtype."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(cells: CellArray) -> np.ndarray:
    """Return a read-only NumPy view of numeric or boolean `cells`, which must have no nulls."""
    if cells.type == pa.bool_():
        return np.from_dlpack(cells.cast(pa.uint8())).view(bool)
    return np.from_dlpack(cells)


def to_floats(cells: CellArray) -> np.ndarray:
    """Return `cells` as a writable float64 array, with NaN for nulls.

    Raises:
        ValueError: If a cell is a string that is not a float literal.
    """
    floats = cells.cast(pa.float64(), safe=False)
    if floats.null_count:
        floats = floats.fill_null(make_numeric_array(np.array([np.nan]))[0])
    return to_numpy(floats).copy()


def is_text(cells: CellArray) -> bool:
    """Return whether `cells` is a string array."""
    return cells.type == pa.string()


def cast_to_text(cells: CellArray) -> CellArray:
    """Return `cells` as a string array, with empty strings for nulls."""
    texts = cells.cast(pa.string())
    return texts.fill_null(make_string_array([""])[0]) if texts.null_count else texts


def trim_whitespace(cells: CellArray) -> CellArray:
    """Return `cells` as strings without leading or trailing whitespace or zero-width characters."""
    return pc.utf8_trim(cast_to_text(cells), _TRIMMED_CHARACTERS)


def take_cells(cells: CellArray, row_indices: np.ndarray) -> CellArray:
    """Return the elements of `cells` at `row_indices`."""
    return cells.take(make_numeric_array(row_indices))


def match_pattern(cells: CellArray, pattern: str) -> np.ndarray:
    """Return a boolean mask of the `cells` that fully match the RE2 expression `pattern`."""
    return to_numpy(pc.match_substring_regex(cells, f"^(?:{pattern})$"))


def is_in_set(cells: CellArray, value_set: CellArray) -> np.ndarray:
    """Return a boolean mask of the `cells` that occur in `value_set`."""
    return to_numpy(pc.is_in(cells, value_set=value_set))


def factorise_cells(cells: CellArray) -> tuple[CellArray, np.ndarray]:
    """Return the distinct values of `cells`, and each cell's index into those values."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary, to_numpy(encoded.indices)
