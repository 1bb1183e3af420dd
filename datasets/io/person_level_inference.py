"""Format inference in which each person has one vote, however many rows have their ID.

The vote margins of `format_inference` have sensitivity 1 for each row. Evaluated on one cell of
each person, they have sensitivity 1 for each person. A result is accepted only if that sample and
the full column agree, so adding a person can raise `AmbiguousFormatError`, but cannot change how
other rows are parsed.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np
import pyarrow as pa

from ..partitioning import factorise_ids
from ..table import Column
from .arrow import RowBatch, take_cells, trim_whitespace
from .column_parser import PARSE_FUNCTIONS, ColumnReader, FactorisedCells
from .format_inference import INFERENCE_SAMPLE_SIZE, AmbiguousFormatError, exceeds_margin
from .raw_table import RawTable
from .type_inference import TypeInferrer

# The maximum number of leave-one-person-out recomputations of a vote margin, each of which is a
# pass over the column. A decision that needs more is reported as ambiguous.
_MAX_RECOMPUTATIONS = 100


@dataclass(frozen=True)
class PersonGroups:
    """The grouping of a table's rows by person.

    Attributes:
        person_indices: The person of each row, with shape `(row_count,)`.
        sorted_row_indices: The row indices, stably sorted by person.
        id_hashes: A hash of each person's ID, with shape `(person_count,)`. It selects the row
            that represents the person in `sample_rows`.
    """

    person_indices: np.ndarray
    sorted_row_indices: np.ndarray
    id_hashes: np.ndarray

    @classmethod
    def from_ids(cls, ids: np.ndarray) -> Self | None:
        """Group rows by their `ids`. Return None if no ID repeats, as each row is then a person."""
        person_indices = factorise_ids(ids)
        _, first_row_indices = np.unique(person_indices, return_index=True)
        if len(first_row_indices) == len(ids):
            return None
        person_ids = ids[first_row_indices].tolist()
        id_hashes = np.array([zlib.crc32(person_id.encode()) for person_id in person_ids])
        return cls(person_indices, np.argsort(person_indices, kind="stable"), id_hashes)

    def sample_rows(self, row_mask: np.ndarray) -> np.ndarray:
        """Return the sorted indices of one row in `row_mask` for each person who has any.

        The row that is selected for a person does not depend on other people's rows.
        """
        row_indices = self.sorted_row_indices[row_mask[self.sorted_row_indices]]
        row_counts = np.bincount(self.person_indices[row_indices], minlength=len(self.id_hashes))
        group_starts = np.cumsum(row_counts) - row_counts
        has_rows = row_counts > 0
        offsets = self.id_hashes[has_rows] % row_counts[has_rows]
        return np.sort(row_indices[group_starts[has_rows] + offsets])


def count_people(row_mask: np.ndarray, groups: PersonGroups | None) -> int:
    """Count the people with a row in `row_mask`. If `groups` is None, each row is a person."""
    if groups is None:
        return int(np.count_nonzero(row_mask))
    return int(np.count_nonzero(np.bincount(groups.person_indices[row_mask])))


def infer_column_by_person(
    inferrer: TypeInferrer, cells: FactorisedCells, groups: PersonGroups | None
) -> Column:
    """Return the column that `inferrer` infers from `cells`, checked on one cell per person.

    The check is skipped if `groups` is None, which means that each row is a person.

    Raises:
        AmbiguousFormatError: If the type, unit or convention could depend on one person.
    """
    texts = cells.texts
    column = inferrer.infer_column(texts, cells.text_indices, cells.line_numbers)
    is_declared_non_numeric = inferrer.column_type in ("category", "text")
    if groups is None or is_declared_non_numeric or column.column_type == "empty":
        return column
    sample_inferrer = replace(inferrer, add_note=lambda _: None, privacy_unit="person")

    def infer_from_rows(row_indices: np.ndarray) -> Column:
        used_indices, text_indices = np.unique(cells.text_indices[row_indices], return_inverse=True)
        return sample_inferrer.infer_column(
            take_cells(texts, used_indices), text_indices, cells.line_numbers[row_indices]
        )

    has_vote = ~inferrer.missing_values.compute_missing_mask(texts)
    if inferrer.column_type:
        has_vote &= PARSE_FUNCTIONS[inferrer.column_type](texts).parseable_mask
    if not has_vote.any():
        return column
    sample = infer_from_rows(groups.sample_rows(has_vote[cells.text_indices]))
    if sample.column_type == "text" and column.column_type == "category":
        # A value that repeats only within one person, such as a name, is not a category.
        person_text_pairs = groups.person_indices * len(texts) + cells.text_indices
        _, distinct_row_indices = np.unique(person_text_pairs, return_index=True)
        column = replace(column, column_type=infer_from_rows(distinct_row_indices).column_type)
    if sample.column_type != column.column_type:
        raise sample_inferrer.make_ambiguity_error(column.column_type, sample.column_type)
    if sample.parser.unit != column.parser.unit:
        units = [column.parser.unit or "none", sample.parser.unit or "none"]
        raise inferrer.make_mixed_units_error(units)
    if sample.parser.convention != column.parser.convention:
        reader = ColumnReader(
            inferrer.source,
            inferrer.column_name,
            column.column_type,
            column.parser,
            inferrer.missing_values,
        )
        reader.require_dialect(cells, PARSE_FUNCTIONS[column.column_type](texts))
    return column


def decide_by_person(
    compute_vote_margin: Callable[[Column], float],
    column: Column,
    groups: PersonGroups | None,
    ambiguity_error: AmbiguousFormatError,
) -> bool:
    """Return whether `compute_vote_margin(column)` is above 1.

    One row must change that margin by at most 1. Raises `ambiguity_error` if the margin is in
    (0, 1], or if removing all the rows of one person in `groups` could reverse the decision. If
    `groups` is None, each row is a person.
    """
    margin = compute_vote_margin(column)
    decision = exceeds_margin(margin, ambiguity_error)
    if groups is None:
        return decision
    # A row changes the margin by at most 1, so only people with enough rows need to be checked.
    row_counts = np.bincount(groups.person_indices[column.present_mask])
    has_enough_rows = row_counts >= margin if decision else row_counts > 1 - margin
    if np.count_nonzero(has_enough_rows) > _MAX_RECOMPUTATIONS:
        raise ambiguity_error
    for person_index in np.flatnonzero(has_enough_rows):
        new_margin = compute_vote_margin(column.take_rows(groups.person_indices != person_index))
        is_reversed = new_margin <= 0 if decision else new_margin > 1
        if is_reversed:
            raise ambiguity_error
    return decision


def infer_decimal_mark_by_person(table: RawTable, id_index: int) -> str | None:
    """Return the decimal mark of `table`, or None unless one row per person gives the same mark.

    `id_index` is the index of the column that identifies people. Each person's first row is used.
    """
    decimal_mark = table.infer_decimal_mark()
    if decimal_mark is None:
        return None
    first_rows = _collect_first_rows(table, id_index)
    sample = _UnfilteredTable(
        table.source,
        table.header,
        lambda: iter([first_rows]),
        table.count_rows,
        table.default_decimal_mark,
    )
    return decimal_mark if sample.infer_decimal_mark() == decimal_mark else None


class _UnfilteredTable(RawTable):
    """A table whose rows are all known to be data, so none is dropped as a subheader or footer."""

    @override
    def reread_batches(self) -> Iterator[RowBatch]:
        return self.read_raw_batches()


def _collect_first_rows(table: RawTable, id_index: int) -> RowBatch:
    """Return the first row of each person, for up to `INFERENCE_SAMPLE_SIZE + 1` people.

    The extra row makes `RawTable.infer_decimal_mark` use the margin for a truncated sample. Each
    row with a blank ID is a separate person.
    """
    collected_ids = set[str]()
    batches = []
    person_count = 0
    for batch in table.reread_batches():
        row_indices = []
        for row_index, person_id in enumerate(trim_whitespace(batch.columns[id_index]).to_pylist()):
            if person_count > INFERENCE_SAMPLE_SIZE:
                break
            if not person_id or person_id not in collected_ids:
                collected_ids.add(person_id)
                row_indices.append(row_index)
                person_count += 1
        batches.append(batch.take_rows(np.array(row_indices, int)))
        if person_count > INFERENCE_SAMPLE_SIZE:
            break
    chunks_by_column = zip(*(batch.columns for batch in batches), strict=True)
    columns = [pa.concat_arrays(list(chunks)) for chunks in chunks_by_column]
    return RowBatch(columns, np.concatenate([batch.line_numbers for batch in batches]))
