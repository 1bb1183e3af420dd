"""Decentralised federated averaging: local training, then a weighted mean with the neighbours."""

from typing import override

from ..gossip.average_consensus import compute_metropolis_weights
from .strategy import RelayStrategy


class GossipAvg(RelayStrategy):
    """Decentralised FedAvg. Each node trains a local model, and averages it with its neighbours'.

    The mixing weights are Metropolis weights scaled by example count, so on a complete topology
    the result equals FedAvg's. The ClientApp needs `gossip_mod`.

    Args:
        *args: FedAvg's positional parameters.
        topology: "random", "ring", "line", "star" or "complete".
        encryption: Whether the nodes encrypt the payloads that the ServerApp relays.
        release: Whether the ServerApp gets the weighted mean of the nodes' models after the last
            round, as `Result.arrays`.
        **kwargs: FedAvg's keyword parameters.
    """

    @override
    def compute_mixing_weights(self, node_id: int) -> dict[int, float]:
        """Return the Metropolis weight of each neighbour of `node_id`, by node ID."""
        registry = self.node_registry
        node_ids = registry.active_node_ids
        example_counts = list(map(registry.get_example_count, node_ids))
        weights_by_index = compute_metropolis_weights(
            registry.topology, node_ids.index(node_id), example_counts
        )
        return {node_ids[index]: weight for index, weight in weights_by_index.items()}
