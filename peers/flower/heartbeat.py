"""Heartbeats, which distinguish a long computation from a process that has stopped."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

HEARTBEAT_INTERVAL_SECONDS = 1.0


@contextmanager
def send_heartbeats(send_heartbeat: Callable[[], object]) -> Iterator[None]:
    """Call `send_heartbeat` from a background thread, on entry and periodically until exit."""
    stopped = threading.Event()

    def send_until_stopped() -> None:
        with suppress(OSError):  # The receiver has exited.
            send_heartbeat()
            while not stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
                send_heartbeat()

    thread = threading.Thread(target=send_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
