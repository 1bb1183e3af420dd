"""The ServerApp side of a simulation: forwards frames between peers without decrypting them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from flwr.serverapp import Grid

from ...communication.topology import Topology
from ...core.errors import RunFailed
from ...strategies.peer import ProgressCallback
from .messages import decode_content
from .requests import PendingRequests, wait_for_nodes
from .run_directory import RunDirectory

POLL_INTERVAL_SECONDS = 0.005
# Added to the user's timeout, since any message may have to wait for a Ray worker to start.
WORKER_STARTUP_SECONDS = 60


def wait_for_simulated_nodes(grid: Grid, timeout_seconds: float) -> list[int]:
    """Return the IDs of all simulated nodes in `grid`, once they have registered.

    Nodes register after the ServerApp has started, so the first one is queried for their total
    number. Raises RunFailed if any step takes longer than `timeout_seconds`.
    """
    first_node_id = wait_for_nodes(grid, 1, timeout_seconds)[0]
    pending = PendingRequests(grid, timeout_seconds)
    pending.send_values("query.count", {first_node_id: None})
    (reply,) = pending.wait_for_replies(POLL_INTERVAL_SECONDS)
    node_count = decode_content(reply)
    return wait_for_nodes(grid, node_count, timeout_seconds)


def relay_messages(
    grid: Grid,
    node_ids: Sequence[int],
    timeout_seconds: float,
    directory: RunDirectory,
    progress: ProgressCallback,
) -> None:
    """Run the simulated peers in rounds, forwarding their frames, until all finish or one fails.

    Args:
        grid: The connection to the simulated nodes.
        node_ids: The nodes that host the peers, assigned round-robin. Peers may outnumber them.
        timeout_seconds: The longest time without a worker's heartbeat. A round itself has no limit.
        directory: Holds the topology and the jobs, and receives the results or a peer's error.
        progress: Receives the stage and completed fraction of the spanning tree's root peer.

    Raises:
        RunFailed: A node failed or timed out, or the peers are deadlocked.
    """
    pending = PendingRequests(grid, timeout_seconds, directory.read_heartbeat)
    topology: Topology = directory.read_value("topology")
    # For each peer, its undelivered `(sender, frame)` pairs.
    inboxes: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    round_counts: Counter[int] = Counter()
    # For each blocked peer, the neighbour whose frame it needs next.
    awaited_senders: dict[int, int] = {}
    ready_peers = list(range(topology.peer_count))
    while ready_peers:
        batches = defaultdict(dict)
        for peer in ready_peers:
            node_id = node_ids[peer % len(node_ids)]
            batches[node_id][peer] = (round_counts[peer], inboxes.pop(peer, []))
            awaited_senders.pop(peer, None)
        round_counts.update(ready_peers)
        requests = {node_id: (str(directory.path), batch) for node_id, batch in batches.items()}
        pending.send_values("train.turn", requests)

        for reply in pending.wait_for_replies(POLL_INTERVAL_SECONDS):
            round_replies = decode_content(reply)
            if round_replies is None:  # A peer failed, and wrote its error to `directory`.
                return
            for peer, (frames, awaited_sender, (stage, fraction_done)) in round_replies.items():
                _route_frames(topology, peer, frames, inboxes)
                if awaited_sender is not None:
                    awaited_senders[peer] = awaited_sender
                if peer == topology.spanning_tree.root and stage:
                    progress(stage, fraction_done)

        ready_peers = [
            peer
            for peer, awaited_sender in awaited_senders.items()
            if any(sender == awaited_sender for sender, _ in inboxes[peer])
        ]
    if awaited_senders:
        blocked_peer, sender = awaited_senders.popitem()
        raise RunFailed(
            f"Deadlock: {topology.peer_names[blocked_peer]} awaits a message from "
            f"{topology.peer_names[sender]}, which will never send it."
        )


def _route_frames(
    topology: Topology,
    sender: int,
    frames: Sequence[tuple[int, bytes]],
    inboxes: dict[int, list[tuple[int, bytes]]],
) -> None:
    """Append each `(receiver, frame)` of `frames` to its receiver's inbox as `(sender, frame)`."""
    for receiver, frame in frames:
        if receiver not in topology.neighbours[sender]:
            raise LookupError(f"peer {receiver} is not a neighbour of peer {sender}")
        inboxes[receiver].append((sender, frame))
