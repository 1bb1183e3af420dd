"""The distributed Gaussian mechanism: it charges each query, and adds noise to its clipped sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

import numpy as np

from ...communication.aggregation import AllReduce, Arrays, RingElement
from ...communication.messages import Message, MessageSpec
from ...core.errors import InputError
from .accountant import DISJOINT_PARTITIONS, Accountant, Partition
from .aggregator import Aggregator, Postprocessor, Release, make_totals_spec, postprocess_totals
from .discrete_gaussian import sample_discrete_gaussian
from .noise_keys import NoiseKeySource, PartitionCharges
from .queries import NeighbouringRelation, Queries

# The standard deviation of one peer's noise, in quantisation steps. At this size, a sum of discrete
# Gaussians is indistinguishable from a rounded Gaussian: see docs/privacy.md.
QUANTISED_NOISE_STD = 2**24
# The relative margin on each sensitivity, which covers the rounding error of float64 sums.
SENSITIVITY_MARGIN = 1e-3
# The smallest step size, relative to the sensitivity, at which `MAX_ROWS` rows fit in 64 bits.
MIN_RELATIVE_STEP_SIZE = 2.0**-32
EPSILON_TOO_SMALL_MESSAGE = "`epsilon` is too small for anything to be released. Raise it."


def charge_queries(accountant: Accountant, queries: Queries) -> PartitionCharges:
    """Charge `queries` to `accountant`, and return the mu^2 charged to each disjoint partition."""
    charges = dict.fromkeys(DISJOINT_PARTITIONS["all"], 0.0)
    for query in queries.values():
        row_sample = query.row_sample
        charged_mu_squared = accountant.charge_budget(
            query.description, row_sample.partition, query.mu_squared, row_sample.batch
        )
        for partition in DISJOINT_PARTITIONS[row_sample.partition]:
            charges[partition] += charged_mu_squared
    return charges


@dataclass(frozen=True)
class Quantiser:
    """Converts between named sums and one integer vector. Each sum has a step size and a shape."""

    step_sizes: Mapping[str, float]
    shapes: Mapping[str, tuple[int, ...]]

    def quantise_sums(self, sums: Arrays) -> np.ndarray:
        """Return `sums`, rounded to multiples of their step sizes, as one int64 vector."""
        scaled_sums = [sums[name].ravel() / size for name, size in self.step_sizes.items()]
        return np.rint(np.concatenate(scaled_sums)).astype(np.int64)

    def dequantise_sums(self, quantised_vector: np.ndarray) -> Arrays:
        """Return the named sums in `quantised_vector`, whose entries are read as signed."""
        signed_vector = quantised_vector.view(np.int64)
        sums = {}
        start = 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            sums[name] = (signed_vector[start:end] * self.step_sizes[name]).reshape(shape)
            start = end
        return sums


class GaussianMechanism(Aggregator):
    """Differentially private sums. All peers make the same queries, so their accountants agree.

    Each peer adds enough noise that the full amount remains if `max_colluders` peers subtract
    their own. The other arguments are those of `Aggregator`.

    Attributes:
        charged_accountant: The accountant to which releases are charged. It is `accountant`,
            unless a subclass gives the learner a separate one for planning.
    """

    def __init__(
        self,
        all_reduce: AllReduce,
        noise_key_source: NoiseKeySource,
        accountant: Accountant,
        max_colluders: int = 1,
        privacy_unit_ids: np.ndarray | None = None,
        relation: NeighbouringRelation = NeighbouringRelation.ADD_OR_REMOVE,
    ) -> None:
        super().__init__(all_reduce, noise_key_source, accountant, privacy_unit_ids, relation)
        self.charged_accountant = accountant
        self._max_colluders = max_colluders

    @property
    @override
    def is_private(self) -> bool:
        return True

    @property
    def _honest_peer_count(self) -> int:
        return max(1, self.peer_count - self._max_colluders)

    @override
    def get_unit_noise_std(self, mu_squared: float, partition: Partition) -> float:
        return math.sqrt(self.peer_count / self._honest_peer_count / mu_squared)

    @override
    async def execute_release(
        self,
        step: str,
        queries: Queries,
        postprocess: Postprocessor | None,
        spec: MessageSpec | None,
    ) -> Release:
        if not queries:
            values = await self.all_reduce.decide(
                step, {}, lambda _: postprocess_totals({}, {}, postprocess), spec or {}, {}
            )
            return Release(values, {})

        charges = charge_queries(self.charged_accountant, queries)
        local_sums = {name: self.compute_local_sum(query) for name, query in queries.items()}
        quantiser = self.make_quantiser(queries, local_sums)
        quantised_sums = quantiser.quantise_sums(local_sums)
        noise_key = await self.noise_key_source.charge_and_get_key(
            self.all_reduce, quantised_sums.data, charges
        )
        noise = sample_discrete_gaussian(noise_key, len(quantised_sums), QUANTISED_NOISE_STD)
        noisy_sums = (quantised_sums + noise).view(RingElement)
        local_contributions = quantiser.dequantise_sums(noisy_sums)

        def dequantise_and_postprocess(quantised_totals: Arrays) -> Message:
            totals = quantiser.dequantise_sums(quantised_totals["steps"])
            return postprocess_totals(queries, totals, postprocess)

        values = await self.all_reduce.decide(
            step,
            {"steps": noisy_sums},
            dequantise_and_postprocess,
            spec or make_totals_spec(local_sums),
        )
        return Release(values, local_contributions)

    def make_quantiser(self, queries: Queries, local_sums: Arrays) -> Quantiser:
        """Return a quantiser under which the noise matches the budget of each of `queries`.

        One privacy unit changes a rounded sum by its sensitivity, plus up to one step in each
        entry. Only the shapes of `local_sums` are used.

        Raises:
            InputError: If the rounding alone would exceed a query's budget.
        """
        step_sizes = {}
        for name, query in queries.items():
            # In steps: mu times the standard deviation of the honest peers' summed noise.
            max_change = QUANTISED_NOISE_STD * math.sqrt(query.mu_squared * self._honest_peer_count)
            sensitivity_in_steps = max_change - math.sqrt(local_sums[name].size)
            if sensitivity_in_steps < 1:
                raise InputError(EPSILON_TOO_SMALL_MESSAGE)
            relative_step_size = max(
                (1 + SENSITIVITY_MARGIN) / sensitivity_in_steps, MIN_RELATIVE_STEP_SIZE
            )
            step_size = query.statistic.get_l2_sensitivity(self.relation) * relative_step_size
            # A sensitivity of 0 would give a step size of 0.
            step_sizes[name] = step_size or 1.0
        shapes = {name: local_sum.shape for name, local_sum in local_sums.items()}
        return Quantiser(step_sizes, shapes)
