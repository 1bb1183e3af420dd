"""The Gaussian posterior of the GLM's weights, computed from released values only.

It allows for the noise in the gradients, and re-estimates its prior from the marginal likelihood.
H denotes the Hessian of the loss for one output.
"""

from dataclasses import dataclass

import numpy as np

from ....models.numerics import shrink_to_prior
from ..features.feature_block import NO_GROUP, FeatureType
from .gradient_filter import GradientFilter, QuadraticLikelihood
from .hessian import HessianEstimate, HessianVectorProduct
from .matrix_denoising import apply_diagonal_lower_bound, denoise_symmetric_matrix
from .prior import DEFAULT_PRIOR_CONFIG, HierarchicalPrior, PriorConfig

# The ridge with which new features are regressed on the existing ones.
REGRESSION_RIDGE = 1e-3
# Small constants that keep H positive definite, in its measured submatrix and in the remainder.
CURVATURE_EPSILON = 1e-9
TAIL_CURVATURE_EPSILON = 1e-12
# Small constants that keep a feature's variance and a column's relevance positive.
MIN_FEATURE_VARIANCE = 1e-30
RELEVANCE_EPSILON = 1e-12


@dataclass(frozen=True)
class PosteriorConfig:
    """The hyperparameters of `Posterior`."""

    prior: PriorConfig = DEFAULT_PRIOR_CONFIG

    # The number of prior updates per Newton step. They alternately re-estimate the variances of the
    # feature types and the factors of the feature groups (see `HierarchicalPrior`).
    evidence_iteration_count: int = 4
    # The whitener multiplies the prior variances by this. Below 1, it gives less of the clip norm
    # to directions that the labels barely determine.
    whitening_prior_scale: float = 0.2
    # After a noisy measurement, a direction retains at least this fraction of its expected
    # curvature, or the largest eigenvalue of the noise if that is less.
    min_curvature_fraction: float = 0.5
    # The relative ridge on the initial curvature of a new feature.
    new_feature_ridge: float = 0.02
    # A column's relevance is proportional to this power of its variance in the additive fit.
    relevance_exponent: float = 0.7
    # With many labels, columns without a main effect are also worth trying in interactions. So up
    # to this fraction of the relevance is uniform, and half of that at this label count.
    max_uniform_relevance: float = 0.5
    half_uniform_label_count: float = 3000


DEFAULT_POSTERIOR_CONFIG = PosteriorConfig()


@dataclass(frozen=True)
class Whitener:
    """A linear map that decorrelates the features, with the best-determined directions first.

    A direction that the labels can determine gets a variance near 1, and any other gets less.
    Irrelevant columns therefore use little of the clip norm.

    Attributes:
        matrix: Maps features to whitened features, of shape `(feature_count, feature_count)`.
        inverse: The inverse of `matrix`.
        variances: The diagonal of the whitened H per row, of shape `(feature_count,)`.
    """

    matrix: np.ndarray
    inverse: np.ndarray
    variances: np.ndarray


class Posterior:
    """The estimates of the weights, of H and of the prior. Feature 0 is the intercept.

    Args:
        column_count: The number of input columns.
        output_count: The number of scores per row.
        label_count: The noisy number of labelled rows.
        signal_variance: The prior variance of a good model's scores.
        config: The hyperparameters.

    Attributes:
        weights: The current weights, of shape `(feature_count, output_count)`.
        mean_hessian: H per row, of shape `(feature_count, feature_count)`.
        dispersion: The variance of the residuals. It is 1 in classification.
        gradient_filter: The estimate of the gradient at `weights`.
        type_hyperprior_weight: The strength of the hyperprior on each feature type's variance.
        effective_dof: The effective degrees of freedom per output, as of the last Newton step.
        influence: Maps a change in the gradient to the change in the posterior mean, as of the
            last Newton step. It has the shape of `mean_hessian`.
    """

    def __init__(
        self,
        column_count: int,
        output_count: int,
        label_count: float,
        signal_variance: float,
        *,
        config: PosteriorConfig = DEFAULT_POSTERIOR_CONFIG,
    ) -> None:
        self.column_count = column_count
        self.label_count = label_count
        self.weights: np.ndarray = np.zeros((1, output_count))
        self.mean_hessian: np.ndarray = np.ones((1, 1))
        self.dispersion = 1.0
        self.gradient_filter = GradientFilter()
        self.type_hyperprior_weight = config.prior.type_hyperprior_weight
        self.effective_dof = 0.0
        self.influence: np.ndarray = np.zeros((1, 1))
        self._config = config
        self._prior = HierarchicalPrior(column_count, label_count, signal_variance, config.prior)
        self._weight_variances: np.ndarray = np.zeros(1)

    @property
    def feature_types(self) -> np.ndarray:
        """The `FeatureType` of each feature, of shape `(feature_count,)`."""
        return self._prior.feature_types

    @property
    def group_ids(self) -> np.ndarray:
        """The prior group of each feature, or `NO_GROUP`, of shape `(feature_count,)`."""
        return self._prior.group_ids

    @property
    def prior_variances(self) -> np.ndarray:
        """The prior variance of each feature's weights, of shape `(feature_count,)`."""
        return self._prior.variances

    @property
    def hessian(self) -> np.ndarray:
        """H summed over the labelled rows, of shape `(feature_count, feature_count)`."""
        return self.label_count * self.mean_hessian

    def add_features(
        self, feature_types: np.ndarray, group_ids: np.ndarray, gram_estimate: np.ndarray
    ) -> None:
        """Append features, with weights of 0.

        Args:
            feature_types: The type of each new feature, of shape `(new_feature_count,)`.
            group_ids: The group of each new feature, of the same shape.
            gram_estimate: An estimate, such as from synthetic rows, of the mean Gram matrix of the
                existing features followed by the new ones.
        """
        old_count, output_count = self.weights.shape
        mean_curvature = float(self.mean_hessian[0, 0])
        hessian_estimate = gram_estimate * mean_curvature
        is_second_stage = old_count > 1 and FeatureType.THRESHOLD_PAIR not in self.feature_types
        if is_second_stage:
            additive_hessian = hessian_estimate[1:old_count, 1:old_count]
            total_variance = _compute_quadratic_form(additive_hessian, self.weights[1:])
            self._prior.scale_second_stage_variances(total_variance / output_count, self.dispersion)

        self._extend_hessian(hessian_estimate)
        self._prior.add_features(feature_types, group_ids)
        new_count = len(feature_types)
        self._weight_variances = np.pad(self._weight_variances, (0, new_count))
        self.weights = np.pad(self.weights, {0: (0, new_count)})

    def compute_whitener(self) -> Whitener:
        """Return the feature whitening transform for the current Hessian and prior estimates."""
        scaled_variances = self.prior_variances * self._config.whitening_prior_scale
        prior_stds: np.ndarray = np.sqrt(scaled_variances / self.dispersion)
        scaled_hessian: np.ndarray = self.hessian * np.outer(prior_stds, prior_stds)
        decomposition = np.linalg.eigh(scaled_hessian)
        eigenvalues: np.ndarray = np.maximum(decomposition.eigenvalues[::-1], 0)
        eigenvectors: np.ndarray = decomposition.eigenvectors[:, ::-1]
        gains: np.ndarray = np.sqrt(self.label_count / (1 + eigenvalues))
        scaled_eigenvectors: np.ndarray = eigenvectors * gains
        return Whitener(
            matrix=scaled_eigenvectors.T * prior_stds,
            inverse=eigenvectors / prior_stds[:, None] / gains,
            variances=eigenvalues / (1 + eigenvalues),
        )

    def observe_hessian(self, whitener: Whitener, hessian_estimate: HessianEstimate) -> None:
        """Replace the Hessian by `hessian_estimate`, measured in the basis of `whitener`."""
        block: np.ndarray = hessian_estimate.leading_block
        block_size = len(block)
        expected_diagonal = whitener.variances[:block_size]
        noise_edge = float(hessian_estimate.noise_std * np.sqrt(2 * block_size))
        if noise_edge > 0:
            block = denoise_symmetric_matrix(block, np.diag(expected_diagonal), noise_edge)
            # Underestimated curvature is the harmful error: it gives long steps and false evidence.
            retained_curvatures = self._config.min_curvature_fraction * expected_diagonal
            lower_bounds: np.ndarray = np.minimum(retained_curvatures, noise_edge)
            block = apply_diagonal_lower_bound(block, lower_bounds + CURVATURE_EPSILON)
        else:
            block = block + CURVATURE_EPSILON * np.eye(block_size)

        leading_basis = whitener.inverse[:, :block_size]
        tail_basis = whitener.inverse[:, block_size:]
        tail_diagonal = hessian_estimate.tail_diagonal_scale * whitener.variances[block_size:]
        scaled_tail_basis: np.ndarray = tail_basis * (tail_diagonal + TAIL_CURVATURE_EPSILON)
        leading_part: np.ndarray = leading_basis @ block @ leading_basis.T
        self.mean_hessian = leading_part + scaled_tail_basis @ tail_basis.T

    def observe_hessian_product(
        self, whitener: Whitener, direction: np.ndarray, product: HessianVectorProduct
    ) -> None:
        """Apply a BFGS update to H, from a noisy Hessian-vector product.

        Args:
            whitener: The basis in which `product` was measured.
            direction: The vector, of shape `(feature_count,)`, with norm 1 under `mean_hessian`.
            product: The measured product of H per row with `direction`.
        """
        curvature_ratio = product.curvature_ratio
        predicted: np.ndarray = self.mean_hessian @ direction
        whitened_predicted: np.ndarray = whitener.matrix @ predicted
        whitened_direction: np.ndarray = direction @ whitener.inverse
        # `curvature_ratio` accounts for the component along `direction`, so remove it.
        innovation: np.ndarray = product.vector - curvature_ratio * whitened_predicted
        innovation -= whitened_predicted * float(innovation @ whitened_direction)
        innovation = _apply_wiener_filter(innovation, whitener.variances, product.noise_std)
        innovation = whitener.inverse @ innovation

        predicted_scale = curvature_ratio - float(innovation @ direction)
        observed: np.ndarray = predicted_scale * predicted + innovation
        removed_term: np.ndarray = np.outer(predicted, predicted)
        added_term: np.ndarray = np.outer(observed, observed) / curvature_ratio
        self.mean_hessian = self.mean_hessian - removed_term + added_term

    def compute_newton_step(self) -> tuple[np.ndarray, float]:
        """Re-estimate the prior, and return the step to the posterior mean.

        Each call starts from the prior saved by `commit_priors`, so repeated calls do not compound.

        Returns:
            The weight update, of shape `(feature_count, output_count)`, and the fraction of the
            curvature along it that comes from the likelihood and not from the prior.
        """
        likelihood = self.gradient_filter.compute_likelihood(
            self.hessian, self.weights, self.dispersion, self.prior_variances
        )
        self._maximise_evidence(likelihood)
        solution = _solve_posterior(likelihood, self.prior_variances)
        self._weight_variances = solution.covariance.diagonal()
        self.effective_dof = float(solution.feature_dofs.sum()) / self.weights.shape[1]
        self.influence = solution.covariance @ likelihood.gain_matrix

        weight_update: np.ndarray = solution.mean - self.weights
        likelihood_curvature = _compute_quadratic_form(likelihood.information_matrix, weight_update)
        total_curvature = _compute_quadratic_form(solution.precision, weight_update)
        if total_curvature == 0:
            return weight_update, 0.0
        return weight_update, likelihood_curvature / total_curvature

    def commit_priors(self) -> None:
        """Make the current prior the starting point of later calls to `compute_newton_step`."""
        self._prior.commit_estimates()

    def apply_step(self, weight_update: np.ndarray, curvature_ratio: float) -> float:
        """Add `weight_update` to the weights, commit the prior, and return the variance explained.

        `curvature_ratio` is the true curvature along the update, divided by that of H.
        """
        curvature = curvature_ratio * _compute_quadratic_form(self.mean_hessian, weight_update)
        output_count = weight_update.shape[1]
        explained_variance = float(curvature / output_count / self.mean_hessian[0, 0])
        self.weights = self.weights + weight_update
        self.gradient_filter.apply_step(
            curvature_ratio * self.hessian, weight_update, explained_variance
        )
        self.commit_priors()
        return explained_variance

    def compute_feature_variances(self) -> np.ndarray:
        """Return the variance that each feature adds to the scores, of shape `(feature_count,)`.

        Half of a weight's posterior variance is added to its square, to credit uncertain features.
        """
        mean_squares: np.ndarray = np.mean(self.weights**2, 1)
        second_moments: np.ndarray = mean_squares + self._weight_variances / 2
        return np.maximum(second_moments * self.mean_hessian.diagonal(), MIN_FEATURE_VARIANCE)

    def compute_column_relevance(self) -> np.ndarray:
        """Return each input column's importance, of shape `(column_count,)`.

        The score variances of a column's single-column features are summed, raised to
        `relevance_exponent` and normalised over the columns. The result is mixed with a uniform
        distribution, whose weight grows with the label count. The values are positive and sum to 1.
        """
        config = self._config
        is_additive = (self.group_ids != NO_GROUP) & (self.group_ids < self.column_count)
        feature_variances = self.compute_feature_variances()[is_additive]
        column_variances: np.ndarray = np.bincount(
            self.group_ids[is_additive], feature_variances, self.column_count
        )
        scores: np.ndarray = column_variances**config.relevance_exponent + RELEVANCE_EPSILON
        uniform_fraction = (
            config.max_uniform_relevance
            * self.label_count
            / (self.label_count + config.half_uniform_label_count)
        )
        fitted_relevance: np.ndarray = (1 - uniform_fraction) * scores / scores.sum()
        return fitted_relevance + uniform_fraction / self.column_count

    def _extend_hessian(self, hessian_estimate: np.ndarray) -> None:
        """Extend H to all features of `hessian_estimate`, a less accurate estimate of H per row.

        The error in the existing features' block is propagated to the new features by regression.
        """
        old_count = len(self.mean_hessian)
        old_block = hessian_estimate[:old_count, :old_count]
        regularised_block: np.ndarray = old_block + REGRESSION_RIDGE * np.eye(old_count)
        coefficients: np.ndarray = np.linalg.solve(regularised_block, hessian_estimate[:old_count])
        old_block_error: np.ndarray = self.mean_hessian - old_block
        self.mean_hessian = hessian_estimate + coefficients.T @ old_block_error @ coefficients

        # Two features may be collinear on the rows of the estimate only by chance.
        new_indices = np.arange(old_count, len(hessian_estimate))
        new_diagonal: np.ndarray = hessian_estimate[new_indices, new_indices]
        ridge: np.ndarray = self._config.new_feature_ridge * (new_diagonal + new_diagonal.mean())
        self.mean_hessian[new_indices, new_indices] += ridge + CURVATURE_EPSILON

    def _maximise_evidence(self, likelihood: QuadraticLikelihood) -> None:
        """Fit the prior to `likelihood` by fixed-point iteration from its committed state."""
        prior = self._prior
        prior.restore_estimates()
        for iteration in range(self._config.evidence_iteration_count):
            solution = _solve_posterior(likelihood, prior.variances)
            squared_weights: np.ndarray = np.sum(solution.mean**2, 1)
            squared_z_scores = squared_weights / prior.variances
            if iteration % 2 == 0:
                prior.update_type_variances(
                    squared_z_scores, solution.feature_dofs, self.type_hyperprior_weight
                )
            else:
                prior.update_group_factors(squared_z_scores, solution.feature_dofs)


@dataclass(frozen=True)
class _GaussianSolution:
    """The posterior under a fixed prior.

    Attributes:
        mean: The mean weights, of shape `(feature_count, output_count)`.
        precision: The precision of each output's weights, `(feature_count, feature_count)`.
        covariance: The inverse of `precision`.
        feature_dofs: Each feature's effective degrees of freedom, summed over the outputs.
    """

    mean: np.ndarray
    precision: np.ndarray
    covariance: np.ndarray
    feature_dofs: np.ndarray


def _solve_posterior(
    likelihood: QuadraticLikelihood, prior_variances: np.ndarray
) -> _GaussianSolution:
    """Combine `likelihood` with independent zero-mean priors that have `prior_variances`."""
    precision: np.ndarray = likelihood.information_matrix + np.diag(1 / prior_variances)
    covariance: np.ndarray = np.linalg.inv(precision)
    variance_ratios: np.ndarray = covariance.diagonal() / prior_variances
    dofs_per_output: np.ndarray = np.maximum(1 - variance_ratios, 0)
    output_count = likelihood.information_vector.shape[1]
    mean: np.ndarray = covariance @ likelihood.information_vector
    return _GaussianSolution(mean, precision, covariance, output_count * dofs_per_output)


def _apply_wiener_filter(
    measured: np.ndarray, relative_variances: np.ndarray, noise_std: float
) -> np.ndarray:
    """Shrink each entry of the vector `measured`, which has noise of `noise_std`, towards 0.

    The signal's variances are a multiple of `relative_variances`, fitted by least squares.
    """
    noise_variance = noise_std**2
    excess_squares: np.ndarray = measured**2 - noise_variance
    inner_product = float(relative_variances @ excess_squares)
    signal_scale = max(inner_product / (relative_variances @ relative_variances), 0)
    signal_variances: np.ndarray = relative_variances * signal_scale
    return shrink_to_prior(measured, noise_variance, prior_mean=0, prior_variance=signal_variances)


def _compute_quadratic_form(matrix: np.ndarray, vectors: np.ndarray) -> float:
    """Return the sum of v' `matrix` v over the columns v of `vectors`."""
    products: np.ndarray = matrix @ vectors
    return float(np.sum(vectors * products))
