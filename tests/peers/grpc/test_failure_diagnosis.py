"""Link failures must be reported with the correct cause, and attributed to the correct peer."""

import shutil
import subprocess
import sys
import time

import pytest
from federations import make_empty_jobs
from loopback import enter_loopback_namespace
from socket_network import LoopbackFederation

from peerfit.peers.grpc import connection_manager, failure_detector
from peerfit.peers.grpc.connection_manager import wait_until
from peerfit.peers.grpc.reliable_link import ConnectionFailure, ConnectionState
from peerfit.peers.grpc.runtime import make_connection_manager

TIMEOUT_SECONDS = 20
# iproute2 commands for an isolated namespace. Packets to 192.0.2.1 are silently dropped, and
# those to 192.0.2.2 to 192.0.2.4 are rejected by their routes.
FIREWALL_COMMANDS = """
link add near type veth peer name far
address add 192.0.2.100/24 dev near
link set near up
link set far up
neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev near
route add unreachable 192.0.2.2
route add prohibit 192.0.2.3
route add blackhole 192.0.2.4
"""
# The client needs a new process, as gRPC's threads stay in the namespace in which they started.
CLIENT_SCRIPT = """
from peerfit.peers.grpc.transport import GrpcTransport, PeerUnreachableError, TlsConfig
from peerfit.peers.identity import create_certificate, encode_key_as_pem
from peerfit.privacy.mpc.key_agreement import generate_ephemeral_credentials

key = generate_ephemeral_credentials(1)[0].private_key
tls_config = TlsConfig(encode_key_as_pem(key), 0, [create_certificate(key)])
for host in range(1, 5):
    try:
        next(GrpcTransport(tls_config, 1).stream_replies(0, f"192.0.2.{host}:7100", b""))
    except PeerUnreachableError as error:
        print(error.connection_failure.value)
"""


@pytest.fixture(autouse=True)
def disable_shutdown_grace_period(monkeypatch):
    monkeypatch.setattr(connection_manager, "SHUTDOWN_GRACE_SECONDS", 0)


def make_connected_pair():
    """Return a federation of two peers that are connected in both directions."""
    federation = LoopbackFederation(make_empty_jobs(2), TIMEOUT_SECONDS)
    for manager in federation.managers:
        manager.dial_neighbours(federation.addresses)
    wait_until(
        lambda: all(
            manager.get_links_in_state(ConnectionState.CONNECTED) for manager in federation.managers
        ),
        TIMEOUT_SECONDS,
    )
    return federation


def close_immediately(*managers):
    for manager in managers:
        manager._transport.close(0)
        manager.__exit__(None, InterruptedError(), None)


def test_blocked_packets_are_reported_as_address_or_firewall_failure():
    with enter_loopback_namespace() as is_isolated:
        if not (is_isolated and shutil.which("ip")):
            pytest.skip("needs a network namespace and iproute2")
        subprocess.run(["ip", "-batch", "-"], input=FIREWALL_COMMANDS, text=True, check=True)
        output = subprocess.check_output(
            [sys.executable, "-c", CLIENT_SCRIPT], text=True, timeout=60
        )
    expected = "the connection attempt timed out; check the address and the firewalls"
    assert output.splitlines() == 4 * [expected]


@pytest.mark.parametrize(
    ("suspension_seconds", "expected_cause"),
    [(30, "peer-1 was lost: it was suspended"), (0, "peer-2")],
)
def test_timeout_is_attributed_to_local_peer_only_if_it_was_suspended(
    suspension_seconds, expected_cause, monkeypatch
):
    monkeypatch.setattr(failure_detector, "RESUME_GRACE_SECONDS", 0)
    local, neighbour = make_connected_pair().managers
    neighbour._transport.close(0)
    wait_until(lambda: local.get_links_in_state(ConnectionState.DISCONNECTED), TIMEOUT_SECONDS)
    local.detect_dropouts()
    local._failure_detector._last_checked_at -= suspension_seconds
    local.links[1].last_received_at -= 30

    def poll_for_failure():
        local.detect_dropouts()
        return local.failure

    wait_until(poll_for_failure, TIMEOUT_SECONDS)
    assert local.failure.cause.startswith(expected_cause)
    close_immediately(local, neighbour)


@pytest.mark.parametrize("has_earlier_run_ended", [False, True])
def test_restarted_peer_fails_immediately_unless_earlier_run_has_ended(has_earlier_run_ended):
    federation = make_connected_pair()
    started_at = time.monotonic()
    neighbour, original = federation.managers
    original._transport.close(0)
    if has_earlier_run_ended:
        neighbour._failure_detector.record_error(InterruptedError())

    restarted = make_connection_manager(
        federation.jobs[1], federation.certificates, TIMEOUT_SECONDS
    )
    restarted.dial_neighbours(federation.addresses)

    if has_earlier_run_ended:
        link = restarted.links[0]
        wait_until(
            lambda: link.connection_failure is ConnectionFailure.STALE_SESSION, TIMEOUT_SECONDS
        )
        assert restarted.failure is None
        assert link.connection_failure is ConnectionFailure.STALE_SESSION
    else:
        wait_until(lambda: restarted.failure, TIMEOUT_SECONDS)
        assert restarted.failure.cause == neighbour.failure.cause
        assert restarted.failure.cause.startswith("peer-2 was lost: it restarted")
    assert time.monotonic() - started_at < TIMEOUT_SECONDS
    close_immediately(neighbour, original, restarted)
