"""Ordered, reliable message delivery to and from one neighbour, across reconnections.

Messages are split into numbered fragments. The sender buffers each fragment until it is
acknowledged, and a new connection resumes at the first fragment that the receiver lacks. This
module does no I/O.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto

from ...communication.messages import MAX_MESSAGE_BYTES
from .frames import FRAGMENT_BYTES, CloseMessage, Frame, FrameType

HEARTBEAT_INTERVAL_SECONDS = 0.25
# The limit on a serialised message, which holds array names and shapes as well as the payload.
MAX_PACKED_BYTES = MAX_MESSAGE_BYTES + 16 * 2**20
# The limits, for each link, on messages that have been received but not yet read.
MAX_QUEUED_BYTES = 2 * 2**30
MAX_QUEUED_MESSAGES = 100_000


class ConnectionState(Enum):
    """The state of the local peer's outbound RPC to a neighbour.

    Only the thread that makes the RPC changes the state, and never back to NEVER_CONNECTED.
    """

    NEVER_CONNECTED = auto()
    CONNECTED = auto()
    DISCONNECTED = auto()


class ConnectionFailure(Enum):
    """The reason that a link is down. The values are used only in messages to the user."""

    NO_RESPONSE = "there is no response"
    TIMED_OUT = "the connection attempt timed out; check the address and the firewalls"
    UNKNOWN_HOST = "the host name cannot be resolved"
    NOT_LISTENING = "nothing is listening there"
    WRONG_CERTIFICATE = "its certificate is not the one in the federation file, or has expired"
    NO_TLS = "it responds without TLS, so it is another service or its federation file differs"
    TLS_REJECTED = (
        "it closes the connection, as a peer does if its federation file lacks this peer's "
        "certificate"
    )
    PLAINTEXT_REJECTED = (
        "it closes the connection, as a peer does if its federation file has encryption on"
    )
    NO_HANDSHAKE = "it sends no valid handshake"
    WRONG_PEER = "{responder_name} responds instead"
    MISMATCH = "its federation file or its version differs"
    CHECK_ONLY = "it ran only a connectivity check"
    STALE_SESSION = "it is still in an earlier run"
    UNRESPONSIVE = "it stopped responding, as when suspended or blocked by a firewall"
    CONNECTION_BROKEN = "the connection was interrupted"


class ReliableLink:
    """The send buffer, receive queue and connection status for one neighbour.

    Args:
        peer_index: The neighbour's index in the federation.
        name: The neighbour's peer name.
        activity_event: Set whenever a complete message or a close message arrives.
    """

    def __init__(
        self, peer_index: int, name: str, activity_event: threading.Event | None = None
    ) -> None:
        self.peer_index = peer_index
        self.name = name
        self._activity_event = activity_event or threading.Event()

        self.address = ""
        self.state = ConnectionState.NEVER_CONNECTED
        self.connection_failure = ConnectionFailure.NO_RESPONSE
        self.responder_name = ""  # The peer that responded at `address`, after WRONG_PEER.
        self.remote_session_id = ""  # Empty until a handshake of this run is accepted.
        self.has_inbound_handshake = False
        self.redial_event = threading.Event()  # Ends the backoff before the next RPC early.
        self.is_dropped = False
        self.dropout_cause = ""  # Why the neighbour was dropped, if the run tolerates dropout.

        self.received_count = 0  # In fragments.
        self.last_received_at = time.monotonic()
        self.remote_close_message: CloseMessage | None = None
        self.has_sent_close = False
        # The index of the peer that the neighbour (remote) or this peer (local) is ultimately
        # waiting for. Heartbeats carry these indices, for status messages.
        self.remote_blocker_index = peer_index
        self.local_blocker_index = peer_index

        # Outbound state, guarded by `_send_condition`.
        self._send_condition = threading.Condition()
        self._send_buffer: deque[tuple[int, memoryview]] = deque()  # (message_length, fragment)
        self._acknowledged_count = 0
        self._local_close_message: CloseMessage | None = None
        self._active_stream_token: object = None

        # Inbound state, guarded by `_receive_condition`.
        self._receive_condition = threading.Condition()
        self._reassembly_buffer: list[bytes | memoryview] = []
        self._remaining_bytes = 0  # Of the message that is being reassembled.
        self._receive_queue: deque[bytes] = deque()
        self._queued_bytes = 0

    def send_message(self, message: bytes) -> None:
        """Split `message` into fragments and buffer them for sending, without blocking."""
        message_view = memoryview(message)
        with self._send_condition:
            for offset in range(0, len(message), FRAGMENT_BYTES):
                fragment = message_view[offset : offset + FRAGMENT_BYTES]
                self._send_buffer.append((len(message), fragment))
            self._send_condition.notify_all()

    def send_close(self, close_message: CloseMessage) -> None:
        """End the outbound stream with `close_message`, after all buffered fragments."""
        with self._send_condition:
            self._local_close_message = close_message
            self._send_condition.notify_all()

    def iter_frames(self, sequence_number: int) -> Iterator[Frame]:
        """Yield the outbound frames of one connection, from the fragment `sequence_number` on.

        The iterator ends after the close frame, or when a later call supersedes it. It is empty
        if `sequence_number` is outside the send buffer.
        """
        stream_token = object()
        with self._send_condition:
            if not 0 <= sequence_number - self._acknowledged_count <= len(self._send_buffer):
                return
            self._active_stream_token = stream_token
        while frame := self._wait_for_next_frame(stream_token, sequence_number):
            if frame.frame_type == FrameType.CLOSE:
                # Set before the yield: this generator is never resumed if the neighbour
                # disconnects as soon as it reads the frame.
                self.has_sent_close = True
                yield frame
                return
            yield frame
            if frame.frame_type == FrameType.FRAGMENT:
                sequence_number += 1

    def _wait_for_next_frame(self, stream_token: object, sequence_number: int) -> Frame | None:
        """Return the next fragment, else the close frame, else a heartbeat after its interval.

        Return None if the stream identified by `stream_token` has been superseded.
        """

        def has_unsent_fragment() -> bool:
            return sequence_number - self._acknowledged_count < len(self._send_buffer)

        with self._send_condition:
            self._send_condition.wait_for(
                lambda: has_unsent_fragment() or self._local_close_message,
                HEARTBEAT_INTERVAL_SECONDS,
            )
            buffer_index = sequence_number - self._acknowledged_count
            if stream_token is not self._active_stream_token or buffer_index < 0:
                return None
            if has_unsent_fragment():
                length, fragment = self._send_buffer[buffer_index]
                return Frame(
                    FrameType.FRAGMENT, self.received_count, sequence_number, length, fragment
                )
            if self._local_close_message:
                payload = self._local_close_message.model_dump_json().encode()
                return Frame(FrameType.CLOSE, self.received_count, payload=payload)
            return Frame(FrameType.HEARTBEAT, self.received_count, self.local_blocker_index)

    def handle_frame(self, frame: Frame) -> None:
        """Process an inbound `frame`. Raise ValueError if it violates the protocol."""
        self.last_received_at = time.monotonic()
        self._drop_acknowledged_fragments(frame.received_count)
        with self._receive_condition:
            match frame.frame_type:
                case FrameType.FRAGMENT:
                    self._handle_fragment(frame)
                case FrameType.HEARTBEAT:
                    self.remote_blocker_index = frame.sequence_number
                case FrameType.CLOSE:
                    self._handle_close(frame)
            self._receive_condition.notify()

    def _drop_acknowledged_fragments(self, acknowledged_count: int) -> None:
        with self._send_condition:
            if acknowledged_count - self._acknowledged_count > len(self._send_buffer):
                raise ValueError("it acknowledges fragments that were never sent")
            while self._acknowledged_count < acknowledged_count:
                self._send_buffer.popleft()
                self._acknowledged_count += 1

    def _handle_fragment(self, frame: Frame) -> None:
        """Buffer the payload of `frame`, and queue the message if this is its last fragment."""
        if frame.sequence_number != self.received_count:
            raise ValueError(
                f"expected fragment {self.received_count}, received {frame.sequence_number}"
            )
        if not self._reassembly_buffer:
            self._start_reassembly(frame.message_length)
        if len(frame.payload) != min(self._remaining_bytes, FRAGMENT_BYTES):
            raise ValueError("a fragment has the wrong length")
        self._reassembly_buffer.append(frame.payload)
        self._remaining_bytes -= len(frame.payload)
        self.received_count += 1
        if self._remaining_bytes == 0:
            self._receive_queue.append(b"".join(self._reassembly_buffer))
            self._reassembly_buffer = []
            self._activity_event.set()

    def _start_reassembly(self, message_length: int) -> None:
        """Reserve `message_length` bytes of the receive queue. Raise ValueError past a limit."""
        if message_length > MAX_PACKED_BYTES:
            raise ValueError(
                f"it has {message_length:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}"
            )
        is_queue_full = len(self._receive_queue) >= MAX_QUEUED_MESSAGES
        if is_queue_full or self._queued_bytes + message_length > MAX_QUEUED_BYTES:
            raise ValueError(
                f"the limit on unread messages is {MAX_QUEUED_MESSAGES:,}, "
                f"or {MAX_QUEUED_BYTES:,} bytes"
            )
        self._remaining_bytes = message_length
        self._queued_bytes += message_length

    def _handle_close(self, frame: Frame) -> None:
        try:
            self.remote_close_message = CloseMessage.model_validate_json(bytes(frame.payload))
        except ValueError:
            raise ValueError("its close frame is malformed") from None
        self._activity_event.set()

    def receive_message(self, timeout_seconds: float) -> bytes | None:
        """Return the next complete message, or None if none arrives within `timeout_seconds`."""
        with self._receive_condition:
            if not self._receive_condition.wait_for(lambda: self._receive_queue, timeout_seconds):
                return None
            message = self._receive_queue.popleft()
            self._queued_bytes -= len(message)
            return message

    def has_timed_out(self, timeout_seconds: float) -> bool:
        """Return whether the link is down and no frame has arrived for `timeout_seconds`.

        A neighbour that is too busy to send heartbeats stays connected, and so never times out:
        gRPC acknowledges keepalive pings without the GIL. A suspended or unreachable neighbour
        acknowledges no pings, so its link goes down.
        """
        return (
            self.state is not ConnectionState.CONNECTED
            and time.monotonic() - self.last_received_at > timeout_seconds
        )

    def can_close(self, timeout_seconds: float) -> bool:
        """Return whether the neighbour can no longer need a retransmission.

        That holds once both ends have sent a close frame, the neighbour's server has stopped, or
        the link has timed out after `timeout_seconds`.
        """
        has_exchanged_close = self.remote_close_message is not None and self.has_sent_close
        has_remote_exited = (
            self.state is not ConnectionState.CONNECTED
            and self.connection_failure is ConnectionFailure.NOT_LISTENING
        )
        return has_exchanged_close or has_remote_exited or self.has_timed_out(timeout_seconds)

    def describe_failure(self) -> str:
        """Return "at ADDRESS, REASON" for the latest connection failure, to show to the user."""
        reason = self.connection_failure.value.format(responder_name=self.responder_name)
        return f"at {self.address}, {reason}"
