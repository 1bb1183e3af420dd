"""`Table` and `Column`: the typed, in-memory data that readers produce and models consume."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ..core.serialisation import Serialisable
from .text import normalise_category, normalise_name

ColumnType = Literal["number", "date", "category", "text", "empty"]
# A boolean mask, an array of row indices or a slice.
type RowSelector = np.ndarray | slice

# The column types whose values are indices into `Column.levels`.
DICTIONARY_ENCODED_TYPES = ("category", "text")
# The code of a missing value in a dictionary-encoded column.
MISSING_CODE = -1


@dataclass(frozen=True)
class Parser(Serialisable, tag="parser"):
    """The format that was inferred for one column, stored so that later files are parsed alike.

    Attributes:
        convention: How an ambiguous number or date is parsed: a value of the `dialect` option.
        unit: The unit in the column's cells, such as `kg`, or an empty string.
        answers: The spellings of yes and no in a boolean column. Otherwise empty.
    """

    convention: str | None = None
    unit: str = ""
    answers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column(Serialisable, tag="column"):
    """One column of a table. `values` has shape (row_count,).

    A `number`, `date` (days since 1970) or `empty` column holds float64, with NaN if missing.

    A `category` or `text` column is dictionary-encoded: it holds int32 indices into `levels`, with
    -1 if missing. Booleans are categories, and `text` is for values that do not repeat. The levels
    are distinct under `normalise_name`.
    """

    name: str
    column_type: ColumnType
    values: np.ndarray
    levels: tuple[str, ...] = ()
    parser: Parser = field(default_factory=Parser)

    @property
    def is_dictionary_encoded(self) -> bool:
        """Whether `values` are indices into `levels`."""
        return self.column_type in DICTIONARY_ENCODED_TYPES

    @property
    def present_mask(self) -> np.ndarray:
        """A mask of the rows whose value is not missing, (row_count,)."""
        return self.values >= 0 if self.is_dictionary_encoded else ~np.isnan(self.values)

    def take_rows(self, row_selector: RowSelector) -> Self:
        """Return a column of the rows that `row_selector` selects."""
        return replace(self, values=self.values[row_selector])

    def mask_rows(self, row_selector: RowSelector) -> Self:
        """Return a copy in which the rows that `row_selector` selects are missing."""
        values = self.values.copy()
        values[row_selector] = MISSING_CODE if self.is_dictionary_encoded else np.nan
        return replace(self, values=values)

    def map_levels(self, code_by_level: Sequence[int] | np.ndarray) -> np.ndarray:
        """Recode the column: return `code_by_level[i]` for each row whose value is `levels[i]`.

        The result is int32, (row_count,). It is -1 for a missing value, and for every row of a
        column that is not dictionary-encoded.
        """
        if not self.is_dictionary_encoded:
            return np.full(len(self.values), MISSING_CODE, np.int32)
        # A missing value indexes the appended last entry.
        codes = np.append(np.asarray(code_by_level, np.int32), np.int32(MISSING_CODE))
        return codes[self.values]

    def find_level_indices(self, keys: Sequence[str]) -> np.ndarray:
        """Return the index in `keys` of each row's level, (row_count,), or -1 if it is absent.

        `keys` are normalised by `normalise_name`. A level with no exact match can still match
        another spelling of yes or no.
        """
        index_by_key = {normalise_category(key): index for index, key in enumerate(keys)}
        index_by_key |= {key: index for index, key in enumerate(keys)}
        index_by_level = []
        for level in self.levels:
            index = index_by_key.get(normalise_name(level))
            if index is None:
                index = index_by_key.get(normalise_category(level), MISSING_CODE)
            index_by_level.append(index)
        return self.map_levels(index_by_level)


@dataclass(frozen=True)
class Table(Serialisable, tag="table"):
    """`columns` that each have `row_count` rows. Lookup by name ignores case and extra spaces."""

    columns: tuple[Column, ...]
    row_count: int

    @cached_property
    def _columns_by_normalised_name(self) -> dict[str, Column]:
        return {normalise_name(column.name): column for column in self.columns}

    def __contains__(self, name: str) -> bool:
        return normalise_name(name) in self._columns_by_normalised_name

    def __getitem__(self, name: str) -> Column:
        return self._columns_by_normalised_name[normalise_name(name)]

    def take_rows(self, row_selector: RowSelector) -> Table:
        """Return a table of the rows that `row_selector` selects."""
        if isinstance(row_selector, slice):
            row_count = len(range(self.row_count)[row_selector])
        else:
            row_count = len(np.arange(self.row_count)[row_selector])
        return Table(tuple(column.take_rows(row_selector) for column in self.columns), row_count)

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a table of the columns `names`, in that order."""
        return Table(tuple(self[name] for name in names), self.row_count)

    def iter_batches(self, batch_size: int) -> Iterator[Table]:
        """Yield tables of up to `batch_size` rows. An empty table yields one empty batch."""
        for start in range(0, max(self.row_count, 1), batch_size):
            yield self.take_rows(slice(start, start + batch_size))

    def to_numeric_matrix(self, names: Sequence[str]) -> np.ndarray:
        """Return a copy of the number or date columns `names`, (row_count, len(names)).

        Missing values are NaN.
        """
        column_values = np.array([self[name].values for name in names])
        return column_values.reshape(len(names), self.row_count).T


def make_numeric_table(x: np.ndarray, names: Iterable[str] | None = None) -> Table:
    """Return a table of the columns of `x`, (row_count, column_count).

    `names` are the column names, which default to x1, x2 and so on.
    """
    names = names or (f"x{index + 1}" for index in range(x.shape[1]))
    named_values = zip(names, np.ascontiguousarray(x.T, float), strict=True)
    return Table(tuple(Column(name, "number", values) for name, values in named_values), len(x))
