"""Membership inference: scoring whether each candidate row contributed to observed sums.

The sums are modelled as Gaussian, with variance from both the noise and all the other rows.
"""

import numpy as np

from ...datasets.table import Table
from .feature_domain import FeatureDomain
from .observations import Observation, RowContributions

# Rows sampled from the feature domain, which model the members that are not candidates.
BACKGROUND_ROW_COUNT = 300
MAX_CG_ITERATIONS = 150
# What the background rows cannot model is treated as noise. Its variance, relative to the median
# squared norm of a row's contribution, is `MIN_MODEL_ERROR` plus `BACKGROUND_MODEL_ERROR` times the
# expected number of times that a background row occurs in the sums.
MIN_MODEL_ERROR = 1e-6
BACKGROUND_MODEL_ERROR = 1e-3


def compute_membership_scores(
    observation: Observation,
    domain: FeatureDomain,
    table: Table,
    y: np.ndarray,
    member_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a membership score for each row of `table`. Higher means more likely a member.

    The score is the posterior mean minus the prior mean of the row's count in the sums.

    Args:
        observation: The observed sums.
        domain: The distribution from which background rows are sampled.
        table: The features of the candidates.
        y: The labels of the candidates, `(candidate_count,)`.
        member_count: How many of the candidates are members.
        rng: Samples the background rows.
    """
    candidates = observation.compute_contributions(table, y)
    background_rows = domain.sample_rows(BACKGROUND_ROW_COUNT, rng)
    background = observation.compute_contributions(*domain.decode_rows(background_rows))
    contributions: RowContributions = candidates + background

    # A candidate's count is Bernoulli. A background row's has variance equal to its mean.
    probabilities: np.ndarray = np.full(table.row_count, member_count / table.row_count)
    variances: np.ndarray = probabilities * (1 - probabilities)
    other_member_count = max(observation.row_count - float(probabilities.sum()), 0)
    background_mean = other_member_count / BACKGROUND_ROW_COUNT
    background_means: np.ndarray = np.full(BACKGROUND_ROW_COUNT, background_mean)
    prior_means: np.ndarray = np.append(probabilities, background_means)
    prior_variances: np.ndarray = np.append(variances, background_means)

    median_squared_norm = float(np.median(contributions.compute_squared_norms()))
    model_error = MIN_MODEL_ERROR + BACKGROUND_MODEL_ERROR * background_mean
    noise_variance = float(observation.is_noisy) + median_squared_norm * model_error
    residuals = observation.compute_residuals(contributions.scale_rows(prior_means))
    shifts = _solve_posterior_shifts(
        contributions, residuals, np.sqrt(prior_variances), noise_variance
    )
    return shifts[: table.row_count]


def _solve_posterior_shifts(
    contributions: RowContributions,
    residuals: list[np.ndarray],
    prior_stds: np.ndarray,
    noise_variance: float,
) -> np.ndarray:
    """Return the posterior mean minus the prior mean of each row's count, by conjugate gradients.

    A count is how often a row of `contributions` occurs in the observed sums. `residuals` are
    those sums minus their prior mean, with `noise_variance` in each entry. `prior_stds`
    `(row_count,)` are the prior standard deviations of the counts.
    """
    from scipy.sparse import linalg as sparse_linalg

    def apply_normal_matrix(vector: np.ndarray) -> np.ndarray:
        row_weights: np.ndarray = prior_stds * vector
        sums = contributions.scale_rows(row_weights).compute_sums()
        signal: np.ndarray = prior_stds * contributions.compute_inner_products(sums)
        return noise_variance * vector + signal

    right_side: np.ndarray = prior_stds * contributions.compute_inner_products(residuals)
    shape = len(prior_stds), len(prior_stds)
    operator = sparse_linalg.LinearOperator(shape, apply_normal_matrix, dtype=float)
    z_scores: np.ndarray = sparse_linalg.cg(operator, right_side, maxiter=MAX_CG_ITERATIONS)[0]
    return prior_stds * z_scores
