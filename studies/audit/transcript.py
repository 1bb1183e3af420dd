"""Records the transcript of an in-memory run, and restricts it to each adversary's view.

The leader is the root of the aggregation tree, and computes the total of each all-reduce. The
victims are the attacked peers. A wiretap is a passive eavesdropper on all links.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike

from ...communication.aggregation import AllReduce, Arrays, Bounds
from ...communication.messages import Envelope, Message, MessageSpec
from ...communication.topology import Topology
from ...datasets.dataset import Dataset, concatenate_datasets
from ...models.model import Model
from ...peers.job import Job, ignore_event, train_peer
from ...peers.local_runtime import run_protocol_locally
from ...privacy.mpc.secure_channel import SecureChannel
from ...strategies.gossip.average_consensus import AverageConsensus
from ...strategies.peer import Peer, ProgressCallback, Result
from ...strategies.plan import Plan
from .feature_domain import FeatureDomain
from .traffic_capture import capture_traffic, parse_captured_messages


class SentMessage(NamedTuple):
    """An envelope, with the peer indices of its sender and receiver."""

    sender: int
    receiver: int
    envelope: Envelope


class AggregationRecord(NamedTuple):
    """One all-reduce as logged by one peer. `total` is empty except at the tree's root."""

    step: str
    local_contribution: Arrays
    total: Arrays
    broadcast_result: Message


class ObservedAggregate(NamedTuple):
    """One all-reduce as an adversary observes it: the victims' sum and the broadcast result."""

    step: str
    victim_contribution: Arrays
    broadcast_result: Message


@dataclass(frozen=True)
class AdversaryView:
    """All the information that an attack may use.

    Attributes:
        adversary_name: The adversary's name in reports.
        plan: The run's public configuration.
        topology: The run's network.
        adversary_peers: The indices of the colluding peers. Empty for a wiretap.
        auxiliary_datasets: The rows that the adversary holds.
        messages: The messages that it sent, received or read from the wire.
        decrypted_messages: The end-to-end encrypted messages addressed to it, as plaintext.
        victim_peers: The smallest group of peers whose summed contribution it can isolate.
        aggregates: The contribution of `victim_peers` to each all-reduce.
        model: The adversary's model. For a wiretap, the leader's, which the broadcasts determine.
        victim_row_counts: The victims' numbers of labelled (key True) and unlabelled (key False)
            rows, which the adversary is assumed to know.
    """

    adversary_name: str
    plan: Plan
    topology: Topology
    adversary_peers: tuple[int, ...]
    auxiliary_datasets: list[Dataset]
    messages: list[SentMessage]
    decrypted_messages: list[Envelope]
    victim_peers: tuple[int, ...]
    aggregates: list[ObservedAggregate]
    model: Model
    victim_row_counts: dict[bool, int]
    _domain_cache: dict[bool, FeatureDomain] = field(default_factory=dict, init=False)

    def get_feature_domain(self, is_labelled: bool = True) -> FeatureDomain:
        """Return the adversary's prior over labelled rows if `is_labelled`, or else unlabelled."""
        if is_labelled not in self._domain_cache:
            self._domain_cache[is_labelled] = FeatureDomain(
                self.model.schema, concatenate_datasets(self.auxiliary_datasets), is_labelled
            )
        return self._domain_cache[is_labelled]

    def get_messages_by_sender(self, step: str) -> dict[int, list[Message]]:
        """Return each honest peer's messages for `step`, on the first link that it used."""
        first_receivers: dict[int, int] = {}
        messages_by_sender: dict[int, list[Message]] = {}
        for sender, receiver, envelope in self.messages:
            if envelope.step != step or sender in self.adversary_peers:
                continue
            if first_receivers.setdefault(sender, receiver) == receiver:
                messages_by_sender.setdefault(sender, []).append(envelope.message)
        return messages_by_sender

    def get_aggregates(self, step: str) -> list[ObservedAggregate]:
        """Return the observed aggregates whose step name is `step`, in order."""
        return [aggregate for aggregate in self.aggregates if aggregate.step == step]


@dataclass(frozen=True)
class Transcript:
    """The record of one run.

    Attributes:
        jobs: Each peer's input.
        messages: The messages on all links, in the order of sending.
        aggregation_logs: The all-reduces of the leader and of each observed peer, by peer index.
        decrypted_messages: The end-to-end encrypted messages that each logged peer received.
        results: Each peer's output.
    """

    jobs: Sequence[Job]
    messages: list[SentMessage]
    aggregation_logs: dict[int, list[AggregationRecord]]
    decrypted_messages: dict[int, list[Envelope]]
    results: list[Result]

    def build_peer_view(
        self, adversary_peers: Sequence[int], target_peer: int | None = None
    ) -> AdversaryView:
        """Return the joint view of `adversary_peers`. Its victims include `target_peer`, if set."""
        peer_count = len(adversary_peers)
        adversary_name = "one peer" if peer_count == 1 else f"{peer_count} colluding peers"
        datasets = [self.jobs[peer].data for peer in adversary_peers]
        messages = [
            message
            for message in self.messages
            if message.sender in adversary_peers or message.receiver in adversary_peers
        ]
        return self._build_view(
            adversary_name, tuple(adversary_peers), datasets, messages, target_peer
        )

    def build_wiretap_view(self, auxiliary_dataset: Dataset) -> AdversaryView:
        """Return the view of a passive eavesdropper on all links.

        It has no rows of its own, so it is given `auxiliary_dataset`, which no peer holds.
        """
        envelopes = parse_captured_messages(self.wire_bytes)
        messages = [
            message._replace(envelope=envelope)
            for message, envelope in zip(self.messages, envelopes, strict=False)
        ]
        return self._build_view("wiretap", (), [auxiliary_dataset], messages)

    @cached_property
    def wire_bytes(self) -> list[bytes]:
        """The TCP payload of each of `messages`, when sent over a real gRPC link."""
        return capture_traffic(self.jobs[0].plan, [message.envelope for message in self.messages])

    def _build_view(
        self,
        adversary_name: str,
        adversary_peers: tuple[int, ...],
        auxiliary_datasets: list[Dataset],
        messages: list[SentMessage],
        target_peer: int | None = None,
    ) -> AdversaryView:
        plan = self.jobs[0].plan
        topology = self.jobs[0].topology
        leader = topology.spanning_tree.root
        victim_peers = tuple(
            peer for peer in range(topology.peer_count) if peer not in adversary_peers
        )
        aggregates = []
        if leader in adversary_peers:
            aggregates = self._subtract_adversary_contributions(adversary_peers)
        elif messages and not adversary_peers:  # A wiretap reads the totals in the broadcasts.
            aggregates = [
                ObservedAggregate(record.step, record.total, record.broadcast_result)
                for record in self.aggregation_logs[leader]
            ]
        if plan.encryption == "off" and plan.split == "rows" and messages:
            subtree = self._read_unmasked_subtree(adversary_peers, messages, target_peer)
            if subtree is not None:
                victim_peers, aggregates = subtree
        labelled_mask = np.concatenate(
            [self.jobs[peer].data.labelled_mask for peer in victim_peers]
        )
        return AdversaryView(
            adversary_name=adversary_name,
            plan=plan,
            topology=topology,
            adversary_peers=adversary_peers,
            auxiliary_datasets=auxiliary_datasets,
            messages=messages,
            decrypted_messages=[
                envelope for peer in adversary_peers for envelope in self.decrypted_messages[peer]
            ],
            victim_peers=victim_peers,
            aggregates=aggregates,
            model=self.results[adversary_peers[0] if adversary_peers else leader].model,
            victim_row_counts={True: int(labelled_mask.sum()), False: int((~labelled_mask).sum())},
        )

    def _subtract_adversary_contributions(
        self, adversary_peers: tuple[int, ...]
    ) -> list[ObservedAggregate]:
        """Return each total minus the contributions of `adversary_peers`, one being the leader."""
        aggregates = []
        logs = [self.aggregation_logs[peer] for peer in adversary_peers]
        for records in zip(*logs, strict=True):
            victim_contribution = {}
            for name in records[0].local_contribution:
                terms = [
                    record.total.get(name, 0) - record.local_contribution[name]
                    for record in records
                ]
                victim_contribution[name] = np.asarray(sum(terms))
            aggregates.append(
                ObservedAggregate(records[0].step, victim_contribution, records[0].broadcast_result)
            )
        return aggregates

    def _read_unmasked_subtree(
        self, adversary_peers: tuple[int, ...], messages: list[SentMessage], target_peer: int | None
    ) -> tuple[tuple[int, ...], list[ObservedAggregate]] | None:
        """Return the peers and the sums of the smallest subtree whose sums are in `messages`.

        Without masking, a peer's message to its parent is the sum over its subtree. The subtree
        must have a labelled row, no adversary, and `target_peer` if set. None if there is none.
        """
        tree = self.jobs[0].topology.spanning_tree
        subtrees: dict[int, tuple[int, ...]] = {}
        for child, parent in tree.parents.items():
            peers = tree.get_subtree(child)
            is_visible = not adversary_peers or parent in adversary_peers
            has_labels = any(self.jobs[peer].data.labelled_mask.any() for peer in peers)
            has_target = target_peer is None or target_peer in peers
            if is_visible and has_labels and has_target and peers.isdisjoint(adversary_peers):
                subtrees[child] = tuple(sorted(peers))
        if not subtrees:
            return None
        subtree_root = min(subtrees, key=lambda child: len(subtrees[child]))
        # One iterator serves all records, so that a repeated step name matches its next message.
        envelopes = (
            message.envelope
            for message in messages
            if message.sender == subtree_root and message.receiver == tree.parents[subtree_root]
        )
        aggregates = []
        for record in self.aggregation_logs[tree.root]:
            envelope = next(envelope for envelope in envelopes if envelope.step == record.step)
            aggregates.append(
                ObservedAggregate(record.step, envelope.message, record.broadcast_result)
            )
        return subtrees[subtree_root], aggregates


def record_transcript(
    jobs: Sequence[Job], observed_peers: Sequence[int], progress: ProgressCallback = ignore_event
) -> Transcript:
    """Run `jobs` in memory, and return the transcript.

    Aggregations and decrypted messages are logged only at the leader and at `observed_peers`.
    `progress` receives the progress of training.
    """
    logged_peers = jobs[0].topology.spanning_tree.root, *observed_peers
    messages: list[SentMessage] = []
    aggregation_logs: dict[int, list[AggregationRecord]] = {peer: [] for peer in logged_peers}
    decrypted_messages: dict[int, list[Envelope]] = {peer: [] for peer in logged_peers}
    initial_probes: dict[int, bytes] = {}

    def record_message(sender: int, receiver: int, envelope: Envelope) -> None:
        # Keep only the first round of each average consensus, which has the sender's local value.
        # It is recognised by the last `PROBE_COUNT` entries, which still have their initial values.
        value = envelope.message.get("value", 0)
        if "worst" in envelope.message and np.ndim(value) == 1:
            probes = np.asarray(value)[-AverageConsensus.PROBE_COUNT :].tobytes()
            if initial_probes.setdefault(sender, probes) != probes:
                return
        messages.append(SentMessage(sender, receiver, envelope))

    async def train_with_logging(peer: Peer) -> Result:
        peer_index = peer.links.peer_index
        if peer_index in logged_peers:
            all_reduce = _LoggingAllReduce(peer.sums, aggregation_logs[peer_index])
            peer.mechanism.all_reduce = all_reduce
            peer = replace(peer, mail=_LoggingSecureChannel(peer, decrypted_messages[peer_index]))
            # In `auto`, only the sums that the privacy mechanism releases depend on rows.
            if peer.plan.strategy != "auto":
                peer = replace(peer, sums=all_reduce)
        return await train_peer(peer)

    results = run_protocol_locally(jobs, train_with_logging, progress, record_message)
    return Transcript(jobs, messages, aggregation_logs, decrypted_messages, results)


class _LoggingAllReduce(AllReduce):
    """Delegates to `all_reduce`, and appends a record of each aggregation to `log`."""

    def __init__(self, all_reduce: AllReduce, log: list[AggregationRecord]) -> None:
        super().__init__(all_reduce.links)
        self._all_reduce = all_reduce
        self._log = log

    @override
    async def _reduce_and_broadcast(
        self,
        step: str,
        arrays: Mapping[str, ArrayLike],
        postprocess: Callable[[Arrays], Message],
        spec: MessageSpec,
        bounds: Bounds,
    ) -> Message:
        logged_totals: dict[str, np.ndarray] = {}

        def log_and_postprocess(totals: Arrays) -> Message:
            logged_totals.update({name: np.array(total) for name, total in totals.items()})
            return postprocess(totals)

        result = await self._all_reduce._reduce_and_broadcast(
            step, arrays, log_and_postprocess, spec, bounds
        )
        local_contribution = {name: np.array(array) for name, array in arrays.items()}
        self._log.append(AggregationRecord(step, local_contribution, logged_totals, result))
        return result


class _LoggingSecureChannel(SecureChannel):
    """A secure channel for `peer` that appends each decrypted message to `log`."""

    def __init__(self, peer: Peer, log: list[Envelope]) -> None:
        super().__init__(peer.links, peer.pair_keys)
        self._log = log

    @override
    async def exchange_messages(
        self, step: str, outgoing: Mapping[int, Message], expected_specs: Mapping[int, MessageSpec]
    ) -> dict[int, Message]:
        received = await super().exchange_messages(step, outgoing, expected_specs)
        self._log.extend(Envelope(step, 0, message) for message in received.values())
        return received
