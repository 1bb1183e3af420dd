"""The solvers of HDSSL and D-LapWNN other than the published ones.

Each `solve_*` coroutine runs at every peer, and minimises the sum of the peers' local objectives.

The leader is the peer at the root of the topology's spanning tree.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ...communication.aggregation import Arrays
from ...communication.collectives import broadcast_from_leader, is_leader
from ...communication.messages import Message
from ...core.errors import InputError
from ...models.numerics import pack_lower_triangle, unpack_lower_triangle
from ..gossip.average_consensus import (
    AverageConsensus,
    FiniteTimeConsensus,
    PushSumConsensus,
    compute_max_degree_weights,
    compute_metropolis_weights,
)
from ..gossip.channels import EventTriggeredChannel, GossipChannel
from ..gossip.consensus_admm import AveragingOperations, ConsensusAdmm
from ..gossip.decentralised_admm import DecentralisedAdmm
from ..gossip.iteration import (
    IterativeSolver,
    Solution,
    StoppingCriteria,
    compute_max_residual,
    run_solver,
)
from ..gossip.objectives import QuadraticObjective
from ..gossip.preconditioning import broadcast_step_sizes, compute_averaged_hessians
from ..gossip.trimmed_mean import ByzantineChannel, TrimmedMeanSolver
from ..laplacian_settings import HorizontalLaplacianSettings
from ..peer import Peer
from .laplacian import get_faulty_peers

# The round limits that apply if the setting `rounds` is unset.
GOSSIP_MAX_ROUNDS = 20_000
CONSENSUS_ADMM_MAX_ROUNDS = 2000
TRIMMED_MEAN_MAX_ROUNDS = 200

SMOOTH_TOLERANCE = 1e-8
# Tighter, because terms at non-smooth points dominate the residual's scale and mask other errors.
NONSMOOTH_TOLERANCE = 1e-10
TRIMMED_MEAN_TOLERANCE = 1e-3

# The relaxation of decentralised ADMM, and its value with a non-smooth objective or `trigger`.
DEFAULT_RELAXATION = 0.9
REDUCED_RELAXATION = 0.8
# With `trigger`, the rounds of Hessian averaging are divided by this, or they would dominate the
# bytes sent.
TRIGGER_AVERAGING_DIVISOR = 3


async def solve_by_decentralised_admm(
    peer: Peer, local_objective: QuadraticObjective, settings: HorizontalLaplacianSettings
) -> Solution:
    """Minimise the sum of `local_objective` by ADMM between `peer` and its neighbours.

    Communication is event-triggered if `settings.trigger`.
    """
    step_sizes = await broadcast_step_sizes(peer.links)
    channel_class = GossipChannel
    relaxation = DEFAULT_RELAXATION if settings.is_smooth else REDUCED_RELAXATION
    if settings.trigger:
        averaging_rounds = math.ceil(step_sizes.averaging_rounds / TRIGGER_AVERAGING_DIVISOR)
        step_sizes = replace(step_sizes, averaging_rounds=averaging_rounds)
        channel_class = EventTriggeredChannel
        relaxation = REDUCED_RELAXATION
    channel = make_channel(peer, settings, channel_class)
    solver = DecentralisedAdmm(channel, local_objective, step_sizes, relaxation)
    return await iterate_to_convergence(peer, solver, settings)


async def solve_by_consensus_admm(
    peer: Peer, local_objective: QuadraticObjective, settings: HorizontalLaplacianSettings
) -> Solution:
    """Minimise the sum of `local_objective` by consensus ADMM.

    `peer` computes each mean by the average consensus algorithm that `settings` select.
    """
    consensus = await make_consensus(peer, settings)
    averaging = AveragingOperations(
        compute_mean=lambda _step, value: consensus.compute_mean(value),
        sync_residual=partial(compute_max_residual, peer.links),
    )
    solver = ConsensusAdmm(averaging, local_objective)
    return await iterate_to_convergence(peer, solver, settings, CONSENSUS_ADMM_MAX_ROUNDS)


async def solve_by_secure_aggregation(
    peer: Peer, local_objective: QuadraticObjective, settings: HorizontalLaplacianSettings
) -> Solution:
    """Minimise the sum of `local_objective` by consensus ADMM, within `settings.rounds`.

    Each mean is computed by `peer.sums`, which masks the peers' values if encryption is on.
    """

    async def compute_mean(step: str, value: np.ndarray) -> np.ndarray:
        totals = await peer.sums.total(step, {"value": value})
        return totals["value"] / peer.peer_count

    async def broadcast_leader_residual(residual: float) -> float:
        message = {"residual": residual} if is_leader(peer.links) else None
        received = await broadcast_from_leader(peer.links, "residual", message, {"residual": float})
        return received["residual"]

    averaging = AveragingOperations(compute_mean, broadcast_leader_residual)
    solver = ConsensusAdmm(averaging, local_objective)
    return await iterate_to_convergence(peer, solver, settings, CONSENSUS_ADMM_MAX_ROUNDS)


async def solve_normal_equations(peer: Peer, local_objective: QuadraticObjective) -> Solution:
    """Return the exact minimiser of the sum of all peers' `local_objective`.

    `peer.sums` adds the Hessians and linear terms once, and one peer solves for all.
    """

    def solve_from_totals(totals: Arrays) -> Message:
        # Use the mean objective, because `local_objective` has 1 / peer_count of the L1 penalty.
        mean_objective = local_objective.with_quadratic_terms(
            unpack_lower_triangle(totals["a"]) / peer.peer_count, totals["b"] / peer.peer_count
        )
        return {"weights": mean_objective.find_minimum()}

    arrays = {"a": pack_lower_triangle(local_objective.hessian), "b": local_objective.linear_term}
    spec = {"weights": local_objective.linear_term}
    decision = await peer.sums.decide("normal equations", arrays, solve_from_totals, spec)
    return Solution(decision["weights"])


async def solve_by_trimmed_mean(
    peer: Peer, local_objective: QuadraticObjective, settings: HorizontalLaplacianSettings
) -> Solution:
    """Approximately minimise the sum of `local_objective`, despite `settings.trim` faulty peers.

    `peer` returns its own weights rather than the leader's, because the leader may be faulty.
    """
    links = peer.links
    trim_count = settings.trim or 0
    min_degree = 2 * trim_count + 1
    for name, neighbours in zip(links.topology.peer_names, links.topology.neighbours, strict=True):
        if len(neighbours) < min_degree:
            raise InputError(
                f"With trim={trim_count} each peer needs {min_degree} neighbours, to outnumber the "
                f"faulty ones, and {name} has {len(neighbours)}. Use `topology=complete`, or add "
                "links."
            )
    step_sizes = await broadcast_step_sizes(links)
    hessians = await compute_averaged_hessians(links, local_objective, step_sizes.averaging_rounds)
    is_faulty = links.peer_index in get_faulty_peers(settings, peer.peer_count)
    channel_class = ByzantineChannel if is_faulty and settings.fault == "garbage" else GossipChannel
    channel = make_channel(peer, settings, channel_class)
    solver = TrimmedMeanSolver(channel, local_objective, hessians.local_hessian, trim_count)
    criteria = StoppingCriteria(
        settings.rounds or TRIMMED_MEAN_MAX_ROUNDS,
        TRIMMED_MEAN_TOLERANCE,
        is_round_limit_allowed=True,
        report_progress=peer.report_progress,
    )
    return await run_solver(solver, criteria)


async def iterate_to_convergence(
    peer: Peer,
    solver: IterativeSolver,
    settings: HorizontalLaplacianSettings,
    default_max_rounds: int = GOSSIP_MAX_ROUNDS,
) -> Solution:
    """Run `solver` at `peer` to convergence, and return the solution with the leader's weights.

    The peers' iterates agree only to the tolerance, so the leader (the spanning tree's root)
    broadcasts its weights to make all models identical. The run fails after `settings.rounds`
    rounds, or `default_max_rounds` if that is unset.
    """
    criteria = StoppingCriteria(
        settings.rounds or default_max_rounds,
        SMOOTH_TOLERANCE if settings.is_smooth else NONSMOOTH_TOLERANCE,
        report_progress=peer.report_progress,
    )
    solution = await run_solver(solver, criteria)
    spec = {"weights": solution.weights}
    message = {"weights": solution.weights} if is_leader(peer.links) else None
    received = await broadcast_from_leader(peer.links, "model", message, spec)
    return replace(solution, weights=received["weights"])


def make_channel(
    peer: Peer,
    settings: HorizontalLaplacianSettings,
    channel_class: type[GossipChannel] = GossipChannel,
) -> GossipChannel:
    """Return a `channel_class` on the links of `peer`, with the link failures of `settings`."""
    conditions = settings.make_network_conditions(peer.plan.public_seed)
    return channel_class(peer.links, "weights", conditions)


async def make_consensus(peer: Peer, settings: HorizontalLaplacianSettings) -> AverageConsensus:
    """Return the average consensus algorithm that `settings` select, on the links of `peer`.

    The default is push-sum on directed or lossy links, and otherwise the maximum-degree weights
    of Xie et al. (2020), equation 17.
    """
    channel = make_channel(peer, settings)
    if settings.consensus == "finite-time":
        return await FiniteTimeConsensus.from_leader_schedule(channel)
    if settings.consensus == "push-sum" or settings.directed or settings.drop:
        return PushSumConsensus(channel)
    if settings.consensus == "metropolis":
        return AverageConsensus(channel, compute_metropolis_weights)
    return AverageConsensus(channel, compute_max_degree_weights)
