"""The base class of the gossip strategies, which relays payloads without decrypting them."""

import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from logging import INFO, WARNING
from types import SimpleNamespace
from typing import Any, cast, override

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.serverapp.strategy.strategy_utils import send_and_receive

from ...communication.topology import EDGE_GENERATORS
from ...core.errors import InputError, Outcome, RunFailed
from .messages import (
    RECORD_KEY,
    UNKNOWN_SESSION_REASON,
    ControlRequest,
    InitRequest,
    RoundReply,
    RoundRequest,
    flatten_arrays,
    pack_record,
    unpack_record,
)
from .node_registry import NodeRegistry
from .secure_mean import compute_secure_mean

# Takes a round number and the ServerApp's arrays, and returns their metrics.
type EvaluateFunction = Callable[[int, ArrayRecord], MetricRecord | None]

DEFAULT_TIMEOUT_SECONDS = 3600  # The same as FedAvg's.
NODE_POLL_INTERVAL_SECONDS = 1
SESSION_ID_BYTES = 16


class RelayStrategy(FedAvg):
    """A strategy with FedAvg's sampling, parameters and metrics, whose models stay at the nodes.

    Each round, a node receives its neighbours' latest payloads, trains, and returns new payloads
    for them. Subclasses choose the mixing weights. `GossipAvg` documents the parameters.
    """

    is_admm = False

    def __init__(
        self,
        *args: Any,
        topology: str = "random",
        encryption: bool | str = True,
        release: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if topology not in EDGE_GENERATORS:
            raise InputError(
                f"`topology` must be one of {', '.join(EDGE_GENERATORS)}, not {topology!r}."
            )
        if encryption not in (True, False, "on", "off"):
            raise InputError(f"`encryption` must be True or False, not {encryption!r}.")
        self.topology = topology
        self.encryption = encryption in (True, "on")
        self.release = release
        self._reset_session(round_count=0, timeout_seconds=DEFAULT_TIMEOUT_SECONDS)

    @abstractmethod
    def compute_mixing_weights(self, node_id: int) -> dict[int, float]:
        """Return the weight (0 to 1) of each neighbour's payload in the update of `node_id`."""

    def make_node_config(self, node_id: int) -> dict[str, float]:
        """Return the entries to add to the train config of `node_id`."""
        return {}

    @override
    def summary(self) -> None:
        """Log the topology and the encryption setting, and then FedAvg's settings."""
        encryption_status = "encrypted" if self.encryption else "unencrypted"
        log(INFO, "\t├──> Gossip: %s topology, %s", self.topology, encryption_status)
        super().summary()

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFunction | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Run a new gossip session, and return its metrics and the nodes' mean model.

        The ServerApp has a model only before the first round and after the last. In between, and
        with `release=False`, `Result.arrays` is empty.

        Args:
            grid: The connection to the nodes.
            initial_arrays: The model from which every node starts.
            num_rounds: The maximum number of rounds, at least 1.
            timeout: The limit in seconds on each wait for replies, or for enough nodes to connect.
            train_config: Sent to the nodes with each train request.
            evaluate_config: Sent to the nodes with each evaluate request.
            evaluate_fn: Called with the round number and the arrays, for the initial arrays and
                the released mean only.
            should_stop: Called after each round with its number and the result so far. If it
                returns True, that round is the last.

        Raises:
            RunFailed: No node trained, or too few nodes connected or remain to release the mean.
        """
        if num_rounds < 1:
            raise InputError(f"`num_rounds` must be at least 1, not {num_rounds}.")

        def evaluate_if_available(round_number: int, arrays: ArrayRecord) -> MetricRecord | None:
            if evaluate_fn is None or (round_number > 0 and not arrays):
                return None
            return evaluate_fn(round_number, arrays)

        def stop_if_requested(round_number: int, result: Result) -> bool:
            if should_stop is None or not should_stop(round_number, result):
                return False
            if round_number < num_rounds:  # In the last round, `aggregate_train` releases the mean.
                result.arrays = self._release_final_arrays()
                metrics = evaluate_if_available(round_number, result.arrays)
                if metrics is not None:
                    result.evaluate_metrics_serverapp[round_number] = metrics
            return True

        self._reset_session(num_rounds, timeout)
        return super().start(
            grid,
            initial_arrays,
            num_rounds,
            timeout,
            train_config,
            evaluate_config,
            None if evaluate_fn is None else evaluate_if_available,
            stop_if_requested,
        )

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the train requests of `server_round`, with `config`, for a sample of `grid`.

        It also sends new nodes the initial model (round 1's `arrays`), and updates the topology.
        """
        registry = self.node_registry
        if server_round == 1:
            self._initial_arrays = arrays
        snapshot = self._wait_for_nodes(grid, self.min_train_nodes)
        fedavg_messages = list(super().configure_train(server_round, arrays, config, snapshot))
        self._grid = grid
        connected_node_ids = set(snapshot.get_node_ids())
        self._initialise_nodes(connected_node_ids - registry.public_keys.keys())
        registry.update_topology(connected_node_ids)
        messages = self._make_round_messages(server_round, fedavg_messages, config)
        # Each round counts as missed until `aggregate_train` receives a valid reply.
        registry.missed_round_counts.update(message.metadata.dst_node_id for message in messages)
        return messages

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Queue the payloads in `replies` for their receivers, and return arrays and metrics.

        The arrays are the released mean if `server_round` is the last round, and otherwise empty.
        """
        registry = self.node_registry
        valid_replies = self._select_valid_replies(replies, is_train=True)
        round_replies = self._unpack_round_replies(valid_replies)
        for reply, (node_id, round_reply) in zip(valid_replies, round_replies.items(), strict=True):
            (node_metrics,) = reply.content.metric_records.values()
            registry.missed_round_counts[node_id] = 0
            example_count = node_metrics[self.weighted_by_key]
            if example_count:
                registry.example_counts[node_id] = float(np.sum(example_count))
                registry.trained_node_ids.add(node_id)
            for receiver_id, payload in round_reply.payloads.items():
                if receiver_id in registry.public_keys:
                    registry.pending_payloads[receiver_id][node_id] = payload
        is_last_round = server_round == self._round_count
        # With None in place of empty arrays, Flower would return the initial arrays as the result.
        arrays = self._release_final_arrays() if is_last_round else ArrayRecord()
        metrics = self._aggregate_metrics(self.train_metrics_aggr_fn, valid_replies, round_replies)
        return arrays, metrics

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the evaluate requests of `server_round`, with `config`, for a sample of `grid`.

        Each node evaluates its local model, so `arrays` is not sent.
        """
        if not self.fraction_evaluate:
            return []
        snapshot = self._wait_for_nodes(grid, self.min_evaluate_nodes)
        fedavg_messages = super().configure_evaluate(server_round, arrays, config, snapshot)
        return self._make_round_messages(server_round, fedavg_messages, config)

    @override
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the aggregated metrics in the `replies` of `server_round`, if any is valid."""
        valid_replies = self._select_valid_replies(replies, is_train=False)
        round_replies = self._unpack_round_replies(valid_replies)
        return self._aggregate_metrics(self.evaluate_metrics_aggr_fn, valid_replies, round_replies)

    def _reset_session(self, round_count: int, timeout_seconds: float) -> None:
        self.node_registry = NodeRegistry(self.topology)
        self._session_id = secrets.token_bytes(SESSION_ID_BYTES)
        self._round_count = round_count
        self._timeout_seconds = timeout_seconds

    def _wait_for_nodes(self, grid: Grid, sample_size: int) -> Grid:
        """Wait until `grid` has enough nodes for `sample_size`, and return a snapshot of its IDs.

        FedAvg's sampling waits for nodes with no timeout. On the snapshot, it never has to wait.
        """
        required_count = max(self.min_available_nodes, sample_size)
        deadline = time.monotonic() + self._timeout_seconds
        node_ids = list(grid.get_node_ids())
        while len(node_ids) < required_count:
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"{len(node_ids)} of the {required_count} required nodes were connected "
                    f"after timeout={self._timeout_seconds:g} s.",
                    Outcome.PEER_LOST,
                )
            log(INFO, "Waiting for nodes: %d of %d connected.", len(node_ids), required_count)
            time.sleep(min(NODE_POLL_INTERVAL_SECONDS, self._timeout_seconds))
            node_ids = list(grid.get_node_ids())
        return cast(Grid, SimpleNamespace(get_node_ids=lambda: node_ids))

    def _initialise_nodes(self, node_ids: set[int]) -> None:
        """Send the initial arrays to `node_ids`, and register the public keys that they return.

        The request has nothing under `arrayrecord_key`, so a ClientApp without the mod cannot
        train on it and reply with an unencrypted model.
        """
        if not node_ids:
            return
        registry = self.node_registry
        layout, model = flatten_arrays(self._initial_arrays)
        request = InitRequest(self._session_id, layout, model, self.encryption)
        registry.public_keys |= self._send_control_requests(dict.fromkeys(node_ids, request))
        registry.joined_node_ids.update(registry.public_keys)
        if not registry.public_keys:
            raise RunFailed(
                f"No node replied to {type(self).__name__}. "
                "Each needs ClientApp(mods=[gossip_mod])."
            )

    def _make_round_messages(
        self, round_number: int, fedavg_messages: Iterable[Message], config: ConfigRecord
    ) -> list[Message]:
        """Return a `RoundRequest` message for each initialised node that FedAvg sampled."""
        messages = []
        for fedavg_message in fedavg_messages:
            node_id = fedavg_message.metadata.dst_node_id
            message_type = fedavg_message.metadata.message_type
            if node_id not in self.node_registry.public_keys:
                continue
            request = self._make_round_request(round_number, node_id)
            node_config = {**config}
            if message_type == MessageType.TRAIN:
                node_config.update(self.make_node_config(node_id))
            content = RecordDict(
                {self.configrecord_key: ConfigRecord(node_config), RECORD_KEY: pack_record(request)}
            )
            messages.append(Message(content, node_id, message_type))
        return messages

    def _make_round_request(self, round_number: int, node_id: int) -> RoundRequest:
        registry = self.node_registry
        neighbour_keys = {
            neighbour_id: registry.public_keys[neighbour_id]
            for neighbour_id in registry.get_neighbours(node_id)
            if neighbour_id in registry.public_keys
        }
        payloads = {
            sender_id: payload
            for sender_id, payload in registry.pending_payloads[node_id].items()
            if sender_id in neighbour_keys
        }
        return RoundRequest(
            session_id=self._session_id,
            round_number=round_number,
            public_keys=neighbour_keys,
            mixing_weights=self.compute_mixing_weights(node_id) if neighbour_keys else {},
            payloads=payloads,
            is_admm=self.is_admm,
            arrays_key=self.arrayrecord_key,
        )

    def _select_valid_replies(self, replies: Iterable[Message], is_train: bool) -> list[Message]:
        """Return the `replies` that are not errors, and unregister nodes that lost their state."""
        replies = list(replies)
        for reply in replies:
            if reply.has_error() and reply.error.reason == UNKNOWN_SESSION_REASON:
                self.node_registry.remove_node(reply.metadata.src_node_id)
        valid_replies, _ = self._check_and_log_replies(replies, is_train=is_train)
        return valid_replies

    def _unpack_round_replies(self, replies: Iterable[Message]) -> dict[int, RoundReply]:
        """Return each node's `RoundReply`, and discard the payloads that it acknowledges."""
        round_replies = {}
        for reply in replies:
            node_id = reply.metadata.src_node_id
            round_replies[node_id] = unpack_record(reply.content)
            self.node_registry.pending_payloads.pop(node_id, None)
        return round_replies

    def _aggregate_metrics(
        self,
        aggregate_records: Callable[[list[RecordDict], str], MetricRecord],
        replies: list[Message],
        round_replies: Mapping[int, RoundReply],
    ) -> MetricRecord | None:
        """Return the metrics of `replies` combined by `aggregate_records`, or None if no replies.

        The added metric "disagreement" is the root mean square of that field of `round_replies`.
        """
        if not replies:
            return None
        metrics = aggregate_records([reply.content for reply in replies], self.weighted_by_key)
        squares = [round_reply.disagreement**2 for round_reply in round_replies.values()]
        metrics["disagreement"] = math.sqrt(sum(squares) / len(squares))
        return metrics

    def _release_final_arrays(self) -> ArrayRecord:
        """Return the nodes' mean model, or empty arrays if `release` is false.

        Call once per session: the difference of two released means could expose a node's model.
        """
        if not self.node_registry.example_counts:
            raise RunFailed(
                f"{type(self).__name__} has no trained model: no node returned a train reply "
                f"with {self.weighted_by_key!r} above 0. The log has the nodes' errors."
            )
        if not self.release:
            return ArrayRecord()
        return compute_secure_mean(
            self.node_registry, self._session_id, self._send_control_requests
        )

    def _send_control_requests(self, requests: Mapping[int, ControlRequest]) -> dict[int, Any]:
        """Send each node its request, and return the responses that arrive in time, by node ID."""
        messages = [
            Message(RecordDict({RECORD_KEY: pack_record(request)}), node_id, MessageType.TRAIN)
            for node_id, request in requests.items()
        ]
        responses = {}
        # Unlike Grid.send_and_receive, this stops waiting for a node that has disconnected.
        for reply in send_and_receive(self._grid, messages, self._timeout_seconds):
            node_id = reply.metadata.src_node_id
            if reply.has_error():
                log(WARNING, "Node %d failed: %s", node_id, reply.error.reason)
            elif RECORD_KEY in reply.content:
                responses[node_id] = unpack_record(reply.content)
        return responses
