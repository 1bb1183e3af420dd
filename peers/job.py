"""A peer's job, its setup, and the coroutine through which any runtime executes it."""

import math
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol

import numpy as np

from ..communication.aggregation import AllReduce
from ..communication.fault_tolerance import FaultTolerantLinks
from ..communication.links import Links, PendingReceive, Regrouped, SendCallback
from ..communication.topology import Topology
from ..core.errors import Outcome, RunFailed
from ..core.serialisation import Serialisable
from ..core.threads import limit_blas_threads
from ..datasets.dataset import Dataset
from ..datasets.partitioning import assign_privacy_unit_ids
from ..privacy.dp.accountant import Accountant, compute_mu
from ..privacy.dp.aggregator import Aggregator, ExactAggregator
from ..privacy.dp.dropout import DropoutTolerantMechanism
from ..privacy.dp.mechanism import GaussianMechanism
from ..privacy.dp.noise_keys import NoiseKeySource, reduce_any
from ..privacy.mpc.key_agreement import (
    Credentials,
    derive_key,
    exchange_keys,
    generate_ephemeral_credentials,
)
from ..privacy.mpc.secure_aggregation import SecureAggregation
from ..privacy.mpc.secure_channel import SecureChannel
from ..strategies.peer import Peer, ProgressCallback, Result
from ..strategies.plan import Plan


@dataclass(frozen=True)
class Job(Serialisable, tag="job"):
    """The inputs of one peer for one run.

    A job must run only once: its ephemeral keys and masks derive from `entropy`, so a second run
    would reuse them.

    Attributes:
        plan: The settings that all peers share.
        topology: The peers and the links between them.
        peer_index: This peer's index in `topology`.
        data: This peer's rows.
        credentials: The keys that authenticate the key exchange.
        noise_secret: The secret from which a peer without a ledger derives its noise.
        entropy: The secret from which the run's keys are derived.
        needs_site_model: Whether the result should include `Result.site_model`, the model refitted
            without noise on this peer's rows.
        test_mask: At a column split's label owner, the rows whose labels are held out, as a boolean
            mask of shape `(row_count,)`.
    """

    plan: Plan
    topology: Topology
    peer_index: int
    data: Dataset
    credentials: Credentials
    noise_secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    entropy: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    needs_site_model: bool = True
    test_mask: np.ndarray | None = None

    def get_inputs(self) -> list[Any]:
        """Return the values that a rerun's fingerprint covers: all fields except the secrets.

        Fields are excluded by name, so that a new field is covered by default.
        """
        excluded_names = ("credentials", "noise_secret", "entropy")
        return [
            getattr(self, job_field.name)
            for job_field in fields(self)
            if job_field.name not in excluded_names
        ]

    @property
    def tolerates_dropout(self) -> bool:
        """Whether the run may continue with fewer peers than it starts with."""
        if not self.plan.min_peers:
            return False
        return self.plan.min_peers < self.topology.peer_count


class Runtime(Protocol):
    """Runs one federation, given a job for each peer, and returns each peer's result."""

    def __call__(self, jobs: Sequence[Job], progress: ProgressCallback = ...) -> list[Result]: ...


def make_simulated_jobs(
    plan: Plan, topology: Topology, partitions: Sequence[Dataset], needs_site_model: bool = False
) -> list[Job]:
    """Return one job for each of `partitions`, for simulating `plan` on `topology`.

    Each partition is one peer's data. The DP noise is secret unless `plan` has a seed, from which
    it is then derived. Keys and masks are always fresh. `needs_site_model` is passed to each job.
    """
    credentials = generate_ephemeral_credentials(topology.peer_count)
    jobs = [
        Job(plan, topology, index, data, credentials[index], needs_site_model=needs_site_model)
        for index, data in enumerate(partitions)
    ]
    if plan.is_protected_in_simulation:
        return jobs
    return [
        replace(job, noise_secret=derive_key(b"rehearsal", f"{plan.public_seed} {job.peer_index}"))
        for job in jobs
    ]


def ignore_event(*_: object) -> None:
    """Do nothing. This is the default for optional callbacks."""


def make_links(job: Job, send_envelope: SendCallback) -> Links:
    """Validate the peer count of `job`, and return links that send through `send_envelope`."""
    job.plan.validate_peer_count(job.topology.peer_count)
    if job.plan.min_peers and job.tolerates_dropout:
        return FaultTolerantLinks(job.topology, job.peer_index, send_envelope, job.plan.min_peers)
    return Links(job.topology, job.peer_index, send_envelope)


def make_aggregator(
    plan: Plan,
    all_reduce: AllReduce,
    noise_key_source: NoiseKeySource,
    privacy_unit_ids: np.ndarray | None = None,
) -> Aggregator:
    """Return the exact or private aggregator that `plan` requires.

    Args:
        plan: The run's settings, including its privacy budget.
        all_reduce: Sums arrays over all peers.
        noise_key_source: Provides the secret keys for noise and row sampling.
        privacy_unit_ids: The privacy unit (usually the person) of each local row, of shape
            `(row_count,)`, or None if each row is its own unit.
    """
    if not plan.is_private:
        return ExactAggregator(all_reduce, noise_key_source, privacy_unit_ids)
    tolerates_dropout = all_reduce.links.tolerates_dropout
    mechanism_class = DropoutTolerantMechanism if tolerates_dropout else GaussianMechanism
    accountant = Accountant(compute_mu(plan.epsilon))
    return mechanism_class(
        all_reduce, noise_key_source, accountant, plan.colluders, privacy_unit_ids
    )


async def initialise_peer(
    job: Job,
    links: Links,
    progress: ProgressCallback = ignore_event,
    noise_key_source: NoiseKeySource | None = None,
) -> Peer:
    """Exchange keys over `links`, and return the `Peer` for `job`, which reports to `progress`.

    A deployed peer in a differentially private run passes a `noise_key_source` that charges its
    privacy ledger. The ledgers of all peers must then authorise the budget. With None, the noise
    is derived from `job.noise_secret`.
    """
    plan = job.plan
    pair_keys = None
    if plan.encryption == "on" and links.neighbours:
        pair_keys = await exchange_keys(links, job.credentials, job.entropy)
    all_reduce = SecureAggregation(links, pair_keys) if pair_keys else AllReduce(links)
    if noise_key_source is None:
        noise_key_source = NoiseKeySource(job.noise_secret)
    else:
        if not await reduce_any(all_reduce, "target", job.data.target is not None):
            raise RunFailed(f"No peer has the target column {plan.target!r}.", Outcome.NO_LABELS)
        mu = compute_mu(plan.epsilon) if plan.is_private else math.inf
        # This may restore an earlier run's secret, so it must precede `make_aggregator`.
        await noise_key_source.authorise_budget(all_reduce, mu)
    privacy_unit_ids = None
    if job.data.ids is not None and plan.split == "rows":
        privacy_unit_ids = assign_privacy_unit_ids(job.data)
    return Peer(
        plan,
        job.data,
        links,
        all_reduce,
        SecureChannel(links, pair_keys),
        pair_keys,
        make_aggregator(plan, all_reduce, noise_key_source, privacy_unit_ids),
        entropy=derive_key(job.entropy, "strategy"),
        report_progress=progress,
        needs_site_model=job.needs_site_model,
        test_mask=job.test_mask,
    )


async def train_peer(peer: Peer) -> Result:
    """Run the plan's strategy at `peer`, and add traffic and dropout records to its result."""
    result: Result = await peer.plan.implementation.train(peer, peer.plan.parse_settings())
    links = peer.links
    dropout_notes = [
        f"{name} was lost at the step {step!r}. The model has only what its rows gave before that."
        for name, step in links.dropped_peers.items()
    ]
    return replace(
        result,
        notes=(*result.notes, *dropout_notes),
        exchange_count=links.exchange_count,
        bytes_sent_by_step=dict(links.bytes_sent_by_step),
        dropped_peers=dict(links.dropped_peers),
    )


class PeerCoroutine[T]:
    """Executes `protocol` at one peer. A runtime calls `run_until_blocked` until it returns None.

    `protocol` receives the `Peer` that `initialise_peer` builds from `job`, `links`, `progress`
    and `noise_key_source`.

    Attributes:
        result: The return value of `protocol`, once it has finished.
    """

    result: T

    def __init__(
        self,
        job: Job,
        links: Links,
        protocol: Callable[[Peer], Awaitable[T]],
        progress: ProgressCallback = ignore_event,
        noise_key_source: NoiseKeySource | None = None,
    ) -> None:
        async def run_protocol() -> T:
            while True:
                peer = None
                try:
                    peer = await initialise_peer(job, links, progress, noise_key_source)
                    result = await protocol(peer)
                    break
                except Regrouped:
                    # The remaining peers of a private run can restart if nothing has been charged.
                    has_charged = peer is not None and peer.mechanism.accountant.get_spent_budget()
                    if has_charged or not job.plan.is_private:
                        raise
            await links.finish_run()
            return result

        self._coroutine: Coroutine[PendingReceive, Any, T] = run_protocol()

    def run_until_blocked(self) -> PendingReceive | None:
        """Return the receive that blocks the protocol, or None after setting `result`."""
        try:
            with limit_blas_threads():
                return self._coroutine.send(None)
        except StopIteration as stop:
            self.result = stop.value
            return None

    def close(self) -> None:
        """Cancel the protocol if it has not finished."""
        self._coroutine.close()
