"""The interface through which a learner sums statistics over peers, and its exact implementation.

The leader is the peer that receives the totals, post-processes them and broadcasts the result.
The differentially private implementation is `mechanism.GaussianMechanism`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, override

import numpy as np

from ...communication.aggregation import AllReduce, Arrays
from ...communication.links import Links
from ...communication.messages import ArraySpec, Message, MessageSpec
from ...communication.topology import Topology
from ...datasets.limits import MAX_ROWS
from .accountant import Accountant, Partition
from .noise_keys import NoiseKeySource
from .queries import NeighbouringRelation, Queries, Query
from .sampling import RowSampler

# The noise that exact sums report. It is positive because learners divide by it.
MIN_NOISE_MULTIPLIER = 1e-9

# The standard deviation of the noise in each entry of each total, by query name.
type NoiseStds = Mapping[str, float]
# Maps the totals, by query name, to the message that the leader broadcasts.
type Postprocessor = Callable[[Arrays], Message]
# A `Postprocessor` that also receives the noise standard deviations of the totals.
type NoiseAwarePostprocessor = Callable[[Arrays, NoiseStds], Message]


class Release(NamedTuple):
    """The result of one aggregation at one peer.

    Attributes:
        values: The totals or their post-processed form. They are identical at all peers.
        local_contributions: This peer's addend to each total, by query name, including its share
            of the noise. It is not differentially private, and must not leave the peer.
    """

    values: Message
    local_contributions: Arrays


class RowCounts(NamedTuple):
    """Counts of unlabelled and labelled rows, each array of shape `(2,)`, with noise if private.

    `total` covers all peers. `local` is this peer's contribution, and must not leave the peer.
    """

    total: np.ndarray
    local: np.ndarray


class Aggregator(ABC):
    """Sums clipped statistics over all peers. All peers make the same calls in the same order.

    A subclass implements `is_private`, `get_unit_noise_std` and `execute_release`.

    Args:
        all_reduce: Adds arrays over the peers.
        noise_key_source: The source of this peer's noise keys, and of its sampling secret.
        accountant: The budget from which the learner allocates `mu_squared` to its queries.
        privacy_unit_ids: The privacy unit of each local row, or None if each row is its own unit.
        relation: The neighbouring relation for which sensitivities are computed.
    """

    def __init__(
        self,
        all_reduce: AllReduce,
        noise_key_source: NoiseKeySource,
        accountant: Accountant,
        privacy_unit_ids: np.ndarray | None = None,
        relation: NeighbouringRelation = NeighbouringRelation.ADD_OR_REMOVE,
    ) -> None:
        self.all_reduce = all_reduce
        self.noise_key_source = noise_key_source
        self.accountant = accountant
        self.relation = relation
        self.sampler = RowSampler(
            noise_key_source.secret, privacy_unit_ids, normalise_unit_weights=self.is_private
        )

    @property
    @abstractmethod
    def is_private(self) -> bool:
        """Whether releases are differentially private."""

    @abstractmethod
    def get_unit_noise_std(self, mu_squared: float, partition: Partition) -> float:
        """Return the noise standard deviation of a total with L2 sensitivity 1.

        The query has the budget `mu_squared` and rows from `partition`. Rounding margins are not
        included.
        """

    @abstractmethod
    async def execute_release(
        self,
        step: str,
        queries: Queries,
        postprocess: Postprocessor | None,
        spec: MessageSpec | None,
    ) -> Release:
        """Sum `queries` over all peers. Every other release method calls this one.

        Args:
            step: The name of the protocol step.
            queries: The queries by name. With none, nothing is summed or charged.
            postprocess: Called at the leader with the unpacked totals. If None, the release's
                values are the totals, in the packed form of `ClippedSum.compute_sum`.
            spec: The format of the result of `postprocess`, or None if that is None.
        """

    @property
    def peer_count(self) -> int:
        """The number of peers that currently take part."""
        return self.all_reduce.links.topology.peer_count

    def get_noise_multiplier(self, mu_squared: float) -> float:
        """Return the noise standard deviation per unit of clip norm, at the budget `mu_squared`.

        This is for choosing a clip norm before the query exists. It assumes labelled rows and the
        largest sensitivity that a statistic can have under `relation`.
        """
        return self.relation.max_sensitivity * self.get_unit_noise_std(mu_squared, "labelled")

    def get_noise_std(self, query: Query) -> float:
        """Return the standard deviation of the noise in each entry of the total of `query`."""
        unit_noise_std = self.get_unit_noise_std(query.mu_squared, query.row_sample.partition)
        return unit_noise_std * query.statistic.get_l2_sensitivity(self.relation)

    def get_noise_stds(self, queries: Queries) -> NoiseStds:
        """Return the current result of `get_noise_std` for each of `queries`, by name."""
        return {name: self.get_noise_std(query) for name, query in queries.items()}

    def compute_local_sum(self, query: Query) -> np.ndarray:
        """Return the clipped, weighted sum of `query` over this peer's rows, without noise."""
        return query.statistic.compute_sum(self.sampler.get_row_weights(query.row_sample))

    async def release_sums(self, step: str, queries: Queries) -> Arrays:
        """Return the totals of `queries` by name. `step` names the protocol step."""
        release = await self.execute_release(step, queries, None, None)
        return unpack_totals(queries, release.values)

    async def release_and_postprocess(
        self, step: str, queries: Queries, postprocess: NoiseAwarePostprocessor, spec: MessageSpec
    ) -> Release:
        """Return a release whose values are the leader's result of `postprocess`.

        Args:
            step: The name of the protocol step.
            queries: The queries by name.
            postprocess: Called at the leader with the totals and their noise standard deviations.
                Its result is broadcast without further noise, so it must hold no reference to a
                private row, a query or this aggregator.
            spec: The format of the result of `postprocess`.
        """

        def postprocess_with_noise_stds(totals: Arrays) -> Message:
            # A dropout during the release increases the noise, so it cannot be read in advance.
            return postprocess(totals, self.get_noise_stds(queries))

        return await self.execute_release(step, queries, postprocess_with_noise_stds, spec)

    async def release_row_counts(self, query: Query) -> RowCounts:
        """Release `query`, a histogram with two bins: unlabelled rows and labelled rows."""
        release = await self.execute_release("census", {"rows": query}, None, None)
        return RowCounts(release.values["rows"][0], release.local_contributions["rows"][0])

    async def broadcast_from_leader(
        self, step: str, compute_message: Callable[[], Message], spec: MessageSpec
    ) -> Message:
        """Return the leader's result of `compute_message`, whose format is `spec`, at every peer.

        Nothing is charged and no noise is added, so the message may depend only on public values
        and earlier releases. `step` names the protocol step.
        """
        release = await self.release_and_postprocess(step, {}, lambda *_: compute_message(), spec)
        return release.values


class ExactAggregator(Aggregator):
    """Sums without noise, under an infinite budget. The arguments are those of `Aggregator`."""

    def __init__(
        self,
        all_reduce: AllReduce,
        noise_key_source: NoiseKeySource,
        privacy_unit_ids: np.ndarray | None = None,
        relation: NeighbouringRelation = NeighbouringRelation.ADD_OR_REMOVE,
    ) -> None:
        accountant = Accountant(math.inf)
        super().__init__(all_reduce, noise_key_source, accountant, privacy_unit_ids, relation)

    @property
    @override
    def is_private(self) -> bool:
        return False

    @override
    def get_unit_noise_std(self, mu_squared: float, partition: Partition) -> float:
        return MIN_NOISE_MULTIPLIER

    @override
    async def execute_release(
        self,
        step: str,
        queries: Queries,
        postprocess: Postprocessor | None,
        spec: MessageSpec | None,
    ) -> Release:
        local_sums = {name: self.compute_local_sum(query) for name, query in queries.items()}
        # Powers of two, so that peers agree on the bounds however their processors round.
        bounds = {
            name: 2.0 ** math.frexp(MAX_ROWS * query.statistic.max_term_norm)[1]
            for name, query in queries.items()
        }
        values = await self.all_reduce.decide(
            step,
            local_sums,
            lambda totals: postprocess_totals(queries, totals, postprocess),
            spec or make_totals_spec(local_sums),
            bounds,
        )
        return Release(values, local_sums)


def make_local_all_reduce() -> AllReduce:
    """Return an all-reduce over a single peer, which has no links and sends nothing."""
    return AllReduce(Links(Topology(("alone",), ()), 0, lambda *_: None))


def make_local_aggregator(privacy_unit_ids: np.ndarray | None = None) -> ExactAggregator:
    """Return an aggregator for training on local rows only, with these `privacy_unit_ids`."""
    return ExactAggregator(make_local_all_reduce(), NoiseKeySource(bytes(32)), privacy_unit_ids)


def make_totals_spec(local_sums: Arrays) -> MessageSpec:
    """Return the format of a message with the totals of `local_sums`."""
    return {name: ArraySpec(local_sum.shape) for name, local_sum in local_sums.items()}


def unpack_totals(queries: Queries, totals: Arrays) -> Arrays:
    """Return the packed `totals` of `queries` in the shapes of their statistics."""
    return {name: query.statistic.unpack_sum(totals[name]) for name, query in queries.items()}


def postprocess_totals(
    queries: Queries, totals: Arrays, postprocess: Postprocessor | None
) -> Message:
    """Apply `postprocess` to the unpacked `totals` of `queries`. If it is None, return `totals`."""
    if postprocess is None:
        return totals
    return postprocess(unpack_totals(queries, totals))
