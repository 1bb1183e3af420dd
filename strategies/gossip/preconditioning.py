"""Step sizes and per-link preconditioners, which approximate the mean of the peers' Hessians.

No scalar penalty suits Hessians whose eigenvalues span many orders of magnitude. With a matrix
penalty, the convergence rate depends on the topology alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ...communication.collectives import broadcast_from_leader, is_leader
from ...communication.links import Links
from ...communication.topology import Topology
from ...models.numerics import pack_lower_triangle, unpack_lower_triangle
from .average_consensus import build_mixing_laplacian, compute_metropolis_weights
from .channels import compute_diameter_bound
from .objectives import NonsmoothObjective, QuadraticObjective

# Hessians are averaged for this multiple of the mixing time, which is 1 / spectral gap rounds.
MIXING_TIME_FRACTION = 0.3
MAX_AVERAGING_ROUNDS = 300
# The ratio of each interval between penalty updates to the previous interval.
PENALTY_UPDATE_INTERVAL_GROWTH = 1.1


@dataclass(frozen=True)
class AveragedHessians:
    """Matrices, each (node_count, node_count), after some rounds of averaging with neighbours.

    Attributes:
        local_hessian: Replaces this peer's Hessian. Averaging preserves the sum over all peers,
            and therefore the minimiser.
        link_preconditioners: By neighbour index, a matrix that both ends of the link share.
    """

    local_hessian: np.ndarray
    link_preconditioners: dict[int, np.ndarray]


@dataclass(frozen=True)
class StepSizes:
    """Solver parameters that depend only on the topology, which is public.

    Attributes:
        averaging_rounds: The number of rounds for which to average the Hessians.
        penalty_scale: The factor from a link's preconditioner to its ADMM penalty.
        spectral_gap: The smallest non-zero eigenvalue of the Metropolis Laplacian, capped at 1.
            One averaging round removes this fraction of the slowest mode of consensus error.
    """

    averaging_rounds: int
    penalty_scale: float
    spectral_gap: float


async def broadcast_step_sizes(links: Links) -> StepSizes:
    """Return the step sizes for `links.topology`, which the leader computes and broadcasts.

    The leader is the root of the topology's spanning tree.
    """
    spec = {
        "rounds": Annotated[int, Field(ge=1, le=MAX_AVERAGING_ROUNDS)],
        "penalty": Annotated[float, Field(gt=0)],
        "mixing": Annotated[float, Field(gt=0, le=1)],
    }
    message = None
    if is_leader(links):
        step_sizes = _compute_step_sizes(links.topology, compute_diameter_bound(links))
        message = {
            "rounds": step_sizes.averaging_rounds,
            "penalty": step_sizes.penalty_scale,
            "mixing": step_sizes.spectral_gap,
        }
    received = await broadcast_from_leader(links, "pace", message, spec)
    return StepSizes(received["rounds"], received["penalty"], received["mixing"])


def _compute_step_sizes(topology: Topology, diameter_bound: int) -> StepSizes:
    """Return the step sizes for `topology`, with peers at most `diameter_bound` hops apart."""
    metropolis_laplacian = build_mixing_laplacian(topology, compute_metropolis_weights)
    spectral_gap = float(np.linalg.eigvalsh(metropolis_laplacian)[1])
    averaging_rounds = max(diameter_bound, math.ceil(MIXING_TIME_FRACTION / spectral_gap))

    laplacian = build_mixing_laplacian(topology, _make_unit_weights)
    degrees = np.diag(laplacian)
    # The smallest non-zero eigenvalue of the topology's normalised Laplacian.
    normalised_gap = np.linalg.eigvalsh(laplacian / np.sqrt(np.outer(degrees, degrees)))[1]
    return StepSizes(
        averaging_rounds=min(averaging_rounds, MAX_AVERAGING_ROUNDS),
        penalty_scale=float(1 / (degrees.mean() * math.sqrt(normalised_gap))),
        spectral_gap=min(spectral_gap, 1.0),
    )


def _make_unit_weights(topology: Topology, peer_index: int) -> dict[int, float]:
    return dict.fromkeys(topology.neighbours[peer_index], 1.0)


async def compute_averaged_hessians(
    links: Links, objective: QuadraticObjective, round_count: int
) -> AveragedHessians:
    """Average the Hessian and preconditioner of `objective` with the neighbours in `links`.

    `round_count`, at least 1, is the number of rounds of Metropolis averaging.
    """
    mixing_weights = compute_metropolis_weights(links.topology, links.peer_index)
    triangles = {"curvature": pack_lower_triangle(objective.hessian)}
    preconditioner_key = "curvature"
    preconditioner = objective.update_preconditioner()
    if preconditioner is not None:
        preconditioner_key = "guide"
        triangles[preconditioner_key] = pack_lower_triangle(preconditioner)

    sent = triangles
    received = {}
    for _ in range(round_count):
        sent = triangles
        received = await links.exchange_messages(
            "curvature", dict.fromkeys(mixing_weights, sent), sent
        )
        triangles = {}
        for key, triangle in sent.items():
            triangles[key] = triangle + sum(
                weight * (received[neighbour][key] - triangle)
                for neighbour, weight in mixing_weights.items()
            )

    # Both ends of a link have the last round's two messages, so they compute the same mean.
    link_preconditioners = {}
    for neighbour in mixing_weights:
        link_sum = sent[preconditioner_key] + received[neighbour][preconditioner_key]
        link_preconditioners[neighbour] = unpack_lower_triangle(link_sum) / 2
    return AveragedHessians(unpack_lower_triangle(triangles["curvature"]), link_preconditioners)


def iter_penalty_update_steps(
    objective: QuadraticObjective, first_interval: float
) -> Iterator[int]:
    """Yield the step numbers at which to recompute the penalty: none if `objective` is smooth.

    Intervals grow geometrically from `first_interval` steps, so that ADMM can converge.
    """
    if not isinstance(objective, NonsmoothObjective):
        return
    step = 0
    interval = first_interval
    while True:
        step += round(interval)
        interval *= PENALTY_UPDATE_INTERVAL_GROWTH
        yield step
