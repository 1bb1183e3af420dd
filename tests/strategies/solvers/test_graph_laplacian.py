"""Edge cases of the nearest-neighbour graph, and the cache of Laplacian terms."""

import numpy as np
import pytest

from peerfit.strategies.solvers.graph_laplacian import LaplacianTermCache, iter_similarity_blocks


def test_cache_returns_a_term_once():
    term = np.eye(4)
    cache = LaplacianTermCache(max_bytes=term.nbytes)
    cache.store_term(b"key", term)
    assert cache.pop_term(b"other key") is None
    assert cache.pop_term(b"key") is term
    assert cache.pop_term(b"key") is None


def test_cache_evicts_entries_only_when_max_bytes_would_be_exceeded():
    term = np.eye(4)

    def get_cached_keys(keys):
        cache = LaplacianTermCache(max_bytes=2 * term.nbytes)
        for key in keys:
            cache.store_term(key, term)
        return [key for key in keys if cache.pop_term(key) is not None]

    assert get_cached_keys([b"a", b"b"]) == [b"a", b"b"]
    assert get_cached_keys([b"a", b"b", b"c"]) == [b"c"]


@pytest.mark.parametrize("row_count", [1, 2, 40])
def test_knn_graph_of_duplicate_rows_has_all_self_loops_and_enough_neighbours(row_count):
    neighbour_count = 3
    x = np.ones((row_count, 2))
    ((_, graph),) = iter_similarity_blocks(x, "knn", neighbour_count=neighbour_count)
    assert np.array_equal(graph.diagonal(), np.ones(row_count))
    assert graph.max() == 1
    assert graph.sum(axis=1).min() >= min(neighbour_count + 1, row_count)
