"""The settings that HDSSL, D-LapWNN and VDSSL share, and validation of their combinations."""

from collections.abc import Iterator
from typing import Literal, Self, override

import numpy as np
from pydantic import Field, model_validator

from ..models.network import HiddenLayer
from .gossip.link_failures import NetworkConditions
from .plan import StrategySettings
from .solvers.graph_laplacian import GraphType, compute_laplacian_term

# The upper limit on the objective's coefficients, which keeps their products far from overflow.
MAX_COEFFICIENT = 1e12
# The settings that apply only to solvers that exchange values between neighbours.
NETWORK_SETTING_NAMES = ("consensus", "directed", "churn", "drop", "trigger", "trim")


class LapRvflSettings(StrategySettings):
    """The settings of the Laplacian-regularised RVFL objective, for row and column splits.

    Attributes:
        nodes: The number of hidden nodes.
        ridge: The L2 penalty, which users set as `lambda`.
        l1: The L1 penalty.
        eta: The coefficient of the graph Laplacian penalty.
        graph: The type of similarity graph over a peer's rows.
        sigma: The bandwidth of the Gaussian similarity. By default, sqrt(feature_count).
        neighbours: The number of nearest neighbours of each row in a sparse graph.
    """

    nodes: int = Field(50, ge=1, le=4000)
    ridge: float = Field(1.0, ge=0, le=MAX_COEFFICIENT, alias="lambda")
    l1: float = Field(0.0, ge=0, le=MAX_COEFFICIENT)
    eta: float = Field(1e-4, ge=0, le=MAX_COEFFICIENT)
    graph: GraphType = "auto"
    sigma: float | None = Field(None, gt=0)
    neighbours: int = Field(10, ge=1, le=100)

    def compute_graph_penalty(self, x: np.ndarray, hidden: HiddenLayer) -> np.ndarray:
        """Return eta H'LH, (node_count, node_count).

        H is the output of `hidden` for the rows `x`, (row_count, feature_count), and L is the
        normalised Laplacian of their similarity graph.
        """
        if not (self.eta and x.size):
            return np.zeros((self.nodes, self.nodes))
        return self.eta * compute_laplacian_term(x, hidden, self.graph, self.sigma, self.neighbours)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if message := next(self.iter_validation_errors(), None):
            raise ValueError(message)
        return self

    def iter_validation_errors(self) -> Iterator[str]:
        """Yield a message for each unsupported combination of settings. The first is reported."""
        if not self.ridge and not self.l1:
            yield "lambda can be 0 only with l1 above 0: otherwise the solution is not unique."


class HorizontalLaplacianSettings(LapRvflSettings):
    """The settings that HDSSL and D-LapWNN share.

    Attributes:
        solver: `gossip` iterates between neighbours, `masked` iterates by secure aggregation,
            `paper` is the published algorithm, and `exact` sums the normal equations once.
        rounds: The iteration limit. The default depends on the solver.
        loss: The loss on labelled rows.
        delta: The residual at which the Huber loss changes from quadratic to linear.
        consensus: The average consensus algorithm, for solvers that use one.
        directed: Whether to simulate one-way links.
        churn: The simulated probability that a link is down in a round.
        drop: The simulated probability that a value is lost.
        trigger: Whether to send only large updates, quantised (event-triggered communication).
        trim: If set, aggregate by a trimmed mean that excludes this many outlying peers.
        faulty: The number of peers that simulate a fault.
        fault: `flipped` corrupts a faulty peer's labels, and `garbage` makes it send noise.
    """

    solver: Literal["gossip", "masked", "paper", "exact"] = "gossip"
    rounds: int | None = Field(None, ge=1)
    loss: Literal["squared", "huber", "hinge"] = "squared"
    delta: float = Field(1.0, gt=0, le=MAX_COEFFICIENT)

    consensus: Literal["max-degree", "metropolis", "push-sum", "finite-time"] | None = None
    directed: bool = False
    churn: float = Field(0.0, ge=0, le=0.9)
    drop: float = Field(0.0, ge=0, le=0.9)
    trigger: bool = False
    trim: int | None = Field(None, ge=0)
    faulty: int = Field(0, ge=0)
    fault: Literal["flipped", "garbage"] = "flipped"

    @property
    def is_smooth(self) -> bool:
        """Whether the objective is quadratic: the squared loss, with no L1 penalty."""
        return self.loss == "squared" and not self.l1

    def make_network_conditions(self, seed: int) -> NetworkConditions:
        """Return the simulated network conditions, with failures drawn from the public `seed`."""
        return NetworkConditions(self.directed, self.churn, self.drop, seed)

    def find_non_default_setting(self, *names: str) -> str | None:
        """Return the first of the settings `names` that differs from its default, or None."""
        fields = type(self).model_fields
        return next((name for name in names if getattr(self, name) != fields[name].default), None)

    @override
    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        if self.find_non_default_setting("delta") and self.loss != "huber":
            yield "delta is the width of the Huber loss. Set loss=huber too."
        yield from self._iter_solver_errors()
        yield from self._iter_network_errors()
        yield from self._iter_fault_tolerance_errors()

    def _iter_solver_errors(self) -> Iterator[str]:
        if self.solver == "exact" and self.loss != "squared":
            yield f"solver=exact sums normal equations, and loss={self.loss} has none."
        name = self.find_non_default_setting(*NETWORK_SETTING_NAMES)
        if name and self.solver in ("exact", "masked"):
            yield f"solver={self.solver} sums along a fixed tree, so {name} needs solver=gossip."
        name = self.find_non_default_setting("trigger", "trim")
        if name and self.solver == "paper":
            yield f"{name} is not supported by solver=paper. Use solver=gossip."

    def _iter_network_errors(self) -> Iterator[str]:
        name = self.find_non_default_setting("directed", "churn", "drop")
        if name and self.consensus == "finite-time":
            yield (
                "consensus=finite-time needs links that are fixed and two-way, "
                f"so it cannot be combined with {name}."
            )
        name = self.find_non_default_setting("directed", "drop")
        if name and self.consensus not in (None, "push-sum"):
            yield (
                f"With {name}, consensus={self.consensus} does not converge to the mean. "
                "Use consensus=push-sum."
            )
        if self.trigger and self.drop:
            yield "trigger sends each update only once, so it cannot be combined with drop."
        name = self.find_non_default_setting("directed", "consensus", "trim")
        if name and self.trigger:
            yield f"trigger applies to ADMM between neighbours, but {name} selects another solver."

    def _iter_fault_tolerance_errors(self) -> Iterator[str]:
        name = self.find_non_default_setting("consensus", "directed", "churn", "drop")
        if name and self.trim is not None:
            yield f"trim needs a value from every neighbour in every round, which {name} prevents."
        if self.trim is not None and not self.is_smooth:
            yield "trim supports only the squared loss with no L1 penalty: loss=squared and l1=0."
        if self.find_non_default_setting("fault") and not self.faulty:
            yield f"fault={self.fault} has no effect with faulty=0. Set faulty to 1 or more."
        if self.fault == "garbage" and self.trim is None:
            yield (
                "With fault=garbage, the solver cannot converge without trimming. Set trim to the "
                "number of faulty peers, or to 0 to see plain averaging fail."
            )
