"""The zero-gradient-sum algorithm for distributed minimisation, which D-LapWNN uses."""

import math
from typing import Self

import numpy as np

from ...models.numerics import pack_lower_triangle, unpack_lower_triangle
from .average_consensus import compute_metropolis_weights
from .channels import GossipChannel
from .objectives import QuadraticObjective, compute_cholesky_factor
from .preconditioning import StepSizes, compute_averaged_hessians


class ZeroGradientSumSolver:
    """Drives the peers' weights to consensus while their gradients sum to zero.

    Each peer starts at its local minimiser, and the two ends of a link change their gradients by
    opposite amounts. At consensus the weights therefore minimise the sum of the objectives.

    Args:
        channel: The channel over which neighbours exchange weights.
        objective: This peer's term of the sum to minimise.
        gains: By neighbour index, the matrix, (node_count, node_count), that maps a difference
            in weights to a change in gradient. Both ends of a link must use the same one.
        momentum: The heavy-ball coefficient, from 0 to 1.
    """

    def __init__(
        self,
        channel: GossipChannel,
        objective: QuadraticObjective,
        gains: dict[int, np.ndarray],
        momentum: float = 0.0,
    ) -> None:
        self.channel = channel
        self.gains = gains
        self.momentum = momentum
        self._minimise = objective.make_minimiser(objective.hessian)
        self.gradient = np.zeros_like(objective.linear_term)
        self.velocity = np.zeros_like(objective.linear_term)
        self.weights = self._minimise(self.gradient)
        self._squared_link_errors = dict.fromkeys(gains, math.inf)
        self._total_gain = np.asarray(sum(gains.values()))

    @classmethod
    def from_scalar_gain(
        cls, channel: GossipChannel, objective: QuadraticObjective, gamma: float
    ) -> Self:
        """Return a solver with the published update, w_i += `gamma` H_i^-1 sum(w_j - w_i).

        w_i is this peer's weights, H_i is the Hessian of `objective`, and the sum is over the
        neighbours j in `channel`.
        """
        gains = dict.fromkeys(channel.links.neighbours, gamma * np.eye(len(objective.hessian)))
        return cls(channel, objective, gains)

    @classmethod
    async def from_hessian_gains(
        cls,
        channel: GossipChannel,
        objective: QuadraticObjective,
        step_sizes: StepSizes,
        has_reliable_links: bool,
    ) -> Self:
        """Return a preconditioned solver of `objective` over `channel`.

        A link's gain is its Metropolis weight times the harmonic mean of its two ends' Hessians,
        so neither end overshoots. `step_sizes` sets the rounds of Hessian averaging and the
        momentum. Momentum is stable, and so is used, only if `has_reliable_links`.
        """
        links = channel.links
        mixing_weights = compute_metropolis_weights(links.topology, links.peer_index)
        hessians = await compute_averaged_hessians(links, objective, step_sizes.averaging_rounds)
        hessian = hessians.local_hessian
        message = {"curvature": pack_lower_triangle(hessian)}
        replies = await links.exchange_messages(
            "curvature", dict.fromkeys(mixing_weights, message), message
        )
        gains = {}
        for neighbour, weight in mixing_weights.items():
            neighbour_hessian = unpack_lower_triangle(replies[neighbour]["curvature"])
            gains[neighbour] = weight * _compute_harmonic_mean(hessian, neighbour_hessian)
        momentum = (1 - math.sqrt(step_sizes.spectral_gap / 2)) ** 2 if has_reliable_links else 0.0
        return cls(channel, QuadraticObjective(hessian, objective.linear_term), gains, momentum)

    async def step(self) -> float:
        """Run one round, and return the network-wide maximum relative consensus error."""
        self.velocity = self.momentum * self.velocity
        received = await self.channel.broadcast_value(self.weights)
        for neighbour, neighbour_weights in received.items():
            difference = neighbour_weights - self.weights
            gradient_change = self.gains[neighbour] @ difference
            self.velocity += gradient_change
            self._squared_link_errors[neighbour] = abs(float(np.vdot(gradient_change, difference)))
        self.gradient = self.gradient + self.velocity
        previous_weights = self.weights
        self.weights = self._minimise(self.gradient)

        # Include the step: with momentum, neighbours' weights can coincide before convergence.
        squared_step = abs(float(np.vdot(self.velocity, self.weights - previous_weights)))
        squared_error = sum(self._squared_link_errors.values()) + squared_step
        squared_norm = float(np.vdot(self.weights, self._total_gain @ self.weights))
        residual = 0.0
        if squared_error:
            residual = math.sqrt(squared_error / max(squared_error, squared_norm))
        return self.channel.update_residual(residual)


def _compute_harmonic_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 2 inverse(inverse(`first`) + inverse(`second`)) for positive definite matrices.

    The computation is symmetric in its arguments, so both ends of a link get the same result.
    """
    factor = compute_cholesky_factor(first + second)
    product = np.linalg.solve(factor, first).T @ np.linalg.solve(factor, second)
    return product + product.T
