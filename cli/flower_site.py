"""The entry point of a site's peer process in a Flower deployment.

Usage: `python -m peerfit.cli.flower_site NODE_CONFIG_JSON LEASE_DIRECTORY`. The process runs
`peerfit peer`, but only while the Flower run keeps renewing its lease.
"""

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import InputError, Outcome, RunFailed, format_settings_as_flags
from ..core.options import SiteOptions, parse_flag_values
from ..core.validation import validate_values
from ..peers.federation import read_federation
from ..peers.flower.lease import ExitReport, Lease
from .terminal import log_message
from .training_commands import run_peer_command

# Exit messages for the SuperLink, used when the error's text must stay at the site.
MISMATCH_MESSAGE = (
    "stopped, as the sites' files or settings do not match. See the site's log for details."
)
INPUT_ERROR_MESSAGE = (
    "stopped on an error in the site's files, settings or consent. See the site's log for details."
)
UNEXPECTED_ERROR_MESSAGE = "failed with an unexpected error. See the site's log for details."


def main() -> None:
    """Run the site's peer and write its exit report. Exit early on SIGTERM or lease expiry."""
    node_config = json.loads(sys.argv[1])
    lease = Lease(Path(sys.argv[2]))

    def handle_sigterm(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        log_message(
            "Error: This peer or its Flower run was stopped, or the SuperLink is unreachable."
        )
        lease.remove_directory()
        sys.exit(1)

    def stop_on_lease_expiry() -> None:
        lease.wait_for_expiry()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle_sigterm)
    threading.Thread(target=stop_on_lease_expiry, daemon=True).start()
    lease.write_exit_report(_run_site(node_config, lease))


def _run_site(node_config: Mapping[str, Any], lease: Lease) -> ExitReport:
    """Run the peer that `node_config` describes, and return whether it succeeded and a message.

    The message is sent to the SuperLink, so it contains no site data. Before each progress update,
    the peer pauses if `lease`, the Flower run's keep-alive, has not been renewed recently.
    """
    try:
        options = _parse_site_options(node_config)
        federation = read_federation(options.federation)
        min_peers = federation.plan.min_peers
        if min_peers and min_peers < federation.topology.peer_count:
            lease.declare_dropout_tolerance()
        run_peer_command(options, before_each_stage=lease.wait_for_renewal)
    except RunFailed as error:
        log_message(f"Error: {error}")
        if error.outcome is Outcome.MISMATCH:  # Its text describes the sites' columns.
            return False, MISMATCH_MESSAGE
        return False, format_settings_as_flags(str(error))
    # The text of the remaining errors may quote the site's data, so it is only logged locally.
    except (InputError, OSError) as error:
        log_message(f"Error: {error}")
        return False, INPUT_ERROR_MESSAGE
    except Exception:
        traceback.print_exc()
        return False, UNEXPECTED_ERROR_MESSAGE
    return True, "finished."


def _parse_site_options(node_config: Mapping[str, Any]) -> SiteOptions:
    """Return the options of `peerfit peer` in `node_config`, ignoring other Flower apps' keys."""
    consents = str(node_config.get("allow", "")).replace(",", " ").split()
    try:
        option_values = parse_flag_values(SiteOptions, {**node_config, "allow": consents})
        return validate_values(SiteOptions, option_values)
    except InputError as error:
        raise InputError(f"In the SuperNode's --node-config, {error}") from None


if __name__ == "__main__":
    main()
