"""Inference of a column's type and parser from all of its cells.

Decisions are made by vote margins, which `format_inference` defines, so that one row cannot change
how the other rows are parsed. In this module, `texts` are the distinct strings of a column, and
`text_counts` is the number of cells that contain each, or 0 for a missing value marker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...core.errors import InputError, format_names
from ..casting import make_empty_column
from ..table import Column, ColumnType, Parser
from ..text import format_number, normalise_boolean
from .arrow import CellArray, is_in_set, make_string_array, pc, take_cells
from .column_parser import PARSE_FUNCTIONS, ColumnReader, FactorisedCells, build_category_column
from .date_parser import infer_default_date_order
from .format_inference import (
    INFERENCE_SAMPLE_SIZE,
    AmbiguousFormatError,
    ParseCandidates,
    exceeds_margin,
    select_convention,
)
from .header_footer import NoteCallback
from .missing_values import NUMERIC_MISSING_MARKERS, MissingValues
from .number_parser import DECIMAL_POINT, has_digit

# A column with at most this many distinct values may consist of category codes.
LOW_CARDINALITY_LIMIT = 20

# Free text is never used in training, so a column with more distinct values is not stored.
_MAX_STORED_TEXTS = 10_000
# A column is free text only if its number of distinct values exceeds this by more than 1.
_FREE_TEXT_CARDINALITY_THRESHOLD = 8
# Free text has more than this many cells with a unique value per cell with a repeated value.
_SINGLETONS_PER_REPEATED_CELL = 4
# A mostly unparseable column is categorical if its distinct unparseable texts exceed this number.
_DISTINCT_UNPARSED_THRESHOLD = 3
# A column's unit must occur this many times as often as all other units together.
_MIN_UNIT_RATIO = 9
# Two units conflict if together they account for more than this fraction of the cells with a unit.
_MIXED_UNITS_FRACTION = 0.8
# With at least `_MIN_TEXTS_FOR_SAMPLING` distinct texts, a type is tried on the whole column only
# if more than `_MIN_PARSEABLE_FRACTION` of a sample parses as that type.
_MIN_TEXTS_FOR_SAMPLING = 4 * INFERENCE_SAMPLE_SIZE
_MIN_PARSEABLE_FRACTION = 0.05
_MAX_EXAMPLES_IN_NOTE = 4


class _NumericInterpretation(NamedTuple):
    """A column's texts parsed as numbers or as dates, and the unit that they share."""

    column_type: ColumnType
    candidates: ParseCandidates
    unit: str


@dataclass(frozen=True)
class TypeInferrer:
    """Infers the type and parser of one column, and converts its cells.

    Attributes:
        source: The file's path, for messages.
        column_name: The name of the column.
        missing_values: The markers of missing values.
        add_note: Receives messages for the user about how the column was read.
        decimal_mark: The decimal mark of the file as a whole, or None if it is unknown.
        column_type: The declared type, or None to infer it.
        dialect: The declared conventions, such as `day-first`, which override inference.
        is_target: Whether the column is the prediction target.
        privacy_unit: What one cell represents in error messages: "row" or "person".
    """

    source: str
    column_name: str
    missing_values: MissingValues
    add_note: NoteCallback
    decimal_mark: str | None = DECIMAL_POINT
    column_type: ColumnType | None = None
    dialect: Sequence[str] = ()
    is_target: bool = False
    privacy_unit: str = "row"

    def infer_column(
        self, texts: CellArray, text_indices: np.ndarray, line_numbers: np.ndarray
    ) -> Column:
        """Return the typed column whose cells are `texts[text_indices]`.

        Args:
            texts: The distinct trimmed strings of the column.
            text_indices: Each row's index into `texts`, with shape `(row_count,)`.
            line_numbers: Each row's line in the file, for messages.

        Raises:
            AmbiguousFormatError: If one row would decide the type, the unit or the convention.
        """
        cells = FactorisedCells(texts, text_indices, line_numbers)
        text_counts = np.bincount(text_indices, minlength=len(texts))
        text_counts[self.missing_values.compute_missing_mask(texts)] = 0
        if not text_counts.any():
            column_type = self.column_type or "empty"
            return make_empty_column(self.column_name, len(text_indices), column_type)

        interpretations = []
        mixed_type_note = None
        for column_type, parse_texts in PARSE_FUNCTIONS.items():
            if not self._should_try_type(column_type, cells):
                continue
            candidates = parse_texts(texts)
            unit, is_unit_certain = self._infer_unit(candidates, text_counts)
            exact_values = candidates.select_values(None, unit)
            exact_values[candidates.inexact_mask | (text_counts == 0)] = np.nan
            ambiguity_error = self.make_ambiguity_error(column_type, "category")
            if not self.column_type:
                margin = self._compute_category_vote_margin(texts, text_counts, exact_values)
                if exceeds_margin(margin, ambiguity_error):
                    if text_counts @ ~np.isnan(exact_values) > text_counts.sum() / 2:
                        unparsed_mask = np.isnan(exact_values) & (text_counts > 0)
                        mixed_type_note = self._describe_mixture(column_type, texts, unparsed_mask)
                    continue
            if not is_unit_certain:
                if self.column_type:
                    raise self.make_mixed_units_error([unit, "none"])
                raise ambiguity_error
            interpretations.append(_NumericInterpretation(column_type, candidates, unit))

        if len(interpretations) > 1:
            raise self.make_ambiguity_error("number", "date")
        if interpretations:
            return self._build_numeric_column(interpretations[0], cells, text_counts)
        if mixed_type_note:
            self.add_note(mixed_type_note)
        return self._build_category_or_text_column(cells, text_counts)

    def make_ambiguity_error(self, first_type: str, second_type: str) -> AmbiguousFormatError:
        """Return the error for a column that could have `first_type` or `second_type`."""
        name = self.column_name
        return AmbiguousFormatError(
            f"{self.source}: one {self.privacy_unit} would decide if column {name!r} is "
            f"{first_type} or {second_type}",
            f"Add `type={name}={first_type}` or `type={name}={second_type}`",
        )

    def make_mixed_units_error(self, units: list[str]) -> AmbiguousFormatError:
        """Return the error for a column whose cells are in several `units`."""
        return AmbiguousFormatError(
            f"{self.source}: column {self.column_name!r} mixes the units {format_names(units)}",
            f"Convert it to one unit, or add `type={self.column_name}=category` if those are codes",
        )

    def _should_try_type(self, column_type: ColumnType, cells: FactorisedCells) -> bool:
        """Return False if another type is declared, or a quick check rules out `column_type`."""
        if self.column_type:
            return self.column_type == column_type
        text_count = len(cells.texts)
        if text_count < _MIN_TEXTS_FOR_SAMPLING:
            return bool(has_digit(cells.texts).any())
        sample_of_rows = cells.text_indices[:: len(cells.text_indices) // INFERENCE_SAMPLE_SIZE]
        sample_of_texts = np.arange(0, text_count, text_count // INFERENCE_SAMPLE_SIZE)
        sample = take_cells(cells.texts, np.append(sample_of_rows, sample_of_texts))
        candidates = PARSE_FUNCTIONS[column_type](sample)
        parseable_fraction = np.mean(candidates.parseable_mask & ~candidates.inexact_mask)
        return bool(parseable_fraction > _MIN_PARSEABLE_FRACTION)

    def _compute_category_vote_margin(
        self, texts: CellArray, text_counts: np.ndarray, values: np.ndarray
    ) -> float:
        """Return a vote margin above 1 if the column is categorical, and not numbers or dates.

        A vote margin is a decision statistic that adding or removing one row changes by at most 1.
        A column is categorical if its unparseable cells are too many to be typing errors. `values`,
        `(text_count,)`, has the parsed value of each of `texts`, or NaN. Of two margins, `min` is
        the logical conjunction and `max` the disjunction.
        """
        parsed_mask = ~np.isnan(values)
        markers = make_string_array(list(NUMERIC_MISSING_MARKERS))
        marker_mask = is_in_set(pc.utf8_lower(texts), markers)
        unparsed_mask = ~parsed_mask & ~marker_mask
        parsed_count = int(text_counts @ parsed_mask)
        unparsed_count = int(text_counts @ unparsed_mask)
        marker_count = int(text_counts @ marker_mask)
        distinct_unparsed_count = int(np.count_nonzero(text_counts[unparsed_mask]))

        # This margin is above 1 if at most `LOW_CARDINALITY_LIMIT` distinct values were parsed.
        low_cardinality_margin = LOW_CARDINALITY_LIMIT + 2 - len(np.unique(values[parsed_mask]))
        if self.is_target:
            frequent_unparsed_margin = 2 * unparsed_count  # One such cell is enough.
        else:
            frequent_unparsed_margin = unparsed_count - max(1, parsed_count / LOW_CARDINALITY_LIMIT)
        unparsed_majority_margin = unparsed_count - parsed_count + 1
        varied_unparsed_margin = distinct_unparsed_count - _DISTINCT_UNPARSED_THRESHOLD
        # This margin is above 1 if there is a marker such as `none`, and no cell was parsed.
        only_markers_margin = min(2 * marker_count, 2 - parsed_count)
        return max(
            min(frequent_unparsed_margin, low_cardinality_margin),
            min(unparsed_majority_margin, max(low_cardinality_margin, varied_unparsed_margin)),
            only_markers_margin,
        )

    def _infer_unit(self, candidates: ParseCandidates, text_counts: np.ndarray) -> tuple[str, bool]:
        """Return the column's unit (`""` for none), and whether that result is certain.

        The result is uncertain if one row could change it. The unit must occur in more cells than
        have no unit, and in 90% of the cells that have one. Raises `AmbiguousFormatError` if a
        column with many distinct texts mostly mixes two units.
        """
        unit_counts = candidates.count_units(text_counts)
        unitless_count = unit_counts.pop("", 0)
        if not unit_counts:
            return "", True
        unit, unit_count = unit_counts.most_common(1)[0]
        other_unit_count = unit_counts.total() - unit_count
        margin = min(unit_count / _MIN_UNIT_RATIO - other_unit_count, unit_count - unitless_count)
        if margin > -1:
            return unit, margin > 0
        main_units = [name for name, _ in unit_counts.most_common(2) if len(name) > 1]
        main_unit_count = sum(unit_counts[name] for name in main_units)
        threshold = max(text_counts.sum() / 2, _MIXED_UNITS_FRACTION * unit_counts.total())
        has_high_cardinality = len(text_counts) > LOW_CARDINALITY_LIMIT
        if len(main_units) > 1 and main_unit_count > threshold and has_high_cardinality:
            raise self.make_mixed_units_error(main_units)
        return "", True

    def _describe_mixture(
        self, column_type: ColumnType, texts: CellArray, unparsed_mask: np.ndarray
    ) -> str:
        """Return the note for a categorical column in which most cells parse as `column_type`."""
        example_indices = np.flatnonzero(unparsed_mask)[:_MAX_EXAMPLES_IN_NOTE]
        examples = take_cells(texts, example_indices).to_pylist()
        return (
            f"column {self.column_name!r} was read as categories, as it mixes {column_type}s with "
            f"{format_names(examples, _MAX_EXAMPLES_IN_NOTE)}. "
            "Declare any missing value marker with `missing`."
        )

    def _infer_convention(
        self, interpretation: _NumericInterpretation, texts: CellArray, text_counts: np.ndarray
    ) -> str | None:
        """Return the decimal mark or date order that is declared or wins the vote, or None."""
        candidates = interpretation.candidates
        for convention in self.dialect:
            if convention in candidates.conventions:
                return convention
        if interpretation.column_type == "number":
            default_convention = self.decimal_mark
            min_margin = 1
        else:
            default_convention = infer_default_date_order(texts, candidates)
            min_margin = 1 if default_convention else 0
        votes = candidates.count_votes(text_counts)
        ambiguous_count = int(text_counts @ candidates.ambiguous_mask)
        return select_convention(votes, default_convention, ambiguous_count, min_margin)

    def _build_numeric_column(
        self,
        interpretation: _NumericInterpretation,
        cells: FactorisedCells,
        text_counts: np.ndarray,
    ) -> Column:
        """Parse `cells` by `interpretation` into a number or date column, noting any coerced cells.

        `text_counts`, `(text_count,)`, is the number of cells that contain each of `cells.texts`.
        """
        column_type, candidates, unit = interpretation
        name = self.column_name
        convention = self._infer_convention(interpretation, cells.texts, text_counts)
        parser = Parser(convention, unit)
        reader = ColumnReader(self.source, name, column_type, parser, self.missing_values)
        if convention is None:
            reader.require_dialect(cells, candidates)
        values = reader.resolve_values(cells, candidates, convention)
        if reader.coerced_cells and np.isnan(values).all():
            most_common_text = cells.texts[int(text_counts.argmax())].as_py()
            raise InputError(
                f"{self.source}: column {name!r} has no valid {column_type}. "
                f"Its most common value is {most_common_text!r}."
            )
        reader.report_coercions(self.add_note)
        unparseable_count = text_counts @ ~candidates.parseable_mask
        if not self.column_type and unparseable_count > LOW_CARDINALITY_LIMIT:
            self.add_note(f"if column {name!r} holds codes, add `type={name}=category`.")
        return Column(name, column_type, values, parser=parser)

    def _build_category_or_text_column(
        self, cells: FactorisedCells, text_counts: np.ndarray
    ) -> Column:
        if self.column_type or self.is_target:
            is_free_text = self.column_type == "text"
        else:
            is_free_text = exceeds_margin(
                _compute_free_text_vote_margin(text_counts),
                self.make_ambiguity_error("text", "category"),
            )
        if is_free_text and len(cells.texts) > _MAX_STORED_TEXTS:
            return make_empty_column(self.column_name, len(cells.text_indices), "text")
        column = build_category_column(
            self.column_name,
            cells.texts.to_pylist(),
            cells.text_indices,
            self.missing_values,
            self.is_target,
        )
        return replace(column, column_type="text") if is_free_text else column


def _compute_free_text_vote_margin(text_counts: np.ndarray) -> float:
    """Return a vote margin above 1 if there are many distinct texts and they rarely repeat.

    `text_counts`, `(text_count,)`, is the number of cells that contain each text.
    `format_inference` defines vote margins.
    """
    distinct_count = int(np.count_nonzero(text_counts))
    singleton_count = int(np.count_nonzero(text_counts == 1))
    repeated_cell_count = int(text_counts.sum()) - singleton_count
    singleton_excess = singleton_count - _SINGLETONS_PER_REPEATED_CELL * repeated_cell_count
    # A row that repeats a singleton removes one singleton and adds two repeated cells.
    max_change_per_row = 1 + 2 * _SINGLETONS_PER_REPEATED_CELL
    return min(
        distinct_count - _FREE_TEXT_CARDINALITY_THRESHOLD, 1 + singleton_excess / max_change_per_row
    )


def detect_boolean_spellings(column: Column) -> Column:
    """Return `column`, with its spellings of true and false in its parser if it is boolean."""
    max_inspected_count = 3  # A third distinct value shows that the column is not boolean.
    if column.column_type == "category":
        texts = column.levels[:max_inspected_count]
    elif column.column_type == "number" and not np.any(column.values[:INFERENCE_SAMPLE_SIZE] > 1):
        distinct_values = np.unique(column.values[column.present_mask])[:max_inspected_count]
        texts = [format_number(value) for value in distinct_values.tolist()]
    else:
        return column
    spellings = {normalise_boolean(text): text for text in texts}
    is_boolean = bool(texts) and len(spellings) == len(texts) and spellings.keys() <= {"0", "1"}
    if not is_boolean:
        return column
    true_and_false = spellings.get("1", "1"), spellings.get("0", "0")
    return replace(column, parser=replace(column.parser, answers=true_and_false))
