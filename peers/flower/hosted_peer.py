"""A simulated peer that runs one round per Flower message, in whichever Ray worker is free."""

from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.ec import ECDH

from ...communication.links import PendingReceive
from ...communication.messages import Envelope
from ...privacy.mpc.key_agreement import derive_key
from ...privacy.mpc.secure_channel import MessageCipher
from ..job import Job, PeerCoroutine, make_links, train_peer
from .run_directory import RunDirectory

# Serialised messages, each with a peer index: the sender if incoming, the receiver if outgoing.
type Frames = Sequence[tuple[int, bytes]]


class HostedPeer:
    """One worker's replica of the peer `peer_index`, whose job is stored in `directory`.

    A coroutine cannot move between workers, so each worker has a replica. A replica that missed
    rounds replays them from a journal of the peer's incoming frames. A job is deterministic, and
    the output of a replayed round is discarded, so no encryption nonce is ever sent twice. A round
    delivers the incoming frames, and runs the peer until it next blocks on a receive.

    Attributes:
        progress: The name of the current training stage, and the fraction completed.
    """

    def __init__(self, directory: RunDirectory, peer_index: int) -> None:
        job: Job = directory.read_value(f"job {peer_index}")
        self.progress = ("", 0.0)
        self._directory = directory
        self._peer_index = peer_index
        self._completed_round_count = 0
        self._pending_receive: PendingReceive | None = None
        self._ciphers = _make_ciphers(job, directory) if job.plan.encryption == "on" else {}
        self._outgoing_frames: list[tuple[int, bytes]] = []
        self._links = make_links(job, self._send_envelope)
        self._coroutine = PeerCoroutine(job, self._links, train_peer, self._set_progress)

    @property
    def awaited_sender(self) -> int | None:
        """The index of the neighbour that the peer is blocked on, or None if it is not blocked."""
        return None if self._pending_receive is None else self._pending_receive.sender

    def run_round(self, round_index: int, incoming_frames: Frames) -> Frames:
        """Deliver `incoming_frames`, run the peer until it blocks, and return its outgoing frames.

        Rounds before `round_index` that this replica missed are replayed first. When the peer
        finishes, its result is written to the run directory.
        """
        while self._completed_round_count < round_index:
            entry_name = self._get_journal_entry_name(self._completed_round_count)
            self._advance_peer(self._directory.read_value(entry_name))
        self._directory.write_value(self._get_journal_entry_name(round_index), incoming_frames)
        outgoing_frames = self._advance_peer(incoming_frames)
        if self._pending_receive is None:
            self._directory.write_value(f"result {self._peer_index}", self._coroutine.result)
        return outgoing_frames

    def _get_journal_entry_name(self, round_index: int) -> str:
        return f"journal {self._peer_index} {round_index}"

    def _advance_peer(self, incoming_frames: Frames) -> Frames:
        """Run the next round on `incoming_frames`, and return the frames sent during it."""
        for sender, frame in incoming_frames:
            self._deliver_frame(sender, frame)
        self._completed_round_count += 1
        self._pending_receive = self._coroutine.run_until_blocked()
        outgoing_frames = self._outgoing_frames
        self._outgoing_frames = []
        return outgoing_frames

    def _deliver_frame(self, sender: int, frame: bytes) -> None:
        try:
            if self._ciphers:
                frame = self._ciphers[sender, self._peer_index].decrypt_message(frame)
            self._links.deliver_envelope(sender, Envelope.from_bytes(frame))
        except ValueError as error:
            raise self._links.make_message_error(sender, "the relay", error) from None

    def _send_envelope(self, receiver: int, envelope: Envelope) -> None:
        frame = envelope.to_bytes()
        if self._ciphers:
            frame = self._ciphers[self._peer_index, receiver].encrypt_message(frame)
        self._outgoing_frames.append((receiver, frame))

    def _set_progress(self, stage: str, fraction_done: float) -> None:
        self.progress = (stage, float(fraction_done))


def _make_ciphers(job: Job, directory: RunDirectory) -> dict[tuple[int, int], MessageCipher]:
    """Return a cipher for each direction of each of the peer's links, by `(sender, receiver)`.

    The salt includes the random name of `directory`, so the keys are unique to this run.
    """
    credentials = job.credentials
    salt = credentials.federation_digest + directory.path.name.encode()
    ciphers = {}
    for neighbour in job.topology.neighbours[job.peer_index]:
        neighbour_key = credentials.get_public_key(neighbour)
        shared_secret = credentials.private_key.exchange(ECDH(), neighbour_key)
        for sender, receiver in (job.peer_index, neighbour), (neighbour, job.peer_index):
            key = derive_key(shared_secret, f"relay from {sender} to {receiver}", salt)
            ciphers[sender, receiver] = MessageCipher(key)
    return ciphers
