"""The hierarchical Gaussian prior on the GLM's weights, fitted by evidence (MacKay, 1992).

A weight's prior variance is the variance of its `FeatureType` times the factor of its group. A
group is a set of features that share one such multiplier. The first groups are the input columns,
and each product of shape functions (columns' fitted additive terms) has a further group.
"""

from dataclasses import dataclass

import numpy as np

from ..features.feature_block import NO_GROUP, FeatureType

# The prior variance that each feature type adds to the scores, relative to the signal variance.
PRIOR_VARIANCE_FRACTIONS = {
    FeatureType.INTERCEPT: 0.3,
    FeatureType.LINEAR: 0.9,
    FeatureType.RANK: 0.4,
    FeatureType.COSINE: 0.15,
    FeatureType.THRESHOLD: 0.3,
    FeatureType.PAIR: 0.2,
    FeatureType.THRESHOLD_PAIR: 0.3,
    FeatureType.FOURIER: 0.3,
    FeatureType.PROJECTION: 0.2,
    FeatureType.NYSTROM: 2.5,
    FeatureType.GRAPH: 0.8,
}
# Ranges of feature types: the functions of one column, and those that follow the additive stage,
# which are either generated from the additive fit or unsupervised.
SINGLE_COLUMN_TYPES = slice(FeatureType.LINEAR, FeatureType.PAIR)
SECOND_STAGE_TYPES = slice(FeatureType.THRESHOLD, None)
GENERATED_TYPES = slice(FeatureType.THRESHOLD, FeatureType.PROJECTION)
UNSUPERVISED_TYPES = slice(FeatureType.PROJECTION, None)


@dataclass(frozen=True)
class PriorConfig:
    """The hyperparameters of `HierarchicalPrior`."""

    # The strength of each hyperprior, as an equivalent number of well-determined weights: for a
    # column's factor, a product's factor, a type's variance, and the common scale of all types.
    column_hyperprior_weight: float = 1.0
    product_hyperprior_weight: float = 1.0
    type_hyperprior_weight: float = 3.0
    overall_hyperprior_weight: float = 6.0
    # If columns outnumber labels, some fit well by chance. A column's hyperprior weight is
    # therefore multiplied by this times the number of columns per label, if that exceeds 1.
    wide_table_scale: float = 2.0
    # A group's hyperprior also decays exponentially at this rate, which for a column is divided by
    # the column count. Otherwise two rare labels in one rare category would imply a huge effect.
    column_decay_rate: float = 2.0
    product_decay_rate: float = 0.5
    # The quadratic approximation overstates the gain of a long step, so one step may multiply a
    # type's variance by at most this.
    max_variance_growth: float = 2.5
    # Heredity is the additive fit's variance relative to the signal variance, from this minimum to
    # 1. It multiplies the variances of generated features, and its power those of anchor features.
    min_heredity: float = 0.15
    unsupervised_heredity_exponent: float = 0.3


DEFAULT_PRIOR_CONFIG = PriorConfig()


class HierarchicalPrior:
    """The prior variances of the weights. Initially, the only feature is the intercept.

    The update methods take two arrays of shape `(feature_count,)`, both summed over the outputs:
    `squared_z_scores`, the squared posterior mean weights divided by their prior variances, and
    `feature_dofs`, the effective degrees of freedom.

    Args:
        column_count: The number of input columns.
        label_count: The noisy number of labelled rows.
        signal_variance: The prior variance of a good model's scores.
        config: The hyperparameters.
    """

    def __init__(
        self, column_count: int, label_count: float, signal_variance: float, config: PriorConfig
    ) -> None:
        self._column_count = column_count
        self._label_count = label_count
        self._signal_variance = signal_variance
        self._config = config
        self.feature_types: np.ndarray = np.array([FeatureType.INTERCEPT])
        self.group_ids: np.ndarray = np.array([NO_GROUP])

        fractions = np.array([PRIOR_VARIANCE_FRACTIONS[member] for member in FeatureType])
        self._expected_type_variances: np.ndarray = signal_variance * fractions
        self._expected_type_variances[SINGLE_COLUMN_TYPES] /= column_count
        self._type_variances: np.ndarray = self._expected_type_variances.copy()
        # The last factor is always 1. `NO_GROUP`, which is -1, indexes it.
        self._group_factors: np.ndarray = np.ones(column_count + 1)
        self.commit_estimates()

    @property
    def variances(self) -> np.ndarray:
        """The prior variance of each feature's weights, of shape `(feature_count,)`."""
        return self._type_variances[self.feature_types] * self._group_factors[self.group_ids]

    def add_features(self, feature_types: np.ndarray, group_ids: np.ndarray) -> None:
        """Append features with these `feature_types` and `group_ids`, and commit the estimates."""
        required_factor_count = int(group_ids.max(initial=0)) + 2
        new_group_count = max(required_factor_count - len(self._group_factors), 0)
        self._group_factors = np.append(self._group_factors, np.ones(new_group_count))
        self.feature_types = np.append(self.feature_types, feature_types)
        self.group_ids = np.append(self.group_ids, group_ids)
        self.commit_estimates()

    def scale_second_stage_variances(self, additive_variance: float, dispersion: float) -> None:
        """Scale the variances of the types that follow the additive stage.

        They can explain at most `dispersion`, the residual variance. They are also reduced if
        `additive_variance`, the variance of the fitted scores, is low, because columns with weak
        main effects rarely have strong interactions.
        """
        config = self._config
        heredity = np.clip(additive_variance / self._signal_variance, config.min_heredity, 1)
        for variances in (self._expected_type_variances, self._type_variances):
            variances[SECOND_STAGE_TYPES] *= dispersion
            variances[GENERATED_TYPES] *= heredity
            variances[UNSUPERVISED_TYPES] *= heredity**config.unsupervised_heredity_exponent

    def commit_estimates(self) -> None:
        """Save the current variances as those to which `restore_estimates` returns."""
        self._committed_type_variances = self._type_variances.copy()
        self._committed_group_factors = self._group_factors.copy()

    def restore_estimates(self) -> None:
        """Discard all updates since the last commit."""
        self._type_variances = self._committed_type_variances.copy()
        self._group_factors = self._committed_group_factors.copy()

    def update_type_variances(
        self, squared_z_scores: np.ndarray, feature_dofs: np.ndarray, hyperprior_weight: float
    ) -> None:
        """Re-estimate each type's variance from `squared_z_scores` and `feature_dofs`.

        The ratio of a type's variance to its expected variance is shrunk, with `hyperprior_weight`,
        towards the ratio of all types together. The intercept's ratio is shrunk towards 1.
        """
        config = self._config
        type_count = len(FeatureType)
        type_dofs: np.ndarray = np.bincount(self.feature_types, feature_dofs, type_count)
        type_squares: np.ndarray = np.bincount(self.feature_types, squared_z_scores, type_count)
        type_squares = type_squares * self._type_variances / self._expected_type_variances

        overall_squares = float(type_squares[1:].sum()) + config.overall_hyperprior_weight
        overall_dof = float(type_dofs[1:].sum()) + config.overall_hyperprior_weight
        prior_ratios: np.ndarray = np.full(type_count, overall_squares / overall_dof)
        prior_ratios[FeatureType.INTERCEPT] = 1

        posterior_squares = type_squares + hyperprior_weight * prior_ratios
        posterior_dofs = type_dofs + hyperprior_weight
        variances = self._expected_type_variances * posterior_squares / posterior_dofs
        max_variances = config.max_variance_growth * self._committed_type_variances
        self._type_variances = np.minimum(variances, max_variances)

    def update_group_factors(self, squared_z_scores: np.ndarray, feature_dofs: np.ndarray) -> None:
        """Re-estimate, in place, the multiplier on the prior variances of each feature group.

        A group is the features of one input column or of one product term. Its multiplier is about
        the previous one times the group's sum of `squared_z_scores` over its sum of `feature_dofs`
        (MacKay's update), regularised by a hyperprior. Both arrays have shape `(feature_count,)`:
        the squared weights over their prior variances, and the effective degrees of freedom.
        """
        config = self._config
        group_count = len(self._group_factors) - 1
        is_column = np.arange(group_count) < self._column_count
        wide_table_factor = max(1, config.wide_table_scale * self._column_count / self._label_count)
        column_weight = config.column_hyperprior_weight * wide_table_factor
        weights: np.ndarray = np.where(is_column, column_weight, config.product_hyperprior_weight)
        column_rate = config.column_decay_rate / self._column_count
        decay_rates: np.ndarray = np.where(is_column, column_rate, config.product_decay_rate)

        has_group = self.group_ids != NO_GROUP
        group_ids = self.group_ids[has_group]
        squares: np.ndarray = np.bincount(group_ids, squared_z_scores[has_group], group_count)
        squares = self._group_factors[:-1] * squares + weights
        dofs: np.ndarray = np.bincount(group_ids, feature_dofs[has_group], group_count)
        dofs = dofs + weights
        # Each factor is the positive root of: decay_rate * factor**2 + dof * factor = squares.
        discriminants: np.ndarray = dofs**2 + 4 * decay_rates * squares
        denominators: np.ndarray = dofs + np.sqrt(discriminants)
        self._group_factors[:-1] = 2 * squares / denominators
