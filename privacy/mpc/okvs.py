"""An oblivious key-value store (OKVS), after Garimella, Pinkas, Rosulek, Trieu and Yanai (2021).

An OKVS is a table of slots. The value of a key is the XOR of three sparse and four dense slots,
which are selected by a salted hash of the key. If the values and the initial table are random, the
encoded table reveals nothing about the keys except their approximate number.

Keys are 128-bit hashes, stored as uint64 of shape `(key_count, 2)`.
"""

from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from .key_agreement import derive_key
from .prg import WORD_BITS

# Each key uses one slot in each of this many equal segments of the sparse and the dense region.
SPARSE_SLOTS_PER_KEY = 3
DENSE_SLOTS_PER_KEY = 4
# One pseudorandom byte selects a slot in a dense segment.
DENSE_SEGMENT_SIZE = 256
DENSE_SLOT_COUNT = DENSE_SEGMENT_SIZE * DENSE_SLOTS_PER_KEY
# The ratio of sparse slots to keys. Peeling needs at least 1.23.
EXPANSION_FACTOR = 1.3

# The indices of the keys that are peeled in one pass, and the pivot slot of each.
type PeelingLayer = tuple[np.ndarray, np.ndarray]


def evaluate_prf(keys: np.ndarray, secret: bytes, purpose: str) -> np.ndarray:
    """Return a pseudorandom function (PRF) of each of `keys`, as uint64 `(key_count, 2)`.

    The PRF is AES on a single block, with a key that is derived from `secret` and `purpose`.
    """
    cipher = Cipher(algorithms.AES(derive_key(secret, purpose)), modes.ECB()).encryptor()
    return np.frombuffer(cipher.update(keys.tobytes()), "<u8").reshape(-1, 2)


def compute_slot_count(key_count: int) -> int:
    """Return the table size for `key_count` keys. It is a multiple of 64, for OT extension."""
    granularity = SPARSE_SLOTS_PER_KEY * WORD_BITS
    # Round up to the next multiple of `granularity`, and add one more as a margin.
    sparse_slot_count = granularity * (int(EXPANSION_FACTOR * key_count) // granularity + 2)
    return sparse_slot_count + DENSE_SLOT_COUNT


def compute_slot_indices(keys: np.ndarray, salt: bytes, table_size: int) -> np.ndarray:
    """Hash `keys` with `salt` to their slots in a table of `table_size` slots.

    The result is int32 of shape `(key_count, 7)`: three sparse slots, and then four dense slots.
    """
    segment_size = (table_size - DENSE_SLOT_COUNT) // SPARSE_SLOTS_PER_KEY
    sparse_starts = segment_size * np.arange(SPARSE_SLOTS_PER_KEY)
    dense_starts = np.arange(SPARSE_SLOTS_PER_KEY * segment_size, table_size, DENSE_SEGMENT_SIZE)
    hashes = evaluate_prf(keys, salt, "slots")
    sparse_slots = hashes.view("<u4")[:, :SPARSE_SLOTS_PER_KEY] % segment_size + sparse_starts
    dense_slots = hashes.view(np.uint8)[:, -DENSE_SLOTS_PER_KEY:] + dense_starts
    return np.hstack([sparse_slots, dense_slots], dtype=np.int32)


def decode_okvs(table: np.ndarray, slot_indices: np.ndarray) -> np.ndarray:
    """Return the value of each key, of shape `(key_count, word_count)`.

    `table` is uint64 of shape `(slot_count, word_count)`, and `slot_indices` is the result of
    `compute_slot_indices` for the keys.
    """
    values = table.take(slot_indices[:, 0], axis=0)
    for column in slot_indices.T[1:]:
        values ^= table.take(column, axis=0)
    return values


@dataclass(frozen=True)
class OkvsLayout:
    """The slots of a set of distinct keys, and the order in which to solve for them.

    Peeling repeatedly removes each key that is the only user of a sparse slot, its pivot slot.
    In about one table in a hundred, some keys remain: the core (the 2-core of the hypergraph).
    Retrying with a new salt would leak information about the keys. The core is therefore solved by
    Gaussian elimination, which the dense slots make possible.

    Attributes:
        salt: The public salt of the slot hash.
        slot_indices: The slots of each key, of shape `(key_count, 7)`.
        peeling_layers: Groups of keys, each key with a pivot slot that no key of the same layer, a
            later layer or the core uses.
        core_key_indices: The indices of the keys that are in no layer.
    """

    salt: bytes
    slot_indices: np.ndarray
    peeling_layers: list[PeelingLayer]
    core_key_indices: np.ndarray

    @staticmethod
    def from_keys(keys: np.ndarray, entropy: bytes) -> OkvsLayout:
        """Return the layout of the distinct `keys`, with a salt that is derived from `entropy`."""
        slot_count = compute_slot_count(len(keys))
        salt = derive_key(entropy, "table salt")
        slot_indices = compute_slot_indices(keys, salt, slot_count)
        layers = _find_peeling_layers(slot_indices[:, :SPARSE_SLOTS_PER_KEY], slot_count)
        core_mask = np.ones(len(keys), bool)
        for key_indices, _ in layers:
            core_mask[key_indices] = False
        return OkvsLayout(salt, slot_indices, layers, np.flatnonzero(core_mask))

    def encode_values(self, values: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Modify `table` in place so that each key decodes to its row of `values`, and return it.

        `values` is uint64 of shape `(key_count, word_count)`, and `table` is uint64 of shape
        `(slot_count, word_count)`. If both are uniformly random, so is the result.
        """
        self._solve_core(values, table)
        for key_indices, pivot_slots in reversed(self.peeling_layers):
            current_values = decode_okvs(table, self.slot_indices[key_indices])
            table[pivot_slots] ^= current_values ^ values[key_indices]
        return table

    def _solve_core(self, values: np.ndarray, table: np.ndarray) -> None:
        """Modify `table` in place so that the keys that peeling left decode to their `values`.

        This is Gaussian elimination over GF(2). It fails, with linearly dependent equations, for
        about one table in 2^40.
        """
        # Each equation is its pivot slot, all its slots, and the required XOR of those slots.
        equations: list[tuple[int, set[int], np.ndarray]] = []
        for key_index in self.core_key_indices:
            slots = set(self.slot_indices[key_index].tolist())
            value = values[key_index]
            for pivot_slot, earlier_slots, earlier_value in equations:
                if pivot_slot in slots:
                    slots = slots ^ earlier_slots
                    value = value ^ earlier_value
            equations.append((min(slots), slots, value))
        for pivot_slot, slots, value in reversed(equations):
            table[pivot_slot] ^= np.bitwise_xor.reduce(table[list(slots)]) ^ value


def _find_peeling_layers(sparse_slots: np.ndarray, slot_count: int) -> list[PeelingLayer]:
    """Repeatedly remove the keys that are the only user of some slot. Return one layer per pass.

    `sparse_slots` has the shape `(key_count, 3)`, with entries below `slot_count`.
    """
    degrees = np.bincount(sparse_slots.ravel(), minlength=slot_count)
    # For a slot of degree 1, the sum of its keys' indices is the index of its only key.
    key_index_sums = np.zeros(slot_count, np.int64)
    all_key_indices = np.arange(len(sparse_slots))
    np.add.at(key_index_sums, sparse_slots.ravel(), all_key_indices.repeat(SPARSE_SLOTS_PER_KEY))
    layers = []
    singleton_slots = np.flatnonzero(degrees == 1)
    while len(singleton_slots):
        key_indices, first_indices = np.unique(key_index_sums[singleton_slots], return_index=True)
        layers.append((key_indices, singleton_slots[first_indices]))
        released_slots = sparse_slots[key_indices].ravel()
        np.subtract.at(degrees, released_slots, 1)
        np.subtract.at(key_index_sums, released_slots, key_indices.repeat(SPARSE_SLOTS_PER_KEY))
        singleton_slots = released_slots[degrees[released_slots] == 1]
    return layers
