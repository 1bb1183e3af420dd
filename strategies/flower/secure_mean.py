"""Secure aggregation of the nodes' final models, on the ServerApp side.

Each node sends its weighted model under pairwise masks, which cancel only in the sum of all
shares. If a node does not reply, the remaining nodes retry with new masks. The missing share may
still arrive, and the difference of the two sums would then reveal that node's model. Each attempt
therefore also has a blinding mask, whose seed is requested only for the final attempt.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from ...core.errors import Outcome, RunFailed
from ...privacy.mpc.prg import generate_random_words
from .messages import (
    MEAN_FIXED_POINT,
    BlindingSeedRequest,
    ControlRequest,
    MaskedShareRequest,
    unflatten_arrays,
)
from .node_registry import NodeRegistry

# From a mean of two models, either node can compute the other's.
MIN_RELEASE_NODES = 3
# Replaces `MIN_RELEASE_NODES` in a session that no more than two nodes ever joined.
MIN_RELEASE_NODES_OF_PAIR = 2

# Sends each node its request, and returns the responses that arrive in time, by node ID.
type RequestSender = Callable[[Mapping[int, ControlRequest]], dict[int, Any]]


def compute_secure_mean(
    registry: NodeRegistry, session_id: bytes, send_requests: RequestSender
) -> ArrayRecord:
    """Return the mean of the active, trained nodes' models, weighted by example count.

    Args:
        registry: The nodes of the session.
        session_id: The ID of the session.
        send_requests: Sends requests to the nodes, and returns their responses.

    Raises:
        RunFailed: Too few nodes replied to hide each model, or the blinding seed did not arrive.
    """
    node_ids = [
        node_id for node_id in registry.active_node_ids if node_id in registry.trained_node_ids
    ]
    is_pair = len(registry.joined_node_ids) <= MIN_RELEASE_NODES_OF_PAIR
    required_count = MIN_RELEASE_NODES_OF_PAIR if is_pair else MIN_RELEASE_NODES
    while len(node_ids) >= required_count:
        attempt_id = len(node_ids)  # Unique, since each retry has fewer nodes.
        responses = send_requests(_make_share_requests(registry, session_id, attempt_id, node_ids))
        if len(responses) < len(node_ids):
            node_ids = sorted(responses)
            continue
        seed = _request_blinding_seed(registry, session_id, attempt_id, node_ids, send_requests)
        layouts, shares = zip(*responses.values(), strict=True)
        blinding_mask = generate_random_words(seed, shares[0].shape)
        mean = MEAN_FIXED_POINT.decode_values(np.sum(shares, axis=0) - blinding_mask)
        return unflatten_arrays(layouts[0], mean)
    raise RunFailed(
        f"The mean was not released: it needs {required_count} trained nodes to hide each "
        f"node's model, and {len(node_ids)} replied. With release=False no mean is needed.",
        Outcome.PEER_LOST,
    )


def _make_share_requests(
    registry: NodeRegistry, session_id: bytes, attempt_id: int, node_ids: list[int]
) -> dict[int, MaskedShareRequest]:
    """Return a request for each of `node_ids`, with pairwise masks along a topology's edges.

    The first node also adds the blinding mask, from a seed that it shares with the last node.
    """
    total_example_count = sum(map(registry.get_example_count, node_ids))
    topology = registry.build_topology(node_ids)
    requests = {}
    for node_id, neighbour_indices in zip(node_ids, topology.neighbours, strict=True):
        neighbour_keys = {
            node_ids[index]: registry.public_keys[node_ids[index]] for index in neighbour_indices
        }
        weight = registry.get_example_count(node_id) / total_example_count
        blinding_key = registry.public_keys[node_ids[-1]] if node_id == node_ids[0] else b""
        requests[node_id] = MaskedShareRequest(
            session_id, attempt_id, neighbour_keys, weight, blinding_key
        )
    return requests


def _request_blinding_seed(
    registry: NodeRegistry,
    session_id: bytes,
    attempt_id: int,
    node_ids: list[int],
    send_requests: RequestSender,
) -> bytes:
    """Return the seed of the blinding mask, which hides the sum of attempt `attempt_id`.

    The first and the last of `node_ids` both hold the seed. Both are asked, and one reply suffices.
    """
    first_id = node_ids[0]
    last_id = node_ids[-1]
    requests = {
        first_id: BlindingSeedRequest(session_id, attempt_id, registry.public_keys[last_id]),
        last_id: BlindingSeedRequest(session_id, attempt_id, registry.public_keys[first_id]),
    }
    seeds = send_requests(requests)
    if not seeds:
        # A retry is unsafe: a seed that arrived late would unmask a second sum.
        raise RunFailed(
            f"The mean was not released: nodes {first_id} and {last_id}, which hold the seed "
            "of its mask, both failed to reply.",
            Outcome.PEER_LOST,
        )
    _, seed = seeds.popitem()
    return seed
