"""VDSSL (Xie, Liu, Dai and Rong, 2020): Laplacian-regularised RVFL on a column split.

Its first network-wide sum is the negative of the labels, so its disclosure is always `open` (no
differential privacy). Equation and line numbers refer to that paper and its VDSSL algorithm.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from ...datasets.dataset import Dataset
from ...datasets.joining import join_on_id, rename_columns
from ...datasets.labels import encode_labels
from ...datasets.schema import Schema
from ...datasets.table import Table
from ...models.encoders import StandardEncoding, compute_safe_scale
from ...models.model import Model
from ...models.network import HiddenLayer, TargetTransform
from ...models.rvfl import Sigmoids
from ...models.vertical import ModelShard, OutputHead, PartialScores, VerticalModel
from ..gossip.iteration import Solution, StoppingCriteria, run_solver
from ..laplacian_settings import LapRvflSettings
from ..peer import Peer, Result, Strategy, public_rng
from ..plan import Plan
from ..rows.standardising import count_categories, select_frequent_categories
from ..solvers.lasso import solve_lasso
from .alignment import VerticalSetup, derive_run_id, prepare_vertical_setup, sort_rows_by_id_key
from .vdssl_solvers import DualNewton, LocalProblem, solve_smooth_problem

# The lower bound on the ridge, which keeps the penalty matrix invertible when lambda is 0.
MIN_RIDGE = 1e-10
# The relative residuals at which solver=kernel and solver=paper stop.
KERNEL_TOLERANCE = 1e-9
PAPER_TOLERANCE = 1e-6


class VdsslSettings(LapRvflSettings):
    """The settings of `vdssl`. Each peer has its own hidden layer of `nodes` nodes.

    Attributes:
        solver: `kernel` uses conjugate gradients or, with l1, Newton's method on the dual.
            `paper` is the published ADMM.
        rho: The ADMM penalty, for solver=paper.
        rounds: The iteration limit.
    """

    solver: Literal["kernel", "paper"] = "kernel"
    rho: float = Field(1e-3, gt=0)
    rounds: int = Field(1000, ge=1)

    def compute_penalty_matrix(self, x: np.ndarray, hidden: HiddenLayer) -> np.ndarray:
        """Return lambda I + eta H'LH, (node_count, node_count), for one peer's `x` and `hidden`.

        H is `hidden(x)`, L is the graph Laplacian of the rows `x`, lambda is the ridge penalty, and
        eta is the weight of the graph penalty.
        """
        ridge_penalty = max(self.ridge, MIN_RIDGE) * np.eye(self.nodes)
        return ridge_penalty + self.compute_graph_penalty(x, hidden)


class SharingAdmm:
    """Vertical ADMM (VDSSL, Xie et al., 2020), in terms of the residual peer_count * y_mean - y.

    In this form only the scores of labelled rows are exchanged.

    Erratum: the paper's stopping test is satisfied far from the optimum. This one bounds the error
    of the fitted scores: its square is at most the sum over peers of g' penalty^-1 g, where g is
    a subgradient of the objective.

    Args:
        peer: This peer.
        local_problem: This peer's terms of equation 23.
        gram: H'H over all matched rows, labelled or not, (node_count, node_count).
        rho: The ADMM penalty.
    """

    def __init__(
        self, peer: Peer, local_problem: LocalProblem, gram: np.ndarray, rho: float
    ) -> None:
        self.peer = peer
        self.local_problem = local_problem
        self.gram = gram
        self.rho = rho
        self.system_matrix = gram + local_problem.penalty_matrix / rho
        self.inverse_penalty = np.linalg.inv(local_problem.penalty_matrix)
        self.weights = np.zeros((len(gram), local_problem.y.shape[1]))
        self.scaled_dual = np.zeros_like(local_problem.y)  # The paper's u.
        self.score_correction = np.zeros_like(local_problem.y)  # The paper's z_mean - y_mean - u.
        self._local_squared_error_bound = 0.0
        self._is_first_round = True

    async def step(self) -> float:
        """Run one iteration, and return a bound on the previous one's relative score error."""
        problem = self.local_problem
        rho = self.rho
        h = problem.hidden_outputs
        # Line 8.
        linear_term = self.gram @ self.weights + h.T @ self.score_correction
        self.weights = solve_lasso(
            self.system_matrix, linear_term, problem.l1_penalty / rho, self.weights
        )
        # Line 10.
        totals = await self.peer.sums.total(
            "residual",
            {
                "residual": h @ self.weights - problem.y,
                "bound": self._local_squared_error_bound,
                "size": np.sum(problem.y**2),
            },
        )
        # Line 11, which gives y_mean - z_mean.
        dual_step = (totals["residual"] - rho * self.scaled_dual) / (self.peer.peer_count + rho)
        # Line 12.
        self.scaled_dual = self.scaled_dual + dual_step
        self.score_correction = -dual_step - self.scaled_dual

        # The bound is summed in the next round, so the first round has none.
        self._local_squared_error_bound = self._compute_squared_error_bound(totals["residual"])
        if self._is_first_round:
            self._is_first_round = False
            return 1.0
        target_squared_norm = float(totals["size"]) or 1.0
        return float(np.sqrt(abs(totals["bound"]) / target_squared_norm))

    def _compute_squared_error_bound(self, residual: np.ndarray) -> float:
        """Return g' penalty^-1 g for this peer's smallest subgradient g, given the `residual`."""
        problem = self.local_problem
        l1_penalty = problem.l1_penalty
        gradient = problem.hidden_outputs.T @ residual + problem.penalty_matrix @ self.weights
        subgradient = np.where(
            self.weights == 0,
            gradient - gradient.clip(-l1_penalty, l1_penalty),
            gradient + l1_penalty * np.sign(self.weights),
        )
        return float(np.sum(subgradient * (self.inverse_penalty @ subgradient)))


async def train(peer: Peer, settings: VdsslSettings) -> Result:
    """Run VDSSL at `peer` with `settings`, and return a result with this peer's model shard."""
    setup = await prepare_vertical_setup(peer, require_all_peers=True)
    peer_index = peer.links.peer_index
    is_label_owner = peer_index == setup.alignment.label_owner
    row_indices = setup.alignment.common_row_indices
    labelled_mask = np.isin(row_indices, _get_labelled_row_indices(peer, setup))
    y = setup.y[row_indices[labelled_mask]]

    table = peer.data.features.take_rows(row_indices)
    encoding = _fit_encoding(table, setup.schema)
    targets = TargetTransform(len(setup.schema.classes))
    if is_label_owner and not setup.schema.classes:
        mean = y.mean()
        scale = compute_safe_scale(np.asarray(y.std()), mean)
        targets = TargetTransform(0, float(mean), float(scale))
    rng = public_rng(peer.plan, f"hidden {peer_index}")
    hidden = Sigmoids.draw(encoding.width, settings.nodes, rng)
    x = encoding(table)
    local_problem = LocalProblem(
        hidden_outputs=hidden(x[labelled_mask]),
        y=targets.encode_targets(y),
        penalty_matrix=settings.compute_penalty_matrix(x, hidden),
        l1_penalty=settings.l1,
    )

    initial_reduction_count = peer.sums.reduction_count
    solution = await _solve_problem(peer, settings, local_problem, x, hidden)
    reduction_count = peer.sums.reduction_count - initial_reduction_count

    head = OutputHead(None, np.array(targets.mean), targets.scale) if is_label_owner else None
    feature_map = PartialScores(encoding, hidden, solution.weights)
    run_id = await derive_run_id(peer, feature_map)
    shard = ModelShard(peer_index, run_id, feature_map, head, peer.peer_count == 1)
    notes = setup.notes
    unmatched_label_count = int(peer.data.labelled_mask[setup.alignment.row_indices].sum()) - len(y)
    if unmatched_label_count > 0:
        notes += (f"Labelled rows that some peer lacks are left out: {unmatched_label_count:,}.",)
    return Result(
        model=Model(setup.schema, shard),
        outcome=solution.outcome,
        details={"matched": len(row_indices), "sums": reduction_count},
        notes=notes,
        residual_history=solution.residual_history,
    )


def _get_labelled_row_indices(peer: Peer, setup: VerticalSetup) -> np.ndarray:
    """Return the indices of this peer's matched rows for which the label owner has a label."""
    if not setup.labelled_rows_by_party:  # There are no guests.
        return np.flatnonzero(peer.data.labelled_mask)
    # VDSSL uses only rows that all peers have, so every guest's entry is the same.
    return next(iter(setup.labelled_rows_by_party.values()))


def _fit_encoding(table: Table, schema: Schema) -> StandardEncoding:
    """Return the encoding of this peer's columns, fitted to its own `table`."""
    counts = {name: count_categories(table[name]) for name in schema.categorical_columns}
    categories = select_frequent_categories([counts])
    return StandardEncoding.from_table(table, schema.numeric_columns, categories)


async def _solve_problem(
    peer: Peer,
    settings: VdsslSettings,
    local_problem: LocalProblem,
    x: np.ndarray,
    hidden: HiddenLayer,
) -> Solution:
    """Minimise VDSSL's objective (equation 23) by `settings.solver`; return this peer's weights.

    Only ADMM uses `x`, the encoding of all matched rows, and the hidden layer `hidden`.
    """
    criteria = StoppingCriteria(
        settings.rounds, KERNEL_TOLERANCE, report_progress=peer.report_progress
    )
    if settings.solver == "paper":
        criteria = replace(criteria, tolerance=PAPER_TOLERANCE, is_round_limit_allowed=True)
        h = hidden(x)
        return await run_solver(SharingAdmm(peer, local_problem, h.T @ h, settings.rho), criteria)
    if settings.l1:
        return await run_solver(DualNewton(peer, local_problem), criteria)
    return await solve_smooth_problem(peer, local_problem, criteria)


def fit_centralised(model: Model, partitions: Sequence[Dataset], plan: Plan) -> VerticalModel:
    """Return the predictor of `model`, with weights that minimise VDSSL's objective centrally.

    It keeps the model's hidden layers, joins `partitions` on ID, and uses the settings of `plan`.
    """
    from scipy.linalg import block_diag

    predictor = model.predictor
    assert isinstance(predictor, VerticalModel)
    head = predictor.label_owner_shard.head
    assert head is not None
    settings = plan.parse_settings()
    dataset = join_on_id(partitions)
    if dataset.ids is not None:
        dataset = dataset.take_rows(sort_rows_by_id_key(dataset)[0])

    feature_maps = [
        shard.feature_map
        for shard in predictor.shards
        if isinstance(shard.feature_map, PartialScores)
    ]
    hidden_outputs = []
    penalty_matrices = []
    for feature_map, name_map in zip(feature_maps, predictor.column_name_maps, strict=True):
        x = feature_map.encoding(rename_columns(dataset.features, name_map))
        hidden_outputs.append(feature_map.hidden_layer(x[dataset.labelled_mask]))
        penalty_matrices.append(settings.compute_penalty_matrix(x, feature_map.hidden_layer))
    h = np.hstack(hidden_outputs)
    targets = TargetTransform(len(plan.classes), float(head.intercept), head.scale)
    y = targets.encode_targets(encode_labels(dataset, plan.classes)[dataset.labelled_mask])
    weights = solve_lasso(h.T @ h + block_diag(*penalty_matrices), h.T @ y, settings.l1)

    shards = tuple(
        replace(shard, feature_map=replace(feature_map, weights=shard_weights))
        for shard, feature_map, shard_weights in zip(
            predictor.shards, feature_maps, np.split(weights, len(feature_maps)), strict=True
        )
    )
    return replace(predictor, shards=shards)


STRATEGY = Strategy(VdsslSettings, train, fit_centralised)
