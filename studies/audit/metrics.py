"""Attack success rates on the victims' rows, and on control rows that no peer trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ...datasets.table import Table
from ...models.encoders import StandardEncoding
from ...models.numerics import compute_squared_distances
from ...strategies.rows.standardising import MAX_CATEGORIES, count_categories

type AttackGoal = Literal["rows", "columns", "labels", "membership"]

MAX_EVALUATED_ROWS = 1000
BATCH_SIZE = 4096
# The p-value below which an attack's success rate is significantly above its control's.
SIGNIFICANCE_LEVEL = 0.01
# A squared distance under this fraction of a row's squared norm is rounding error.
DUPLICATE_TOLERANCE = 2e-10


@dataclass(frozen=True)
class Finding:
    """The result of one attack by one adversary. The field names are JSON keys.

    Attributes:
        name: The name of the attack.
        goal: What the attack tries to recover.
        adversary: The name of the adversary.
        success: The success rate on the target rows, from 0 to 1.
        chance: The success rate on the control rows, from 0 to 1.
        targets: The number of target rows.
        controls: The number of control rows.
        bound: An upper bound on the expected success rate of any attack, if one is known.
    """

    name: str
    goal: AttackGoal
    adversary: str
    success: float
    chance: float
    targets: int
    controls: int
    bound: float | None = None

    @classmethod
    def from_hits(
        cls,
        name: str,
        goal: AttackGoal,
        adversary: str,
        hits: np.ndarray,
        control_hits: np.ndarray,
        bound: float | None = None,
    ) -> Self:
        """Return a finding from boolean success masks: `hits` for targets, and `control_hits`."""
        success = float(np.mean(hits))
        chance = float(np.mean(control_hits))
        return cls(name, goal, adversary, success, chance, len(hits), len(control_hits), bound)

    @property
    def beats_chance(self) -> bool:
        """Whether `success` significantly exceeds `chance`, by a one-sided Fisher's exact test."""
        from scipy.stats import hypergeom

        hit_count = round(self.success * self.targets)
        control_hit_count = round(self.chance * self.controls)
        row_count = self.targets + self.controls
        p_value = hypergeom.sf(
            hit_count - 1, row_count, hit_count + control_hit_count, self.targets
        )
        return bool(p_value < SIGNIFICANCE_LEVEL)


@dataclass(frozen=True)
class AuditResult:
    """The results of all attacks on one run.

    Attributes:
        findings: One finding for each attack and adversary.
        measured_mu: The empirical lower bound on the Gaussian DP parameter, if canaries were used.
        mu: The Gaussian DP parameter that the run guarantees, if any.
    """

    findings: list[Finding]
    measured_mu: float | None = None
    mu: float | None = None


class DistanceMetric:
    """Decides whether reconstructed rows (guesses) match true rows.

    A row is recovered if a guess is within its recovery radius: half the distance to the nearest
    different row of `population`. Distances are Euclidean over `columns`, with numbers
    standardised and categories one-hot encoded.
    """

    def __init__(self, population: Table, columns: Sequence[str]) -> None:
        numeric_columns = tuple(
            name for name in columns if not population[name].is_dictionary_encoded
        )
        levels = {
            name: tuple(count_categories(population[name]))[:MAX_CATEGORIES]
            for name in columns
            if population[name].is_dictionary_encoded
        }
        self.encoder = StandardEncoding.from_table(population, numeric_columns, levels)
        self._population = population

    def compute_recovered_mask(self, rows: Table, guesses: Table) -> np.ndarray:
        """Return whether each of `rows` is recovered by one of `guesses`: `(row_count,)`."""
        if not guesses.row_count:
            return np.zeros(rows.row_count, bool)
        _, distances = self.find_nearest_guesses(rows, guesses)
        return distances < self.compute_radii(rows)

    def find_nearest_guesses(self, rows: Table, guesses: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each of `rows`, the index of the nearest of `guesses` and its distance."""
        from scipy.spatial.distance import cdist

        distances = cdist(self.encoder(rows), self.encoder(guesses))
        return distances.argmin(axis=1), distances.min(axis=1)

    def compute_radii(self, rows: Table) -> np.ndarray:
        """Return the recovery radius of each of `rows`: `(row_count,)`.

        That is half the distance to the nearest different row of the population.
        """
        batches = map(self.encoder, self._population.iter_batches(BATCH_SIZE))
        return compute_recovery_radii(self.encoder(rows), batches)


def compute_recovery_radii(x: np.ndarray, population_batches: Iterable[np.ndarray]) -> np.ndarray:
    """Return half the distance from each row of `x` to the nearest different population row.

    `x` and each of `population_batches` have one column for each encoded feature.
    """
    min_squared_distances: np.ndarray = np.full(len(x), np.inf)
    tolerances: np.ndarray = DUPLICATE_TOLERANCE * np.sum(x**2, axis=1, keepdims=True)
    for batch in population_batches:
        squared_distances = compute_squared_distances(x, batch)
        squared_distances[squared_distances <= tolerances] = np.inf  # The row and its duplicates.
        min_squared_distances = np.minimum(min_squared_distances, squared_distances.min(axis=1))
    return np.sqrt(min_squared_distances) / 2


def mask_top_scores(
    scores: np.ndarray, selected_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of the `selected_count` highest `scores`.

    Ties are broken with `rng`, because members precede non-members in `scores`.
    """
    order = np.lexsort([rng.random(len(scores)), -scores])
    mask = np.zeros(len(scores), bool)
    mask[order[:selected_count]] = True
    return mask


def compute_membership_bound(mu: float, member_count: int, non_member_count: int) -> float:
    """Return the highest expected true positive rate of membership inference under `mu`-GDP.

    The attack selects `member_count` rows out of `member_count + non_member_count` candidates.

    The bound is where that selection meets the trade-off curve TPR = Phi(Phi^-1(FPR) + mu).
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr, ndtri

    def compute_excess_over_roc(true_positive_rate: float) -> float:
        false_positive_rate = min(member_count * (1 - true_positive_rate) / non_member_count, 1)
        return true_positive_rate - ndtr(ndtri(false_positive_rate) + mu)

    return float(brentq(compute_excess_over_roc, 0, 1))  # pyright: ignore[reportArgumentType]
