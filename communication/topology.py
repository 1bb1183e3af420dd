"""The communication graph of a federation, and its spanning tree. Both are public to all peers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.serialisation import Serialisable

MAX_PEERS = 2000
# The number of peers, of highest degree, that are considered for the root of the spanning tree.
MAX_ROOT_CANDIDATES = 64
# A random topology has a mean degree of this factor times ln(peer_count).
MEAN_DEGREE_FACTOR = 1.45
# In an edge list file, commas, semicolons and quotes are equivalent to spaces.
SEPARATORS_TO_SPACES = str.maketrans(',;"', "   ")

# The indices of two adjacent peers.
Edge = tuple[int, int]


@dataclass(frozen=True)
class SpanningTree:
    """A breadth-first spanning tree over peer indices.

    Attributes:
        breadth_first_order: All peers, starting at the root, with parents before their children.
        parents: The parent of each peer except the root.
        children: The children of each peer.
    """

    breadth_first_order: tuple[int, ...]
    parents: dict[int, int]
    children: dict[int, list[int]]

    @property
    def root(self) -> int:
        """The index of the root, which is the leader in collective operations."""
        return self.breadth_first_order[0]

    def get_subtree(self, peer_index: int) -> set[int]:
        """Return `peer_index` and the indices of all its descendants."""
        return {peer for peer, _ in iter_breadth_first(self.children, peer_index)}


@dataclass(frozen=True)
class Topology(Serialisable, tag="topology"):
    """A connected, undirected graph of peers. `edges` holds pairs of indices into `peer_names`.

    Constructing a disconnected graph raises InputError.
    """

    peer_names: tuple[str, ...]
    edges: tuple[Edge, ...]

    def __post_init__(self) -> None:
        distances = self._compute_distances(0)
        for peer, name in enumerate(self.peer_names):
            if peer not in distances:
                raise InputError(
                    f"The topology is disconnected: no path joins {self.peer_names[0]} and {name}. "
                    "Add a link."
                )

    @property
    def peer_count(self) -> int:
        """The number of peers in the graph."""
        return len(self.peer_names)

    def make_subgraph(self, peer_indices: Sequence[int]) -> Topology:
        """Return the subgraph induced by `peer_indices`, renumbered from 0 in the given order."""
        new_indices = {peer: new_index for new_index, peer in enumerate(peer_indices)}
        edges = tuple(
            (new_indices[first], new_indices[second])
            for first, second in self.edges
            if first in new_indices and second in new_indices
        )
        return Topology(tuple(self.peer_names[peer] for peer in peer_indices), edges)

    @cached_property
    def neighbours(self) -> tuple[tuple[int, ...], ...]:
        """The sorted indices of each peer's neighbours."""
        return _build_adjacency_lists(self.peer_count, self.edges)

    @cached_property
    def spanning_tree(self) -> SpanningTree:
        """A spanning tree of minimum depth among those rooted at the peers of highest degree."""
        # Peers of high degree are near the centre, and evaluating every root takes quadratic time.
        by_degree = sorted(range(self.peer_count), key=lambda peer: -len(self.neighbours[peer]))
        root = min(by_degree[:MAX_ROOT_CANDIDATES], key=self._compute_eccentricity)
        depths = self._compute_distances(root)
        parents: dict[int, int] = {}
        children: dict[int, list[int]] = {peer: [] for peer in depths}
        for peer, depth in depths.items():
            if peer != root:
                parent = next(other for other in self.neighbours[peer] if depths[other] < depth)
                parents[peer] = parent
                children[parent].append(peer)
        return SpanningTree(tuple(depths), parents, children)

    def _compute_distances(self, start: int) -> dict[int, int]:
        """Return the hop count from `start` to each reachable peer, in breadth-first order."""
        return dict(iter_breadth_first(self.neighbours, start))

    def _compute_eccentricity(self, peer_index: int) -> int:
        return max(self._compute_distances(peer_index).values())


def make_peer_names(peer_count: int) -> tuple[str, ...]:
    """Return the default names `peer-1`, `peer-2`, ... of `peer_count` peers."""
    if not 1 <= peer_count <= MAX_PEERS:
        raise InputError(f"A federation has 1 to {MAX_PEERS} peers, not {peer_count}.")
    return tuple(f"peer-{number}" for number in range(1, peer_count + 1))


def make_topology(
    shape: str, peer_names: Sequence[str], seed: int = 0, min_peers: int | None = None
) -> Topology:
    """Return a generated topology, or one that is read from an edge list file.

    Args:
        shape: A key of `EDGE_GENERATORS`, or the path of a file with one edge per line, written as
            two peer names or 1-based peer numbers.
        peer_names: The names of the peers, in index order.
        seed: The seed of the `random` shape.
        min_peers: If given, the `random` shape stays connected after any dropouts that leave at
            least this many peers.
    """
    peer_count = len(peer_names)
    max_dropout_count = peer_count - min_peers if min_peers else 0
    # A random graph is biconnected, so it needs additional edges only for two or more dropouts.
    if shape == "random" and max_dropout_count > 1:
        edges = [
            *_generate_random_edges(peer_count, np.random.default_rng(seed)),
            *_generate_harary_edges(peer_count, max_dropout_count),
        ]
    elif shape in EDGE_GENERATORS:
        edges = EDGE_GENERATORS[shape](peer_count, np.random.default_rng(seed))
    elif Path(shape).is_file():
        edges = _read_edges(Path(shape), peer_names)
    else:
        raise InputError(
            f"The topology {shape!r} is not a file, nor one of {', '.join(EDGE_GENERATORS)}."
        )
    unique_edges = {(min(edge), max(edge)) for edge in edges if edge[0] != edge[1]}
    return Topology(tuple(peer_names), tuple(sorted(unique_edges)))


def _generate_random_edges(peer_count: int, rng: np.random.Generator) -> list[Edge]:
    """Sample uniformly, by rejection, a biconnected graph with a fixed number of edges."""
    if peer_count <= 3:
        return list(combinations(range(peer_count), 2))
    first_peers, second_peers = np.triu_indices(peer_count, 1)
    edge_count = round(MEAN_DEGREE_FACTOR * math.log(peer_count) * peer_count / 2)
    while True:
        sample = rng.choice(len(first_peers), edge_count, replace=False)
        edges = list(zip(first_peers[sample].tolist(), second_peers[sample].tolist(), strict=True))
        if _is_biconnected(_build_adjacency_lists(peer_count, edges)):
            return edges


def _generate_harary_edges(peer_count: int, max_dropout_count: int) -> list[Edge]:
    """Return a Harary graph that stays connected after any `max_dropout_count` peers are removed.

    Each peer on a ring is linked to the next `max_offset` peers. Disconnecting the ring requires
    removing two runs of `max_offset` consecutive peers, which is more than `max_dropout_count`.
    """
    max_offset = max_dropout_count // 2 + 1
    return [
        (peer, (peer + offset) % peer_count)
        for peer in range(peer_count)
        for offset in range(1, max_offset + 1)
    ]


def _is_biconnected(neighbours: Sequence[Sequence[int]]) -> bool:
    """Return whether the graph with adjacency lists `neighbours` is connected with no cut vertex.

    Uses the low points of an iterative depth-first search (Hopcroft and Tarjan, 1973).
    """
    depths = {0: 0}
    low_points = {0: 0}
    stack = [(0, iter(neighbours[0]))]
    while stack:
        peer, remaining_neighbours = stack[-1]
        neighbour = next(remaining_neighbours, None)
        if neighbour is None:
            stack.pop()
            if len(stack) <= 1:  # The root's first subtree must contain all other peers.
                break
            parent = stack[-1][0]
            if low_points[peer] >= depths[parent]:
                return False
            low_points[parent] = min(low_points[parent], low_points[peer])
        elif neighbour in depths:
            low_points[peer] = min(low_points[peer], depths[neighbour])
        else:
            depths[neighbour] = len(stack)
            low_points[neighbour] = len(stack)
            stack.append((neighbour, iter(neighbours[neighbour])))
    return len(depths) == len(neighbours)


# For each topology shape, a function from the peer count and a random generator to the edges.
EDGE_GENERATORS: dict[str, Callable[[int, np.random.Generator], Iterable[Edge]]] = {
    "random": _generate_random_edges,
    "ring": lambda peer_count, _: pairwise([*range(peer_count), 0]),
    "line": lambda peer_count, _: pairwise(range(peer_count)),
    "star": lambda peer_count, _: ((0, leaf) for leaf in range(1, peer_count)),
    "complete": lambda peer_count, _: combinations(range(peer_count), 2),
}


def _read_edges(path: Path, peer_names: Sequence[str]) -> Iterator[Edge]:
    """Yield the edges in the file `path`. Names are case-insensitive, and `#` starts a comment."""
    peer_indices = {str(peer + 1): peer for peer in range(len(peer_names))}
    peer_indices |= {name.casefold(): peer for peer, name in enumerate(peer_names)}
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for line_number, line in enumerate(lines, start=1):
        content = line.partition("#")[0]
        endpoints = content.translate(SEPARATORS_TO_SPACES).casefold().split()
        if not endpoints:
            continue
        if len(endpoints) != 2 or not all(endpoint in peer_indices for endpoint in endpoints):
            raise InputError(
                f"{path}, line {line_number}: {line!r} is not a link. Write two peers on each "
                f"line, by name (such as {peer_names[0]}) or by number from 1 to {len(peer_names)}."
            )
        yield peer_indices[endpoints[0]], peer_indices[endpoints[1]]


def _build_adjacency_lists(peer_count: int, edges: Iterable[Edge]) -> tuple[tuple[int, ...], ...]:
    neighbour_sets: list[set[int]] = [set() for _ in range(peer_count)]
    for first, second in edges:
        neighbour_sets[first].add(second)
        neighbour_sets[second].add(first)
    return tuple(tuple(sorted(neighbours)) for neighbours in neighbour_sets)


def iter_breadth_first(
    adjacency: Sequence[Iterable[int]] | Mapping[int, Iterable[int]], start: int
) -> Iterator[tuple[int, int]]:
    """Yield `(peer_index, hop_count)` for each peer reachable from `start`, nearest first.

    `adjacency[peer_index]` lists the peers that are one hop from `peer_index`.
    """
    hop_counts = {start: 0}
    queue = [start]
    yield start, 0
    for peer in queue:
        for neighbour in adjacency[peer]:
            if neighbour not in hop_counts:
                hop_counts[neighbour] = hop_counts[peer] + 1
                queue.append(neighbour)
                yield neighbour, hop_counts[neighbour]
