"""Byzantine-robust optimisation by trimmed-mean aggregation, and a simulated Byzantine peer."""

from typing import override

import numpy as np

from ...communication.links import Links
from ...communication.messages import Message
from .channels import GossipChannel
from .iteration import compute_relative_change
from .link_failures import NetworkConditions
from .objectives import QuadraticObjective, compute_cholesky_factor

# The proximal penalty is multiplied by this in each round, which shrinks the step size.
PENALTY_GROWTH_FACTOR = 1.05
# The standard deviation of the random values that a simulated Byzantine peer sends.
BYZANTINE_NOISE_STD = 10


class TrimmedMeanSolver:
    """Alternates a local proximal step with a trimmed mean of the neighbourhood's weights.

    The step size shrinks, so the peers reach consensus. The limit is close to the centralised
    solution of the non-faulty peers, but not equal to it.

    Args:
        channel: The channel over which neighbours exchange weights.
        objective: This peer's term of the sum to minimise.
        initial_penalty: The first proximal penalty, (node_count, node_count). It is also the
            distance metric. With a Hessian, distances are those between predictions.
        trim_count: The number of weight matrices, farthest from the median, to exclude.
    """

    def __init__(
        self,
        channel: GossipChannel,
        objective: QuadraticObjective,
        initial_penalty: np.ndarray,
        trim_count: int,
    ) -> None:
        self.channel = channel
        self.objective = objective
        self.trim_count = trim_count
        self.penalty = initial_penalty
        self.metric_factor = compute_cholesky_factor(initial_penalty).T
        self.weights = np.zeros_like(objective.linear_term)

    async def step(self) -> float:
        """Run one round, and return the network-wide maximum relative change in the weights."""
        previous_weights = self.weights
        self.penalty = PENALTY_GROWTH_FACTOR * self.penalty
        minimise = self.objective.make_minimiser(self.objective.hessian + self.penalty)
        local_weights = minimise(self.penalty @ previous_weights)

        received = await self.channel.broadcast_value(local_weights)
        candidates = np.array([local_weights, *received.values()])
        whitened = self.metric_factor @ candidates
        distances = np.linalg.norm(whitened - np.median(whitened, axis=0), axis=(1, 2))
        inlier_indices = np.argsort(distances)[: len(candidates) - self.trim_count]
        self.weights = candidates[inlier_indices].mean(axis=0)

        residual = compute_relative_change(
            self.metric_factor @ (self.weights - previous_weights),
            self.metric_factor @ previous_weights,
        )
        return self.channel.update_residual(residual)


class ByzantineChannel(GossipChannel):
    """The channel of a simulated faulty peer, which sends Gaussian noise instead of its values."""

    def __init__(self, links: Links, step: str, conditions: NetworkConditions) -> None:
        super().__init__(links, step, conditions)
        self._rng = np.random.default_rng([conditions.seed, links.peer_index])

    @override
    def encode_value(self, receiver: int, value: np.ndarray) -> Message:
        return {"value": self._rng.normal(0, BYZANTINE_NOISE_STD, value.shape)}
