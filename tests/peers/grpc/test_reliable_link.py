"""Fragmentation, retransmission, queue limits and close messages, without sockets."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerfit.core.errors import Outcome
from peerfit.peers.grpc import reliable_link
from peerfit.peers.grpc.frames import CloseMessage, Frame, FrameType
from peerfit.peers.grpc.reliable_link import ReliableLink


@given(
    message_lengths=st.lists(st.integers(1, 9), min_size=1),
    connections=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))),
)
def test_messages_arrive_exactly_once_and_in_order_across_reconnections(
    message_lengths, connections
):
    """Each connection delivers some frames, and loses some more before it breaks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reliable_link, "FRAGMENT_BYTES", 4)
        patch.setattr(reliable_link, "HEARTBEAT_INTERVAL_SECONDS", 0)
        max_fragments_per_message = 3
        sender = ReliableLink(0, "sender")
        receiver = ReliableLink(1, "receiver")
        messages = [bytes([index % 256]) * length for index, length in enumerate(message_lengths)]
        for message in messages:
            sender.send_message(message)

        lossless_connection = (max_fragments_per_message * len(messages), 0)
        for delivered_count, lost_count in [*connections, lossless_connection]:
            stream = sender.iter_frames(receiver.received_count)
            sent_frames = list(islice(stream, delivered_count + lost_count))
            for frame in sent_frames[:delivered_count]:
                receiver.handle_frame(Frame.from_bytes(frame.to_bytes()))
            acknowledgement = next(receiver.iter_frames(0))
            sender.handle_frame(acknowledgement)

        assert list(iter(lambda: receiver.receive_message(0), None)) == messages


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("MAX_QUEUED_MESSAGES", 2), ("MAX_QUEUED_BYTES", 8)]
)
def test_receive_queue_is_limited(limit_name, limit, monkeypatch):
    monkeypatch.setattr(reliable_link, limit_name, limit)
    link = ReliableLink(0, "peer")
    message = b"four"
    frames = [Frame(FrameType.FRAGMENT, 0, index, len(message), message) for index in range(4)]

    link.handle_frame(frames[0])
    link.handle_frame(frames[1])
    link.receive_message(0)
    link.handle_frame(frames[2])
    with pytest.raises(ValueError, match="limit on unread messages"):
        link.handle_frame(frames[3])


@pytest.mark.parametrize("outcome", [*Outcome, "finished", "from-a-later-release"])
def test_close_message_round_trips_any_outcome(outcome):
    expected_json = f'{{"outcome":"{outcome}","origin":"peer-2","cause":"Why."}}'
    close_message = CloseMessage.model_validate_json(expected_json)
    assert type(close_message.outcome) is type(outcome)
    assert close_message.model_dump_json() == expected_json
