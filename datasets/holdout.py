"""Hash-based assignment of rows to the test set and to simulated peers.

A privacy unit is all the rows with one ID, or one row with no ID. Each unit's assignment is
independent of all others. With a shuffle, adding one unit would change which others are in the
training set, and the released sums would change by far more than their sensitivity.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from .dataset import Dataset
from .partitioning import assign_privacy_unit_ids, get_first_label_per_unit
from .table import Column
from .text import normalise_level, parse_plain_number

# Values per batch when hashing rows.
HASH_BATCH_CELL_COUNT = 2**20
# Digest bytes per uniform draw. A float64 represents 48 bits exactly.
UNIFORM_BYTE_COUNT = 6


def select_by_hash(dataset: Dataset, test_fraction: float, seed: int) -> np.ndarray:
    """Return a mask of the test rows of `dataset`, (row_count,).

    Each privacy unit that has a label is selected with probability `test_fraction`, by a hash
    that is salted with `seed`. The mask includes the unlabelled rows of the selected units.
    """
    labelled_mask = dataset.labelled_mask
    draws = _draw_uniforms(dataset.take_rows(labelled_mask), f"{seed} ")
    test_mask = np.zeros(dataset.row_count, bool)
    test_mask[labelled_mask] = draws < test_fraction
    if dataset.ids is not None:
        test_ids = set(dataset.ids[test_mask].tolist()) - {""}
        test_mask |= np.array([row_id in test_ids for row_id in dataset.ids.tolist()], bool)
    return test_mask


def assign_peers(dataset: Dataset, peer_count: int, seed: int) -> np.ndarray:
    """Return a peer index for each row of `dataset`, (row_count,), by a hash salted with `seed`.

    Each privacy unit is assigned uniformly to one of `peer_count` peers. A peer may get no rows.
    """
    return (_draw_uniforms(dataset, f"peer {seed} ") * peer_count).astype(int)


def assign_peers_by_class(
    dataset: Dataset, y: np.ndarray, peer_probabilities: np.ndarray, seed: int
) -> np.ndarray:
    """Return a peer index for each row, (row_count,), with a distribution that depends on class.

    Args:
        dataset: The rows to assign.
        y: Each row's class index, (row_count,), or NaN if it is unlabelled.
        peer_probabilities: Shape (class_count, peer_count). Row c is the distribution over peers
            of the privacy units whose first label is c. Unlabelled units are assigned uniformly.
        seed: The salt of the hash.
    """
    draws = _draw_uniforms(dataset, f"peer {seed} ")
    privacy_unit_ids = assign_privacy_unit_ids(dataset)
    first_labels = get_first_label_per_unit(y, privacy_unit_ids)[privacy_unit_ids]
    peer_indices = (draws * peer_probabilities.shape[1]).astype(int)
    for class_index, boundaries in enumerate(np.cumsum(peer_probabilities[:, :-1], axis=1)):
        class_mask = first_labels == class_index
        peer_indices[class_mask] = np.searchsorted(boundaries, draws[class_mask], side="right")
    return peer_indices


def _draw_uniforms(dataset: Dataset, salt: str) -> np.ndarray:
    """Return a salted hash in [0, 1) of each row's ID, (row_count,).

    A row with no ID is identified by its values and by how many identical rows precede it.
    """
    ids = [""] * dataset.row_count if dataset.ids is None else dataset.ids.tolist()
    row_keys = [row_id.encode() for row_id in ids]
    anonymous_indices = np.flatnonzero([not key for key in row_keys])
    digests = _hash_rows(dataset, anonymous_indices)
    occurrence_counts = Counter[bytes]()
    for row_index, digest in zip(anonymous_indices, digests, strict=True):
        occurrence_counts[digest] += 1
        row_keys[row_index] = digest + occurrence_counts[digest].to_bytes(8)
    salt_bytes = salt.encode()
    return np.array([_hash_to_uniform(salt_bytes + key) for key in row_keys])


def _hash_rows(dataset: Dataset, row_indices: np.ndarray) -> Iterator[bytes]:
    """Yield a SHA-256 digest of the features and the target of each row in `row_indices`.

    Text columns are excluded, because the file reader discards their values once their distinct
    count exceeds a limit. No differentially private run trains on text columns, so rows that
    differ only in those columns are interchangeable.
    """
    columns = [column for column in dataset.features.columns if column.column_type != "text"]
    if dataset.target is not None:
        columns.append(dataset.target)
    level_values = [_encode_levels(column) for column in columns]
    batch_size = HASH_BATCH_CELL_COUNT // max(len(columns), 1)
    for start in range(0, len(row_indices), batch_size):
        batch_indices = row_indices[start : start + batch_size]
        cells = np.empty((len(batch_indices), len(columns)))
        for column_index, column in enumerate(columns):
            values = column.values[batch_indices]
            if column.is_dictionary_encoded:
                values = level_values[column_index][values]
            cells[:, column_index] = values
        # Canonicalise the bit patterns: every NaN becomes infinity, and -0.0 becomes 0.0.
        cells = np.where(np.isnan(cells), np.inf, cells + 0.0)
        yield from (hashlib.sha256(row.tobytes()).digest() for row in cells)


def _encode_levels(column: Column) -> np.ndarray:
    """Return a number for each level of `column`, followed by NaN for the missing code, -1.

    The number depends only on the normalised level, because other rows can change a level's index
    and spelling. A numeric level gets the value that it would have in a numeric column.
    """
    values = []
    for key in map(normalise_level, column.levels):
        number = parse_plain_number(key)
        values.append(_hash_to_uniform(key.encode()) if number is None else number)
    return np.array([*values, np.nan])


def _hash_to_uniform(key: bytes) -> float:
    """Return a deterministic hash of `key` that is uniform in [0, 1)."""
    digest = hashlib.sha256(key).digest()
    return int.from_bytes(digest[:UNIFORM_BYTE_COUNT]) / 2 ** (8 * UNIFORM_BYTE_COUNT)
