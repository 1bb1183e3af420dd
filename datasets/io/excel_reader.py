"""Reader for Excel and OpenDocument workbooks, which selects the data sheet and yields text."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ...core.errors import InputError, format_names
from ..text import format_number, normalise_name
from .arrow import RowBatch
from .header_footer import HEAD_ROW_COUNT, TextRow, find_header
from .number_parser import AMBIGUOUS_NUMBER_PATTERN
from .raw_table import BATCH_CELL_COUNT, RawTable, wrap_read_errors
from .workbook_xml import CellRange, SparseSheet, find_sparse_sheets, iter_ods_merged_ranges

# Among sheets whose headers have equally many expected column names, one is selected automatically
# only if it has at least this many times as many cells as each other.
_MIN_SHEET_SIZE_RATIO = 4


@dataclass(frozen=True)
class _Worksheet:
    """A loaded sheet of a workbook.

    Attributes:
        cells: The sheet object of the python-calamine library.
        merged_ranges: The sheet's ranges of merged cells.
        expected_names: Normalised column names, which help to identify the header row.
        has_header: Whether the sheet has a row of column names.
    """

    cells: Any
    merged_ranges: list[CellRange]
    expected_names: Collection[str]
    has_header: bool

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based number and the cells of each non-empty row.

        The value of a merged cell is repeated in each row that it spans.
        """
        pending_ranges = sorted(self.merged_ranges, reverse=True)
        # Maps a column index to the last row index and the value of its current merged range.
        active_ranges: dict[int, tuple[int, Any]] = {}
        for row_index, row in enumerate(self.cells.iter_rows()):
            while pending_ranges and pending_ranges[-1][0][0] <= row_index:
                (_, sheet_column_index), (last_row_index, _) = pending_ranges.pop()
                column_index = sheet_column_index - self.cells.start[1]
                if 0 <= column_index < len(row):
                    active_ranges[column_index] = last_row_index, row[column_index]
            if row.count("") == len(row):
                continue
            for column_index, (last_row_index, value) in list(active_ranges.items()):
                if last_row_index < row_index:
                    del active_ranges[column_index]
                else:
                    row[column_index] = value
            yield row_index + 1, list(map(_format_cell, row))

    @cached_property
    def _data_start_and_header(self) -> tuple[int, TextRow]:
        head = [row for _, row in islice(self.iter_rows(), HEAD_ROW_COUNT)]
        return find_header(head, self.expected_names, self.has_header) if head else (0, [])

    @property
    def data_start(self) -> int:
        """The number of non-empty rows above the first data row."""
        return self._data_start_and_header[0]

    @property
    def header(self) -> TextRow:
        """The cells of the header row. There are none if the sheet is empty."""
        return self._data_start_and_header[1]

    @property
    def name_match_count(self) -> int:
        """The number of header cells that are among `expected_names`."""
        return sum(normalise_name(name) in self.expected_names for name in self.header)

    @property
    def cell_count(self) -> int:
        """The number of rows times the number of columns."""
        return self.cells.height * len(self.header)

    def read_batches(self) -> Iterator[RowBatch]:
        """Yield the rows below the header in batches."""
        numbered_rows = islice(self.iter_rows(), self.data_start, None)
        batch_size = BATCH_CELL_COUNT // len(self.header)
        while batch := list(islice(numbered_rows, batch_size)):
            line_numbers, rows = zip(*batch, strict=True)
            yield RowBatch.from_rows(rows, line_numbers)

    def count_rows(self, _row_limit: int) -> int:
        """Return the number of rows below the header, including empty rows."""
        return self.cells.height - self.data_start


def open_workbook(
    path: Path, expected_names: Collection[str], has_header: bool, sheet_name: str | None
) -> RawTable:
    """Return the table on the data sheet of a workbook.

    Args:
        path: The workbook to open.
        expected_names: Normalised column names, which help to identify the sheet and its header.
        has_header: Whether the sheet has a row of column names.
        sheet_name: The sheet to read. If None, it is selected from the visible sheets.
    """
    sheets, sparse_sheets = _load_sheets(path, expected_names, has_header, sheet_name)
    selected_name = _select_data_sheet(path, sheets, sparse_sheets)
    sheet = sheets[selected_name]
    table = RawTable(str(path), sheet.header, sheet.read_batches, sheet.count_rows)
    sheet_count = len(sheets) + len(sparse_sheets)
    if sheet_count > 1:
        table.add_note(f"of its {sheet_count} sheets, only {selected_name!r} was read.")
    if any(first_row < last_row for (first_row, _), (last_row, _) in sheet.merged_ranges):
        table.add_note("each merged cell was read in every row that it spans.")
    return table


def _load_sheets(
    path: Path, expected_names: Collection[str], has_header: bool, sheet_name: str | None
) -> tuple[dict[str, _Worksheet], dict[str, SparseSheet]]:
    """Return the non-empty candidate sheets by name, and those that are too sparse to load."""
    import python_calamine as calamine

    errors = calamine.CalamineError, zipfile.BadZipFile, KeyError, ElementTree.ParseError
    with wrap_read_errors(path, "a workbook", *errors), path.open("rb") as file:
        workbook = calamine.CalamineWorkbook.from_filelike(file)
        if sheet_name:
            names = _match_sheet_name(path, sheet_name, workbook.sheet_names)
        else:
            names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == calamine.SheetVisibleEnum.Visible
            ]
        sparse_sheets = find_sparse_sheets(path, names)
        sheets = {}
        for name in names:
            if name in sparse_sheets:
                continue
            try:
                cells = workbook.get_sheet_by_name(name, load_merged_cells=True)
                merged_ranges = cells.merged_cell_ranges
            except calamine.MergedCellsNotSupported:
                cells = workbook.get_sheet_by_name(name, load_merged_cells=False)
                merged_ranges = list(iter_ods_merged_ranges(path, name))
            sheet = _Worksheet(cells, merged_ranges, expected_names, has_header)
            if cells.height and sheet.header:
                sheets[name] = sheet
    return sheets, sparse_sheets


def _match_sheet_name(path: Path, sheet_name: str, available_names: list[str]) -> list[str]:
    """Return the `available_names` that equal `sheet_name`, ignoring case and spacing."""
    names = [name for name in available_names if normalise_name(name) == normalise_name(sheet_name)]
    if not names:
        raise InputError(
            f"{path} has no sheet {sheet_name!r}. Its sheets are {format_names(available_names)}."
        )
    return names


def _select_data_sheet(
    path: Path, sheets: Mapping[str, _Worksheet], sparse_sheets: Mapping[str, SparseSheet]
) -> str:
    """Return the name of the sheet with the most expected column names, and then the most cells.

    Raises:
        InputError: If there is no sheet, or if another sheet could also contain the data.
    """
    best_name = max(
        sheets,
        key=lambda name: (sheets[name].name_match_count, sheets[name].cell_count),
        default=None,
    )
    best_sheet = None if best_name is None else sheets[best_name]
    for name, sparse_sheet in sparse_sheets.items():
        if (
            best_sheet is None
            or not best_sheet.name_match_count
            or best_sheet.cell_count < _MIN_SHEET_SIZE_RATIO * sparse_sheet.value_count
        ):
            raise InputError(
                f"{path}: the sheet {name!r} has a stray cell, {sparse_sheet.outlying_cell}, far "
                "from the rest. Delete it, or name another sheet with `sheet`."
            )
    if best_sheet is None:
        raise InputError(f"{path} is empty.")
    candidate_names = []
    for name, sheet in sheets.items():
        has_comparable_size = _MIN_SHEET_SIZE_RATIO * sheet.cell_count > best_sheet.cell_count
        is_similar = has_comparable_size or sheet.header == best_sheet.header
        if is_similar and sheet.name_match_count == best_sheet.name_match_count:
            candidate_names.append(name)
    if len(candidate_names) > 1:
        raise InputError(
            f"{path}: the data could be on {format_names(candidate_names)}. Name one with `sheet`."
        )
    return candidate_names[0]


def _format_cell(value: Any) -> str:
    """Format a typed cell as text that the number and date parsers read unambiguously."""
    if isinstance(value, float):
        text = format_number(value)
        # A trailing zero prevents 1.234 from being parsed as having a thousands separator.
        return f"{text}0" if re.fullmatch(f"-?{AMBIGUOUS_NUMBER_PATTERN}", text) else text
    if isinstance(value, timedelta):
        return f"{value.days} days {value - timedelta(value.days)}"
    return str(value).lower() if isinstance(value, bool) else str(value)
