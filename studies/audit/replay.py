"""Derives each row's contribution to the releases of `auto`, by replaying the strategy.

The strategy runs on candidate rows, and receives the recorded result of each release. Its queries
then give the contribution of those rows to each release, with no knowledge of the learner.

The victims are the peers whose rows the audit's adversary tries to reconstruct. A row contributes
to a sum the outer product of two vectors: its left factor and its right factor.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ...communication.aggregation import AllReduce
from ...communication.links import Links
from ...communication.messages import MessageSpec
from ...communication.topology import Topology
from ...datasets.builtin import make_dataset_from_arrays
from ...datasets.dataset import Dataset
from ...datasets.schema_casting import cast_to_schema
from ...datasets.table import Table
from ...peers.job import ignore_event, make_aggregator, make_simulated_jobs, train_peer
from ...peers.local_runtime import run_protocol_locally
from ...privacy.dp.accountant import Partition
from ...privacy.dp.aggregator import Aggregator, Postprocessor, Release, RowCounts
from ...privacy.dp.mechanism import GaussianMechanism, charge_queries
from ...privacy.dp.noise_keys import NoiseKeySource
from ...privacy.dp.queries import BinnedSums, Histograms, Queries, Query
from ...privacy.dp.sampling import RowSample, RowSampler
from ...strategies.peer import Peer
from .observations import FactorPair, Observation, RowContributions
from .transcript import AdversaryView

# Nearly all bins of a histogram are empty, so only this many of the largest are used.
MAX_BINS = 512
# The number of sampled rows in the replay that discovers the run's queries.
PROBE_ROW_COUNT = 400
# An observation uses the queries with the largest budgets. For a gradient-based search, which
# replays the run many times, it uses the earliest.
MAX_QUERIES = 40


@dataclass(frozen=True)
class ReplayedQuery:
    """A query on the replayed rows, with the recorded answer of the victims.

    Attributes:
        release_index: The index in the run of the release that contains the query.
        query: The query on the replayed rows.
        victim_contribution: The victims' recorded sum, `(left_width, right_width)`.
        noise_std: The standard deviation of the noise in each entry of that sum.
    """

    release_index: int
    query: Query
    victim_contribution: np.ndarray
    noise_std: float

    @property
    def is_binned(self) -> bool:
        """Whether the query sums by bin, so that its left factor is sparse and has no gradient."""
        return isinstance(self.query.statistic, Histograms | BinnedSums)

    def get_observed_sum(self) -> np.ndarray:
        """Return `victim_contribution`, restricted to its largest bins if the query is binned."""
        if self.is_binned:
            return self.victim_contribution[self._find_largest_bins()]
        return self.victim_contribution

    def compute_factor_pair(self, row_count: int) -> FactorPair:
        """Return matrices `left` and `right` such that `left.T @ right` is the query's sum.

        Their shapes are `(row_count, left_width)` and `(row_count, right_width)`. Rows outside the
        query's sample are zero. A binned query is restricted to its `MAX_BINS` largest bins.
        """
        sample_left, sample_right = self.query.statistic.compute_row_factors()
        if self.is_binned:
            sample_left = sample_left[:, self._find_largest_bins()].toarray()
        left = np.zeros((row_count, sample_left.shape[1]))
        right = np.zeros((row_count, sample_right.shape[1]))
        left[self.query.row_sample.indices] = sample_left
        right[self.query.row_sample.indices] = sample_right
        return left, right

    def _find_largest_bins(self) -> np.ndarray:
        magnitudes: np.ndarray = np.abs(self.victim_contribution).sum(axis=1)
        return np.argsort(-magnitudes, kind="stable")[:MAX_BINS]


class _StopReplay(Exception):
    """Ends a replay at the last requested release, or at one that cannot be reproduced."""


class _ReplaySampler(RowSampler):
    """Keeps every row in a Poisson sample, and records the lowest `sample_rate` requested."""

    sample_rate = 1.0

    @override
    def sample_poisson(self, mask: np.ndarray, sample_rate: float, label: str) -> np.ndarray:
        if mask.any():
            self.sample_rate = min(sample_rate, self.sample_rate)
        return np.flatnonzero(mask)

    @override
    def sample_bagging_masks(
        self, row_sample: RowSample, bag_count: int, sample_rate: float, label: str
    ) -> np.ndarray:
        """Raise `_StopReplay`: bagging uses secret random draws, which a replay cannot repeat."""
        raise _StopReplay


class _ReplayAggregator(Aggregator):
    """Answers the first `release_count` releases with the results that `view` recorded.

    It sends nothing, appends each release's queries to `queries`, and raises `_StopReplay` at the
    last release.
    """

    def __init__(
        self, view: AdversaryView, noise_key_source: NoiseKeySource, release_count: int
    ) -> None:
        # The number of peers in the topology determines the noise.
        all_reduce = AllReduce(Links(view.topology, 0, ignore_event))
        self._original = make_aggregator(view.plan, all_reduce, noise_key_source)
        super().__init__(all_reduce, noise_key_source, self._original.accountant)
        self._replay_sampler = _ReplaySampler(noise_key_source.secret)
        self.sampler = self._replay_sampler
        self.queries: list[Queries] = []
        self._records = view.aggregates[:release_count]
        self._victim_noise_fraction = (len(view.victim_peers) / self.peer_count) ** 0.5

    @property
    def sample_rate(self) -> float:
        """The lowest rate of any Poisson sample that the strategy requested."""
        return self._replay_sampler.sample_rate

    @property
    @override
    def is_private(self) -> bool:
        return self._original.is_private

    @override
    def get_unit_noise_std(self, mu_squared: float, partition: Partition) -> float:
        return self._original.get_unit_noise_std(mu_squared, partition)

    @override
    async def execute_release(
        self,
        step: str,
        queries: Queries,
        postprocess: Postprocessor | None,
        spec: MessageSpec | None,
    ) -> Release:
        record = self._records[len(self.queries)]
        assert record.step == step
        charge_queries(self.accountant, queries)
        self.queries.append(queries)
        if len(self.queries) == len(self._records):
            raise _StopReplay
        # The replayed rows contributed nothing to the recorded totals.
        return Release(record.broadcast_result, dict.fromkeys(queries, np.zeros(1)))

    @override
    async def release_row_counts(self, query: Query) -> RowCounts:
        # Callers index the local counts, so they need the full shape and not a broadcastable zero.
        total_counts, _ = await super().release_row_counts(query)
        return RowCounts(total_counts, np.zeros_like(total_counts))

    def iter_replayed_queries(self) -> Iterator[ReplayedQuery]:
        """Yield each stored query, with the victims' recorded contribution to its total."""
        for index, (queries, record) in enumerate(zip(self.queries, self._records, strict=False)):
            contributions = record.victim_contribution
            if queries and isinstance(self._original, GaussianMechanism):
                sums = {name: self.compute_local_sum(query) for name, query in queries.items()}
                quantiser = self._original.make_quantiser(queries, sums)
                contributions = quantiser.dequantise_sums(contributions["steps"])
            for name, query in queries.items():
                column_count = query.statistic.compute_row_factors()[1].shape[1]
                contribution = query.statistic.unpack_sum(contributions[name])
                noise_std = self._victim_noise_fraction * self.get_noise_std(query)
                yield ReplayedQuery(index, query, contribution.reshape(-1, column_count), noise_std)


def replay_strategy(
    view: AdversaryView, dataset: Dataset, release_count: int | None = None
) -> _ReplayAggregator:
    """Run the strategy of `view` on `dataset`, and return the aggregator with its queries.

    The replay ends after `release_count` releases, or by default after all recorded ones.
    """
    dataset = replace(cast_to_schema(dataset, view.model.schema), ids=None)

    async def replay_peer(peer: Peer) -> _ReplayAggregator:
        aggregator = _ReplayAggregator(
            view, peer.mechanism.noise_key_source, release_count or len(view.aggregates)
        )
        with suppress(_StopReplay), np.errstate(all="ignore"):
            await train_peer(replace(peer, mechanism=aggregator))
        return aggregator

    jobs = make_simulated_jobs(view.plan, Topology(("replay",), ()), [dataset])
    return run_protocol_locally(jobs, replay_peer)[0]


def make_labelled_dataset(classes: Sequence[str], table: Table, y: np.ndarray) -> Dataset:
    """Return a dataset with the features `table` and the labels `y`, where NaN is unlabelled.

    `y` has indices into `classes`, or regression targets if `classes` is empty.
    """
    dataset = make_dataset_from_arrays("guesses", np.zeros((len(y), 1)), y, classes)
    return replace(dataset, features=table)


def collect_queries(
    view: AdversaryView, table: Table, y: np.ndarray, release_count: int
) -> list[Query]:
    """Return the queries on `table` and `y` in the first `release_count` releases of `view`."""
    dataset = make_labelled_dataset(view.plan.classes, table, y)
    releases = replay_strategy(view, dataset, release_count).queries
    return [query for release in releases for query in release.values()]


def build_observation(
    view: AdversaryView,
    is_labelled: bool,
    rng: np.random.Generator,
    prefer_differentiable: bool = False,
) -> Observation | None:
    """Return the sums that `auto` released over the victims' rows, or None if there are none.

    Args:
        view: The adversary's view of the run.
        is_labelled: Selects the sums over labelled rows, or those over unlabelled rows.
        rng: Samples the rows on which the run is replayed to discover its queries.
        prefer_differentiable: Omit binned sums, which have no gradient, if there are others.
    """
    domain = view.get_feature_domain(is_labelled)
    probe_rows = domain.decode_rows(domain.sample_rows(PROBE_ROW_COUNT, rng))
    replay = replay_strategy(view, make_labelled_dataset(view.plan.classes, *probe_rows))
    selected = _select_queries(
        view, list(replay.iter_replayed_queries()), is_labelled, prefer_differentiable
    )
    if not selected:
        return None

    left_factors: dict[int, np.ndarray] = {}
    scales: dict[int, float] = {}
    for index, replayed in selected.items():
        pair = replayed.compute_factor_pair(PROBE_ROW_COUNT)
        left_factors[index] = pair[0]
        if view.plan.is_private:
            scales[index] = replayed.noise_std
        else:  # Without noise, scale each sum so that a row's contribution has unit RMS norm.
            squared_norms = RowContributions([pair]).compute_squared_norms()
            scales[index] = float(np.sqrt(squared_norms.mean())) + 1e-9
    groups = _group_by_left_factor(left_factors)
    release_count = 1 + max(replayed.release_index for replayed in selected.values())

    def compute_contributions(table: Table, y: np.ndarray) -> RowContributions:
        queries = collect_queries(view, table, y, release_count)
        pairs = {
            index: replace(replayed, query=queries[index]).compute_factor_pair(table.row_count)
            for index, replayed in selected.items()
        }
        merged_pairs = []
        for group in groups:
            left = pairs[group[0]][0]
            right = np.hstack([pairs[index][1] / scales[index] for index in group])
            merged_pairs.append((left, right))
        return RowContributions(merged_pairs)

    sums = [
        np.hstack([selected[index].get_observed_sum() / scales[index] for index in group])
        for group in groups
    ]
    if all(replayed.query.row_sample.partition == "all" for replayed in selected.values()):
        victim_row_count = sum(view.victim_row_counts.values())
    else:
        victim_row_count = view.victim_row_counts[is_labelled]
    # On a large dataset, the strategy sums only a Poisson sample of the rows.
    row_count = max(round(replay.sample_rate * victim_row_count), 1)
    return Observation(compute_contributions, sums, row_count, view.plan.is_private)


def _select_queries(
    view: AdversaryView,
    queries: Sequence[ReplayedQuery],
    is_labelled: bool,
    prefer_differentiable: bool,
) -> dict[int, ReplayedQuery]:
    """Return at most `MAX_QUERIES` of `queries` for the attack to fit, by their index.

    They sum labelled or unlabelled rows, as `is_labelled` selects. `prefer_differentiable` omits
    histograms if other queries exist. Otherwise, a private run's largest budgets come first.
    """
    partitions = {"labelled"} if is_labelled else {"unlabelled", "all"}
    if not view.victim_row_counts[False]:  # Sums over all rows then have only labelled rows.
        partitions.add("all")
    indices = [
        index
        for index, replayed in enumerate(queries)
        if replayed.query.row_sample.partition in partitions
        and len(replayed.query.row_sample.indices)
    ]
    if prefer_differentiable:
        indices = [index for index in indices if not queries[index].is_binned] or indices
    elif view.plan.is_private:
        indices.sort(key=lambda index: -queries[index].query.mu_squared)
    return {index: queries[index] for index in indices[:MAX_QUERIES]}


def _group_by_left_factor(left_factors: Mapping[int, np.ndarray]) -> list[list[int]]:
    """Group the keys of `left_factors` whose arrays are equal.

    Sums with the same left factor can be merged into one wider sum, which is much faster to fit.
    """
    groups: list[list[int]] = []
    for index, factor in left_factors.items():
        for group in groups:
            if np.array_equal(factor, left_factors[group[0]]):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups
