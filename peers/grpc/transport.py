"""The gRPC server and client: one streaming method, over mutual TLS with pinned certificates."""

import ssl
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import grpc

from ...core.errors import RunFailed
from ..identity import TLS_HOST_NAME
from .frames import FRAGMENT_BYTES, FRAME_HEADER
from .reliable_link import ConnectionFailure

SERVICE_NAME = "peerfit.Peer"
METHOD_NAME = "Listen"
# The size limit of a request, which holds only a handshake.
MAX_REQUEST_BYTES = 4096
MAX_CONNECT_TIMEOUT_SECONDS = 20
KEEPALIVE_INTERVAL_MS = 1000
# A broken connection may occupy its server thread for a while after the client has reconnected.
THREADS_PER_CLIENT = 4
EXTRA_THREAD_COUNT = 4

# Substrings of gRPC's error details. The status code is the same for all of these failures.
FAILURES_BY_ERROR_TEXT = {
    "certificate_verify_failed": ConnectionFailure.WRONG_CERTIFICATE,
    "wrong_version_number": ConnectionFailure.NO_TLS,
    "connection refused": ConnectionFailure.NOT_LISTENING,
    "lookup failed": ConnectionFailure.UNKNOWN_HOST,
    "errors resolving": ConnectionFailure.UNKNOWN_HOST,
    "ping timeout": ConnectionFailure.UNRESPONSIVE,
    "keepalive": ConnectionFailure.UNRESPONSIVE,
}
# Only these substrings show that the remote end accepted the connection and then closed it.
REMOTE_CLOSE_ERROR_TEXTS = ("socket closed", "connection reset", "broken pipe", "_alert_")

# Maps a request and the authenticated client's peer index (None without TLS) to the responses.
type RequestHandler = Callable[[bytes, int | None], Iterator[bytes]]


class PeerUnreachableError(Exception):
    """An RPC to a peer failed, for the reason in `connection_failure`."""

    def __init__(self, connection_failure: ConnectionFailure) -> None:
        self.connection_failure = connection_failure


@dataclass(frozen=True)
class TlsConfig:
    """The credentials for mutual TLS.

    Attributes:
        private_key_pem: The local peer's private key.
        peer_index: The local peer's index in `certificates`.
        certificates: The pinned certificate of every peer, as DER.
    """

    private_key_pem: bytes = field(repr=False)
    peer_index: int
    certificates: Sequence[bytes]

    def get_certificate_pem(self, peer_index: int) -> bytes:
        """Return the certificate of the peer `peer_index`, as PEM."""
        return ssl.DER_cert_to_PEM_cert(self.certificates[peer_index]).encode()

    def make_server_credentials(self) -> grpc.ServerCredentials:
        """Return server credentials that require a client to present a pinned certificate."""
        pinned_certificates = b"".join(map(self.get_certificate_pem, range(len(self.certificates))))
        return grpc.ssl_server_credentials(
            [(self.private_key_pem, self.get_certificate_pem(self.peer_index))],
            root_certificates=pinned_certificates,
            require_client_auth=True,
        )

    def make_channel_credentials(self, server_index: int) -> grpc.ChannelCredentials:
        """Return client credentials that trust only the certificate of the peer `server_index`."""
        return grpc.ssl_channel_credentials(
            root_certificates=self.get_certificate_pem(server_index),
            private_key=self.private_key_pem,
            certificate_chain=self.get_certificate_pem(self.peer_index),
        )

    def get_client_index(self, context: grpc.ServicerContext) -> int:
        """Return the index of the peer whose certificate authenticated the RPC of `context`."""
        (certificate_pem,) = cast(list[bytes], context.auth_context()["x509_pem_cert"])
        return self.certificates.index(ssl.PEM_cert_to_DER_cert(certificate_pem.decode()))


class GrpcTransport:
    """One peer's gRPC server and client channels.

    Args:
        tls: The credentials for mutual TLS, or None for plaintext. Neither mode ever falls back
            to the other.
        timeout_seconds: How long a link may be down before its neighbour is considered lost. The
            connect and keepalive timeouts are derived from it.
    """

    def __init__(self, tls: TlsConfig | None, timeout_seconds: float) -> None:
        self._tls = tls
        self._options = _make_grpc_options(timeout_seconds)
        self._server: grpc.Server | None = None
        self._lock = threading.Lock()  # Guards `_channels` and `_is_closed`.
        self._channels: set[grpc.Channel] = set()
        self._is_closed = False

    def start_server(self, address: str, handle_request: RequestHandler, client_count: int) -> int:
        """Start the server, and return the bound port. Raise `RunFailed` if binding fails.

        Args:
            address: The HOST:PORT to listen on. Port 0 selects a free port.
            handle_request: Produces the response stream of each RPC.
            client_count: The expected number of clients, which sizes the thread pool.
        """

        def handle_rpc(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            client_index = self._tls.get_client_index(context) if self._tls else None
            yield from handle_request(request, client_index)

        handlers = {METHOD_NAME: grpc.unary_stream_rpc_method_handler(handle_rpc)}
        thread_count = THREADS_PER_CLIENT * client_count + EXTRA_THREAD_COUNT
        server = grpc.server(
            ThreadPoolExecutor(thread_count),
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)],
            options=[*self._options, ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
            maximum_concurrent_rpcs=thread_count,
        )
        try:
            if self._tls:
                port = server.add_secure_port(address, self._tls.make_server_credentials())
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise RunFailed(
                f"Cannot listen on {address}: the port is in use or not allowed, or the address "
                "is not this machine's. Stop the process that uses the port, or use `listen`."
            ) from None
        server.start()
        self._server = server
        return port

    def stream_replies(self, peer_index: int, address: str, request: bytes) -> Generator[bytes]:
        """Send `request` to the peer `peer_index` at `address`, and yield its responses.

        Each call opens a new connection. It yields nothing if the transport is closed.

        Raises:
            PeerUnreachableError: The connection could not be established, or was interrupted.
            ValueError: A response exceeds the maximum frame size.
        """
        channel = self._open_channel(peer_index, f"dns:///{address}")
        try:
            with self._lock:
                if self._is_closed:
                    return
                self._channels.add(channel)
                responses = channel.unary_stream(f"/{SERVICE_NAME}/{METHOD_NAME}")(request)
            yield from responses
        except grpc.RpcError as error:
            details = str(error.details()).lower()
            if "larger than max" in details:
                raise ValueError(f"a frame is larger than {FRAGMENT_BYTES:,} bytes") from None
            raise PeerUnreachableError(self._classify_error(details)) from None
        finally:
            with self._lock:
                self._channels.discard(channel)
            channel.close()

    def close(self, grace_seconds: float = 1) -> None:
        """Close all channels, and stop the server. Active responses get `grace_seconds` to end."""
        with self._lock:
            self._is_closed = True
            channels = list(self._channels)
        for channel in channels:
            channel.close()
        if self._server:
            self._server.stop(grace_seconds).wait(grace_seconds + 1)

    def _open_channel(self, peer_index: int, target: str) -> grpc.Channel:
        options = [
            *self._options,
            ("grpc.max_receive_message_length", FRAME_HEADER.size + FRAGMENT_BYTES),
        ]
        if self._tls is None:
            return grpc.insecure_channel(target, options)
        tls_options = [*options, ("grpc.ssl_target_name_override", TLS_HOST_NAME)]
        credentials = self._tls.make_channel_credentials(peer_index)
        return grpc.secure_channel(target, credentials, tls_options)

    def _classify_error(self, details: str) -> ConnectionFailure:
        """Return the type of failure that gRPC's lower-cased error `details` describe."""
        for error_text, failure in FAILURES_BY_ERROR_TEXT.items():
            if error_text in details:
                return failure
        if "failed to connect" not in details:
            return ConnectionFailure.CONNECTION_BROKEN
        if not any(error_text in details for error_text in REMOTE_CLOSE_ERROR_TEXTS):
            return ConnectionFailure.TIMED_OUT
        return ConnectionFailure.TLS_REJECTED if self._tls else ConnectionFailure.PLAINTEXT_REJECTED


def _make_grpc_options(timeout_seconds: float) -> list[tuple[str, int]]:
    """Return the gRPC options of both server and channels, given a link's `timeout_seconds`."""
    # These two timeouts are fractions of `timeout_seconds`, to leave time for another attempt.
    keepalive_timeout_ms = int(1000 * max(timeout_seconds / 3, 1))
    connect_timeout_ms = int(1000 * min(timeout_seconds / 2, MAX_CONNECT_TIMEOUT_SECONDS))
    return [
        ("grpc.enable_http_proxy", 0),
        ("grpc.so_reuseport", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.enable_retries", 0),
        # Despite its name, this option is the timeout of one connection attempt.
        ("grpc.min_reconnect_backoff_ms", connect_timeout_ms),
        ("grpc.keepalive_time_ms", KEEPALIVE_INTERVAL_MS),
        ("grpc.keepalive_timeout_ms", keepalive_timeout_ms),
        ("grpc.http2.ping_timeout_ms", keepalive_timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]
