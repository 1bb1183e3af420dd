"""Local noisy releases on a column split, whose ledger charges are deferred.

The matched IDs are known, so all noise is calibrated to replacing a row, not to removing it.

The ledger is a peer's persistent record of the privacy budget that it has spent.
"""

import hashlib
import math
from typing import override

from ...communication.aggregation import AllReduce
from ..mpc.key_agreement import derive_key
from .accountant import DISJOINT_PARTITIONS, Accountant, Partition
from .aggregator import Aggregator, ExactAggregator, make_local_all_reduce
from .mechanism import GaussianMechanism
from .noise_keys import NoiseKeySource, PartitionCharges
from .queries import NeighbouringRelation


class DeferredCharges(NoiseKeySource):
    """Provides noise keys for releases that stay at the peer, and accumulates their charges.

    Call `commit_charges` before sending anything that depends on those releases. Each key depends
    on all queries so far, so a rerun repeats noise only for identical queries.

    Args:
        run_aggregator: The peer's aggregator for the run, with its accountant and its ledger.
    """

    def __init__(self, run_aggregator: Aggregator) -> None:
        super().__init__(derive_key(run_aggregator.noise_key_source.secret, "own noise"))
        self.run_aggregator = run_aggregator
        self._query_hash = hashlib.sha256()
        self._pending_charges = dict.fromkeys(DISJOINT_PARTITIONS["all"], 0.0)

    def make_aggregator(self) -> Aggregator:
        """Return a single-peer aggregator that spends the run's budget, if the run is private."""
        return self._make_aggregator(self.run_aggregator.accountant)

    def reserve_budget(
        self, description: str, partition: Partition, mu_squared: float
    ) -> Aggregator:
        """Return a single-peer aggregator that can spend at most `mu_squared`.

        The full amount is charged to `partition` in the run's accountant, under `description`.
        """
        self.run_aggregator.accountant.charge_budget(description, partition, mu_squared)
        return self._make_aggregator(Accountant(math.sqrt(mu_squared)))

    @override
    async def charge_and_get_key(
        self, all_reduce: AllReduce, query_bytes: bytes | memoryview, charges: PartitionCharges
    ) -> bytes:
        self._record_query(query_bytes, charges)
        return derive_key(self.secret, "noise", self._query_hash.digest())

    async def commit_charges(self, query_bytes: bytes, mu_squared: float = 0) -> bytes:
        """Write the pending charges to the ledger. All peers call this together.

        Args:
            query_bytes: The private values on which the next message depends. A rerun is free
                only if they are unchanged.
            mu_squared: An additional charge to the labelled rows.

        Returns:
            A noise key, which is empty if the run is not private.
        """
        self._record_query(query_bytes, {"labelled": mu_squared})
        charges = self._pending_charges
        self._pending_charges = dict.fromkeys(charges, 0.0)
        if not self.run_aggregator.is_private:
            return b""
        return await self.run_aggregator.noise_key_source.charge_and_get_key(
            self.run_aggregator.all_reduce, self._query_hash.digest(), charges
        )

    def _record_query(self, query_bytes: bytes | memoryview, charges: PartitionCharges) -> None:
        self._query_hash.update(hashlib.sha256(query_bytes).digest())
        for partition in self._pending_charges:
            self._pending_charges[partition] += charges.get(partition, 0)

    def _make_aggregator(self, accountant: Accountant) -> Aggregator:
        all_reduce = make_local_all_reduce()
        relation = NeighbouringRelation.REPLACE_ONE
        if self.run_aggregator.is_private:
            return GaussianMechanism(all_reduce, self, accountant, relation=relation)
        return ExactAggregator(all_reduce, self, relation=relation)
