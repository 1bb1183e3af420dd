"""DSCN: peers grow one stochastic configuration network together (Li and Ai, 2024, Algorithm 1)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ...communication.messages import ArraySpec, Message
from ...core.errors import Outcome, RunFailed
from ...core.threads import limit_blas_threads
from ...datasets.dataset import Dataset, concatenate_datasets
from ...models.model import Model
from ...models.network import Network
from ...models.rvfl import Sigmoids
from ..gossip.mean_teacher_admm import MeanTeacherAdmm
from ..peer import Peer, Result, Strategy, public_rng
from ..plan import Plan, StrategySettings
from ..solvers.scn import (
    NodeSelection,
    ScnBuilder,
    SufficientStatistics,
    concatenate_layers,
    fit_scn,
    make_empty_network,
    take_nodes,
)
from ..solvers.scn_objectives import SupervisedObjective
from .standardising import HorizontalSetup, StandardisedRows, standardise

DEFAULT_NODES_PER_ROUND = 25


class DscnSettings(StrategySettings):
    """The settings of `dscn`.

    Attributes:
        solver: `exact` sums the normal equations, and `paper` runs the ADMM of Li and Ai (2024).
        test: Whether a candidate node must reduce the error enough (inequality 5) on all rows
            together (`global`), or on the rows of every peer separately (`every-agent`).
        nodes: The maximum number of hidden nodes.
        ridge: The L2 penalty on the output weights.
        tolerance: The training RMSE at which growth stops.
        candidates: The number of candidates drawn at each scale in each round.
        batch: The maximum number of nodes added in one round.
        rho: The ADMM penalty, for solver=paper.
        rounds: The number of ADMM rounds after each new node, for solver=paper.
    """

    solver: Literal["exact", "paper"] = "exact"
    test: Literal["global", "every-agent"] = "global"
    nodes: int = Field(100, ge=1, le=1000)
    ridge: float = Field(10.0, ge=1e-6)
    tolerance: float = Field(1e-4, ge=0)
    candidates: int = Field(100, ge=1, le=1000)
    batch: int | None = Field(None, ge=1, le=100)
    rho: float = Field(1.0, gt=0, le=1e9)
    rounds: int = Field(20, ge=1, le=100_000)

    @property
    def has_centralised_equivalent(self) -> bool:
        """Whether every choice depends only on sums over all rows, as in centralised training."""
        return self.solver == "exact" and self.test == "global"

    @model_validator(mode="after")
    def _validate_batch(self) -> Self:
        if (self.batch or 1) > 1 and not self.has_centralised_equivalent:
            raise ValueError(
                "solver=paper and test=every-agent need each peer's own residual after every node, "
                "so they add one node at a time. Leave out batch."
            )
        return self

    def make_growth_config(self, labelled_count: int) -> ScnBuilder:
        """Return the `ScnBuilder` of these settings, for `labelled_count` rows over all peers."""
        default_nodes_per_round = DEFAULT_NODES_PER_ROUND if self.has_centralised_equivalent else 1
        return ScnBuilder(
            labelled_count=labelled_count,
            max_node_count=self.nodes,
            ridge=self.ridge,
            tolerance=self.tolerance,
            candidate_count=self.candidates,
            nodes_per_round=self.batch or default_nodes_per_round,
        )


async def train(peer: Peer, settings: DscnSettings) -> Result:
    """Run DSCN at `peer` with `settings`, and return its result."""
    setup = await standardise(peer)
    return await grow_federated_scn(peer, settings, setup, _build_supervised_objective(setup.rows))


@limit_blas_threads()
def fit_centralised(model: Model, partitions: Sequence[Dataset], plan: Plan) -> Network:
    """Return the SCN of the pooled `partitions` under `plan`, with the encoding of `model`."""
    rows = standardise_for_model(model, concatenate_datasets(partitions))
    return grow_centralised_scn(model, _build_supervised_objective(rows), plan)


async def grow_federated_scn(
    peer: Peer,
    settings: DscnSettings,
    setup: HorizontalSetup,
    objective: SupervisedObjective,
    alpha: float = 0.0,
) -> Result:
    """Add hidden nodes and re-solve the output weights with the other peers, until growth stops.

    This is Algorithm 1 of Li and Ai (2024).

    Args:
        peer: This peer.
        settings: The strategy's settings.
        setup: The shared encoding, and this peer's standardised rows.
        objective: The least-squares terms of this peer's rows.
        alpha: The decay of the teacher's moving average, if `objective` has a teacher.
    """
    row_counts = await peer.sums.total(
        "row counts", {"all": len(setup.rows.x), "labelled": len(objective.x)}
    )
    builder = settings.make_growth_config(int(row_counts["labelled"]))
    rng = public_rng(peer.plan, "candidates")
    hidden, weights = make_empty_network(objective)
    admm = MeanTeacherAdmm(peer.links, objective, builder, settings.rho, alpha)
    rmse_history = []
    damping = 1.0
    while len(weights) < settings.nodes:
        peer.report_progress("Adding nodes", len(weights) / settings.nodes)
        candidates = builder.draw_candidates(setup.encoding.width, rng)
        statistics = objective.compute_candidate_statistics(candidates, hidden, weights)
        shortlist = await _select_shortlist(peer, settings, builder, statistics, len(weights))
        if not len(shortlist):
            break
        extended_layer = concatenate_layers(hidden, take_nodes(candidates, shortlist))
        if settings.solver == "paper":  # The shortlist has exactly one candidate.
            hidden = extended_layer
            weights = await admm.solve_student_weights(hidden, settings.rounds)
            rmse_history.append(await _compute_rmse(peer, builder, objective, hidden, weights))
        else:
            equations = objective.compute_normal_equations(extended_layer)
            selection = await _select_nodes(
                peer, builder, equations, shortlist, float(row_counts["all"])
            )
            hidden = concatenate_layers(hidden, take_nodes(candidates, selection.nodes))
            weights = selection.weights
            damping = selection.damping
            rmse_history.extend(selection.errors.tolist())
    return Result(
        model=Model(setup.schema, Network(setup.encoding, hidden, weights, setup.targets)),
        outcome=Outcome.ROUND_LIMIT if settings.solver == "paper" else Outcome.CONVERGED,
        details={"nodes": len(weights), "damping": damping},
        notes=setup.notes + _build_notes(builder, rmse_history, damping),
        residual_history=tuple(rmse_history),
    )


async def _select_shortlist(
    peer: Peer,
    settings: DscnSettings,
    builder: ScnBuilder,
    statistics: SufficientStatistics,
    node_count: int,
) -> np.ndarray:
    """Return the indices of the best candidate nodes that reduce the error enough, best first.

    This is lines 7 to 17 of Algorithm 1 of Li and Ai (2024). `statistics` are this peer's candidate
    statistics, against a network of `node_count` nodes.
    """
    local_arrays = statistics
    if settings.test == "every-agent":
        local_builder = replace(builder, ridge=builder.ridge / peer.peer_count)
        passes, gains = local_builder.evaluate_candidates(statistics, node_count)
        local_arrays = {"passes": passes, "gains": gains, "residual": statistics["residual"]}

    def select_from_totals(totals: SufficientStatistics) -> Message:
        if settings.test == "every-agent":
            passes = totals["passes"] == peer.peer_count
            gains = totals["gains"]
        else:
            passes, gains = builder.evaluate_candidates(totals, node_count)
        return {"shortlist": builder.select_shortlist(passes, gains, totals["residual"])}

    spec = {"shortlist": ArraySpec((None,), np.int64)}
    decision = await peer.sums.decide(
        "candidate scores", local_arrays, select_from_totals, spec, bounds={"passes": 1}
    )
    shortlist = decision["shortlist"]
    if not np.isin(shortlist, np.arange(len(statistics["norms"]))).all():
        raise RunFailed(
            "The leader's shortlist has a candidate index that is out of range.",
            Outcome.BAD_MESSAGE,
        )
    return shortlist


async def _select_nodes(
    peer: Peer,
    builder: ScnBuilder,
    equations: SufficientStatistics,
    shortlist: np.ndarray,
    total_row_count: float,
) -> NodeSelection:
    """Sum the peers' normal `equations` once, to select nodes and solve for the weights.

    This is line 20 of Algorithm 1 of Li and Ai (2024). `equations` cover the network's nodes
    followed by the candidates of `shortlist`. `total_row_count`, over all peers, bounds the sums.
    """
    extended_node_count, output_count = equations["moment"].shape
    node_count = extended_node_count - len(shortlist)
    spec = {
        "nodes": ArraySpec((None,), np.int64),
        "weights": ArraySpec((None, output_count)),
        "errors": ArraySpec((None,)),
        "damping": float,
    }
    # Hidden outputs lie in [0, 1], and a standardised target's sum of squares is at most the row
    # count, which bounds every entry.
    decision = await peer.sums.decide(
        "normal equations",
        equations,
        lambda totals: builder.select_nodes(totals, node_count, shortlist)._asdict(),
        spec,
        bounds=2 * total_row_count,
    )
    selection = NodeSelection(**decision)
    shortlisted_count = np.isin(selection.nodes, shortlist).sum()
    if not shortlisted_count or shortlisted_count != len(selection.weights) - node_count:
        raise RunFailed(
            "The nodes that the leader selected are not from the shortlist.", Outcome.BAD_MESSAGE
        )
    return selection


async def _compute_rmse(
    peer: Peer,
    builder: ScnBuilder,
    objective: SupervisedObjective,
    hidden: Sigmoids,
    weights: np.ndarray,
) -> float:
    """Return the RMSE over all peers' labelled rows, each predicted with its peer's `weights`."""
    squared_error = np.sum((objective.y - hidden(objective.x) @ weights) ** 2)
    totals = await peer.sums.total("residual", {"residual": squared_error})
    return builder.compute_rmse(totals["residual"])


def _build_notes(
    builder: ScnBuilder, rmse_history: Sequence[float], damping: float
) -> tuple[str, ...]:
    """Return notes for the user if growth stopped early or the mean-teacher term was damped."""
    notes = []
    node_count = len(rmse_history)
    if 0 < node_count < builder.max_node_count and rmse_history[-1] > builder.tolerance:
        notes.append(f"Growth stopped at {node_count} nodes: no candidate passed the test.")
    if damping < 1:
        notes.append(f"To keep the teacher stable, its weight was multiplied by {damping:.2g}.")
    return tuple(notes)


def _build_supervised_objective(rows: StandardisedRows) -> SupervisedObjective:
    return SupervisedObjective(rows.x[rows.labelled], rows.y[rows.labelled])


def standardise_for_model(model: Model, data: Dataset) -> StandardisedRows:
    """Return the rows of `data` under the feature and target encodings of `model`."""
    network = _get_network(model)
    return StandardisedRows.from_dataset(
        data, network.encoding, network.targets, model.schema.classes
    )


def grow_centralised_scn(model: Model, objective: SupervisedObjective, plan: Plan) -> Network:
    """Return the centralised SCN for `objective` under `plan`, with the encoding of `model`.

    The centralised SCN selects its own hidden nodes. Under solver=paper or test=every-agent,
    selection depends on each peer's residual and has no centralised equivalent, so the hidden layer
    of `model` is kept and only the output weights are solved again.
    """
    settings: DscnSettings = plan.parse_settings()
    network = _get_network(model)
    builder = settings.make_growth_config(len(objective.x))
    if settings.has_centralised_equivalent:
        hidden, weights = fit_scn(objective, builder, public_rng(plan, "candidates"))
        return replace(network, hidden_layer=hidden, weights=weights)
    assert isinstance(network.hidden_layer, Sigmoids)
    equations = objective.compute_normal_equations(network.hidden_layer)
    return replace(network, weights=builder.solve_output_weights(equations))


def _get_network(model: Model) -> Network:
    assert isinstance(model.predictor, Network)
    return model.predictor


STRATEGY = Strategy(DscnSettings, train, fit_centralised)
