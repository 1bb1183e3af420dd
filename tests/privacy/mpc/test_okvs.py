"""Tests of encoding and decoding in the oblivious key-value store."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from peerfit.privacy.mpc.okvs import (
    OkvsLayout,
    compute_slot_count,
    compute_slot_indices,
    decode_okvs,
)
from peerfit.privacy.mpc.prg import generate_random_words
from peerfit.privacy.mpc.psi import hash_ids


@given(st.integers(0, 3000))
def test_each_key_decodes_to_its_value(key_count):
    keys = hash_ids([f"patient-{number:06}" for number in range(key_count)])
    values = generate_random_words(bytes(32), (key_count, 2))
    layout = OkvsLayout.from_keys(keys, b"entropy")
    table = layout.encode_values(values, np.zeros((compute_slot_count(key_count), 2), np.uint64))
    actual = decode_okvs(table, compute_slot_indices(keys, layout.salt, len(table)))
    assert np.array_equal(actual, values)


def test_salt_is_independent_of_the_keys_even_if_peeling_leaves_a_core():
    key_count = 146
    table_count = 1000
    key_sets = np.arange(table_count * key_count * 2, dtype=np.uint64).reshape(-1, key_count, 2)
    values = generate_random_words(bytes(32), (key_count, 2))
    expected_salt = OkvsLayout.from_keys(np.empty((0, 2), np.uint64), b"entropy").salt

    core_count = 0
    for keys in key_sets:
        layout = OkvsLayout.from_keys(keys, b"entropy")
        assert layout.salt == expected_salt
        if len(layout.core_key_indices):
            initial_table = np.ones((compute_slot_count(key_count), 2), np.uint64)
            table = layout.encode_values(values, initial_table)
            assert np.array_equal(decode_okvs(table, layout.slot_indices), values)
            core_count += 1
    assert core_count > 0
