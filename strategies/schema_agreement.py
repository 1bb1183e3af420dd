"""Schema negotiation for a row split. Peers disclose only their column names, types and units."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..communication.collectives import gather_and_decide
from ..core.errors import InputError, Outcome, RunFailed
from ..datasets.casting import MAX_CATEGORY_CODES, blank_text_columns, cast_column, find_common_type
from ..datasets.dataset import Dataset
from ..datasets.labels import encode_labels
from ..datasets.schema import Schema
from ..datasets.table import ColumnType, Table
from ..datasets.text import normalise_name
from .peer import Peer

# The type of each column, by column name.
type ColumnTypes = dict[str, ColumnType]
# The type and unit ("" for none) of each column, by column name. Also used as a message spec.
ColumnDeclarations = dict[str, tuple[ColumnType, str]]

# How error messages describe the values of each column type.
COLUMN_TYPE_DESCRIPTIONS = {
    "number": "numbers",
    "date": "dates",
    "category": "text",
    "text": "text",
}
# The column types that are excluded from training, with the reason that is shown to the user.
EXCLUSION_REASONS = {"text": "its text never repeats", "empty": "it is empty"}
# The number of peer names that an error message lists at most.
MAX_LISTED_PEERS = 5


async def negotiate_schema(peer: Peer) -> tuple[Schema, Table, np.ndarray, tuple[str, ...]]:
    """Agree with all other peers on one schema, and convert the data of `peer` to it.

    Returns:
        The schema, this peer's features cast to it, this peer's encoded labels of shape
        `(row_count,)`, and notes for the user on excluded or converted columns.

    Raises:
        RunFailed: If the peers' columns are incompatible, or no usable column remains.
    """
    plan = peer.plan
    y = encode_labels(peer.data, plan.classes)
    declarations = await _exchange_declarations(peer)

    # The target is declared only for its unit, with the type "empty".
    feature_types: ColumnTypes = {
        name: column_type
        for name, (column_type, unit) in declarations.items()
        if not (column_type == "empty" and unit)
    }
    usable_types, notes = select_usable_columns(feature_types)
    if not usable_types:
        raise RunFailed(" ".join(["No column is left to learn from.", *notes]), Outcome.MISMATCH)

    table = _cast_features(peer, usable_types)
    if plan.is_private:
        notes += _describe_conversions(peer.data.features, table, usable_types)
    schema = replace(plan.make_schema(usable_types), units=_collect_units(peer, declarations))
    return schema, table, y, notes


def build_column_declarations(data: Dataset, is_private: bool) -> ColumnDeclarations:
    """Return the column types and units of `data` that a peer discloses to the other peers.

    If `is_private`, an empty column is declared as numeric, so that its emptiness is not revealed.
    """
    declarations: ColumnDeclarations = {}
    for column in data.features.columns:
        if is_private and column.column_type == "empty":
            declarations[column.name] = ("number", column.parser.unit)
        else:
            declarations[column.name] = (column.column_type, column.parser.unit)
    if data.target and data.target.parser.unit:
        # The type "empty" keeps the target from being used as a feature.
        declarations[data.target.name] = ("empty", data.target.parser.unit)
    return declarations


def find_schema_conflict(declarations_by_peer: Mapping[str, ColumnDeclarations]) -> str | None:
    """Return a description of a conflict in `declarations_by_peer` (by peer name), or None."""
    try:
        _merge_declarations(declarations_by_peer)
    except InputError as error:
        return str(error)
    return None


def select_usable_columns(column_types: ColumnTypes) -> tuple[ColumnTypes, tuple[str, ...]]:
    """Return the `column_types` that are usable as features, and a note on each excluded column."""
    usable_types: ColumnTypes = {}
    notes = []
    for name, column_type in column_types.items():
        if column_type in EXCLUSION_REASONS:
            notes.append(f"Column {name!r} is left out: {EXCLUSION_REASONS[column_type]}.")
        else:
            usable_types[name] = column_type
    return usable_types, tuple(notes)


def merge_column_types(
    column_types_by_peer: Sequence[ColumnTypes], peer_names: Sequence[str]
) -> ColumnTypes:
    """Return the common type of each column in `column_types_by_peer`.

    Columns are matched and sorted by normalised name, so the order does not depend on any file's.
    Each is spelled as at the first peer that has it. `peer_names` labels the peers in errors.

    Raises:
        InputError: If a peer lacks a usable column, or a column has incompatible types.
    """
    types_by_column: dict[str, dict[str, ColumnType]] = {}  # By normalised name, then peer name.
    for peer_name, column_types in zip(peer_names, column_types_by_peer, strict=True):
        for name, column_type in column_types.items():
            types_by_column.setdefault(normalise_name(name), {})[peer_name] = column_type
    spellings = {
        normalise_name(name): name
        for column_types in reversed(column_types_by_peer)
        for name in column_types
    }
    return {
        name: _resolve_column_type(name, types_by_column[normalised_name], peer_names)
        for normalised_name, name in sorted(spellings.items())
    }


def _resolve_column_type(
    name: str, types_by_peer: Mapping[str, ColumnType], peer_names: Sequence[str]
) -> ColumnType:
    """Return the common type of the column `name`, given its type at each peer that has it."""
    common_type = find_common_type(list(types_by_peer.values()))
    peers_without_column = [peer_name for peer_name in peer_names if peer_name not in types_by_peer]
    if peers_without_column and common_type not in EXCLUSION_REASONS:
        verb = "lacks" if len(peers_without_column) == 1 else "lack"
        raise InputError(
            f"{', '.join(peers_without_column[:MAX_LISTED_PEERS])} {verb} the column {name!r}, "
            "which others have. Add it there, or leave it out everywhere with `ignore`."
        )
    if common_type is None:
        example_peers = {
            column_type: peer_name
            for peer_name, column_type in types_by_peer.items()
            if column_type in COLUMN_TYPE_DESCRIPTIONS
        }
        conflict = " and ".join(
            f"{COLUMN_TYPE_DESCRIPTIONS[column_type]} at {peer_name}"
            for column_type, peer_name in example_peers.items()
        )
        raise InputError(
            f"Column {name!r} holds {conflict}. Use one type at all peers, or list the column in "
            f"`ignore`. If it is only empty at some peers, add `type={name}=date`."
        )
    return common_type


async def _exchange_declarations(peer: Peer) -> ColumnDeclarations:
    """Send the column types and units of `peer` to the leader, and return those of all, merged.

    The leader is the root of the topology's spanning tree. Raises RunFailed at every peer if the
    declarations conflict.
    """
    peer_names = peer.links.topology.peer_names

    def merge_at_leader(declarations: list[ColumnDeclarations]) -> ColumnDeclarations | str:
        try:
            return _merge_declarations(dict(zip(peer_names, declarations, strict=True)))
        except InputError as error:
            return str(error)  # Broadcast, so that every peer reports the conflict.

    local_declarations = build_column_declarations(peer.data, peer.plan.is_private)
    result = await gather_and_decide(
        peer.links,
        "columns",
        local_declarations,
        ColumnDeclarations,
        merge_at_leader,
        ColumnDeclarations | str,
    )
    if isinstance(result, str):
        raise RunFailed(result, Outcome.MISMATCH)
    return result


def _merge_declarations(
    declarations_by_peer: Mapping[str, ColumnDeclarations],
) -> ColumnDeclarations:
    """Return the common type and unit of each column, or raise InputError if peers conflict."""
    column_types_by_peer: list[ColumnTypes] = [
        {name: column_type for name, (column_type, _) in declarations.items()}
        for declarations in declarations_by_peer.values()
    ]
    common_types = merge_column_types(column_types_by_peer, list(declarations_by_peer))

    # For each normalised column name, the first peer that declares each unit.
    units_by_column: dict[str, dict[str, str]] = {}
    for peer_name, declarations in declarations_by_peer.items():
        for name, (_, unit) in declarations.items():
            if unit:
                units_by_column.setdefault(normalise_name(name), {}).setdefault(unit, peer_name)

    merged: ColumnDeclarations = {}
    for name, column_type in common_types.items():
        units = units_by_column.get(normalise_name(name), {})
        if len(units) > 1:
            conflict = " and ".join(f"in {unit!r} at {peer}" for unit, peer in units.items())
            raise InputError(f"Column {name!r} is {conflict}. Convert it to one unit.")
        merged[name] = (column_type, next(iter(units), ""))
    return merged


def _collect_units(peer: Peer, declarations: ColumnDeclarations) -> dict[str, str]:
    """Return the units in `declarations` by column name, omitting columns that have none.

    The target's unit is keyed by `peer.plan.target`, however the peer's file spells that name.
    """
    target_name = peer.data.target.name if peer.data.target else peer.plan.target
    units = {}
    for name, (_, unit) in declarations.items():
        if unit:
            is_target = normalise_name(name) == normalise_name(target_name)
            units[peer.plan.target if is_target else name] = unit
    return units


def _cast_features(peer: Peer, column_types: ColumnTypes) -> Table:
    """Return the features of `peer`, cast to the agreed `column_types`.

    Whether a cast fails depends on the rows, so a failure raises InputError, whose message is never
    sent. The other peers would still observe that this peer aborts. A differentially private run
    therefore blanks free-text columns, and does not limit the number of categories.
    """
    if peer.plan.is_private:
        table = blank_text_columns(peer.data.features)
        max_code_count = None
    else:
        table = peer.data.features
        max_code_count = MAX_CATEGORY_CODES
    if any(
        name not in table or find_common_type([table[name].column_type, column_type]) != column_type
        for name, column_type in column_types.items()
    ):
        raise RunFailed(
            "The agreed schema does not match this peer's columns.", Outcome.BAD_MESSAGE
        )
    cast_columns = {
        normalise_name(name): cast_column(table[name], column_type, max_code_count)
        for name, column_type in column_types.items()
    }
    columns = tuple(
        cast_columns.get(normalise_name(column.name), column) for column in table.columns
    )
    return replace(table, columns=columns)


def _describe_conversions(
    original_table: Table, cast_table: Table, column_types: ColumnTypes
) -> tuple[str, ...]:
    """Return a note on each of `column_types` that lost information when cast to categories.

    `original_table` and `cast_table` are a peer's features before and after `_cast_features`, in a
    differentially private run.
    """
    notes = []
    for name in column_types:
        original = original_table[name]
        if original.column_type == "text":
            notes.append(
                f"Column {name!r} has almost no repeated values at this peer, so its cells were "
                f"treated as missing values. To use them, add `type={name}=category`."
            )
        elif (
            not original.is_dictionary_encoded and len(cast_table[name].levels) > MAX_CATEGORY_CODES
        ):
            notes.append(
                f"Column {name!r} holds numbers here and text at another peer, so it was used as "
                f"categories. If it holds measurements, add `type={name}=number`."
            )
    return tuple(notes)
