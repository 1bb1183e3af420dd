"""Global-consensus ADMM with Anderson acceleration. It communicates by network-wide means."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from ...models.numerics import pack_lower_triangle, unpack_lower_triangle
from .iteration import compute_relative_change
from .objectives import QuadraticObjective, compute_cholesky_factor
from .preconditioning import iter_penalty_update_steps

ANDERSON_HISTORY_LENGTH = 10
# Relative and absolute terms that regularise the diagonal of Anderson's Gram matrix.
ANDERSON_RELATIVE_RIDGE = 1e-8
ANDERSON_ABSOLUTE_RIDGE = 1e-200
# An accelerated step is rejected if the residual grows by more than this factor.
MAX_RESIDUAL_GROWTH = 2
# The weight of the multipliers in the denominator of the relative residual. It keeps that
# denominator positive when the solution is zero.
MULTIPLIER_SCALE_WEIGHT = 1e-6
# Steps before the first penalty update, for a non-smooth objective.
FIRST_PENALTY_UPDATE_INTERVAL = 15


@dataclass(frozen=True)
class AveragingOperations:
    """The two collective operations that `ConsensusAdmm` needs.

    Attributes:
        compute_mean: Maps a step name and a local array to the array's mean over all peers.
        sync_residual: Maps a local residual to one that is bit-identical at every peer.
    """

    compute_mean: Callable[[str, np.ndarray], Awaitable[np.ndarray]]
    sync_residual: Callable[[float], Awaitable[float]]


@dataclass(frozen=True)
class AndersonIterate:
    """The result of one unaccelerated ADMM step. Arrays are (node_count, output_count).

    Attributes:
        state: This peer's state after the step.
        mean_state: The mean of `state` over all peers.
        change: The step's change to this peer's state.
        residual: The relative residual, which is identical at every peer.
    """

    state: np.ndarray
    mean_state: np.ndarray
    change: np.ndarray
    residual: float


class ConsensusAdmm:
    """Minimises the sum of the peers' `objective` subject to w_i = z, using `averaging`.

    w_i is peer i's `weights`, and z is the consensus variable. The penalty matrix FF', with F the
    `penalty_factor`, is the peers' mean preconditioner, and their mean Hessian replaces each local
    Hessian. `state` is F'z plus this peer's scaled multiplier, so its mean over all peers,
    `mean_state`, is F'z. Anderson acceleration takes as the next state the affine combination of
    recent states whose combined change has the smallest norm over all peers.
    """

    def __init__(self, averaging: AveragingOperations, objective: QuadraticObjective) -> None:
        self.averaging = averaging
        self.objective = objective
        self.weights = np.zeros_like(objective.linear_term)
        self.state = np.zeros_like(objective.linear_term)
        self.mean_state = np.zeros_like(objective.linear_term)
        self.penalty_factor = np.zeros_like(objective.hessian)
        self.iterates: deque[AndersonIterate] = deque(maxlen=ANDERSON_HISTORY_LENGTH)
        self.change_gram_matrix = np.zeros((0, 0))
        self._step_count = 0
        self._next_penalty_update: int | None = 0
        self._penalty_update_steps = iter_penalty_update_steps(
            objective, FIRST_PENALTY_UPDATE_INTERVAL
        )

    async def step(self) -> float:
        """Run one accelerated ADMM iteration, and return the relative residual."""
        if self._step_count == self._next_penalty_update:
            await self._update_penalty()
        self._step_count += 1
        self.weights = self._minimise(self.penalty_factor @ (2 * self.mean_state - self.state))
        change = self.penalty_factor.T @ self.weights - self.mean_state
        iterate, change_products = await self._average_iterate(self.state + change, change)

        previous = self.iterates[-1] if len(self.iterates) > 1 else None
        if previous and iterate.residual > MAX_RESIDUAL_GROWTH * previous.residual:
            # The extrapolation overshot a non-smooth point, so restart from the last plain step.
            self.state = previous.state
            self.mean_state = previous.mean_state
            self.iterates.clear()
        else:
            self._apply_anderson_acceleration(iterate, change_products)
        return iterate.residual

    async def _average_iterate(
        self, state: np.ndarray, change: np.ndarray
    ) -> tuple[AndersonIterate, np.ndarray]:
        """Average this peer's new `state` over all peers, in one collective operation.

        `change` is the step's change to the state. Both are (node_count, output_count). Returns the
        new iterate, and the peers' mean inner product of `change` with the change of each of
        `iterates` and, last, with itself.
        """
        changes = [*(iterate.change for iterate in self.iterates), change]
        local_products = [np.vdot(change, other_change) for other_change in changes]
        local_values = np.append(state, [np.vdot(state, state), *local_products])
        mean_values = await self.averaging.compute_mean("weights", local_values)
        mean_state = mean_values[: state.size].reshape(state.shape)
        mean_squared_norm = mean_values[state.size]
        change_products = mean_values[state.size + 1 :]

        squared_change = abs(change_products[-1]) + np.sum((mean_state - self.mean_state) ** 2)
        squared_scale = np.sum(mean_state**2) + MULTIPLIER_SCALE_WEIGHT * abs(mean_squared_norm)
        residual = await self.averaging.sync_residual(
            compute_relative_change(np.sqrt(squared_change), np.sqrt(squared_scale))
        )
        return AndersonIterate(state, mean_state, change, residual), change_products

    def _apply_anderson_acceleration(
        self, iterate: AndersonIterate, change_products: np.ndarray
    ) -> None:
        """Append `iterate` to the history, and set `state` and `mean_state` by extrapolation.

        `change_products`, from `_average_iterate`, is the new row of the changes' Gram matrix.
        """
        history_length = len(self.iterates)
        gram = np.pad(self.change_gram_matrix[:history_length, :history_length], (0, 1))
        gram[-1] = change_products
        gram[:, -1] = change_products
        gram = gram[-ANDERSON_HISTORY_LENGTH:, -ANDERSON_HISTORY_LENGTH:]
        self.change_gram_matrix = gram
        self.iterates.append(iterate)

        ridge = ANDERSON_RELATIVE_RIDGE * np.abs(np.diag(gram)) + ANDERSON_ABSOLUTE_RIDGE
        coefficients = np.linalg.solve(gram + np.diag(ridge), np.ones(len(gram)))
        coefficients /= coefficients.sum()
        self.state = np.tensordot(coefficients, [past.state for past in self.iterates], 1)
        self.mean_state = np.tensordot(coefficients, [past.mean_state for past in self.iterates], 1)

    async def _update_penalty(self) -> None:
        """Recompute the penalty, and transform `state` to keep the consensus and multipliers."""
        matrices = self.objective.hessian, self.objective.update_preconditioner()
        triangles = [pack_lower_triangle(matrix) for matrix in matrices if matrix is not None]
        mean_triangles = await self.averaging.compute_mean("curvature", np.array(triangles))
        mean_hessian = unpack_lower_triangle(mean_triangles[0])
        penalty = unpack_lower_triangle(mean_triangles[-1])

        old_factor = self.penalty_factor
        self.penalty_factor = compute_cholesky_factor(penalty)
        if self._step_count:
            multiplier = old_factor @ (self.state - self.mean_state)
            z = np.linalg.solve(old_factor.T, self.mean_state)
            self.mean_state = self.penalty_factor.T @ z
            self.state = self.mean_state + np.linalg.solve(self.penalty_factor, multiplier)
        self._minimise = self.objective.make_minimiser(mean_hessian + penalty)
        self.iterates.clear()
        self._next_penalty_update = next(self._penalty_update_steps, None)
