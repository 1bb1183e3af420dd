"""The gRPC runtime on real loopback sockets, with each peer in a thread."""

import socket
import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice

import numpy as np
import pytest
from federations import make_empty_jobs, make_jobs, make_row_partitions
from socket_network import LoopbackFederation, TcpProxy, run_concurrently

from peerfit.communication.messages import MAX_MESSAGE_BYTES, ArraySpec, Envelope
from peerfit.core.errors import InputError, Outcome, RunFailed
from peerfit.core.serialisation import pack_value
from peerfit.datasets.builtin import load_wdbc
from peerfit.peers.grpc.connection_manager import wait_until
from peerfit.peers.grpc.frames import (
    FRAGMENT_BYTES,
    PROTOCOL_VERSION,
    Frame,
    FrameType,
    HandshakeMessage,
)
from peerfit.peers.grpc.reliable_link import ConnectionFailure
from peerfit.peers.grpc.runtime import make_connection_manager
from peerfit.peers.grpc.transport import GrpcTransport, PeerUnreachableError, TlsConfig
from peerfit.peers.identity import CERTIFICATE_LIFETIME, create_certificate, encode_key_as_pem
from peerfit.peers.job import train_peer
from peerfit.peers.local_runtime import run_jobs_locally
from peerfit.privacy.mpc.key_agreement import generate_ephemeral_credentials

TIMEOUT_SECONDS = 20
FLOAT64_BYTES = 8


async def count_peers(peer):
    """A minimal protocol, which returns the number of peers from one all-reduce."""
    totals = await peer.sums.total("count", {"ones": 1.0})
    return float(totals["ones"])


def make_exchange_protocol(round_count, array_length):
    """Return a protocol that exchanges arrays with all neighbours, and counts the intact ones."""

    def make_array(sender, round_index):
        return np.random.default_rng([sender, round_index]).random(array_length)

    async def exchange_arrays(peer):
        links = peer.links
        spec = {"x": ArraySpec((array_length,))}
        intact_count = 0
        for round_index in range(round_count):
            message = {"x": make_array(links.peer_index, round_index)}
            outgoing = dict.fromkeys(links.neighbours, message)
            incoming = await links.exchange_messages(f"round {round_index}", outgoing, spec)
            for sender, received in incoming.items():
                if np.array_equal(received["x"], make_array(sender, round_index)):
                    intact_count += 1
        return intact_count

    return exchange_arrays


def make_tls_config(federation, peer_index):
    private_key = federation.jobs[peer_index].credentials.private_key
    return TlsConfig(encode_key_as_pem(private_key), peer_index, federation.certificates)


def encode_handshake(federation, peer_name, protocol_version=PROTOCOL_VERSION):
    """Return a training handshake from `peer_name`, with a session ID that no real peer has."""
    handshake = HandshakeMessage(
        protocol=protocol_version,
        name=peer_name,
        federation=federation.jobs[0].credentials.federation_digest.hex(),
        purpose="train",
        session="mock session",
    )
    return handshake.model_dump_json().encode()


def encode_fragment(sequence_number, message):
    """Return a frame that carries all of `message`."""
    return Frame(FrameType.FRAGMENT, 0, sequence_number, len(message), message).to_bytes()


def call_first_peer(federation, tls, request):
    """Send `request` to peer-1 with the client credentials `tls`. Return at most two responses."""
    transport = GrpcTransport(tls, TIMEOUT_SECONDS)
    with closing(transport.stream_replies(0, federation.addresses[0], request)) as responses:
        return list(islice(responses, 2))


def assert_all_failed(results, expected_outcome):
    """Assert that all `results` are `RunFailed` with `expected_outcome`. Return their messages."""
    assert all(isinstance(result, RunFailed) for result in results), results
    assert {error.outcome for error in results} == {expected_outcome}, results
    return [str(error) for error in results]


def run_with_mock_neighbour(frames, protocol_version=PROTOCOL_VERSION):
    """Return the result or error of peer-1, when a mock of peer-2 responds with `frames`."""
    federation = LoopbackFederation(make_empty_jobs(2), timeout_seconds=5)
    finished_event = threading.Event()

    def handle_request(*_):
        yield encode_handshake(federation, "peer-2", protocol_version)
        yield from frames
        finished_event.wait(30)

    mock_transport = GrpcTransport(make_tls_config(federation, 1), TIMEOUT_SECONDS)
    with closing(mock_transport), federation.managers[1]:
        port = mock_transport.start_server("127.0.0.1:0", handle_request, 1)
        federation.addresses[1] = f"127.0.0.1:{port}"
        (result,) = federation.run_peers(count_peers, [0])
        finished_event.set()
    return result


@pytest.mark.parametrize("encryption", ["on", "off"])
def test_models_and_exchange_counts_match_local_runtime(encryption):
    partitions = make_row_partitions(load_wdbc(), 4, 0.2)
    jobs = make_jobs(partitions, strategy="hdssl", encryption=encryption)
    actual_results = LoopbackFederation(jobs).run_peers(train_peer)
    expected_results = run_jobs_locally(jobs)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert pack_value(actual.model) == pack_value(expected.model)
        assert actual.exchange_count == expected.exchange_count


def test_simultaneous_shutdown_does_not_wait_for_timeout():
    timeout_seconds = 100
    started_at = time.monotonic()
    for _ in range(10):
        federation = LoopbackFederation(make_empty_jobs(3, "complete"), timeout_seconds)
        assert federation.run_peers(count_peers) == [3, 3, 3]
    assert time.monotonic() - started_at < timeout_seconds


def test_message_over_four_mebibytes_is_delivered():
    protocol = make_exchange_protocol(round_count=1, array_length=1_500_000)
    assert LoopbackFederation(make_empty_jobs(2)).run_peers(protocol) == [1, 1]


def test_oversized_message_fails_all_peers_with_its_size_and_the_limit():
    async def send_oversized_message(peer):
        if peer.links.peer_index == 0:
            array = np.broadcast_to(0.0, MAX_MESSAGE_BYTES // FLOAT64_BYTES)
            peer.links.send_message(1, "big", {"x": array})

    results = LoopbackFederation(make_empty_jobs(3, "line")).run_peers(send_oversized_message)
    for message in assert_all_failed(results, "failed"):
        assert f"{MAX_MESSAGE_BYTES + 1:,} bytes" in message
        assert f"limit is {MAX_MESSAGE_BYTES:,}" in message


@pytest.mark.parametrize("fault", ["disconnect", "duplicate bytes", "drop traffic"])
def test_run_recovers_from_connection_faults_during_fragmented_messages(fault):
    fault_count = 2
    bytes_between_faults = 5_000_000
    faulted_blocks = []

    def inject_fault(proxy, block):
        next_fault_offset = bytes_between_faults * (len(faulted_blocks) + 1)
        if len(proxy.recorded_bytes) < next_fault_offset or len(faulted_blocks) == fault_count:
            return block
        faulted_blocks.append(block)
        if fault == "disconnect":
            proxy.close_connections()
        elif fault == "drop traffic":
            proxy.drop_traffic()
        return block * 2

    federation = LoopbackFederation(make_empty_jobs(3, "line"), timeout_seconds=9)
    protocol = make_exchange_protocol(round_count=5, array_length=300_000)
    with TcpProxy(federation.ports[1], inject_fault) as proxy:
        federation.addresses[1] = proxy.address
        assert federation.run_peers(protocol) == [5, 10, 5]
    assert len(faulted_blocks) == fault_count
    assert proxy.connection_count > 2


@pytest.mark.parametrize("encryption", ["on", "off"])
def test_captured_traffic_contains_weights_only_with_encryption_off(encryption):
    partitions = make_row_partitions(load_wdbc(), 2, 0.2)
    federation = LoopbackFederation(make_jobs(partitions, strategy="hdssl", encryption=encryption))
    sent_weights = []

    async def train_and_exchange_weights(peer):
        weights = (await train_peer(peer)).model.predictor.weights
        sent_weights.extend(weights.ravel())
        neighbour = 1 - peer.links.peer_index
        await peer.links.exchange_messages("weights", {neighbour: {"w": weights}}, {"w": weights})

    with TcpProxy(federation.ports[0]) as first, TcpProxy(federation.ports[1]) as second:
        federation.addresses = [first.address, second.address]
        assert federation.run_peers(train_and_exchange_weights) == [None, None]

    captured_bytes = bytes(first.recorded_bytes + second.recorded_bytes)
    visible_fraction = np.mean([weight.tobytes() in captured_bytes for weight in sent_weights])
    assert len(captured_bytes) > FLOAT64_BYTES * len(sent_weights)
    if encryption == "off":
        assert visible_fraction > 0.9
        assert b"mean radius" in captured_bytes
    else:
        assert visible_fraction == 0
        assert b"mean radius" not in captured_bytes


def test_unauthenticated_clients_are_rejected_without_affecting_the_run():
    federation = LoopbackFederation(make_empty_jobs(2))
    key = generate_ephemeral_credentials(1)[0].private_key
    certificates = [federation.certificates[0], create_certificate(key)]
    non_member_tls = TlsConfig(encode_key_as_pem(key), 1, certificates)

    for tls, expected_failure in [
        (non_member_tls, ConnectionFailure.TLS_REJECTED),
        (None, ConnectionFailure.PLAINTEXT_REJECTED),
    ]:
        with pytest.raises(PeerUnreachableError) as error:
            call_first_peer(federation, tls, encode_handshake(federation, "peer-2"))
        assert error.value.connection_failure is expected_failure
    with socket.create_connection(("127.0.0.1", federation.ports[0])) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")

    assert federation.run_peers(count_peers) == [2, 2]


def test_changed_key_is_reported_as_certificate_failure_at_both_peers():
    timeout_seconds = 6
    federation = LoopbackFederation(make_empty_jobs(2), timeout_seconds)
    (new_credentials,) = generate_ephemeral_credentials(1)
    job = federation.jobs[1]
    credentials = replace(job.credentials, private_value=new_credentials.private_value)
    certificates = [federation.certificates[0], create_certificate(new_credentials.private_key)]
    with federation.managers[1]:  # Closes the manager that is replaced.
        federation.managers[1] = make_connection_manager(
            replace(job, credentials=credentials), certificates, timeout_seconds
        )
    port = federation.managers[1].start_server("127.0.0.1:0")
    federation.addresses[1] = f"127.0.0.1:{port}"

    neighbour_message, changed_peer_message = map(str, federation.run_peers(count_peers))

    assert "peer-2 was refused" in neighbour_message
    assert "certificate" in neighbour_message
    assert "lacks this peer's certificate" in changed_peer_message


def test_malformed_handshake_or_name_not_matching_certificate_gets_no_response():
    federation = LoopbackFederation(make_empty_jobs(3, "complete"))
    third_peer_tls = make_tls_config(federation, 2)
    for request in (encode_handshake(federation, "peer-2"), b"not a handshake"):
        assert call_first_peer(federation, third_peer_tls, request) == []
    assert federation.run_peers(count_peers) == [3, 3, 3]


def test_non_neighbour_receives_only_a_handshake():
    federation = LoopbackFederation(make_empty_jobs(3, "line"))
    request = encode_handshake(federation, "peer-3")
    assert len(call_first_peer(federation, make_tls_config(federation, 2), request)) == 1
    assert federation.run_peers(count_peers) == [3, 3, 3]


@pytest.mark.parametrize("case", ["non-member", "another member", "expired", "expired and pinned"])
def test_wrong_server_certificate_is_rejected_before_any_request(case):
    jobs = make_empty_jobs(3, "line")
    pinned_certificates = [create_certificate(job.credentials.private_key) for job in jobs]
    if case == "non-member":
        server_key = generate_ephemeral_credentials(1)[0].private_key
        server_certificate = create_certificate(server_key)
    elif case == "another member":
        server_key = jobs[2].credentials.private_key
        server_certificate = pinned_certificates[2]
    else:
        server_key = jobs[1].credentials.private_key
        issued_at = datetime.now(UTC) - CERTIFICATE_LIFETIME - timedelta(days=1)
        server_certificate = create_certificate(server_key, issued_at)
    if case == "expired and pinned":
        pinned_certificates[1] = server_certificate

    received_requests = []

    def record_request(request, _client_index):
        received_requests.append(request)
        return iter(())

    server_certificates = [pinned_certificates[0], server_certificate, pinned_certificates[2]]
    server_tls = TlsConfig(encode_key_as_pem(server_key), 1, server_certificates)
    mock_transport = GrpcTransport(server_tls, TIMEOUT_SECONDS)
    port = mock_transport.start_server("127.0.0.1:0", record_request, 1)
    with (
        closing(mock_transport),
        pytest.raises(RunFailed, match=r"peer-2 was refused.*certificate"),
        make_connection_manager(jobs[0], pinned_certificates, TIMEOUT_SECONDS) as manager,
    ):
        manager.dial_neighbours(["", f"127.0.0.1:{port}", ""])
        wait_until(lambda: manager.failure, TIMEOUT_SECONDS)
        manager.raise_if_failed()
    assert received_requests == []


# What peer-2 sends at the start barrier, and the same message with peer-1's index.
BARRIER_MESSAGE = Envelope("start", 1, {"values": {1: True}}).to_bytes()
WRONG_INDEX_MESSAGE = Envelope("start", 1, {"values": {0: True}}).to_bytes()
INVALID_STREAMS_BY_ERROR = {
    "expected fragment 1, received 0": [encode_fragment(0, BARRIER_MESSAGE)] * 2,
    "expected fragment 0, received 5": [encode_fragment(5, BARRIER_MESSAGE)],
    "it is for 'start'": [encode_fragment(0, BARRIER_MESSAGE), encode_fragment(1, BARRIER_MESSAGE)],
    "peer indices do not match the sender's subtree": [encode_fragment(0, WRONG_INDEX_MESSAGE)],
    "frame header is invalid": [b"\x07"],
    "it is malformed": [encode_fragment(0, b"\x80\x04\x95 not a message")],
    "close frame is malformed": [Frame(FrameType.CLOSE, 0, payload=b"{").to_bytes()],
    "never sent": [Frame(FrameType.HEARTBEAT, 99).to_bytes()],
    "wrong length": [Frame(FrameType.FRAGMENT, 0, 0, 3, b"four").to_bytes()],
    f"{2**40:,} bytes, and the limit is": [Frame(FrameType.FRAGMENT, 0, 0, 2**40, b"x").to_bytes()],
    "larger than": [encode_fragment(0, bytes(2 * FRAGMENT_BYTES))],
}


def test_replayed_and_malformed_messages_are_rejected_with_sender_name():
    results = run_concurrently(run_with_mock_neighbour, INVALID_STREAMS_BY_ERROR.values())
    messages = assert_all_failed(results, "bad-message")
    for expected_reason, message in zip(INVALID_STREAMS_BY_ERROR, messages, strict=True):
        assert message.startswith("peer-2 sent a bad message")
        assert expected_reason in message


def test_protocol_version_mismatch_is_reported():
    result = run_with_mock_neighbour([], protocol_version=PROTOCOL_VERSION + 1)
    (message,) = assert_all_failed([result], "mismatch")
    assert f"peer-2 uses protocol version {PROTOCOL_VERSION + 1}" in message


def test_unrecognised_outcome_stops_the_run_with_its_cause():
    payload = b'{"outcome":"new","origin":"peer-2","cause":"Why."}'
    result = run_with_mock_neighbour([Frame(FrameType.CLOSE, 0, payload=payload).to_bytes()])
    assert assert_all_failed([result], "stopped") == ["Why. (Reported by peer-2.)"]


def test_error_names_wrong_peer_that_responds_at_an_address():
    federation = LoopbackFederation(make_empty_jobs(3, "line", encryption="off"), timeout_seconds=1)
    wrong_address = federation.addresses[2]
    federation.addresses[1] = wrong_address
    with federation.managers[1], federation.managers[2]:
        (message,) = assert_all_failed(federation.run_peers(count_peers, [0]), "peer-lost")
    assert f"peer-2 was not reached: at {wrong_address}, peer-3 responds instead" in message


def test_federation_digest_mismatch_fails_all_peers_before_protocol_starts():
    jobs = make_empty_jobs(4, "line", encryption="off")
    jobs[3] = replace(jobs[3], credentials=replace(jobs[3].credentials, federation_digest=b"other"))
    started_peers = []

    async def record_start(peer):
        started_peers.append(peer)

    results = LoopbackFederation(jobs).run_peers(record_start)
    for message in assert_all_failed(results, "mismatch"):
        assert "peer-4" in message
        assert "different federation files" in message
    assert started_peers == []


def test_tls_never_falls_back_to_plaintext():
    jobs = make_empty_jobs(2)
    jobs[1] = replace(jobs[1], plan=replace(jobs[1].plan, encryption="off"))
    tls_error, plaintext_error = LoopbackFederation(jobs, timeout_seconds=6).run_peers(count_peers)
    assert "peer-2 was refused" in str(tls_error)
    assert "without TLS" in str(tls_error)
    assert isinstance(plaintext_error, RunFailed)


@pytest.mark.parametrize("error_type", [InputError, ZeroDivisionError])
def test_private_error_fails_all_peers_without_sending_its_message(error_type):
    async def fail_at_first_peer(peer):
        await count_peers(peer)
        if peer.links.peer_index == 0:
            raise error_type("patient Smith")

    federation = LoopbackFederation(make_empty_jobs(4, "line", encryption="off"))
    with TcpProxy(federation.ports[0]) as proxy:
        federation.addresses[0] = proxy.address
        local_error, *remote_errors = federation.run_peers(fail_at_first_peer)

    assert isinstance(local_error, error_type)
    for message in assert_all_failed(remote_errors, "stopped"):
        assert message.startswith("peer-1 ")
    assert b"Its owner has the details" in proxy.recorded_bytes
    assert b"Smith" not in proxy.recorded_bytes
    assert "Smith" not in str(remote_errors)


def test_remote_failure_ends_run_during_long_computation():
    computation_seconds = 60
    max_elapsed_seconds = 50
    finished_event = threading.Event()

    async def fail_or_compute(peer):
        if peer.links.peer_index == 0:
            raise RunFailed("It diverged.", Outcome.DIVERGED)
        finished_event.wait(computation_seconds)

    started_at = time.monotonic()
    results = LoopbackFederation(make_empty_jobs(3, "line")).run_peers(fail_or_compute)
    finished_event.set()
    assert assert_all_failed(results, "diverged")[2] == "It diverged. (Reported by peer-1.)"
    assert time.monotonic() - started_at < max_elapsed_seconds


def test_all_peers_name_the_peer_that_never_started():
    federation = LoopbackFederation(make_empty_jobs(3, "line"), timeout_seconds=4)
    with federation.managers[2]:  # Stops the server of peer-3.
        pass
    for message in assert_all_failed(federation.run_peers(count_peers, [0, 1]), "peer-lost"):
        assert "peer-3 was not reached" in message
        assert "nothing is listening" in message
    assert federation.logged_messages[0] == ["Waiting for peer-2, which is waiting for peer-3."]


def test_new_session_during_run_is_reported_as_restart():
    federation = LoopbackFederation(make_empty_jobs(2))

    async def simulate_restart(peer):
        peer_index = peer.links.peer_index
        if peer_index == 1:
            request = encode_handshake(federation, "peer-2")
            call_first_peer(federation, make_tls_config(federation, 1), request)
        await count_peers(peer)
        wait_until(lambda: federation.managers[peer_index].failure, TIMEOUT_SECONDS)
        time.sleep(1)

    for message in assert_all_failed(federation.run_peers(simulate_restart), "peer-lost"):
        assert "peer-2 was lost: it restarted" in message


def test_listening_on_port_in_use_fails():
    federation = LoopbackFederation(make_empty_jobs(2))
    with (
        pytest.raises(RunFailed, match=f"Cannot listen on {federation.addresses[0]}"),
        make_connection_manager(federation.jobs[1], federation.certificates, 5) as manager,
    ):
        manager.start_server(federation.addresses[0])
    assert federation.run_peers(count_peers) == [2, 2]
