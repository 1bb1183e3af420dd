"""A deployed peer, which runs protocols with the other peers of its federation over gRPC."""

import hashlib
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, cast

import numpy as np

from ..communication.topology import Topology
from ..core.errors import InputError
from ..datasets.dataset import Dataset
from ..datasets.table import Table
from ..privacy.dp.ledger import Ledger, lock_ledger
from ..privacy.dp.noise_keys import LedgerNoiseKeySource, NoiseKeySource
from ..privacy.mpc.key_agreement import Credentials, encode_public_key
from ..strategies.peer import Peer, ProgressCallback, Result
from ..strategies.schema_agreement import (
    ColumnDeclarations,
    build_column_declarations,
    find_schema_conflict,
)
from .addresses import get_listen_address, normalise_address
from .consent import check_training_cap, describe_disclosure, needs_consent, require_consent
from .federation import Federation, read_federation, validate_timeout
from .fingerprint import compute_run_fingerprint
from .grpc.connection_manager import CHECK_PURPOSE
from .grpc.runtime import LogCallback, check_links, make_connection_manager, run_peer
from .identity import (
    KEY_FILE_NAME,
    PrivateKey,
    PublicIdentity,
    format_fingerprint,
    is_key_exposed,
    load_key,
)
from .job import Job, ignore_event, train_peer

# Called with a peer's result before the run's final barrier. The context manager that it returns
# exits without an exception only if all peers reach that barrier.
type ResultStager[T] = Callable[[T], AbstractContextManager[object]]


@dataclass(frozen=True)
class Site:
    """One real peer's identity, local settings and federation.

    Attributes:
        federation: The content of the federation file.
        identity_directory: The directory with this peer's key and ledger.
        private_key: The key of this peer's certificate.
        peer_index: This peer's index in the federation.
        listen_address: The `host:port` that this peer's server binds to.
        timeout_seconds: How long to wait for an unresponsive peer.
        consents: What the data's owner permits with the `allow` option: "open", "rerun" or both.
        log_message: Receives messages for the local user. They are never sent.
        is_dealer_excluded: Whether protocols run without the federation's dealer, the peer that
            has no data and supplies masks and noise to a two-party column split.
    """

    federation: Federation
    identity_directory: Path
    private_key: PrivateKey = field(repr=False)
    peer_index: int
    listen_address: str
    timeout_seconds: float
    consents: Collection[str]
    log_message: LogCallback
    is_dealer_excluded: bool = False

    @property
    def name(self) -> str:
        """This peer's name in the federation."""
        return self.federation.public_identities[self.peer_index].name

    @property
    def is_dealer(self) -> bool:
        """Whether this peer is the dealer of a two-party column split, which has no data."""
        return self.federation.is_dealer(self.peer_index)

    def exclude_dealer(self) -> Self:
        """Return a site whose protocols run without the dealer, if the federation has one.

        Two peers need the dealer to train, but not to predict.
        """
        last_index = self.federation.topology.peer_count - 1
        return replace(self, is_dealer_excluded=self.federation.is_dealer(last_index))

    def log_disclosure(self) -> None:
        """Log the participants and what a run discloses, and warn if the key file is exposed."""
        federation = self.federation
        other_names = [name for name in federation.topology.peer_names if name != self.name]
        self.log_message(
            f"This is {self.name}, with {', '.join(other_names)}, "
            f"in federation {federation.fingerprint}."
        )
        self.log_message(describe_disclosure(federation.plan, self.is_dealer))
        if is_key_exposed(self.identity_directory):
            key_path = self.identity_directory / KEY_FILE_NAME
            self.log_message(f"Warning: others can open {key_path}. Run chmod 600 on it.")

    def train_model(
        self,
        dataset: Dataset,
        progress: ProgressCallback = ignore_event,
        protocol: Callable[[Peer, Ledger], Awaitable[Result]] = lambda peer, _: train_peer(peer),
        stage_result: ResultStager[Result] = nullcontext,
        test_mask: np.ndarray | None = None,
    ) -> Result:
        """Train with the other peers, record the run in the ledger, and return the local result.

        Args:
            dataset: This peer's training rows.
            progress: Receives progress updates.
            protocol: The training coroutine, given the peer and the locked ledger. What it sends
                must depend only on the job, because the rerun fingerprint covers nothing else.
            stage_result: Maps the local result to a context manager, which is entered before the
                final barrier and exits without an exception only if all peers reach that barrier.
            test_mask: On a column split, the label owner's held-out rows, shape `(row_count,)`.
        """
        federation = self.federation
        plan = federation.plan
        job = self._make_job(dataset, test_mask)
        require_consent(plan, self.consents)
        with lock_ledger(self.identity_directory) as ledger:
            check_training_cap(plan, ledger)

            async def record_and_train(peer: Peer) -> Result:
                if needs_consent(plan):
                    ledger.record_non_private_run(federation.fingerprint)
                return await protocol(peer, ledger)

            if not plan.is_private:
                return self._run_job(job, record_and_train, "train", progress, None, stage_result)
            run_fingerprint = compute_run_fingerprint(federation.digest, *job.get_inputs())
            has_earlier_runs = bool(ledger.spent_budget.mu_per_run)
            noise_key_source = LedgerNoiseKeySource(
                ledger,
                federation.fingerprint,
                run_fingerprint,
                allow_rerun="rerun" in self.consents,
            )
            result = self._run_job(
                job, record_and_train, "train", progress, noise_key_source, stage_result
            )
        if not noise_key_source.has_charged:
            self.log_message("This identical rerun released nothing new, and cost nothing.")
        elif has_earlier_runs:
            self.log_message(f"With this run, this identity has spent {ledger.spent_budget}.")
        return result

    def run_protocol[T](
        self,
        dataset: Dataset,
        protocol: Callable[[Peer], Awaitable[T]],
        purpose: str,
        progress: ProgressCallback = ignore_event,
    ) -> T:
        """Run `protocol` on `dataset` with the other peers, and return its local result.

        The ledger is not charged. All peers must give the same `purpose`, such as "predict".
        `progress` receives progress updates.
        """
        require_consent(self.federation.plan, self.consents)
        return self._run_job(self._make_job(dataset), protocol, purpose, progress)

    def check_neighbours(self, dataset: Dataset | None = None) -> dict[str, str | None]:
        """Test each link, and return the problem with each neighbour, or None, by peer name.

        On a row split, the column names and types of `dataset` are compared with each
        neighbour's. No row data is sent.
        """
        plan = self.federation.plan
        local_columns: ColumnDeclarations = {}
        if dataset and plan.split == "rows":
            local_columns = build_column_declarations(dataset, plan.is_private)
        job = self._make_job(Dataset(self.name, Table((), 0)))
        with make_connection_manager(
            job, self._certificates, self.timeout_seconds, CHECK_PURPOSE
        ) as connections:
            connections.local_columns = local_columns
            connections.start_server(self.listen_address)
            self.log_message(
                f"Listening on {self.listen_address}, for up to {self.timeout_seconds:g} s."
            )
            connections.dial_neighbours(self._addresses)
            problems = check_links(connections)
        for name, remote_columns in connections.remote_columns.items():
            if not local_columns or not remote_columns:
                continue
            conflict = find_schema_conflict(
                {self.name: local_columns, name: cast(ColumnDeclarations, remote_columns)}
            )
            if conflict:
                problems[name] = conflict.removesuffix(".")
        return problems

    def _run_job[T](
        self,
        job: Job,
        protocol: Callable[[Peer], Awaitable[T]],
        purpose: str,
        progress: ProgressCallback,
        noise_key_source: NoiseKeySource | None = None,
        stage_result: ResultStager[T] = nullcontext,
    ) -> T:
        """Connect to the neighbours, run `protocol` for `job`, and return its local result.

        The context manager `stage_result(result)` stays open until all peers have finished.
        """
        connections = make_connection_manager(
            job, self._certificates, self.timeout_seconds, purpose
        )
        staged_results = ExitStack()

        async def run_and_stage(peer: Peer) -> T:
            result = await protocol(peer)
            staged_results.enter_context(stage_result(result))
            return result

        with connections, staged_results:
            connections.start_server(self.listen_address)
            self.log_message(f"Listening on {self.listen_address}.")
            connections.dial_neighbours(self._addresses)
            return run_peer(
                job, connections, run_and_stage, progress, noise_key_source, self.log_message
            )

    @property
    def _participants(self) -> tuple[PublicIdentity, ...]:
        identities = self.federation.public_identities
        # The dealer is the last of three peers, so the other two keep their indices.
        return identities[:-1] if self.is_dealer_excluded else identities

    @property
    def _certificates(self) -> list[bytes]:
        return [identity.certificate_der for identity in self._participants]

    @property
    def _addresses(self) -> list[str]:
        return [identity.address for identity in self._participants]

    def _make_job(self, dataset: Dataset, test_mask: np.ndarray | None = None) -> Job:
        topology = self.federation.topology
        digest = self.federation.digest
        if self.is_dealer_excluded:
            topology = Topology(topology.peer_names[:-1], ((0, 1),))
            # With its own digest, the handshake rejects a peer that expects the dealer.
            digest = hashlib.sha256(digest + b"without dealer").digest()
        private_value = self.private_key.private_numbers().private_value
        public_keys = tuple(identity.public_key_bytes for identity in self._participants)
        credentials = Credentials(private_value, public_keys, digest)
        plan = self.federation.plan
        return Job(plan, topology, self.peer_index, dataset, credentials, test_mask=test_mask)


def open_site(
    federation_file: Path,
    identity_directory: Path,
    consents: Collection[str] = (),
    *,
    listen_address: str | None = None,
    timeout_seconds: float | None = None,
    log_message: LogCallback = ignore_event,
) -> Site:
    """Load a federation and a private key, and return the site that the key belongs to.

    Args:
        federation_file: The path of the federation file.
        identity_directory: The directory that `peerfit keygen` created.
        consents: What the data's owner permits: "open" (a non-private or unencrypted run), and
            "rerun" (spending privacy budget again).
        listen_address: Overrides the address derived from this peer's entry in the federation.
        timeout_seconds: Overrides the federation's timeout.
        log_message: Receives messages for the local user.
    """
    federation = read_federation(federation_file)
    private_key = load_key(identity_directory)
    public_key = encode_public_key(private_key.public_key())
    public_keys = [identity.public_key_bytes for identity in federation.public_identities]
    if public_key not in public_keys:
        raise InputError(
            f"No certificate in {federation_file} is for the key in {identity_directory} "
            f"({format_fingerprint(public_key)}). "
            "Give the identity directory whose card went into this federation."
        )
    peer_index = public_keys.index(public_key)
    if listen_address:
        listen_address = normalise_address(listen_address)
    else:
        listen_address = get_listen_address(federation.public_identities[peer_index].address)
    timeout_seconds = timeout_seconds or federation.timeout_seconds
    validate_timeout(timeout_seconds)
    return Site(
        federation,
        identity_directory,
        private_key,
        peer_index,
        listen_address,
        timeout_seconds,
        consents,
        log_message,
    )
