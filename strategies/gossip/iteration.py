"""The driver loop of the iterative solvers: stopping criteria, divergence check and history."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...communication.collectives import gather_and_decide
from ...communication.links import Links
from ...core.errors import Outcome, RunFailed

# Far above any valid weight, and low enough that divergence is detected before a message overflows.
DIVERGENCE_THRESHOLD = 1e30


class IterativeSolver(Protocol):
    """One peer's state in a distributed iteration. `weights` is its current iterate."""

    weights: np.ndarray

    async def step(self) -> float:
        """Update `weights` once, and return a relative residual that is the same at every peer."""
        ...


@dataclass(frozen=True)
class StoppingCriteria:
    """The conditions under which `run_solver` stops, and its progress callback.

    Attributes:
        max_rounds: The maximum number of solver steps.
        tolerance: The relative residual at or below which the solver has converged.
        is_round_limit_allowed: Whether reaching `max_rounds` returns the current iterate, as the
            papers' algorithms do. Otherwise it fails the run.
        report_progress: Called with a progress label and the completed fraction, from 0 to 1.
    """

    max_rounds: int = 20_000
    tolerance: float = 1e-8
    is_round_limit_allowed: bool = False
    report_progress: Callable[[str, float], None] = lambda stage, fraction: None


@dataclass(frozen=True)
class Solution:
    """A solver's final `weights`, the `outcome` that stopped it, and each round's residual."""

    weights: np.ndarray
    outcome: Outcome = Outcome.CONVERGED
    residual_history: tuple[float, ...] = ()


async def run_solver(solver: IterativeSolver, criteria: StoppingCriteria) -> Solution:
    """Step `solver` until `criteria` are met, and return its solution.

    Raises `RunFailed` if the weights diverge, or on reaching a round limit that is not allowed.
    """
    residuals: list[float] = []
    progress = 0.0
    while len(residuals) < criteria.max_rounds:
        residual = await solver.step()
        residuals.append(residual)
        # The negated comparison also detects NaN.
        if not np.abs(solver.weights).max(initial=0) < DIVERGENCE_THRESHOLD:
            raise RunFailed(
                f"The run diverged in round {len(residuals)}: the weights grew without bound. "
                "Leave the solver and its step at their defaults, or raise lambda.",
                Outcome.DIVERGED,
            )
        if residual <= criteria.tolerance:
            return Solution(solver.weights, Outcome.CONVERGED, tuple(residuals))
        # The fraction of the required decimal digits that have converged.
        digit_fraction = math.log(residual, criteria.tolerance) if criteria.tolerance else 0
        progress = max(progress, digit_fraction, len(residuals) / criteria.max_rounds)
        criteria.report_progress("Agreeing on the weights", progress)
    if criteria.is_round_limit_allowed:
        return Solution(solver.weights, Outcome.ROUND_LIMIT, tuple(residuals))
    raise RunFailed(
        f"The peers did not agree in {criteria.max_rounds:,} rounds: the residual is "
        f"{residuals[-1]:.1e}, and the tolerance {criteria.tolerance:.0e}. Raise rounds or lambda "
        "with `settings`, or add links to the topology.",
        Outcome.ROUND_LIMIT,
    )


def compute_relative_change(change: np.ndarray, reference: np.ndarray) -> float:
    """Return the L2 norm of `change` over that of `reference`, capped at 1. 0 / 0 is 0."""
    squared_change = float(np.vdot(change, change))
    if not squared_change:
        return 0.0
    squared_reference = float(np.vdot(reference, reference))
    return math.sqrt(squared_change / max(squared_change, squared_reference))


async def compute_max_residual(links: Links, residual: float) -> float:
    """Return the maximum of `residual` over all peers. Residuals above 1, and NaN, count as 1.

    Unlike `GossipChannel.update_residual`, this has no delay but costs a collective over `links`,
    so it suits solvers whose steps are already expensive.
    """
    capped_residual = residual if residual < 1 else 1.0
    return await gather_and_decide(links, "residual", capped_residual, float, max, float)
