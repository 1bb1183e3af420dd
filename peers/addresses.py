"""Parsing of HOST:PORT addresses, and the default address that a peer listens on."""

import ipaddress
import re

from ..core.errors import InputError

ADDRESS_PATTERN = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|\w[\w.-]*):(?P<port>\d{1,5})", re.ASCII)
MAX_PORT = 65535


def normalise_address(text: str) -> str:
    """Return `text` as HOST:PORT in lower case. Raise `InputError` if it has another form."""
    match = ADDRESS_PATTERN.fullmatch(text.strip().lower())
    if not match or not 1 <= int(match["port"]) <= MAX_PORT:
        raise InputError(
            f"{text!r} is not an address. Write HOST:PORT with a port from 1 to {MAX_PORT}, "
            "such as peer.example.org:7100, 192.0.2.7:7100 or [::1]:7100."
        )
    return f"{match['host']}:{int(match['port'])}"


def get_listen_address(address: str) -> str:
    """Return the address to bind for a peer that its neighbours dial at `address`.

    A loopback address is returned unchanged, so that the port is not exposed. Any other maps to
    the same port on all interfaces: behind NAT or in a container, the dialled address is not
    assigned to a local interface.
    """
    host, _, port = address.rpartition(":")
    try:
        is_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    return address if is_loopback else f"[::]:{port}"
