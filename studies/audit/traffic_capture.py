"""Captures the bytes that peerfit's gRPC link sends, using a TCP proxy on loopback."""

import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, pairwise

from ...communication.messages import Envelope
from ...communication.topology import Topology
from ...core.options import DEFAULT_TIMEOUT_SECONDS
from ...datasets.dataset import Dataset
from ...datasets.table import Table
from ...peers.grpc.connection_manager import wait_until
from ...peers.grpc.frames import Frame
from ...peers.grpc.reliable_link import ConnectionState, ReliableLink
from ...peers.grpc.runtime import make_connection_manager
from ...peers.identity import create_certificate
from ...peers.job import make_simulated_jobs
from ...strategies.plan import Plan

LOOPBACK = "127.0.0.1"
RECEIVE_BUFFER_BYTES = 2**20
# The header of an HTTP/2 frame (RFC 9113, section 4.1).
HTTP2_HEADER_BYTES = 9
HTTP2_LENGTH_FIELD = slice(0, 3)
HTTP2_TYPE_OFFSET = 3
HTTP2_DATA_FRAME_TYPE = 0
# The header of a gRPC message.
GRPC_HEADER_BYTES = 5
GRPC_LENGTH_FIELD = slice(1, 5)


def capture_traffic(plan: Plan, envelopes: Sequence[Envelope]) -> list[bytes]:
    """Send `envelopes` between two local peers, and return the TCP payload of each.

    The connection is encrypted as `plan` specifies. The first payload includes the handshake.
    """
    topology = Topology(("sender", "receiver"), ((0, 1),))
    empty_dataset = Dataset("", Table((), 0))
    jobs = make_simulated_jobs(plan, topology, [empty_dataset] * 2)
    certificates = [create_certificate(job.credentials.private_key) for job in jobs]
    sender, receiver = (
        make_connection_manager(job, certificates, DEFAULT_TIMEOUT_SECONDS) for job in jobs
    )
    chunks: list[bytes] = []
    chunk_boundaries = [0]
    all_sent = threading.Event()

    def keep_sender_open() -> None:
        # Each side's shutdown waits for the other's, so they need separate threads.
        with sender:
            all_sent.wait()

    with socket.create_server((LOOPBACK, 0)) as proxy, ThreadPoolExecutor(1) as executor, receiver:
        sender_port = sender.start_server(f"{LOOPBACK}:0")
        receiver_port = receiver.start_server(f"{LOOPBACK}:0")
        threading.Thread(target=_run_proxy, args=(proxy, sender_port, chunks), daemon=True).start()
        addresses = [f"{LOOPBACK}:{port}" for port in (proxy.getsockname()[1], receiver_port)]
        sender.dial_neighbours(addresses)
        receiver.dial_neighbours(addresses)
        executor.submit(keep_sender_open)
        try:
            wait_until(
                lambda: receiver.get_links_in_state(ConnectionState.CONNECTED),
                DEFAULT_TIMEOUT_SECONDS,
            )
            receiver.detect_dropouts()
            receiver.raise_if_failed()
            for envelope in envelopes:
                sender.send_envelope(1, envelope)
                receiver.receive_envelope(0)
                chunk_boundaries.append(len(chunks))
        finally:
            all_sent.set()
    return [b"".join(chunks[start:end]) for start, end in pairwise(chunk_boundaries)]


def parse_captured_messages(wire_bytes: Sequence[bytes]) -> list[Envelope]:
    """Return the envelopes in the capture `wire_bytes`, up to the first that cannot be parsed."""
    http2_frames = _iter_frames(b"".join(wire_bytes), HTTP2_HEADER_BYTES, HTTP2_LENGTH_FIELD)
    grpc_stream = b"".join(
        payload
        for header, payload in http2_frames
        if header[HTTP2_TYPE_OFFSET] == HTTP2_DATA_FRAME_TYPE
    )
    grpc_messages = _iter_frames(grpc_stream, GRPC_HEADER_BYTES, GRPC_LENGTH_FIELD)
    link = ReliableLink(0, "wiretap")
    envelopes = []
    with suppress(ValueError):
        for _, payload in islice(grpc_messages, 1, None):  # The first message is the handshake.
            link.handle_frame(Frame.from_bytes(bytes(payload)))
            if message := link.receive_message(0):
                envelopes.append(Envelope.from_bytes(message))
    return envelopes


def _iter_frames(
    data: bytes, header_size: int, length_field: slice
) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the header and payload of each length-prefixed frame in `data`.

    `length_field` is the position in the header of the big-endian payload length.
    """
    start = 0
    while start + header_size <= len(data):
        payload_start = start + header_size
        header = data[start:payload_start]
        start = payload_start + int.from_bytes(header[length_field])
        yield header, memoryview(data)[payload_start:start]


def _run_proxy(listener: socket.socket, server_port: int, chunks: list[bytes]) -> None:
    """Proxy connections on `listener` to `server_port`. Append the server's bytes to `chunks`."""
    with suppress(OSError):
        while True:
            client, _ = listener.accept()
            with client, socket.create_connection((LOOPBACK, server_port)) as server:
                threading.Thread(
                    target=_forward_bytes, args=(client, server, []), daemon=True
                ).start()
                _forward_bytes(server, client, chunks)


def _forward_bytes(source: socket.socket, destination: socket.socket, chunks: list[bytes]) -> None:
    """Copy `source` to `destination` until end of stream, appending each read to `chunks`."""
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(RECEIVE_BUFFER_BYTES):
            chunks.append(chunk)
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
