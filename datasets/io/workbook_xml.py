"""Direct inspection of a workbook's XML, for information that calamine does not provide."""

import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple
from xml.etree import ElementTree

from ..limits import MAX_COLUMNS

# The 0-based (row, column) of the top left cell of a range, and of its bottom right cell.
type CellRange = tuple[tuple[int, int], tuple[int, int]]
# The column letters and the row number of an A1-style reference.
type _CellReference = tuple[bytes, bytes]

# calamine allocates every cell up to the last row and column in use. A sheet with more cells than
# this is loaded only if at least one cell in `_MAX_CELLS_PER_VALUE` has a value.
_MAX_SPARSE_CELL_COUNT = 8_000_000
_MAX_CELLS_PER_VALUE = 100
# Captures the reference of a non-empty `<c>` element in an .xlsx worksheet.
_NONEMPTY_CELL_PATTERN = re.compile(rb'[<:]c\s[^>]*?\br="([A-Z]+)(\d+)"[^>/]*>(?!</)')
# A worksheet is scanned in blocks of this many bytes, each extended by at most a short line.
_SCAN_BLOCK_SIZE = 2**22
_MAX_BLOCK_EXTENSION = 2**8
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class SparseSheet(NamedTuple):
    """A sheet that is too large to load because of a cell far from the others.

    Attributes:
        outlying_cell: The A1-style reference of that cell.
        value_count: The number of non-empty cells in the sheet.
    """

    outlying_cell: str
    value_count: int


def iter_ods_merged_ranges(path: Path, sheet_name: str) -> Iterator[CellRange]:
    """Yield the first column of each multi-row merged range in `sheet_name` of the .ods `path`."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    if not re.search(rb'number-rows-spanned="(?!1")', content):
        return
    sheets = ElementTree.fromstring(content).iter(f"{_ODS_NAMESPACE}table")
    sheet = next(sheet for sheet in sheets if sheet.get(f"{_ODS_NAMESPACE}name") == sheet_name)
    row_index = 0
    for row in sheet.iter(f"{_ODS_NAMESPACE}table-row"):
        column_index = 0
        for cell in row:
            row_span = int(cell.get(f"{_ODS_NAMESPACE}number-rows-spanned", 1))
            if row_span > 1:
                yield (row_index, column_index), (row_index + row_span - 1, column_index)
            column_index += int(cell.get(f"{_ODS_NAMESPACE}number-columns-repeated", 1))
        row_index += int(row.get(f"{_ODS_NAMESPACE}number-rows-repeated", 1))


def find_sparse_sheets(path: Path, sheet_names: Collection[str]) -> dict[str, SparseSheet]:
    """Return those of `sheet_names` that are too sparse to load, if `path` is an .xlsx file."""
    sparse_sheets = {}
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {}
        archive = zipfile.ZipFile(file)
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        for sheet_name, member_name in _iter_sheet_members(archive, sheet_names):
            with archive.open(member_name) as sheet_file:
                sparse_sheet = _detect_sparse_sheet(sheet_file)
            if sparse_sheet is not None:
                sparse_sheets[sheet_name] = sparse_sheet
    return sparse_sheets


def _iter_sheet_members(
    archive: zipfile.ZipFile, sheet_names: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield each of `sheet_names` with the name of the `archive` member that stores its cells."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target_by_id = {element.get("Id"): element.get("Target", "") for element in relationships}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        sheet_name = sheet.get("name")
        if sheet_name is not None and sheet_name in sheet_names:
            relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
            target = target_by_id[relationship_id]
            yield sheet_name, target[1:] if target.startswith("/") else f"xl/{target}"


def _detect_sparse_sheet(sheet_file: IO[bytes]) -> SparseSheet | None:
    """Scan the XML in `sheet_file`, and return None if the sheet is dense or small enough."""
    value_count = 0
    bottom_cell: _CellReference = b"A", b"0"
    rightmost_cell: _CellReference = b"A", b"0"
    while block := sheet_file.read(_SCAN_BLOCK_SIZE) + sheet_file.readline(_MAX_BLOCK_EXTENSION):
        if cells := _NONEMPTY_CELL_PATTERN.findall(block):
            value_count += len(cells)
            bottom_cell = cells[-1]
            last_cell_of_each_column = dict(cells).items()
            rightmost_cell = max(rightmost_cell, *last_cell_of_each_column, key=_get_column_number)
    row_count = int(bottom_cell[1])
    column_count = _get_column_number(rightmost_cell)
    max_cell_count = _MAX_CELLS_PER_VALUE * value_count
    if column_count <= MAX_COLUMNS:
        max_cell_count = max(max_cell_count, _MAX_SPARSE_CELL_COUNT)
    if row_count * column_count <= max_cell_count:
        return None
    outlying_cell = bottom_cell if row_count > value_count else rightmost_cell
    return SparseSheet(b"".join(outlying_cell).decode(), value_count)


def _get_column_number(cell: _CellReference) -> int:
    """Return the 1-based column of `cell`: 1 for A, and 27 for AA."""
    column_number = 0
    for letter in cell[0]:
        column_number = 26 * column_number + letter - ord("A") + 1
    return column_number
