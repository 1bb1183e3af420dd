"""The leader's part of the private Newton solver: post-processing of released totals.

Results are broadcast without further noise, so nothing in this module may reference a private row.

The leader is the peer that post-processes the totals over all peers and broadcasts the result. The
dispersion is the residual variance.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ....communication.aggregation import Arrays
from ....core.serialisation import pack_value
from ....models.encoders import EncodedFeatures
from ....models.numerics import shrink_to_prior
from ....privacy.dp.aggregator import NoiseStds
from ..features.feature_block import FeatureBlock, stack_features
from ..preprocessing.target import TargetSummary
from .gradient_clipping import GradientClipping
from .hessian import HessianPostprocessor
from .local_refit import MIN_CURVATURE
from .newton_config import NewtonConfig
from .newton_messages import (
    FeatureProposal,
    InfluenceMatrix,
    NewtonStep,
    NewtonStepWithGradient,
    SolverState,
    StateAfterCentring,
    StateAfterLineSearch,
)
from .posterior import Posterior

# The multiples of the Newton step at which the line search measures the curvature.
STEP_SIZES = np.array([0.2, 0.5, 1, 2])
# The residual degrees of freedom are at least the label count divided by this.
MAX_LABELS_PER_RESIDUAL_DOF = 3
# The largest factors by which one residual sum of squares can change the dispersion.
MAX_DISPERSION_DECREASE = 8
MAX_DISPERSION_INCREASE = 3
# The largest factor by which the variance that one step explains can reduce the dispersion.
MAX_STEP_DISPERSION_DECREASE = 4
# Small constants that keep a dispersion, a norm, a variance and a divisor positive.
MIN_DISPERSION = 1e-6
NORM_EPSILON = 1e-6
VARIANCE_EPSILON = 1e-12
DIVISION_EPSILON = 1e-30


class NewtonLeader:
    """Maintains the posterior from released totals. Its state is valid only at the leader.

    Methods that take `totals` and `noise_stds`, both by query name, post-process one release.

    Args:
        target: The target's family and scale.
        column_count: The number of input columns.
        label_count: The noisy number of labelled rows.
        hessian_postprocessor: The post-processor for the unsupervised sample.
        config: The hyperparameters.
    """

    def __init__(
        self,
        target: TargetSummary,
        column_count: int,
        label_count: float,
        hessian_postprocessor: HessianPostprocessor,
        config: NewtonConfig,
    ) -> None:
        family = target.family
        self.posterior = Posterior(
            column_count,
            family.output_count,
            label_count,
            target.signal_variance,
            config=config.posterior,
        )
        self._is_regression = not family.is_classification
        if self._is_regression:
            self.posterior.type_hyperprior_weight = config.regression_type_hyperprior_weight
        self._label_count = label_count
        self._hessian_postprocessor = hessian_postprocessor
        self._config = config
        # The centred features of the synthetic rows, without the intercept.
        self._synthetic_design = np.zeros((0, 0), np.float32)

    def export_state(self) -> SolverState:
        """Recompute the whitener from the posterior, and return the state to replicate."""
        posterior = self.posterior
        self._whitener = posterior.compute_whitener()
        return SolverState(
            weights=posterior.weights,
            prior_variances=posterior.prior_variances,
            column_relevance=posterior.compute_column_relevance(),
            whitening_matrix=self._whitener.matrix.astype(np.float32),
            whitened_variances=self._whitener.variances + VARIANCE_EPSILON,
            mean_curvature=float(max(posterior.mean_hessian[0, 0], MIN_CURVATURE)),
            dispersion=posterior.dispersion,
        )

    def export_influence(self) -> InfluenceMatrix:
        """Return the posterior's influence matrix, from which peers compute leverages."""
        return InfluenceMatrix(self.posterior.influence.astype(np.float32))

    def propose_features(
        self,
        make_feature_blocks: Callable[[], Sequence[FeatureBlock]],
        get_synthetic_features: Callable[[], EncodedFeatures],
    ) -> FeatureProposal:
        """Return new feature blocks, with their means and typical norm on synthetic rows.

        `make_feature_blocks` returns the blocks, and `get_synthetic_features` the rows. The centred
        values are appended to the stored synthetic design matrix.
        """
        synthetic_features = get_synthetic_features()
        feature_blocks = make_feature_blocks()
        features = stack_features(feature_blocks, synthetic_features)
        means = features.mean(0)
        previous_features = self._synthetic_design.reshape(len(features), -1)
        self._synthetic_design = np.hstack([previous_features, features - means])
        typical_norm = float(np.sqrt(features.var(0).sum())) + NORM_EPSILON
        return FeatureProposal(pack_value(list(feature_blocks)), means, typical_norm)

    def add_centred_features(
        self,
        feature_blocks: Sequence[FeatureBlock],
        synthetic_means: np.ndarray,
        totals: Arrays,
        noise_stds: NoiseStds,
    ) -> StateAfterCentring:
        """Add `feature_blocks` to the posterior, and return the state with the features' means.

        The means are `synthetic_means` plus the real rows' mean offset from them, which is
        estimated from `totals["means"]` and shrunk towards 0 according to its noise.
        """
        offset_sums = totals["means"]
        mean_square = np.mean(offset_sums**2) + DIVISION_EPSILON
        shrinkage_weight = max(1 - noise_stds["means"] ** 2 / mean_square, 0)
        offsets = offset_sums * shrinkage_weight / self._hessian_postprocessor.row_count

        row_count = len(self._synthetic_design)
        design = np.column_stack([np.ones(row_count), self._synthetic_design])
        feature_types = np.hstack([block.feature_types for block in feature_blocks])
        group_ids = np.hstack([block.group_ids for block in feature_blocks])
        self.posterior.add_features(feature_types, group_ids, design.T @ design / row_count)
        means = (synthetic_means + offsets).astype(np.float32)
        return StateAfterCentring(**vars(self.export_state()), new_feature_means=means)

    def update_gradient_hessian(
        self, clipping: GradientClipping, totals: Arrays, noise_stds: NoiseStds
    ) -> NewtonStepWithGradient:
        """Update the posterior's Hessian and gradient from `totals`, and return the Newton step.

        `clipping` holds the clip norms of the queries. In regression, the dispersion is also
        updated.
        """
        postprocessor = self._hessian_postprocessor
        if self._is_regression:
            self._update_dispersion(totals["rss"][0], noise_stds["rss"], clipping.multiplier)
        hessian_estimate = postprocessor.estimate_hessian(totals, noise_stds)
        self.posterior.observe_hessian(self._whitener, hessian_estimate)

        gradient_sum = totals["gradient"]
        attenuation = postprocessor.mean_clip_weight * clipping.residual_attenuation
        noise_std = float(noise_stds["gradient"] / attenuation) if postprocessor.is_private else 0.0
        self.posterior.gradient_filter.observe_gradient(
            self._whitener.inverse, gradient_sum / attenuation, noise_std
        )
        return NewtonStepWithGradient(
            **vars(self.inner_solve()),
            gradient_sum=gradient_sum,
            attenuation=attenuation,
            noise_std=noise_std,
        )

    def refine_hessian(
        self, direction: np.ndarray, totals: Arrays, noise_stds: NoiseStds
    ) -> NewtonStep:
        """Observe the Hessian's product with `direction`, and return the revised Newton step."""
        product = self._hessian_postprocessor.estimate_product(totals, noise_stds)
        self.posterior.observe_hessian_product(self._whitener, direction, product)
        return self.inner_solve()

    def inner_solve(self) -> NewtonStep:
        """Return the Newton step under the current estimates of the gradient and the Hessian."""
        weight_update, likelihood_fraction = self.posterior.compute_newton_step()
        output_curvature = weight_update.T @ self.posterior.mean_hessian @ weight_update
        eigenvalues, eigenvectors = np.linalg.eigh(output_curvature)
        principal_norm = math.sqrt(max(eigenvalues[-1], DIVISION_EPSILON))
        return NewtonStep(
            weight_update=weight_update,
            principal_direction=weight_update @ eigenvectors[:, -1] / principal_norm,
            squared_norm=float(eigenvalues.sum() + VARIANCE_EPSILON),
            likelihood_fraction=float(likelihood_fraction),
        )

    def line_search(
        self, step: NewtonStep, totals: Arrays, noise_stds: NoiseStds
    ) -> StateAfterLineSearch:
        """Apply the multiple of `step` at which the log posterior has an estimated slope of 0."""
        posterior = self.posterior
        ratios = self._hessian_postprocessor.estimate_curvature_ratios(
            totals["ratios"], noise_stds["ratios"]
        )
        # The fraction of the initial slope that is removed at each step size.
        fraction = step.likelihood_fraction
        slope_reductions = np.maximum.accumulate(STEP_SIZES * (fraction * ratios + 1 - fraction))
        step_size = np.interp(1, np.append(0, slope_reductions), np.append(0, STEP_SIZES))
        step_size = min(step_size, self._config.max_step_size)

        curvature_ratio = float(np.interp(step_size, STEP_SIZES, ratios))
        explained_variance = posterior.apply_step(step_size * step.weight_update, curvature_ratio)
        if self._is_regression:
            posterior.dispersion = max(
                posterior.dispersion - explained_variance,
                posterior.dispersion / MAX_STEP_DISPERSION_DECREASE,
                MIN_DISPERSION,
            )
        return StateAfterLineSearch(
            **vars(self.export_state()),
            curvature_ratio=curvature_ratio,
            explained_variance=explained_variance,
        )

    def compute_shape_functions(self, weights: np.ndarray) -> np.ndarray:
        """Return each column's additive term under `weights`, on each synthetic row.

        The shape is `(column_count, synthetic_row_count)`. With several outputs, a term is
        projected on its principal axis.
        """
        column_count = self.posterior.column_count
        group_ids = self.posterior.group_ids[1:]
        shape_functions = np.zeros((column_count, len(self._synthetic_design)))
        for column in np.unique(group_ids[(group_ids >= 0) & (group_ids < column_count)]):
            feature_mask = group_ids == column
            term = self._synthetic_design[:, feature_mask] @ weights[1:][feature_mask]
            _, eigenvectors = np.linalg.eigh(term.T @ term)
            shape_functions[column] = term @ eigenvectors[:, -1]
        return shape_functions

    def _update_dispersion(
        self, noisy_rss: float, noise_std: float, clip_multiplier: float
    ) -> None:
        """Update the residual variance from a noisy residual sum of squares.

        The clip norm, and therefore the noise, decreases with this estimate.
        """
        config = self._config
        label_count = self._label_count
        previous = self.posterior.dispersion
        residual_dof = max(
            label_count - config.dof_inflation * self.posterior.effective_dof,
            label_count / MAX_LABELS_PER_RESIDUAL_DOF,
        )
        clipping_correction = 1 + config.rss_clipping_bias / clip_multiplier**2
        estimate = noisy_rss * clipping_correction / residual_dof
        prior_std = config.dispersion_prior_cv * previous
        posterior_mean = shrink_to_prior(
            estimate,
            (noise_std / label_count) ** 2,
            prior_mean=previous,
            prior_variance=prior_std**2,
        )
        lower_bound = previous / MAX_DISPERSION_DECREASE
        upper_bound = MAX_DISPERSION_INCREASE * previous
        self.posterior.dispersion = float(np.clip(posterior_mean, lower_bound, upper_bound))
