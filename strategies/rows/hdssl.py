"""HDSSL (Xie, Liu, Dai and Rong, 2020): Laplacian-regularised RVFL on a row split, by ADMM."""

from collections.abc import Iterator
from functools import partial
from typing import override

import numpy as np
from pydantic import Field

from ...models.rvfl import Sigmoids
from ..gossip.average_consensus import AverageConsensus
from ..gossip.iteration import (
    Solution,
    StoppingCriteria,
    compute_max_residual,
    compute_relative_change,
    run_solver,
)
from ..gossip.objectives import QuadraticObjective
from ..laplacian_settings import MAX_COEFFICIENT, HorizontalLaplacianSettings
from ..peer import Peer, Result, Strategy
from .laplacian import fit_centralised, fit_laplacian_network
from .laplacian_solvers import (
    make_consensus,
    solve_by_consensus_admm,
    solve_by_decentralised_admm,
    solve_by_secure_aggregation,
    solve_by_trimmed_mean,
    solve_normal_equations,
)

# The default round limit and the tolerance of solver=paper.
PAPER_MAX_ROUNDS = 30
PAPER_TOLERANCE = 1e-7
# The tolerance of the average consensus inside each round of solver=paper.
PAPER_CONSENSUS_TOLERANCE = 1e-8


class HdsslSettings(HorizontalLaplacianSettings):
    """The settings of `hdssl`.

    Attributes:
        scale: Hidden weights and biases are uniform on [-scale, scale].
        rho: The ADMM penalty of solver=paper. By default it is lambda, or l1 if lambda is 0.
    """

    scale: float = Field(1.0, gt=0, le=1000)
    rho: float | None = Field(None, gt=0, le=MAX_COEFFICIENT)

    @override
    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        if self.rho and self.solver != "paper":
            yield f"rho is for solver=paper. solver={self.solver} has no ADMM penalty to set."


class HdsslAdmm:
    """Consensus ADMM as in Algorithm 1 (equation 22) of Xie et al. (2020).

    The attribute `weights` is the consensus variable z. Errata: P_i, the matrix of peer i's local
    update, has rho I where the paper prints lambda I. The dual update subtracts z, as in equation
    22 and unlike equation 21. The stopping test uses the dual residual too.

    Args:
        consensus: Computes the means over all peers.
        local_objective: This peer's term of equation 18, with 1 / peer_count of the ridge.
        ridge: The total L2 penalty, lambda.
        rho: The ADMM penalty.
    """

    def __init__(
        self,
        consensus: AverageConsensus,
        local_objective: QuadraticObjective,
        ridge: float,
        rho: float,
    ) -> None:
        self.consensus = consensus
        self.ridge = ridge
        self.rho = rho
        self.peer_count = consensus.channel.links.topology.peer_count
        # The algorithm applies the ridge in the z update, so remove this peer's fraction from P_i.
        identity = np.eye(len(local_objective.hessian))
        self._minimise_local_objective = local_objective.make_minimiser(
            local_objective.hessian + (rho - ridge / self.peer_count) * identity
        )
        self.weights = np.zeros_like(local_objective.linear_term)
        self.dual_variable = np.zeros_like(local_objective.linear_term)

    async def step(self) -> float:
        """Update the local weights w, the consensus z and the dual variable r once.

        Returns the largest relative primal or dual residual of any peer.
        """
        rho = self.rho
        previous_z = self.weights
        w = self._minimise_local_objective(rho * previous_z - self.dual_variable)
        w_mean, r_mean = await self.consensus.compute_mean(
            np.array([w, self.dual_variable]), PAPER_CONSENSUS_TOLERANCE
        )
        z = self.peer_count / (self.ridge + self.peer_count * rho) * (rho * w_mean + r_mean)
        self.dual_variable = self.dual_variable + rho * (w - z)
        self.weights = z

        primal_residual = compute_relative_change(w - z, z)
        dual_residual = compute_relative_change(z - previous_z, z)
        return await compute_max_residual(
            self.consensus.channel.links, max(primal_residual, dual_residual)
        )


async def train(peer: Peer, settings: HdsslSettings) -> Result:
    """Run HDSSL at `peer` with `settings`, and return its result."""
    draw_hidden_layer = partial(Sigmoids.draw, scale=settings.scale)
    return await fit_laplacian_network(
        peer, settings, draw_hidden_layer, partial(minimise_objective, settings=settings)
    )


async def minimise_objective(
    peer: Peer, local_objective: QuadraticObjective, settings: HdsslSettings
) -> Solution:
    """Minimise the sum of all peers' `local_objective`, as `peer`, by the solver of `settings`."""
    if settings.solver == "exact":
        return await solve_normal_equations(peer, local_objective)
    if settings.solver == "masked":
        return await solve_by_secure_aggregation(peer, local_objective, settings)
    if settings.solver == "paper":
        rho = settings.rho or settings.ridge or settings.l1
        consensus = await make_consensus(peer, settings)
        solver = HdsslAdmm(consensus, local_objective, settings.ridge, rho)
        criteria = StoppingCriteria(
            settings.rounds or PAPER_MAX_ROUNDS,
            PAPER_TOLERANCE,
            is_round_limit_allowed=True,
            report_progress=peer.report_progress,
        )
        return await run_solver(solver, criteria)
    if settings.trim is not None:
        return await solve_by_trimmed_mean(peer, local_objective, settings)
    if settings.directed or settings.consensus:
        return await solve_by_consensus_admm(peer, local_objective, settings)
    return await solve_by_decentralised_admm(peer, local_objective, settings)


STRATEGY = Strategy(HdsslSettings, train, fit_centralised)
