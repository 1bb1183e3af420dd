"""Tests of ring multiplication, and of what each peer learns from a Beaver product."""

import numpy as np
import pytest
from column_splits import MessageRecorder, is_uniformly_distributed
from federations import make_empty_jobs
from hypothesis import given
from hypothesis import strategies as st

from peerfit.communication.messages import Envelope
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.mpc.beaver import (
    RING_BITS,
    BeaverMultiplier,
    ProductEncoding,
    multiply_in_ring,
)
from peerfit.privacy.mpc.pairwise_masks import exchange_mask_seeds

ROW_COUNT = 500
COLUMN_COUNT = 4
HUB_INDEX = 0
ENCODING = ProductEncoding(max_magnitude=1000)
X, Y = np.random.default_rng(0).uniform(-1, 1, (2, ROW_COUNT, COLUMN_COUNT))


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 2048, 4100]), st.booleans())
def test_multiply_in_ring_matches_integer_product(seed, row_count, has_extreme_limbs):
    rng = np.random.default_rng(seed)
    left, right = rng.integers(2**64, size=(2, row_count, 2), dtype=np.uint64)
    if has_extreme_limbs:  # Both limbs have their largest magnitude in all rows but the first.
        left[1:] = 2**43 - 2**21
        right[1:] = 2**43 - 2**21
    expected = (left.T @ right) << (64 - RING_BITS)
    assert np.array_equal(multiply_in_ring(left, right), expected)


def run_secure_product(pair, receiver, dedicated_dealer, **plan_options):
    """Compute X'Y, held by the peers `pair`, for `receiver` on a star of four peers.

    Returns each peer's output, each peer's `PairwiseMasks`, and the recorded messages.
    """
    recorder = MessageRecorder()

    async def run_peer(peer):
        masks = await exchange_mask_seeds(peer.links, peer.mail, peer.entropy)
        multiplier = BeaverMultiplier(peer.links, peer.mail, masks, receiver, dedicated_dealer)
        factor = ENCODING.encode_factor(X if peer.links.peer_index == pair[0] else Y)
        shares = await multiplier.compute_product_shares(
            "rows", {pair: factor}, {pair: (ROW_COUNT, COLUMN_COUNT, COLUMN_COUNT)}
        )
        local_shares = {receiver: shares[pair]} if shares else {}
        shareholders = {*pair, multiplier.get_dealer(pair)}
        sum_specs = {receiver: (shareholders, (COLUMN_COUNT, COLUMN_COUNT))}
        return await multiplier.reconstruct_sums("sum", local_shares, sum_specs), masks

    jobs = make_empty_jobs(4, "star", **plan_options)
    results = run_protocol_locally(jobs, run_peer, on_message=recorder)
    outputs, masks_by_peer = zip(*results, strict=True)
    return outputs, masks_by_peer, recorder


@pytest.mark.parametrize(
    ("pair", "receiver", "dedicated_dealer"), [((1, 2), 1, 0), ((1, 2), 2, None), ((0, 3), 3, None)]
)
def test_only_the_receiver_obtains_the_product(pair, receiver, dedicated_dealer):
    outputs, _, _ = run_secure_product(pair, receiver, dedicated_dealer)
    assert [peer for peer, output in enumerate(outputs) if output is not None] == [receiver]
    assert ENCODING.decode_product(outputs[receiver]) == pytest.approx(X.T @ Y, abs=5e-3)


def record_dealer_view(**plan_options):
    """Return the payload with X + A that a dealer at the hub relays, and that dealer's mask A."""
    pair = (1, 2)
    _, masks_by_peer, recorder = run_secure_product(
        pair, receiver=1, dedicated_dealer=HUB_INDEX, **plan_options
    )
    (payload,) = [
        payload
        for step, route, payload in recorder.get_received_ciphertexts(HUB_INDEX)
        if step == "rows" and route == pair
    ]
    return payload, masks_by_peer[HUB_INDEX].derive_mask(1, f"factor 1 {pair}", X.shape)


def test_relaying_dealer_can_unmask_a_factor_with_encryption_off():
    payload, mask = record_dealer_view(encryption="off")
    masked_factor = Envelope.from_bytes(payload).message["padded"]
    assert is_uniformly_distributed(masked_factor.tobytes())
    unmasked_factor = (masked_factor - mask).view(np.int64) / ENCODING.scale_factor
    assert unmasked_factor == pytest.approx(X, abs=1e-4)


def test_relaying_dealer_cannot_read_a_factor_with_encryption_on():
    payload, mask = record_dealer_view()
    assert is_uniformly_distributed(payload)
    # Even a dealer that guesses X finds no word of the masked factor in the ciphertext.
    masked_factor = ENCODING.encode_factor(X) + mask
    assert not any(word.tobytes() in payload for word in masked_factor.ravel())
