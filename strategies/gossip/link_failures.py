"""Simulation of directed, intermittent and lossy links on top of reliable connections.

Failures are drawn from the public seed. Both ends of a link make the same draws, so neither
waits for a value that is not sent, and every runtime simulates the same failures.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...communication.topology import Edge, Topology, iter_breadth_first


@dataclass(frozen=True)
class NetworkConditions:
    """The parameters of a simulated unreliable network.

    Attributes:
        is_directed: Whether links are made one-way, as far as strong connectivity permits.
        link_failure_probability: The probability that a link is down, both ways, in a round.
        message_loss_probability: The probability that one value is lost in transit.
        seed: The public seed of link directions and failures.
    """

    is_directed: bool = False
    link_failure_probability: float = 0.0
    message_loss_probability: float = 0.0
    seed: int = 0

    def get_arcs(self, topology: Topology) -> frozenset[Edge]:
        """Return each (sender, receiver) pair of `topology` that can carry values."""
        return _build_arcs(topology, self.is_directed, self.seed)


RELIABLE_NETWORK = NetworkConditions()


class LinkFailureSimulator:
    """Draws the failures, under `conditions`, of the links of `peer_index` in `topology`.

    The peer can send values to `out_neighbours`, and receive values from `in_neighbours`.
    """

    def __init__(self, conditions: NetworkConditions, topology: Topology, peer_index: int) -> None:
        arcs = conditions.get_arcs(topology)
        neighbours = topology.neighbours[peer_index]
        self.out_neighbours = [index for index in neighbours if (peer_index, index) in arcs]
        self.in_neighbours = [index for index in neighbours if (index, peer_index) in arcs]
        self._conditions = conditions
        self._peer_index = peer_index
        self._link_rngs: dict[int, np.random.Generator] = {}
        if conditions.link_failure_probability or conditions.message_loss_probability:
            for neighbour in neighbours:
                link = sorted((peer_index, neighbour))
                self._link_rngs[neighbour] = np.random.default_rng([conditions.seed, *link])

    def draw_round_failures(self) -> tuple[set[int], set[int]]:
        """Return the neighbours whose link is down this round, and those whose value is lost."""
        disconnected_neighbours = set()
        dropped_senders = set()
        for neighbour, rng in self._link_rngs.items():
            # One draw for the link's failure, then one for the loss of the value from each end:
            # first the end with the higher peer index.
            link_draw, higher_end_draw, lower_end_draw = rng.random(3).tolist()
            if link_draw < self._conditions.link_failure_probability:
                disconnected_neighbours.add(neighbour)
            loss_draw = lower_end_draw if neighbour < self._peer_index else higher_end_draw
            if loss_draw < self._conditions.message_loss_probability:
                dropped_senders.add(neighbour)
        return disconnected_neighbours, dropped_senders


@lru_cache(maxsize=4)
def _build_arcs(topology: Topology, is_directed: bool, seed: int) -> frozenset[Edge]:
    """Return the (sender, receiver) pairs of `topology`.

    If `is_directed`, each edge loses one random direction, provided another path replaces it.
    """
    successors = [set(neighbours) for neighbours in topology.neighbours]
    if is_directed:
        rng = np.random.default_rng(seed)
        for edge_index in rng.permutation(len(topology.edges)):
            first, second = rng.permutation(topology.edges[edge_index]).tolist()
            for sender, receiver in (first, second), (second, first):
                successors[sender].remove(receiver)
                reachable = iter_breadth_first(successors, sender)
                if any(receiver in successors[peer_index] for peer_index, _ in reachable):
                    break
                successors[sender].add(receiver)
    return frozenset(
        (sender, receiver) for sender, receivers in enumerate(successors) for receiver in receivers
    )
