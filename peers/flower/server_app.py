"""The ServerApp behind `--runtime flower`, which relays the runs that `runtime.py` submits.

The protocol is JSON lines over a Unix socket. Each request is the path of a run directory. The
response is any number of `[stage, fraction done]` updates and `[]` heartbeats, and then `null`.
"""

import json
import socket
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from ...core.errors import RunFailed
from .heartbeat import send_heartbeats
from .relay import relay_messages, wait_for_simulated_nodes
from .run_directory import RunDirectory

app = ServerApp()


@app.main()
def serve_runs(grid: Grid, context: Context) -> None:
    """Relay each requested run on the nodes of `grid`, until the launcher closes its socket.

    The run config in `context` gives the socket's path (`launcher`) and a `timeout` in seconds.
    """
    timeout_seconds = float(context.run_config["timeout"])
    node_ids = wait_for_simulated_nodes(grid, timeout_seconds)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(context.run_config["launcher"]))

        def send_update(update: object) -> None:
            connection.sendall(f"{json.dumps(update)}\n".encode())

        def send_progress(stage: str, fraction_done: float) -> None:
            send_update([stage, fraction_done])

        for line in connection.makefile():
            directory = RunDirectory(Path(json.loads(line)))
            try:
                with send_heartbeats(lambda: send_update([])):
                    relay_messages(grid, node_ids, timeout_seconds, directory, send_progress)
            except RunFailed as error:
                directory.record_failure(error)
            send_update(None)
