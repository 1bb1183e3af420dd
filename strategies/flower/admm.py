"""Relaxed edge-based ADMM, which tolerates lost and late messages (Bastianello et al. 2021).

A node has an auxiliary variable u for each of its edges. In each round, the node

1. trains its model x to minimise its loss + mu/2 |x - mean of its auxiliary variables|^2,
2. sends each neighbour the reflection 2x - u, with the u of the edge to that neighbour, and
3. sets each u to (1 - RELAXATION) u + RELAXATION * the reflection received on that edge.
"""

import math
from typing import Any, override

from ...core.errors import InputError
from .strategy import RelayStrategy

# 0.5 gives standard ADMM. Any value below 1 converges.
RELAXATION = 0.8


class GossipADMM(RelayStrategy):
    """Decentralised ADMM. On a convex loss, every node's model converges to the centralised one.

    The ClientApp needs `gossip_mod`. As under FedProx, it must add to its mean loss
    `config["proximal-mu"]` / 2 times the squared distance from the arrays that it received.

    Args:
        *args: FedAvg's positional parameters.
        proximal_mu: The value of `config["proximal-mu"]` at a node with the mean example count and
            the mean number of neighbours. It affects the convergence rate, but not the solution.
        **kwargs: GossipAvg's keyword parameters.
    """

    is_admm = True

    def __init__(self, *args: Any, proximal_mu: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 < proximal_mu < math.inf:
            raise InputError(f"`proximal_mu` must be above 0, not {proximal_mu}.")
        self.proximal_mu = proximal_mu

    @override
    def compute_mixing_weights(self, node_id: int) -> dict[int, float]:
        """Return `RELAXATION` for each neighbour of `node_id`."""
        return dict.fromkeys(self.node_registry.get_neighbours(node_id), RELAXATION)

    @override
    def make_node_config(self, node_id: int) -> dict[str, float]:
        """Return the `proximal-mu` of `node_id`, scaled so that all edges have the same penalty.

        The centralised loss weights each node's mean loss by its example count. The node's
        coefficient is therefore proportional to its degree divided by its example count.
        """
        registry = self.node_registry
        degree = len(registry.get_neighbours(node_id))
        if degree:
            total_degree = 2 * len(registry.topology.edges)
            relative_degree = degree * len(registry.active_node_ids) / total_degree
        else:
            relative_degree = 1
        example_count = registry.get_example_count(node_id)
        node_mu = self.proximal_mu * relative_degree * registry.mean_example_count / example_count
        return {"proximal-mu": node_mu}
