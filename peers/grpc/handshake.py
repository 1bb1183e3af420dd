"""The handshake that opens every RPC, and binds a link to one process of the same run."""

import secrets
import threading
from collections.abc import Mapping

from ...core.errors import Outcome
from .failure_detector import FailureDetector
from .frames import PROTOCOL_VERSION, HandshakeMessage
from .reliable_link import ConnectionFailure, ReliableLink

# The purpose of a connectivity check (`peerfit peer --check`), which only exchanges handshakes.
CHECK_PURPOSE = "check"
# Sent as `partner` to a restarted neighbour by a peer whose run has already ended.
CLOSED_SESSION_ID = "over"
SESSION_ID_BYTES = 16

# The (type, unit) of each column, by name.
type ColumnTypes = Mapping[str, tuple[str, str]]


class HandshakeHandler:
    """Builds the local peer's handshake messages, and validates those of its neighbours.

    Args:
        local_name: The local peer's name.
        federation_digest: The digest of the federation file, which neighbours must share.
        purpose: The operation to run, such as "train", which neighbours must share too.
        failure_detector: Records the mismatches and restarts that handshakes reveal.
    """

    def __init__(
        self,
        local_name: str,
        federation_digest: bytes,
        purpose: str,
        failure_detector: FailureDetector,
    ) -> None:
        self._local = HandshakeMessage(
            protocol=PROTOCOL_VERSION,
            name=local_name,
            federation=federation_digest.hex(),
            purpose=purpose,
            session=secrets.token_hex(SESSION_ID_BYTES),
        )
        self._is_check = purpose == CHECK_PURPOSE
        self._failure_detector = failure_detector
        # A link's inbound and outbound handshakes are validated on different threads.
        self._lock = threading.Lock()

    def encode_handshake(
        self, link: ReliableLink | None, columns: ColumnTypes | None = None
    ) -> bytes:
        """Return the local handshake as JSON.

        Args:
            link: The link to the receiver, or None if the receiver is not a neighbour.
            columns: The columns to declare. Pass them only in a response, as requests have a
                small size limit.
        """
        fields: dict[str, object] = {"columns": dict(columns or {})}
        if link:
            fields |= {"partner": link.remote_session_id, "received": link.received_count}
        return self._encode_with_fields(fields)

    def encode_closed_session(self, link: ReliableLink) -> bytes:
        """Return a handshake which reports to the neighbour of `link` that this run has ended."""
        return self._encode_with_fields(
            {"partner": CLOSED_SESSION_ID, "received": link.received_count}
        )

    def _encode_with_fields(self, fields: Mapping[str, object]) -> bytes:
        return self._local.model_copy(update=fields).model_dump_json().encode()

    def is_from_wrong_peer(self, link: ReliableLink, remote: HandshakeMessage) -> bool:
        """Return whether `remote` is for this federation but does not name the peer of `link`."""
        return remote.federation == self._local.federation and remote.name != link.name

    def is_from_later_run(self, link: ReliableLink, remote: HandshakeMessage) -> bool:
        """Return whether `remote` comes from a new process after the run on `link` has ended."""
        has_run_ended = bool(link.remote_close_message or self._failure_detector.failure)
        return has_run_ended and link.remote_session_id not in ("", remote.session)

    def accept_handshake(self, link: ReliableLink, remote: HandshakeMessage) -> bool:
        """Validate the handshake `remote` from the peer of `link`, and return whether it passed.

        A connectivity check accepts any compatible peer. A run accepts only the first process
        that completes a handshake on `link`. The reason for a rejection is stored on `link`, or
        recorded as a failure or a dropout.
        """
        with self._lock:
            if mismatch := _describe_mismatch(self._local, remote, link.name):
                self._handle_mismatch(link, remote, mismatch)
                return False
            if self._is_check:
                return True
            if remote.purpose == CHECK_PURPOSE:
                link.connection_failure = ConnectionFailure.CHECK_ONLY
                return False
            return self._accept_session(link, remote)

    def _handle_mismatch(self, link: ReliableLink, remote: HandshakeMessage, cause: str) -> None:
        """Record the incompatible handshake `remote` on `link`, and fail the run with `cause`.

        The run does not fail if `link` has already accepted a session, if the run is continuing
        without that neighbour, or if only the remote end is running a connectivity check.
        """
        link.connection_failure = ConnectionFailure.MISMATCH
        is_unbound = not (link.remote_session_id or self._failure_detector.is_excluded(link))
        is_check_of_this_run = remote.purpose == CHECK_PURPOSE and not self._is_check
        if is_unbound and not is_check_of_this_run:
            self._failure_detector.fail_link(link, cause, Outcome.MISMATCH)

    def _accept_session(self, link: ReliableLink, remote: HandshakeMessage) -> bool:
        """Bind `link` to the session of `remote`. Return False if either end has restarted."""
        if remote.partner not in ("", self._local.session):
            # The neighbour is bound to an earlier process of the local peer.
            link.connection_failure = ConnectionFailure.STALE_SESSION
            if remote.partner != CLOSED_SESSION_ID:
                cause = self._describe_restart(self._local.name)
                self._failure_detector.fail_link(link, cause, Outcome.PEER_LOST)
            return False
        if link.remote_session_id not in ("", remote.session):
            if not link.remote_close_message:
                self._failure_detector.record_dropout(link, self._describe_restart(link.name))
            return False
        link.remote_session_id = remote.session
        return True

    def _describe_restart(self, peer_name: str) -> str:
        if self._failure_detector.tolerates_dropout:
            remedy = "A peer cannot rejoin."
        else:
            remedy = "Restart every peer."
        return f"{peer_name} was lost: it restarted during the run. {remedy}"


def _describe_mismatch(
    local: HandshakeMessage, remote: HandshakeMessage, remote_name: str
) -> str | None:
    """Return why the senders of `local` and `remote` are incompatible, or None if they are not."""
    if remote.protocol != local.protocol:
        return (
            f"{remote_name} uses protocol version {remote.protocol}, and {local.name} version "
            f"{local.protocol}. Install the same release of peerfit at both."
        )
    if remote.federation != local.federation:
        return (
            f"{remote_name} and {local.name} have different federation files. "
            "Give both the same one."
        )
    if remote.purpose != local.purpose and CHECK_PURPOSE not in (remote.purpose, local.purpose):
        return (
            f"{remote_name} was started to {remote.purpose}, and {local.name} to {local.purpose}. "
            "Give `predict` to all peers or to none."
        )
    return None
