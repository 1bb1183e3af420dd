"""Conversion of cells to a typed column with a known parser, in training and in prediction."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ...core.errors import InputError, format_names
from ..casting import make_empty_column
from ..table import Column, ColumnType, Parser
from ..text import canonicalise_level, normalise_boolean, normalise_level, normalise_name
from .arrow import CellArray, factorise_cells, make_string_array, take_cells, trim_whitespace
from .date_parser import infer_default_date_order, parse_dates
from .format_inference import (
    INFERENCE_SAMPLE_SIZE,
    AmbiguousFormatError,
    ParseCandidates,
    select_convention,
)
from .header_footer import NoteCallback
from .missing_values import NUMERIC_MISSING_MARKERS, MissingValues
from .number_parser import parse_numbers, try_parse_plain_numbers

PARSE_FUNCTIONS: dict[ColumnType, Callable[[CellArray], ParseCandidates]] = {
    "number": parse_numbers,
    "date": parse_dates,
}

_AMBIGUITY_DESCRIPTIONS = {
    "number": "may have a decimal mark or a thousands separator",
    "date": "may have its day or its month first",
}
# The two coercions, as named in notes: unparseable text becomes NaN, and `>90` becomes 90.
_COERCED_TO_MISSING = "missing"
_COERCED_TO_BOUND = "the stated bound"
_MAX_EXAMPLES_IN_MESSAGE = 3


@dataclass(frozen=True)
class FactorisedCells:
    """The cells of a column in dictionary-encoded form, so that each text is parsed once.

    Attributes:
        texts: The distinct trimmed strings.
        text_indices: Each row's index into `texts`, with shape `(row_count,)`.
        line_numbers: Each row's line in the file, with shape `(row_count,)`.
    """

    texts: CellArray
    text_indices: np.ndarray
    line_numbers: np.ndarray


@dataclass
class CoercedCells:
    """The cells of one column that were coerced alike: to missing, or from `>90` to 90.

    Attributes:
        first_line_number: The line of the first such cell.
        text_counts: The number of such cells for each original text.
    """

    first_line_number: int
    text_counts: Counter[str] = field(default_factory=Counter)


@dataclass
class ColumnReader:
    """Converts batches of one column's cells to `column_type`, and records coerced cells.

    Attributes:
        source: The file's path, for messages.
        column_name: The name of the resulting column.
        column_type: The type of the resulting column.
        parser: The column's format in training: its convention (decimal mark, or day and month
            order), unit and boolean spellings.
        missing_values: The markers of missing values.
        iter_column_cells: Returns a new iterator over all batches of the column. It is called if
            a cell is ambiguous, to check whether this file uses another convention than `parser`.
        coerced_cells: The cells that were not exact values, keyed by `_COERCED_TO_MISSING` (for
            unparseable text) or `_COERCED_TO_BOUND` (for text such as `>90`).
    """

    source: str
    column_name: str
    column_type: ColumnType
    parser: Parser
    missing_values: MissingValues
    iter_column_cells: Callable[[], Iterable[CellArray]] = tuple
    coerced_cells: dict[str, CoercedCells] = field(default_factory=dict)

    def read_column(self, cells: CellArray, line_numbers: np.ndarray) -> Column:
        """Parse a batch of `cells` as in training. `line_numbers` locate them in messages."""
        convention = self.parser.convention
        if self.column_type == "number":
            values = try_parse_plain_numbers(cells, convention, self.missing_values)
            if values is not None:
                values = np.where(np.isinf(values), np.nan, values)
                return Column(self.column_name, "number", values)

        texts, text_indices = factorise_cells(trim_whitespace(cells))
        if self.parser.answers:
            texts = self._replace_boolean_spellings(texts)
        if self.column_type not in PARSE_FUNCTIONS:
            return build_category_column(
                self.column_name, texts.to_pylist(), text_indices, self.missing_values
            )

        factorised_cells = FactorisedCells(texts, text_indices, line_numbers)
        candidates = PARSE_FUNCTIONS[self.column_type](texts)
        if candidates.indices_by_unit:
            self._check_or_set_unit(candidates.count_units(np.bincount(text_indices)))
        if candidates.ambiguous_mask.any():
            convention = self._file_convention or infer_default_date_order(texts, candidates)
        if convention is None:
            self._reject_ambiguous_cells(
                factorised_cells, candidates, "Write it in an unambiguous format"
            )
        values = self.resolve_values(factorised_cells, candidates, convention)
        self._reject_text_column(values)
        return Column(self.column_name, self.column_type, values)

    def resolve_values(
        self, cells: FactorisedCells, candidates: ParseCandidates, convention: str | None
    ) -> np.ndarray:
        """Return the value of each of `cells` under `convention`, with shape `(row_count,)`.

        `convention` is the column's decimal mark, or its day and month order.
        `candidates` are the parsed `cells.texts`. Missing and unparseable cells are NaN.
        Unparseable cells and bounds such as `>90` are added to `coerced_cells`.
        """
        values = candidates.select_values(convention, self.parser.unit)
        missing_mask = self.missing_values.compute_missing_mask(cells.texts)
        unparsed_mask = np.isnan(values)
        self._record_coercions(_COERCED_TO_MISSING, cells, unparsed_mask & ~missing_mask)
        # An inexact date or duration, such as `6:00`, is not a bound.
        if self.column_type == "number" and self.parser.unit != "day":
            bound_mask = candidates.inexact_mask & ~unparsed_mask
            self._record_coercions(_COERCED_TO_BOUND, cells, bound_mask & ~missing_mask)
        values[missing_mask] = np.nan
        if self.column_type == "number":
            values = self.missing_values.replace_markers_with_nan(values)
        return values[cells.text_indices]

    def require_dialect(self, cells: FactorisedCells, candidates: ParseCandidates) -> None:
        """Raise `AmbiguousFormatError`, naming the `dialect` option, if any cell is ambiguous.

        `candidates` are the parsed `cells.texts`.
        """
        first_convention, second_convention = candidates.conventions[:2]
        advice = f"Add `dialect={first_convention}` or `dialect={second_convention}`"
        self._reject_ambiguous_cells(cells, candidates, advice)

    def report_coercions(self, add_note: NoteCallback) -> None:
        """Pass notes on the column's unit and on `coerced_cells` to `add_note`."""
        if self.parser.unit:
            add_note(f"column {self.column_name!r} was read as numbers in {self.parser.unit!r}.")
        for coercion, cells in self.coerced_cells.items():
            cell_count = cells.text_counts.total()
            subject = "cell was" if cell_count == 1 else "cells were"
            examples = format_names(list(cells.text_counts), _MAX_EXAMPLES_IN_MESSAGE)
            add_note(
                f"column {self.column_name!r} holds {self.column_type}s, so {cell_count:,} other "
                f"{subject} read as {coercion}: {examples} "
                f"(first on line {cells.first_line_number})."
            )

    def _replace_boolean_spellings(self, texts: CellArray) -> CellArray:
        """Replace each spelling of true or false in `texts` with the one used in training."""
        training_spellings: dict[str, str] = dict(
            zip(("1", "0"), self.parser.answers, strict=False)
        )
        replacements = [
            training_spellings.get(normalise_boolean(canonicalise_level(text))) or text
            for text in texts.to_pylist()
        ]
        return make_string_array(replacements)

    def _record_coercions(
        self, coercion: str, cells: FactorisedCells, text_mask: np.ndarray
    ) -> None:
        """Add the `cells` whose text is selected by `text_mask` to `coerced_cells[coercion]`."""
        row_indices = np.flatnonzero(text_mask[cells.text_indices])
        if not len(row_indices):
            return
        if coercion not in self.coerced_cells:
            self.coerced_cells[coercion] = CoercedCells(int(cells.line_numbers[row_indices[0]]))
        text_counts = self.coerced_cells[coercion].text_counts
        # Only a sample of texts is stored. The other cells are counted under the first text.
        sample_size = INFERENCE_SAMPLE_SIZE if len(text_counts) < INFERENCE_SAMPLE_SIZE else 0
        sample_indices = cells.text_indices[row_indices[:sample_size]]
        text_counts.update(take_cells(cells.texts, sample_indices).to_pylist())
        text_counts[next(iter(text_counts))] += len(row_indices) - len(sample_indices)

    def _reject_ambiguous_cells(
        self, cells: FactorisedCells, candidates: ParseCandidates, advice: str
    ) -> None:
        """Raise `AmbiguousFormatError` with `advice` for the first ambiguous cell, if any."""
        missing_mask = self.missing_values.compute_missing_mask(cells.texts)
        row_mask = (candidates.ambiguous_mask & ~missing_mask)[cells.text_indices]
        if not row_mask.any():
            return
        row_index = row_mask.argmax()
        text = cells.texts[cells.text_indices[row_index]].as_py()
        raise AmbiguousFormatError(
            f"{self.source}, line {cells.line_numbers[row_index]}, column {self.column_name!r}: "
            f"{text!r} {_AMBIGUITY_DESCRIPTIONS[self.column_type]}, and too few other cells "
            "determine the format",
            advice,
        )

    def _reject_text_column(self, values: np.ndarray) -> None:
        """Raise `InputError` if all cells so far were unparseable, with several distinct texts."""
        if _COERCED_TO_MISSING not in self.coerced_cells:
            return
        text_counts = self.coerced_cells[_COERCED_TO_MISSING].text_counts
        texts = [
            text for text in text_counts if normalise_name(text) not in NUMERIC_MISSING_MARKERS
        ]
        if len(texts) > 1 and np.isnan(values).all() and len(values) == text_counts.total():
            examples = format_names(texts, _MAX_EXAMPLES_IN_MESSAGE)
            raise InputError(
                f"{self.source}: the model needs {self.column_type}s in column "
                f"{self.column_name!r}, which holds {examples}."
            )

    def _check_or_set_unit(self, unit_counts: Counter[str]) -> None:
        """Store the most common unit in `parser` if it has none, or else check that they agree.

        `unit_counts` is the number of cells in each unit, with the key `""` for no unit. Raises
        `InputError` if the most common unit is another one than the parser's.
        """
        if not unit_counts:
            return
        unit, cell_count = unit_counts.most_common(1)[0]
        if not self.parser.unit:
            self.parser = replace(self.parser, unit=unit)
        elif unit and cell_count > unit_counts[self.parser.unit]:
            raise InputError(
                f"{self.source}: column {self.column_name!r} is in {unit!r}, but the model takes "
                f"it in {self.parser.unit!r}. Convert it."
            )

    @cached_property
    def _file_convention(self) -> str | None:
        """The column's decimal mark or date order in this file, or `parser`'s if inconclusive."""
        votes = Counter[str]()
        ambiguous_count = 0
        for cells in self.iter_column_cells():
            texts, text_indices = factorise_cells(trim_whitespace(cells))
            candidates = PARSE_FUNCTIONS[self.column_type](texts)
            text_counts = np.bincount(text_indices)
            votes += candidates.count_votes(text_counts)
            ambiguous_count += int(text_counts @ candidates.ambiguous_mask)
            if votes.total() > INFERENCE_SAMPLE_SIZE:
                break
        default_convention = self.parser.convention
        min_margin = 1 if default_convention else 0
        convention = select_convention(votes, default_convention, ambiguous_count, min_margin)
        return convention or default_convention


def build_category_column(
    name: str,
    texts: Sequence[str],
    text_indices: np.ndarray,
    missing_values: MissingValues,
    is_target: bool = False,
) -> Column:
    """Return a categorical column, or an empty column if every value is missing.

    Texts that are equal after normalisation form one level, named by the shortest of them.

    Args:
        name: The name of the column.
        texts: The distinct trimmed strings.
        text_indices: Each row's index into `texts`, with shape `(row_count,)`.
        missing_values: The texts that get the code -1.
        is_target: If true, levels keep their spelling. Otherwise `07` and `7.0` are named `7`.
    """
    keys = [None if text in missing_values else normalise_level(text) for text in texts]
    spelling_by_key: dict[str, str] = {}
    for key, text in zip(keys, texts, strict=True):
        if key is not None:
            spelling_by_key[key] = min(spelling_by_key.get(key, text), text, key=len)
    if not spelling_by_key:
        return make_empty_column(name, len(text_indices))
    sorted_keys = sorted(spelling_by_key)
    code_by_key: dict[str | None, int] = {key: code for code, key in enumerate(sorted_keys)}
    codes = np.array([code_by_key.get(key, -1) for key in keys], np.int32)[text_indices]
    levels = [spelling_by_key[key] for key in sorted_keys]
    if not is_target:
        levels = [canonicalise_level(level) for level in levels]
    return Column(name, "category", codes, tuple(levels))
