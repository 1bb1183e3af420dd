"""Similarity graphs over one peer's rows, and the Laplacian penalty in Lap-RVFL's objective."""

import hashlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from threadpoolctl import threadpool_limits

from ...core.errors import InputError
from ...core.serialisation import pack_value
from ...models.network import HiddenLayer
from ...models.numerics import compute_squared_distances

GraphType = Literal["auto", "dense", "knn"]

# The graph type "auto" is dense up to this many rows, and k-nearest-neighbour above it.
DENSE_GRAPH_ROW_THRESHOLD = 4000
MAX_DENSE_GRAPH_ROWS = 15_000
# Neighbours are searched within blocks of at most this many rows, so time grows as n log n.
MAX_BLOCK_ROWS = 2048
# The approximate sample size and the iteration count that estimate a principal direction.
PRINCIPAL_DIRECTION_SAMPLE_SIZE = 256
POWER_ITERATION_COUNT = 4
MAX_CACHE_BYTES = 2**24


class LaplacianTermCache:
    """A bounded cache of `compute_laplacian_term` results, keyed by a digest of its arguments.

    A simulation needs each peer's term twice: for training, and for the centralised reference.
    An entry is therefore removed when it is read. The cache holds at most `max_bytes` of terms,
    or one term if that is larger.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._terms: dict[bytes, np.ndarray] = {}

    def pop_term(self, key: bytes) -> np.ndarray | None:
        """Remove and return the term stored under `key`, or return None."""
        return self._terms.pop(key, None)

    def store_term(self, key: bytes, term: np.ndarray) -> None:
        """Store `term` under `key`. If it does not fit, evict all other entries first."""
        # Iterate over a copy, because a simulation's threads share the cache.
        stored_bytes = sum(stored.nbytes for stored in self._terms.copy().values())
        if stored_bytes + term.nbytes > self._max_bytes:
            self._terms.clear()
        self._terms[key] = term


_TERM_CACHE = LaplacianTermCache(MAX_CACHE_BYTES)


def compute_laplacian_term(
    x: np.ndarray,
    hidden_layer: HiddenLayer,
    graph_type: GraphType = "auto",
    sigma: float | None = None,
    neighbour_count: int = 10,
) -> np.ndarray:
    """Return H'LH, (node_count, node_count), for the normalised Laplacian L = I - D^-1/2 W D^-1/2.

    H is the output of `hidden_layer` for the rows `x`, (row_count, feature_count). W is their
    similarity graph, which `iter_similarity_blocks` builds from `graph_type`, `sigma` and
    `neighbour_count`. Terms of more than `DENSE_GRAPH_ROW_THRESHOLD` rows are cached.
    """
    digest = hashlib.sha256(pack_value((x.shape, hidden_layer, graph_type, sigma, neighbour_count)))
    digest.update(np.ascontiguousarray(x).data)
    cache_key = digest.digest()
    cached_term = _TERM_CACHE.pop_term(cache_key)
    if cached_term is not None:
        return cached_term

    term = 0
    for row_indices, similarities in iter_similarity_blocks(x, graph_type, sigma, neighbour_count):
        h = hidden_layer(x[row_indices])
        normalised_h = h / np.sqrt(similarities.sum(axis=1))[:, None]
        term += h.T @ h - normalised_h.T @ (similarities @ normalised_h)
    term = (term + np.transpose(term)) / 2
    if len(x) > DENSE_GRAPH_ROW_THRESHOLD:
        _TERM_CACHE.store_term(cache_key, term)
    return term


def iter_similarity_blocks(
    x: np.ndarray,
    graph_type: GraphType = "auto",
    sigma: float | None = None,
    neighbour_count: int = 10,
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield the row indices and the dense or sparse matrix of each block of the similarities W.

    W is block diagonal, and every row has a self-loop.

    Args:
        x: The rows, (row_count, feature_count).
        graph_type: "dense" joins all pairs in one block, "knn" joins nearest neighbours within
            blocks of nearby rows, and "auto" chooses by row count.
        sigma: The bandwidth in W_ij = exp(-|x_i - x_j|^2 / (2 sigma^2)). By default, sigma^2 is
            feature_count.
        neighbour_count: The number of nearest neighbours of each row, for "knn".
    """
    variance = x.shape[1] if sigma is None else sigma**2
    row_indices = np.arange(len(x))
    if graph_type == "knn" or (graph_type == "auto" and len(x) > DENSE_GRAPH_ROW_THRESHOLD):
        for block_indices in _partition_rows(x, row_indices):
            yield block_indices, _build_knn_graph(x[block_indices], variance, neighbour_count)
        return
    if len(x) > MAX_DENSE_GRAPH_ROWS:
        raise InputError(
            f"A dense graph takes at most {MAX_DENSE_GRAPH_ROWS:,} rows. Use `settings` graph=knn."
        )
    # Transform the distances in place, because the matrix is (row_count, row_count).
    matrix = compute_squared_distances(x, x)
    np.fill_diagonal(matrix, 0)
    np.divide(matrix, -2 * variance, out=matrix)
    np.exp(matrix, out=matrix)
    yield row_indices, matrix


def _build_knn_graph(points: np.ndarray, variance: float, neighbour_count: int) -> Any:
    """Return the sparse symmetric similarity matrix of `points`, (point_count, point_count).

    Each point is joined to itself and to its `neighbour_count` nearest neighbours, with the weight
    exp(-squared distance / (2 `variance`)).
    """
    from scipy.sparse import csr_array

    point_count = len(points)
    edges_per_point = min(neighbour_count + 1, point_count)
    neighbour_indices = _find_nearest_neighbours(points, edges_per_point)
    differences = (points[indices] - points for indices in neighbour_indices.T)
    squared_distances = np.column_stack(
        [np.einsum("ij,ij->i", difference, difference) for difference in differences]
    )
    similarities = np.exp(squared_distances.ravel() / (-2 * variance))
    row_offsets = edges_per_point * np.arange(point_count + 1)
    graph = csr_array(
        (similarities, neighbour_indices.ravel(), row_offsets), (point_count, point_count)
    )
    return graph.maximum(graph.T)


def _find_nearest_neighbours(points: np.ndarray, count: int) -> np.ndarray:
    """Return indices into `points`, (point_count, count): each point, then its nearest ones."""
    from sklearn.neighbors import NearestNeighbors

    self_indices = np.arange(len(points))[:, None]
    if count == 1:
        return self_indices
    # With one thread, ties between distances do not depend on the number of cores.
    with threadpool_limits(1, "openmp"):
        search = NearestNeighbors(n_neighbors=count - 1, algorithm="brute").fit(points)
        # With no query points, a point is excluded by index, so duplicates cannot displace it.
        neighbour_indices = search.kneighbors(return_distance=False)
    return np.hstack([self_indices, np.asarray(neighbour_indices)])


def _partition_rows(x: np.ndarray, row_indices: np.ndarray) -> list[np.ndarray]:
    """Split `row_indices` of `x` into blocks of at most `MAX_BLOCK_ROWS` nearby rows.

    Each recursive split is at the median along the rows' first principal direction.
    """
    if len(row_indices) <= MAX_BLOCK_ROWS:
        return [row_indices]
    sample_stride = len(row_indices) // PRINCIPAL_DIRECTION_SAMPLE_SIZE
    direction = _estimate_principal_direction(x[row_indices[::sample_stride]])
    batches = np.array_split(row_indices, len(row_indices) // MAX_BLOCK_ROWS)
    projections = np.hstack([x[batch] @ direction for batch in batches])
    halves = np.array_split(row_indices[np.argsort(projections, kind="stable")], 2)
    return [block for half in halves for block in _partition_rows(x, half)]


def _estimate_principal_direction(sample: np.ndarray) -> np.ndarray:
    """Return the first principal direction of the rows of `sample`, by power iteration."""
    centred = sample - sample.mean(axis=0)
    direction = centred[np.argmax(np.sum(centred**2, axis=1))]
    for _ in range(POWER_ITERATION_COUNT):
        direction = centred.T @ (centred @ direction)
        direction /= np.linalg.norm(direction) or 1
    return direction
