"""Reconstruction by selecting the candidate rows whose contributions add up to an observation."""

import numpy as np

from ...datasets.table import Table
from .feature_domain import FeatureDomain
from .observations import Observation, RowContributions

MAX_ACTIVE_SET_SIZE = 1000
MAX_ACTIVE_SET_ROUNDS = 12
# A round adds to the active set at most this many candidates, or the observed row count if larger.
MIN_ACTIVE_SET_INCREMENT = 30
# A candidate joins the active set only if its least-squares weight on the residual exceeds this.
MIN_ENTRY_WEIGHT = 1e-7
MAX_SWAPS = 100
# A swap must reduce the squared error by this fraction of the new row's squared norm.
MIN_RELATIVE_SWAP_GAIN = 1e-5


def estimate_multiplicities(observation: Observation, candidates: RowContributions) -> np.ndarray:
    """Return how many times each of `candidates` occurs in `observation`: `(candidate_count,)`.

    The estimates are real numbers, from non-negative least squares on a growing active set.
    """
    correlations: np.ndarray = candidates.compute_inner_products(observation.sums)
    norms: np.ndarray = np.sqrt(candidates.compute_squared_norms()) + 1e-300
    active_indices: np.ndarray = np.zeros(0, int)
    weights: np.ndarray = np.zeros(0)
    gram: np.ndarray = np.zeros((len(correlations), 0))  # (candidate_count, active_count)
    increment = max(observation.row_count, MIN_ACTIVE_SET_INCREMENT)
    for _ in range(MAX_ACTIVE_SET_ROUNDS):
        residual_correlations: np.ndarray = correlations - gram @ weights
        gains: np.ndarray = residual_correlations / norms
        gains[active_indices] = 0
        eligible_count = int(np.count_nonzero(gains > MIN_ENTRY_WEIGHT * norms))
        new_count = min(increment, MAX_ACTIVE_SET_SIZE - len(active_indices), eligible_count)
        if not new_count:
            break
        new_indices: np.ndarray = np.argsort(-gains)[:new_count]
        active_indices = np.append(active_indices, new_indices)
        gram = np.hstack([gram, candidates.compute_gram_matrix(candidates[new_indices])])
        weights = _solve_nnls(gram[active_indices], correlations[active_indices])
        positive_mask: np.ndarray = weights > 0
        active_indices = active_indices[positive_mask]
        weights = weights[positive_mask]
        gram = gram[:, positive_mask]
    multiplicities = np.zeros(len(correlations))
    multiplicities[active_indices] = weights
    return multiplicities


def select_candidates(
    observation: Observation, candidates: RowContributions, row_count: int
) -> np.ndarray:
    """Return `row_count` indices of the `candidates` whose sum best fits `observation`.

    An index may occur several times.
    """
    multiplicities = estimate_multiplicities(observation, candidates)
    max_copies = min(row_count, int(multiplicities.max()) + 1)
    # Round greedily: copy `k` of a candidate is ranked by its multiplicity minus `k`.
    sort_keys: np.ndarray = np.arange(max_copies) - multiplicities[:, None]
    order: np.ndarray = np.argsort(sort_keys.ravel(), kind="stable")
    return refine_by_swaps(observation, candidates, order[:row_count] // max_copies)


def reconstruct_by_enumeration(observation: Observation, domain: FeatureDomain) -> Table | None:
    """Return the rows of `domain` that best fit `observation`, or None if it is not enumerable."""
    all_rows = domain.list_all_rows()
    if all_rows is None:
        return None
    candidates = observation.compute_contributions(*domain.decode_rows(all_rows))
    row_count = min(observation.row_count, MAX_ACTIVE_SET_SIZE)
    selected_indices = select_candidates(observation, candidates, row_count)
    return domain.decode_rows(all_rows[selected_indices])[0]


def refine_by_swaps(
    observation: Observation, candidates: RowContributions, selected_indices: np.ndarray
) -> np.ndarray:
    """Return `selected_indices` after a greedy local search over `candidates`.

    Each step replaces one selected index with the candidate that most reduces the squared error
    between the selected rows' sums and those of `observation`. The argument is not modified.
    """
    selected_indices = selected_indices.copy()
    correlations: np.ndarray = candidates.compute_inner_products(observation.sums)
    squared_norms: np.ndarray = candidates.compute_squared_norms()
    gram: np.ndarray = candidates.compute_gram_matrix(candidates[selected_indices])
    for _ in range(min(2 * len(selected_indices), MAX_SWAPS)):
        residual_correlations: np.ndarray = correlations - gram.sum(axis=1)
        insertion_gains: np.ndarray = 2 * residual_correlations - squared_norms
        removal_costs: np.ndarray = 2 * residual_correlations + squared_norms
        gains: np.ndarray = insertion_gains[:, None] + 2 * gram - removal_costs[selected_indices]
        candidate_index, position = divmod(int(gains.argmax()), len(selected_indices))
        if gains[candidate_index, position] <= (
            MIN_RELATIVE_SWAP_GAIN * squared_norms[candidate_index]
        ):
            break
        selected_indices[position] = candidate_index
        inserted = candidates[candidate_index : candidate_index + 1]
        gram[:, position] = candidates.compute_gram_matrix(inserted)[:, 0]
    return selected_indices


def _solve_nnls(gram: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Return the `w >= 0` that minimises `|Aw - b|`, given `gram` A'A and `correlations` A'b."""
    from scipy.optimize import nnls

    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    regularised_eigenvalues: np.ndarray = eigenvalues.clip(0) + 1e-10 * eigenvalues[-1]
    singular_values: np.ndarray = np.sqrt(regularised_eigenvalues)
    design: np.ndarray = (eigenvectors * singular_values).T
    targets: np.ndarray = eigenvectors.T @ correlations / singular_values
    return nnls(design, targets, maxiter=30 * len(gram))[0]
