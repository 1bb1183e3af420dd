"""Runs one peer's coroutine over gRPC connections, and monitors those connections meanwhile."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future, wait

from ...communication.collectives import all_gather
from ...communication.fault_tolerance import FaultTolerantLinks
from ...communication.links import Links, PendingReceive
from ...core.errors import Outcome
from ...core.threads import WORKER_THREAD_NAME
from ...privacy.dp.noise_keys import NoiseKeySource
from ...strategies.peer import Peer, ProgressCallback
from ..identity import encode_key_as_pem
from ..job import Job, PeerCoroutine, ignore_event, make_links
from .connection_manager import ConnectionManager, wait_until
from .reliable_link import ConnectionState, ReliableLink
from .transport import TlsConfig

type LogCallback = Callable[[str], None]

# How often the supervisor checks the links while the worker thread runs.
MONITOR_INTERVAL_SECONDS = 0.05
# How long to wait for a local error after a neighbour stops because of its input or its ledger.
# The local peer often has the same problem, and only the local error has details to act on.
LOCAL_ERROR_GRACE_SECONDS = 1.5
# How long a wait must last before it is logged, and the interval at which it is logged again.
FIRST_STATUS_DELAY_SECONDS = 2.0
STATUS_INTERVAL_SECONDS = 15.0


def make_connection_manager(
    job: Job, certificates: Sequence[bytes], timeout_seconds: float, purpose: str = "train"
) -> ConnectionManager:
    """Return a connection manager for the peer of `job`, not yet listening or dialling.

    Args:
        job: The local peer's job. Its plan determines whether TLS is used.
        certificates: Every peer's certificate as DER, by peer index.
        timeout_seconds: How long a link may be down before its neighbour is considered lost.
        purpose: The operation to run, which neighbours must share.
    """
    tls = None
    if job.plan.encryption == "on":
        private_key_pem = encode_key_as_pem(job.credentials.private_key)
        tls = TlsConfig(private_key_pem, job.peer_index, certificates)
    return ConnectionManager(
        job.topology,
        job.peer_index,
        job.credentials.federation_digest,
        tls,
        timeout_seconds,
        purpose,
        tolerates_dropout=job.tolerates_dropout,
    )


def run_peer[T](
    job: Job,
    connection_manager: ConnectionManager,
    protocol: Callable[[Peer], Awaitable[T]],
    progress: ProgressCallback = ignore_event,
    noise_key_source: NoiseKeySource | None = None,
    log_message: LogCallback = ignore_event,
) -> T:
    """Run `protocol` at the local peer, and return its result.

    The protocol starts once all peers are connected, and this function returns only after it has
    finished at all of them.

    Args:
        job: The local peer's job.
        connection_manager: Its connections, already listening and dialling.
        protocol: The coroutine function that every peer runs.
        progress: Receives the current stage and completed fraction. It is also called after
            every received message, so it can pause the run by blocking.
        noise_key_source: The source of keys for DP noise, or None to derive them from `job`.
        log_message: Receives status messages for the user, such as which peer is awaited.
    """
    supervisor = _PeerSupervisor(job, connection_manager, progress, log_message)
    return supervisor.run_protocol(protocol, noise_key_source)


def check_links(connection_manager: ConnectionManager) -> dict[str, str | None]:
    """Wait until every link of `connection_manager` works in both directions, or for its timeout.

    Return the problem with each link by neighbour name, with None for a link that works. Raise
    `RunFailed` if a neighbour is incompatible.
    """
    links = connection_manager.links.values()
    wait_until(
        lambda: connection_manager.failure or not any(map(_describe_link_problem, links)),
        connection_manager.timeout_seconds,
    )
    connection_manager.raise_if_failed()
    return {link.name: _describe_link_problem(link) for link in links}


def _describe_link_problem(link: ReliableLink) -> str | None:
    if link.state is ConnectionState.NEVER_CONNECTED:
        return link.describe_failure()
    if not link.has_inbound_handshake:
        return "it responds, but did not connect back; check this peer's address and firewall"
    return None


class _PeerSupervisor:
    """Runs the protocol on a worker thread, and monitors the connections on the calling thread.

    With a separate thread, a lost peer ends the run promptly even during a long computation.
    """

    def __init__(
        self,
        job: Job,
        connection_manager: ConnectionManager,
        progress: ProgressCallback,
        log_message: LogCallback,
    ) -> None:
        self._job = job
        self._connections = connection_manager
        self._progress = progress
        self._log_message = log_message
        self._last_progress = ("Starting", 0.0)
        self._pending_receive: PendingReceive | None = None  # None while the worker computes.
        self._next_status_at = time.monotonic() + FIRST_STATUS_DELAY_SECONDS
        self._is_cancelled = False

    def run_protocol[T](
        self, protocol: Callable[[Peer], Awaitable[T]], noise_key_source: NoiseKeySource | None
    ) -> T:
        """Return the result of `protocol`, or raise its error or the run's first failure."""
        future = Future[T]()

        def run_worker() -> None:
            try:
                future.set_result(self._run_between_barriers(protocol, noise_key_source))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run_worker, name=WORKER_THREAD_NAME, daemon=True).start()
        try:
            self._wait_for_worker(future)
            return future.result()
        finally:
            self._is_cancelled = True

    def _wait_for_worker[T](self, future: Future[T]) -> None:
        """Monitor the links until `future` is done. Raise `RunFailed` if the run fails first."""
        while not wait([future], MONITOR_INTERVAL_SECONDS).done:
            self._connections.detect_dropouts()
            if failure := self._connections.failure:
                may_fail_locally = failure.outcome is Outcome.STOPPED
                if may_fail_locally and wait([future], LOCAL_ERROR_GRACE_SECONDS).done:
                    return
                self._connections.raise_if_failed()
            blocker_index = self._find_blocker_index()
            for link in self._connections.links.values():
                link.local_blocker_index = blocker_index
            if time.monotonic() >= self._next_status_at:
                self._log_wait_status(blocker_index)

    def _run_between_barriers[T](
        self, protocol: Callable[[Peer], Awaitable[T]], noise_key_source: NoiseKeySource | None
    ) -> T:
        """Wait for all peers to connect, run `protocol`, and wait for all peers to finish it."""
        connections = self._connections
        wait_until(
            lambda: (
                self._is_cancelled
                or not connections.get_links_in_state(ConnectionState.NEVER_CONNECTED)
            )
        )
        self._wait_at_barrier("start")
        self._report_progress(*self._last_progress)
        links = make_links(self._job, connections.send_envelope)
        coroutine = PeerCoroutine(
            self._job, links, protocol, self._report_progress, noise_key_source
        )
        self._deliver_messages(iter(coroutine.run_until_blocked, None), links)
        self._wait_at_barrier("finish")
        return coroutine.result

    def _report_progress(self, stage: str, completed_fraction: float) -> None:
        """Call the progress callback, or stop the worker with InterruptedError if cancelled."""
        if self._is_cancelled:
            raise InterruptedError
        self._last_progress = (stage, completed_fraction)
        self._progress(stage, completed_fraction)

    def _wait_at_barrier(self, step: str) -> None:
        """Block until every peer has reached the barrier named `step`."""
        if self._is_cancelled:
            raise InterruptedError
        if self._connections.tolerates_dropout:  # `FaultTolerantLinks` synchronises the peers.
            return
        # A separate `Links` object keeps the barrier out of the run's `exchange_count`.
        links = Links(self._job.topology, self._job.peer_index, self._connections.send_envelope)
        self._deliver_messages(all_gather(links, step, True, bool).__await__(), links)

    def _deliver_messages(self, pending_receives: Iterable[PendingReceive], links: Links) -> None:
        """Run a coroutine to its end, delivering one event to `links` each time that it blocks.

        Each iteration of `pending_receives` resumes the coroutine until its next blocking receive.
        """
        for pending_receive in pending_receives:
            self._pending_receive = pending_receive
            self._next_status_at = time.monotonic() + FIRST_STATUS_DELAY_SECONDS
            if isinstance(links, FaultTolerantLinks):
                self._deliver_next_event(links)
            else:
                sender = pending_receive.sender
                links.deliver_envelope(sender, self._connections.receive_envelope(sender))
            self._pending_receive = None
            self._report_progress(*self._last_progress)

    def _deliver_next_event(self, links: FaultTolerantLinks) -> None:
        """Deliver the next message or dropout to `links`.

        This waits on all neighbours, since any of them may report a dropout.
        """
        previously_dropped = links.dropped_indices
        peer_index, event = self._connections.wait_for_event(previously_dropped)
        if isinstance(event, str):
            links.drop_peers(frozenset([peer_index]), event)
        else:
            links.deliver_envelope(peer_index, event)
        if links.dropped_indices != previously_dropped:
            self._connections.drop_peers(links.dropped_indices)
            peer_names = self._job.topology.peer_names
            dropped_names = ", ".join(peer_names[index] for index in sorted(links.dropped_indices))
            self._log_message(f"{links.dropout_cause} Continuing without {dropped_names}.")

    def _get_down_links(self) -> list[ReliableLink]:
        return self._connections.get_links_in_state(
            ConnectionState.NEVER_CONNECTED, ConnectionState.DISCONNECTED
        )

    def _find_blocker_index(self) -> int:
        """Return the index of the peer that this one is ultimately waiting for.

        That is the first neighbour whose link is down, or else this peer if it is computing, or
        else the peer that the awaited neighbour's heartbeats name.
        """
        local_index = self._job.peer_index
        if down_links := self._get_down_links():
            return down_links[0].peer_index
        pending_receive = self._pending_receive
        if pending_receive is None:
            return local_index
        blocker_index = self._connections.links[pending_receive.sender].remote_blocker_index
        is_valid = blocker_index != local_index and blocker_index < self._job.topology.peer_count
        return blocker_index if is_valid else pending_receive.sender

    def _log_wait_status(self, blocker_index: int) -> None:
        """Log each link that is down, or else the neighbour from which a message is awaited.

        `blocker_index` is the index of the peer that transitively blocks this one.
        """
        self._next_status_at = time.monotonic() + STATUS_INTERVAL_SECONDS
        down_links = self._get_down_links()
        for link in down_links:
            self._log_message(f"Waiting for {link.name}: {link.describe_failure()}.")
        pending_receive = self._pending_receive
        if down_links or pending_receive is None:
            return
        peer_names = self._job.topology.peer_names
        if blocker_index == pending_receive.sender:
            status = "up, and computing"
        else:
            status = f"waiting for {peer_names[blocker_index]}"
        self._log_message(f"Waiting for {peer_names[pending_receive.sender]}, which is {status}.")
