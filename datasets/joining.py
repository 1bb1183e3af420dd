"""Plaintext joins, by ID, of datasets that have different columns for the same rows.

A join centralises all columns, so it is used only for baselines and simulated federations. Real
peers match their IDs by private set intersection.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.errors import InputError
from ..core.serialisation import STRING_DTYPE
from .dataset import Dataset
from .table import Column, Table
from .text import normalise_name

# The maximum number of line numbers in the message about a duplicate ID.
MAX_REPORTED_LINE_COUNT = 10


def map_ids_to_rows(dataset: Dataset) -> dict[str, int]:
    """Map each non-empty ID of `dataset` to its row index.

    Raises InputError if the dataset has no ID column, or if an ID is duplicated.
    """
    if dataset.ids is None:
        raise InputError(f"{dataset.source} needs an ID for each row. Name that column with `id`.")
    ids = dataset.ids.tolist()
    row_index_by_id = dict(zip(ids, range(len(ids)), strict=True))
    row_index_by_id.pop("", None)
    if len(row_index_by_id) < len(ids) - ids.count(""):
        raise InputError(_describe_duplicate_ids(dataset, ids))
    return row_index_by_id


def _describe_duplicate_ids(dataset: Dataset, ids: list[str]) -> str:
    """Return an error message with the first duplicate in `ids` and its lines in `dataset`."""
    duplicate_ids = [row_id for row_id, count in Counter(ids).items() if row_id and count > 1]
    first_id, *other_ids = duplicate_ids
    line_numbers = dataset.line_numbers
    if line_numbers is None:
        line_numbers = np.arange(1, dataset.row_count + 1)
    duplicate_lines = line_numbers[dataset.ids == first_id][:MAX_REPORTED_LINE_COUNT]
    message = f"{dataset.source}: the ID {first_id!r} is on lines "
    message += ", ".join(map(str, duplicate_lines))
    if other_ids:
        message += f", and {len(other_ids):,} more IDs repeat"
    return f"{message}. Keep one row for each ID."


def deduplicate_column_names(name_groups: Sequence[Collection[str]]) -> list[dict[str, str]]:
    """For each of `name_groups`, map its column names to names that are unique across all groups.

    A second `age` becomes `age (2)`. A generated name never equals any original name.
    """
    original_keys = {normalise_name(name) for names in name_groups for name in names}
    used_keys: set[str] = set()

    def allocate_name(name: str) -> str:
        unique_name = name
        key = normalise_name(name)
        suffix = 1
        while key in used_keys or (suffix > 1 and key in original_keys):
            suffix += 1
            unique_name = f"{name} ({suffix})"
            key = normalise_name(unique_name)
        used_keys.add(key)
        return unique_name

    return [{name: allocate_name(name) for name in names} for names in name_groups]


@dataclass(frozen=True)
class RowAlignment:
    """The full outer join of the IDs of several datasets.

    Attributes:
        ids: The first dataset's IDs in their order, then all the other IDs: (id_count,).
        row_indices: Each ID's row in each dataset, or -1 if absent: (dataset_count, id_count).
    """

    ids: np.ndarray
    row_indices: np.ndarray

    @staticmethod
    def from_datasets(datasets: Sequence[Dataset]) -> RowAlignment:
        """Align `datasets`. Raises InputError if one has no IDs or has duplicate IDs."""
        row_maps = [map_ids_to_rows(dataset) for dataset in datasets]
        assert datasets[0].ids is not None
        additional_ids = dict.fromkeys(
            row_id for row_map in row_maps[1:] for row_id in row_map if row_id not in row_maps[0]
        )
        ids = [*datasets[0].ids.tolist(), *additional_ids]
        row_indices = [[row_map.get(row_id, -1) for row_id in ids] for row_map in row_maps]
        return RowAlignment(np.array(ids, STRING_DTYPE), np.array(row_indices, np.int64))

    @property
    def matched_mask(self) -> np.ndarray:
        """A mask of the IDs that every dataset has, (id_count,)."""
        return self.row_indices.min(axis=0) >= 0


def join_on_id(datasets: Sequence[Dataset]) -> Dataset:
    """Return the inner join of `datasets` on their IDs.

    The target comes from the first dataset that has labels in the matched rows. A dataset with
    neither IDs nor columns is ignored. Duplicate column names get a suffix.
    """
    datasets = [
        dataset for dataset in datasets if dataset.ids is not None or dataset.features.columns
    ]
    if len(datasets) == 1:
        return datasets[0]
    alignment = RowAlignment.from_datasets(datasets)
    matched_row_indices = alignment.row_indices[:, alignment.matched_mask]
    matched_datasets = [
        dataset.take_rows(row_indices)
        for dataset, row_indices in zip(datasets, matched_row_indices, strict=True)
    ]
    name_maps = deduplicate_column_names(
        [[column.name for column in dataset.features.columns] for dataset in datasets]
    )
    columns: list[Column] = []
    for dataset, name_map in zip(matched_datasets, name_maps, strict=True):
        columns += rename_columns(dataset.features, name_map).columns
    label_owner = max(
        matched_datasets,
        key=lambda dataset: (dataset.labelled_mask.any(), dataset.target is not None),
    )
    features = Table(tuple(columns), label_owner.row_count)
    return Dataset("all data", features, label_owner.target, label_owner.ids)


def rename_columns(table: Table, name_map: dict[str, str]) -> Table:
    """Return only the columns of `table` that are keys of `name_map`, renamed to its values."""
    columns = (replace(table[old_name], name=new_name) for old_name, new_name in name_map.items())
    return Table(tuple(columns), table.row_count)
