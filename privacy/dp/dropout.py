"""The Gaussian mechanism for runs that tolerate dropout. The learner observes only more noise.

A release that a dropout interrupts stays charged, and the remaining peers repeat it. To cover that
cost, every later query gets less budget than the learner requests. Totals are scaled up to the
initial number of rows, using a new noisy count of the remaining rows.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, override

import numpy as np

from ...communication.aggregation import AllReduce, Arrays
from ...communication.links import Regrouped
from ...communication.messages import Message, MessageSpec
from ...core.errors import Outcome, RunFailed
from .accountant import DISJOINT_PARTITIONS, Accountant, Partition
from .aggregator import Postprocessor, Release, RowCounts
from .mechanism import GaussianMechanism, charge_queries
from .noise_keys import NoiseKeySource
from .queries import Queries, Query

# Budgets are scaled as if this further fraction were still to be requested, so the budget is never
# exhausted. It must exceed the fraction for a row count, because recounts are not planned.
BUDGET_RESERVE_FRACTION = 0.03
# The prior standard deviation of the remaining row fraction. The prior mean is the fraction of
# peers that remain.
REMAINING_FRACTION_PRIOR_STD = 0.2
# The lower bound on the remaining row fraction. At this bound, the scaled noise makes the learner
# discount every total.
MIN_REMAINING_FRACTION = 0.02
# A noisy count is significantly positive above this many standard deviations.
COUNT_Z_THRESHOLD = 3
# If no labels remain, training continues only if this fraction of their budget has been spent.
MIN_SPENT_LABEL_BUDGET_FRACTION = 0.25

UNLABELLED_BIN = 0
LABELLED_BIN = 1
BINS_BY_PARTITION: dict[Partition, list[int]] = {
    "unlabelled": [UNLABELLED_BIN],
    "labelled": [LABELLED_BIN],
    "all": [UNLABELLED_BIN, LABELLED_BIN],
}


class _InitialRowCounts(NamedTuple):
    """The learner's row count release, with which counts after a dropout are compared."""

    query: Query
    counts: np.ndarray
    noise_std: float
    peer_count: int


class _PlanningAccountant(Accountant):
    """Tracks the budget that the learner requests, but summarises `charged_accountant`."""

    def __init__(self, charged_accountant: Accountant) -> None:
        super().__init__(charged_accountant.mu)
        self._charged_accountant = charged_accountant

    @override
    def summarise_budget(self) -> dict[str, Any]:
        return self._charged_accountant.summarise_budget()


class DropoutTolerantMechanism(GaussianMechanism):
    """A `GaussianMechanism`, with the same arguments, that repeats a release after a dropout."""

    def __init__(
        self,
        all_reduce: AllReduce,
        noise_key_source: NoiseKeySource,
        accountant: Accountant,
        max_colluders: int = 1,
        privacy_unit_ids: np.ndarray | None = None,
    ) -> None:
        super().__init__(all_reduce, noise_key_source, accountant, max_colluders, privacy_unit_ids)
        self.accountant = _PlanningAccountant(accountant)
        self._initial_row_counts: _InitialRowCounts | None = None
        self._remaining_row_fractions = dict.fromkeys(DISJOINT_PARTITIONS, 1.0)
        self._update_budget_scales()

    @override
    def get_unit_noise_std(self, mu_squared: float, partition: Partition) -> float:
        scaled_mu_squared = mu_squared * self._budget_scales[partition]
        noise_std = super().get_unit_noise_std(scaled_mu_squared, partition)
        return noise_std / self._remaining_row_fractions[partition]

    @override
    async def release_row_counts(self, query: Query) -> RowCounts:
        row_counts = await super().release_row_counts(query)
        self._initial_row_counts = _InitialRowCounts(
            query, row_counts.total, self.get_noise_std(query), self.peer_count
        )
        return row_counts

    @override
    async def execute_release(
        self,
        step: str,
        queries: Queries,
        postprocess: Postprocessor | None,
        spec: MessageSpec | None,
    ) -> Release:
        scaled_postprocess = None
        if postprocess is not None:
            scaled_postprocess = partial(self._scale_and_postprocess, queries, postprocess)
        is_retry = False
        while True:
            try:
                if is_retry:
                    await self._estimate_remaining_row_fractions()
                scaled_queries = {
                    name: self._scale_query_budget(query) for name, query in queries.items()
                }
                release = await super().execute_release(
                    step, scaled_queries, scaled_postprocess, spec
                )
                break
            except Regrouped:
                is_retry = True
                self._update_budget_scales()
        charge_queries(self.accountant, queries)
        if is_retry:  # A repeated minibatch is the only release that costs more than planned.
            self._update_budget_scales()
        if postprocess is None:
            return Release(self._scale_totals(queries, release.values), release.local_contributions)
        return release

    def _scale_totals(self, queries: Queries, totals: Arrays) -> Arrays:
        """Extrapolate `totals` from the remaining rows to the initial rows."""
        return {
            name: totals[name] / self._remaining_row_fractions[query.row_sample.partition]
            for name, query in queries.items()
        }

    def _scale_and_postprocess(
        self, queries: Queries, postprocess: Postprocessor, totals: Arrays
    ) -> Message:
        return postprocess(self._scale_totals(queries, totals))

    def _update_budget_scales(self) -> None:
        """Set the ratio of charged to requested budget, so that the remaining budget suffices."""
        reserve = BUDGET_RESERVE_FRACTION * self.charged_accountant.mu**2

        def compute_scale(partition: Partition) -> float:
            planned_budget = self.accountant.get_remaining_budget(partition) + reserve
            return self.charged_accountant.get_remaining_budget(partition) / planned_budget

        self._budget_scales = {
            partition: min(map(compute_scale, disjoint_partitions))
            for partition, disjoint_partitions in DISJOINT_PARTITIONS.items()
        }

    def _scale_query_budget(self, query: Query) -> Query:
        scale = self._budget_scales[query.row_sample.partition]
        return replace(query, mu_squared=query.mu_squared * scale)

    async def _estimate_remaining_row_fractions(self) -> None:
        """Update `_remaining_row_fractions`, each partition's fraction of rows left after dropouts.

        The row counts are released again, which spends budget. The ratio of the new noisy count to
        the initial one is shrunk towards the fraction of peers that remain, more so as the noise
        increases. Nothing is done if the initial counts have not been released yet.
        """
        initial = self._initial_row_counts
        if initial is None:
            return
        query = self._scale_query_budget(initial.query)
        release = await super().execute_release("census", {"rows": query}, None, None)
        counts = release.values["rows"][0]
        self._update_budget_scales()
        unit_noise_std = super().get_unit_noise_std(query.mu_squared, query.row_sample.partition)
        noise_std = unit_noise_std * query.statistic.get_l2_sensitivity(self.relation)
        self._require_labels(initial.counts[LABELLED_BIN], counts[LABELLED_BIN], noise_std)

        combined_noise_std = math.hypot(initial.noise_std, noise_std)
        prior_mean = self.peer_count / initial.peer_count
        for partition, bins in BINS_BY_PARTITION.items():
            initial_count = max(initial.counts[bins].sum(), 0)
            remaining_count = counts[bins].sum()
            prior_weight = len(bins) * (combined_noise_std / REMAINING_FRACTION_PRIOR_STD) ** 2
            fraction = (initial_count * remaining_count + prior_weight * prior_mean) / (
                initial_count**2 + prior_weight
            )
            self._remaining_row_fractions[partition] = float(
                np.clip(fraction, MIN_REMAINING_FRACTION, 1)
            )

    def _require_labels(
        self, initial_count: float, remaining_count: float, noise_std: float
    ) -> None:
        """Raise `RunFailed` if the labelled rows dropped out early in training."""
        threshold = COUNT_Z_THRESHOLD * noise_std
        are_labels_lost = remaining_count < threshold < initial_count / COUNT_Z_THRESHOLD
        min_spent_budget = MIN_SPENT_LABEL_BUDGET_FRACTION * self.accountant.mu**2
        if are_labels_lost and self.accountant.get_spent_budget("labelled") < min_spent_budget:
            names = " and ".join(self.all_reduce.links.dropped_peers)
            raise RunFailed(f"Nearly all the labels were lost with {names}.", Outcome.NO_LABELS)
