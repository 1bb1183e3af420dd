"""Tests of message passing between neighbours, message validation and envelope serialisation."""

import numpy as np
import pytest
from federations import make_empty_jobs

from peerfit.communication import links
from peerfit.communication.messages import ArraySpec, Envelope
from peerfit.communication.topology import Topology
from peerfit.core.errors import RunFailed
from peerfit.core.serialisation import pack_value
from peerfit.peers.local_runtime import run_protocol_locally


def transmit_message(message, spec, sent_step="step"):
    """Send `message` from peer 0, and return what peer 1 receives for "step" under `spec`."""

    async def run_peer(peer):
        if peer.links.peer_index == 0:
            return peer.links.send_message(1, sent_step, message)
        return await peer.links.receive_message(0, "step", spec)

    return run_protocol_locally(make_empty_jobs(2, encryption="off"), run_peer)[1]


@pytest.mark.parametrize("non_neighbour", [0, 2, -1, 7])
def test_sending_to_a_non_neighbour_raises(non_neighbour):
    transmissions = []

    async def run_peer(peer):
        if peer.links.peer_index == 0:
            peer.links.send_message(1, "valid", {})
            peer.links.send_message(non_neighbour, "invalid", {})

    def record_transmission(sender, receiver, envelope):
        transmissions.append((sender, receiver, envelope.step))

    jobs = make_empty_jobs(3, "line", encryption="off")
    with pytest.raises(LookupError, match="not a neighbour"):
        run_protocol_locally(jobs, run_peer, on_message=record_transmission)
    assert transmissions == [(0, 1, "valid")]


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        ({"weights": np.zeros(4), "count": 1}, "shape"),
        ({"weights": np.zeros((3, 1)), "count": 1}, "shape"),
        ({"weights": np.zeros(3, np.float32), "count": 1}, "float64"),
        ({"weights": [0.0, 0.0, 0.0], "count": 1}, "not an array"),
        ({"weights": np.array([0, np.nan, 0]), "count": 1}, "not finite"),
        ({"weights": np.zeros(3), "count": "1"}, "wrong type"),
        ({"weights": np.zeros(3)}, "fields"),
        ({"weights": np.zeros(3), "count": 1, "extra": 1}, "fields"),
    ],
)
def test_spec_violation_names_the_sender_and_the_cause(message, expected_error):
    with pytest.raises(RunFailed, match=f"peer-1 sent a bad message.*{expected_error}"):
        transmit_message(message, {"weights": ArraySpec((3,)), "count": int})


def test_message_for_another_step_is_rejected():
    with pytest.raises(RunFailed, match="it is for 'earlier'"):
        transmit_message({}, {}, sent_step="earlier")


def test_non_finite_scalar_is_rejected():
    with pytest.raises(RunFailed, match="finite"):
        transmit_message({"loss": float("inf")}, {"loss": float})


def test_oversized_message_error_states_size_and_limit(monkeypatch):
    monkeypatch.setattr(links, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(RunFailed, match="1,601 bytes, and the limit is 1,000"):
        transmit_message({"w": np.zeros(200)}, {})


def test_modifying_an_array_after_sending_does_not_affect_the_receiver():
    async def run_peer(peer):
        weights = np.full(2, peer.links.peer_index + 1.0)
        neighbour = 1 - peer.links.peer_index
        peer.links.send_message(neighbour, "step", {"weights": weights})
        weights[:] = 0
        received = await peer.links.receive_message(neighbour, "step", {"weights": weights})
        return received["weights"].tolist()

    assert run_protocol_locally(make_empty_jobs(2, encryption="off"), run_peer) == [[2, 2], [1, 1]]


def test_exchange_count_is_one_per_round_and_twice_the_tree_depth_per_all_reduce():
    round_count = 3
    tree_depth = 3  # A line of seven peers, rooted at its centre.

    async def run_peer(peer):
        messages = {neighbour: {} for neighbour in peer.links.neighbours}
        for _ in range(round_count):
            await peer.links.exchange_messages("round", messages, {})
        count_before_sum = peer.links.exchange_count
        await peer.sums.total("sum", {"one": 1})
        return count_before_sum, peer.links.exchange_count

    results = run_protocol_locally(make_empty_jobs(7, "line", encryption="off"), run_peer)
    counts_before_sum, counts_after_sum = zip(*results, strict=True)
    assert set(counts_before_sum) == {round_count}
    assert max(counts_after_sum) == round_count + 2 * tree_depth


def test_deadlock_is_detected():
    async def run_peer(peer):
        await peer.links.receive_message(1 - peer.links.peer_index, "step", {})

    with pytest.raises(RunFailed, match="never send"):
        run_protocol_locally(make_empty_jobs(2), run_peer)


def test_envelope_round_trips_through_bytes():
    message = {
        "matrix": np.arange(6.0).reshape(2, 3).T,
        "scalar": np.array(2.0),
        "nested": {1: (b"a", ["é"])},
    }
    actual = Envelope.from_bytes(Envelope("step", 3, message).to_bytes())
    assert actual.step == "step"
    assert actual.logical_clock == 3
    assert actual.message["nested"] == message["nested"]
    np.testing.assert_array_equal(actual.message["matrix"], message["matrix"], strict=True)
    np.testing.assert_array_equal(actual.message["scalar"], message["scalar"], strict=True)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff" * 64, pack_value([1]), pack_value(("step", 1, {"field": Topology(("a",), ())}))],
    ids=["empty", "invalid bytes", "wrong structure", "serialised object"],
)
def test_envelope_from_invalid_bytes_raises(data):
    with pytest.raises(ValueError):
        Envelope.from_bytes(data)
