"""One peer's message passing with its neighbours. It does no I/O: a runtime moves the envelopes."""

from collections import Counter, deque
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

from ..core.errors import Outcome, RunFailed
from .messages import (
    MAX_MESSAGE_BYTES,
    Envelope,
    Message,
    MessageSpec,
    count_payload_bytes,
    freeze_message,
    validate_message,
)
from .topology import Topology

# Transmits an envelope to the neighbour with the given index in the federation.
type SendCallback = Callable[[int, Envelope], None]

# A step name from another peer is truncated to this many characters in an error message.
MAX_QUOTED_STEP_LENGTH = 80


@dataclass(frozen=True)
class PendingReceive:
    """Yielded to the runtime by a peer's coroutine that is blocked on a message.

    `sender` is the federation index of the awaited neighbour, and `step` the protocol step's name.
    """

    sender: int
    step: str

    def __await__(self) -> Generator[PendingReceive]:
        yield self


class Regrouped(RunFailed):
    """A dropout aborted the collective `step`, and `Links.topology` now has only the survivors.

    Some peer may already have learned the collective's result. A caller may therefore catch this
    error and retry only if repeating the collective is safe for privacy. Otherwise the run ends.
    """

    def __init__(self, step: str) -> None:
        super().__init__(f"A peer was lost during {step!r}.", Outcome.PEER_LOST)


class Links:
    """Reliable FIFO links from the peer `peer_index` to its neighbours in `topology`.

    A runtime supplies `send_envelope`, which transmits an envelope to a neighbour, and calls
    `deliver_envelope` for each envelope that arrives.

    Attributes:
        neighbours: The indices of the adjacent peers.
        member_indices: The federation index (original index) of each peer in `topology`.
        dropped_peers: The step at which each former member dropped out, by peer name. Only
            `FaultTolerantLinks` changes this and `member_indices`.
        exchange_count: The number of communication rounds so far: the length of the longest causal
            chain of messages that this peer has taken part in.
        bytes_sent_by_step: The payload bytes that this peer has sent, by step name.
    """

    def __init__(self, topology: Topology, peer_index: int, send_envelope: SendCallback) -> None:
        self.topology = topology
        self.peer_index = peer_index
        self.neighbours = topology.neighbours[peer_index]
        self.member_indices: Sequence[int] = range(topology.peer_count)
        self.dropped_peers: dict[str, str] = {}
        self.exchange_count = 0
        self.bytes_sent_by_step: Counter[str] = Counter()
        self._send_envelope = send_envelope
        self._logical_clock = 0
        self._inbox: dict[int, deque[Envelope]] = {
            neighbour: deque() for neighbour in self.neighbours
        }

    @property
    def tolerates_dropout(self) -> bool:
        """Whether the run could continue if one more peer dropped out."""
        return False

    def deliver_envelope(self, sender: int, envelope: Envelope) -> None:
        """Queue `envelope`, which the runtime received from the neighbour `sender`."""
        self._inbox[sender].append(envelope)

    def send_message(self, receiver: int, step: str, message: Message) -> None:
        """Send a read-only copy of `message` for `step` to the neighbour `receiver`. Never blocks.

        Raises:
            LookupError: If `receiver` is not a neighbour.
            RunFailed: If the payload exceeds `MAX_MESSAGE_BYTES`.
        """
        self._require_neighbour(receiver)
        payload_bytes = count_payload_bytes(message)
        if payload_bytes > MAX_MESSAGE_BYTES:
            raise RunFailed(
                f"The message for {step!r} has {payload_bytes:,} bytes, and the limit is "
                f"{MAX_MESSAGE_BYTES:,}. Use fewer columns or a smaller model."
            )
        self.bytes_sent_by_step[step] += payload_bytes
        envelope = Envelope(step, self._logical_clock + 1, freeze_message(message))
        self.exchange_count = max(self.exchange_count, envelope.logical_clock)
        self._send_envelope(self.member_indices[receiver], envelope)

    async def receive_message(self, sender: int, step: str, spec: MessageSpec) -> Message:
        """Wait for the next message from the neighbour `sender`, and return it read-only.

        Raises:
            LookupError: If `sender` is not a neighbour.
            RunFailed: If the message is not for `step`, or does not match `spec`.
        """
        self._require_neighbour(sender)
        envelope = await self._wait_for_envelope(sender, step)
        if envelope.step != step:
            actual_step = envelope.step[:MAX_QUOTED_STEP_LENGTH]
            raise self.make_message_error(sender, step, f"it is for {actual_step!r}")
        try:
            validate_message(envelope.message, spec)
        except ValueError as error:
            raise self.make_message_error(sender, step, error) from None
        self._logical_clock = max(self._logical_clock, envelope.logical_clock)
        self.exchange_count = max(self.exchange_count, self._logical_clock)
        return freeze_message(envelope.message)

    async def exchange_messages(
        self, step: str, messages: Mapping[int, Message], spec: MessageSpec
    ) -> dict[int, Message]:
        """Send `messages`, keyed by neighbour index, and return one message from each receiver.

        The received messages must be for `step` and match `spec`.
        """
        for receiver, message in messages.items():
            self.send_message(receiver, step, message)
        return {sender: await self.receive_message(sender, step, spec) for sender in messages}

    async def run_collective(
        self, step: str, attempt: Callable[[], Awaitable[Message]], spec: MessageSpec
    ) -> Message:
        """Run a collective operation, which involves every peer and has one result at all of them.

        Args:
            step: The name of the protocol step.
            attempt: Runs this peer's side of the operation, and returns the result.
            spec: The structure of the result. `FaultTolerantLinks` uses it to validate a result
                that is recovered from another peer after a dropout.
        """
        return await attempt()

    async def finish_run(self) -> None:
        """Complete the run after this peer's last step. This is a no-op in the base class."""

    def make_message_error(self, sender: int, step: str, reason: object) -> RunFailed:
        """Return the error for a message from `sender` for `step` that is invalid for `reason`."""
        sender_name = self.topology.peer_names[sender]
        return RunFailed(
            f"{sender_name} sent a bad message for {step!r}: {reason}.", Outcome.BAD_MESSAGE
        )

    async def _wait_for_envelope(self, sender: int, step: str) -> Envelope:
        federation_index = self.member_indices[sender]
        while not self._inbox[federation_index]:
            await PendingReceive(federation_index, step)
            self._raise_if_interrupted()
        return self._inbox[federation_index].popleft()

    def _raise_if_interrupted(self) -> None:
        """Let a subclass abort a blocked receive. In this class, only the runtime can abort one."""

    def _require_neighbour(self, other_index: int) -> None:
        if other_index not in self.neighbours:
            raise LookupError(f"peer {other_index} is not a neighbour of peer {self.peer_index}")
