"""The keys that seed the DP noise of each release (one noisy query result).

A deployed peer obtains a new key only by charging its privacy ledger.

Reusing noise on an identical query reveals nothing new, but on a different query the noise cancels
by subtraction. So a rerun replays the previous run at no cost while every peer's queries are
identical, and from the first difference all peers draw fresh noise and are charged again.
"""

import hashlib
import math
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import override

import numpy as np

from ...communication.aggregation import AllReduce, RingElement
from ...core.errors import InputError, Outcome, RunFailed
from ..mpc.key_agreement import derive_key
from .accountant import BUDGET_TOLERANCE, compute_epsilon
from .ledger import Ledger, SpentBudget, format_current_time
from .ledger_files import LedgerEntry, ReplayRecord

# The cost of one release, in mu^2, to the labelled and to the unlabelled rows.
type PartitionCharges = Mapping[str, float]

# The size of a run ID and of a vote.
TOKEN_BYTES = 16


class NoiseKeySource:
    """Derives noise keys from `secret` with no ledger, for simulated peers.

    Each method is a collective operation: all peers must call it together.
    """

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._release_count = 0

    async def authorise_budget(self, all_reduce: AllReduce, mu: float) -> None:
        """Raise at every peer in `all_reduce` unless all peers' ledgers allow the budget `mu`.

        Call this before the first release. This base class has no ledger, and never raises.
        """

    async def charge_and_get_key(
        self, all_reduce: AllReduce, query_bytes: bytes | memoryview, charges: PartitionCharges
    ) -> bytes:
        """Record `charges`, and return the key for the next release's noise.

        `charges` is the release's cost in mu^2, by partition ("labelled" or "unlabelled").
        `query_bytes` must cover all the data that this peer adds the noise to. `all_reduce`
        connects the peers that take part in the release.
        """
        self._release_count += 1
        return derive_key(self.secret, f"noise {self._release_count}")


class LedgerNoiseKeySource(NoiseKeySource):
    """Charges a real peer's ledger before it returns each key, and replays identical reruns.

    Args:
        ledger: The identity's ledger, which must be locked.
        federation: The fingerprint of the federation file.
        fingerprint: A hash of this peer's inputs and program. It is never sent.
        allow_rerun: Whether the data's owner consents to spending again after an earlier run.
    """

    def __init__(
        self, ledger: Ledger, federation: str, fingerprint: bytes, *, allow_rerun: bool
    ) -> None:
        super().__init__(secrets.token_bytes(32))
        self.has_charged = False
        self._ledger = ledger
        self._federation = federation
        self._allow_rerun = allow_rerun
        self._replay_record = ReplayRecord(fingerprint.hex(), self.secret.hex())
        self._mu = 0.0
        replayable_entries = (
            entry for entry in ledger.entries if entry.script and entry.federation == federation
        )
        self._entry = next(replayable_entries, None)
        self._is_replaying = False
        self._latest_charges: PartitionCharges = {}

    @override
    async def authorise_budget(self, all_reduce: AllReduce, mu: float) -> None:
        self._mu = mu
        previous_record = self._entry.script if self._entry else None
        if previous_record and previous_record.fingerprint != self._replay_record.fingerprint:
            previous_record = None
        await self._negotiate_replay(all_reduce, can_replay=previous_record is not None)
        if self._is_replaying and previous_record:
            self._replay_record = previous_record
            self.secret = bytes.fromhex(previous_record.secret)
        else:  # After a dropout this is called again, and an earlier call may have begun a replay.
            self.secret = secrets.token_bytes(len(self.secret))
            self._replay_record = ReplayRecord(self._replay_record.fingerprint, self.secret.hex())

    @override
    async def charge_and_get_key(
        self, all_reduce: AllReduce, query_bytes: bytes | memoryview, charges: PartitionCharges
    ) -> bytes:
        query_digest = _hash_query(all_reduce, query_bytes)
        index = self._release_count
        releases = self._replay_record.releases
        if any(charges.values()):
            self._latest_charges = charges

        if self._is_replaying:
            # Past the end of the record, an interrupted run resumes within its original budget.
            can_replay = index >= len(releases) or releases[index][0] == query_digest
            await self._negotiate_replay(all_reduce, can_replay)
            if not self._is_replaying:
                releases = releases[:index]
                self._replay_record = ReplayRecord(
                    self._replay_record.fingerprint, self._replay_record.secret, releases
                )
                # An epoch is charged at its first minibatch, which may belong to the previous run.
                # The new run is therefore charged the latest non-zero cost.
                charges = self._latest_charges

        if index == len(releases):
            assert self._entry, "authorise_budget must be called first."
            # The key is deterministic, so that a peer restored from a backup repeats its noise.
            key = derive_key(self.secret, f"noise {self._entry.run} {index} {query_digest}")
            releases.append((query_digest, key.hex()))
            self._record_charges(self._entry, charges)
        self._release_count += 1
        _, key_hex = releases[index]
        return bytes.fromhex(key_hex)

    async def _negotiate_replay(self, all_reduce: AllReduce, can_replay: bool) -> None:
        """Replay if all peers can replay the same run. Otherwise start a new run at every peer.

        Each peer contributes the previous run's ID to a sum if `can_replay`, or else a random
        token, so the sum does not identify a peer that differs. This sets `_is_replaying` and, for
        a new run, `_entry`. If any peer's ledger refuses, all peers raise.
        """
        replay_entry = self._entry if can_replay else None
        run_token = secrets.token_bytes(TOKEN_BYTES)
        if replay_entry:
            run_token = bytes.fromhex(replay_entry.run)
        local_run_words = _convert_to_words(run_token)
        # Vote on refusing both a replay ("again") and a new run ("anew"), so that the votes do
        # not reveal whether this peer can replay.
        refusals = {"again": self._get_replay_refusal(), "anew": self._get_new_run_refusal()}
        votes = {name: _encode_vote(bool(refusal)) for name, refusal in refusals.items()}
        totals = await all_reduce.total("ledgers", {"run": local_run_words, **votes})

        unanimous_total = local_run_words * all_reduce.links.topology.peer_count
        is_unanimous = np.array_equal(totals["run"], unanimous_total)
        self._is_replaying = replay_entry is not None and is_unanimous
        vote_name = "again" if self._is_replaying else "anew"
        if refusal := refusals[vote_name]:
            raise InputError(refusal)
        if totals[vote_name].any():
            raise RunFailed(
                "Another peer's ledger refused the run, so nothing new was released. Its owner "
                "has the details.",
                Outcome.STOPPED,
            )
        if not self._is_replaying:
            run_digest = hashlib.sha256(totals["run"].astype("<u8").tobytes()).digest()
            run_id = run_digest[:TOKEN_BYTES].hex()
            self._entry = LedgerEntry(format_current_time(), run_id, 0, self._federation)

    def _get_replay_refusal(self) -> str | None:
        """Return why this peer may not complete the previous run, or None if it may."""
        other_mu_values = [
            entry.mu for entry in self._ledger.entries if entry.mu and entry is not self._entry
        ]
        return self._get_cap_refusal(SpentBudget((*other_mu_values, self._mu)))

    def _get_new_run_refusal(self) -> str | None:
        """Return why this peer may not start a new run, or None if it may."""
        spent_budget = self._ledger.spent_budget
        total_budget = SpentBudget((*spent_budget.mu_per_run, self._mu))
        if cap_refusal := self._get_cap_refusal(total_budget):
            return cap_refusal
        if self._allow_rerun or not spent_budget.mu_per_run:
            return None
        return (
            f"Refused: this identity has already spent {spent_budget}. Some peer's data or "
            "machine, the federation file or peerfit has changed, so this run would spend again, "
            f"for a total of {total_budget}. Nothing new was released. If the data's owner agrees, "
            "add `allow=rerun`."
        )

    def _get_cap_refusal(self, total_budget: SpentBudget) -> str | None:
        """Return an error message if `total_budget` exceeds the ledger's cap, or else None."""
        cap = self._ledger.cap
        if cap is None or compute_epsilon(total_budget.mu * (1 - BUDGET_TOLERANCE)) <= cap:
            return None
        return (
            f"Refused: this run would bring the total to {total_budget}, and the ledger's cap is "
            f"epsilon {cap:g}. Nothing new was released. `peerfit ledger` shows and sets the cap."
        )

    def _record_charges(self, entry: LedgerEntry, charges: PartitionCharges) -> None:
        """Durably add `charges` to `entry`.

        The first charge appends `entry` to the ledger, and deletes the replay secrets of the
        federation's earlier runs.
        """
        record = self._replay_record
        if not entry.script:
            for earlier_entry in self._ledger.entries:
                if earlier_entry.federation == self._federation:
                    earlier_entry.script = None
            entry.script = record
            self._ledger.entries.append(entry)
        record.paid = dict(Counter(record.paid) + Counter(charges))
        entry.mu = math.sqrt(max(record.paid.values(), default=0))
        self._ledger.record_charge(entry, self._mu)
        self.has_charged = True


async def reduce_any(all_reduce: AllReduce, step: str, local_vote: bool) -> bool:
    """Return whether any peer's `local_vote` is true, without revealing which or how many.

    The votes are summed by `all_reduce`, under the step name `step`.
    """
    totals = await all_reduce.total(step, {"vote": _encode_vote(local_vote)})
    return bool(totals["vote"].any())


def _hash_query(all_reduce: AllReduce, query_bytes: bytes | memoryview) -> str:
    """Return a digest of `query_bytes` and of the peers that take part in the sum."""
    # Reusing noise in a sum over fewer peers would reveal the missing peers' terms by subtraction.
    digest = hashlib.sha256(str(list(all_reduce.links.member_indices)).encode())
    digest.update(query_bytes)
    return digest.hexdigest()


def _encode_vote(vote: bool) -> np.ndarray:
    """Return random words for true and zeros for false, so that a sum hides the count of votes."""
    return _convert_to_words(secrets.token_bytes(TOKEN_BYTES) if vote else bytes(TOKEN_BYTES))


def _convert_to_words(content: bytes) -> np.ndarray:
    return np.frombuffer(content, "<u8").astype(RingElement)
