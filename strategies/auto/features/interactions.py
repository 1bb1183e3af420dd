"""Generates interaction features for the columns that the additive fit found relevant.

Choosing random features from the current fit is the idea of a stochastic configuration network
(Wang and Li, 2017). The most useful features multiply two columns' shape functions (their terms of
the additive fit), as in Tukey's one degree of freedom for non-additivity (1949). That leaves one
parameter to estimate for each pair, where a tree would need dozens.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from ....models.encoders import BIN_COUNT, EncodedFeatures, FeatureEncoder
from ....models.feature_maps import FourierFeatures, InteractionFeatures, LinearFeatures
from .factor_tables import (
    compute_rank_residual,
    draw_category_subset,
    draw_soft_threshold,
    standardise_factor,
    tabulate_bin_means,
)
from .feature_block import NO_GROUP, FeatureBlock, FeatureType

# The index of the factor that is always 1. It pads a product of fewer than three factors.
CONSTANT_FACTOR = 0
# Small constants that keep a feature's variance, a projection's variance and a sum positive.
MIN_FEATURE_VARIANCE = 1e-3
MIN_PROJECTION_VARIANCE = 1e-9
WEIGHT_SUM_EPSILON = 1e-300


@dataclass(frozen=True)
class InteractionConfig:
    """The hyperparameters of the interaction features."""

    # Products are formed among this many of the most relevant columns.
    max_column_count: int = 24
    # Triples extend this many of the pairs.
    max_extended_pair_count: int = 8
    # If a shape function leaves more than this fraction of the variance of its column's rank
    # unexplained, that residual is a second factor, with this relative weight.
    min_rank_residual_variance: float = 0.15
    rank_residual_weight: float = 0.5
    # The numbers of thresholds, products of two thresholds and Fourier features, relative to
    # `base_feature_count`.
    threshold_ratio: float = 0.6
    threshold_pair_ratio: float = 0.5
    fourier_ratio: float = 0.5
    # The standard deviation of the logarithm of a Fourier feature's frequency scale.
    log_frequency_std: float = 0.5
    # The lower bound on a column's variance, by which its Fourier frequencies are normalised.
    min_column_variance: float = 0.3


DEFAULT_INTERACTION_CONFIG = InteractionConfig()


class _Term(NamedTuple):
    """One feature: `scale` times the product of three per-bin lookup tables, `factor_indices`."""

    factor_indices: tuple[int, ...]
    scale: float
    feature_type: FeatureType
    group_id: int


class _WeightedFactor(NamedTuple):
    """A per-bin lookup table of `column`, which can be one factor of a product feature.

    `weight` is its contribution to the ranking of the candidate products.
    """

    weight: float
    column: int
    factor_index: int


class _Candidate(NamedTuple):
    """A candidate interaction feature: the product of three per-bin lookup tables (factors).

    If selected, its prior variance is proportional to `weight`.
    """

    weight: float
    factor_indices: tuple[int, ...]


@dataclass
class InteractionGenerator:
    """Generates blocks of interaction features from an additive fit. It holds no private rows.

    A factor is a lookup table with one value per bin of a column. Each feature, except a Fourier
    feature, is a product of up to three factors.

    Attributes:
        encoder: The feature encoder.
        synthetic_features: Synthetic rows, from which frequencies and variances are estimated.
        relevance: Each column's fraction of the additive fit, of shape `(column_count,)`.
        shape_functions: Each column's term of that fit, `(column_count, synthetic_row_count)`.
        rng: The source of all draws.
        config: The hyperparameters.
    """

    encoder: FeatureEncoder
    synthetic_features: EncodedFeatures
    relevance: np.ndarray
    shape_functions: np.ndarray
    rng: np.random.Generator
    _: KW_ONLY
    config: InteractionConfig = DEFAULT_INTERACTION_CONFIG
    # The column and the table of each factor so far, starting with `CONSTANT_FACTOR`.
    _factor_columns: list[int] = field(default_factory=lambda: [0], init=False)
    _factor_tables: list[np.ndarray] = field(
        default_factory=lambda: [np.ones(BIN_COUNT)], init=False
    )

    def generate_pair_features(
        self, base_feature_count: int, pair_count: int | None = None
    ) -> FeatureBlock:
        """Return products of two shape functions, random thresholds, and products of thresholds.

        `base_feature_count` scales the numbers of both threshold types. There are up to
        `pair_count` (by default `base_feature_count`) products of shape functions.
        """
        config = self.config
        terms = self._generate_pair_terms(pair_count or base_feature_count)
        terms += self._generate_threshold_terms(config.threshold_ratio * base_feature_count)
        threshold_pair_count = int(config.threshold_pair_ratio * base_feature_count) + 1
        terms += self._generate_threshold_pair_terms(threshold_pair_count)
        return self._build_feature_block(terms)

    def generate_triple_features(
        self, pair_features: FeatureBlock, feature_variances: np.ndarray, triple_count: int
    ) -> FeatureBlock:
        """Return products of the most useful pairs with a third column's shape function.

        Args:
            pair_features: A result of `generate_pair_features`.
            feature_variances: The variance that each of its features adds to the fitted scores.
            triple_count: The maximum number of products.
        """
        pair_map = pair_features.feature_map
        assert isinstance(pair_map, InteractionFeatures)
        self._factor_columns = pair_map.column_indices.tolist()
        self._factor_tables = list(pair_map.factor_tables)

        is_pair = pair_features.feature_types == FeatureType.PAIR
        ranked_indices = np.argsort(-feature_variances * is_pair)
        top_indices = ranked_indices[: self.config.max_extended_pair_count]
        pair_indices = top_indices[is_pair[top_indices]]
        candidates = self._extend_pairs(pair_map, pair_indices, feature_variances)
        first_group_id = int(pair_features.group_ids.max()) + 1
        terms = _select_top_candidates(candidates, triple_count, first_group_id)
        if not terms:  # A block needs at least one feature.
            terms = self._generate_threshold_pair_terms(1)
        return self._build_feature_block(terms)

    def generate_fourier_features(
        self, linear_features: LinearFeatures, base_feature_count: int
    ) -> FeatureBlock:
        """Return random Fourier features of `linear_features`, weighted by column relevance.

        Their number is `int(config.fourier_ratio * base_feature_count) + 1`.
        """
        config = self.config
        feature_count = int(config.fourier_ratio * base_feature_count) + 1
        source_columns = self.encoder.source_column_indices[linear_features.feature_indices]
        inputs = linear_features(self.synthetic_features)
        input_variances = np.maximum(inputs.var(1), MIN_FEATURE_VARIANCE)
        column_variances = np.bincount(source_columns, input_variances)
        column_variances = np.maximum(column_variances, config.min_column_variance)
        input_weights = self.relevance[source_columns] / column_variances[source_columns]
        input_weights /= max(input_weights @ input_variances, MIN_PROJECTION_VARIANCE)

        log_frequencies = self.rng.normal(size=(feature_count, 1)) * config.log_frequency_std
        normal_draws = self.rng.normal(size=(feature_count, len(source_columns)))
        directions = normal_draws * np.sqrt(input_weights) * np.exp(log_frequencies)
        phases = self.rng.uniform(0, 2 * np.pi, feature_count)
        feature_map = FourierFeatures(
            linear_features, directions.astype(np.float32), phases.astype(np.float32)
        )
        scales = np.full(feature_count, (2 / feature_count) ** 0.5)
        return FeatureBlock.from_feature_map(feature_map, scales, FeatureType.FOURIER)

    def _generate_pair_terms(self, max_count: int) -> list[_Term]:
        """Return the `max_count` highest-weighted products of two different columns' factors."""
        factors: list[_WeightedFactor] = []
        for column in self._select_top_columns(self.relevance):
            factors += self._register_pair_factors(column)
        candidates = []
        for index, first in enumerate(factors):
            for second in factors[:index]:
                if first.column != second.column:
                    factor_indices = (first.factor_index, second.factor_index, CONSTANT_FACTOR)
                    candidates.append(_Candidate(first.weight * second.weight, factor_indices))
        return _select_top_candidates(candidates, max_count, first_group_id=len(self.relevance))

    def _register_pair_factors(self, column: int) -> list[_WeightedFactor]:
        """Store the factors of `column` from which pairs are formed, and return them.

        One is the column's shape function. A numeric column has a second if its rank has enough
        variance that the shape function does not explain.
        """
        relevance = self.relevance[column]
        shape_factor = self._compute_shape_factor(column)
        factors = [_WeightedFactor(relevance, column, self._register_factor(column, shape_factor))]
        if not self._is_numeric(column):
            return factors
        bin_frequencies = self._compute_bin_frequencies(column)
        residual = compute_rank_residual(shape_factor, bin_frequencies)
        residual_variance = float(bin_frequencies @ residual**2)
        if residual_variance > self.config.min_rank_residual_variance:
            weight = self.config.rank_residual_weight * residual_variance * relevance
            table = standardise_factor(residual, bin_frequencies)
            factors.append(_WeightedFactor(weight, column, self._register_factor(column, table)))
        return factors

    def _extend_pairs(
        self, pair_map: InteractionFeatures, pair_indices: np.ndarray, feature_variances: np.ndarray
    ) -> list[_Candidate]:
        """Return candidate three-column products, each a two-column feature times a third column.

        There is one candidate for each set of three columns.
        `pair_indices` index the features of `pair_map`, in decreasing order of `feature_variances`.
        """
        relevance = self.relevance.copy()
        for pair_index in pair_indices:
            pair_columns = pair_map.column_indices[pair_map.factor_indices[pair_index, :2]]
            relevance[pair_columns] += feature_variances[pair_index] / feature_variances.sum()
        factor_index_by_column = {
            column: self._register_factor(column, self._compute_shape_factor(column))
            for column in self._select_top_columns(relevance)
        }

        candidate_by_columns: dict[frozenset[int], _Candidate] = {}
        # Reversed, so that a better pair overwrites a worse one that leads to the same columns.
        for pair_index in pair_indices[::-1]:
            pair_factors = pair_map.factor_indices[pair_index, :2].tolist()
            pair_columns = pair_map.column_indices[pair_factors].tolist()
            for column, factor_index in factor_index_by_column.items():
                columns = frozenset([column, *pair_columns])
                if len(columns) == 3:
                    weight = float(feature_variances[pair_index] * relevance[column]) ** 0.5
                    factor_indices = (*pair_factors, factor_index)
                    candidate_by_columns[columns] = _Candidate(weight, factor_indices)
        return list(candidate_by_columns.values())

    def _generate_threshold_terms(self, count_scale: float) -> list[_Term]:
        """Return random soft thresholds of the numeric columns.

        A column's number of thresholds is Poisson, with mean `count_scale` times its relevance.
        """
        numeric_relevance = self.relevance[: len(self.encoder.numeric_columns)]
        terms = []
        for column, term_count in enumerate(self.rng.poisson(count_scale * numeric_relevance)):
            for _ in range(term_count):
                factor_index = self._register_random_threshold(column)
                factor_indices = (factor_index, CONSTANT_FACTOR, CONSTANT_FACTOR)
                terms.append(_Term(factor_indices, term_count**-0.5, FeatureType.THRESHOLD, column))
        return terms

    def _generate_threshold_pair_terms(self, term_count: int) -> list[_Term]:
        """Return `term_count` products of two thresholds, on columns drawn by their relevance."""
        column_pairs = self.rng.choice(len(self.relevance), (term_count, 2), p=self.relevance)
        scale = (2 * term_count) ** -0.5
        terms = []
        for first_column, second_column in column_pairs.tolist():
            first_factor = self._register_random_threshold(first_column)
            second_factor = self._register_random_threshold(second_column)
            factor_indices = (first_factor, second_factor, CONSTANT_FACTOR)
            terms.append(_Term(factor_indices, scale, FeatureType.THRESHOLD_PAIR, NO_GROUP))
        return terms

    def _build_feature_block(self, terms: list[_Term]) -> FeatureBlock:
        """Return a block of `terms`, which stores only the factors that they use."""
        factor_indices = np.append(
            CONSTANT_FACTOR, np.array([term.factor_indices for term in terms])
        )
        used_factors, renumbered_indices = np.unique(factor_indices, return_inverse=True)
        columns = np.array(self._factor_columns)[used_factors]
        tables = np.array(self._factor_tables, np.float32)[used_factors]
        bin_frequencies = np.array(
            [self._compute_bin_frequencies(int(column)) for column in columns]
        )
        means = np.sum(bin_frequencies * tables, axis=1, dtype=np.float32)
        return FeatureBlock.from_feature_map(
            InteractionFeatures(columns, tables, means, renumbered_indices[1:].reshape(-1, 3)),
            np.array([term.scale for term in terms]),
            np.array([term.feature_type for term in terms]),
            np.array([term.group_id for term in terms]),
        )

    def _register_factor(self, column: int, table: np.ndarray) -> int:
        """Store `table` as a factor of `column`, and return its index."""
        self._factor_columns.append(column)
        self._factor_tables.append(table)
        return len(self._factor_tables) - 1

    def _register_random_threshold(self, column: int) -> int:
        """Store a random soft threshold or category subset of `column`, and return its index."""
        if self._is_numeric(column):
            table = draw_soft_threshold(self._compute_bin_frequencies(column), self.rng)
        else:
            table = draw_category_subset(self.rng)
        return self._register_factor(column, table)

    def _compute_shape_factor(self, column: int) -> np.ndarray:
        """Return the standardised table of the shape function of `column`."""
        bins = self.synthetic_features.bins[column]
        bin_frequencies = self._compute_bin_frequencies(column)
        table = tabulate_bin_means(
            bins, self.shape_functions[column], bin_frequencies, self._is_numeric(column)
        )
        return standardise_factor(table, bin_frequencies)

    def _compute_bin_frequencies(self, column: int) -> np.ndarray:
        bins = self.synthetic_features.bins[column]
        return np.bincount(bins, minlength=BIN_COUNT) / len(bins)

    def _select_top_columns(self, relevance: np.ndarray) -> list[int]:
        return np.argsort(-relevance)[: self.config.max_column_count].tolist()

    def _is_numeric(self, column: int) -> bool:
        return column < len(self.encoder.numeric_columns)


def _select_top_candidates(
    candidates: list[_Candidate], max_count: int, first_group_id: int
) -> list[_Term]:
    """Return up to `max_count` interaction features, from the highest-weighted `candidates`.

    Each has its own group, numbered from `first_group_id`, so that its prior variance is estimated
    separately. Each feature's squared `scale` is its fraction of the total selected weight.
    """
    selected = sorted(candidates, reverse=True)[:max_count]
    weight_sum = sum(candidate.weight for candidate in selected) + WEIGHT_SUM_EPSILON
    return [
        _Term(factor_indices, (weight / weight_sum) ** 0.5, FeatureType.PAIR, group_id)
        for group_id, (weight, factor_indices) in enumerate(selected, first_group_id)
    ]
