"""Accumulation of a training file's batches into typed columns."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from ..table import Column, Parser
from ..text import format_number, parse_plain_number
from .arrow import CellArray, RowBatch, is_text, to_numpy, trim_whitespace
from .column_parser import FactorisedCells
from .format_inference import INFERENCE_SAMPLE_SIZE
from .number_parser import try_parse_plain_numbers
from .person_level_inference import PersonGroups, infer_column_by_person
from .type_inference import TypeInferrer


class ColumnBuilder:
    """Accumulates one column's cells, as floats while all are plain numbers and otherwise as text.

    Attributes:
        type_inferrer: The column's name and read options, and the inference of its type.
        first_text_batch_index: The first batch that was not plain numbers, or None. The floats of
            earlier batches are discarded, so `add_skipped_text_batches` must add them again.
    """

    def __init__(self, type_inferrer: TypeInferrer) -> None:
        self.type_inferrer = type_inferrer
        self.first_text_batch_index = None if type_inferrer.column_type in (None, "number") else 0
        # A bytearray grows in place, so the values are never in memory twice.
        self._float_buffer = bytearray()
        self._texts_by_batch: dict[int, CellArray] = {}
        # The first distinct texts of a numeric target. The dictionary is an ordered set.
        self._target_spellings: dict[str, None] = {}

    def add_batch(self, cells: CellArray, batch_index: int) -> None:
        """Store `cells`, the column's part of the batch at `batch_index`."""
        if self.first_text_batch_index is None:
            inferrer = self.type_inferrer
            values = try_parse_plain_numbers(cells, inferrer.decimal_mark, inferrer.missing_values)
            if values is not None:
                self._float_buffer += values.data
                if inferrer.is_target and is_text(cells):
                    self._record_target_spellings(cells)
                return
            self.first_text_batch_index = batch_index
            self._float_buffer = bytearray()
        self._texts_by_batch[batch_index] = trim_whitespace(cells).dictionary_encode()

    def build_column(self, line_numbers: np.ndarray, groups: PersonGroups | None) -> Column:
        """Return the typed column. This releases the stored text, so call it only once.

        Args:
            line_numbers: Each row's line in the file, with shape `(row_count,)`.
            groups: The grouping of rows by person (ID), or None if each row is a separate person.
        """
        if self.first_text_batch_index is None:
            column = self._build_from_floats(line_numbers)
        else:
            column = self._build_from_texts(line_numbers, groups)
        if self.type_inferrer.is_target and column.column_type == "number":
            return replace(column, levels=self._find_noncanonical_spellings())
        return column

    def _record_target_spellings(self, cells: CellArray) -> None:
        if len(self._target_spellings) < INFERENCE_SAMPLE_SIZE:
            texts = trim_whitespace(cells).unique()[:INFERENCE_SAMPLE_SIZE]
            self._target_spellings |= dict.fromkeys(texts.to_pylist())

    def _build_from_floats(self, line_numbers: np.ndarray) -> Column:
        inferrer = self.type_inferrer
        values = np.frombuffer(self._float_buffer)
        infinite_mask = np.isinf(values)
        if infinite_mask.any():
            values[infinite_mask] = np.nan
            line_number = line_numbers[infinite_mask][0]
            inferrer.add_note(
                f"column {inferrer.column_name!r} has 'inf' (line {line_number}), read as missing."
            )
        column_type = inferrer.column_type or ("empty" if np.isnan(values).all() else "number")
        parser = Parser(inferrer.decimal_mark)
        return Column(inferrer.column_name, column_type, values, parser=parser)

    def _build_from_texts(self, line_numbers: np.ndarray, groups: PersonGroups | None) -> Column:
        chunks = [self._texts_by_batch.pop(index) for index in sorted(self._texts_by_batch)]
        encoded = pa.chunked_array(chunks).combine_chunks()
        cells = FactorisedCells(encoded.dictionary, to_numpy(encoded.indices), line_numbers)
        self._target_spellings = dict.fromkeys(cells.texts[:INFERENCE_SAMPLE_SIZE].to_pylist())
        return infer_column_by_person(self.type_inferrer, cells, groups)

    def _find_noncanonical_spellings(self) -> tuple[str, ...]:
        """Return the spellings of target values that differ from `format_number`, such as `+1`.

        Only the first spelling of each value in the file is considered.
        """
        # In reverse order, the first spelling of a value overwrites the later ones.
        spelling_by_value = {
            parse_plain_number(text): text
            for text in reversed(self._target_spellings)
            if "," not in text
        }
        return tuple(
            text
            for value, text in spelling_by_value.items()
            if value is not None and text != format_number(value)
        )


def add_skipped_text_batches(
    builders: Mapping[int, ColumnBuilder], batches: Iterator[RowBatch]
) -> None:
    """Add, as text, the batches that a builder stored as floats before it switched to text.

    Args:
        builders: The builder of each column, by column index.
        batches: A second pass over the file. It is consumed only as far as necessary.
    """
    skipped_counts = {
        column_index: builder.first_text_batch_index or 0
        for column_index, builder in builders.items()
    }
    batch_count = max(skipped_counts.values(), default=0)
    for batch_index, batch in enumerate(islice(batches, batch_count)):
        for column_index, builder in builders.items():
            if batch_index < skipped_counts[column_index]:
                builder.add_batch(batch.columns[column_index], batch_index)
