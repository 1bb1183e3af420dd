"""Stochastic configuration networks (SCNs), grown by adding randomly drawn hidden nodes.

A candidate node is accepted if it reduces each output's squared error by a minimum fraction, which
a contraction factor r < 1 sets (inequality 5). Every choice depends only on sums over rows, so
centralised and federated training make the same choices. Equation numbers are those of Li and Ai
(2024).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...models.rvfl import Sigmoids
from .scn_objectives import SupervisedObjective

# Sums over rows, by name. The methods of `SupervisedObjective` document the keys.
type SufficientStatistics = Mapping[str, np.ndarray]

# Candidates' input weights and biases are uniform on [-scale, scale], for each of these.
CANDIDATE_SCALES = (0.5, 1, 3, 5, 7, 9, 15, 25, 50, 100, 150, 200)
# The values of 1 - r, as the contraction factor r of inequality 5 is relaxed from 0.9 towards 1.
# Data with many rows or classes need the smallest values.
CONTRACTION_MARGINS = 10.0 ** -np.arange(1, 11)
# A round's shortlist has one candidate, plus this many for each further node that it may add.
SHORTLIST_SIZE_PER_NODE = 8


class NodeSelection(NamedTuple):
    """The result of one round of growth. The field names are also message keys.

    Attributes:
        nodes: The indices of the candidates that were added, in order.
        weights: The output weights of the enlarged network, (node_count, output_count).
        errors: The training RMSE after each added node.
        damping: The factor, at most 1, by which the term of the unlabelled rows was scaled.
    """

    nodes: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    damping: float


@dataclass(frozen=True)
class ScnBuilder:
    """The hyperparameters of an SCN, and the steps of its growth that need only sums over rows.

    Attributes:
        labelled_count: The number of labelled rows, over all peers.
        max_node_count: Growth stops at this number of hidden nodes.
        ridge: The L2 penalty on the output weights.
        tolerance: Growth stops once the RMSE on the labelled rows is at most this.
        candidate_count: The number of candidates drawn at each scale in each round.
        nodes_per_round: The maximum number of nodes added from one round's candidates.
        consistency_weight: The coefficient of the term of the unlabelled rows, if there is one.
        is_damped: Whether to scale that term down where it would be unstable.
    """

    labelled_count: int
    max_node_count: int
    ridge: float
    tolerance: float
    candidate_count: int
    nodes_per_round: int
    consistency_weight: float = 1.0
    is_damped: bool = False

    def draw_candidates(self, input_count: int, rng: np.random.Generator) -> Sigmoids:
        """Draw one round's candidate nodes of `input_count` inputs from `rng`, ordered by scale."""
        layers = [
            Sigmoids.draw(input_count, self.candidate_count, rng, scale)
            for scale in CANDIDATE_SCALES
        ]
        return concatenate_layers(*layers)

    def compute_rmse(self, squared_errors: np.ndarray) -> float:
        """Return the RMSE per labelled row, given each output's sum of `squared_errors`."""
        return float(np.sqrt(max(squared_errors.sum(), 0) / self.labelled_count))

    def evaluate_candidates(
        self, candidate_statistics: SufficientStatistics, node_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Test whether each candidate would reduce the error enough, after `node_count` nodes.

        The test is inequality 5 of Li and Ai (2024), at each contraction factor r of
        `CONTRACTION_MARGINS`. `candidate_statistics` come from
        `SupervisedObjective.compute_candidate_statistics`.

        Returns:
            Whether each candidate passes for all outputs at each r, (candidate_count, r_count),
            and each candidate's gain, its reduction of the squared error, (candidate_count,).
        """
        # Without the ridge, a node that is nearly zero on every row could pass and have no effect.
        regularised_norms = candidate_statistics["norms"][:, None] + self.ridge
        gains = candidate_statistics["inner"] ** 2 / regularised_norms
        min_fractions = CONTRACTION_MARGINS * (node_count + 1) / (node_count + 2)  # 1 - r - mu
        passes = gains[:, None] >= min_fractions[:, None] * candidate_statistics["residual"]
        return np.asarray(passes.all(axis=2)), gains.sum(axis=1)

    def select_shortlist(
        self, passes: np.ndarray, gains: np.ndarray, squared_errors: np.ndarray
    ) -> np.ndarray:
        """Return the indices of a round's best candidates, best first, or none if growth is over.

        `passes` and `gains` come from `evaluate_candidates`. `squared_errors` has the current
        network's sum of squared errors for each output.
        """
        ranking = self._rank_candidates(np.arange(len(gains)), passes, gains, squared_errors)
        return ranking[: 1 + SHORTLIST_SIZE_PER_NODE * (self.nodes_per_round - 1)]

    def build_system_matrix(self, equations: SufficientStatistics) -> tuple[np.ndarray, float]:
        """Return the matrix A of the normal `equations` A w = H'T, and the damping factor used.

        A is (node_count, node_count). H is the hidden layer's output, and T the targets. The term
        of the unlabelled rows can be negative along some directions, and the mean teacher may then
        have no stable fixed point. If `is_damped`, that term is scaled by the damping factor, at
        most 1, so that it cancels at most half of the supervised term.
        """
        supervised_term = equations["gram"] + self.ridge * np.eye(len(equations["gram"]))
        if "unlabelled" not in equations:
            return supervised_term, 1.0
        unlabelled_term = self.consistency_weight * equations["unlabelled"]
        damping = 1.0
        if self.is_damped:
            whitening = np.linalg.inv(np.linalg.cholesky(supervised_term))
            whitened_term = whitening @ (unlabelled_term + unlabelled_term.T) @ whitening.T
            damping = -1 / float(np.linalg.eigvalsh(whitened_term).min(initial=-1))
        return supervised_term + damping * unlabelled_term, damping

    def solve_output_weights(self, equations: SufficientStatistics) -> np.ndarray:
        """Return the weights, (node_count, output_count), that solve the normal `equations`."""
        system_matrix, _ = self.build_system_matrix(equations)
        return np.linalg.solve(system_matrix, equations["moment"])

    def select_nodes(
        self, equations: SufficientStatistics, node_count: int, shortlist: np.ndarray
    ) -> NodeSelection:
        """Add candidates greedily, ranking the rest against the new residual after each one.

        Args:
            equations: The normal equations of the network's nodes, then the shortlisted candidates.
            node_count: The current number of nodes in the network.
            shortlist: Candidate indices from `select_shortlist`. The first is always added.
        """
        gram = equations["gram"]
        moment = equations["moment"]
        system_matrix, damping = self.build_system_matrix(equations)
        solver = IncrementalSolver(system_matrix, moment, node_count)
        node_limit = min(node_count + self.nodes_per_round, self.max_node_count)
        remaining = np.arange(len(shortlist))  # Indices into `shortlist`.
        ranking = np.zeros(1, int)  # Indices into `remaining`.
        rmse_history = []
        while len(ranking) and len(solver.node_indices) < node_limit:
            weights = solver.add_node(node_count + int(remaining[ranking[0]]))
            remaining = np.delete(remaining, ranking[0])
            # H'e and e'e for the residual e = T - Hw, from the normal equations alone.
            residual_products = moment - gram[:, solver.node_indices] @ weights
            squared_errors = equations["squares"] - np.sum(
                weights * (moment + residual_products)[solver.node_indices], axis=0
            )
            rmse_history.append(self.compute_rmse(squared_errors))
            equation_indices = node_count + remaining
            statistics = {
                "inner": residual_products[equation_indices],
                "norms": gram[equation_indices, equation_indices],
                "residual": squared_errors,
            }
            passes, gains = self.evaluate_candidates(statistics, len(solver.node_indices))
            ranking = self._rank_candidates(shortlist[remaining], passes, gains, squared_errors)

        selected_candidates = shortlist[np.array(solver.node_indices[node_count:]) - node_count]
        if damping == 1:
            weights = solver.solve_weights()
        else:
            # Recompute the damping, because only rejected candidates may have required it.
            submatrix = np.ix_(solver.node_indices, solver.node_indices)
            system_matrix, damping = self.build_system_matrix(
                {"gram": gram[submatrix], "unlabelled": equations["unlabelled"][submatrix]}
            )
            weights = np.linalg.solve(system_matrix, moment[solver.node_indices])
        return NodeSelection(selected_candidates, weights, np.array(rmse_history), damping)

    def _rank_candidates(
        self,
        candidate_indices: np.ndarray,
        passes: np.ndarray,
        gains: np.ndarray,
        squared_errors: np.ndarray,
    ) -> np.ndarray:
        """Return the positions in `candidate_indices` of the candidates that pass, best first.

        `passes` and `gains` come from `evaluate_candidates`. The order is that of Algorithm 1 of
        Li and Ai (2024): the strictest contraction factor r, then the smallest weight scale, then
        the largest gain. The result is empty once `squared_errors`, (output_count,), are within the
        tolerance.
        """
        strictest_r_indices = passes.argmax(axis=1)
        scale_indices = candidate_indices // self.candidate_count
        # Saturated nodes can tie. In float32, the index breaks the tie instead of rounding error.
        rounded_gains = gains.astype(np.float32)
        order = np.lexsort((candidate_indices, -rounded_gains, scale_indices, strictest_r_indices))
        needs_more_nodes = self.compute_rmse(squared_errors) > self.tolerance
        return order[passes[order, -1] & needs_more_nodes]


class IncrementalSolver:
    """Solves `matrix @ weights = moment` on a growing subset of nodes, in O(nodes^2) per node.

    The subset, `node_indices`, starts as the first `node_count` nodes.
    """

    def __init__(self, matrix: np.ndarray, moment: np.ndarray, node_count: int) -> None:
        self._matrix = matrix
        self._moment = moment
        self.node_indices = list(range(node_count))
        self._inverse = np.linalg.inv(matrix[:node_count, :node_count])

    def add_node(self, node_index: int) -> np.ndarray:
        """Add `node_index` by the block inverse (bordering) formula, and return the new weights."""
        column = np.append(self._inverse @ self._matrix[self.node_indices, node_index], -1)
        row = np.append(self._matrix[node_index, self.node_indices] @ self._inverse, -1)
        self.node_indices.append(node_index)
        schur_complement = -self._matrix[node_index, self.node_indices] @ column
        self._inverse = np.pad(self._inverse, (0, 1)) + np.outer(column, row / schur_complement)
        return self.solve_weights()

    def solve_weights(self) -> np.ndarray:
        """Return the solution for `node_indices`, (len(node_indices), output_count)."""
        moment = self._moment[self.node_indices]
        weights = self._inverse @ moment
        # One step of iterative refinement removes the rounding error that bordering accumulates.
        residual = moment - self._matrix[self.node_indices][:, self.node_indices] @ weights
        return weights + self._inverse @ residual


def fit_scn(
    objective: SupervisedObjective, builder: ScnBuilder, rng: np.random.Generator
) -> tuple[Sigmoids, np.ndarray]:
    """Grow an SCN for `objective` on one machine, with `builder` and candidates from `rng`.

    Returns the hidden layer and the output weights, (node_count, output_count).
    """
    hidden, weights = make_empty_network(objective)
    while len(weights) < builder.max_node_count:
        node_count = len(weights)
        candidates = builder.draw_candidates(objective.x.shape[1], rng)
        statistics = objective.compute_candidate_statistics(candidates, hidden, weights)
        passes, gains = builder.evaluate_candidates(statistics, node_count)
        shortlist = builder.select_shortlist(passes, gains, statistics["residual"])
        if not len(shortlist):
            break
        extended_layer = concatenate_layers(hidden, take_nodes(candidates, shortlist))
        equations = objective.compute_normal_equations(extended_layer)
        selection = builder.select_nodes(equations, node_count, shortlist)
        hidden = concatenate_layers(hidden, take_nodes(candidates, selection.nodes))
        weights = selection.weights
    return hidden, weights


def make_empty_network(objective: SupervisedObjective) -> tuple[Sigmoids, np.ndarray]:
    """Return a hidden layer and output weights with no nodes, shaped for `objective`."""
    hidden = Sigmoids(np.zeros((objective.x.shape[1], 0)), np.zeros(0))
    return hidden, np.zeros((0, objective.y.shape[1]))


def take_nodes(layer: Sigmoids, node_indices: np.ndarray) -> Sigmoids:
    """Return a hidden layer of the nodes of `layer` at `node_indices`."""
    return Sigmoids(layer.weights[:, node_indices], layer.biases[node_indices])


def concatenate_layers(*layers: Sigmoids) -> Sigmoids:
    """Return one hidden layer with the nodes of all `layers`, in order."""
    return Sigmoids(
        np.hstack([layer.weights for layer in layers]),
        np.hstack([layer.biases for layer in layers]),
    )
