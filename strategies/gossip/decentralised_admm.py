"""Decentralised ADMM between neighbours, with a penalty matrix on each link."""

import math

import numpy as np

from .channels import GossipChannel
from .iteration import compute_relative_change
from .objectives import QuadraticObjective, compute_cholesky_factor
from .preconditioning import StepSizes, compute_averaged_hessians, iter_penalty_update_steps

# For a non-smooth objective, the first penalty update comes after
# max(MIN_PENALTY_UPDATE_INTERVAL, PENALTY_UPDATE_INTERVAL_FACTOR / sqrt(spectral gap)) steps.
MIN_PENALTY_UPDATE_INTERVAL = 30
PENALTY_UPDATE_INTERVAL_FACTOR = 10


class DecentralisedAdmm:
    """Relaxed ADMM for the constraints F w_i = F w_j, where F'F is the penalty of link i-j.

    w_i is peer i's `weights`. `link_targets[k]` is the point towards which the penalty of this
    peer's k-th link pulls F w: the mean of F w at the link's two ends, minus the link's scaled
    multiplier. A target is unchanged in a round in which its update is lost, so links may fail at
    random.

    Args:
        channel: The channel over which neighbours exchange reflected targets.
        objective: This peer's term of the sum to minimise.
        step_sizes: Parameters derived from the topology.
        relaxation: The fraction, between 0 and 1, of each target update that is applied.
    """

    def __init__(
        self,
        channel: GossipChannel,
        objective: QuadraticObjective,
        step_sizes: StepSizes,
        relaxation: float,
    ) -> None:
        self.channel = channel
        self.objective = objective
        self.step_sizes = step_sizes
        self.relaxation = relaxation
        # Under a piecewise linear loss the weights oscillate. A proximal term towards their
        # moving average damps the oscillation.
        sqrt_spectral_gap = math.sqrt(step_sizes.spectral_gap)
        self.damping = sqrt_spectral_gap / 2 if objective.has_piecewise_linear_loss else 0.0
        self.weights = np.zeros_like(objective.linear_term)
        self.weights_moving_average = np.zeros_like(objective.linear_term)

        neighbours = channel.links.neighbours
        self.link_indices = {neighbour: index for index, neighbour in enumerate(neighbours)}
        self.link_targets = np.zeros((len(neighbours), *self.weights.shape))
        self.target_changes = np.full_like(self.link_targets, math.inf)
        self.penalty_factors = np.zeros((len(neighbours), *objective.hessian.shape))

        self._step_count = 0
        self._next_penalty_update: int | None = 0
        self._penalty_update_steps = iter_penalty_update_steps(
            objective,
            max(MIN_PENALTY_UPDATE_INTERVAL, PENALTY_UPDATE_INTERVAL_FACTOR / sqrt_spectral_gap),
        )

    async def step(self) -> float:
        """Run one ADMM iteration with the neighbours, and return the network-wide residual."""
        if self._step_count == self._next_penalty_update:
            await self._update_penalties()
        self._step_count += 1
        damping_targets = self.penalty_factors @ self.weights_moving_average
        targets = self.link_targets + self.damping * damping_targets
        self.weights = self._minimise(np.sum(self.penalty_factors.mT @ targets, axis=0))
        deviation = self.weights - self.weights_moving_average
        self.weights_moving_average = self.weights_moving_average + self.damping / 2 * deviation

        received = await self.channel.exchange_values(self._compute_reflected_targets())
        for neighbour, reflected_target in received.items():
            index = self.link_indices[neighbour]
            self.target_changes[index] = reflected_target - self.link_targets[index]
            self.link_targets[index] += self.relaxation * self.target_changes[index]
        return self.channel.update_residual(
            compute_relative_change(self.target_changes, self.link_targets)
        )

    def _compute_reflected_targets(self) -> dict[int, np.ndarray]:
        """Return each link's reflected target, shaped as `weights`, by the neighbour's peer index.

        For link k, it is `2 * penalty_factors[k] @ weights - link_targets[k]`.
        """
        reflected_targets = 2 * (self.penalty_factors @ self.weights) - self.link_targets
        return dict(zip(self.link_indices, reflected_targets, strict=True))

    async def _update_penalties(self) -> None:
        """Recompute each link's ADMM penalty matrix from the averaged Hessians.

        `link_targets` is transformed so that the unscaled Lagrange multipliers do not change.
        """
        hessians = await compute_averaged_hessians(
            self.channel.links, self.objective, self.step_sizes.averaging_rounds
        )
        scaled_multipliers = self.link_targets - self.penalty_factors @ self.weights
        multipliers = self.penalty_factors.mT @ scaled_multipliers
        penalties = [
            self.step_sizes.penalty_scale * preconditioner
            for preconditioner in hessians.link_preconditioners.values()
        ]
        self.penalty_factors = np.array(
            [compute_cholesky_factor(penalty).T for penalty in penalties]
        )
        scaled_multipliers = np.linalg.solve(self.penalty_factors.mT, multipliers)
        self.link_targets = self.penalty_factors @ self.weights + scaled_multipliers
        self._minimise = self.objective.make_minimiser(
            hessians.local_hessian + (1 + self.damping) * sum(penalties)
        )
        self._next_penalty_update = next(self._penalty_update_steps, None)
        await self.channel.reset_reference_values(self._compute_reflected_targets())
