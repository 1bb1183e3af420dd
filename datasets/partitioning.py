"""Random partitioning of one dataset for experiments: label sampling, and row and column splits.

A privacy unit is all the rows with one ID, or one row with no ID.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from ..core.serialisation import STRING_DTYPE
from .dataset import Dataset
from .labels import encode_labels
from .text import normalise_name

# For label skew, a target with more distinct values than this is grouped into quantile bins.
MAX_SKEW_CLASS_COUNT = 100
SKEW_BIN_COUNT = 10


def assign_privacy_unit_ids(dataset: Dataset) -> np.ndarray:
    """Return the privacy unit of each row of `dataset`, (row_count,), numbered by appearance."""
    return np.arange(dataset.row_count) if dataset.ids is None else factorise_ids(dataset.ids)


def factorise_ids(ids: np.ndarray) -> np.ndarray:
    """Number the distinct `ids`, (row_count,), by first appearance. Each empty ID is distinct."""
    unit_id_by_key: dict[str | int, int] = {}
    unit_ids = [
        unit_id_by_key.setdefault(row_id or row_index, len(unit_id_by_key))
        for row_index, row_id in enumerate(ids.tolist())
    ]
    return np.array(unit_ids, int)


def get_first_label_per_unit(y: np.ndarray, privacy_unit_ids: np.ndarray) -> np.ndarray:
    """Return the first label of each privacy unit, (unit_count,), or NaN if it has none.

    `y` and `privacy_unit_ids` have shape (row_count,). `y` is NaN for unlabelled rows.
    """
    labelled_mask = ~np.isnan(y)
    labelled_units, first_indices = np.unique(privacy_unit_ids[labelled_mask], return_index=True)
    first_labels = np.full(privacy_unit_ids.max(initial=-1) + 1, np.nan)
    first_labels[labelled_units] = y[labelled_mask][first_indices]
    return first_labels


def sample_labelled_rows(
    y: np.ndarray,
    fraction: float,
    stratify: bool,
    rng: np.random.Generator,
    min_unselected_per_class: int = 0,
) -> np.ndarray:
    """Return a mask, (row_count,), of a random sample of the labelled rows.

    Args:
        y: The labels, (row_count,), with NaN for unlabelled rows.
        fraction: The fraction of the labelled rows to select.
        stratify: Whether `y` holds class indices whose proportions the sample should keep.
        rng: The source of randomness.
        min_unselected_per_class: How many rows of each class must remain unselected. If 0, every
            class has at least one selected row, provided that the sample is large enough.
    """
    row_indices = rng.permutation(np.flatnonzero(~np.isnan(y)))
    strata = y[row_indices].astype(int) if stratify else np.zeros(len(row_indices), int)
    stratum_order = np.argsort(strata, kind="stable")
    row_indices = row_indices[stratum_order]
    strata = strata[stratum_order]
    stratum_sizes = np.bincount(strata)
    stratum_starts = np.cumsum(stratum_sizes) - stratum_sizes
    ranks_in_stratum = np.arange(len(row_indices)) - stratum_starts[strata]

    # Each stratum's keys are evenly spaced in [0, 1), so the smallest keys are a stratified sample.
    stratum_offsets = rng.random(len(stratum_sizes))
    sort_keys = (ranks_in_stratum + stratum_offsets[strata]) / stratum_sizes[strata]
    if min_unselected_per_class == 0:
        sort_keys[ranks_in_stratum == 0] = 0

    is_eligible = ranks_in_stratum < stratum_sizes[strata] - min_unselected_per_class
    candidates = row_indices[is_eligible][np.argsort(sort_keys[is_eligible], kind="stable")]
    sample_size = round(fraction * len(row_indices))
    selected_mask = np.zeros(len(y), bool)
    selected_mask[candidates[:sample_size]] = True
    return selected_mask


def subsample_labels(
    dataset: Dataset, labelled_fraction: float, classes: Sequence[str], rng: np.random.Generator
) -> Dataset:
    """Return `dataset` with only `labelled_fraction` of its labels, drawn from `rng`.

    The sample is stratified by `classes`, which is empty for a regression.
    """
    y = encode_labels(dataset, classes)
    keep_mask = sample_labelled_rows(y, labelled_fraction, stratify=bool(classes), rng=rng)
    return dataset.mask_labels(~keep_mask)


def check_peer_count(row_count: int, peer_count: int) -> None:
    """Raise InputError if `row_count` is too small to give each of `peer_count` peers a row."""
    if row_count < peer_count:
        raise InputError(
            f"{row_count} rows cannot be split among {peer_count} peers. Lower `peers`."
        )


def assign_rows_to_peers(
    y: np.ndarray, peer_count: int, rng: np.random.Generator, skew: float | None = None
) -> np.ndarray:
    """Return a peer index for each row, (row_count,). Every peer gets at least one row.

    Args:
        y: The labels before any subsampling, (row_count,), with NaN for unlabelled rows.
        peer_count: The number of peers.
        rng: The source of randomness.
        skew: The concentration of the Dirichlet distribution from which each class's proportions
            over peers are drawn. Smaller is more uneven. If None, rows are split evenly.
    """
    check_peer_count(len(y), peer_count)
    peer_indices = rng.permutation(len(y)) % peer_count
    if skew is None:
        return peer_indices
    labelled_mask = ~np.isnan(y)
    if len(np.unique(y[labelled_mask])) > MAX_SKEW_CLASS_COUNT:
        bin_edges = np.quantile(y[labelled_mask], np.arange(1, SKEW_BIN_COUNT) / SKEW_BIN_COUNT)
        y = np.where(labelled_mask, np.digitize(y, bin_edges), np.nan)
    for label in np.unique(y[labelled_mask]):
        class_mask = y == label
        peer_probabilities = rng.dirichlet([skew] * peer_count)
        peer_indices[class_mask] = rng.choice(peer_count, class_mask.sum(), p=peer_probabilities)
    guaranteed_row_indices = rng.choice(len(y), peer_count, replace=False)
    peer_indices[guaranteed_row_indices] = np.arange(peer_count)
    return peer_indices


def split_rows_by_peer(
    dataset: Dataset, peer_indices: np.ndarray, peer_count: int
) -> list[Dataset]:
    """Split `dataset` into `peer_count` datasets by `peer_indices`, (row_count,).

    Row order is preserved. Rows whose peer index is -1 are dropped.
    """
    sorted_row_indices = np.argsort(peer_indices, kind="stable")
    peer_starts = np.searchsorted(peer_indices[sorted_row_indices], range(peer_count))
    _dropped, *row_indices_by_peer = np.split(sorted_row_indices, peer_starts)
    return [dataset.take_rows(row_indices) for row_indices in row_indices_by_peer]


def partition_columns(dataset: Dataset, peer_count: int, rng: np.random.Generator) -> list[Dataset]:
    """Split the columns of `dataset` evenly among `peer_count` peers, at random from `rng`.

    Only peer 0 gets the target. All peers get the IDs, which default to the row numbers from 1.
    """
    names = sorted((column.name for column in dataset.features.columns), key=normalise_name)
    if len(names) < peer_count:
        raise InputError(
            f"{len(names)} columns cannot be split among {peer_count} peers. Lower `peers`."
        )
    peer_by_column = rng.permutation(len(names)) % peer_count
    if dataset.ids is None:
        dataset = replace(dataset, ids=np.arange(1, dataset.row_count + 1).astype(STRING_DTYPE))
    partitions = []
    for peer_index in range(peer_count):
        column_indices = np.flatnonzero(peer_by_column == peer_index)
        features = dataset.features.select_columns(names[index] for index in column_indices)
        target = dataset.target if peer_index == 0 else None
        partitions.append(replace(dataset, features=features, target=target))
    return partitions
