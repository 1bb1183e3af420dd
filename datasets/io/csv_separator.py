"""Splitting of CSV lines into cells, and detection of the separator."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ..text import normalise_name
from .header_footer import count_nonempty_cells
from .number_parser import is_number

SEPARATORS = "\t;,|"
# If about this many leading characters contain no other separator, the separator is a comma.
_SAMPLE_CHARACTER_COUNT = 2**13


def make_row_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Return a `csv.reader` of `lines` that ignores spaces after each `separator`.

    If `strict`, the reader raises `csv.Error` for malformed quoting.
    """
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def parse_head_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Split `lines` at `separator`, and return the rows and the 1-based line on which each ends.

    Parsing stops at a malformed row, which is reported with its line when the body is read.
    """
    rows = []
    end_line_numbers = []
    reader = make_row_reader(lines, separator)
    with suppress(csv.Error):
        for row in reader:
            rows.append(row)
            end_line_numbers.append(reader.line_num)
    return rows, end_line_numbers


def detect_separator(path: Path, lines: list[str], expected_names: Collection[str]) -> str:
    """Return the separator that yields the most `expected_names` as cells of one row.

    A tie is resolved in favour of the separator that yields the most rows of equal length.

    Args:
        path: The file, for error messages.
        lines: The first lines of the file.
        expected_names: Normalised column names that the header should contain.
    """
    text = "".join(lines).replace("\0", "")
    sample = "".join(io.StringIO(text).readlines(_SAMPLE_CHARACTER_COUNT))
    if set(sample) & set(SEPARATORS) <= {","}:
        return ","
    match_counts = {
        separator: _count_name_matches(lines, separator, expected_names) for separator in SEPARATORS
    }
    max_match_count = max(match_counts.values())
    candidates = [
        separator for separator in SEPARATORS if match_counts[separator] == max_match_count
    ]
    if len(candidates) == 1:
        return candidates[0]
    return _break_separator_tie(path, lines, candidates)


def _count_name_matches(lines: list[str], separator: str, expected_names: Collection[str]) -> int:
    """Return the largest number of `expected_names` in any row that has several cells."""
    rows, _ = parse_head_rows(lines, separator)
    match_counts = [
        sum(normalise_name(cell) in expected_names for cell in row) for row in rows if len(row) > 1
    ]
    return max(match_counts, default=0)


def _break_separator_tie(path: Path, lines: list[str], separators: list[str]) -> str:
    """Select the separator that splits the most rows into an equal number of cells."""
    tables = {separator: _select_regular_rows(lines, separator) for separator in separators}
    max_row_count = max(map(len, tables.values()))
    if not max_row_count:
        return ","
    candidates = [separator for separator, rows in tables.items() if len(rows) == max_row_count]
    if len(candidates) == 2 and "," in candidates:
        # Commas that occur only inside numbers are decimal marks or thousands separators.
        alternative = next(separator for separator in candidates if separator != ",")
        if all(is_number(cell) for row in tables[alternative] for cell in row if "," in cell):
            return alternative
    if len(candidates) > 1:
        raise InputError(
            f"{path} has an ambiguous separator: {' and '.join(map(repr, candidates))} each split "
            "it into a table. Add a header row that names the columns, or put quotation marks "
            "around the cells that contain a separator."
        )
    return candidates[0]


def _select_regular_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Return the rows of the most common length above 1, if they are at least half of all rows."""
    all_rows, _ = parse_head_rows(lines, separator)
    rows = [row for row in all_rows if count_nonempty_cells(row)]
    row_lengths = Counter(len(row) for row in rows if len(row) > 1)
    if not row_lengths:
        return []
    column_count, row_count = row_lengths.most_common(1)[0]
    if 2 * row_count < len(rows):
        return []
    return [row for row in rows if len(row) == column_count]
