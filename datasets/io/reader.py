"""Reading of a training file into a `Dataset`. The format is detected from the file's content."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...core.errors import InputError
from ...core.serialisation import STRING_DTYPE
from ..dataset import Dataset, ReadOptions
from ..limits import check_table_size, get_max_row_count
from ..table import ColumnType, Table
from ..text import format_number, normalise_name
from .arrow import CellArray, to_floats, trim_whitespace
from .column_builder import ColumnBuilder, add_skipped_text_batches
from .csv_reader import open_csv
from .excel_reader import open_workbook
from .feature_selection import select_feature_columns
from .missing_values import TARGET_MISSING_MARKER, MissingValues, describe_suspected_markers
from .number_parser import DECIMAL_MARKS
from .parquet_reader import open_parquet
from .person_level_inference import PersonGroups, count_people, infer_decimal_mark_by_person
from .raw_table import RawTable
from .type_inference import TypeInferrer

_ZIP_SIGNATURE = b"PK\3\4"  # .xlsx, .xlsb and .ods
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # .xls
_PARQUET_SIGNATURE = b"PAR1\x15"


@dataclass(frozen=True)
class _ColumnRoles:
    """The column names in `ReadOptions`, resolved to indices. None denotes an absent column."""

    target_index: int | None
    id_index: int | None
    ignored_indices: Collection[int | None]
    declared_types: Mapping[int | None, ColumnType]


def open_raw_table(
    path: Path,
    expected_names: Collection[str | None],
    has_header: bool,
    sheet_name: str | None = None,
) -> RawTable:
    """Open a delimited text file, a workbook or a Parquet file, regardless of its extension.

    Args:
        path: The file to open.
        expected_names: Column names that help to distinguish the header from titles above it.
            Entries that are None are ignored.
        has_header: Whether the file has a row of column names.
        sheet_name: The sheet to read from a workbook, or None to select it automatically.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is a directory or a pipe. Specify a regular file.")
    normalised_names = {normalise_name(name) for name in expected_names if name}
    with path.open("rb") as file:
        signature = file.read(len(_PARQUET_SIGNATURE))
    if signature.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE)):
        return open_workbook(path, normalised_names, has_header, sheet_name)
    if signature == _PARQUET_SIGNATURE:
        return open_parquet(path)
    return open_csv(path, normalised_names, has_header)


def read_dataset(path: Path, read_options: ReadOptions, *, require_target: bool = True) -> Dataset:
    """Read a file into a dataset, inferring the type and format of each column.

    Args:
        path: A delimited text file, a workbook or a Parquet file.
        read_options: The target, ID and ignored columns, and any declared types and formats.
        require_target: If false, the file may lack the target and the columns that `read_options`
            ignores or gives a type. The ID column is always required.
    """
    expected_names = [read_options.target, read_options.id, *read_options.ignore]
    table = open_raw_table(path, expected_names, read_options.header, read_options.sheet)
    column_count = len(table.column_names)
    check_table_size(table.source, table.count_rows(get_max_row_count(column_count)), column_count)
    roles = _resolve_column_roles(table, read_options, require_target)
    builders = _make_column_builders(table, read_options, roles)
    ids, line_numbers = _read_all_batches(table, builders, roles.id_index)

    groups = PersonGroups.from_ids(ids) if read_options.is_private and ids is not None else None
    columns = {
        index: builder.build_column(line_numbers, groups) for index, builder in builders.items()
    }
    for note in describe_suspected_markers(list(columns.values())):
        table.add_note(note)
    target = None if roles.target_index is None else columns.pop(roles.target_index)
    if (
        read_options.is_private
        and target is not None
        and target.parser.unit
        and count_people(target.present_mask, groups) == 1
    ):
        raise InputError(
            f"{table.source}: only one person has a label, and it has a unit. Remove the unit."
        )
    feature_columns = select_feature_columns(
        table, columns, roles.declared_types.keys(), read_options, groups
    )
    features = Table(feature_columns, len(line_numbers))
    return Dataset(table.source, features, target, ids, line_numbers, tuple(table.notes))


def read_ids(cells: CellArray) -> np.ndarray:
    """Return the `cells` of an ID column as trimmed strings, empty where the ID is missing."""
    if pa.types.is_floating(cells.type):
        numbers = to_floats(cells).tolist()
        ids = ["" if math.isnan(number) else format_number(number) for number in numbers]
    else:
        ids = trim_whitespace(cells).to_pylist()
    return np.array(ids, STRING_DTYPE)


def _resolve_column_roles(
    table: RawTable, read_options: ReadOptions, require_target: bool
) -> _ColumnRoles:
    """Look up and validate the columns that `read_options` names."""
    resolve_name = table.get_column_index if require_target else table.find_column_index
    target_index = None if read_options.target is None else resolve_name(read_options.target)
    id_index = None if read_options.id is None else table.get_column_index(read_options.id)
    ignored_indices = {resolve_name(name) for name in read_options.ignore}
    if target_index is not None and target_index in (id_index, *ignored_indices):
        raise InputError(
            f"{read_options.target!r} is the target, so it cannot be the ID or be ignored."
        )
    for index in target_index, id_index:
        if index is not None:
            table.check_unambiguous_column(index)

    declared_types: dict[int | None, ColumnType] = {
        index: "category" for index in table.categorical_indices if index != target_index
    }
    for name, column_type in read_options.types.items():
        declared_types[resolve_name(name)] = column_type
    if target_index is not None:
        for name in (*read_options.ignore, *read_options.types):
            if table.find_column_index(name) is None:
                table.add_note(f"it has no column {name!r}, which `ignore` or `type` names.")
    return _ColumnRoles(target_index, id_index, ignored_indices, declared_types)


def _select_decimal_mark(
    table: RawTable, read_options: ReadOptions, id_index: int | None
) -> str | None:
    """Return the declared or inferred decimal mark of the file, or None if it is unknown."""
    for convention in read_options.dialect:
        if convention in DECIMAL_MARKS:
            return convention
    if read_options.is_private and id_index is not None:
        return infer_decimal_mark_by_person(table, id_index)
    return table.infer_decimal_mark()


def _make_column_builders(
    table: RawTable, read_options: ReadOptions, roles: _ColumnRoles
) -> dict[int, ColumnBuilder]:
    """Return a builder, by column index, for each column other than the ID and ignored ones."""
    decimal_mark = _select_decimal_mark(table, read_options, roles.id_index)
    feature_missing_values = MissingValues(read_options.missing)
    target_missing_values = MissingValues((*read_options.missing, TARGET_MISSING_MARKER))
    builders = {}
    for index, name in enumerate(table.column_names):
        if index == roles.id_index or index in roles.ignored_indices:
            continue
        is_target = index == roles.target_index
        inferrer = TypeInferrer(
            table.source,
            name,
            target_missing_values if is_target else feature_missing_values,
            table.add_note,
            decimal_mark,
            roles.declared_types.get(index),
            read_options.dialect,
            is_target,
        )
        builders[index] = ColumnBuilder(inferrer)
    return builders


def _read_all_batches(
    table: RawTable, builders: Mapping[int, ColumnBuilder], id_index: int | None
) -> tuple[np.ndarray | None, np.ndarray]:
    """Add all rows to `builders`. Return their IDs (None without `id_index`) and line numbers."""
    id_batches = []
    line_number_batches = []
    row_count = 0
    for batch_index, batch in enumerate(table.iter_batches()):
        row_count += batch.row_count
        check_table_size(table.source, row_count, len(table.column_names))
        if id_index is not None:
            id_batches.append(read_ids(batch.columns[id_index]))
        for column_index, builder in builders.items():
            builder.add_batch(batch.columns[column_index], batch_index)
        line_number_batches.append(batch.line_numbers)
    add_skipped_text_batches(builders, table.reread_batches())
    ids = np.concatenate(id_batches) if id_batches else None
    return ids, np.concatenate(line_number_batches)
