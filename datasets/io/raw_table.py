"""`RawTable`, the format-independent view of a file as named columns of unparsed cells."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from ...core.errors import InputError, format_names
from ..text import normalise_name
from .arrow import (
    CellArray,
    RowBatch,
    cast_to_text,
    factorise_cells,
    is_text,
    make_string_array,
    match_pattern,
    pc,
    take_cells,
    to_numpy,
    trim_whitespace,
)
from .format_inference import INFERENCE_SAMPLE_SIZE, select_convention
from .header_footer import (
    TextRow,
    count_nonempty_cells,
    drop_footer_rows,
    drop_subheader_rows,
    is_data_row,
    make_default_column_name,
    make_unique_column_names,
    make_unknown_column_error,
)
from .number_parser import DECIMAL_COMMA, DECIMAL_MARKS, DECIMAL_POINT, parse_numbers

# The number of cells in a batch of a workbook or a Parquet file.
BATCH_CELL_COUNT = 2**20

_MAX_NOTE_COUNT = 200
# The number of rows that the header is compared with, to detect a file without one.
_HEADER_CHECK_ROW_COUNT = 10
# In `decimal_mark_votes`, the key for cells whose value depends on the decimal mark.
_AMBIGUOUS = "ambiguous"


@contextmanager
def wrap_read_errors(path: Path, format_name: str, *errors: type[Exception]) -> Iterator[None]:
    """Convert the exception types `errors` to an `InputError` naming `path` and `format_name`."""
    try:
        yield
    except errors as error:
        raise InputError(
            f"{path} cannot be read as {format_name} ({error}). Save it again."
        ) from error


@dataclass
class RawTable:
    """An opened file: its header, and its rows as batches of unparsed cells.

    Attributes:
        source: The file's path, for messages.
        header: The cells of the header row, or empty strings if the file has no header.
        read_raw_batches: Returns a new iterator over all rows below the header.
        count_rows: Takes a row limit and returns the number of rows. It may undercount, as the
            result serves only to reject a file above the limit before parsing it.
        default_decimal_mark: The mark to assume unless the cells contradict it, or None.
        categorical_indices: The columns that the file's metadata declares as categorical.
        notes: Messages for the user about how the file was read.
    """

    source: str
    header: TextRow
    read_raw_batches: Callable[[], Iterator[RowBatch]]
    count_rows: Callable[[int], int]
    default_decimal_mark: str | None = DECIMAL_POINT
    categorical_indices: Collection[int] = ()
    notes: list[str] = field(default_factory=list)

    def add_note(self, text: str) -> None:
        """Append `text` to `notes`, prefixed with `source`, unless it is already there."""
        if len(self.notes) >= _MAX_NOTE_COUNT:
            text = "further notes are omitted."
        note = f"{self.source}: {text}"
        if note not in self.notes:
            self.notes.append(note)

    @cached_property
    def _first_and_remaining_batches(self) -> tuple[RowBatch, Iterator[RowBatch]]:
        batches = self.reread_batches()
        first_batch = next(batches, None)
        if first_batch is None:
            raise InputError(f"{self.source} has no rows of data.")
        return first_batch, batches

    @property
    def first_batch(self) -> RowBatch:
        """The first batch of data rows, which is read once and cached."""
        return self._first_and_remaining_batches[0]

    def iter_batches(self) -> Iterator[RowBatch]:
        """Iterate over the data rows. Call this only once: it continues from `first_batch`."""
        first_batch, remaining_batches = self._first_and_remaining_batches
        return chain([first_batch], remaining_batches)

    def reread_batches(self) -> Iterator[RowBatch]:
        """Yield the data rows in a new pass over the file.

        Empty rows, repeats of the header, subheaders and footers are dropped.
        """
        batches = map(self._drop_empty_and_header_rows, self.read_raw_batches())
        nonempty_batches = (batch for batch in batches if batch.row_count)
        for index, (batch, next_batch) in enumerate(pairwise(chain(nonempty_batches, [None]))):
            assert batch is not None
            if index == 0:
                batch = drop_subheader_rows(batch, self.add_note)
            if next_batch is None:
                batch = drop_footer_rows(batch, self.add_note)
            yield batch

    def iter_column_cells(self, index: int) -> Iterator[CellArray]:
        """Yield the cells of the column at `index` batch by batch, in a new pass over the file."""
        return (batch.columns[index] for batch in self.reread_batches())

    def _drop_empty_and_header_rows(self, batch: RowBatch) -> RowBatch:
        empty_indices = _find_matching_rows(batch, [""] * len(self.header))
        # Empty rows at the start or the end of a batch are not reported.
        if len(empty_indices) and 0 < empty_indices[0] < batch.row_count - len(empty_indices):
            self.add_note("empty rows were left out.")
        batch = batch.drop_rows(empty_indices)
        if count_nonempty_cells(self.header) <= 1:
            return batch
        header_indices = _find_matching_rows(batch, self.header)
        if len(header_indices):
            self.add_note("rows that repeat the header were left out.")
        return batch.drop_rows(header_indices)

    @cached_property
    def column_names(self) -> list[str]:
        """A unique name for each column."""
        return make_unique_column_names(self.header)

    @cached_property
    def _index_by_normalised_name(self) -> dict[str, int]:
        return {normalise_name(name): index for index, name in enumerate(self.column_names)}

    @cached_property
    def _spellings_by_normalised_name(self) -> dict[str, dict[str, int]]:
        """For each normalised name, its exact spellings in the header and their column indices."""
        spellings: dict[str, dict[str, int]] = {}
        for index, cell in enumerate(self.header):
            spellings.setdefault(normalise_name(cell), {}).setdefault(cell.strip(), index)
        return spellings

    def find_column_index(self, name: str | None) -> int | None:
        """Return the index of the column `name`, or None if it is absent or `name` is None.

        Case and spacing are ignored, unless several columns differ only in those: `name` must then
        match one exactly. A number such as `3` also refers to the unnamed column `column3`.
        """
        if name is None:
            return None
        if name.isdecimal() and normalise_name(name) not in self._index_by_normalised_name:
            name = make_default_column_name(int(name) - 1)
        name_without_suffix = re.sub(r" \(\d+\)$", "", name)
        for spelling in name, name_without_suffix:
            index_by_spelling = self._spellings_by_normalised_name.get(normalise_name(spelling), {})
            if len(index_by_spelling) > 1 and spelling in index_by_spelling:
                return index_by_spelling[spelling]
        spellings = list(self._spellings_by_normalised_name.get(normalise_name(name), {}))
        if len(spellings) > 1:
            raise InputError(
                f"{self.source} has {format_names(spellings)}, so the column name {name!r} is "
                "ambiguous. Use the exact spelling of one."
            )
        return self._index_by_normalised_name.get(normalise_name(name))

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name`, or raise `InputError` if it is absent."""
        index = self.find_column_index(name)
        if index is not None:
            return index
        error = make_unknown_column_error(self.source, name, self.column_names)
        if self._is_header_data():
            raise InputError(f"{error} {self._format_no_header_advice()}")
        raise error

    def check_unambiguous_column(self, index: int) -> None:
        """Raise `InputError` if the name of the column at `index` is a data value or repeats."""
        name = self.column_names[index]
        sample = cast_to_text(self.first_batch.columns[index][:INFERENCE_SAMPLE_SIZE]).to_pylist()
        if name in sample and self._is_header_data():
            raise InputError(
                f"{self.source}: {name!r} is a value, not a column name. "
                f"{self._format_no_header_advice()}"
            )
        if any(self.header) and self.header.count(self.header[index] or name) > 1:
            raise InputError(
                f"{self.source} has several columns named {name!r}. Rename all but one."
            )

    def _is_header_data(self) -> bool:
        """Return whether the row that was read as the header resembles a data row."""
        row_count = min(self.first_batch.row_count, _HEADER_CHECK_ROW_COUNT)
        rows = [self.first_batch.get_row(index) for index in range(row_count)]
        return any(self.header) and is_data_row([cell.strip() for cell in self.header], rows)

    def _format_no_header_advice(self) -> str:
        return (
            "Its first line looks like data. If so, add `no_header`; the columns are then named "
            f"{make_default_column_name(0)} to {make_default_column_name(len(self.header) - 1)}."
        )

    @cached_property
    def decimal_mark_votes(self) -> dict[int, Counter[str]]:
        """For each column index, how many of its first cells parse only under each decimal mark.

        The key `_AMBIGUOUS` counts the cells whose value depends on the mark, such as `1,234`.
        """
        return {
            index: _count_decimal_mark_votes(cells[:INFERENCE_SAMPLE_SIZE])
            for index, cells in enumerate(self.first_batch.columns)
        }

    @cached_property
    def _has_commas(self) -> bool:
        """Whether a comma occurs among the first cells of any column."""
        return any(
            pc.any(pc.match_substring(cells[:INFERENCE_SAMPLE_SIZE], ",")).as_py()
            for cells in self.first_batch.columns
            if is_text(cells)
        )

    def infer_decimal_mark(
        self, default_mark: str | None = None, column_indices: Collection[int] = ()
    ) -> str | None:
        """Return the decimal mark of the first rows, or None if they are inconclusive.

        Args:
            default_mark: The mark to assume unless the cells contradict it. If None,
                `default_decimal_mark` is used.
            column_indices: The columns to examine. If empty, all columns are examined.
        """
        default_mark = default_mark or self.default_decimal_mark
        row_count = self.first_batch.row_count
        if default_mark == DECIMAL_POINT and not self._has_commas:
            return DECIMAL_POINT
        # The maximum over columns, unlike the sum, gives each row at most one vote.
        max_votes = Counter[str]()
        for index in column_indices or self.decimal_mark_votes:
            max_votes |= self.decimal_mark_votes[index]
        min_margin = 1 if default_mark and row_count > 1 else 0
        if row_count > INFERENCE_SAMPLE_SIZE:
            min_margin += 1  # An added row can also displace another row from the sample.
        votes = Counter({mark: max_votes[mark] for mark in DECIMAL_MARKS})
        return select_convention(votes, default_mark, max_votes[_AMBIGUOUS], min_margin)

    def has_inconsistent_decimal_commas(self, index: int) -> bool:
        """Return whether the column at `index` has decimal commas, unlike the rest of the file."""
        if not self.default_decimal_mark or not self._has_commas:
            return False
        if not self.decimal_mark_votes[index][DECIMAL_COMMA]:
            return False
        other_votes = [
            votes for other_index, votes in self.decimal_mark_votes.items() if other_index != index
        ]
        others_have_points = any(votes[DECIMAL_POINT] for votes in other_votes)
        others_have_commas = any(votes[DECIMAL_COMMA] for votes in other_votes)
        return others_have_points or not others_have_commas


def _count_decimal_mark_votes(cells: CellArray) -> Counter[str]:
    """Count the `cells` that require each decimal mark, and those that are `_AMBIGUOUS`."""
    if not is_text(cells) or not match_pattern(cells, r".*\d[.,]\d.*").any():
        return Counter()
    texts, text_indices = factorise_cells(trim_whitespace(cells))
    candidates = parse_numbers(texts)
    text_counts = np.bincount(text_indices)
    votes = candidates.count_votes(text_counts)
    votes[_AMBIGUOUS] = int(text_counts @ candidates.ambiguous_mask)
    return votes


def _find_matching_rows(batch: RowBatch, row: TextRow) -> np.ndarray:
    """Return the indices of the rows of `batch` that equal `row` after trimming whitespace."""
    row_indices = np.arange(batch.row_count)
    for cells, text in zip(batch.columns, row, strict=True):
        trimmed_cells = trim_whitespace(take_cells(cells, row_indices))
        expected_cell = make_string_array([text.strip()])[0]
        row_indices = row_indices[to_numpy(pc.equal(trimmed_cells, expected_cell))]
        if not len(row_indices):
            break
    return row_indices
