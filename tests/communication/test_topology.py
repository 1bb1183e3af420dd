"""Tests of generated topologies, edge list files and spanning trees, checked against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components, shortest_path

from peerfit.communication.topology import EDGE_GENERATORS, make_peer_names, make_topology
from peerfit.core.errors import InputError


def build_adjacency_matrix(topology):
    adjacency = np.zeros((topology.peer_count, topology.peer_count))
    for first, second in topology.edges:
        adjacency[first, second] = 1
    return adjacency


@given(st.sampled_from(list(EDGE_GENERATORS)), st.integers(1, 30), st.integers(0, 99))
def test_spanning_tree_covers_all_peers_with_minimum_depth(shape, peer_count, seed):
    topology = make_topology(shape, make_peer_names(peer_count), seed)
    distances = shortest_path(build_adjacency_matrix(topology), directed=False)
    tree = topology.spanning_tree
    depths = distances[tree.root]
    graph_radius = distances.max(axis=1).min()

    assert tree.get_subtree(tree.root) == set(range(peer_count))
    assert depths.max() == graph_radius
    for child, parent in tree.parents.items():
        assert distances[child, parent] == 1
        assert depths[child] == depths[parent] + 1


@pytest.mark.parametrize(("peer_count", "expected_degree"), [(8, 3.0), (24, 4.6)])
def test_random_topology_has_expected_mean_degree_and_depends_on_seed(peer_count, expected_degree):
    peer_names = make_peer_names(peer_count)
    edges = make_topology("random", peer_names, seed=0).edges
    assert 2 * len(edges) / peer_count == pytest.approx(expected_degree, abs=0.05)
    assert edges == make_topology("random", peer_names, seed=0).edges
    assert edges != make_topology("random", peer_names, seed=1).edges


@pytest.mark.parametrize("peer_count", [*range(3, 13), 40])
def test_random_topology_is_biconnected(peer_count):
    for seed in range(8):
        topology = make_topology("random", make_peer_names(peer_count), seed)
        adjacency = build_adjacency_matrix(topology)
        for removed_peer in range(peer_count):
            subgraph = np.delete(np.delete(adjacency, removed_peer, axis=0), removed_peer, axis=1)
            component_count, _ = connected_components(subgraph, directed=False)
            assert component_count == 1


def test_edge_list_accepts_names_and_numbers(tmp_path):
    path = tmp_path / "links.txt"
    path.write_text("# links\r\n1 2\r\n\r\nPeer-2, peer-3\r\n3;2\r\n", encoding="utf-8-sig")
    assert make_topology(str(path), make_peer_names(3)).edges == ((0, 1), (1, 2))


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("1 2\n3 4\n", "disconnected.*peer-1 and peer-3"),
        ("1 2\n2 5\n", "line 2"),
        ("1 2 3", "line 1"),
    ],
)
def test_invalid_edge_list_error_names_the_cause(tmp_path, content, expected_error):
    path = tmp_path / "links.txt"
    path.write_text(content)
    with pytest.raises(InputError, match=expected_error):
        make_topology(str(path), make_peer_names(4))
