"""The ServerApp's state in a gossip session: the nodes' keys, topology and undelivered payloads."""

from collections import Counter, defaultdict
from collections.abc import Collection

from ...communication.topology import Topology, make_topology

# A node that misses this many consecutive rounds leaves the topology, until it replies again.
MAX_MISSED_ROUNDS = 3


class NodeRegistry:
    """The nodes of one session, connected in a topology of the type `topology_name`.

    Attributes:
        public_keys: The current X25519 public key of each initialised node.
        example_counts: The last example count above zero that each node reported.
        joined_node_ids: Every node that has sent a public key at any time in the session.
        trained_node_ids: The nodes that have trained since they sent their current key.
        missed_round_counts: For each node, its consecutive train requests with no valid reply.
        pending_payloads: Unacknowledged payloads, by receiver and then by sender. A newer payload
            replaces an older one.
        active_node_ids: The nodes in `topology`, in the order of its peer indices.
        topology: The graph of the active nodes. It is set once there is an active node.
    """

    def __init__(self, topology_name: str) -> None:
        self.public_keys: dict[int, bytes] = {}
        self.example_counts: dict[int, float] = {}
        self.joined_node_ids: set[int] = set()
        self.trained_node_ids: set[int] = set()
        self.missed_round_counts: Counter[int] = Counter()
        self.pending_payloads: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self.active_node_ids: list[int] = []
        self._topology_name = topology_name
        self._peer_indices: dict[int, int] = {}

    def update_topology(self, connected_node_ids: Collection[int]) -> None:
        """Rebuild the topology if the set of active nodes has changed, to keep it connected.

        A node is active if it is in `connected_node_ids`, is initialised, and has missed fewer
        than `MAX_MISSED_ROUNDS` rounds. If there is none, the topology is left unchanged.
        """
        node_ids = sorted(
            node_id
            for node_id in connected_node_ids
            if node_id in self.public_keys and self.missed_round_counts[node_id] < MAX_MISSED_ROUNDS
        )
        if node_ids and node_ids != self.active_node_ids:
            self.active_node_ids = node_ids
            self._peer_indices = {node_id: index for index, node_id in enumerate(node_ids)}
            self.topology = self.build_topology(node_ids)

    def build_topology(self, node_ids: Collection[int]) -> Topology:
        """Return a topology of the session's type, whose peer `i` is the `i`th of `node_ids`."""
        return make_topology(self._topology_name, [str(node_id) for node_id in node_ids])

    def get_neighbours(self, node_id: int) -> list[int]:
        """Return the node IDs of the neighbours of `node_id`. An inactive node has none."""
        if node_id not in self._peer_indices:
            return []
        neighbour_indices = self.topology.neighbours[self._peer_indices[node_id]]
        return [self.active_node_ids[index] for index in neighbour_indices]

    def get_example_count(self, node_id: int) -> float:
        """Return the example count of `node_id`, or the mean count if it has not reported one."""
        return self.example_counts.get(node_id) or self.mean_example_count

    @property
    def mean_example_count(self) -> float:
        """The mean of the reported example counts, or 1 before any is reported."""
        if not self.example_counts:
            return 1.0
        return sum(self.example_counts.values()) / len(self.example_counts)

    def remove_node(self, node_id: int) -> None:
        """Discard the key and payloads of `node_id`, which has lost its state.

        Payloads encrypted under its old key could not be decrypted once it has a new one.
        """
        self.public_keys.pop(node_id, None)
        # The node restarts from the initial arrays, which the server could subtract from a mean.
        self.trained_node_ids.discard(node_id)
        self.pending_payloads.pop(node_id, None)
        for payloads_by_sender in self.pending_payloads.values():
            payloads_by_sender.pop(node_id, None)
