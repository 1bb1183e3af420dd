"""The local runtime, which runs every peer as a coroutine in the calling thread."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from ..communication.links import PendingReceive
from ..communication.messages import Envelope
from ..core.errors import RunFailed
from ..strategies.peer import Peer, ProgressCallback, Result
from .job import Job, PeerCoroutine, ignore_event, make_links, train_peer

# Called with the sender's index, the receiver's index and the envelope of every message.
type MessageObserver = Callable[[int, int, Envelope], None]


def run_jobs_locally(
    jobs: Sequence[Job], progress: ProgressCallback = ignore_event
) -> list[Result]:
    """Train one peer for each of `jobs`, reporting to `progress`, and return the peers' results."""
    return run_protocol_locally(jobs, train_peer, progress)


def run_protocol_locally[T](
    jobs: Sequence[Job],
    protocol: Callable[[Peer], Awaitable[T]],
    progress: ProgressCallback = ignore_event,
    on_message: MessageObserver = ignore_event,
) -> list[T]:
    """Run `protocol` at every peer, and return its results by peer index.

    Args:
        jobs: One job for each peer, by peer index.
        protocol: The coroutine function that every peer runs.
        progress: Receives the progress of the peer at the root of the spanning tree.
        on_message: Called for every message, before it is delivered.

    Raises:
        RunFailed: The peers are deadlocked. An error raised by any peer propagates too.
    """
    topology = jobs[0].topology
    pending_receives: dict[int, PendingReceive] = {}  # By the index of the blocked peer.
    runnable_indices = list(topology.spanning_tree.breadth_first_order)

    def send_envelope(sender: int, receiver: int, envelope: Envelope) -> None:
        on_message(sender, receiver, envelope)
        links_by_peer[receiver].deliver_envelope(sender, envelope)
        if receiver in pending_receives and pending_receives[receiver].sender == sender:
            del pending_receives[receiver]
            runnable_indices.append(receiver)

    links_by_peer = [make_links(job, partial(send_envelope, job.peer_index)) for job in jobs]
    coroutines = [
        PeerCoroutine(
            job,
            links_by_peer[job.peer_index],
            protocol,
            progress if job.peer_index == topology.spanning_tree.root else ignore_event,
        )
        for job in jobs
    ]
    try:
        while runnable_indices:
            peer_index = runnable_indices.pop()
            if pending_receive := coroutines[peer_index].run_until_blocked():
                pending_receives[peer_index] = pending_receive
        if pending_receives:
            peer_index, pending_receive = pending_receives.popitem()
            raise RunFailed(
                f"{topology.peer_names[peer_index]} awaits {pending_receive.step!r} from "
                f"{topology.peer_names[pending_receive.sender]}, which will never send it."
            )
        return [coroutine.result for coroutine in coroutines]
    finally:
        for coroutine in coroutines:
            coroutine.close()
        # Break the reference cycle through `send_envelope`, so that memory is freed immediately.
        links_by_peer.clear()
