"""Detection of the header, subheader and footer rows of a table, and naming of its columns."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from ...core.errors import InputError, format_names
from ..text import normalise_name
from .arrow import CellArray, RowBatch, trim_whitespace
from .missing_values import NUMERIC_MISSING_MARKERS, MissingValues
from .number_parser import is_number

type TextRow = Sequence[str]
# Receives an informational message for the user about how a file was read.
type NoteCallback = Callable[[str], None]

# The number of leading rows that are examined to locate the header.
HEAD_ROW_COUNT = 100
# Matches the normalised label of a summary row.
TOTALS_ROW_PATTERN = re.compile(
    r"(.+ |sub-?)?totals?([ :(].*)?|(sum|summe|gesamt|totale|totaal|average|mean):?"
)

_MAX_SUBHEADER_ROWS = 3
_MAX_FOOTER_ROWS = 20
# Subheader detection needs the candidate row and two rows to compare it with.
_MIN_SUBHEADER_SAMPLE_SIZE = 3
_MAX_SUBHEADER_SAMPLE_SIZE = 100
# A column is clearly categorical if it has at least `_MIN_CATEGORICAL_CELLS` cells, and at least
# `_CELLS_PER_SINGLETON` cells for each value that occurs only once.
_MIN_CATEGORICAL_CELLS = 10
_CELLS_PER_SINGLETON = 20
# The label of a summary row is among this many of its first non-empty cells.
_TOTALS_LABEL_CELL_COUNT = 3
# Limits for the message about an unknown column name.
_MIN_SUBSTRING_MATCH_LENGTH = 3
_MAX_SUGGESTED_NAMES = 3
_MAX_LISTED_NAMES = 12


def count_nonempty_cells(row: TextRow) -> int:
    """Count the cells of `row` that contain more than whitespace."""
    return sum(1 for cell in row if cell.strip())


def make_default_column_name(index: int) -> str:
    """Return the name of an unnamed column at the 0-based `index`: `column1`, `column2`, ..."""
    return f"column{index + 1}"


def find_header(
    head: Sequence[TextRow], expected_names: Collection[str], has_header: bool
) -> tuple[int, TextRow]:
    """Return the index of the first data row in `head`, below any titles, and the header row.

    Args:
        head: The first rows of the file. At least one cell must be non-empty.
        expected_names: Normalised column names. A row that contains more of them is preferred.
        has_header: If false, the returned header consists of empty strings.
    """
    cell_counts = [count_nonempty_cells(row) for row in head]
    header_index = next(
        index for index, cell_count in enumerate(cell_counts) if cell_count > max(cell_counts) / 2
    )
    # When `peerfit split` partitions a headerless file, it writes the default names as a header.
    has_default_names = any(re.fullmatch(r"column\d+", cell) for cell in head[header_index])
    if not has_header and not has_default_names:
        row_lengths = Counter(len(row) for row in head if count_nonempty_cells(row))
        column_count = row_lengths.most_common(1)[0][0]
        data_start = next(index for index, row in enumerate(head) if len(row) == column_count)
        return data_start, [""] * column_count

    def score_row(index: int) -> tuple[int, int]:
        match_count = sum(normalise_name(cell) in expected_names for cell in head[index])
        return match_count, cell_counts[index]

    for index in range(min(len(head), HEAD_ROW_COUNT // 2)):
        match_count, cell_count = score_row(index)
        is_better = match_count > 0 and (match_count, cell_count) > score_row(header_index)
        if is_better and _can_be_header(head[index], head[index + 1 :]):
            header_index = index
    return header_index + 1, head[header_index]


def _can_be_header(row: TextRow, following_rows: Sequence[TextRow]) -> bool:
    """Return whether `row` could be the header above `following_rows`.

    It must contain no number, and none of its non-empty cells may recur in the same column of
    `following_rows`. Exact repeats of `row` are ignored.
    """
    if any(map(is_number, row)):
        return False
    return not any(
        cell.strip() and cell == cell_below
        for following_row in following_rows
        if following_row != row
        for cell, cell_below in zip(row, following_row, strict=False)
    )


def make_unique_column_names(header: TextRow) -> list[str]:
    """Return a name for each cell of `header`, with whitespace collapsed.

    An empty cell gets its default name, and a repeated name gets a suffix, as in `age (2)`.
    """
    names = []
    name_counts = Counter[str]()
    for index, cell in enumerate(header):
        name = " ".join(cell.replace("\ufeff", "").split()) or make_default_column_name(index)
        normalised_name = normalise_name(name)
        name_counts[normalised_name] += 1
        occurrence = name_counts[normalised_name]
        names.append(name if occurrence == 1 else f"{name} ({occurrence})")
    return names


def is_data_row(header: TextRow, following_rows: Sequence[TextRow]) -> bool:
    """Return whether the presumed `header` resembles the data in `following_rows`.

    It does if it has a number above every numeric column. Without numeric columns, it does if most
    of its cells recur in their columns.
    """
    is_number_flags = []
    recurrence_flags = []
    for name, *cells in zip(header, *following_rows, strict=True):
        is_placeholder = len(name.strip()) <= 2 and not name.strip().isalnum()  # Such as "?".
        if not is_placeholder and _is_mostly_numeric(cells):
            is_number_flags.append(is_number(name))
        if name:
            recurrence_flags.append(name in cells)
    if is_number_flags:
        return all(is_number_flags)
    return sum(recurrence_flags) > len(recurrence_flags) / 2


def _is_mostly_numeric(texts: Sequence[str]) -> bool:
    return sum(map(is_number, texts)) > len(texts) / 2


def make_unknown_column_error(source: str, name: str, names: Sequence[str]) -> InputError:
    """Return the error for a column `name` that is not among the `names` of the file `source`."""
    original_names = {normalise_name(column_name): column_name for column_name in names}
    query = normalise_name(name)
    matches = difflib.get_close_matches(query, original_names)
    if len(name) >= _MIN_SUBSTRING_MATCH_LENGTH:
        matches += [candidate for candidate in original_names if query in candidate]
    if matches:
        suggestions = [original_names[match] for match in dict.fromkeys(matches)]
        advice = f"Did you mean {format_names(suggestions, _MAX_SUGGESTED_NAMES)}?"
    else:
        advice = f"Its columns are {format_names(list(names), _MAX_LISTED_NAMES)}."
    return InputError(f"{source} has no column {name!r}. {advice}")


def drop_subheader_rows(batch: RowBatch, add_note: NoteCallback) -> RowBatch:
    """Return a file's first `batch` without leading rows of units or secondary column names.

    Each dropped row is reported through `add_note`.
    """
    for _ in range(_MAX_SUBHEADER_ROWS):
        if batch.row_count < _MIN_SUBHEADER_SAMPLE_SIZE or not _is_first_row_subheader(batch):
            break
        add_note(
            f"line {batch.line_numbers[0]} contains units or a second header, and was left out."
        )
        batch = batch.drop_rows([0])
    return batch


def _is_first_row_subheader(batch: RowBatch) -> bool:
    """Return whether the first row of `batch` holds units or secondary column names, not data.

    Such a row has no number and no word that recurs in the sampled cells below it, and enough of
    its words are above numeric or clearly categorical columns.
    """
    row = batch.get_row(0)
    if any(map(is_number, row)):
        return False
    missing_values = MissingValues()
    word_count = 0
    mismatch_count = 0
    for cell, column_cells in zip(row, batch.columns, strict=True):
        if cell in missing_values or normalise_name(cell) in NUMERIC_MISSING_MARKERS:
            continue
        sample = trim_whitespace(column_cells[1:_MAX_SUBHEADER_SAMPLE_SIZE]).to_pylist()
        texts_below = [text for text in sample if text]
        if cell in texts_below:
            return False
        word_count += 1
        if _is_mostly_numeric(texts_below) or _is_clearly_categorical(texts_below):
            mismatch_count += 1
    # In a mostly empty row, it is sufficient that every word mismatches its column.
    if mismatch_count == word_count and 0 < word_count < len(row) / 2:
        return True
    return mismatch_count >= max(2, word_count / 2, len(row) / 4)


def _is_clearly_categorical(texts: Sequence[str]) -> bool:
    """Return whether so few of `texts` are unique that a new value would be unexpected."""
    singleton_count = list(Counter(texts).values()).count(1)
    has_few_singletons = singleton_count <= len(texts) / _CELLS_PER_SINGLETON
    return len(texts) >= _MIN_CATEGORICAL_CELLS and has_few_singletons


def drop_footer_rows(batch: RowBatch, add_note: NoteCallback) -> RowBatch:
    """Return a file's last `batch` without trailing rows of totals or footnotes.

    Each dropped row is reported through `add_note`.
    """
    footer_indices = []
    for index in range(batch.row_count - 1, 0, -1)[:_MAX_FOOTER_ROWS]:
        description = _describe_footer_row(batch, index)
        if description is None:
            break
        footer_indices.append(index)
        add_note(f"line {batch.line_numbers[index]} contains {description}, and was left out.")
    return batch.drop_rows(footer_indices)


def _describe_footer_row(batch: RowBatch, row_index: int) -> str | None:
    """Return "totals" or "a footnote" for the row at `row_index`, or None if it is data."""
    text_by_column = {index: text for index, text in enumerate(batch.get_row(row_index)) if text}
    for column_index, label in list(text_by_column.items())[:_TOTALS_LABEL_CELL_COUNT]:
        if TOTALS_ROW_PATTERN.fullmatch(normalise_name(label)):
            is_explicit_total = normalise_name(label).rstrip("s:") in ("total", "grand total")
            is_summary = is_explicit_total or all(
                is_number(text) for text in text_by_column.values() if text != label
            )
            is_totals = is_summary and _is_unique_in_column(label, batch.columns[column_index])
            return "totals" if is_totals else None
    if len(text_by_column) != 1 or len(batch.columns) == 1:
        return None
    column_index, text = text_by_column.popitem()
    is_prose = is_footnote(text) and column_index == 0 and len(batch.columns) > 2
    follows_blank_line = batch.line_numbers[row_index] > batch.line_numbers[row_index - 1] + 1
    if (is_prose or follows_blank_line) and _is_unique_in_column(text, batch.columns[column_index]):
        return "a footnote"
    return None


def _is_unique_in_column(text: str, cells: CellArray) -> bool:
    return trim_whitespace(cells).to_pylist().count(text) == 1


def is_footnote(text: str) -> bool:
    """Return whether `text` resembles a comment, a sentence or a row count such as `(5 rows)`."""
    return bool(re.search(r"^[*#]|[^\W\d][:.)]|[^\W\d]{2}.* |^\(\d+ rows?", text))
