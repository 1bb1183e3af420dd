"""Approximate leave-one-out (LOO) cross-validation, which omits one privacy unit at a time.

It also estimates how strongly the labels within a privacy unit are correlated.
"""

from collections.abc import Iterator

import numpy as np

# The lower bound on 1 - leverage, by which a single row's correction is divided.
MIN_ROW_LOO_DENOMINATOR = 0.2
# The corresponding bound for a privacy unit with several rows. It is lower, as near-duplicates are
# fitted more closely.
MIN_GROUP_LOO_DENOMINATOR = 1e-3
# A unit's rows are left out in groups of at most this size, because the time is cubic in it.
MAX_GROUP_SIZE = 500
# Keeps a curvature positive.
CURVATURE_EPSILON = 1e-12


def compute_loo_corrections(
    features: np.ndarray,
    influence: np.ndarray,
    residuals: np.ndarray,
    curvature: np.ndarray,
    privacy_unit_ids: np.ndarray,
) -> np.ndarray:
    """Return each row's scores minus its scores under a fit without its privacy unit.

    The refit is approximated by one Newton step (Pregibon, 1981). The result has the shape of
    `residuals`.

    Args:
        features: The design matrix, of shape `(row_count, feature_count)`.
        influence: Maps a change in the gradient to the change in the fitted weights, of shape
            `(feature_count, feature_count)`.
        residuals: The log-likelihood's gradient in the scores, `(row_count, output_count)`.
        curvature: The second derivative of each row's loss, of shape `(row_count,)`.
        privacy_unit_ids: The privacy unit of each row, numbered from 0, of shape `(row_count,)`.
    """
    influence_rows = features @ influence
    leverages = np.maximum(np.einsum("ij,ij->i", influence_rows, features), 0)
    denominators = np.maximum(1 - leverages * curvature, MIN_ROW_LOO_DENOMINATOR)
    corrections = (leverages / denominators)[:, None] * residuals

    # For a group of rows, apply the same formula to the eigenvalues of its block of the hat matrix.
    for rows in _iter_row_groups(privacy_unit_ids):
        root_curvatures = np.sqrt(curvature[rows, None].astype(float) + CURVATURE_EPSILON)
        hat_block = root_curvatures * (influence_rows[rows] @ features[rows].T) * root_curvatures.T
        eigenvalues, eigenvectors = np.linalg.eigh(hat_block)
        gains = np.maximum(eigenvalues, 0) / np.maximum(1 - eigenvalues, MIN_GROUP_LOO_DENOMINATOR)
        rotated_residuals = eigenvectors.T @ (residuals[rows] / root_curvatures)
        corrections[rows] = (eigenvectors * gains) @ rotated_residuals / root_curvatures
    return corrections


def estimate_intraclass_correlation(
    y: np.ndarray, is_classification: bool, privacy_unit_ids: np.ndarray
) -> float:
    """Return the correlation, from 0 to 1, between the labels of two rows of one privacy unit.

    Args:
        y: The labels, of shape `(row_count,)`, with NaN for unlabelled rows.
        is_classification: Whether the labels are class indices. Numeric labels are compared by
            rank, which is robust to outliers.
        privacy_unit_ids: The privacy unit of each row, of shape `(row_count,)`.
    """
    labelled_rows = np.flatnonzero(~np.isnan(y))
    labelled_rows = labelled_rows[np.argsort(privacy_unit_ids[labelled_rows], kind="stable")]
    _, ranks, label_counts = np.unique(y[labelled_rows], return_inverse=True, return_counts=True)
    is_same_unit = np.diff(privacy_unit_ids[labelled_rows]) == 0
    if not is_same_unit.any() or len(label_counts) < 2:
        return 0.0

    # Compare consecutive rows of one unit with two rows drawn at random.
    rank_differences = np.diff(ranks)[is_same_unit]
    if is_classification:
        within_unit_distance = np.mean(rank_differences != 0)
        overall_distance = 1 - label_counts @ label_counts / len(labelled_rows) ** 2
    else:
        within_unit_distance = np.mean(rank_differences**2.0)
        overall_distance = 2 * ranks.var()
    return float(np.clip(1 - within_unit_distance / overall_distance, 0, 1))


def _iter_row_groups(privacy_unit_ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row indices of each unit with several rows, up to `MAX_GROUP_SIZE` at a time."""
    unit_sizes = np.bincount(privacy_unit_ids)
    rows = np.flatnonzero(unit_sizes[privacy_unit_ids] > 1)
    rows = rows[np.argsort(privacy_unit_ids[rows], kind="stable")]
    unit_starts = 1 + np.flatnonzero(np.diff(privacy_unit_ids[rows]))
    for unit_rows in np.split(rows, unit_starts):
        for start in range(0, len(unit_rows), MAX_GROUP_SIZE):
            yield unit_rows[start : start + MAX_GROUP_SIZE]
