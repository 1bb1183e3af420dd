"""One peer's connections: serving and dialling neighbours, reconnection and shutdown."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from typing import Self

from ...communication.messages import Envelope
from ...communication.topology import Topology
from ...core.errors import Outcome, RunFailed
from .failure_detector import FailureDetector
from .frames import FINISHED_OUTCOME, CloseMessage, Frame, HandshakeMessage
from .handshake import CHECK_PURPOSE, ColumnTypes, HandshakeHandler
from .reliable_link import ConnectionFailure, ConnectionState, ReliableLink
from .transport import GrpcTransport, PeerUnreachableError, TlsConfig

# How often `wait_until` evaluates its condition.
POLL_INTERVAL_SECONDS = 0.01
# How often a blocked receive checks whether the run has ended.
RECEIVE_POLL_SECONDS = 0.2

# Exponential backoff between connection attempts.
INITIAL_BACKOFF_SECONDS = 0.05
BACKOFF_MULTIPLIER = 1.5
MAX_BACKOFF_SECONDS = 1.0

# How long a failed peer keeps serving, so that its neighbours can receive the cause.
SHUTDOWN_GRACE_SECONDS = 2.0
# The grace period after a configuration mismatch, when the neighbours may still be starting.
MISMATCH_SHUTDOWN_GRACE_SECONDS = 10.0
# How long a neighbour with the wrong certificate has to connect, and so to detect its rejection.
REJECTION_GRACE_SECONDS = 2.0
# How long the server lets active response streams finish: normally, and after an error or dropout.
DRAIN_SECONDS = 10.0
DRAIN_AFTER_FAILURE_SECONDS = 1.0

# Failures that end the run without waiting for the timeout, if the link has never connected.
FATAL_FAILURES = {ConnectionFailure.WRONG_CERTIFICATE, ConnectionFailure.NO_TLS}
# Failures that show that one end rejected the other's certificate or encryption setting.
REJECTION_FAILURES = {
    *FATAL_FAILURES,
    ConnectionFailure.TLS_REJECTED,
    ConnectionFailure.PLAINTEXT_REJECTED,
}


class ConnectionManager:
    """The server and the neighbour links of one peer.

    Use it as a context manager: on exit, it sends the run's outcome to the neighbours and closes
    all connections.

    Args:
        topology: The federation's peers and the edges between them.
        peer_index: The local peer's index in `topology`.
        federation_digest: The digest of the federation file, which neighbours must share.
        tls: The key and certificates for mutual TLS, or None for plaintext.
        timeout_seconds: How long a link may be down before its neighbour is considered lost.
        purpose: The operation to run, which neighbours must share. With `CHECK_PURPOSE`, the
            peer only exchanges handshakes, and does not affect a run at its neighbours.
        tolerates_dropout: If true, a lost neighbour is not a failure, and is returned by
            `wait_for_event` instead.

    Attributes:
        links: The link to each neighbour, by peer index.
        local_columns: The (type, unit) by column name that this peer sends in a connectivity check.
        remote_columns: The columns that each neighbour declared in the check, by peer name.
    """

    def __init__(
        self,
        topology: Topology,
        peer_index: int,
        federation_digest: bytes,
        tls: TlsConfig | None,
        timeout_seconds: float,
        purpose: str = "train",
        *,
        tolerates_dropout: bool = False,
    ) -> None:
        self._peer_names = topology.peer_names
        self._is_check = purpose == CHECK_PURPOSE
        self._is_closed = False
        self._activity_event = threading.Event()

        self.name = topology.peer_names[peer_index]
        self.timeout_seconds = timeout_seconds
        self.tolerates_dropout = tolerates_dropout and not self._is_check
        self.links = {
            index: ReliableLink(index, topology.peer_names[index], self._activity_event)
            for index in topology.neighbours[peer_index]
        }
        self.local_columns: ColumnTypes = {}
        self.remote_columns: dict[str, dict[str, tuple[str, str]]] = {}

        self._transport = GrpcTransport(tls, timeout_seconds)
        self._failure_detector = FailureDetector(
            self.name,
            self.links.values(),
            timeout_seconds,
            self.tolerates_dropout,
            self._activity_event,
        )
        self._handshake_handler = HandshakeHandler(
            self.name, federation_digest, purpose, self._failure_detector
        )

    @property
    def failure(self) -> CloseMessage | None:
        """The first failure of the run, local or remote, or None."""
        return self._failure_detector.failure

    def raise_if_failed(self) -> None:
        """Raise `RunFailed` if the run has failed, locally or at another peer."""
        self._failure_detector.raise_if_failed()

    def detect_dropouts(self) -> None:
        """Check every link for a timeout. Call this several times a second during a run."""
        self._failure_detector.detect_dropouts()

    def get_links_in_state(self, *states: ConnectionState) -> list[ReliableLink]:
        """Return the links in any of `states`, except to peers that the run continues without."""
        return [
            link
            for link in self.links.values()
            if link.state in states and not self._failure_detector.is_excluded(link)
        ]

    def start_server(self, address: str) -> int:
        """Start serving the neighbours on `address` (HOST:PORT), and return the bound port."""
        return self._transport.start_server(address, self._handle_request, len(self.links))

    def dial_neighbours(self, addresses: Sequence[str]) -> None:
        """Start a connection thread for each neighbour. `addresses` is indexed by peer index."""
        for peer_index, link in self.links.items():
            link.address = addresses[peer_index]
            link.last_received_at = time.monotonic()
            threading.Thread(target=self._run_connection_loop, args=[link], daemon=True).start()

    def send_envelope(self, receiver: int, envelope: Envelope) -> None:
        """Queue `envelope` for the neighbour with the index `receiver`, without blocking."""
        self.links[receiver].send_message(envelope.to_bytes())

    def receive_envelope(self, sender: int) -> Envelope:
        """Wait for the next envelope from the neighbour with the index `sender`, and return it.

        Raise `RunFailed` if the message is malformed, or if either end closes first.
        """
        link = self.links[sender]
        while True:
            # Read before the queue, so that every message that preceded the close is returned.
            close_message = link.remote_close_message
            message = link.receive_message(0 if close_message else RECEIVE_POLL_SECONDS)
            if message is not None:
                return _decode_envelope(link, message)
            if close_message or self._is_closed:
                self._failure_detector.record_close_message(close_message)
                self.raise_if_failed()
                raise RunFailed(f"{link.name} ended its run before sending an expected message.")

    def wait_for_event(self, dropped_indices: Collection[int]) -> tuple[int, Envelope | str]:
        """Wait for a message from, or the loss of, any neighbour not in `dropped_indices`.

        Returns:
            The neighbour's index, and either its envelope or the cause of its loss.

        Raises:
            RunFailed: The run has failed.
            InterruptedError: This connection manager has been closed.
        """
        while not self._is_closed:
            self._activity_event.clear()
            for link in self.links.values():
                if link.peer_index in dropped_indices:
                    continue
                close_message = link.remote_close_message
                message = link.receive_message(0)
                if message is not None:
                    return link.peer_index, _decode_envelope(link, message)
                if close_message and close_message.outcome is Outcome.PEER_LOST:
                    return link.peer_index, self._failure_detector.format_cause(close_message)
                if link.dropout_cause:
                    return link.peer_index, link.dropout_cause
            self.raise_if_failed()
            self._activity_event.wait(RECEIVE_POLL_SECONDS)
        raise InterruptedError

    def drop_peers(self, peer_indices: Collection[int]) -> None:
        """Stop dialling `peer_indices`. They can still fetch the messages queued for them."""
        for peer_index in self.links.keys() & peer_indices:
            self.links[peer_index].is_dropped = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self._send_success()
            else:
                self._send_failure(error)
        finally:
            self._is_closed = True
            for link in self.links.values():
                link.redial_event.set()
            has_dropout = any(link.is_dropped for link in self.links.values())
            drain_seconds = DRAIN_AFTER_FAILURE_SECONDS if error or has_dropout else DRAIN_SECONDS
            self._transport.close(drain_seconds)

    def _send_success(self) -> None:
        """Report success on each active link, and wait until no retransmission can be needed."""
        active_links = [
            link for link in self.links.values() if link.remote_session_id and not link.is_dropped
        ]
        for link in active_links:
            link.send_close(CloseMessage(outcome=FINISHED_OUTCOME))
        wait_until(lambda: all(link.can_close(self.timeout_seconds) for link in active_links))

    def _send_failure(self, error: BaseException) -> None:
        """Record `error`, send the run's first failure to neighbours, and await its delivery.

        The wait is limited to a grace period, and is skipped in a connectivity check.
        """
        self._failure_detector.record_error(error)
        failure = self.failure
        assert failure
        for link in self.links.values():
            link.send_close(failure)
        if self._is_check:
            return
        is_mismatch = failure.outcome is Outcome.MISMATCH
        grace_seconds = MISMATCH_SHUTDOWN_GRACE_SECONDS if is_mismatch else SHUTDOWN_GRACE_SECONDS
        dialled_links = [
            link for link in self.links.values() if link.address and not link.is_dropped
        ]
        wait_until(
            lambda: all(link.has_sent_close or link.remote_close_message for link in dialled_links),
            min(grace_seconds, self.timeout_seconds),
        )

    def _handle_request(self, request: bytes, client_index: int | None) -> Iterator[bytes]:
        """Yield the response to the handshake `request`: the local handshake, then frames.

        `client_index` is the peer that TLS authenticated, or None without TLS. The response is
        empty if `request` is malformed or names another peer, and has no frames if the client is
        not a neighbour or its handshake is rejected.
        """
        handler = self._handshake_handler
        try:
            handshake = HandshakeMessage.model_validate_json(request)
            if client_index is None:
                client_index = self._peer_names.index(handshake.name)
        except ValueError:
            return
        link = self.links.get(client_index)
        if link is None:
            yield handler.encode_handshake(None)
            return
        if handler.is_from_wrong_peer(link, handshake):
            return
        if handler.is_from_later_run(link, handshake):
            yield handler.encode_closed_session(link)
            return
        if not handler.accept_handshake(link, handshake):
            yield handler.encode_handshake(link)
            return

        # The neighbour is up, so dial it now. A check does so only once, as two checking peers
        # would otherwise trigger each other's RPCs in a loop.
        if not (self._is_check and link.has_inbound_handshake):
            link.redial_event.set()
        link.has_inbound_handshake = True
        yield handler.encode_handshake(link, self.local_columns)
        if not self._is_check:
            yield from map(Frame.to_bytes, link.iter_frames(handshake.received))

    def _run_connection_loop(self, link: ReliableLink) -> None:
        """Dial the neighbour of `link`, with backoff, until either end closes or it is dropped."""
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        rejection_deadline = math.inf
        while not (self._is_closed or link.remote_close_message or link.is_dropped):
            link.redial_event.clear()
            try:
                self._receive_stream(link)
            except PeerUnreachableError as error:
                _update_connection_failure(link, error.connection_failure)
                # After a first connection, a wrong certificate comes from an intermediary, and
                # may be temporary.
                is_never_connected = link.state is ConnectionState.NEVER_CONNECTED
                if is_never_connected and link.connection_failure in FATAL_FAILURES:
                    now = time.monotonic()
                    rejection_deadline = min(rejection_deadline, now + REJECTION_GRACE_SECONDS)
                    if now > rejection_deadline:
                        cause = f"{link.name} was refused: {link.describe_failure()}."
                        self._failure_detector.fail_link(link, cause, Outcome.MISMATCH)
            except ValueError as error:
                self._failure_detector.record_error(_make_message_error(link, error))
                return
            finally:
                backoff_seconds = min(BACKOFF_MULTIPLIER * backoff_seconds, MAX_BACKOFF_SECONDS)
                if link.state is ConnectionState.CONNECTED:
                    link.state = ConnectionState.DISCONNECTED
                    backoff_seconds = INITIAL_BACKOFF_SECONDS
            link.redial_event.wait(backoff_seconds)

        close_message = link.remote_close_message
        has_reported_loss = close_message is not None and close_message.outcome is Outcome.PEER_LOST
        is_tolerated_dropout = self.tolerates_dropout and (link.is_dropped or has_reported_loss)
        if not is_tolerated_dropout:
            self._failure_detector.record_close_message(close_message)

    def _receive_stream(self, link: ReliableLink) -> None:
        """Make one RPC to the neighbour of `link`, and process its response until it ends.

        Raises:
            PeerUnreachableError: The connection failed, or the responder is not that neighbour.
            ValueError: A frame violates the protocol.
        """
        handler = self._handshake_handler
        request = handler.encode_handshake(link)
        responses = self._transport.stream_replies(link.peer_index, link.address, request)
        with closing(responses):
            try:
                handshake = HandshakeMessage.model_validate_json(next(responses, b""))
            except ValueError:
                raise PeerUnreachableError(ConnectionFailure.NO_HANDSHAKE) from None
            if handler.is_from_wrong_peer(link, handshake):
                link.responder_name = handshake.name
                raise PeerUnreachableError(ConnectionFailure.WRONG_PEER)
            if not handler.accept_handshake(link, handshake):
                return
            if self._is_check:
                self.remote_columns[link.name] = handshake.columns
                link.state = ConnectionState.DISCONNECTED
                return
            link.state = ConnectionState.CONNECTED
            # The reason to report if the stream ends without a more specific error.
            link.connection_failure = ConnectionFailure.CONNECTION_BROKEN
            for response in responses:
                link.handle_frame(Frame.from_bytes(response))


def wait_until(condition: Callable[[], object], timeout_seconds: float = math.inf) -> None:
    """Poll `condition` until it is true or `timeout_seconds` elapse. A timeout raises no error."""
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)


def _update_connection_failure(link: ReliableLink, failure: ConnectionFailure) -> None:
    """Store the `failure` of the latest RPC on `link`, unless the stored one is more specific."""
    if link.state is ConnectionState.NEVER_CONNECTED:
        # A neighbour may exit after a rejection, which is then still the root cause.
        was_rejected = link.connection_failure in REJECTION_FAILURES
        if was_rejected and failure is ConnectionFailure.NOT_LISTENING:
            return
    elif failure is ConnectionFailure.TIMED_OUT:
        # The address worked earlier, so the advice to check it would be wrong.
        failure = ConnectionFailure.UNRESPONSIVE
    link.connection_failure = failure


def _decode_envelope(link: ReliableLink, message: bytes) -> Envelope:
    try:
        return Envelope.from_bytes(message)
    except ValueError:
        raise _make_message_error(link, "it is malformed") from None


def _make_message_error(link: ReliableLink, reason: object) -> RunFailed:
    return RunFailed(f"{link.name} sent a bad message: {reason}.", Outcome.BAD_MESSAGE)
