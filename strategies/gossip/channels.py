"""Synchronous exchange of arrays between neighbours, with distributed termination detection."""

from collections.abc import Mapping
from typing import override

import numpy as np

from ...communication.links import Links
from ...communication.messages import ArraySpec, Message, MessageSpec
from .iteration import compute_relative_change
from .link_failures import RELIABLE_NETWORK, LinkFailureSimulator, NetworkConditions

# An update is sent once its relative size exceeds this fraction of the network-wide residual.
TRIGGER_THRESHOLD = 0.1
# The largest magnitude of an entry of an update, once quantised to int8.
MAX_QUANTISED_MAGNITUDE = 127
# The fields of a suppressed update. "unit" is the quantisation scale, and "move" the int8 entries.
EMPTY_UPDATE = {"unit": 0.0, "move": np.zeros(0, np.int8)}


class GossipChannel:
    """Exchanges one array with each neighbour per round, and tracks the network-wide residual.

    Every message also carries the largest residual that its sender has received. After
    `diameter_bound` rounds all peers hold the same maximum, so they stop in the same round
    without an additional exchange.

    Args:
        links: This peer's connections to its neighbours.
        step: The protocol step name under which messages are sent.
        conditions: Simulated link failures. They affect the arrays, never the residual.
    """

    def __init__(
        self, links: Links, step: str, conditions: NetworkConditions = RELIABLE_NETWORK
    ) -> None:
        self.links = links
        self.step = step
        self.diameter_bound = compute_diameter_bound(links)
        self.failure_simulator = LinkFailureSimulator(conditions, links.topology, links.peer_index)
        self.reset_residual()

    def reset_residual(self) -> None:
        """Restart termination detection, with the residual at its maximum of 1."""
        self._round_count = 0
        self._running_max_residual = 1.0
        self.global_residual = 1.0

    async def exchange_values(self, values: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Run one round: send `values`, keyed by neighbour index, and return the arrays received.

        A received array has the shape of the one sent to that neighbour. The result omits
        neighbours whose array was not delivered because of the simulated conditions.
        """
        simulator = self.failure_simulator
        disconnected_neighbours, dropped_senders = simulator.draw_round_failures()
        for receiver in self.links.neighbours:
            message = {"worst": self._running_max_residual}
            if receiver in simulator.out_neighbours and receiver not in disconnected_neighbours:
                message = {**message, **self.encode_value(receiver, values[receiver])}
            self.links.send_message(receiver, self.step, message)

        received = {}
        for sender in self.links.neighbours:
            has_value = sender in simulator.in_neighbours and sender not in disconnected_neighbours
            value_spec = self.make_value_spec(values[sender]) if has_value else {}
            reply = await self.links.receive_message(
                sender, self.step, {"worst": float, **value_spec}
            )
            self._running_max_residual = max(self._running_max_residual, reply["worst"])
            if has_value and sender not in dropped_senders:
                received[sender] = self.decode_value(sender, reply)
        self._round_count += 1
        return received

    async def broadcast_value(self, value: np.ndarray) -> dict[int, np.ndarray]:
        """Run one round that sends `value` to every neighbour, and return the arrays received."""
        value = value.copy()
        value.flags.writeable = False  # A read-only array is not copied for each neighbour.
        return await self.exchange_values(dict.fromkeys(self.links.neighbours, value))

    async def reset_reference_values(self, values: Mapping[int, np.ndarray]) -> None:
        """Set the `values`, by neighbour index, that later delta-encoded updates are relative to.

        Solvers must call this whenever their coordinates change. It does nothing in this class,
        which sends full values.
        """

    def update_residual(self, residual: float) -> float:
        """Record the local `residual`, and return the latest maximum that all peers share.

        Call it once after each round. Residuals above 1, and NaN, count as 1.
        """
        if self._round_count % self.diameter_bound == 0:
            self.global_residual = self._running_max_residual
            self._running_max_residual = residual if residual < 1 else 1.0
        return self.global_residual

    def encode_value(self, receiver: int, value: np.ndarray) -> Message:
        """Return the message fields that transmit `value` to the neighbour `receiver`."""
        return {"value": value}

    def make_value_spec(self, template: np.ndarray) -> MessageSpec:
        """Return the spec of the fields that `encode_value` makes of an array like `template`."""
        return {"value": template}

    def decode_value(self, sender: int, message: Message) -> np.ndarray:
        """Return the array that `message`, from the neighbour `sender`, encodes."""
        return message["value"]


def compute_diameter_bound(links: Links) -> int:
    """Return an upper bound, at least 1, on the hops between two peers in `links.topology`."""
    tree = links.topology.spanning_tree
    peer_index = tree.breadth_first_order[-1]
    tree_depth = 0
    while peer_index != tree.root:
        peer_index = tree.parents[peer_index]
        tree_depth += 1
    return max(1, min(2 * tree_depth, links.topology.peer_count - 1))


class EventTriggeredChannel(GossipChannel):
    """A channel that saves bandwidth by sending only large updates, quantised to int8.

    Both ends of a link store the last transmitted value. The difference from it is sent once it
    exceeds `TRIGGER_THRESHOLD` times the network-wide residual. Quantisation error is carried
    into the next update.
    """

    def __init__(
        self, links: Links, step: str, conditions: NetworkConditions = RELIABLE_NETWORK
    ) -> None:
        super().__init__(links, step, conditions)
        self._sent_values: dict[int, np.ndarray] = {}
        self._received_values: dict[int, np.ndarray] = {}
        self._relative_update_sizes = dict.fromkeys(links.neighbours, 1.0)

    @override
    async def reset_reference_values(self, values: Mapping[int, np.ndarray]) -> None:
        """Exchange `values` at full precision, as the reference for later updates."""
        messages = {receiver: {"value": value} for receiver, value in values.items()}
        spec = next(iter(messages.values()))
        replies = await self.links.exchange_messages(self.step, messages, spec)
        self._sent_values = dict(values)
        self._received_values = {sender: reply["value"] for sender, reply in replies.items()}

    @override
    def update_residual(self, residual: float) -> float:
        # Include suppressed updates, or a round without updates would look like convergence.
        return super().update_residual(max(residual, *self._relative_update_sizes.values()))

    @override
    def encode_value(self, receiver: int, value: np.ndarray) -> Message:
        update = value - self._sent_values[receiver]
        relative_size = compute_relative_change(update, value)
        self._relative_update_sizes[receiver] = relative_size
        if relative_size <= TRIGGER_THRESHOLD * self.global_residual:
            return EMPTY_UPDATE
        scale = float(np.abs(update).max()) / MAX_QUANTISED_MAGNITUDE
        quantised_update = np.rint(update / scale).astype(np.int8)
        self._sent_values[receiver] = self._sent_values[receiver] + scale * quantised_update
        return {"unit": scale, "move": quantised_update.ravel()}

    @override
    def make_value_spec(self, template: np.ndarray) -> MessageSpec:
        return {"unit": float, "move": ArraySpec((None,), np.int8)}

    @override
    def decode_value(self, sender: int, message: Message) -> np.ndarray:
        previous_value = self._received_values[sender]
        quantised_update = message["move"]
        if quantised_update.size == previous_value.size:
            update = message["unit"] * quantised_update.reshape(previous_value.shape)
            self._received_values[sender] = previous_value + update
        elif quantised_update.size:
            raise self.links.make_message_error(
                sender,
                self.step,
                f"move has {quantised_update.size} entries, expected 0 or {previous_value.size}",
            )
        return self._received_values[sender]
