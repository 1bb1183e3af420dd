"""Fast solvers of VDSSL's objective, which exchange only sums over the labelled rows.

The objective is equation 23 of Xie, Liu, Dai and Rong (2020).
"""

from dataclasses import dataclass, replace

import numpy as np

from ...communication.aggregation import Arrays
from ...communication.messages import ArraySpec, Message
from ...models.numerics import pack_lower_triangle, unpack_lower_triangle
from ..gossip.iteration import Solution, StoppingCriteria, run_solver
from ..gossip.objectives import compute_cholesky_factor
from ..peer import Peer, public_rng
from ..solvers.lasso import solve_lasso

# The preconditioner's sketch has this many rows for each hidden node, within these limits.
SKETCH_ROWS_PER_NODE = 2
MIN_SKETCH_ROWS = 1000
MAX_SKETCH_ROWS = 2000

# The tolerance of the conjugate gradient solve for each Newton direction.
NEWTON_DIRECTION_TOLERANCE = 1e-10
MAX_LINE_SEARCH_STEPS = 40
# A step has overshot if the slope after it is below minus this fraction of the initial slope.
OVERSHOOT_SLOPE_FRACTION = 1e-3
# Gradients below this fraction of the initial gradient norm are treated as rounding error.
GRADIENT_ROUNDING_TOLERANCE = 1e-12
# After each proximal problem, the proximal weight is divided by this factor, down to a minimum
# that is relative to the L1 penalty.
PROXIMAL_WEIGHT_REDUCTION_FACTOR = 5
MIN_RELATIVE_PROXIMAL_WEIGHT = 1e-4


@dataclass(frozen=True)
class LocalProblem:
    """One peer's terms of |sum(H w) - y|^2 / 2 + sum(w'Pw / 2 + l1 |w|), with sums over peers.

    Attributes:
        hidden_outputs: H on the labelled rows, (labelled_count, node_count).
        y: The targets, (labelled_count, output_count). They are zero except at the label owner,
            so the sum of the peers' H w - y is the residual.
        penalty_matrix: P, (node_count, node_count).
        l1_penalty: The coefficient l1 of the L1 norm.
    """

    hidden_outputs: np.ndarray
    y: np.ndarray
    penalty_matrix: np.ndarray
    l1_penalty: float


class ConjugateGradients:
    """Preconditioned conjugate gradients for (I + F'F) v = F't, with F split by columns.

    The preconditioner is I - F' (I + K)^-1 F, where K is the sum of the peers' kernels F_i F_i'.
    With few rows it is the exact inverse, so one step suffices. With many rows it uses a sketch of
    F, which adds rows into buckets with random signs.

    Args:
        peer: This peer. The attribute `weights` holds its rows of v.
        features: This peer's columns of F, (row_count, local_column_count).
        targets: t, (row_count, output_count), which is the same at every peer.
        node_count: The number of hidden nodes at each peer, which sets the size of the sketch.
    """

    def __init__(
        self, peer: Peer, features: np.ndarray, targets: np.ndarray, node_count: int
    ) -> None:
        self.peer = peer
        self.features = features
        self.sketch = _build_sketch(peer, features, node_count)
        self.residual = features.T @ targets
        self.weights = np.zeros_like(self.residual)
        self.direction = np.zeros_like(self.residual)
        # F p and p'p for the search direction p, summed over all peers.
        self.direction_scores = np.zeros_like(targets)
        self.direction_squared_norm = np.zeros(targets.shape[1])
        # Each step's r'z for the residual r and preconditioned residual z, (output_count,).
        self.residual_product_history: list[np.ndarray] = []
        self._inverse_kernel_factor = np.zeros(0)  # Set only where the kernel system is solved.

    async def step(self) -> float:
        """Run one iteration, and return the largest relative residual norm of any output."""
        r = self.residual
        p = self.direction
        z = r - self.sketch.T @ await self._solve_kernel_system(self.sketch @ r)
        totals = await self.peer.sums.total(
            "direction",
            {
                "scores": self.features @ z,
                "gz": _compute_column_products(r, z),
                "zz": _compute_column_products(z, z),
                "zp": _compute_column_products(z, p),
            },
        )
        residual_product = totals["gz"]
        beta = 0.0
        if self.residual_product_history:
            beta = _divide_or_zero(residual_product, self.residual_product_history[-1])
        self.residual_product_history.append(residual_product)

        self.direction = z + beta * p
        self.direction_scores = totals["scores"] + beta * self.direction_scores
        self.direction_squared_norm = (
            totals["zz"] + 2 * beta * totals["zp"] + beta**2 * self.direction_squared_norm
        )
        curvature = self.direction_squared_norm + _compute_column_products(
            self.direction_scores, self.direction_scores
        )
        step_length = _divide_or_zero(residual_product, curvature)
        self.weights = self.weights + step_length * self.direction
        self.residual = r - step_length * (self.direction + self.features.T @ self.direction_scores)

        reduction = _divide_or_zero(np.abs(residual_product), self.residual_product_history[0])
        return float(np.sqrt(reduction).max())

    async def _solve_kernel_system(self, local_scores: np.ndarray) -> np.ndarray:
        """Return (I + K)^-1 times the sum of `local_scores` over all peers.

        The first call also sums the kernel K, which the coordinating peer factorises and stores.
        """

        def solve_from_totals(totals: Arrays) -> Message:
            if "kernel" in totals:
                kernel = unpack_lower_triangle(totals["kernel"])
                factor = compute_cholesky_factor(kernel + np.eye(len(kernel)))
                self._inverse_kernel_factor = np.linalg.inv(factor)
            inverse_factor = self._inverse_kernel_factor
            return {"solved": inverse_factor.T @ (inverse_factor @ totals["scores"])}

        arrays = {"scores": local_scores}
        if not self.residual_product_history:
            arrays["kernel"] = pack_lower_triangle(self.sketch @ self.sketch.T)
        spec = {"solved": local_scores}
        decision = await self.peer.sums.decide("kernel", arrays, solve_from_totals, spec)
        return decision["solved"]


def _build_sketch(peer: Peer, features: np.ndarray, node_count: int) -> np.ndarray:
    """Return `features` with its rows added into buckets, or unchanged if it has few rows.

    The random signs come from the public seed, so all peers apply the same projection.
    """
    unclipped_count = SKETCH_ROWS_PER_NODE * node_count * peer.peer_count
    bucket_count = int(np.clip(unclipped_count, MIN_SKETCH_ROWS, MAX_SKETCH_ROWS))
    row_count, column_count = features.shape
    if row_count <= bucket_count:
        return features
    signs = public_rng(peer.plan, "sketch").choice([-1.0, 1.0], (row_count, 1))
    sketch = np.zeros((bucket_count, column_count))
    np.add.at(sketch, np.arange(row_count) % bucket_count, signs * features)
    return sketch


async def solve_smooth_problem(
    peer: Peer, local_problem: LocalProblem, criteria: StoppingCriteria
) -> Solution:
    """Return the weights of `peer` for a `local_problem` with no L1 penalty.

    Conjugate gradients run until `criteria` are met, in coordinates that whiten the penalty.
    """
    whitening = np.linalg.inv(compute_cholesky_factor(local_problem.penalty_matrix)).T
    # At zero weights the residual is -y, so this sum gives every peer the targets.
    totals = await peer.sums.total("residual", {"residual": -local_problem.y})
    y = -totals["residual"]
    solver = ConjugateGradients(peer, local_problem.hidden_outputs @ whitening, y, len(whitening))
    solution = await run_solver(solver, criteria)
    return replace(solution, weights=whitening @ solution.weights)


@dataclass(frozen=True)
class DualEvaluation:
    """The state of a proximal problem at one dual point. It is the same at every peer.

    Attributes:
        gradient: The gradient of the dual objective, (labelled_count, output_count).
        overshoot_mask: For each output, whether the line search step passed the maximum.
        gradient_norm: The L2 norm of `gradient`.
        proximal_distance: The distance of all peers' weights from the proximal centre, times the
            square root of the proximal weight.
    """

    gradient: np.ndarray
    overshoot_mask: np.ndarray
    gradient_norm: float
    proximal_distance: float


class DualNewton:
    """Solves a `local_problem` with an L1 penalty at `peer`, by the proximal point method.

    Newton's method maximises the dual of each proximal problem. Given the dual variable, which
    converges to the negative residual, each peer finds its weights by a local lasso. The proximal
    term, `proximal_weight` |w - `proximal_centre`|^2 / 2, makes them unique without a ridge.
    """

    def __init__(self, peer: Peer, local_problem: LocalProblem) -> None:
        self.peer = peer
        self.local_problem = local_problem
        self.dual_variable = np.zeros_like(local_problem.y)
        self.weights = np.zeros((len(local_problem.penalty_matrix), local_problem.y.shape[1]))
        self.proximal_centre = self.weights
        self.proximal_weight = max(1.0, local_problem.l1_penalty)
        self.initial_gradient_norm = 0.0
        # The evaluation at `dual_variable`, or None at the start of a proximal problem.
        self._evaluation: DualEvaluation | None = None

    async def step(self) -> float:
        """Take one Newton step with a backtracking line search, and return a relative residual."""
        evaluation = self._evaluation
        if evaluation is None:
            no_direction = np.zeros_like(self.dual_variable)
            evaluation = await self._evaluate_dual(self.dual_variable, no_direction)
            if not self.initial_gradient_norm:
                self.initial_gradient_norm = evaluation.gradient_norm or 1.0

        direction = await self._compute_newton_direction(evaluation.gradient)
        initial_slopes = _compute_column_products(direction, evaluation.gradient)
        step_lengths = np.ones(len(initial_slopes))
        for _ in range(MAX_LINE_SEARCH_STEPS):
            trial_dual = self.dual_variable + step_lengths * direction
            evaluation = await self._evaluate_dual(trial_dual, direction, initial_slopes)
            if not evaluation.overshoot_mask.any():
                break
            step_lengths[evaluation.overshoot_mask] /= 2
        self.dual_variable = self.dual_variable + step_lengths * direction
        self._evaluation = evaluation

        if evaluation.gradient_norm <= evaluation.proximal_distance / 2:
            self._start_next_proximal_problem()
        residual = max(evaluation.gradient_norm, evaluation.proximal_distance)
        return residual / self.initial_gradient_norm

    def _start_next_proximal_problem(self) -> None:
        self.proximal_centre = self.weights
        self.proximal_weight = max(
            self.proximal_weight / PROXIMAL_WEIGHT_REDUCTION_FACTOR,
            MIN_RELATIVE_PROXIMAL_WEIGHT * self.local_problem.l1_penalty,
        )
        self._evaluation = None

    def _build_local_hessian(self) -> np.ndarray:
        """Return the Hessian of this peer's penalty and proximal term, (node_count, node_count)."""
        return self.local_problem.penalty_matrix + self.proximal_weight * np.eye(len(self.weights))

    async def _evaluate_dual(
        self, dual: np.ndarray, direction: np.ndarray, initial_slopes: np.ndarray | float = 0.0
    ) -> DualEvaluation:
        """Set `weights` to the primal minimiser at the point `dual`, and evaluate that point.

        `direction` is that of the line search, and `initial_slopes` has each output's directional
        derivative at its start.
        """

        def evaluate_totals(totals: Arrays) -> Message:
            gradient = -totals["residual"] - dual
            rounding_error = (GRADIENT_ROUNDING_TOLERANCE * self.initial_gradient_norm) ** 2
            min_slopes = -OVERSHOOT_SLOPE_FRACTION * initial_slopes - rounding_error
            return {
                "gradient": gradient,
                "overshot": _compute_column_products(direction, gradient) < min_slopes,
                "error": float(np.linalg.norm(gradient)),
                "moved": float(np.sqrt(self.proximal_weight * totals["moved"])),
            }

        problem = self.local_problem
        linear_term = problem.hidden_outputs.T @ dual + self.proximal_weight * self.proximal_centre
        self.weights = solve_lasso(
            self._build_local_hessian(), linear_term, problem.l1_penalty, self.weights
        )
        arrays = {
            "residual": problem.hidden_outputs @ self.weights - problem.y,
            "moved": np.sum((self.weights - self.proximal_centre) ** 2),
        }
        spec = {
            "gradient": dual,
            "overshot": ArraySpec(dual.shape[1:], bool),
            "error": float,
            "moved": float,
        }
        decision = await self.peer.sums.decide("residual", arrays, evaluate_totals, spec)
        return DualEvaluation(
            gradient=decision["gradient"],
            overshoot_mask=decision["overshot"],
            gradient_norm=decision["error"],
            proximal_distance=decision["moved"],
        )

    async def _compute_newton_direction(self, gradient: np.ndarray) -> np.ndarray:
        """Return (I + FF')^-1 `gradient`, where F has the whitened outputs of the active nodes.

        Each output has its own set of non-zero weights, so each has its own F and its own solve.
        """
        hessian = self._build_local_hessian()
        criteria = StoppingCriteria(tolerance=NEWTON_DIRECTION_TOLERANCE)
        local_scores = []
        for weights, output_gradient in zip(self.weights.T, gradient.T, strict=True):
            active = np.flatnonzero(weights)
            whitening = np.linalg.inv(compute_cholesky_factor(hessian[np.ix_(active, active)])).T
            features = self.local_problem.hidden_outputs[:, active] @ whitening
            solver = ConjugateGradients(self.peer, features, output_gradient[:, None], len(weights))
            solution = await run_solver(solver, criteria)
            local_scores.append(features @ solution.weights)
        # By the Woodbury identity, (I + FF')^-1 g = g - F (I + F'F)^-1 F'g.
        totals = await self.peer.sums.total("direction", {"scores": np.hstack(local_scores)})
        return gradient - totals["scores"]


def _compute_column_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the inner product of each column of `left` with the same column of `right`."""
    return np.einsum("ij,ij->j", left, right)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator`, with 0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
