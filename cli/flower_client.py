"""The ClientApp of `flwr run`: hosts simulated peers or, at a SuperNode, starts the site's peer."""

import json
import sys
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message

from ..peers.flower.client_app import make_simulation_app
from ..peers.flower.lease import Lease
from ..peers.flower.messages import encode_content

SITE_COMMAND = [sys.executable, "-P", "-m", f"{__package__}.flower_site"]
# How long each request waits for the peer to exit, before replying that it is still running.
REPLY_TIMEOUT_SECONDS = 6.0

app = make_simulation_app()


@app.train("site")
def run_site(message: Message, context: Context) -> Message:
    """Start the site's peer process on the first request of a run, and renew its lease on each.

    The lease is a keep-alive: the peer process exits if requests stop renewing it. The reply is
    the peer's `ExitReport`, or `{"tolerates_dropouts": bool}` while it is running.

    The peer's options come only from the node config in `context`. The content of `message` and
    the run config are ignored, because the author of the run controls them.
    """
    state_key = f"lease of run {context.run_id}"
    if state_key not in context.state:
        new_lease = Lease.start_holder([*SITE_COMMAND, json.dumps(context.node_config)])
        context.state[state_key] = ConfigRecord({"directory": str(new_lease.directory)})
    lease = Lease(Path(str(context.state[state_key]["directory"])))
    status = lease.renew_and_wait(REPLY_TIMEOUT_SECONDS)
    if status is None:
        status = {"tolerates_dropouts": lease.tolerates_dropouts}
    return Message(encode_content(status), reply_to=message)
