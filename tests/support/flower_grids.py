"""In-process fakes of Flower's Grid, which use its messages and contexts but no subprocess."""

from copy import deepcopy
from enum import Enum, auto
from types import SimpleNamespace
from uuid import uuid4

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import strategy_utils
from flwr.supercore.task_identity import TaskIdentity

from peerfit.cli import flower_client

RUN_ID = 1
# The node of partition `i` has the ID `FIRST_NODE_ID + i`.
FIRST_NODE_ID = 100


class FakeClock:
    """A replacement for the `time` module, whose clock advances only in `sleep`."""

    def __init__(self):
        self.elapsed_seconds = 0.0

    def monotonic(self):
        return self.elapsed_seconds

    def sleep(self, seconds):
        self.elapsed_seconds += seconds


@pytest.fixture(autouse=True)
def fake_task_identity(monkeypatch):
    """Set the task, run and node IDs, without which Flower cannot construct a Message."""
    for name in "_task_id", "_run_id", "_node_id":
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.fixture(autouse=True)
def fake_strategy_clock(monkeypatch):
    """Replace the clock of Flower's strategies, so that a reply timeout takes no real time."""
    clock = FakeClock()
    monkeypatch.setattr(strategy_utils, "monotonic", clock.monotonic)
    monkeypatch.setattr(strategy_utils, "sleep", clock.sleep)
    return clock


def set_message_id(message, message_id):
    """Assign the read-only ID of `message`, as a real Grid does when it accepts the message."""
    message.metadata.__dict__["_message_id"] = message_id


def make_node_config(node_id, node_count):
    """Return the node config that Flower's simulation engine would give `node_id`."""
    return {"partition-id": node_id - FIRST_NODE_ID, "num-partitions": node_count}


class RecordingGrid:
    """Calls peerfit's ClientApp synchronously, and records every request and reply.

    Args:
        node_count: The number of connected nodes.
        on_message: Called with each request before it is delivered, and may modify it.
        run_config: The run config of every node.
        **node_config: Extra entries for the node config of every node.
    """

    run = SimpleNamespace(primary_task_type="flwr-serverapp")

    def __init__(self, node_count, on_message=lambda message: None, run_config=None, **node_config):
        self.node_count = node_count
        self.on_message = on_message
        self.run_config = run_config or {}
        self.node_config = node_config
        self.recorded_messages = []
        self.replies = {}
        self.node_states = {}

    def get_node_ids(self):
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self.node_count)

    def push_messages(self, messages):
        for message in messages:
            self.on_message(message)
            message_id = str(len(self.recorded_messages))
            set_message_id(message, message_id)
            node_id = message.metadata.dst_node_id
            node_config = make_node_config(node_id, self.node_count) | self.node_config
            state = self.node_states.setdefault(node_id, RecordDict())
            context = Context(RUN_ID, node_id, node_config, state, self.run_config)
            reply = flower_client.app(message, context)
            self.replies[message_id] = reply
            self.recorded_messages += [message, reply]
            yield message_id

    def pull_messages(self, message_ids):
        return [self.replies.pop(key) for key in message_ids if key in self.replies]

    def get_recorded_bytes(self):
        """Return the concatenated payloads of all requests and replies."""
        return b"".join(message.content["peerfit"]["value"] for message in self.recorded_messages)


class Fault(Enum):
    """A fault that `FaultInjectingGrid` applies to one request."""

    DROP_REQUEST = auto()  # The node is down, and never processes the request.
    DROP_REPLY = auto()  # The node processes the request, but its reply misses the timeout.
    RESTART = auto()  # The node loses its state before it processes the request.


class FaultInjectingGrid:
    """Calls the ClientApp `app` synchronously on `node_count` stateful nodes.

    `choose_fault` receives each request, may modify it, and returns a `Fault` or None.

    Attributes:
        recorded_bytes: The data of every array in any request or reply.
        reply_history: A `(request, reply)` pair for each reply that was not dropped.
        disconnected_node_ids: The nodes that `get_node_ids` omits.
        contexts: The context of each node, by node ID.
    """

    def __init__(self, app, node_count, choose_fault=lambda message: None):
        self.app = app
        self.choose_fault = choose_fault
        self.recorded_bytes = bytearray()
        self.replies = {}
        self.reply_history = []
        self.disconnected_node_ids = set()
        self.contexts = {}
        for node_id in range(FIRST_NODE_ID, FIRST_NODE_ID + node_count):
            node_config = make_node_config(node_id, node_count)
            self.contexts[node_id] = Context(RUN_ID, node_id, node_config, RecordDict(), {})

    def get_node_ids(self):
        return [node_id for node_id in self.contexts if node_id not in self.disconnected_node_ids]

    def push_messages(self, messages):
        for message in messages:
            message_id = str(uuid4())
            set_message_id(message, message_id)
            reply = self._deliver_message(deepcopy(message))
            if reply is not None:
                self.replies[message_id] = reply
                self.reply_history.append((message, reply))
            yield message_id

    def pull_messages(self, message_ids):
        return [self.replies.pop(key) for key in message_ids if key in self.replies]

    def _deliver_message(self, message):
        context = self.contexts[message.metadata.dst_node_id]
        fault = self.choose_fault(message)
        self._record_message(message)
        if fault is Fault.DROP_REQUEST:
            return None
        if fault is Fault.RESTART:
            context.state = RecordDict()
        try:
            reply = self.app(message, context)
        except Exception as error:
            code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
            return Message(Error(code, repr(error)), reply_to=message)
        self._record_message(reply)
        return None if fault is Fault.DROP_REPLY else reply

    def _record_message(self, message):
        if not message.has_content():
            return
        for record in message.content.array_records.values():
            self.recorded_bytes += b"".join(array.data for array in record.values())
