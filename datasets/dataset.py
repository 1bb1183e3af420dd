"""`Dataset`, which holds one party's features, target and IDs, and the options for reading one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from ..core.errors import InputError
from ..core.serialisation import Serialisable
from .casting import MAX_CATEGORY_CODES, cast_column, find_common_type, make_empty_column
from .limits import MAX_CLASSES
from .table import Column, ColumnType, Parser, RowSelector, Table
from .text import normalise_name


@dataclass(frozen=True)
class ReadOptions(Serialisable, tag="roles"):
    """Options for reading a file as a `Dataset`.

    Attributes:
        target: The name of the target column.
        id: The name of the ID column.
        ignore: The names of the columns to exclude.
        missing: Additional missing value markers.
        header: Whether the first row holds the column names.
        types: Column types that override the inferred ones, by column name.
        sheet: The name of the workbook sheet.
        dialect: Conventions for ambiguous numbers and dates, such as `decimal-comma`.
        is_private: Whether the run is differentially private. If so, a column's inferred type
            must not reveal that it is empty or nearly empty.
    """

    target: str | None = None
    id: str | None = None
    ignore: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    header: bool = True
    types: dict[str, ColumnType] = field(default_factory=dict)
    sheet: str | None = None
    dialect: tuple[str, ...] = ()
    is_private: bool = False


@dataclass(frozen=True)
class Dataset(Serialisable, tag="dataset"):
    """One party's rows.

    Attributes:
        source: The file name or description that appears in messages.
        features: The feature columns.
        target: The target column, whose value is missing in unlabelled rows.
        ids: Each row's trimmed ID, (row_count,), or an empty string if the row has none.
        line_numbers: Each row's line number in `source`, (row_count,), for messages.
        notes: The reader's messages for the local user. They are never sent to other peers.
    """

    source: str
    features: Table
    target: Column | None = None
    ids: np.ndarray | None = None
    line_numbers: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @property
    def row_count(self) -> int:
        """The number of rows, labelled or not."""
        return self.features.row_count

    @property
    def labelled_mask(self) -> np.ndarray:
        """A mask of the rows that have a label, (row_count,)."""
        return np.zeros(self.row_count, bool) if self.target is None else self.target.present_mask

    def take_rows(self, row_selector: RowSelector) -> Dataset:
        """Return a dataset of the rows that `row_selector` selects."""
        return replace(
            self,
            features=self.features.take_rows(row_selector),
            target=None if self.target is None else self.target.take_rows(row_selector),
            ids=None if self.ids is None else self.ids[row_selector],
            line_numbers=None if self.line_numbers is None else self.line_numbers[row_selector],
        )

    def sample_rows(self, max_row_count: int, row_selector: RowSelector = slice(None)) -> Dataset:
        """Return at most `max_row_count` evenly spaced rows of those in `row_selector`."""
        row_indices = np.arange(self.row_count)[row_selector]
        sample_size = min(max_row_count, len(row_indices))
        positions = np.linspace(0, len(row_indices) - 1, sample_size).astype(int)
        return self.take_rows(row_indices[positions])

    def mask_labels(self, row_selector: RowSelector) -> Dataset:
        """Return a copy in which the rows that `row_selector` selects are unlabelled."""
        if self.target is None:
            return self
        return replace(self, target=self.target.mask_rows(row_selector))


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return all the rows of `datasets`, with only the columns that all of them have.

    Rows of different parties may be concatenated only for baseline comparisons.
    """
    if len(datasets) == 1:
        return datasets[0]
    columns = tuple(
        _concatenate_columns([dataset.features[column.name] for dataset in datasets])
        for column in datasets[0].features.columns
        if all(column.name in dataset.features for dataset in datasets)
    )
    features = Table(columns, sum(dataset.row_count for dataset in datasets))
    targets = [dataset.target or make_empty_column("", dataset.row_count) for dataset in datasets]
    target = _concatenate_columns(targets, max_code_count=MAX_CLASSES)
    id_arrays = [dataset.ids for dataset in datasets if dataset.ids is not None]
    ids = np.concatenate(id_arrays) if len(id_arrays) == len(datasets) else None
    return Dataset("all data", features, target, ids)


def _concatenate_columns(
    columns: Sequence[Column], max_code_count: int = MAX_CATEGORY_CODES
) -> Column:
    """Cast `columns` to a common type, merge their levels and concatenate their values.

    `max_code_count` limits the distinct values of a numeric column that is cast to categories.
    """
    name = next((column for column in columns if column.column_type != "empty"), columns[0]).name
    column_type = find_common_type([column.column_type for column in columns])
    if column_type is None:
        raise InputError(f"Column {name!r} holds dates in some files and other values in others.")
    parser = _merge_parsers(name, [column.parser for column in columns])
    columns = [cast_column(column, column_type, max_code_count) for column in columns]

    # Partitions of one table share one tuple of levels, so deduplicating by identity saves work.
    level_tuples = {id(column.levels): column.levels for column in columns}.values()
    if len(level_tuples) == 1:
        values = np.concatenate([column.values for column in columns])
        return Column(name, column_type, values, columns[0].levels, parser)

    # Reversed, so that the spelling in the first file takes precedence.
    level_by_key = {
        normalise_name(level): level for levels in reversed(level_tuples) for level in levels
    }
    keys = sorted(level_by_key)
    value_arrays = [
        column.find_level_indices(keys) if column.is_dictionary_encoded else column.values
        for column in columns
    ]
    merged_levels = tuple(level_by_key[key] for key in keys)
    return Column(name, column_type, np.concatenate(value_arrays), merged_levels, parser)


def _merge_parsers(column_name: str, parsers: Sequence[Parser]) -> Parser:
    """Merge `parsers`, the formats of the column `column_name` in several files, into one.

    A field keeps its value if all the parsers that set it agree, and is otherwise left unset.
    Raises InputError if the units differ.
    """
    unset_values = {None, "", ()}
    values_by_field = {
        parser_field.name: {getattr(parser, parser_field.name) for parser in parsers} - unset_values
        for parser_field in fields(Parser)
    }
    if len(values_by_field["unit"]) > 1:
        units = " and in ".join(map(repr, sorted(values_by_field["unit"])))
        raise InputError(
            f"Column {column_name!r} is in {units} in the files. Convert it to one unit."
        )
    agreed = {name: values.pop() for name, values in values_by_field.items() if len(values) == 1}
    return Parser(**agreed)
