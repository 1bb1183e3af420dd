"""Test helpers on real loopback sockets: free ports, a TCP proxy, and gRPC peers in threads."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from peerfit.peers.grpc.runtime import make_connection_manager, run_peer
from peerfit.peers.identity import create_certificate

# Below the ephemeral ports, which outgoing connections could take before a test binds them.
CANDIDATE_PORTS = range(10_000, 16_000)
RECEIVE_BUFFER_BYTES = 65536


def find_free_port_range(port_count):
    """Return the first of `port_count` consecutive free ports on loopback."""
    while True:
        first_port = random.SystemRandom().choice(CANDIDATE_PORTS)
        with suppress(OSError), ExitStack() as servers:
            for port in range(first_port, first_port + port_count):
                servers.enter_context(socket.create_server(("127.0.0.1", port)))
            return first_port


class TcpProxy:
    """A proxy to a loopback port, which records the traffic and can inject faults.

    Args:
        port: The port of the upstream server.
        transform_block: Called with the proxy and each block of bytes from the upstream server.
            It returns the bytes to forward to the client.

    Attributes:
        address: The HOST:PORT that clients connect to.
        recorded_bytes: All bytes received in either direction, before any transformation.
        connection_count: The number of client connections accepted.
    """

    def __init__(self, port, transform_block=lambda proxy, block: block):
        self.recorded_bytes = bytearray()
        self.connection_count = 0
        self._upstream_port = port
        self._transform_block = transform_block
        self._sockets = []
        self._dropping_sockets = []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close_connections(self):
        """Shut down all current connections. New ones are still accepted."""
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def drop_traffic(self):
        """Discard all further data on the current connections, and leave them open."""
        self._dropping_sockets += self._sockets

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._server)
        self.close_connections()
        for connection in self._sockets:
            connection.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                self.connection_count += 1
                try:
                    upstream = socket.create_connection(("127.0.0.1", self._upstream_port))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, upstream]
                for arguments in [(client, upstream, False), (upstream, client, True)]:
                    threading.Thread(target=self._forward_data, args=arguments, daemon=True).start()

    def _forward_data(self, source, destination, is_from_upstream):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(RECEIVE_BUFFER_BYTES):
                self.recorded_bytes += block
                if is_from_upstream:
                    block = self._transform_block(self, block)
                if source not in self._dropping_sockets:
                    destination.sendall(block)
        with suppress(OSError):
            if source not in self._dropping_sockets:
                destination.shutdown(socket.SHUT_WR)


class LoopbackFederation:
    """A connection manager for each of `jobs`, listening on loopback, with `timeout_seconds`.

    Each attribute is a list by peer index. Edit `addresses` before `run_peers` to redirect the
    connections to a peer.
    """

    def __init__(self, jobs, timeout_seconds=20):
        self.jobs = jobs
        self.certificates = [create_certificate(job.credentials.private_key) for job in jobs]
        self.managers = [
            make_connection_manager(job, self.certificates, timeout_seconds) for job in jobs
        ]
        self.ports = [manager.start_server("127.0.0.1:0") for manager in self.managers]
        self.addresses = [f"127.0.0.1:{port}" for port in self.ports]
        self.logged_messages = [[] for _ in jobs]

    def run_peers(self, protocol, peer_indices=None):
        """Run `protocol` at `peer_indices` (default: all), and return each result or exception."""

        def run_one_peer(peer_index):
            log_message = self.logged_messages[peer_index].append
            with self.managers[peer_index] as manager:
                manager.dial_neighbours(self.addresses)
                return run_peer(self.jobs[peer_index], manager, protocol, log_message=log_message)

        if peer_indices is None:
            peer_indices = range(len(self.jobs))
        return run_concurrently(run_one_peer, peer_indices)


def run_concurrently(function, values):
    """Call `function` on each of `values` in its own thread. Return each result or exception."""
    with ThreadPoolExecutor(len(values)) as pool:
        futures = [pool.submit(function, value) for value in values]
    return [future.exception() or future.result() for future in futures]
