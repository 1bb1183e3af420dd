"""An in-memory network for tests, with random message interleaving and injected faults."""

from collections import defaultdict, deque
from functools import partial

from peerfit.core.errors import InputError, RunFailed
from peerfit.peers.job import PeerCoroutine, make_links, train_peer

# Queued in place of an envelope. On its delivery, the receiver detects that the link has failed.
LINK_FAILURE = None


class UnreliableNetwork:
    """Runs peers over FIFO links, delivering each next message on a randomly chosen link.

    Args:
        jobs: One job per peer.
        rng: The random generator for the delivery order and for message loss.
        protocol: The coroutine function that each peer runs.
        noise_key_sources: One `NoiseKeySource` per peer, or None for the default.

    Attributes:
        outcomes: By peer index, the peer's result, its exception, or None if it was killed.
    """

    def __init__(self, jobs, rng, protocol=train_peer, noise_key_sources=None):
        if noise_key_sources is None:
            noise_key_sources = [None] * len(jobs)
        self.rng = rng
        self.neighbours = jobs[0].topology.neighbours
        self.message_queues = defaultdict(deque)  # By (sender, receiver).
        self.broken_links = set()
        self.outcomes = {}
        self.delivered_count = 0
        self.reached_triggers = {0}
        self.links = [make_links(job, partial(self._send_envelope, job.peer_index)) for job in jobs]
        self.coroutines = [
            PeerCoroutine(job, links, protocol, noise_key_source=noise_key_sources[job.peer_index])
            for job, links in zip(jobs, self.links, strict=True)
        ]

    def run_peers(self, faults=()):
        """Run until no message is in transit, and return the peers' outcomes in index order.

        Each of `faults` is a pair `(trigger, inject_fault)`. `inject_fault` is called after
        `trigger` deliveries or, if `trigger` is a step name, after that step's first delivery.
        """
        pending_faults = deque(sorted(faults, key=lambda fault: fault[0]))
        peer_indices = range(len(self.coroutines))
        for peer_index in peer_indices:
            self._advance_peer(peer_index)
        while active_links := [link for link, queue in self.message_queues.items() if queue]:
            if pending_faults and pending_faults[0][0] in self.reached_triggers:
                _, inject_fault = pending_faults.popleft()
                inject_fault()
            else:
                sender, receiver = active_links[self.rng.integers(len(active_links))]
                self._deliver_next_message(sender, receiver)
        assert len(self.outcomes) == len(peer_indices), "Deadlock: some peers are still blocked."
        return [self.outcomes[peer_index] for peer_index in peer_indices]

    def kill_peer(self, peer_index):
        """Crash the peer `peer_index` and break its links, unless it has already terminated."""
        if peer_index not in self.outcomes:
            self.outcomes[peer_index] = None
            for neighbour in self.neighbours[peer_index]:
                self.disconnect_link(peer_index, neighbour)

    def disconnect_link(self, first, second):
        """Break the link between the peers `first` and `second`.

        In each direction, a random prefix of the queued messages still arrives, and then the
        receiver detects the failure.
        """
        for link in {(first, second), (second, first)} - self.broken_links:
            queue = self.message_queues[link]
            for _ in range(self.rng.integers(len(queue) + 1)):
                queue.pop()
            queue.append(LINK_FAILURE)
            self.broken_links.add(link)

    def _send_envelope(self, sender, receiver, envelope):
        if (sender, receiver) not in self.broken_links:
            self.message_queues[sender, receiver].append(envelope)

    def _deliver_next_message(self, sender, receiver):
        envelope = self.message_queues[sender, receiver].popleft()
        links = self.links[receiver]
        self.delivered_count += 1
        self.reached_triggers.add(self.delivered_count)
        if envelope is LINK_FAILURE:
            deliver_event = partial(links.drop_peers, frozenset([sender]), "The link timed out.")
        else:
            self.reached_triggers.add(envelope.step)
            deliver_event = partial(links.deliver_envelope, sender, envelope)
        self._advance_peer(receiver, deliver_event)

    def _advance_peer(self, peer_index, deliver_event=None):
        """Call `deliver_event`, if given, and run the peer until it blocks or terminates."""
        if peer_index in self.outcomes:
            return
        coroutine = self.coroutines[peer_index]
        try:
            if deliver_event is not None:
                deliver_event()
            if not coroutine.run_until_blocked():
                self.outcomes[peer_index] = coroutine.result
        except (RunFailed, InputError) as error:
            self.outcomes[peer_index] = error
            for neighbour in self.neighbours[peer_index]:
                self._send_envelope(peer_index, neighbour, LINK_FAILURE)
