"""The Flower ClientApp that runs simulated peers, one round per request from the relay."""

from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ...core.errors import InputError, RunFailed
from .heartbeat import send_heartbeats
from .hosted_peer import HostedPeer
from .messages import decode_content, encode_content
from .run_directory import RunDirectory

# Flower's simulation engine gives a node exactly these keys. Any other config is a real site's.
SIMULATED_NODE_CONFIG_KEYS = {"partition-id", "num-partitions"}


def make_simulation_app() -> ClientApp:
    """Return a new ClientApp that handles `query.count` and `train.turn` messages."""
    app = ClientApp()
    app.query("count")(count_nodes)
    app.train("turn")(run_peer_rounds)
    return app


def count_nodes(message: Message, context: Context) -> Message:
    """Reply to `message` with the number of simulated nodes, from the node config in `context`."""
    return Message(encode_content(context.node_config["num-partitions"]), reply_to=message)


def run_peer_rounds(message: Message, context: Context) -> Message:
    """Run one round of each simulated peer that `message` lists.

    The request is `(run directory path, {peer index: (round index, incoming frames)})`. The reply
    is `{peer index: (outgoing frames, awaited sender index or None, progress)}`. If a peer fails,
    the reply is None, and the error is written to the run directory.

    Raises RunFailed if `context` belongs to a real site, which must not open paths that the
    author of a Flower run supplies.
    """
    if context.node_config.keys() != SIMULATED_NODE_CONFIG_KEYS:
        raise RunFailed(
            "This SuperNode is a real site and rejects simulation requests, because they contain "
            "file paths from the author of the run."
        )
    directory_path, round_requests = decode_content(message)
    directory = RunDirectory(Path(directory_path))
    hosted_peers = _get_hosted_peers(directory)
    round_replies = {}
    try:
        with send_heartbeats(directory.write_heartbeat):
            for peer_index, (round_index, incoming_frames) in round_requests.items():
                if peer_index not in hosted_peers:
                    hosted_peers[peer_index] = HostedPeer(directory, peer_index)
                peer = hosted_peers[peer_index]
                outgoing_frames = peer.run_round(round_index, incoming_frames)
                round_replies[peer_index] = (outgoing_frames, peer.awaited_sender, peer.progress)
    except (InputError, RunFailed) as error:
        directory.record_failure(error)
        return Message(encode_content(None), reply_to=message)
    return Message(encode_content(round_replies), reply_to=message)


@lru_cache(maxsize=1)
def _get_hosted_peers(directory: RunDirectory) -> dict[int, HostedPeer]:
    """Return this worker's mutable cache of peers by index. A new `directory` resets it."""
    return {}


app = make_simulation_app()
