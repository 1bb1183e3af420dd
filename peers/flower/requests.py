"""Waiting for Flower nodes and their replies, with timeouts.

`Grid.pull_messages` reports neither a disconnected node nor a crashed ClientApp, so this module
detects both, and ensures that every request ends in a reply or an error.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from ...core.errors import Outcome, RunFailed
from .messages import encode_content

# 30 days. Flower's default would drop a message to a peer that computes for half a day.
MESSAGE_TTL_SECONDS = 30 * 24 * 3600
LIVENESS_CHECK_INTERVAL_SECONDS = 0.5
NODE_POLL_INTERVAL_SECONDS = 0.1


def wait_for_nodes(grid: Grid, node_count: int, timeout_seconds: float) -> list[int]:
    """Return the sorted IDs of all nodes in `grid`, once at least `node_count` are connected.

    Raises RunFailed if that takes longer than `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        node_ids = sorted(grid.get_node_ids())
        if len(node_ids) >= node_count:
            return node_ids
        if time.monotonic() > deadline:
            raise RunFailed(
                f"{len(node_ids)} of {node_count} SuperNodes joined within {timeout_seconds:g} s.",
                Outcome.PEER_LOST,
            )
        time.sleep(NODE_POLL_INTERVAL_SECONDS)


@dataclass
class _Request:
    """A sent `message`, and the `time.monotonic()` value after which it times out."""

    message: Message
    deadline: float


class PendingRequests:
    """The requests sent over `grid` that have no reply yet, at most one per node.

    A request fails if its node disconnects, or after `timeout_seconds`. Each change in the return
    value of `read_heartbeat` restarts all timeouts. `len()` is the number of outstanding replies.
    """

    def __init__(
        self,
        grid: Grid,
        timeout_seconds: float,
        read_heartbeat: Callable[[], object] = lambda: None,
    ) -> None:
        self._grid = grid
        self._timeout_seconds = timeout_seconds
        self._read_heartbeat = read_heartbeat
        self._requests: dict[str, _Request] = {}
        self._rejections: list[Message] = []
        self._last_heartbeat = read_heartbeat()
        self._last_check_time = time.monotonic()

    def __len__(self) -> int:
        return len(self._requests) + len(self._rejections)

    def send_values(self, message_type: str, values: Mapping[int, Any]) -> None:
        """Send one message of `message_type` for each `{node ID: payload}` entry of `values`."""
        messages = [
            Message(encode_content(value), node_id, message_type, ttl=MESSAGE_TTL_SECONDS)
            for node_id, value in values.items()
        ]
        # Flower returns None or an empty ID for a message that it did not accept.
        accepted_ids = set(filter(None, self._grid.push_messages(messages)))
        deadline = time.monotonic() + self._timeout_seconds
        for message in messages:
            if message.metadata.message_id in accepted_ids:
                self._requests[message.metadata.message_id] = _Request(message, deadline)
            else:
                reason = "the SuperLink did not accept the message to it."
                self._rejections.append(_create_error_reply(message, reason))

    def pull_replies(self) -> list[Message]:
        """Return the new replies, with a NODE_UNAVAILABLE error for each failed request."""
        # Checking first lets a reply that was sent just before a disconnection take precedence.
        failures = self._find_failures()
        replies = list(self._grid.pull_messages(list(self._requests)))
        for reply in replies:
            self._requests.pop(reply.metadata.reply_to_message_id, None)
        for message_id, reason in failures.items():
            if request := self._requests.pop(message_id, None):
                replies.append(_create_error_reply(request.message, reason))
        rejections = self._rejections
        self._rejections = []
        return rejections + replies

    def wait_for_replies(self, poll_interval_seconds: float) -> list[Message]:
        """Return a reply or an error for every request, polling every `poll_interval_seconds`."""
        replies = []
        while len(self) > 0:
            time.sleep(poll_interval_seconds)
            replies += self.pull_replies()
        return replies

    def _find_failures(self) -> dict[str, str]:
        """Return the reason for each failed request, by message ID."""
        now = time.monotonic()
        if now - self._last_check_time < LIVENESS_CHECK_INTERVAL_SECONDS:
            return {}
        self._last_check_time = now
        heartbeat = self._read_heartbeat()
        if heartbeat != self._last_heartbeat:
            self._last_heartbeat = heartbeat
            for request in self._requests.values():
                request.deadline = now + self._timeout_seconds
        connected_ids = set(self._grid.get_node_ids())
        failures = {}
        for message_id, request in self._requests.items():
            if request.message.metadata.dst_node_id not in connected_ids:
                failures[message_id] = "it disconnected from the SuperLink."
            elif now > request.deadline:
                failures[message_id] = (
                    f"it sent no reply within {self._timeout_seconds:g} s. "
                    "It is unreachable, or its ClientApp crashed."
                )
        return failures


def _create_error_reply(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.NODE_UNAVAILABLE, reason), reply_to=message)
