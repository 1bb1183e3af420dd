"""A network namespace with only a loopback interface, to isolate tests that start Flower or Ray.

As a script, this module runs the command given by its arguments in such a namespace.
"""

import ctypes
import fcntl
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

CLONE_NEWNET = 0x40000000  # Selects the network namespace in unshare(2) and setns(2).
SIOCSIFFLAGS = 0x8914  # The ioctl request that sets an interface's flags.
IFF_UP = 1  # The flag that enables an interface.
IFREQ = struct.Struct("16sH22x")  # struct ifreq: interface name, flags, padding.


@contextmanager
def enter_loopback_namespace():
    """Move this thread, and the threads and processes that it starts, to a new network namespace.

    Yield whether that succeeded, as it requires Linux and root privileges.
    """
    libc = ctypes.CDLL(None)
    if sys.platform != "linux":
        yield False
        return
    with Path("/proc/thread-self/ns/net").open() as original_namespace:
        if libc.unshare(CLONE_NEWNET) != 0:
            yield False
            return
        try:
            with socket.socket() as control_socket:
                fcntl.ioctl(control_socket, SIOCSIFFLAGS, IFREQ.pack(b"lo", IFF_UP))
            yield True
        finally:
            assert libc.setns(original_namespace.fileno(), CLONE_NEWNET) == 0


if __name__ == "__main__":
    with enter_loopback_namespace():
        sys.exit(subprocess.call(sys.argv[1:]))
