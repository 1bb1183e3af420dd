"""Maximum a posteriori reconstruction of the rows that contributed to observed sums.

The contribution function is a black box, so its derivatives are finite differences. Continuous
columns are optimised by damped Gauss-Newton steps, and discrete columns by local search. Rows are
encoded as `cells`: a float array `(row_count, feature_count + 1)` with the label in the last
column, and categories and classes as indices.
"""

from dataclasses import replace

import numpy as np

from .candidate_selection import refine_by_swaps, select_candidates
from .feature_domain import FeatureDomain
from .observations import (
    Observation,
    RowContributions,
    compute_row_dot_products,
    whiten_observation,
)

MAX_GUESSES = 150
# The limit on variables (rows times principal axes of the prior) in one Gauss-Newton step. Above
# it, a step uses a random subset of the axes.
MAX_STEP_VARIABLES = 600
MAX_STEPS_PER_STAGE = 8
# With more unknowns (rows times continuous columns) than this, Gauss-Newton makes no progress, so
# the best-fitting candidate rows are returned without optimisation.
MAX_UNKNOWNS = 12_000
CANDIDATE_COUNT = 600
# The step along a principal axis, in prior standard deviations.
FINITE_DIFFERENCE_STEP = 0.02
# The Levenberg-Marquardt damping factors that each step tries.
DAMPING_FACTORS = 1e-4, 5e-3, 0.15, 2
# A signal-to-noise ratio (SNR) here is the norm of a row's contribution over the noise std.
# Annealing starts at `INITIAL_SNR`. For noise-free sums it ends at `FINAL_SNR`.
INITIAL_SNR = 6.0
FINAL_SNR = 1000.0
# The search is not restarted for noisy sums whose SNR is below this.
MIN_RESTART_SNR = 3.0
# The assumed noise variance is divided by this at each annealing stage.
ANNEALING_DIVISOR = 6
# For noise-free sums, a stage ends when a step reduces the loss by less than this fraction.
MIN_RELATIVE_IMPROVEMENT = 0.03
# A fit has converged when its squared error is below a row's median squared norm divided by this.
CONVERGENCE_DIVISOR = 100
# The local search tries this many mutations of each row for each possible discrete value.
MUTATIONS_PER_DISCRETE_VALUE = 4


class ReconstructionAttack:
    """Searches `domain` for the rows with the highest posterior probability given `observation`.

    At most `MAX_GUESSES` rows are fitted, to sums that are scaled down in proportion.
    """

    def __init__(
        self, observation: Observation, domain: FeatureDomain, rng: np.random.Generator
    ) -> None:
        if not observation.is_noisy:
            background_rows = domain.sample_rows(CANDIDATE_COUNT, rng)
            background = observation.compute_contributions(*domain.decode_rows(background_rows))
            observation = whiten_observation(observation, background)
        row_count = min(observation.row_count, MAX_GUESSES)
        sums = [total * (row_count / observation.row_count) for total in observation.sums]
        self.observation = replace(observation, sums=sums, row_count=row_count)
        self.domain = domain
        self.rng = rng

    def reconstruct_rows(
        self, restart_count: int, initial_candidates: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the reconstructed rows, encoded with shape `(row_count, feature_count + 1)`.

        Args:
            restart_count: The maximum number of attempts. Each one after the first keeps the
                better half of the best rows so far, and resamples the other half.
            initial_candidates: Probable rows in the same encoding. Their labels are ignored.
        """
        is_noisy = self.observation.is_noisy
        candidate_cells = self._sample_candidates(initial_candidates)
        candidates = self._compute_contributions(candidate_cells)
        signal_power = float(np.median(candidates.compute_squared_norms())) or 1.0
        final_variance = 1.0 if is_noisy else signal_power / FINAL_SNR**2
        variances = _make_annealing_schedule(signal_power / INITIAL_SNR**2, final_variance)
        converged_loss = signal_power / CONVERGENCE_DIVISOR / final_variance

        indices = select_candidates(self.observation, candidates, self.observation.row_count)
        initial_cells = candidate_cells[indices]
        if len(initial_cells) * len(self.domain.continuous_indices) > MAX_UNKNOWNS:
            return initial_cells

        attempts: list[np.ndarray] = []
        if initial_candidates is not None:
            # High assumed noise would move accurate candidates, so first try the final variance.
            attempts.append(self._run_annealing(initial_cells, [final_variance]))
        if not attempts or self._compute_loss(attempts[0], final_variance) > converged_loss:
            attempts.append(self._run_annealing(initial_cells, variances))
        best_cells = min(attempts, key=lambda cells: self._compute_loss(cells, final_variance))
        if is_noisy and signal_power < MIN_RESTART_SNR**2:
            return self.domain.round_discrete_cells(best_cells)

        best_loss = self._compute_loss(best_cells, final_variance)
        for _ in range(restart_count - 1):
            if not is_noisy and best_loss < converged_loss:
                break
            cells = self._run_annealing(self._resample_worst_rows(best_cells), variances)
            loss = self._compute_loss(cells, final_variance)
            if loss < best_loss:
                best_cells = cells
                best_loss = loss
        return self.domain.round_discrete_cells(best_cells)

    def _sample_candidates(self, initial_candidates: np.ndarray | None) -> np.ndarray:
        """Return rows from the prior, followed by `initial_candidates` with random labels."""
        sampled_cells = self.domain.sample_rows(CANDIDATE_COUNT, self.rng)
        if initial_candidates is None:
            return sampled_cells
        repeated_cells: np.ndarray = np.resize(initial_candidates, sampled_cells.shape)
        repeated_cells[:, -1] = sampled_cells[:, -1]
        return np.vstack([sampled_cells, repeated_cells])

    def _run_annealing(self, cells: np.ndarray, variances: list[float]) -> np.ndarray:
        """Return `cells` optimised for each assumed noise variance in `variances` in turn."""
        relative_tolerance = 0.0 if self.observation.is_noisy else MIN_RELATIVE_IMPROVEMENT
        for variance in variances:
            previous_loss = np.inf
            for _ in range(MAX_STEPS_PER_STAGE):
                cells, loss = self._take_gauss_newton_step(cells, variance)
                if previous_loss - loss < max(len(cells) / 2, relative_tolerance * loss):
                    break
                previous_loss = loss
            cells = self._optimise_discrete_cells(cells)
        return cells

    def _optimise_discrete_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return `cells` after a local search over random changes to one discrete column."""
        value_count = sum(len(values) for values in self.domain.discrete_values.values())
        copy_count = min(MUTATIONS_PER_DISCRETE_VALUE * value_count, CANDIDATE_COUNT // len(cells))
        mutations = self.domain.resample_discrete_cell(np.tile(cells, (copy_count, 1)), self.rng)
        candidate_cells: np.ndarray = np.vstack([cells, mutations])
        candidates = self._compute_contributions(candidate_cells)
        return candidate_cells[refine_by_swaps(self.observation, candidates, np.arange(len(cells)))]

    def _resample_worst_rows(self, cells: np.ndarray) -> np.ndarray:
        """Return `cells` with half of the rows replaced by new candidates that fit the residual.

        For noisy sums the half is random. Otherwise, rows that correlate more with the residual
        are more likely to be replaced.
        """
        contributions = self._compute_contributions(cells)
        errors: np.ndarray
        if self.observation.is_noisy:
            errors = self.rng.random(len(cells))
        else:
            residuals = self.observation.compute_residuals(contributions)
            correlations: np.ndarray = np.abs(contributions.compute_inner_products(residuals))
            errors = correlations / (contributions.compute_squared_norms() + 1e-300)
            errors *= self.rng.uniform(0.3, 1, len(cells))
        kept_indices: np.ndarray = np.argsort(errors)[: len(cells) // 2]
        new_count = len(cells) - len(kept_indices)
        remaining_sums = self.observation.compute_residuals(contributions[kept_indices])
        remainder = replace(self.observation, sums=remaining_sums, row_count=new_count)
        candidate_cells = self.domain.sample_rows(CANDIDATE_COUNT, self.rng)
        candidates = self._compute_contributions(candidate_cells)
        new_indices = select_candidates(remainder, candidates, new_count)
        return np.vstack([cells[kept_indices], candidate_cells[new_indices]])

    def _take_gauss_newton_step(
        self, cells: np.ndarray, variance: float
    ) -> tuple[np.ndarray, float]:
        """Return `cells` after the best damped step (or no step), and their loss at `variance`.

        `cells` are the current guesses of the rows. `variance` is the assumed variance of the error
        in the observed sums.
        """
        row_count = len(cells)
        continuous_indices = self.domain.continuous_indices
        if not len(continuous_indices):
            return cells, 0.0
        axis_indices = self._sample_axes(max(MAX_STEP_VARIABLES // row_count, 1))
        axes: np.ndarray = self.domain.covariance_factor[axis_indices]
        perturbed_cells: np.ndarray = cells.repeat(len(axes), axis=0)
        perturbed_cells[:, continuous_indices] += FINITE_DIFFERENCE_STEP * np.tile(
            axes, (row_count, 1)
        )
        contributions = self._compute_contributions(np.vstack([cells, perturbed_cells]))
        current = contributions[:row_count]
        normal_matrix, right_side = _compute_normal_equations(
            current, contributions[row_count:], self.observation.compute_residuals(current)
        )
        # Add the prior, which is standard normal along the principal axes.
        hessian: np.ndarray = normal_matrix / variance + np.eye(len(right_side))
        z_scores: np.ndarray = self.domain.compute_z_scores(cells)[:, axis_indices]
        negative_gradient: np.ndarray = right_side / variance - z_scores.ravel()

        proposals: list[np.ndarray] = []
        for damping in DAMPING_FACTORS:
            damped_hessian: np.ndarray = hessian + damping * np.diag(np.diag(hessian))
            step: np.ndarray = np.linalg.solve(damped_hessian, negative_gradient)
            proposal = cells.copy()
            proposal[:, continuous_indices] += step.reshape(row_count, -1) @ axes
            proposals.append(proposal)
        # The contribution function has a fixed overhead, so evaluate all proposals in one call.
        proposed = self._compute_contributions(np.vstack(proposals))
        attempts = [(cells, self._compute_loss(cells, variance, current))]
        for index, proposal in enumerate(proposals):
            rows = slice(index * row_count, (index + 1) * row_count)
            attempts.append((proposal, self._compute_loss(proposal, variance, proposed[rows])))
        return min(attempts, key=lambda attempt: attempt[1])

    def _sample_axes(self, max_count: int) -> np.ndarray:
        """Return at most `max_count` random principal axis indices, favouring high variance."""
        axis_count = len(self.domain.continuous_indices)
        sort_keys: np.ndarray = np.arange(1, axis_count + 1) * self.rng.random(axis_count)
        return np.argsort(sort_keys)[:max_count]

    def _compute_loss(
        self, cells: np.ndarray, variance: float, contributions: RowContributions | None = None
    ) -> float:
        """Return twice the negative log posterior of `cells`, given the noise `variance`.

        Pass the `contributions` of `cells` if they are already computed.
        """
        if contributions is None:
            contributions = self._compute_contributions(cells)
        residuals = self.observation.compute_residuals(contributions)
        squared_error = sum(np.sum(residual**2) for residual in residuals)
        prior_penalty = np.sum(self.domain.compute_z_scores(cells) ** 2)
        return float(squared_error / variance + prior_penalty)

    def _compute_contributions(self, cells: np.ndarray) -> RowContributions:
        return self.observation.compute_contributions(*self.domain.decode_rows(cells))


def _make_annealing_schedule(initial_variance: float, final_variance: float) -> list[float]:
    """Return geometrically decreasing noise variances that end at `final_variance`."""
    variances = [max(initial_variance, final_variance)]
    while variances[-1] > final_variance:
        variances.append(max(variances[-1] / ANNEALING_DIVISOR, final_variance))
    return variances


def _compute_normal_equations(
    current: RowContributions, perturbed: RowContributions, residuals: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return J'J and J'e, for the Jacobian J of the sums and their `residuals` e.

    `perturbed` has one row for each variable, grouped by the row of `current` that it perturbs.
    A row contributes the outer product l r' of its left and right factors, so its derivative is
    dl r' + l dr', and J is never formed. J'J has shape `(variable_count, variable_count)`.
    """
    row_count = len(current.factor_pairs[0][0])
    variable_count = len(perturbed.factor_pairs[0][0])
    rows: np.ndarray = np.arange(row_count).repeat(variable_count // row_count)  # By variable.
    normal_matrix: np.ndarray = np.zeros((variable_count, variable_count), np.float32)
    right_side: np.ndarray = np.zeros(variable_count)
    for pair, perturbed_pair, residual in zip(
        current.factor_pairs, perturbed.factor_pairs, residuals, strict=True
    ):
        left, right = (factor.astype(np.float32) for factor in pair)
        d_left, d_right = (
            ((after - before[rows]) / FINITE_DIFFERENCE_STEP).astype(np.float32)
            for before, after in zip(pair, perturbed_pair, strict=True)
        )
        right_side += compute_row_dot_products(d_left @ residual.astype(np.float32), right[rows])
        right_side += compute_row_dot_products((left @ residual)[rows], d_right)
        if d_left.any():
            right_gram: np.ndarray = (right @ right.T)[rows][:, rows]
            normal_matrix += (d_left @ d_left.T) * right_gram
        if d_right.any():
            left_gram: np.ndarray = (left @ left.T)[rows][:, rows]
            cross_term: np.ndarray = (d_left @ left.T)[:, rows] * (right @ d_right.T)[rows]
            normal_matrix += left_gram * (d_right @ d_right.T) + cross_term + cross_term.T
    return normal_matrix.astype(float), right_side
