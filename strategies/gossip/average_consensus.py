"""Average consensus: each peer computes the network-wide mean by messages to its neighbours.

The basic iteration is equations 16 and 17 of Xie, Liu, Dai and Rong (2020). The variants are
finite-time consensus, and push-sum for directed or lossy links.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Self, override

import numpy as np
from pydantic import Field

from ...communication.collectives import broadcast_from_leader, is_leader
from ...communication.topology import Topology
from ...core.errors import Outcome, RunFailed
from .channels import GossipChannel
from .iteration import StoppingCriteria, run_solver

MAX_CONSENSUS_ROUNDS = 200_000
# The default error of a mean, relative to the dispersion of the peers' values.
CONSENSUS_TOLERANCE = 1e-12
# Finite-time consensus passes over the eigenvalues at most this many times.
MAX_EIGENVALUE_SWEEPS = 3
# Eigenvalues that differ by no more than this are treated as one repeated eigenvalue.
EIGENVALUE_TOLERANCE = 1e-12

# Maps a topology and a peer index to that peer's mixing weight for each neighbour index.
# The weight of the peer itself is 1 minus their sum.
type MixingRule = Callable[[Topology, int], dict[int, float]]


def compute_max_degree_weights(topology: Topology, peer_index: int) -> dict[int, float]:
    """Return the mixing weight 1 / (1 + maximum degree) for each neighbour of `peer_index`.

    This is equation 17 of Xie et al. (2020). Erratum: the diagonal of its mixing matrix must use
    the peer's own degree in `topology`.
    """
    max_degree = max(map(len, topology.neighbours))
    return dict.fromkeys(topology.neighbours[peer_index], 1 / (1 + max_degree))


def compute_metropolis_weights(
    topology: Topology, peer_index: int, peer_weights: Sequence[float] | None = None
) -> dict[int, float]:
    """Return the Metropolis mixing weight for each neighbour of `peer_index` in `topology`.

    `peer_weights` has one entry per peer, such as its row count. Mixing then preserves the
    weighted mean and converges to it. By default, all peers have equal weight.
    """

    def get_peer_weight(index: int) -> float:
        return peer_weights[index] if peer_weights else 1

    def sum_neighbourhood_weights(index: int) -> float:
        return sum(map(get_peer_weight, (index, *topology.neighbours[index])))

    local_total = sum_neighbourhood_weights(peer_index)
    return {
        neighbour: get_peer_weight(neighbour)
        / max(local_total, sum_neighbourhood_weights(neighbour))
        for neighbour in topology.neighbours[peer_index]
    }


def build_mixing_laplacian(topology: Topology, mixing_rule: MixingRule) -> np.ndarray:
    """Return I - W, (peer_count, peer_count), for the matrix W of `mixing_rule` on `topology`."""
    edge_weights = np.zeros((topology.peer_count, topology.peer_count))
    for peer_index in range(topology.peer_count):
        weights = mixing_rule(topology, peer_index)
        edge_weights[peer_index, list(weights)] = list(weights.values())
    return np.diag(edge_weights.sum(axis=1)) - edge_weights


class AverageConsensus:
    """Repeatedly replaces each peer's value by a weighted mean over the peer's neighbourhood.

    This is equation 16 of Xie et al. (2020). Values are exchanged over `channel` and weighted by
    `mixing_rule`. The attribute `weights` is the flattened value followed by `PROBE_COUNT` probes.
    Probes are public random numbers with a network-wide mean of zero, so their magnitude measures
    the remaining consensus error, independently of the value's scale.
    """

    PROBE_COUNT = 4

    def __init__(
        self, channel: GossipChannel, mixing_rule: MixingRule = compute_metropolis_weights
    ) -> None:
        links = channel.links
        self.channel = channel
        self.mixing_weights = mixing_rule(links.topology, links.peer_index)
        self._initial_probes = _draw_probes(links.topology.peer_count)[links.peer_index]
        self.weights = self._initial_probes

    async def compute_mean(
        self, value: np.ndarray, tolerance: float = CONSENSUS_TOLERANCE
    ) -> np.ndarray:
        """Return the mean of `value` over all peers, in the shape of `value`.

        `tolerance` is the permitted error, relative to the dispersion of the peers' values.
        """
        self.weights = np.append(value, self._initial_probes)
        self.channel.reset_residual()
        self.reset_state()
        await run_solver(self, StoppingCriteria(MAX_CONSENSUS_ROUNDS, tolerance))
        return self.weights[: -self.PROBE_COUNT].reshape(value.shape)

    def reset_state(self) -> None:
        """Initialise a subclass's state from `weights`, before each mean is computed."""

    async def step(self) -> float:
        """Run one mixing round, and return the latest network-wide estimate of the consensus error.

        It is the largest absolute probe. Probes are random test values whose mean over peers is 0.
        """
        self.weights = await self.mix_values(self.weights)
        probe_error = float(np.abs(self.weights[-self.PROBE_COUNT :]).max())
        return self.channel.update_residual(probe_error)

    async def mix_values(self, local_value: np.ndarray) -> np.ndarray:
        """Exchange `local_value` with the neighbours, and return the weighted mean."""
        received = await self.channel.broadcast_value(local_value)
        return local_value + sum(
            self.mixing_weights[sender] * (value - local_value)
            for sender, value in received.items()
        )


def _draw_probes(peer_count: int) -> np.ndarray:
    """Return fixed random probes, (peer_count, PROBE_COUNT), with a mean of zero in each column."""
    probes = np.random.default_rng(0).normal(size=(peer_count, AverageConsensus.PROBE_COUNT))
    return probes - probes.mean(axis=0)


class FiniteTimeConsensus(AverageConsensus):
    """Consensus in a fixed number of rounds over `channel`, with no convergence test.

    Each round cancels the error along one of the `eigenvalues` of the mixing Laplacian.
    """

    def __init__(self, channel: GossipChannel, eigenvalues: Sequence[float]) -> None:
        super().__init__(channel)
        self.eigenvalues = eigenvalues

    @classmethod
    async def from_leader_schedule(cls, channel: GossipChannel) -> Self:
        """Return a consensus over `channel`, with eigenvalues that one peer computes for all.

        That peer is the leader, the root of the topology's spanning tree.
        """
        links = channel.links
        message = None
        if is_leader(links):
            message = {"eigenvalues": compute_eigenvalue_schedule(links.topology)}
        spec = {"eigenvalues": list[Annotated[float, Field(gt=0)]]}
        schedule = await broadcast_from_leader(links, "pace", message, spec)
        return cls(channel, schedule["eigenvalues"])

    @override
    async def compute_mean(
        self, value: np.ndarray, tolerance: float = CONSENSUS_TOLERANCE
    ) -> np.ndarray:
        """Return the mean of `value` over all peers. `tolerance` is ignored."""
        for eigenvalue in self.eigenvalues:
            value = value + (await self.mix_values(value) - value) / eigenvalue
        return value


def compute_eigenvalue_schedule(topology: Topology) -> list[float]:
    """Return the eigenvalue to cancel in each round of finite-time consensus on `topology`.

    One sweep over the distinct non-zero eigenvalues suffices in exact arithmetic. With rounding
    error, the sweep is repeated until a simulation on random test values converges. Raises
    `RunFailed` if it does not.
    """
    laplacian = build_mixing_laplacian(topology, compute_metropolis_weights)
    eigenvalues = np.linalg.eigvalsh(laplacian)
    sweep = _sort_in_leja_order(eigenvalues[1:][np.diff(eigenvalues) > EIGENVALUE_TOLERANCE])
    probes = _draw_probes(topology.peer_count)
    for sweep_count in range(1, MAX_EIGENVALUE_SWEEPS + 1):
        with np.errstate(over="ignore", invalid="ignore"):
            for eigenvalue in sweep:
                probes = probes - laplacian @ probes / eigenvalue
        if np.abs(probes).max() < CONSENSUS_TOLERANCE:
            return sweep * sweep_count
    raise RunFailed(
        "Finite-time consensus magnifies rounding errors too much on this topology. "
        "Add links to it, or leave consensus unset.",
        Outcome.DIVERGED,
    )


def _sort_in_leja_order(values: np.ndarray) -> list[float]:
    """Order positive `values` so that each maximises the product of distances to earlier ones.

    This keeps the partial products of the consensus polynomial small.
    """
    ordered = []
    log_distances = np.log(values)
    for _ in values:
        ordered.append(float(values[np.argmax(log_distances)]))
        with np.errstate(divide="ignore"):
            log_distances = log_distances + np.log(np.abs(values - ordered[-1]))
    return ordered


class PushSumConsensus(AverageConsensus):
    """Push-sum consensus, which converges over directed and lossy links.

    Each peer starts with its value and a mass of 1. In each round it divides both equally among
    itself and its out-neighbours, and value / mass converges to the mean. Messages carry
    cumulative sums, so the next message on a link makes up for a lost one.
    """

    @override
    def reset_state(self) -> None:
        self._value_and_mass = np.append(self.weights, 1.0)
        self._cumulative_sent = np.zeros_like(self._value_and_mass)
        self._cumulative_received = dict.fromkeys(
            self.channel.failure_simulator.in_neighbours, np.zeros_like(self._value_and_mass)
        )

    @override
    async def mix_values(self, local_value: np.ndarray) -> np.ndarray:
        """Run one round, and return value / mass, or `local_value` if the mass is not positive."""
        out_degree = len(self.channel.failure_simulator.out_neighbours)
        self._value_and_mass = self._value_and_mass / (1 + out_degree)
        self._cumulative_sent = self._cumulative_sent + self._value_and_mass
        received = await self.channel.broadcast_value(self._cumulative_sent)
        for sender, cumulative_sum in received.items():
            self._value_and_mass += cumulative_sum - self._cumulative_received[sender]
            self._cumulative_received[sender] = cumulative_sum
        mass = self._value_and_mass[-1]
        return self._value_and_mass[:-1] / mass if mass > 0 else local_value
