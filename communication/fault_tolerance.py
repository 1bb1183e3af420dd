"""Links that tolerate peer dropout, using view-synchronous collectives (as in Birman's Isis).

A view is the set of peers that currently take part. A peer that detects a neighbour's failure
floods a dropout notice with the set of all peers that it knows to have dropped out. That set only
grows and links are FIFO, so a notice separates the messages of the old view from those of the new
one. The surviving peers then run a view change, in which they agree on the last collective that
any of them started and the last that any completed. Each collective therefore either succeeds at
all surviving peers or fails at all of them.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import override

from ..core.errors import InputError, Outcome, RunFailed
from .collectives import all_gather, broadcast_from_leader, reduce_to_leader
from .links import Links, Regrouped, SendCallback
from .messages import Envelope, Message, MessageSpec, freeze_message, validate_message
from .topology import Topology

# Step names of the control messages.
DROPOUT_STEP = "(lost)"
VIEW_CHANGE_STEP = "(regroup)"
DONE_STEP = "(done)"

NO_QUORUM_MESSAGE = "Too few peers remain"
PARTITION_MESSAGE = "The remaining peers are disconnected from each other."

# A collective sends one message in each direction of a link. Runtimes deliver every message that
# arrives, so this limit per neighbour is what bounds the memory of the inboxes.
MAX_UNREAD_MESSAGES = 4

DROPOUT_NOTICE_SPEC = {
    "lost": list[int],  # The federation indices of all peers known to have dropped out.
    "cause": str,  # The cause of the latest dropout.
}
# A peer's progress through the collectives, which is exchanged in a view change.
STEP_STATUS_SPEC = {
    "begun": int,  # The sequence number of the last collective that the peer started.
    "dropped": dict[str, str],  # The step at which each lost peer dropped out, by peer name.
    "finished": int,  # The sequence number of the last collective that the peer completed.
    "outcome": bytes,  # The result of that collective, as a serialised `Envelope`.
}


class _ViewChanged(Exception):
    """A member of the current view has dropped out, which interrupts the current collective."""


class _RunFinished(RunFailed):
    """A neighbour has reported that every peer has completed its work."""


class FaultTolerantLinks(Links):
    """Links on which a run continues after dropouts, while at least `quorum` peers remain.

    `topology`, `peer_index` and `neighbours` use view indices, which number only the peers in
    `member_indices`. Callers see them change only when `Regrouped` is raised. The interface to the
    runtime always uses federation indices, the original numbering: `deliver_envelope`,
    `drop_peers`, `dropped_indices`, `send_envelope` and `PendingReceive`.

    Attributes:
        dropped_indices: The federation indices of all peers known to have dropped out.
        dropout_cause: A description of the cause of the latest dropout.
    """

    def __init__(
        self, topology: Topology, peer_index: int, send_envelope: SendCallback, quorum: int
    ) -> None:
        super().__init__(topology, peer_index, send_envelope)
        self.dropped_indices: frozenset[int] = frozenset()
        self.dropout_cause = ""
        self._federation_topology = topology
        self._federation_index = peer_index
        self._quorum = quorum
        # The dropped peers in each neighbour's latest notice, which identify that neighbour's view.
        self._dropped_by_neighbour = dict.fromkeys(self.neighbours, self.dropped_indices)
        # Sequence numbers of collectives. View changes have decided those up to `_last_decided`.
        self._last_started = 0
        self._last_completed = 0
        self._last_decided = 0
        self._last_result: Message = {}
        self._agreed_dropped_peers: dict[str, str] = {}
        self._is_run_finished = False

    @property
    @override
    def tolerates_dropout(self) -> bool:
        """Whether the current view has more members than the quorum."""
        return len(self.member_indices) > self._quorum

    @override
    def deliver_envelope(self, sender: int, envelope: Envelope) -> None:
        """Handle `envelope` from the neighbour `sender`, discarding it if its view is outdated."""
        if sender in self.dropped_indices:
            return
        if envelope.step == DROPOUT_STEP:
            self._handle_dropout_notice(sender, envelope.message)
        elif envelope.step == DONE_STEP:
            self._is_run_finished = True
        elif len(self._inbox[sender]) >= MAX_UNREAD_MESSAGES:
            sender_name = self._federation_topology.peer_names[sender]
            raise _make_message_error(
                f"{sender_name} exceeded the limit of {MAX_UNREAD_MESSAGES} unread messages"
            )
        elif self._dropped_by_neighbour[sender] == self.dropped_indices:
            super().deliver_envelope(sender, envelope)

    def drop_peers(self, peer_indices: frozenset[int], cause: str) -> None:
        """Record that the peers `peer_indices` dropped out due to `cause`, and notify neighbours.

        Raises:
            RunFailed: If this peer cannot continue without `peer_indices`. It then sends no dropout
                notice, because the fault may be in its own network.
        """
        if peer_indices <= self.dropped_indices:
            return
        dropped_indices = self.dropped_indices | peer_indices
        abort_reason = self._find_abort_reason(dropped_indices)
        if abort_reason is not None:
            # A cause that was forwarded by an aborting neighbour already includes the reason.
            has_reason = NO_QUORUM_MESSAGE in cause or PARTITION_MESSAGE in cause
            raise RunFailed(cause if has_reason else f"{cause} {abort_reason}", Outcome.PEER_LOST)
        self._notify_neighbours(DROPOUT_STEP, {"lost": sorted(dropped_indices), "cause": cause})
        self.dropped_indices = dropped_indices
        self.dropout_cause = cause
        for inbox in self._inbox.values():
            inbox.clear()

    @override
    async def run_collective(
        self, step: str, attempt: Callable[[], Awaitable[Message]], spec: MessageSpec
    ) -> Message:
        """Run the collective `attempt`, named `step`, with the same outcome at all surviving peers.

        If a dropout interrupts it but a surviving peer completed it, return that peer's result,
        validated against `spec`. If none completed it, install the new view and raise `Regrouped`.
        """
        self._last_started += 1
        if self._last_started > self._last_decided:
            try:
                self._raise_if_interrupted()
                self._last_result = await attempt()
                self._last_completed = self._last_started
                return self._last_result
            except _ViewChanged:
                await self._run_view_change(step)
        if self._last_started == self._last_completed:
            try:
                validate_message(self._last_result, spec)
            except ValueError as error:
                raise _make_message_error(error) from None
            return self._last_result
        self.dropped_peers = self._agreed_dropped_peers
        self._install_view(self.dropped_indices)
        raise Regrouped(step)

    @override
    async def finish_run(self) -> None:
        """Wait at a final barrier, since a slower peer may need this one for a view change."""
        with suppress(_RunFinished):
            while True:
                with suppress(Regrouped):
                    await all_gather(self, "finish", True, bool)
                    break
        self._notify_neighbours(DONE_STEP, {})

    @override
    def _raise_if_interrupted(self) -> None:
        if self._is_run_finished:
            raise _RunFinished("A peer ended its run while this peer still expected messages.")
        if not self.dropped_indices.isdisjoint(self.member_indices):
            raise _ViewChanged

    async def _run_view_change(self, step: str) -> None:
        """Agree on the outcome of every collective that a surviving peer has started.

        The latest collective that any survivor completed succeeds at all of them, and later ones
        fail. No survivor lacks an earlier result, because a collective completes only once every
        member has started it. `step` is the name of the collective that was interrupted here.
        """
        all_indices = frozenset(range(self._federation_topology.peer_count))
        previously_dropped = all_indices.difference(self.member_indices)
        agreed_status = await self._agree_on_step_status(step, previously_dropped)
        # The caller must interpret a successful collective in the view that produced it.
        self._install_view(previously_dropped)
        self._last_decided = agreed_status["begun"]
        self._last_completed = agreed_status["finished"]
        self._agreed_dropped_peers = agreed_status["dropped"]
        try:
            envelope = Envelope.from_bytes(agreed_status["outcome"])
        except ValueError as error:
            raise _make_message_error(error) from None
        self._last_result = freeze_message(envelope.message)

    async def _agree_on_step_status(self, step: str, previously_dropped: frozenset[int]) -> Message:
        """Return the merged status of all surviving peers, restarting after each new dropout.

        A status has the fields of `STEP_STATUS_SPEC`. Peers that have dropped out, other than the
        federation indices in `previously_dropped`, are recorded as lost at the collective `step`.
        """
        peer_names = self._federation_topology.peer_names
        serialised_result = Envelope(step, 0, self._last_result).to_bytes()
        while True:
            newly_dropped = sorted(self.dropped_indices - previously_dropped)
            local_status = {
                "begun": self._last_started,
                "finished": self._last_completed,
                "outcome": serialised_result,
                "dropped": self.dropped_peers | {peer_names[peer]: step for peer in newly_dropped},
            }
            self._install_view(self.dropped_indices)
            with suppress(_ViewChanged):
                merged_status = await reduce_to_leader(
                    self, VIEW_CHANGE_STEP, local_status, _merge_step_statuses, STEP_STATUS_SPEC
                )
                return await broadcast_from_leader(
                    self, VIEW_CHANGE_STEP, merged_status, STEP_STATUS_SPEC
                )

    def _install_view(self, excluded_indices: frozenset[int]) -> None:
        """Restrict the topology to the peers outside `excluded_indices`, and renumber them."""
        all_indices = range(self._federation_topology.peer_count)
        self.member_indices = tuple(peer for peer in all_indices if peer not in excluded_indices)
        self.topology = self._federation_topology.make_subgraph(self.member_indices)
        self.peer_index = self.member_indices.index(self._federation_index)
        self.neighbours = self.topology.neighbours[self.peer_index]

    def _find_abort_reason(self, dropped_indices: frozenset[int]) -> str | None:
        """Return why this peer cannot continue without `dropped_indices`, or None if it can.

        Any two sets of survivors that may continue share a peer, which prevents a split brain.
        """
        peer_names = self._federation_topology.peer_names
        peer_count = len(peer_names)
        survivors = [peer for peer in range(peer_count) if peer not in dropped_indices]
        if self._federation_index in dropped_indices:
            return "The other peers have excluded this peer from the run."
        if len(survivors) < self._quorum:
            return (
                f"{NO_QUORUM_MESSAGE}: {len(survivors)} of {peer_count}, "
                f"and `min_peers` is {self._quorum}."
            )
        if 2 * len(survivors) == peer_count and 0 in dropped_indices:
            return (
                f"{NO_QUORUM_MESSAGE}: after an even split, only the half that contains "
                f"{peer_names[0]} may continue."
            )
        try:
            self._federation_topology.make_subgraph(survivors)
        except InputError:
            return PARTITION_MESSAGE
        return None

    def _handle_dropout_notice(self, sender: int, notice: Message) -> None:
        try:
            validate_message(notice, DROPOUT_NOTICE_SPEC)
        except ValueError as error:
            raise _make_message_error(error) from None
        if not all(0 <= peer < self._federation_topology.peer_count for peer in notice["lost"]):
            raise _make_message_error("a peer index in its dropout notice is out of range")
        self._dropped_by_neighbour[sender] = frozenset(notice["lost"])
        self.drop_peers(self._dropped_by_neighbour[sender], notice["cause"])

    def _notify_neighbours(self, step: str, message: Message) -> None:
        """Send a control message to each neighbour that has not dropped out."""
        for neighbour in self._dropped_by_neighbour:
            if neighbour not in self.dropped_indices:
                self._send_envelope(neighbour, Envelope(step, self._logical_clock, message))


def _merge_step_statuses(left: Message, right: Message) -> Message:
    """Return a status with the later started collective and the later completed one."""
    latest_started = max(left, right, key=lambda status: status["begun"])
    latest_completed = max(left, right, key=lambda status: status["finished"])
    return {
        **latest_completed,
        "begun": latest_started["begun"],
        "dropped": latest_started["dropped"],
    }


def _make_message_error(reason: object) -> RunFailed:
    return RunFailed(f"A peer sent a bad message: {reason}.", Outcome.BAD_MESSAGE)
