"""Failure detection for one peer: neighbour timeouts, and the first failure of the run."""

import math
import threading
import time
from collections.abc import Collection

from ...core.errors import InputError, Outcome, RunFailed
from .frames import FINISHED_OUTCOME, MAX_CAUSE_LENGTH, CloseMessage
from .reliable_link import ConnectionState, ReliableLink

# A longer interval between two calls of `detect_dropouts` means that this process was suspended.
SUSPENSION_THRESHOLD_SECONDS = 1.0
# After a suspension longer than the timeout, a neighbour that is still running reconnects within
# this time.
RESUME_GRACE_SECONDS = 3.0
# Precedes the name of the peer that first reported a failure, in an error message.
ORIGIN_PREFIX = "Reported by"


class FailureDetector:
    """Detects lost neighbours, and stores the first failure that ends the local peer's run.

    Args:
        local_name: The local peer's name.
        links: The link to each neighbour.
        timeout_seconds: How long a link may be down before its neighbour is considered lost.
        tolerates_dropout: If true, a lost neighbour is marked on its link and is not a failure.
        activity_event: Set when a neighbour is marked as lost, to wake the receiving thread.

    Attributes:
        failure: The first failure, local or remote, in the form that is sent to the neighbours.
    """

    def __init__(
        self,
        local_name: str,
        links: Collection[ReliableLink],
        timeout_seconds: float,
        tolerates_dropout: bool,
        activity_event: threading.Event,
    ) -> None:
        self.failure: CloseMessage | None = None
        self.tolerates_dropout = tolerates_dropout
        self._local_name = local_name
        self._links = links
        self._timeout_seconds = timeout_seconds
        self._activity_event = activity_event
        self._lock = threading.Lock()
        self._last_checked_at = math.inf  # Wall-clock time.
        # The end (monotonic time) and duration of the last suspension that exceeded the timeout.
        self._resumed_at = -math.inf
        self._suspension_seconds = 0.0

    def is_excluded(self, link: ReliableLink) -> bool:
        """Return whether the run is continuing without the neighbour of `link`."""
        return self.tolerates_dropout and link.is_dropped

    def detect_dropouts(self) -> None:
        """Check every link for a timeout.

        Call this more often than `SUSPENSION_THRESHOLD_SECONDS`. If the local process was
        suspended for longer than the timeout and a neighbour has since disconnected, the local
        peer is reported as lost, and not that neighbour.
        """
        self._adjust_for_suspension()
        for link in self._links:
            if link.remote_close_message or self.is_excluded(link):
                continue
            is_down_since_suspension = (
                link.state is ConnectionState.DISCONNECTED
                and link.last_received_at <= self._resumed_at
            )
            if is_down_since_suspension:
                if time.monotonic() > self._resumed_at + RESUME_GRACE_SECONDS:
                    self.fail_link(link, self._describe_suspension(), Outcome.PEER_LOST)
            elif link.has_timed_out(self._timeout_seconds):
                self.record_dropout(link, self._describe_timeout(link))

    def _adjust_for_suspension(self) -> None:
        """Exclude the time for which this process was suspended from each link's idle time."""
        # Unlike the monotonic clock, the wall clock advances while the machine sleeps.
        checked_at = time.time()
        elapsed_seconds = checked_at - self._last_checked_at
        self._last_checked_at = checked_at
        if elapsed_seconds <= SUSPENSION_THRESHOLD_SECONDS:
            return
        now = time.monotonic()
        for link in self._links:
            link.last_received_at = min(link.last_received_at + elapsed_seconds, now)
        if elapsed_seconds > self._timeout_seconds:
            self._resumed_at = now
            self._suspension_seconds = elapsed_seconds

    def _describe_suspension(self) -> str:
        return (
            f"{self._local_name} was lost: it was suspended for {self._suspension_seconds:.0f} s "
            f"(a paused process or system sleep), and the timeout is {self._timeout_seconds:g} s."
        )

    def _describe_timeout(self, link: ReliableLink) -> str:
        status = "was not reached" if link.state is ConnectionState.NEVER_CONNECTED else "was lost"
        return (
            f"{link.name} {status}: {link.describe_failure()}. Waited {self._timeout_seconds:g} s."
        )

    def record_dropout(self, link: ReliableLink, cause: str) -> None:
        """Mark `link` as dropped due to `cause`. The run fails unless it tolerates dropout."""
        if self.tolerates_dropout:
            link.dropout_cause = cause
            link.is_dropped = True
            self._activity_event.set()
        else:
            self.fail_link(link, cause, Outcome.PEER_LOST)

    def fail_link(self, link: ReliableLink, cause: str, outcome: Outcome) -> None:
        """Drop `link`, and fail the run with `cause` and `outcome` even if it tolerates dropout."""
        link.is_dropped = True
        self.record_error(RunFailed(cause, outcome))

    def record_error(self, error: BaseException) -> None:
        """Record the local `error` as the run's failure, unless one is already recorded.

        The failure is sent to other peers, so only the message of a `RunFailed` is copied. Any
        other exception's message may contain private data, and is replaced with a generic one.
        """
        if isinstance(error, RunFailed):
            cause = str(error)[:MAX_CAUSE_LENGTH]
            failure = CloseMessage(outcome=error.outcome, origin=self._local_name, cause=cause)
            self.record_close_message(failure)
            return

        if isinstance(error, InputError):
            # Invalid input is detected before any privacy budget is spent, so it is better to
            # stop all peers and correct it than to continue without this peer.
            status = "stopped because of its local input or consent"
            outcome = Outcome.STOPPED
        else:
            status = "failed" if isinstance(error, Exception) else "was interrupted"
            outcome = Outcome.PEER_LOST if self.tolerates_dropout else Outcome.STOPPED
        cause = f"{self._local_name} {status}. Its owner has the details."
        self.record_close_message(CloseMessage(outcome=outcome, cause=cause))

    def record_close_message(self, close_message: CloseMessage | None) -> None:
        """Record `close_message` as the run's failure, if it reports one and is the first."""
        if close_message is None or close_message.outcome == FINISHED_OUTCOME:
            return
        with self._lock:
            if self.failure is None:
                self.failure = close_message

    def raise_if_failed(self) -> None:
        """Raise `RunFailed` if a failure is recorded. An unrecognised outcome becomes STOPPED."""
        if failure := self.failure:
            outcome = failure.outcome if isinstance(failure.outcome, Outcome) else Outcome.STOPPED
            raise RunFailed(self.format_cause(failure), outcome)

    def format_cause(self, close_message: CloseMessage) -> str:
        """Return `close_message.cause`, with the name of the peer at which the failure originated.

        The name is not appended if it is empty or this peer's, or if the cause already has one.
        """
        if close_message.origin in (self._local_name, "") or ORIGIN_PREFIX in close_message.cause:
            return close_message.cause
        return f"{close_message.cause} ({ORIGIN_PREFIX} {close_message.origin}.)"
