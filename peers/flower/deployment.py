"""The ServerApp side of a deployment: starts each site's peer and polls it until it exits.

Flower carries only these status polls. The peers exchange training messages directly.
"""

import math
import time
from collections.abc import Callable

from flwr.serverapp import Grid

from ...core.errors import RunFailed
from .messages import decode_content
from .requests import PendingRequests, wait_for_nodes

POLL_INTERVAL_SECONDS = 0.5
# A working site takes up to 12 s to reply, so a shorter timeout would report it as lost.
MIN_REPLY_TIMEOUT_SECONDS = 30.0


def is_simulation(grid: Grid) -> bool:
    """Return whether `grid` consists of simulated nodes rather than real SuperNodes."""
    return grid.run.primary_task_type == "flwr-simulation"


def launch_sites(
    grid: Grid, site_count: int, timeout_seconds: float, log_message: Callable[[str], None]
) -> None:
    """Start the peer at every connected SuperNode, and block until the run ends.

    Args:
        grid: The connection to the SuperNodes.
        site_count: The minimum number of SuperNodes to wait for before starting.
        timeout_seconds: The limit on that wait, and on each reply (which gets at least
            `MIN_REPLY_TIMEOUT_SECONDS`). The run ends at most one reply timeout after the last
            request to a lost SuperNode, unless the remaining sites can finish without it.
        log_message: Receives a line at the start, and each site's exit report.

    Raises:
        RunFailed: Too few SuperNodes connected, or any site did not finish.
    """
    node_ids = wait_for_nodes(grid, site_count, timeout_seconds)
    log_message(f"Starting the peers of {len(node_ids)} sites.")
    reply_timeout_seconds = max(timeout_seconds, MIN_REPLY_TIMEOUT_SECONDS)
    finished_count = _poll_sites(grid, node_ids, reply_timeout_seconds, log_message)
    failed_count = len(node_ids) - finished_count
    if failed_count:
        raise RunFailed(f"The run failed at {failed_count} of {len(node_ids)} sites.")


def _poll_sites(
    grid: Grid,
    node_ids: list[int],
    reply_timeout_seconds: float,
    log_message: Callable[[str], None],
) -> int:
    """Poll the sites until the run ends, and return how many finished successfully.

    The first request to a site starts its peer. Each later request renews the peer's lease, without
    which the peer pauses and then exits (see `lease.py`).
    """
    pending = PendingRequests(grid, reply_timeout_seconds)
    pending.send_values("train.site", dict.fromkeys(node_ids))
    send_times = dict.fromkeys(node_ids, time.monotonic())
    # For each site that is still running, whether it can finish without another site.
    tolerates_dropouts = dict.fromkeys(node_ids, False)
    finished_count = 0
    run_deadline = math.inf
    while pending and (time.monotonic() < run_deadline or any(tolerates_dropouts.values())):
        time.sleep(POLL_INTERVAL_SECONDS)
        for reply in pending.pull_replies():
            node_id = reply.metadata.src_node_id
            try:
                status = decode_content(reply)
            except RunFailed as error:
                status = (False, str(error))
                run_deadline = min(run_deadline, send_times[node_id] + reply_timeout_seconds)
            match status:
                case {"tolerates_dropouts": is_tolerant}:  # The peer is still running.
                    tolerates_dropouts[node_id] = is_tolerant
                    pending.send_values("train.site", {node_id: None})
                    send_times[node_id] = time.monotonic()
                case has_finished, exit_message:
                    del tolerates_dropouts[node_id]
                    if has_finished:
                        finished_count += 1
                    log_message(f"SuperNode {node_id}: {exit_message}")
    for node_id in tolerates_dropouts:
        log_message(
            f"SuperNode {node_id}: stopped, as its peer cannot finish without the lost site."
        )
    return finished_count
