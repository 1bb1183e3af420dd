"""Reconstruction from a noise-free Gram matrix of fewer rows than features.

The feature vector of each true row is in the span of the matrix, and that of almost no other row
is. So rows can be optimised independently, with far fewer local minima than in a joint search.
"""

import numpy as np

from ...models.numerics import compute_row_norms
from ...privacy.dp.queries import GramMatrix
from .reconstruction import FINITE_DIFFERENCE_STEP
from .replay import ReplayedQuery, collect_queries, make_labelled_dataset, replay_strategy
from .transcript import AdversaryView

CANDIDATE_COUNT = 300
STEP_COUNT = 14
# The damping of the Gauss-Newton steps decreases geometrically between these values.
INITIAL_DAMPING = 1e-2
FINAL_DAMPING = 1e-4
MAX_CONTINUOUS_COLUMNS = 70
# An eigenvalue under this fraction of the largest is rounding error.
RANK_TOLERANCE = 1e-7


def find_rows_in_span(
    view: AdversaryView, is_labelled: bool, rng: np.random.Generator
) -> np.ndarray | None:
    """Return candidate rows whose features are near the span of a Gram matrix in `view`.

    `is_labelled` selects the victims' labelled or unlabelled rows, and `rng` samples the starting
    points. The result has shape `(CANDIDATE_COUNT, feature_count + 1)`, with the label last. It is
    None if the run is differentially private, or released no suitable matrix.
    """
    domain = view.get_feature_domain(is_labelled)
    axis_count = len(domain.continuous_indices)
    if view.plan.is_private or not 0 < axis_count <= MAX_CONTINUOUS_COLUMNS:
        return None
    cells = domain.sample_rows(CANDIDATE_COUNT, rng)
    match = _find_low_rank_gram_query(view, cells, is_labelled)
    if match is None:
        return None
    query_index, gram_query = match
    eigenvalues, eigenvectors = np.linalg.eigh(gram_query.victim_contribution)
    null_space: np.ndarray = eigenvectors[:, eigenvalues < RANK_TOLERANCE * eigenvalues[-1]]

    def project_onto_null_space(cells: np.ndarray) -> np.ndarray:
        queries = collect_queries(view, *domain.decode_rows(cells), gram_query.release_index + 1)
        features: np.ndarray = queries[query_index].statistic.compute_row_factors()[0]
        return features @ null_space / (compute_row_norms(features)[:, None] + 1e-300)

    # The first offset is zero, and each other one is a finite difference along one axis.
    offsets: np.ndarray = np.zeros((1 + axis_count, cells.shape[1]))
    offsets[1:, domain.continuous_indices] = FINITE_DIFFERENCE_STEP * domain.covariance_factor
    for damping in np.geomspace(INITIAL_DAMPING, FINAL_DAMPING, STEP_COUNT):
        perturbed_cells: np.ndarray = (cells[:, None] + offsets).reshape(-1, cells.shape[1])
        projections = project_onto_null_space(perturbed_cells)
        projections = projections.reshape(CANDIDATE_COUNT, 1 + axis_count, -1)
        residuals: np.ndarray = projections[:, :1]
        jacobians: np.ndarray = (projections[:, 1:] - residuals) / FINITE_DIFFERENCE_STEP
        hessians: np.ndarray = jacobians @ jacobians.mT + damping * np.eye(axis_count)
        steps: np.ndarray = np.linalg.solve(hessians, jacobians @ residuals.mT)[..., 0]
        cells[:, domain.continuous_indices] -= steps @ domain.covariance_factor
    return cells


def _find_low_rank_gram_query(
    view: AdversaryView, cells: np.ndarray, is_labelled: bool
) -> tuple[int, ReplayedQuery] | None:
    """Return the index and the replay of the first low-rank Gram query in `view`, or None.

    The run is replayed on the encoded rows `cells`. The query must sum the labelled or unlabelled
    rows, as `is_labelled` selects, and its matrix must have a null space of at least two dimensions
    for each continuous column.
    """
    domain = view.get_feature_domain(is_labelled)
    partition = "labelled" if is_labelled else "unlabelled"
    min_width = view.victim_row_counts[is_labelled] + 2 * len(domain.continuous_indices)
    dataset = make_labelled_dataset(view.plan.classes, *domain.decode_rows(cells))
    for index, replayed in enumerate(replay_strategy(view, dataset).iter_replayed_queries()):
        if (
            isinstance(replayed.query.statistic, GramMatrix)
            and replayed.query.row_sample.partition == partition
            and len(replayed.victim_contribution) >= min_width
        ):
            return index, replayed
    return None
