"""Selection of the columns of a training file that become features."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from ..dataset import ReadOptions
from ..table import Column
from .format_inference import AmbiguousFormatError, exceeds_margin
from .id_detection import compute_id_vote_margin, count_repeated_ids
from .person_level_inference import PersonGroups, count_people, decide_by_person
from .raw_table import RawTable
from .type_inference import detect_boolean_spellings

# An unnamed column in which at most this many people have a value is dropped.
_MAX_STRAY_VALUE_COUNT = 2


def select_feature_columns(
    table: RawTable,
    columns: Mapping[int, Column],
    declared_indices: Collection[int | None],
    read_options: ReadOptions,
    groups: PersonGroups | None,
) -> tuple[Column, ...]:
    """Return `columns` without row numbers, keys and nearly empty unnamed columns.

    Args:
        table: The file. Notes on dropped and suspect columns are added to it.
        columns: The parsed columns by index, without the target, the ID and ignored columns.
        declared_indices: The columns that have a declared type, which are never dropped.
        read_options: The options with which the file is read.
        groups: The grouping of rows by person (ID), or None if each row is a separate person.

    Raises:
        AmbiguousFormatError: If one row or person would decide how a column is treated.
    """
    features = []
    for index, column in columns.items():
        name = column.name
        person_count = count_people(column.present_mask, groups)
        ambiguity_error = _make_ambiguity_error(table.source, column, groups)
        is_named = bool(table.header[index].strip()) or not any(table.header)
        can_drop = index not in declared_indices and column.column_type != "text"

        value_margin = person_count - _MAX_STRAY_VALUE_COUNT
        if can_drop and not is_named and not exceeds_margin(value_margin, ambiguity_error):
            if person_count:
                table.add_note(f"column {name!r} is left out: it is unnamed and nearly empty.")
            continue

        is_key = False
        if can_drop and len(columns) > 1:
            compute_margin = partial(compute_id_vote_margin, is_first=index == 0, is_named=is_named)
            is_key = decide_by_person(compute_margin, column, groups, ambiguity_error)
        if not read_options.id:
            _report_repeated_ids(table, column, is_key)
        if is_key:
            table.add_note(f"column {name!r} is left out: it is a row number or a key.")
            continue

        if read_options.is_private:
            # Column types and units are sent to other peers. An empty column is declared as plain
            # numbers, so any other declaration would reveal the only person who has a value.
            has_inferred_non_numeric_type = can_drop and column.column_type != "number"
            if person_count == 1 and (column.parser.unit or has_inferred_non_numeric_type):
                raise ambiguity_error
            if column.column_type == "empty":
                table.add_note(
                    f"column {name!r} is empty. If it is so at every peer, add `ignore={name}`."
                )
                column = replace(column, column_type="number")
        if can_drop and column.column_type == "number" and not read_options.dialect:
            _report_inconsistent_decimal_commas(table, index, name)
        features.append(detect_boolean_spellings(column))
    return tuple(features)


def _make_ambiguity_error(
    source: str, column: Column, groups: PersonGroups | None
) -> AmbiguousFormatError:
    privacy_unit = "row" if groups is None else "person"
    name = column.name
    return AmbiguousFormatError(
        f"{source}: one {privacy_unit} would decide how column {name!r} is read",
        f"Add `ignore={name}`, or declare its type, as with `type={name}={column.column_type}`",
    )


def _report_repeated_ids(table: RawTable, column: Column, is_key: bool) -> None:
    if repeated_count := count_repeated_ids(column, is_key):
        table.add_note(
            f"column {column.name!r} looks like an ID, and {repeated_count:,} of its values "
            f"repeat. Add `id={column.name}`, so that each person's rows are protected and tested "
            "together."
        )


def _report_inconsistent_decimal_commas(table: RawTable, index: int, name: str) -> None:
    if table.has_inconsistent_decimal_commas(index):
        table.add_note(
            f"column {name!r} was read with decimal commas, unlike the others. If its cells "
            f"list options, add `type={name}=category`."
        )
