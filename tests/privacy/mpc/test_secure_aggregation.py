"""Tests of secure aggregation, its fixed-point arithmetic and its key agreement."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from federations import make_empty_jobs
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from peerfit.communication.collectives import all_gather
from peerfit.communication.topology import EDGE_GENERATORS
from peerfit.core.errors import RunFailed
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.mpc import key_agreement
from peerfit.privacy.mpc.fixed_point import FixedPointEncoding, add_in_place
from peerfit.privacy.mpc.key_agreement import generate_ephemeral_credentials
from peerfit.privacy.mpc.prg import WORD_BYTES, make_keystream
from peerfit.privacy.mpc.secure_aggregation import MASK_BLOCK_SIZE

# 64-bit words, biased towards the values that cause or propagate a carry.
WORDS = st.sampled_from([0, 1, 2**64 - 1]) | st.integers(0, 2**64 - 1)
# The significance level of the chi-squared test for uniformity.
MIN_P_VALUE = 1e-6


def run_aggregation(jobs, values, bounds=None, repeat_count=1):
    """Sum `values`, which has one entry per peer, `repeat_count` times.

    Returns each peer's last total, and the masked arrays that each peer sent, by peer index.
    """
    masked_by_sender = defaultdict(list)

    async def run_peer(peer):
        for _ in range(repeat_count):
            totals = await peer.sums.total("sum", {"x": values[peer.links.peer_index]}, bounds)
        return totals["x"]

    def record_masked_array(sender, _receiver, envelope):
        if envelope.step == "sum" and envelope.message["x"].dtype == np.uint64:
            masked_by_sender[sender].append(envelope.message["x"])

    totals = run_protocol_locally(jobs, run_peer, on_message=record_masked_array)
    return totals, dict(masked_by_sender)


@given(
    st.sampled_from(list(EDGE_GENERATORS)),
    st.integers(2, 9),
    st.sampled_from(["on", "off"]),
    st.integers(0, 99),
)
def test_sums_match_fsum_over_18_orders_of_magnitude(shape, peer_count, encryption, seed):
    values = np.random.default_rng(seed).normal(size=(peer_count, 19)) * np.logspace(-6, 12, 19)
    jobs = make_empty_jobs(peer_count, shape, encryption=encryption, seed=seed)
    totals, _ = run_aggregation(jobs, values)
    expected = [math.fsum(column) for column in values.T]
    for total in totals:
        np.testing.assert_allclose(total, expected, rtol=1e-9)
        np.testing.assert_array_equal(total, totals[0])


@pytest.mark.parametrize("bound", [1e-6, 1, 1e12])
def test_bounded_sums_use_one_word_and_do_not_overflow_at_the_bound(bound):
    values = bound * np.random.default_rng(0).uniform(-1, 1, (8, 3, MASK_BLOCK_SIZE))
    values[:, 0, :2] = [bound, -bound]
    totals, masked_by_sender = run_aggregation(make_empty_jobs(8), values, bound)
    np.testing.assert_allclose(totals[0], values.sum(axis=0), rtol=0, atol=1e-14 * bound)
    assert {masked.shape for (masked,) in masked_by_sender.values()} == {(1, 3 * MASK_BLOCK_SIZE)}


@pytest.mark.parametrize(("value", "bound"), [(1e38, None), (-2, 1), (np.nan, None)])
def test_out_of_range_value_fails_the_run_as_diverged(value, bound):
    with pytest.raises(RunFailed) as failure:
        run_aggregation(make_empty_jobs(3), [value] * 3, bound)
    assert failure.value.outcome == "diverged"


@given(st.lists(st.tuples(*[WORDS] * 8), min_size=20))
def test_multiword_addition_matches_python_integers(rows):
    """Each row has the four words of the left operand, followed by the four of the right one."""

    def convert_to_integer(words):
        return sum(int(word) << (64 * index) for index, word in enumerate(words))

    totals, addends = np.split(np.array(rows, np.uint64).T, 2)
    add_in_place(totals, addends)
    expected = [
        (convert_to_integer(row[:4]) + convert_to_integer(row[4:])) % 2**256 for row in rows
    ]
    assert [convert_to_integer(words) for words in totals.T] == expected


def unmask_leaf_as_its_neighbour(peer_count, bound):
    """Return the masked zeros of a line's last peer, without the mask that its neighbour knows."""
    leaf = peer_count - 1
    neighbour = peer_count - 2
    # With fixed entropy, the second run below derives the same keys as the first.
    jobs = [
        replace(job, entropy=bytes([job.peer_index]) * 32)
        for job in make_empty_jobs(peer_count, "line")
    ]
    _, masked_by_sender = run_aggregation(jobs, np.zeros((peer_count, MASK_BLOCK_SIZE)), bound)
    masked = masked_by_sender[leaf][0].copy()

    async def get_pair_keys(peer):
        return peer.pair_keys

    neighbour_keys = run_protocol_locally(jobs, get_pair_keys)[neighbour]
    fraction_bits = FixedPointEncoding.from_sum_bound(peer_count, bound).fraction_bits
    keystream = make_keystream(neighbour_keys.derive_pair_key(leaf, f"mask 1 {[0, fraction_bits]}"))
    keystream.update(bytes(WORD_BYTES))  # Skip the mask of the canary, which comes first.
    mask = np.frombuffer(keystream.update(bytes(masked.nbytes)), "<u8").reshape(masked.shape)
    add_in_place(masked, mask)
    return masked


@pytest.mark.parametrize("bound", [None, 1])
def test_masked_input_of_a_leaf_is_uniform_to_its_only_neighbour(bound):
    remainder = unmask_leaf_as_its_neighbour(3, bound)
    byte_counts = np.bincount(remainder.view(np.uint8).ravel(), minlength=256)
    assert stats.chisquare(byte_counts).pvalue > MIN_P_VALUE
    # Control: without a third peer, the same procedure recovers the input.
    assert not unmask_leaf_as_its_neighbour(2, bound).any()


def test_masks_are_not_reused_across_sums_or_across_runs_with_one_seed():
    masked_arrays = []
    for _ in range(2):
        jobs = make_empty_jobs(3, "line")
        _, masked_by_sender = run_aggregation(jobs, np.ones((3, 50)), bounds=1, repeat_count=2)
        masked_arrays += masked_by_sender[0]
    assert len(np.unique(masked_arrays)) == 2 * 2 * 50


def test_mismatched_bounds_fail_the_canary_check():
    async def run_peer(peer):
        bound = 1 if peer.links.peer_index == 0 else 100
        await peer.sums.total("sum", {"x": 1}, bound)

    with pytest.raises(RunFailed, match="did not cancel"):
        run_protocol_locally(make_empty_jobs(3), run_peer)


def test_ephemeral_key_signed_with_another_identity_is_rejected():
    jobs = make_empty_jobs(3, "line")
    (other_identity,) = generate_ephemeral_credentials(1)
    wrong_credentials = replace(jobs[2].credentials, private_value=other_identity.private_value)
    with pytest.raises(RunFailed, match="key of peer-3 failed verification"):
        run_aggregation([*jobs[:2], replace(jobs[2], credentials=wrong_credentials)], np.ones(3))


def test_signed_key_replayed_from_another_run_is_rejected(monkeypatch):
    jobs = make_empty_jobs(2)
    recorded_values = []

    async def all_gather_with_replay(links, step, local_value, value_type):
        """Make peer 1 send the public key and then the signature of its first run in every run."""
        if links.peer_index == 1:
            recorded_values.append(local_value)
            local_value = recorded_values[(len(recorded_values) - 1) % 2]
        return await all_gather(links, step, local_value, value_type)

    monkeypatch.setattr(key_agreement, "all_gather", all_gather_with_replay)
    run_aggregation(jobs, np.ones(2))
    with pytest.raises(RunFailed, match="key of peer-2 failed verification"):
        run_aggregation([replace(jobs[0], entropy=bytes(32)), jobs[1]], np.ones(2))


@pytest.mark.parametrize("encryption", ["on", "off"])
def test_uint64_arrays_are_summed_exactly_with_wraparound(encryption):
    async def run_peer(peer):
        return await peer.sums.total("sum", {"x": np.array([2**63 + 1, 2**60 + 1], np.uint64)})

    totals = run_protocol_locally(make_empty_jobs(3, encryption=encryption), run_peer)[2]
    assert totals["x"].tolist() == [2**63 + 3, 3 * 2**60 + 3]
