"""Privacy accounting in Gaussian differential privacy (GDP; Dong, Roth and Su).

A sum with L2 sensitivity s and noise standard deviation sigma costs (s / sigma)^2. If a run's costs
total mu^2, detecting one person in it is as hard as distinguishing N(0, 1) from N(mu, 1).
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

DELTA = 1e-5
DEFAULT_MU = 1.0
# The relative amount by which rounding may take the sum of the charges past the budget.
BUDGET_TOLERANCE = 1e-9

# Labelled and unlabelled rows are disjoint, so each has the full budget (parallel composition).
Partition = Literal["labelled", "unlabelled", "all"]
DISJOINT_PARTITIONS = {
    "labelled": ("labelled",),
    "unlabelled": ("unlabelled",),
    "all": ("labelled", "unlabelled"),
}


class Minibatch(NamedTuple):
    """Identifies a minibatch. The minibatches of one epoch are disjoint."""

    epoch: int
    batch_index: int


@dataclass
class _EpochCharges:
    """The minibatches queried in one epoch, and the maximum cost (mu^2) of their first queries."""

    charged_mu_squared: float = 0
    queried_batch_indices: set[int] = field(default_factory=set)


def compute_delta(mu: float, epsilon: float) -> float:
    """Return the delta for which `mu`-GDP implies (`epsilon`, delta)-differential privacy."""
    first_tail = _compute_normal_tail(epsilon / mu - mu / 2)
    second_tail = _compute_normal_tail(epsilon / mu + mu / 2)
    if second_tail == 0:  # Omitting a term that underflows only overstates delta.
        return first_tail
    return first_tail - math.exp(epsilon + math.log(second_tail))


def compute_epsilon(mu: float) -> float:
    """Return the smallest epsilon, rounded up, for which `mu`-GDP implies (epsilon, DELTA)-DP."""
    if mu == 0:
        return 0.0
    _, upper_bound = _bisect_interval(
        is_above_root=lambda epsilon: compute_delta(mu, epsilon) <= DELTA,
        high=mu * (mu / 2 + 5),  # At this epsilon, delta < P(Z > 5) < DELTA.
        absolute_tolerance=1e-12,
        relative_tolerance=1e-12,
    )
    return upper_bound


def compute_mu(epsilon: float | None) -> float:
    """Return the largest mu, rounded down, for which mu-GDP implies (`epsilon`, DELTA)-DP.

    If `epsilon` is None, return DEFAULT_MU.
    """
    if epsilon is None:
        return DEFAULT_MU
    lower_bound, _ = _bisect_interval(
        is_above_root=lambda mu: compute_delta(mu, epsilon) > DELTA,
        high=1 + math.sqrt(2 * epsilon),
        absolute_tolerance=0,
        relative_tolerance=1e-9,
    )
    return lower_bound


def compute_max_membership_accuracy(mu: float) -> float:
    """Return the highest accuracy of a membership test under `mu`-GDP, with equal priors."""
    return _compute_normal_tail(-mu / 2)


def _compute_normal_tail(z_score: float) -> float:
    """Return the probability that a standard normal variable exceeds `z_score`."""
    return math.erfc(z_score / math.sqrt(2)) / 2


def _bisect_interval(
    is_above_root: Callable[[float], bool],
    high: float,
    absolute_tolerance: float,
    relative_tolerance: float,
) -> tuple[float, float]:
    """Return both ends of a narrow interval around the root in [0, `high`].

    `is_above_root` is false below the root and true above it. SciPy's solvers return one point,
    which may be on either side of the root, but a privacy bound must be rounded in a known
    direction.
    """
    low = 0.0
    while high - low > absolute_tolerance + relative_tolerance * high:
        middle = (low + high) / 2
        if is_above_root(middle):
            high = middle
        else:
            low = middle
    return low, high


class Accountant:
    """A privacy filter: it records one run's costs, and refuses any that exceed `mu` squared.

    With an infinite `mu`, nothing is recorded or refused.
    """

    def __init__(self, mu: float) -> None:
        self._mu_by_partition = dict.fromkeys(DISJOINT_PARTITIONS["all"], mu)
        self._charges_by_partition: dict[str, Counter[str]] = {
            name: Counter() for name in DISJOINT_PARTITIONS["all"]
        }
        self._epochs: dict[tuple[int, Partition], _EpochCharges] = {}

    @property
    def mu(self) -> float:
        """The run's privacy budget, as the Gaussian DP parameter mu."""
        return max(self._mu_by_partition.values())

    @property
    def is_unlimited(self) -> bool:
        """Whether the budget is infinite, as in a run without differential privacy."""
        return math.isinf(self.mu)

    def get_spent_budget(self, partition: Partition = "all") -> float:
        """Return the highest total cost, in mu^2, to any row in `partition`."""
        return max(
            self._charges_by_partition[name].total() for name in DISJOINT_PARTITIONS[partition]
        )

    def get_remaining_budget(self, partition: Partition) -> float:
        """Return the budget, in mu^2, that every row in `partition` still has."""
        return min(
            self._mu_by_partition[name] ** 2 - self._charges_by_partition[name].total()
            for name in DISJOINT_PARTITIONS[partition]
        )

    def charge_budget(
        self,
        description: str,
        partition: Partition,
        mu_squared: float,
        batch: Minibatch | None = None,
    ) -> float:
        """Record the cost of one query, and return the amount charged, in mu^2.

        Args:
            description: What the query measures, as listed in `result.json`.
            partition: The rows that the query reads.
            mu_squared: The query's cost.
            batch: The minibatch that the query reads, if it reads only one.

        Raises:
            RuntimeError: If `mu_squared` is not positive, or exceeds the remaining budget.
        """
        if self.is_unlimited:
            return 0
        charge = mu_squared
        if batch:
            charge = self._compute_minibatch_charge(batch, partition, mu_squared)
        remaining_budget = self.get_remaining_budget(partition)
        if not (mu_squared > 0 and charge <= remaining_budget + BUDGET_TOLERANCE * self.mu**2):
            raise RuntimeError(
                f"{description!r} would cost {mu_squared}, and {remaining_budget} is left."
            )
        for name in DISJOINT_PARTITIONS[partition]:
            self._charges_by_partition[name].update({description: charge})
        return charge

    def summarise_budget(self) -> dict[str, Any]:
        """Return the `mu`, `epsilon` and `releases` fields of `result.json`, or {} if unlimited.

        `releases` has the fraction of the budget that each query description used, per partition.
        """
        if self.is_unlimited:
            return {}
        releases = [
            {"what": description, "rows": partition, "share": mu_squared / self.mu**2}
            for partition, charges in self._charges_by_partition.items()
            for description, mu_squared in charges.items()
        ]
        return {"mu": self.mu, "epsilon": compute_epsilon(self.mu), "releases": releases}

    def _compute_minibatch_charge(
        self, batch: Minibatch, partition: Partition, mu_squared: float
    ) -> float:
        """Mark `batch` as queried, and return how much its query adds to the epoch's cost.

        A row is in one minibatch, so an epoch costs the maximum over them (parallel composition).
        A further query on the same minibatch costs its full `mu_squared`, because the ledger may
        have charged the first query to an earlier run.
        """
        epoch = self._epochs.setdefault((batch.epoch, partition), _EpochCharges())
        if batch.batch_index in epoch.queried_batch_indices:
            return mu_squared
        epoch.queried_batch_indices.add(batch.batch_index)
        increase = max(mu_squared - epoch.charged_mu_squared, 0)
        epoch.charged_mu_squared = max(mu_squared, epoch.charged_mu_squared)
        return increase
