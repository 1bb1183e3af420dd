"""Tests of the base oblivious transfers (OTs) and of OT extension."""

import numpy as np
import pytest
from column_splits import is_uniformly_distributed
from cryptography.hazmat.primitives.asymmetric.ec import ECDH

from peerfit.privacy.mpc.oblivious_transfer import (
    BASE_TRANSFER_COUNT,
    BaseTransferReceiver,
    derive_private_key,
    derive_sender_seeds,
    encode_public_x,
    extend_as_receiver,
    extend_as_sender,
    unpack_bits,
)
from peerfit.privacy.mpc.prg import generate_random_words

SENDER_KEY = derive_private_key(b"sender", "key")
CHOICES = generate_random_words(bytes(32), (2,))


def run_base_transfers():
    """Return the sender's seeds for choice 0 and 1, and the receiver's seeds for `CHOICES`."""
    receiver = BaseTransferReceiver(CHOICES, b"receiver")
    sender_seeds = derive_sender_seeds(SENDER_KEY, receiver.masked_key_pairs)
    return sender_seeds, receiver.derive_seeds(encode_public_x(SENDER_KEY))


def test_receiver_obtains_only_the_chosen_seeds():
    sender_seeds, receiver_seeds = run_base_transfers()
    for index, choice in enumerate(unpack_bits(CHOICES)):
        assert receiver_seeds[index] == sender_seeds[choice][index]
        assert receiver_seeds[index] != sender_seeds[1 - choice][index]


def test_receiver_that_sends_two_unmasked_keys_obtains_neither_seed():
    valid_pairs = BaseTransferReceiver(np.zeros(2, np.uint64), b"").masked_key_pairs
    accepted_count = 0
    for attempt in range(30):
        receiver_keys = [derive_private_key(b"cheat", f"{attempt} {bit}") for bit in (0, 1)]
        unmasked_pair = tuple(map(encode_public_x, receiver_keys))
        try:
            sender_seeds = derive_sender_seeds(SENDER_KEY, [unmasked_pair, *valid_pairs[1:]])
        except ValueError:  # With probability 3/4, the pair does not decode to two curve points.
            continue
        first_transfer_seeds = {seeds[0] for seeds in sender_seeds}
        receiver_secrets = {key.exchange(ECDH(), SENDER_KEY.public_key()) for key in receiver_keys}
        assert first_transfer_seeds.isdisjoint(receiver_secrets)
        accepted_count += 1
    assert accepted_count > 0


def test_sender_rejects_pairs_that_are_not_curve_points():
    with pytest.raises(ValueError):
        derive_sender_seeds(SENDER_KEY, [(b"no point", b"")] * BASE_TRANSFER_COUNT)


def test_extension_gives_the_receiver_the_chosen_bits_under_a_mask():
    sender_seeds, receiver_seeds = run_base_transfers()
    table = np.arange(2 * 640, dtype=np.uint64).reshape(640, 2)
    sender_rows, correction = extend_as_sender(sender_seeds, table, batch_index=0)
    receiver_rows = extend_as_receiver(receiver_seeds, CHOICES, correction, batch_index=0)
    _, next_correction = extend_as_sender(sender_seeds, table, batch_index=1)

    assert np.array_equal(receiver_rows, sender_rows ^ (table & CHOICES))
    assert is_uniformly_distributed(correction.tobytes())
    assert not np.isin(correction, next_correction).any()
