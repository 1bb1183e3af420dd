"""Array helpers: norms, distances, kernels, probability maps, shrinkage and matrix packing."""

from typing import Any

import numpy as np

# How many anchors (cluster centroids) have a non-zero weight for each row.
NEAREST_ANCHOR_COUNT = 4
# `compress_tails` is close to the identity for absolute values below this.
TAIL_COMPRESSION_THRESHOLD = 3
# Prevents division by zero when the nearest anchors are all equidistant.
ANCHOR_WEIGHT_EPSILON = 1e-12


def clip_row_norms(
    rows: np.ndarray, clip_norm: float = 1.0, row_norms: np.ndarray | None = None
) -> np.ndarray:
    """Return `rows`, (row_count, width), with each row's norm clipped to `clip_norm`.

    `row_norms`, (row_count,), replaces the L2 norms if given.
    """
    if row_norms is None:
        row_norms = np.asarray(np.linalg.norm(rows, axis=1))
    return rows / np.maximum(1, row_norms / float(clip_norm))[:, None]


def compute_row_norms(rows: np.ndarray) -> np.ndarray:
    """Return the L2 norm of each row of `rows`, (row_count, width), with shape (row_count,)."""
    if rows.shape[1] == 1:
        return np.abs(rows[:, 0])
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def compute_squared_distances(points: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distances, (point_count, anchor_count).

    `points` has shape (point_count, width) and `anchors` has shape (anchor_count, width).
    """
    point_squared_norms = np.einsum("ij,ij->i", points, points)
    anchor_squared_norms = np.einsum("ij,ij->i", anchors, anchors)
    # Including the squared norms in the matrix product saves two passes over the result.
    left = np.column_stack([points, point_squared_norms, np.ones_like(point_squared_norms)])
    right = np.vstack([-2 * anchors.T, np.ones_like(anchor_squared_norms), anchor_squared_norms])
    squared_distances = left @ right
    return np.abs(squared_distances, out=squared_distances)


def project_onto_simplex(scores: np.ndarray) -> np.ndarray:
    """Project each row of `scores`, (row_count, class_count), onto the probability simplex."""
    cumulative_excess = np.cumsum(-np.sort(-scores, axis=1), axis=1) - 1
    support_sizes = np.arange(1, scores.shape[1] + 1, dtype=scores.dtype)
    thresholds = np.max(cumulative_excess / support_sizes, axis=1, keepdims=True)
    return np.maximum(scores - thresholds, 0)


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` along the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def shrink_to_prior(
    estimate: Any,
    noise_variance: float,
    *,
    prior_mean: float | np.ndarray,
    prior_variance: float | np.ndarray,
) -> Any:
    """Return the posterior mean of a quantity that has a normal prior, given a noisy `estimate`.

    `estimate` is a float or an array, and the result has the same type. Its error is normal, with
    mean 0 and `noise_variance`. At least one of the two variances must be positive.
    """
    return prior_mean + (estimate - prior_mean) * prior_variance / (prior_variance + noise_variance)


def pack_lower_triangle(matrix: np.ndarray) -> np.ndarray:
    """Return the lower triangle of a symmetric `matrix`, (n, n), with shape (n (n + 1) / 2,)."""
    return matrix[np.tri(len(matrix), dtype=bool)]


def unpack_lower_triangle(lower_triangle: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix from which `pack_lower_triangle` made `lower_triangle`."""
    size = int((2 * len(lower_triangle)) ** 0.5)
    lower_mask = np.tri(size, dtype=bool)
    matrix = np.empty((size, size))
    matrix[lower_mask] = lower_triangle
    matrix.T[lower_mask] = lower_triangle
    return matrix


def make_batch_slices(row_count: int, batch_size: int) -> list[slice]:
    """Return consecutive slices of up to `batch_size` rows that cover `row_count` rows.

    If `row_count` is 0, the result has one slice, so a loop over it processes one empty batch.
    """
    return [slice(start, start + batch_size) for start in range(0, max(row_count, 1), batch_size)]


def compress_tails(z_scores: np.ndarray) -> np.ndarray:
    """Soft-clip `z_scores` elementwise: about the identity near 0, a square root in the tails."""
    return z_scores / np.sqrt(np.sqrt(1 + z_scores * z_scores / TAIL_COMPRESSION_THRESHOLD**2))


def compute_laplace_kernel(squared_distances: np.ndarray) -> np.ndarray:
    """Return exp(-distance) for each entry of `squared_distances`."""
    kernel = np.sqrt(squared_distances)
    np.negative(kernel, out=kernel)
    return np.exp(kernel, out=kernel)


def compute_anchor_weights(squared_distances: np.ndarray) -> np.ndarray:
    """Return the anchor graph weights (Liu, He and Chang, 2010) for `squared_distances`.

    Both arrays have shape (row_count, anchor_count). A row's weights sum to 1, and are zero for
    all but its `NEAREST_ANCHOR_COUNT` nearest anchors.
    """
    row_count, anchor_count = squared_distances.shape
    row_indices = np.arange(row_count)
    remaining_distances = squared_distances.copy()
    nearest_indices = []
    nearest_distances = []
    # Repeated argmin is faster than np.argpartition for so few neighbours.
    for _ in range(min(NEAREST_ANCHOR_COUNT + 1, anchor_count)):
        anchor_indices = remaining_distances.argmin(1)
        nearest_indices.append(anchor_indices)
        nearest_distances.append(remaining_distances[row_indices, anchor_indices])
        remaining_distances[row_indices, anchor_indices] = np.inf

    margins = nearest_distances[-1] - np.array(nearest_distances)
    weights = remaining_distances  # Reuses the buffer.
    weights.fill(0)
    weights[row_indices, nearest_indices] = margins / (margins.sum(0) + ANCHOR_WEIGHT_EPSILON)
    return weights
