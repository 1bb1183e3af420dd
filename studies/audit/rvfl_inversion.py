"""Reconstructs the inputs of a random hidden layer from sums of its outputs H.

These attacks apply to the papers' networks: RVFL (H'H or HH') and SCN (candidate node scores).
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...models.rvfl import Sigmoids, Wavelets

type DifferentiableLayer = Sigmoids | Wavelets
# A loss, and its gradients with respect to the hidden outputs and to the extra variables.
type LossAndGradients = tuple[float, np.ndarray, np.ndarray]
# Takes hidden outputs `(row_count, node_count)` and extra variables `(row_count, extra_count)`.
type LossFunction = Callable[[np.ndarray, np.ndarray], LossAndGradients]

# The number of annealing stages among which the compute budget is divided.
STAGE_COUNT = 9
MAX_STEPS_PER_STAGE = 300
MIN_STEPS_PER_STAGE = 3
MAX_RESTARTS = 3
# The compute budget of one attack, which takes about ten seconds.
MAX_MULTIPLICATIONS = 1.5e11
MAX_GUESSES = 500
# Added to the eigenvalues of the auxiliary rows' covariance matrix.
COVARIANCE_RIDGE = 0.02
INITIAL_STATE_STD = 0.1

# Gram inversion (from H'H). The annealing stages after the first `COARSE_STAGE_COUNT` are
# preconditioned, and have fewer steps.
GRAM_STAGE_COUNT = 13
COARSE_STAGE_COUNT = 7
FIRST_RESTART_STAGE = 5
# The whitening ridge, relative to the mean eigenvalue, decays until `GRAM_LAST_RIDGE_STAGE`.
GRAM_INITIAL_RIDGE = 0.75
GRAM_RIDGE_DECAY = 0.55
GRAM_LAST_RIDGE_STAGE = 9
GRAM_PRIOR_DECAY = 0.45
# The prior precision in the first stage of Gram and kernel inversion.
INITIAL_PRIOR_PRECISION = 1e-3
# The relative change in a candidate row's weight for a unit change in the variable that sets it.
WEIGHT_STEP_SCALE = 0.07
# Candidates with a smaller final weight are discarded.
MIN_CANDIDATE_WEIGHT = 0.3
# A restart reinitialises one in this many candidates.
CANDIDATES_PER_RESET = 20

# Inversion of SCN scores. The fraction of the nodes in the loss grows linearly with the stage.
SCORE_INITIAL_NODE_FRACTION = 0.2
SCORE_NODE_FRACTION_STEP = 0.05
SCORE_RIDGE_DECAY = 0.5
SCORE_INITIAL_PRIOR_PRECISION = 0.1
SCORE_PRIOR_DECAY = 0.7

# Kernel inversion (from HH').
KERNEL_STAGE_COUNT = 6
KERNEL_STEPS_PER_STAGE = 80
KERNEL_MAX_RESTARTS = 24
KERNEL_INITIAL_RIDGE = 0.3
KERNEL_RIDGE_DECAY = 0.4
KERNEL_PRIOR_DECAY = 0.3


class RowOptimiser:
    """Minimises a loss on the outputs of `hidden` by L-BFGS over its input rows.

    The rows have a Gaussian prior fitted to `auxiliary_rows` `(auxiliary_count, input_count)`. A
    `state` `(row_count, input_count + extra_count)` holds each row's whitened coordinates under
    that prior, followed by any extra variables of the loss.
    """

    def __init__(self, hidden: DifferentiableLayer, auxiliary_rows: np.ndarray) -> None:
        self.hidden = hidden
        self.mean: np.ndarray = auxiliary_rows.mean(axis=0)
        row_count = len(auxiliary_rows)
        scatter: np.ndarray = (auxiliary_rows - self.mean).T @ (auxiliary_rows - self.mean)
        eigenvalues, eigenvectors = np.linalg.eigh(scatter / row_count)
        axis_stds: np.ndarray = np.sqrt(eigenvalues.clip(0) + COVARIANCE_RIDGE + 1 / row_count)
        self.covariance_factor: np.ndarray = (eigenvectors * axis_stds).T

    def decode_rows(self, state: np.ndarray) -> np.ndarray:
        """Return the input rows `(row_count, input_count)` that `state` represents."""
        return self.mean + state[:, : len(self.mean)] @ self.covariance_factor

    def draw_initial_state(
        self, row_count: int, extra_variable_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a random state near the prior mean, with `row_count` rows."""
        return rng.normal(0, INITIAL_STATE_STD, (row_count, len(self.mean) + extra_variable_count))

    def minimise_loss(
        self,
        state: np.ndarray,
        loss_function: LossFunction,
        prior_precision: float,
        max_steps: int,
        whitening_matrix: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray]:
        """Optimise the reconstructed rows, and return the final penalised loss and `state`.

        Args:
            state: The starting point, `(row_count, input_count + extra_count)`: each row's
                whitened inputs, followed by any extra variables that the loss optimises.
            loss_function: The loss on the hidden outputs and the extra variables.
            prior_precision: The weight of the L2 penalty on the state.
            max_steps: The maximum number of L-BFGS iterations.
            whitening_matrix: Enables preconditioning, for a loss that is approximately the
                squared error in `hidden_outputs @ whitening_matrix`.
        """
        from scipy.optimize import minimize

        input_count = len(self.mean)
        whitened_weights: np.ndarray = self.covariance_factor @ self.hidden.weights
        preconditioner: np.ndarray = np.eye(input_count)
        if whitening_matrix is not None:
            # Without preconditioning, a row whose sigmoids are saturated converges very slowly.
            x = self.decode_rows(state)
            derivatives = self._compute_activation_derivatives(x, self.hidden(x))
            jacobians: np.ndarray = (whitened_weights * derivatives[:, None]) @ whitening_matrix
            ridge: np.ndarray = (prior_precision + 1e-6) * np.eye(input_count)
            hessians: np.ndarray = jacobians @ jacobians.mT + ridge
            preconditioner = np.linalg.inv(np.linalg.cholesky(hessians))

        def apply_step(flat_step: np.ndarray) -> np.ndarray:
            step: np.ndarray = flat_step.reshape(state.shape).copy()
            step[:, :input_count] = (step[:, None, :input_count] @ preconditioner)[:, 0]
            return state + step

        def compute_objective(flat_step: np.ndarray) -> tuple[float, np.ndarray]:
            new_state = apply_step(flat_step)
            x = self.decode_rows(new_state)
            h = self.hidden(x)
            loss, h_gradient, extra_gradient = loss_function(h, new_state[:, input_count:])
            derivatives = self._compute_activation_derivatives(x, h)
            row_gradient: np.ndarray = (h_gradient * derivatives) @ whitened_weights.T
            gradient: np.ndarray = np.hstack([row_gradient, extra_gradient])
            gradient = gradient + prior_precision * new_state
            gradient[:, :input_count] = (preconditioner @ gradient[:, :input_count, None])[..., 0]
            return loss + prior_precision * np.sum(new_state**2) / 2, gradient.ravel()

        options = {"maxiter": max_steps, "ftol": 1e-8, "gtol": 1e-9}
        optimum = minimize(
            compute_objective, np.zeros(state.size), jac=True, method="L-BFGS-B", options=options
        )
        return optimum.fun, apply_step(optimum.x)

    def _compute_activation_derivatives(self, x: np.ndarray, h: np.ndarray) -> np.ndarray:
        """Return the derivatives of `h = hidden(x)` with respect to its pre-activations."""
        if isinstance(self.hidden, Sigmoids):
            return h * (1 - h)
        t: np.ndarray = x @ self.hidden.weights - self.hidden.shifts
        # The derivative of the wavelet -t exp(-t^2 / 2).
        return (t**2 - 1) * np.exp(-(t**2) / 2)


def estimate_row_count(
    gram: np.ndarray, hidden: DifferentiableLayer, auxiliary_rows: np.ndarray
) -> float:
    """Estimate the number of rows in `gram` (H'H) from its trace and `hidden(auxiliary_rows)`."""
    squared_norms: np.ndarray = np.sum(hidden(auxiliary_rows) ** 2, axis=1)
    return float(np.trace(gram) / np.mean(squared_norms))


class _GramInverter:
    """Fits weighted candidate rows to `gram`, which has approximately `row_count` rows.

    There are slightly more candidates than rows. Each has an extra variable that sets its weight,
    so that surplus candidates can vanish.
    """

    def __init__(self, gram: np.ndarray, optimiser: RowOptimiser, row_count: float) -> None:
        self.optimiser = optimiser
        self.candidate_count = min(int(1.1 * row_count) + 2, MAX_GUESSES)
        eigenvalues, self._eigenvectors = np.linalg.eigh(gram)
        self._eigenvalues: np.ndarray = eigenvalues.clip(0)
        self._initial_weight = np.sqrt(row_count / self.candidate_count)

    def run_annealing(
        self, state: np.ndarray, first_stage: int, steps_per_stage: int
    ) -> tuple[float, np.ndarray]:
        """Optimise `state` from `first_stage` to the last stage. Return the loss and the state."""
        loss = np.inf
        for stage in range(first_stage, GRAM_STAGE_COUNT):
            whitening_matrix, target = self._whiten_gram(stage)
            is_coarse = stage < COARSE_STAGE_COUNT
            loss, state = self.optimiser.minimise_loss(
                state,
                partial(self._compute_loss, whitening_matrix, target),
                prior_precision=INITIAL_PRIOR_PRECISION * GRAM_PRIOR_DECAY**stage,
                max_steps=steps_per_stage if is_coarse else steps_per_stage // 4 + 1,
                whitening_matrix=None if is_coarse else whitening_matrix,
            )
        return loss, state

    def reset_weakest_candidates(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `state` with its lowest-weight candidates refitted to the residual Gram matrix."""
        optimiser = self.optimiser
        weights = self.compute_row_weights(state)
        reset_count = self.candidate_count // CANDIDATES_PER_RESET + 1
        whitening_matrix, target = self._whiten_gram(GRAM_STAGE_COUNT - 1)
        z: np.ndarray = weights * optimiser.hidden(optimiser.decode_rows(state)) @ whitening_matrix
        # Whitened rows are orthogonal, so each missing row is an eigenvector of the residual.
        _, eigenvectors = np.linalg.eigh(target - z.T @ z)
        missing_h: np.ndarray = eigenvectors[:, -reset_count:].T @ np.linalg.inv(whitening_matrix)
        missing_h *= np.sign(missing_h @ optimiser.hidden(optimiser.mean))[:, None]

        def compute_loss(h: np.ndarray, extra: np.ndarray) -> LossAndGradients:
            residuals: np.ndarray = h - missing_h
            return np.sum(residuals**2) / 2, residuals, np.zeros_like(extra)

        initial_state = optimiser.draw_initial_state(len(missing_h), 1, rng)
        _, replacements = optimiser.minimise_loss(
            initial_state, compute_loss, INITIAL_PRIOR_PRECISION, MAX_STEPS_PER_STAGE
        )
        state = state.copy()
        state[np.argsort(weights[:, 0] ** 2)[: len(missing_h)]] = replacements
        return state

    def compute_row_weights(self, state: np.ndarray) -> np.ndarray:
        """Return the weights `(candidate_count, 1)`, from the last column of `state`."""
        return self._initial_weight * (1 + WEIGHT_STEP_SCALE * state[:, -1:])

    def _whiten_gram(self, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitening matrix for `stage`, and the Gram matrix whitened with it.

        Later stages give more weight to small eigenvalues, which distinguish similar rows.
        """
        decay = GRAM_RIDGE_DECAY ** min(stage, GRAM_LAST_RIDGE_STAGE)
        ridge = (self._eigenvalues.mean() + 1e-12) * GRAM_INITIAL_RIDGE * decay
        variances: np.ndarray = self._eigenvalues + ridge
        return self._eigenvectors / np.sqrt(variances), np.diag(self._eigenvalues / variances)

    def _compute_loss(
        self, whitening_matrix: np.ndarray, target: np.ndarray, h: np.ndarray, extra: np.ndarray
    ) -> LossAndGradients:
        """Return the loss |Z'Z - `target`|^2 / 4, and its gradients for `h` and `extra`.

        Z is the candidates' hidden outputs `h`, `(candidate_count, node_count)`, times their row
        weights and `whitening_matrix`. `extra`, `(candidate_count, 1)`, parametrises the weights.
        """
        weights = self.compute_row_weights(extra)
        z: np.ndarray = weights * h @ whitening_matrix
        residual: np.ndarray = z.T @ z - target
        weighted_h_gradient: np.ndarray = z @ residual @ whitening_matrix.T
        weight_gradient: np.ndarray = np.sum(weighted_h_gradient * h, axis=1, keepdims=True)
        extra_gradient: np.ndarray = self._initial_weight * WEIGHT_STEP_SCALE * weight_gradient
        return np.sum(residual**2) / 4, weights * weighted_h_gradient, extra_gradient


def invert_gram_matrix(
    gram: np.ndarray,
    hidden: DifferentiableLayer,
    auxiliary_rows: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return rows X `(guess_count, input_count)` for which H'H approximates `gram`.

    H is `hidden(X)`. `auxiliary_rows` define the prior, and `rng` draws the starting points.
    """
    optimiser = RowOptimiser(hidden, auxiliary_rows)
    row_count = max(estimate_row_count(gram, hidden, auxiliary_rows), 1)
    inverter = _GramInverter(gram, optimiser, row_count)
    node_count = len(gram)
    input_count = auxiliary_rows.shape[1]
    restart_count, steps_per_stage = _allocate_compute_budget(
        inverter.candidate_count * node_count * (4 * node_count + 4 * input_count + 200)
    )
    initial_state = optimiser.draw_initial_state(inverter.candidate_count, 1, rng)
    best_loss, best_state = inverter.run_annealing(initial_state, 0, steps_per_stage)
    for _ in range(restart_count - 1):
        initial_state = inverter.reset_weakest_candidates(best_state, rng)
        loss, state = inverter.run_annealing(initial_state, FIRST_RESTART_STAGE, steps_per_stage)
        if loss < best_loss:
            best_loss = loss
            best_state = state
    weights = inverter.compute_row_weights(best_state)[:, 0]
    return optimiser.decode_rows(best_state)[np.abs(weights) > MIN_CANDIDATE_WEIGHT]


def invert_candidate_scores(
    inner_products: np.ndarray,
    squared_norms: np.ndarray,
    y: np.ndarray,
    candidates: Sigmoids,
    auxiliary_rows: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return rows `(guess_count, input_count)` that reproduce the scores of SCN candidate nodes.

    Args:
        inner_products: h'y for the output h of each node, `(node_count, output_count)`.
        squared_norms: h'h for each node, `(node_count,)`.
        y: The targets, `(row_count, output_count)`. A single column is a regression target, of
            which this is only the initial estimate.
        candidates: The candidate nodes.
        auxiliary_rows: The rows that define the prior.
        rng: Draws the starting point, and the samples for covariance estimates.
    """
    y = y[:MAX_GUESSES]
    input_count = auxiliary_rows.shape[1]
    # Steep sigmoids have almost no gradient, so they enter the loss only in the later stages.
    node_order: np.ndarray = np.argsort(np.linalg.norm(candidates.weights, axis=0))
    node_count = len(node_order)
    _, steps_per_stage = _allocate_compute_budget(
        len(y) * node_count * (input_count + 100) + node_count**2 * 10
    )
    optimiser = RowOptimiser(candidates, auxiliary_rows)
    state = optimiser.draw_initial_state(len(y), 1, rng)
    for stage in range(STAGE_COUNT):
        node_fraction = min(SCORE_INITIAL_NODE_FRACTION + SCORE_NODE_FRACTION_STEP * stage, 1)
        nodes: np.ndarray = node_order[: int(node_count * node_fraction) + 1]
        hidden = Sigmoids(candidates.weights[:, nodes], candidates.biases[nodes])
        optimiser = RowOptimiser(hidden, auxiliary_rows)
        sample_h = hidden(optimiser.decode_rows(rng.normal(size=(3 * len(nodes), input_count))))
        loss_function = _make_score_loss(
            inner_products[nodes], squared_norms[nodes], y, sample_h, SCORE_RIDGE_DECAY**stage
        )
        prior_precision = SCORE_INITIAL_PRIOR_PRECISION * SCORE_PRIOR_DECAY**stage
        _, state = optimiser.minimise_loss(state, loss_function, prior_precision, steps_per_stage)
    return optimiser.decode_rows(state)


def _make_score_loss(
    inner_products: np.ndarray,
    squared_norms: np.ndarray,
    y: np.ndarray,
    sample_h: np.ndarray,
    ridge: float,
) -> LossFunction:
    """Return a loss function: the squared Mahalanobis error in h'y and h'h of hidden outputs h.

    Args:
        inner_products: The observed h'y, `(node_count, output_count)`.
        squared_norms: The observed h'h of each node, `(node_count,)`.
        y: The targets, `(row_count, output_count)`. If there is one column (regression), the
            loss function's extra variable is added to it.
        sample_h: Hidden outputs, `(sample_count, node_count)`, that estimate the covariances.
        ridge: Added to the diagonal of each covariance matrix.
    """
    ridge_matrix: np.ndarray = ridge * np.eye(sample_h.shape[1])
    product_precision: np.ndarray = np.linalg.inv(np.cov(sample_h.T) + ridge_matrix)
    norm_precision: np.ndarray = np.linalg.inv(np.cov((sample_h**2).T) + ridge_matrix)
    extra_weight = 1.0 if y.shape[1] == 1 else 0.0

    def compute_loss(h: np.ndarray, extra: np.ndarray) -> LossAndGradients:
        targets: np.ndarray = y + extra_weight * extra
        product_errors: np.ndarray = h.T @ targets - inner_products
        norm_errors: np.ndarray = np.sum(h**2, axis=0) - squared_norms
        product_gradient: np.ndarray = product_precision @ product_errors
        norm_gradient: np.ndarray = norm_precision @ norm_errors
        loss = float(np.sum(product_errors * product_gradient) + norm_errors @ norm_gradient) / 2
        h_gradient: np.ndarray = targets @ product_gradient.T + 2 * h * norm_gradient
        extra_gradient: np.ndarray = extra_weight * h @ product_gradient[:, :1]
        return loss, h_gradient, extra_gradient

    return compute_loss


def invert_kernel_matrix(
    kernel: np.ndarray, hidden: Sigmoids, rng: np.random.Generator
) -> np.ndarray:
    """Return standardised rows X, in the order of `kernel`, for which HH' approximates `kernel`.

    H is `hidden(X)`. The principal components of the kernel approximate the columns of X up to a
    rotation, so each restart draws a different rotation with `rng`.
    """
    row_count = len(kernel)
    input_count, node_count = hidden.weights.shape
    # These rows have zero mean and identity covariance.
    identity = np.eye(input_count)
    optimiser = RowOptimiser(hidden, np.sqrt(input_count) * np.vstack([identity, -identity]))
    centred: np.ndarray = kernel - kernel.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(centred - centred.mean(axis=1, keepdims=True))
    components: np.ndarray = (eigenvectors * np.sqrt(eigenvalues.clip(1e-12)))[:, -input_count:]
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    stage_losses = [
        _make_kernel_loss(eigenvalues, eigenvectors, stage) for stage in range(KERNEL_STAGE_COUNT)
    ]

    multiplications_per_restart = 500 * row_count * node_count * (5 * row_count + 500)
    restart_count = MAX_MULTIPLICATIONS / multiplications_per_restart
    attempts: list[tuple[float, np.ndarray]] = []
    for _ in range(int(np.clip(restart_count, 1, KERNEL_MAX_RESTARTS))):
        orthogonal, _ = np.linalg.qr(rng.normal(size=(input_count, input_count)))
        rotation: np.ndarray = orthogonal[: components.shape[1]] * rng.choice([-1, 1], input_count)
        state: np.ndarray = components @ rotation
        state /= state.std()
        loss = np.inf
        for stage, loss_function in enumerate(stage_losses):
            prior_precision = INITIAL_PRIOR_PRECISION * KERNEL_PRIOR_DECAY**stage
            loss, state = optimiser.minimise_loss(
                state, loss_function, prior_precision, KERNEL_STEPS_PER_STAGE
            )
        attempts.append((loss, state))
    _, best_state = min(attempts, key=lambda attempt: attempt[0])
    return optimiser.decode_rows(best_state)


def _make_kernel_loss(
    eigenvalues: np.ndarray, eigenvectors: np.ndarray, stage: int
) -> LossFunction:
    """Return a loss function: the whitened squared error between HH' and the observed kernel.

    `eigenvalues` and `eigenvectors` are those of the kernel. The whitening ridge decreases with the
    annealing `stage`.
    """
    ridge = KERNEL_INITIAL_RIDGE * eigenvalues.mean() * KERNEL_RIDGE_DECAY**stage
    variances: np.ndarray = eigenvalues.clip(0) + ridge
    whitening_matrix: np.ndarray = eigenvectors / np.sqrt(variances)
    target: np.ndarray = np.diag(eigenvalues / variances)

    def compute_loss(h: np.ndarray, extra: np.ndarray) -> LossAndGradients:
        z: np.ndarray = whitening_matrix.T @ h
        residual: np.ndarray = z @ z.T - target
        return np.sum(residual**2) / 4, whitening_matrix @ (residual @ z), np.zeros_like(extra)

    return compute_loss


def _allocate_compute_budget(multiplications_per_step: float) -> tuple[int, int]:
    """Return the number of restarts and of steps per stage that fit in `MAX_MULTIPLICATIONS`."""
    step_count = MAX_MULTIPLICATIONS / multiplications_per_step / STAGE_COUNT
    restart_count = int(np.clip(step_count // MAX_STEPS_PER_STAGE, 1, MAX_RESTARTS))
    steps_per_stage = int(np.clip(step_count, MIN_STEPS_PER_STAGE, MAX_STEPS_PER_STAGE))
    return restart_count, steps_per_stage
