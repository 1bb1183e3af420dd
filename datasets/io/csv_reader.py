"""Reader for delimited text files, optionally gzip-compressed.

The file is read in blocks. Arrow parses a block in which every line is one complete row. The
slower `csv` module parses any other block, such as one with short rows or multi-line cells.
"""

import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv

from ...core.errors import InputError
from ..limits import check_table_size
from .arrow import CellArray, RowBatch
from .csv_separator import SEPARATORS, detect_separator, make_row_reader, parse_head_rows
from .header_footer import HEAD_ROW_COUNT, count_nonempty_cells, find_header, is_footnote
from .number_parser import DECIMAL_POINT
from .raw_table import RawTable

arrow_csv: Any = pyarrow.csv

_GZIP_SIGNATURE = b"\x1f\x8b"
_SUPPORTED_ENCODINGS = "ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"
# Block sizes, in characters.
_MIN_BLOCK_SIZE = 2**22
_BLOCK_SIZE_PER_COLUMN = 2**14
# The maximum number of bytes or characters that are read to detect the encoding and the header.
_MAX_HEAD_SIZE = 2**24
# The number of characters from which the row count is extrapolated.
_ROW_COUNT_SAMPLE_SIZE = 2**16
# The compression ratio that is assumed for an upper estimate of a gzip file's row count.
_MAX_GZIP_RATIO = 1000
_FORMAT_ADVICE = "Save it as CSV (UTF-8), Excel or Parquet."


def open_csv(path: Path, expected_names: Collection[str], has_header: bool) -> RawTable:
    """Detect the encoding, separator and header of a delimited text file, and return its table.

    Args:
        path: The file to open.
        expected_names: Normalised column names, which help to identify the separator and header.
        has_header: Whether the file has a row of column names.
    """
    encoding = _detect_encoding(path)
    lines = _read_head_lines(path, encoding)
    if not any(line.strip(" \n" + SEPARATORS) for line in lines):
        raise InputError(f"{path} is empty.")
    # Without a header, a data cell such as `3` must not match the column name `3`.
    separator = detect_separator(path, lines, expected_names if has_header else ())
    head, end_line_numbers = parse_head_rows(lines, separator)
    if not any(map(count_nonempty_cells, head)):
        raise InputError(f"{path} is empty, or has a quotation mark that is never closed.")
    check_table_size(str(path), 0, max(map(count_nonempty_cells, head)))

    data_start, header = find_header(head, expected_names, has_header)
    header = _resize_header(list(header), head[data_start:])
    named_column_numbers = [number for number, name in enumerate(header, 1) if name.strip()]
    body = _CsvBody(
        path,
        encoding,
        separator,
        skipped_line_count=end_line_numbers[data_start - 1] if data_start else 0,
        column_count=len(header),
        min_cell_count=max(named_column_numbers, default=len(header)),
    )
    default_decimal_mark = None if separator == ";" else DECIMAL_POINT
    table = RawTable(str(path), header, body.read_batches, body.count_rows, default_decimal_mark)

    title_end = data_start - 1 if any(header) else data_start
    title_count = sum(count_nonempty_cells(row) > 0 for row in head[:title_end])
    if title_count:
        noun = "line" if title_count == 1 else "lines"
        table.add_note(f"{title_count} {noun} above the table left out.")
    if not _is_unicode_encoding(encoding):
        table.add_note(f"read as {encoding}. If characters are decoded wrongly, save it as UTF-8.")
    return table


@contextmanager
def _open_binary(path: Path) -> Iterator[Any]:
    """Open `path` for reading bytes, decompressing it if it has the gzip signature."""
    try:
        with path.open("rb") as file:
            is_compressed = file.peek(len(_GZIP_SIGNATURE)).startswith(_GZIP_SIGNATURE)
            yield gzip.GzipFile(fileobj=file) if is_compressed else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is corrupt or truncated ({error}). Get a new copy.") from error


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with _open_binary(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        raise InputError(
            f"{path} contains bytes that are invalid in the encoding {encoding}. {_FORMAT_ADVICE}"
        ) from error


def _detect_encoding(path: Path) -> str:
    with _open_binary(path) as file:
        sample = file.read(_MAX_HEAD_SIZE)
    detection = chardet.detect(
        sample, include_encodings=_SUPPORTED_ENCODINGS, max_bytes=_MAX_HEAD_SIZE
    )
    encoding = detection["encoding"]
    if not encoding:
        raise InputError(f"{path} is not a table. {_FORMAT_ADVICE}")
    if encoding == "ascii":
        return "utf-8"  # Non-ASCII characters may follow the sample.
    if not _is_unicode_encoding(encoding) and any(map(_is_non_ascii_utf8, sample.splitlines())):
        # Otherwise one line in Windows-1252 would change how all other lines are decoded.
        raise InputError(f"{path} mixes UTF-8 with another encoding. {_FORMAT_ADVICE}")
    return encoding


def _is_unicode_encoding(encoding: str) -> bool:
    return encoding.lower().startswith("utf")


def _is_non_ascii_utf8(line: bytes) -> bool:
    return not line.isascii() and line.decode(errors="ignore").encode() == line


def _read_head_lines(path: Path, encoding: str) -> list[str]:
    """Return the first `HEAD_ROW_COUNT` lines, truncated to `_MAX_HEAD_SIZE` characters in all."""
    lines = []
    remaining_size = _MAX_HEAD_SIZE
    with _open_text(path, encoding) as file:
        while len(lines) < HEAD_ROW_COUNT and remaining_size:
            line = file.readline(remaining_size)
            if not line:
                break
            lines.append(line)
            remaining_size -= len(line)
    return lines


def _resize_row(row: list[str], column_count: int) -> list[str]:
    """Truncate `row`, or pad it with empty cells, to the length `column_count`."""
    return (row + [""] * column_count)[:column_count]


def _resize_header(header: list[str], following_rows: list[list[str]]) -> list[str]:
    """Return `header` padded or truncated to the most common length of `following_rows`.

    It is returned unchanged if it, or a row with several values, has a non-empty cell beyond the
    shorter of the two lengths.
    """
    rows = [row for row in following_rows if count_nonempty_cells(row) > 1]
    column_count = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(header)
    shared_length = min(column_count, len(header))
    if any(count_nonempty_cells(row[shared_length:]) for row in [header, *rows]):
        return header
    return _resize_row(header, column_count)


@dataclass(frozen=True)
class _CsvBody:
    """The rows of a CSV file that follow its first `skipped_line_count` lines.

    Each row is resized to `column_count` cells. One with fewer than `min_cell_count` cells, which
    is the position of the last named column, is an error.
    """

    path: Path
    encoding: str
    separator: str
    skipped_line_count: int
    column_count: int
    min_cell_count: int

    def count_rows(self, row_limit: int) -> int:
        """Return a partial count of the body's lines, to compare with `row_limit`.

        Counting stops once the count exceeds `row_limit`. Only the lines of an initial sample are
        counted if the file size indicates that the limit is not exceeded.
        """
        with _open_text(self.path, self.encoding) as file:
            compression_ratio = _MAX_GZIP_RATIO if isinstance(file.buffer, gzip.GzipFile) else 1
            estimated_size = self.path.stat().st_size * compression_ratio
            sample = file.read(_ROW_COUNT_SAMPLE_SIZE)
            estimated_line_count = estimated_size * sample.count("\n") / len(sample)
            line_count = sample.count("\n") - self.skipped_line_count
            if estimated_line_count > row_limit:
                while line_count <= row_limit and (block := file.read(_MIN_BLOCK_SIZE)):
                    line_count += block.count("\n")
        return line_count

    def read_batches(self) -> Iterator[RowBatch]:
        """Yield a batch of rows for each block of the file."""
        block_size = max(_MIN_BLOCK_SIZE, self.column_count * _BLOCK_SIZE_PER_COLUMN)
        line_offset = self.skipped_line_count
        with _open_text(self.path, self.encoding) as file:
            list(islice(file, self.skipped_line_count))  # Skip the titles and the header.
            while block := file.read(block_size) + file.readline(_MAX_HEAD_SIZE):
                if columns := self._try_parse_with_arrow(block):
                    line_count = len(columns[0])
                    yield RowBatch(columns, np.arange(line_count) + line_offset + 1)
                else:
                    rows, line_numbers, line_count = self._parse_rows(block, file, line_offset)
                    yield RowBatch.from_rows(self._resize_rows(rows, line_numbers), line_numbers)
                line_offset += line_count

    def _try_parse_with_arrow(self, block: str) -> list[CellArray] | None:
        """Return the columns of `block`, or None unless each line is one complete row."""
        has_quotes = '"' in block
        if has_quotes and f'{self.separator} "' in block:
            return None  # Arrow does not recognise an opening quotation mark after a space.
        encoded_block = block.encode()
        column_names = [str(index) for index in range(self.column_count)]
        read_options = arrow_csv.ReadOptions(
            column_names=column_names, block_size=len(encoded_block) + 1, use_threads=False
        )
        parse_options = arrow_csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=has_quotes, ignore_empty_lines=False
        )
        convert_options = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.string()), check_utf8=False
        )
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(encoded_block), read_options, parse_options, convert_options
            )
        except ValueError:
            return None
        if has_quotes:
            line_count = encoded_block.count(b"\n", 0, -1) + 1
            # A line break in the last cell indicates a quoted cell that continues after the block.
            if len(table) != line_count or "\n" in table.columns[-1][-1].as_py():
                return None
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]

    def _parse_rows(
        self, block: str, file: TextIO, line_offset: int
    ) -> tuple[list[list[str]], list[int], int]:
        """Parse the rows that start in `block` with the `csv` module.

        Args:
            block: Complete lines of the file.
            file: The file, positioned after `block`, in case the last row continues there.
            line_offset: The number of lines that precede `block`.

        Returns:
            The rows, the line number on which each starts, and the number of lines consumed.
        """
        block_lines = io.StringIO(block).readlines()
        lines = block_lines.copy()

        def read_following_lines() -> Iterator[str]:
            for line in iter(file.readline, ""):
                lines.append(line)
                yield line

        reader = make_row_reader(chain(block_lines, read_following_lines()), self.separator)
        rows = []
        line_numbers = []
        line_index = 0
        try:
            while line_index < len(block_lines):
                row = next(reader)
                if reader.line_num > line_index + 1 or (row and row[-1].endswith("\n")):
                    # An unclosed quotation mark would merge the following rows into one cell.
                    # Strict parsing raises `csv.Error` for it.
                    row_lines = lines[line_index : reader.line_num]
                    list(make_row_reader(row_lines, self.separator, strict=True))
                rows.append(row)
                line_numbers.append(line_offset + line_index + 1)
                line_index = reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line_offset + line_index + 1}: a quotation mark is never "
                f"closed, or a cell is longer than {csv.field_size_limit():,} characters."
            ) from error
        return rows, line_numbers, line_index

    def _resize_rows(self, rows: list[list[str]], line_numbers: list[int]) -> list[list[str]]:
        """Resize `rows` to `column_count` cells. Trailing footnotes may have too few cells."""
        for row in reversed(rows):
            text = "".join(row)
            if count_nonempty_cells(row) > 1 or (text and not is_footnote(text)):
                break
            row.extend([""] * self.column_count)
        return [
            row if len(row) == self.column_count else self._resize_irregular_row(row, line_number)
            for row, line_number in zip(rows, line_numbers, strict=True)
        ]

    def _resize_irregular_row(self, row: list[str], line_number: int) -> list[str]:
        """Pad or truncate `row`, which is at `line_number`, to `column_count` cells.

        Raises `InputError` if a non-blank row has fewer than `min_cell_count` cells, or if
        truncation would discard a value.
        """
        is_too_short = len(row) < self.min_cell_count and count_nonempty_cells(row) > 0
        is_too_long = count_nonempty_cells(row[self.column_count :]) > 0
        if is_too_short or is_too_long:
            noun = "cell" if len(row) == 1 else "cells"
            raise InputError(
                f"{self.path}, line {line_number}: {len(row)} {noun}, where the table has "
                f"{self.min_cell_count}. Complete or delete the row, or put quotation marks "
                f"around any cell that contains {self.separator!r}."
            )
        return _resize_row(row, self.column_count)
