"""Tests of private set intersection: its results, and what its messages reveal."""

import hashlib

import numpy as np
from column_splits import MessageRecorder, is_uniformly_distributed
from federations import make_empty_jobs
from hypothesis import given, settings
from hypothesis import strategies as st

from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.mpc import psi
from peerfit.privacy.mpc.oblivious_transfer import hash_rows
from peerfit.privacy.mpc.okvs import compute_slot_indices, decode_okvs
from peerfit.privacy.mpc.pairwise_masks import exchange_mask_seeds
from peerfit.privacy.mpc.psi import PrivateSetIntersection, hash_ids


def run_psi(
    id_lists,
    receiver_index=0,
    relay_count=0,
    topology="line",
    report_progress=lambda fraction: None,
    is_multiparty=True,
    **plan_options,
):
    """Run PSI with one peer for each of `id_lists`, followed by `relay_count` peers without IDs.

    Returns each peer's output, and the recorded messages. An output is the set of common IDs if
    `is_multiparty`, and otherwise a list with one such set per sender.
    """
    recorder = MessageRecorder()
    set_sizes = {peer_index: len(ids) for peer_index, ids in enumerate(id_lists)}

    async def run_peer(peer):
        peer_index = peer.links.peer_index
        local_ids = id_lists[peer_index] if peer_index in set_sizes else []
        masks = await exchange_mask_seeds(peer.links, peer.mail, peer.entropy)
        protocol = PrivateSetIntersection(
            peer.links, peer.mail, masks, peer.entropy, receiver_index, set_sizes, report_progress
        )
        match_masks = await protocol.compute_intersections(hash_ids(local_ids), is_multiparty)
        intersections = [
            {local_ids[row] for row in np.flatnonzero(mask)} for mask in match_masks.values()
        ]
        return set().union(*intersections) if is_multiparty else intersections

    jobs = make_empty_jobs(len(id_lists) + relay_count, topology, **plan_options)
    return run_protocol_locally(jobs, run_peer, on_message=recorder), recorder


def make_ids(numbers):
    return [f"patient-{number:06}" for number in numbers]


@settings(max_examples=12)
@given(st.lists(st.lists(st.integers(0, 12), unique=True), min_size=2, max_size=4), st.data())
def test_multiparty_mode_gives_each_participant_the_exact_intersection(number_lists, data):
    id_lists = [make_ids([*numbers, 99]) for numbers in number_lists]
    receiver_index = data.draw(st.integers(0, len(id_lists) - 1))
    (*participant_outputs, relay_output), _ = run_psi(id_lists, receiver_index, relay_count=1)
    expected = set.intersection(*map(set, id_lists))
    assert participant_outputs == [expected] * len(id_lists)
    assert relay_output == set()


def test_pairwise_mode_intersects_each_sender_with_the_receiver():
    id_lists = [make_ids(range(30)), make_ids(range(20, 40)), make_ids(range(-5, 10))]
    first_expected = set(make_ids(range(20, 30)))
    second_expected = set(make_ids(range(10)))
    outputs, _ = run_psi(id_lists, is_multiparty=False)
    assert outputs == [[first_expected, second_expected], [first_expected], [second_expected]]


def test_large_sets_are_processed_in_batches_with_progress(monkeypatch):
    monkeypatch.setattr(psi, "BATCH_SLOT_COUNT", 4096)
    progress_fractions = []
    id_lists = [make_ids(range(9000)), make_ids(range(20_000, 4000, -2))]

    outputs, _ = run_psi(id_lists, report_progress=progress_fractions.append)
    assert outputs == [set(make_ids(range(4002, 9000, 2)))] * 2
    assert len(set(progress_fractions)) > 8
    assert 0.8 < max(progress_fractions) < 1

    outputs_with_empty_set, _ = run_psi([*id_lists, []])
    assert outputs_with_empty_set == [set()] * 3


def test_transcript_contains_no_id_or_unkeyed_hash_even_with_encryption_off():
    id_lists = [make_ids(range(300)), make_ids(range(100, 400)), make_ids(range(50, 250))]
    _, first_recorder = run_psi(id_lists, encryption="off")
    _, second_recorder = run_psi(id_lists, encryption="off")

    transcript = b"".join(envelope.to_bytes() for *_, envelope in first_recorder.envelopes)
    assert b"patient" not in transcript
    for identifier in make_ids(range(0, 400, 10)):
        digests = [
            hashlib.new(algorithm, identifier.encode()).digest()
            for algorithm in ("md5", "sha1", "sha256")
        ]
        digests.append(hash_ids([identifier]).tobytes())
        assert not any(digest[:8] in transcript for digest in digests)

    def collect_words(recorder):
        values = [value for peer in range(3) for *_, value in recorder.get_received_values(peer)]
        return np.concatenate([value.ravel() for value in values if isinstance(value, np.ndarray)])

    # Any publicly computable function of an ID would appear in both runs.
    first_words = collect_words(first_recorder)
    assert len(first_words) > 5000
    assert not np.isin(first_words, collect_words(second_recorder)).any()
    assert is_uniformly_distributed(np.unique(first_words).tobytes())


def test_multiparty_mode_hides_pairwise_intersections_from_the_receiver(monkeypatch):
    """Without shares of zero, a sender's OKVS decodes to the receiver's OPRF outputs at matches."""
    recorded_hashes = []

    def hash_and_record_rows(row_ids, rows):
        recorded_hashes.append(hash_rows(row_ids, rows))
        return recorded_hashes[-1]

    monkeypatch.setattr(psi, "hash_rows", hash_and_record_rows)

    def count_visible_matches(id_lists):
        """Return how many IDs the receiver can match against the first sender's OKVS alone."""
        recorded_hashes.clear()
        _, recorder = run_psi(id_lists, topology="star", encryption="off")
        received = recorder.get_received_values(0)
        salt = next(value for _, name, value in received if name == "salt")
        table = next(value for _, name, value in received if name == "table")
        keys = hash_ids(id_lists[0])
        decoded = decode_okvs(table, compute_slot_indices(keys, salt, len(table)))
        # The sets differ in size, so the length identifies the receiver's OPRF outputs.
        receiver_outputs = [hashes for hashes in recorded_hashes if len(hashes) == len(keys)]
        return max(np.sum((decoded == outputs).all(axis=1)) for outputs in receiver_outputs)

    id_lists = [make_ids(range(200)), make_ids(range(100, 400)), make_ids(range(190, 300))]
    assert count_visible_matches(id_lists[:2]) == 100
    assert count_visible_matches(id_lists) == 0
