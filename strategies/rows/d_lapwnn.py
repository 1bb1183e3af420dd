"""D-LapWNN: a Laplacian-regularised wavelet network on a row split, trained by zero gradient sum.

It follows the description in Xie, Liu, Dai and Rong (2020), who use it as a baseline.
"""

from collections.abc import Iterator
from functools import partial
from typing import override

from pydantic import Field

from ...models.rvfl import Wavelets
from ..gossip.iteration import Solution, StoppingCriteria, run_solver
from ..gossip.objectives import QuadraticObjective
from ..gossip.preconditioning import broadcast_step_sizes
from ..gossip.zero_gradient_sum import ZeroGradientSumSolver
from ..laplacian_settings import MAX_COEFFICIENT, HorizontalLaplacianSettings
from ..peer import Peer, Result, Strategy
from .laplacian import fit_centralised, fit_laplacian_network
from .laplacian_solvers import (
    iterate_to_convergence,
    make_channel,
    solve_by_secure_aggregation,
    solve_normal_equations,
)

# The default round limit and the tolerance of solver=paper.
PAPER_MAX_ROUNDS = 2000
PAPER_TOLERANCE = 1e-8


class DLapWnnSettings(HorizontalLaplacianSettings):
    """The settings of `d-lapwnn`. `gamma` is the step size of solver=paper."""

    gamma: float | None = Field(None, gt=0, le=MAX_COEFFICIENT)

    @override
    def iter_validation_errors(self) -> Iterator[str]:
        if not self.is_smooth:
            yield "d-lapwnn needs a Hessian, so it supports only loss=squared and l1=0. Use hdssl."
        name = self.find_non_default_setting(
            "directed", "drop", "trigger", "trim", "consensus", "fault"
        )
        if name:
            yield (
                f"d-lapwnn does not support {name}: its gradients sum to zero only if both ends of "
                "each link exchange exact values. Use hdssl."
            )
        if self.gamma and self.solver != "paper":
            yield f"gamma is for solver=paper. solver={self.solver} has no step size to set."
        yield from super().iter_validation_errors()


async def train(peer: Peer, settings: DLapWnnSettings) -> Result:
    """Run D-LapWNN at `peer` with `settings`, and return its result."""
    return await fit_laplacian_network(
        peer, settings, Wavelets.draw, partial(minimise_objective, settings=settings)
    )


async def minimise_objective(
    peer: Peer, local_objective: QuadraticObjective, settings: DLapWnnSettings
) -> Solution:
    """Minimise the sum of all peers' `local_objective`, as `peer`, by `settings.solver`."""
    if settings.solver == "exact":
        return await solve_normal_equations(peer, local_objective)
    if settings.solver == "masked":
        return await solve_by_secure_aggregation(peer, local_objective, settings)
    channel = make_channel(peer, settings)
    if settings.solver == "paper":
        # No Hessian has an eigenvalue below lambda / peer_count, so this is stable on any data.
        max_degree = max(map(len, peer.links.topology.neighbours))
        stable_gamma = settings.ridge / peer.peer_count / (1 + max_degree)
        solver = ZeroGradientSumSolver.from_scalar_gain(
            channel, local_objective, settings.gamma or stable_gamma
        )
        criteria = StoppingCriteria(
            settings.rounds or PAPER_MAX_ROUNDS,
            PAPER_TOLERANCE,
            is_round_limit_allowed=True,
            report_progress=peer.report_progress,
        )
        return await run_solver(solver, criteria)
    step_sizes = await broadcast_step_sizes(peer.links)
    solver = await ZeroGradientSumSolver.from_hessian_gains(
        channel, local_objective, step_sizes, has_reliable_links=not settings.churn
    )
    return await iterate_to_convergence(peer, solver, settings)


STRATEGY = Strategy(DLapWnnSettings, train, fit_centralised)
