"""Batch-wise reading of new files with the schema and parsers of a trained model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...core.errors import InputError, format_names
from ..dataset import Dataset, concatenate_datasets
from ..labels import encode_labels
from ..limits import check_table_size
from ..schema import Schema
from ..table import Column, ColumnType, Parser, Table
from ..text import normalise_name, parse_plain_number
from .arrow import RowBatch, factorise_cells, trim_whitespace
from .column_parser import ColumnReader, build_category_column
from .header_footer import make_default_column_name
from .missing_values import NUMERIC_MISSING_MARKERS, TARGET_MISSING_MARKER, MissingValues
from .raw_table import RawTable
from .reader import open_raw_table, read_ids


@dataclass(frozen=True)
class SchemaReader:
    """Reads files with the column types and formats of a model's training data.

    Attributes:
        schema: The model's columns, target and ID column.
        parsers: The format of each column in training, by normalised column name.
        sheet_name: The sheet to read from a workbook, or None to select it automatically.
        require_id: Whether a file without the schema's ID column is an error.
    """

    schema: Schema
    parsers: Mapping[str, Parser] = field(default_factory=dict)
    sheet_name: str | None = None
    require_id: bool = False

    def with_columns(self, columns: dict[str, ColumnType]) -> SchemaReader:
        """Return a copy that reads `columns` (name to type) instead of the schema's features."""
        return replace(self, schema=replace(self.schema, columns=columns))

    def get_parser(self, column_name: str) -> Parser:
        """Return the training format of `column_name`, or the default parser if none is stored."""
        return self.parsers.get(normalise_name(column_name), Parser())

    def open_table(self, path: Path) -> RawTable:
        """Open the file at `path` without parsing its cells.

        If it has no header and one column too few, the target is taken to be the absent column.
        """
        schema = self.schema
        expected_names = [*schema.columns, schema.target, schema.id_column]
        table = open_raw_table(path, expected_names, schema.has_header, self.sheet_name)
        if any(table.header):
            return table
        column_count = len(table.header)
        training_names = [make_default_column_name(index) for index in range(column_count + 1)]
        input_names = {normalise_name(name) for name in (*schema.columns, schema.id_column or "")}
        # If the model uses a column beyond this file's last, the training file had one more column.
        if training_names[-1] in input_names:
            if schema.target.isdecimal():
                target_name = make_default_column_name(int(schema.target) - 1)
            else:
                target_name = normalise_name(schema.target)
            names_without_target = [name for name in training_names if name != target_name]
            table.column_names = names_without_target[:column_count]
        return table

    def read_dataset(self, path: Path, require_target: bool = False) -> Dataset:
        """Read all rows of the file at `path`. The target is read only if `require_target`."""
        stream = BatchStream(self, path)
        batches = []
        row_count = 0
        for batch in stream:
            batches.append(batch)
            row_count += batch.row_count
            check_table_size(str(path), row_count, len(stream.column_indices))
        target = self._read_target(stream.raw_table) if require_target else None
        return replace(
            concatenate_datasets(batches),
            source=str(path),
            target=target,
            line_numbers=np.concatenate([batch.line_numbers for batch in batches]),
            notes=stream.collect_notes(),
        )

    def read_labelled_rows(self, path: Path) -> tuple[Dataset, np.ndarray]:
        """Return the labelled rows of the file at `path`, and their mask among all of its rows."""
        dataset = self.read_dataset(path, require_target=True)
        labelled_mask = ~np.isnan(encode_labels(dataset, self.schema.classes))
        if not labelled_mask.any():
            raise InputError(f"{path} has no labelled row. Fill in {self.schema.target!r}.")
        if not labelled_mask.all():
            note = (
                f"{path}: only the labelled rows are used, {labelled_mask.sum():,} of "
                f"{dataset.row_count:,}."
            )
            dataset = replace(dataset.take_rows(labelled_mask), notes=(*dataset.notes, note))
        return dataset, labelled_mask

    def _read_target(self, table: RawTable) -> Column:
        """Read the target column in a second pass over `table`."""
        schema = self.schema
        target_index = table.get_column_index(schema.target)
        table.check_unambiguous_column(target_index)
        cell_batches = []
        line_number_batches = []
        for batch in table.reread_batches():
            cell_batches.append(batch.columns[target_index])
            line_number_batches.append(batch.line_numbers)
        cells = pa.concat_arrays(cell_batches)

        missing_values = MissingValues((*schema.missing_markers, TARGET_MISSING_MARKER))
        if schema.classes:
            if all(parse_plain_number(name) is not None for name in schema.classes):
                missing_values = MissingValues((*schema.missing_markers, *NUMERIC_MISSING_MARKERS))
            texts, text_indices = factorise_cells(trim_whitespace(cells))
            return build_category_column(
                schema.target, texts.to_pylist(), text_indices, missing_values, is_target=True
            )

        training_parser = self.get_parser(schema.target)
        training_mark = training_parser.convention
        decimal_mark = table.infer_decimal_mark(training_mark) or training_mark
        parser = Parser(decimal_mark, schema.units.get(schema.target, training_parser.unit))
        column_reader = ColumnReader(
            table.source, schema.target, "number", parser, missing_values, lambda: [cells]
        )
        target = column_reader.read_column(cells, np.concatenate(line_number_batches))
        column_reader.report_coercions(table.add_note)
        return target


class BatchStream:
    """A single-use iterable of a file's rows, as datasets that have the schema's feature columns.

    Args:
        reader: The schema and the parsers to apply.
        path: The file to read. It is opened, and its columns are checked, on construction.
    """

    def __init__(self, reader: SchemaReader, path: Path) -> None:
        schema = reader.schema
        table = reader.open_table(path)
        absent_names = [name for name in schema.columns if table.find_column_index(name) is None]
        # For a single absent column, `get_column_index` raises an error that suggests a name.
        if len(absent_names) > 1:
            raise InputError(
                f"{path} lacks columns that the model needs: {format_names(absent_names)}."
            )
        self.schema = schema
        self.raw_table = table
        self.column_indices = {name: table.get_column_index(name) for name in schema.columns}
        if reader.require_id and schema.id_column:
            self.id_column_index = table.get_column_index(schema.id_column)
        else:
            self.id_column_index = table.find_column_index(schema.id_column)
        self._column_readers = self._make_column_readers(reader)
        self._update_decimal_marks()
        self._missing_counts = Counter[str]()

    def __iter__(self) -> Iterator[Dataset]:
        """Yield each batch, while a background thread reads the next one."""
        datasets = map(self._parse_batch, self.raw_table.iter_batches())
        with ThreadPoolExecutor(max_workers=1) as executor:
            future = executor.submit(next, datasets, None)
            while (dataset := future.result()) is not None:
                future = executor.submit(next, datasets, None)
                yield dataset

    def collect_notes(self) -> tuple[str, ...]:
        """Return notes on unused columns, missing values and coerced cells in the rows so far."""
        table = self.raw_table
        target_index = table.find_column_index(self.schema.target)
        used_indices = {*self.column_indices.values(), self.id_column_index, target_index}
        unused_names = [
            name
            for index, name in enumerate(table.column_names)
            if index not in used_indices and table.header[index]
        ]
        if unused_names:
            table.add_note(f"the model does not use {format_names(unused_names)}.")
        if missing_count := self._missing_counts.total():
            subject = "cell is" if missing_count == 1 else "cells are"
            incomplete_names = [name for name, count in self._missing_counts.items() if count]
            table.add_note(
                f"{missing_count:,} {subject} missing, in {format_names(incomplete_names)}. "
                "Those rows are still used."
            )
        for column_reader in self._column_readers.values():
            column_reader.report_coercions(table.add_note)
        return tuple(table.notes)

    def _make_column_readers(self, reader: SchemaReader) -> dict[str, ColumnReader]:
        missing_values = MissingValues(self.schema.missing_markers)
        column_readers = {}
        for name, column_type in self.schema.columns.items():
            parser = reader.get_parser(name)
            unit = self.schema.units.get(name, parser.unit) if column_type == "number" else ""
            column_readers[name] = ColumnReader(
                self.raw_table.source,
                name,
                column_type,
                replace(parser, unit=unit),
                missing_values,
                partial(self.raw_table.iter_column_cells, self.column_indices[name]),
            )
        return column_readers

    def _update_decimal_marks(self) -> None:
        """Update each numeric column's parser in place with the decimal mark of this file.

        Columns that had the same mark in training are examined together, and keep that mark unless
        their cells contradict it. For columns that had none, all columns of the file are examined.
        """
        readers_by_mark: dict[str | None, list[ColumnReader]] = {}
        for reader in self._column_readers.values():
            if reader.column_type == "number":
                readers_by_mark.setdefault(reader.parser.convention, []).append(reader)
        for training_mark, readers in readers_by_mark.items():
            indices = []
            if training_mark:
                indices = [self.column_indices[reader.column_name] for reader in readers]
            mark = self.raw_table.infer_decimal_mark(training_mark, indices) or training_mark
            for reader in readers:
                reader.parser = replace(reader.parser, convention=mark)

    def _parse_batch(self, batch: RowBatch) -> Dataset:
        columns = []
        for name, index in self.column_indices.items():
            reader = self._column_readers[name]
            column = reader.read_column(batch.columns[index], batch.line_numbers)
            present_count = int(np.count_nonzero(column.present_mask))
            self._missing_counts[name] += batch.row_count - present_count
            columns.append(column)
        ids = None
        if self.id_column_index is not None:
            ids = read_ids(batch.columns[self.id_column_index])
        features = Table(tuple(columns), batch.row_count)
        return Dataset(self.raw_table.source, features, None, ids, batch.line_numbers)
