"""Tests of routing and authenticated encryption in the secure channel."""

import pytest
from federations import make_empty_jobs
from hypothesis import given
from hypothesis import strategies as st

from peerfit.communication.topology import EDGE_GENERATORS
from peerfit.peers.local_runtime import run_protocol_locally
from peerfit.privacy.mpc.secure_channel import MessageCipher


@given(st.sampled_from(list(EDGE_GENERATORS)), st.integers(2, 7), st.sampled_from(["on", "off"]))
def test_messages_reach_every_peer_and_are_plaintext_only_with_encryption_off(
    shape, peer_count, encryption
):
    transcript = []

    def make_message(sender, receiver):
        return {"text": f"private {sender} {receiver}"}

    async def run_peer(peer):
        peer_index = peer.links.peer_index
        other_peers = set(range(peer_count)) - {peer_index}
        outgoing = {receiver: make_message(peer_index, receiver) for receiver in other_peers}
        expected_specs = {sender: {"text": str} for sender in other_peers}
        return await peer.mail.exchange_messages("step", outgoing, expected_specs)

    def record_envelope(_sender, _receiver, envelope):
        transcript.append(envelope.to_bytes())

    jobs = make_empty_jobs(peer_count, shape, encryption=encryption)
    received_by_peer = run_protocol_locally(jobs, run_peer, on_message=record_envelope)
    for receiver, received in enumerate(received_by_peer):
        senders = set(range(peer_count)) - {receiver}
        assert received == {sender: make_message(sender, receiver) for sender in senders}
    assert (b"private" in b"".join(transcript)) == (encryption == "off")


@pytest.mark.parametrize("fault", ["replayed", "reordered", "modified"])
def test_invalid_ciphertext_fails_authentication(fault):
    sender = MessageCipher(bytes(32))
    first = sender.encrypt_message(b"one")
    second = sender.encrypt_message(b"two")
    sequences = {
        "replayed": [first, first],
        "reordered": [second],
        "modified": [first, second[:-1] + bytes([second[-1] ^ 1])],
    }
    *valid_ciphertexts, invalid_ciphertext = sequences[fault]

    receiver = MessageCipher(bytes(32))
    for ciphertext in valid_ciphertexts:
        assert receiver.decrypt_message(ciphertext) == b"one"
    with pytest.raises(ValueError, match="ciphertext failed authentication"):
        receiver.decrypt_message(invalid_ciphertext)
